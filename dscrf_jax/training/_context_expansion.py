"""Computes the context of the dense observations once, before training."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from dscrf_jax import batching, jit, limits, model
from dscrf_jax.features import Frames
from dscrf_jax.model import Inputs, LayerSpec

_FRAMES_PER_BATCH = 65_536

_compute_layer_inputs = jit.quick_jit(model.layer_inputs, static_argnums=0)


def expand_observations(frames: Frames, layer: LayerSpec) -> Frames:
    """Replaces the dense features by the window and the scales that `layer` reads of them.

    A layer without context then has the same weights as `layer`. Training can split the sequences into short segments,
    and each frame still has the context of its whole sequence.
    """
    if frames.dense is None or not (layer.window or layer.scales):
        return frames
    dense_frames = Frames(frames.lengths, frames.dense)
    context_layer = LayerSpec(window=layer.window, scales=layer.scales)
    frame_count, width = len(frames.dense), frames.dense.shape[1] * layer.context_size
    dtype = jnp.result_type(float)
    limits.check_memory(
        2 * frame_count * width * dtype.itemsize,  # Packing makes a copy.
        f"the context of {frame_count:,} frames",
        "use less data, or pass layers",
    )
    expanded_dense = np.empty((frame_count, width), dtype)
    for lanes in batching.pack(frames.lengths).batches(_FRAMES_PER_BATCH):
        expanded_inputs = _compute_layer_inputs(context_layer, Inputs.packed(dense_frames, lanes), [])
        lanes.scatter(np.asarray(expanded_inputs.dense), expanded_dense)
    return dataclasses.replace(frames, dense=expanded_dense)
