"""Converts DataFrames to arrays, matching columns by name. pandas and polars are duck-typed, and never imported."""

import collections
import decimal
import numbers
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeGuard

import numpy as np

from dscrf_jax._array_types import Shaped
from dscrf_jax.errors import InputError

NUMBER_TYPES = (numbers.Real, np.bool_, decimal.Decimal)
NUMERIC_DTYPE_KINDS = "biuf"  # Boolean, signed integer, unsigned integer and floating point.


class DataFrame(Protocol):
    """The interface that pandas and polars DataFrames share."""

    columns: Iterable[object]
    dtypes: Iterable[object]

    def __len__(self) -> int: ...
    def __getitem__(self, key: object, /) -> object: ...


class NonNumericError(InputError, TypeError):
    """A value is not a number. scikit-learn expects a `TypeError` in this case."""


def is_dataframe(value: object) -> TypeGuard[DataFrame]:
    return all(hasattr(type(value), name) for name in ("columns", "dtypes", "__array__"))


def get_column_names(table: object) -> list[str]:
    """Reads the column names of a DataFrame.

    Args:
        table: Any value.

    Returns:
        The names as strings, or an empty list if `table` is not a DataFrame.
    """
    return list(map(str, table.columns)) if is_dataframe(table) else []


def find_column_names(sequences: Iterable[object]) -> list[str]:
    """Finds the column names of sequences that may be DataFrames.

    Args:
        sequences: Sequences of any kind.

    Returns:
        The column names of the first non-empty DataFrame, or an empty list if there is none.

    Raises:
        InputError: A later DataFrame has a column that the first lacks.
    """
    feature_names: list[str] = []
    for index, sequence in enumerate(sequences):
        if is_dataframe(sequence) and len(sequence):
            column_names = get_column_names(sequence)
            feature_names = feature_names or column_names
            check_no_extra_columns(column_names, feature_names, index)
    return feature_names


def check_no_extra_columns(
    column_names: Sequence[str], feature_names: Sequence[str], sequence_index: int | None = None
) -> None:
    """Raises `InputError` if `column_names` has a name that is not in `feature_names`."""
    if extra_names := sorted(set(column_names) - set(feature_names)):
        raise InputError(
            f"earlier training data lacks the columns {extra_names!r:.200}; it has {feature_names!r:.200}",
            sequence_index=sequence_index,
        )


def match_columns(column_names: Sequence[str], feature_names: Sequence[str]) -> list[int]:
    """Returns the index in `column_names` of each of `feature_names`, or every index if `feature_names` is empty."""
    if not feature_names or list(column_names) == list(feature_names):
        return list(range(len(column_names)))
    column_name_counts = collections.Counter(column_names)
    if missing_names := [name for name in feature_names if name not in column_name_counts]:
        raise InputError(f"the columns {missing_names!r:.200} are missing; the DataFrame has {column_names!r:.200}")
    expected_counts = collections.Counter(feature_names)
    if duplicate_names := [
        name for name in expected_counts if max(column_name_counts[name], expected_counts[name]) > 1
    ]:
        raise InputError(f"the column names {duplicate_names!r:.200} are not unique, so they cannot be matched by name")
    index_by_name = {name: index for index, name in enumerate(column_names)}
    return [index_by_name[name] for name in feature_names]


def read_dataframe(table: DataFrame, feature_names: Sequence[str]) -> Shaped[np.ndarray, "rows columns"]:
    """Returns the columns `feature_names`, or all, as one numeric array. The `token_index` of an error is the row."""
    column_names = get_column_names(table)
    column_indices = match_columns(column_names, feature_names)
    has_one_dtype = len(set(map(str, table.dtypes))) == 1
    if has_one_dtype and (array := np.asarray(table)).dtype.kind in NUMERIC_DTYPE_KINDS:
        return array.take(column_indices, 1)
    positional_indexer = getattr(table, "iloc", table)  # polars has no `iloc`, and is indexed by position directly.
    columns = [
        convert_column(np.asarray(positional_indexer[:, index]), column_names[index]) for index in column_indices
    ]
    return np.stack(columns, 1) if columns else np.zeros((len(table), 0))


def convert_column(column: Shaped[np.ndarray, " rows"], column_name: str | int) -> Shaped[np.ndarray, " rows"]:
    """Converts a column of any dtype to a numeric one. The `token_index` of an error is the row."""
    if column.dtype.kind in NUMERIC_DTYPE_KINDS:
        return column
    invalid_types = {
        value_type
        for value_type in set(map(type, column))
        if not issubclass(value_type, NUMBER_TYPES) or issubclass(value_type, np.timedelta64)
    }
    if invalid_types:
        row_index = next(row_index for row_index, value in enumerate(column) if type(value) in invalid_types)
        # scikit-learn's estimator checks match the words "argument must be", "string" and "number".
        raise NonNumericError(
            f"feature {column_name!r} is {column[row_index]!r:.80}; the argument must be free of strings, "
            "dates and missing values, and hold only numbers",
            token_index=row_index,
        )
    return column.astype(float)
