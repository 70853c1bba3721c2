"""The base class of all estimators: settings, saving, loading and pickling."""

import abc
import dataclasses
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from dscrf_jax import serialization
from dscrf_jax.errors import InputError, ModelError
from dscrf_jax.prediction import load_portable_file
from dscrf_jax.serialization import Arrays, Description, PathLike, storage
from dscrf_jax.validation import check_integer

if TYPE_CHECKING:
    import sklearn.utils

# The packages that register the estimators of other layers, by saved tag. They are imported on demand.
_PACKAGE_OF_TAG = {
    "Aligner": "dscrf_jax.translation",
    "ForcedAligner": "dscrf_jax.speech",
    "ImageClassifier": "dscrf_jax.vision",
    "Recogniser": "dscrf_jax.speech",
    "Translator": "dscrf_jax.translation",
}

# The settings, the fitted state if there is one, and the format version, which a pickle of format 1 lacks.
type _PickleState = tuple[dict[str, Any], tuple[Description, Arrays] | None, *tuple[int, ...]]


class Storable(abc.ABC):
    """The base class of all estimators.

    A subclass is a dataclass of its settings, decorated with `serialization.saved_as`. The names of its fitted
    attributes end in an underscore.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    # Completes "the model at <path> ..." in the error of a command that takes another kind of model.
    usage: ClassVar[str] = "is for use from Python, through dscrf_jax.load"

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Returns the constructor's arguments.

        Args:
            deep: Part of scikit-learn's interface. It has no effect, since no setting is an estimator.

        Returns:
            The value of each setting, by name.
        """
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def set_params(self, **settings: Any) -> Self:
        """Changes constructor arguments. They take effect at the next `fit`.

        Args:
            **settings: The new values, by name.

        Returns:
            This estimator.

        Raises:
            InputError: A name is not a setting of this estimator.
        """
        known_names = list(self.get_params())
        if unknown_names := settings.keys() - known_names:
            raise InputError(f"{type(self).__name__} has no setting {min(unknown_names)!r}; it has {known_names}")
        vars(self).update(settings)
        return self

    def save(self, path: PathLike) -> None:
        """Writes the model to a directory. An existing model is replaced only after the new one has been read back.

        Args:
            path: A local directory that is absent, is empty, or holds a model.

        Raises:
            ModelError: The estimator is not fitted, `path` cannot be written, or the new model does not load.
        """
        self._check_fitted()
        description, arrays = self._serialize_state()
        storage.save(path, self._describe_settings() | description, arrays, verify=_deserialize_estimator)

    def __sklearn_tags__(self) -> "sklearn.utils.Tags":
        from sklearn.utils import Tags, TargetTags

        return Tags(estimator_type=None, target_tags=TargetTags(required=True))

    def __sklearn_is_fitted__(self) -> bool:
        return self._is_fitted

    def __getstate__(self) -> _PickleState:
        """Pickles the saved form of the fitted state, which is small and has no JAX array."""
        settings = {name: value for name, value in vars(self).items() if not name.endswith("_") and name != "_derived"}
        fitted_state = self._serialize_state() if self._is_fitted else None
        return settings, fitted_state, serialization.FORMAT_VERSION

    def __setstate__(self, state: _PickleState) -> None:
        settings, fitted_state, *versions = state
        version = versions[0] if versions else 1
        vars(self).update(settings)
        for record in (self, *settings.values()):
            serialization.migrate_pickled_record(version, record)
        if fitted_state is not None:
            description, arrays = fitted_state
            self._deserialize_state(*serialization.migrate(version, self._describe_settings() | description, arrays))

    @abc.abstractmethod
    def _serialize_state(self) -> tuple[Description, Arrays]:
        """Returns the fitted state as JSON values and named arrays. Every key is a string literal of the format."""

    @abc.abstractmethod
    def _deserialize_state(self, description: Description, arrays: Arrays) -> Self:
        """Inverts `_serialize_state`, for the current format version."""

    def _describe_settings(self) -> Description:
        record = serialization.to_json(self)
        return {"estimator": record["record"], "settings": record["fields"]}

    @property
    def _is_fitted(self) -> bool:
        return any(name.endswith("_") for name in vars(self))

    def _check_fitted(self) -> None:
        if not self._is_fitted:
            from dscrf_jax.estimators._not_fitted import NotFittedError  # Imports scikit-learn.

            raise NotFittedError(f"this {type(self).__name__} is not fitted: call fit, or dscrf_jax.load(path)")


def load(path: PathLike) -> Any:
    """Loads what `dscrf_jax.load` does. For a portable file prefer that function, since this package imports JAX.

    Args:
        path: The directory that `save` wrote, or the file that `export` wrote in the format `"portable"`.

    Returns:
        For a directory, the fitted estimator of the class that was saved. For a file, a `PortableTagger`.

    Raises:
        ModelError: The model is missing, damaged, or from a newer release.
    """
    return load_portable_file(path) if Path(path).is_file() else restore_estimator(path, *storage.load(path))


def restore_estimator(path: PathLike, description: Description, arrays: Arrays) -> Storable:
    """Creates an estimator from what `storage.load(path)` returned."""
    if "estimator" not in description:
        raise ModelError(f"{path} is a checkpoint of a training run, not a finished model")
    with serialization.report_unknown_keys(path):
        return _deserialize_estimator(description, arrays)


def _deserialize_estimator(description: Description, arrays: Arrays) -> Storable:
    tag = description["estimator"]
    if tag in _PACKAGE_OF_TAG:
        importlib.import_module(_PACKAGE_OF_TAG[tag])
    estimator = serialization.from_json({"record": tag, "fields": description["settings"]})
    return estimator._deserialize_state(description, arrays)


def resolve_seed(random_state: int | None) -> int:
    """Validates `random_state` and returns it as a seed. None draws a new seed."""
    if random_state is None:
        return int(np.random.default_rng().integers(2**31))
    check_integer("random_state", random_state, 0, 2**31 - 1)
    return int(random_state)
