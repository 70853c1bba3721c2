"""Resolves the columns of an open file: for training, for prediction with a fitted model, and for scoring."""

import re
from collections.abc import Collection, Hashable, Sequence

from dscrf_jax.columns import ColumnLayout
from dscrf_jax.errors import InputError, locate_errors
from dscrf_jax.io._column_contents import (
    TokenSequences,
    collect_column_values,
    find_annotation_columns,
    find_feature_columns,
    is_blank_outside_spans,
    is_gold_candidate,
    is_span_column,
)
from dscrf_jax.io._column_names import normalize_column_name
from dscrf_jax.io._conll import ConlluReader
from dscrf_jax.io._json import JsonReader
from dscrf_jax.io._raw_text import TextReader
from dscrf_jax.io._reader import GOLD_COPY_COLUMN, PREDICTION_COLUMN, Reader, Sentence, Token

_MAX_TYPICAL_LABEL_COUNT = 50
_EXTRACTED_FEATURE_PATTERN = re.compile(r".+=.*|.+:[-+.\de]+")


def resolve_column(reader: Reader, column_name: str, flag_name: str) -> int:
    """Resolves a column that the user gave by number or by name.

    Args:
        reader: The reader of the file.
        column_name: A column number (from 0, or negative from the end) or a name in the header.
        flag_name: The command-line flag that gave `column_name`, for the error message.

    Returns:
        The index of the column, from 0.

    Raises:
        InputError: The file has no such column.
    """
    index_by_number = {str(number): number % reader.width for number in range(-reader.width, reader.width)}
    if column_name in index_by_number:
        return index_by_number[column_name]
    if normalize_column_name(column_name) not in reader.header:
        available_columns = reader.header or f"{reader.width} columns (they count from 0)"
        raise InputError(f"{flag_name} is {column_name}, but the file has {available_columns}", file=reader.name)
    return reader.header.index(normalize_column_name(column_name))


def find_label_column(
    reader: Reader, sentences: Sequence[Sentence], column_name: str | None = None, has_template: bool = False
) -> int | None:
    """Finds the column that holds the labels of a training file.

    Args:
        reader: The reader of the file.
        sentences: Its sentences that have tokens.
        column_name: The column that the user gave, as for `resolve_column`.
        has_template: Whether a template selects the features, so that other columns of span labels are intended.

    Returns:
        The column `column_name`, else the label column of the header, else the last column. None if the format
        stores its labels apart from the columns, or if there is only one column.

    Raises:
        InputError: The last column does not look like labels, or another column looks like labels too.
    """
    has_separate_labels = sentences[0].has_separate_labels
    if has_separate_labels and column_name is not None and not isinstance(reader, JsonReader):
        raise InputError(
            "--label_column is for columns, tables and JSON; this format has its own labels", file=reader.name
        )
    if has_separate_labels or reader.width < 2:
        return None
    if column_name is not None:
        return resolve_column(reader, column_name, "--label_column")
    label_column = reader.layout.label_column
    if reader.is_label_named or label_column is None:
        return label_column

    values_by_column = collect_column_values([sentence.tokens for sentence in sentences])
    if not reader.header:
        _check_labels_are_last(reader, values_by_column)
    if not (has_template and is_span_column(values_by_column[label_column])):
        _check_label_column_is_unique(reader, values_by_column, label_column)
    return label_column


def resolve_feature_columns(
    reader: Reader,
    sequences: TokenSequences,
    label_column: int | None,
    column_names: Sequence[str] | None = None,
    has_template: bool = False,
) -> list[int]:
    """Finds the columns of a training file that the default features read.

    Args:
        reader: The reader of the file.
        sequences: Its tokens.
        label_column: The result of `find_label_column`.
        column_names: The columns that the user gave, as for `resolve_column`. None infers them from the header and the
            values.
        has_template: Whether the user gave a template, which excludes `column_names`.

    Returns:
        The distinct feature columns, word first.

    Raises:
        InputError: No feature column is left, or `column_names` is empty, includes the label or comes with a template.
    """
    if column_names is None:
        feature_columns = find_feature_columns(sequences, label_column, reader.layout.feature_columns)
        if not feature_columns:
            assert label_column is not None
            label_name = reader.layout.get_column_name(label_column)
            raise InputError(
                f"--label_column {label_name} is the word column, so no feature column is left", file=reader.name
            )
        return feature_columns
    feature_columns = [resolve_column(reader, column_name, "--feature_columns") for column_name in column_names]
    if has_template or not feature_columns or label_column in feature_columns:
        raise InputError("--feature_columns must list columns other than the label column, and excludes --template")
    return list(dict.fromkeys(feature_columns))


