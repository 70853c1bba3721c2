"""The initialization of a hidden layer: the features that each group reads, and weights from k-means.

State `s` of group `g` is unit `s * group_count + g`, so the first `group_count` columns of a table show each group.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from dscrf_jax import batching, jit
from dscrf_jax.features import find_corrupt_rows
from dscrf_jax.model import Inputs, LayerParams

_LLOYD_ITERATIONS = 10
_SEEDING_FRAMES_PER_STATE = 20


def sample_weight_mask(
    rng: np.random.Generator, params: LayerParams, group_count: int, feature_fraction: float
) -> LayerParams:
    """Draws the features that each group reads. A single group reads all of them.

    Args:
        rng: The random generator.
        params: The layer's weights. Only their shapes and dtypes are read.
        group_count: The number of independent softmax groups.
        feature_fraction: The fraction of the dense and of the sparse features that each group reads.

    Returns:
        Arrays like `params`, with 1 for each weight that may be nonzero and 0 for the others.
    """

    def sample_table_mask(table: Array | None) -> Array | None:
        if table is None:
            return None
        feature_count, unit_count = table.shape
        selected_feature_count = max(1, round(feature_fraction * feature_count)) if group_count > 1 else feature_count
        unshuffled_feature_mask = np.tile(np.arange(feature_count)[:, None] < selected_feature_count, group_count)
        group_mask = rng.permuted(unshuffled_feature_mask, axis=0)
        return jax.device_put(np.tile(group_mask, unit_count // group_count).astype(table.dtype))

    all_ones_params = jax.tree.map(lambda array: np.ones(array.shape, array.dtype), params)
    return all_ones_params.replace(dense=sample_table_mask(params.dense), sparse=sample_table_mask(params.sparse))


def init_from_k_means(
    rng: np.random.Generator, params: LayerParams, weight_mask: LayerParams, inputs: Inputs, group_count: int
) -> LayerParams:
    """Clusters the frames on each group's features, and sets the dense weights and the bias from the centroids.

    Args:
        rng: The random generator.
        params: The layer's weights.
        weight_mask: The result of `sample_weight_mask`.
        inputs: What the layer reads.
        group_count: The number of independent softmax groups.

    Returns:
        Weights whose softmax is the posterior of spherical Gaussians with equal variance at the centroids.
    """
    frames = np.asarray(inputs.dense)[np.asarray(inputs.live)]
    frames = frames[~find_corrupt_rows(frames)]
    unit_feature_masks = np.asarray(weight_mask.dense)
    state_count = unit_feature_masks.shape[1] // group_count
    centroids = _sample_initial_centroids(rng, frames, unit_feature_masks[:, :group_count], state_count)
    padded_frames = batching.pad_rows(frames, 0, batching.round_up_to_bucket(len(frames)))
    dense_weights, bias = _fit_k_means_weights(group_count, padded_frames, len(frames), centroids, unit_feature_masks)
    return params.replace(dense=dense_weights, bias=None if params.bias is None else bias)


def _sample_initial_centroids(
    rng: np.random.Generator, frames: np.ndarray, group_feature_masks: Float[np.ndarray, "dim groups"], state_count: int
) -> Float[np.ndarray, "dim units"]:
    """Runs k-means++ per group. Uniform draws often share a cluster, which Lloyd's algorithm cannot correct."""
    from sklearn.cluster import kmeans_plusplus

    sampled_frames = frames[rng.choice(len(frames), _SEEDING_FRAMES_PER_STATE * state_count)]
    centroids = [
        kmeans_plusplus(sampled_frames * group_mask, state_count, random_state=rng.integers(2**31))[0]
        for group_mask in group_feature_masks.T
    ]
    return np.transpose(centroids).reshape(frames.shape[1], -1)


@functools.partial(jit.stored_jit, static_argnums=0)
def _fit_k_means_weights(
    group_count: int,
    frames: Float[Array, "frames dim"],
    frame_count: int,
    initial_centroids: Float[Array, "dim units"],
    unit_feature_masks: Float[Array, "dim units"],
) -> tuple[Float[Array, "dim units"], Float[Array, " units"]]:
    """Runs Lloyd's algorithm for all groups at once, and converts the clusters to dense weights and a bias.

    The frames after the first `frame_count` are padding.
    """
    is_frame = jnp.arange(len(frames))[:, None] < frame_count

    def compute_scores(centroids: Array) -> Float[Array, "frames states groups"]:
        """Returns minus half the squared distances, up to a constant per frame and group."""
        return (frames @ centroids - jnp.square(centroids).sum(0) / 2).reshape(len(frames), -1, group_count)

    def update_centroids(_iteration: Array, centroids: Array) -> Array:
        scores = compute_scores(centroids)
        is_nearest = (scores == scores.max(1, keepdims=True)).reshape(len(frames), -1)
        cluster_membership = (is_nearest & is_frame).astype(frames.dtype)
        cluster_sizes = cluster_membership.sum(0)
        return jnp.where(
            cluster_sizes > 0,
            unit_feature_masks * (frames.T @ cluster_membership) / jnp.maximum(cluster_sizes, 1),
            centroids,
        )

    centroids = lax.fori_loop(0, _LLOYD_ITERATIONS, update_centroids, initial_centroids * unit_feature_masks)
    group_feature_masks = unit_feature_masks[:, :group_count]
    mean_best_scores = compute_scores(centroids).max(1).mean(0, where=is_frame)
    mean_squared_distances = jnp.square(frames).mean(0, where=is_frame) @ group_feature_masks - 2 * mean_best_scores
    total_variances = frames.var(0, where=is_frame) @ group_feature_masks
    # The variance floor keeps the posteriors soft when there are about as many states as distinct frames.
    group_variances = jnp.maximum(mean_squared_distances, 0.05 * total_variances + 1e-6) / group_feature_masks.sum(0)
    unit_variances = jnp.tile(group_variances, centroids.shape[1] // group_count)
    return centroids / unit_variances, -jnp.square(centroids).sum(0) / (2 * unit_variances)
