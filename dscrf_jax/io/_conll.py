"""Readers of column files, as the CoNLL shared tasks and CRF++ use them, and of CoNLL-U."""

import collections
import itertools
import operator
import re
from collections.abc import Iterable, Iterator

from dscrf_jax import limits
from dscrf_jax.io._column_contents import is_span_column, is_span_value
from dscrf_jax.io._column_names import (
    FEATURE_COLUMN_NAMES,
    LABEL_COLUMN_NAMES,
    NON_LABEL_NAME_PATTERN,
    WORD_COLUMN_NAMES,
    normalize_column_name,
)
from dscrf_jax.io._csv import QUOTED_CELL_PATTERN, split_line
from dscrf_jax.io._reader import OutputColumns, Reader, Sentence

_DOCUMENT_MARKER = "-DOCSTART-"
_MAX_LINES_PER_GROUP = 4096
_MIN_DOUBLE_SPACED_TOKENS = 8
_MAX_TOKEN_NUMBER_DIGITS = 18
_INSIDE_LABEL_PATTERN = re.compile(r"(^|\s)I-\S")
_METADATA_COMMENT_PATTERN = re.compile(r"# [^\W\d][\w.:-]+( ?= ?|: )\S+")
_COMMENT_PATTERN = re.compile(r"#+\s+\S")
_LEADING_COMMENT_PATTERN = re.compile(r"#+$|#.*[\s=:]")  # Before a sentence, also `#Text=...` and `#begin document`.
_DECLARED_COLUMNS_PATTERN = re.compile(r"# *global\.columns *=(.*\w.*)")
_ANNOTATION_NAME_PATTERN = re.compile(
    "|".join([*LABEL_COLUMN_NAMES, *FEATURE_COLUMN_NAMES, "misc", "feats", "predicted", "ne(coarse|fine|nested).*"])
)

_CONLLU_HEADER = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
# In these columns "_" means "unknown". In FEATS, DEPS and MISC it means "none".
_CONLLU_REQUIRED_COLUMNS = ("lemma", "upos", "xpos", "head", "deprel")
_CONLLU_TOKEN_LINE_PATTERN = re.compile(r"\d+([-.]\d+)?(\t[^\t]+){9}\s*")
_CONLLU_NON_WORD_PATTERN = re.compile(r"\d+[-.][1-9]\d*\t")  # A range or an empty node.
_CONLLU_SKIPPED_LINE_PATTERN = re.compile(rf"#(?!.*(\t.*){{9}})|{_CONLLU_NON_WORD_PATTERN.pattern}")
_CONLLU_SENTENCE_START_PATTERN = re.compile(r"(1|1-\d+|0\.1)\t|# *(sent_id|text) *=|# *new(doc|par)\b")


