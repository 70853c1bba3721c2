"""The image distortion model as a distance.

Each pixel of an image is matched with the pixel of a reference, within the warp range, whose features in a 3 x 3 window
are closest to its own.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from dscrf_jax.vision._features import FeatureKind, move_batch_last, pad_images, pixel_features


def list_displacements(warp: int) -> Int[np.ndarray, "displacements 2"]:
    """Returns every `(row, column)` offset within the warp range, shortest first, so that a tie favours no move."""
    offsets = np.indices((2 * warp + 1, 2 * warp + 1)).reshape(2, -1).T - warp
    return offsets[np.argsort(np.square(offsets).sum(1), kind="stable")]


@functools.partial(jax.jit, static_argnums=(2, 3))
def distances(
    images: Float[Array, "#batch height width"],
    references: Float[Array, "#batch height width"],
    warp: int = 2,
    features: FeatureKind = "sobel",
) -> Float[Array, " batch"]:
    """Computes the squared image distortion distance from each image to its reference.

    The distance is `sum_t min_d ||window(image, t) - window(reference, t + d)||^2` over pixels `t` and displacements
    `d`. It is not symmetric. Grey values are compared without a window, so with `warp=0` it is the squared Euclidean
    distance.

    Args:
        images: Images whose background is 0. A batch of one is compared with every reference.
        references: The references. A batch of one is compared with every image.
        warp: The largest displacement along each axis, in pixels.
        features: The kind of `pixel_features` to compare.

    Returns:
        One distance per pair.

    Examples:
        >>> bar = np.zeros((1, 9, 9))
        >>> bar[0, 3:6, 3] = 1
        >>> distances(bar, np.roll(bar, 2, axis=2), warp=2).tolist()
        [0.0]
    """
    pixel_distances, _ = match_pixels(images, references, warp, features)
    return pixel_distances.sum((0, 1))


def match_pixels(
    images: Float[Array, "#batch height width"],
    references: Float[Array, "#batch height width"],
    warp: int,
    feature_kind: FeatureKind,
) -> tuple[Float[Array, "height width batch"], Int[Array, "height width batch"]]:
    """Returns each pixel's smallest squared distance, and the index of the displacement that gives it."""
    output_shape = (*images.shape[1:], max(len(images), len(references)))
    offsets = jnp.asarray(list_displacements(warp) + warp)
    image_features, reference_features = lax.optimization_barrier(
        (_compute_padded_features(images, 0, feature_kind), _compute_padded_features(references, warp, feature_kind))
    )
    slice_shape = (*image_features.shape[:3], reference_features.shape[3])
    zero_index = offsets.dtype.type(0)

    def try_displacement(displacement_index: Array, best_match: tuple[Array, Array]) -> tuple[Array, Array]:
        best_costs, best_indices = best_match
        shifted_features = lax.dynamic_slice(
            reference_features, (*offsets[displacement_index], zero_index, zero_index), slice_shape
        )
        squared_differences = sum(
            jnp.square(image_features[:, :, channel] - shifted_features[:, :, channel])
            for channel in range(slice_shape[2])
        )
        window_costs = sum(_list_window_shifts(lax.optimization_barrier(squared_differences), feature_kind))
        return jnp.where(window_costs < best_costs, window_costs, best_costs), jnp.where(
            window_costs < best_costs, displacement_index, best_indices
        )

    initial_match = (jnp.full(output_shape, jnp.inf, image_features.dtype), jnp.zeros(output_shape, int))
    return lax.fori_loop(0, len(offsets), try_displacement, initial_match)


def compute_displacement_field(
    image: Float[np.ndarray, "height width"],
    reference: Float[np.ndarray, "height width"],
    warp: int,
    feature_kind: FeatureKind,
) -> Int[np.ndarray, "height width 2"]:
    """Returns the `(row, column)` offset from each pixel to its match."""
    _, displacement_indices = match_pixels(jnp.asarray(image[None]), jnp.asarray(reference[None]), warp, feature_kind)
    return list_displacements(warp)[np.asarray(displacement_indices)[..., 0]]


def extract_windows(
    images: Float[Array, "batch height width"], margin: int, feature_kind: FeatureKind
) -> Float[Array, "_ _ values batch"]:
    """Returns the values that the distance compares, at each pixel of the images and of a margin around them."""
    return jnp.concatenate(_list_window_shifts(_compute_padded_features(images, margin, feature_kind), feature_kind), 2)


def _compute_padded_features(images: Array, margin: int, feature_kind: FeatureKind) -> Array:
    return pixel_features(pad_images(move_batch_last(images), margin + _get_window_radius(feature_kind)), feature_kind)


def _list_window_shifts(pixel_values: Array, feature_kind: FeatureKind) -> list[Array]:
    """Returns one shifted view of `pixel_values` for each position in the window."""
    window_size = 2 * _get_window_radius(feature_kind) + 1
    height = pixel_values.shape[0] - window_size + 1
    width = pixel_values.shape[1] - window_size + 1
    return [
        pixel_values[row : row + height, column : column + width]
        for row, column in np.ndindex(window_size, window_size)
    ]


def _get_window_radius(feature_kind: FeatureKind) -> int:
    return 0 if feature_kind == "grey" else 1
