"""Compares the value of every inference function with an enumeration of all paths.

A function is tested with both shared and varying transitions unless it treats them only through code that another test
covers, because each case is compiled separately.
"""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

from dscrf_jax import chain
from tests.chain.enumeration import (
    LABEL_COUNT,
    PER_POSITION_SHAPE,
    ROW_COUNT,
    ROW_LENGTH,
    SHARED_SHAPE,
    generate_problems,
)

parametrize_transition_shapes = pytest.mark.parametrize(
    "leading_shape", [SHARED_SHAPE, PER_POSITION_SHAPE], ids=["shared", "varying"]
)


def generate_moderate_problems(leading_shape):
    """Returns problems whose scores are small enough for the absolute tolerances of the derived quantities."""
    return generate_problems(leading_shape, seed_count=12, scales=(1, 40))


@pytest.mark.parametrize("leading_shape", [SHARED_SHAPE, PER_POSITION_SHAPE, (1, ROW_LENGTH), (ROW_COUNT, 1)], ids=str)
def test_path_score_matches_enumeration(leading_shape):
    for problem in generate_problems(leading_shape):
        scores = chain.path_score(problem.emissions, problem.transitions, problem.labels, **problem.keywords)
        expected = [
            path_table.scores[path_table.find_path_index(labels)]
            for path_table, labels in zip(problem.path_tables, problem.labels, strict=True)
        ]
        assert_allclose(scores, expected, atol=1e-5 * problem.scale)


def test_log_partition_matches_enumeration():
    for problem in generate_problems(SHARED_SHAPE):
        log_partitions = chain.log_partition(problem.emissions, problem.transitions, **problem.keywords)
        assert_allclose(
            log_partitions, [path_table.log_partition for path_table in problem.path_tables], atol=1e-5 * problem.scale
        )


@parametrize_transition_shapes
def test_log_likelihood_matches_enumeration(leading_shape):
    for problem in generate_problems(leading_shape):
        actual = chain.log_likelihood(problem.emissions, problem.transitions, problem.labels, **problem.keywords)
        expected = [
            path_table.log_probabilities[path_table.find_path_index(labels)]
            for path_table, labels in zip(problem.path_tables, problem.labels, strict=True)
        ]
        assert_allclose(actual, expected, atol=1e-5 * problem.scale)


@parametrize_transition_shapes
def test_marginals_match_enumeration(leading_shape):
    for problem in generate_problems(leading_shape):
        marginals = np.asarray(chain.marginals(problem.emissions, problem.transitions, **problem.keywords))
        expected = np.array([path_table.marginals for path_table in problem.path_tables])
        assert_allclose(marginals, expected, atol=3e-6 * problem.scale)
        assert not marginals[expected == 0].any()


@parametrize_transition_shapes
def test_viterbi_matches_enumeration(leading_shape):
    for problem in generate_problems(leading_shape):
        labels, scores = chain.viterbi(problem.emissions, problem.transitions, **problem.keywords)
        assert_array_equal(labels, [path_table.find_best_paths(1)[0][0] for path_table in problem.path_tables])
        assert_allclose(
            scores, [path_table.scores.max() for path_table in problem.path_tables], atol=1e-5 * problem.scale
        )


@parametrize_transition_shapes
def test_nbest_matches_enumeration(leading_shape):
    for problem in generate_moderate_problems(leading_shape):
        labels, scores = chain.nbest(problem.emissions, problem.transitions, 12, **problem.keywords)
        expected_labels, expected_scores = zip(
            *(path_table.find_best_paths(12) for path_table in problem.path_tables), strict=True
        )
        assert_array_equal(labels, expected_labels)
        assert_allclose(scores, expected_scores, atol=1e-3)


@parametrize_transition_shapes
def test_entropy_matches_enumeration(leading_shape):
    for problem in generate_problems(leading_shape, scales=(1, 5, 40)):
        entropies = np.asarray(chain.entropy(problem.emissions, problem.transitions, **problem.keywords))
        for entropy, path_table in zip(entropies, problem.path_tables, strict=True):
            log_probabilities = path_table.log_probabilities[np.isfinite(path_table.scores)]
            assert entropy == pytest.approx(-np.exp(log_probabilities) @ log_probabilities, abs=1e-4)


@pytest.mark.parametrize(
    ("leading_shape", "gain"),
    [(SHARED_SHAPE, None), (PER_POSITION_SHAPE, np.array([[1, 0.8, 0], [0, 1, 0], [-0.5, 0.2, 1]]))],
    ids=["shared", "varying with gain"],
)
def test_posterior_decode_maximizes_expected_gain_over_legal_paths(leading_shape, gain):
    gain_matrix = np.eye(LABEL_COUNT) if gain is None else gain
    for problem in generate_moderate_problems(leading_shape):
        labels = chain.posterior_decode(problem.emissions, problem.transitions, gain=gain, **problem.keywords)
        for row_labels, path_table in zip(np.asarray(labels), problem.path_tables, strict=True):
            if not path_table.has_legal_path:
                assert (row_labels == -1).all()
                continue
            path_gains = (path_table.marginals @ gain_matrix)[path_table.positions, path_table.paths].sum(1)
            path_gains[path_table.scores == -np.inf] = -np.inf
            assert path_gains[path_table.find_path_index(row_labels)] == pytest.approx(path_gains.max(), abs=1e-5)
            assert (np.delete(row_labels, path_table.positions) == -1).all()


