"""Converts the parameters of a stack to and from named arrays."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from dscrf_jax.features import Pipeline
from dscrf_jax.model import LayerParams, Params, StackSpec
from dscrf_jax.prediction import FIELD_NAME_BY_SAVED_KEY, read_layer_weights
from dscrf_jax.serialization import Arrays, prefix_arrays


def prune_unused_attributes(pipeline: Pipeline, spec: StackSpec, params: Params) -> tuple[Pipeline, StackSpec, Params]:
    """Removes the attributes of a linear model whose weights are all zero, as most are after an L1 penalty."""
    if len(params) > 1 or spec.layers[0].attributes is not None:
        return pipeline, spec, params
    (layer_params,) = params
    if layer_params.sparse is not None:
        weights, attribute_names = _prune_rows(np.asarray(layer_params.sparse), pipeline.attributes)
        layer_params = layer_params.replace(sparse=weights)
        pipeline = dataclasses.replace(pipeline, attributes=attribute_names)
        spec = dataclasses.replace(spec, attributes=len(attribute_names))
    if layer_params.moves is not None:
        weights, attribute_names = _prune_rows(np.asarray(layer_params.moves), pipeline.move_attributes)
        layer_params = layer_params.replace(moves=weights)
        pipeline = dataclasses.replace(pipeline, move_attributes=attribute_names)
        spec = dataclasses.replace(spec, move_attributes=len(attribute_names))
    return pipeline, spec, (layer_params,)


def params_to_arrays(params: Params) -> Arrays:
    """Names each table `layer_<index>-<key>`. A mostly zero one is saved as flat values, `-indices` and `-shape`."""
    arrays: Arrays = {}
    for layer_index, layer in enumerate(jax.device_get(params)):
        layer_arrays: Arrays = {}
        for key, field_name in FIELD_NAME_BY_SAVED_KEY.items():
            weights = getattr(layer, field_name)
            if weights is None:
                continue
            if 2 * np.count_nonzero(weights) >= weights.size:
                layer_arrays[key] = weights
            else:
                nonzero_indices = _find_nonzero_indices(weights).astype(np.int32)
                layer_arrays[key] = weights.ravel()[nonzero_indices]
                layer_arrays |= prefix_arrays(
                    key, {"indices": nonzero_indices, "shape": np.array(weights.shape, np.int32)}
                )
        arrays |= prefix_arrays(f"layer_{layer_index}", layer_arrays)
    return arrays


def params_from_arrays(arrays: Arrays, spec: StackSpec) -> Params:
    """Inverts `params_to_arrays`. The weights are NumPy arrays of JAX's default float type."""
    layers = []
    for layer_index in range(len(spec.layers)):
        weights_by_field = {
            field_name: weights.astype(jnp.result_type(float), copy=False)
            for field_name, weights in read_layer_weights(arrays, layer_index).items()
        }
        layers.append(LayerParams(**weights_by_field))  # type: ignore[arg-type]
    return tuple(layers)


def _prune_rows(weights: np.ndarray, row_names: list[str]) -> tuple[np.ndarray, list[str]]:
    used_row_indices = _find_nonzero_indices(weights.any(1))
    return weights[used_row_indices], [row_names[row] for row in used_row_indices.tolist()]


def _find_nonzero_indices(values: np.ndarray) -> Int[np.ndarray, " nonzero"]:
    """Returns the flat indices of the nonzero values, or `[0]` if there are none: Orbax rejects empty arrays."""
    indices = np.flatnonzero(values)
    return indices if len(indices) else np.zeros(1, indices.dtype)
