"""The data of online training: one flat vector of weights, and lists of the features that index it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped
from numpy.typing import DTypeLike

from dscrf_jax import batching
from dscrf_jax.errors import InputError
from dscrf_jax.features import Overflow
from dscrf_jax.model import Inputs, LayerParams, StackSpec
from dscrf_jax.training._layer_fit.feature_counts import find_sequence_starts, list_sparse_entries

BOUNDARY_FRAME_COUNT = 2
_PAIR_TABLE_NAMES = ("transitions", "moves")
_LABEL_COUNT_MULTIPLE = 8  # Fills a vector register.
_MIN_BUCKET_SIZE = 2**16
_MIN_ROW_LENGTH = 16
_MAX_UNPACKED_CELLS = 2**14


class WeightLayout:
    """Concatenates the tables of a layer into one vector, with every label axis padded to `label_count`.

    A row of `"transitions"` or `"moves"` has a weight per pair of labels, and any other row has one per label. The
    last padding label is the boundary label of `PackedRows`.
    """

    def __init__(self, spec: StackSpec) -> None:
        self.label_count = batching.round_up(spec.labels + 1, _LABEL_COUNT_MULTIPLE)
        self._unpadded_label_count = spec.labels
        self.shapes = {name: shape for name, shape in spec.get_weight_shapes(0).items() if shape is not None}
        self._slices = {}
        weight_count = 0
        for name in sorted(self.shapes, key=lambda name: name != "transitions"):
            row_count = math.prod(self.shapes[name]) // spec.labels ** _count_label_axes(name)
            self._slices[name] = slice(weight_count, weight_count + row_count * self._get_row_size(name))
            weight_count = self._slices[name].stop
        self.size = _choose_bucket_size(weight_count)

    def flatten(self, tables: Mapping[str, ArrayLike | None], dtype: np.dtype) -> Shaped[np.ndarray, " weights"]:
        """Returns the vector, which starts with the transitions, and is 0 outside `tables`."""
        vector = np.zeros(self.size, dtype)
        for name in self.shapes.keys() & tables.keys():
            table = self._view_table(vector, name)
            table[:] = np.asarray(tables[name]).reshape(table.shape)
        return vector

    def unflatten(self, vector: Shaped[np.ndarray, " weights"]) -> LayerParams:
        """Inverts `flatten`. The tables are contiguous, since `np.take` would otherwise copy them at each call."""
        tables: dict[str, Any] = {
            name: self._view_table(vector, name).copy().reshape(shape) for name, shape in self.shapes.items()
        }
        return LayerParams(**tables)

    def locate_rows(self, name: str, rows: Int[np.ndarray, " entries"]) -> Int[np.ndarray, " entries"]:
        """Returns the index of the first weight of each of a table's `rows`."""
        return self._slices[name].start + rows * self._get_row_size(name)

    def _get_row_size(self, name: str) -> int:
        return self.label_count ** _count_label_axes(name)

    def _view_table(self, vector: np.ndarray, name: str) -> np.ndarray:
        axis_count = _count_label_axes(name)
        padded_table = vector[self._slices[name]].reshape(-1, *[self.label_count] * axis_count)
        return padded_table[:, *[slice(self._unpadded_label_count)] * axis_count]


class PackedRows(NamedTuple):
    """Sequences that are packed into rows, each between two boundary frames. Padding consists of boundary frames.

    Those frames allow only the boundary label, which makes the sequences independent. The recursions then need neither
    a mask nor resets, and compile faster. A source is a table of weights, such as the sparse one or the bias.

    Attributes:
        labels: Integer labels or boolean candidates.
        is_boundary: Whether a frame is a boundary frame.
        sequence_lengths: At the leading boundary frame of each sequence, its length. Elsewhere 0.
        emission_ranges: For each frame and source of label scores, the start and the stop of its entries.
        pair_ranges: The same for the scores of label pairs. The shared transitions are one source.
        weighting: The fields `weights`, with the `resets` between which they are constant, and `frame_weights`.
    """

    labels: Int[Array | np.ndarray, "*rows time"] | Bool[Array | np.ndarray, "*rows time labels"]
    is_boundary: Bool[Array | np.ndarray, "*rows time"]
    sequence_lengths: Int[Array | np.ndarray, "*rows time"]
    emission_ranges: Int[Array | np.ndarray, "*rows time emission_sources 2"]
    pair_ranges: Int[Array | np.ndarray, "*rows time pair_sources 2"]
    weighting: Inputs


class TrainingData(NamedTuple):
    """The rows, and the entries of their features.

    Attributes:
        rows: All rows, of which the last ones may be empty, or a single row.
        weight_indices: For each entry, the index of the first weight of its row in `WeightLayout`.
        values: The feature value of each entry.
        constraint_scores: 0 for an allowed transition, and minus infinity for any other.
    """

    rows: PackedRows
    weight_indices: Int[Array | np.ndarray, " entries"]
    values: Float[Array | np.ndarray, " entries"]
    constraint_scores: Float[Array | np.ndarray, "labels labels"]


