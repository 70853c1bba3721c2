"""Checks that inputs and weights match a `StackSpec`, for any backend. This module does not import JAX."""

from collections.abc import Sequence

import numpy as np

from dscrf_jax.errors import InputError
from dscrf_jax.model._backend import AnyInputs, AnyLayerParams
from dscrf_jax.model._spec import StackSpec

_OPTIONAL_WEIGHT_FIELDS = ("bias", "start", "end")  # For these fields, None is equivalent to zeros.


def check_inputs(spec: StackSpec, inputs: AnyInputs) -> None:
    """Checks that a batch has the features that a model reads. Under `jax.jit`, it runs once, at trace time.

    Args:
        spec: The structure of the model.
        inputs: The observations.

    Raises:
        InputError: The dense dimension differs, `ids` is missing or unexpected, `move_ids` is missing, or a pooled
            model is given `resets`.
    """
    dense_dim = 0 if inputs.dense is None else inputs.dense.shape[-1]
    if dense_dim != spec.dense_dim:
        raise InputError(f"inputs has {dense_dim} dense features, but spec.dense_dim is {spec.dense_dim}")
    if inputs.ids is None and spec.attributes:
        raise InputError(f"inputs.ids is None, but spec.attributes is {spec.attributes}")
    if inputs.ids is not None and not spec.attributes:
        raise InputError("inputs has ids, but spec.attributes is 0")
    if inputs.move_ids is None and spec.move_height(-1):
        raise InputError(f"inputs.move_ids is None, but spec.move_attributes is {spec.move_attributes}")
    if spec.pooled and inputs.resets is not None:
        raise InputError("inputs.resets must be None for a pooled layer, which predicts one label per row")


def check_params(spec: StackSpec, params: Sequence[AnyLayerParams], allow_lower_layers: bool = False) -> None:
    """Checks that weights have the shapes that a model requires. Under `jax.jit`, it runs once, at trace time.

    Args:
        spec: The structure of the model.
        params: The weights of its layers, from the bottom up.
        allow_lower_layers: Whether `params` may end below the top layer.

    Raises:
        InputError: The number of layers or the shape of an array differs. The message gives both values.
    """
    if len(params) > len(spec.layers) or (len(params) < len(spec.layers) and not allow_lower_layers):
        raise InputError(f"params has {len(params)} layers, but spec has {len(spec.layers)}")
    for layer_index, layer_params in enumerate(params):
        for field_name, expected_shape in spec.get_weight_shapes(layer_index).items():
            weights = getattr(layer_params, field_name)
            actual_shape = None if weights is None else np.shape(weights)
            if actual_shape != expected_shape and not (actual_shape is None and field_name in _OPTIONAL_WEIGHT_FIELDS):
                raise InputError(
                    f"params[{layer_index}].{field_name} {_describe_shape(actual_shape)}, "
                    f"but in spec it {_describe_shape(expected_shape)}"
                )


def _describe_shape(shape: tuple[int, ...] | None) -> str:
    return "is None" if shape is None else f"has shape {shape}"