class ColumnReader(Reader):
    """Reads one token per line, with a blank line between sentences.

    Tabs and runs of spaces separate columns. If tabs alone give every line the same width, a token may contain spaces
    or be blank. The first line may be a header. A line that starts with `#` is a comment unless it fits the columns.
    """

    _is_quoted = False
    _is_tab_separated = False
    _has_token_numbers = False
    _has_conllu_ids = False
    _header_cells: list[str] | None = None

    @property
    def is_partitionable(self) -> bool:
        """True, since a blank line ends a sentence."""
        return True

    def _parse_sentences(self) -> Iterator[Sentence]:
        sentence = Sentence(1)
        for lines in _group_lines(map(operator.itemgetter(1), self._numbered_lines)):
            is_within_limit = len(sentence.tokens) + len(lines) <= limits.MAX_SEQUENCE_TOKENS
            if is_within_limit and (rows := self._split_regular_lines(lines)):
                sentence.token_line_indices += range(len(sentence.lines), len(sentence.lines) + len(lines))
                sentence.lines += lines
                sentence.tokens += rows
                continue
            for line in lines:
                line_number = sentence.first_line + len(sentence.lines)
                if sentence.tokens and self._is_sentence_start(line):
                    yield sentence
                    sentence = Sentence(line_number)
                sentence.lines.append(line)
                if _is_sentence_end(line):
                    yield sentence
                    sentence = Sentence(max(line_number + 1, self._block_first_line))
                elif (row := self._parse_line(line, bool(sentence.tokens))) is not None:
                    if cause := self._find_row_error(row, line):
                        self._malformed_lines.record(line_number, cause)
                    else:
                        self._append_token(sentence, row)
        yield sentence

    def format_sentence(self, sentence: Sentence, fields: OutputColumns, label_name: str | None = None) -> list[str]:
        """Overrides `Reader.format_sentence` with a fast path for sentences whose lines all use the same separator."""
        token_lines = sentence.lines[: len(sentence.token_line_indices)]
        starts_with_tokens = sentence.token_line_indices[-1:] in ([], [len(token_lines) - 1])
        separator = self._find_common_separator(token_lines) if starts_with_tokens and not self.header else None
        if separator is None:
            lines = super().format_sentence(sentence, fields, label_name)
            return self._extend_header(lines, fields) if self.header and not self._has_fixed_order else lines
        rows = zip(token_lines, *fields.values(), strict=True)
        return [*map(separator.join, rows), *sentence.lines[len(token_lines) :]]

    def _extend_header(self, lines: list[str], fields: OutputColumns) -> list[str]:
        """Appends the names of the added columns to any header among the lines."""
        extended_lines = []
        for line in lines:
            if _DECLARED_COLUMNS_PATTERN.match(line):
                line = " ".join([line.rstrip(), *("_".join(name.upper().split()) for name in fields)])
            elif self._split_cells(line) == self._header_cells:
                line = self._append_cells(line, {name: "_".join(name.split()) for name in fields}, None)
            extended_lines.append(line)
        return extended_lines

    def _infer_layout(self, head_lines: list[str]) -> None:
        content_lines = [line for line in head_lines if not _is_sentence_end(line)]
        token_lines = [line for line in content_lines if not line.startswith("#")] or content_lines
        self._check_not_double_spaced(head_lines, token_lines)
        self._infer_separator(token_lines)
        rows = [row for row in map(self._split_cells, token_lines) if len(row) == self.width]
        # The first row may be a header.
        values_by_column = [set(values) for values in zip(*rows[1:], strict=True)]
        self._span_columns = [column for column, values in enumerate(values_by_column) if is_span_column(values)]
        self._has_token_numbers = self.width > 1 and _are_token_numbers([row[0] for row in rows[1:]])
        self._second_values = values_by_column[1] if len(values_by_column) > 1 else set()
        self._last_values = values_by_column[-1] if len(values_by_column) > 1 else set()

        if declared_names := _find_declared_columns(head_lines):
            self._set_header(declared_names, is_conllu_plus=True)
        elif rows and rows[0] == self._split_cells(token_lines[0]) and self._is_header(rows):
            self._header_cells = rows[0]
            self._set_header(list(map(normalize_column_name, rows[0])), is_conllu_plus=False)

    def _infer_separator(self, token_lines: list[str]) -> None:
        """Sets `width`, and whether only tabs separate columns."""
        tab_rows = list(map(_split_at_tabs, token_lines))
        self._is_quoted = bool(tab_rows) and all(QUOTED_CELL_PATTERN.fullmatch(row[0]) for row in tab_rows)
        tab_width, tab_row_count = _find_commonest_width(tab_rows)
        blank_width, blank_row_count = _find_commonest_width(map(_split_at_blanks, token_lines))
        regular_rows = [row for row in tab_rows if len(row) == tab_width]
        # A column that is mostly empty is indentation or padding.
        has_empty_column = any(2 * cells.count("") > len(cells) for cells in zip(*regular_rows, strict=True))
        is_tab_table = tab_width > 1 and not has_empty_column
        is_tab_table &= tab_row_count == len(tab_rows) or tab_row_count > blank_row_count or blank_width == tab_width
        # If every line also has a space, tabs and spaces are both separators.
        has_mixed_separators = not self._is_quoted and all(any(" " in cell for cell in row) for row in regular_rows)
        has_padding = blank_row_count > tab_row_count
        self._is_tab_separated = is_tab_table and not has_mixed_separators and not has_padding
        self.width = tab_width if self._is_tab_separated else blank_width

    def _is_header(self, rows: list[list[str]]) -> bool:
        """A header names a word column. It also names another column, or has no label above a column of span labels.

        A name that other tokens have in the same column is a value, such as the label `ENTITY` or the tag `POS`.
        """
        row = rows[0]
        names = list(map(normalize_column_name, row))
        if not set(names) & set(WORD_COLUMN_NAMES) or len(set(names)) < len(names):
            return False
        name_columns = [column for column, name in enumerate(names) if _ANNOTATION_NAME_PATTERN.fullmatch(name)]
        name_columns += [column for column in self._span_columns if not is_span_value(row[column])]
        other_rows = [other_row for other_row in rows if other_row != row]
        return any(all(other_row[column] != row[column] for other_row in other_rows) for column in name_columns)

    def _set_header(self, names: list[str], is_conllu_plus: bool) -> None:
        """Selects the word, label and feature columns."""
        self.header = names
        self.width = len(names)
        self._has_conllu_ids = is_conllu_plus and names[0] == "id"
        word_column = next((names.index(name) for name in WORD_COLUMN_NAMES if name in names), 0)
        data_columns = [
            column
            for column, name in enumerate(names)
            if column != word_column and not NON_LABEL_NAME_PATTERN.fullmatch(name)
        ]
        named_columns = [column for column in data_columns if names[column] in LABEL_COLUMN_NAMES]
        span_columns = [column for column in self._span_columns if column in data_columns]
        upos_columns = [names.index("upos")] if is_conllu_plus and "upos" in names else []
        self.label_column = next(reversed(named_columns[:1] or span_columns or upos_columns or data_columns), None)
        self.is_label_named = len(named_columns) == 1
        self.feature_columns = [word_column]
        if is_conllu_plus:
            self.unknown_labels = {names.index(name): "_" for name in _CONLLU_REQUIRED_COLUMNS if name in names}
        else:
            self.feature_columns += [column for column in data_columns if names[column] in FEATURE_COLUMN_NAMES]

    def _has_valid_span_labels(self, row: list[str]) -> bool:
        return all(is_span_value(row[column]) for column in self._span_columns)

    def _is_comment(self, line: str, row: list[str], has_tokens: bool) -> bool:
        """Returns whether a line that starts with `#` is a comment, and not a token such as `#` or a hashtag."""
        if self._has_token_numbers:
            return True
        if _METADATA_COMMENT_PATTERN.match(line):
            # In `# PunctType=Hash`, the second cell is a label or a feature if its column has others of that form.
            is_token = len(row) == self.width and row[0] == "#" and "=" in row[1] and self._has_valid_span_labels(row)
            return not (is_token and any("=" in value[1:] for value in self._second_values))
        if len(row) == self.width:
            is_unlike_token = " " in row[0] or not self._has_valid_span_labels(row)
            return not has_tokens and bool(_COMMENT_PATTERN.match(line)) and is_unlike_token
        if len(row) < self.width and self.width - 1 in self._span_columns and row[-1] in self._last_values:
            return False  # A token that lacks a column, which is reported.
        return bool((_COMMENT_PATTERN if has_tokens else _LEADING_COMMENT_PATTERN).match(line))

    def _check_not_double_spaced(self, head_lines: list[str], token_lines: list[str]) -> None:
        """Rejects span-labeled text in which every token is followed by a blank line."""
        if len(token_lines) < _MIN_DOUBLE_SPACED_TOKENS:
            return
        has_adjacent_lines = any(
            previous_line.strip() and line.strip() for previous_line, line in itertools.pairwise(head_lines)
        )
        if not has_adjacent_lines and any(map(_INSIDE_LABEL_PATTERN.search, token_lines)):
            cause = "a blank line follows every token, so each would be a sentence; remove the blank lines"
            raise self._make_error(2, cause)

    def _is_sentence_start(self, line: str) -> bool:
        """Returns whether a line starts a sentence even without a blank line before it."""
        return False

    def _split_regular_lines(self, lines: list[str]) -> list[list[str]] | None:
        """The fast path: splits lines that are all tokens with single separators. Returns None for any others."""
        if not lines[0] or self._is_quoted or self._has_conllu_ids:
            return None
        separator = "\t" if self._is_tab_separated else " "
        other_separator = " " if self._is_tab_separated else "\t"
        joined_lines = separator.join(["", *lines, ""])
        if (
            other_separator in joined_lines
            or 2 * separator in joined_lines
            or _DOCUMENT_MARKER in joined_lines
            or f"{separator}#" in joined_lines
            or any(map(str.isspace, lines))
        ):
            return None
        rows = list(map(str.split, lines, itertools.repeat(separator)))
        has_header = self._header_cells is not None and self._header_cells in rows
        return rows if set(map(len, rows)) == {self.width} and not has_header else None

    def _split_cells(self, line: str) -> list[str]:
        if self._is_quoted:  # As R and some spreadsheets export.
            return split_line(line, "\t")
        return _split_at_tabs(line) if self._is_tab_separated and "\t" in line else _split_at_blanks(line)

    def _parse_line(self, line: str, has_tokens: bool) -> list[str] | None:
        """Returns the columns of a line, or None if it is not a token. `has_tokens` is that of the sentence so far."""
        row = self._split_cells(line)
        if row == self._header_cells or (line.startswith("#") and self._is_comment(line, row, has_tokens)):
            return None
        lacks_word = line.startswith(" ") and len(row) == self.width - 1
        if lacks_word and self._span_columns and self._has_valid_span_labels([" ", *row]):
            return [" ", *row]  # The token is itself a space.
        return None if self._has_conllu_ids and _CONLLU_NON_WORD_PATTERN.match(line) else row

    def _find_row_error(self, row: list[str], line: str) -> str | None:
        """Returns why the columns of a line are not a token, or None. Between tabs, a column may be blank."""
        if len(row) == self.width and (self._is_tab_separated or all(row)):
            return None
        cause = (
            "an empty column" if len(row) == self.width else f"{len(row)} columns, where most lines have {self.width}"
        )
        advice = "if this is not a column file, see --format; dscrf tag reads raw sentences with --format text"
        return f"{cause} ({advice}): {line[:80]!r}"

    def _find_common_separator(self, lines: list[str]) -> str | None:
        """Returns the separator that `_append_cells` would add to every line, or None if the lines need it singly."""
        joined_lines = "\n".join([*lines, ""])
        if " \n" in joined_lines or "\t\n" in joined_lines:
            return None
        if "\t" not in joined_lines:
            return " " if self.width > 1 else "\t"
        has_only_tabs = self._is_tab_separated and " " not in joined_lines
        return "\t" if has_only_tabs and joined_lines.count("\t") == len(lines) * (self.width - 1) else None


