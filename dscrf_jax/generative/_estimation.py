"""The M-step for Gaussian mixtures, and component splitting. This is little work, so it runs in float64 on the host."""

import dataclasses
from typing import Literal, get_args

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, Int

from dscrf_jax.errors import InputError
from dscrf_jax.features import compute_moments
from dscrf_jax.generative._mixtures import Mixtures, SufficientStatistics
from dscrf_jax.validation import check_choice, check_positive

Covariance = Literal["diagonal", "full", "pooled", "pooled_diagonal"]

_MIN_OCCUPANCY = 1e-6  # A component with a smaller expected frame count is empty.
_SPLIT_OFFSET_DEVIATIONS = 0.8  # The distance of the two new means from the old one.


@dataclasses.dataclass(frozen=True)
class Form:
    """The covariance structure of Gaussian mixtures.

    Args:
        covariance: Each component has its own `"diagonal"` or `"full"` covariance, or all components of all classes
            share one that is full (`"pooled"`) or diagonal (`"pooled_diagonal"`).
        floor: The variance floor, as a fraction of the data's variance.

    Raises:
        InputError: `covariance` is not one of its choices, or `floor` is not positive.
    """

    covariance: Covariance = "diagonal"
    floor: float = 1e-3

    def __post_init__(self) -> None:
        check_choice("covariance", self.covariance, get_args(Covariance))
        check_positive("the variance floor", self.floor)

    @property
    def full(self) -> bool:
        """Whether the covariances are full matrices."""
        return self.covariance in ("full", "pooled")


def compute_standardization(
    frames: Float[np.ndarray, "frames dim"], weights: Float[np.ndarray, " frames"] | None = None
) -> tuple[Float[np.ndarray, " dim"], Float[np.ndarray, " dim"]]:
    """Returns each feature's mean and standard deviation, with a deviation of 1 for a constant feature."""
    mean, deviation = compute_moments(frames, weights)
    return mean, np.where(deviation > 0, deviation, 1)


def create_standard_normals(class_count: int, dim: int, has_full_covariance: bool) -> Mixtures:
    identity = np.eye(dim) if has_full_covariance else np.ones(dim)
    covariances = np.broadcast_to(identity, (class_count, 1, *identity.shape)).copy()
    return Mixtures(np.zeros((class_count, 1)), np.zeros((class_count, 1, dim)), covariances)


def convert_to_float64[Tree](tree: Tree) -> Tree:
    return jax.tree.map(lambda array: np.asarray(array, float), tree)


def standardize_initial_mixtures(
    initial_mixtures: Mixtures, mean: np.ndarray, deviation: np.ndarray, form: Form
) -> Mixtures:
    """Standardises `initial_mixtures` and imposes `form`, since EM might never improve on less constrained ones."""
    if initial_mixtures.full != form.full:
        raise InputError(
            f"the start has {'full' if initial_mixtures.full else 'diagonal'} covariances, but the form is {form}"
        )
    initial_mixtures = convert_to_float64(initial_mixtures).mapped(1 / deviation, -mean / deviation)
    covariances = initial_mixtures.covariances
    if _is_pooled(form):
        covariances = np.broadcast_to(covariances.mean((0, 1)), covariances.shape)
    return initial_mixtures.replace(covariances=_apply_variance_floor(covariances, form))


