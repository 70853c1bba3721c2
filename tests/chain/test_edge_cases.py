"""Inputs on which CRF implementations commonly return NaN or a wrong sum."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax

from dscrf_jax import InputError, chain
from tests.chain.enumeration import LABEL_COUNT, ROW_COUNT, ROW_LENGTH, make_default_keywords


@pytest.fixture
def emissions():
    return np.random.default_rng(0).normal(size=(ROW_COUNT, ROW_LENGTH, LABEL_COUNT)).astype(np.float32)


@pytest.fixture
def transitions():
    return np.zeros((LABEL_COUNT, LABEL_COUNT), np.float32)


@pytest.fixture
def labels():
    return np.zeros((ROW_COUNT, ROW_LENGTH), int)


def make_keywords_for_lengths(*lengths):
    return make_default_keywords(mask=np.arange(ROW_LENGTH) < np.array(lengths)[:, None])


def compute_reference_log_partition(emissions, transitions):
    forward_scores = emissions[0].astype(np.float64)
    for step_emissions in emissions[1:]:
        forward_scores = np.logaddexp.reduce(forward_scores[:, None] + transitions, axis=0) + step_emissions
    return np.logaddexp.reduce(forward_scores)


def test_log_likelihood_ignores_forbidden_transition_into_padding(emissions, transitions, labels):
    transitions[0, 2] = -np.inf
    labels[:, 2:] = 2
    keywords = make_keywords_for_lengths(2, 2, 2, 2)
    assert_allclose(chain.log_likelihood(0 * emissions, transitions, labels, **keywords), -np.log(8), rtol=1e-6)


def test_marginals_are_zero_for_unreachable_label(emissions, transitions):
    transitions[0, 2] = -np.inf
    emissions[:] = 0
    emissions[:, 0, 1:] = -np.inf
    marginals = chain.marginals(emissions, transitions, **make_keywords_for_lengths(2, 2, 2, 2))
    assert marginals.tolist()[0][1] == [0.5, 0.5, 0]


def test_row_without_legal_path_gets_documented_values(emissions, transitions, labels):
    emissions[0, 2] = -np.inf
    keywords = make_default_keywords()
    best_labels, best_scores = chain.viterbi(emissions, transitions, **keywords)
    assert best_labels.tolist()[0] == [-1] * ROW_LENGTH
    assert best_scores.tolist()[0] == -np.inf
    assert chain.log_partition(emissions, transitions, **keywords).tolist()[0] == -np.inf
    assert chain.log_likelihood(emissions, transitions, labels, **keywords).tolist()[0] == -np.inf
    assert not np.asarray(chain.marginals(emissions, transitions, **keywords))[0].any()


def test_log_likelihood_of_rows_with_zero_or_one_unmasked_positions(emissions, transitions, labels):
    log_likelihoods = chain.log_likelihood(emissions, transitions + 1, labels, **make_keywords_for_lengths(0, 1, 3, 5))
    assert_allclose(log_likelihoods.tolist()[:2], [0, log_softmax(emissions[1, 0])[0]], rtol=1e-5)


def test_viterbi_returns_no_labels_for_fully_masked_row(emissions, transitions):
    best_labels, _ = chain.viterbi(emissions, transitions, **make_keywords_for_lengths(0, 1, 3, 5))
    assert best_labels.tolist()[0] == [-1] * ROW_LENGTH


def test_log_likelihood_and_gradient_for_time_axis_of_length_one(emissions, transitions, labels):
    compute_value_and_gradient = jax.jit(jax.value_and_grad(chain.total_log_likelihood, argnums=1))
    total_log_likelihood, transition_gradient = compute_value_and_gradient(
        emissions[:, :1], transitions + 1, labels[:, :1]
    )
    assert_allclose(total_log_likelihood, log_softmax(emissions[:, 0], axis=-1)[:, 0].sum(), rtol=1e-5)
    assert not np.asarray(transition_gradient).any()


def test_empty_time_axis_gives_zero_log_likelihood_and_no_labels(emissions, transitions, labels):
    assert chain.log_likelihood(emissions[:, :0], transitions, labels[:, :0]).tolist() == [0] * ROW_COUNT
    assert chain.viterbi(emissions[:, :0], transitions)[0].shape == (ROW_COUNT, 0)


def test_marginals_accept_empty_batch(emissions, transitions):
    assert chain.marginals(emissions[:0], transitions).shape == (0, ROW_LENGTH, LABEL_COUNT)


def test_log_likelihood_of_out_of_range_label_is_minus_infinity(emissions, transitions, labels):
    labels[0, 1] = LABEL_COUNT
    labels[1, 1] = -1
    log_likelihoods = chain.log_likelihood(emissions, transitions, labels, **make_default_keywords())
    assert np.isneginf(np.asarray(log_likelihoods)).tolist() == [True, True, False, False]


def test_sums_over_paths_propagate_unmasked_nan(emissions, transitions):
    emissions[0, 1, 0] = np.nan
    keywords = make_default_keywords()
    assert np.isnan(chain.log_partition(emissions, transitions, **keywords)).tolist() == [True, False, False, False]
    assert np.isnan(chain.marginals(emissions, transitions, **keywords))[0].any()


def test_viterbi_reports_nan_that_best_path_avoids(emissions, transitions):
    emissions[:] = 0
    emissions[0, 1, 2] = np.nan
    best_labels, best_scores = chain.viterbi(emissions, transitions, **make_default_keywords())
    assert best_labels.tolist()[:2] == [[-1] * ROW_LENGTH, [0] * ROW_LENGTH]
    assert np.isnan(best_scores).tolist() == [True, False, False, False]


def test_log_likelihood_near_zero_is_precise_on_long_sequence():
    rng = np.random.default_rng(0)
    labels = rng.integers(5, size=2000)
    emissions = (rng.normal(size=(2000, 5)) + 15 * np.eye(5)[labels]).astype(np.float32)
    transitions = rng.normal(size=(5, 5)).astype(np.float32)
    gold_score = emissions[np.arange(2000), labels].sum(dtype=np.float64)
    gold_score += transitions[labels[:-1], labels[1:]].sum(dtype=np.float64)
    expected = gold_score - compute_reference_log_partition(emissions, transitions)
    assert float(chain.log_likelihood(emissions, transitions, labels)) == pytest.approx(expected, rel=0.05)
    assert float(chain.log_likelihood(10 * emissions, transitions, labels)) <= 0


def test_log_partition_keeps_weight_that_underflows_and_dominates_later():
    emissions = np.array([[0.0, -2]] * 60 + [[-2, 0]] * 260)
    log_partition = chain.log_partition(emissions, np.array([[0, -np.inf], [0, 0]]), mask=np.arange(320) < 160)
    assert float(log_partition) == pytest.approx(-119.85, abs=0.01)


def test_forward_backward_keeps_weight_that_underflows_in_both_directions():
    emissions = np.array([[0.0, -2]] * 60 + [[-2, 0]] * 200 + [[0, -2]] * 60)
    transitions = np.array([[0, -np.inf], [-np.inf, 0]])
    assert float(chain.log_partition(emissions, transitions, mask=np.ones(320, bool))) == pytest.approx(-240)
    assert_allclose(np.asarray(chain.marginals(emissions, transitions))[:, 1], 1, atol=1e-5)


@pytest.mark.parametrize("scale", [5, 20, 100, 3000])
def test_log_partition_is_exact_for_large_conflicting_scores(scale):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        emissions = scale * rng.normal(size=(60, 4))
        transitions = scale * rng.normal(size=(4, 4))
        transitions[np.triu_indices(4, 1 + seed % 4)] = -np.inf
        expected = compute_reference_log_partition(emissions, transitions)
        assert float(chain.log_partition(emissions, transitions)) == pytest.approx(expected, abs=1e-4 * scale)


def test_log_partition_needs_no_fallback_under_bio_constraints():
    rng = np.random.default_rng(0)
    transitions = rng.normal(size=(3, 3))
    transitions[0, 2] = -np.inf
    emissions = 4 * rng.normal(size=(16, 300, 3))
    start = np.array([0, 0, -np.inf])
    with chain.optimistic():
        assert np.isfinite(chain.log_partition(emissions, transitions, start=start)).all()
        # With scores that do underflow, the same program reports that it needed the fallback.
        assert np.isnan(chain.log_partition(100 * emissions, 100 * transitions, start=start)).all()


@pytest.mark.parametrize(
    ("invalid_arguments", "message"),
    [
        ({"emissions": np.zeros(3)}, "emissions must have shape"),
        ({"transitions": np.zeros((4, 4))}, "transitions has shape"),
        ({"transitions": np.zeros((2, 4, 3, 3))}, "transitions has shape"),
        ({"mask": np.ones((5, 2), bool)}, "mask has shape"),
        ({"start": np.zeros(2)}, "start has shape"),
        ({"labels": np.zeros((2, 5))}, "labels must be integers"),
    ],
)
def test_log_likelihood_names_invalid_argument(invalid_arguments, message):
    arguments = {"emissions": np.zeros((2, 5, 3)), "transitions": np.zeros((3, 3)), "labels": np.zeros((2, 5), int)}
    with pytest.raises(InputError, match=message):
        chain.log_likelihood(**arguments | invalid_arguments)


def test_nbest_rejects_zero_paths(emissions, transitions):
    with pytest.raises(InputError, match="n must be at least 1, got 0"):
        chain.nbest(emissions, transitions, 0)


def test_functions_that_return_only_labels_keep_their_fallbacks_when_optimistic():
    emissions = 0.01 * np.random.default_rng(0).standard_normal((1, 512, 3), np.float32)
    constant_path_transitions = np.where(np.eye(3), 0, -np.inf).astype(np.float32)
    with chain.optimistic():
        sampled_labels = chain.sample(jax.random.key(0), emissions, constant_path_transitions)
        decoded_labels = chain.posterior_decode(emissions, constant_path_transitions)
    assert np.unique(sampled_labels).tolist() in ([0], [1], [2])
    assert np.unique(decoded_labels).tolist() == [emissions.sum(1).argmax()]
