"""A stack of layers: initialization, the forward pass with dropout, and inference (section 2 of the paper)."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from dscrf_jax import chain
from dscrf_jax._pytree import PyTreeNode
from dscrf_jax.batching import ceil_div
from dscrf_jax.model import _scores
from dscrf_jax.model._checks import check_inputs, check_params
from dscrf_jax.model._inputs import Inputs
from dscrf_jax.model._layer import (
    JAX_BACKEND,
    LayerParams,
    UnitScores,
    chain_keywords,
    constrained,
    layer_emissions,
    layer_inputs,
    layer_posteriors,
    layer_transitions,
)
from dscrf_jax.model._likelihood import Targets, sequence_log_likelihood
from dscrf_jax.model._spec import StackSpec

Params = tuple[LayerParams, ...]
# One label per frame, or one per row if the top layer is pooled.
Labels = Int[Array, "*batch time"] | Int[Array, "*batch"]


_jit_with_static_spec = functools.partial(jax.jit, static_argnames="spec")


class Dropout(PyTreeNode):
    """Inverted dropout of the observations and of the layer outputs. The rates are rounded to a multiple of 1/256.

    Attributes:
        key: The PRNG key that determines which values are dropped.
        observations: The probability of dropping each dense or sparse feature.
        posteriors: The probability of dropping each output of a lower layer.

    References:
        Srivastava, Hinton, Krizhevsky, Sutskever and Salakhutdinov, 2014. Dropout: A Simple Way to Prevent Neural
        Networks from Overfitting.
    """

    key: PRNGKeyArray
    observations: float = 0.0
    posteriors: float = 0.0

    def of_inputs(self, inputs: Inputs) -> Inputs:
        """Applies dropout to the observations.

        Args:
            inputs: The observations.

        Returns:
            The inputs with features set to 0 or scaled by `1 / (1 - observations)`, and without `transposed`.
        """
        dense_key, sparse_key = jax.random.split(jax.random.fold_in(self.key, 0))
        if inputs.dense is not None:
            dropout_scales = _sample_dropout_scales(dense_key, self.observations, inputs.dense.shape)
            inputs = inputs.replace(dense=inputs.dense * dropout_scales)
        if inputs.ids is not None:
            dropout_scales = _sample_dropout_scales(sparse_key, self.observations, inputs.ids.shape)
            inputs = inputs.replace(
                values=dropout_scales if inputs.values is None else inputs.values * dropout_scales, transposed=None
            )
        if inputs.overflow is not None:
            overflow_key = jax.random.fold_in(sparse_key, 1)
            dropout_scales = _sample_dropout_scales(overflow_key, self.observations, jnp.shape(inputs.overflow.ids))
            inputs = inputs.replace(overflow=inputs.overflow.replace(values=dropout_scales * inputs.overflow.values))
        return inputs

    def of_output(self, index: int, output: Array) -> Array:
        """Applies dropout to the output of a layer.

        Args:
            index: The index of the layer. Each layer gets independent random numbers.
            output: An array of any shape.

        Returns:
            `output` with values set to 0 or scaled by `1 / (1 - posteriors)`.
        """
        return output * _sample_dropout_scales(jax.random.fold_in(self.key, index + 1), self.posteriors, output.shape)


def _sample_dropout_scales(key: PRNGKeyArray, rate: float, shape: tuple[int, ...]) -> Array:
    """Returns 0 for each dropped value, and for the others the factor that preserves the expected value."""
    element_count = math.prod(shape)
    byte_threshold = jnp.round(256 * rate)
    # Generating random bits dominates the cost, so each 32-bit word provides the random bytes of four values.
    random_words = jax.random.bits(key, (ceil_div(element_count, 4),), jnp.uint32)
    random_bytes = jax.lax.bitcast_convert_type(random_words, jnp.uint8).ravel()[:element_count].reshape(shape)
    return jnp.where(random_bytes >= byte_threshold, 256 / (256 - byte_threshold), 0)


class Activations(NamedTuple):
    """The intermediate results of a forward pass.

    Attributes:
        emissions: The emissions of each layer that was run, each `(*batch, time, units)`. Those of the top layer are
            minus infinity where `Inputs.pins` forbids a label.
        outputs: The posteriors that each layer below the top passes upward, after any log, centering and dropout.
        frames: The inputs that the last layer scored: the observations after dropout, or the means of a pooled layer.
        top: The weights of the last layer that was run. If it is the top layer, they include the constraints.
    """

    emissions: list[UnitScores]
    outputs: list[UnitScores]
    frames: Inputs
    top: LayerParams


@_jit_with_static_spec
def init(key: PRNGKeyArray, spec: StackSpec) -> Params:
    """Initializes the weights of a stack.

    Feature weights are normally distributed, with a scale that suits standardized inputs. All other weights are zero.

    Args:
        key: A PRNG key.
        spec: The structure of the model.

    Returns:
        One `LayerParams` per layer, from the bottom up.
    """
    return tuple(_init_layer(jax.random.fold_in(key, index), spec, index) for index in range(len(spec.layers)))


def _init_layer(key: PRNGKeyArray, spec: StackSpec, layer_index: int) -> LayerParams:
    shapes_by_field = spec.get_weight_shapes(layer_index)
    weights_by_field = {name: jnp.zeros(shape) for name, shape in shapes_by_field.items() if shape is not None}
    sparse_key, dense_key = jax.random.split(key)
    # Only hidden states need large weights to break their symmetry.
    init_scale = 1.0 if spec.layers[layer_index].states else 0.1
    if sparse_shape := shapes_by_field["sparse"]:
        weights_by_field["sparse"] = 0.05 * init_scale * jax.random.normal(sparse_key, sparse_shape)
    if dense_shape := shapes_by_field["dense"]:
        weights_by_field["dense"] = init_scale * dense_shape[0] ** -0.5 * jax.random.normal(dense_key, dense_shape)
    return LayerParams(**weights_by_field)


def zeros(spec: StackSpec) -> Params:
    """Creates weights that are all zero.

    Args:
        spec: The structure of the model.

    Returns:
        One `LayerParams` per layer, from the bottom up. The arrays are NumPy arrays, which can be modified in place.
    """
    dtype = jnp.result_type(float)
    weights_by_layer: list[dict[str, Any]] = [
        {name: np.zeros(shape, dtype) for name, shape in spec.get_weight_shapes(index).items() if shape is not None}
        for index in range(len(spec.layers))
    ]
    return tuple(LayerParams(**weights_by_field) for weights_by_field in weights_by_layer)


@_jit_with_static_spec
def activations(spec: StackSpec, params: Params, inputs: Inputs, dropout: Dropout | None = None) -> Activations:
    """Runs the forward pass from the bottom up, through as many layers as `params` has.

    Args:
        spec: The structure of the model.
        params: The weights of all layers, or of only the lowest ones.
        inputs: The observations.
        dropout: The dropout to apply, for training.

    Returns:
        The emissions and the outputs of the layers.

    Raises:
        InputError: `params` or `inputs` does not match `spec`.
    """
    check_inputs(spec, inputs)
    check_params(spec, params, allow_lower_layers=True)
    if dropout is not None:
        inputs = dropout.of_inputs(inputs)
    lower_params = params[: len(spec.layers) - 1]
    all_emissions, layer_outputs = _scores.run_lower_layers(
        JAX_BACKEND, spec, lower_params, inputs, None if dropout is None else dropout.of_output
    )
    if len(params) < len(spec.layers):
        return Activations(all_emissions, layer_outputs, frames=inputs, top=params[-1] if params else LayerParams())
    top_layer = spec.layers[-1]
    if top_layer.pooled:
        inputs = layer_inputs(top_layer, inputs, layer_outputs)
        emissions = layer_emissions(params[-1], inputs)
    else:
        emissions = layer_emissions(params[-1], inputs, top_layer, layer_outputs)
    all_emissions.append(_scores.apply_pins(JAX_BACKEND, emissions, inputs.pins))
    return Activations(all_emissions, layer_outputs, frames=inputs, top=constrained(params[-1], spec.constraints))


def _run_all_layers(spec: StackSpec, params: Params, inputs: Inputs, dropout: Dropout | None = None) -> Activations:
    """Runs `activations`, and requires `params` to include the top layer."""
    check_params(spec, params)
    return activations(spec, params, inputs, dropout)


@_jit_with_static_spec
def posteriors(spec: StackSpec, params: Params, inputs: Inputs) -> tuple[Float[Array, "*batch _ _"], ...]:
    """Computes the frame posteriors `p(state at frame t | x)` of every layer.

    Args:
        spec: The structure of the model.
        params: The weights of all layers.
        inputs: The observations.

    Returns:
        One array of shape `(*batch, time, units)` per layer, from the bottom up, with 0 at masked frames. The array of
        a pooled layer has a single frame.

    Raises:
        InputError: `params` or `inputs` does not match `spec`.
    """
    forward_pass = _run_all_layers(spec, params, inputs)
    constrained_params = (*params[:-1], forward_pass.top)
    return tuple(
        layer_posteriors(layer_params, forward_pass.frames if layer.pooled else inputs, emissions, layer.groups)
        for layer, layer_params, emissions in zip(spec.layers, constrained_params, forward_pass.emissions, strict=True)
    )


@_jit_with_static_spec
def scores(spec: StackSpec, params: Params, inputs: Inputs) -> tuple[UnitScores, Float[Array, "... labels labels"]]:
    """Computes the scores of the top layer, for use with the functions of `dscrf_jax.chain`.

    The results include the start and end scores, the pins and the constraints. The only other arguments that those
    functions need are `inputs.mask` and `inputs.resets`.

    Args:
        spec: The structure of the model.
        params: The weights of all layers.
        inputs: The observations.

    Returns:
        The emissions, `(*batch, time, labels)`, and the transitions, `(labels, labels)` or
        `(*batch, time, labels, labels)`. A pooled layer has a single frame, and its transitions are zero.

    Raises:
        InputError: `params` or `inputs` does not match `spec`.
    """
    forward_pass = _run_all_layers(spec, params, inputs)
    emissions = forward_pass.emissions[-1]
    top_params = forward_pass.top
    top_inputs = forward_pass.frames
    previous_index, next_index = chain.neighbours(top_inputs.live, top_inputs.resets)
    if top_params.start is not None:
        emissions += jnp.where(previous_index[..., None] < 0, top_params.start, 0)
    if top_params.end is not None:
        emissions += jnp.where(next_index[..., None] < 0, top_params.end, 0)
    if top_params.transitions is None:
        return emissions, jnp.zeros((spec.labels, spec.labels))
    return emissions, layer_transitions(top_params, top_inputs)


@_jit_with_static_spec
def log_likelihood(
    spec: StackSpec, params: Params, inputs: Inputs, labels: Labels | Targets, dropout: Dropout | None = None
) -> Float[Array, "..."]:
    """Computes `log p(labels | inputs)` under the top layer. This is equation 16.

    Args:
        spec: The structure of the model.
        params: The weights of all layers.
        inputs: The observations.
        labels: Integer labels, `(*batch, time)`, or `(*batch,)` if the top layer is pooled. Partial labels are boolean,
            `(*batch, time, labels)`, and true for the labels that each frame may have.
        dropout: The dropout to apply, for training.

    Returns:
        The weighted sum over the sequences of each row, `(*batch,)`.

    Raises:
        InputError: `params` or `inputs` does not match `spec`.
    """
    forward_pass = _run_all_layers(spec, params, inputs, dropout)
    frame_labels = labels[..., None] if spec.pooled else labels
    return sequence_log_likelihood(forward_pass.top, forward_pass.frames, forward_pass.emissions[-1], frame_labels)


@_jit_with_static_spec
def decode(spec: StackSpec, params: Params, inputs: Inputs) -> Labels:
    """Finds the most probable labels, `argmax_y p(y | inputs)`.

    Args:
        spec: The structure of the model.
        params: The weights of all layers.
        inputs: The observations.

    Returns:
        The labels, `(*batch, time)`, with -1 at masked frames. If the top layer is pooled, the shape is `(*batch,)`,
        and an empty row has -1.

    Raises:
        InputError: `params` or `inputs` does not match `spec`.
    """
    forward_pass = _run_all_layers(spec, params, inputs)
    emissions = forward_pass.emissions[-1]
    top_params = forward_pass.top
    top_inputs = forward_pass.frames
    if top_params.transitions is None:
        return jnp.where(top_inputs.live, emissions.argmax(-1), -1)[..., 0]
    transitions = layer_transitions(top_params, top_inputs)
    labels, _ = chain.viterbi(emissions, transitions, **chain_keywords(top_params, top_inputs))
    return labels
