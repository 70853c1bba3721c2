"""Infers the role of a column from its values: ids, span labels, copies of the label, or features."""

import itertools
import operator
import re
from collections.abc import Collection, Hashable, Iterable, Sequence

from dscrf_jax.columns import is_label_column
from dscrf_jax.labels.spans import parse_labels

type TokenSequences = Sequence[Sequence[Sequence[str]]]  # Sequences of tokens; a token is the list of its columns.

_MIN_SPAN_FRACTION = 0.75  # Of the distinct values; the others may be a header or typing errors.
_MIN_LABEL_FRACTION = 0.5
_MIN_ID_PAIRS = 2
_MIN_CONSTANT_PAIRS = 50
_INTEGER_PATTERN = re.compile(r"\d{1,18}")
_OUTSIDE_VALUES = ("O", "o", "-", "_", "?", "")
_PLACEHOLDERS = ("-", "_")
_UNTYPED_ROLES = tuple("BIMELSU")
_PHRASE_TYPES = {"NP", "VP", "PP"}


def is_span_column(distinct_values: Collection[str]) -> bool:
    """Returns whether a column holds typed span labels, such as `B-PER`, besides `O`.

    Args:
        distinct_values: The distinct values of the column.

    Returns:
        True if at least three quarters of the values other than outside labels are span labels.
    """
    labels = [value for value in distinct_values if value not in _OUTSIDE_VALUES]
    if not any(map(_has_span_prefix, labels)):
        return False
    span_label_count = sum(map(bool, map(_parse_span_type, labels)))
    return span_label_count >= _MIN_SPAN_FRACTION * len(labels)


def is_span_value(value: str) -> bool:
    """Returns whether a value could occur in a column of span labels."""
    return value in _OUTSIDE_VALUES or value in _UNTYPED_ROLES or bool(_parse_span_type(value))


def is_id_column(sequences: TokenSequences, column: int) -> bool:
    """Returns whether a column holds identifiers.

    Args:
        sequences: The tokens.
        column: The index of the column.

    Returns:
        True if, within each sequence, the values end in increasing numbers (token numbers or offsets) or are constant
        (a sequence id).
    """
    sequence_values = [[str(token[column]) for token in sequence] for sequence in sequences]
    adjacent_pairs = [pair for values in sequence_values for pair in itertools.pairwise(values)]
    if len(adjacent_pairs) < _MIN_ID_PAIRS:
        return False
    if all(previous_value == next_value for previous_value, next_value in adjacent_pairs):
        if len(adjacent_pairs) >= _MIN_CONSTANT_PAIRS:
            return True
        return all(any(map(str.isdigit, value)) for value, _ in adjacent_pairs)
    return all(itertools.starmap(_has_increasing_numbers, adjacent_pairs))


def is_gold_candidate(sequences: TokenSequences, column: int, classes: Collection[Hashable]) -> bool:
    """Returns whether a column could hold the gold labels for predictions from `classes`.

    Args:
        sequences: The tokens.
        column: The index of the column.
        classes: The predicted labels.

    Returns:
        True if at least half of the values are among `classes`, or if both are span labels.
    """
    values_by_column = [token[column] for sequence in sequences for token in sequence]
    if is_label_column(values_by_column, classes, _MIN_LABEL_FRACTION):
        return True
    class_names = set(map(str, classes))
    return is_span_column(set(values_by_column)) and (is_span_column(class_names) or class_names == {"O"})


def find_feature_columns(
    sequences: TokenSequences, label_column: int | None, candidate_columns: Sequence[int] = ()
) -> list[int]:
    """Selects the columns that the default features read.

    Args:
        sequences: The training tokens.
        label_column: The column that holds their labels, or None.
        candidate_columns: The feature columns that a header names. By default every column is a candidate.

    Returns:
        The candidates, word first, without the label column, leading id columns, other gold annotation and copies of
        the label.
    """
    values_by_column = collect_column_values(sequences)
    remaining_columns = [
        column for column in candidate_columns or range(len(values_by_column)) if column != label_column
    ]
    if (
        label_column is not None
        and len(remaining_columns) > 1
        and all(map(str.isdigit, values_by_column[remaining_columns[0]]))
    ):
        remaining_columns = remaining_columns[1:]
    while len(remaining_columns) > 1 and is_id_column(sequences, remaining_columns[0]):
        remaining_columns = remaining_columns[1:]
    if label_column is None:
        return remaining_columns

    feature_columns = remaining_columns[:1]
    for column in remaining_columns[1:]:
        is_annotation = not candidate_columns and _is_annotation_column(values_by_column, column, label_column)
        is_annotation = is_annotation or is_blank_outside_spans(sequences, values_by_column, column, label_column)
        if not is_annotation and not _is_label_copy(sequences, values_by_column, column, label_column):
            feature_columns.append(column)
    return feature_columns


