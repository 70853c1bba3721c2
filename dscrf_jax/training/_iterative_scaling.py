"""Generalized iterative scaling (GIS). With latent components it is Heigold's hidden GIS.

Features are shifted and scaled into [0, 1], which the bias and the weights absorb. If no example's features then sum to
more than `F`, a bound on the objective separates into one term per weight, whose step `d` solves

    observed count - expected count * exp(F d) = the derivative of the penalty after the step
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, Int

from dscrf_jax import criteria, optim
from dscrf_jax.model import LogLinear
from dscrf_jax.training._checks import check_non_negative
from dscrf_jax.training._discriminative import ExampleBlocks

# Without this bound, the weight of a feature that never occurs with a class would go to minus infinity in one step.
_MAX_LOG_COUNT_RATIO = 30.0
_MIN_FEATURE_COUNT = 1e-300


def iterative_scaling(
    start: LogLinear,
    features: Float[ArrayLike, "examples terms"],
    labels: Int[ArrayLike, " examples"],
    *,
    c2: float = 0.0,
    weights: Float[ArrayLike, " examples"] | None = None,
    rounds: optim.Rounds = optim.Rounds(),
    callbacks: Sequence[optim.Callback] = (),
) -> tuple[LogLinear, optim.Result]:
    """Minimizes the MMI criterion plus `c2 sum w^2` by generalized iterative scaling.

    GIS needs no step size and never increases the objective.

    Reference: Darroch and Ratcliff (1972), "Generalized iterative scaling for log-linear models".

    Args:
        start: The initial model.
        features: The feature vector of each example.
        labels: The class of each example.
        c2: The L2 penalty. The bias has none.
        weights: The weight of each example. None means 1.
        rounds: The stopping criteria.
        callbacks: Functions that receive each new history row.

    Returns:
        The trained model and the `Result`.

    Raises:
        InputError: `c2` or a label is out of range, or the arrays have different numbers of rows.
    """
    check_non_negative(c2=c2)
    features = np.asarray(features)
    feature_minima = features.min(0)
    feature_ranges = np.ptp(features, axis=0)
    feature_ranges = np.where(feature_ranges > 0, feature_ranges, 1)
    scaled_features = (features - feature_minima) / feature_ranges
    max_feature_sum = 1 + float(scaled_features.sum(1).max())  # The bias feature is 1.
    example_blocks = ExampleBlocks(LogLinear.of_features, start, scaled_features, labels, weights)

    start = jax.tree.map(lambda array: np.asarray(array, float), start)
    weight_scales = feature_ranges[:, None, None].astype(float)
    l2_coefficients = dataclasses.replace(start, bias=np.zeros(()), weights=c2 / weight_scales**2)
    update_weights = functools.partial(_update_weights, max_feature_sum)

    def run_gis_step(model: LogLinear) -> tuple[float, LogLinear]:
        label_loss, negated_observed_counts = example_blocks.compute_loss_and_gradient(
            criteria.maximum_likelihood, model
        )
        log_normalizer, expected_counts = example_blocks.compute_loss_and_gradient(_compute_log_normalizer, model)
        objective = label_loss + log_normalizer + (l2_coefficients.weights * model.weights**2).sum()
        next_model = jax.tree.map(update_weights, model, negated_observed_counts, expected_counts, l2_coefficients)
        return float(objective), next_model

    scaled_initial_model = start.replace(
        bias=start.bias + np.tensordot(feature_minima, start.weights, 1), weights=start.weights * weight_scales
    )
    scaled_model, result = optim.iterate(run_gis_step, scaled_initial_model, rounds, "GIS", callbacks=callbacks)
    model_weights = scaled_model.weights / weight_scales
    bias = scaled_model.bias - np.tensordot(feature_minima, model_weights, 1)
    return scaled_model.replace(bias=bias, weights=model_weights), result


def _compute_log_normalizer(scores: criteria.Scores, _labels: criteria.Labels) -> criteria.Losses:
    return jax.nn.logsumexp(scores, -1)


def _update_weights(
    max_feature_sum: float,
    weights: np.ndarray,
    negated_observed_counts: np.ndarray,
    expected_counts: np.ndarray,
    c2: np.ndarray,
) -> np.ndarray:
    """Applies one GIS step. With a penalty, the step's equation is solved by the Wright omega function."""
    from scipy.special import wrightomega

    target_counts = np.maximum(-negated_observed_counts, _MIN_FEATURE_COUNT)
    expected_counts = np.maximum(expected_counts, _MIN_FEATURE_COUNT)
    if c2.any():
        count_scale = max_feature_sum / (2 * c2)
        omega_argument = np.log(count_scale * expected_counts) + count_scale * target_counts - max_feature_sum * weights
        target_counts = np.maximum(wrightomega(omega_argument) / count_scale, _MIN_FEATURE_COUNT)
    log_count_ratios = np.clip(
        np.log(target_counts) - np.log(expected_counts), -_MAX_LOG_COUNT_RATIO, _MAX_LOG_COUNT_RATIO
    )
    return weights + log_count_ratios / max_feature_sum
