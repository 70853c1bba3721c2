"""The spline expansion of dense features."""

import numpy as np
import pytest

from dscrf_jax.features import fit_scaling, spline_weights


def compute_reference_spline_weights(positions, knot_count):
    """Solves the tridiagonal system for the second derivatives of the natural splines, which are 0 at both ends."""
    inner_knot_count = knot_count - 2
    tridiagonal_matrix = 4 * np.eye(inner_knot_count) + np.eye(inner_knot_count, k=1) + np.eye(inner_knot_count, k=-1)
    second_derivatives = np.zeros((knot_count, knot_count))
    second_derivatives[1:-1] = np.linalg.solve(tridiagonal_matrix, np.diff(np.eye(knot_count), 2, axis=0))
    knot_distances = (positions[:, None] - 1) * (knot_count - 1) - np.arange(knot_count)
    linear_weights = np.maximum(0, 1 - np.abs(knot_distances))
    return linear_weights + (linear_weights**3 - linear_weights) @ second_derivatives


@pytest.mark.parametrize(
    ("knot_count", "dtype", "tolerance"),
    [(2, "f8", 1e-12), (3, "f8", 1e-12), (4, "f8", 1e-12), (9, "f8", 1e-12), (4, "f4", 1e-6)],
)
def test_spline_weights_match_closed_form(knot_count, dtype, tolerance):
    positions = np.linspace(1, 2, 101, dtype=dtype)
    weights = spline_weights(positions, knot_count)
    assert weights.dtype == dtype
    np.testing.assert_allclose(weights, compute_reference_spline_weights(positions, knot_count), atol=tolerance)


@pytest.fixture(scope="module")
def frames():
    """A continuous, a binary and a constant feature."""
    continuous_values = np.random.default_rng(0).uniform(-3, 5, 200).clip(-2, 4)
    return np.column_stack([continuous_values, continuous_values > 0, np.ones(200)])


def test_fit_scaling_expands_only_continuous_features(frames):
    scaling = fit_scaling(frames, knots=4)
    assert scaling.expanded == [0]
    assert scaling(frames).shape == (200, 6)


def test_spline_features_span_the_square(frames):
    spline_features = fit_scaling(frames, knots=4)(frames)[:, 2:]
    basis = np.column_stack([spline_features, np.ones(200)])
    squares = frames[:, 0] ** 2
    np.testing.assert_allclose(basis @ np.linalg.lstsq(basis, squares)[0], squares, atol=1e-8)


def test_spline_features_are_constant_beyond_the_training_range(frames):
    scaling = fit_scaling(frames, knots=4)
    np.testing.assert_allclose(scaling(np.array([[9.0, 1, 1]])), scaling(np.array([[4.0, 1, 1]])))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("training_values", "knot_count"), [([0, 1, 3], 4), ([0, 0.1, 0.3], 4), ([0, 1, 2], 5)])
def test_fit_scaling_does_not_amplify_rounding_noise_of_an_unused_knot(training_values, knot_count, dtype):
    scaling = fit_scaling(np.array(training_values * 30, dtype)[:, None], knot_count)
    new_frames = np.linspace(0, max(training_values), 61, dtype=dtype)[:, None]
    assert np.abs(scaling(new_frames)).max() < 5