class TrainingDataBuilder:
    """Repacks the sequences into the shortest possible rows. The shapes are known before the features are listed.

    Args:
        spec: A stack of one chain layer.
        layout: The layout of its weights.
        inputs: NumPy arrays with a mask, in which `dense` includes any windows.
        labels: The result of `prepare_labels`.

    Attributes:
        placeholder: Data with the final, bucketed shapes, whose entries and ranges are zeros that occupy no memory.
    """

    def __init__(self, spec: StackSpec, layout: WeightLayout, inputs: Inputs, labels: np.ndarray) -> None:
        self._layout = layout
        self._inputs = inputs
        self._cell_indices = np.flatnonzero(np.asarray(inputs.mask))
        self._is_sequence_start = find_sequence_starts(inputs, self._cell_indices)
        self._lengths = np.diff(np.flatnonzero(self._is_sequence_start), append=len(self._cell_indices))
        self._sequence_lanes = _pack_sequences(self._lengths + BOUNDARY_FRAME_COUNT)
        boundary_positions = batching.segment_offsets(self._lengths).repeat(2)[1:-1]
        frame_indices = np.insert(np.arange(len(self._cell_indices)), boundary_positions, -1)
        self._frame_lanes = batching.Lanes(self._sequence_lanes.gather(frame_indices, -1))
        self._dtype = jnp.result_type(float)

        def create_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
            return np.broadcast_to(np.zeros((), dtype), shape)

        grid_shape = self._frame_lanes.source.shape
        pair_source_count = len(layout.shapes.keys() & _PAIR_TABLE_NAMES)
        rows = PackedRows(
            labels=self._gather_labels(labels),
            is_boundary=~self._frame_lanes.mask,
            sequence_lengths=self._gather_sequences(self._lengths.astype(np.int32)) * self._sequence_lanes.resets,
            emission_ranges=create_zeros((*grid_shape, len(layout.shapes) - pair_source_count, 2), np.int32),
            pair_ranges=create_zeros((*grid_shape, pair_source_count, 2), np.int32),
            weighting=self._gather_weighting(),
        )
        entry_shape = (_choose_bucket_size(sum(map(self._count_max_entries, layout.shapes))),)
        self.placeholder = TrainingData(
            rows=rows,
            weight_indices=create_zeros(entry_shape, np.int32),
            values=create_zeros(entry_shape, self._dtype),
            constraint_scores=_build_constraint_scores(spec, layout.label_count).astype(self._dtype),
        )

    def build(self) -> TrainingData:
        """Returns `placeholder` with the entries of all features, as NumPy arrays."""
        weight_indices = np.zeros(len(self.placeholder.values), np.int32)
        values = np.zeros(len(weight_indices), self._dtype)
        emission_ranges: list[np.ndarray] = []
        pair_ranges: list[np.ndarray] = []
        entry_count = 0
        for table_name in self._layout.shapes:
            entries = self._list_entries(table_name)
            entry_order = np.flatnonzero(entries.values)
            entry_order = entry_order[np.argsort(entries.frames[entry_order], stable=True)]  # Merges the overflow.
            frame_entry_counts = np.bincount(entries.frames[entry_order], minlength=len(self._cell_indices))
            offsets = entry_count + batching.segment_offsets(frame_entry_counts)
            weight_indices[entry_count : offsets[-1]] = self._layout.locate_rows(table_name, entries.ids[entry_order])
            values[entry_count : offsets[-1]] = entries.values[entry_order]
            ranges = self._frame_lanes.gather(np.stack([offsets[:-1], offsets[1:]], -1, dtype=np.int32))
            (pair_ranges if table_name in _PAIR_TABLE_NAMES else emission_ranges).append(ranges)
            entry_count = offsets[-1]
        rows = self.placeholder.rows._replace(
            emission_ranges=np.stack(emission_ranges, 2), pair_ranges=np.stack(pair_ranges, 2)
        )
        return self.placeholder._replace(rows=rows, weight_indices=weight_indices, values=values)

    def _count_max_entries(self, table_name: str) -> int:
        """Returns an upper bound on the number of nonzero values in `_list_entries`."""
        slots = self._get_slots(table_name)
        if slots is None:
            return len(self._cell_indices)
        is_entry = (np.asarray(slots.ids) >= 0) & (slots.values is None or np.asarray(slots.values) != 0)
        return int(np.count_nonzero(is_entry)) + (0 if slots.overflow is None else slots.overflow.shape[1])

    def _list_entries(self, table_name: str) -> Overflow:
        """Returns the frame, the row of the table and the value of each of its features."""
        slots = self._get_slots(table_name)
        if slots is not None:
            return list_sparse_entries(slots, self._cell_indices, self._layout.shapes[table_name][0])
        is_active_by_table = {
            "transitions": ~self._is_sequence_start,
            "bias": np.ones_like(self._is_sequence_start),
            "start": self._is_sequence_start,
            "end": np.roll(self._is_sequence_start, -1),
        }
        frame_indices = np.flatnonzero(is_active_by_table[table_name])
        return Overflow(frame_indices, np.zeros_like(frame_indices), np.ones(len(frame_indices)))

    def _get_slots(self, table_name: str) -> Inputs | None:
        """Returns the features of a table as sparse inputs, or None if the table has a single row."""
        inputs = self._inputs
        if table_name == "dense":
            assert inputs.dense is not None
            row_indices = np.arange(self._layout.shapes["dense"][0], dtype=np.int32)
            return Inputs(values=inputs.dense).replace(ids=np.broadcast_to(row_indices, inputs.dense.shape))
        return {"sparse": inputs, "moves": Inputs(ids=inputs.move_ids)}.get(table_name)

    def _gather_labels(self, labels: np.ndarray) -> np.ndarray:
        if labels.dtype != bool:
            return self._gather_cells(labels, self._layout.label_count - 1)
        padding_label_count = self._layout.label_count - labels.shape[-1]
        candidates = np.pad(self._gather_cells(labels), ((0, 0), (0, 0), (0, padding_label_count)))
        candidates[..., -1] = ~self._frame_lanes.mask
        return candidates

    def _gather_weighting(self) -> Inputs:
        fields: dict[str, Any] = {}
        if self._inputs.weights is not None:
            sequence_weights = np.ravel(self._inputs.weights)[self._cell_indices[self._is_sequence_start]]
            fields["weights"] = self._gather_sequences(sequence_weights.astype(self._dtype))
            fields["resets"] = ~self._sequence_lanes.mask | self._sequence_lanes.resets
        if self._inputs.frame_weights is not None:
            fields["frame_weights"] = self._gather_cells(self._inputs.frame_weights).astype(self._dtype)
            fields["mask"] = np.ones(self._frame_lanes.source.shape, bool)
        return Inputs(**fields)

    def _gather_cells(self, cells: ArrayLike, fill_value: int = 0) -> np.ndarray:
        """Moves an array with the leading axes `(batch, time)` of the inputs to the new rows."""
        flat_cells = np.reshape(cells, (-1, *np.shape(cells)[2:]))
        return self._frame_lanes.gather(flat_cells[self._cell_indices], fill_value)

    def _gather_sequences(self, sequence_values: np.ndarray) -> np.ndarray:
        """Repeats each sequence's value at its frames and at its boundary frames."""
        return self._sequence_lanes.gather(sequence_values.repeat(self._lengths + BOUNDARY_FRAME_COUNT))


