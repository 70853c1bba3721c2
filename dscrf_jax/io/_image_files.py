"""Converts PNG and JPEG files and Pillow images to grayscale arrays."""

import contextlib
import os
import struct
import warnings
from typing import TYPE_CHECKING

import numpy as np

from dscrf_jax import limits
from dscrf_jax._array_types import Shaped
from dscrf_jax.errors import InputError, import_optional, locate_errors
from dscrf_jax.serialization import PathLike

if TYPE_CHECKING:
    from PIL.Image import Image

# Images are downscaled to this size as they are read, so that a directory of photographs fits in memory.
_MAX_SIDE_PIXELS = 256
_MIN_INVISIBLE_GRAY_LEVEL = 224  # An image with no darker pixel is treated as invisible on white.
_EXIF_ORIENTATION_TAG = 0x0112
_TRANSPOSITION_BY_ORIENTATION = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_PIXEL_LIMIT_MESSAGE = f"over the limit of {limits.MAX_IMAGE_PIXELS:,} pixels; downscale it"


def read_image(path: "PathLike | Image") -> Shaped[np.ndarray, "height width"]:
    """Reads an image as gray values from 0 to 255, with its EXIF orientation applied.

    Transparent pixels become white, or black if the image would be invisible on white. The Pillow modes `I` and
    `F` have no fixed range, and keep their values.

    Args:
        path: A PNG or JPEG file, or a Pillow image in any mode, which is not modified.

    Returns:
        The gray values, downscaled to at most 256 pixels per side.

    Raises:
        InputError: The image cannot be decoded, or has more than `limits.MAX_IMAGE_PIXELS` pixels.
    """
    pillow = import_optional("PIL.Image", "vision")
    file_path = path if isinstance(path, str | os.PathLike) else None
    with locate_errors(file=file_path), contextlib.ExitStack() as exit_stack:
        exit_stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"PIL\.")  # Corrupt metadata, and Pillow's own size limit.
        try:
            if isinstance(path, str | os.PathLike):
                return _decode_image(exit_stack.enter_context(pillow.open(path, formats=("PNG", "JPEG"))))
            return _decode_image(path)
        except InputError:
            raise
        except pillow.UnidentifiedImageError:
            raise InputError("not a PNG or JPEG image") from None
        except pillow.DecompressionBombError:
            raise InputError(f"the image is {_PIXEL_LIMIT_MESSAGE}") from None
        except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:
            raise InputError(str(getattr(error, "strerror", None) or error)) from None


def _decode_image(image: "Image") -> Shaped[np.ndarray, "height width"]:
    """Converts to gray, applies the EXIF orientation, and downscales."""
    pillow = import_optional("PIL.Image", "vision")
    if image.width * image.height > limits.MAX_IMAGE_PIXELS:
        raise InputError(f"{image.width:,} x {image.height:,} is {_PIXEL_LIMIT_MESSAGE}")
    gray_image = _convert_to_gray(image)
    if transposition := _get_transposition(image):
        gray_image = gray_image.transpose(pillow.Transpose[transposition])
    gray_image.thumbnail((_MAX_SIDE_PIXELS, _MAX_SIDE_PIXELS), pillow.Resampling.BILINEAR)
    return np.asarray(gray_image)


def _get_transposition(image: "Image") -> str | None:
    """Reads only the orientation: `ImageOps.exif_transpose` serializes every tag again, and fails on a bad one."""
    try:
        return _TRANSPOSITION_BY_ORIENTATION.get(image.getexif().get(_EXIF_ORIENTATION_TAG, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):
        return None


def _convert_to_gray(image: "Image") -> "Image":
    """Returns a new image in mode `L` or `F`."""
    pillow = import_optional("PIL.Image", "vision")
    color_key = _get_color_key(image)
    image.load()
    if image.mode.startswith(("I", "F")):
        gray_values = np.array(image, np.float32)
        is_opaque = None if color_key is None else gray_values != color_key
        if image.mode.startswith("I;16") or image.format == "PNG":
            gray_values /= 257  # From 16 to 8 bits: 65,535 / 255.
        gray_image = pillow.fromarray(gray_values)
        return gray_image if is_opaque is None else _fill_transparent_pixels(gray_image, pillow.fromarray(is_opaque))
    if image.mode == "LAB":
        return image.getchannel("L")
    if not image.has_transparency_data:
        return image.convert("L")
    if color_key is not None:
        image = image.copy()
        image.info["transparency"] = color_key
    alpha_image = image.convert("LA" if image.mode == "La" else "RGBA")
    return _fill_transparent_pixels(alpha_image.convert("L"), alpha_image.getchannel("A"))


def _get_color_key(image: "Image") -> int | tuple[int, ...] | None:
    """Returns a PNG's transparent color on the scale of its decoded pixels. Pillow leaves it on the file's scale."""
    color_key = image.info.get("transparency")
    if color_key is None or image.mode in ("1", "P"):
        return None
    raw_modes = [tile[3] for tile in getattr(image, "tile", None) or ()]  # Empty once the image is loaded.
    if isinstance(color_key, tuple):
        is_16_bit = "RGB;16B" in raw_modes or max(color_key) > 255
        return tuple(channel_value >> 8 for channel_value in color_key) if is_16_bit else color_key
    for raw_mode, max_value in (("L;2", 3), ("L;4", 15)):
        if raw_mode in raw_modes and color_key <= max_value:
            return color_key * 255 // max_value
    return color_key


def _fill_transparent_pixels(gray_image: "Image", alpha_mask: "Image") -> "Image":
    """Composites the image on white, or on black if it is visible only there."""
    pillow = import_optional("PIL.Image", "vision")
    white_composite = pillow.new(gray_image.mode, gray_image.size, 255)
    white_composite.paste(gray_image, mask=alpha_mask)
    if white_composite.getextrema()[0] >= _MIN_INVISIBLE_GRAY_LEVEL:
        black_composite = pillow.new(gray_image.mode, gray_image.size, 0)
        black_composite.paste(gray_image, mask=alpha_mask)
        if black_composite.getextrema()[1] >= _MIN_INVISIBLE_GRAY_LEVEL:
            return black_composite
    return white_composite
