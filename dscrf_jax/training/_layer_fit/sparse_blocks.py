"""The block of a sparse weight table that one microbatch reads.

The trained cells of a table are stored as a flat vector, in the order of a `CsrPattern`. Each microbatch gathers a
local table with rows for only its own attributes, which stays in cache however large the vocabulary is. A rare
attribute gets no local row: its few weights are scattered directly into the scores. An attribute that has a weight
for every column is copied as one slice, with no index for each weight.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from dscrf_jax import batching, model
from dscrf_jax._pytree import STATIC, PyTreeNode
from dscrf_jax.features import Overflow
from dscrf_jax.model import AttributeIndex, BatchOverflow, Inputs, LayerParams

# For an attribute with n occurrences and k weights, a local row saves about (n - 1) (k - 1) operations.
_OPERATIONS_PER_LOCAL_ROW = 2
_SLICE_GATHER = lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(), start_index_map=(0,))
_SLICE_SCATTER = lax.ScatterDimensionNumbers((1,), inserted_window_dims=(), scatter_dims_to_operand_dims=(0,))
_EMPTY_OVERFLOW = Overflow(np.zeros(0, int), np.zeros(0, int), np.zeros(0))


class CsrPattern(NamedTuple):
    """The trained cells of a table, in compressed sparse row format.

    Attributes:
        row_offsets: Row `i` has the weights from `row_offsets[i]` up to `row_offsets[i + 1]`.
        columns: The column of each weight.
        column_count: The number of columns.
        has_full_rows: Whether to copy the rows that have every column as slices. It pays only if they are common.
    """

    row_offsets: Int[np.ndarray, " rows+1"]
    columns: Int[np.ndarray, " weights"]
    column_count: int
    has_full_rows: bool

    @classmethod
    def from_mask(cls, is_trained: np.ndarray, has_full_rows: bool) -> "CsrPattern":
        row_indices, columns = np.divmod(np.flatnonzero(is_trained), is_trained.shape[1])
        row_sizes = np.bincount(row_indices, minlength=len(is_trained))
        return cls(batching.segment_offsets(row_sizes), columns.astype(np.int32), is_trained.shape[1], has_full_rows)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the full table."""
        return len(self.row_offsets) - 1, self.column_count

    def to_coordinates(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the row and the column of each weight."""
        row_sizes = np.diff(self.row_offsets)
        return np.repeat(np.arange(len(row_sizes)), row_sizes), self.columns

    def get_row_sizes(self, row_indices: np.ndarray) -> np.ndarray:
        return self.row_offsets[row_indices + 1] - self.row_offsets[row_indices]

    def find_full_rows(self, row_indices: np.ndarray) -> np.ndarray:
        """Returns whether each of these rows is copied as a slice."""
        return (self.get_row_sizes(row_indices) == self.column_count) & self.has_full_rows

    def list_weight_indices(self, row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices of these rows' weights, and for each weight, the position of its row in `row_indices`."""
        row_sizes = self.get_row_sizes(row_indices)
        segment_ids = np.repeat(np.arange(len(row_indices)), row_sizes)
        segment_index_offsets = self.row_offsets[row_indices] - batching.segment_offsets(row_sizes)[:-1]
        return np.arange(len(segment_ids)) + segment_index_offsets[segment_ids], segment_ids


class BlockSizes(NamedTuple):
    """The variable dimensions of a `SparseWeightBlock`."""

    row_count: int
    table_weight_count: int
    direct_weight_count: int
    index_entry_count: int
    slot_count: int
    overflow_size: int


class BlockWeights(NamedTuple):
    """The weights that a `SparseWeightBlock` reads from the flat vector, or their gradient."""

    slices: Float[Array, "rows columns"] | None
    cells: Float[Array, " table+direct"]


class SparseWeightBlock(PyTreeNode):
    """The indices that map the flat weight vector to one microbatch's local table and scores.

    Attributes:
        inputs: The frames' attributes, renumbered as rows of the local table.
        slice_starts: For each local row, the start of its slice of the flat vector, or None if the pattern has no full
            rows. The slice of a row that is not full is in the zeros that follow the last weight.
        weight_indices: The index in the flat vector of each local table weight, followed by each direct weight.
        table_indices: The index of each local table weight in the flattened local table.
        score_indices: The index of each direct weight in the flattened scores.
        direct_values: The attribute value that multiplies each direct weight.
        row_count: The number of rows of the local table. No frame reads the last one.
        column_count: The number of columns of the local table.
    """

    inputs: Inputs
    slice_starts: Int[ArrayLike, " rows"] | None
    weight_indices: Int[ArrayLike, " table+direct"]
    table_indices: Int[ArrayLike, " table"]
    score_indices: Int[ArrayLike, " direct"]
    direct_values: Float[ArrayLike, " direct"]
    row_count: int = dataclasses.field(metadata=STATIC)
    column_count: int = dataclasses.field(metadata=STATIC)

    def gather_weights(self, weights: Float[Array, " weights"]) -> BlockWeights:
        """Reads the flat vector. If the local table has padding columns, a slice extends into the next row."""
        slices = None
        if self.slice_starts is not None:
            starts = jnp.expand_dims(self.slice_starts, 1)
            slices = lax.gather(weights, starts, _SLICE_GATHER, (self.column_count,), mode="promise_in_bounds")
        return BlockWeights(slices, _gather(weights, self.weight_indices))

    def add_gradient(self, total: Float[Array, " weights"], gradient: BlockWeights) -> Float[Array, " weights"]:
        """Adds the gradient of `gather_weights`' result to that of the flat vector, and touches no other entries."""
        if self.slice_starts is not None and gradient.slices is not None:
            starts = jnp.expand_dims(self.slice_starts, 1)
            total = lax.scatter_add(total, starts, gradient.slices, _SLICE_SCATTER, mode="promise_in_bounds")
        return _scatter_add(total, self.weight_indices, gradient.cells)

    def build_table(self, weights: BlockWeights) -> Float[Array, "rows columns"]:
        """Returns the local table."""
        local_table = weights.slices
        if local_table is None:
            local_table = jnp.zeros((self.row_count, self.column_count), weights.cells.dtype)
        return _scatter_add(local_table, self.table_indices, weights.cells[: jnp.size(self.table_indices)])

    def compute_emissions(
        self, weights: BlockWeights, is_state: Bool[Array, " columns"]
    ) -> Float[Array, "batch time columns"]:
        """Returns the scores that the sparse attributes give to each frame and state. A padding column gets 0."""
        if weights.slices is not None:
            weights = weights._replace(slices=jnp.where(is_state, weights.slices, 0))
        scores = model.layer_emissions(LayerParams(sparse=self.build_table(weights)), self.inputs)
        direct_weights = weights.cells[jnp.size(self.table_indices) :]
        return _scatter_add(scores, self.score_indices, direct_weights * self.direct_values)

    def get_sizes(self) -> BlockSizes:
        attribute_index = self.inputs.transposed
        return BlockSizes(
            row_count=self.row_count,
            table_weight_count=np.size(self.table_indices),
            direct_weight_count=np.size(self.score_indices),
            index_entry_count=0 if attribute_index is None else np.size(attribute_index.frames),
            slot_count=np.asarray(self.inputs.ids).shape[-1],
            overflow_size=0 if self.inputs.overflow is None else np.size(self.inputs.overflow.ids),
        )

    def pad_to(self, block_sizes: BlockSizes) -> "SparseWeightBlock":
        """Pads the block. A padding weight goes to a row that no frame reads, or has the value 0."""
        table_weight_indices, direct_weight_indices = np.split(
            np.asarray(self.weight_indices), [np.size(self.table_indices)]
        )
        weight_indices = np.concatenate(
            [
                _pad_last_axis(table_weight_indices, block_sizes.table_weight_count),
                _pad_last_axis(direct_weight_indices, block_sizes.direct_weight_count),
            ]
        )
        last_cell_index = block_sizes.row_count * self.column_count - 1
        return SparseWeightBlock(
            inputs=self._pad_inputs(block_sizes),
            slice_starts=None
            if self.slice_starts is None
            else _pad_last_axis(self.slice_starts, block_sizes.row_count),
            weight_indices=weight_indices,
            table_indices=_pad_last_axis(self.table_indices, block_sizes.table_weight_count, last_cell_index),
            score_indices=_pad_last_axis(self.score_indices, block_sizes.direct_weight_count),
            direct_values=_pad_last_axis(self.direct_values, block_sizes.direct_weight_count),
            row_count=block_sizes.row_count,
            column_count=self.column_count,
        )

    def _pad_inputs(self, block_sizes: BlockSizes) -> Inputs:
        ids = _pad_last_axis(np.asarray(self.inputs.ids), block_sizes.slot_count, -1)
        values = None if self.inputs.values is None else _pad_last_axis(self.inputs.values, block_sizes.slot_count)
        attribute_index = self.inputs.transposed
        if attribute_index is not None:
            row_offsets = np.asarray(attribute_index.starts)
            attribute_index = AttributeIndex(
                _pad_last_axis(attribute_index.values, block_sizes.index_entry_count),
                _pad_last_axis(attribute_index.frames, block_sizes.index_entry_count),
                _pad_last_axis(row_offsets, block_sizes.row_count + 1, row_offsets[-1]),
            )
        overflow = None
        if block_sizes.overflow_size:
            overflow_entries = _EMPTY_OVERFLOW if self.inputs.overflow is None else self.inputs.overflow.to_entries()
            overflow = BatchOverflow.pad_entries(overflow_entries, ids[..., 0].size, block_sizes.overflow_size)
        return self.inputs.replace(ids=ids, values=values, transposed=attribute_index, overflow=overflow)


def build_sparse_block(
    pattern: CsrPattern,
    ids: np.ndarray,
    mask: np.ndarray,
    column_count: int,
    *,
    is_emission_table: bool,
    values: np.ndarray | None = None,
    overflow: Overflow | None = None,
) -> SparseWeightBlock:
    """Builds the block that a microbatch reads.

    Args:
        pattern: The trained cells of the whole table.
        ids: The attribute in each slot, of shape `(batch, time, slots)`.
        mask: The unmasked frames, of shape `(batch, time)`.
        column_count: The number of columns of the local table.
        is_emission_table: True for the `sparse` table, and false for the `moves` table. Only the former has direct
            weights for rare attributes, and a transposed index for its gradient.
        values: The value in each slot. None means 1.
        overflow: The attributes that did not fit in the slots.

    Returns:
        The block, as NumPy arrays.
    """
    attribute_count = len(pattern.row_offsets) - 1
    dtype = jnp.result_type(float)

    # The entries are the filled slots, followed by the overflow.
    filled_slot_indices = np.flatnonzero((ids >= 0) & (ids < attribute_count) & mask[..., None])
    entry_attribute_ids = ids.ravel()[filled_slot_indices]
    if overflow is not None:
        is_present = (overflow.ids >= 0) & (overflow.ids < attribute_count) & mask.ravel()[overflow.frames]
        overflow = _select_entries(overflow, is_present)
        entry_attribute_ids = np.append(entry_attribute_ids, overflow.ids)
    table_attribute_ids, local_row_by_entry = _assign_local_rows(
        pattern, entry_attribute_ids, allow_direct=is_emission_table
    )
    local_row_by_slot, overflow_local_rows = np.split(local_row_by_entry, [len(filled_slot_indices)])
    row_count = len(table_attribute_ids) + 1

    local_attribute_ids = np.full(ids.shape, -1, np.int32)
    local_attribute_ids.ravel()[filled_slot_indices] = local_row_by_slot
    local_attribute_values = None if values is None else np.where(local_attribute_ids < 0, 0, values).astype(dtype)
    inputs = Inputs().replace(ids=local_attribute_ids, values=local_attribute_values, mask=mask)
    if is_emission_table:
        inputs = model.by_attribute(inputs, row_count)
    inputs = inputs.replace(mask=None)

    direct_slot_indices = filled_slot_indices[local_row_by_slot < 0]
    direct_frame_indices = direct_slot_indices // ids.shape[-1]
    direct_entry_values = (
        np.ones(len(direct_slot_indices), dtype) if values is None else values.ravel()[direct_slot_indices]
    )
    if overflow is not None:
        is_direct_entry = overflow_local_rows < 0
        direct_frame_indices = np.append(direct_frame_indices, overflow.frames[is_direct_entry])
        direct_entry_values = np.append(direct_entry_values, overflow.values[is_direct_entry])
        table_overflow = _select_entries(overflow._replace(ids=overflow_local_rows), ~is_direct_entry)
        inputs = inputs.replace(overflow=BatchOverflow.from_entries(table_overflow, mask.shape))

    is_full_row = pattern.find_full_rows(table_attribute_ids)
    slice_starts = np.full(row_count, len(pattern.columns), np.int32)
    slice_starts[np.flatnonzero(is_full_row)] = pattern.row_offsets[table_attribute_ids[is_full_row]]
    partial_rows = np.flatnonzero(~is_full_row)
    table_weight_indices, partial_row_by_weight = pattern.list_weight_indices(table_attribute_ids[partial_rows])
    local_row_by_weight = partial_rows[partial_row_by_weight]
    direct_weight_indices, direct_entry_indices = pattern.list_weight_indices(
        entry_attribute_ids[local_row_by_entry < 0]
    )
    return SparseWeightBlock(
        inputs=inputs,
        slice_starts=slice_starts if pattern.has_full_rows else None,
        weight_indices=np.concatenate([table_weight_indices, direct_weight_indices]).astype(np.int32),
        table_indices=(local_row_by_weight * column_count + pattern.columns[table_weight_indices]).astype(np.int32),
        score_indices=(
            direct_frame_indices[direct_entry_indices] * column_count + pattern.columns[direct_weight_indices]
        ).astype(np.int32),
        direct_values=direct_entry_values[direct_entry_indices].astype(dtype),
        row_count=row_count,
        column_count=column_count,
    )


def _assign_local_rows(
    pattern: CsrPattern, entry_attribute_ids: np.ndarray, allow_direct: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the attributes that get a local row, and each entry's local row, which is -1 if it has none."""
    attribute_ids, occurrence_counts = np.unique(entry_attribute_ids, return_counts=True)
    weight_counts = pattern.get_row_sizes(attribute_ids)
    has_local_row = weight_counts > 0
    if allow_direct:
        saved_operations = (occurrence_counts - 1) * (weight_counts - 1)
        has_local_row &= (saved_operations > _OPERATIONS_PER_LOCAL_ROW) | pattern.find_full_rows(attribute_ids)
    # A lookup table is faster than `return_inverse=True`, which needs an argsort.
    row_by_attribute = np.empty(len(pattern.row_offsets) - 1, np.int32)
    row_by_attribute[attribute_ids] = np.where(has_local_row, np.cumsum(has_local_row) - 1, -1)
    return attribute_ids[has_local_row], row_by_attribute[entry_attribute_ids]


def _select_entries(overflow: Overflow, is_selected: np.ndarray) -> Overflow:
    return Overflow(*(array[is_selected] for array in overflow))


def _pad_last_axis(array: ArrayLike, padded_length: int, fill_value: ArrayLike = 0) -> np.ndarray:
    array = np.asarray(array)
    pad_widths = [(0, 0)] * (array.ndim - 1) + [(0, padded_length - array.shape[-1])]
    return np.pad(array, pad_widths, constant_values=fill_value)


def _gather(array: Array, indices: ArrayLike) -> Array:
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _scatter_add(array: Array, flat_indices: ArrayLike, values: Array) -> Array:
    flat_sums = array.ravel().at[flat_indices].add(values, mode="promise_in_bounds", wrap_negative_indices=False)
    return flat_sums.reshape(array.shape)
