"""Packs sequences end to end into rows of equal length ("lanes"), so that almost nothing is padding."""

import dataclasses
import functools
import heapq
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from dscrf_jax._array_types import Bool, Int, Shaped
from dscrf_jax.batching._sizes import ceil_div, round_up_to_bucket, segment_offsets, segment_positions

_MIN_LANE_LENGTH = 32
# Row counts are rounded up by at most 1/32, so that data sets of similar size, such as folds, share a compiled shape.
_ROW_BUCKET_SUBDIVISIONS = 32


@dataclasses.dataclass(frozen=True)
class Lanes:
    """A layout of concatenated frames in a `(rows, time)` grid.

    Attributes:
        source: For each cell, the index of its frame among the concatenated frames, or -1 for padding.
        resets: True where a sequence starts. None if each row holds one sequence.
    """

    source: Int[np.ndarray, "rows time"]
    resets: Bool[np.ndarray, "rows time"] | None = None

    @functools.cached_property
    def mask(self) -> Bool[np.ndarray, "rows time"]:
        """True for the cells that hold a frame."""
        return self.source >= 0

    def gather(self, frames: Shaped[np.ndarray, "frames ..."], fill: float = 0) -> Shaped[np.ndarray, "rows time ..."]:
        """Lays out per-frame values in the grid.

        Args:
            frames: One entry per frame, for all sequences concatenated.
            fill: The value of padding cells.

        Returns:
            A new array with the dtype of `frames`.
        """
        if len(frames):
            packed_frames = frames.take(self.source, 0)
        else:
            packed_frames = np.empty(self.source.shape + frames.shape[1:], frames.dtype)
        packed_frames[~self.mask] = fill
        return packed_frames

    def scatter(self, packed: Shaped[np.ndarray, "rows time ..."], frames: Shaped[np.ndarray, "frames ..."]) -> None:
        """Inverts `gather`, in place.

        Args:
            packed: Values in the grid.
            frames: The output array. Frames that are not in this grid keep their values.
        """
        frames[self.source[self.mask]] = packed[self.mask]

    def batches(self, max_frames: int) -> Iterator["Lanes"]:
        """Splits the rows into batches of one shape. Row counts are powers of 4, so that few shapes are compiled.

        Args:
            max_frames: The largest number of cells in a batch, unless a single row has more.

        Yields:
            Consecutive batches. The last one is padded with empty rows.
        """
        row_count, lane_length = self.source.shape
        batch_size = round_up_to_bucket(row_count, factor=4)
        while batch_size > 1 and batch_size * lane_length > max_frames:
            batch_size //= 4
        for start in range(0, row_count, batch_size):
            row_slice = slice(start, start + batch_size)
            pad_widths = ((0, max(0, row_slice.stop - row_count)), (0, 0))
            resets = None if self.resets is None else np.pad(self.resets[row_slice], pad_widths)
            yield Lanes(np.pad(self.source[row_slice], pad_widths, constant_values=-1), resets)