def is_blank_outside_spans(
    sequences: TokenSequences, values_by_column: list[set[str]], column: int, label_column: int
) -> bool:
    """Returns whether every `O` token has `-` or `_` in a column, which then describes the gold spans, if anything.

    Such a column holds entity links or the name of the annotator, for example.
    """
    labels = values_by_column[label_column]
    if values_by_column[column].isdisjoint(_PLACEHOLDERS) or "O" not in labels or not is_span_column(labels):
        return False
    tokens = itertools.chain.from_iterable(sequences)
    return all(token[column] in _PLACEHOLDERS for token in tokens if token[label_column] == "O")


def collect_column_values(sequences: TokenSequences) -> list[set[str]]:
    """Returns the distinct values of each column."""
    tokens = list(itertools.chain.from_iterable(sequences))
    return [set(map(str, map(operator.itemgetter(column), tokens))) for column in range(len(tokens[0]))]


def find_annotation_columns(values_by_column: list[set[str]], label_column: int) -> list[int]:
    """Returns the columns other than `label_column` that hold gold annotation, given `collect_column_values`."""
    other_columns = [column for column in range(len(values_by_column)) if column != label_column]
    return [column for column in other_columns if _is_annotation_column(values_by_column, column, label_column)]


def _has_span_prefix(value: str) -> bool:
    return value[1:2] in ("-", "_")


def _parse_span_type(value: str) -> str:
    """Returns the type of a span label in any spelling, or an empty string if the value is not a span label."""
    if _has_span_prefix(value):
        # The other values of a column may be noise, so the value is parsed with only the begin label of its own type.
        return parse_labels([value, f"B{value[1:]}"])[value].span_type
    is_grobid_type = len(value) > 2 and value.startswith("<") and value.endswith(">")
    return value if is_grobid_type else ""


def _collect_span_types(values: Iterable[str]) -> set[str]:
    return set(filter(None, map(_parse_span_type, values)))


def _has_increasing_numbers(previous_value: str, next_value: str) -> bool:
    """Returns whether both values end in a number, and that of `next_value` is greater."""
    if not previous_value[-1:].isdecimal() or not next_value[-1:].isdecimal():
        return False
    return int(_INTEGER_PATTERN.findall(next_value)[-1]) > int(_INTEGER_PATTERN.findall(previous_value)[-1])


def _is_annotation_column(values_by_column: list[set[str]], column: int, label_column: int) -> bool:
    """Span labels are gold annotation, except for syntactic chunks that precede entity labels, as in CoNLL-2003."""
    if not is_span_column(values_by_column[column]):
        return False
    has_chunks = not _PHRASE_TYPES.isdisjoint(_collect_span_types(values_by_column[column]))
    label_types = _collect_span_types(values_by_column[label_column])
    has_span_labels = bool(label_types) or values_by_column[label_column] == {"O"}
    has_entity_labels = has_span_labels and _PHRASE_TYPES.isdisjoint(label_types)
    return not (has_chunks and column < label_column and has_entity_labels)


def _is_label_copy(sequences: TokenSequences, values_by_column: list[set[str]], column: int, label_column: int) -> bool:
    """Returns whether a column repeats the label: as a number, in another case, or as its prefix, type or `O` flag."""
    distinct_values = values_by_column[column]
    distinct_labels = values_by_column[label_column]
    if not 2 <= len(distinct_values) <= len(distinct_labels):
        return False
    value_label_pairs = set(map(operator.itemgetter(column, label_column), itertools.chain.from_iterable(sequences)))
    if len(value_label_pairs) > len(distinct_labels):  # The label does not determine the value.
        return False
    is_label_number = len(value_label_pairs) == len(distinct_values) and all(map(str.isdigit, distinct_values))
    is_label_prefix = is_span_column(distinct_labels) and all(
        str(label).startswith(str(value)) for value, label in value_label_pairs
    )
    is_label_suffix = all(str(label).casefold().endswith(str(value).casefold()) for value, label in value_label_pairs)
    is_binary = len(distinct_values) == 2 and "O" in distinct_values
    is_outside_flag = is_binary and all((value == "O") == (label == "O") for value, label in value_label_pairs)
    return is_label_number or is_label_prefix or is_label_suffix or is_outside_flag