def find_unlabeled_columns(reader: Reader, sequences: TokenSequences, label_column: int) -> list[int]:
    """Returns the columns that `read_corpus` keeps: the header's features, or else all but the gold annotation."""
    other_columns = [column for column in range(reader.width) if column != label_column]
    if reader.header:
        unlabeled_columns = [column for column in reader.layout.feature_columns if column != label_column]
    else:
        values_by_column = collect_column_values(sequences)
        annotation_columns = find_annotation_columns(values_by_column, label_column)
        annotation_columns += [
            column
            for column in other_columns[1:]
            if len(values_by_column[column]) > 1
            and is_blank_outside_spans(sequences, values_by_column, column, label_column)
        ]
        unlabeled_columns = [column for column in other_columns if column not in annotation_columns]
    return unlabeled_columns or other_columns


def arrange_tokens(layout: ColumnLayout, reader: Reader, sentences: Sequence[Sentence]) -> list[list[Token]]:
    """Rearranges the tokens of a file into the column order of a model's training data.

    Args:
        layout: The layout of the training tokens.
        reader: The reader of the new file.
        sentences: Some of its sentences.

    Returns:
        The tokens of each sentence, with `layout.width` columns. A column that no feature reads may be empty.

    Raises:
        InputError: The columns of the file do not match the model.
    """
    sequences = [sentence.tokens for sentence in sentences]
    if not any(sequences):
        return sequences
    index_by_column = _map_file_columns(layout, reader)
    if reader.width == layout.width and all(column == index for column, index in index_by_column.items()):
        return sequences
    file_indices = [index_by_column.get(column) for column in range(layout.width)]
    return [
        [["" if index is None else token[index] for index in file_indices] for token in tokens] for tokens in sequences
    ]


def find_gold_column(layout: ColumnLayout, reader: Reader, sentence: Sentence) -> int | None:
    """Finds the column of a labeled file that holds the labels that a model predicts.

    Args:
        layout: The layout of the training tokens.
        reader: The reader of the new file.
        sentence: One of its sentences that has tokens.

    Returns:
        The index of the column, which may be -1. None if the format stores its labels apart from the columns, or if
        the header offers no label column.

    Raises:
        InputError: The width of the file is not that of labeled tokens.
    """
    if sentence.has_separate_labels:
        return None
    with locate_errors(file=reader.name, line=sentence.get_line_number()):
        return layout.find_label_index(reader.layout)


def is_gold_column_ambiguous(
    reader: Reader, sentences: Sequence[Sentence], gold_column: int, classes: Collection[Hashable]
) -> bool:
    """Returns whether `find_reference_column` could miss the gold column after predictions are added to the file.

    `dscrf tag` then repeats the gold labels in `GOLD_COPY_COLUMN`.

    Args:
        reader: The reader of the file to tag.
        sentences: Some of its sentences that have tokens.
        gold_column: The result of `find_gold_column`.
        classes: The labels of the model.

    Returns:
        True if `gold_column` is not the default label column, and another column could hold the labels too.
    """
    gold_column %= reader.width
    if isinstance(reader, ConlluReader) or gold_column == reader.layout.label_column:
        return False
    sequences = [sentence.tokens for sentence in sentences]
    other_columns = [column for column in range(reader.width) if column != gold_column]
    return any(is_gold_candidate(sequences, column, classes) for column in other_columns)


def find_prediction_column(reader: Reader) -> int:
    """Finds the predictions in the output of `dscrf tag`.

    Args:
        reader: The reader of the tagged file.

    Returns:
        The index of the column named `PREDICTION_COLUMN`, or else of the last column.
    """
    return reader.header.index(PREDICTION_COLUMN) if PREDICTION_COLUMN in reader.header else reader.width - 1


