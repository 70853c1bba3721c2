"""One CRF layer in JAX: its weights, its inputs with their context windows, its scores and its posteriors."""

import functools
from collections.abc import Sequence
from typing import TypedDict

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Shaped

from dscrf_jax import chain
from dscrf_jax._pytree import PyTreeNode
from dscrf_jax.model import _scores
from dscrf_jax.model._backend import Backend
from dscrf_jax.model._constraints import Constraints
from dscrf_jax.model._context import concatenate_window, zero_masked_frames
from dscrf_jax.model._inputs import Inputs
from dscrf_jax.model._sparse import compute_sparse_scores
from dscrf_jax.model._spec import LayerSpec

UnitScores = Float[Array, "*batch time units"]


class LayerParams(PyTreeNode):
    """The weights of one layer. A field is None if the layer does not have it.

    Attributes:
        sparse: The weights of the sparse attributes, `(attributes, units)`.
        dense: The weights of the dense features, `(width, units)`. The rows belong to the window of observations, then
            to the window of posteriors of each lower layer from the bottom up, and then to any pooled statistics. A
            window is followed by its means: those before the frame from the shortest scale up, then those after it.
            For the observations, the log standard deviations follow in the same order.
        bias: The bias of each unit, `(units,)`.
        transitions: `transitions[i, j]` is the score of unit `i` followed by unit `j`, `(units, units)`.
        start: The score of each unit at the start of a sequence, `(units,)`.
        end: The score of each unit at the end of a sequence, `(units,)`.
        moves: The weights of feature-dependent transitions, `(move_attributes, units * units)`. Each row is a flattened
            matrix that is added to `transitions` at the frames that have its attribute.
    """

    sparse: Float[Array, "attributes units"] | None = None
    dense: Float[Array, "width units"] | None = None
    bias: Float[Array, " units"] | None = None
    transitions: Float[Array, "units units"] | None = None
    start: Float[Array, " units"] | None = None
    end: Float[Array, " units"] | None = None
    moves: Float[Array, "move_attributes units*units"] | None = None


class ChainKeywords(TypedDict, total=False):
    """Keyword arguments for the functions of `dscrf_jax.chain`.

    Attributes:
        mask: Boolean `(*batch, time)`, false at frames to skip.
        resets: Boolean `(*batch, time)`, true where a new sequence starts within a row.
        start: The score of each unit at the start of a sequence, `(units,)`.
        end: The score of each unit at the end of a sequence, `(units,)`.
    """

    mask: Array | None
    resets: Array | None
    start: Array | None
    end: Array | None


def _shift_frames(values: Shaped[Array, "*batch time dim"], offset: int) -> Shaped[Array, "*batch time dim"]:
    padding = [(0, 0, 0)] * (values.ndim - 2) + [(-offset, offset, 0), (0, 0, 0)]
    return lax.pad(values, jnp.zeros((), values.dtype), padding)


def _compute_marginals(emissions: UnitScores, transitions: Array, params: LayerParams, inputs: Inputs) -> UnitScores:
    return chain.marginals(emissions, transitions, **chain_keywords(params, inputs))


JAX_BACKEND = Backend(
    xp=jnp,
    matmul=functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST),
    shift_frames=_shift_frames,
    softmax=jax.nn.softmax,
    log_softmax=jax.nn.log_softmax,
    compute_sparse_scores=compute_sparse_scores,
    compute_marginals=_compute_marginals,
)


def layer_inputs(layer: LayerSpec, inputs: Inputs, below: Sequence[Array]) -> Inputs:
    """Collects everything that a layer reads as ordinary observations (equations 17-19).

    On the result, the layer is equivalent to a single CRF without windows.

    Args:
        layer: The structure of the layer.
        inputs: The observations.
        below: The outputs of all lower layers from the bottom up, each `(*batch, time, units)`.

    Returns:
        Inputs whose `dense` is the concatenation of the layer's windows, `(*batch, time, width)`. For a pooled layer,
        each row has a single frame, which holds the means over the sequence.
    """
    dense_sources = _scores.list_dense_sources(JAX_BACKEND, layer, inputs, below)
    windows = [concatenate_window(JAX_BACKEND, source.features, source.radius, inputs) for source in dense_sources]
    if layer.pooled:
        return _pool_frames(layer, inputs, windows)
    expanded_inputs = inputs.replace(dense=jnp.concatenate(windows, -1) if windows else None, mask=inputs.live)
    if layer.observations:
        return expanded_inputs
    return expanded_inputs.replace(ids=None, values=None, move_ids=None, transposed=None, overflow=None)


