"""The statistics of one layer's training data, and the selection of trained weights that is based on them."""

import dataclasses
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import ArrayLike

from dscrf_jax.batching import devices
from dscrf_jax.features import Overflow, find_corrupt_rows
from dscrf_jax.model import Inputs, LayerParams
from dscrf_jax.validation import check_choice

ID_FIELD_BY_TABLE = {"sparse": "ids", "moves": "move_ids"}
"""For each sparse table of `LayerParams`, the field of `Inputs` that indexes its rows."""

Shard = tuple[Inputs, np.ndarray]
"""Inputs that hold NumPy arrays and have a mask, and their labels."""

_DENSE_SAMPLE_VALUE_COUNT = 2_000_000
_MIN_DENSE_SAMPLE_FRAMES = 5000
_MIN_FREQUENT_OCCURRENCES = 10
_FRAMES_PER_CHUNK = 2**15  # It bounds the temporary arrays.


class _LargestFrame(NamedTuple):
    """The dense frame with the largest norm. The arrays have a leading axis of length 1."""

    squared_norm: float
    features: np.ndarray
    label: np.ndarray


class FeatureCounts:
    """Co-occurrence counts and a sample of the dense features, collected in one pass over the data.

    Each candidate of a partial label counts. A frame that allows every label is not paired with its attributes.

    Args:
        shards: The layer's inputs and labels.
        state_count: The number of labels.
        attribute_count: The number of rows of the `sparse` table.
        move_attribute_count: The number of rows of the `moves` table.
        counts_zero_values: Whether an attribute with the value 0 is paired with its label.

    Attributes:
        counts: For `"sparse"`, how often each attribute occurs with each label; for `"moves"`, with each pair of known
            labels; for `"transitions"`, how often each label follows each other; and for `"start"` and `"end"`, how
            often each label begins and ends a sequence.
        occurrences: For `"sparse"` and `"moves"`, how often each attribute occurs in total.
        squared_value_sums: The sum of each sparse attribute's squared values, or None if the inputs have no values.
        dense_sample: The dense features of evenly spaced frames, or None if the inputs have none.
        dense_sample_labels: The labels of those frames, with -1 for a partial label.
        frame_count: The number of unmasked frames.
    """

    def __init__(
        self,
        shards: Iterable[Shard],
        state_count: int,
        attribute_count: int,
        move_attribute_count: int,
        counts_zero_values: bool = True,
    ) -> None:
        shape_by_table = {
            "transitions": (state_count, state_count),
            "start": (state_count,),
            "end": (state_count,),
            "sparse": (attribute_count, state_count),
            "moves": (move_attribute_count, state_count**2),
        }
        self.counts = {
            table_name: np.zeros(shape, np.int32) for table_name, shape in shape_by_table.items() if shape[0]
        }
        self.occurrences = {
            table_name: np.zeros(shape_by_table[table_name][0], np.int64)
            for table_name in ID_FIELD_BY_TABLE
            if table_name in self.counts
        }
        self.squared_value_sums: np.ndarray | None = None
        self.dense_sample: np.ndarray | None = None
        self.dense_sample_labels = np.zeros(0, int)
        self.frame_count = 0
        self._state_count = state_count
        self._counts_zero_values = counts_zero_values
        self._sample_stride = 1
        self._largest_frame: _LargestFrame | None = None
        for inputs, labels in shards:
            self._add_shard(inputs, labels)
        self._sample_missed_corrupt_frame()

    def merge_processes(self, mesh: Mesh) -> None:
        """Adds the counts of the other processes, and takes process 0's dense sample, so that all have the same."""
        self.counts, self.occurrences = devices.sum_over_processes((self.counts, self.occurrences), mesh)
        self.frame_count = sum(devices.exchange_values(self.frame_count, mesh))
        if any(list(devices.exchange_values(self.squared_value_sums is not None, mesh))):
            local_sums = (
                np.zeros(len(self.counts["sparse"])) if self.squared_value_sums is None else self.squared_value_sums
            )
            self.squared_value_sums = devices.sum_over_processes(local_sums, mesh)
        self.dense_sample, self.dense_sample_labels = devices.broadcast_value(
            (self.dense_sample, self.dense_sample_labels), mesh
        )

    def drop_corrupt_frames(self) -> bool:
        """Removes frames with a far outlying norm from the dense sample, and returns whether there were any."""
        if self.dense_sample is None or not len(self.dense_sample):
            return False
        is_corrupt = find_corrupt_rows(self.dense_sample)
        if not is_corrupt.any():
            return False
        self.dense_sample = self.dense_sample[~is_corrupt]
        self.dense_sample_labels = self.dense_sample_labels[~is_corrupt]
        return True

    def compute_mean_squared_values(self) -> np.ndarray | None:
        """Returns the mean of each sparse attribute's squared values, or None if the inputs have no values."""
        if self.squared_value_sums is None:
            return None
        return self.squared_value_sums / np.maximum(1, self.occurrences["sparse"])

    def _add_shard(self, inputs: Inputs, labels: np.ndarray) -> None:
        frame_mask = np.asarray(inputs.mask)
        frame_indices = np.flatnonzero(frame_mask)
        labels = labels.reshape(frame_mask.size, *labels.shape[frame_mask.ndim :])[frame_indices]
        known_labels = labels if labels.ndim == 1 else np.where(labels.sum(1) == 1, labels.argmax(1), -1)
        is_sequence_start = find_sequence_starts(inputs, frame_indices)

        transition_frame_indices, label_pair_ids = self._count_transitions(labels, known_labels, is_sequence_start)
        if "sparse" in self.occurrences:
            for start in range(0, max(1, len(frame_indices)), _FRAMES_PER_CHUNK):
                chunk = slice(start, start + _FRAMES_PER_CHUNK)
                self._count_sparse_attributes(inputs, frame_indices[chunk], labels[chunk])
        if inputs.move_ids is not None and "moves" in self.occurrences:
            move_ids = _take_frames(inputs.move_ids, frame_indices)
            self._count_attributes("moves", move_ids, None, transition_frame_indices, label_pair_ids)
        self.frame_count += len(frame_indices)
        if inputs.dense is not None:
            self._extend_dense_sample(np.asarray(inputs.dense), frame_indices, known_labels)

    def _count_transitions(
        self, labels: np.ndarray, known_labels: np.ndarray, is_sequence_start: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Counts starts, ends and transitions. Returns the target frame and label pair of each known transition."""
        is_sequence_end = np.roll(is_sequence_start, -1)
        has_candidates = labels.ndim > 1
        for table_name, boundary_labels in (("start", labels[is_sequence_start]), ("end", labels[is_sequence_end])):
            if has_candidates:
                self.counts[table_name] += boundary_labels.sum(0)
            else:
                self.counts[table_name] += np.bincount(boundary_labels, minlength=self._state_count)

        target_frame_indices = np.flatnonzero(~is_sequence_start)
        label_pair_ids = known_labels[target_frame_indices - 1] * self._state_count + known_labels[target_frame_indices]
        if not has_candidates:
            np.add.at(self.counts["transitions"].ravel(), label_pair_ids, np.int32(1))
            return target_frame_indices, label_pair_ids
        candidate_pair_counts = labels[target_frame_indices - 1].T.astype(float) @ labels[target_frame_indices]
        self.counts["transitions"] += candidate_pair_counts.astype(np.int32)
        is_pair_known = (known_labels[target_frame_indices - 1] >= 0) & (known_labels[target_frame_indices] >= 0)
        return target_frame_indices[is_pair_known], label_pair_ids[is_pair_known]

    def _count_sparse_attributes(self, inputs: Inputs, frame_indices: np.ndarray, labels: np.ndarray) -> None:
        """Counts the attributes in the slots and in the overflow list."""
        assert inputs.ids is not None
        attribute_values = None if inputs.values is None else _take_frames(inputs.values, frame_indices)
        self._count_attributes(
            "sparse", _take_frames(inputs.ids, frame_indices), attribute_values, *_list_frame_labels(labels)
        )
        if inputs.overflow is not None:
            overflow_entries = inputs.overflow.to_entries().take_frames(frame_indices)
            # Without values, all of them are 1.
            attribute_values = None if inputs.values is None else overflow_entries.values[:, None]
            self._count_attributes(
                "sparse",
                overflow_entries.ids[:, None],
                attribute_values,
                *_list_frame_labels(labels[overflow_entries.frames]),
            )

    def _count_attributes(
        self,
        table_name: str,
        ids: np.ndarray,
        attribute_values: np.ndarray | None,
        row_indices: np.ndarray | slice,
        column_indices: np.ndarray,
    ) -> None:
        """Counts all `ids` as occurrences, and pairs `ids[row_indices[i]]` with column `column_indices[i]`."""
        count_table = self.counts[table_name]
        is_present = (ids >= 0) & (ids < len(count_table))
        self.occurrences[table_name] += np.bincount(ids[is_present], minlength=len(count_table))
        if attribute_values is not None:
            squared_value_sums = np.bincount(
                ids[is_present], np.square(attribute_values[is_present], dtype=float), len(count_table)
            )
            if self.squared_value_sums is not None:
                squared_value_sums = self.squared_value_sums + squared_value_sums
            self.squared_value_sums = squared_value_sums
            if not self._counts_zero_values:
                is_present &= attribute_values != 0
        cell_indices = ids[row_indices] * count_table.shape[1] + column_indices[:, None]
        np.add.at(count_table.ravel(), cell_indices[is_present[row_indices]], np.int32(1))

    def _extend_dense_sample(self, dense_features: np.ndarray, frame_indices: np.ndarray, labels: np.ndarray) -> None:
        """Adds a shard to the sample. The stride doubles whenever the sample would exceed twice its target size."""
        target_sample_size = max(_MIN_DENSE_SAMPLE_FRAMES, _DENSE_SAMPLE_VALUE_COUNT // dense_features.shape[-1])
        thinning_factor = 1
        while self.frame_count > 2 * target_sample_size * self._sample_stride:
            self._sample_stride *= 2
            thinning_factor *= 2
        if len(frame_indices):
            self._track_largest_frame(dense_features, frame_indices, labels)
        dense_sample = _take_frames(dense_features, frame_indices[:: self._sample_stride])
        if self.dense_sample is not None:
            dense_sample = np.concatenate([self.dense_sample[::thinning_factor], dense_sample])
        self.dense_sample = dense_sample
        self.dense_sample_labels = np.concatenate(
            [self.dense_sample_labels[::thinning_factor], labels[:: self._sample_stride]]
        )

    def _track_largest_frame(self, dense_features: np.ndarray, frame_indices: np.ndarray, labels: np.ndarray) -> None:
        frames = dense_features.reshape(-1, dense_features.shape[-1])
        squared_norms = np.einsum("fd,fd->f", frames, frames)[frame_indices]
        if self._largest_frame is None or squared_norms.max() > self._largest_frame.squared_norm:
            largest_frame_index = [squared_norms.argmax()]
            self._largest_frame = _LargestFrame(
                squared_norms.max(), frames[frame_indices[largest_frame_index]], labels[largest_frame_index]
            )

    def _sample_missed_corrupt_frame(self) -> None:
        """Appends the largest frame to a strided sample if it is corrupt, since the preconditioner needs it."""
        if self.dense_sample is None or self._largest_frame is None or self._sample_stride == 1:
            return
        extended_sample = np.concatenate([self.dense_sample, self._largest_frame.features])
        if find_corrupt_rows(extended_sample)[-1]:
            self.dense_sample = extended_sample
            self.dense_sample_labels = np.concatenate([self.dense_sample_labels, self._largest_frame.label])


def find_sequence_starts(inputs: Inputs, frame_indices: np.ndarray) -> np.ndarray:
    """Returns whether each unmasked frame starts a sequence, given the flat indices of all of them."""
    is_sequence_start = np.diff(frame_indices // np.asarray(inputs.mask).shape[-1], prepend=-1) > 0
    if inputs.resets is not None:
        is_sequence_start |= np.asarray(inputs.resets).ravel()[frame_indices]
    return is_sequence_start


def list_sparse_entries(inputs: Inputs, frame_indices: np.ndarray, attribute_count: int) -> Overflow:
    """Lists the attributes of some frames, in slots and overflow. An entry's frame is an index into `frame_indices`."""
    assert inputs.ids is not None
    ids = _take_frames(inputs.ids, frame_indices)
    values = np.ones(ids.shape, np.float32) if inputs.values is None else _take_frames(inputs.values, frame_indices)
    entries = Overflow(np.repeat(np.arange(len(ids)), ids.shape[1]), ids.ravel(), values.ravel())
    if inputs.overflow is not None:
        overflow_entries = inputs.overflow.to_entries().take_frames(frame_indices)
        entries = Overflow(*map(np.append, entries, overflow_entries))
    is_present = (entries.ids >= 0) & (entries.ids < attribute_count)
    return Overflow(*(array[is_present] for array in entries))


def _list_frame_labels(labels: np.ndarray) -> tuple[np.ndarray | slice, np.ndarray]:
    """Returns the frame and the label of each label or candidate. Frames that allow every label are omitted."""
    if labels.ndim == 1:
        return slice(None), labels
    frame_indices, candidate_labels = np.nonzero(labels & ~labels.all(1)[:, None])
    return frame_indices, candidate_labels


def _take_frames(array: ArrayLike, frame_indices: np.ndarray) -> np.ndarray:
    """Indexes an array of shape `(batch, time, width)` by flat frame indices."""
    array = np.asarray(array)
    return array.reshape(-1, array.shape[-1])[frame_indices]


@dataclasses.dataclass(frozen=True)
class Support:
    """Selects the sparse weights and transitions that are trained. All others stay at zero.

    Args:
        pairs: The attribute-label pairs: those `"seen"` in training, or `"all"`. `"frequent"` selects the seen pairs,
            and all pairs of an attribute that occurs at least 10 times.
        transitions: The label pairs: those `"seen"` in training, `"all"` or `"none"`.
        min_freq: The number of occurrences from which a pair counts as seen. If it is positive, an attribute with the
            value 0 or False is not an occurrence.

    Raises:
        InputError: `pairs` or `transitions` is not one of these choices.
    """

    pairs: Literal["seen", "frequent", "all"] = "all"
    transitions: Literal["seen", "all", "none"] = "all"
    min_freq: float = 0

    def __post_init__(self) -> None:
        check_choice("pairs", self.pairs, ("seen", "frequent", "all"))
        check_choice("transitions", self.transitions, ("seen", "all", "none"))

    @property
    def counts_zero_values(self) -> bool:
        """Whether an attribute with the value 0 is an occurrence. CRFsuite's `min_freq` has the same rule."""
        return self.min_freq <= 0

    def of_layer(self, evidence: FeatureCounts, start: LayerParams | None = None) -> dict[str, np.ndarray]:
        """Computes the mask of trained weights for each table of a layer.

        Args:
            evidence: The counts of the layer's training data.
            start: The weights of a warm start. Its nonzero transitions are trained too, and so are its nonzero sparse
                weights whose attribute occurs in the data.

        Returns:
            A boolean array for `"transitions"`, and for `"sparse"` and `"moves"` if the layer has them.
        """
        min_seen_count = max(1, self.min_freq)
        min_transition_count = {"seen": min_seen_count, "all": 0, "none": np.inf}[self.transitions]
        trained_mask_by_table = {"transitions": evidence.counts["transitions"] >= min_transition_count}
        if start is not None and start.transitions is not None:
            trained_mask_by_table["transitions"][np.asarray(start.transitions) != 0] = True

        for table_name, occurrences in evidence.occurrences.items():
            pair_counts = evidence.counts[table_name]
            is_trained = pair_counts >= min_seen_count
            if self.pairs != "seen":
                min_attribute_count = _MIN_FREQUENT_OCCURRENCES if self.pairs == "frequent" else 0
                is_trained[pair_counts.sum(1) >= min_attribute_count] = True
            if start is not None:
                is_trained |= np.asarray(getattr(start, table_name)) != 0
                is_trained &= (occurrences > 0)[:, None]
            trained_mask_by_table[table_name] = is_trained
        return trained_mask_by_table
