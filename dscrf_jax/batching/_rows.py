"""Applies jitted functions to independent rows, such as vectors or images, in blocks of one shape."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dscrf_jax import progress
from dscrf_jax._array_types import Shaped
from dscrf_jax.batching._sizes import round_up_to_bucket
from dscrf_jax.batching._threads import map_blocks

_MIN_BLOCK_ROWS = 16


def choose_block_size(row_count: int, max_rows: int) -> int:
    """Chooses a block size from few candidates, so that few shapes are compiled.

    Args:
        row_count: The total number of rows.
        max_rows: The largest allowed block.

    Returns:
        The smallest power of 4 from 16 that holds `row_count` rows, capped at `max_rows`.
    """
    return max(1, min(round_up_to_bucket(row_count, minimum=_MIN_BLOCK_ROWS, factor=4), max_rows))


def pad_rows(array: Shaped[np.ndarray, "rows ..."], start_row: int, row_count: int) -> Shaped[np.ndarray, "size ..."]:
    """Slices a block of rows, and pads it with zeros past the end of the array.

    Args:
        array: The source array.
        start_row: The index of the first row.
        row_count: The number of rows to return.

    Returns:
        `array[start_row : start_row + row_count]`, padded to `row_count` rows.
    """
    block = array[start_row : start_row + row_count]
    if len(block) == row_count:
        return block
    return np.pad(block, [(0, row_count - len(block))] + [(0, 0)] * (block.ndim - 1))


def map_rows(function: Callable[..., Any], *arrays: np.ndarray, max_rows: int, description: str = "predicting") -> Any:
    """Applies a jitted function to blocks of rows on all cores.

    Args:
        function: Takes one block of each array, and returns a pytree of arrays with one row per input row.
        *arrays: Arrays with the same number of rows.
        max_rows: The largest block.
        description: The label of the progress bar.

    Returns:
        The pytree of concatenated outputs as NumPy arrays, without the padding rows.

    Examples:
        >>> map_rows(lambda rows: 2 * rows, np.arange(5), max_rows=2).tolist()
        [0, 2, 4, 6, 8]
    """
    import jax

    row_count = len(arrays[0])
    block_size = choose_block_size(row_count, max_rows)
    with progress.create_bar(description, "rows", row_count) as progress_bar:

        def evaluate_block(start: int) -> Any:
            progress_bar.update(min(block_size, row_count - start))
            return function(*(pad_rows(array, start, block_size) for array in arrays))

        block_outputs = map_blocks(evaluate_block, range(0, max(row_count, 1), block_size))
    return jax.tree.map(lambda *blocks: np.concatenate(blocks)[:row_count], *block_outputs)
