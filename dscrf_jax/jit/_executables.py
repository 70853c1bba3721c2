"""Saves and loads compiled executables. Any failure is a cache miss."""

import contextlib
import copyreg
import functools
import hashlib
import math
import os
import pickle
import uuid
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax._src import config
from jax._src.lax import linalg
from jax._src.lib import cpu_sparse
from jax.experimental import serialize_executable
from jax.experimental.layout import Layout

from dscrf_jax import cache

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def is_enabled() -> bool:
    """Returns whether the settings allow storing executables, and the directory is usable. Else JAX's cache applies."""
    is_remote = "://" in (config.compilation_cache_dir.value or "")
    is_requested = os.environ.get("DSCRF_STORE_EXECUTABLES", "true").lower() not in ("0", "false")
    if not is_requested or not config.enable_compilation_cache.value or is_remote:
        return False
    try:
        _get_directory()
    except OSError:
        return False
    return True


def is_writable() -> bool:
    """Returns whether an enabled store can take new executables."""
    return os.access(_get_directory(), os.W_OK)


def load_executable(key: str, dynamic_args: tuple[Any, ...]) -> jax.stages.Compiled | None:
    """Returns the executable that was saved under `key` for arguments like `dynamic_args`, or None."""
    with contextlib.suppress(Exception):  # Each backend has its own errors.
        entry = _open_store(key).get(key)
        if entry is not None:
            serialized, output_structure, platform, device_id = pickle.loads(zlib.decompress(entry[_CHECKSUM_BYTES:]))
            _prepare_custom_calls(serialized)
            devices = [device for device in jax.devices(platform) if device.id == device_id]
            input_structure = jax.tree.structure((dynamic_args, {}))
            executable = serialize_executable.deserialize_and_load(
                serialized, input_structure, output_structure, platform, devices
            )
            if jax.tree.leaves(executable.in_avals) == list(map(jax.typeof, jax.tree.leaves(dynamic_args))):
                return executable
    return None


def rename_uniquely(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a wrapper whose name is new, so that its program is in none of JAX's caches.

    An executable that JAX has loaded from its own cache is serialized without its machine code, and fails when it runs.
    """

    @functools.wraps(function, updated=())
    def call_function(*args: Any) -> Any:
        return function(*args)

    call_function.__name__ += f"_{uuid.uuid4().hex}"
    return call_function


def compile_and_save(key: str, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """Compiles a function from `rename_uniquely`, and saves the executable here instead of in JAX's cache."""
    with config.persistent_cache_min_compile_time_secs(math.inf):  # It applies to this thread only.
        executable = lowered.compile()
    _save_executable(key, executable)
    return executable


def _save_executable(key: str, executable: jax.stages.Compiled) -> None:
    """Saves an executable, unless it runs on several devices or cannot be serialized, as with a host callback."""
    with contextlib.suppress(Exception):
        store = _open_store(key)
        [device] = executable.runtime_executable().local_devices()  # type: ignore[union-attr]
        # JAX compares this singleton by identity, but pickles it by value. Loaded outputs would get an unequal type.
        copyreg.pickle(type(Layout.AUTO), lambda _: (getattr, (Layout, "AUTO")))
        serialized, _, output_structure = serialize_executable.serialize(executable)
        payload = zlib.compress(pickle.dumps((serialized, output_structure, device.platform, device.id)), 1)
        store.put(key, _compute_checksum(key, payload) + payload)


def _prepare_custom_calls(serialized: bytes) -> None:
    """Sets up the CPU kernels that an executable names, which JAX otherwise does while it traces and lowers."""
    if b"lapack_" in serialized:
        linalg.initialize_lapack()  # It imports `scipy.linalg`. Without it, the executable calls a null pointer.
    if b"cpu_csr_" in serialized:
        linalg.register_module_custom_calls(cpu_sparse)


def _open_store(key: str) -> cache.CompilationCache:
    """Returns the store, which accepts only an intact entry that was saved under `key`."""

    def check_entry(entry: bytes) -> None:
        if entry[:_CHECKSUM_BYTES] != _compute_checksum(key, entry[_CHECKSUM_BYTES:]):
            raise ValueError(f"the checksum of entry {key} does not match")

    max_bytes = config.compilation_cache_max_size.value
    return cache.CompilationCache(
        _get_directory(), cache.DEFAULT_MAX_BYTES if max_bytes == -1 else max_bytes, check_entry
    )


def _get_directory() -> Path:
    return cache.get_executable_directory(config.compilation_cache_dir.value)


def _compute_checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()
