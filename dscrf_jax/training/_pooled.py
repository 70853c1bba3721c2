"""Training a pooled top layer: softmax regression or least squares on normalized per-sequence features."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float, Int

from dscrf_jax import batching, jit, model, optim
from dscrf_jax.errors import DataWarning, InputError, warn
from dscrf_jax.features import Frames, find_corrupt_rows
from dscrf_jax.model import Inputs, LayerParams, Params, StackSpec
from dscrf_jax.serialization.checkpoint import check_same_run
from dscrf_jax.training._checks import check_non_negative
from dscrf_jax.training._least_squares import LabeledFolds, fit_least_squares
from dscrf_jax.training._softmax_regression import fit_softmax_regressions, select_penalty

Matrix = Float[np.ndarray, "_ _"]

_FRAMES_PER_BATCH = 16_384
_MAX_PCA_RANK = 3000
# The rows have a mean squared norm of 1, so the bias is penalized about as much as the weights.
_BIAS_FEATURE_VALUE = 1.0


def fit_pooled(
    spec: StackSpec,
    features: Float[np.ndarray, "sequences width"],
    labels: Int[np.ndarray, " sequences"],
    *,
    c2: float | None = None,
    groups: Int[np.ndarray, " sequences"] | None = None,
    weights: Float[np.ndarray, " sequences"] | None = None,
    seed: int | None = 0,
    mesh: Mesh | None = None,
    callbacks: Sequence[optim.Callback] = (),
) -> tuple[LayerParams, optim.Result]:
    """Trains the top layer of a pooled stack by softmax regression.

    The L2 penalty applies to normalized features. As in a GMM supervector, each state's statistics are centered on the
    state's mean and divided by the square root of its occupation. The rows are then scaled to a mean squared norm of 1.
    A sequence whose features are far outliers is excluded, with a `DataWarning`.

    Args:
        spec: A stack whose top layer is pooled.
        features: The dense inputs of that layer for each sequence, from `model.layer_inputs`.
        labels: The class of each sequence.
        c2: The L2 penalty. None selects the one with the highest held-out likelihood in four folds.
        groups: The group of each sequence, such as its speaker. A group is held out as a whole.
        weights: The weight of each sequence. None means 1.
        seed: The seed that assigns groups to folds.
        mesh: The devices over which the sequences are sharded.
        callbacks: Functions that receive each new history row of the final fit.

    Returns:
        The top layer's weights, which apply to the features as given, and the `Result`.

    Raises:
        InputError: `c2` is negative or not finite.
    """
    check_non_negative(c2=c2 or 0)
    check_same_run((features, labels, c2, groups, weights, seed), mesh)
    has_bias = spec.layers[-1].bias
    weights = np.ones(len(labels)) if weights is None else weights
    features, weights = _exclude_corrupt_sequences(features, weights)

    normalizer, normalized_features = fit_normalizer(spec, features)
    principal_components, to_feature_weights = _rotate_to_principal_axes(normalized_features)
    design_matrix = np.pad(
        principal_components, ((0, 0), (0, 1)), constant_values=_BIAS_FEATURE_VALUE if has_bias else 0.0
    )

    if c2 is None and len(labels) == 1:
        c2 = 1.0
    elif c2 is None:
        if groups is None or len(set(groups)) == 1:
            groups = np.arange(len(labels))
        c2 = select_penalty(design_matrix, labels, spec.labels, weights, groups, seed=seed, mesh=mesh)
    [coefficients], result = fit_softmax_regressions(
        design_matrix, labels, spec.labels, weights[None], np.array([c2]), mesh=mesh, callbacks=callbacks
    )

    bias = _BIAS_FEATURE_VALUE * coefficients[-1] if has_bias else None
    return normalizer.to_layer_params(to_feature_weights(coefficients[:-1]), bias), result


def fit_pooled_least_squares(
    spec: StackSpec,
    features: Float[np.ndarray, "sequences width"],
    targets: LabeledFolds,
    *,
    groups: Int[np.ndarray, " sequences"],
    seed: int,
    mesh: Mesh | None,
) -> tuple[LayerParams, optim.Result]:
    """Does the same as `fit_pooled` by cross-validated, calibrated least squares. The top layer must have a bias.

    Every process of `mesh` solves the whole problem on its host. If excluding outliers leaves no split in `targets`, it
    calls `fit_pooled` with `groups`, `seed` and `mesh`.
    """
    check_same_run((features, *targets, groups, seed), mesh)
    features, weights = _exclude_corrupt_sequences(features, targets.weights)
    targets = targets._replace(weights=weights)
    if not targets.list_splits():
        return fit_pooled(spec, features, targets.labels, groups=groups, weights=weights, seed=seed, mesh=mesh)
    normalizer, normalized_features = fit_normalizer(spec, features, smooths_occupations=True)
    normalized_weights, bias, result = fit_least_squares(normalized_features, targets)
    return normalizer.to_layer_params(normalized_weights, bias), result


def pool_features(spec: StackSpec, hidden_params: Params, frames: Frames) -> Float[np.ndarray, "sequences width"]:
    """Computes the input of a pooled top layer for every sequence, in batches of sequences of similar length.

    Args:
        spec: A stack whose top layer is pooled.
        hidden_params: The weights of the layers below the top.
        frames: The sequences.

    Returns:
        The `features` of `fit_pooled`.
    """
    features_by_sequence: dict[int, np.ndarray] = {}
    for sequence_indices, lanes in batching.batch_by_length(frames.lengths, _FRAMES_PER_BATCH):
        batch_features = np.asarray(pool_batch(spec, hidden_params, Inputs.packed(frames, lanes)))
        # The batch may end in padding rows, which `zip` drops.
        features_by_sequence.update(zip(sequence_indices.tolist(), batch_features, strict=False))
    return np.concatenate([features_by_sequence[index] for index in range(len(frames.lengths))])


@functools.partial(jit.stored_jit, static_argnums=0)
def pool_batch(spec: StackSpec, hidden_params: Params, inputs: Inputs) -> Float[jax.Array, "rows 1 width"] | None:
    """Computes the input of a pooled top layer for a batch with one sequence per row."""
    hidden_outputs = model.activations(spec, hidden_params, inputs).outputs
    return model.layer_inputs(spec.layers[-1], inputs, hidden_outputs).dense


def _exclude_corrupt_sequences(
    features: Matrix, weights: Float[np.ndarray, " sequences"]
) -> tuple[Matrix, Float[np.ndarray, " sequences"]]:
    """Replaces each row with a far outlying norm, which would dominate the normalization, by the mean with weight 0."""
    is_corrupt = find_corrupt_rows(features)
    if not is_corrupt.any():
        return features, weights
    warning_message = "its pooled features are outliers, so it is left out of training"
    warn(InputError(warning_message, sequence_index=int(is_corrupt.argmax())), DataWarning)
    return np.where(is_corrupt[:, None], features[~is_corrupt].mean(0), features), weights * ~is_corrupt


class SupervectorNormalizer(NamedTuple):
    """An affine map of pooled features, whose columns are observations, posteriors and state statistics.

    Attributes:
        posteriors_start: The index of the first posterior column.
        state_means: The mean frame of each state. Times the state's posterior, it is subtracted from its statistics.
        column_scales: The factor that is then applied to each column.
        column_offsets: The value that is finally subtracted from each column.
    """

    posteriors_start: int
    state_means: Float[np.ndarray, "units dim"]
    column_scales: Float[np.ndarray, " width"]
    column_offsets: Float[np.ndarray, " width"]

    def to_layer_params(self, normalized_weights: Matrix, bias: Float[np.ndarray, " classes"] | None) -> LayerParams:
        """Converts weights for the normalized features to weights for the original ones."""
        weights = normalized_weights * self.column_scales[:, None]
        _, posterior_weights, statistic_weights = np.split(
            weights, [self.posteriors_start, self.posteriors_start + len(self.state_means)]
        )
        statistic_weights = statistic_weights.reshape(*self.state_means.shape, weights.shape[1])
        posterior_weights -= np.einsum("ud,udc->uc", self.state_means, statistic_weights)  # A view of `weights`.
        layer_bias = None if bias is None else jax.device_put(bias - self.column_offsets @ normalized_weights)
        return LayerParams(dense=jax.device_put(weights), bias=layer_bias)


def fit_normalizer(
    spec: StackSpec, features: Matrix, smooths_occupations: bool = False
) -> tuple[SupervectorNormalizer, Matrix]:
    """Returns the normalization that `fit_pooled` describes, and the normalized features.

    With `smooths_occupations`, the mean occupation is added to each state's, so that rare states are not amplified.
    """
    top_layer = spec.layers[-1]
    feature_means = features.mean(0)
    is_log_unit = np.array([spec.layers[index].log for index in spec.below(-1) for _ in range(spec.units(index))], bool)
    posteriors_start = spec.dense_dim * top_layer.observations
    statistics_start = posteriors_start + len(is_log_unit)
    statistic_dim = spec.dense_dim * top_layer.statistics
    state_occupations = np.where(is_log_unit, 1, feature_means[posteriors_start:statistics_start] + 1e-4)
    mean_statistics = feature_means[statistics_start:].reshape(len(is_log_unit), statistic_dim)
    state_means = mean_statistics * (~is_log_unit / state_occupations)[:, None]
    state_scales = (state_occupations + (state_occupations.mean() if smooths_occupations else 0)) ** -0.5
    column_scales = np.concatenate(
        [np.ones(posteriors_start), state_scales, state_scales.repeat(statistic_dim)], dtype=features.dtype
    )

    normalized_features = np.array(features)
    for row in normalized_features:  # Row by row, there is no temporary array of the size of `features`.
        row[statistics_start:] -= (row[posteriors_start:statistics_start, None] * state_means).ravel()
    normalized_features *= column_scales
    column_offsets = normalized_features.mean(0) * top_layer.bias
    normalized_features -= column_offsets
    rms_norm = float(np.sqrt(np.vecdot(normalized_features, normalized_features).mean())) or 1.0
    normalized_features /= rms_norm
    normalizer = SupervectorNormalizer(
        posteriors_start, state_means, column_scales / rms_norm, column_offsets / rms_norm
    )
    return normalizer, normalized_features


def _rotate_to_principal_axes(features: Matrix) -> tuple[Matrix, Callable[[Matrix], Matrix]]:
    """Returns the principal components (at most one per row), and the map from their weights to the features' weights.

    The rotation does not change an L2 penalty. It is skipped if the eigendecomposition would be too large.
    """
    row_count, feature_count = features.shape
    if min(row_count, feature_count) > _MAX_PCA_RANK:
        return features, lambda weights: weights
    if feature_count <= row_count:
        _, principal_axes = np.linalg.eigh(features.T @ features)
        return features @ principal_axes, lambda weights: principal_axes @ weights
    eigenvalues, left_singular_vectors = np.linalg.eigh(features @ features.T)
    is_nonzero_eigenvalue = eigenvalues > 1e-6 * eigenvalues[-1]
    singular_values = np.sqrt(np.where(is_nonzero_eigenvalue, eigenvalues, 1))
    principal_components = left_singular_vectors * singular_values * is_nonzero_eigenvalue
    return (
        principal_components,
        lambda weights: features.T @ ((left_singular_vectors / singular_values * is_nonzero_eigenvalue) @ weights),
    )
