"""Context differences and relative time, for arrays and in the audio front end."""

import numpy as np
import pytest

from dscrf_jax import FrontEnd, InputError
from dscrf_jax.features import Frames, TemporalFeatures, fit_temporal_features
from dscrf_jax.features._temporal import compute_context_differences

NOISE = 0.05 * np.random.default_rng(0).normal(size=2400)


@pytest.mark.parametrize("length", [1, 2, 9])
def test_context_differences_match_their_definition(length):
    frames = np.random.default_rng(0).normal(size=(length, 2))
    expected_rows = [
        [
            frames[np.clip(time + direction * np.arange(1, span + 1), 0, length - 1)].mean(0) - frames[time]
            for span in (1, 4)
            for direction in (1, -1)
        ]
        for time in range(length)
    ]
    expected_differences = np.reshape(expected_rows, (length, -1))
    np.testing.assert_allclose(compute_context_differences(frames, (1, 4)), expected_differences, atol=1e-12)


def test_temporal_features_do_not_cross_sequence_boundaries():
    temporal_features = TemporalFeatures(columns=[0], spans=[1], scales=[1.0, 2.0], time_amplitude=3.0)
    frames = Frames(np.array([2, 0, 1]), np.array([[1.0], [5.0], [9.0]]))
    cosine = 3 * np.cos(np.pi / 4)
    expected_rows = [[1, 4, 0, cosine, 0], [5, 0, -2, -cosine, 0], [9, 0, 0, 0, -3]]
    np.testing.assert_allclose(temporal_features(frames).dense, expected_rows, atol=1e-12)
    assert temporal_features.get_feature_names(["a"]) == [
        "a over the next 1",
        "a over the previous 1",
        "relative time 1",
        "relative time 2",
    ]


def test_fit_temporal_features_selects_the_smoothest_column_and_scales_it():
    dense = np.random.default_rng(0).normal(size=(200, 3))
    dense[:, 1] = np.sqrt(2) * np.sin(np.arange(200) / 3)
    frames = Frames(np.array([100, 100]), dense)
    temporal_features = fit_temporal_features(frames, (2,), max_columns=1, time_variance_ratio=0.2)
    assert temporal_features.columns == [1]
    np.testing.assert_allclose(temporal_features(frames).dense[:, 3:].var(0), [1, 1, 0.5, 0.5])


def test_max_length_keeps_evenly_spaced_rows_of_the_full_features():
    frames = Frames(np.array([10, 0, 3]), np.random.default_rng(0).normal(size=(13, 2)))
    temporal_features = fit_temporal_features(frames, (1, 4), max_columns=2, time_variance_ratio=0.2)
    strided_frames = temporal_features(frames, max_length=4)
    assert strided_frames.lengths.tolist() == [4, 0, 3]
    np.testing.assert_allclose(strided_frames.dense, temporal_features(frames).dense[[0, 3, 6, 9, 10, 11, 12]])


@pytest.mark.parametrize("noise_deviation", [0, 0.01])
def test_columns_that_are_constant_within_sequences_get_no_context(noise_deviation):
    rng = np.random.default_rng(0)
    dense = np.repeat([[1.0] * 3, [-1.0] * 3], 100, 0) + noise_deviation * rng.normal(size=(200, 3))
    dense[:, 2] = np.sqrt(2) * np.sin(np.arange(200) / 3)
    assert fit_temporal_features(Frames(np.array([100, 100]), dense), (2,), 2, 0.0).columns == [2]


def test_constant_sequences_get_only_relative_time():
    frames = Frames(np.array([5, 5]), np.repeat([[0.1], [-0.1]], 5, 0))
    assert fit_temporal_features(frames, (2,), 8, 0.2)(frames).dense.shape == (10, 3)


def test_front_end_appends_the_context_of_six_cepstra():
    frames = FrontEnd(deltas=0, context_spans=(2, 4), gate=None, normalise=False)(NOISE, 8000)
    np.testing.assert_array_equal(frames[:, 13:], compute_context_differences(frames[:, :6], (2, 4)))


def test_front_end_rejects_a_span_of_zero():
    with pytest.raises(InputError, match="context_spans"):
        FrontEnd(context_spans=(0,))


def test_relative_energy_removes_the_recording_level():
    front_end = FrontEnd(normalise=False, relative_energy=True)
    frames = front_end(NOISE, 8000)
    np.testing.assert_allclose(front_end(NOISE / 8, 8000), frames, atol=1e-3)
    np.testing.assert_array_equal(frames[:, 1:], FrontEnd(normalise=False)(NOISE, 8000)[:, 1:])
