"""The variables in which L-BFGS fits one layer: only the trained weights, scaled to similar curvature.

This is a linear change of variables. It changes neither the objective nor its minimum, and it saves iterations.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from dscrf_jax._pytree import PyTreeNode
from dscrf_jax.model import LayerParams, StackSpec
from dscrf_jax.training._layer_fit.feature_counts import FeatureCounts
from dscrf_jax.training._layer_fit.sparse_blocks import CsrPattern

# The assumed curvatures are far below the Hessian's diagonal, and were tuned on iteration counts. Features overlap, so
# many directions have only the penalty's curvature, and full diagonal scaling would slow convergence along those.
_SPARSE_COUNT_EXPONENT = 0.35  # An indicator that occurs n times has the curvature n ** _SPARSE_COUNT_EXPONENT / 2.
_CURVATURE_PER_TRANSITION = 2e-3
_DENSE_CURVATURE = 2e-3  # Per unit of a feature's sum of squares.
_DENSE_CURVATURE_WITH_SPARSE = 1e-4

# With only dense features, each label is whitened separately, and curvatures near the true ones work best. A frame
# contributes the first factor to its own label, and the second to all labels together.
_OWN_LABEL_CURVATURE = 0.1
_SHARED_LABEL_CURVATURE = 0.02
_TRANSITION_CURVATURE_WITH_LABEL_WHITENING = 0.02

_MAX_WHITENED_WIDTH = 2048
_MAX_PER_LABEL_WHITENING_SIZE = 2**22
_DIAGONAL_JITTER = 1e-7  # Relative. It keeps the matrix positive definite when large features duplicate each other.

WeightArrays = dict[str, Array]
"""A layer's trained weights, or their variables, keyed by the fields of `LayerParams`.

