"""Per-pixel features: the grey value, or derivatives of the image. The batch axis is last, to fill vector registers."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

FeatureKind = Literal["grey", "sobel", "rectified", "directions"]

FEATURE_COUNTS: dict[str, int] = {"grey": 1, "sobel": 2, "rectified": 4, "directions": 8}


def pixel_features(
    images: Float[Array, "height width *batch"], kind: FeatureKind
) -> Float[Array, "height width features *batch"]:
    """Computes the features of each pixel. The image is padded with zeros.

    Args:
        images: Images whose background is 0, with any batch axes last.
        kind: `"grey"` is the pixel's value. `"sobel"` is the horizontal and the vertical Sobel derivative.
            `"rectified"` is the positive and the negative part of each derivative. `"directions"` splits the gradient
            between the two nearest of eight compass directions, and takes square roots.

    Returns:
        1, 2, 4 or 8 features per pixel, in the order of the kinds above.
    """
    if kind == "grey":
        return images[:, :, None]
    padded_images = pad_images(images, 1)
    vertical_blur = padded_images[:-2] + 2 * padded_images[1:-1] + padded_images[2:]
    horizontal_blur = padded_images[:, :-2] + 2 * padded_images[:, 1:-1] + padded_images[:, 2:]
    dx = (vertical_blur[:, 2:] - vertical_blur[:, :-2]) / 4
    dy = (horizontal_blur[2:] - horizontal_blur[:-2]) / 4
    if kind == "sobel":
        return jnp.stack([dx, dy], 2)
    if kind == "rectified":
        return jnp.maximum(jnp.stack([dx, -dx, dy, -dy], 2), 0)
    axial_components = [dx - jnp.abs(dy), -dx - jnp.abs(dy), dy - jnp.abs(dx), -dy - jnp.abs(dx)]
    diagonal_components = [
        np.sqrt(2).item() * jnp.minimum(signed_dx, signed_dy) for signed_dx in (dx, -dx) for signed_dy in (dy, -dy)
    ]
    return jnp.sqrt(jnp.maximum(jnp.stack(axial_components + diagonal_components, 2), 0))


def pad_images(
    images: Float[Array, "height width *rest"], margin: int
) -> Float[Array, "padded_height padded_width *rest"]:
    """Adds `margin` pixels of background on each side."""
    return jnp.pad(images, [(margin, margin)] * 2 + [(0, 0)] * (images.ndim - 2))


def blur_images(images: Float[Array, "height width *rest"]) -> Float[Array, "height-2 width-2 *rest"]:
    """Applies the 3 x 3 binomial filter, without padding."""
    vertical_blur = images[:-2] + 2 * images[1:-1] + images[2:]
    return (vertical_blur[:, :-2] + 2 * vertical_blur[:, 1:-1] + vertical_blur[:, 2:]) / 16


def move_batch_last(images: Float[Array, "batch height width"]) -> Float[Array, "height width batch"]:
    return jnp.moveaxis(images, 0, -1)
