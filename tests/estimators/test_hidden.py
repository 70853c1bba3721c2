"""`HiddenCRF`, and the conversions between HMMs and taggers."""

import collections
import copy
import itertools

import numpy as np
import pandas as pd
import pytest

import dscrf_jax
from dscrf_jax import CRF, HiddenCRF, InputError, ModelError, from_hmm, generative, metrics, to_hmm
from tests.estimators.tagger_data import get_column, get_marginal_matrix

# The label tells whether a value is far from 0, which no linear score can express.
X = list(np.random.default_rng(0).choice([-3.0, 0.0, 3.0], (60, 5, 1)) + np.linspace(0, 0.3, 300).reshape(60, 5, 1))
Y = [["B-FAR" if abs(value) > 1.5 else "O" for value in frames[:, 0]] for frames in X]
AMBIGUOUS_FRAMES = np.array([[1.7], [-1.6], [3.0]])


@pytest.fixture(scope="module")
def tagger():
    return HiddenCRF(states=2, c2=0.1).fit(X, Y)


@pytest.fixture(scope="module")
def label_probabilities(tagger):
    """The probability of every label sequence of `AMBIGUOUS_FRAMES`, by enumeration of the state paths."""
    [layer_params] = tagger.params_
    emissions = tagger.pipeline_.scaling(AMBIGUOUS_FRAMES) @ np.asarray(layer_params.dense) + np.asarray(
        layer_params.bias
    )
    start, transitions, end = map(np.asarray, (layer_params.start, layer_params.transitions, layer_params.end))
    unnormalized_probabilities = collections.defaultdict(float)
    for path in itertools.product(range(4), repeat=3):
        path_score = emissions[range(3), path].sum() + transitions[path[:-1], path[1:]].sum()
        unnormalized_probabilities[tuple(tagger.states_[state] for state in path)] += np.exp(
            start[path[0]] + path_score + end[path[-1]]
        )
    return {
        labels: mass / sum(unnormalized_probabilities.values()) for labels, mass in unnormalized_probabilities.items()
    }


def test_hidden_states_fit_a_nonlinear_boundary(tagger):
    assert tagger.score(X, Y) == 1


def test_quadratic_features_fit_a_nonlinear_boundary():
    assert CRF(bias=True, degree=2).fit(X, Y).score(X, Y) == 1
    duplicated_X = [np.tile(frames, 2) for frames in X]  # The same number of features, without the square.
    assert CRF(bias=True).fit(duplicated_X, Y).score(duplicated_X, Y) < 0.8


def test_viterbi_training_lowers_an_upper_bound_of_the_objective(tagger):
    viterbi_tagger = HiddenCRF(states=2, c2=0.1, latent="max").fit(X, Y)
    assert viterbi_tagger.score(X, Y) == 1
    assert np.diff([stage.objective for stage in viterbi_tagger.result_.stages]).max() < 1e-3
    assert tagger.result_.objective < viterbi_tagger.result_.objective  # A sum is at least its largest term.


def test_predict_nbest_sums_over_states(tagger, label_probabilities):
    best_labels = sorted(label_probabilities, key=label_probabilities.get, reverse=True)[:3]
    expected_nbest = [(list(labels), pytest.approx(label_probabilities[labels], abs=1e-4)) for labels in best_labels]
    assert tagger.predict_nbest([AMBIGUOUS_FRAMES] * 2, 3) == [expected_nbest] * 2


def test_span_confidence_sums_over_states(tagger, label_probabilities):
    [spans] = tagger.predict_spans([AMBIGUOUS_FRAMES])
    assert spans
    for span in spans:
        expected_confidence = sum(
            probability
            for labels, probability in label_probabilities.items()
            if (span.first, span.last, "FAR") in metrics.spans(labels)
        )
        assert span.confidence == pytest.approx(expected_confidence, abs=1e-4)


def test_saving_keeps_the_named_states(tagger, tmp_path):
    tagger.save(tmp_path)
    weights = list(dscrf_jax.load(tmp_path).weights())
    assert weights == list(tagger.weights())
    assert {weight.label for weight in weights} >= {"O (state 0)", "O (state 1)"}