Sparse tables are flat vectors in the order of their `CsrPattern`, and the bias is the last row of `"dense"`. The
vectors and the label axes are padded with zeros.
"""


class Preconditioner(PyTreeNode):
    """A linear map from the optimizer's variables to a layer's weights.

    Attributes:
        scales: The factor of each variable, keyed like `WeightArrays`. A factor of 0 holds a weight at zero.
        whitening: Decorrelates the dense features and the bias: one matrix, or one per label.
        centering: 1 to make each dense feature's weights sum to zero over the labels, and otherwise 0. Only the
            penalty depends on that sum, so it is zero at an L2 optimum. Per-label whitening would make it drift.
    """

    scales: dict[str, np.ndarray]
    whitening: Float[ArrayLike, "#labels width width"] | None
    centering: Float[ArrayLike, ""]

    def to_weights(self, variables: WeightArrays) -> WeightArrays:
        """Maps variables to weights."""
        weights = {name: self.scales[name] * values for name, values in variables.items()}
        if self.whitening is not None:
            dense_weights = jnp.einsum(
                "kij,jk->ik", self.whitening, weights["dense"], precision=jax.lax.Precision.HIGHEST
            )
            weights["dense"] = dense_weights - self.centering * dense_weights.mean(1, keepdims=True)
        return weights

    def pad_to(self, shape_by_field: dict[str, tuple[int, ...]]) -> "Preconditioner":
        """Appends variables whose weights stay at zero. Labels cannot be padded if each has its own whitening."""
        return self.replace(
            scales={name: _pad_to_shape(scale, shape_by_field[name]) for name, scale in self.scales.items()}
        )

    def to_variables(self, params: LayerParams | None, patterns: dict[str, CsrPattern]) -> dict[str, np.ndarray]:
        """Maps the trained weights of `params` to variables. None gives zeros."""
        if params is None:
            return jax.tree.map(np.zeros_like, self.scales)
        weights = jax.device_get(vars(params))
        if "dense" in self.scales:
            dense_weights = np.vstack([rows for rows in (weights["dense"], weights["bias"]) if rows is not None])
            if self.whitening is not None:
                inverse_whitening = np.linalg.inv(np.asarray(self.whitening, float))
                dense_weights = (inverse_whitening @ dense_weights.T[..., None])[..., 0].T
            weights["dense"] = dense_weights
        for table_name, pattern in patterns.items():
            weights[table_name] = weights[table_name][pattern.to_coordinates()]
        return {
            name: (_pad_to_shape(weights[name], scale.shape) / np.where(scale > 0, scale, np.inf)).astype(scale.dtype)
            for name, scale in self.scales.items()
        }


def build_preconditioner(
    spec: StackSpec,
    layer_index: int,
    feature_counts: FeatureCounts,
    trained_masks: dict[str, np.ndarray],
    patterns: dict[str, CsrPattern],
    c2: float,
    dense_c2_offsets: np.ndarray | None,
    whiten: bool,
) -> Preconditioner:
    """Builds the preconditioner of a layer from its assumed curvatures.

    Args:
        spec: The stack.
        layer_index: The layer.
        feature_counts: The statistics of its training data. A sparse table's counts have only the cells in `patterns`.
        trained_masks: The weights to train, from `Support.of_layer`, also reduced to those cells.
        patterns: The sparse weights that have a variable. In a cross-fitting fold, some of them are not trained.
        c2: The L2 penalty.
        dense_c2_offsets: What is added to `c2` for each row of the dense weights, if anything.
        whiten: Whether to decorrelate the dense features. An L1 penalty needs a diagonal preconditioner.

    Returns:
        The preconditioner, as NumPy arrays.
    """
    layer = spec.layers[layer_index]
    ridge_term = 2 * c2 + 1e-2
    scales_by_field = {
        table_name: _compute_sparse_scales(table_name, pattern, feature_counts, trained_masks[table_name], ridge_term)
        for table_name, pattern in patterns.items()
    }

    whitening_matrices = None
    uses_per_label_matrices = False
    if feature_counts.dense_sample is not None or layer.bias:
        design_matrix = _build_design_matrix(feature_counts, layer.bias)
        feature_count = design_matrix.shape[1]
        dense_ridge_term = ridge_term if dense_c2_offsets is None else ridge_term + 2 * dense_c2_offsets
        has_only_dense_features = not patterns and feature_counts.dense_sample is not None
        uses_per_label_matrices = (
            has_only_dense_features and spec.labels * feature_count**2 <= _MAX_PER_LABEL_WHITENING_SIZE
        )
        dense_curvature = _DENSE_CURVATURE_WITH_SPARSE if "sparse" in patterns else _DENSE_CURVATURE
        can_whiten = feature_counts.dense_sample is not None and feature_count <= _MAX_WHITENED_WIDTH
        if whiten and can_whiten:
            if uses_per_label_matrices:
                curvatures = _compute_per_label_curvatures(
                    design_matrix, feature_counts.dense_sample_labels, spec.labels
                )
            else:
                curvatures = dense_curvature * (design_matrix.T @ design_matrix)[None]
            whitening_matrices = _compute_whitening(curvatures, dense_ridge_term)
            feature_scales = np.ones(feature_count)
        else:
            feature_scales = (dense_ridge_term + dense_curvature * np.square(design_matrix).sum(0)) ** -0.5
            # The identity has the shape of whitening, so it shares compiled code.
            if can_whiten:
                whitening_matrices = np.tile(
                    np.eye(feature_count), (spec.labels if uses_per_label_matrices else 1, 1, 1)
                )
        scales_by_field["dense"] = np.repeat(feature_scales[:, None], spec.labels, 1)

    is_whitened_per_label = uses_per_label_matrices and whiten
    if layer.chain:
        curvature_per_transition = (
            _TRANSITION_CURVATURE_WITH_LABEL_WHITENING if is_whitened_per_label else _CURVATURE_PER_TRANSITION
        )
        for field_name in ("transitions", "start", "end") if layer.bias else ("transitions",):
            scales_by_field[field_name] = (
                trained_masks.get(field_name, 1)
                * (ridge_term + 1 + curvature_per_transition * feature_counts.counts[field_name]) ** -0.5
            )
    to_float_array = functools.partial(np.asarray, dtype=jnp.result_type(float))
    return jax.tree.map(to_float_array, Preconditioner(scales_by_field, whitening_matrices, is_whitened_per_label))


def _pad_to_shape(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.pad(array, [(0, padded_size - size) for size, padded_size in zip(array.shape, shape, strict=True)])


def _compute_sparse_scales(
    table_name: str, pattern: CsrPattern, feature_counts: FeatureCounts, is_trained: np.ndarray, ridge_term: float
) -> np.ndarray:
    row_indices, _ = pattern.to_coordinates()
    pair_counts = np.maximum(feature_counts.counts[table_name], 0.1, dtype=np.float32)
    curvatures = pair_counts**_SPARSE_COUNT_EXPONENT / 2
    mean_squared_values = feature_counts.compute_mean_squared_values()
    if table_name == "sparse" and mean_squared_values is not None:
        curvatures = curvatures * mean_squared_values[row_indices]
    return is_trained * (ridge_term + curvatures) ** -0.5


def _build_design_matrix(feature_counts: FeatureCounts, has_bias: bool) -> np.ndarray:
    """Returns the dense sample with a bias column, scaled so that its Gram matrix estimates that of all frames."""
    dense_sample = np.zeros((1, 0)) if feature_counts.dense_sample is None else feature_counts.dense_sample
    design_matrix = np.concatenate([dense_sample, np.ones((len(dense_sample), int(has_bias)))], 1, dtype=float)
    design_matrix *= (feature_counts.frame_count / max(1, len(design_matrix))) ** 0.5
    return design_matrix


def _compute_per_label_curvatures(design_matrix: np.ndarray, labels: np.ndarray, label_count: int) -> np.ndarray:
    """Returns the assumed Hessian of each label's dense weights, of shape `(labels, width, width)`."""
    features_by_label = (design_matrix[labels == label] for label in range(label_count))
    gram_matrices = np.stack([rows.T @ rows for rows in features_by_label])
    return _OWN_LABEL_CURVATURE * gram_matrices + _SHARED_LABEL_CURVATURE / label_count * (
        design_matrix.T @ design_matrix
    )


def _compute_whitening(curvatures: np.ndarray, ridge_term: float | np.ndarray) -> np.ndarray:
    """Returns matrices `B` for which `B' (curvature + ridge I) B` is the identity."""
    identity = np.eye(curvatures.shape[-1])
    curvatures = curvatures * (1 + _DIAGONAL_JITTER * identity) + ridge_term * identity
    return np.linalg.inv(np.linalg.cholesky(curvatures)).swapaxes(1, 2)
