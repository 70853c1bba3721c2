"""A least-squares classifier on wide features: kernel ridge regression to one-hot labels, and a calibrated softmax.

With far more features than rows it is at least as accurate as softmax regression. It runs on the host from one Gram
matrix, so cross-validation is cheap and compiles nothing.
"""

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from dscrf_jax import optim

MAX_LEAST_SQUARES_ROWS = 6000  # The time grows with the cube of the number of rows.

_CANDIDATE_PENALTIES = (0.03, 0.2, 1.0, 5.0)
_MIN_ROW_NORM = 0.1
_LOG_SCORE_SCALE_BOUNDS = (0.0, 6.0)
_INITIAL_LOG_SCORE_SCALE = 2.0
_MAX_BALANCED_LOG_RATIO = 0.1
_OFFSET_DEVIATION_PER_LOG_RATIO = 0.25


class LabeledFolds(NamedTuple):
    """The targets of the rows, and their cross-validation folds.

    Attributes:
        labels: The class index of each row.
        class_count: The number of classes.
        weights: The weight of each row.
        folds: The fold index of each row.
    """

    labels: Int[np.ndarray, " rows"]
    class_count: int
    weights: Float[np.ndarray, " rows"]
    folds: Int[np.ndarray, " rows"]

    def list_splits(self) -> list[tuple[Bool[np.ndarray, " rows"], Bool[np.ndarray, " rows"]]]:
        """Returns the training and the scored rows of each fold. A row is scored only if its class is trained on."""
        splits = []
        for fold in np.unique(self.folds):
            is_training = (self.folds != fold) & (self.weights > 0)
            is_scored = (self.folds == fold) & (self.weights > 0) & np.isin(self.labels, self.labels[is_training])
            if is_scored.any():
                splits.append((is_training, is_scored))
        return splits


class ValidatedSetting(NamedTuple):
    """Hyperparameters, with their cross-validated loss.

    Attributes:
        penalty: The L2 penalty.
        normalizes_rows: Whether each training row is divided by its norm, so that noisy rows count less. Rows are
            not divided in calibration or in prediction.
        score_scale: The inverse temperature that converts the regression's outputs to logits.
        class_bias: The value that is then added to each class's logit.
        result: The minimization of the held-out log loss over `score_scale` and `class_bias`.
        losses: The held-out Brier score of each row, or NaN if it is not scored. Unlike the log loss it is bounded, so
            a few confident errors cannot decide a comparison.
        mean_loss: Their weighted mean.
    """

    penalty: float
    normalizes_rows: bool
    score_scale: float
    class_bias: Float[np.ndarray, " classes"]
    result: optim.Result
    losses: Float[np.ndarray, " rows"]
    mean_loss: float


def fit_least_squares(
    features: Float[np.ndarray, "rows width"], targets: LabeledFolds
) -> tuple[Float[np.ndarray, "width classes"], Float[np.ndarray, " classes"], optim.Result]:
    """Returns the weights and the bias of calibrated logits. The rows must have a mean squared norm of about 1."""
    gram_matrix = compute_gram_matrix(features)
    setting = cross_validate(gram_matrix, targets)
    is_training = targets.weights > 0
    dual_weights = np.zeros((len(features), targets.class_count), features.dtype)
    dual_weights[is_training] = setting.score_scale * _solve_dual(
        gram_matrix, targets, is_training, setting.penalty, setting.normalizes_rows
    )
    bias = dual_weights.sum(0) + setting.class_bias.astype(features.dtype)
    return features.T @ dual_weights, bias, setting.result


def compute_gram_matrix(features: Float[np.ndarray, "rows width"]) -> Float[np.ndarray, "rows rows"]:
    """Returns the inner products of the rows, with a constant feature of 1 for the bias."""
    return features @ features.T + 1


def cross_validate(gram_matrix: Float[np.ndarray, "rows rows"], targets: LabeledFolds) -> ValidatedSetting:
    """Returns the setting with the lowest held-out Brier score. `targets` must have at least one split."""
    from scipy.special import softmax

    splits = targets.list_splits()
    scored_rows = np.concatenate([np.flatnonzero(is_scored) for _, is_scored in splits])
    one_hot_labels = targets.labels[scored_rows, None] == np.arange(targets.class_count)
    weights = targets.weights[scored_rows]
    settings = []
    for penalty, normalizes_rows in itertools.product(_CANDIDATE_PENALTIES, (False, True)):
        fold_scores = [
            gram_matrix[is_scored][:, is_training]
            @ _solve_dual(gram_matrix, targets, is_training, penalty, normalizes_rows)
            for is_training, is_scored in splits
        ]
        scores = np.concatenate(fold_scores, dtype=float)
        score_scale, class_bias, result = _calibrate_scores(scores, one_hot_labels, weights)
        losses = np.full(len(gram_matrix), np.nan)
        losses[scored_rows] = np.square(softmax(score_scale * scores + class_bias, 1) - one_hot_labels).sum(1)
        mean_loss = float(np.average(losses[scored_rows], weights=weights))
        settings.append(ValidatedSetting(penalty, normalizes_rows, score_scale, class_bias, result, losses, mean_loss))
    return min(settings, key=lambda setting: setting.mean_loss)