def test_predict_nbest_reads_a_series_by_position(tagger):
    sequences = [AMBIGUOUS_FRAMES, np.zeros((3, 1))]
    assert tagger.predict_nbest(pd.Series(sequences, index=[1, 0]), 3) == tagger.predict_nbest(sequences, 3)


def test_entropy_is_rejected(tagger):
    with pytest.raises(ModelError, match="no exact entropy"):
        tagger.entropy(X)


def test_warm_start_rejects_another_state_count(tagger):
    with pytest.raises(InputError, match="keeps the model's states=2, got 3"):
        copy.copy(tagger).set_params(warm_start=True, states=3).fit(X, Y)


def test_warm_start_rejects_a_new_label(tagger):
    with pytest.raises(InputError, match="cannot add the label 'new'"):
        copy.copy(tagger).set_params(warm_start=True).fit(X[:1], [["new"] * 5])


def test_loss_matrix_moves_the_decision_threshold(tagger):
    frames = np.linspace(0, 3, 20)[:, None]
    [labels] = tagger.predict([frames], loss=[[0, 19], [1, 0]])
    assert labels == np.where(get_marginal_matrix(tagger, frames)[:, 0] > 0.05, "B-FAR", "O").tolist()
    assert labels != tagger.predict([frames])[0]


def count_word_hmm(sentences, **settings):
    """Returns an HMM with discrete emissions, its labels, and its symbols, of which the first is the unknown word."""
    words, labels = get_column(sentences, 0), get_column(sentences, 2)
    symbols = [None, *sorted(set(metrics.flatten(words)))]
    classes = ["O", "I-NP", "B-VP", "B-NP"]
    symbol_ids = [list(map(symbols.index, sequence)) for sequence in words]
    state_ids = [list(map(classes.index, sequence)) for sequence in labels]
    return generative.count_hmm(symbol_ids, state_ids, **settings), classes, symbols


def compute_word_posteriors(hmm, symbols, words):
    [posteriors] = hmm.posteriors([[symbols.index(word if word in symbols else None) for word in words]])
    return posteriors


@pytest.mark.usefixtures("float64")
def test_discrete_hmm_keeps_its_posteriors_through_from_hmm_fit_and_to_hmm(sentences):
    hmm, classes, symbols = count_word_hmm(sentences)
    words = ["the", "zebra", "duck", "fish"]
    crf = from_hmm(hmm, classes, symbols, c2=0.1)
    expected_posteriors = compute_word_posteriors(hmm, symbols, words)[:, ::-1]  # The tagger sorts the labels.
    np.testing.assert_allclose(get_marginal_matrix(crf, words), expected_posteriors, atol=1e-9)

    crf.fit(get_column(sentences, 0), get_column(sentences, 2))
    uniform_objective = sum(map(len, sentences)) * np.log(4)
    assert crf.result_.history[0]["objective"] < 0.5 * uniform_objective
    np.testing.assert_allclose(compute_word_posteriors(*to_hmm(crf), words), get_marginal_matrix(crf, words), atol=1e-9)


def test_from_hmm_rejects_an_emission_probability_of_zero(sentences):
    with pytest.raises(InputError, match="smooth the HMM"):
        from_hmm(*count_word_hmm(sentences, smoothing=0))


@pytest.mark.usefixtures("float64")
def test_left_to_right_mixture_hmm_keeps_its_posteriors_and_topology():
    rng = np.random.default_rng(0)
    sequences = [np.sort(rng.normal(size=(8, 2)), 0) * 5 + 100 for _ in range(20)]
    hmm = generative.flat_start(sequences, 3, components=2)
    tagger = from_hmm(hmm, ["low", "low", "high"])
    [posteriors] = hmm.posteriors(sequences[:1])
    expected_posteriors = np.c_[posteriors[:, 2], posteriors[:, :2].sum(1)]
    np.testing.assert_allclose(get_marginal_matrix(tagger, sequences[0]), expected_posteriors, atol=1e-9)

    tagger.fit(sequences, [["low"] * 5 + ["high"] * 3] * 20)
    marginals = get_marginal_matrix(tagger, sequences[0])
    assert marginals[0, 0] == 0  # The topology still forbids starting with "high".
    [posteriors] = to_hmm(tagger)[0].posteriors(sequences[:1])
    np.testing.assert_allclose(posteriors[:, :2].sum(1), marginals[:, 0], atol=1e-9)
