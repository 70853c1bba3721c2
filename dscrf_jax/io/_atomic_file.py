"""Atomic replacement of an output file."""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path

from dscrf_jax.errors import InputError
from dscrf_jax.serialization import PathLike


@contextlib.contextmanager
def replace_atomically(path: PathLike) -> Iterator[Path]:
    """Yields a temporary path to write, and renames it to `path` if the block succeeds.

    A device or a pipe, such as `/dev/stdout`, is written directly. An `OSError` is raised as `InputError`.
    """
    target_path = Path(path)
    is_device = target_path.exists() and not target_path.is_file()
    write_path = target_path if is_device else target_path.resolve().with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield write_path
        if not is_device:
            write_path.replace(target_path.resolve())
    except OSError as error:
        raise InputError(f"cannot write the file: {error.strerror}", file=path) from None
    finally:
        if not is_device and write_path.exists():
            write_path.unlink()
