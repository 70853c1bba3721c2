import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dscrf_jax import InputError, chain, model, optim, training
from dscrf_jax.model import Inputs, LayerSpec, StackSpec

TIGHT_LBFGS = optim.Lbfgs(delta=1e-9, epsilon=1e-6)
LOWER_LAYERS = (LayerSpec(chain=True), LayerSpec(posterior_window=2))


def create_periodic_data():
    """Returns noisy frames whose labels have period 2, which a first-order chain cannot exploit."""
    rng = np.random.default_rng(0)
    labels = np.tile(rng.integers(3, size=(40, 2)), 4)
    inputs = Inputs(np.eye(3)[labels] + 0.7 * rng.normal(size=(40, 8, 3)), rng.integers(6, size=(40, 8, 2)))
    return inputs.replace(mask=np.arange(8) < rng.integers(4, 9, (40, 1))), labels


def create_spec(*lower_layers):
    top_layer = LayerSpec(chain=True, posterior_window=2)
    return StackSpec(labels=3, dense_dim=3, attributes=6, layers=(*lower_layers, top_layer))


def compute_squared_norm(params):
    return sum((weights**2).sum() for weights in jax.tree.leaves(params))


def test_layerwise_top_objective_does_not_increase_with_depth(float64):
    """Checks Theorem 1 of the paper."""
    inputs, labels = create_periodic_data()
    specs = [create_spec(*LOWER_LAYERS[:depth]) for depth in range(3)]
    results = [training.layerwise(spec, inputs, labels, optimizer=TIGHT_LBFGS)[1] for spec in specs]
    assert {result.status for result in results} == {"converged"}
    for shallow_result, deep_result in itertools.pairwise(results):
        assert deep_result.objective <= shallow_result.objective + 1e-6
    assert results[-1].objective < 0.7 * results[0].objective


def test_layerwise_minimizes_each_layers_own_objective(float64):
    inputs, labels = create_periodic_data()
    spec = create_spec(LOWER_LAYERS[0])
    (lower_params, top_params), result = training.layerwise(spec, inputs, labels, c2=0.5, optimizer=TIGHT_LBFGS)

    def compute_equation_6(layer_params):
        marginals = model.posteriors(spec, (layer_params, top_params), inputs)[0][inputs.mask]
        gold_marginals = marginals[np.arange(len(marginals)), labels[inputs.mask]]
        return 0.5 * compute_squared_norm(layer_params) - jnp.log(gold_marginals).sum()

    def compute_equation_3(layer_params):
        return (
            0.5 * compute_squared_norm(layer_params)
            - model.log_likelihood(spec, (lower_params, layer_params), inputs, labels).sum()
        )

    objective_functions = (compute_equation_6, compute_equation_3)
    for compute_objective, layer_params, stage_result in zip(
        objective_functions, (lower_params, top_params), result.stages, strict=True
    ):
        objective_value, gradient = jax.device_get(jax.jit(jax.value_and_grad(compute_objective))(layer_params))
        assert objective_value == pytest.approx(stage_result.objective)
        assert compute_squared_norm(gradient) < 1e-5


@pytest.mark.usefixtures("exact_arithmetic")
def test_frame_and_sequence_likelihoods_agree_only_without_transitions():
    """Checks eq. 7 of the paper."""
    inputs, labels = create_periodic_data()
    rng = np.random.default_rng(0)
    layer_params = jax.tree.map(lambda zeros: rng.normal(size=zeros.shape), model.zeros(create_spec(LayerSpec()))[0])
    emissions = inputs.dense @ layer_params.dense + layer_params.sparse[inputs.ids].sum(-2) + layer_params.bias
    compute_frame_likelihood = jax.jit(
        lambda layer_params: model.frame_log_likelihood(layer_params, inputs, emissions, labels)
    )
    compute_sequence_likelihood = jax.jit(
        lambda transitions: chain.log_likelihood(emissions, transitions, labels, mask=inputs.mask)
    )

    expected_log_likelihood = compute_sequence_likelihood(np.zeros((3, 3)))
    for independent_layer_params in (layer_params, layer_params.replace(transitions=np.zeros((3, 3)))):
        np.testing.assert_allclose(
            compute_frame_likelihood(independent_layer_params), expected_log_likelihood, rtol=1e-5
        )
    frame_likelihood = np.asarray(compute_frame_likelihood(layer_params.replace(transitions=2 * np.eye(3))))
    assert abs(frame_likelihood - np.asarray(compute_sequence_likelihood(2 * np.eye(3)))).max() > 1


def test_layerwise_cross_fitting_distrusts_a_layer_that_memorized():
    labels = np.random.default_rng(0).integers(3, size=(60, 5))
    inputs = Inputs(ids=np.arange(300).reshape(60, 5, 1))
    spec = StackSpec(labels=3, attributes=300, layers=(LayerSpec(), LayerSpec(chain=True, observations=False)))
    (_, top_params_without_folds), _ = training.layerwise(spec, inputs, labels, c2=0.1)
    (_, top_params_with_folds), _ = training.layerwise(spec, inputs, labels, c2=0.1, folds=3)
    assert np.trace(top_params_without_folds.dense) > 10
    assert np.trace(top_params_with_folds.dense) < 2


def test_layerwise_trains_from_a_start_that_needs_the_log_domain(float64):
    inputs, labels = create_periodic_data()
    spec = create_spec()
    [initial_params] = model.zeros(spec)
    initial_params.dense[0] = [900, 0, -900]
    initial_params.transitions[:] = 1500 * np.eye(3)
    with chain.optimistic():
        assert np.isnan(jax.jit(model.log_likelihood, static_argnums=0)(spec, (initial_params,), inputs, labels)).any()
    _, warm_result = training.layerwise(spec, inputs, labels, start=(initial_params,))
    _, cold_result = training.layerwise(spec, inputs, labels)
    assert warm_result.objective == pytest.approx(cold_result.objective, rel=1e-4)


@pytest.mark.parametrize(
    ("changed_arguments", "expected_message"),
    [
        ({"labels": np.full((40, 8), 3)}, "label must be from 0 to 2"),
        ({"c2": -1}, "c2 must be a finite number >= 0, got -1"),
        ({"folds": 1}, "folds must be"),
        ({"spec": create_spec(LayerSpec(states=5))}, "one state per label"),
    ],
)
def test_layerwise_rejects_an_invalid_argument(changed_arguments, expected_message):
    inputs, labels = create_periodic_data()
    with pytest.raises(InputError, match=expected_message):
        training.layerwise(**{"spec": create_spec(), "inputs": inputs, "labels": labels} | changed_arguments)
