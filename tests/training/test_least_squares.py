"""The least-squares top layer, and the host-side parts of the search for the default classifier's design."""

import tracemalloc

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import Ridge

from dscrf_jax import FrontEnd
from dscrf_jax.features import Frames
from dscrf_jax.training._classifier_design import (
    ClassifierDesign,
    DesignSearch,
    get_initial_design,
    is_significantly_lower,
    list_normalizations,
)
from dscrf_jax.training._least_squares import LabeledFolds, compute_gram_matrix, cross_validate, fit_least_squares


def make_gaussian_classes(row_count, seed):
    """Returns rows of three classes with a mean squared norm of about 1, their labels, and the true posteriors."""
    labels = np.arange(row_count) % 3
    features = np.random.default_rng(seed).normal(size=(row_count, 8)) + 1.5 * np.eye(3, 8)[labels]
    return features / 3, labels, softmax(1.5 * features[:, :3], 1)


def test_fit_least_squares_matches_scikit_learn_ridge():
    features, labels, _ = make_gaussian_classes(60, 0)
    weights = np.resize([0.0, 1.0, 2.0, 3.0, 1.5], 60)
    targets = LabeledFolds(labels, 3, weights, np.arange(60) % 4)
    setting = cross_validate(compute_gram_matrix(features), targets)
    row_norms = np.linalg.norm(features, axis=1, keepdims=True) if setting.normalizes_rows else 1
    ridge = Ridge(setting.penalty * weights[weights > 0].mean(), fit_intercept=False)
    ridge.fit(np.c_[features, np.ones(60)] / row_norms, np.eye(3)[labels] - 1 / 3, weights)
    dense_weights, bias, _ = fit_least_squares(features, targets)
    np.testing.assert_allclose(
        np.c_[dense_weights.T, bias - setting.class_bias], setting.score_scale * ridge.coef_, atol=1e-8
    )


def test_least_squares_probabilities_approach_the_true_posteriors():
    features, labels, _ = make_gaussian_classes(600, 0)
    dense_weights, bias, _ = fit_least_squares(features, LabeledFolds(labels, 3, np.ones(600), np.arange(600) % 4))
    test_features, _, true_posteriors = make_gaussian_classes(300, 1)
    assert np.abs(softmax(test_features @ dense_weights + bias, 1) - true_posteriors).mean() < 0.04


def make_wide_rows(labels, seed):
    """Returns rows of 1,500 features with a mean squared norm of about 1. Class 1 has a shifted mean."""
    return (np.random.default_rng(seed).normal(size=(len(labels), 1500)) + 0.2 * (labels[:, None] == 1)) / 1500**0.5


@pytest.mark.parametrize("rare_weight", [1.0, 9.0])
def test_least_squares_recalls_a_rare_class(rare_weight):
    labels, test_labels = np.repeat([0, 1], [180, 20]), np.repeat([0, 1], 100)
    features = make_wide_rows(labels, 0)
    targets = LabeledFolds(labels, 2, np.where(labels, rare_weight, 1), np.arange(200) % 4)
    dense_weights, bias, _ = fit_least_squares(features - features.mean(0), targets)
    predictions = ((make_wide_rows(test_labels, 1) - features.mean(0)) @ dense_weights + bias).argmax(1)
    assert predictions[test_labels == 1].mean() > 0.9
    assert predictions[test_labels == 0].mean() < 0.1


def test_held_out_groups_of_balanced_classes_give_no_class_bias():
    features, labels, _ = make_gaussian_classes(177, 0)
    groups = np.arange(177) % 6  # Each group has one class, so each fold trains on unbalanced classes.
    features += 0.3 * np.random.default_rng(1).normal(size=(6, 8))[groups]
    setting = cross_validate(compute_gram_matrix(features), LabeledFolds(labels, 3, np.ones(177), groups % 4))
    np.testing.assert_array_equal(setting.class_bias, 0)


def test_a_class_that_is_never_scored_has_no_class_bias():
    labels = np.repeat([0, 1, 2], [60, 12, 1])
    targets = LabeledFolds(labels, 3, np.ones(73), np.arange(73) % 4)
    class_bias = cross_validate(compute_gram_matrix(make_wide_rows(labels, 0)), targets).class_bias
    assert class_bias[0] < class_bias[2] == 0 < class_bias[1]


def test_a_row_is_scored_only_if_another_fold_has_its_class():
    targets = LabeledFolds(np.array([0, 0, 1, 2, 2]), 3, np.array([1, 1, 1, 1, 0.0]), np.array([0, 1, 0, 0, 1]))
    assert [np.flatnonzero(is_scored).tolist() for _, is_scored in targets.list_splits()] == [[0], [1]]


def test_a_gain_in_one_cluster_is_not_significant():
    clusters = np.arange(200) // 50
    losses = np.where(clusters == 0, 0.0, 1.0)
    assert is_significantly_lower(losses, np.ones(200), np.ones(200))
    assert not is_significantly_lower(losses, np.ones(200), np.ones(200), clusters=clusters)


@pytest.mark.parametrize(("median_length", "expected_normalise"), [(40, False), (400, True)])
def test_cmvn_is_preferred_only_for_long_clips(median_length, expected_normalise):
    preferred_front_end = list_normalizations(FrontEnd(normalise="auto"), median_length)[0]
    assert preferred_front_end.normalise is expected_normalise
    assert preferred_front_end.relative_energy is not expected_normalise


def test_search_finds_context_when_only_the_period_differs():
    rng = np.random.default_rng(0)
    labels = np.arange(40) % 2
    phases = rng.uniform(0, 2 * np.pi, (40, 1)) + 2 * np.pi * np.arange(48) / np.where(labels, 12, 16)[:, None]
    frames = Frames(np.full(40, 48), (np.sin(phases) + 0.7 * rng.normal(size=phases.shape)).reshape(-1, 1))
    search = DesignSearch(frames, LabeledFolds(labels, 2, np.ones(40), np.arange(40) // 10), np.arange(40), 0.5, 0)
    assert "context" in search.select_design(get_initial_design(frames, has_context=False), [4]).name


def test_search_does_not_expand_every_frame_of_long_sequences():
    frames = Frames(np.full(40, 30_000), np.random.default_rng(0).standard_normal((1_200_000, 2), np.float32))
    targets = LabeledFolds(np.arange(40) % 2, 2, np.ones(40), np.arange(40) // 10)
    short_frames = Frames(np.full(40, 5), frames.dense[:200])
    design = ClassifierDesign("context+time", 2, has_context=False)
    DesignSearch(short_frames, targets, np.arange(40), 0.5, 0)._get_losses(design)  # Imports scikit-learn's k-means.
    tracemalloc.start()
    try:
        DesignSearch(frames, targets, np.arange(40), 0.5, 0)._get_losses(design)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2 * frames.dense.nbytes  # The features of all frames would take 10 times `nbytes`.
