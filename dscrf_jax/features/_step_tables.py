"""Tables with one row per time step, and their encoding as dense frames: imputed, flagged and one-hot."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dscrf_jax import limits
from dscrf_jax._array_types import Float, Shaped
from dscrf_jax.errors import DataWarning, InputError, locate_errors, warn
from dscrf_jax.features._dataframes import convert_column, get_column_names, is_dataframe, match_columns
from dscrf_jax.features._sequences import Sequences
from dscrf_jax.serialization import Description
from dscrf_jax.unicode import normalize_nfc

MAX_CATEGORIES = 256
_BYTES_PER_VALUE = 24  # The encoded frames exist per sequence, concatenated, and scaled.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class StepTable:
    """One sequence of a time series, as `read_time_series` returns it.

    Unlike an array or a DataFrame, it may have missing values and categorical columns. An estimator that is fitted on
    such tables also takes DataFrames with the same columns. `table[name]` is a column, and `table[a:b]` some rows.

    Attributes:
        arrays: The values of each column: floats with NaN for a missing number, or objects that are strings or None.
        id_columns: The columns of the source whose values identify a sequence.
        label_column: The column of the source that held the labels, if any.
    """

    arrays: dict[str, np.ndarray]
    id_columns: tuple[str, ...] = ()
    label_column: str | None = None

    @property
    def columns(self) -> list[str]:
        """The column names."""
        return list(self.arrays)

    @property
    def dtypes(self) -> list[np.dtype]:
        """The dtype of each column."""
        return [values.dtype for values in self.arrays.values()]

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values()), ()))

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrays)

    def __contains__(self, name: object) -> bool:
        return name in self.arrays

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self.arrays[key]
        if isinstance(key, tuple):
            rows, column_index = key
            return self.arrays[self.columns[column_index]][rows]
        return dataclasses.replace(self, arrays={name: values[key] for name, values in self.arrays.items()})

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.stack(list(self.arrays.values()), 1, dtype=dtype)

    def __repr__(self) -> str:
        return f"StepTable({len(self)} rows, columns={self.columns})"


def is_missing_value(value: object) -> bool:
    """Returns whether a value of a DataFrame is None, NaN, or pandas's NA or NaT."""
    return not isinstance(value, str) and str(value) in ("None", "nan", "NaN", "<NA>", "NaT")


def format_category(value: object) -> str | None:
    """Returns a category as text, or None if it is missing. A column with missing values has integers as floats."""
    if is_missing_value(value):
        return None
    is_integral = isinstance(value, float | np.floating) and value.is_integer()
    return f"{value:.0f}" if is_integral else normalize_nfc(str(value))


@dataclasses.dataclass(frozen=True)
class TableEncoder:
    """Converts step tables to numeric ones. A pipeline has one as `table_encoder` if it was fitted on step tables.

    Attributes:
        medians: For each numeric column, the value for a sequence in which it is always missing.
        categories: For each categorical column, its values in training. Each becomes the feature `column=value`.
        flagged_columns: The columns that had missing values in training. Each adds the feature `column is missing`.
        id_columns: As in the training tables.
        label_column: As in the training tables.
    """

    medians: dict[str, float]
    categories: dict[str, list[str]]
    flagged_columns: list[str]
    id_columns: list[str]
    label_column: str | None

    @property
    def input_columns(self) -> list[str]:
        """The columns that a table must have."""
        return [*self.medians, *self.categories]

    def encode(self, sequences: Sequences) -> list[StepTable]:
        """Converts tables or DataFrames. A missing number is interpolated linearly within its sequence.

        A `DataWarning` counts the missing values of columns that had none in training, and the unknown categories.
        """
        tables = []
        unexpected_counts = dict.fromkeys(self.input_columns, 0)
        for index, sequence in enumerate(sequences):
            with locate_errors(sequence_index=index):
                tables.append(self._encode_table(sequence, unexpected_counts))
        for name, count in unexpected_counts.items():
            if count:
                outcome = "are interpolated" if name in self.medians else "give no feature"
                kind = "missing values" if name in self.medians else "values"
                warn(f"column {name!r} has {count:,} {kind} that training did not have; they {outcome}", DataWarning)
        return tables

    def to_description(self) -> Description:
        """Returns the saved form, whose keys are part of the saved format. Pairs keep the order of the columns."""
        return {
            "medians": [[name, median] for name, median in self.medians.items()],
            "categories": [[name, values] for name, values in self.categories.items()],
            "flagged_columns": self.flagged_columns,
            "id_columns": self.id_columns,
            "label_column": self.label_column,
        }

    @classmethod
    def from_description(cls, description: Description) -> "TableEncoder":
        """Inverts `to_description`."""
        return cls(
            medians=dict(description["medians"]),
            categories=dict(description["categories"]),
            flagged_columns=description["flagged_columns"],
            id_columns=description["id_columns"],
            label_column=description["label_column"],
        )

    def _encode_table(self, table: Any, unexpected_counts: dict[str, int]) -> StepTable:
        if not len(table):
            return StepTable({})
        if not is_dataframe(table):
            raise InputError(f"expected a table or a DataFrame with the columns {self.input_columns!r:.200}")
        positional_indexer = getattr(table, "iloc", table)
        column_indices = match_columns(get_column_names(table), self.input_columns)
        features: dict[str, np.ndarray] = {}
        for name, column_index in zip(self.input_columns, column_indices, strict=True):
            values = np.asarray(positional_indexer[:, column_index])
            if name in self.medians:
                numbers = _convert_to_numbers(values, name)
                is_missing = is_unexpected = np.isnan(numbers)
                features[name] = _interpolate_missing(numbers, self.medians[name])
            else:
                values = np.array(list(map(format_category, values)), object)
                is_missing = np.array([value is None for value in values])
                indicators = {f"{name}={category}": values == category for category in self.categories[name]}
                is_unexpected = ~np.any([np.zeros(len(values), bool), *indicators.values()], 0)
                features |= indicators
            if name in self.flagged_columns:
                features[f"{name} is missing"] = is_missing
                is_unexpected = is_unexpected & ~is_missing
            unexpected_counts[name] += int(is_unexpected.sum())
        return StepTable({name: values.astype(float, copy=False) for name, values in features.items()})


