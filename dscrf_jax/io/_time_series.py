"""Splits a table with one row per time step into sequences, with their labels and groups."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from dscrf_jax.errors import DataWarning, InputError, warn
from dscrf_jax.features import Pipeline, StepTable, get_column_names, intern
from dscrf_jax.io._column_names import normalize_column_name
from dscrf_jax.io._reader import Label, Sentence
from dscrf_jax.io._series_files import (
    GROUP_NAME_PATTERN,
    SEQUENCE_NAME_PATTERN,
    SERIES_LABEL_NAMES,
    TIME_NAME_PATTERN,
    RawTable,
    has_role,
)
from dscrf_jax.io._series_values import parse_feature_column, parse_id_column, parse_label_column, parse_time_column

_LABEL_COPY_SUFFIX_PATTERN = "(id|idx|index|code|name|num|number|int|str|encoded)"
_MAX_BACKWARD_STEP_FRACTION = 0.1
_MIN_COUNTER_STEP_FRACTION = 0.9
_MIN_INFERENCE_ROW_COUNT = 50  # With fewer rows, a feature may resemble a counter or the label by chance.


@dataclasses.dataclass(frozen=True)
class TimeSeries:
    """The sequences of a table, in the order of their first rows.

    Attributes:
        X: The feature columns of each sequence.
        y: The label of each step of each sequence, which is None where it is missing. None without a label column.
        groups: The group of each sequence, or None without a group column.
        names: The values of the id columns of each sequence, joined by `/`.
        row_indices: The indices in the table of each sequence's rows.
        table: The source's cells.
        time_column: The index in `table` of the time column, if any.
    """

    X: list[StepTable]
    y: list[list[Label]] | None
    groups: list[str] | None
    names: list[str]
    row_indices: list[np.ndarray] = dataclasses.field(repr=False)
    table: RawTable = dataclasses.field(repr=False)
    time_column: int | None = dataclasses.field(repr=False)

    def get_step_labels(self) -> list[list[Label]]:
        """Returns the labels for a tagger.

        Returns:
            `y`.

        Raises:
            InputError: The table has no label column.
        """
        if self.y is None:
            raise self.table.make_error(
                f"there are no labels: no column of {self.table.names!r:.200} is named label. Select one with "
                "--label_column (in Python, label_column=)"
            )
        return self.y

    def get_sequence_labels(self) -> list[Label]:
        """Returns the labels for a classifier. A sequence needs its label in only one row.

        Returns:
            The one label of each sequence.

        Raises:
            InputError: A sequence has no label, or several.
        """
        sequence_labels = []
        for name, labels, row_indices in zip(self.names, self.get_step_labels(), self.row_indices, strict=True):
            distinct_labels = [label for label in dict.fromkeys(labels) if label is not None]
            if len(distinct_labels) != 1:
                step_index = labels.index(distinct_labels[1]) if distinct_labels else 0
                advice = "; to label each step, use dscrf train" if distinct_labels else ""
                cause = f"sequence {name!r} needs one label, but has {distinct_labels!r:.80}{advice}"
                raise self.table.make_error(cause, int(row_indices[step_index]))
            sequence_labels += distinct_labels
        return sequence_labels

    def locate_sequences(self) -> list[Sentence]:
        """Finds the lines of a file's sequences, for messages.

        Returns:
            For each sequence, a `Sentence` without tokens whose `get_line_number` gives the line of a step.
        """
        line_numbers = np.asarray(self.table.line_numbers)
        return [Sentence(0, token_line_indices=line_numbers[row_indices].tolist()) for row_indices in self.row_indices]


def convert_dataframe(dataframe: Any) -> RawTable:
    """Returns the cells of a pandas or polars DataFrame. Named index levels become columns."""
    if any(name is not None for name in getattr(getattr(dataframe, "index", None), "names", ())):
        dataframe = dataframe.reset_index(allow_duplicates=True)
        dataframe = dataframe.loc[:, ~dataframe.columns.duplicated(keep="last")]
    names = get_column_names(dataframe)
    positional_indexer = getattr(dataframe, "iloc", dataframe)
    columns: list[Any] = [np.asarray(positional_indexer[:, index]) for index in range(len(names))]
    if not len(dataframe):
        raise InputError("the DataFrame has no rows")
    return RawTable(names, columns)


def split_table(
    table: RawTable,
    *,
    label_column: str | None = None,
    feature_columns: Sequence[str] | None = None,
    categorical_columns: Sequence[str] = (),
    sequence_columns: Sequence[str] = (),
    group_column: str | None = None,
    has_known_types: bool = False,
) -> TimeSeries:
    """Implements `read_time_series`. With `has_known_types`, only `categorical_columns` are categorical."""
    resolver = _ColumnResolver(table)
    group_index = resolver.resolve(group_column, "--group_column") if group_column else resolver.find_group_column()
    sequence_indices = [resolver.resolve(name, "--sequence_columns") for name in sequence_columns]
    id_indices = sequence_indices or resolver.find_sequence_columns()
    if group_index is not None and group_index not in id_indices:
        id_indices = [group_index, *id_indices]
    categorical_indices = [resolver.resolve(name, "--categorical_columns") for name in categorical_columns]

    feature_indices = [resolver.resolve(name, "--feature_columns") for name in feature_columns or ()]
    other_indices = [*id_indices, *feature_indices]
    label_index = resolver.resolve(label_column, "--label_column") if label_column else None
    if label_index is None:
        label_index = resolver.find_label_column(other_indices, allows_last_column=not has_known_types)
    if feature_columns is None:
        feature_indices = resolver.find_feature_columns(label_index, id_indices)
        if not feature_indices:
            raise table.make_error(f"no column of {table.names!r:.200} is a feature; see --feature_columns")
    elif label_index in feature_indices:
        raise table.make_error("--feature_columns must list columns other than the label column")

    # A model's columns keep the model's spelling.
    feature_names = (
        feature_columns if has_known_types and feature_columns else [table.names[i] for i in feature_indices]
    )
    default_type = False if has_known_types else None
    arrays = {
        name: parse_feature_column(table, index, index in categorical_indices or default_type)
        for name, index in zip(feature_names, feature_indices, strict=True)
    }
    if feature_columns is None:
        arrays = {name: values for name, values in arrays.items() if not _is_counter(values)} or arrays
    all_steps = StepTable(
        arrays,
        id_columns=tuple(table.names[index] for index in id_indices),
        label_column=None if label_index is None else table.names[label_index],
    )
    sequence_keys, row_indices = _group_rows(table, id_indices)
    time_index = next(iter(resolver.find_matches(TIME_NAME_PATTERN, exclude=feature_indices)), None)
    if time_index is not None:
        _check_time_order(table, time_index, row_indices)
    y = None
    if label_index is not None:
        labels = parse_label_column(table.columns[label_index])
        if feature_columns is None:
            _warn_about_label_copies(table, arrays, labels)
        y = [[labels[row_index] for row_index in indices.tolist()] for indices in row_indices]
    return TimeSeries(
        X=[all_steps[indices] for indices in row_indices],
        y=y,
        groups=None if group_index is None else [key[id_indices.index(group_index)] for key in sequence_keys],
        names=["/".join(key) or "1" for key in sequence_keys],
        row_indices=row_indices,
        table=table,
        time_column=time_index,
    )


def split_table_for_model(table: RawTable, pipeline: Pipeline, label_column: str | None = None) -> TimeSeries:
    """Splits a table into the input of a model of dense frames, with the column roles of its training data.

    Args:
        table: The new table.
        pipeline: The model's pipeline.
        label_column: The label column. By default it is that of the training data, if the table has it.

    Returns:
        The sequences.

    Raises:
        InputError: The table lacks a feature column, or is malformed.
    """
    resolver = _ColumnResolver(table)
    encoder = pipeline.table_encoder
    feature_columns = encoder.input_columns if encoder else pipeline.feature_names
    if missing_names := [name for name in feature_columns if resolver.find_name(name) is None]:
        raise table.make_error(f"the model reads the columns {missing_names!r:.200}, which the table lacks")
    if encoder is None:
        return split_table(
            table, label_column=label_column, feature_columns=feature_columns or None, has_known_types=True
        )
    if not label_column and encoder.label_column and resolver.find_name(encoder.label_column) is not None:
        label_column = encoder.label_column
    has_id_columns = all(resolver.find_name(name) is not None for name in encoder.id_columns[-1:])
    id_columns = [name for name in encoder.id_columns if has_id_columns and resolver.find_name(name) is not None]
    return split_table(
        table,
        label_column=label_column,
        feature_columns=feature_columns,
        categorical_columns=list(encoder.categories),
        sequence_columns=id_columns,
        has_known_types=True,
    )


def find_series_label_name(table: RawTable) -> str | None:
    """Finds the label column of a table by its name alone.

    Args:
        table: The table.

    Returns:
        The name of the column, or None if no column has a name such as `label`.
    """
    label_index = _ColumnResolver(table).find_label_column(exclude=(), allows_last_column=False)
    return None if label_index is None else table.names[label_index]


class _ColumnResolver:
    """Finds the columns of a table by name or by role."""

    def __init__(self, table: RawTable) -> None:
        self._table = table
        self._names = list(map(normalize_column_name, table.names))
        if repeated_names := {name for name in table.names if name and table.names.count(name) > 1}:
            raise table.make_error(f"the column {min(repeated_names)!r} is named twice")

    def find_name(self, name: str) -> int | None:
        """Returns the column with this name, or else the only one that differs only in case and punctuation."""
        if name in self._table.names:
            return self._table.names.index(name)
        normalized_name = normalize_column_name(name)
        return self._names.index(normalized_name) if self._names.count(normalized_name) == 1 else None

    def resolve(self, name: str, flag_name: str) -> int:
        """Returns the column that the user gave by name, or by index from 0."""
        column_count = len(self._names)
        index_by_number = {str(number): number % column_count for number in range(-column_count, column_count)}
        is_number = name in index_by_number and name not in self._table.names
        index = index_by_number[name] if is_number else self.find_name(name)
        if index is None:
            raise self._table.make_error(f"{flag_name} has {name!r}, but the columns are {self._table.names!r:.400}")
        return index

    def find_matches(self, name_pattern: re.Pattern[str], exclude: Sequence[int] = ()) -> list[int]:
        return [
            index for index, name in enumerate(self._names) if name_pattern.fullmatch(name) and index not in exclude
        ]

    def find_group_column(self) -> int | None:
        return next(iter(self.find_matches(GROUP_NAME_PATTERN)), None)

    def find_sequence_columns(self) -> list[int]:
        """A column `id` counts only if it repeats, since it may number the rows."""
        sequence_indices = self.find_matches(SEQUENCE_NAME_PATTERN)
        if not sequence_indices and "id" in self._names:
            sequence_indices = [self._names.index("id")]
        return [
            index for index in sequence_indices if self._names[index] not in ("id", "seq") or self._is_repeating(index)
        ]

    def find_label_column(self, exclude: Sequence[int], allows_last_column: bool) -> int | None:
        """Returns the column with a label's name, or else the last one if it is categorical."""
        indices = [index for index, name in enumerate(self._names) if index not in exclude and not has_role(name)]
        for label_name in SERIES_LABEL_NAMES:
            for index in indices:
                if self._names[index] == label_name:
                    return index
        if allows_last_column and indices and parse_feature_column(self._table, indices[-1], None).dtype == object:
            return indices[-1]
        return None

    def find_feature_columns(self, label_index: int | None, id_indices: Sequence[int]) -> list[int]:
        """Leaves out the label under another name, such as `activity_id` beside `activity`."""
        stems = list(SERIES_LABEL_NAMES)
        if label_index is not None:
            stems.append(re.escape(re.sub(f"{_LABEL_COPY_SUFFIX_PATTERN}$", "", self._names[label_index])))
        label_pattern = re.compile(f"({'|'.join(filter(None, stems))}){_LABEL_COPY_SUFFIX_PATTERN}?")
        excluded_indices = {label_index, *id_indices, *self.find_matches(label_pattern)}
        return [index for index, name in enumerate(self._names) if index not in excluded_indices and not has_role(name)]

    def _is_repeating(self, index: int) -> bool:
        ids = parse_id_column(self._table.columns[index])
        return len(set(ids)) < len(ids)


