"""The key of a stored executable: a digest of everything that tracing and compiling depend on."""

import dataclasses
import enum
import functools
import hashlib
import os
import pkgutil
import sys
import types
from collections.abc import Callable, Hashable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import config, dtypes, xla_bridge
from jax._src.lib import xla_client

from dscrf_jax import limits
from dscrf_jax.jit._globals import PACKAGE, SCALAR_TYPES, VERSIONED_PACKAGES, UnkeyableError, describe_globals

# The static arguments, the structure and the leaf types of the others, and JAX's trace context.
Signature = tuple[tuple[Any, ...], Any, tuple[Hashable, ...], tuple[Any, ...]]

_PACKAGE_DIRECTORY = sys.modules[PACKAGE].__path__[0]
# The containers whose class is not importable from `VERSIONED_PACKAGES` under its own name.
_UNNAMED_TYPES = (functools.partial, types.MethodType, jax.tree_util.PyTreeDef, jax.Device)
_COMPILER_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
# The options that these prefixes match do not affect a program.
_IGNORED_OPTIONS = (
    "jax_log",
    "jax_explain_",
    "jax_compilation_cache_",
    "jax_persistent_cache_min_",
    "jax_traceback_",
    "jax_pallas_",
)
# The axis environment is empty outside of a transformation, and the package has no Pallas kernels.
_IGNORED_CONTEXTS = ("axis_env_state", "pallas_")


def compute_key(function: Callable[..., Any], options: object, signature: Signature) -> str | None:
    """Computes the key of a call.

    Args:
        function: The function before `jax.jit`.
        options: The options of `jax.jit`.
        signature: The call's signature.

    Returns:
        A file name. It is None if the call involves code outside `VERSIONED_PACKAGES`, an object whose value is
        unknown, or several devices or processes; if the source has changed since the import; or if JIT is disabled.
    """
    if jax.config.jax_disable_jit or jax.process_count() > 1:
        return None
    *arguments, trace_context = signature
    encoder = _Encoder()
    try:
        call = encoder.encode((function, options, arguments, _get_configuration(trace_context)))
        description = (call, describe_globals(encoder.module_names), _describe_environment())
    except (UnkeyableError, RecursionError, OSError, metadata.PackageNotFoundError):
        return None
    return hashlib.sha256(repr(description).encode()).hexdigest()


class _Encoder:
    """Converts values to nested lists of scalars, which are equal only if tracing cannot tell the values apart.

    Attributes:
        module_names: The modules that define the functions and classes that it has encoded.
    """

    def __init__(self) -> None:
        self.module_names: set[str] = set()

    def encode(self, value: Any) -> object:
        if type(value) in SCALAR_TYPES:
            return value
        if isinstance(value, types.FunctionType):
            return self._encode_function(value)
        if isinstance(value, np.dtype | dtypes.ExtendedDType | jax.sharding.AbstractMesh):
            return ["repr", repr(value)]
        if isinstance(value, jax.sharding.Sharding) and value.num_devices == 1:
            return ["sharding", repr(value), self.encode(list(value.device_set))]
        contents = _get_contents(value)
        if contents is None:
            return self._encode_name(value)
        kind = type(value)
        kind_name = kind.__name__ if kind in _UNNAMED_TYPES else self._encode_name(kind)
        encoded_contents = list(map(self.encode, contents))
        return [kind_name, sorted(encoded_contents, key=repr) if isinstance(value, frozenset) else encoded_contents]

    def _encode_function(self, function: types.FunctionType) -> object:
        """Identifies the code by its position in a versioned file, and adds the values that the function captured."""
        code = function.__code__
        if code.co_filename != function.__globals__.get("__file__"):
            raise UnkeyableError
        module_name = self._record_module(function.__globals__["__name__"])
        try:
            captured_values = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError:  # A cell is empty.
            raise UnkeyableError from None
        position = [module_name, code.co_qualname, code.co_firstlineno, code.co_linetable, code.co_code]
        return ["function", position, self.encode((captured_values, function.__defaults__, function.__kwdefaults__))]

    def _encode_name(self, value: Any) -> object:
        """Encodes a class or a wrapped function by its import path."""
        if isinstance(value, type) and value.__module__ == "builtins":
            return ["name", value.__qualname__]
        try:
            import_path = f"{self._record_module(value.__module__)}:{value.__qualname__}"
            is_importable = pkgutil.resolve_name(import_path) is value
        except (AttributeError, ImportError, ValueError):
            raise UnkeyableError from None
        if not is_importable:
            raise UnkeyableError
        return ["name", import_path]

    def _record_module(self, module_name: str) -> str:
        if module_name.partition(".")[0] not in VERSIONED_PACKAGES:
            raise UnkeyableError
        self.module_names.add(module_name)
        return module_name


