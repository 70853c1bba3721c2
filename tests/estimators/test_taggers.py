"""The basic contract of a tagger: learning, result types, copying, saving and input errors."""

import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.base import clone

import dscrf_jax
from dscrf_jax import CRF, DeepCRF, InputError, LayerSpec, ModelError, Template, features, training
from tests.estimators.tagger_data import TINY_X, TINY_Y, get_column


@pytest.fixture(scope="module")
def corpus(sentences):
    return get_column(sentences, slice(2)), get_column(sentences, 2)


@pytest.fixture(scope="module")
def tagger(corpus):
    """Two layers with span-end states, which is the case in which the most can go wrong."""
    X, y = corpus
    return DeepCRF(features="text", preset="stacked").fit(X[:30], y[:30])


def test_text_features_resolve_ambiguous_words_by_context(tagger, corpus):
    X, y = corpus
    assert tagger.result_.status == "converged"
    assert tagger.score(X[30:], y[30:]) == 1


def test_predict_returns_lists_for_any_lengths(tagger, corpus):
    X, y = corpus
    assert tagger.predict([X[0], [], X[0]]) == [y[0], [], y[0]]
    assert tagger.predict([[]]) == [[]]
    assert tagger.predict([]) == []


def test_marginals_are_normalized_and_agree_with_the_labels(tagger, corpus):
    X, y = corpus
    marginals = tagger.predict_marginals_single(X[0])
    assert [max(token, key=token.get) for token in marginals] == y[0]
    assert [sum(token.values()) for token in marginals] == pytest.approx([1] * len(y[0]))


def test_score_counts_an_unseen_label_as_an_error(tagger, corpus):
    X, y = corpus
    assert tagger.score(X[:1], [["new", *y[0][1:]]]) == 1 - 1 / len(y[0])
    assert "new" not in tagger.classes_


def test_pickling_keeps_the_predictions(tagger, corpus):
    X, y = corpus
    assert pickle.loads(pickle.dumps(tagger)).predict(X[30:]) == y[30:]


@pytest.mark.parametrize("estimator", [CRF("pa", c=2), DeepCRF(features="text", preset="stacked")])
def test_clone_keeps_the_settings(estimator):
    assert clone(estimator).get_params() == estimator.get_params()


def test_threads_predict_concurrently(tagger, corpus):
    X, y = corpus
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(tagger.predict_single, X)) == y


def test_new_process_predicts_without_importing_optax_or_scikit_learn(tagger, corpus, tmp_path):
    sentence = corpus[0][0]
    crf = CRF().fit(TINY_X, TINY_Y)
    tagger.save(tmp_path / "stacked")
    crf.save(tmp_path / "crf")
    program = f"""
import json, sys, dscrf_jax
print(json.dumps(dscrf_jax.load({str(tmp_path / "stacked")!r}).predict_marginals_single({sentence!r})))
assert dscrf_jax.load({str(tmp_path / "crf")!r}).predict({TINY_X!r}) == {crf.predict(TINY_X)!r}
assert not {{"optax", "sklearn"}} & sys.modules.keys()
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    expected_marginals = tagger.predict_marginals_single(sentence)  # Compiled at another optimisation level.
    assert json.loads(process.stdout) == [pytest.approx(token, abs=1e-6) for token in expected_marginals]


def test_saving_keeps_unusual_labels_features_and_settings(tmp_path):
    labels = ["a:b", "line\nbreak", "nul\0", "back\\slash", "中文", 7, np.int64(8), "7"]
    X = [[{f"{label!r}": 1, "record": np.ones(2)} for label in labels]]
    tagger = DeepCRF(layers=[LayerSpec(chain=True, window=1)], c2=0.01).fit(X, [labels])
    tagger.save(tmp_path)
    restored_tagger = dscrf_jax.load(tmp_path)
    assert restored_tagger.predict(X) == [labels]
    for attribute_name in ("spec_", "result_", "pipeline_", "layers"):
        assert getattr(restored_tagger, attribute_name) == getattr(tagger, attribute_name)


def test_huge_feature_values_give_exact_marginals():
    [marginals] = CRF().fit(TINY_X, TINY_Y).predict_marginals([[{"w:a": 10_000}, {"w:c": 10_000}]])
    assert marginals == [{"B-X": 1, "I-X": 0, "O": 0}, {"B-X": 0, "I-X": 0, "O": 1}]


def test_template_without_a_b_line_has_no_transitions():
    assert not CRF(features=Template("U:%x[0,0]")).fit(TINY_Y, TINY_Y).transition_features_


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        ([[["a"]], [["b"]]], [["A"]], "2 sequences but 1"),
        ([[["a"]]], [["A", "B"]], "sequence 0: it has 1 tokens but 2 labels"),
        ([[["a"]]], [[0.5]], "strings or integers"),
    ],
)
def test_fit_rejects_invalid_labels(X, y, message):
    with pytest.raises(InputError, match=message):
        CRF().fit(X, y)


def test_fit_rejects_tokens_that_hold_their_label(sentences):
    with pytest.raises(InputError, match="column 2 of the tokens is the label"):
        CRF(features="text").fit(sentences, get_column(sentences, 2))


@pytest.mark.parametrize("label_column", [None, 1])
@pytest.mark.parametrize("invalid_token", [["cat"], ["cat", "NN", "extra"], "cat", 7, None, {"word": "cat"}])
def test_text_features_locate_a_malformed_token(invalid_token, label_column):
    X = [[["the", "DT"], ["dog", "NN"]], [["a", "DT"], invalid_token]]
    with pytest.raises(InputError, match="sequence 1, position 1: "):
        CRF(features="text", label_column=label_column).fit(X, [["A", "B"]] * 2)


def test_resolve_features_skips_a_column_of_ids():
    X = [[[str(position), word] for position, word in enumerate(["the", "red", "cat"], 1)]] * 3
    with pytest.warns(dscrf_jax.errors.DataWarning, match=r"columns \[0\]"):
        template = training.CorpusEncoder(features="text").resolve_features(X)
    assert template.text == features.text_template([1]).text


def test_predict_before_fit_raises():
    with pytest.raises(ModelError, match="not fitted"):
        CRF().predict([])
