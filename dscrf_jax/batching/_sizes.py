"""Integer arithmetic for array sizes and ragged offsets."""

from collections.abc import Sequence
from typing import Protocol, Self

import numpy as np

from dscrf_jax._array_types import Int


class _SupportsFloorDivision(Protocol):
    def __neg__(self) -> Self: ...
    def __floordiv__(self, denominator: int, /) -> Self: ...


def ceil_div[T: _SupportsFloorDivision](numerator: T, denominator: int) -> T:
    """Divides integers and rounds up.

    Args:
        numerator: An integer or an integer array.
        denominator: A positive integer.

    Returns:
        `ceil(numerator / denominator)`, computed exactly.

    Examples:
        >>> ceil_div(7, 2)
        4
    """
    return -(-numerator // denominator)


def round_up(size: int, multiple: int) -> int:
    """Rounds a size up to a multiple.

    Args:
        size: A non-negative integer.
        multiple: A positive integer.

    Returns:
        The smallest multiple of `multiple` that is at least `size`.
    """
    return ceil_div(size, multiple) * multiple


def round_up_to_bucket(size: int, *, minimum: int = 1, factor: int = 2, subdivisions: int = 1) -> int:
    """Rounds a size up to a geometric grid, so that jitted functions see few distinct shapes.

    Args:
        size: The size to round.
        minimum: The smallest bucket. The buckets are `minimum * factor**k`.
        factor: The ratio of consecutive buckets.
        subdivisions: Adds buckets at multiples of `1 / subdivisions` of the next smaller one, which bounds the
            padding at that fraction of `size`.

    Returns:
        The smallest bucket that is at least `size`.

    Examples:
        >>> round_up_to_bucket(70), round_up_to_bucket(70, minimum=16, factor=4), round_up_to_bucket(70, subdivisions=8)
        (128, 256, 72)
    """
    if size <= minimum:
        return minimum
    lower_bucket = minimum
    while lower_bucket * factor < size:
        lower_bucket *= factor
    if subdivisions == 1:
        return lower_bucket * factor
    return round_up(size, max(1, lower_bucket // subdivisions))


def segment_offsets(lengths: Sequence[int] | Int[np.ndarray, " segments"]) -> Int[np.ndarray, " offsets"]:
    """Computes where concatenated segments start and end.

    Args:
        lengths: The length of each segment.

    Returns:
        `segments + 1` int64 offsets. Segment `i` is `offsets[i]:offsets[i + 1]`.

    Examples:
        >>> segment_offsets([2, 0, 3]).tolist()
        [0, 2, 2, 5]
    """
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(np.asarray(lengths, np.int64), out=offsets[1:])
    return offsets


def segment_positions(lengths: Sequence[int] | Int[np.ndarray, " segments"]) -> Int[np.ndarray, " elements"]:
    """Computes the position of each element within its segment.

    Args:
        lengths: The length of each segment.

    Returns:
        The concatenation of `arange(length)` over `lengths`.

    Examples:
        >>> segment_positions([2, 0, 3]).tolist()
        [0, 1, 0, 1, 2]
    """
    offsets = segment_offsets(lengths)
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.asarray(lengths, np.int64))