def fit_table_encoder(tables: Sequence[StepTable]) -> TableEncoder:
    """Collects the medians, the categories and the columns with missing values.

    Raises:
        InputError: The tables differ in their columns, a column has too many categories, or memory is insufficient.
    """
    first_table = tables[0]
    for index, table in enumerate(tables):
        column_types = dict(zip(table.columns, table.dtypes, strict=True))
        if column_types != dict(zip(first_table.columns, first_table.dtypes, strict=True)):
            cause = "its columns, or which of them are categorical, differ from those of the first sequence"
            raise InputError(cause, sequence_index=index)
    medians = {}
    categories = {}
    flagged_columns = []
    for name in first_table.columns:
        values = np.concatenate([table[name] for table in tables])
        if values.dtype == object:
            distinct_values = set(map(format_category, set(values)))
            categories[name] = sorted(value for value in distinct_values if value is not None)
            has_missing_values = None in distinct_values
            if len(categories[name]) > MAX_CATEGORIES:
                raise InputError(
                    f"column {name!r} has {len(categories[name]):,} categories, over the limit of {MAX_CATEGORIES}; "
                    "list the other columns with --feature_columns (in Python, feature_columns=)"
                )
        else:
            is_finite = np.isfinite(values)
            medians[name] = float(np.median(values[is_finite])) if is_finite.any() else 0.0
            has_missing_values = not is_finite.all()
        if has_missing_values:
            flagged_columns.append(name)
    feature_count = len(medians) + sum(map(len, categories.values())) + len(flagged_columns)
    row_count = sum(map(len, tables))
    description = f"{row_count:,} rows of {feature_count:,} features"
    limits.check_memory(_BYTES_PER_VALUE * row_count * feature_count, description, "use fewer categorical columns")
    return TableEncoder(medians, categories, flagged_columns, list(first_table.id_columns), first_table.label_column)


def _convert_to_numbers(values: Shaped[np.ndarray, " rows"], name: str) -> Float[np.ndarray, " rows"]:
    if values.dtype == object:
        values = np.array([np.nan if is_missing_value(value) else value for value in values], object)
    return convert_column(values, name).astype(float, copy=False)


def _interpolate_missing(numbers: Float[np.ndarray, " rows"], median: float) -> Float[np.ndarray, " rows"]:
    """A gap at either end takes the nearest value."""
    is_missing = np.isnan(numbers)
    if not is_missing.any():
        return numbers
    finite_indices = np.flatnonzero(np.isfinite(numbers))
    if not len(finite_indices):
        return np.where(is_missing, median, numbers)
    return np.where(is_missing, np.interp(np.arange(len(numbers)), finite_indices, numbers[finite_indices]), numbers)
