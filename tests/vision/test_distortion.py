import itertools

import jax
import numpy as np
import pytest
from scipy import ndimage

from dscrf_jax.vision import DistortionParams, DistortionSpec, distances, pixel_features, scores
from dscrf_jax.vision._distance import list_displacements
from dscrf_jax.vision._gaussians import fit_prototypes
from dscrf_jax.vision._log_linear import extract_source_features, find_best_displacements
from dscrf_jax.vision._training import compute_aligned_gradient, draw_priority_sample


def compute_sobel_gradient(image):
    return np.stack([ndimage.sobel(image, axis, mode="constant") / 4 for axis in (1, 0)], -1)


def test_distances_match_brute_force(float64):
    image, *references = np.random.default_rng(0).random((3, 5, 4))
    image_derivatives = compute_sobel_gradient(np.pad(image, 4))

    def compute_reference_distance(reference_derivatives):
        def compute_window_cost(y, x, dy, dx):
            return np.square(
                image_derivatives[y - 1 : y + 2, x - 1 : x + 2]
                - reference_derivatives[y + dy - 1 : y + dy + 2, x + dx - 1 : x + dx + 2]
            ).sum()

        displacements = list(itertools.product(range(-2, 3), repeat=2))
        return sum(
            min(compute_window_cost(y + 4, x + 4, *offset) for offset in displacements) for y, x in np.ndindex(5, 4)
        )

    expected_distances = [
        compute_reference_distance(compute_sobel_gradient(np.pad(reference, 4))) for reference in references
    ]
    np.testing.assert_allclose(distances(image[None], np.array(references)), expected_distances)
    squared_euclidean_distances = np.square(references - image).sum((1, 2))
    np.testing.assert_allclose(distances(image[None], np.array(references), 0, "grey"), squared_euclidean_distances)


def test_direction_features_sum_to_the_sobel_gradient(float64):
    image = np.random.default_rng(0).random((6, 6))
    directions = np.r_[[(1, 0), (-1, 0), (0, 1), (0, -1)], np.array([(1, 1), (1, -1), (-1, 1), (-1, -1)]) / np.sqrt(2)]
    direction_magnitudes = np.square(jax.jit(pixel_features, static_argnums=1)(image, "directions"))
    np.testing.assert_allclose(direction_magnitudes @ directions, compute_sobel_gradient(image), atol=1e-12)
    assert np.count_nonzero(direction_magnitudes, -1).max() == 2


def create_random_model(rng, **spec_settings):
    spec = DistortionSpec(height=3, width=4, classes=2, components=2, warp=1, features="rectified", **spec_settings)
    parameter_shapes = ((4,), (12, 4, spec.depth), (spec.table.max() + 1, 4))
    return spec, DistortionParams(*(rng.normal(size=shape) for shape in parameter_shapes)), rng.random((3, 3, 4))


@pytest.mark.parametrize("tying", ["none", "distance", "moved"])
def test_scores_match_the_formula(float64, tying):
    spec, params, images = create_random_model(np.random.default_rng(0), tying=tying)
    gradient, unit_scores = compute_sobel_gradient(images[1]), params.bias.copy()
    features = np.maximum(0, gradient[..., [0, 0, 1, 1]] * [1, -1, 1, -1])
    for y, x in np.ndindex(3, 4):
        candidate_scores = []
        for index, (dy, dx) in enumerate(list_displacements(1)):
            move_row = {"none": (4 * y + x) * 9 + index, "distance": 2 * abs(dy) + abs(dx), "moved": int(index > 0)}[
                tying
            ]
            candidate_scores.append(
                params.moves[move_row]
                + params.weights[4 * np.clip(y + dy, 0, 2) + np.clip(x + dx, 0, 3)] @ features[y, x]
            )
        unit_scores += np.max(candidate_scores, 0)
    np.testing.assert_allclose(scores(spec, params, images)[1], np.logaddexp(unit_scores[::2], unit_scores[1::2]))


def test_distortion_spec_matches_published_parameter_counts():
    def count_parameters(side, features, tying):
        spec = DistortionSpec(height=side, width=side, classes=10, features=features, tying=tying)
        return spec.units * (1 + spec.pixels * spec.depth + spec.table.max() + 1)

    parameter_counts = [
        count_parameters(28, "rectified", "none"),
        count_parameters(28, "rectified", "moved"),
        count_parameters(16, "sobel", "none"),
        count_parameters(16, "sobel", "distance"),
    ]
    assert parameter_counts == [227_370, 31_390, 69_130, 5_220]


def test_aligned_gradient_matches_finite_differences(float64):
    rng = np.random.default_rng(1)
    spec, params, images = create_random_model(rng, tying="distance", window=2, stride=2)
    features, perturbation = (
        jax.jit(extract_source_features, static_argnums=0)(spec, images),
        create_random_model(rng, tying="distance", window=2, stride=2)[1],
    )
    align_sources = jax.jit(lambda params: find_best_displacements(spec, params, features))
    displacement_indices = align_sources(params)[1]
    cotangents, unit_features = (
        rng.normal(size=displacement_indices.shape),
        np.repeat(features.swapaxes(1, 2)[:, None], 4, 1),
    )
    gradient = jax.jit(compute_aligned_gradient, static_argnums=0)(
        spec, params, unit_features, displacement_indices, cotangents
    )
    perturbed_scores = [
        align_sources(
            jax.tree.map(lambda weights, step, step_size=step_size: weights + step_size * step, params, perturbation)
        )[0]
        for step_size in (1e-7, -1e-7)
    ]
    directional_derivative = np.vdot(gradient.weights, perturbation.weights) + np.vdot(
        gradient.moves, perturbation.moves
    )
    assert directional_derivative == pytest.approx(
        np.vdot(perturbed_scores[0] - perturbed_scores[1], cotangents) / 2e-7, rel=1e-6
    )


def test_priority_sample_is_unbiased():
    true_values = np.array([3, -1, 0.5, 0.1, -0.2, 0, 0.05, -0.6], np.float32)
    indices, estimates = jax.jit(draw_priority_sample, static_argnums=2)(
        jax.random.key(0), np.tile(true_values, (40_000, 1)), 3
    )
    np.testing.assert_allclose(np.bincount(indices.ravel(), estimates.ravel(), 8) / 40_000, true_values, atol=0.02)


def test_fit_prototypes_decreases_the_distance_monotonically():
    bars = np.zeros((30, 9, 9), np.float32)
    bars[np.arange(30), 2:7, 3 + np.arange(30) % 3] = 1
    model, result = fit_prototypes(bars, np.zeros(30, int), 2, "sobel", 5, 0)
    objectives = [row["objective"] for row in result.history]
    assert np.diff(objectives).max() < 1e-3 * objectives[0]
    assert result.objective == pytest.approx(-model.score_images(bars).sum(), rel=1e-3, abs=1e-3)
    assert result.objective < objectives[0] / 2
