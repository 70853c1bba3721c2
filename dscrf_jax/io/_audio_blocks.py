"""Computes the frames of a long recording block by block, so that its samples are never all in memory."""

from collections.abc import Iterable

import numpy as np

from dscrf_jax._array_types import Float
from dscrf_jax.errors import InputError
from dscrf_jax.features import FrontEnd, Timeline

BLOCK_SECONDS = 120

_FRAME_SHIFT_SECONDS = 0.01
_MAX_OVERLAP_SECONDS = 1


def extract_block_frames(
    sample_blocks: Iterable[np.ndarray], rate: int, front_end: FrontEnd
) -> tuple[Float[np.ndarray, "frames dim"], Timeline]:
    """Applies `front_end.extract_frames` to consecutive blocks of samples, and concatenates the results.

    The samples from the start of a block's first incomplete window on are prepended to the next block, so the frames
    keep their 10 ms spacing. A block that has no signal is a gap in the timeline.

    Raises:
        InputError: A sample is not finite, or no block has a signal.
    """
    frame_blocks = []
    segments: list[list[float]] = []
    overlap_samples = None
    overlap_segments: list[list[float]] = []
    sample_count = 0
    no_signal_error = None
    for block in sample_blocks:
        if not np.isfinite(block).all():
            raise InputError("some samples are not finite")
        samples = block if overlap_samples is None else np.concatenate([overlap_samples, block])
        sample_count += len(block)
        first_sample_index = sample_count - len(samples)
        try:
            frames, timeline = front_end.extract_frames(samples, rate)
        except InputError as error:  # The block is silent, or is a final remainder of less than 50 ms.
            no_signal_error = error
            overlap_samples = None
            continue
        frame_blocks.append(frames)
        next_frame_index = round(float(timeline.restore_starts(len(frames) * _FRAME_SHIFT_SECONDS)) * rate)
        segment_bounds = np.round(timeline.segments * rate)
        _append_segments(segments, first_sample_index + np.minimum(segment_bounds, next_frame_index))
        overlap_segments = (first_sample_index + np.maximum(segment_bounds, next_frame_index)).tolist()
        is_signal_at_end = len(samples) - next_frame_index <= _MAX_OVERLAP_SECONDS * rate
        overlap_samples = samples[next_frame_index:] if is_signal_at_end else None
    if not frame_blocks:
        raise no_signal_error or InputError("it has no samples")
    _append_segments(segments, overlap_segments)
    return np.concatenate(frame_blocks), Timeline(np.array(segments) / rate, sample_count / rate)


def _append_segments(segments: list[list[float]], new_segments: Iterable[Iterable[float]]) -> None:
    """Appends the non-empty intervals in place, and merges those that are adjacent."""
    for start, stop in new_segments:
        if segments and segments[-1][1] == start:
            segments[-1][1] = stop
        elif stop > start:
            segments.append([start, stop])
