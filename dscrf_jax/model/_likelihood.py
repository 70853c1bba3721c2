"""The log-likelihood of full or partial labels under one layer."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from dscrf_jax import chain
from dscrf_jax.errors import InputError
from dscrf_jax.model._inputs import Inputs
from dscrf_jax.model._layer import LayerParams, UnitScores, chain_keywords, layer_posteriors, layer_transitions

# Label ids, or partial labels: a flag for each label that a frame may have.
Targets = Int[Array, "*batch time"] | Bool[Array, "*batch time labels"]

_TRANSITION_SCORES_PER_BLOCK = 2**21


def frame_log_likelihood(
    params: LayerParams, inputs: Inputs, emissions: UnitScores, labels: Targets | Int[Array, " time"]
) -> Float[Array, "*batch"]:
    """Computes the frame-level log-likelihood, `sum_t log p(y_t | x)`. This is equation 6 without its penalty.

    Args:
        params: The weights of the layer.
        inputs: The observations, which provide the mask, the resets, the weights and `move_ids`.
        emissions: The result of `layer_emissions`, `(*batch, time, units)`.
        labels: Integer labels, `(*batch, time)`, or partial labels: boolean `(*batch, time, labels)`, true for the
            labels that each frame may have.

    Returns:
        The weighted sum over the frames of each row, `(*batch,)`.
    """
    log_posteriors = layer_posteriors(params, inputs, emissions, log=True)
    if labels.dtype == bool:
        is_candidate = _pad_candidates(labels, emissions.shape[-1]) | ~inputs.live[..., None]
        frame_terms = jax.nn.logsumexp(jnp.where(is_candidate, log_posteriors, -jnp.inf), -1)
    else:
        is_label = labels[..., None] == jnp.arange(emissions.shape[-1])
        frame_terms = jnp.where(is_label, log_posteriors, 0).sum(-1)
    return _sum_weighted_terms(frame_terms, inputs)


def sequence_log_likelihood(
    params: LayerParams, inputs: Inputs, emissions: UnitScores, labels: Targets
) -> Float[Array, "*batch"]:
    """Computes the sequence-level log-likelihood, `log p(y | x)`. This is equation 3 without its penalty.

    For a layer without transitions, it equals `frame_log_likelihood` (equation 7).

    Args:
        params: The weights of the layer.
        inputs: The observations, which provide the mask, the resets, the weights and `move_ids`.
        emissions: The result of `layer_emissions`, `(*batch, time, units)`.
        labels: Integer labels, `(*batch, time)`, or partial labels: boolean `(*batch, time, labels)`, true for the
            labels that each frame may have.

    Returns:
        The weighted sum over the sequences of each row, `(*batch,)`.

    Raises:
        InputError: The layer is a chain, and partial labels are combined with `inputs.frame_weights`.
    """
    if params.transitions is None:
        return frame_log_likelihood(params, inputs, emissions, labels)
    if params.moves is None or emissions.ndim != 3:
        return _compute_chain_log_likelihood(params, inputs, emissions, labels)

    # One transition matrix per frame of the whole batch would exhaust memory. The rows are therefore scored in blocks,
    # and the gradient recomputes the matrices.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def compute_row_log_likelihood(row_arguments: tuple[Inputs, Array, Array]) -> Array:
        return _compute_chain_log_likelihood(params, *row_arguments)

    scores_per_row = max(1, emissions.shape[1] * params.transitions.size)
    rows_per_block = max(1, max(_TRANSITION_SCORES_PER_BLOCK, params.moves.size) // scores_per_row)
    row_inputs = inputs.replace(transposed=None, overflow=None)  # These two have no row axis.
    return lax.map(compute_row_log_likelihood, (row_inputs, emissions, labels), batch_size=rows_per_block)


def total_log_likelihood(
    params: LayerParams, inputs: Inputs, emissions: UnitScores, labels: Targets
) -> Float[Array, ""]:
    """Computes the sum of `sequence_log_likelihood` over the batch.

    It uses `chain.total_log_likelihood`, whose gradient is faster, if the transitions are shared, the labels are not
    partial and there are no frame weights.

    Args:
        params: The weights of the layer.
        inputs: The observations, which provide the mask, the resets, the weights and `move_ids`.
        emissions: The result of `layer_emissions`, `(*batch, time, units)`.
        labels: Integer labels, `(*batch, time)`, or partial labels: boolean `(*batch, time, labels)`, true for the
            labels that each frame may have.

    Returns:
        A scalar.

    Raises:
        InputError: The layer is a chain, and partial labels are combined with `inputs.frame_weights`.
    """
    has_shared_transitions = params.transitions is not None and params.moves is None
    if not has_shared_transitions or inputs.frame_weights is not None or labels.dtype == bool:
        return sequence_log_likelihood(params, inputs, emissions, labels).sum()
    keywords = chain_keywords(params, inputs)
    return chain.total_log_likelihood(emissions, params.transitions, labels, weights=inputs.weights, **keywords)


def _compute_chain_log_likelihood(
    params: LayerParams, inputs: Inputs, emissions: UnitScores, labels: Targets
) -> Float[Array, "*batch"]:
    """Calls the function of `chain` that matches the kind of labels and weights."""
    transitions = layer_transitions(params, inputs)
    keywords = chain_keywords(params, inputs)
    has_partial_labels = labels.dtype == bool
    if inputs.frame_weights is not None:
        if has_partial_labels:
            raise InputError("class weights and frame weights require every label to be known, got partial labels")
        return _sum_weighted_terms(chain.token_log_likelihoods(emissions, transitions, labels, **keywords), inputs)
    if has_partial_labels:
        candidates = _pad_candidates(labels, emissions.shape[-1])
        return chain.partial_log_likelihood(emissions, transitions, candidates, weights=inputs.weights, **keywords)
    return chain.log_likelihood(emissions, transitions, labels, weights=inputs.weights, **keywords)


def _pad_candidates(candidates: Bool[Array, "*batch time labels"], unit_count: int) -> Bool[Array, "*batch time units"]:
    """Extends the flags to the padding units that training adds, which are never candidates."""
    pad_widths = [(0, 0)] * (candidates.ndim - 1) + [(0, unit_count - candidates.shape[-1])]
    return jnp.pad(candidates, pad_widths)


def _sum_weighted_terms(frame_terms: Float[Array, "*batch time"], inputs: Inputs) -> Float[Array, "*batch"]:
    """Sums the terms of the unmasked frames, multiplied by the sequence weights and the frame weights."""
    for weights in (inputs.weights, inputs.frame_weights):
        if weights is not None:
            frame_terms = frame_terms * jnp.where(inputs.live, weights, 0)
    return jnp.where(inputs.live, frame_terms, 0).sum(-1)
