"""Converts a tagger's raw training and development data to a `Corpus`."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from dscrf_jax import io, metrics
from dscrf_jax.errors import DataWarning, InputError, warn
from dscrf_jax.features import (
    Features,
    Frames,
    Pipeline,
    RawSequence,
    fit_pipeline,
    join_tokens,
    lengths_of,
    locate_frame,
    text_template,
    to_token_rows,
)
from dscrf_jax.labels import constraints as label_constraints
from dscrf_jax.labels import encoding
from dscrf_jax.labels.encoding import EncodedLabels, Label, PartialLabel
from dscrf_jax.training._corpus import Corpus

_NN_IGNORED_LABEL = -100


class ExtractedFeatures(NamedTuple):
    """The features of some sequences, before their labels are encoded.

    Attributes:
        pipeline: The pipeline that was fitted to these sequences alone.
        frames: Their features.
        raw_labels: The label of each frame, as given.
    """

    pipeline: Pipeline
    frames: Frames
    raw_labels: list[PartialLabel]


@dataclasses.dataclass(frozen=True, kw_only=True)
class CorpusEncoder:
    """The settings of a tagger that determine how its training data is encoded.

    Args:
        features: None for feature dicts and arrays, or `"text"` or a `Template` for raw tokens.
        label_column: The column of raw tokens that holds the label, if any.
        gazetteers: Lists of phrases, by name.
        min_freq: Attributes with fewer occurrences are dropped.
        hash_bits: If set, attributes are merged by a hash of this many bits.
        constraints: The allowed label transitions.
        class_weight: A dict from label to weight, or `"balanced"`.
        previous_pipeline: In a warm start, the pipeline to extend.
        previous_classes: In a warm start, the labels to keep.
    """

    features: Features = None
    label_column: int | None = None
    gazetteers: Mapping[str, Collection[str]] | None = None
    min_freq: float = 0
    hash_bits: int | None = None
    constraints: label_constraints.ConstraintSetting = None
    class_weight: encoding.ClassWeight = None
    previous_pipeline: Pipeline | None = None
    previous_classes: Sequence[Label] = ()

    def encode(
        self, X: list[RawSequence], y: list[Sequence[PartialLabel]], sample_weight: Sequence[float] | None = None
    ) -> Corpus:
        """Fits the pipeline, and encodes the features, labels, weights and constraints.

        Args:
            X: The sequences.
            y: The labels of each sequence.
            sample_weight: The weight of each sequence.

        Returns:
            The training corpus, with unscaled dense features unless this is a warm start.

        Raises:
            InputError: The data is invalid or violates the constraints.
        """
        features = self.resolve_features(X)
        if self.previous_pipeline is None:
            pipeline, frames, raw_labels = self.extract_features(X, y, features, self.min_freq)
        else:
            # A rare attribute that the previous model has is kept, so min_freq applies only in the merge.
            pipeline, frames, raw_labels = self.extract_features(X, y, features, min_freq=0)
            pipeline, frames = pipeline.after(self.previous_pipeline, frames, self.min_freq)
        classes, labels = self.encode_labels(raw_labels, frames.lengths)
        if sample_weight is not None:
            sequence_weights = encoding.validate_sample_weights(sample_weight, len(X))
            frames = dataclasses.replace(frames, weights=np.repeat(sequence_weights, frames.lengths))
        if self.class_weight is not None:
            frame_weights = encoding.compute_class_weights(self.class_weight, classes, labels)
            frames = dataclasses.replace(frames, frame_weights=frame_weights)
        allowed_transitions = label_constraints.fit_allowed_transitions(
            self.constraints, classes, labels, frames.lengths
        )
        return Corpus(pipeline, classes, frames, labels, allowed_transitions)

    def resolve_features(self, X: list[RawSequence]) -> Features:
        """Replaces `"text"` by a template that skips columns of ids and of other gold labels.

        Issues a `DataWarning` if a column is skipped.

        Args:
            X: The training sequences.

        Returns:
            The `features` argument for `extract_features`.

        Raises:
            InputError: The sequences or their tokens are malformed.
        """
        if self.features != "text":
            return self.features
        lengths = lengths_of(X)
        column_count = _get_first_token_width(X)
        if column_count < 2 or self.label_column not in (None, *range(column_count)):
            return self.features  # There is no column to skip, or fit_pipeline reports the error.
        previous_pipeline = self.previous_pipeline
        if previous_pipeline is not None and (previous_pipeline.label_column, previous_pipeline.columns) == (
            self.label_column,
            column_count,
        ):
            return text_template(previous_pipeline.read_columns())
        feature_columns = _find_feature_columns(X, lengths, self.label_column)
        if skipped_columns := [
            index for index in range(column_count) if index not in (*feature_columns, self.label_column)
        ]:
            message = f"columns {skipped_columns} look like ids or gold labels, and give no features"
            warn(f"{message}; to read them, pass features=dscrf_jax.features.text_template(columns)", DataWarning)
        return text_template(feature_columns)

    def extract_features(
        self, X: list[RawSequence], y: list[Sequence[PartialLabel]], features: Features, min_freq: float
    ) -> ExtractedFeatures:
        """Fits a pipeline to these sequences alone, ignoring any warm start.

        Args:
            X: The sequences.
            y: The labels of each sequence.
            features: The result of `resolve_features`.
            min_freq: Attributes with fewer occurrences are dropped.

        Returns:
            The pipeline, the frames and the concatenated labels.

        Raises:
            InputError: The sequences are invalid or do not match `y`, or a feature column holds the label.
        """
        # fit_pipeline has the more specific error for an item that is not a sequence.
        if all(hasattr(sequence, "__len__") and not isinstance(sequence, str) for sequence in X):
            encoding.check_aligned(X, y)
        pipeline, frames = fit_pipeline(X, features, min_freq, self.label_column, self.gazetteers, self.hash_bits)
        raw_labels = encoding.concatenate_labels(y)
        _check_no_label_leak(pipeline, X, raw_labels)
        return ExtractedFeatures(pipeline, frames, raw_labels)

    def encode_labels(
        self, raw_labels: list[PartialLabel], lengths: Int[np.ndarray, " sequences"]
    ) -> tuple[list[Label], EncodedLabels]:
        """Collects the classes, including those of a warm start, and encodes the labels.

        Args:
            raw_labels: The label of each frame.
            lengths: The length of each sequence.

        Returns:
            The classes, and the class index or the candidate mask of each frame.

        Raises:
            InputError: A label is invalid or has two spellings, or a set of candidates is empty.
        """
        classes = encoding.collect_classes([*raw_labels, *self.previous_classes])
        if _NN_IGNORED_LABEL in classes:
            raise InputError(f"the label {_NN_IGNORED_LABEL} is for dscrf_jax.nn; here an unknown label is None")
        encoding.check_spelling(classes, raw_labels, lengths)
        labels = encoding.encode_labels(raw_labels, classes)
        has_no_candidate = label_constraints.find_infeasible_frames(labels, lengths, None)
        if has_no_candidate.any():
            error_location = locate_frame(lengths, int(has_no_candidate.argmax()))
            raise InputError("a set of candidates is empty; an unknown label is None", **error_location)
        return classes, labels


def build_dev_corpus(
    corpus: Corpus, frames: Frames, raw_labels: list[PartialLabel], warn_if_dropped: bool
) -> Corpus | None:
    """Builds the development corpus from the sequences that satisfy the constraints.

    Args:
        corpus: The training corpus.
        frames: The development sequences, encoded by the pipeline of `corpus`.
        raw_labels: The label of each frame. One that the training data lacks is treated as unknown.
        warn_if_dropped: Whether to issue a `DataWarning` if a sequence violates the constraints.

    Returns:
        The corpus, or None if no frame remains.
    """
    lengths = frames.lengths
    labels = encoding.encode_labels(raw_labels, corpus.states)
    has_unseen_label = label_constraints.find_infeasible_frames(labels, lengths, None)
    if has_unseen_label.any():
        labels = encoding.encode_candidates(raw_labels, corpus.states) | has_unseen_label[:, None]

    violates_constraints = label_constraints.find_infeasible_frames(labels, lengths, corpus.allowed)
    sequence_indices = np.repeat(np.arange(len(lengths)), lengths)
    violation_counts = np.bincount(sequence_indices, violates_constraints, len(lengths))
    if warn_if_dropped and violates_constraints.any():
        warning_message = (
            f"the constraints forbid this label; {np.count_nonzero(violation_counts):,} of {len(lengths):,} "
            "development sequences violate them and are not used"
        )
        error_location = locate_frame(lengths, int(violates_constraints.argmax()))
        warn(InputError(warning_message, **error_location).add_location(dataset="X_dev"), DataWarning)
    dev_corpus = dataclasses.replace(corpus, frames=frames, labels=labels).select_sequences(violation_counts == 0)
    return dev_corpus if len(dev_corpus.labels) else None


def _get_first_token_width(X: list[RawSequence]) -> int:
    """Returns the number of columns of the first token. A bare word, or no token at all, counts as one."""
    first_token = next((next(iter(sequence)) for sequence in X if len(sequence)), None)
    return len(first_token) if isinstance(first_token, list | tuple | np.ndarray) else 1


def _find_feature_columns(
    X: list[RawSequence], lengths: Int[np.ndarray, " sequences"], label_column: int | None
) -> list[int]:
    """Runs `io.find_feature_columns` on unvalidated tokens, since `fit_pipeline` validates them afterwards."""
    sequences = [sequence if isinstance(sequence, list) else list(sequence) for sequence in X if len(sequence)]
    try:
        return io.find_feature_columns(sequences, label_column)
    except (LookupError, TypeError, ValueError):
        to_token_rows(join_tokens(X), lengths)  # Raises an InputError that locates the malformed token.
        raise


def _check_no_label_leak(pipeline: Pipeline, X: list[RawSequence], raw_labels: list[PartialLabel]) -> None:
    """Rejects tokens that still hold their label, as those of `read_columns` do: a model would only copy it."""
    if pipeline.columns < 2 or pipeline.label_column is not None or all(label is None for label in raw_labels):
        return
    tokens = metrics.flatten(X)
    for column in pipeline.read_columns():
        if all(label is None or token[column] == label for token, label in zip(tokens, raw_labels, strict=True)):
            raise InputError(
                f"column {column} of the tokens is the label itself: remove it, or pass label_column={column}"
            )
