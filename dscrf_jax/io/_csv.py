"""Parses and formats the rows of CSV and TSV files, including files whose quotation marks are literal text."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from dscrf_jax.errors import InputError

SEPARATORS = "\t,;"
QUOTED_CELL_PATTERN = re.compile(r' *"(?:[^"]|"")*"')

_SPREADSHEET_FORMULA_PATTERN = re.compile(r"'?[-=+@].+", re.DOTALL)
_ROW_KEY_PATTERN = re.compile(r'[^"]*(?P<suffix>\.[A-Za-z]\w{1,3})|\d+')  # A file name or a number.


class Row(NamedTuple):
    """One row of a table.

    Attributes:
        first_line: The line number of `lines[0]`, from 1.
        lines: The text of the row. There are several lines if a quoted cell contains a line break.
        cells: The values, without surrounding blanks.
    """

    first_line: int
    lines: list[str]
    cells: list[str]


def split_line(line: str, separator: str) -> list[str]:
    """Returns the cells of a single line, such as a possible header."""
    try:
        return _strip_cells(next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
    except csv.Error:  # A cell over the size limit of the csv module is neither a column name nor a token.
        return []


def format_cells(cells: Iterable[str], separator: str) -> str:
    """Formats one row, quoted as needed, without a line terminator."""
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerow(cells)
    return buffer.getvalue().removesuffix("\r\n")


def escape_formula(cell: str) -> str:
    """Prefixes an apostrophe to a cell that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if cell[:1] != "'" and _SPREADSHEET_FORMULA_PATTERN.fullmatch(cell) else cell


def unescape_formula(cell: str) -> str:
    """Inverts `escape_formula`."""
    return cell[1:] if cell[:1] == "'" and _SPREADSHEET_FORMULA_PATTERN.fullmatch(cell) else cell


def read_rows(
    lines: Iterable[str], separator: str, width: int, file_name: str, first_line_number: int
) -> Iterator[Row]:
    """Parses the rows below a header.

    Args:
        lines: The lines after the header, without line terminators.
        separator: The character between cells.
        width: The number of cells in the header.
        file_name: The name of the file, for messages.
        first_line_number: The line number of the first of `lines`.

    Yields:
        Each row, including empty ones.

    Raises:
        InputError: A quoted cell is not closed, or has text after its closing quotation mark.
    """
    line_source = _LineSource(lines, separator, width)
    line_number = first_line_number
    try:
        for cells in csv.reader(line_source, delimiter=separator, skipinitialspace=True, strict=True):
            row = Row(line_number, line_source.row_lines, _strip_cells(cells))
            if len(row.lines) > 1 and _has_embedded_row(row, separator, width):
                raise csv.Error("a quoted cell spans lines that look like rows")
            line_number += len(row.lines)
            line_source.row_lines = []
            yield row
    except csv.Error as error:
        cause = f'the quotation marks of this row are unbalanced ({error}); inside a quoted cell, write " as ""'
        raise InputError(cause, file=file_name, line=line_number) from None


class _LineSource:
    """Feeds lines to `csv.reader`, and records the lines of the current row in `row_lines`.

    Many corpora use no quoting, so that a quotation mark is a token or a part of a transcript. A line that has all its
    cells and such a literal mark is quoted before the parser sees it.
    """

    def __init__(self, lines: Iterable[str], separator: str, width: int) -> None:
        self._lines = iter(lines)
        self._separator = separator
        self._width = width
        self._lookahead_line: str | None = None
        self.row_lines: list[str] = []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        line = next(self._lines) if self._lookahead_line is None else self._lookahead_line
        self._lookahead_line = None
        self.row_lines.append(line)
        if '"' in line and len(self.row_lines) == 1 and self._has_literal_quote(line):
            line = format_cells(line.split(self._separator), self._separator)
        return f"{line}\n"

    def _has_literal_quote(self, line: str) -> bool:
        """Returns whether the line is a complete row in which a quotation mark is text. It may read one line ahead."""
        cells = line.split(self._separator)
        if len(cells) < self._width or any(cells[self._width :]):
            return False
        is_cell_malformed = list(map(_is_malformed_quoted_cell, cells))
        if self._separator != "\t":
            if all(cell.count('"') % 2 == 0 for cell in cells):
                return any(is_cell_malformed)
            return line.count('"') % 2 == 1 and '"' in cells[:-1]
        is_last_cell_open = is_cell_malformed[-1] and cells[-1].count('"') % 2 == 1
        if any(is_cell_malformed[:-1]) or not is_last_cell_open:
            return any(is_cell_malformed)
        # An unclosed last cell continues on the next line, unless that line is a row.
        self._lookahead_line = next(self._lines, None)
        return not self._lookahead_line or "\t" in self._lookahead_line


def _is_malformed_quoted_cell(cell: str) -> bool:
    return cell.lstrip(" ").startswith('"') and not QUOTED_CELL_PATTERN.fullmatch(cell.rstrip(" "))


def _has_embedded_row(row: Row, separator: str, width: int) -> bool:
    """Returns whether a continuation line has all the cells of a row, and an id or file name like the first line's."""
    first_line_keys = [_ROW_KEY_PATTERN.fullmatch(cell) for cell in row.lines[0].split(separator)]
    for line in row.lines[1:]:
        cells = line.split(separator)
        if len(cells) < width:
            continue
        for first_line_key, row_key in zip(first_line_keys, map(_ROW_KEY_PATTERN.fullmatch, cells), strict=False):
            if first_line_key and row_key and first_line_key["suffix"] == row_key["suffix"]:
                return True
    return False


def _strip_cells(cells: list[str]) -> list[str]:
    return [cell.strip(" \t") for cell in cells]
