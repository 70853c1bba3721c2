"""File system operations for output paths: checks to run before the work, locking, and durable writes."""

import contextlib
import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from dscrf_jax.errors import InputError

PathLike = str | os.PathLike[str]

PROBE_PREFIX = ".dscrf-probe-"

# `Path` collapses "gs://bucket" to "gs:/bucket", so the common schemes also match with one slash.
_URL = re.compile(r"[a-z][a-z0-9+.-]+://|(gs|gcs|s3a?|az|abfss?|hdfs|hf|https?|s?ftp|file):/", re.IGNORECASE)
# What a file system without fsync returns, as some FUSE, CIFS and virtual machine mounts do for a directory.
_FSYNC_UNSUPPORTED = {errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF}
_PROBE_BYTES = 4096


def resolve_local_path(path: PathLike) -> Path:
    """The absolute path, without symbolic links or "..". Raises `ValueError` for a URL or an empty path."""
    path_text = os.fsdecode(path)
    if not path_text:
        raise ValueError("the path is empty")
    if _URL.match(path_text):
        raise ValueError("URLs are not supported; use a local directory, or mount the storage")
    return Path(path_text).resolve()


def probe_directory(directory: Path) -> None:
    """Creates, syncs, renames and deletes a file as a write into `directory` would. Raises `OSError` on failure.

    Missing directories are created inside a uniquely named one, so that concurrent probes do not interfere.
    """
    existing_ancestor = next(parent for parent in (directory, *directory.parents) if os.path.lexists(parent))
    if not existing_ancestor.is_dir():
        raise NotADirectoryError(f"{existing_ancestor} is a file, not a directory")
    probe_root = existing_ancestor / f"{PROBE_PREFIX}{uuid.uuid4().hex}"
    probe_path = probe_root / directory.relative_to(existing_ancestor)
    try:
        probe_path.mkdir(parents=True)
        (probe_path / "written").write_bytes(bytes(_PROBE_BYTES))
        sync_paths(probe_path / "written", probe_path)
        (probe_path / "written").replace(probe_path / "renamed")
    except OSError as error:
        raise OSError(f"a test write in {existing_ancestor} failed: {error.strerror or error}") from error
    finally:
        shutil.rmtree(probe_root, ignore_errors=True)


def check_output_file(path: PathLike) -> None:
    """Checks that a file can be written, so that a caller can fail before the work. Leaves nothing behind.

    Args:
        path: A new or existing file in an existing directory, or a stream such as `/dev/stdout`.

    Raises:
        InputError: `path` is a URL or a directory, or it or its directory is not writable.
    """
    try:
        resolved_path = resolve_local_path(path)
        if resolved_path.is_dir():
            raise IsADirectoryError("it is a directory")
        if Path(path).exists() and not os.access(path, os.W_OK):
            raise PermissionError("it is read-only")
        if Path(path).exists() and not resolved_path.is_file():  # A pipe or a device.
            return
        if not resolved_path.parent.is_dir():
            raise FileNotFoundError("its directory does not exist")
        probe_directory(
            resolved_path.parent if resolved_path.exists() else resolved_path
        )  # The latter also tests the name.
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write the file: {error}", file=path) from None


def sync_paths(*paths: Path) -> None:
    """Flushes files and directories to the disk, where the file system supports that."""
    if os.name != "posix":
        return
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _FSYNC_UNSUPPORTED:
                raise
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def try_lock(lock_file: Path) -> Iterator[bool]:
    """Waits for an exclusive lock and yields True, or yields False if the file system or the platform has no locks.

    filelock is not used: without `flock` it falls back to a marker file, which outlives a killed process.
    """
    with contextlib.ExitStack() as stack:
        try:
            import fcntl

            fcntl.flock(stack.enter_context(lock_file.open("ab")), fcntl.LOCK_EX)
            is_locked = True
        except (ImportError, OSError):
            is_locked = False
        yield is_locked
