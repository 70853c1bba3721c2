"""Removes digital silence from a waveform, and maps the remaining samples back to their times in the recording.

Padding, muting and noise gates leave intervals far below the noise floor of any microphone. Their log energies are
outliers that would dominate every mean and percentile, and no acoustic model of pauses matches them.
"""

import dataclasses
import functools

import numpy as np
from numpy.typing import ArrayLike

from dscrf_jax._array_types import Bool, Float, Int
from dscrf_jax.features._waveform import FULL_SCALE, Mono

SampleMask = Bool[np.ndarray, " samples"]

_MIN_SILENCE_SECONDS = 0.02
_BLOCK_SECONDS = 0.005
# Variances are in squared 16-bit steps. Gaussian dither of one step has 1.08; the quietest pauses of TIMIT have more.
_MAX_BLOCK_VARIANCE = 2.25
_MAX_RUN_VARIANCE = 1.2
_MAX_RESIDUE_VARIANCE = 25
_MIN_PEAK_TO_STEP_RATIO = 400  # At low gain the step is reduced, so that natural pauses are not removed.
_MIN_FLOOR_TO_RESIDUE_RATIO = 16
_NOISE_FLOOR_QUANTILE = 0.1
_PAUSE_NOISE_TO_SIGNAL_RATIO = 0.01
_MAX_SNAP_SECONDS = 0.08
_TIE_BREAK_SECONDS = 1e-9


@dataclasses.dataclass(frozen=True)
class Timeline:
    """Maps between times in a recording and *compact* times, which exclude its digital silence. All are in seconds.

    Attributes:
        segments: `(segments, 2)` the start and end in the recording of each interval that was kept.
        duration: The duration of the recording.
    """

    segments: Float[np.ndarray, "segments 2"]
    duration: float

    @property
    def has_gaps(self) -> bool:
        """Whether anything was removed."""
        return self.segments.tolist() != [[0, self.duration]]

    def restore_starts(self, compact_times: ArrayLike) -> np.ndarray:
        """Converts start times to times in the recording.

        Args:
            compact_times: Compact times of any shape.

        Returns:
            The times in the recording. A time at which a gap was removed maps to the end of the gap.
        """
        return self._restore_times(np.asarray(compact_times), _TIE_BREAK_SECONDS)

    def restore_ends(self, compact_times: ArrayLike) -> np.ndarray:
        """Converts end times to times in the recording.

        Args:
            compact_times: Compact times of any shape.

        Returns:
            The times in the recording. A time at which a gap was removed maps to the start of the gap.
        """
        return self._restore_times(np.asarray(compact_times), -_TIE_BREAK_SECONDS)

    def snap_to_gaps(self, compact_times: ArrayLike) -> np.ndarray:
        """Moves each time to the nearest interior gap, if the distance is at most 80 ms and at most the gap's duration.

        A word boundary that misses a gap by one frame would otherwise extend the word over the whole gap.

        Args:
            compact_times: Compact times of any shape.

        Returns:
            The adjusted compact times.
        """
        times = np.asarray(compact_times)
        gap_times = self._compact_starts[1:]
        if not len(gap_times):
            return times
        nearest_gap_indices = np.searchsorted((gap_times[1:] + gap_times[:-1]) / 2, times)
        gap_durations = self.segments[1:, 0] - self.segments[:-1, 1]
        tolerances = np.minimum(gap_durations, _MAX_SNAP_SECONDS)
        is_near_gap = np.abs(times - gap_times[nearest_gap_indices]) <= tolerances[nearest_gap_indices]
        return np.where(is_near_gap, gap_times[nearest_gap_indices], times)

    def to_compact_times(self, times: np.ndarray) -> np.ndarray:
        """Converts times in the recording to compact times.

        Args:
            times: `(times,)` times in the recording.

        Returns:
            `(times,)` compact times, with NaN for a time inside a gap.
        """
        segment_indices = np.maximum(np.searchsorted(self.segments[:, 0], times, "right") - 1, 0)
        segment_starts, segment_ends = self.segments[segment_indices].T
        is_in_segment = (segment_starts <= times) & (times < segment_ends)
        return np.where(is_in_segment, times - segment_starts + self._compact_starts[segment_indices], np.nan)

    def _restore_times(self, times: np.ndarray, tie_break_seconds: float) -> np.ndarray:
        segment_indices = np.searchsorted(self._compact_starts[1:], times + tie_break_seconds)
        return times - self._compact_starts[segment_indices] + self.segments[segment_indices, 0]

    @functools.cached_property
    def _compact_starts(self) -> Float[np.ndarray, " segments"]:
        durations = self.segments[:, 1] - self.segments[:, 0]
        return np.cumsum(durations) - durations


