"""Tests of the Flax heads. `tests/chain/test_pytorch_crf.py` compares `CRFHead` with pytorch-crf."""

import itertools

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_array_equal
from scipy.special import logsumexp

from dscrf_jax import InputError, chain, metrics
from dscrf_jax.nn import CRFHead, DeepCRFHead

# Positions 0 and 2 are subword tokens without a label, and position 5 is padding.
LABELS = np.array([[-100, 2, -100, 0, 1, 1]])
ATTENTION_MASK = np.array([[1, 1, 1, 1, 1, 0]])
LABELED_POSITIONS = [1, 3, 4]


@pytest.fixture(scope="module")
def head():
    rng = np.random.default_rng(0)
    head = CRFHead(3)
    for weights in (head.transitions, head.start, head.end):
        weights[...] = jnp.asarray(rng.normal(size=weights.shape).astype(np.float32))
    return head


@pytest.fixture(scope="module")
def emissions():
    emissions = np.full((1, 6, 3), np.nan)
    emissions[0, LABELED_POSITIONS] = np.random.default_rng(1).normal(size=(3, 3))
    return emissions


@pytest.fixture(scope="module")
def path_scores(head, emissions):
    """The score of each path through the labeled positions."""
    transitions, start, end = (np.asarray(weights[...]) for weights in (head.transitions, head.start, head.end))
    score_by_path = {}
    for path in itertools.product(range(3), repeat=3):
        chain_score = start[path[0]] + transitions[path[:-1], path[1:]].sum() + end[path[-1]]
        score_by_path[path] = emissions[0, LABELED_POSITIONS, path].sum() + chain_score
    return score_by_path


def test_crf_head_loss_skips_ignored_labels_and_padding(head, emissions, path_scores):
    expected_total = logsumexp(list(path_scores.values())) - path_scores[2, 0, 1]
    loss = nnx.jit(lambda head: head.loss(emissions, LABELS, ATTENTION_MASK, reduction="token_mean"))(head)
    assert float(loss) == pytest.approx(expected_total / 3, rel=1e-5)


def test_crf_head_decode_returns_labels_at_original_positions(head, emissions, path_scores):
    expected = np.full((1, 6), -1)
    expected[0, LABELED_POSITIONS] = max(path_scores, key=path_scores.get)
    assert_array_equal(nnx.jit(CRFHead.decode)(head, emissions, ATTENTION_MASK * (LABELS != -100)), expected)


def test_crf_head_loss_rejects_unknown_reduction(head, emissions):
    with pytest.raises(InputError, match="reduction must be one of sum, mean, token_mean, none"):
        head.loss(emissions, LABELS, reduction="average")


def generate_subword_task():
    """Returns token ids and BIO labels. Token 0 continues a word, and consecutive words with the id 3 form a span."""
    tokens = np.random.default_rng(0).integers(4, size=(64, 10))
    labels = np.full(tokens.shape, -100)
    for row, row_tokens in enumerate(tokens):
        starts_word = row_tokens > 0
        is_entity = row_tokens[starts_word] == 3
        follows_entity = np.append(False, is_entity[:-1])
        labels[row, starts_word] = np.where(is_entity, np.where(follows_entity, 2, 1), 0)
    return tokens, labels


@pytest.mark.parametrize("head_class", [CRFHead, DeepCRFHead])
def test_encoder_trains_through_constrained_head(head_class):
    tokens, labels = generate_subword_task()
    allowed_transitions = metrics.scheme_moves(["O", "B-X", "I-X"], "BIO")

    def compute_loss(network):
        encoder, head = network
        return head.loss(encoder(tokens), labels)

    def run_step(_step_index, training_state):
        network, optimizer = training_state
        optimizer.update(network, nnx.grad(compute_loss)(network))
        return network, optimizer

    @nnx.jit
    def train_and_predict():
        rngs = nnx.Rngs(0)
        network = nnx.List(
            [nnx.Embed(4, 8, rngs=rngs), head_class(3, in_features=8, allowed=allowed_transitions, rngs=rngs)]
        )
        optimizer = nnx.Optimizer(network, optax.adamw(0.1), wrt=nnx.Param)
        (encoder, head), _ = nnx.fori_loop(0, 60, run_step, (network, optimizer))
        return head.decode(encoder(tokens), tokens > 0), head.marginals(np.ones((1, 8)))

    with chain.optimistic():  # This halves the compilation time. `tests/chain` covers the fallbacks.
        predictions, marginals = train_and_predict()
    assert_array_equal(predictions, np.maximum(labels, -1))
    assert marginals.tolist()[0][2] == 0  # I-X cannot start a sequence.
