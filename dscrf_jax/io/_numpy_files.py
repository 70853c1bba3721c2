"""Reads NumPy's `.npy` arrays and `.npz` archives. Sizes are checked before any memory is allocated."""

import io
import math
import tokenize
import zipfile
import zlib
from typing import IO

import numpy as np

from dscrf_jax import limits
from dscrf_jax._array_types import Shaped
from dscrf_jax.errors import InputError, locate_errors
from dscrf_jax.io._compression import check_expansion
from dscrf_jax.serialization import PathLike

# By format version: the size of the header's length field, and the parser. Version 3 is for structured arrays only.
_HEADER_FORMAT_BY_VERSION = {
    (1, 0): (2, np.lib.format.read_array_header_1_0),
    (2, 0): (4, np.lib.format.read_array_header_2_0),
}
# The header is a Python literal, so NumPy's parser also raises the errors of `ast.literal_eval`.
_HEADER_ERRORS = (ValueError, TypeError, LookupError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError)
# zipfile raises RuntimeError for an encrypted member or an unknown compression method.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)
_READ_CHUNK_BYTES = 2**24
_COPIES_PER_ARRAY = 3  # The array as read, converted to floats, and packed into batches.
# In `read_frames`, each sequence becomes two array views and a list, and each label becomes a Python object.
_BYTES_PER_SEQUENCE = 400
_BYTES_PER_LABEL = 64
_FRAMES_FORMAT_HINT = (
    "expected 'frames' (total frames, dim), 'lengths' (sequences,) and, to train or score, 'labels' (total frames,)"
)


def read_frames(path: PathLike) -> tuple[list[Shaped[np.ndarray, "_time dim"]], list[list[int | str]] | None]:
    """Reads sequences of dense feature vectors from an `.npz` archive.

    The archive holds all sequences concatenated: `frames` of shape `(total frames, dim)`, `lengths` of shape
    `(sequences,)`, and optionally integer or string `labels` of shape `(total frames,)`.

    Args:
        path: The archive.

    Returns:
        `(X, y)`: one `(time, dim)` array per sequence, and one list of labels per sequence. `y` is None if the archive
        has no `labels`.

    Raises:
        InputError: The archive is unreadable, its arrays are missing or inconsistent, or it does not fit in memory.
    """
    array_by_name = read_npz(path, ("frames", "lengths"), _FRAMES_FORMAT_HINT)
    frames = array_by_name["frames"]
    with locate_errors(file=path):
        _check_frames_and_lengths(frames, array_by_name["lengths"])
    sequence_ends = np.cumsum(array_by_name["lengths"], dtype=np.int64)
    sequences = np.split(frames, sequence_ends)[:-1]
    if "labels" not in array_by_name:
        return sequences, None
    check_label_array(path, array_by_name["labels"], len(frames))
    return sequences, [labels.tolist() for labels in np.split(array_by_name["labels"], sequence_ends)[:-1]]


def read_npy(file: IO[bytes]) -> np.ndarray:
    """Reads one array of numbers or strings in `.npy` format.

    Args:
        file: A binary stream at the start of the array. It need not be seekable.

    Returns:
        The array, in native byte order.

    Raises:
        InputError: The header is malformed, the array does not fit in memory, or the data is truncated. The error
            has no location: add one with `locate_errors(file=...)`.
    """
    shape, is_fortran_order, dtype = _read_npy_header(file)
    # An empty dimension counts as 1, since a caller may iterate over the others.
    nominal_bytes = math.prod(max(float(size), 1) for size in shape) * max(dtype.itemsize, 1)
    limits.check_memory(_COPIES_PER_ARRAY * nominal_bytes, f"a {dtype} array of shape {shape}", "split the data")
    buffer = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    offset = 0
    while offset < len(buffer):
        chunk = file.read(min(_READ_CHUNK_BYTES, len(buffer) - offset))
        if not chunk:
            raise InputError(f"a {dtype} array of shape {shape} is truncated: {offset:,} of {len(buffer):,} bytes")
        buffer[offset : offset + len(chunk)] = np.frombuffer(chunk, np.uint8)
        offset += len(chunk)
    array = np.ndarray(shape, dtype, buffer, order="F" if is_fortran_order else "C")
    return array.astype(dtype.newbyteorder("="), copy=False)


