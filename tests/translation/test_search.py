"""Compares the reordering constraints and the decoder with exhaustive search."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest

from dscrf_jax import Translator
from dscrf_jax.translation import REORDERING_CONSTRAINTS
from dscrf_jax.translation._features import DECODER_FEATURES
from dscrf_jax.translation.phrases import SCORES
from dscrf_jax.translation.search import _coverage
from tests.translation.synthetic_corpus import generate_corpus

MONOTONE, SWAP, DISCONTINUOUS = range(3)


class PhraseOption(NamedTuple):
    target_words: list[str]
    features: list[float]
    orientations: np.ndarray


def is_itg_permutation(permutation):
    """Returns whether recursively swapping adjacent blocks can produce this order."""
    if len(permutation) == 1:
        return True
    for split_index in range(1, len(permutation)):
        left_block, right_block = permutation[:split_index], permutation[split_index:]
        is_separable = max(left_block) < min(right_block) or min(left_block) > max(right_block)
        if is_separable and is_itg_permutation(left_block) and is_itg_permutation(right_block):
            return True
    return False


def is_order_allowed(spans, constraint, distortion_limit):
    """Returns whether a sequence of source spans satisfies the definition of a reordering constraint."""
    uncovered_positions = list(range(max(stop for _, stop in spans)))
    previous_stop = 0
    for start, stop in spans:
        first_gap = uncovered_positions[0]
        if constraint == "monotone":
            is_allowed = start == previous_stop
        elif constraint == "ibm":
            is_allowed = start in uncovered_positions[:distortion_limit]
        else:
            is_allowed = abs(start - previous_stop) <= distortion_limit and (
                start == first_gap or stop - first_gap <= distortion_limit
            )
        if not is_allowed:
            return False
        uncovered_positions = [position for position in uncovered_positions if not start <= position < stop]
        previous_stop = stop
    return constraint != "itg" or is_itg_permutation(spans)


@pytest.mark.parametrize("distortion_limit", [2, 4, 9])
@pytest.mark.parametrize("constraint", REORDERING_CONSTRAINTS)
def test_is_span_allowed_matches_definition_and_has_no_dead_ends(constraint, distortion_limit):
    source_length = 6
    constraint_id = REORDERING_CONSTRAINTS.index(constraint)
    nodes = np.zeros((source_length + 1, _coverage.STACK_PARENT_COLUMN + 1), np.int64)  # Node `n` covers `n` words.
    nodes[0, _coverage.STACK_PARENT_COLUMN] = -1

    def enumerate_completions(node, previous_stop):
        if node == source_length:
            yield ()
            return
        allowed_starts = [
            start
            for start in range(nodes[node, _coverage.FIRST_GAP_COLUMN], source_length)
            if _coverage.is_span_allowed(constraint_id, distortion_limit, nodes, node, previous_stop, start, start + 1)
        ]
        assert allowed_starts
        for start in allowed_starts:
            _coverage.write_coverage(constraint_id, nodes, node, node + 1, start, start + 1)
            for remaining_spans in enumerate_completions(node + 1, start + 1):
                yield (start, start + 1), *remaining_spans

    all_span_orders = itertools.permutations(itertools.pairwise(range(source_length + 1)))
    expected_span_orders = [spans for spans in all_span_orders if is_order_allowed(spans, constraint, distortion_limit)]
    assert list(enumerate_completions(node=0, previous_stop=0)) == expected_span_orders


def test_future_cost_sums_best_segmentation_of_each_gap():
    phrase_scores = np.array([[-1, -1.5], [-1, -np.inf], [-2, -9], [-4, -3], [-8, -np.inf]])
    future_costs = _coverage.build_future_cost_table(phrase_scores)
    assert _coverage.compute_future_cost(future_costs, first_gap=0, coverage_bits=0b100) == -1.5 - 3
    assert _coverage.compute_future_cost(future_costs, first_gap=1, coverage_bits=0b100) == -1 - 2 - 8


def list_phrase_options(translation_system, source_words):
    """Returns the translations of a source phrase. A single word that has none is copied."""
    table = translation_system.table
    options = []
    for row, (source_phrase, target_phrase) in enumerate(table):
        if source_phrase == " ".join(source_words):
            target_words = target_phrase.split()
            features = [*table.scores[row], len(target_words), 1, 0]
            options.append(PhraseOption(target_words, features, table.orientations[row]))
    if not options and len(source_words) == 1:
        options.append(PhraseOption(source_words, [0] * len(SCORES) + [1, 1, 1], translation_system.mean_orientations))
    return options


def enumerate_span_orders(source_length):
    """Yields every permutation of every segmentation."""
    for is_boundary in itertools.product([False, True], repeat=source_length - 1):
        boundaries = [0, *itertools.compress(range(1, source_length), is_boundary), source_length]
        yield from itertools.permutations(itertools.pairwise(boundaries))


def classify_orientation(previous_span, span):
    if previous_span[1] == span[0]:
        return MONOTONE
    return SWAP if span[1] == previous_span[0] else DISCONTINUOUS


def compute_derivation_features(spans, options, source_length):
    """Returns `DECODER_FEATURES` without the two language models."""
    adjacent_spans = list(itertools.pairwise([(-1, 0), *spans, (source_length, -1)]))
    orientations = list(itertools.starmap(classify_orientation, adjacent_spans))
    orientation_features = np.zeros(6)
    for option, (backward_orientation, forward_orientation) in zip(
        options, itertools.pairwise(orientations), strict=True
    ):
        orientation_columns = [backward_orientation, 3 + forward_orientation]
        orientation_features[orientation_columns] += option.orientations[orientation_columns]
    total_jump_distance = sum(abs(span[0] - previous_span[1]) for previous_span, span in adjacent_spans[:-1])
    return [*np.sum([option.features for option in options], 0), *orientation_features, total_jump_distance]


def score_language_models(translator, texts):
    """Returns the weighted sum of both language model scores of each text."""
    translation_system = translator.system_
    sentences = [text.split() for text in texts]
    class_sentences = [
        [
            translation_system.class_lm.words[class_id]
            for class_id in translation_system.lm_token_ids[1, translation_system.encode_target(words, [])]
        ]
        for words in sentences
    ]
    word_scores = translator.weights_["language_model"] * translation_system.word_lm.score(sentences)
    return word_scores + translator.weights_["class_model"] * translation_system.class_lm.score(class_sentences)


def search_exhaustively(translator, words):
    """Returns the score of the best derivation of every possible translation."""
    weights = np.array([translator.weights_[name] for name in DECODER_FEATURES[:-2]])
    options_by_span = {
        (start, stop): list_phrase_options(translator.system_, words[start:stop])
        for start, stop in itertools.combinations(range(len(words) + 1), 2)
    }
    best_score_by_text = {}
    for spans in enumerate_span_orders(len(words)):
        if not is_order_allowed(spans, translator.reordering, translator.limit):
            continue
        for options in itertools.product(*map(options_by_span.get, spans)):
            score = weights @ compute_derivation_features(spans, options, len(words))
            text = " ".join(word for option in options for word in option.target_words)
            best_score_by_text[text] = max(best_score_by_text.get(text, -np.inf), score)
    total_scores = np.array(list(best_score_by_text.values())) + score_language_models(translator, best_score_by_text)
    return dict(zip(best_score_by_text, total_scores, strict=True))


@pytest.fixture(scope="module")
def ambiguous_translator():
    """Some of its training sentences are shuffled, so that phrases have several translations."""
    rng = np.random.default_rng(0)
    source, target, links = generate_corpus(60)
    target = [rng.permutation(words).tolist() if rng.random() < 0.15 else words for words in target]
    return Translator(longest=3, order=3, classes=3, class_order=3).fit(source, target, links=links)


@pytest.mark.parametrize("constraint", REORDERING_CONSTRAINTS)
def test_nbest_without_pruning_matches_exhaustive_search(constraint, ambiguous_translator):
    rng = np.random.default_rng(REORDERING_CONSTRAINTS.index(constraint))
    nbest_size = 30
    for sentence, distortion_limit in (
        ("red cat sees dog", 9),
        ("the old Zoe bites", 2),
        ("big fish likes cow", 3),
        ("cat", 1),
    ):
        translator = ambiguous_translator.set_params(
            reordering=constraint, limit=distortion_limit, beam=3000, options=1000
        )
        translator.weights_ = dict(zip(DECODER_FEATURES, rng.normal(size=len(DECODER_FEATURES)), strict=True))
        expected_score_by_text = search_exhaustively(translator, sentence.split())
        [translations] = translator.nbest([sentence], nbest_size)
        texts = [translation.text for translation in translations]
        scores = [translation.score for translation in translations]
        assert len(set(texts)) == len(texts)
        np.testing.assert_allclose(
            scores, sorted(expected_score_by_text.values(), reverse=True)[:nbest_size], atol=1e-3
        )
        np.testing.assert_allclose(scores, [expected_score_by_text[text] for text in texts], atol=1e-3)


@pytest.mark.parametrize("constraint", REORDERING_CONSTRAINTS)
def test_beam_of_one_covers_long_sentence_when_jumps_are_rewarded(constraint, ambiguous_translator):
    translator = ambiguous_translator.set_params(reordering=constraint, limit=20, beam=1, options=1)
    translator.weights_ = dict.fromkeys(DECODER_FEATURES, 0.0) | {"distance": 1.0}
    unknown_words = [f"new{index}" for index in range(200)]
    [text] = translator.predict([unknown_words])
    assert sorted(text.split()) == sorted(unknown_words)