def _solve_dual(
    gram_matrix: Float[np.ndarray, "rows rows"],
    targets: LabeledFolds,
    is_training: Bool[np.ndarray, " rows"],
    penalty: float,
    normalizes_rows: bool,
) -> Float[np.ndarray, "training_rows classes"]:
    """Minimizes `sum_n weight_n |y_n - x_n w / norm_n|^2 + penalty |w|^2`, and returns `a` such that `w = X' a`."""
    from scipy.linalg import cho_factor, cho_solve

    system_matrix = gram_matrix[is_training][:, is_training]
    row_norms = np.ones(len(system_matrix))
    if normalizes_rows:
        row_norms = np.sqrt(np.maximum(system_matrix.diagonal() - 1, _MIN_ROW_NORM**2))
    weights = targets.weights[is_training] / targets.weights[is_training].mean()
    # The lower bound keeps the matrix positive definite despite the rounding errors of float32.
    min_ridge = np.finfo(system_matrix.dtype).eps * system_matrix.trace()
    system_matrix[np.diag_indices_from(system_matrix)] += np.clip(penalty * row_norms**2 / weights, min_ridge, 1e12)
    centered_labels = (targets.labels[is_training, None] == np.arange(targets.class_count)) - 1 / targets.class_count
    right_hand_sides = (row_norms[:, None] * centered_labels).astype(system_matrix.dtype)
    return cho_solve(cho_factor(system_matrix, overwrite_a=True, check_finite=False), right_hand_sides)


def _calibrate_scores(
    scores: Float[np.ndarray, "rows classes"],
    one_hot_labels: Bool[np.ndarray, "rows classes"],
    weights: Float[np.ndarray, " rows"],
) -> tuple[float, Float[np.ndarray, " classes"], optim.Result]:
    """Finds the factor of held-out scores, and the bias of each class, with the lowest penalized log loss.

    The logits are `scale * (scores + offsets)`. Label smoothing keeps the scale finite if there are no errors.
    """
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    row_count, class_count = scores.shape
    smoothing = 1 / (row_count + 1)
    smoothed_labels = (1 - smoothing) * one_hot_labels + smoothing / class_count
    row_weights = (weights / weights.sum())[:, None]
    offset_basis = _build_offset_basis(one_hot_labels, weights)
    evaluated_losses = []

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scale, coefficients = np.exp(parameters[0]), parameters[1:]
        logits = scale * (scores + offset_basis @ coefficients)
        log_posteriors = log_softmax(logits, 1)
        penalty = coefficients @ coefficients / (2 * row_count)
        evaluated_losses.append(penalty - (row_weights * smoothed_labels * log_posteriors).sum())
        logit_gradient = row_weights * (np.exp(log_posteriors) - smoothed_labels)
        coefficient_gradient = scale * logit_gradient.sum(0) @ offset_basis + coefficients / row_count
        return evaluated_losses[-1], np.r_[(logit_gradient * logits).sum(), coefficient_gradient]

    solution = minimize(
        compute_loss_and_gradient,
        np.r_[_INITIAL_LOG_SCORE_SCALE, np.zeros(class_count)],
        jac=True,
        method="L-BFGS-B",
        bounds=[_LOG_SCORE_SCALE_BOUNDS, *[(None, None)] * class_count],
    )
    history: list[optim.HistoryRow] = [
        {"iteration": iteration, "objective": loss}
        for iteration, loss in enumerate(np.minimum.accumulate(evaluated_losses).tolist(), 1)
    ]
    result = optim.Result(float(solution.fun), len(history), "converged", history=tuple(history))
    score_scale = float(np.exp(solution.x[0]))
    return score_scale, score_scale * offset_basis @ solution.x[1:], result


def _build_offset_basis(
    one_hot_labels: Bool[np.ndarray, "rows classes"], weights: Float[np.ndarray, " rows"]
) -> Float[np.ndarray, "classes classes"]:
    """Returns the matrix that maps coefficients with a standard normal prior to the offsets of the class scores.

    Ridge regression on wide features favors frequent classes and almost ignores weights, so the prior deviation of an
    offset grows with the class's imbalance in row count and in mean weight. Balanced classes get no offset: theirs
    would only fit the few groups that each fold holds out. A class without rows gets 0, the mean of the other offsets.
    """
    row_counts = one_hot_labels.sum(0)
    has_rows = row_counts > 0
    log_sizes = np.log([row_counts[has_rows], (weights @ one_hot_labels)[has_rows] / row_counts[has_rows]])
    log_ratios = np.abs(log_sizes - np.median(log_sizes, 1, keepdims=True)).sum(0)
    deviations = _OFFSET_DEVIATION_PER_LOG_RATIO * np.maximum(log_ratios - _MAX_BALANCED_LOG_RATIO, 0)
    basis = np.zeros((len(row_counts), len(row_counts)))
    basis[np.ix_(has_rows, has_rows)] = np.diag(deviations) - deviations / len(deviations)
    return basis
