"""Validates samples of any dtype and channel layout, and converts them to one channel between -1 and 1."""

import numpy as np
from numpy.typing import ArrayLike

from dscrf_jax import limits
from dscrf_jax._array_types import Float, Shaped
from dscrf_jax.errors import InputError
from dscrf_jax.validation import check_integer, check_number

Mono = Float[np.ndarray, " samples"]

FULL_SCALE = 32768  # The full scale of 16-bit samples.

_MAX_FLOAT_AMPLITUDE = 16  # Decoders and filters overshoot 1, but not by this much.
_INTEGER_FULL_SCALES = (2**15, 2**23, 2**31)
# The mean of n uncorrelated channels has 1/n of their mean power. Below this fraction of that, the channels cancel.
_MIN_MIX_POWER_RATIO = 0.5


def check_audio_size(sample_count: int, channel_count: int, rate: float, max_seconds: float | None = None) -> None:
    """Checks the dimensions of a recording against the limits.

    Args:
        sample_count: The number of samples per channel.
        channel_count: The number of channels.
        rate: The sample rate in Hz.
        max_seconds: The maximum duration. The default is `limits.MAX_AUDIO_SECONDS`.

    Raises:
        InputError: The rate, the channel count, the duration or the total number of samples is out of range.
    """
    check_number("the sample rate in Hz", rate, limits.AUDIO_MIN_RATE, limits.AUDIO_MAX_RATE)
    check_integer("the number of audio channels", channel_count, 1, limits.MAX_AUDIO_CHANNELS)
    max_seconds = max_seconds or limits.MAX_AUDIO_SECONDS
    if sample_count > max_seconds * rate:
        limit_text = f"{max_seconds / 3600:g} hours" if max_seconds >= 3600 else f"{max_seconds / 60:.1f} minutes"
        raise InputError(f"the audio is longer than the limit of {limit_text}; split the recording")
    if sample_count * channel_count > limits.MAX_AUDIO_SAMPLES:
        raise InputError(
            f"the audio is over the limit of {limits.MAX_AUDIO_SAMPLES:,} samples in all channels; split the recording"
        )


def as_sample_array(
    samples: ArrayLike, rate: float, max_seconds: float | None = None
) -> Shaped[np.ndarray, "samples channels"]:
    """Validates a waveform.

    Args:
        samples: A numeric array of one or two dimensions. The longer axis is time.
        rate: The sample rate in Hz.
        max_seconds: The maximum duration, as for `check_audio_size`.

    Returns:
        `(samples, channels)` the waveform, in its original dtype.

    Raises:
        InputError: The waveform has the wrong shape or dtype, or exceeds a limit.
    """
    try:
        sample_array = np.asarray(samples)
    except ValueError:
        raise InputError("the channels of the waveform differ in length") from None
    if sample_array.ndim > 2:
        sample_array = sample_array.squeeze()
    if sample_array.dtype.kind not in "iuf" or sample_array.ndim not in (1, 2):
        raise InputError(
            "expected a (samples,) or (samples, channels) array of numbers, "
            f"got {sample_array.dtype} {sample_array.shape}"
        )
    if sample_array.ndim == 1:
        sample_array = sample_array[:, None]
    elif 0 < len(sample_array) < sample_array.shape[1]:
        sample_array = sample_array.T
    check_audio_size(len(sample_array), sample_array.shape[1], np.asarray(rate).item(), max_seconds)
    return sample_array


def scale_samples(samples: Shaped[np.ndarray, "samples channels"]) -> Float[np.ndarray, "samples channels"]:
    """Converts finite samples to floats between -1 and 1, as a decoder would.

    The 8-, 16- and 32-bit integer types have their own full scale. Other types, and 32-bit integers with 16-bit
    values, get the smallest standard full scale that holds their peak.
    """
    min_sample = float(samples.min())
    max_sample = float(samples.max())
    peak_amplitude = max(-min_sample, max_sample)
    is_integer = samples.dtype.kind in "iu"
    if not is_integer and peak_amplitude <= _MAX_FLOAT_AMPLITUDE:
        return samples.astype(np.float32, copy=False)
    if is_integer and (samples.itemsize <= 2 or (samples.itemsize == 4 and peak_amplitude > FULL_SCALE)):
        full_scale = 2 ** (8 * samples.itemsize - 1)
        zero_level = full_scale if samples.dtype.kind == "u" else 0
    elif min_sample >= 0 and max_sample <= 255:  # Unsigned 8-bit values in a wider type.
        full_scale = 128
        zero_level = 128
    else:
        max_overshoot = 1 if is_integer else 2
        sufficient_scales = (scale for scale in _INTEGER_FULL_SCALES if peak_amplitude <= max_overshoot * scale)
        full_scale = next(sufficient_scales, _INTEGER_FULL_SCALES[-1])
        zero_level = 0
    return (samples.astype(np.float32) - zero_level) / full_scale


def mix_channels(samples: Float[np.ndarray, "samples channels"]) -> Mono:
    """Averages the channels. If they cancel, those of opposite polarity to the loudest are inverted first."""
    mono_samples = samples.mean(1)
    channel_count = samples.shape[1]
    if channel_count == 1:
        return mono_samples
    channel_powers = np.array([channel.var() for channel in samples.T])
    if mono_samples.var() >= _MIN_MIX_POWER_RATIO * channel_powers.mean() / channel_count:
        return mono_samples
    loudest_channel = samples[:, channel_powers.argmax()]
    channel_signs = np.where((loudest_channel - loudest_channel.mean()) @ samples < 0, -1, 1)
    return samples @ (channel_signs / channel_count).astype(samples.dtype)
