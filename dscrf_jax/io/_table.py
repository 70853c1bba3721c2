"""The reader of CSV and TSV corpora that have a header and one token per row."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dscrf_jax.errors import InputError
from dscrf_jax.features import tokenize
from dscrf_jax.io._column_names import (
    AMBIGUOUS_ID_NAME_PATTERN,
    DOCUMENT_ID_NAME_PATTERN,
    FEATURE_COLUMN_NAMES,
    GROUP_ID_NAME_PATTERN,
    LABEL_COLUMN_NAMES,
    NON_LABEL_NAME_PATTERN,
    SENTENCE_ID_NAME_PATTERN,
    TOKEN_ID_NAME_PATTERN,
    WORD_COLUMN_NAMES,
    normalize_column_name,
)
from dscrf_jax.io._csv import SEPARATORS, Row, escape_formula, format_cells, read_rows, split_line, unescape_formula
from dscrf_jax.io._reader import OutputColumns, Reader, Sentence

_COMMENT_PATTERN = re.compile(r"#+ +\S")
_MAX_HEADER_LINE_NUMBER = 20
_MAX_ROWS_WITHOUT_BOUNDARY = 300
_MIN_MEAN_SENTENCE_LENGTH = 1.5
_MAX_TRACKED_IDS = 2**20
_MAX_TOKEN_NUMBER_DIGITS = 18
# A word cell is taken for a sentence from these lengths on: in words, or in characters for scripts without spaces.
_MIN_SENTENCE_WORDS = 2.5
_MIN_SENTENCE_CHARACTERS = 6


class _Header(NamedTuple):
    line_number: int
    separator: str
    names: list[str]


class TableReader(Reader):
    """Reads a table with a header and one token per row.

    A sentence ends where its id changes, and an empty id repeats the previous one. Without an id column, a sentence
    ends at an empty row. The first `Sentence` holds the lines up to the header, and no tokens.
    """

    def _parse_sentences(self) -> Iterator[Sentence]:
        lines = (line for _, line in self._numbered_lines)
        yield Sentence(1, list(itertools.islice(lines, self._header_line_number)))

        sentence = Sentence(self._header_line_number + 1)
        sentence_ids = [""] * len(self._id_columns)
        order_checker = _RowOrderChecker(self.header)
        for row in self._read_rows(lines):
            if len(row.cells) != self.width and _COMMENT_PATTERN.match(row.lines[0]):
                sentence.lines += row.lines
                continue
            try:
                token = self._parse_token(row)
            except InputError as error:
                self._malformed_lines.record(row.first_line, error.cause)
                sentence.lines += row.lines
                continue
            if token is not None and self._id_columns:
                id_pairs = zip(self._id_columns, sentence_ids, strict=True)
                row_ids = [token[column] or previous_id for column, previous_id in id_pairs]
                is_new_sentence = row_ids != sentence_ids
                if cause := order_checker.find_violation(token, row_ids, is_new_sentence):
                    advice = "sort the rows by sentence, and then by token number"
                    raise self._make_error(row.first_line, f"{cause}; {advice}")
                if is_new_sentence:
                    yield sentence
                    sentence = Sentence(row.first_line)
                    sentence_ids = row_ids
            sentence.lines += row.lines
            if token is not None:
                # A short row is padded, so that added columns line up with the header.
                sentence.lines[-1] += self._separator * (self.width - len(row.cells))
                self._append_token(sentence, token)
            elif not (self._id_columns and sentence.tokens):
                yield sentence
                sentence = Sentence(row.first_line + len(row.lines))
        yield sentence

    @classmethod
    def matches_format(cls, head_lines: list[str]) -> bool:
        """Returns whether one of the first lines names a word column, and a sentence or label column."""
        return _find_header(head_lines) is not None

    def format_sentence(self, sentence: Sentence, fields: OutputColumns, label_name: str | None = None) -> list[str]:
        """Extends `Reader.format_sentence` by appending the names of the added columns to the header."""
        lines = super().format_sentence(sentence, fields, label_name)
        if sentence.first_line == 1:
            lines[-1] = self._append_cells(lines[-1], {name: name for name in fields}, None)
        return lines

    def _infer_layout(self, head_lines: list[str]) -> None:
        header = _find_header(head_lines)
        if header is None:
            raise InputError(
                "there is no header such as sentence_id,word,tag; add one, or if tabs or spaces separate the columns, "
                "pass --format columns",
                file=self.name,
            )
        self._header_line_number = header.line_number
        self._separator = header.separator
        self.header = header.names
        self.width = len(header.names)
        self._assign_column_roles()

        rows = []
        with contextlib.suppress(InputError):  # The head may end inside a cell. A real error recurs in parsing.
            for row in self._read_rows(head_lines[self._header_line_number :]):
                if len(row.cells) == self.width or not _COMMENT_PATTERN.match(row.lines[0]):
                    rows.append(self._pad_cells(row.cells))
        self._check_one_token_per_row(rows)
        self._id_columns = self._find_id_columns(rows)
        if not self._id_columns and len(rows) > _MAX_ROWS_WITHOUT_BOUNDARY and all(map(any, rows)):
            cause = "no column is named sentence_id, and no empty row ends a sentence"
            raise self._make_error(self._header_line_number, cause)

    def _assign_column_roles(self) -> None:
        """Selects the word, label and feature columns by their names."""
        column_names = list(filter(None, self.header))
        if len(set(column_names)) < len(column_names):
            raise self._make_error(self._header_line_number, f"a column is named twice in {column_names}")
        self._word_column = next(self.header.index(name) for name in WORD_COLUMN_NAMES if name in self.header)
        data_columns = [
            column
            for column, name in enumerate(self.header)
            if column != self._word_column and not NON_LABEL_NAME_PATTERN.fullmatch(name)
        ]
        named_label_columns = [self.header.index(name) for name in LABEL_COLUMN_NAMES if name in self.header]
        if named_label_columns:
            self.label_column = named_label_columns[0]
        elif data_columns:
            self.label_column = data_columns[-1]
        self.is_label_named = len(named_label_columns) == 1
        feature_columns = [column for column in data_columns if self.header[column] in FEATURE_COLUMN_NAMES]
        self.feature_columns = [self._word_column, *feature_columns]

    def _find_matching_columns(self, name_pattern: re.Pattern[str]) -> list[int]:
        return [column for column, name in enumerate(self.header) if name_pattern.fullmatch(name)]

    def _find_id_columns(self, rows: list[list[str]]) -> list[int]:
        """Returns the columns whose change ends a sentence."""
        document_columns = self._find_matching_columns(DOCUMENT_ID_NAME_PATTERN)
        if sentence_columns := self._find_matching_columns(SENTENCE_ID_NAME_PATTERN):
            return document_columns + (_select_repeating_columns(rows, sentence_columns) or sentence_columns)

        ambiguous_columns = self._find_matching_columns(AMBIGUOUS_ID_NAME_PATTERN)
        if not ambiguous_columns and not document_columns and "id" in self.header:
            ambiguous_columns = [self.header.index("id")]
        id_columns = document_columns + _select_repeating_columns(rows, ambiguous_columns)
        has_empty_row = any(not any(previous_row) and any(row) for previous_row, row in itertools.pairwise(rows))
        if not id_columns and not has_empty_row:
            self._check_numbers_do_not_restart(rows, ambiguous_columns)
        return id_columns

    def _check_numbers_do_not_restart(self, rows: list[list[str]], columns: list[int]) -> None:
        """Rejects a table in which only restarting token numbers show the sentence boundaries."""
        for column in columns:
            token_numbers = [row[column] for row in rows if any(row)]
            if len(set(token_numbers)) < len(token_numbers):
                cause = f"column {self.header[column]!r} numbers the tokens, and no column is named sentence_id"
                raise self._make_error(self._header_line_number, cause)

    def _check_one_token_per_row(self, rows: list[list[str]]) -> None:
        """Rejects a table whose word cells hold sentences."""
        token_rows = [row for row in rows if row[self._word_column]]
        words = [row[self._word_column] for row in token_rows]
        labels = ["" if self.label_column is None else row[self.label_column] for row in token_rows]
        label_list_count = sum(" " in word and " " in label for word, label in zip(words, labels, strict=True))
        has_label_lists = 2 * label_list_count > len(words)
        has_span_labels = any(label[1:2] == "-" for label in labels)
        if has_label_lists or (not has_span_labels and _are_sentences(words)):
            raise self._make_error(
                self._header_line_number + 1,
                "each row seems to hold a sentence; write one token per row, or use JSON Lines. To tag raw sentences, "
                "write one per line and pass --format text",
            )

    def _read_rows(self, lines: Iterable[str]) -> Iterator[Row]:
        return read_rows(lines, self._separator, self.width, self.name, self._header_line_number + 1)

    def _pad_cells(self, cells: list[str]) -> list[str]:
        return (cells + [""] * self.width)[: self.width]

    def _parse_token(self, row: Row) -> list[str] | None:
        """Returns the validated cells of a row, or None for an empty row or a repeated header."""
        cells = self._pad_cells(row.cells)
        word = cells[self._word_column]
        word_name = self.header[self._word_column]
        is_header = normalize_column_name(word) == word_name and list(map(normalize_column_name, cells)) == self.header
        if is_header or not any(row.cells):
            return None
        if any(row.cells[self.width :]) or any(self.header[len(row.cells) :]):
            advice = f"quote a cell that contains {self._separator!r}"
            raise self._make_error(row.first_line, f"{len(row.cells)} cells under a header of {self.width}; {advice}")
        if not word:
            raise self._make_error(row.first_line, f"the {word_name} is empty")
        if "\n" in word and self._separator in word:
            raise self._make_error(row.first_line, f"a quotation mark joins several rows into the word {word!r:.80}")
        return list(map(unescape_formula, cells))

    def _append_cells(self, line: str, cells: dict[str, str], label_name: str | None) -> str:
        return line + self._separator + format_cells(map(escape_formula, cells.values()), self._separator)


class _RowOrderChecker:
    """Detects a table that was sorted by another column, which would split or scramble its sentences."""

    def __init__(self, header: list[str]) -> None:
        token_id_columns = (column for column, name in enumerate(header) if TOKEN_ID_NAME_PATTERN.fullmatch(name))
        self._token_id_column = next(token_id_columns, None)
        self._sentence_id_hashes: set[int] = set()
        self._sentence_count = 0
        self._token_count = 0
        self._previous_token_number = -1
        self._has_token_numbers = False  # A column such as token_id may hold vocabulary indices instead.

    def find_violation(self, token: list[str], sentence_ids: list[str], is_new_sentence: bool) -> str | None:
        """Records the next row. Returns the reason why it is out of order, or None."""
        self._token_count += 1
        if is_new_sentence and (cause := self._record_sentence(sentence_ids)):
            return cause
        if self._token_id_column is None or not token[self._token_id_column].isdecimal():
            return None
        return self._record_token_number(int(token[self._token_id_column][:_MAX_TOKEN_NUMBER_DIGITS]))

    def _record_sentence(self, sentence_ids: list[str]) -> str | None:
        self._sentence_count += 1
        self._previous_token_number = -1
        id_hash = hash(tuple(sentence_ids))
        # Ids also recur in concatenated files, but there they follow complete sentences.
        if id_hash in self._sentence_id_hashes and self._token_count < _MIN_MEAN_SENTENCE_LENGTH * self._sentence_count:
            return f"the rows of sentence {'/'.join(sentence_ids)} are not adjacent"
        if len(self._sentence_id_hashes) < _MAX_TRACKED_IDS:
            self._sentence_id_hashes.add(id_hash)
        return None

    def _record_token_number(self, token_number: int) -> str | None:
        previous_number = self._previous_token_number
        self._previous_token_number = token_number
        if self._token_count == 1:
            self._has_token_numbers = token_number <= 1
        # 0 or 1 may start the next sentence of a document.
        if self._has_token_numbers and 1 < token_number < previous_number:
            return f"token {token_number} follows token {previous_number}"
        return None


def _find_header(head_lines: list[str]) -> _Header | None:
    """Finds the first line that names a word column, and a sentence or label column. Lines above it are a title."""
    for line_number, line in enumerate(head_lines[:_MAX_HEADER_LINE_NUMBER], 1):
        if _COMMENT_PATTERN.match(line):
            continue
        is_first_line = not any(map(str.strip, head_lines[: line_number - 1]))
        for separator in SEPARATORS:
            column_names = list(map(normalize_column_name, split_line(line, separator)))
            has_words = any(name in WORD_COLUMN_NAMES for name in column_names)
            has_ids = any(map(GROUP_ID_NAME_PATTERN.fullmatch, column_names))
            has_labels = any(name in (*LABEL_COLUMN_NAMES, "id") for name in column_names) and (
                is_first_line or len(column_names) > 2
            )
            if has_words and (has_ids or has_labels):
                return _Header(line_number, separator, column_names)
    return None


def _select_repeating_columns(rows: list[list[str]], columns: list[int]) -> list[int]:
    """Returns the columns in which some row repeats the value of the previous row, or leaves it empty."""
    row_pairs = [(previous_row, row) for previous_row, row in itertools.pairwise(rows) if any(row)]
    return [
        column
        for column in columns
        if any(previous_row[column] and row[column] in (previous_row[column], "") for previous_row, row in row_pairs)
    ]


def _are_sentences(cells: list[str]) -> bool:
    """Returns whether most cells have several words, or many characters of a script that is written without spaces."""
    multiword_count = sum(" " in cell for cell in cells)
    word_count = sum(len(cell.split()) for cell in cells)
    if 2 * multiword_count > len(cells) and word_count >= _MIN_SENTENCE_WORDS * len(cells):
        return True
    long_cell_count = sum(len(tokenize(cell)) >= _MIN_SENTENCE_CHARACTERS for cell in cells if not cell.isascii())
    return 2 * long_cell_count > len(cells)
