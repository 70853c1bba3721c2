"""The base class of the estimators whose model is a stack of CRF layers."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np

from dscrf_jax.errors import InputError, ModelError
from dscrf_jax.estimators import _crfsuite_export, _inference
from dscrf_jax.estimators._classification import Classifier
from dscrf_jax.estimators._custom_stack import build_fitted_stack
from dscrf_jax.estimators._process import check_not_forked, is_forked
from dscrf_jax.estimators._saved_params import params_from_arrays, params_to_arrays, prune_unused_attributes
from dscrf_jax.estimators._storable import Storable
from dscrf_jax.estimators._weights import Weight, build_axis_names, iterate_weights
from dscrf_jax.features import Frames, Pipeline
from dscrf_jax.labels.encoding import Label
from dscrf_jax.labels.states import get_continuation_mask
from dscrf_jax.model import Params, StackSpec
from dscrf_jax.optim import Result
from dscrf_jax.prediction import write_portable_file
from dscrf_jax.serialization import Arrays, Description, PathLike, check_output_file, from_json, to_json
from dscrf_jax.training import FittedStack, RawSequence
from dscrf_jax.validation import check_choice


class Estimator(Storable):
    """The base class of the estimators whose model is a stack of CRF layers.

    Attributes:
        classes_: The labels, sorted.
        states_: The label of each state of the top layer. It differs from `classes_` only in a model with span-end
            states and in a `HiddenCRF`.
        pipeline_: Converts raw sequences to the model's inputs.
        spec_: The structure of the stack, for the functions of `dscrf_jax.model`.
        params_: The weights of the stack.
        result_: How training ended, and which model it selected.
    """

    classes_: Any  # A list for a tagger, and an array for a classifier, as scikit-learn's scorers require.
    states_: list[Label]
    pipeline_: Pipeline
    spec_: StackSpec
    params_: Params
    result_: Result

    @classmethod
    def from_params(
        cls,
        spec: StackSpec,
        params: Params,
        classes: Sequence[Label],
        pipeline: Pipeline | None = None,
        **settings: Any,
    ) -> Self:
        """Creates a fitted estimator from weights that were trained with the functional API.

        The estimator predicts, saves and loads like one from `fit`. Its `result_.objective` is NaN.

        Args:
            spec: The structure of the stack. A pooled one needs `DeepCRFClassifier`, and any other a tagger.
            params: The weights of all its layers. They are copied.
            classes: The label of each index of the top layer. `classes_` keeps this order.
            pipeline: The pipeline that encoded the training data, with its scaling. With None, the sequences to
                predict are arrays of shape `(time, spec.dense_dim)`, and they are not scaled.
            **settings: Further constructor arguments. A classifier of audio needs the `front_end` of its training data.

        Returns:
            The estimator.

        Raises:
            InputError: The arguments do not match each other or this class, or a weight is not finite.

        Examples:
            >>> from dscrf_jax import DeepCRF, model
            >>> spec = StackSpec(labels=2, dense_dim=3)
            >>> DeepCRF.from_params(spec, model.zeros(spec), ["off", "on"]).classes_
            ['off', 'on']
        """
        stack = build_fitted_stack(spec, params, classes, pipeline)
        if spec.pooled != issubclass(cls, Classifier):
            label_unit, class_name = ("sequence", "DeepCRFClassifier") if spec.pooled else ("token", "DeepCRF")
            raise InputError(f"spec gives one label per {label_unit}: use {class_name}.from_params")
        estimator = cls().set_params(**settings)
        if "layers" in estimator.get_params():
            estimator.set_params(layers=spec.layers)
        elif len(spec.layers) > 1:
            raise InputError(f"spec has {len(spec.layers)} layers, but {cls.__name__} has one: use DeepCRF.from_params")
        if front_end := estimator.get_params().get("front_end"):
            # Only `fit` can resolve `normalise="auto"`. Here it means True, the default of a `FrontEnd`.
            vars(estimator)["front_end_"] = dataclasses.replace(front_end, normalise=bool(front_end.normalise))
        return estimator.set_stack(stack)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The column names, if the training sequences were DataFrames. Later DataFrames are matched to them."""
        if not self.pipeline_.feature_names:
            raise AttributeError("feature_names_in_ is defined only after training on DataFrames")
        return np.array(self.pipeline_.feature_names, object)

    @property
    def n_features_in_(self) -> int:
        """The number of columns, if the training sequences were arrays or DataFrames."""
        if self.pipeline_.kind != "arrays":
            raise AttributeError("n_features_in_ is defined only after training on arrays or DataFrames")
        return self.pipeline_.dense_dim

    @property
    def state_names_(self) -> list[Label]:
        """A unique name for each of `states_`, such as `"B-NP (goes on)"` for a span that must continue."""
        return self._name_states(self.states_)

    def transform(self, X: Sequence[RawSequence]) -> list[np.ndarray]:
        """Computes the posteriors of all layers below the top one, for use as features.

        Args:
            X: The sequences.

        Returns:
            One array of shape `(time, units)` per sequence.

        Raises:
            InputError: The sequences do not match the training data.
            ModelError: The model has a single layer.
        """
        frames = self._encode(X)
        if len(self.spec_.layers) < 2:
            raise ModelError("this model is a single layer, so it has no hidden posteriors")
        return _inference.map_frames(_inference.compute_hidden_posteriors, self.spec_, self.params_, frames)

    def weights(self, strongest: int | None = None) -> Iterator[Weight]:
        """Iterates over the nonzero weights, with the names of their features and labels.

        Args:
            strongest: If set, yields only that many of the largest and of the smallest weights of each array.

        Returns:
            Named tuples `(layer, kind, feature, label, value)`, with layers numbered from 1.

        Raises:
            NotFittedError: The estimator is not fitted.
        """
        self._check_fitted()
        return iterate_weights(self.params_, build_axis_names(self.spec_, self.pipeline_, self.state_names_), strongest)

    def export(self, path: PathLike, format: str, *, boundary_attributes: bool = False) -> None:
        """Writes the model as one file in another format. An existing file is replaced atomically.

        CRFsuite decodes by Viterbi, so in its format a model whose `result_.decoding` is `"posterior"` gets a warning.

        Args:
            path: The output file.
            format: `"portable"` holds any tagger, and `dscrf_jax.load` opens it without JAX. `"crfsuite"`, the binary
                model file of CRFsuite and its bindings, holds a linear tagger.
            boundary_attributes: For `"crfsuite"`, whether to allow a model whose bias, start scores, end scores or
                constraints depend on the attributes `__BOS__` and `__EOS__`. The caller of CRFsuite must then add those
                to the first and the last token of each sequence.

        Raises:
            InputError: `format` is unknown, or `path` cannot be written.
            ModelError: The estimator is not fitted, or the format cannot hold the model exactly.
        """
        check_choice("format", format, ("portable", "crfsuite"))
        if boundary_attributes and format != "crfsuite":
            raise InputError(f"boundary_attributes is only for the format crfsuite, got {format!r}")
        stack = self.get_stack()
        check_output_file(path)
        if format == "crfsuite":
            _crfsuite_export.export_stack(stack, path, boundary_attributes=boundary_attributes)
        else:
            self._check_portable()
            description, arrays = self._serialize_state()
            write_portable_file(path, self._describe_settings() | description, arrays)

    def extract_crfsuite_items(self, X: Sequence[RawSequence]) -> list[list[dict[str, float]]]:
        """Converts sequences to the input of the CRFsuite model that `export` writes.

        Args:
            X: The sequences, as for `predict`.

        Returns:
            For each token of each sequence, a dict from attribute name to value. It omits attributes that the model
            does not know, and includes any boundary attributes.

        Raises:
            InputError: The sequences do not match the training data.
            ModelError: The estimator is not fitted, or CRFsuite's format cannot hold the model.
        """
        return _crfsuite_export.extract_items(self.get_stack(), X)

    def get_stack(self) -> FittedStack:
        """Returns the fitted state, for converting the model to another form.

        Returns:
            A named tuple of `states_`, `pipeline_`, `spec_`, `params_` and `result_`.

        Raises:
            NotFittedError: The estimator is not fitted.
        """
        self._check_fitted()
        return FittedStack(self.states_, self.pipeline_, self.spec_, self.params_, self.result_)

    def set_stack(self, stack: FittedStack) -> Self:
        """Replaces the fitted state, as the last step of training, loading or converting a model.

        Args:
            stack: The new state. It must suit this estimator's class and settings, which is not checked.

        Returns:
            This estimator.

        Raises:
            TrainingError: `stack.result` reports a failure. The estimator is then unchanged.
        """
        stack.result.check()
        self.classes_ = list(dict.fromkeys(stack.states))
        self.states_ = stack.states
        self.pipeline_ = stack.pipeline
        self.spec_ = stack.spec
        self.result_ = stack.result
        # An error while a pool unpickles its task would hang the pool, so a forked process raises on first use instead.
        self.params_ = stack.params if is_forked() else jax.device_put(stack.params)
        self._derived = {}
        return self

    @functools.cached_property
    def _derived(self) -> dict[str, Any]:
        """The cache of the attributes that are computed from the fitted state."""
        return {}

    def _check_portable(self) -> None:
        """Raises `ModelError`, with the cause and the remedy, if a portable file would not predict like this model."""
        code_remedy = "a file holds no code; compute those features before the model, and pass them as feature dicts"
        if self.spec_.pooled:
            cause = "this model labels whole sequences, and the format holds a tagger; use save"
        elif type(self.pipeline_) is not Pipeline:
            cause = f"pipeline_ has the custom class {type(self.pipeline_).__name__}, and {code_remedy}"
        else:
            return
        raise ModelError(f"cannot export a portable model: {cause}")

    def _encode(self, X: Sequence[RawSequence]) -> Frames:
        self._check_fitted()
        check_not_forked()
        return _inference.pad_slots(self.pipeline_.encode(list(X)), self.pipeline_)

    def _name_states(self, states: Sequence[Label]) -> list[Label]:
        return [
            f"{label} (goes on)" if must_continue else label
            for label, must_continue in zip(states, get_continuation_mask(states), strict=True)
        ]

    def _serialize_state(self) -> tuple[Description, Arrays]:
        pipeline, spec, params = prune_unused_attributes(self.pipeline_, self.spec_, self.params_)
        description = {
            "labels": self.states_,
            "pipeline": to_json(pipeline),
            "spec": to_json(spec),
            "result": to_json(self.result_),
        }
        return description, params_to_arrays(params)

    def _deserialize_state(self, description: Description, arrays: Arrays) -> Self:
        spec = from_json(description["spec"])
        stack = FittedStack(
            states=description["labels"],
            pipeline=from_json(description["pipeline"]),
            spec=spec,
            params=params_from_arrays(arrays, spec),
            result=from_json(description["result"]),
        )
        return self.set_stack(stack)