def find_reference_column(
    reader: Reader, sentences: Sequence[Sentence], predicted_labels: Collection[str], column_name: str | None = None
) -> int | None:
    """Finds the gold labels in the output of `dscrf tag`, without the model.

    Args:
        reader: The reader of the tagged file.
        sentences: Its sentences that have tokens.
        predicted_labels: The distinct predictions.
        column_name: The column that the user gave, as for `resolve_column`.

    Returns:
        The column `column_name`, else `GOLD_COPY_COLUMN`, else the default label column if its values resemble the
        predictions, else the only other column whose values do. None if the format stores its labels apart from the
        columns, or if there is only one column.

    Raises:
        InputError: `column_name` does not apply to the file, or several columns could hold the gold labels.
    """
    if column_name is not None:
        return find_label_column(reader, sentences, column_name)
    if sentences[0].has_separate_labels or reader.width < 2:
        return None
    if isinstance(reader, ConlluReader):
        return reader.label_column
    if normalize_column_name(GOLD_COPY_COLUMN) in reader.header:
        return reader.header.index(normalize_column_name(GOLD_COPY_COLUMN))

    prediction_column = find_prediction_column(reader)
    default_column = reader.label_column if PREDICTION_COLUMN in reader.header else prediction_column - 1
    sequences = [sentence.tokens for sentence in sentences]
    candidate_columns = [
        column for column in range(prediction_column) if is_gold_candidate(sequences, column, predicted_labels)
    ]
    if default_column in candidate_columns or not candidate_columns:
        return default_column
    if len(candidate_columns) > 1:
        cause = f"columns {candidate_columns} could each hold the gold labels; choose one with --label_column"
        raise InputError(cause, file=reader.name)
    return candidate_columns[0]


def _map_file_columns(layout: ColumnLayout, reader: Reader) -> dict[int, int]:
    """Calls `layout.map_file_columns`, and adds the file name and a hint to its errors."""
    try:
        return layout.map_file_columns(reader.layout)
    except InputError as error:
        if not layout.is_matched_by_width(reader.layout):
            raise error.add_location(file=reader.name) from None
        if isinstance(reader, TextReader):
            hint = "Raw text has only the word column"
        else:
            hint = "If each line is a raw text, pass --format text"
        raise InputError(f"{error.cause}. {hint}", file=reader.name) from None


def _check_labels_are_last(reader: Reader, values_by_column: list[set[str]]) -> None:
    """Rejects a file without a header whose first column looks more like labels than its last column."""
    first_values = values_by_column[0]
    last_values = values_by_column[-1]
    # Labels such as Number=Plur look like features too, but they have far fewer distinct values than the words.
    could_be_features = len(values_by_column) > 2 or len(last_values) >= len(first_values)
    has_extracted_features = could_be_features and all(map(_is_extracted_feature_column, values_by_column[1:]))
    has_words_last = len(last_values) > max(_MAX_TYPICAL_LABEL_COUNT, 2 * len(first_values))
    if has_extracted_features or has_words_last or (is_span_column(first_values) and not is_span_column(last_values)):
        raise InputError(
            f"the last column has {len(last_values):,} distinct values and the first has {len(first_values):,}. If "
            "the labels come first, pass --label_column 0, or --format crfsuite if extracted features follow them; "
            f"if they are last, --label_column {reader.width - 1}",
            file=reader.name,
        )


def _is_extracted_feature_column(distinct_values: set[str]) -> bool:
    """Returns whether more than half of the values have the form `name=value` or `name:number`."""
    return 2 * sum(map(bool, map(_EXTRACTED_FEATURE_PATTERN.fullmatch, distinct_values))) > len(distinct_values)


def _check_label_column_is_unique(reader: Reader, values_by_column: list[set[str]], label_column: int) -> None:
    """Rejects a file in which a column other than `label_column` holds gold annotation."""
    annotation_columns = find_annotation_columns(values_by_column, label_column)
    if not annotation_columns:
        return
    column_descriptions = []
    for column in sorted([*annotation_columns, label_column]):
        example_values = ", ".join(map(repr, sorted(values_by_column[column])[:3]))
        column_descriptions.append(f"column {reader.layout.get_column_name(column)} ({example_values})")
    raise InputError(
        f"the label column is ambiguous: {' or '.join(column_descriptions)}. Choose one with --label_column "
        "(in Python, label_column=)",
        file=reader.name,
    )
