"""The package's directory in the user's cache, for compiled code and downloads."""

import contextlib
import math
import os
import stat
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs

DEFAULT_MAX_BYTES = 2**27  # For each of JAX's cache and the stored executables.
_EXECUTABLES_PREFIX = "dscrf-executables"
_BLOCK_BYTES = 4096  # An entry is counted in whole blocks, which also bounds the number of entries.
_EVICTION_FRACTION = 1 / 8
_ENTRY_SUFFIX, _ACCESS_TIME_SUFFIX = "-cache", "-atime"  # As in JAX's own cache, which may share the directory.
_WRITE_COUNTER = ".blocks-written"


def get_cache_directory() -> Path:
    """Returns the directory, creating it if needed. It is private to the user, since its compiled code is executed."""
    directory = platformdirs.user_cache_path("dscrf-jax")
    directory.mkdir(0o700, parents=True, exist_ok=True)
    return directory


def get_executable_directory(parent_directory: str | None) -> Path:
    """Returns this user's directory of stored executables, creating it if needed.

    Args:
        parent_directory: JAX's cache directory. If it is unset, `get_cache_directory()` is used.

    Raises:
        OSError: The directory cannot be created, or another user could have written the code in it.
    """
    user_id = os.geteuid() if os.name == "posix" else 0
    directory = Path(parent_directory or get_cache_directory(), f"{_EXECUTABLES_PREFIX}-{user_id}")
    directory.mkdir(0o700, parents=True, exist_ok=True)
    status = directory.stat()
    if os.name == "posix" and (status.st_uid != user_id or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)):
        raise PermissionError(f"{directory} is writable by another user")
    return directory


def enable_compilation_cache() -> None:
    """Turns on JAX's persistent compilation cache, stored by `CompilationCache`. Call it before importing JAX.

    The directory is `JAX_COMPILATION_CACHE_DIR` if that is set, and else `get_cache_directory()`.
    """
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        with contextlib.suppress(OSError):  # With a read-only home, every run compiles.
            if os.access(directory := get_cache_directory(), os.W_OK):
                os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory)
                os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(DEFAULT_MAX_BYTES))
                os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if "://" not in os.environ.get("JAX_COMPILATION_CACHE_DIR", ""):  # A remote cache is left to JAX.
        from jax._src import compilation_cache  # JAX has no public way to replace the storage.

        compilation_cache.get_file_cache = _open_compilation_cache


def _open_compilation_cache(path: str) -> tuple[Any, str]:
    from jax._src import compilation_cache, config

    max_bytes = config.compilation_cache_max_size.value
    decompress_executable = compilation_cache.decompress_executable
    return CompilationCache(Path(path), math.inf if max_bytes == -1 else max_bytes, decompress_executable), path


class CompilationCache:
    """A least-recently-used store with the interface and the file layout of JAX's own.

    JAX's never replaces a damaged entry, and scans the directory at every write. This one writes atomically, treats a
    damaged entry as a miss, and scans only after an eighth of `max_bytes` has been written, so that the amortised
    cost of a write is constant. It takes no lock, and an I/O error only loses an entry.

    Args:
        directory: Created at the first write.
        max_bytes: The limit of the entries' total size.
        validate: Raises if it is given a damaged entry.
    """

    def __init__(self, directory: Path, max_bytes: float, validate: Callable[[bytes], object]) -> None:
        self._path = directory  # JAX reads this attribute.
        self._max_bytes = max_bytes
        self._validate = validate

    def get(self, key: str) -> bytes | None:
        """The entry, or None if it is absent or damaged."""
        entry_path = self._path / f"{key}{_ENTRY_SUFFIX}"
        try:
            value = entry_path.read_bytes()
            self._validate(value)
        except Exception:  # The error's class depends on the compression library that JAX has found.
            return None
        with contextlib.suppress(OSError):
            os.utime(entry_path)
        return value

    def put(self, key: str, value: bytes) -> None:
        """Adds or replaces an entry."""
        if len(value) > self._max_bytes * (1 - _EVICTION_FRACTION):
            return
        temporary_file = (
            self._path / f".{uuid.uuid4().hex}{_ENTRY_SUFFIX}"
        )  # With this suffix, an orphan is evicted too.
        with contextlib.suppress(OSError):
            self._path.mkdir(parents=True, exist_ok=True)
            try:
                temporary_file.write_bytes(value)
                temporary_file.replace(self._path / f"{key}{_ENTRY_SUFFIX}")
            finally:
                temporary_file.unlink(missing_ok=True)
            if self._max_bytes < math.inf:
                self._record_write(len(value))

    def _record_write(self, byte_count: int) -> None:
        """The counter file gains a byte for each block written since the last eviction, by any process."""
        counter_file = self._path / _WRITE_COUNTER
        is_first_write = not counter_file.exists()
        with counter_file.open("ab") as file:
            file.write(bytes(_count_blocks(byte_count)))
            written_bytes = file.tell() * _BLOCK_BYTES
        if is_first_write or written_bytes >= self._max_bytes * _EVICTION_FRACTION:
            counter_file.write_bytes(b"")
            self._evict_entries()

    def _evict_entries(self) -> None:
        """Keeps the most recently used entries, and leaves room for the writes until the next eviction."""
        entries = []
        for entry_path in self._path.glob(f"*{_ENTRY_SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):  # Another process has evicted it.
                file_status = entry_path.stat()
                entries.append((file_status.st_mtime_ns, file_status.st_size, entry_path.name))
        total_bytes = 0
        for _, size, name in sorted(entries, reverse=True):
            total_bytes += _count_blocks(size) * _BLOCK_BYTES
            if total_bytes > self._max_bytes * (1 - _EVICTION_FRACTION):
                (self._path / name).unlink(missing_ok=True)
                (self._path / f"{name.removesuffix(_ENTRY_SUFFIX)}{_ACCESS_TIME_SUFFIX}").unlink(missing_ok=True)


def _count_blocks(byte_count: int) -> int:
    return max(1, math.ceil(byte_count / _BLOCK_BYTES))
