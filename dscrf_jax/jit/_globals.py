"""Describes the module and class attributes that a traced function can read, since a user or a test may replace one."""

import dataclasses
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

PACKAGE = "dscrf_jax"
# The packages whose source or version is part of a key.
VERSIONED_PACKAGES = frozenset({PACKAGE, "builtins", "flax", "jax", "jaxlib", "numpy", "optax"})
SCALAR_TYPES = frozenset({types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes, range})

_HOST_LIBRARIES = frozenset({"jaxtyping", "platformdirs", "regex", "scipy", "tqdm"})  # Traced code does not call them.
_KNOWN_PACKAGES = (VERSIONED_PACKAGES | _HOST_LIBRARIES | sys.stdlib_module_names) - {"unittest"}
_HOST_SUBPACKAGES = ("io", "jit", "serialization")  # They are never traced, and have registries that grow.


class UnkeyableError(Exception):
    """A value has no representation that identifies it in another process."""


def describe_globals(module_names: set[str]) -> list[tuple[str, list[object]]]:
    """Describes these modules of the package, and those that they refer to.

    Raises:
        UnkeyableError: An attribute holds code from outside `_KNOWN_PACKAGES`.
    """
    descriptions = {}
    pending_names = set(module_names)
    while pending_names:
        module_name = pending_names.pop()
        package, _, submodule = module_name.partition(".")
        is_traced = package == PACKAGE and submodule and submodule.partition(".")[0] not in _HOST_SUBPACKAGES
        if is_traced and module_name not in descriptions:
            descriptions[module_name] = [
                (name, _describe_value(value, pending_names))
                for name, value in _list_attributes(sys.modules[module_name])
            ]
    return sorted(descriptions.items())  # type: ignore[arg-type]


def _list_attributes(module: types.ModuleType) -> Iterator[tuple[str, Any]]:
    """Yields the attributes of a module and of its classes, regardless of what has been imported or used so far."""
    lazy_names = getattr(module, "__all__", ()) if "__getattr__" in vars(module) else ()
    attributes = {name: getattr(module, name) for name in lazy_names} | vars(module)
    for name, value in sorted(attributes.items()):
        is_submodule = isinstance(value, types.ModuleType) and value.__name__ == f"{module.__name__}.{name}"
        if name.startswith("__") or is_submodule:
            continue
        yield name, value
        if isinstance(value, type) and value.__module__ == module.__name__:
            for member_name, member in list(vars(value).items()):
                if not member_name.startswith("__") or isinstance(member, types.FunctionType):
                    yield f"{name}.{member_name}", member


def _describe_value(value: Any, module_names: set[str]) -> object:
    """Describes data by its contents and code by its name, and adds the modules of the code to `module_names`."""
    if type(value) in SCALAR_TYPES:
        return value
    if isinstance(value, types.FunctionType):
        # `functools.wraps` copies the names of a function, but not those of its code.
        origin = _record_origin(value.__globals__.get("__name__", ""), module_names)
        return origin, value.__code__.co_qualname, _describe_value(vars(value).get("__wrapped__"), module_names)
    if isinstance(value, type):
        return _record_origin(value.__module__, module_names), value.__qualname__
    if isinstance(value, types.ModuleType):
        module_names.add(value.__name__)
        return value.__name__
    if callable(value):
        _record_origin(type(value).__module__, module_names)
    parts = [_describe_value(part, module_names) for part in _list_parts(value)]
    return type(value).__name__, sorted(parts, key=repr) if isinstance(value, set | frozenset) else parts


def _list_parts(value: Any) -> list[Any]:
    match value:
        case tuple() | list() | set() | frozenset():
            return list(value)
        case dict():
            return list(value.items())
        case np.generic() | np.ndarray():
            return [value.dtype.str, value.shape, value.tobytes()]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case property():
            return [value.fget]
        case functools.cached_property():
            return [value.func]
        case classmethod() | staticmethod() | types.MethodType():
            return [value.__func__]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return [getattr(value, "__wrapped__", None)] if callable(value) else []


def _record_origin(module_name: str, module_names: set[str]) -> str:
    # The methods of a named tuple are generated in a namespace with this prefix.
    if module_name.partition(".")[0] not in _KNOWN_PACKAGES and not module_name.startswith("namedtuple_"):
        raise UnkeyableError
    module_names.add(module_name)
    return module_name
