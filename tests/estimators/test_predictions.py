"""Checks every prediction method against an enumeration of all label sequences, scored by the named weights."""

import collections
import itertools
import math

import numpy as np
import pytest

from dscrf_jax import CRF, DeepCRF, InputError, metrics
from dscrf_jax.labels.states import encode_span_end_states
from tests.estimators.tagger_data import WORD_AND_BIGRAM_TEMPLATE, WORD_TEMPLATE, get_column

WORDS = ["the", "fish", "duck", "fish"]


@pytest.fixture(scope="module")
def span_end_tagger(sentences):
    tagger = DeepCRF(preset="linear", features=WORD_TEMPLATE, span_ends=True, c2=5)
    return tagger.fit(get_column(sentences, 0), get_column(sentences, 2))


@pytest.fixture(scope="module", params=["input-dependent transitions", "span ends"])
def tagger(request, sentences, span_end_tagger):
    if request.param == "span ends":
        return span_end_tagger
    return CRF(features=WORD_AND_BIGRAM_TEMPLATE, c2=5).fit(get_column(sentences, 0), get_column(sentences, 2))


@pytest.fixture(scope="module")
def probabilities(tagger):
    """The probability of every allowed label sequence of `WORDS`."""
    weights = collections.defaultdict(float)
    weights.update({(weight.kind, weight.feature, weight.label): weight.value for weight in tagger.weights()})
    has_span_ends = len(tagger.states_) > len(tagger.classes_)
    unnormalized_probabilities = {}
    for labels in itertools.product(tagger.classes_, repeat=len(WORDS)):
        label_pairs = list(itertools.pairwise(["O", *labels, "O"]))
        is_valid_bio = all(label.endswith("NP") for label, next_label in label_pairs if next_label == "I-NP")
        if tagger.spec_.constraints and not is_valid_bio:
            continue
        states = [
            f"{label} (goes on)" if has_span_ends and next_label == "I-NP" else label
            for label, next_label in label_pairs[1:]
        ]
        path_score = weights["start", None, states[0]] + weights["end", None, states[-1]]
        for word, state in zip(WORDS, states, strict=True):
            path_score += weights["sparse", f"U{word}", state] + weights["bias", None, state]
        for word, state_pair in zip(WORDS[1:], itertools.pairwise(states), strict=True):
            path_score += weights["transitions", *state_pair] + weights["moves", f"B{word}", state_pair]
        unnormalized_probabilities[labels] = math.exp(path_score)
    return {
        labels: mass / sum(unnormalized_probabilities.values()) for labels, mass in unnormalized_probabilities.items()
    }


def compute_marginal(probabilities, position, label):
    label_probability = sum(probability for labels, probability in probabilities.items() if labels[position] == label)
    return label_probability / sum(probabilities.values())


def test_predict_nbest_matches_enumeration(tagger, probabilities):
    nbest, empty_nbest = tagger.predict_nbest([WORDS, []], 300)
    assert [tuple(labels) for labels, _ in nbest[:5]] == sorted(probabilities, key=probabilities.get, reverse=True)[:5]
    assert {tuple(labels): probability for labels, probability in nbest} == pytest.approx(probabilities, rel=1e-4)
    assert empty_nbest == [([], 1)]


def test_path_probability_matches_enumeration(tagger, probabilities):
    full_labels = sorted(probabilities, key=probabilities.get, reverse=True)[3]
    partial_labels = [None, {"I-NP", "B-VP"}, None, None]
    partial_probability = compute_marginal(probabilities, 1, "I-NP") + compute_marginal(probabilities, 1, "B-VP")
    actual_probabilities = tagger.path_probability([WORDS] * 3, [full_labels, partial_labels, ["new"] * 4])
    assert actual_probabilities == pytest.approx([probabilities[full_labels], partial_probability, 0], rel=1e-4)


