"""Small corpora that the tagger tests share.

Every new number of labels, attributes or rows compiles the training step again, so tests reuse these where they can.
"""

import numpy as np

from dscrf_jax import Template

WORD_TEMPLATE = Template("U%x[0,0]\nB")
WORD_AND_BIGRAM_TEMPLATE = Template("U%x[0,0]\nB%x[0,0]\nB")
ALL_PAIRS = {"all_possible_states": True, "all_possible_transitions": True}


def make_dicts(*sentences):
    return [[{"w": word} for word in sentence.split()] for sentence in sentences]


def get_column(sentences, index):
    return [[token[index] for token in sentence] for sentence in sentences]


def get_weights_by_name(tagger):
    return {(weight.layer, weight.kind, weight.feature, weight.label): weight.value for weight in tagger.weights()}


def get_marginal_matrix(tagger, sequence):
    return np.array([list(token.values()) for token in tagger.predict_marginals_single(sequence)])


# Three labels and three attributes. Each word determines its label.
TINY_X = make_dicts("a b c", "c a b", "a c c")
TINY_Y = [["B-X", "I-X", "O"], ["O", "B-X", "I-X"], ["B-X", "O", "O"]]

DENSE_SHAPE = (24, 8, 4)  # Sequences, frames per sequence, and features. The dense corpora have three labels.
DENSE_LABELS = np.random.default_rng(0).integers(3, size=DENSE_SHAPE[:2])
DENSE_NOISE = np.random.default_rng(1).normal(size=DENSE_SHAPE)
DENSE_SIGNAL = np.eye(4)[DENSE_LABELS]
