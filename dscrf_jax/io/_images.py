"""Reads sets of images: from a manifest of PNG or JPEG files, from IDX files as in MNIST, or from an `.npz` archive."""

import gzip
import io
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dscrf_jax import limits
from dscrf_jax.errors import InputError, locate_errors
from dscrf_jax.io._compression import READ_ERRORS, check_expansion, is_gzip_file, make_read_error
from dscrf_jax.io._image_files import read_image
from dscrf_jax.io._manifest import read_items, read_manifest
from dscrf_jax.io._numpy_files import check_label_array, read_npz
from dscrf_jax.io._reader import Label
from dscrf_jax.serialization import PathLike

_NPZ_FORMAT_HINT = "expected 'images' (images, height, width) and, to train or score, 'labels' (images,)"
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")
_NON_IDX_SUFFIXES = (*_IMAGE_SUFFIXES, ".npz", ".csv", ".tsv")
_IDX_FILE_NAME_PATTERN = re.compile(r"idx3|ubyte|\.idx(\.gz)?$", re.IGNORECASE)
_IDX_DTYPE_BY_CODE = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_READ_BLOCK_BYTES = 2**22


class ImageSet(NamedTuple):
    """The images of one file.

    Attributes:
        images: An `(images, height, width)` array, optionally with a channel axis. For image files, a list of
            `(height, width)` arrays.
        labels: The label of each image, or None if they were not requested.
        names: The path of each image as the manifest spells it, or else its index.
    """

    images: np.ndarray | list[np.ndarray]
    labels: list[Label] | None
    names: list[str]


def read_images(
    path: PathLike, labels: PathLike | None = None, encoding: str = "utf-8", is_labeled: bool = True
) -> ImageSet:
    """Reads the images that a file holds or lists. The file name determines the format.

    Args:
        path: An IDX file, an `.npz` archive, a manifest, or (if `is_labeled` is false) one PNG or JPEG file.
        labels: The IDX file of the labels. It implies that `path` is an IDX file. By default its name is derived from
            `path`, as in MNIST.
        encoding: The text encoding of a manifest.
        is_labeled: Whether the labels are required.

    Returns:
        The images, their labels and their names.

    Raises:
        InputError: A file is unreadable, is malformed, or exceeds a size limit.
    """
    file_name = Path(path).name.lower()
    if labels is not None or (_IDX_FILE_NAME_PATTERN.search(file_name) and not file_name.endswith(_NON_IDX_SUFFIXES)):
        images = _read_idx(path)
        label_array = _read_idx_labels(path, labels, len(images)) if is_labeled else None
        return _make_image_set(path, images, label_array)
    if file_name.endswith(".npz"):
        return _read_npz_images(path, is_labeled)
    if file_name.endswith(_IMAGE_SUFFIXES) and not is_labeled:
        return ImageSet([read_image(path)], None, [str(path)])
    return _read_manifest_images(path, encoding, is_labeled)


def _read_manifest_images(path: PathLike, encoding: str, is_labeled: bool) -> ImageSet:
    entries = read_manifest(path, encoding, is_labeled)
    images = read_items(read_image, [entry.path for entry in entries], "file", [entry.location for entry in entries])
    labels = [entry.label for entry in entries] if is_labeled else None
    return ImageSet(images, labels, [entry.listed_path for entry in entries])


def _read_npz_images(path: PathLike, is_labeled: bool) -> ImageSet:
    """Labels that the archive has are validated and returned even if they are not required."""
    array_by_name = read_npz(path, ("images", "labels") if is_labeled else ("images",), _NPZ_FORMAT_HINT)
    images = array_by_name["images"]
    labels = array_by_name.get("labels")
    if labels is not None:
        check_label_array(path, labels, len(images) if images.ndim else 0)
    return _make_image_set(path, images, labels)


