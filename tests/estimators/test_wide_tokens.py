"""Tokens with far more features than the others give the results of padding, without its memory."""

import functools

import jax
import numpy as np
import pytest

from dscrf_jax import CRF, InputError, batching, model, training
from dscrf_jax.features import _overflow, fit_pipeline
from dscrf_jax.model import Inputs, StackSpec
from dscrf_jax.training._layer_fit.feature_counts import FeatureCounts


@pytest.fixture(scope="module")
def corpus():
    rng = np.random.default_rng(0)
    y = rng.choice(list("ABC"), (30, 6)).tolist()
    X = [[{"word": f"{label}{rng.integers(3)}"} for label in labels] for labels in y]
    for sequence_index in (0, 1, 7, 29):
        X[sequence_index][-1] |= {f"f{index}": rng.normal() / 4 for index in rng.choice(120, 80, replace=False)}
    return X, y


def disable_overflow(monkeypatch):
    monkeypatch.setattr(_overflow, "_MIN_WIDE_COUNT", 10**9)


def pack_inputs(X):
    pipeline, frames = fit_pipeline(X, min_freq=2)
    return pipeline, Inputs.packed(frames, batching.pack(frames.lengths))


def test_input_size_is_linear_in_the_feature_count():
    X = [[["a", "b"]] * 20] * 100 + [[[f"f{index}" for index in range(5000)] * 2]]
    _, inputs = pack_inputs(X)
    assert sum(array.nbytes for array in jax.tree.leaves(inputs)) < 20 * (2 * 2000 + 10_000)


def test_take_rows_matches_padded_emissions(corpus, monkeypatch):
    pipeline, inputs = pack_inputs(corpus[0])
    disable_overflow(monkeypatch)
    padded_pipeline, padded_inputs = pack_inputs(corpus[0])
    assert pipeline == padded_pipeline
    assert inputs.ids.shape[-1] == 1
    assert padded_inputs.overflow is None
    weights = np.random.default_rng(0).normal(size=(len(pipeline.attributes), 3)).astype(np.float32)
    row_indices = np.array([5, 1, 0])
    score_rows = jax.jit(
        lambda inputs: model.layer_emissions(model.LayerParams(sparse=weights), inputs.take_rows(row_indices))
    )
    padded_values = np.where(padded_inputs.ids >= 0, padded_inputs.values, 0)
    expected_emissions = (weights[padded_inputs.ids] * padded_values[..., None]).sum(-2)
    np.testing.assert_allclose(score_rows(inputs), expected_emissions[row_indices], atol=1e-5)


@pytest.mark.parametrize("has_values", [True, False])
def test_feature_statistics_match_padding(corpus, has_values, monkeypatch):
    X = corpus[0] if has_values else [list(map(list, sequence)) for sequence in corpus[0]]

    def collect_statistics():
        pipeline, inputs = pack_inputs(X)
        labels = np.arange(inputs.mask.size).reshape(inputs.mask.shape) % 3
        feature_counts = FeatureCounts([(inputs, labels)], 3, len(pipeline.attributes), 0)
        return feature_counts.counts, feature_counts.occurrences, feature_counts.squared_value_sums

    statistics = collect_statistics()
    disable_overflow(monkeypatch)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), statistics, collect_statistics())


def test_slicing_the_overflow_is_rejected(corpus):
    pipeline, inputs = pack_inputs(corpus[0])
    spec = StackSpec(labels=3, attributes=len(pipeline.attributes))
    with pytest.raises(InputError, match="take_rows"):
        model.decode(spec, model.zeros(spec), jax.tree.map(lambda array: array[1:3], inputs))


@pytest.mark.parametrize("settings", [{"all_possible_states": True}, {"algorithm": "pa", "max_iterations": 2}])
def test_training_and_prediction_match_padding(corpus, settings, monkeypatch):
    X, y = corpus
    crf = CRF(**settings).fit(X, y)
    predictions = crf.predict(X)
    disable_overflow(monkeypatch)
    padded_crf = CRF(**settings).fit(X, y)
    assert crf.state_features_ == pytest.approx(padded_crf.state_features_, abs=2e-3)
    assert predictions == padded_crf.predict(X)


def test_spool_corpus_keeps_the_overflow(corpus):
    X, y = corpus
    streamed_corpus = training.spool_corpus(training.CorpusEncoder(min_freq=2), zip(X, y, strict=True), None)
    pipeline, inputs = pack_inputs(X)
    shard_inputs, _ = streamed_corpus.pack_shards()[0]
    assert streamed_corpus.prototype.pipeline.attributes == pipeline.attributes
    assert (shard_inputs.overflow.ids >= 0).sum() == (inputs.overflow.ids >= 0).sum()