class ConlluReader(ColumnReader):
    """Reads CoNLL-U. The default features read only FORM: the other columns are annotation, which new text lacks."""

    _has_fixed_order = True

    def _parse_sentences(self) -> Iterator[Sentence]:
        for sentence in super()._parse_sentences():
            if sentence.tokens and (first_id := sentence.tokens[0][0]) != "1":
                cause = f"a sentence begins with ID {first_id!r}, but CoNLL-U requires 1"
                self._malformed_lines.record(sentence.get_line_number(), cause)
                sentence = Sentence(sentence.first_line, sentence.lines)
            yield sentence

    @classmethod
    def matches_format(cls, head_lines: list[str]) -> bool:
        """Returns whether at least half of the lines that are not comments have an ID and nine more columns."""
        if _find_declared_columns(head_lines) not in ([], list(_CONLLU_HEADER)):
            return False
        content_lines = [line for line in head_lines if line.strip() and not line.startswith("#")]
        token_count = sum(map(bool, map(_CONLLU_TOKEN_LINE_PATTERN.fullmatch, content_lines)))
        return bool(content_lines) and 2 * token_count >= len(content_lines)

    def _infer_layout(self, head_lines: list[str]) -> None:
        self.header = list(_CONLLU_HEADER)
        self.width = len(self.header)
        self.feature_columns = [self.header.index("form")]
        self.label_column = self.header.index("upos")
        self.is_label_named = True
        self.unknown_labels = {self.header.index(name): "_" for name in _CONLLU_REQUIRED_COLUMNS}

    def _is_sentence_start(self, line: str) -> bool:
        return bool(_CONLLU_SENTENCE_START_PATTERN.match(line))

    def _split_regular_lines(self, lines: list[str]) -> None:
        return None

    def _parse_line(self, line: str, has_tokens: bool) -> list[str] | None:
        return None if _CONLLU_SKIPPED_LINE_PATTERN.match(line) else _split_at_tabs(line)

    def _append_cells(self, line: str, cells: dict[str, str], label_name: str | None) -> str:
        """Writes the prediction into the label column of training, and all other cells into MISC."""
        row = _split_at_tabs(line)
        if label_name in _CONLLU_HEADER[2:]:
            row[_CONLLU_HEADER.index(label_name)] = cells.pop("predicted")
        misc_items = [] if row[-1] == "_" else [row[-1]]
        misc_items += [f"{name.capitalize()}={value}" for name, value in cells.items()]
        row[-1] = "|".join(misc_items) or "_"
        return "\t".join(row)


