"""A pytest plugin that checks the package's jaxtyping shape annotations at run time.

It uses `sys.monitoring` instead of jaxtyping's import hook, whose wrappers numba cannot compile. A call is checked when
it returns, so a function may reject a wrong shape with its own error. A mismatch fails the test that made the call.
"""

import collections
import contextlib
import gc
import importlib
import inspect
import sys
import threading
import types
import typing
from pathlib import Path

import jaxtyping
import pytest

import dscrf_jax

MAX_CHECKS_PER_TEST = 10  # Of each function, which bounds the cost in inner loops.
TOOL_ID = 4
EVENTS = sys.monitoring.events


def find_shape_annotations(annotation):
    """Returns a shape-only annotation for each jaxtyping array among the alternatives of `annotation`."""
    if isinstance(annotation, typing.TypeAliasType):
        try:
            return find_shape_annotations(annotation.__value__)
        except NameError:  # It names a type that is imported only for mypy.
            return []
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return [shape for member in typing.get_args(annotation) for shape in find_shape_annotations(member)]
    if isinstance(annotation, type) and issubclass(annotation, jaxtyping.AbstractArray):
        return [jaxtyping.Shaped[typing.Any, annotation.dim_str]]
    return []


def pair_arrays_with_shapes(name, value, annotation):
    """Yields `(name, array, allowed shapes)` for an array, or for the arrays in a tuple of fixed length."""
    members = typing.get_args(annotation)
    if typing.get_origin(annotation) is tuple and isinstance(value, tuple) and Ellipsis not in members:
        for index, (item, member) in enumerate(zip(value, members, strict=False)):
            yield from pair_arrays_with_shapes(f"{name}[{index}]", item, member)
    elif hasattr(value, "shape") and hasattr(value, "dtype") and (shapes := find_shape_annotations(annotation)):
        yield name, value, shapes


class ShapeChecker:
    def __init__(self):
        self.annotations = {}  # By code object.
        self.check_counts = collections.Counter()
        self.thread_state = threading.local()
        self.mismatches = {}

    def watch(self, function):
        with contextlib.suppress(NameError):  # An annotation names a type that is imported only for mypy.
            annotations = function.__annotations__
            is_generator = inspect.isgeneratorfunction(function)
            is_in_package = function.__code__.co_filename.startswith(dscrf_jax.__path__[0])
            is_wrapper = hasattr(function, "__wrapped__")
            if "jaxtyping" in repr(annotations) and not is_generator and is_in_package and not is_wrapper:
                self.annotations[function.__code__] = annotations
                sys.monitoring.set_local_events(TOOL_ID, function.__code__, EVENTS.PY_START | EVENTS.PY_RETURN)

    def record_arguments(self, code, _offset):
        self.check_counts[code] += 1
        if self.check_counts[code] > MAX_CHECKS_PER_TEST:
            return sys.monitoring.DISABLE
        frame = sys._getframe(1)
        vars(self.thread_state)[code] = (id(frame), dict(frame.f_locals))

    def check_call(self, code, _offset, return_value):
        frame_id, values_by_name = vars(self.thread_state).pop(code, (None, None))
        if frame_id != id(sys._getframe(1)):
            return sys.monitoring.DISABLE if self.check_counts[code] > MAX_CHECKS_PER_TEST else None
        values_by_name["return"] = return_value
        arrays = [
            entry
            for name, annotation in self.annotations[code].items()
            for entry in pair_arrays_with_shapes(name, values_by_name.get(name), annotation)
        ]
        with jaxtyping.jaxtyped("context"):
            for name, array, shapes in arrays:
                try:
                    mismatch_description = (
                        None if any(isinstance(array, shape) for shape in shapes) else "does not match"
                    )
                except jaxtyping.AnnotationError:
                    mismatch_description = "has an expression with an unbound axis in"
                if mismatch_description is not None:
                    all_shapes = {other_name: other_array.shape for other_name, other_array, _ in arrays}
                    location = f"{code.co_filename}:{code.co_firstlineno} {code.co_qualname}"
                    self.mismatches[location] = (
                        f"{name} {mismatch_description} {shapes[0].dim_str!r}; the shapes are {all_shapes}"
                    )
                    break

    def reset(self):
        self.check_counts.clear()
        self.mismatches.clear()
        sys.monitoring.restart_events()


@pytest.fixture(scope="session")
def shape_checker():
    package_directory = Path(dscrf_jax.__file__).parent
    for path in sorted(package_directory.rglob("*.py")):
        name_parts = path.relative_to(package_directory.parent).with_suffix("").parts
        # PyTorch is optional and slow to import. The tests that use it have imported it during collection.
        if name_parts[1] != "torch" and name_parts[-1] != "__main__":
            importlib.import_module(".".join(name_parts).removesuffix(".__init__"))
    checker = ShapeChecker()
    sys.monitoring.use_tool_id(TOOL_ID, "shape checks")
    sys.monitoring.register_callback(TOOL_ID, EVENTS.PY_START, checker.record_arguments)
    sys.monitoring.register_callback(TOOL_ID, EVENTS.PY_RETURN, checker.check_call)
    for candidate in gc.get_objects():
        if type(candidate) is types.FunctionType and (candidate.__module__ or "").startswith("dscrf_jax"):
            checker.watch(candidate)
    return checker


@pytest.fixture(scope="session", autouse=True)
def start_shape_checks(shape_checker):
    """Starts before the fixtures of a module, so that their calls are checked too."""


@pytest.fixture(autouse=True)
def check_shapes(shape_checker):
    yield
    mismatches = [
        f"{location}: {mismatch_description}" for location, mismatch_description in shape_checker.mismatches.items()
    ]
    shape_checker.reset()
    if mismatches:
        pytest.fail("\n".join(["shape annotations do not hold:", *mismatches]), pytrace=False)