def _get_contents(value: Any) -> list[Any] | None:
    """Returns the values that, with its type, determine `value`. It is None if the type is not a known container."""
    match value:
        case enum.Enum():
            return [value.name]
        case tuple() | list() | frozenset():
            return list(value)
        case dict():
            return list(value.items())
        case slice():
            return [value.start, value.stop, value.step]
        case np.generic() | np.ndarray() if not value.dtype.hasobject:
            return [value.dtype, value.shape, value.tobytes()]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case types.MethodType():
            return [value.__func__, value.__self__]
        case jax.tree_util.PyTreeDef():
            return [value.node_data(), value.children()]
        case jax.Device():
            return [value.platform, value.id]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return None


def _get_configuration(trace_context: tuple[Any, ...]) -> list[tuple[str, Any]]:
    """Returns JAX's options, and the rest of the trace context, such as the state of `chain.optimistic`."""
    options = jax.config.values
    contexts = [
        (name, value)
        for name, value in zip(config.trace_context_names(), trace_context, strict=True)
        if name not in options and not name.startswith(_IGNORED_CONTEXTS)
    ]
    return contexts + [(name, options[name]) for name in sorted(options) if not name.startswith(_IGNORED_OPTIONS)]


def _describe_environment() -> list[object]:
    """Describes the source, the libraries, the hardware and the compiler's flags."""
    source_files = sorted(_scan_source_files(_PACKAGE_DIRECTORY), key=lambda entry: entry.path)
    import_time = sys.modules[PACKAGE].IMPORT_TIME
    # After an edit, it is unknown whether a module was imported from the old or from the new file. A copy or a
    # hard link may keep the modification time, but not the change time.
    if not source_files or any(
        max(entry.stat().st_mtime, entry.stat().st_ctime) > import_time for entry in source_files
    ):
        raise UnkeyableError
    return [
        _hash_files(tuple(entry.path for entry in source_files)),
        sys.version,
        [_get_version(package) for package in sorted(VERSIONED_PACKAGES - {PACKAGE, "builtins"})],
        [_describe_backend(platform) for platform in sorted(xla_bridge.backends())],
        jax.default_backend(),
        limits.get_core_count(),
        [os.environ.get(name) for name in _COMPILER_VARIABLES],
    ]


def _scan_source_files(directory: str) -> Iterator[os.DirEntry[str]]:
    for entry in list(os.scandir(directory)):
        if entry.name.endswith(".py"):
            yield entry
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _scan_source_files(entry.path)


@functools.cache
def _hash_files(paths: tuple[str, ...]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        digest.update(os.fsencode(path.removeprefix(_PACKAGE_DIRECTORY)) + b"\0" + Path(path).read_bytes() + b"\0")
    return digest.hexdigest()


def _get_version(package: str) -> str:
    """Prefers the version of the imported package to the installed one, which may be newer."""
    return getattr(sys.modules.get(package), "__version__", None) or _read_installed_version(package)


_read_installed_version = functools.cache(metadata.version)


@functools.cache
def _describe_backend(platform: str) -> tuple[object, ...]:
    """The topology's fingerprint covers the processor's model and instruction set."""
    devices = jax.devices(platform)
    try:
        fingerprint = xla_client.get_topology_for_devices(devices).fingerprint()
    except jax.errors.JaxRuntimeError:
        raise UnkeyableError from None
    return platform, devices[0].client.platform_version, [device.device_kind for device in devices], fingerprint
