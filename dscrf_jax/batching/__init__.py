"""Packs ragged sequences into a few fixed shapes, and distributes work across threads, devices and disk.

Importing this package does not import JAX.
"""

from dscrf_jax.batching._lanes import (
    Lanes,
    batch_by_length,
    by_class,
    choose_lane_length,
    one_a_row,
    pack,
    split_lengths,
    split_sequences,
)
from dscrf_jax.batching._rows import choose_block_size, map_rows, pad_rows
from dscrf_jax.batching._sizes import ceil_div, round_up, round_up_to_bucket, segment_offsets, segment_positions
from dscrf_jax.batching._spool import Spool
from dscrf_jax.batching._threads import map_blocks, map_reduce, map_sum, map_threads

__all__ = [
    "Lanes",
    "Spool",
    "batch_by_length",
    "by_class",
    "ceil_div",
    "choose_block_size",
    "choose_lane_length",
    "map_blocks",
    "map_reduce",
    "map_rows",
    "map_sum",
    "map_threads",
    "one_a_row",
    "pack",
    "pad_rows",
    "round_up",
    "round_up_to_bucket",
    "segment_offsets",
    "segment_positions",
    "split_lengths",
    "split_sequences",
]
