"""The audio front end: deltas, the energy gate and the removal of digital silence."""

import io

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from dscrf_jax import FrontEnd, InputError
from dscrf_jax.features import _audio, deltas
from tests.features.helpers import load_format_1_record

SAMPLE_RATE = 8000
RNG = np.random.default_rng(0)
NOISE_SAMPLES = (np.repeat([0.002, 0.1, 0.03, 0.002], 1200) * RNG.normal(size=4800)).astype(np.float32)


def make_chord_with_silence(rate):
    """One second of 30 harmonics, followed by one second of zeros."""
    times = np.arange(rate) / rate
    chord = sum(0.02 * np.sin(2 * np.pi * 110 * harmonic * times) for harmonic in range(1, 31))
    return np.append(chord, np.zeros(rate))


def test_deltas_of_a_quadratic_equal_its_derivative():
    times = np.arange(30.0)[:, None]
    np.testing.assert_allclose(deltas(times**2)[2:-2], 2 * times[2:-2])


def test_shifted_deltas_are_differences_at_later_frames():
    times = np.arange(30.0)
    cepstra = np.column_stack([times**2, times])
    assert _audio.compute_shifted_deltas(cepstra, 1, 1, 3, 3)[5].tolist() == [20, 32, 44]


@pytest.mark.parametrize("remove_silence", [True, False])
def test_gate_drops_silent_frames(remove_silence):
    frames = FrontEnd(remove_silence=remove_silence)(make_chord_with_silence(SAMPLE_RATE), SAMPLE_RATE)
    assert 98 <= len(frames) <= 101


def test_front_end_is_invariant_to_sample_rate_and_channel_count():
    front_end = FrontEnd(normalise=False, deltas=0)
    expected_frames = front_end(make_chord_with_silence(SAMPLE_RATE), SAMPLE_RATE)
    stereo_samples = np.column_stack([make_chord_with_silence(44100)] * 2)
    np.testing.assert_allclose(front_end(stereo_samples, 44100)[5:90], expected_frames[5:90], atol=0.5)


@pytest.mark.parametrize(
    ("setting_name", "invalid_value"),
    [
        ("rate", 3999),
        ("cepstra", 24),
        ("deltas", -1),
        ("shifted_deltas", (14, 1, 3, 7)),
        ("pause_seconds", -1),
        ("normalise", "yes"),
    ],
)
def test_front_end_reports_an_invalid_setting_by_name(setting_name, invalid_value):
    with pytest.raises(InputError, match=f"^{setting_name} must be"):
        FrontEnd(**{setting_name: invalid_value})


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(
    st.lists(st.tuples(st.integers(0, len(NOISE_SAMPLES)), st.integers(160, 200_000)), min_size=1, max_size=3),
    st.sampled_from([0, 0.05, -1 / 32768]),
)
def test_constant_runs_do_not_change_the_frames(gaps, level):
    gap_starts, gap_lengths = zip(*gaps, strict=True)
    padded_samples = np.insert(NOISE_SAMPLES, np.repeat(gap_starts, gap_lengths), level)
    np.testing.assert_array_equal(FrontEnd()(padded_samples, SAMPLE_RATE), FrontEnd()(NOISE_SAMPLES, SAMPLE_RATE))


@pytest.mark.parametrize(
    "dither", [RNG.integers(-1, 2, 8003), RNG.normal(size=8003).round(), 900 + RNG.integers(2, size=8003)]
)
def test_dither_is_removed(dither):
    _, timeline = FrontEnd().extract_frames(np.r_[dither / 32768, NOISE_SAMPLES, dither / 32768], SAMPLE_RATE)
    np.testing.assert_allclose(timeline.segments, [[1, 1.6]], atol=0.006)


@pytest.mark.parametrize("audio_format", ["MP3", "OGG"])
def test_zero_padding_is_removed_after_lossy_compression(audio_format):
    audio_buffer = io.BytesIO()
    soundfile.write(audio_buffer, np.pad(NOISE_SAMPLES, SAMPLE_RATE), SAMPLE_RATE, format=audio_format)
    audio_buffer.seek(0)
    _, timeline = FrontEnd().extract_frames(*soundfile.read(audio_buffer))
    np.testing.assert_allclose(timeline.segments, [[1, 1.6]], atol=0.1)


def test_natural_pauses_are_kept_at_low_gain():
    _, timeline = FrontEnd().extract_frames(NOISE_SAMPLES / 200, SAMPLE_RATE)
    assert not timeline.has_gaps


def test_front_end_without_a_gate_returns_a_frame_every_10_ms():
    front_end = FrontEnd(gate=None)
    expected_frames = front_end(NOISE_SAMPLES, SAMPLE_RATE)
    frames = front_end(np.pad(NOISE_SAMPLES, SAMPLE_RATE), SAMPLE_RATE)
    assert len(frames) == len(expected_frames) + 200
    np.testing.assert_array_equal(frames[100:-100], expected_frames)
    np.testing.assert_array_equal(frames[50], expected_frames[expected_frames[:, 0].argmin()])


def test_padding_does_not_count_towards_the_minimum_length():
    with pytest.raises(InputError, match=r"too short: 0\.010 s apart from digital silence"):
        FrontEnd()(np.pad(NOISE_SAMPLES[:80], SAMPLE_RATE), SAMPLE_RATE)


def test_format_1_front_end_keeps_silence_and_sample_scale():
    front_end = load_format_1_record("FrontEnd", {"gate": None, "normalise": False})
    log_energies = front_end(np.pad(NOISE_SAMPLES * 32768, SAMPLE_RATE).astype(np.int16), SAMPLE_RATE)[:, 0]
    assert log_energies.min() == pytest.approx(np.log(np.finfo(np.float32).eps))
    assert log_energies.max() > 40