def test_partial_log_likelihood_matches_enumeration():
    candidates = np.random.default_rng(0).random((ROW_COUNT, ROW_LENGTH, LABEL_COUNT)) < 0.7
    for problem in generate_moderate_problems(SHARED_SHAPE):
        actual = chain.partial_log_likelihood(problem.emissions, problem.transitions, candidates, **problem.keywords)
        expected = []
        for path_table, row_candidates in zip(problem.path_tables, candidates, strict=True):
            is_candidate_path = row_candidates[path_table.positions, path_table.paths].all(1)
            expected.append(logsumexp(np.where(is_candidate_path, path_table.log_probabilities, -np.inf)))
        assert_allclose(actual, expected, atol=1e-3)


@parametrize_transition_shapes
def test_token_log_likelihoods_sum_to_the_log_probability_of_each_suffix(leading_shape):
    for problem in generate_moderate_problems(leading_shape):
        token_terms = chain.token_log_likelihoods(
            problem.emissions, problem.transitions, problem.labels, **problem.keywords
        )
        for row_terms, labels, path_table in zip(
            np.asarray(token_terms), problem.labels, problem.path_tables, strict=True
        ):
            if path_table.scores[path_table.find_path_index(labels)] == -np.inf:
                continue
            for suffix_start in range(len(path_table.positions)):
                suffix_positions = path_table.positions[suffix_start:]
                has_suffix = (path_table.paths[:, suffix_start:] == labels[suffix_positions]).all(1)
                expected = np.logaddexp.reduce(path_table.log_probabilities[has_suffix])
                assert row_terms[suffix_positions].sum() == pytest.approx(expected, abs=1e-3)


@parametrize_transition_shapes
def test_span_confidence_matches_enumeration(leading_shape):
    joins = np.array([[0, 0, 0], [0, 0, 1], [0, 0, 1]], bool)  # The labels are O, B and I.
    for problem in generate_moderate_problems(leading_shape):
        confidences = np.asarray(
            chain.span_confidence(problem.emissions, problem.transitions, problem.labels, joins, **problem.keywords)
        )
        for row, path_table in enumerate(problem.path_tables):
            # `has_boundary[path, step]` is true if a span of the path starts at `step`, or the row ends there.
            resets = problem.keywords["resets"][row, path_table.positions]
            has_boundary = np.ones((len(path_table.paths), len(path_table.positions) + 1), bool)
            has_boundary[:, 1:-1] = resets[1:] | ~joins[path_table.paths[:, :-1], path_table.paths[:, 1:]]
            gold_path_index = path_table.find_path_index(problem.labels[row])
            for start, stop in itertools.pairwise(np.flatnonzero(has_boundary[gold_path_index])):
                has_gold_labels = (
                    path_table.paths[:, start:stop] == path_table.paths[gold_path_index, start:stop]
                ).all(1)
                has_gold_span = has_gold_labels & has_boundary[:, start] & has_boundary[:, stop]
                expected = np.exp(path_table.log_probabilities[has_gold_span]).sum()
                assert_allclose(confidences[row, path_table.positions[start:stop]], expected, atol=1e-4)


@parametrize_transition_shapes
def test_sample_frequencies_match_path_probabilities(leading_shape):
    sample_count = 20_000

    @jax.jit
    def draw_samples(emissions, transitions, keywords):
        keys = jax.random.split(jax.random.key(0), sample_count)
        return jax.vmap(lambda key: chain.sample(key, emissions, transitions, **keywords))(keys)

    for problem in generate_problems(leading_shape, seed_count=4, scales=(1, 40)):
        samples = np.asarray(draw_samples(problem.emissions, problem.transitions, problem.keywords))
        for row, path_table in enumerate(problem.path_tables):
            paths = samples[:, row, path_table.positions]
            if not path_table.has_legal_path:
                assert (paths == -1).all()
                continue
            # The table lists the paths in lexicographic order.
            path_indices = np.ravel_multi_index(paths.T, (LABEL_COUNT,) * len(path_table.positions))
            frequencies = np.bincount(path_indices, minlength=len(path_table.paths)) / sample_count
            assert not frequencies[path_table.scores == -np.inf].any()
            assert_allclose(frequencies, np.exp(path_table.log_probabilities), atol=0.015)


def test_marginals_accept_several_batch_axes():
    for problem in generate_problems(SHARED_SHAPE, seed_count=4):
        keywords = problem.keywords | {name: problem.keywords[name].reshape(2, 2, -1) for name in ("mask", "resets")}
        marginals = chain.marginals(problem.emissions.reshape(2, 2, ROW_LENGTH, -1), problem.transitions, **keywords)
        expected = np.reshape(
            [path_table.marginals for path_table in problem.path_tables], (2, 2, ROW_LENGTH, LABEL_COUNT)
        )
        assert_allclose(marginals, expected, atol=3e-6 * problem.scale)


def test_nested_vmap_of_log_partition_gradient_gives_marginals():
    @jax.jit
    def compute_gradients(emissions, transitions, start, end, mask, resets):
        def differentiate_row(emissions, mask, resets):
            return jax.grad(chain.log_partition)(emissions, transitions, mask=mask, resets=resets, start=start, end=end)

        row_arrays = [array.reshape(2, 2, *array.shape[1:]) for array in (emissions, mask, resets)]
        return jax.vmap(jax.vmap(differentiate_row))(*row_arrays).reshape(emissions.shape)

    for problem in generate_problems(SHARED_SHAPE, seed_count=4):
        gradients = compute_gradients(problem.emissions, problem.transitions, **problem.keywords)
        assert_allclose(
            gradients, [path_table.marginals for path_table in problem.path_tables], atol=3e-6 * problem.scale
        )
