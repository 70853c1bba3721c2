"""The search for the context of the `deep` preset, and context shuffling."""

import numpy as np
import pytest
from scipy.ndimage import uniform_filter1d

from dscrf_jax.features import fit_pipeline
from dscrf_jax.model import Inputs
from dscrf_jax.training import Corpus
from dscrf_jax.training._context_search import Context, search_context
from dscrf_jax.training._context_shuffling import shuffle_contexts

SIGNALS = np.random.default_rng(0).normal(size=(8, 500, 2)).astype(np.float32)


def search(X, y):
    pipeline, frames = fit_pipeline(list(X))
    return search_context(Corpus(pipeline, [0, 1], frames, np.ravel(y).astype(int)), np.arange(len(X)), seed=0)


def test_frames_that_can_be_read_alone_get_no_context():
    assert search(SIGNALS, SIGNALS[..., 0] * SIGNALS[..., 1] > 0) == Context(window=0, scales=0)


def test_window_reaches_the_symbol_that_decides_the_label():
    symbols = np.random.default_rng(0).integers(4, size=(8, 500))
    X = [[{"symbol": str(symbol)} for symbol in sequence] for sequence in symbols]
    assert search(X, np.roll(symbols, 4, 1) < 2).window >= 4


def test_slow_label_gets_time_scales():
    assert search(SIGNALS, uniform_filter1d(SIGNALS[..., 0], 129, axis=1, mode="constant") > 0).scales == 3


def test_constant_features_get_no_context():
    assert search(np.ones_like(SIGNALS), SIGNALS[..., 0] > 0) == Context()


@pytest.mark.parametrize("seed", range(3))
def test_shuffling_moves_whole_runs_with_their_labels_and_weights(seed):
    rng = np.random.default_rng(seed)
    labels = np.arange(20 * 12).reshape(20, 12) // 3
    frame_indices = np.arange(labels.size).reshape(labels.shape)
    mask = np.arange(12) < rng.choice([6, 9, 12], (20, 1))
    weights = np.repeat(rng.choice([0.0, 1.0], (20, 1)), 12, 1)
    inputs = Inputs(dense=frame_indices[..., None].astype(float), mask=mask, weights=weights)
    shuffled_inputs, shuffled_labels = shuffle_contexts(rng, inputs, labels, 0.5)
    source_indices = shuffled_inputs.dense[..., 0].astype(int)
    assert sorted(source_indices[mask]) == sorted(frame_indices[mask])
    np.testing.assert_array_equal(shuffled_labels, labels.ravel()[source_indices])
    np.testing.assert_array_equal(weights, weights.ravel()[source_indices])
    assert (np.diff(source_indices.reshape(-1, 3)) == 1).all()
    assert (source_indices != frame_indices).any(1).sum() == 10
