"""Reads gold labels from a file's sentences, and matches them to a model's. It does not import JAX."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

from dscrf_jax import io, metrics
from dscrf_jax.errors import DataWarning, InputError, warn

LabelSequences = Sequence[Sequence[Hashable]]

UNKNOWN_LABEL = "?"
_CANDIDATE_SEPARATOR = "|"
_MAX_LISTED_LABELS = 5


def read_labels(reader: io.Reader, sentence: io.Sentence, label_column: int | None, partial: bool = False) -> list[Any]:
    """Reads a sentence's labels.

    Args:
        reader: The reader of the file.
        sentence: One of its sentences.
        label_column: The label column, or None if the format stores its labels apart from the columns.
        partial: Read `?` or an empty cell as None, and `A|B` as the set of candidates `{"A", "B"}`.

    Returns:
        One label per token.

    Raises:
        InputError: The sentence has no labels, or a label is partial and `partial` is false.
    """
    labels = io.get_labels(reader, sentence, label_column)
    if partial:
        return parse_partial_labels(labels)
    allows_unknown_labels = label_column in reader.unknown_labels or io.PREDICTION_COLUMN in (sentence.record or ())
    for token_index, label in enumerate(labels):
        if label == "" or isinstance(label, list) or (label is None and not allows_unknown_labels):
            raise InputError(
                "a token has no single label; only --partial and tag --pinned take partial labels",
                file=reader.name,
                line=sentence.get_line_number(token_index),
            )
    return labels


def parse_partial_labels(labels: Sequence[Any]) -> list[Any]:
    """Converts `?` and an empty string to None, and `A|B` to a set of candidates."""
    return [_parse_partial_label(label) if isinstance(label, str) else label for label in labels]


def match_gold_labels(gold_labels: LabelSequences, classes: Sequence[Hashable]) -> list[list[Any]]:
    """Returns the gold labels as text, in the spelling of `classes`.

    It issues a `DataWarning` for tokens without a label, which are not scored, and for labels that the model lacks,
    which count as errors.
    """
    class_names = set(map(str, classes))
    matched_labels = metrics.match_spelling(convert_to_text(gold_labels), class_names)
    label_counts = collections.Counter(label for label in metrics.flatten(matched_labels) if not isinstance(label, set))
    if unlabeled_count := label_counts.pop(None, 0):
        warn(f"{unlabeled_count:,} token(s) have no gold label, and are not scored", DataWarning)
    if unknown_labels := sorted(label_counts.keys() - class_names):
        unknown_label_count = sum(label_counts[label] for label in unknown_labels)
        warning_message = (
            f"{unknown_label_count:,} gold label(s) count as wrong, since the model has no "
            f"{unknown_labels[:_MAX_LISTED_LABELS]}; it has {sorted(class_names)[:_MAX_LISTED_LABELS]}"
        )
        warn(InputError(warning_message), DataWarning)
    return matched_labels


def convert_to_text(label_sequences: LabelSequences) -> list[list[Any]]:
    """Converts labels and candidates to strings, since a model's labels may be integers. None is kept."""
    return [[label if type(label) is str else _convert_label(label) for label in labels] for labels in label_sequences]


def _convert_label(label: object) -> str | set[str] | None:
    if isinstance(label, set | list):
        return set(map(str, label))
    return None if label is None else str(label)


def _parse_partial_label(label: str) -> str | set[str] | None:
    if label in (UNKNOWN_LABEL, ""):
        return None
    has_candidates = _CANDIDATE_SEPARATOR in label.strip(_CANDIDATE_SEPARATOR)
    return set(label.split(_CANDIDATE_SEPARATOR)) if has_candidates else label
