"""Compares a three-layer stack with its definition, and checks its gradients and the layouts of its inputs."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

from dscrf_jax import batching, chain, model
from dscrf_jax.features import Frames, Overflow
from dscrf_jax.model import Inputs, LayerSpec, StackSpec

SPEC = StackSpec(
    labels=2,
    dense_dim=2,
    attributes=5,
    layers=(
        LayerSpec(states=4, window=1),
        LayerSpec(states=3, chain=True, posterior_window=1, observations=False),
        LayerSpec(chain=True, posterior_window=2),
    ),
)
MASK = np.array([[1, 1, 1, 0, 0, 0], [0, 1, 0, 0, 1, 1], [1, 1, 1, 1, 0, 1]], bool)


class ReferenceResults(NamedTuple):
    posteriors: list  # One array per layer.
    log_likelihoods: np.ndarray
    best_paths: np.ndarray


@pytest.fixture(autouse=True)
def disable_fallbacks():
    """Halves the compilation time. `tests/chain` covers the fallbacks, and a result that needed one would be NaN."""
    with chain.optimistic():
        yield


@pytest.fixture(scope="module")
def params():
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda weights: rng.normal(size=weights.shape), model.zeros(SPEC))


@pytest.fixture(scope="module")
def inputs():
    """A batch with NaN at its masked frames."""
    rng = np.random.default_rng(1)
    dense = np.where(MASK[..., None], rng.normal(size=(*MASK.shape, SPEC.dense_dim)), np.nan)
    ids = rng.integers(-1, SPEC.attributes, (*MASK.shape, 3))
    values = np.where(MASK[..., None], rng.normal(size=ids.shape), np.nan)
    return Inputs(dense=dense, ids=ids, values=values, mask=MASK)


@pytest.fixture(scope="module")
def labels():
    return np.where(MASK, np.random.default_rng(2).integers(SPEC.labels, size=MASK.shape), -100)


@pytest.fixture(scope="module")
def reference(params, inputs, labels):
    """Evaluates the definition of each layer on each row, with the masked frames deleted."""
    posteriors = [np.zeros((*MASK.shape, SPEC.units(index))) for index in range(len(SPEC.layers))]
    reference = ReferenceResults(posteriors, np.zeros(len(MASK)), np.full(MASK.shape, -1))
    for row, row_mask in enumerate(MASK):
        sequence = Inputs(inputs.dense[row, row_mask], inputs.ids[row, row_mask], inputs.values[row, row_mask])
        lower_outputs = []
        for layer, layer_params, layer_posteriors in zip(SPEC.layers, params, posteriors, strict=True):
            emissions = compute_reference_emissions(layer, layer_params, sequence, lower_outputs)
            paths, log_probabilities = enumerate_paths(layer_params, emissions)
            lower_outputs.append(np.tensordot(np.exp(log_probabilities), np.eye(emissions.shape[1])[paths], 1))
            layer_posteriors[row, row_mask] = lower_outputs[-1]
        [reference.log_likelihoods[row]] = log_probabilities[(paths == labels[row, row_mask]).all(1)]
        reference.best_paths[row, row_mask] = paths[log_probabilities.argmax()]
    return reference


def concatenate_window(features, radius):
    padded_features = np.pad(features, ((radius, radius), (0, 0)))
    return np.array([padded_features[start : start + 2 * radius + 1].ravel() for start in range(len(features))])


def compute_reference_emissions(layer, layer_params, sequence, lower_outputs):
    windows = [concatenate_window(output, layer.posterior_window) for output in lower_outputs]
    sparse_scores = 0
    if layer.observations:
        windows.insert(0, concatenate_window(sequence.dense, layer.window))
        slot_values = np.where(sequence.ids >= 0, sequence.values, 0)
        sparse_scores = (layer_params.sparse[sequence.ids] * slot_values[..., None]).sum(1)
    return np.hstack(windows) @ layer_params.dense + sparse_scores + layer_params.bias


def enumerate_paths(layer_params, emissions):
    """Returns all state sequences of a layer and their log probabilities."""
    length, state_count = emissions.shape
    paths = np.array(list(itertools.product(range(state_count), repeat=length)))
    path_scores = emissions[np.arange(length), paths].sum(1)
    if layer_params.transitions is not None:
        path_scores += layer_params.transitions[paths[:, :-1], paths[:, 1:]].sum(1)
        path_scores += layer_params.start[paths[:, 0]] + layer_params.end[paths[:, -1]]
    return paths, log_softmax(path_scores)


def sum_log_likelihoods(params, inputs, labels):
    return model.log_likelihood(SPEC, params, inputs, labels).sum()


compute_log_likelihood_and_gradient = jax.jit(jax.value_and_grad(sum_log_likelihoods))


def test_posteriors_match_definition(params, inputs, reference):
    for actual, expected in zip(model.posteriors(SPEC, params, inputs), reference.posteriors, strict=True):
        assert_allclose(actual, expected, atol=1e-5)


def test_log_likelihood_matches_definition(float64, params, inputs, labels, reference):
    total_log_likelihood, _ = compute_log_likelihood_and_gradient(params, inputs, labels)
    assert float(total_log_likelihood) == pytest.approx(reference.log_likelihoods.sum(), rel=1e-9)


def test_log_likelihood_under_vmap_matches_definition(params, inputs, labels, reference):
    compute_row_log_likelihoods = jax.jit(jax.vmap(functools.partial(model.log_likelihood, SPEC), in_axes=(None, 0, 0)))
    assert_allclose(compute_row_log_likelihoods(params, inputs, labels), reference.log_likelihoods, atol=1e-4)


def test_scores_give_same_log_likelihood_through_chain(params, inputs, labels, reference):
    emissions, transitions = model.scores(SPEC, params, inputs)
    assert_allclose(
        chain.log_likelihood(emissions, transitions, labels, mask=MASK), reference.log_likelihoods, atol=1e-4
    )


def test_decode_matches_definition(params, inputs, reference):
    assert_array_equal(model.decode(SPEC, params, inputs), reference.best_paths)


def test_packing_with_attribute_index_preserves_log_likelihood_and_gradient(float64, params, inputs, labels):
    lengths = MASK.sum(1)
    lanes = batching.pack(lengths)
    packed_inputs = Inputs.packed(Frames(lengths, inputs.dense[MASK], inputs.ids[MASK], inputs.values[MASK]), lanes)
    packed_inputs = model.by_attribute(packed_inputs, SPEC.attributes)
    actual = compute_log_likelihood_and_gradient(params, packed_inputs, lanes.gather(labels[MASK]))
    expected = compute_log_likelihood_and_gradient(params, inputs, labels)
    jax.tree.map(functools.partial(assert_allclose, atol=1e-9, equal_nan=False), actual, expected)


def test_log_likelihood_derivatives_match_finite_differences_in_both_modes(float64, params, inputs, labels):
    direction = jax.tree.map(np.cos, params)

    def evaluate_along_direction(step_size):
        shifted_params = jax.tree.map(lambda weights, delta: weights + step_size * delta, params, direction)
        return jax.device_get(compute_log_likelihood_and_gradient(shifted_params, inputs, labels))

    @jax.jit
    def compute_tangent(params, direction):
        return jax.jvp(lambda params: sum_log_likelihoods(params, inputs, labels), (params,), (direction,))[1]

    expected = (evaluate_along_direction(1e-5)[0] - evaluate_along_direction(-1e-5)[0]) / 2e-5
    _, gradient = evaluate_along_direction(0)
    assert sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction))) == pytest.approx(expected, rel=1e-6)
    assert float(compute_tangent(params, direction)) == pytest.approx(expected, rel=1e-6)


def test_stack_learns_xor_in_optax_loop():
    spec = StackSpec(labels=2, dense_dim=2, layers=(LayerSpec(states=8), LayerSpec(chain=True)))
    bits = np.random.default_rng(0).integers(2, size=(16, 8, 2))
    inputs = Inputs(dense=2.0 * bits - 1)
    labels = bits.sum(-1) % 2
    optimizer = optax.adam(0.1)

    def run_step(_step_index, training_state):
        params, optimizer_state = training_state
        gradient = jax.grad(lambda params: -model.log_likelihood(spec, params, inputs, labels).mean())(params)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return optax.apply_updates(params, updates), optimizer_state

    @jax.jit
    def train_and_decode():
        params = model.init(jax.random.key(0), spec)
        params, _ = jax.lax.fori_loop(0, 200, run_step, (params, optimizer.init(params)))
        return model.decode(spec, params, inputs)

    assert_array_equal(train_and_decode(), labels)


def test_likelihood_accepts_transition_features_beside_overflow_entries():
    overflow = model.BatchOverflow.from_entries(Overflow(np.array([1]), np.array([0]), np.array([1.0])), (2, 3))
    inputs = model.Inputs(ids=np.zeros((2, 3, 1), int), move_ids=np.zeros((2, 3, 1), int), overflow=overflow)
    params = model.LayerParams(transitions=jnp.zeros((2, 2)), moves=jnp.zeros((1, 4)))
    arguments = (params, inputs, jnp.zeros((2, 3, 2)), jnp.zeros((2, 3), int))
    assert jax.eval_shape(model.sequence_log_likelihood, *arguments).shape == (2,)
