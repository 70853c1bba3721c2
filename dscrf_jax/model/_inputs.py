"""A batch of observations as a pytree of fixed-shape arrays."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from dscrf_jax._pytree import STATIC, PyTreeNode
from dscrf_jax.batching import Lanes, choose_lane_length, round_up_to_bucket
from dscrf_jax.errors import InputError
from dscrf_jax.features import Frames, Overflow

_MIN_OVERFLOW_CAPACITY = 256


class AttributeIndex(NamedTuple):
    """An inverted index from sparse attributes to frames: a CSR matrix of shape `(attributes, frames)`.

    `by_attribute` builds it. Entries from `starts[-1]` on are padding, and are ignored.

    Attributes:
        values: The feature value of each entry, `(entries,)`.
        frames: The index of each entry's frame in the flattened batch, `(entries,)`.
        starts: The entries of attribute `a` are `starts[a]:starts[a + 1]`. The shape is `(attributes + 1,)`.
    """

    values: Float[Array | np.ndarray, " entries"]
    frames: Int[Array | np.ndarray, " entries"]
    starts: Int[Array | np.ndarray, " attributes+1"]


class BatchOverflow(PyTreeNode):
    """The sparse features that exceed the slots of `Inputs.ids`, as a coordinate list.

    This is `features.Overflow` for a batch. It is padded so that jitted functions see few distinct shapes.

    Attributes:
        frames: The index of each entry's frame in the flattened batch, sorted. Padding has the number of frames.
        ids: The attribute of each entry. Padding has -1.
        values: The feature value of each entry.
        shape: The number of frames in the batch, and the number of entries including the padding.
        row_capacity: An upper bound on the number of entries in one row.
    """

    frames: Int[ArrayLike, " entries"]
    ids: Int[ArrayLike, " entries"]
    values: Float[ArrayLike, " entries"]
    shape: tuple[int, int] = dataclasses.field(metadata=STATIC)
    row_capacity: int = dataclasses.field(metadata=STATIC)

    @classmethod
    def from_entries(cls, entries: Overflow | None, batch_shape: tuple[int, ...]) -> "BatchOverflow | None":
        """Pads entries to a power of two.

        Args:
            entries: Entries whose frame indices refer to the flattened batch.
            batch_shape: The shape `(*batch, time)`.

        Returns:
            The padded entries, or None if there are no entries.
        """
        if entries is None or not len(entries.ids):
            return None
        max_row_entries = int(np.bincount(entries.frames // batch_shape[-1]).max())
        entry_capacity = round_up_to_bucket(len(entries.ids), minimum=_MIN_OVERFLOW_CAPACITY)
        row_capacity = round_up_to_bucket(max_row_entries, minimum=_MIN_OVERFLOW_CAPACITY)
        return cls.pad_entries(entries, math.prod(batch_shape), entry_capacity).replace(row_capacity=row_capacity)

    @classmethod
    def pad_entries(cls, entries: Overflow, frame_count: int, capacity: int) -> "BatchOverflow":
        """Pads entries to an exact size.

        Args:
            entries: Entries whose frame indices refer to the flattened batch.
            frame_count: The number of frames in the batch.
            capacity: The number of entries after padding.

        Returns:
            The padded entries.
        """
        pad_width = (0, capacity - len(entries.ids))
        return cls(
            frames=np.pad(entries.frames, pad_width, constant_values=frame_count).astype(np.int32),
            ids=np.pad(entries.ids, pad_width, constant_values=-1).astype(np.int32),
            values=np.pad(entries.values, pad_width).astype(jnp.result_type(float)),
            shape=(frame_count, capacity),
            row_capacity=capacity,
        )

    def to_entries(self) -> Overflow:
        """Removes the padding.

        Returns:
            The entries as NumPy arrays.
        """
        frames, ids, values = map(np.asarray, (self.frames, self.ids, self.values))
        entry_count = np.searchsorted(frames, self.shape[0])
        return Overflow(frames[:entry_count], ids[:entry_count], values[:entry_count])

    def take_rows(self, rows: Int[ArrayLike, "*rows"], row_length: int) -> "BatchOverflow":
        """Selects the entries of some rows. This method can be traced by `jax.jit`.

        Args:
            rows: Distinct row indices. With repeated rows, the capacity of the result may be too small.
            row_length: The number of frames per row.

        Returns:
            The entries, with frame indices that refer to the batch of the selected rows.
        """
        rows = jnp.ravel(rows)
        frames, ids, values = map(jnp.asarray, (self.frames, self.ids, self.values))
        frame_count = len(rows) * row_length
        entry_capacity = min(self.shape[1], len(rows) * self.row_capacity)
        source_starts = jnp.searchsorted(frames, rows * row_length)
        entry_counts = jnp.searchsorted(frames, (rows + 1) * row_length) - source_starts
        output_ends = jnp.cumsum(entry_counts)
        output_indices = jnp.arange(entry_capacity)
        output_rows = jnp.repeat(jnp.arange(len(rows)), entry_counts, total_repeat_length=entry_capacity)
        source_indices = output_indices + (source_starts - output_ends + entry_counts)[output_rows]
        is_used_entry = output_indices < output_ends[-1]
        return BatchOverflow(
            frames=jnp.where(
                is_used_entry, output_rows * row_length + frames[source_indices] % row_length, frame_count
            ),
            ids=jnp.where(is_used_entry, ids[source_indices], -1),
            values=jnp.where(is_used_entry, values[source_indices], 0),
            shape=(frame_count, entry_capacity),
            row_capacity=self.row_capacity,
        )

    def check_shape(self, frame_count: int) -> None:
        """Checks that the entries still belong to their batch.

        Args:
            frame_count: The number of frames in the batch.

        Raises:
            InputError: The batch was sliced or vmapped as if the entries had a batch axis.
        """
        if self.shape != (frame_count, *jnp.shape(self.ids)):
            raise InputError("inputs.overflow has no batch axis: select rows with inputs.take_rows(rows)")


class Inputs(PyTreeNode):
    """A batch of sequences with dense features, sparse features, or both.

    Attributes:
        dense: The dense features of each frame, `(*batch, time, dim)`.
        ids: The ids of the sparse attributes of each frame, `(*batch, time, slots)`. An empty slot holds -1.
        values: The feature value in each slot of `ids`. None means that all values are 1.
        mask: Boolean `(*batch, time)`, false at frames to skip as if they had been deleted. None skips no frame.
        resets: Boolean `(*batch, time)`, true where a new sequence starts within a row. Neither transitions nor windows
            cross a reset.
        move_ids: The ids of the sparse attributes on which the transition into each frame depends,
            `(*batch, time, slots)`.
        weights: The weight in the likelihood of the sequence that contains each frame, `(*batch, time)`.
        frame_weights: The weight of each frame's term in the likelihood, `(*batch, time)`.
            `chain.token_log_likelihoods` defines the terms.
        pins: Boolean `(*batch, time, labels)`, true for the labels that the top layer may assign to each frame. None
            allows all labels.
        transposed: An optional inverted index of the whole batch, from `by_attribute`, which speeds up gradients.
        holes: Whether `mask` may be false inside a sequence. False guarantees that it is not, which makes windows
            faster. This field is static under `jax.jit`.
        overflow: The sparse features of unusually wide frames that exceed the slots of `ids`. It has no batch axis, so
            rows must be selected with `take_rows`.
    """

    dense: Float[Array, "*batch time dim"] | None = None
    ids: Int[Array, "*batch time slots"] | None = None
    values: Float[Array, "*batch time slots"] | None = None
    mask: Bool[Array, "*batch time"] | None = None
    resets: Bool[Array, "*batch time"] | None = None
    move_ids: Int[Array, "*batch time move_slots"] | None = None
    weights: Float[Array, "*batch time"] | None = None
    frame_weights: Float[Array, "*batch time"] | None = None
    pins: Bool[Array, "*batch time labels"] | None = None
    transposed: AttributeIndex | None = None
    holes: bool = dataclasses.field(metadata=STATIC, default=True)
    overflow: BatchOverflow | None = None

    @classmethod
    def packed(cls, frames: Frames, lanes: Lanes) -> "Inputs":
        """Creates a batch in which each row holds several concatenated sequences.

        Args:
            frames: The encoded sequences, from a feature pipeline.
            lanes: The assignment of their frames to rows, from `batching.pack`.

        Returns:
            A batch of NumPy arrays.
        """
        # The fields are declared as JAX arrays, but hold NumPy arrays until they are passed to a jitted function.
        arrays_by_field: dict[str, Any] = {"mask": lanes.mask, "resets": lanes.resets}
        for field_name, array in frames.arrays().items():
            arrays_by_field[field_name] = lanes.gather(array, _get_padding_value(field_name))
        overflow = None
        if frames.overflow is not None:
            overflow_entries = frames.overflow.take_frames(lanes.source.ravel())
            overflow = BatchOverflow.from_entries(overflow_entries, lanes.source.shape)
        return cls(**arrays_by_field, holes=False, overflow=overflow)

    @classmethod
    def alone(cls, frames: Frames) -> "Inputs":
        """Creates a batch of one row from a single sequence. It has the shapes that `packed` gives, but is faster.

        Args:
            frames: One encoded sequence, from a feature pipeline.

        Returns:
            A batch of NumPy arrays.
        """
        length = int(frames.lengths[0])
        positions = np.arange(choose_lane_length(length))[None]
        arrays_by_field: dict[str, Any] = {"mask": positions < length, "resets": positions == 0}
        for field_name, array in frames.arrays().items():
            arrays_by_field[field_name] = np.full(
                (*positions.shape, *array.shape[1:]), _get_padding_value(field_name), array.dtype
            )
            arrays_by_field[field_name][0, :length] = array
        return cls(
            **arrays_by_field, holes=False, overflow=BatchOverflow.from_entries(frames.overflow, positions.shape)
        )

    def take_rows(self, rows: Int[ArrayLike, "*rows"]) -> "Inputs":
        """Selects rows of a batch with one batch axis. This method can be traced by `jax.jit`.

        Args:
            rows: Distinct row indices, or a single index.

        Returns:
            The inputs of those rows, without `transposed`.
        """
        selected_inputs = jax.tree.map(lambda array: array[rows], self.replace(transposed=None, overflow=None))
        if self.overflow is None:
            return selected_inputs
        return selected_inputs.replace(overflow=self.overflow.take_rows(rows, self.live.shape[-1]))

    @property
    def live(self) -> Bool[Array, "*batch time"]:
        """`mask` as a boolean array of shape `(*batch, time)`, which is all true if `mask` is None."""
        if self.mask is not None:
            return jnp.asarray(self.mask, bool)
        features = self.ids if self.dense is None else self.dense
        if features is None:
            raise InputError("Inputs requires dense, ids or both, but both are None")
        return jnp.ones(features.shape[:-1], bool)


def _get_padding_value(field_name: str) -> int:
    """Returns the value of a field at padding frames."""
    return -1 if field_name.endswith("ids") else 0
