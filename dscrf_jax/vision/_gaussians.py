"""One Gaussian per class under the distortion model, all with the same variance.

Training alternates between aligning the images with their prototype, and solving for the best prototype under that
alignment. The distance compares windows of derivatives, so that solution is not the mean of the aligned grey values.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dscrf_jax import batching, optim
from dscrf_jax.vision._canvas import Images
from dscrf_jax.vision._distance import (
    compute_displacement_field,
    distances,
    extract_windows,
    list_displacements,
    match_pixels,
)
from dscrf_jax.vision._features import FeatureKind

_IMAGES_PER_BLOCK = 128
_MAX_IMAGES_PER_CLASS = 1024
_DAMPING_COEFFICIENT = 0.01
_CONJUGATE_GRADIENT_STEPS = 30


@dataclasses.dataclass(frozen=True)
class PrototypeModel:
    """A classifier by the distortion distance to one prototype per class."""

    prototypes: Float[np.ndarray, "classes height width"]
    warp: int
    features: FeatureKind

    def count_parameters(self) -> int:
        return self.prototypes.size

    def score_images(self, images: Images) -> Float[np.ndarray, "images classes"]:
        """Returns the negative distance to each prototype."""
        prototypes = jax.device_put(self.prototypes)
        measure_block = functools.partial(_measure_prototype_distances, self.warp, self.features, prototypes)
        return -batching.map_rows(measure_block, images, max_rows=_IMAGES_PER_BLOCK)

    def get_class_images(self) -> Float[np.ndarray, "classes 1 height width"]:
        return self.prototypes[:, None]

    def align_image(self, image: Float[np.ndarray, "height width"]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the nearest prototype, and the displacement of each pixel."""
        prototype = self.prototypes[self.score_images(image[None]).argmax()]
        return prototype, compute_displacement_field(image, prototype, self.warp, self.features)


def fit_prototypes(
    images: Images, labels: Int[np.ndarray, " images"], warp: int, features: FeatureKind, max_iterations: int, seed: int
) -> tuple[PrototypeModel, optim.Result]:
    """Minimises the total distance of the images to the prototype of their class, starting from the class means."""
    rng = np.random.default_rng(seed)
    indices_by_class = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
    class_means = np.stack([images[indices].mean(0) for indices in indices_by_class])
    max_sample_size = _MAX_IMAGES_PER_CLASS if warp else None
    class_samples = [images[rng.permutation(indices)[:max_sample_size]] for indices in indices_by_class]

    def update_prototype(prototype: np.ndarray, class_sample: Images) -> tuple[float, np.ndarray]:
        def accumulate_block(block_start: int) -> tuple[Array, Array, Array]:
            image_block = batching.pad_rows(class_sample, block_start, _IMAGES_PER_BLOCK)
            image_mask = batching.pad_rows(np.ones(len(class_sample)), block_start, _IMAGES_PER_BLOCK)
            return _accumulate_alignment_statistics(warp, features, prototype, image_block, image_mask)

        total_distance, match_counts, window_sums = batching.map_sum(
            accumulate_block, range(0, len(class_sample), _IMAGES_PER_BLOCK)
        )
        new_prototype = _solve_prototype(
            warp, features, prototype, match_counts / len(class_sample), window_sums / len(class_sample)
        )
        return float(total_distance), np.asarray(new_prototype)

    def update_prototypes(prototypes: np.ndarray) -> tuple[float, np.ndarray]:
        class_distances, new_prototypes = zip(*map(update_prototype, prototypes, class_samples), strict=True)
        return float(sum(class_distances)), np.stack(new_prototypes)

    stopping_rule = optim.Rounds(max_iterations, delta=1e-3, period=1)
    prototypes, training_result = optim.iterate(update_prototypes, class_means, stopping_rule, "prototypes")
    return PrototypeModel(prototypes, warp, features), training_result


@functools.partial(jax.jit, static_argnums=(0, 1))
def _measure_prototype_distances(
    warp: int, features: FeatureKind, prototypes: Array, images: Array
) -> Float[Array, "images classes"]:
    return jax.lax.map(lambda prototype: distances(images, prototype[None], warp, features), prototypes).T


@functools.partial(jax.jit, static_argnums=(0, 1))
def _accumulate_alignment_statistics(
    warp: int, features: FeatureKind, prototype: Array, images: Array, image_mask: Array
) -> tuple[Array, Array, Array]:
    """Returns the total distance and, for each padded prototype pixel, the count and sum of the matching windows."""
    pixel_distances, displacement_indices = match_pixels(images, prototype[None], warp, features)
    pixel_coordinates = np.moveaxis(np.indices(prototype.shape), 0, -1)
    padded_shape = np.add(prototype.shape, 2 * warp).tolist()
    target_coordinates = (
        pixel_coordinates[:, :, None] + jnp.asarray(list_displacements(warp) + warp)[displacement_indices]
    )
    windows = extract_windows(images, 0, features).swapaxes(2, 3) * image_mask[:, None]
    window_sums = (
        jnp.zeros((*padded_shape, windows.shape[-1]))
        .at[target_coordinates[..., 0], target_coordinates[..., 1]]
        .add(windows)
    )
    match_counts = jnp.zeros(padded_shape).at[target_coordinates[..., 0], target_coordinates[..., 1]].add(image_mask)
    return pixel_distances.sum((0, 1)) @ image_mask, match_counts, window_sums


@functools.partial(jax.jit, static_argnums=(0, 1))
def _solve_prototype(
    warp: int, features: FeatureKind, prototype: Array, match_counts: Array, window_sums: Array
) -> Array:
    """Solves the least-squares problem by conjugate gradients. Damping keeps the pixels that no window matched."""
    prototype = prototype.astype(window_sums.dtype)
    windows, jvp = jax.linearize(lambda image: extract_windows(image[None], warp, features)[..., 0], prototype)

    def vjp(residuals: Array) -> Array:
        return jax.linear_transpose(jvp, prototype)(residuals)[0]

    def apply_normal_matrix(prototype_update: Array) -> Array:
        return vjp(match_counts[..., None] * jvp(prototype_update)) + _DAMPING_COEFFICIENT * prototype_update

    right_hand_side = vjp(window_sums - match_counts[..., None] * windows)
    prototype_update, _ = jax.scipy.sparse.linalg.cg(
        apply_normal_matrix, right_hand_side, maxiter=_CONJUGATE_GRADIENT_STEPS
    )
    return prototype + prototype_update
