"""Softmax regression on a feature matrix, with its L2 penalty chosen by cross-validation.

The model is a single layer without transitions, and its likelihood is `model.frame_log_likelihood`, as in `layerwise`.
This solver fits many weightings of the same rows as one L-BFGS problem, so cross-validation compiles once.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from dscrf_jax import jit, model, optim
from dscrf_jax.batching import devices
from dscrf_jax.model import Inputs, LayerParams

_CANDIDATE_L2_PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)
_FOLD_COUNT = 4
_CROSS_VALIDATION_DELTA = 1e-3


def fit_softmax_regressions(
    features: Float[np.ndarray, "rows width"],
    labels: Int[np.ndarray, " rows"],
    class_count: int,
    row_weights: Float[np.ndarray, "fits rows"],
    c2: Float[np.ndarray, " fits"],
    *,
    delta: float = 1e-5,
    mesh: Mesh | None = None,
    callbacks: Sequence[optim.Callback] = (),
) -> tuple[Float[np.ndarray, "fits width classes"], optim.Result]:
    """Minimizes `c2[i] sum w_i^2 - sum_n row_weights[i, n] log softmax(x_n w_i)[y_n]` for each fit `i`.

    The preconditioner is diagonal, so the features should be uncorrelated. A bias is a constant feature.

    Args:
        features: The feature matrix, which all fits share.
        labels: The class of each row.
        class_count: The number of classes.
        row_weights: The weight of each row in each fit.
        c2: The L2 penalty of each fit.
        delta: The relative decrease of the summed objective at which L-BFGS stops.
        mesh: The devices over which the rows are sharded.
        callbacks: Functions that receive each new history row.

    Returns:
        The coefficients of each fit, and the `Result` of the joint problem.
    """
    curvatures = 2 * c2[:, None] + np.minimum(c2[:, None] ** 0.5, 0.1) * np.square(features).sum(0)
    variable_scales = (curvatures[..., None] + 1e-6) ** -0.5
    initial_variables = np.zeros((len(c2), features.shape[1], class_count), jnp.result_type(float))
    replicate_on_mesh = functools.partial(devices.replicate, mesh=mesh)
    evaluate_objective = functools.partial(
        _evaluate_objective, mesh, *replicate_on_mesh((variable_scales, features, labels, row_weights, c2))
    )
    variables, result = optim.minimize_evaluated(
        evaluate_objective,
        initial_variables,
        settings=optim.Lbfgs(delta=delta),
        place=replicate_on_mesh,
        callbacks=callbacks,
    )
    return (np.asarray(variables) * variable_scales).astype(initial_variables.dtype), result


def select_penalty(
    features: Float[np.ndarray, "rows width"],
    labels: Int[np.ndarray, " rows"],
    class_count: int,
    row_weights: Float[np.ndarray, " rows"],
    groups: Int[np.ndarray, " rows"],
    *,
    seed: int | None,
    mesh: Mesh | None,
) -> float:
    """Chooses the L2 penalty with the highest held-out likelihood in stratified, grouped cross-validation.

    Args:
        features: The feature matrix, with a mean squared row norm of about 1.
        labels: The class of each row.
        class_count: The number of classes.
        row_weights: The weight of each row.
        groups: The group of each row. A group is held out as a whole.
        seed: The seed that assigns groups to folds.
        mesh: The devices over which the rows are sharded.

    Returns:
        One of the powers of ten from 1e-4 to 1.
    """
    distinct_groups, first_row_by_group, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    fold_count = min(_FOLD_COUNT, len(distinct_groups))
    # Groups are assigned round-robin in order of label, so that each fold gets its share of every class.
    group_order = np.lexsort((np.random.default_rng(seed).random(len(distinct_groups)), labels[first_row_by_group]))
    fold_by_row = (np.argsort(group_order) % fold_count)[group_indices]

    # There is one fit for each penalty and fold.
    is_training_row = np.tile(fold_by_row != np.arange(fold_count)[:, None], (len(_CANDIDATE_L2_PENALTIES), 1))
    c2_by_fit = np.repeat(_CANDIDATE_L2_PENALTIES, fold_count)
    coefficients, _ = fit_softmax_regressions(
        features,
        labels,
        class_count,
        is_training_row * row_weights,
        c2_by_fit,
        delta=_CROSS_VALIDATION_DELTA,
        mesh=mesh,
    )
    # A class that is missing from a fold's training rows carries no information about the penalty.
    is_scored = ~is_training_row & np.array([np.isin(labels, labels[train_mask]) for train_mask in is_training_row])
    log_likelihoods = np.asarray(_compute_log_likelihoods(coefficients, features, labels, is_scored * row_weights))
    return _CANDIDATE_L2_PENALTIES[int(log_likelihoods.reshape(-1, fold_count).sum(1).argmax())]


@functools.partial(jit.stored_jit, static_argnums=0)
def _evaluate_objective(
    mesh: Mesh | None,
    variable_scales: Array,
    features: Array,
    labels: Array,
    row_weights: Array,
    c2: Array,
    variables: Array,
) -> tuple[Array, Array]:
    def compute_objective(variables: Array) -> Array:
        coefficients = variables * variable_scales
        sharded_features, sharded_labels = devices.constrain_row_sharding((features, labels), mesh)
        log_likelihoods = _compute_log_likelihoods(coefficients, sharded_features, sharded_labels, row_weights)
        return (c2 * jnp.square(coefficients).sum((1, 2)) - log_likelihoods).sum()

    return devices.constrain_replicated(jax.value_and_grad(compute_objective)(variables), mesh)


@jit.stored_jit
def _compute_log_likelihoods(
    coefficients: Array, features: Array, labels: Array, row_weights: Array
) -> Float[Array, " fits"]:
    class_scores = jnp.einsum("nd,fdc->fnc", features, coefficients, precision=jax.lax.Precision.HIGHEST)
    return model.frame_log_likelihood(
        LayerParams(), Inputs(mask=row_weights > 0, weights=row_weights), class_scores, labels
    )