def test_entropy_matches_enumeration(tagger, probabilities):
    expected_entropy = -sum(probability * math.log(probability) for probability in probabilities.values())
    assert tagger.entropy([WORDS, []]) == pytest.approx([expected_entropy, 0], rel=1e-4)


def test_sample_frequencies_match_enumeration(tagger, probabilities):
    sample_counts = collections.Counter(map(tuple, tagger.sample([WORDS], 1000, random_state=0)[0]))
    assert sample_counts.keys() <= probabilities.keys()
    assert max(abs(sample_counts[labels] / 1000 - probability) for labels, probability in probabilities.items()) < 0.05


def test_posterior_decoding_maximizes_the_expected_correct_labels(tagger, probabilities):
    marginals = [
        {label: compute_marginal(probabilities, position, label) for label in tagger.classes_}
        for position in range(len(WORDS))
    ]
    expected_labels = max(probabilities, key=lambda labels: sum(map(dict.get, marginals, labels)))
    assert tagger.predict([WORDS], decode="posterior") == [list(expected_labels)]


@pytest.mark.parametrize("pins", [{0: {"B-VP", "O"}, 2: "O"}, [["B-VP", "O"], None, "O", None]], ids=["dict", "list"])
def test_pins_condition_the_labels_and_the_marginals(tagger, probabilities, pins):
    consistent_probabilities = {
        labels: probability
        for labels, probability in probabilities.items()
        if labels[0] in ("B-VP", "O") and labels[2] == "O"
    }
    assert tagger.predict([WORDS], [pins]) == [list(max(consistent_probabilities, key=consistent_probabilities.get))]
    [marginals] = tagger.predict_marginals([WORDS], [pins])
    for position, token_marginals in enumerate(marginals):
        expected_marginals = {
            label: compute_marginal(consistent_probabilities, position, label) for label in tagger.classes_
        }
        assert token_marginals == pytest.approx(expected_marginals, rel=1e-4)


def test_predict_spans_locates_spans_in_raw_text(tagger, probabilities):
    text = " the  fish duck\nfish"
    [spans] = tagger.predict_spans([text])
    best_labels = max(probabilities, key=probabilities.get)
    assert spans
    assert [(span.first, span.last, span.label) for span in spans] == metrics.spans(best_labels)
    for span in spans:
        token_range = slice(span.first, span.last)
        assert text[span.start : span.end] == span.text
        assert span.text.split() == WORDS[token_range]
        expected_confidence = sum(
            probability
            for labels, probability in probabilities.items()
            if (span.first, span.last, span.label) in metrics.spans(labels)
            and labels[token_range] == best_labels[token_range]
        )
        assert span.confidence == pytest.approx(expected_confidence, rel=1e-4)


def test_span_ends_split_only_labels_that_can_be_continued(span_end_tagger):
    assert span_end_tagger.states_ == ["B-NP", "B-NP", "B-VP", "I-NP", "I-NP", "O"]
    assert span_end_tagger.predict_single(["the", "big", "cat", "sees", "."]) == ["B-NP", "I-NP", "I-NP", "B-VP", "O"]


def test_span_end_states_expand_partial_labels():
    candidates = np.array([[True, False, False], [False, True, True]])
    _, state_candidates = encode_span_end_states(["B", "I", "O"], candidates, np.array([2]))
    assert state_candidates.astype(int).tolist() == [[1, 1, 0, 0, 0], [0, 0, 1, 1, 1]]


def test_pin_with_an_unknown_label_is_rejected(span_end_tagger):
    with pytest.raises(InputError, match="sequence 0, position 1: the model has no label 'X'"):
        span_end_tagger.predict([WORDS], [{1: "X"}])


@pytest.mark.parametrize("method_name", ["predict", "predict_marginals", "entropy"])
def test_pins_that_violate_the_constraints_are_rejected(span_end_tagger, method_name):
    with pytest.raises(InputError, match="sequence 1, position 1: the constraints and pins allow no"):
        getattr(span_end_tagger, method_name)([WORDS, WORDS], [None, {0: "O", 1: "I-NP"}])
