"""The fast paths for single sequences and for large batches give the results of the general path."""

import itertools

import jax
import numpy as np
import pytest

from dscrf_jax import CRF, LayerSpec, Template, model, optim, training
from dscrf_jax.estimators import _estimator_model
from dscrf_jax.features import _extractors, fit_pipeline


def test_predict_single_compiles_few_shapes_in_jax_and_none_for_short_sequences(caplog, monkeypatch):
    rng = np.random.default_rng(0)

    def make_sentence(length):
        feature_counts = rng.integers(1, 4 + length % 20, length)
        return [
            {f"f{index}": (1.0, 1.0, 0.5)[rng.integers(3)] for index in range(feature_count)}
            for feature_count in feature_counts
        ]

    # Random weights avoid compiling a training step.
    corpus = training.CorpusEncoder().encode([make_sentence(19)], [list("ab" * 9 + "c")])
    spec = corpus.build_spec([LayerSpec(chain=True)])
    params = jax.tree.map(lambda zeros: rng.normal(size=zeros.shape).astype(np.float32), model.zeros(spec))
    crf = CRF().set_stack(corpus.to_fitted_stack(spec, params, optim.Result(0.0, 0, "converged")))

    is_long = rng.random(1000) < 0.005
    sentences = list(map(make_sentence, np.minimum(rng.geometric(1 / 15, 1000) + 300 * is_long, 500)))
    with jax.log_compiles():
        numpy_predictions = list(map(crf.predict_single, itertools.compress(sentences, ~is_long)))
        assert not caplog.records
        monkeypatch.setattr(_estimator_model, "_MAX_NUMPY_LENGTH", 0)
        single_predictions = list(map(crf.predict_single, sentences))
    assert numpy_predictions == list(itertools.compress(single_predictions, ~is_long))
    assert 1 <= sum(record.message.startswith("Compiling") for record in caplog.records) <= 8
    assert single_predictions == crf.predict(sentences)


@pytest.mark.parametrize("length", [0, 1, 3, 9])
def test_encode_gives_one_sequence_the_features_that_it_has_in_a_batch(length):
    template_lines = [
        "U0:%x[-2,0]/%suffix2[1,1]",
        "Ubias",
        "u1:%X[@1,0]%x[@-2,1]",
        'u2:%t[5,0,"^a"]',
        "B1:%shape[-1,0]",
    ]
    sentences = [
        [[f"aB{index % 4}", f"p{index % 3}"] for index in range(sentence_length)] for sentence_length in (length, 6)
    ]
    pipeline, batch_frames = fit_pipeline(sentences, Template("\n".join(template_lines)))
    single_frames = pipeline.encode(sentences[:1])
    np.testing.assert_array_equal(single_frames.ids, batch_frames.ids[:length])
    np.testing.assert_array_equal(single_frames.move_ids, batch_frames.move_ids[:length])


def test_lookup_by_hash_matches_lookup_by_name(monkeypatch):
    rng = np.random.default_rng(0)
    words = ["", "a", "b", "ab", "a/", "/b", "\0", "\u00e9", "\U0001f600", "\ud800", "_B-1", *map(str, range(300))]

    def make_sentences():
        return [[[words[rank % len(words)]] for rank in rng.zipf(1.2, rng.integers(9))] for _ in range(200)]

    template = Template("U:%x[-1,0]/%x[0,0]\nU:%x[0,0]\nUbias\nU2:%suffix1[0,0]%x[1,0]%x[2,0].\nB1:%x[0,0]")
    pipeline, _ = fit_pipeline(make_sentences(), template)
    new_sentences = make_sentences()
    frames_by_name = pipeline.encode(new_sentences)
    monkeypatch.setattr(_extractors, "_MIN_HASH_LOOKUP_TOKENS", 0)
    frames_by_hash = pipeline.encode(new_sentences)
    assert 0.1 < (frames_by_name.ids < 0).mean() < 0.9
    np.testing.assert_array_equal(frames_by_hash.ids, frames_by_name.ids)
    np.testing.assert_array_equal(frames_by_hash.move_ids, frames_by_name.move_ids)
