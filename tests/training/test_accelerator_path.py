"""The code path of an accelerator, run on whatever device there is.

The backend is read at trace time and traces are cached, so these tests use shapes that no other test does.
"""

import jax
import numpy as np
import pytest
import scipy.optimize

from dscrf_jax import training
from dscrf_jax.model import Inputs, LayerSpec, StackSpec
from dscrf_jax.optim import _lbfgs
from dscrf_jax.training._layer_fit import objective

SPEC = StackSpec(labels=3, dense_dim=2, attributes=5, layers=(LayerSpec(chain=True, bias=False),))
TRAINED_WEIGHT_COUNT = (2 + 5 + 3) * 3


def create_labeled_inputs(shape):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=shape)
    inputs = Inputs(dense=rng.normal(size=(*shape, 2)) + labels[..., None], ids=rng.integers(5, size=(*shape, 2)))
    return inputs, labels


def minimize_with_scipy(inputs, labels):
    """Returns the minimum of the objective with `c2=1`, from a NumPy forward algorithm and finite differences."""

    def compute_objectives(flat_weights):
        dense_weights, sparse_weights, transitions = np.split(
            flat_weights.reshape(len(flat_weights), -1, 3), [2, 7], axis=1
        )
        emissions = np.einsum("btd,wdk->wbtk", inputs.dense, dense_weights) + sparse_weights[:, inputs.ids].sum(-2)
        gold_scores = (emissions * np.eye(3)[labels]).sum((1, 2, 3))
        gold_scores += transitions[:, labels[:, :-1], labels[:, 1:]].sum((1, 2))
        emission_potentials = np.exp(emissions)
        predicted_state_weights = 1.0
        log_partitions = 0.0
        for position in range(labels.shape[1]):
            forward_weights = predicted_state_weights * emission_potentials[:, :, position]
            normalizers = forward_weights.sum(-1, keepdims=True)
            log_partitions += np.log(normalizers).sum((1, 2))
            predicted_state_weights = forward_weights / normalizers @ np.exp(transitions)
        return log_partitions - gold_scores + np.square(flat_weights).sum(1)

    def compute_value_and_gradient(flat_weights):
        objective_values = compute_objectives(
            flat_weights + 1e-7 * np.eye(TRAINED_WEIGHT_COUNT + 1, TRAINED_WEIGHT_COUNT)
        )
        return objective_values[-1], (objective_values[:-1] - objective_values[-1]) / 1e-7

    initial_weights = np.zeros(TRAINED_WEIGHT_COUNT)
    return scipy.optimize.minimize(
        compute_value_and_gradient, initial_weights, jac=True, method="L-BFGS-B", tol=1e-8
    ).fun


def list_primitives(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for parameter in jax.tree.leaves(equation.params):
            if hasattr(parameter, "eqns"):
                yield from list_primitives(parameter)


@pytest.mark.parametrize("shape", [(19, 11), (1, 601)])
def test_layerwise_on_an_accelerator_converges_without_host_synchronization(monkeypatch, shape):
    primitive_names = set()

    def record_primitives(program):
        start_compilation = program.in_background

        def trace_and_start_compilation(*arguments):
            primitive_names.update(list_primitives(program._jitted_function.trace(*arguments).jaxpr))
            return start_compilation(*arguments)

        monkeypatch.setattr(program, "in_background", trace_and_start_compilation)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    record_primitives(objective._accumulate_batch)
    record_primitives(_lbfgs._run_lbfgs_step)
    inputs, labels = create_labeled_inputs(shape)
    _, result = training.layerwise(SPEC, inputs, labels)
    assert "scan" in primitive_names
    assert not {name for name in primitive_names if name in ("cond", "while") or "callback" in name}
    assert result.status == "converged"
    assert result.objective == pytest.approx(minimize_with_scipy(inputs, labels), rel=1e-5)
