"""One epoch of AdaGrad, which brings L-BFGS's starting point as close to the minimum as dozens of its iterations.

Reference: Duchi, Hazan and Singer (2011), "Adaptive subgradient methods for online learning and stochastic
optimization".
"""

import numpy as np

from dscrf_jax.training._layer_fit.magnitudes import Magnitudes
from dscrf_jax.training._layer_fit.objective import LayerObjective

_MAX_STEP_COUNT = 64  # A step updates every weight, so a larger corpus gets larger steps.
_LEARNING_RATE = 0.4
_INITIAL_SQUARED_GRADIENT = 4.0


def run_adagrad_epoch(
    objective: LayerObjective, scales: dict[str, np.ndarray], magnitudes: Magnitudes, c1: float
) -> dict[str, np.ndarray]:
    """Runs one epoch from zero weights, on the programs that L-BFGS uses.

    Args:
        objective: The objective, whose batches are visited in a fixed random order.
        scales: The diagonal map from variables to weights.
        magnitudes: The typical feature value and sequence weight of each variable.
        c1: The L1 penalty, which is applied by soft thresholding.

    Returns:
        The variables. They are zeros if the epoch did not lower the objective of all the data.
    """
    zero_variables = {name: np.zeros_like(scale) for name, scale in scales.items()}
    variables = {name: np.zeros_like(scale) for name, scale in scales.items()}
    # In these units, each variable is the weight of a feature of magnitude 1.
    units = {name: np.where(scale > 0, scale * magnitudes.feature_values[name], 1) for name, scale in scales.items()}
    learning_rates = {name: _LEARNING_RATE / unit for name, unit in units.items()}
    squared_gradient_sums = {
        name: _INITIAL_SQUARED_GRADIENT * np.square(unit * magnitudes.sequence_weights[name])
        for name, unit in units.items()
    }

    batch_order = np.random.default_rng(0).permutation(objective.batch_count)
    batch_groups = np.array_split(batch_order, min(len(batch_order), _MAX_STEP_COUNT))
    for batch_indices in batch_groups:
        data_fraction = len(batch_indices) / len(batch_order)
        value, gradients = objective.evaluate_batches(variables, batch_indices.tolist())
        if not np.isfinite(float(value)):
            return zero_variables
        for name, gradient in gradients.items():
            squared_gradient_sums[name] += np.square(np.asarray(gradient))
            step_sizes = learning_rates[name] / np.sqrt(squared_gradient_sums[name])
            variables[name] = variables[name] - step_sizes * np.asarray(gradient)
            if c1:
                thresholds = c1 * data_fraction * scales[name] * step_sizes
                variables[name] -= np.clip(variables[name], -thresholds, thresholds)
    final_value, zero_value = (
        float(objective.evaluate_batches(point, range(objective.batch_count))[0])
        for point in (variables, zero_variables)
    )
    l1_penalty = c1 * sum(np.abs(scale * variables[name]).sum() for name, scale in scales.items())
    return variables if final_value + l1_penalty < zero_value else zero_variables
