"""The reader of CSV files with one row per time step, and the names that give their columns a role."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dscrf_jax.errors import InputError
from dscrf_jax.io._column_names import (
    ID_SUFFIX_PATTERN,
    LABEL_COLUMN_NAMES,
    WORD_COLUMN_NAMES,
    normalize_column_name,
)
from dscrf_jax.io._csv import SEPARATORS, escape_formula, format_cells, read_rows, split_line
from dscrf_jax.io._reader import OutputColumns, Reader, Sentence

SERIES_LABEL_NAMES = (*LABEL_COLUMN_NAMES, "activity", "stage", "state")
SEQUENCE_NAME_PATTERN = re.compile(
    f"(recording|session|series|trial|sequence|seq|sentence|utterance|example|file){ID_SUFFIX_PATTERN}|sid|filename"
)
GROUP_NAME_PATTERN = re.compile(f"(group|subject|participant|speaker|patient|person|user){ID_SUFFIX_PATTERN}")
TIME_NAME_PATTERN = re.compile(
    f"(time|timestamp|datetime|date|elapsed|t)(s|sec|seconds|ms|us|ns|utc)?|(step|timestep|frame){ID_SUFFIX_PATTERN}"
)
# Row numbers, and the columns that `dscrf tag` adds.
IGNORED_NAME_PATTERN = re.compile(rf"(row|sample)?{ID_SUFFIX_PATTERN}|unnamed\d*|indexlevel\d|predicted|evallabel")
MISSING_CELLS = frozenset({"", "na", "n/a", "#n/a", "nan", "<na>", "null", "none", "?", "-"})

_NUMBER_PATTERN = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_SUMMARY_ROW_NAMES = ("total", "sum", "mean", "average")
_MAX_HEADER_LINE_NUMBER = 20
_DETECTION_ROW_COUNT = 100


class RawTable(NamedTuple):
    """The cells of a table, before its columns have types or roles.

    Attributes:
        names: The name of each column, as written.
        columns: The values of each column: strings from a file, or an array from a DataFrame.
        file_name: The name of the file, or None for a DataFrame.
        line_numbers: For a file, the line number of each row.
        separator: For a file, the character between cells.
    """

    names: list[str]
    columns: list[Sequence[object]]
    file_name: str | None = None
    line_numbers: Sequence[int] = ()
    separator: str = ","

    def make_error(self, cause: str, row_index: int | None = None) -> InputError:
        """Returns an error with the line of a file's row, or the index of a DataFrame's."""
        if self.file_name is None or row_index is None:
            return InputError(cause, file=self.file_name, sequence_index=row_index, unit="row")
        return InputError(cause, file=self.file_name, line=self.line_numbers[row_index])


class SeriesReader(Reader):
    """Reads a table that has a header, numeric columns and no word column. It has no tokens: call `read_table`."""

    @classmethod
    def matches_format(cls, head_lines: list[str]) -> bool:
        """Returns whether a header is above a column of numbers that are not ids or times."""
        return _find_header(head_lines, is_required=False) is not None

    def read_table(self) -> RawTable:
        """Reads the rest of the file. Empty rows and repeated headers are left out.

        Raises:
            InputError: The file is malformed or has no rows.
        """
        with self._prefer_earlier_errors():
            self._lines = [line for _, line in self._numbered_lines]
            rows, line_numbers = self._parse_rows()
        self._malformed_lines.report()
        if not rows:
            raise InputError("it has no rows below the header", file=self.name)
        return RawTable(self._names, list(zip(*rows, strict=True)), self.name, line_numbers, self._separator)

    def format_table(self, columns: OutputColumns) -> list[str]:
        """Returns the lines of the file with columns added, which have one cell per row of `read_table`."""
        lines = list(self._lines)
        lines[self._header_line_number - 1] += self._separator + format_cells(columns, self._separator)
        for line_index, *cells in zip(self._last_line_indices, *columns.values(), strict=True):
            lines[line_index] += self._separator + format_cells(map(escape_formula, cells), self._separator)
        return lines

    def _parse_rows(self) -> tuple[list[list[str]], list[int]]:
        rows: list[list[str]] = []
        line_numbers = []
        self._last_line_indices = []
        body_lines = self._lines[self._header_line_number :]
        for row in read_rows(body_lines, self._separator, self.width, self.name, self._header_line_number + 1):
            is_comment = len(row.cells) != self.width and row.lines[0].startswith("#")
            if is_comment or not any(row.cells) or row.cells == self._names:
                continue
            if any(row.cells[self.width :]) or any(self._names[len(row.cells) :]):
                self._malformed_lines.record(row.first_line, f"{len(row.cells)} cells under a header of {self.width}")
                continue
            if row.cells[0].casefold() in _SUMMARY_ROW_NAMES and not all(row.cells):
                self._malformed_lines.record(row.first_line, f"the row {row.cells[0]!r} is a summary, not a time step")
                continue
            if not rows and all(cell.casefold() in MISSING_CELLS for cell in row.cells):  # A blank row of units.
                continue
            last_line_index = row.first_line + len(row.lines) - 2
            if surplus_count := len(row.cells) - self.width:  # Added columns must line up with the header.
                row = row._replace(cells=(row.cells + [""] * -surplus_count)[: self.width])
                trimmed_line, *_ = row.lines[-1].rsplit(self._separator, max(0, surplus_count))
                self._lines[last_line_index] = trimmed_line + self._separator * -surplus_count
            rows.append(row.cells)
            line_numbers.append(row.first_line)
            self._last_line_indices.append(last_line_index)
        return rows, line_numbers

    def _parse_sentences(self) -> Iterator[Sentence]:
        cause = (
            "the table has numbers and no word column, so it is a time series (in Python, see read_time_series); if it "
            "holds text, name a column word"
        )
        raise InputError(cause, file=self.name)

    def _infer_layout(self, head_lines: list[str]) -> None:
        header = _find_header(head_lines, is_required=False) or _find_header(head_lines, is_required=True)
        if header is None:
            cause = "expected .npz frames, or a table with a header such as recording,acc_x,acc_y,label"
            raise InputError(cause, file=self.name)
        self._header_line_number, self._separator, self._names = header
        body_lines = head_lines[self._header_line_number :][:_DETECTION_ROW_COUNT]
        if _has_unnamed_index(self._names, [split_line(line, self._separator) for line in body_lines if line.strip()]):
            self._names = ["", *self._names]
        self.header = list(map(normalize_column_name, self._names))
        self.width = len(self.header)


def has_role(normalized_name: str) -> bool:
    """Returns whether a name marks a column as an id, a group, a time or a row number, and so not as a feature."""
    patterns = (SEQUENCE_NAME_PATTERN, GROUP_NAME_PATTERN, TIME_NAME_PATTERN, IGNORED_NAME_PATTERN)
    return any(pattern.fullmatch(normalized_name) for pattern in patterns)


def _find_header(head_lines: list[str], is_required: bool) -> tuple[int, str, list[str]] | None:
    """Returns the line number, the separator and the names of the header. Lines above it are a title.

    With `is_required`, the file is known to be a time series, so the header needs no numeric column below it.
    """
    for separator in SEPARATORS:
        rows = [
            (line_number, cells)
            for line_number, line in enumerate(head_lines[: _MAX_HEADER_LINE_NUMBER + _DETECTION_ROW_COUNT], 1)
            if separator in line and not line.startswith("#") and any(cells := split_line(line, separator))
        ]
        for row_index, (line_number, names) in enumerate(rows[:_MAX_HEADER_LINE_NUMBER]):
            body_rows = [cells for _, cells in rows[row_index + 1 :] if abs(len(cells) - len(names)) <= 1]
            body_line_count = sum(map(bool, map(str.strip, head_lines[line_number : rows[-1][0]])))
            filled_counts = [sum(map(bool, cells)) for cells in body_rows[:1]]
            is_title = sum(map(bool, names)) < max([2, *(count - 1 for count in filled_counts)])
            if is_title or not body_rows or 2 * len(body_rows) < body_line_count:
                continue
            if _is_header(names, body_rows, separator, is_required):
                return line_number, separator, names
            break
    return None


def _is_header(names: list[str], body_rows: list[list[str]], separator: str, is_required: bool) -> bool:
    normalized_names = list(map(normalize_column_name, names))
    has_known_name = any(name and (has_role(name) or name in SERIES_LABEL_NAMES) for name in normalized_names)
    # pandas names unnamed columns 0, 1, 2 and so on.
    number_names = [name for name in names if _NUMBER_PATTERN.fullmatch(name)]
    if number_names and not (has_known_name and number_names == list(map(str, range(len(number_names))))):
        return False
    if is_required:
        return True
    if set(normalized_names) & set(WORD_COLUMN_NAMES) or (not has_known_name and (separator == "\t" or len(names) < 3)):
        return False
    if len(number_names) == 1:  # A token such as `time` beside a feature that is 0.
        return False
    feature_indices = [
        index for index, name in enumerate(normalized_names) if not has_role(name) and name not in SERIES_LABEL_NAMES
    ]
    return any(_is_numeric_column(body_rows, index) for index in feature_indices)


def _has_unnamed_index(names: list[str], rows: list[list[str]]) -> bool:
    """R's `write.table` starts each row with its number, and gives that column no cell in the header."""
    has_extra_cell = all(len(row) == len(names) + 1 and row[0].isdecimal() for row in rows)
    return has_extra_cell and any(row[-1] for row in rows) and len({row[0] for row in rows}) == len(rows) > 1


def _is_numeric_column(rows: list[list[str]], index: int) -> bool:
    cells = [row[index] for row in rows if index < len(row)]
    filled_cells = [cell for cell in cells if cell.casefold() not in MISSING_CELLS]
    return 2 * sum(map(bool, map(_NUMBER_PATTERN.fullmatch, filled_cells))) > len(filled_cells)
