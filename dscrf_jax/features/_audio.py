"""The audio front end: MFCCs, delta features, an energy gate and per-clip normalization (CMVN)."""

import dataclasses
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from dscrf_jax._array_types import Float, Shaped
from dscrf_jax.errors import InputError, import_optional
from dscrf_jax.features._silence import Timeline, fill_pauses, find_signal, make_timeline
from dscrf_jax.features._temporal import compute_context_differences
from dscrf_jax.features._waveform import FULL_SCALE, Mono, as_sample_array, mix_channels, scale_samples
from dscrf_jax.serialization import saved_as
from dscrf_jax.validation import check_argument, check_integer, check_number

Matrix = Float[np.ndarray, "frames dim"]

_FRAME_SECONDS = 0.025
_FRAME_SHIFT_SECONDS = 0.01
_MIN_DURATION_SECONDS = 2 * _FRAME_SECONDS
_MIN_SAMPLE_RATE = 4000
_MAX_PAUSE_SECONDS = 10
_SAMPLES_PER_CHUNK = 2**20
_MEL_BAND_COUNT = 23
_MEL_CORNER_HERTZ = 700  # The mel scale is proportional to `log(1 + hertz / 700)`.
_MIN_MEL_BAND_HERTZ = 20
_LIFTER_COEFFICIENT = 22
_CONTEXT_CEPSTRUM_COUNT = 6  # Higher cepstra add more about the speaker than about the speech.
_MAX_CONTEXT_SPAN = 1000
_GATE_REFERENCE_QUANTILE = 0.95
_WARP_CUTOFF_FRACTION = 0.85
_MIN_STANDARD_DEVIATION = 1e-3