def read_npz(path: PathLike, required_names: tuple[str, ...], format_hint: str) -> dict[str, np.ndarray]:
    """Reads some arrays of an `.npz` archive.

    Args:
        path: The archive.
        required_names: The arrays that it must have.
        format_hint: A description of the expected arrays, for messages.

    Returns:
        The required arrays by name, and `labels` if the archive has it.

    Raises:
        InputError: The archive is unreadable, lacks a required array, or exceeds a size limit.
    """
    try:
        with locate_errors(file=path), zipfile.ZipFile(path) as archive:
            all_members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
            if not all_members.keys() >= set(required_names):
                raise InputError(f"the archive holds {list(all_members)}; {format_hint}")
            member_by_name = {name: all_members[name] for name in (*required_names, "labels") if name in all_members}
            _check_expanded_size(list(member_by_name.values()))
            return {name: _read_member(archive, member) for name, member in member_by_name.items()}
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read the file: {error.strerror or error}", file=path) from None
    except _ZIP_ERRORS as error:
        raise InputError(f"not a whole .npz archive ({error}); {format_hint}", file=path) from None


def check_label_array(path: PathLike, labels: np.ndarray, expected_count: int) -> None:
    """Raises `InputError` unless the labels from `path` are a vector of `expected_count` integers or strings."""
    if labels.shape != (expected_count,) or labels.dtype.kind not in "iuU":
        cause = f"'labels' must be {expected_count} integers or strings, got {labels.dtype} {labels.shape}"
        raise InputError(cause, file=path)


def _read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Returns the shape of the array, whether it is in Fortran order, and its dtype."""
    try:
        length_field_bytes, parse_header = _HEADER_FORMAT_BY_VERSION[np.lib.format.read_magic(file)]
    except (ValueError, KeyError):
        raise InputError("expected an array in .npy format, version 1 or 2") from None
    length_field = file.read(length_field_bytes)
    header_length = int.from_bytes(length_field, "little")
    if header_length > limits.MAX_NPY_HEADER_BYTES:
        raise InputError(f"the .npy header has {header_length:,} bytes; the limit is {limits.MAX_NPY_HEADER_BYTES:,}")
    header = length_field + file.read(header_length)
    try:
        shape, is_fortran_order, dtype = parse_header(io.BytesIO(header))
        np.broadcast_shapes(shape)  # Rejects negative sizes, overflow and too many dimensions.
    except _HEADER_ERRORS:
        raise InputError("the .npy header is malformed") from None
    if dtype.kind not in "biufcSU":
        raise InputError(f"expected only numbers and strings, got dtype {dtype}")
    return shape, is_fortran_order, dtype


def _check_expanded_size(members: list[zipfile.ZipInfo]) -> None:
    """Checks the declared sizes, which suffices because zipfile never returns more than a member's `file_size`."""
    expanded_bytes = sum(member.file_size for member in members)
    check_expansion(
        expanded_bytes,
        sum(member.compress_size for member in members),
        max_ratio=limits.ARCHIVE_COMPRESSION_RATIO,
        exempt_bytes=limits.ARCHIVE_EXEMPT_BYTES,
        advice="write the archive with numpy.savez, which does not compress",
    )
    limits.check_memory(_COPIES_PER_ARRAY * expanded_bytes, "the archive", "split the data")


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        # NumPy writes only these two, and zipfile does not bound the output of the other decompressors.
        raise InputError(f"member {member.filename!r} has compression method {member.compress_type}; expected deflate")
    with archive.open(member) as file:
        try:
            array = read_npy(file)
        except InputError as error:
            raise InputError(f"member {member.filename!r}: {error.cause}") from None
        if file.read(1):  # zipfile verifies the CRC only at the end of the member.
            raise InputError(f"member {member.filename!r} has more data than its shape {array.shape} holds")
    return array


def _check_frames_and_lengths(frames: np.ndarray, lengths: np.ndarray) -> None:
    is_matrix = frames.ndim == 2 and frames.shape[1] > 0 and frames.dtype.kind in "biuf"
    if not is_matrix or lengths.ndim != 1 or lengths.dtype.kind not in "iu":
        raise InputError(
            f"'frames' is {frames.dtype} {frames.shape} and 'lengths' is {lengths.dtype} {lengths.shape}; "
            f"{_FRAMES_FORMAT_HINT}"
        )
    total_length = lengths.sum(dtype=np.float64)  # An integer sum could overflow to the frame count.
    if lengths.min(initial=0) < 0 or total_length != len(frames):
        raise InputError(f"'lengths' must be counts that add up to the {len(frames)} frames, got {total_length:.0f}")
    required_bytes = _BYTES_PER_SEQUENCE * len(lengths) + _BYTES_PER_LABEL * len(frames)
    operation = f"reading {len(frames):,} frames in {len(lengths):,} sequences"
    limits.check_memory(required_bytes, operation, "split the data")
