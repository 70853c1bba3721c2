"""Detects gzip data, and limits how far any compressed input may expand."""

import io
import zlib

from dscrf_jax.errors import InputError

GZIP_MAGIC = b"\x1f\x8b"
READ_ERRORS = (OSError, EOFError, zlib.error)  # What reading a plain or gzipped file can raise.


def is_gzip_file(file: io.BufferedReader) -> bool:
    """Returns whether the next bytes of the file start a gzip stream. It consumes no input."""
    return file.peek(len(GZIP_MAGIC)).startswith(GZIP_MAGIC)


def make_read_error(error: Exception) -> InputError:
    """Converts one of `READ_ERRORS` to an `InputError` without a location."""
    return InputError(f"cannot read it: {getattr(error, 'strerror', None) or error}")


def check_expansion(
    expanded_bytes: int, compressed_bytes: int, *, max_ratio: int, exempt_bytes: int, advice: str
) -> None:
    """Rejects a decompression bomb.

    Args:
        expanded_bytes: The size of the data after decompression.
        compressed_bytes: Its size in the file.
        max_ratio: The limit on `expanded_bytes / compressed_bytes`.
        exempt_bytes: Data that expands to at most this size may have any ratio.
        advice: What the user can do instead, for the error message.

    Raises:
        InputError: The data exceeds both `exempt_bytes` and `max_ratio`.
    """
    if expanded_bytes > max(exempt_bytes, max_ratio * compressed_bytes):
        raise InputError(
            f"the data expands from {compressed_bytes:,} to {expanded_bytes:,} bytes, over the limit of {max_ratio} "
            f"times its compressed size, which applies above {exempt_bytes:,} bytes; {advice}"
        )