@saved_as("FrontEnd")
@dataclasses.dataclass(frozen=True, kw_only=True)
class FrontEnd:
    """Converts a waveform to MFCC features, with one frame every 10 ms. It needs the `audio` extra.

    Args:
        rate: The sample rate in Hz that audio is resampled to, at least 4,000.
        cepstra: The number of MFCCs of a 25 ms window, from 1 to 23. The zeroth is the log energy, as in Kaldi.
        deltas: The number of orders of delta features to append; see `features.deltas`.
        shifted_deltas: The parameters `(N, d, P, k)` of shifted delta cepstra (SDC). They append
            `c[t + i * P + d] - c[t + i * P - d]` of the first `N` cepstra, for each `i < k`.
        context_spans: For each of these numbers of frames, it appends the means of the first 6 cepstra over that many
            following and preceding frames, each minus the current frame.
        gate: Frames more than this many decibels below the clip's 95th percentile of energy are dropped. None keeps
            all frames.
        normalise: Whether to give each feature mean 0 and variance 1 within a clip (CMVN), which removes much of the
            channel's effect. With `"auto"`, `DeepCRFClassifier` chooses by cross-validation; elsewhere it means True.
        relative_energy: Whether to subtract a clip's highest log energy from the zeroth cepstrum, which removes the
            effect of the recording level. `normalise` does that too.
        remove_silence: Whether to remove digital silence, such as zero padding, before anything else is computed.
        pause_seconds: The duration of digital silence that is kept on each side of a sound, as faint noise.
            `Recogniser` sets it if the pauses in its training audio are digital silence.
        convert_samples: Whether to scale integer samples as a decoder does, and to invert channels that would cancel
            in the mix.

    Raises:
        InputError: A setting is out of range.
    """

    rate: int = 8000
    cepstra: int = 13
    deltas: int = 2
    shifted_deltas: tuple[int, int, int, int] | None = None
    context_spans: tuple[int, ...] = ()
    gate: float | None = 30.0
    normalise: bool | Literal["auto"] = True
    relative_energy: bool = False
    remove_silence: bool = True
    pause_seconds: float = 0.0
    convert_samples: bool = True

    def __post_init__(self) -> None:
        check_number("rate", self.rate, _MIN_SAMPLE_RATE)
        check_number("cepstra", self.cepstra, 1, _MEL_BAND_COUNT)
        check_argument(self.deltas >= 0, "deltas", ">= 0", self.deltas)
        if self.shifted_deltas:
            has_valid_shifted_deltas = min(self.shifted_deltas) >= 1 and self.shifted_deltas[0] <= self.cepstra
            requirement_text = f"(N, d, P, k) with each >= 1 and N <= cepstra ({self.cepstra})"
            check_argument(has_valid_shifted_deltas, "shifted_deltas", requirement_text, self.shifted_deltas)
        for span in self.context_spans:
            check_integer("each of context_spans", span, 1, _MAX_CONTEXT_SPAN)
        check_number("pause_seconds", self.pause_seconds, 0, _MAX_PAUSE_SECONDS)
        check_argument(self.normalise in (True, False, "auto"), "normalise", "True, False or 'auto'", self.normalise)

    def __call__(self, samples: ArrayLike, rate: int) -> Matrix:
        """Computes the features of a waveform.

        With `gate=None`, frame `t` starts at `t` times 10 ms, and digital silence repeats the quietest frame.

        Args:
            samples: Floats between -1 and 1, or integers. A second axis, first or last, holds channels to average.
            rate: The sample rate in Hz.

        Returns:
            `(frames, dim)` float32 features, where `dim` is `cepstra * (1 + deltas)`, plus `N * k` shifted deltas,
            plus `2 * min(cepstra, 6)` for each of `context_spans`.

        Raises:
            InputError: The waveform is silent, not finite, shorter than 50 ms, or exceeds a limit.
        """
        frames, timeline = self.extract_frames(samples, rate)
        return self.restore_frames(frames, timeline)

    def extract_frames(self, samples: ArrayLike, rate: int) -> tuple[Matrix, Timeline]:
        """Computes the features of a waveform without its digital silence.

        Args:
            samples: Floats between -1 and 1, or integers. A second axis, first or last, holds channels to average.
            rate: The sample rate in Hz.

        Returns:
            The `(frames, dim)` features, and the map from their times before the gate to times in the recording.

        Raises:
            InputError: The waveform is silent, not finite, shorter than 50 ms, or exceeds a limit.
        """
        mono_samples = self._mix_to_mono(as_sample_array(samples, rate), rate)
        signal, timeline = self._remove_digital_silence(mono_samples, rate)
        cepstra = self._compute_mfccs(import_optional("soxr", "audio").resample(signal, rate, self.rate))
        frames = self._append_deltas(cepstra)
        if self.gate is not None:
            decibels = cepstra[:, 0] * 10 / np.log(10)
            frames = frames[decibels >= np.quantile(decibels, _GATE_REFERENCE_QUANTILE) - self.gate]
        return self.normalize_frames(frames), timeline

    def normalize_frames(self, frames: Matrix) -> Matrix:
        """Applies `normalise` and `relative_energy`, the last step of `extract_frames`.

        Args:
            frames: `(frames, dim)` the features of one clip.

        Returns:
            `(frames, dim)` the normalized features. `frames` is not modified.
        """
        if self.normalise:
            return normalize_clip(frames)
        if self.relative_energy:
            return np.c_[frames[:, 0] - frames[:, 0].max(), frames[:, 1:]]
        return frames

    def restore_frames(self, frames: Matrix, timeline: Timeline) -> Float[np.ndarray, "restored_frames dim"]:
        """Converts the result of `extract_frames` to that of calling the front end.

        Args:
            frames: `(frames, dim)` features without digital silence.
            timeline: Their timeline.

        Returns:
            With `gate=None`, one frame for every 10 ms of the recording. Otherwise `frames`.
        """
        if self.gate is not None or not timeline.has_gaps:
            return frames
        frame_count = 1 + int((timeline.duration - _FRAME_SECONDS) / _FRAME_SHIFT_SECONDS + 1e-6)
        center_times = timeline.to_compact_times(np.arange(frame_count) * _FRAME_SHIFT_SECONDS + _FRAME_SECONDS / 2)
        frame_indices = np.round((center_times - _FRAME_SECONDS / 2) / _FRAME_SHIFT_SECONDS)
        quietest_index = int(frames[:, 0].argmin())
        return frames.take(np.nan_to_num(frame_indices, nan=quietest_index).astype(int), 0, mode="clip")

    def warping(self, factor: float) -> Float[np.ndarray, "cepstra cepstra"]:
        """Computes the linear transform of cepstra for vocal tract length normalization (VTLN).

        The frequency warp is piecewise linear, and keeps the Nyquist frequency fixed. That such a warp is a linear
        transform of the cepstra is from M. Pitz and H. Ney, *Vocal Tract Normalization Equals Linear Transformation in
        Cepstral Space* (2005).

        Args:
            factor: The warp factor, by which the frequencies of the spectrum are divided.

        Returns:
            `(cepstra, cepstra)` the matrix that maps a column vector of cepstra to that of the warped spectrum.
        """
        nyquist_hertz = self.rate / 2
        band_mels = np.linspace(
            _convert_to_mel(_MIN_MEL_BAND_HERTZ), _convert_to_mel(nyquist_hertz), _MEL_BAND_COUNT + 2
        )[1:-1]
        band_hertz = _MEL_CORNER_HERTZ * np.expm1(band_mels)
        cutoff_hertz = _WARP_CUTOFF_FRACTION * nyquist_hertz / max(1, factor)
        warped_hertz = np.interp(
            band_hertz, [0, cutoff_hertz, nyquist_hertz], [0, factor * cutoff_hertz, nyquist_hertz]
        )
        cepstral_orders = np.arange(1, self.cepstra)
        cosine_basis = _compute_cosine_basis(cepstral_orders, band_mels, band_mels)
        warped_basis = _compute_cosine_basis(cepstral_orders, _convert_to_mel(warped_hertz), band_mels)
        lifter_weights = 1 + _LIFTER_COEFFICIENT / 2 * np.sin(np.pi * cepstral_orders / _LIFTER_COEFFICIENT)
        warp_matrix = np.eye(self.cepstra)
        warp_matrix[1:, 1:] = (
            warped_basis @ cosine_basis.T * 2 / _MEL_BAND_COUNT * lifter_weights / lifter_weights[:, None]
        )
        return warp_matrix

    def _mix_to_mono(self, samples: Shaped[np.ndarray, "samples channels"], rate: int) -> Mono:
        """Averages the channels, and rejects audio that is too short, not finite or silent."""
        if len(samples) < _MIN_DURATION_SECONDS * rate:
            raise InputError(
                f"the audio is too short: {len(samples) / rate:.3f} s; the minimum is {_MIN_DURATION_SECONDS} s"
            )
        if not np.isfinite(samples).all():
            raise InputError("some samples are not finite")
        mono_samples = (
            mix_channels(scale_samples(samples)) if self.convert_samples else np.asarray(samples, np.float32).mean(1)
        )
        if np.ptp(mono_samples) <= 2 / FULL_SCALE:
            raise InputError("the audio is silent: its peak-to-peak amplitude is at most 2/32768 of full scale")
        return mono_samples

    def _remove_digital_silence(
        self, mono_samples: Mono, rate: int
    ) -> tuple[Float[np.ndarray, " kept_samples"], Timeline]:
        """Applies `remove_silence` and `pause_seconds`."""
        is_signal = find_signal(mono_samples, rate) if self.remove_silence else np.ones(len(mono_samples), bool)
        signal_seconds = is_signal.sum() / rate
        if signal_seconds < _MIN_DURATION_SECONDS:
            raise InputError(
                f"the audio is too short: {signal_seconds:.3f} s apart from digital silence; "
                f"the minimum is {_MIN_DURATION_SECONDS} s"
            )
        if self.pause_seconds:
            mono_samples, is_signal = fill_pauses(mono_samples, is_signal, round(self.pause_seconds * rate))
        return mono_samples[is_signal], make_timeline(is_signal, rate)

    def _compute_mfccs(self, mono_samples: Mono) -> Float[np.ndarray, "frames cepstra"]:
        """Computes Kaldi's MFCCs, without dither."""
        kaldi = import_optional("kaldi_native_fbank", "audio")
        mfcc_options = kaldi.MfccOptions()
        mfcc_options.frame_opts.samp_freq = self.rate
        mfcc_options.frame_opts.dither = 0
        mfcc_options.mel_opts.num_bins = _MEL_BAND_COUNT
        mfcc_options.mel_opts.low_freq = _MIN_MEL_BAND_HERTZ
        mfcc_options.num_ceps = self.cepstra
        mfcc_options.cepstral_lifter = _LIFTER_COEFFICIENT
        extractor = kaldi.OnlineMfcc(mfcc_options)
        for start in range(0, len(mono_samples), _SAMPLES_PER_CHUNK):
            # Kaldi's energy floors assume 16-bit amplitudes.
            extractor.accept_waveform(
                self.rate, (mono_samples[start : start + _SAMPLES_PER_CHUNK] * FULL_SCALE).tolist()
            )
        extractor.input_finished()
        return np.array([extractor.get_frame(index) for index in range(extractor.num_frames_ready)], np.float32)

    def _append_deltas(self, cepstra: Float[np.ndarray, "frames cepstra"]) -> Matrix:
        feature_blocks = [cepstra]
        for _ in range(self.deltas):
            feature_blocks.append(deltas(feature_blocks[-1]))
        if self.shifted_deltas:
            feature_blocks.append(compute_shifted_deltas(cepstra, *self.shifted_deltas))
        if self.context_spans:
            feature_blocks.append(compute_context_differences(cepstra[:, :_CONTEXT_CEPSTRUM_COUNT], self.context_spans))
        return np.concatenate(feature_blocks, 1)


