"""One layer's training data, in microbatches of few shapes that threads and devices evaluate in parallel.

XLA runs the many small steps of a chain on a single core, so on a CPU each core gets a thread with its own
microbatches.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from dscrf_jax import batching, limits
from dscrf_jax.batching import devices
from dscrf_jax.model import BatchOverflow, Inputs
from dscrf_jax.training._layer_fit.bucketing import PaddingRule
from dscrf_jax.training._layer_fit.feature_counts import Shard
from dscrf_jax.training._layer_fit.sparse_blocks import BlockSizes, CsrPattern, SparseWeightBlock, build_sparse_block

# Sizes are numbers of scores: rows * time * states. On a CPU, a dense microbatch's temporaries fit in the cache. A
# sparse microbatch shares the cache with its local table.
_SCORES_PER_DENSE_MICROBATCH = 150_000
_SCORES_PER_SPARSE_MICROBATCH = 130_000
_SCORES_PER_ACCELERATOR_MICROBATCH = 2**26
_MIN_SCORES_PER_THREAD = 50_000
_MIN_ROWS_PER_MICROBATCH = 16
_MAX_SCORES_FOR_MIN_ROWS = 2**22  # A microbatch has fewer than `_MIN_ROWS_PER_MICROBATCH` rows if it would exceed this.
_MAX_WIDE_TOKEN_PADDING = 2**22  # Entries of a table's blocks. Beyond this, a second compiled shape costs less.


class Microbatch(NamedTuple):
    """Consecutive rows of the training data.

    Attributes:
        inputs: The inputs without attribute ids. Masked dense features are zero.
        labels: The labels or candidates.
        sparse_blocks: The attribute ids, in a block for each sparse table.
        batch_index: The index of the global batch that this microbatch belongs to.
    """

    inputs: Inputs
    labels: Array | np.ndarray
    sparse_blocks: dict[str, SparseWeightBlock]
    batch_index: Int[Array | np.ndarray, "1"]


class _MicrobatchSizes(NamedTuple):
    label_shape: tuple[int, ...]
    block_sizes: dict[str, BlockSizes]


_MicrobatchStore = list[Microbatch] | batching.Spool


class MicrobatchSet:
    """The microbatches of a layer, grouped into global batches that have one microbatch per device.

    The global batches stay on the devices. If the shards are on disk, so are the microbatches.

    Args:
        shards: The layer's inputs and labels.
        csr_patterns: The trained cells of each sparse table.
        state_count: The number of states, including padding.
        padding_rule: The padding rule.
        mesh: The devices, or None for the default device.

    Attributes:
        mesh: As above.
        batch_count: The number of global batches.
        thread_count: The number of threads that evaluate them.
    """

    def __init__(
        self,
        shards: Sequence[Shard] | batching.Spool,
        csr_patterns: dict[str, CsrPattern],
        state_count: int,
        padding_rule: PaddingRule,
        mesh: Mesh | None,
    ) -> None:
        self.mesh = mesh
        self._padding_rule = padding_rule
        self.thread_count = limits.get_core_count() if mesh is None and jax.default_backend() == "cpu" else 1
        self._device_count = 1 if mesh is None else mesh.size
        self._spool_directory = shards.directory if isinstance(shards, batching.Spool) else None

        self._microbatches = self._pad_to_common_shapes(*self._split_shards(shards, csr_patterns, state_count))
        self.batch_count = len(self._microbatches) // self._device_count
        self.thread_count = min(self.thread_count, batching.round_up_to_bucket(self.batch_count))
        self._device_batches: list[Microbatch] | None = None
        if isinstance(self._microbatches, list):
            self._device_batches = []
            while self._microbatches:
                self._device_batches.append(self._load_batch(0))
                del self._microbatches[: self._device_count]

    def accumulate[Total](
        self,
        add_batch: Callable[[Total, Microbatch], Total],
        initial_totals: Sequence[Total],
        batch_indices: Sequence[int],
    ) -> list[Total]:
        """Folds `add_batch` over some global batches, of which each thread takes a strided share.

        This is a fold instead of a `batching.map_reduce` so that `add_batch` can update a donated total in place. A map
        would allocate a whole gradient for each batch, and add it in a second pass.

        Args:
            add_batch: A jitted function that adds a batch to a total.
            initial_totals: One total per thread.
            batch_indices: The batches to add.

        Returns:
            The final total of each thread.
        """

        def accumulate_in_thread(thread_index: int) -> Total:
            thread_total = initial_totals[thread_index]
            for batch_index in batch_indices[thread_index :: self.thread_count]:
                thread_total = add_batch(thread_total, self.get_batch(batch_index))
                if self._device_batches is None:
                    jax.block_until_ready(thread_total)  # Otherwise the enqueued batches would fill the memory.
            return thread_total

        return self._map_threads(accumulate_in_thread, range(self.thread_count))

    def get_batch(self, batch_index: int) -> Microbatch:
        return self._load_batch(batch_index) if self._device_batches is None else self._device_batches[batch_index]

    def replace_mask(self, mask: np.ndarray) -> "MicrobatchSet":
        """Returns a copy in which more frames are masked. The set must come from a single shard in memory."""
        assert self._device_batches is not None
        row_count = len(self._device_batches[0].labels) * self.batch_count
        padded_mask = np.pad(mask[:row_count], ((0, max(0, row_count - len(mask))), (0, 0)))
        batch_masks = padded_mask.reshape(self.batch_count, self._device_count, -1, mask.shape[1])
        masked_batches = []
        for device_masks, batch in zip(batch_masks, self._device_batches, strict=True):
            batch_mask = devices.concatenate_across_devices(list(device_masks), self.mesh)
            masked_batches.append(batch._replace(inputs=batch.inputs.replace(mask=batch_mask)))
        masked_microbatch_set = copy.copy(self)
        masked_microbatch_set._device_batches = masked_batches
        return masked_microbatch_set

    def _split_shards(
        self, shards: Iterable[Shard], csr_patterns: dict[str, CsrPattern], state_count: int
    ) -> tuple[_MicrobatchStore, list[_MicrobatchSizes]]:
        """Returns the unpadded microbatches, and the sizes of each."""

        def build_microbatch(row_group: Shard) -> Microbatch:
            return _build_microbatch(*row_group, csr_patterns, state_count)

        microbatches = self._create_store()
        sizes = []
        row_count_by_length: dict[int, int] = {}
        for inputs, labels in shards:
            row_count = batching.ceil_div(self._padding_rule.row_count, self._device_count) or _choose_row_count(
                inputs, state_count, self._device_count, self.thread_count
            )
            row_count = row_count_by_length.setdefault(np.asarray(inputs.mask).shape[1], row_count)
            row_groups = _split_rows(inputs, labels, row_count, self._device_count)
            for microbatch in self._map_threads(build_microbatch, row_groups):
                microbatches.append(microbatch)
                block_sizes = {table_name: block.get_sizes() for table_name, block in microbatch.sparse_blocks.items()}
                sizes.append(_MicrobatchSizes(microbatch.labels.shape, block_sizes))
        return microbatches, sizes

    def _pad_to_common_shapes(self, microbatches: _MicrobatchStore, sizes: list[_MicrobatchSizes]) -> _MicrobatchStore:
        """Pads and numbers the microbatches. It empties a list as it goes, so that the data is in memory only once."""
        common_sizes = _choose_common_sizes(sizes, self._device_count)
        padded_microbatches = self._create_store()
        for microbatch_index in range(len(microbatches)):
            microbatch = microbatches.pop(0) if isinstance(microbatches, list) else microbatches[microbatch_index]
            padded_blocks = {
                table_name: block.pad_to(
                    self._padding_rule.round_up_block_sizes(common_sizes[microbatch_index][table_name])
                )
                for table_name, block in microbatch.sparse_blocks.items()
            }
            batch_index = np.array([microbatch_index // self._device_count], np.int32)
            padded_microbatches.append(microbatch._replace(sparse_blocks=padded_blocks, batch_index=batch_index))
        return padded_microbatches

    def _map_threads[Item, Output](self, function: Callable[[Item], Output], items: Iterable[Item]) -> list[Output]:
        if self.thread_count == 1:
            return list(map(function, items))
        return batching.map_threads(function, items)

    def _create_store(self) -> _MicrobatchStore:
        return batching.Spool(self._spool_directory) if self._spool_directory else []

    def _load_batch(self, batch_index: int) -> Microbatch:
        """Transfers the microbatches of one global batch to their devices."""
        first_microbatch_index = batch_index * self._device_count
        microbatches = [self._microbatches[first_microbatch_index + offset] for offset in range(self._device_count)]
        return devices.concatenate_across_devices(microbatches, self.mesh)


def _choose_common_sizes(sizes: list[_MicrobatchSizes], device_count: int) -> list[dict[str, BlockSizes]]:
    """Returns for each microbatch the largest block sizes of its group.

    A group has one label shape. If tokens with very many attributes would cause too much padding, the global batches
    with more than twice the median number of direct weights and overflow entries form separate groups.
    """
    entry_counts = [
        sum(block.direct_weight_count + block.overflow_size for block in block_sizes.values())
        for _, block_sizes in sizes
    ]
    batch_entry_counts = np.reshape(entry_counts, (-1, device_count)).max(1).repeat(device_count)
    is_wide = batch_entry_counts > 2 * np.median(batch_entry_counts)
    narrow_entry_counts = batch_entry_counts[~is_wide]
    saved_entry_count = (batch_entry_counts.max() - narrow_entry_counts.max()) * len(narrow_entry_counts)
    is_wide &= saved_entry_count > _MAX_WIDE_TOKEN_PADDING

    max_sizes_by_group: dict[tuple[tuple[int, ...], bool], dict[str, BlockSizes]] = {}
    common_sizes = []
    for (label_shape, block_sizes), is_batch_wide in zip(sizes, is_wide.tolist(), strict=True):
        max_sizes = max_sizes_by_group.setdefault((label_shape, is_batch_wide), dict(block_sizes))
        for table_name, table_sizes in block_sizes.items():
            max_sizes[table_name] = BlockSizes._make(map(max, table_sizes, max_sizes[table_name]))
        common_sizes.append(max_sizes)  # The rest of the group updates it in place.
    return common_sizes


def _choose_row_count(inputs: Inputs, state_count: int, device_count: int, thread_count: int) -> int:
    """Returns the rows per microbatch that give all devices, and all threads worth using, equally many microbatches."""
    total_rows, row_length = np.asarray(inputs.mask).shape
    scores_per_row = row_length * state_count
    if jax.default_backend() != "cpu":
        max_scores_per_microbatch = _SCORES_PER_ACCELERATOR_MICROBATCH
    elif inputs.ids is None:
        max_scores_per_microbatch = _SCORES_PER_DENSE_MICROBATCH
    else:
        max_scores_per_microbatch = _SCORES_PER_SPARSE_MICROBATCH
    min_rows = min(_MIN_ROWS_PER_MICROBATCH, _MAX_SCORES_FOR_MIN_ROWS // scores_per_row)
    max_rows = max(max_scores_per_microbatch // scores_per_row, min_rows, 1)

    useful_thread_count = min(thread_count, total_rows, total_rows * scores_per_row // _MIN_SCORES_PER_THREAD)
    worker_count = device_count * max(1, useful_thread_count)
    microbatches_per_worker = batching.ceil_div(total_rows, max_rows * worker_count)
    row_count = batching.ceil_div(total_rows, worker_count * microbatches_per_worker)
    return batching.round_up(row_count, 8) if row_count > _MIN_ROWS_PER_MICROBATCH else row_count


def _split_rows(inputs: Inputs, labels: np.ndarray, row_count: int, device_count: int) -> Iterator[Shard]:
    """Yields groups of `row_count` consecutive rows, padded so that each device gets equally many groups."""
    mask = np.asarray(inputs.mask)
    row_length = mask.shape[1]
    used_row_count = int(np.flatnonzero(mask.any(1)).max(initial=0)) + 1
    overflow = None if inputs.overflow is None else inputs.overflow.to_entries()
    row_arrays = (inputs.replace(overflow=None), labels)
    for first_row_index in range(0, batching.round_up(used_row_count, row_count * device_count), row_count):
        group_inputs, group_labels = jax.tree.map(
            lambda array, first_row_index=first_row_index: batching.pad_rows(
                np.asarray(array), first_row_index, row_count
            ),
            row_arrays,
        )
        if overflow is not None:
            overflow_entries = overflow.take_frames(np.arange(row_count * row_length) + first_row_index * row_length)
            group_inputs = group_inputs.replace(
                overflow=BatchOverflow.from_entries(overflow_entries, (row_count, row_length))
            )
        yield group_inputs, group_labels


def _build_microbatch(
    inputs: Inputs, labels: np.ndarray, csr_patterns: dict[str, CsrPattern], state_count: int
) -> Microbatch:
    mask = np.asarray(inputs.mask)
    sparse_blocks = {}
    if "sparse" in csr_patterns:
        sparse_blocks["sparse"] = build_sparse_block(
            csr_patterns["sparse"],
            np.asarray(inputs.ids),
            mask,
            state_count,
            is_emission_table=True,
            values=None if inputs.values is None else np.asarray(inputs.values),
            overflow=None if inputs.overflow is None else inputs.overflow.to_entries(),
        )
    if "moves" in csr_patterns:
        move_ids = np.asarray(inputs.move_ids)
        sparse_blocks["moves"] = build_sparse_block(
            csr_patterns["moves"], move_ids, mask, state_count**2, is_emission_table=False
        )
    masked_dense_features = None if inputs.dense is None else np.where(mask[..., None], inputs.dense, 0)
    inputs = inputs.replace(dense=masked_dense_features, ids=None, values=None, move_ids=None, overflow=None, pins=None)
    if labels.dtype == bool:  # The model accepts fewer columns, but each label count would then be compiled.
        labels = np.pad(labels, ((0, 0), (0, 0), (0, state_count - labels.shape[-1])))
    return Microbatch(inputs, labels, sparse_blocks, np.zeros(1, np.int32))
