"""The typical feature value and sequence weight of each variable.

The constants of the AdaGrad epoch and of the Fisher estimate suit features of value 1 in sequences of weight 1. An
occurrence with value `v` and weight `w` has `w v` times that gradient, and `w v^2` times that curvature.
"""

from typing import NamedTuple

import numpy as np

from dscrf_jax.model import Inputs
from dscrf_jax.training._layer_fit.feature_counts import FeatureCounts, list_sparse_entries
from dscrf_jax.training._layer_fit.sparse_blocks import CsrPattern

_FRAMES_PER_CHUNK = 2**15  # It bounds the temporary arrays.


class Magnitudes(NamedTuple):
    """Positive factors, keyed like `WeightArrays`. Each is an array with an entry per variable, or a scalar.

    Attributes:
        feature_values: The root mean square of the feature's values.
        sequence_weights: The mean weight of the sequences in which the feature occurs.
    """

    feature_values: dict[str, np.ndarray]
    sequence_weights: dict[str, np.ndarray]


def compute_magnitudes(
    inputs: Inputs, feature_counts: FeatureCounts, pattern: CsrPattern, scales: dict[str, np.ndarray], penalty: float
) -> Magnitudes:
    """Computes the magnitudes for a chain on sparse features.

    Args:
        inputs: The training data.
        feature_counts: Its statistics.
        pattern: The trained cells of the sparse table.
        scales: The diagonal map from variables to weights, which gives the shapes.
        penalty: The positive penalty of a weight of 1. It limits the weights of features with small values.

    Returns:
        The magnitudes.
    """
    sparse_scales = scales["sparse"]

    def expand_to_variables(attribute_values: np.ndarray) -> np.ndarray:
        values = np.repeat(attribute_values.astype(sparse_scales.dtype), np.diff(pattern.row_offsets))
        return np.pad(values, (0, len(sparse_scales) - len(values)), constant_values=1)

    feature_values = dict.fromkeys(scales, np.ones((), sparse_scales.dtype))
    sequence_weights = feature_values.copy()
    mean_weight = compute_mean_sequence_weight(inputs)
    if inputs.weights is not None:
        attribute_weights = _compute_attribute_weights(inputs, feature_counts.occurrences["sparse"])
        sequence_weights = dict.fromkeys(scales, np.asarray(mean_weight, sparse_scales.dtype))
        sequence_weights["sparse"] = expand_to_variables(
            np.where(attribute_weights > 0, attribute_weights, mean_weight)
        )
    mean_squared_values = feature_counts.compute_mean_squared_values()
    if mean_squared_values is not None:
        min_value = min(1, np.sqrt(penalty / mean_weight))
        feature_values["sparse"] = expand_to_variables(np.maximum(np.sqrt(mean_squared_values), min_value))
    return Magnitudes(feature_values, sequence_weights)


def compute_mean_sequence_weight(inputs: Inputs) -> float:
    """Returns the mean sequence weight of the unmasked frames, or 1 if there is no positive weight."""
    if inputs.weights is None:
        return 1.0
    return float(np.asarray(inputs.weights)[np.asarray(inputs.mask)].mean(dtype=float)) or 1.0


def _compute_attribute_weights(inputs: Inputs, occurrences: np.ndarray) -> np.ndarray:
    """Returns the mean sequence weight of each attribute's frames."""
    frame_indices = np.flatnonzero(np.asarray(inputs.mask))
    frame_weights = np.asarray(inputs.weights, float).ravel()[frame_indices]
    weight_sums = np.zeros(len(occurrences))
    for start in range(0, len(frame_indices), _FRAMES_PER_CHUNK):
        entries = list_sparse_entries(inputs, frame_indices[start : start + _FRAMES_PER_CHUNK], len(occurrences))
        np.add.at(weight_sums, entries.ids, frame_weights[start + entries.frames])
    return weight_sums / np.maximum(1, occurrences)