def _pack_sequences(lengths: Int[np.ndarray, " sequences"]) -> batching.Lanes:
    """Packs the sequences into a bucketed shape. In a small corpus, which needs every update, each has its own row."""
    row_length = batching.round_up_to_bucket(int(lengths.max()), minimum=_MIN_ROW_LENGTH, subdivisions=2)
    if len(lengths) * row_length <= _MAX_UNPACKED_CELLS:
        source = batching.one_a_row(lengths, np.arange(len(lengths))).source[:, :row_length]
    else:
        source = batching.pack(lengths, tight=True, longest=row_length).source
    row_count = batching.round_up_to_bucket(len(source), minimum=batching.ceil_div(_MIN_BUCKET_SIZE, row_length))
    source = np.pad(source, ((0, row_count - len(source)), (0, 0)), constant_values=-1)
    return batching.Lanes(source, batching.Lanes(source).gather(batching.segment_positions(lengths) == 0))


def _build_constraint_scores(spec: StackSpec, padded_label_count: int) -> Float[np.ndarray, "labels labels"]:
    is_allowed = np.zeros((padded_label_count, padded_label_count), bool)
    states = [*range(spec.labels), -1]
    is_allowed[np.ix_(states, states)] = True if spec.constraints is None else spec.constraints.allowed
    is_allowed[-1, -1] = True
    return np.where(is_allowed, 0, -np.inf)


def _count_label_axes(table_name: str) -> int:
    return 2 if table_name in _PAIR_TABLE_NAMES else 1


def _choose_bucket_size(size: int) -> int:
    """Returns the padded length of a vector that has int32 indices."""
    bucket_size = batching.round_up_to_bucket(size, minimum=_MIN_BUCKET_SIZE, subdivisions=2)
    if bucket_size > np.iinfo(np.int32).max:
        raise InputError(f"online training cannot index {size:,} weights or feature values; use algorithm='lbfgs'")
    return bucket_size
