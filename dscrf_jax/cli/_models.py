"""Loads a saved model for a command, and reports on a trained one."""

import time

import dscrf_jax
from dscrf_jax.cli._output import print_message
from dscrf_jax.errors import InputError
from dscrf_jax.estimators import Estimator, Storable
from dscrf_jax.optim import Result
from dscrf_jax.prediction import PortableTagger


def load_model[Model: Storable](model_class: type[Model], path: str) -> Model:
    """Loads a model. If it is not a `model_class`, the `InputError` names the command that takes it."""
    return check_model_class(model_class, dscrf_jax.load(path), path)


def check_model_class[Model: Storable](model_class: type[Model], model: Storable | PortableTagger, path: str) -> Model:
    """Returns the model that was loaded from `path`, or raises the `InputError` of `load_model`."""
    if not isinstance(model, model_class):
        raise InputError(f"the model at {path} {model.usage}")
    return model


def save_model(estimator: Estimator, path: str) -> None:
    """Saves a stack, and reports its size on standard error."""
    estimator.save(path)
    print_message(f"saved {path}: {len(estimator.spec_.layers)} layer(s), {len(estimator.classes_)} labels")


def summarize_training(result: Result, start_time: float) -> dict[str, object]:
    """Returns what training chose, how it ended, and the seconds since `start_time`, from `time.perf_counter`."""
    choices = {"selected_model": result.selected_model, "decoding": result.decoding}
    return {name: choice for name, choice in choices.items() if choice is not None} | {
        "objective": result.objective,
        "iterations": result.iterations,
        "status": result.status,
        "seconds": time.perf_counter() - start_time,
    }
