"""The product of sparse features with a weight matrix, and the derivatives of that product."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from dscrf_jax.batching import ceil_div, segment_offsets
from dscrf_jax.model._inputs import AttributeIndex, BatchOverflow, Inputs

_WeightMatrix = Float[Array, "attributes units"]
_SlotIds = Int[Array, "*frames slots"]
_SlotValues = Float[Array, "*frames slots"] | None
_FrameScores = Float[Array, "*frames units"]

_MAX_SLOTS_PER_PASS = 16


def by_attribute(inputs: Inputs, attributes: int) -> Inputs:
    """Adds an inverted index, which lists the frames at which each sparse attribute occurs.

    With the index, the gradient of the sparse weights is a sparse matrix product instead of a scatter. Building it is
    worthwhile if the batch is used many times. This function runs on the host and cannot be traced.

    Args:
        inputs: A batch with `ids`.
        attributes: The number of attributes. Only layers whose sparse weights have this many rows use the index.

    Returns:
        `inputs` with `transposed` set. The result cannot be sliced or vmapped, and supports only reverse-mode
        differentiation.
    """
    import scipy.sparse

    ids = np.asarray(inputs.ids)
    is_present = (ids >= 0) & (ids < attributes) & np.asarray(inputs.live)[..., None]
    dtype = jnp.result_type(float)
    feature_values = (
        np.ones(is_present.sum(), dtype) if inputs.values is None else np.asarray(inputs.values, dtype)[is_present]
    )
    frame_offsets = segment_offsets(is_present.sum(-1).ravel())
    matrix_shape = (len(frame_offsets) - 1, attributes)
    feature_matrix = scipy.sparse.csr_array(
        (feature_values, ids[is_present], frame_offsets), shape=matrix_shape
    ).tocsc()
    attribute_index = AttributeIndex(
        feature_matrix.data, feature_matrix.indices.astype(np.int32), feature_matrix.indptr.astype(np.int32)
    )
    return inputs.replace(transposed=attribute_index)


def compute_sparse_scores(weights: _WeightMatrix, inputs: Inputs) -> _FrameScores:
    """Computes `sum_slot values[slot] * weights[ids[slot]]` at each frame. An id that is out of range adds 0."""
    slot_values = inputs.values
    if slot_values is not None:
        slot_values = jnp.where(inputs.live[..., None], slot_values, 0).astype(weights.dtype)
    attribute_index = inputs.transposed
    if attribute_index is not None and len(attribute_index.starts) == len(weights) + 1:
        scores = _multiply_with_index(weights, inputs.ids, slot_values, attribute_index)
    else:
        scores = _multiply_without_index(weights, inputs.ids, slot_values)
    if inputs.overflow is None:
        return scores
    return _add_overflow_scores(scores, weights, inputs.overflow, inputs.live)


def _add_overflow_scores(
    scores: _FrameScores, weights: _WeightMatrix, overflow: BatchOverflow, mask: Bool[Array, "*frames"]
) -> _FrameScores:
    """Adds the scores of the features that did not fit in the slots."""
    overflow.check_shape(mask.size)
    overflow_values = jnp.where(mask.ravel().at[overflow.frames].get(mode="clip"), overflow.values, 0)
    entry_scores = _gather_scaled_rows(jnp.asarray(weights), jnp.asarray(overflow.ids), overflow_values)
    frame_scores = scores.reshape(mask.size, -1)
    frame_scores = frame_scores.at[overflow.frames].add(entry_scores, mode="drop", indices_are_sorted=True)
    return frame_scores.reshape(scores.shape)


def _gather_scaled_rows(
    weights: _WeightMatrix, ids: Int[Array, "*entries"], values: Float[Array, "*entries"] | None
) -> Float[Array, "*entries units"]:
    """Computes `values * weights[ids]`, with zeros for an id that is out of range."""
    weight_rows = weights.at[ids].get(mode="clip", wrap_negative_indices=False)
    is_in_range = (ids >= 0) & (ids < len(weights))
    return weight_rows * jnp.where(is_in_range, 1 if values is None else values, 0)[..., None].astype(weights.dtype)


def _sum_scaled_rows(weights: _WeightMatrix, ids: _SlotIds, values: _SlotValues) -> _FrameScores:
    """Sums the scaled weight rows over the slots.

    XLA fuses one gather per slot into a single kernel, whereas it would store the result of one gather of all slots and
    read it again. It fuses the gathers only if their sum is stored, which a loop of at least two passes enforces.
    """
    frames_shape = ids.shape[:-1]
    frame_count = math.prod(frames_shape)
    slot_count = ids.shape[-1]
    unit_count = weights.shape[1]
    slot_arrays = jax.tree.map(lambda array: array.reshape(frame_count, slot_count), (ids, values))
    pass_count = max(2, ceil_div(slot_count, _MAX_SLOTS_PER_PASS))
    slots_per_pass = ceil_div(slot_count, pass_count)

    def add_slot_scores(pass_index: Array, scores: Array) -> Array:
        start_slot = jnp.minimum(pass_index * slots_per_pass, slot_count - slots_per_pass)
        pass_ids, pass_values = jax.tree.map(
            lambda array: lax.dynamic_slice_in_dim(array, start_slot, slots_per_pass, 1), slot_arrays
        )
        # The last pass can overlap the preceding one, so it skips the slots that have been added already.
        is_new_slot = start_slot + jnp.arange(slots_per_pass) >= pass_index * slots_per_pass
        pass_ids = jnp.where(is_new_slot, pass_ids, -1)
        for slot in range(slots_per_pass):
            scores += _gather_scaled_rows(weights, pass_ids[:, slot], None if values is None else pass_values[:, slot])
        return scores

    scores = lax.fori_loop(0, pass_count, add_slot_scores, jnp.zeros((frame_count, unit_count), weights.dtype))
    return scores.reshape(*frames_shape, unit_count)


_multiply_without_index = jax.custom_jvp(_sum_scaled_rows)


@_multiply_without_index.defjvp
def _compute_product_jvp(
    primals: tuple[Array, Array, Array | None], tangents: tuple[Array, Array, Array | None]
) -> tuple[Array, Array]:
    weights, ids, values = primals
    weights_tangent, _, values_tangent = tangents
    # One gather of all slots transposes to one scatter. A gather per slot would need a matrix of zeros for each slot.
    slot_tangents = _gather_scaled_rows(weights_tangent, ids, values)
    if values is not None:
        slot_tangents += _gather_scaled_rows(weights, ids, values_tangent)
    return _multiply_without_index(weights, ids, values), slot_tangents.sum(-2)


@jax.custom_vjp
def _multiply_with_index(
    weights: _WeightMatrix, ids: _SlotIds, values: _SlotValues, index: AttributeIndex
) -> _FrameScores:
    """Computes `_sum_scaled_rows`, whose gradient for `weights` is then a product with the inverted index."""
    return _sum_scaled_rows(weights, ids, values)


def _multiply_with_index_forward(
    weights: _WeightMatrix, ids: _SlotIds, values: _SlotValues, index: AttributeIndex
) -> tuple[_FrameScores, AttributeIndex]:
    return _sum_scaled_rows(weights, ids, values), index


def _multiply_with_index_backward(
    index: AttributeIndex, scores_cotangent: _FrameScores
) -> tuple[_WeightMatrix, None, None, None]:
    from jax.experimental import sparse

    frame_cotangents = scores_cotangent.reshape(-1, scores_cotangent.shape[-1])
    csr_arrays = (jnp.asarray(index.values), jnp.asarray(index.frames), jnp.asarray(index.starts))
    attribute_frame_matrix = sparse.BCSR(csr_arrays, shape=(jnp.size(index.starts) - 1, len(frame_cotangents)))
    return attribute_frame_matrix @ frame_cotangents, None, None, None


_multiply_with_index.defvjp(_multiply_with_index_forward, _multiply_with_index_backward)
