"""Converts the columns of a raw table to numbers, categories, labels and times."""

import contextlib
import datetime
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from dscrf_jax._array_types import Float, Shaped
from dscrf_jax.errors import DataWarning, warn
from dscrf_jax.features import format_category, intern, is_missing_value
from dscrf_jax.io._csv import unescape_formula
from dscrf_jax.io._reader import Label
from dscrf_jax.io._series_files import MISSING_CELLS, RawTable
from dscrf_jax.unicode import normalize_nfc

_NUMBER_BY_BOOLEAN = {"true": 1.0, "false": 0.0}
_UNKNOWN_LABELS = frozenset({"", "?", "NA", "N/A", "#N/A", "NaN", "nan", "<NA>"})  # "null" may name a class.
_INTEGRAL_FLOAT_PATTERN = re.compile(r"(-?\d+)\.0")
_THOUSANDS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def parse_feature_column(table: RawTable, index: int, is_categorical: bool | None) -> Shaped[np.ndarray, " rows"]:
    """Returns floats with NaN for missing values, or objects that are strings or None.

    Args:
        table: The table.
        index: The index of the column.
        is_categorical: The type of the column. With None, it is numeric if at least half of its values are numbers.

    Raises:
        InputError: A numeric column has a value that is not a number, or an ambiguous comma.
    """
    column = table.columns[index]
    if not is_categorical:
        with contextlib.suppress(ValueError, TypeError):
            if getattr(column, "dtype", np.dtype(object)).kind not in "mM":
                return np.array(column, float)
    distinct_cells, cell_indices = intern(map(_format_cell, column))
    is_missing = np.array([cell.casefold() in MISSING_CELLS for cell in distinct_cells])
    if not is_categorical:
        has_decimal_comma = table.file_name is not None and table.separator != ","
        numbers = np.array([_parse_number(cell, has_decimal_comma) for cell in distinct_cells])
        is_invalid = (np.isnan(numbers) & ~is_missing)[cell_indices]
        if is_categorical is False or 2 * is_invalid.sum() <= (~is_missing)[cell_indices].sum():
            name = table.names[index]
            if is_invalid.any():
                row_index = int(is_invalid.argmax())
                cause = (
                    f"column {name!r} is numeric, but {is_invalid.sum():,} of its values are not numbers, such as "
                    f"{column[row_index]!r:.80}; leave a missing value empty, or see --categorical_columns"
                )
                raise table.make_error(cause, row_index)
            _check_commas(table, name, distinct_cells)
            return numbers[cell_indices]
    _warn_about_spellings(table, index, distinct_cells)
    categories = [None if cell.casefold() in MISSING_CELLS else cell for cell in distinct_cells]
    return np.array(categories, object)[cell_indices]


def parse_label_column(column: Sequence[object]) -> list[Label]:
    """Returns strings, or the integers of a DataFrame, and None for each missing label."""
    distinct_values, value_indices = intern(column.tolist() if isinstance(column, np.ndarray) else column)
    labels = list(map(_parse_label, distinct_values))
    return [labels[index] for index in value_indices.tolist()]


def parse_id_column(column: Sequence[object]) -> list[str]:
    """Returns the ids as text. An empty id repeats the previous one."""
    ids = []
    previous_id = ""
    for value in column:
        previous_id = _format_cell(value) or previous_id
        ids.append(previous_id)
    return ids


def parse_time_column(column: Sequence[object]) -> Float[np.ndarray, " rows"]:
    """Returns numbers that have the order of the times, with NaN where a time is not a number or an ISO 8601 date."""
    with contextlib.suppress(ValueError, TypeError):
        return np.array(column).astype(float) if isinstance(column, np.ndarray) else np.array(column, float)
    return np.array([_parse_time(_format_cell(value)) for value in column])


def _format_cell(value: object) -> str:
    if not isinstance(value, str):
        return format_category(value) or ""
    return match[1] if value.endswith(".0") and (match := _INTEGRAL_FLOAT_PATTERN.fullmatch(value)) else value


def _parse_number(cell: str, has_decimal_comma: bool) -> float:
    cell = cell.replace("\N{MINUS SIGN}", "-")
    try:
        return float(cell.replace(",", ".") if has_decimal_comma else cell)
    except ValueError:
        return _NUMBER_BY_BOOLEAN.get(cell.casefold(), np.nan)


def _warn_about_spellings(table: RawTable, index: int, distinct_cells: list[str]) -> None:
    """Values such as `Left` and `left.` stay distinct, since the difference may be meaningful."""
    cell_by_key: dict[str, str] = {}
    for cell in distinct_cells:
        earlier_cell = cell_by_key.setdefault(unicodedata.normalize("NFKC", cell).casefold().rstrip("."), cell)
        if normalize_nfc(earlier_cell) != normalize_nfc(cell):
            cause = f"column {table.names[index]!r} has both {earlier_cell!r} and {cell!r}, which are different values"
            warn(table.make_error(cause), DataWarning)
            return


def _check_commas(table: RawTable, name: str, distinct_cells: list[str]) -> None:
    """Rejects a comma that could separate thousands. With semicolons between the cells, it is a decimal comma."""
    comma_cells = [cell for cell in distinct_cells if "," in cell]
    if comma_cells and table.separator != ";" and all(map(_THOUSANDS_PATTERN.fullmatch, comma_cells)):
        raise table.make_error(
            f"in column {name!r}, the comma of {comma_cells[0]!r} could separate thousands or decimals; write the "
            "numbers with a decimal point and no separator"
        )


def _parse_label(value: object) -> Label:
    if isinstance(value, str):
        return None if value in _UNKNOWN_LABELS else unescape_formula(_format_cell(value))
    if is_missing_value(value):
        return None
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _parse_time(cell: str) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        time = datetime.datetime.fromisoformat(cell)
        return time.replace(tzinfo=time.tzinfo or datetime.UTC).timestamp()
    return _parse_number(cell, has_decimal_comma=True)
