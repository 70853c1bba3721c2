"""The base class of the estimators that label every token."""

import abc
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np

from dscrf_jax import limits, optim, serialization, training
from dscrf_jax.batching.devices import Devices, mesh_of
from dscrf_jax.errors import InputError
from dscrf_jax.estimators import _inference
from dscrf_jax.estimators._base import Estimator
from dscrf_jax.estimators._estimator_model import EstimatorModel, is_mutable
from dscrf_jax.estimators._fit_data import AuxiliaryFitData, index_groups
from dscrf_jax.estimators._process import check_not_forked
from dscrf_jax.estimators._settings import check_setting_types
from dscrf_jax.estimators._storable import resolve_seed
from dscrf_jax.estimators._weights import build_axis_names, transfer_weights
from dscrf_jax.features import Features, Frames, Template, Tokenizer, locate_frame
from dscrf_jax.labels import constraints as label_constraints
from dscrf_jax.labels import encoding
from dscrf_jax.labels.annotated_texts import has_character_spans, tokenize_annotated_texts
from dscrf_jax.labels.constraints import AllowedTransitions, ConstraintSetting
from dscrf_jax.labels.encoding import Label, LabelSequences
from dscrf_jax.labels.states import expand_span_end_transitions
from dscrf_jax.model import Constraints, Params, StackSpec
from dscrf_jax.prediction import Pinned, Predictor
from dscrf_jax.training import Corpus, Decoding, FittedStack, RawSequence
from dscrf_jax.validation import check_integer

_BYTES_PER_PATH_CELL = 16  # For each path, token and state of an n-best search.


