"""Detects new tokens whose columns are in another order than in training.

As in `dscrf_jax.columns`, a *column* is numbered as in the training data, and an *index* as in the new tokens.
"""

import itertools
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dscrf_jax._array_types import Bool
from dscrf_jax.columns import is_label_column
from dscrf_jax.errors import InputError
from dscrf_jax.features import Frames, Pipeline

_CSV_SEPARATORS = frozenset(",;")
_MAX_SAMPLE_SEQUENCES = 200
_MIN_CONCLUSIVE_TOKENS = 100
_MIN_COVERAGE = 0.5  # The coverage of a column is the fraction of its values that are in the training vocabulary.
_MIN_LABEL_FRACTION = 0.9


def check_columns(pipeline: Pipeline, classes: Collection[Hashable], X: Sequence[Any], frames: Frames) -> None:
    """Rejects tokens in which a feature column holds ids, labels, or the values of another column.

    Args:
        pipeline: The fitted pipeline.
        classes: The labels of the model.
        X: The input sequences. Only raw tokens with columns are checked.
        frames: The result of `pipeline.encode(X)`.

    Raises:
        InputError: The contents of a column, or the vocabulary of the model, show that the order differs.
    """
    if pipeline.kind != "tokens":
        return
    first_token = next((next(iter(sequence)) for sequence in X if len(sequence)), None)
    if not isinstance(first_token, list | tuple):
        return
    if len(first_token) < 2:
        if _CSV_SEPARATORS.intersection(str(first_token[0])):
            tokens = list(itertools.islice(itertools.chain.from_iterable(X), _MIN_CONCLUSIVE_TOKENS))
            _check_no_joined_labels(classes, tokens)
        return
    if len(X) == 1 and _is_clearly_ordered(pipeline, classes, first_token, frames):
        return
    sample_sequences = list(itertools.islice(filter(len, X), _MAX_SAMPLE_SEQUENCES))
    if all(isinstance(token, list | tuple) for sequence in sample_sequences for token in sequence):
        _ColumnChecker(pipeline, classes, sample_sequences, frames).check_columns()


def _is_clearly_ordered(
    pipeline: Pipeline, classes: Collection[Hashable], first_token: Sequence[str], frames: Frames
) -> bool:
    """The fast path for one sequence: most values are in the vocabulary, and the first token has no id or label."""
    if frames.ids is None or not pipeline.word_slots:
        return False
    for index in pipeline.places(len(first_token)).values():
        if first_token[index][-1:].isdecimal() or first_token[index] in classes:
            return False
    out_of_vocabulary_count = 0
    for slot in pipeline.word_slots.values():
        out_of_vocabulary_count += frames.ids[:, slot].tolist().count(-1)
    return out_of_vocabulary_count <= (1 - _MIN_COVERAGE) * len(frames.ids)


def _check_no_joined_labels(classes: Collection[Hashable], tokens: Sequence[Sequence[str]]) -> None:
    """Rejects the rows of a CSV file without a header, such as `cheap,O`, that were read as single words."""
    label_suffixes = tuple(f"{separator}{label}" for separator in _CSV_SEPARATORS for label in classes)
    if all(str(token[0]).endswith(label_suffixes) for token in tokens):
        raise InputError(f"each token ends in a label, as {tokens[0][0]!r} does; a CSV file needs a header: word,tag")


class _VocabularyMatch(NamedTuple):
    """How well the values at one index match the training vocabulary of one column.

    Attributes:
        coverage: The fraction of tokens whose value is in the vocabulary.
        type_count: The number of distinct values that are in the vocabulary.
    """

    coverage: float
    type_count: int


