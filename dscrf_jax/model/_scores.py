"""The score functions of a stack, written once for any `Backend`. This module does not import JAX.

`_layer.py` and `_stack.py` bind them to JAX, and document their arguments.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dscrf_jax._array_types import Bool, Float
from dscrf_jax.model._backend import AnyArray, AnyInputs, AnyLayerParams, Backend
from dscrf_jax.model._constraints import Constraints
from dscrf_jax.model._context import (
    FrameFeatures,
    compute_scale_means,
    compute_scale_statistics,
    multiply_window,
    zero_masked_frames,
)
from dscrf_jax.model._spec import LayerSpec, StackSpec

_UnitScores = Float[AnyArray, "*batch time units"]
_Transitions = Float[AnyArray, "... units units"]


class DenseSource(NamedTuple):
    """Dense features that a layer reads, and the number of frames that it reads on each side."""

    features: FrameFeatures
    radius: int


def compute_top_scores(
    backend: Backend, spec: StackSpec, params: Sequence[AnyLayerParams], inputs: AnyInputs
) -> tuple[_UnitScores, _Transitions]:
    """Runs a tagger's stack. Returns the top layer's emissions, with the pins applied, and its transitions.

    The caller applies any constraints to `params[-1]`, and adds its start and end scores.
    """
    _, lower_outputs = run_lower_layers(backend, spec, params[:-1], inputs)
    emissions = compute_emissions(backend, params[-1], inputs, spec.layers[-1], lower_outputs)
    return apply_pins(backend, emissions, inputs.pins), compute_transitions(backend, params[-1], inputs)


def run_lower_layers(
    backend: Backend,
    spec: StackSpec,
    lower_params: Sequence[AnyLayerParams],
    inputs: AnyInputs,
    apply_dropout: Callable[[int, AnyArray], AnyArray] | None = None,
) -> tuple[list[_UnitScores], list[_UnitScores]]:
    """Runs layers below the top one. Returns their emissions, and their outputs as the layers above read them."""
    all_emissions: list[AnyArray] = []
    outputs: list[AnyArray] = []
    for layer_index, (layer, params) in enumerate(zip(spec.layers, lower_params, strict=False)):
        emissions = compute_emissions(backend, params, inputs, layer, outputs)
        output = compute_posteriors(backend, params, inputs, emissions, layer.groups, layer.log)
        if layer.centred:
            assert layer.states is not None
            output = output - inputs.live[..., None].astype(output.dtype) / layer.states
        all_emissions.append(emissions)
        outputs.append(output if apply_dropout is None else apply_dropout(layer_index, output))
    return all_emissions, outputs


def compute_emissions(
    backend: Backend, params: AnyLayerParams, inputs: AnyInputs, layer: LayerSpec, lower_outputs: Sequence[AnyArray]
) -> _UnitScores:
    """Implements `layer_emissions`."""
    score_terms = []
    if params.sparse is not None:
        score_terms.append(backend.compute_sparse_scores(params.sparse, inputs))
    if params.dense is not None:
        start_row = 0
        for features, radius in list_dense_sources(backend, layer, inputs, lower_outputs):
            stop_row = start_row + features.shape[-1] * (2 * radius + 1)
            score_terms.append(multiply_window(backend, features, radius, inputs, params.dense[start_row:stop_row]))
            start_row = stop_row
    if params.bias is not None:
        score_terms.append(backend.xp.broadcast_to(params.bias, (*inputs.live.shape, len(params.bias))))
    return sum(score_terms[1:], score_terms[0])


def compute_transitions(backend: Backend, params: AnyLayerParams, inputs: AnyInputs) -> _Transitions:
    """Implements `layer_transitions`."""
    assert params.transitions is not None
    if params.moves is None:
        return params.transitions
    move_ids: AnyArray = inputs.move_ids
    feature_scores = backend.compute_sparse_scores(params.moves, type(inputs)(ids=move_ids))
    return params.transitions + feature_scores.reshape(*feature_scores.shape[:-1], *params.transitions.shape)


def compute_posteriors(
    backend: Backend, params: AnyLayerParams, inputs: AnyInputs, emissions: _UnitScores, groups: int, log: bool
) -> _UnitScores:
    """Implements `layer_posteriors`."""
    if params.transitions is not None:
        posteriors = backend.compute_marginals(emissions, compute_transitions(backend, params, inputs), params, inputs)
        if log:
            posteriors = backend.xp.log(posteriors + backend.xp.finfo(posteriors.dtype).tiny)
    else:
        normalize = backend.log_softmax if log else backend.softmax
        grouped_emissions = emissions.reshape(*emissions.shape[:-1], -1, groups)
        posteriors = normalize(grouped_emissions, -2).reshape(emissions.shape)
    return zero_masked_frames(backend, posteriors, inputs.live)


def apply_constraints[Params: AnyLayerParams](
    backend: Backend, params: Params, constraints: Constraints | None
) -> Params:
    """Implements `constrained`."""
    if constraints is None:
        return params
    assert params.transitions is not None
    padding_unit_count = params.transitions.shape[-1] - constraints.labels

    def mask_weights(weights: AnyArray | None, is_allowed: np.ndarray) -> AnyArray:
        is_allowed = np.pad(is_allowed, (0, padding_unit_count))
        return backend.xp.where(is_allowed, 0.0 if weights is None else weights, -np.inf)

    allowed_transitions = constraints.allowed
    return dataclasses.replace(
        params,
        transitions=mask_weights(params.transitions, allowed_transitions[:-1, :-1]),
        start=mask_weights(params.start, allowed_transitions[-1, :-1]),
        end=mask_weights(params.end, allowed_transitions[:-1, -1]),
    )


def apply_pins(backend: Backend, emissions: _UnitScores, pins: Bool[AnyArray, "... units"] | None) -> _UnitScores:
    """Sets the emissions of the labels that `pins` forbids to minus infinity."""
    return emissions if pins is None else backend.xp.where(pins, emissions, -np.inf)


def list_dense_sources(
    backend: Backend, layer: LayerSpec, inputs: AnyInputs, lower_outputs: Sequence[AnyArray]
) -> list[DenseSource]:
    """Lists the dense inputs of a layer, in the order of the rows of `LayerParams.dense`."""
    dense_sources = []
    if layer.observations and inputs.dense is not None:
        dense_sources.append(DenseSource(inputs.dense, layer.window))
        if layer.scales:
            dense_sources.append(DenseSource(compute_scale_statistics(backend, inputs.dense, layer.scales, inputs), 0))
    for lower_output in lower_outputs if layer.reach is None else lower_outputs[-layer.reach :]:
        dense_sources.append(DenseSource(lower_output, layer.posterior_window))
        if layer.posterior_scales:
            scale_means = compute_scale_means(backend, lower_output, layer.posterior_scales, inputs)
            dense_sources.append(DenseSource(scale_means, 0))
    return dense_sources
