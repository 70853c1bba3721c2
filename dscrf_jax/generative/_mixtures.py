"""Gaussian mixtures: their densities, and the sufficient statistics for EM.

The internal functions take frames as `(dim, frames)`, which is faster. A "unit" is any leading index of a component,
such as `(class, component)`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from dscrf_jax._pytree import PyTreeNode
from dscrf_jax.errors import InputError

_MATMUL_PRECISION = jax.lax.Precision.HIGHEST


class Mixtures(PyTreeNode):
    """One Gaussian mixture per class or HMM state, as a pytree of NumPy or JAX arrays.

    A single Gaussian is a mixture with one component.

    Attributes:
        log_weights: The log mixture weights. An unused component has `-inf`.
        means: The component means.
        covariances: The variances of diagonal covariances, or full covariance matrices.
    """

    log_weights: Float[Any, "classes components"]
    means: Float[Any, "classes components dim"]
    covariances: Float[Any, "classes components dim"] | Float[Any, "classes components dim dim"]

    @property
    def full(self) -> bool:
        """Whether the covariances are full matrices instead of diagonals."""
        return self.covariances.ndim > self.means.ndim

    @property
    def variances(self) -> Float[Any, "classes components dim"]:
        """The diagonal of each covariance."""
        return self.covariances.diagonal(0, -2, -1) if self.full else self.covariances

    def scores(self, frames: Float[ArrayLike, "*batch dim"]) -> Float[Array, "*batch classes"]:
        """Computes the log density of each frame under each class's mixture.

        Args:
            frames: Feature vectors, with any leading axes.

        Returns:
            `log p(frame | class) = logsumexp_k (log_weights[k] + log N(frame; means[k], covariances[k]))`.

        Raises:
            InputError: The frames have another dimension than the means.

        Examples:
            >>> standard_normal = Mixtures(np.zeros((1, 1)), np.zeros((1, 1, 1)), np.ones((1, 1, 1)))
            >>> round(float(np.exp(standard_normal.scores(np.zeros(1)))[0]), 4)
            0.3989
        """
        if isinstance(frames, np.ndarray) and isinstance(self.means, np.ndarray):
            return _score_frames(*subtract_center(self, frames))
        return _score_frames(self, frames)

    def shares(
        self, frames: Float[Array, "frames dim"], classes: Int[Array, " frames"]
    ) -> Float[Array, "frames components"]:
        """Computes the responsibilities of the components of each frame's own class.

        Args:
            frames: Feature vectors.
            classes: The class index of each frame.

        Returns:
            `p(component | frame, class)`.
        """
        factors = factorize_mixtures(self)

        def compute_frame_responsibilities(frame: Array, class_index: Array) -> Array:
            _, responsibilities = compute_responsibilities(select_class(factors, class_index), frame[:, None])
            return responsibilities[:, 0]

        return jax.vmap(compute_frame_responsibilities)(frames, classes)

    def own_scores(
        self, runs: Float[Array, "runs frames dim"], classes: Int[Array, " runs"]
    ) -> Float[Array, "runs frames"]:
        """Computes the log density of each frame under its own class only, which is cheaper than `scores`.

        Args:
            runs: Rows of frames that each have one class, as `batching.by_class` lays them out.
            classes: The class index of each row.

        Returns:
            `log p(frame | class)`.
        """
        factors = factorize_mixtures(self)

        def score_run(frames: Array, class_index: Array) -> Array:
            log_likelihoods, _ = compute_responsibilities(select_class(factors, class_index), frames.T)
            return log_likelihoods

        return jax.vmap(score_run)(runs, classes)

    def mapped(self, scale: np.typing.ArrayLike, shift: np.typing.ArrayLike) -> "Mixtures":
        """Applies an elementwise affine map to the distributions.

        Args:
            scale: A number, or one per feature.
            shift: A number, or one per feature.

        Returns:
            The distributions of `scale * frame + shift`.
        """
        scale = np.broadcast_to(scale, self.means.shape[-1:])
        covariance_scale = np.outer(scale, scale) if self.full else scale**2
        return self.replace(means=self.means * scale + shift, covariances=self.covariances * covariance_scale)


class GaussianFactors(NamedTuple):
    """Mixtures prepared for scoring: a component scores `log_normalizer - |precision_root (frame - mean)|^2 / 2`."""

    log_normalizers: Float[Array, "*units"]
    means: Float[Array, "*units dim"]
    precision_roots: Float[Array, "*units dim"] | Float[Array, "*units dim dim"]


class SufficientStatistics(NamedTuple):
    """The frames' count, sum, and sum of squares or outer products, weighted by each component's responsibility."""

    counts: Float[Any, "*units"]
    sums: Float[Any, "*units dim"]
    squares: Float[Any, "*units dim"] | Float[Any, "*units dim dim"]


def subtract_center(mixtures: Mixtures, frames: np.ndarray) -> tuple[Mixtures, np.ndarray]:
    """Shifts both in float64, which changes no density. In float32 a large offset would round the frames away."""
    means = np.asarray(mixtures.means, float)
    _check_frame_shape(mixtures, frames.shape)
    center = means.mean((0, 1))
    return mixtures.replace(means=means - center), frames - center


def factorize_mixtures(mixtures: Mixtures) -> GaussianFactors:
    dim = mixtures.means.shape[-1]
    if mixtures.full:
        cholesky_factors = jnp.linalg.cholesky(mixtures.covariances)
        identity = jnp.broadcast_to(jnp.eye(dim), cholesky_factors.shape)
        precision_roots = jax.scipy.linalg.solve_triangular(cholesky_factors, identity, lower=True)
        root_diagonals = precision_roots.diagonal(0, -2, -1)
    else:
        precision_roots = root_diagonals = jax.lax.rsqrt(mixtures.covariances)
    log_determinants = jnp.log(root_diagonals).sum(-1)
    log_normalizers = mixtures.log_weights + log_determinants - dim / 2 * np.log(2 * np.pi).item()
    return GaussianFactors(log_normalizers, mixtures.means, precision_roots)


def select_class(factors: GaussianFactors, class_index: Array) -> GaussianFactors:
    return jax.tree.map(lambda array: array[class_index], factors)


def compute_responsibilities(
    factors: GaussianFactors, frames: Float[Array, "dim frames"]
) -> tuple[Float[Array, "*classes frames"], Float[Array, "*classes components frames"]]:
    """Returns `log p(frame | class)` and `p(component | frame, class)`."""
    joint_scores = jax.lax.optimization_barrier(_score_components(factors, frames))
    max_scores = jax.lax.stop_gradient(joint_scores.max(-2, keepdims=True))
    unnormalized_weights = jax.lax.optimization_barrier(jnp.exp(joint_scores - max_scores))
    weight_sums = unnormalized_weights.sum(-2, keepdims=True)
    return (max_scores + jnp.log(weight_sums))[..., 0, :], unnormalized_weights / weight_sums


def accumulate_statistics(
    responsibilities: Float[Array, "*units frames"], frames: Float[Array, "dim frames"], has_full_covariance: bool
) -> SufficientStatistics:
    responsibilities = jax.lax.optimization_barrier(responsibilities)
    weighted_sums = jnp.inner(responsibilities, frames, precision=_MATMUL_PRECISION)
    second_moment_operands = (
        (responsibilities[..., None, :] * frames, frames) if has_full_covariance else (responsibilities, frames**2)
    )
    occupancies = responsibilities.sum(-1)
    weighted_squares = jnp.inner(*jax.lax.optimization_barrier(second_moment_operands), precision=_MATMUL_PRECISION)
    return SufficientStatistics(occupancies, weighted_sums, weighted_squares)


def _score_components(factors: GaussianFactors, frames: Float[Array, "dim frames"]) -> Float[Array, "*units frames"]:
    """Returns `log p(component, frame | class)`."""
    log_normalizers, means, precision_roots = factors
    # The squares are expanded into matrix products, whose terms would cancel far from the origin.
    center = jax.lax.stop_gradient(means.reshape(-1, len(frames)).mean(0))
    frames = frames - center[:, None]
    means = means - center
    if precision_roots.ndim > means.ndim:
        whitened_frames = jnp.tensordot(precision_roots, frames, 1, precision=_MATMUL_PRECISION)
        residuals = whitened_frames - (precision_roots * means[..., None, :]).sum(-1, keepdims=True)
        return log_normalizers[..., None] - jax.lax.optimization_barrier(jnp.square(residuals)).sum(-2) / 2
    coefficients = jnp.concatenate([means * precision_roots**2, -(precision_roots**2) / 2], -1)
    constant_terms = log_normalizers - jnp.square(means * precision_roots).sum(-1) / 2
    monomials = jnp.concatenate([frames, frames**2])
    return jnp.tensordot(coefficients, monomials, 1, precision=_MATMUL_PRECISION) + constant_terms[..., None]


@jax.jit
def _score_frames(mixtures: Mixtures, frames: Array) -> Array:
    _check_frame_shape(mixtures, frames.shape)
    log_likelihoods, _ = compute_responsibilities(factorize_mixtures(mixtures), frames.reshape(-1, frames.shape[-1]).T)
    return log_likelihoods.T.reshape(*frames.shape[:-1], len(log_likelihoods))


def _check_frame_shape(mixtures: Mixtures, shape: tuple[int, ...]) -> None:
    if shape[-1:] != mixtures.means.shape[-1:]:
        raise InputError(f"the frames have shape {shape}, but the Gaussians have {mixtures.means.shape[-1]} features")