def _make_image_set(path: PathLike, images: np.ndarray, labels: np.ndarray | None) -> ImageSet:
    """Validates the shape of an array of images, and names each image by its index."""
    with locate_errors(file=path):
        if images.ndim not in (3, 4) or not images.size:
            raise InputError(f"expected (images, height, width) values, got the shape {images.shape}")
        _check_image_count(len(images))
    image_names = list(map(str, range(len(images))))
    return ImageSet(images, None if labels is None else labels.tolist(), image_names)


def _read_idx_labels(images_path: PathLike, labels_path: PathLike | None, image_count: int) -> np.ndarray:
    if not labels_path:
        labels_name = Path(images_path).name.replace("images", "labels").replace("idx3", "idx1")
        labels_path = Path(images_path).with_name(labels_name)
    if Path(labels_path) == Path(images_path):
        raise InputError("give the IDX file of the labels with --labels", file=images_path)
    labels = _read_idx(labels_path)
    check_label_array(labels_path, labels, image_count)
    return labels


def _read_idx(path: PathLike) -> np.ndarray:
    """Reads a plain or gzipped IDX file. Its size is checked before any memory is allocated."""
    with locate_errors(file=path):
        try:
            with Path(path).open("rb") as file:
                is_compressed = is_gzip_file(file)
                stream = gzip.GzipFile(fileobj=file) if is_compressed else file
                shape, dtype = _read_idx_header(stream)
                _check_idx_size(shape, dtype, Path(path).stat().st_size if is_compressed else None)
                return _read_idx_values(stream, shape, dtype)
        except READ_ERRORS as error:
            raise make_read_error(error) from None


def _read_idx_header(stream: io.BufferedIOBase) -> tuple[list[int], np.dtype]:
    """Parses two zero bytes, a type code, the number of dimensions, and then a big-endian size for each dimension."""
    magic = stream.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_DTYPE_BY_CODE or not 1 <= magic[3] <= 4:
        raise InputError(f"not an IDX file of 1 to 4 dimensions: it starts with {magic!r}")
    dimension_count = magic[3]
    size_fields = stream.read(4 * dimension_count)
    if len(size_fields) < 4 * dimension_count:
        raise InputError("the file is cut short in its IDX header")
    shape = np.frombuffer(size_fields, ">u4").tolist()
    if 0 in shape:
        raise InputError(f"the IDX array is empty: its shape is {shape}")
    return shape, np.dtype(_IDX_DTYPE_BY_CODE[magic[2]])


def _check_idx_size(shape: list[int], dtype: np.dtype, compressed_bytes: int | None) -> None:
    """`compressed_bytes` is None for a file that is not compressed."""
    byte_count = math.prod(shape) * dtype.itemsize
    if compressed_bytes is not None:
        check_expansion(
            byte_count,
            compressed_bytes,
            max_ratio=limits.ARCHIVE_COMPRESSION_RATIO,
            exempt_bytes=limits.ARCHIVE_EXEMPT_BYTES,
            advice=f"if its {shape} array is expected, decompress the file first",
        )
    if byte_count > limits.ARCHIVE_EXEMPT_BYTES:
        limits.check_memory(byte_count, f"its {shape} array", "split the file")
    _check_image_count(shape[0])


def _read_idx_values(stream: io.BufferedIOBase, shape: list[int], dtype: np.dtype) -> np.ndarray:
    buffer = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    read_byte_count = 0
    while block_size := stream.readinto(buffer.data[read_byte_count : read_byte_count + _READ_BLOCK_BYTES]):
        read_byte_count += block_size
    if read_byte_count < len(buffer):
        raise InputError(f"the file is cut short: a {shape} array needs {len(buffer):,} bytes, got {read_byte_count:,}")
    if stream.read(1):
        raise InputError(f"the data is over the limit of {len(buffer):,} bytes that its {shape} header declares")
    return buffer.view(dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _check_image_count(image_count: int) -> None:
    if image_count > limits.MAX_IMAGES_PER_FILE:
        raise InputError(f"{image_count:,} images are over the limit of {limits.MAX_IMAGES_PER_FILE:,}; split the file")
