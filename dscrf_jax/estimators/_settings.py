"""Validates an estimator's settings, and translates sklearn-crfsuite's arguments to optimizer settings."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Any

import numpy as np

from dscrf_jax import optim, training
from dscrf_jax.errors import InputError
from dscrf_jax.estimators._storable import Storable
from dscrf_jax.validation import check_choice, check_flag, check_integer, check_number

# For each algorithm, the arguments of `CRF` that apply to it, and the field of `optim.Lbfgs` or `training.Online` that
# each one sets. None marks an argument that is read elsewhere.
_ARGUMENT_FIELDS_BY_ALGORITHM: dict[str, dict[str, str | None]] = {
    "lbfgs": {
        "max_iterations": "max_iterations",
        "num_memories": "memory",
        "max_linesearch": "max_trials",
        "epsilon": "epsilon",
        "period": "period",
        "delta": "delta",
        "c1": None,
        "c2": None,
        "bias": None,
        "devices": None,
        "checkpoint": None,
    },
    "l2sgd": {
        "max_iterations": "epochs",
        "c2": "c2",
        "period": "period",
        "delta": "delta",
        "calibration_samples": "calibration_sequences",
        "calibration_eta": None,
        "calibration_rate": None,
        "calibration_candidates": None,
        "calibration_max_trials": None,
    },
    "ap": {"max_iterations": "epochs", "epsilon": "epsilon"},
    "pa": {
        "max_iterations": "epochs",
        "epsilon": "epsilon",
        "pa_type": "pa_type",
        "c": "c",
        "error_sensitive": "error_sensitive",
        "averaging": "averaging",
    },
}
_ALGORITHM_ALIASES = {"averaged-perceptron": "ap", "passive-aggressive": "pa"}
_INTEGER_FIELD_NAMES = (
    "max_iterations",
    "epochs",
    "memory",
    "max_trials",
    "period",
    "calibration_sequences",
    "pa_type",
)
_UNLIMITED_ITERATIONS = 2**31 - 1
_DEFAULT_SGD_EPOCHS = 1000

_AROW_ADVICE = "there is no AROW; use algorithm='pa'"
_UNSUPPORTED_ARGUMENT_ADVICE = {
    "linesearch": "there is one line search, which reaches the same minimum; leave it out",
    "variance": _AROW_ADVICE,
    "gamma": _AROW_ADVICE,
    "model_filename": "load a CRFsuite model with dscrf_jax.from_crfsuite(path), and write a model with save(path)",
    "keep_tempfiles": "training creates no temporary file; write the model with save(path)",
    "trainer_cls": "there is no trainer class; read training_log_, or write a loop over dscrf_jax.training",
}


def check_setting_types(estimator: Storable) -> None:
    """Rejects a value of a `bool`, `int` or `float` setting that Python would silently coerce.

    Examples are the string `"False"` for a flag, and `True` or NaN for a number. An integral float is a valid integer.
    """
    for field in dataclasses.fields(estimator):
        setting_value = getattr(estimator, field.name)
        declared_types = set(typing.get_args(field.type)) or {field.type}
        if setting_value is None and (type(None) in declared_types or field.default is False):
            continue
        declared_types.discard(type(None))
        if declared_types == {bool}:
            check_flag(field.name, setting_value)
        elif declared_types == {float}:
            check_number(field.name, setting_value)
        elif declared_types == {int}:
            check_integer(field.name, _convert_integral_float(setting_value))


class CrfsuiteArguments:
    """The constructor arguments of a `CRF`, in which None selects the default, as it does in sklearn-crfsuite.

    Args:
        values_by_name: The value of each argument, by name.
        defaults_by_name: The default of each argument, by name.
    """

    def __init__(self, values_by_name: Mapping[str, Any], defaults_by_name: Mapping[str, Any]) -> None:
        self._values_by_name = values_by_name
        self._defaults_by_name = defaults_by_name

    def get(self, argument_name: str, fallback: Any = None) -> Any:
        """Returns the first of the argument, its default and `fallback` that is not None."""
        value = self._values_by_name[argument_name]
        if value is None:
            value = self._defaults_by_name[argument_name]
        return fallback if value is None else value

    def check_supported(self) -> None:
        """Raises `InputError`, naming the alternative, for an argument that this library cannot honor."""
        if self.get("algorithm") == "arow":
            raise InputError(_AROW_ADVICE)
        for argument_name, advice in _UNSUPPORTED_ARGUMENT_ADVICE.items():
            if self._is_overridden(argument_name):
                raise InputError(f"{argument_name} is not supported: {advice}")

    def build_optimizer(self) -> optim.Lbfgs | training.Online:
        """Returns the settings of the chosen algorithm. Raises `InputError` for an argument of another algorithm."""
        algorithm: Any = _ALGORITHM_ALIASES.get(self.get("algorithm"), self.get("algorithm"))
        check_choice("algorithm", algorithm, _ARGUMENT_FIELDS_BY_ALGORITHM)
        self._check_applicable(algorithm)
        optimizer_settings: dict[str, Any] = {}
        for argument_name, field_name in _ARGUMENT_FIELDS_BY_ALGORITHM[algorithm].items():
            argument_value = self.get(argument_name)
            if field_name is not None and argument_value is not None:
                optimizer_settings[field_name] = (
                    int(argument_value) if field_name in _INTEGER_FIELD_NAMES else argument_value
                )
        if algorithm == "lbfgs":
            return _build_lbfgs(optimizer_settings)
        if algorithm == "l2sgd":
            optimizer_settings.setdefault("epochs", _DEFAULT_SGD_EPOCHS)
            optimizer_settings["rates"] = self._list_calibration_rates()
        return training.Online(algorithm=algorithm, **optimizer_settings)

    def _is_overridden(self, argument_name: str) -> bool:
        return self.get(argument_name) != self._defaults_by_name[argument_name]

    def _check_applicable(self, algorithm: str) -> None:
        for other_algorithm, other_arguments in _ARGUMENT_FIELDS_BY_ALGORITHM.items():
            for argument_name in sorted(other_arguments.keys() - _ARGUMENT_FIELDS_BY_ALGORITHM[algorithm].keys()):
                if self._is_overridden(argument_name):
                    raise InputError(
                        f"algorithm {algorithm!r} has no {argument_name}: leave it out, "
                        f"or use algorithm={other_algorithm!r}"
                    )

    def _list_calibration_rates(self) -> tuple[float, ...]:
        """Returns the learning rates that SGD tries: a geometric series, closest to `calibration_eta` first."""
        base_rate = self.get("calibration_eta", 0.1)
        rate_ratio = self.get("calibration_rate", 2.0)
        max_exponent = int(self.get("calibration_candidates", 10))
        max_trials = max(0, int(self.get("calibration_max_trials", 20)))
        exponents = sorted(range(-max_exponent, max_exponent), key=abs)[:max_trials]
        return tuple(base_rate * rate_ratio**exponent for exponent in exponents)


def _build_lbfgs(optimizer_settings: dict[str, Any]) -> optim.Lbfgs:
    """Applies CRFsuite's convention that 0 disables the iteration limit or the `delta` test."""
    if optimizer_settings.get("max_iterations") == 0:
        optimizer_settings = optimizer_settings | {"max_iterations": _UNLIMITED_ITERATIONS}
    if optimizer_settings.get("period") == 0:
        # In float32 the gradient test alone may never pass, so training also stops when the objective is constant.
        optimizer_settings = optimizer_settings | {"period": optim.Lbfgs.period, "delta": 0.0}
    return optim.Lbfgs(**optimizer_settings)


def _convert_integral_float(value: object) -> object:
    """Converts a value such as `2.0` to an `int`, and returns any other value unchanged."""
    number = np.asarray(value).item() if getattr(value, "shape", None) == () else value
    return int(number) if isinstance(number, float) and number.is_integer() else value
