"""Runs training recipes on a mesh of devices. As a script, it uses all devices and prints the objectives as JSON.

Usage: distributed_recipes.py RECIPE,... [COORDINATOR PROCESS_ID]
"""

import json
import sys
import tempfile

import jax
import numpy as np
import optax

from dscrf_jax import ModelError, model, optim, training
from dscrf_jax.batching.devices import mesh_of
from dscrf_jax.model import Inputs, LayerSpec, StackSpec
from dscrf_jax.serialization import storage

RECIPE_NAMES = ("layerwise", "pretrain", "finetune", "pooled")


def create_stack(first_layer):
    return StackSpec(labels=3, dense_dim=3, attributes=9, layers=(first_layer, LayerSpec(chain=True)))


def compute_objectives(recipe_names, mesh):
    """Returns each recipe's final objective on 22 rows, a number that four devices do not divide evenly."""
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=(22, 6))
    frames = (rng.normal(size=(22, 6, 3)) + np.eye(3)[labels]).astype(np.float32)
    inputs = Inputs(dense=frames, ids=rng.integers(-1, 9, (22, 6, 2)), mask=np.arange(6) < rng.integers(1, 7, (22, 1)))
    supervised_spec = create_stack(LayerSpec())
    hidden_spec = create_stack(LayerSpec(states=4))
    pooled_spec = StackSpec(labels=3, dense_dim=3, layers=(LayerSpec(pooled=True),))
    # NumPy draws the initial weights, since `model.init` would compile several programs in each process.
    param_shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), hidden_spec))
    initial_params = jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype(leaf.dtype), param_shapes)
    adam = optax.adam(0.01)
    recipes = {
        "layerwise": lambda: training.layerwise(
            supervised_spec, inputs, labels, folds=2, c1=0.1, optimizer=optim.Lbfgs(delta=1e-7), mesh=mesh
        ),
        "pretrain": lambda: training.pretrain(
            hidden_spec, initial_params, inputs, adam, settings=training.Pretraining(epochs=1), mesh=mesh
        ),
        "finetune": lambda: training.finetune(
            hidden_spec, initial_params, inputs, labels, adam, epochs=3, batch_size=6, dropout=0.2, mesh=mesh
        ),
        "pooled": lambda: training.fit_pooled(pooled_spec, frames[:, 0], labels[:, 0], c2=0.1, mesh=mesh),
    }
    objectives = {}
    for recipe_name in recipe_names:
        params, fit_result = recipes[recipe_name]()
        assert all(len(leaf.devices()) == 1 for leaf in jax.tree.leaves(params) if isinstance(leaf, jax.Array))
        objectives[recipe_name] = fit_result.objective
    return objectives


def can_save():
    """Returns whether this process may save arrays. If so, they must load back unchanged."""
    array = np.arange(6.0)
    with tempfile.TemporaryDirectory() as directory:
        try:
            storage.save(directory, {}, {"array": array})
        except ModelError:
            return False
        np.testing.assert_array_equal(storage.load(directory)[1]["array"], array)
    return True


def main(recipe_list, coordinator=None, process_id=None):
    if coordinator:
        jax.distributed.initialize(coordinator, 2, int(process_id), coordinator_bind_address=coordinator)
    objectives = compute_objectives(recipe_list.split(","), mesh_of("all"))
    print(json.dumps({"objectives": objectives, "device_count": jax.device_count(), "can_save": can_save()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