def find_signal(mono_samples: Mono, rate: float) -> SampleMask:
    """Flags the samples outside digital silence: 20 ms or more of one value, or of noise within one 16-bit step.

    Constant runs are found first, to the exact sample, so that the result does not depend on the amount of padding.
    """
    is_signal = np.ones(len(mono_samples), bool)
    for start, stop in _find_runs(mono_samples[1:] == mono_samples[:-1], _MIN_SILENCE_SECONDS * rate - 1):
        is_signal[start : stop + 1] = False
    is_signal[is_signal.copy()] = ~_find_dither(mono_samples[is_signal], rate)
    if not is_signal.all():
        _remove_codec_residue(is_signal, mono_samples, rate)
    return is_signal


def fill_pauses(mono_samples: Mono, is_signal: SampleMask, margin_samples: int) -> tuple[Mono, SampleMask]:
    """Keeps `margin_samples` samples of each gap next to the signal, as seeded noise 40 dB below the signal's level.

    Returns:
        The new samples, and the mask of those to keep.
    """
    is_kept = is_signal.copy()
    for start, stop in _find_runs(is_signal, 1):
        is_kept[max(start - margin_samples, 0) : stop + margin_samples] = True
    is_pause = is_kept & ~is_signal
    signal_samples = mono_samples[is_signal]
    noise_level = _PAUSE_NOISE_TO_SIGNAL_RATIO * signal_samples.std()
    filled_samples = mono_samples.copy()
    filled_samples[is_pause] = np.random.default_rng(0).normal(signal_samples.mean(), noise_level, is_pause.sum())
    return filled_samples, is_kept


def make_timeline(is_kept: SampleMask, rate: float) -> Timeline:
    """Returns the timeline of a recording from the mask of its kept samples."""
    return Timeline(_find_runs(is_kept, 1) / rate, len(is_kept) / rate)


def _find_dither(mono_samples: Mono, rate: float) -> SampleMask:
    """Flags runs of blocks whose variance is within about one quantization step."""
    is_dither = np.zeros(len(mono_samples), bool)
    block_size = round(_BLOCK_SECONDS * rate)
    variances = _compute_block_variances(mono_samples, block_size)
    squared_step = min(FULL_SCALE**-2, variances.max(initial=0) / _MIN_PEAK_TO_STEP_RATIO**2)
    is_quiet = variances <= _MAX_BLOCK_VARIANCE * squared_step
    for start, stop in _find_runs(is_quiet, _MIN_SILENCE_SECONDS / _BLOCK_SECONDS):
        if variances[start:stop].mean() <= _MAX_RUN_VARIANCE * squared_step:
            # The adjacent blocks hold the transition, which is a click if the run has a DC offset.
            is_dither[max(start - 1, 0) * block_size : (stop + 1) * block_size] = True
    return is_dither


def _remove_codec_residue(is_signal: SampleMask, mono_samples: Mono, rate: float) -> None:
    """Clears `is_signal` in place where a lossy codec leaks into a gap: adjacent blocks far below the noise floor."""
    block_size = round(_BLOCK_SECONDS * rate)
    variances = _compute_block_variances(mono_samples[is_signal], block_size)
    if not len(variances):
        return
    noise_floor = np.quantile(variances, _NOISE_FLOOR_QUANTILE)
    variance_threshold = min(noise_floor / _MIN_FLOOR_TO_RESIDUE_RATIO, _MAX_RESIDUE_VARIANCE / FULL_SCALE**2)
    for start, stop in _find_runs(is_signal, 1):
        for direction, is_next_to_gap in ((1, start > 0), (-1, stop < len(mono_samples))):
            if is_next_to_gap:
                is_residue = (
                    _compute_block_variances(mono_samples[start:stop][::direction], block_size) < variance_threshold
                )
                residue_block_count = np.append(is_residue, False).argmin()
                is_signal[start:stop][::direction][: residue_block_count * block_size] = False


def _compute_block_variances(mono_samples: Mono, block_size: int) -> Float[np.ndarray, " blocks"]:
    block_count = len(mono_samples) // block_size
    return mono_samples[: block_count * block_size].reshape(block_count, block_size).var(1)


def _find_runs(mask: Bool[np.ndarray, " length"], min_length: float) -> Int[np.ndarray, "runs 2"]:
    """Returns the start and the exclusive stop of each run of at least `min_length` true values."""
    run_bounds = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    return run_bounds[run_bounds[:, 1] - run_bounds[:, 0] >= min_length]