class _ColumnChecker:
    """Compares each feature column of a sample with the vocabulary, and with the other columns of the sample."""

    def __init__(
        self,
        pipeline: Pipeline,
        classes: Collection[Hashable],
        sample_sequences: list[Sequence[Sequence[str]]],
        frames: Frames,
    ) -> None:
        self._pipeline = pipeline
        self._classes = classes
        self._sample_sequences = sample_sequences
        self._frames = frames
        self._tokens = list(itertools.chain.from_iterable(sample_sequences))
        self._column_count = len(self._tokens[0])
        layout = pipeline.column_layout
        self._index_by_column = layout.map_columns(self._column_count)
        self._label_index: int | None = None
        if self._column_count > layout.unlabeled_width and not layout.allows_extra_columns:
            self._label_index = layout.width if layout.label_column is None else layout.label_column

    def check_columns(self) -> None:
        """Raises `InputError` for the first feature column that is misplaced."""
        for column, index in self._index_by_column.items():
            self._check_column(column, index)

    def _check_column(self, column: int, index: int) -> None:
        vocabulary_match = self._match_vocabulary(column, index, self._frames)
        has_labels = self._is_label_column(index)
        has_ids = self._is_id_column(index)
        has_labels_or_ids = has_labels or has_ids
        if vocabulary_match.coverage >= _MIN_COVERAGE and not has_labels_or_ids:
            return

        has_vocabulary = column in self._pipeline.word_slots
        type_count = len(set(self._get_values(index)))
        is_informative = type_count > 1 or len(self._tokens) > 3  # A few equal values prove nothing.
        if has_labels and is_informative and has_vocabulary and 2 * vocabulary_match.type_count <= type_count:
            raise self._make_error(index, "labels")

        for other_index in range(self._column_count):
            if other_index == index or not self._is_swap_candidate(other_index):
                continue
            is_unused = other_index not in self._index_by_column.values()
            # An unused column of the training data, such as the lemma, may match better in a few sentences.
            is_conclusive = (
                not is_unused or other_index == self._label_index or len(self._tokens) >= _MIN_CONCLUSIVE_TOKENS
            )
            if not is_conclusive and not has_labels_or_ids:
                continue
            other_match = self._match_vocabulary(column, other_index, self._encode_as_every_column(other_index))

            # In a model of digits or letters, the vocabulary has such values, and none from another column.
            is_trained_on_values = has_vocabulary and vocabulary_match.coverage > 0.9 and other_match.coverage < 0.1
            is_plausible_swap = is_unused or other_match.coverage >= _MIN_COVERAGE / 2
            if has_labels_or_ids and is_informative and is_plausible_swap and not is_trained_on_values:
                raise self._make_error(index, "labels" if has_labels else "ids", other_index)
            has_more_types = other_match.type_count >= 2 * vocabulary_match.type_count + 2
            if is_conclusive and has_more_types and other_match.coverage > 2 * vocabulary_match.coverage:
                raise self._make_error(index, "values that it did not have in training", other_index)

    def _get_values(self, index: int) -> list[str]:
        return [str(token[index]) for token in self._tokens]

    def _is_label_column(self, index: int) -> bool:
        return is_label_column(self._get_values(index), self._classes, _MIN_LABEL_FRACTION)

    def _is_id_column(self, index: int) -> bool:
        from dscrf_jax import io  # It is slow to import, and most calls on one sentence do not get here.

        return io.is_id_column(self._sample_sequences, index)

    def _is_swap_candidate(self, index: int) -> bool:
        """Returns whether the values at an index look like features, and do not match the column read from there."""
        from dscrf_jax import io

        distinct_values = set(self._get_values(index))
        if len(distinct_values) < 2 or self._is_label_column(index):
            return False
        if io.is_span_column(distinct_values) or self._is_id_column(index):
            return False
        mapped_columns = [column for column, mapped_index in self._index_by_column.items() if mapped_index == index]
        return not mapped_columns or self._get_vocabulary_mask(mapped_columns[0], self._frames).mean() < _MIN_COVERAGE

    def _encode_as_every_column(self, index: int) -> Frames:
        """Encodes tokens that have the value at `index` in all their columns."""
        tokens = [[value] * self._column_count for value in self._get_values(index)]
        return self._pipeline.encode([tokens])

    def _get_vocabulary_mask(self, column: int, frames: Frames) -> Bool[np.ndarray, " tokens"]:
        """Returns whether the value of each token in `frames` is in the training vocabulary of the column."""
        word_slot = self._pipeline.word_slots.get(column)
        if word_slot is None or frames.ids is None:
            return np.zeros(len(self._tokens), bool)
        return frames.ids[: len(self._tokens), word_slot] >= 0

    def _match_vocabulary(self, column: int, index: int, frames: Frames) -> _VocabularyMatch:
        """`frames` must have been encoded with the values at `index` as the column."""
        is_in_vocabulary = self._get_vocabulary_mask(column, frames)
        matched_values = set(itertools.compress(self._get_values(index), is_in_vocabulary))
        return _VocabularyMatch(float(is_in_vocabulary.mean()), len(matched_values))

    def _make_error(self, index: int, content_description: str, expected_index: int | None = None) -> InputError:
        distinct_values = list(dict.fromkeys(self._get_values(index)))
        example_values = ", ".join(map(repr, distinct_values[:3]))
        cause = (
            f"the model reads column {index} (from 0), but that column holds {content_description} ({example_values})"
        )
        if expected_index is not None:
            cause += f", and column {expected_index} looks like the expected one"
        return InputError(f"{cause}; give the columns in the order of the training data")
