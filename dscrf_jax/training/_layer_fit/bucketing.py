"""The sizes to which a layer fit pads its arrays, so that fits on different data share compiled programs.

A small fit on sparse features would spend most of its time compiling. Its sequences are therefore repacked into rows of
a standard length, its microbatches have a standard number of rows, and every other size is a power of 2 with a generous
minimum. A large fit spends most of its time on evaluations, so it pads by an eighth at most.
"""

from typing import NamedTuple

import jax
import numpy as np

from dscrf_jax import batching
from dscrf_jax.model import BatchOverflow, Inputs
from dscrf_jax.training._layer_fit.feature_counts import Shard, find_sequence_starts
from dscrf_jax.training._layer_fit.sparse_blocks import BlockSizes

_MAX_SMALL_FIT_FRAMES = 2**16
_LANE_LENGTHS = (129, 257)  # Odd, since rows whose length is a power of 2 compete for the same cache lines.
_ROW_COUNTS = (4, 32)
_MAX_CELL_GROWTH = 1.25
_SLOT_MULTIPLE = 8
_LARGE_FIT_SUBDIVISIONS = 8

# The smallest sizes in a small fit, per frame of a microbatch. They hold typical word features.
_MIN_WEIGHTS_PER_FRAME = 8
_MIN_LOCAL_ROWS_PER_FRAME = 0.25
_MIN_TABLE_WEIGHTS_PER_FRAME = 2
_MIN_DIRECT_WEIGHTS_PER_FRAME = 4


class PaddingRule(NamedTuple):
    """The padding rule of one fit.

    Attributes:
        lanes: In a small fit, the new layout. Its `source` indexes the flattened cells of the original one.
        row_count: In a small fit, the rows per microbatch.
    """

    lanes: batching.Lanes | None
    row_count: int

    @classmethod
    def create_for_large_fit(cls) -> "PaddingRule":
        """Returns the rule that keeps the layout, and leaves the rows per microbatch to `MicrobatchSet`."""
        return cls(lanes=None, row_count=0)

    @classmethod
    def choose(cls, inputs: Inputs) -> "PaddingRule":
        """Returns the rule for a fit on one shard."""
        frame_indices = np.flatnonzero(np.asarray(inputs.mask))
        if inputs.ids is None or inputs.move_ids is not None or not 0 < len(frame_indices) <= _MAX_SMALL_FIT_FRAMES:
            return cls.create_for_large_fit()
        lengths = np.diff(np.flatnonzero(find_sequence_starts(inputs, frame_indices)), append=len(frame_indices))
        for lane_length in _LANE_LENGTHS:
            if lengths.max() > lane_length:
                continue
            lanes = batching.pack(lengths, tight=True, longest=lane_length)
            total_rows = len(lanes.source)
            if total_rows > _ROW_COUNTS[-1] and lanes.source.size > _MAX_CELL_GROWTH * np.asarray(inputs.mask).size:
                continue
            if jax.default_backend() == "cpu":
                row_count = _ROW_COUNTS[0] if total_rows <= 2 * _ROW_COUNTS[0] else _ROW_COUNTS[-1]
            else:
                row_count = batching.round_up_to_bucket(total_rows)
            return cls(batching.Lanes(lanes.gather(frame_indices, -1), lanes.resets), row_count)
        return cls.create_for_large_fit()

    def repack(self, shard: Shard) -> Shard:
        """Moves the frames of a small fit to the new layout. `shard` may mask more sequences than `choose` saw."""
        lanes = self.lanes
        if lanes is None:
            return shard
        inputs, labels = shard
        overflow = None if inputs.overflow is None else inputs.overflow.to_entries().take_frames(lanes.source.ravel())
        inputs, labels = jax.tree.map(
            lambda array: lanes.gather(np.reshape(array, (-1, *np.shape(array)[2:]))),
            (inputs.replace(overflow=None), labels),
        )
        return inputs.replace(
            resets=lanes.resets, overflow=BatchOverflow.from_entries(overflow, lanes.source.shape)
        ), labels

    def round_up_weight_count(self, weight_count: int) -> int:
        return self._round_up(weight_count, _MIN_WEIGHTS_PER_FRAME)

    def round_up_block_sizes(self, sizes: BlockSizes) -> BlockSizes:
        slot_count = sizes.slot_count if self.lanes is None else batching.round_up(sizes.slot_count, _SLOT_MULTIPLE)
        return sizes._replace(
            row_count=self._round_up(sizes.row_count, _MIN_LOCAL_ROWS_PER_FRAME),
            table_weight_count=self._round_up(sizes.table_weight_count, _MIN_TABLE_WEIGHTS_PER_FRAME),
            direct_weight_count=self._round_up(sizes.direct_weight_count, _MIN_DIRECT_WEIGHTS_PER_FRAME),
            index_entry_count=self._round_up(sizes.index_entry_count, slot_count),
            slot_count=slot_count,
        )

    def _round_up(self, size: int, min_size_per_frame: float) -> int:
        if self.lanes is None:
            return batching.round_up_to_bucket(size, subdivisions=_LARGE_FIT_SUBDIVISIONS)
        frame_count = self.row_count * self.lanes.source.shape[1]
        return batching.round_up_to_bucket(size, minimum=max(1, int(min_size_per_frame * frame_count)))
