"""A JSON description and named arrays in one file, whose arrays need no parsing. Reading it runs no code.

    prefix      the signature, the format version (uint32), and the sizes of the header and the body (uint64)
    header      JSON: the description, and each array's dtype, shape and offset from the aligned end of the header
    arrays      in C order, each aligned to 64 bytes
    checksum    the CRC-32 (uint32) of the sums of the uint64 words of each 4,096-byte block of the body

The body is everything before the checksum, padded with zeros to whole blocks. All numbers are little-endian. The block
sums make verification 25 times as fast as a CRC-32 of the bytes.
"""

import contextlib
import json
import math
import mmap
import os
import shutil
import struct
import tempfile
import zlib
from io import BufferedIOBase, BytesIO
from pathlib import Path

import numpy as np

from dscrf_jax.batching import round_up
from dscrf_jax.errors import ModelError
from dscrf_jax.serialization._arrays import Arrays
from dscrf_jax.serialization._compatibility import check_format_version
from dscrf_jax.serialization._file_system import PathLike, sync_paths
from dscrf_jax.serialization._json import Description
from dscrf_jax.serialization._migrations import FORMAT_VERSION, migrate

_SIGNATURE = b"\x89DSCRF\r\n"  # As in PNG, a transfer in text mode changes it.
_CRFSUITE_SIGNATURE = b"lCRF"
_PREFIX_STRUCT = struct.Struct("<8sIQQ")
_CHECKSUM_STRUCT = struct.Struct("<I")
_ALIGNMENT_BYTES = 64
_BLOCK_BYTES = 4096
_BLOCKS_PER_READ = 64
_MAX_IN_MEMORY_BYTES = 2**24


def write_mapped_file(path: Path, description: Description, arrays: Arrays) -> None:
    """Writes JSON values and numeric arrays to a new file, and flushes it to the disk."""
    arrays = {name: np.ascontiguousarray(array, array.dtype.newbyteorder("<")) for name, array in arrays.items()}
    layouts = {}
    data_size = 0
    for name, array in arrays.items():
        layouts[name] = {"dtype": array.dtype.str, "shape": array.shape, "offset": data_size}
        data_size += round_up(array.nbytes, _ALIGNMENT_BYTES)
    header = json.dumps({"description": description, "arrays": layouts}).encode("ascii")
    body_size = round_up(_get_data_offset(len(header)) + data_size, _BLOCK_BYTES)
    with path.open("x+b") as file:
        file.write(_PREFIX_STRUCT.pack(_SIGNATURE, FORMAT_VERSION, len(header), body_size) + header)
        for array in arrays.values():
            file.write(bytes(-file.tell() % _ALIGNMENT_BYTES))
            file.write(array.data)
        file.write(bytes(body_size - file.tell()))
        file.write(_compute_checksum(file, body_size))
    sync_paths(path)


def read_mapped_file(path: PathLike) -> tuple[Description, Arrays]:
    """Verifies a file, and returns its description and its read-only arrays in the current format version.

    The arrays are views of a private copy, so a later change of the file does not affect them.

    Raises:
        ModelError: The file is unreadable, of another format, truncated, damaged, or from a newer release.
    """
    try:
        with Path(path).open("rb") as file:
            buffer = _copy_verified_content(file, path)
        _, version, header_size, _ = _PREFIX_STRUCT.unpack_from(buffer)
        header = json.loads(buffer[_PREFIX_STRUCT.size : _PREFIX_STRUCT.size + header_size])
        arrays = {}
        for name, layout in header["arrays"].items():
            offset = _get_data_offset(header_size) + layout["offset"]
            values = np.frombuffer(buffer, np.dtype(layout["dtype"]), math.prod(layout["shape"]), offset)
            arrays[name] = values.reshape(layout["shape"])
        return migrate(version, header["description"], arrays)
    except OSError as error:
        raise ModelError(f"cannot load the model at {path}: {error.strerror or error}") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ModelError(f"the model at {path} is damaged: {error}") from error


def _copy_verified_content(file: BufferedIOBase, path: PathLike) -> bytes | mmap.mmap:
    """Copies a small file to memory, and a large one to a mapped temporary file, whose unused pages are not resident.

    Mapping the original would give wrong weights or SIGBUS once it is overwritten in place.
    """
    if _read_body_size(file, path) > _MAX_IN_MEMORY_BYTES:
        # Without a writable temporary directory that has enough space, the copy is in memory.
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as temporary_file:
            file.seek(0)
            shutil.copyfileobj(file, temporary_file)
            _verify_checksum(temporary_file, path)
            return mmap.mmap(temporary_file.fileno(), 0, access=mmap.ACCESS_READ)
    file.seek(0)
    content = file.read()
    _verify_checksum(BytesIO(content), path)
    return content


def _verify_checksum(file: BufferedIOBase, path: PathLike) -> None:
    if _compute_checksum(file, _read_body_size(file, path)) != file.read():
        raise ValueError("its checksum does not match")


def _read_body_size(file: BufferedIOBase, path: PathLike) -> int:
    """Checks the signature, the version and the file size, and returns the size of the body."""
    file_size = file.seek(0, os.SEEK_END)
    file.seek(0)
    prefix = file.read(_PREFIX_STRUCT.size)
    if not prefix or not _SIGNATURE.startswith(prefix[: len(_SIGNATURE)]):
        advice = "give the directory that save wrote, or a file from dscrf export --format portable"
        if prefix.startswith(_CRFSUITE_SIGNATURE):
            advice = "import a CRFsuite model with dscrf convert or dscrf_jax.from_crfsuite"
        raise ModelError(f"{path} is not a model: it lacks the signature of a portable model file; {advice}")
    if len(prefix) < _PREFIX_STRUCT.size:
        raise ModelError(f"the model at {path} is truncated: it has only {file_size} bytes")
    _, version, _, body_size = _PREFIX_STRUCT.unpack(prefix)
    check_format_version(path, version)
    if file_size < (expected_size := body_size + _CHECKSUM_STRUCT.size):
        raise ModelError(f"the model at {path} is truncated: it has {file_size:,} of {expected_size:,} bytes")
    return body_size


def _compute_checksum(file: BufferedIOBase, body_size: int) -> bytes:
    """Reads the body through a small buffer, which unlike a mapping does not add to the resident memory."""
    file.seek(0)
    buffer = np.empty((_BLOCKS_PER_READ, _BLOCK_BYTES // 8), "<u8")
    checksum = 0
    for remaining_blocks in range(body_size // _BLOCK_BYTES, 0, -_BLOCKS_PER_READ):
        blocks = buffer[:remaining_blocks]
        file.readinto(blocks.data)
        checksum = zlib.crc32(blocks.sum(1).astype("<u8").tobytes(), checksum)
    return _CHECKSUM_STRUCT.pack(checksum)


def _get_data_offset(header_size: int) -> int:
    return round_up(_PREFIX_STRUCT.size + header_size, _ALIGNMENT_BYTES)