def _is_counter(values: np.ndarray) -> bool:
    """Returns whether a column numbers the rows, whatever its name. It may restart with each sequence."""
    if values.dtype == object or len(values) < _MIN_INFERENCE_ROW_COUNT:
        return False
    return bool(np.mean(values[1:] == values[:-1] + 1) >= _MIN_COUNTER_STEP_FRACTION)


def _warn_about_label_copies(table: RawTable, arrays: dict[str, np.ndarray], labels: list[Label]) -> None:
    """A column with exactly one value per label stays a feature, since it may be a real signal."""
    labeled_rows = np.flatnonzero([label is not None for label in labels])
    distinct_labels, label_indices = intern(label for label in labels if label is not None)
    if len(labeled_rows) < _MIN_INFERENCE_ROW_COUNT or len(distinct_labels) < 2:
        return
    first_rows = labeled_rows[np.unique(label_indices, return_index=True)[1]]
    for name, values in arrays.items():
        value_by_label = values[first_rows]
        is_injective = len(set(value_by_label)) == len(distinct_labels)
        if is_injective and (values[labeled_rows] == value_by_label[label_indices]).all():
            cause = (
                f"the feature column {name!r} has exactly one value per label, so it reveals the label. To exclude it, "
                "list the other columns with --feature_columns (in Python, feature_columns=)"
            )
            warn(table.make_error(cause), DataWarning)


