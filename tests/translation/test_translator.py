"""The `Translator` estimator: tuning, rescoring features, the saved format, and accuracy on real data."""

import itertools
from pathlib import Path

import numpy as np
import pytest

import dscrf_jax
from dscrf_jax import Translator
from dscrf_jax.translation import read_parallel, translation_scores
from dscrf_jax.translation._features import RESCORING_FEATURES, NBestList, compute_rescoring_features
from dscrf_jax.translation._metrics import compute_bleu_statistics, compute_log_bleu
from dscrf_jax.translation._tuning import ScoredNBestList, tune_decoder_weights
from dscrf_jax.translation.phrases import Ibm1Lexicon
from tests.translation.synthetic_corpus import TRANSLATIONS, generate_corpus


def test_tuning_bleu_matches_sacrebleu():
    rng = np.random.default_rng(0)
    hypotheses = [rng.integers(1, 4, rng.integers(1, 11)) for _ in range(200)]
    references = [rng.integers(1, 4, rng.integers(1, 13)) for _ in range(200)]
    bleu_statistics = sum(
        compute_bleu_statistics(np.pad(hypothesis, (0, 2))[None], reference)[0]
        for hypothesis, reference in zip(hypotheses, references, strict=True)
    )
    expected_scores = translation_scores(
        [word_ids.astype(str).tolist() for word_ids in hypotheses],
        [word_ids.astype(str).tolist() for word_ids in references],
    )
    assert 100 * np.exp(compute_log_bleu(bleu_statistics)) == pytest.approx(expected_scores["bleu"], abs=0.01)


def test_rescoring_features_match_formulas():
    lexicon = Ibm1Lexicon(
        keys=np.array([1, 1 << 32 | 1, 2 << 32 | 2]), probabilities=np.array([[0, 0.6, 0.9], [0.3, 0.6, 0.3]])
    )
    nbest = NBestList(
        source_ids=np.array([1, 2]), target_ids=np.array([[1, 2], [1, 0]]), features=np.zeros((2, 1)), copied_words=[]
    )
    expected_by_feature = {
        "source_ibm1": np.log([0.2 * 0.3, 0.3 * 1e-4]),
        "target_ibm1": np.log([0.3 * 0.1, 0.3]),
        "deletions": [0, 1],
        "posterior_1": [1.5, 1],
        "posterior_2": [0.5, 0],
        "posterior_3": [0, 0],
        "posterior_4": [0, 0],
        "length_posterior": np.log([0.5, 0.5]),
    }
    features = compute_rescoring_features(nbest, np.ones(1), lexicon)
    np.testing.assert_allclose(features.T, [expected_by_feature[name] for name in RESCORING_FEATURES], atol=2e-3)


def test_tune_learns_monotone_order_with_only_the_enabled_features():
    source, target, links = generate_corpus(200)
    enabled_features = ("language_model", "distance")
    translator = Translator(features=enabled_features, longest=1, order=3, rounds=3).fit(source, target, links=links)
    # The references keep the source order, which contradicts the language model.
    sentences = [words for words in generate_corpus(99, seed=1)[0] if "the" not in words]
    references = [[TRANSLATIONS[word] for word in words] for words in sentences]
    assert translator.score(sentences, references) < 70

    translator.tune(sentences[:30], references[:30])
    assert translator.score(sentences[30:], references[30:]) > 99
    assert {name for name, weight in translator.weights_.items() if weight} == set(enabled_features)


def test_tune_decoder_weights_returns_round_with_highest_bleu(monkeypatch):
    reference = np.array([1, 2, 3, 4, 5])
    hypothesis_by_round = np.array([[1, 2, 3, 4, 9], reference, [1, 2, 9, 9, 9]])
    # The single weight counts the rounds, and selects the hypothesis.
    monkeypatch.setattr(
        "dscrf_jax.translation._tuning._NBestPool.optimize_weights", lambda pool, weights, is_trainable: weights + 1
    )

    def decode_dev_sentence(sentence_index, weights):
        hypotheses = hypothesis_by_round[weights]
        nbest = NBestList(reference, hypotheses, features=np.zeros((1, 1)), copied_words=[])
        return ScoredNBestList(nbest, compute_bleu_statistics(hypotheses, reference))

    best_round, bleu_history = tune_decoder_weights(
        decode_dev_sentence,
        sentence_count=1,
        initial_weights=np.array([0]),
        is_trainable=np.array([True]),
        round_count=3,
    )
    assert best_round.weights.tolist() == [1]
    assert bleu_history[2] < bleu_history[0] < bleu_history[1] == pytest.approx(100)


def test_format_1_translator_predicts_same_translations():
    translator = dscrf_jax.load(Path(__file__).parent / "format_1/translator")
    assert translator.predict(["the big dog sees Zoe", "", "RED COW"]) == ["wuffa gorda luka Zoe", "", "mumuh rubo"]


def read_multi30k(data, split_name, pair_count, max_length):
    """Reads the first English-German pairs of a split that have at most `max_length` words on each side."""
    source, target = read_parallel(
        data(f"multi30k/{split_name}.lc.norm.tok.en.gz"), data(f"multi30k/{split_name}.lc.norm.tok.de.gz")
    )
    short_pairs = (pair for pair in zip(source, target, strict=True) if max(map(len, pair)) <= max_length)
    source, target = zip(*itertools.islice(short_pairs, pair_count), strict=True)
    return source, target


def test_default_translator_reaches_bleu_floor_on_multi30k(data):
    max_length = 15  # The aligner then compiles only its smallest block shape.
    source, target = read_multi30k(data, "train", 3000, max_length)
    val_source, val_target = read_multi30k(data, "val", 400, max_length)
    dev_text = (val_source[:100], val_target[:100])
    held_out_source = val_source[100:]
    held_out_target = val_target[100:]

    bleu = Translator().fit(source, target, dev_text).score(held_out_source, held_out_target)
    copy_baseline_bleu = translation_scores(held_out_source, held_out_target)["bleu"]
    assert copy_baseline_bleu < 1
    assert bleu > 26  # The measured value is 27.45.
