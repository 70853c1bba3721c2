"""The prediction methods that the estimators share with a portable model."""

import abc
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from dscrf_jax._array_types import Float
from dscrf_jax.errors import InputError, ModelError
from dscrf_jax.features import Pipeline, RawSequence, get_column_names
from dscrf_jax.labels import encoding
from dscrf_jax.labels import spans as span_labels
from dscrf_jax.labels.annotated_texts import has_character_spans, tokenize_annotated_texts
from dscrf_jax.labels.encoding import Label, LabelSequences, SequencePins
from dscrf_jax.labels.states import get_class_indices
from dscrf_jax.model import StackSpec
from dscrf_jax.prediction._hidden_states import rescore_spans
from dscrf_jax.prediction._numpy_inference import GainMatrix
from dscrf_jax.prediction._outputs import LabelLists, Segment, Span, add_character_offsets
from dscrf_jax.prediction._prepared_model import PreparedModel
from dscrf_jax.validation import check_choice, to_loss_matrix

type Pinned = Sequence[SequencePins] | None
Decoding = Literal["viterbi", "posterior"]


class Predictor(abc.ABC):
    """The base class of `Tagger` and `PortableTagger`. `Tagger` describes the arguments `X` and `pinned`."""

    classes_: Any
    states_: list[Label]
    pipeline_: Pipeline
    spec_: StackSpec

    def predict(
        self,
        X: Sequence[RawSequence],
        pinned: Pinned = None,
        decode: Decoding | None = None,
        loss: ArrayLike | None = None,
    ) -> list[list[Label]]:
        """Labels each sequence.

        Args:
            X: The sequences.
            pinned: The labels that are fixed in advance, as described for the class.
            decode: `"viterbi"` for the most probable label sequence, or `"posterior"` for the allowed one with the
                fewest expected errors. None is the rule in `result_.decoding`, if training chose one. Otherwise it is
                `"viterbi"`, except for a `HiddenCRF` with `latent="sum"`.
            loss: The loss per token, of shape `(classes, classes)` and indexed `[true class, answer]`. It selects
                posterior decoding with the lowest expected loss.

        Returns:
            The list of labels of each sequence.

        Raises:
            InputError: The sequences do not match the training data, or the pins and constraints allow no labeling.
        """
        prepared_model = self._prepare_model()
        frames = prepared_model.encode(X, pinned)
        paths = prepared_model.select_inference(frames).decode_paths(frames, self._build_gain_matrix(decode, loss))
        return LabelLists(map(self._path_to_labels, paths))

    def predict_marginals(self, X: Sequence[RawSequence], pinned: Pinned = None) -> list[list[dict[Label, float]]]:
        """Computes the probability of every label at every token, given the whole sequence.

        Args:
            X: The sequences.
            pinned: The labels that are fixed in advance.

        Returns:
            For each token of each sequence, a dict from label to probability.
        """
        return [
            [dict(zip(self.classes_, row, strict=True)) for row in probabilities.tolist()]
            for probabilities in self.predict_proba(X, pinned)
        ]

    def predict_proba(
        self, X: Sequence[RawSequence], pinned: Pinned = None
    ) -> list[Float[np.ndarray, "_time classes"]]:
        """Computes the probabilities of `predict_marginals` as arrays.

        Args:
            X: The sequences.
            pinned: The labels that are fixed in advance.

        Returns:
            One array of shape `(time, classes)` per sequence, with columns in the order of `classes_`.
        """
        prepared_model = self._prepare_model()
        frames = prepared_model.encode(X, pinned)
        first_state_indices = list(map(self.states_.index, self.classes_))  # The states of a label are adjacent.
        return [
            np.add.reduceat(posteriors, first_state_indices, 1)
            if len(posteriors)
            else np.zeros((0, len(self.classes_)))
            for posteriors in prepared_model.select_inference(frames).compute_posteriors(frames)
        ]

    def predict_segments(
        self, X: Sequence[RawSequence], pinned: Pinned = None, decode: Decoding | None = None
    ) -> list[list[Segment]]:
        """Joins adjacent steps that have the same predicted label. For labels such as `B-NP`, use `predict_spans`.

        Args:
            X: The sequences.
            pinned: The labels that are fixed in advance.
            decode: As in `predict`.

        Returns:
            The segments of each sequence, which cover it in order.
        """
        X = list(X)
        segment_lists = []
        for labels, probabilities in zip(self.predict(X, pinned, decode), self.predict_proba(X, pinned), strict=True):
            segments = []
            last = 0
            for label, run in itertools.groupby(labels):
                first, last = last, last + len(list(run))
                confidence = probabilities[first:last, self.classes_.index(label)].mean(dtype=float)
                segments.append(Segment(label, first, last, float(confidence)))
            segment_lists.append(segments)
        return segment_lists

    def predict_single(self, xseq: RawSequence) -> list[Label]:
        """Labels one sequence.

        Args:
            xseq: The sequence.

        Returns:
            The label of each token.
        """
        return self.predict([xseq])[0]

    def predict_marginals_single(self, xseq: RawSequence) -> list[dict[Label, float]]:
        """Computes the label probabilities of one sequence.

        Args:
            xseq: The sequence.

        Returns:
            For each token, a dict from label to probability.
        """
        return self.predict_marginals([xseq])[0]

    def predict_spans(
        self, X: Sequence[RawSequence], pinned: Pinned = None, decode: Decoding | None = None
    ) -> list[list[Span]]:
        """Extracts the spans of the predicted labels, each with the probability of exactly that span.

        For a `HiddenCRF` that is a sum over the span's states, which costs one forward pass over its sequence per span.

        Args:
            X: The sequences. For a model of words, a sequence may be a string of raw text, which is tokenized like
                the training data. Its spans then have character offsets.
            pinned: The labels that are fixed in advance.
            decode: As in `predict`.

        Returns:
            The spans of each sequence, in order.

        Raises:
            InputError: `X` is a single string or a DataFrame.
            ModelError: The model's labels are not span labels.
        """
        prepared_model = self._prepare_model()
        if not span_labels.are_span_labels(self.classes_):
            advice = "for other labels, see predict_segments (--segments)"
            raise ModelError(f"spans need labels such as B-NP, and this model has {self.classes_[:5]}; {advice}")
        if isinstance(X, str):
            raise InputError("X is a list of texts or sequences: pass [text]")
        if get_column_names(X):
            raise InputError("X is a list of texts or sequences, not a DataFrame: pass its column of texts")
        sequences = list(X)
        texts_by_index = {index: text for index, text in enumerate(sequences) if isinstance(text, str)}
        token_offsets_by_index = {index: self.pipeline_.tokenizer(text) for index, text in texts_by_index.items()}
        for index, text in texts_by_index.items():
            sequences[index] = [text[start:end] for start, end in token_offsets_by_index[index]]

        frames = prepared_model.encode(sequences, pinned)
        sequence_outputs = prepared_model.select_inference(frames).decode_spans(
            frames, self._build_gain_matrix(decode), prepared_model.continues_span
        )
        label_lists = []
        span_lists = []
        for frame_outputs in sequence_outputs:
            path, confidences = frame_outputs.reshape(-1, 2).T
            label_lists.append(self._path_to_labels(path.astype(int).tolist()))
            span_boundaries = span_labels.spans(label_lists[-1], self.classes_)
            span_lists.append(
                [Span(label, start, stop, float(confidences[start])) for start, stop, label in span_boundaries]
            )
        if self._has_hidden_states:
            span_lists = rescore_spans(self.path_probability, self.classes_, sequences, label_lists, span_lists, pinned)
        for index, text in texts_by_index.items():
            span_lists[index] = [
                add_character_offsets(span, text, token_offsets_by_index[index]) for span in span_lists[index]
            ]
        return span_lists

    def path_probability(
        self, X: Sequence[RawSequence], y: LabelSequences, pinned: Pinned = None, log: bool = False
    ) -> list[float]:
        """Computes the probability `p(y | x)` of given labels.

        Args:
            X: The sequences.
            y: The labels of each sequence, which may be partial. A label that the model lacks has probability 0.
            pinned: The labels that are fixed in advance.
            log: Whether to return natural logarithms.

        Returns:
            One value per sequence.

        Raises:
            InputError: `y` does not have one label per token.
        """
        prepared_model = self._prepare_model()
        frames = prepared_model.encode(X, pinned)
        encoding.check_aligned(list(map(range, frames.lengths)), y)
        candidate_mask = encoding.encode_candidates(encoding.concatenate_labels(y), self.states_)
        log_probabilities = prepared_model.select_inference(frames).compute_log_probabilities(frames, candidate_mask)
        return log_probabilities if log else list(map(math.exp, log_probabilities))

    def score(self, X: Sequence[RawSequence], y: Sequence[Sequence[Label]]) -> float:
        """Computes the token accuracy.

        Args:
            X: The sequences.
            y: Their gold labels, or the spans of raw texts. A label that the training data lacked counts as an error.

        Returns:
            The fraction of correct tokens, from 0 to 1.

        Raises:
            InputError: `y` does not have one label per token.
        """
        from dscrf_jax import metrics  # The other methods start faster without it.

        self._check_fitted()
        X = list(X)
        gold_labels = [encoding.to_list(labels) for labels in y]
        if has_character_spans(X, gold_labels):
            X, gold_labels = tokenize_annotated_texts(X, gold_labels, self.pipeline_.tokenizer)
        predictions = self.predict(X)
        encoding.check_aligned(predictions, gold_labels)
        return metrics.accuracy(metrics.match_spelling(gold_labels, self.classes_), predictions)

    @abc.abstractmethod
    def _prepare_model(self) -> PreparedModel:
        """Checks that the model can predict, and returns what is derived from its fitted state."""

    @abc.abstractmethod
    def _check_fitted(self) -> None:
        """Raises an error unless the fitted attributes exist."""

    @property
    @abc.abstractmethod
    def _default_decoding(self) -> str:
        """The decoding rule for `decode=None`."""

    @property
    def _has_hidden_states(self) -> bool:
        """Whether the probability of a span is a sum over several state paths."""
        return False

    def _build_gain_matrix(self, decode: Decoding | None, loss: ArrayLike | None = None) -> GainMatrix:
        if loss is not None:
            if decode not in (None, "posterior"):
                raise InputError(f"a loss needs posterior decoding, got decode={decode!r}")
            class_indices = get_class_indices(self.states_)
            return -to_loss_matrix(loss, len(self.classes_))[np.ix_(class_indices, class_indices)]
        if decode is not None:
            check_choice("decode", decode, ("viterbi", "posterior"))
        uses_posteriors = (decode or self._default_decoding) == "posterior"
        return self._prepare_model().has_same_label if uses_posteriors else None

    def _path_to_labels(self, path: list[int]) -> list[Label]:
        if path and path[0] < 0:
            raise InputError("a score overflows: some feature values are far larger than any in training")
        return list(map(self.states_.__getitem__, path))