def _group_rows(table: RawTable, id_indices: Sequence[int]) -> tuple[list[tuple[str, ...]], list[np.ndarray]]:
    """Returns the ids and the row indices of each sequence. The rows of different sequences may alternate."""
    if not id_indices:
        return [()], [np.arange(len(table.columns[0]))]
    id_columns = [parse_id_column(table.columns[index]) for index in id_indices]
    sequence_keys, sequence_indices = intern(zip(*id_columns, strict=True))
    row_order = np.argsort(sequence_indices, kind="stable")
    return sequence_keys, np.split(row_order, np.cumsum(np.bincount(sequence_indices))[:-1])


def _check_time_order(table: RawTable, time_index: int, row_indices: list[np.ndarray]) -> None:
    """Rejects a table that is not sorted by time. A few backward steps, as a sensor's clock has, cause a warning."""
    times = parse_time_column(table.columns[time_index])
    backward_rows = np.concatenate([indices[1:][np.diff(times[indices]) < 0] for indices in row_indices])
    if not len(backward_rows):
        return
    error = table.make_error(
        f"column {table.names[time_index]!r} decreases {len(backward_rows):,} time(s) within a sequence. Rows are read "
        "in their order, so sort them by time, or name the columns that identify a sequence with --sequence_columns",
        int(backward_rows.min()),
    )
    if len(backward_rows) > _MAX_BACKWARD_STEP_FRACTION * (len(times) - len(row_indices)):
        raise error
    warn(error, DataWarning)
