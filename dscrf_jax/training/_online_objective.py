"""The final objective of the perceptron and of passive-aggressive updates, whose epochs compute no likelihood.

It is computed with NumPy, since compiling a program for this single pass takes several times as long as the pass.
"""

from typing import Any

import numpy as np
from jaxtyping import Int

from dscrf_jax import batching
from dscrf_jax.features import Frames
from dscrf_jax.model import Inputs, LayerParams, NumpyLayerParams, StackSpec
from dscrf_jax.prediction import NumpyInference, choose_frames_per_batch
from dscrf_jax.training._layer_fit.feature_counts import find_sequence_starts


def compute_negative_log_likelihood(
    spec: StackSpec, params: LayerParams, inputs: Inputs, labels: Int[np.ndarray, "batch time"]
) -> float:
    """Returns the weighted sum over the sequences. `params` and `inputs` hold NumPy arrays, and `inputs` has a mask."""
    inference = NumpyInference(spec, [NumpyLayerParams(**vars(params))])
    mask = np.asarray(inputs.mask)
    rows_per_block = batching.ceil_div(choose_frames_per_batch(spec), mask.shape[1])

    def compute_block_loss(first_row: int) -> float:
        cell_indices = first_row * mask.shape[1] + np.flatnonzero(mask[first_row : first_row + rows_per_block])
        start_indices = np.flatnonzero(find_sequence_starts(inputs, cell_indices))
        frames = _take_frames(inputs, cell_indices, np.diff(start_indices, append=len(cell_indices)))
        is_label = labels.take(cell_indices)[:, None] == np.arange(spec.labels)
        losses = -np.array(inference.compute_log_probabilities(frames, is_label))
        weights = (
            np.ones(len(losses)) if inputs.weights is None else np.take(inputs.weights, cell_indices[start_indices])
        )
        return float(weights[weights > 0] @ losses[weights > 0])

    return sum(batching.map_threads(compute_block_loss, range(0, len(mask), rows_per_block)))


def _take_frames(
    inputs: Inputs, cell_indices: Int[np.ndarray, " frames"], lengths: Int[np.ndarray, " sequences"]
) -> Frames:
    """Returns the features of some cells of the flattened inputs."""
    fields: dict[str, Any] = {
        name: array.reshape(-1, array.shape[-1])[cell_indices]
        for name in ("dense", "ids", "values", "move_ids")
        if (array := getattr(inputs, name)) is not None
    }
    overflow = None if inputs.overflow is None else inputs.overflow.to_entries().take_frames(cell_indices)
    return Frames(lengths, overflow=overflow, **fields)