def _group_lines(lines: Iterator[str]) -> Iterator[list[str]]:
    """Yields runs of non-blank lines, and each blank line alone. It never reads past one, which could block a pipe."""
    line_group: list[str] = []
    for line in lines:
        is_blank = not line or line.isspace()
        if line_group and (is_blank or len(line_group) == _MAX_LINES_PER_GROUP):
            yield line_group
            line_group = []
        if is_blank:
            yield [line]
        else:
            line_group.append(line)
    if line_group:
        yield line_group


def _find_declared_columns(head_lines: list[str]) -> list[str]:
    """Returns the normalized column names that the first line of CoNLL-U Plus declares, or an empty list."""
    match = _DECLARED_COLUMNS_PATTERN.match(next(filter(str.strip, head_lines), ""))
    return list(map(normalize_column_name, match[1].split())) if match else []


def _find_commonest_width(rows: Iterable[list[str]]) -> tuple[int, int]:
    """Returns the most frequent number of cells, and the number of rows that have it."""
    return next(iter(collections.Counter(map(len, rows)).most_common(1)), (1, 0))


def _are_token_numbers(cells: list[str]) -> bool:
    """Returns whether all cells are integers, and most are 0, 1 or the successor of the previous one."""
    if not cells or not all(cell.isdecimal() and len(cell) <= _MAX_TOKEN_NUMBER_DIGITS for cell in cells):
        return False
    number_pairs = list(itertools.pairwise(map(int, cells)))
    return 2 * sum(number in (0, 1, previous + 1) for previous, number in number_pairs) >= len(number_pairs)


def _is_sentence_end(line: str) -> bool:
    return not line or line.isspace() or line.startswith(_DOCUMENT_MARKER)


def _split_at_tabs(line: str) -> list[str]:
    return [cell.strip(" ") for cell in line.rstrip(" \t").split("\t")]


def _split_at_blanks(line: str) -> list[str]:
    """Splits at runs of tabs and spaces. Unlike `str.split`, it keeps other white space inside the tokens."""
    row = line.replace("\t", " ").split(" ")
    return row if all(row) else list(filter(None, row))
