"""Nearest-neighbour classification under the distortion distance."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from dscrf_jax import batching
from dscrf_jax.vision._canvas import Images
from dscrf_jax.vision._distance import compute_displacement_field, distances
from dscrf_jax.vision._features import FeatureKind

_CANDIDATES_PER_IMAGE = 256
_IMAGES_PER_BLOCK = 64


@dataclasses.dataclass(frozen=True)
class NeighborModel:
    """The training images. The distortion distance is computed only to those that are nearest after blurring."""

    references: Images
    labels: Int[np.ndarray, " references"]
    warp: int
    features: FeatureKind

    def count_parameters(self) -> int:
        return self.references.size

    def score_images(self, images: Images, leave_one_out: bool = False) -> Float[np.ndarray, "images classes"]:
        """Returns the negative distance to each class's nearest reference.

        `leave_one_out` ignores the nearest reference of all, for scoring training images. A class with no candidate
        gets a distance just above that of the farthest candidate.
        """
        candidate_indices, candidate_distances = self._find_candidates(images)
        image_indices = np.arange(len(images))
        if leave_one_out and candidate_distances.shape[1] > 1:
            candidate_distances[image_indices, candidate_distances.argmin(1)] = candidate_distances.max(1)
        upper_bounds = candidate_distances.max(1, keepdims=True) * (1 + 1e-3) + 1e-6
        class_distances = np.tile(upper_bounds, self.labels.max() + 1)
        np.minimum.at(class_distances, (image_indices[:, None], self.labels[candidate_indices]), candidate_distances)
        return -class_distances

    def get_class_images(self) -> Float[np.ndarray, "classes 1 height width"]:
        """Returns each class's mean image."""
        class_means = [self.references[self.labels == label].mean(0) for label in range(self.labels.max() + 1)]
        return np.stack(class_means)[:, None]

    def align_image(self, image: Float[np.ndarray, "height width"]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the nearest reference, and the displacement of each pixel."""
        candidate_indices, candidate_distances = self._find_candidates(image[None])
        reference = self.references[candidate_indices[0, candidate_distances[0].argmin()]]
        return reference, compute_displacement_field(image, reference, self.warp, self.features)

    def _find_candidates(self, images: Images) -> tuple[np.ndarray, np.ndarray]:
        search_block = functools.partial(_search_references, self.warp, self.features, *self._device_references)
        return batching.map_rows(search_block, images, self._blur_and_flatten(images), max_rows=_IMAGES_PER_BLOCK)

    @functools.cached_property
    def _device_references(self) -> tuple[Array, Array, Array]:
        """The references, their blurred vectors, and half of those vectors' squared norms."""
        reference_vectors = self._blur_and_flatten(self.references)
        return jax.device_put((self.references, reference_vectors, np.square(reference_vectors).sum(1) / 2))

    def _blur_and_flatten(self, images: Images) -> Float[np.ndarray, "images pixels"]:
        from scipy.ndimage import gaussian_filter

        sigma = min(self.warp, 1)
        return gaussian_filter(images, (0, sigma, sigma)).reshape(len(images), self.references[0].size)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _search_references(
    warp: int,
    features: FeatureKind,
    references: Array,
    reference_vectors: Array,
    half_squared_norms: Array,
    images: Array,
    image_vectors: Array,
) -> tuple[Int[Array, "images candidates"], Float[Array, "images candidates"]]:
    """Returns the indices of each image's candidates, and its distortion distance to each."""
    similarities = jnp.inner(image_vectors, reference_vectors, precision=lax.Precision.HIGHEST) - half_squared_norms
    _, candidate_indices = lax.top_k(similarities, min(_CANDIDATES_PER_IMAGE, len(references)))

    def measure_candidates(query: tuple[Array, Array]) -> Array:
        image, reference_indices = query
        return distances(image[None], references[reference_indices], warp, features)

    return candidate_indices, lax.map(measure_candidates, (images, candidate_indices))
