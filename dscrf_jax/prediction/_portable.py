"""The portable model: a tagger that predicts with NumPy alone, and its file.

The file has the description and the arrays of a saved directory, so the same migrations apply. To need no parsing, it
has each weight table whole, and each vocabulary as the arrays of `PackedNames`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from dscrf_jax import serialization
from dscrf_jax.errors import InputError, ModelError
from dscrf_jax.features import VOCABULARY_FIELDS, PackedNames
from dscrf_jax.model import NumpyLayerParams
from dscrf_jax.prediction._hidden_states import get_hidden_decoding
from dscrf_jax.prediction._predictor import Predictor
from dscrf_jax.prediction._prepared_model import PreparedModel
from dscrf_jax.prediction._saved_params import expand_arrays, read_layer_weights
from dscrf_jax.serialization import Arrays, Description, PathLike

_TAGGER_TAGS = ("CRF", "DeepCRF", "HiddenCRF")
# The field of `Pipeline` for each saved key of a vocabulary.
_VOCABULARY_FIELD_BY_SAVED_KEY = {
    key: field_name
    for key, field_name in serialization.SCHEMAS["Pipeline"].map_keys_to_fields().items()
    if field_name in VOCABULARY_FIELDS.values()
}


class PortableTagger(Predictor):
    """A fitted tagger that predicts with NumPy alone. `dscrf_jax.load` returns one for a portable file.

    Its methods take the arguments of those of [`Tagger`][dscrf_jax.Tagger]. It is thread-safe, it can be pickled, and
    it works in a forked process. It cannot be trained, and has no `predict_nbest`, `sample` or `entropy`.

    Args:
        description: The JSON values of a saved tagger.
        arrays: Its named arrays.

    Attributes:
        classes_: The labels, sorted.
        states_: The label of each state of the top layer.
        pipeline_: Converts raw sequences to the model's inputs.
        spec_: The structure of the stack.
    """

    usage = "is a portable file, which only dscrf tag and dscrf eval take: use the directory that it was exported from"

    def __init__(self, description: Description, arrays: Arrays) -> None:
        _check_known_keys(description)
        self._saved_form = (description, arrays)
        vocabularies: dict[str, Any] = {
            field_name: PackedNames(name_arrays)
            for key, field_name in _VOCABULARY_FIELD_BY_SAVED_KEY.items()
            if (name_arrays := serialization.select_arrays(key, arrays))
        }
        self.pipeline_ = dataclasses.replace(serialization.from_json(description["pipeline"]), **vocabularies)
        self.spec_ = serialization.from_json(description["spec"])
        self.states_ = description["labels"]
        self.classes_ = list(dict.fromkeys(self.states_))
        params = [NumpyLayerParams(**read_layer_weights(arrays, index)) for index in range(len(self.spec_.layers))]
        self._prepared_model = PreparedModel(self.pipeline_, self.spec_, params, self.states_)

    def __reduce__(self) -> tuple[Callable[..., "PortableTagger"], tuple[int, Description, Arrays]]:
        return _unpickle_tagger, (serialization.FORMAT_VERSION, *self._saved_form)

    def __repr__(self) -> str:
        return f"<PortableTagger: {len(self.spec_.layers)} layer(s), {len(self.classes_)} labels>"

    @property
    def _has_hidden_states(self) -> bool:
        return self._saved_form[0]["estimator"] == "HiddenCRF"

    @property
    def _default_decoding(self) -> str:
        description = self._saved_form[0]
        if self._has_hidden_states:
            return get_hidden_decoding(description["settings"]["latent"])
        return description["result"]["fields"].get("decoding") or "viterbi"

    def _check_fitted(self) -> None:
        """A portable tagger is always fitted."""

    def _prepare_model(self) -> PreparedModel:
        return self._prepared_model


def _check_known_keys(description: Description) -> None:
    """Raises `KeyError`, as `from_json` would, for the records that are not decoded since their classes need JAX."""
    tag = description["estimator"]
    if tag not in _TAGGER_TAGS:
        raise KeyError(tag)
    for record_tag, fields in ((tag, description["settings"]), ("Result", description["result"]["fields"])):
        if unknown_keys := fields.keys() - serialization.SCHEMAS[record_tag].map_keys_to_fields().keys():
            raise KeyError(min(unknown_keys))


def _unpickle_tagger(version: int, description: Description, arrays: Arrays) -> PortableTagger:
    """Pickles refer to this function by its module and name."""
    serialization.check_format_version("<pickle>", version)
    return restore_portable_tagger("<pickle>", *serialization.migrate(version, description, arrays))


def write_portable_file(path: PathLike, description: Description, arrays: Arrays) -> None:
    """Writes the saved form of a tagger as a portable file. An existing file is replaced once the new one loads."""
    from dscrf_jax import io  # Loading a model does not import the readers.

    pipeline_fields = dict(description["pipeline"]["fields"])
    arrays = expand_arrays(arrays)
    for key in _VOCABULARY_FIELD_BY_SAVED_KEY:
        arrays |= serialization.prefix_arrays(key, PackedNames.pack(pipeline_fields.pop(key)))
    description = description | {"pipeline": description["pipeline"] | {"fields": pipeline_fields}}
    with io.replace_atomically(path) as write_path:
        if write_path.exists():
            raise ModelError(f"cannot export to {path}: a portable model must be a regular file, not a pipe or device")
        serialization.write_mapped_file(write_path, description, arrays)
        load_portable_file(write_path)


def load_portable_file(path: PathLike) -> PortableTagger:
    """Implements `dscrf_jax.load` for a file."""
    return restore_portable_tagger(path, *serialization.read_mapped_file(path))


def restore_portable_tagger(path: PathLike, description: Description, arrays: Arrays) -> PortableTagger:
    """Creates a tagger from the saved form of the model at `path`. Raises `ModelError` if it is invalid."""
    try:
        with serialization.report_unknown_keys(path):
            return PortableTagger(description, arrays)
    except InputError as error:
        raise ModelError(f"the model at {path} is damaged: {error}") from error


def is_token_tagger(description: Description) -> bool:
    """Returns whether a saved model is a tagger of raw tokens or of feature dicts, which may hold vectors."""
    is_tagger = description.get("estimator") in _TAGGER_TAGS
    return is_tagger and description["pipeline"]["fields"]["kind"] in ("tokens", "dicts")
