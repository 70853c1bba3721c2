"""Small sizes and a small corpus for the tests of streamed training."""

import numpy as np

from dscrf_jax.model import LayerSpec
from dscrf_jax.training import _corpus_stream, _presets, _selection_stream, _stream_sampling

SAMPLE_TOKENS = 600
XOR_SETTINGS = {"epochs": 5, "learning_rate": 0.05, "input_dropout": 0.0, "dropout": 0.0}


def shrink_sizes(set_attribute):
    """Makes 4,000 frames a large corpus, and gives the preset a stack that compiles quickly."""
    set_attribute(_corpus_stream, "TOKENS_PER_CHUNK", 500)
    set_attribute(_stream_sampling, "_TOKENS_PER_SLICE", 50)
    set_attribute(_stream_sampling, "_SLICES_PER_BLOCK", 16)
    set_attribute(_stream_sampling, "_BLOCKS_PER_EPOCH", 3)
    set_attribute(_selection_stream, "_SAMPLE_TOKENS", SAMPLE_TOKENS)
    layers = [LayerSpec(states=4, groups=4), LayerSpec(chain=True, observations=False)]
    set_attribute(_presets, "_build_frame_layers", lambda *_: layers)


def generate_xor_examples(sequence_count, seed):
    """Frames whose label no linear model can predict, with the sequences sorted by their number of positive labels."""
    X = np.random.default_rng(seed).normal(50, 10, (sequence_count, 8, 2))
    y = np.where((X[..., 0] > 50) ^ (X[..., 1] > 50), "on", "off")
    order = np.argsort((y == "on").sum(1))
    return list(X[order]), y[order].tolist()