def compute_log_frequencies(
    counts: Float[np.ndarray, "*rows outcomes"], fallback: np.typing.ArrayLike
) -> Float[np.ndarray, "*rows outcomes"]:
    """Returns the log relative frequencies of each row, or `fallback` for a row with no counts."""
    row_totals = counts.sum(-1, keepdims=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(row_totals > 0, np.log(counts / row_totals), fallback)


def reestimate_mixtures(mixtures: Mixtures, statistics: SufficientStatistics, form: Form) -> Mixtures:
    """Returns the maximum-likelihood mixtures for standardised frames. An empty component only loses its weight."""
    is_occupied = statistics.counts > _MIN_OCCUPANCY
    occupancies = np.where(is_occupied, statistics.counts, 1)
    means = np.where(is_occupied[..., None], statistics.sums / occupancies[..., None], mixtures.means)
    mean_products = statistics.sums[..., None] * means[..., None, :] if form.full else statistics.sums * means
    scatter = statistics.squares - mean_products
    if _is_pooled(form):
        pooled_covariance = scatter[is_occupied].sum(0) / occupancies[is_occupied].sum()
        covariances = np.broadcast_to(_apply_variance_floor(pooled_covariance, form), scatter.shape)
    else:
        covariance_axes = (-2, -1) if form.full else -1
        covariance_estimates = _apply_variance_floor(scatter / np.expand_dims(occupancies, covariance_axes), form)
        covariances = np.where(np.expand_dims(is_occupied, covariance_axes), covariance_estimates, mixtures.covariances)
    log_weights = compute_log_frequencies(np.where(is_occupied, statistics.counts, 0), mixtures.log_weights)
    return Mixtures(log_weights, means, covariances)


def split(mixtures: Mixtures, components: int | Int[ArrayLike, " classes"], seed: int | None = 0) -> Mixtures:
    """Adds components by splitting the heaviest ones of each class in two.

    Each component is split at most once per call, so the number of used components at most doubles. The two halves
    move apart by 0.8 standard deviations each, along the principal axis or, for diagonal covariances, at random.

    Args:
        mixtures: The mixtures to grow. Their unused components are replaced first.
        components: The target number of components, for all classes or for each.
        seed: The seed of the random directions.

    Returns:
        New mixtures, as float64 NumPy arrays.
    """
    rng = np.random.default_rng(seed)
    class_count, old_component_count = mixtures.means.shape[:2]
    target_component_counts = np.broadcast_to(components, class_count)
    added_component_count = max(0, int(target_component_counts.max()) - old_component_count)
    log_weights, means, covariances = (
        np.pad(np.asarray(array, float), [(0, 0), (0, added_component_count)] + [(0, 0)] * (array.ndim - 2), "edge")
        for array in (mixtures.log_weights, mixtures.means, mixtures.covariances)
    )
    log_weights[:, old_component_count:] = -np.inf
    for class_index in range(class_count):
        components_by_descending_weight = np.argsort(-log_weights[class_index], kind="stable")
        used_component_count = int(np.isfinite(log_weights[class_index]).sum())
        child_components = components_by_descending_weight[
            used_component_count : min(target_component_counts[class_index], 2 * used_component_count)
        ]
        child_indices = (class_index, child_components)
        parent_indices = (class_index, components_by_descending_weight[: len(child_components)])
        if mixtures.full:
            eigenvalues, eigenvectors = np.linalg.eigh(covariances[parent_indices])
            mean_offsets = eigenvectors[..., -1] * np.sqrt(eigenvalues[..., -1:])
        else:
            directions = rng.normal(size=means[parent_indices].shape)
            mean_offsets = (
                directions / np.linalg.norm(directions, axis=-1, keepdims=True) * covariances[parent_indices] ** 0.5
            )
        log_weights[parent_indices] -= np.log(2)
        log_weights[child_indices] = log_weights[parent_indices]
        means[child_indices] = means[parent_indices] + _SPLIT_OFFSET_DEVIATIONS * mean_offsets
        means[parent_indices] -= _SPLIT_OFFSET_DEVIATIONS * mean_offsets
        covariances[child_indices] = covariances[parent_indices]
    return Mixtures(log_weights, means, covariances)


def _is_pooled(form: Form) -> bool:
    return form.covariance in ("pooled", "pooled_diagonal")


def _apply_variance_floor(covariances: np.ndarray, form: Form) -> np.ndarray:
    """Clips the eigenvalues, which gives the constrained optimum, so that EM stays monotonic."""
    if not form.full:
        return np.maximum(covariances, form.floor)
    eigenvalues, eigenvectors = np.linalg.eigh(covariances)
    return eigenvectors * np.maximum(eigenvalues, form.floor)[..., None, :] @ eigenvectors.swapaxes(-1, -2)