def normalize_clip(frames: Matrix) -> Matrix:
    """Applies cepstral mean and variance normalization (CMVN) to one clip.

    Args:
        frames: `(frames, dim)` the features of the clip.

    Returns:
        `(frames, dim)` features with mean 0 and variance 1 over the frames.
    """
    return (frames - frames.mean(0)) / np.maximum(frames.std(0), _MIN_STANDARD_DEVIATION)


def deltas(frames: Matrix) -> Matrix:
    """Computes delta features: the slope of the least-squares line through five frames.

    The formula is `(x[t + 1] - x[t - 1] + 2 * (x[t + 2] - x[t - 2])) / 10`. The first and last frames are repeated.

    Args:
        frames: `(frames, dim)` the features of one sequence.

    Returns:
        `(frames, dim)` the slope of each feature, per frame.

    Examples:
        >>> deltas(np.arange(5.0)[:, None]).ravel().tolist()
        [0.5, 0.8, 1.0, 0.8, 0.5]
    """
    return (_compute_difference(frames, 0, 1) + 2 * _compute_difference(frames, 0, 2)) / 10


def compute_shifted_deltas(
    cepstra: Matrix, cepstrum_count: int, delta_spread: int, block_shift: int, block_count: int
) -> Float[np.ndarray, "frames shifted_dim"]:
    """Computes shifted delta cepstra, as used in language identification. The integers are `N`, `d`, `P` and `k`."""
    delta_blocks = [
        _compute_difference(cepstra[:, :cepstrum_count], block_index * block_shift, delta_spread)
        for block_index in range(block_count)
    ]
    return np.concatenate(delta_blocks, 1)


def _compute_difference(frames: Matrix, center_offset: int, delta_spread: int) -> Matrix:
    """Returns `frames[t + offset + spread] - frames[t + offset - spread]`, with the first and last frames repeated."""
    center_indices = np.arange(len(frames)) + center_offset
    return frames.take(center_indices + delta_spread, 0, mode="clip") - frames.take(
        center_indices - delta_spread, 0, mode="clip"
    )


def _convert_to_mel(hertz: float | np.ndarray) -> np.ndarray:
    """Converts to the mel scale, up to a constant factor."""
    return np.log1p(hertz / _MEL_CORNER_HERTZ)


def _compute_cosine_basis(
    cepstral_orders: Shaped[np.ndarray, " orders"],
    mels: Float[np.ndarray, " bands"],
    band_mels: Float[np.ndarray, " bands"],
) -> Float[np.ndarray, "orders bands"]:
    """Evaluates the DCT-II basis over the bands centered on `band_mels` at the frequencies `mels`."""
    fractional_band_indices = np.interp(mels, band_mels, np.arange(_MEL_BAND_COUNT))
    return np.cos(np.pi * cepstral_orders[:, None] * (fractional_band_indices + 0.5) / _MEL_BAND_COUNT)
