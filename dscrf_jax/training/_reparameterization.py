"""The coordinates in which the optimizer of `finetune_pooled` sees the weights. They do not change the model."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from dscrf_jax.features import Frames, Scaling
from dscrf_jax.model import LayerParams, Params, StackSpec

# Each further degree of a feature's spline has this fraction of the previous degree's step size.
_SPLINE_DEGREE_DECAY = 0.4
_SPLINE_VARIANCE_FLOOR = 1e-4  # One combination of the splines is nearly constant, and must not be amplified.
_MAX_COVARIANCE_FRAMES = 20_000


class Reparameterization(NamedTuple):
    """An invertible linear map from the optimizer's variables to the weights.

    Attributes:
        mean: The mean of each input of the top layer.
        scale: The variables of the top layer are its weights for the inputs `(input - mean) * scale`.
        basis: The variables of the first hidden layer are its weights for `observations @ basis`. None is the identity.
    """

    mean: Float[Array | np.ndarray, " width"]
    scale: Float[Array | np.ndarray, " width"]
    basis: Float[Array | np.ndarray, "dim dim"] | None

    def to_weights(self, variables: Params) -> Params:
        """Applies the map."""
        *lower_layers, top = variables
        assert top.dense is not None
        dense = self.scale[:, None] * top.dense
        top = top.replace(dense=dense, bias=None if top.bias is None else top.bias - self.mean @ dense)
        if self.basis is not None:
            lower_layers[0] = _multiply_observation_weights(self.basis, lower_layers[0])
        return (*lower_layers, top)

    def to_variables(self, weights: Params) -> Params:
        """Inverts `to_weights`."""
        *lower_layers, top = weights
        assert top.dense is not None
        bias = None if top.bias is None else top.bias + self.mean @ top.dense
        if self.basis is not None:
            lower_layers[0] = _multiply_observation_weights(np.linalg.inv(self.basis), lower_layers[0])
        return (*lower_layers, top.replace(dense=top.dense / self.scale[:, None], bias=bias))


def fit_reparameterization(
    spec: StackSpec, pooled_mean: np.ndarray, frames: Frames, scaling: Scaling | None
) -> Reparameterization:
    """Scales the top layer's inputs to order 1, and orders any spline features by their degree."""
    top_layer = spec.layers[-1]
    # A mean posterior is about `1 / states`, so unscaled, the top layer would learn far more slowly than the others.
    unit_scales = np.repeat(
        [1 if spec.layers[index].log else spec.units(index) // spec.layers[index].groups for index in spec.below(-1)],
        [spec.units(index) for index in spec.below(-1)],
    )
    # A state's statistic is a sum of zero-mean terms, so it shrinks only with the root of the number of states.
    statistic_scales = np.repeat(np.sqrt(unit_scales), spec.dense_dim * top_layer.statistics)
    scale = np.concatenate([np.ones(spec.dense_dim * top_layer.observations), unit_scales, statistic_scales])
    basis = None
    if len(spec.layers) > 1 and scaling is not None and scaling.expanded and scaling.degree == 1:
        assert frames.dense is not None
        sample_frames = frames.dense[:: 1 + len(frames.dense) // _MAX_COVARIANCE_FRAMES]
        basis = _compute_spline_basis(scaling, sample_frames).astype(pooled_mean.dtype)
    return Reparameterization(pooled_mean, scale.astype(pooled_mean.dtype), basis)


def _compute_spline_basis(scaling: Scaling, frames: Float[np.ndarray, "frames dim"]) -> Float[np.ndarray, "dim dim"]:
    """Maps each feature's splines to uncorrelated functions of rising degree and falling variance.

    The first is the feature itself, and the second a quadratic. Steps and weight decay in this basis favor smooth
    functions, which generalize better than the local bumps of single splines.
    """
    knot_count = scaling.knots
    basis = np.eye(frames.shape[1])
    knot_powers = np.vander(np.linspace(-1, 1, knot_count), increasing=True)
    for start in range(frames.shape[1] - knot_count * len(scaling.expanded), frames.shape[1], knot_count):
        columns = slice(start, start + knot_count)
        polynomials, _ = np.linalg.qr(np.array(scaling.scale[columns])[:, None] * knot_powers)
        covariance = np.cov(frames[:, columns] @ polynomials, rowvar=False, bias=True)
        cholesky_factor = np.linalg.cholesky(covariance + _SPLINE_VARIANCE_FLOOR * np.eye(knot_count))
        degree_scales = _SPLINE_DEGREE_DECAY ** np.minimum(np.arange(knot_count), 3)
        basis[columns, columns] = polynomials @ np.linalg.inv(cholesky_factor).T * degree_scales
    return basis


def _multiply_observation_weights(matrix: Array | np.ndarray, layer: LayerParams) -> LayerParams:
    """Multiplies the weights of each frame of the first layer's window by `matrix`."""
    assert layer.dense is not None
    weights_by_offset = layer.dense.reshape(-1, len(matrix), layer.dense.shape[1])
    return layer.replace(dense=(matrix @ weights_by_offset).reshape(layer.dense.shape))
