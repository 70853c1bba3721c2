"""Errors and warning categories. The command prints errors without a traceback."""

import contextlib
import importlib
import numbers
import os
import shlex
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

_PACKAGE_PREFIX = f"{Path(__file__).parent}{os.sep}"


class Location(TypedDict, total=False):
    """The location fields of an `InputError`, as keyword arguments."""

    dataset: str | None
    sequence_index: int | None
    token_index: int | None
    file: str | os.PathLike[str] | None
    line: int | None
    unit: str


class DscrfError(Exception):
    """Base of every error that this package raises deliberately."""


class InputError(DscrfError, ValueError):
    """Data or a setting cannot be used. The message is the location followed by the cause.

    A field that does not apply is None.

    Attributes:
        cause: The message without the location.
        dataset: The argument that holds the data if it is not the main one, such as `"X_dev"`.
        sequence_index: The index of the sequence in its data set, from 0.
        token_index: The index of the token or frame in its sequence, from 0.
        file: The name of the file.
        line: The line number in `file`, from 1.
        unit: What `sequence_index` counts: `"sequence"`, `"row"`, `"image"`, `"utterance"`, ...

    Examples:
        >>> str(InputError("the label is empty", dataset="X_dev", sequence_index=3, token_index=0))
        'X_dev: sequence 3, position 0: the label is empty'
    """

    dataset: str | None = None
    sequence_index: int | None = None
    token_index: int | None = None
    file: str | None = None
    line: int | None = None
    unit: str = "sequence"

    def __init__(self, cause: str, **location: Unpack[Location]) -> None:
        super().__init__(cause)
        self.cause = cause
        self.add_location(**location)

    def add_location(self, **location: Unpack[Location]) -> Self:
        """Sets the location fields that are not yet set.

        Args:
            **location: Values for the location attributes.

        Returns:
            This error.
        """
        for name, value in location.items():
            if value is not None and name not in vars(self):
                setattr(self, name, int(value) if isinstance(value, numbers.Integral) else str(value))
        return self

    def __str__(self) -> str:
        location: Any = {name: getattr(self, name) for name in Location.__annotations__}
        return ": ".join(filter(None, [format_location(**location), self.cause]))


class ModelError(DscrfError):
    """A model is missing, damaged or too new, or cannot be saved where asked."""


class NotFittedError(ModelError, AttributeError):
    """An estimator was used before `fit`."""


class TrainingError(DscrfError):
    """The optimiser diverged or made no progress, so `fit` produced no model."""


class DscrfWarning(UserWarning):
    """Base of every warning that this package issues.

    Attributes:
        error: For a warning about one location in the input, the `InputError` with that location and the cause.
    """

    def __init__(self, message: str | InputError) -> None:
        super().__init__(message)
        self.error = message if isinstance(message, InputError) else None


class ConvergenceWarning(DscrfWarning):
    """An optimiser reached `max_iterations` before it met its stopping rule."""


class ConstraintWarning(DscrfWarning):
    """`constraints="auto"` is disabled because a training label violates the label scheme."""


class DataWarning(DscrfWarning):
    """A part of the input was left out or corrected. The message gives the count and the cause."""


def format_location(**location: Unpack[Location]) -> str:
    """Formats a location for a message. A file replaces the data set, and a line replaces the indices.

    >>> format_location(file="train.txt", line=7, sequence_index=1)
    'train.txt, line 7'
    """
    file, line = location.get("file"), location.get("line")
    if line is not None:
        return f"line {line}" if file is None else f"{file}, line {line}"
    indices = []
    if location.get("sequence_index") is not None:
        indices.append(f"{location.get('unit', 'sequence')} {location['sequence_index']}")
    if location.get("token_index") is not None:
        indices.append(f"position {location['token_index']}")
    return ": ".join(filter(None, [str(file or location.get("dataset") or ""), ", ".join(indices)]))


@contextlib.contextmanager
def locate_errors(**location: Unpack[Location]) -> Iterator[None]:
    """Adds these fields to an `InputError` raised in the block, except those that it already has."""
    try:
        yield
    except InputError as error:
        error.add_location(**location)
        raise


def warn(message: str | InputError, category: type[DscrfWarning]) -> None:
    """Issues a warning that is attributed to the first caller outside this package."""
    warnings.warn(category(message), stacklevel=2, skip_file_prefixes=(_PACKAGE_PREFIX,))


def import_optional(name: str, extra: str) -> Any:
    """Imports the module `name`. If it is missing, raises `DscrfError` with the command that installs `extra`."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        # Only this interpreter's pip knows the name: the package is installed here, and is on no index.
        command = shlex.join([sys.executable, "-m", "pip", "install", f"dscrf-jax[{extra}]"])
        raise DscrfError(f"this needs {name.partition('.')[0]}, from the '{extra}' extra: {command}") from error
