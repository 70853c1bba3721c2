"""Converts a user's images to greyscale arrays of one shape."""

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from dscrf_jax import limits
from dscrf_jax.errors import InputError, import_optional, locate_errors
from dscrf_jax.io import read_image

if TYPE_CHECKING:
    import PIL.Image

type ImageInput = np.typing.ArrayLike | os.PathLike[str] | PIL.Image.Image
type ImageBatch = Sequence[ImageInput] | np.ndarray

_LUMINANCE_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # The weights that Pillow applies to files.


def read_grey_images(X: ImageBatch) -> list[np.ndarray]:
    """Returns a `(height, width)` array for each array, Pillow image or path in `X`."""
    if isinstance(X, str) or not hasattr(X, "__len__"):
        raise InputError("X must be a list of images, or one (images, height, width) array")
    pillow = sys.modules.get("PIL.Image")  # Arrays do not need Pillow, and a caller with Pillow images has imported it.
    encoded_types = (str, os.PathLike, pillow.Image) if pillow else (str, os.PathLike)
    images = []
    for index, image_input in enumerate(X):
        if isinstance(image_input, encoded_types):
            with locate_errors(sequence_index=index, unit="image"):
                image = read_image(image_input)  # type: ignore[arg-type]
        else:
            image = np.asarray(image_input)
        if image.ndim == 3 and image.shape[2] in (1, 3) and image.dtype.kind in "biuf":
            image = image @ _LUMINANCE_WEIGHTS if image.shape[2] == 3 else image[..., 0]
        if image.ndim != 2 or not image.size or image.dtype.kind not in "biuf":
            cause = f"expected a (height, width) or RGB array, got {image.dtype} {image.shape}"
            raise InputError(cause, sequence_index=index, unit="image")
        images.append(image)
    return images


def resize_images(images: Sequence[np.ndarray], height: int, width: int) -> Float[np.ndarray, "images height width"]:
    """Returns a new float32 array, whose values are finite."""
    limits.check_memory(16 * len(images) * height * width, f"holding {len(images):,} images", "pass fewer at a time")
    resized_images = np.empty((len(images), height, width), np.float32)
    for index, image in enumerate(images):
        if image.shape != (height, width):
            pillow = import_optional("PIL.Image", "vision")
            image = pillow.fromarray(image.astype(np.float32)).resize((width, height), pillow.Resampling.BILINEAR)
        resized_images[index] = image
    is_finite = np.isfinite(resized_images).all((1, 2))
    if not is_finite.all():
        raise InputError("some values are not finite", sequence_index=int(is_finite.argmin()), unit="image")
    return resized_images