def pack(lengths: Int[np.ndarray, " sequences"], tight: bool = False, longest: int = 1) -> Lanes:
    """Packs sequences into lanes: in order of decreasing length, each goes into the emptiest lane that can hold it.

    Args:
        lengths: The number of frames in each sequence.
        tight: By default the lane length is a power of 2, so that batches share compiled code. A tight layout, for
            data that is evaluated many times, has the shortest possible odd length instead. With a power of 2, the
            rows of an array compete for the same cache lines.
        longest: A lower bound on the lane length.

    Returns:
        The layout, with `resets`.

    Examples:
        >>> pack(np.array([20, 30, 10])).mask.sum(1).tolist()
        [30, 30]
    """
    max_length = int(lengths.max(initial=longest))
    lane_length = max(_MIN_LANE_LENGTH // 2, max_length) | 1 if tight else choose_lane_length(max_length)
    frame_count = int(lengths.sum())
    lane_heap = [(0, row) for row in range(ceil_div(frame_count, lane_length))]  # Pairs of used cells and row.
    start_cells = np.zeros(len(lengths), np.int64)
    longest_first_indices = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    for sequence_index, length in zip(
        longest_first_indices.tolist(), lengths[longest_first_indices].tolist(), strict=True
    ):
        used_cells, row = lane_heap[0]
        if used_cells + length <= lane_length:
            heapq.heapreplace(lane_heap, (used_cells + length, row))
        else:
            used_cells, row = 0, len(lane_heap)
            heapq.heappush(lane_heap, (length, row))
        start_cells[sequence_index] = row * lane_length + used_cells
    row_count = round_up_to_bucket(len(lane_heap), subdivisions=_ROW_BUCKET_SUBDIVISIONS) if lane_heap else 0
    frame_index_by_cell = np.full(row_count * lane_length, -1, np.int64)
    frame_index_by_cell[_list_cells(start_cells, lengths)] = np.arange(frame_count)
    resets = np.zeros(len(frame_index_by_cell), bool)
    resets[start_cells[longest_first_indices]] = True
    return Lanes(frame_index_by_cell.reshape(-1, lane_length), resets.reshape(-1, lane_length))


def one_a_row(lengths: Int[np.ndarray, " sequences"], chosen: Int[np.ndarray, " rows"]) -> Lanes:
    """Lays out one sequence per row, as a pooled layer needs.

    Args:
        lengths: The number of frames in each sequence.
        chosen: The index of the sequence for each row.

    Returns:
        The layout, padded to a power of 2 and without `resets`.
    """
    positions = np.arange(choose_lane_length(int(lengths[chosen].max(initial=1))))
    frame_indices = segment_offsets(lengths)[:-1][chosen, None] + positions
    return Lanes(np.where(positions < lengths[chosen, None], frame_indices, -1))


def batch_by_length(
    lengths: Int[np.ndarray, " sequences"], max_frames: int
) -> Iterator[tuple[Int[np.ndarray, " rows"], Lanes]]:
    """Groups sequences of similar length into batches with one sequence per row.

    Args:
        lengths: The number of frames in each sequence.
        max_frames: As in `Lanes.batches`.

    Yields:
        The indices of a batch's sequences, and its layout. Rows past those indices are empty.
    """
    lane_lengths = np.array([choose_lane_length(length) for length in lengths.tolist()])
    for lane_length in np.unique(lane_lengths):
        sequence_indices = np.flatnonzero(lane_lengths == lane_length)
        for batch_index, lanes in enumerate(one_a_row(lengths, sequence_indices).batches(max_frames)):
            batch_size = len(lanes.source)
            yield sequence_indices[batch_index * batch_size : (batch_index + 1) * batch_size], lanes


def by_class(labels: Int[np.ndarray, " frames"], run: int) -> Lanes:
    """Groups frames into rows that each hold a single class.

    Args:
        labels: The class of each frame, from 0.
        run: The row length.

    Returns:
        The layout, with the classes in ascending order.

    Examples:
        >>> by_class(np.array([1, 0, 1, 1]), 2).source.tolist()
        [[1, -1], [0, 2], [3, -1]]
    """
    class_sizes = np.bincount(labels)
    cell_offsets = segment_offsets(ceil_div(class_sizes, run)) * run
    frame_index_by_cell = np.full(cell_offsets[-1], -1)
    frame_index_by_cell[_list_cells(cell_offsets[:-1], class_sizes)] = np.argsort(labels, kind="stable")
    return Lanes(frame_index_by_cell.reshape(-1, run))


def split_lengths(
    lengths: Int[np.ndarray, " sequences"], max_length: int
) -> tuple[Int[np.ndarray, " pieces"], Int[np.ndarray, " pieces"]]:
    """Splits long sequences into pieces of nearly equal length. Empty sequences give no piece.

    Args:
        lengths: The number of frames in each sequence.
        max_length: The largest length of a piece.

    Returns:
        The length of each piece, and the index of its sequence.

    Examples:
        >>> [array.tolist() for array in split_lengths(np.array([3, 0, 9]), 4)]
        [[3, 3, 3, 3], [0, 2, 2, 2]]
    """
    piece_counts = ceil_div(lengths, max_length)
    sequence_indices = np.repeat(np.arange(len(lengths)), piece_counts)
    piece_lengths = (lengths[sequence_indices] + segment_positions(piece_counts)) // piece_counts[sequence_indices]
    return piece_lengths, sequence_indices


def split_sequences(frames: np.ndarray, lengths: Sequence[int] | np.ndarray) -> list[np.ndarray]:
    """Splits concatenated frames into their sequences.

    Args:
        frames: One entry per frame.
        lengths: The number of frames in each sequence.

    Returns:
        A view of `frames` for each sequence.
    """
    return [frames[start:stop] for start, stop in itertools.pairwise(segment_offsets(lengths).tolist())]


def choose_lane_length(max_length: int) -> int:
    """Chooses the default lane length.

    Args:
        max_length: The length of the longest sequence.

    Returns:
        The smallest power of 2 from 32 that holds it.
    """
    return round_up_to_bucket(max_length, minimum=_MIN_LANE_LENGTH)


def _list_cells(start_cells: np.ndarray, lengths: np.ndarray) -> Int[np.ndarray, " frames"]:
    """Returns the flat grid index of each frame, given the first cell of each run of frames."""
    return np.repeat(start_cells, lengths) + segment_positions(lengths)