def layer_emissions(
    params: LayerParams, inputs: Inputs, layer: LayerSpec = LayerSpec(), below: Sequence[Array] = ()
) -> UnitScores:
    """Computes the score of each unit at each frame.

        emissions = sparse features @ params.sparse + dense windows @ params.dense + params.bias

    Args:
        params: The weights of the layer.
        inputs: The observations. If they are a result of `layer_inputs`, omit `layer` and `below`.
        layer: The structure of the layer.
        below: The outputs of all lower layers from the bottom up, each `(*batch, time, units)`.

    Returns:
        The scores, `(*batch, time, units)`.
    """
    return _scores.compute_emissions(JAX_BACKEND, params, inputs, layer, below)


def layer_transitions(params: LayerParams, inputs: Inputs) -> Float[Array, "... units units"]:
    """Computes the transition scores of a linear-chain layer.

    Args:
        params: The weights of the layer, which must include `transitions`.
        inputs: The observations. Only `move_ids` is read.

    Returns:
        One matrix, `(units, units)`, or if the layer has `moves`, one per frame, `(*batch, time, units, units)`.
    """
    return _scores.compute_transitions(JAX_BACKEND, params, inputs)


def layer_posteriors(
    params: LayerParams, inputs: Inputs, emissions: UnitScores, groups: int = 1, log: bool = False
) -> UnitScores:
    """Computes `p(state at frame t | x)`: by forward-backward for a chain, and otherwise by a softmax per group.

    Args:
        params: The weights of the layer.
        inputs: The observations, which provide the mask, the resets and `move_ids`.
        emissions: The result of `layer_emissions`, `(*batch, time, units)`.
        groups: The number of independent softmaxes of a zeroth-order layer.
        log: Whether to return log probabilities. For a chain, they are at least the log of the smallest normal float.

    Returns:
        The posteriors, `(*batch, time, units)`, which are 0 at masked frames.
    """
    return _scores.compute_posteriors(JAX_BACKEND, params, inputs, emissions, groups, log)


def chain_keywords(params: LayerParams, inputs: Inputs) -> ChainKeywords:
    """Collects the keyword arguments that the functions of `dscrf_jax.chain` need for a layer.

    Args:
        params: The weights of the layer.
        inputs: The observations.

    Returns:
        A dict with the keys `mask`, `resets`, `start` and `end`.
    """
    return {"mask": inputs.mask, "resets": inputs.resets, "start": params.start, "end": params.end}


def constrained(params: LayerParams, constraints: Constraints | None) -> LayerParams:
    """Applies transition constraints to the weights of a linear-chain layer.

    Args:
        params: The weights of the layer. Any units beyond `constraints.labels` are padding, and are forbidden.
        constraints: The allowed transitions. With None, `params` is returned unchanged.

    Returns:
        The weights, with minus infinity for the forbidden entries of `transitions`, `start` and `end`.
    """
    return _scores.apply_constraints(JAX_BACKEND, params, constraints)


def _pool_frames(layer: LayerSpec, inputs: Inputs, masked_features: list[Array]) -> Inputs:
    """Averages the dense inputs of a pooled layer, and any statistics, over the frames of each row."""
    feature_sums = [features.sum(-2) for features in masked_features]
    if layer.statistics and inputs.dense is not None:
        observations = zero_masked_frames(JAX_BACKEND, inputs.dense, inputs.live)
        lower_outputs = masked_features[1:] if layer.observations else masked_features
        for lower_output in lower_outputs:
            posterior_feature_products = jnp.einsum(
                "...tu,...td->...ud", lower_output, observations, precision=lax.Precision.HIGHEST
            )
            feature_sums.append(posterior_feature_products.reshape(*posterior_feature_products.shape[:-2], -1))
    frame_counts = inputs.live.sum(-1, keepdims=True)
    weights = None if inputs.weights is None else jnp.where(inputs.live, inputs.weights, 0).max(-1, keepdims=True)
    feature_means = jnp.concatenate(feature_sums, -1) / jnp.maximum(frame_counts, 1)
    return Inputs(dense=feature_means[..., None, :], mask=frame_counts > 0, weights=weights)
