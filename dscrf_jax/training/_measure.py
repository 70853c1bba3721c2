"""The loss and the label errors of a stack on labeled data."""

import functools
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from dscrf_jax import batching, jit, model
from dscrf_jax.batching import devices
from dscrf_jax.model import Inputs, Params, StackSpec
from dscrf_jax.training._padding import pad_rows_to_bucket
from dscrf_jax.validation import check_choice

type Decoding = Literal["viterbi", "posterior"]

_FRAMES_PER_BATCH = 8192


def measure(
    spec: StackSpec,
    params: Params,
    inputs: Inputs,
    labels: ArrayLike,
    mesh: Mesh | None = None,
    decode: Decoding = "viterbi",
) -> Float[np.ndarray, "2 batch"]:
    """Computes each row's negative log-likelihood and number of wrong labels, in batches of bounded size.

    Args:
        spec: The stack.
        params: Its weights.
        inputs: The observations, with leading axes `(batch, time)`.
        labels: Integer labels, or boolean candidates of shape `(batch, time, labels)`. Any candidate is correct.
        mesh: The devices over which each batch is sharded.
        decode: Whether errors are counted on the Viterbi path, or on the most probable label of each frame.

    Returns:
        An array of shape `(2, batch)`: the negative log-likelihoods, and the error counts, which omit a tagger's
        sequences of weight 0.
    """
    check_choice("decode", decode, ("viterbi", "posterior"))
    row_count = len(inputs.live)
    if mesh is None:
        inputs, labels = pad_rows_to_bucket(inputs, labels)
    padded_row_count, row_length = inputs.live.shape
    batch_size = max(1, min(padded_row_count, _FRAMES_PER_BATCH // row_length))
    # The last batch is filled with repeated rows, which the slice removes.
    row_indices_by_batch = np.resize(
        np.arange(padded_row_count), (batching.ceil_div(padded_row_count, batch_size), batch_size)
    )
    return np.asarray(_measure_batches(spec, mesh, decode, params, inputs, labels, row_indices_by_batch))[:, :row_count]


def find_errors(predictions: Int[Array, "*frames"], labels: Array) -> Bool[Array, "*frames"]:
    """Returns where a prediction is neither -1 nor the label, or with partial labels one of the candidates."""
    if labels.dtype == bool:
        return (predictions >= 0) & ~jnp.take_along_axis(labels, predictions[..., None], -1)[..., 0]
    return (predictions >= 0) & (predictions != labels)


@functools.partial(jit.quick_jit, static_argnums=(0, 1, 2))
def _measure_batches(
    spec: StackSpec,
    mesh: Mesh | None,
    decode: Decoding,
    params: Params,
    inputs: Inputs,
    labels: Array,
    row_indices_by_batch: Array,
) -> Array:
    def measure_batch(row_indices: Array) -> Array:
        batch_inputs, batch_labels = devices.constrain_row_sharding(
            (inputs.take_rows(row_indices), labels[row_indices]), mesh
        )
        if decode == "viterbi" or spec.pooled:
            predictions = model.decode(spec, params, batch_inputs)
        else:
            predictions = jnp.where(batch_inputs.live, model.posteriors(spec, params, batch_inputs)[-1].argmax(-1), -1)
        if batch_inputs.weights is not None and not spec.pooled:
            predictions = jnp.where(batch_inputs.weights > 0, predictions, -1)
        error_counts = find_errors(predictions, batch_labels).reshape(len(row_indices), -1).sum(-1)
        return jnp.stack([-model.log_likelihood(spec, params, batch_inputs, batch_labels), error_counts], -1)

    return devices.constrain_replicated(lax.map(measure_batch, row_indices_by_batch).reshape(-1, 2).T, mesh)
