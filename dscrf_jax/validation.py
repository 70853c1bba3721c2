"""Checks of argument values. Each raises an `InputError` of the form `"<name> must be <rule>, got <value>"`."""

import math
import numbers
from collections.abc import Collection

import numpy as np

from dscrf_jax.errors import InputError


def check_argument(is_valid: bool | np.bool_, name: str, rule: str, value: object) -> None:
    """Checks any rule. The other functions of this module cover the common ones.

    Args:
        is_valid: Whether `value` satisfies the rule.
        name: The name of the parameter.
        rule: The requirement, as it follows "must be".
        value: The argument.

    Raises:
        InputError: `is_valid` is false.
    """
    if not is_valid:
        shown_value = value.item() if isinstance(value, np.generic) else value
        raise InputError(f"{name} must be {rule}, got {shown_value!r}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raises `InputError` unless the argument `name` is one of `choices`."""
    check_argument(isinstance(value, str) and value in choices, name, f"one of {', '.join(choices)}", value)


def check_flag(name: str, value: object) -> None:
    """Raises `InputError` unless the argument `name` is a boolean, 0 or 1."""
    check_argument(is_flag(value), name, "True or False", value)


def check_integer(name: str, value: object, minimum: float = -math.inf, maximum: float = math.inf) -> None:
    """Raises `InputError` unless the argument `name` is an integer in the closed range. A boolean is rejected."""
    number = _to_finite_number(value)
    is_valid = isinstance(number, numbers.Integral) and minimum <= int(number) <= maximum
    check_argument(is_valid, name, _describe_range("an integer", minimum, maximum), value)


def check_number(name: str, value: object, minimum: float = -math.inf, maximum: float = math.inf) -> None:
    """Raises `InputError` unless the argument `name` is a finite number in the closed range."""
    number = _to_finite_number(value)
    is_valid = number is not None and minimum <= number <= maximum
    check_argument(is_valid, name, _describe_range("a finite number", minimum, maximum), value)


def check_positive(name: str, value: object) -> None:
    """Raises `InputError` unless the argument `name` is a finite number greater than 0."""
    number = _to_finite_number(value)
    check_argument(number is not None and number > 0, name, "a finite number > 0", value)


def to_loss_matrix(loss: object, class_count: int) -> np.ndarray:
    """Implements `criteria.checked_loss`, which a portable model cannot import."""
    loss_matrix = np.asarray(loss, object)
    is_numeric = all(isinstance(entry, int | float | np.number) for entry in loss_matrix.flat)
    is_finite = is_numeric and np.isfinite(loss_matrix.astype(float)).all()
    if loss_matrix.shape != (class_count, class_count) or not is_finite:
        raise InputError(
            f"loss must be a {class_count} x {class_count} matrix of finite numbers, with one row per true class and "
            f"one column per predicted class, got {loss!r:.80}"
        )
    return loss_matrix.astype(float)


def is_flag(value: object) -> bool:
    """Returns whether the value is a boolean, 0 or 1."""
    return isinstance(value, numbers.Integral | np.bool_) and value in (0, 1)


def _to_finite_number(value: object) -> float | None:
    """Converts a real number or a scalar array. Returns None for anything else, including booleans and NaN."""
    if getattr(value, "shape", None) == ():
        value = np.asarray(value).item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    return int(value) if isinstance(value, numbers.Integral) else float(value) if math.isfinite(value) else None


def _describe_range(noun: str, minimum: float, maximum: float) -> str:
    if maximum < math.inf:
        return f"{noun} from {minimum:,} to {maximum:,}" if minimum > -math.inf else f"{noun} <= {maximum:,}"
    return f"{noun} >= {minimum:,}" if minimum > -math.inf else noun