@dataclasses.dataclass(kw_only=True, eq=False)
class Tagger(Estimator, Predictor):
    """The base class of `CRF`, `DeepCRF` and `HiddenCRF`, with the settings and the methods that they share.

    `X` is a list of sequences. A sequence is a list of feature dicts, a list of lists of strings, or an array or a
    DataFrame of shape `(time, dim)`. With `features`, it is a list of raw tokens. `read_time_series` gives sequences
    with missing values and categorical columns. In `fit`, `score` and `predict_spans`, a sequence may be a raw text.

    The prediction methods take `pinned`, which fixes labels in advance and conditions the result on them. For each
    sequence it has None, a dict from a position to a label or a set of labels, or a list of those with None for each
    free token.

    Args:
        features: `"text"` for the default text features, or a `Template`. A token is then a word or its list of
            columns.
        label_column: The column of raw tokens that holds the gold label, if any. Features never read it.
        gazetteers: Lists of words and phrases, by name. Raw tokens get features for the matches that contain them.
        min_freq: Attributes with fewer occurrences are dropped, and rarer attribute-label pairs count as unseen.
        degree: Above 1, dense features are standardized and expanded to a polynomial of this degree.
        cross_terms: Whether that polynomial has products of different features.
        constraints: The allowed label transitions, in training and in prediction: `"BIO"`, `"BIOES"`, `"BILOU"`,
            `"auto"` for the scheme that the training data satisfies, or a list of `(from, to)` pairs with None for
            the sequence boundary. A pair may only name labels of the training data.
        class_weight: A dict from label to the weight of its tokens, or `"balanced"`.
        warm_start: Whether a further `fit` starts from the current weights, adding any new labels and features.
        hash_bits: Merges attributes whose names have the same hash of this many bits, which bounds the model's size.
        devices: The number of JAX devices that share the training data, or `"all"`, which includes those of every
            process of `jax.distributed`. None uses the default device, and on a CPU all of its cores.
        checkpoint: A directory for the training state. The same `fit` call resumes from it.
        random_state: Seeds every random choice.
    """

    usage = "labels tokens: use dscrf tag or dscrf eval"

    features: Features = None
    label_column: int | None = None
    gazetteers: Mapping[str, Collection[str]] | None = None
    min_freq: float | None = 0
    degree: int = 1
    cross_terms: bool = True
    constraints: ConstraintSetting = None
    class_weight: encoding.ClassWeight = None
    warm_start: bool = False
    hash_bits: int | None = None
    devices: Devices = None
    checkpoint: str | None = None
    random_state: int | None = 0

    def fit(
        self,
        X: Sequence[RawSequence],
        y: LabelSequences,
        X_dev: Sequence[RawSequence] | None = None,
        y_dev: LabelSequences | None = None,
        X_unlabelled: Sequence[RawSequence] | None = None,
        sample_weight: Sequence[float] | None = None,
        groups: Iterable[Hashable] | None = None,
    ) -> Self:
        """Trains the model.

        Args:
            X: The training sequences.
            y: The labels of each sequence: strings or integers, None if unknown, or sets of candidates. For a raw
                text, its spans as `(start, end, label)` with character offsets.
            X_dev: Development sequences, for early stopping and model selection in joint training.
            y_dev: Their labels.
            X_unlabelled: Further sequences for pre-training.
            sample_weight: The weight of each training sequence.
            groups: The group of each training sequence, such as its speaker or document. Model selection never splits
                a group between training and validation. A sequence whose group is None or NaN is a separate group.

        Returns:
            This estimator.

        Raises:
            InputError: The data or a setting is invalid.
            TrainingError: The optimizer failed. The estimator is then unchanged.
        """
        if (X_dev is None) != (y_dev is None):
            raise InputError("X_dev and y_dev must be given together")
        check_not_forked()
        self._check_settings()
        X = list(X)
        y = encoding.to_optional_list(y) or []
        group_indices = None if groups is None else index_groups(groups, len(X))
        X_dev, y_dev = encoding.to_optional_list(X_dev), encoding.to_optional_list(y_dev)
        encoder = self._make_encoder()
        is_raw_text = has_character_spans(X, y)
        tokenizer = self.pipeline_.tokenizer if self._is_warm_start else Tokenizer.for_character_spans()
        if is_raw_text:
            X, y = tokenize_annotated_texts(X, y, tokenizer)
            encoder = dataclasses.replace(encoder, features=self.features or "text")
            if X_unlabelled is not None:
                X_unlabelled = [tokenizer.split(text) if isinstance(text, str) else text for text in X_unlabelled]
        if self._is_warm_start and self.pipeline_.table_encoder is not None:
            X = list(self.pipeline_.table_encoder.encode(X))  # The new data must not change the encoding.
        corpus = encoder.encode(X, y, sample_weight)
        if is_raw_text:
            corpus = dataclasses.replace(corpus, pipeline=corpus.pipeline.with_tokenizer(tokenizer))
        if X_dev is not None and y_dev is not None and has_character_spans(X_dev, y_dev):
            X_dev, y_dev = tokenize_annotated_texts(X_dev, y_dev, corpus.pipeline.tokenizer, "X_dev")
        auxiliary_data = AuxiliaryFitData(X, X_dev, y_dev, X_unlabelled, group_indices)
        return self._finish_fit(self._train(corpus, auxiliary_data))

    def predict_nbest(
        self, X: Sequence[RawSequence], n: int, pinned: Pinned = None
    ) -> list[list[tuple[list[Label], float]]]:
        """Finds the most probable label sequences.

        Args:
            X: The sequences.
            n: The maximum number of label sequences for each.
            pinned: The labels that are fixed in advance.

        Returns:
            For each sequence, up to `n` pairs `(labels, probability)`, best first.

        Raises:
            InputError: `n` is out of range, or the search would not fit in memory.
        """
        frames = self._encode_for_jax(X, pinned)
        paths_and_log_probabilities = self._compute_paths(_inference.decode_nbest, n, frames)
        nbest_lists = []
        for length, (paths, log_probabilities) in zip(
            frames.lengths.tolist(), paths_and_log_probabilities, strict=True
        ):
            is_allowed = log_probabilities > -np.inf
            label_sequences = map(self._path_to_labels, paths[is_allowed, :length].tolist())
            probabilities = map(math.exp, log_probabilities[is_allowed].tolist())
            nbest_lists.append(list(zip(label_sequences, probabilities, strict=True)))
        return nbest_lists

    def sample(
        self, X: Sequence[RawSequence], n: int = 1, pinned: Pinned = None, random_state: int | None = None
    ) -> list[list[list[Label]]]:
        """Draws label sequences from the model's posterior.

        Args:
            X: The sequences.
            n: The number of samples for each.
            pinned: The labels that are fixed in advance.
            random_state: The seed. None draws a new one.

        Returns:
            For each sequence, `n` lists of labels.

        Raises:
            InputError: `n` is out of range, or the samples would not fit in memory.
        """
        frames = self._encode_for_jax(X, pinned)
        rng = np.random.default_rng(resolve_seed(random_state))
        sampled_paths = self._compute_paths(
            lambda *arguments: _inference.sample_paths(*arguments, rng.integers(2**31)), n, frames
        )
        return [
            list(map(self._path_to_labels, paths[:, :length].tolist()))
            for length, paths in zip(frames.lengths.tolist(), sampled_paths, strict=True)
        ]

    def entropy(self, X: Sequence[RawSequence], pinned: Pinned = None) -> list[float]:
        """Computes the entropy `-sum_y p(y | x) log p(y | x)` over all label sequences.

        Args:
            X: The sequences.
            pinned: The labels that are fixed in advance.

        Returns:
            One value per sequence, in nats.
        """
        frames = self._encode_for_jax(X, pinned)
        entropies = _inference.map_sequences(_inference.compute_entropies, self.spec_, self.params_, frames)
        return list(map(float, entropies))

    def constrain(self, constraints: ConstraintSetting, y: LabelSequences = ()) -> Self:
        """Replaces the constraints of a fitted model, without training.

        Args:
            constraints: The new value of the `constraints` setting.
            y: Label sequences that must satisfy the constraints, or from which `"auto"` detects the scheme.

        Returns:
            This estimator.

        Raises:
            InputError: `constraints` is invalid, or a label in `y` violates it.
        """
        allowed_transitions = self._expand_transitions(self.check_labels(constraints, y))
        self.spec_ = dataclasses.replace(
            self.spec_, constraints=None if allowed_transitions is None else Constraints.of(allowed_transitions)
        )
        self.constraints = constraints
        return self

    def check_labels(self, constraints: ConstraintSetting, y: LabelSequences) -> AllowedTransitions | None:
        """Checks label sequences against constraints over this model's labels.

        Args:
            constraints: A value of the `constraints` setting.
            y: The label sequences.

        Returns:
            The allowed transitions, of shape `(classes + 1, classes + 1)` with the sequence boundary last, or None
            if all are allowed.

        Raises:
            InputError: A label is unknown to the model or violates the constraints. The first one is named.
        """
        self._check_fitted()
        raw_labels = encoding.concatenate_labels(y)
        label_indices = encoding.encode_labels(raw_labels, self.classes_)
        lengths = np.array(list(map(len, y)), int)
        is_unknown = label_constraints.find_infeasible_frames(label_indices, lengths, None)
        if is_unknown.any():
            frame_index = int(is_unknown.argmax())
            location = locate_frame(lengths, frame_index)
            raise InputError(f"the model has no label {raw_labels[frame_index]!r}", **location)
        return label_constraints.fit_allowed_transitions(constraints, self.classes_, label_indices, lengths)

    # Training.

    @abc.abstractmethod
    def _train(self, corpus: Corpus, auxiliary_data: AuxiliaryFitData) -> FittedStack:
        """Trains a stack on the encoded data, without changing this estimator."""

    @property
    def _is_warm_start(self) -> bool:
        return self.warm_start and hasattr(self, "params_")

    def _check_settings(self) -> None:
        """Rejects settings that would be misread or ignored, before any features are extracted."""
        check_setting_types(self)
        mesh_of(self.devices)
        if self.checkpoint is not None:
            serialization.storage.check_directory(self.checkpoint)
        if self.features is None and self.label_column is not None:
            raise InputError("label_column is for raw tokens: pass features='text' or a Template, or leave it out")
        if self._is_warm_start:
            self._check_unchanged("degree", getattr(self.pipeline_.scaling, "degree", 1))
            if self.degree > 1:
                self._check_unchanged("cross_terms", getattr(self.pipeline_.scaling, "cross_terms", True))

    def _check_unchanged(self, setting_name: str, fitted_value: object) -> None:
        if getattr(self, setting_name) != fitted_value:
            raise InputError(
                f"a warm start keeps the model's {setting_name}={fitted_value!r}, got {getattr(self, setting_name)!r}"
            )

    def _make_encoder(self) -> training.CorpusEncoder:
        return training.CorpusEncoder(
            features=self.features,
            label_column=self.label_column,
            gazetteers=self.gazetteers,
            min_freq=self.min_freq or 0,
            hash_bits=self.hash_bits,
            constraints=self.constraints,
            class_weight=self.class_weight,
            previous_pipeline=self.pipeline_ if self._is_warm_start else None,
            previous_classes=self.classes_ if self._is_warm_start else (),
        )

    def _scale_features(self, corpus: Corpus, knots: int = 0) -> Corpus:
        """Fits the scaling. A warm start keeps that of the current model, which the encoder has applied."""
        if self._is_warm_start:
            return corpus
        if (self.degree != 1 or knots) and corpus.frames.dense is None:
            raise InputError(f"{'knots' if knots else 'degree'} is for dense features, and these sequences have none")
        return corpus.scale_features(knots, self.degree, self.cross_terms)

    def _make_support(self, pairs: Literal["seen", "frequent", "all"], all_transitions: bool) -> training.Support:
        """Returns the weights to train. A template without a `B` line has no transition weights."""
        if isinstance(self.features, Template) and not self.features.transitions:
            return training.Support(pairs, "none", self.min_freq or 0)
        return training.Support(pairs, "all" if all_transitions else "seen", self.min_freq or 0)

    def _get_warm_start_params(self, corpus: Corpus, spec: StackSpec) -> Params | None:
        """Returns the current weights in the shapes of `spec`, or None if this is not a warm start."""
        if not self._is_warm_start:
            return None
        axis_names = build_axis_names(self.spec_, self.pipeline_, self.state_names_, uses_column_names=False)
        new_axis_names = build_axis_names(
            spec, corpus.pipeline, self._name_states(corpus.states), uses_column_names=False
        )
        return transfer_weights(self.params_, axis_names, spec, new_axis_names)

    def _expand_transitions(self, allowed_transitions: AllowedTransitions | None) -> AllowedTransitions | None:
        """Converts constraints between `classes_` to constraints between `states_`."""
        return expand_span_end_transitions(self.states_, allowed_transitions)

    def _finish_fit(self, stack: FittedStack) -> Self:
        self.set_stack(stack)
        optim.warn_if_not_converged(*(stack.result.stages or (stack.result,)))
        return self

    # Prediction.

    @property
    def _default_decoding(self) -> Decoding:
        return self.result_.decoding or "viterbi"

    def _prepare_model(self) -> EstimatorModel:
        """If `params_` is immutable, the result is cached until `constrain` or the user replaces a fitted attribute."""
        if "params_" not in vars(self):  # This is faster than `_check_fitted`.
            self._check_fitted()
        check_not_forked()
        fitted_state = (self.pipeline_, self.spec_, self.params_, self.states_)
        prepared_model = self._derived.get("prepared_model")
        if prepared_model is None or not all(map(operator.is_, prepared_model.fitted_state, fitted_state)):
            prepared_model = EstimatorModel(*fitted_state)
            self._derived["prepared_model"] = None if is_mutable(self.params_) else prepared_model
        return prepared_model

    def _encode_for_jax(self, X: Sequence[RawSequence], pinned: Pinned) -> Frames:
        return _inference.pad_slots(self._prepare_model().encode(X, pinned), self.pipeline_)

    def _compute_paths(self, query_function: Callable[..., Any], n: int, frames: Frames) -> list[Any]:
        """Runs `query(n, spec, params, inputs)`, which computes `n` paths per sequence, if they fit in memory."""
        check_integer("n", n, 1, limits.MAX_PATHS)
        path_count = int(n)
        max_length = int(frames.lengths.max(initial=0))
        byte_count = _BYTES_PER_PATH_CELL * path_count * max_length * self.spec_.labels
        limits.check_memory(byte_count, f"{path_count} paths of {max_length:,} tokens", "use a smaller n")
        query_function = functools.partial(query_function, path_count)
        return _inference.map_sequences(query_function, self.spec_, self.params_, frames, path_count)
