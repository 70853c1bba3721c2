"""Feature templates in the languages of CRF++ and Wapiti, and the template of the default text features."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from dscrf_jax.errors import InputError
from dscrf_jax.features._patterns import find_first_matches
from dscrf_jax.features._views import VIEWS
from dscrf_jax.serialization import saved_as
from dscrf_jax.validation import check_choice

ViewKey = tuple[str, int, str, bool]

_MACRO_PATTERN = re.compile(
    r"%(?P<view>\w+)\[\s*(?P<absolute>@?)(?P<row>[-+]?[0-9]{1,9})\s*,\s*(?P<column>[0-9]{1,9})\s*"
    r'(?:,"(?P<pattern>(?:\\.|[^"\\])*)")?\]'
)
_MACRO_OR_COMMENT_PATTERN = re.compile(f"{_MACRO_PATTERN.pattern}|#")
_TRAILING_COMMENT_PATTERN = re.compile(r"[ \t]#")
_PATTERN_VIEWS = ("t", "T", "m", "M")
_WAPITI_VIEWS = ("X", *_PATTERN_VIEWS)
_STATE_LINE_PREFIXES = ("U", "u", "*")
_TRANSITION_LINE_PREFIXES = ("B", "b", "*")
_MAX_ROW_OFFSET = 100

# The default text features. Each entry is one template line, as the view and the row offset of each of its macros.
_WORD_FEATURES = [
    [("x", 0)],
    *([("lower", row)] for row in (-2, -1, 0, 1, 2)),
    *([("lower", row), ("lower", row + 1)] for row in (-2, -1, 0, 1)),
    *([(f"prefix{length}", 0)] for length in (1, 2, 3, 4)),
    *([(f"suffix{length}", 0)] for length in (1, 2, 3, 4)),
    *([("suffix2", row)] for row in (-1, 1)),
    *([("shape", row)] for row in (-1, 0, 1)),
    [("shape", -1), ("shape", 0), ("shape", 1)],
]
# For every other column: the row offsets of its n-grams within two tokens, and of its conjunctions with the word.
_NGRAM_ROW_OFFSETS = [range(start, start + order) for order in (1, 2, 3) for start in range(-2, 4 - order)]
_WORD_AND_COLUMN_OFFSETS = ((0, -1), (0, 0), (0, 1), (-1, 0), (1, 0))


# A pickled `Template` refers to `Macro` and `Line` by name, and to their fields by position.
class Macro(NamedTuple):
    """A parsed `%view[row,column]` or `%view[row,column,"pattern"]`.

    Attributes:
        view: The name of the function that is applied to the value.
        row: The offset from the current token.
        column: The index of the token column.
        is_absolute: Whether `row` instead counts from 1 at the first token, or from -1 at the last.
        pattern: The regular expression of a `%t` or `%m` macro.
        is_wapiti: Whether boundary tokens have Wapiti's names.
    """

    view: str
    row: int
    column: int
    is_absolute: bool
    pattern: str
    is_wapiti: bool

    @property
    def view_key(self) -> ViewKey:
        """A cache key that is equal for macros that differ only in their row."""
        return self.view, self.column, self.pattern, self.is_wapiti


class Line(NamedTuple):
    """A parsed template line.

    Attributes:
        line_number: Its line in the template text, from 1.
        literals: The text before, between and after the macros, so there is one more than there are macros.
        macros: The macros, in order.
    """

    line_number: int
    literals: list[str]
    macros: list[Macro]


@saved_as("Template")
@dataclasses.dataclass(frozen=True)
class Template:
    """A feature template in the language of CRF++ or Wapiti.

    Each line generates one attribute per token, by replacing each macro `%x[row,column]` with that column of the token
    at the offset `row`. The attributes of a `U` line have one weight per label, those of a `B` line one weight per pair
    of labels, and those of a `*` line both.

    Attributes:
        text: The template. To load a file, use `read_template`.
        source: The file name that error messages show.
        dialect: How lines that start with `U` or `B` are read. In `"wapiti"` they equal lower-case lines: `#` starts a
            comment, and the boundary tokens are `_x-1`, `_x+1` and so on. `"auto"` means `"wapiti"` if the text has any
            syntax that only Wapiti has, and otherwise `"crfpp"`.
        lines: The parsed lines with one weight per label.
        move_lines: The parsed lines that have macros and one weight per pair of labels.
        transitions: Whether a `B` line has no macro, which enables the transition matrix.

    Raises:
        InputError: The text has a syntax error or no `U` line.

    Examples:
        >>> Template("U0:%x[-1,0]/%suffix2[0,0]\\nB").transitions
        True
    """

    text: str
    source: str = dataclasses.field(default="template", compare=False)
    dialect: Literal["auto", "crfpp", "wapiti"] = "auto"
    lines: list[Line] = dataclasses.field(init=False, compare=False, repr=False)
    move_lines: list[Line] = dataclasses.field(init=False, compare=False, repr=False)
    transitions: bool = dataclasses.field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise InputError(f"text must be a string, got {self.text!r}; to load a file, use read_template(path)")
        check_choice("dialect", self.dialect, ("auto", "crfpp", "wapiti"))
        lines = _parse_template(self.canonical_text, self.source)
        state_lines = [line for line in lines if line.literals[0].startswith(_STATE_LINE_PREFIXES)]
        transition_lines = [line for line in lines if line.literals[0].startswith(_TRANSITION_LINE_PREFIXES)]
        if not state_lines:
            raise InputError(f"{self.source} has no U line, so it generates no features")
        object.__setattr__(self, "lines", state_lines)
        object.__setattr__(self, "move_lines", [line for line in transition_lines if line.macros])
        object.__setattr__(self, "transitions", any(not line.macros for line in transition_lines))

    @functools.cached_property
    def canonical_text(self) -> str:
        """Text with the same meaning in the dialect `"crfpp"`: Wapiti's lines start with a lower-case letter."""
        lines = _split_lines(self.text)
        if self.dialect == "wapiti" or (self.dialect == "auto" and any(map(_has_wapiti_syntax, lines))):
            return "\n".join(line[0].lower() + line[1:] if line.startswith(("U", "B")) else line for line in lines)
        return self.text

    @functools.cached_property
    def padding(self) -> int:
        """The number of boundary tokens that a sequence needs on each side."""
        macros = [macro for line in self.lines + self.move_lines for macro in line.macros]
        return max((abs(macro.row) + macro.is_absolute for macro in macros), default=0)

    def columns(self) -> dict[int, int]:
        """Lists the token columns that the template reads.

        Returns:
            For each column index, the number of the first template line that reads it.
        """
        reversed_lines = sorted(self.lines + self.move_lines, reverse=True)
        return {macro.column: line.line_number for line in reversed_lines for macro in line.macros}


def text_template(columns: Sequence[int] = (0,)) -> Template:
    """Builds the template of the default text features, which `features="text"` selects.

    The word contributes its form, its lower-case unigrams and bigrams within two tokens, its affixes and its shape.
    Every other column contributes its n-grams up to order 3 within two tokens, and its conjunctions with the word.

    Args:
        columns: The indices of the token columns to use. The first is the word.

    Returns:
        The template. Each line is named after its macros, so attribute names are self-describing.
    """
    word_column, *other_columns = columns
    line_macros = [[f"%{view}[{row},{word_column}]" for view, row in feature] for feature in _WORD_FEATURES]
    for column in other_columns:
        line_macros += [[f"%x[{row},{column}]" for row in rows] for rows in _NGRAM_ROW_OFFSETS]
        line_macros += [
            [f"%lower[{word_row},{word_column}]", f"%x[{row},{column}]"] for word_row, row in _WORD_AND_COLUMN_OFFSETS
        ]
    line_bodies = ["/".join(macros) for macros in line_macros]
    lines = [f"U{line_body.replace('%', '')}:{line_body}" for line_body in line_bodies]
    return Template("\n".join([*lines, "B"]), "default text features")


def _split_lines(text: str) -> list[str]:
    return [line.strip(" \t\r") for line in text.split("\n")]


def _has_wapiti_syntax(line: str) -> bool:
    """Returns whether the line has a lower-case or `*` prefix, a trailing comment, or a macro that CRF++ lacks."""
    if line.startswith("#"):
        return False
    has_wapiti_macro = any(
        match["view"] in _WAPITI_VIEWS or match["absolute"] for match in _MACRO_PATTERN.finditer(line)
    )
    return line.startswith(("u", "b", "*")) or has_wapiti_macro or bool(_TRAILING_COMMENT_PATTERN.search(line))


def _remove_comment(line: str) -> str:
    """Cuts the line at the first `#` that is not inside the pattern of a macro."""
    comment_starts = (match.start() for match in _MACRO_OR_COMMENT_PATTERN.finditer(line) if match[0] == "#")
    return line[: next(comment_starts, None)].rstrip(" \t")


def _parse_template(text: str, source_name: str) -> list[Line]:
    """Parses every line that is not empty or a comment. An error gives the file, the line number and the line."""
    parsed_lines = []
    for line_number, line in enumerate(_split_lines(text), 1):
        if not line or line.startswith("#"):
            continue
        try:
            parsed_lines.append(_parse_line(line_number, line))
        except InputError as error:
            raise InputError(f"{error}: {line[:80]!r}", file=source_name, line=line_number) from None
    return parsed_lines


def _parse_line(line_number: int, line: str) -> Line:
    if not line.startswith(_STATE_LINE_PREFIXES + _TRANSITION_LINE_PREFIXES):
        raise InputError("a template line must start with U, B, * or # (to load a file, use read_template(path))")
    is_wapiti = not line.startswith(("U", "B"))
    if is_wapiti:
        line = _remove_comment(line)
    macro_matches = list(_MACRO_PATTERN.finditer(line))
    literals = _MACRO_PATTERN.split(line)[
        :: _MACRO_PATTERN.groups + 1
    ]  # `split` also returns the groups of each match.
    if not all(map(_has_valid_view, macro_matches)) or any("%" in literal for literal in literals):
        raise InputError(
            "a macro must be %VIEW[row,column], where VIEW is x, lower, shape, prefixN or suffixN, "
            'or %VIEW[row,column,"pattern"], where VIEW is t or m'
        )
    return Line(line_number, literals, [_parse_macro(match, is_wapiti) for match in macro_matches])


def _has_valid_view(match: re.Match[str]) -> bool:
    """Returns whether the view of a macro exists, and has a pattern exactly if it needs one."""
    if match["pattern"] is not None:
        return match["view"] in _PATTERN_VIEWS
    return match["view"] == "X" or match["view"] in VIEWS


def _parse_macro(match: re.Match[str], is_wapiti: bool) -> Macro:
    pattern = match["pattern"] or ""
    find_first_matches(pattern, [])  # Raises `InputError` if the pattern is invalid.
    row_offset = int(match["row"])
    if abs(row_offset) > _MAX_ROW_OFFSET:
        raise InputError(f"the row of a macro must be from -{_MAX_ROW_OFFSET} to {_MAX_ROW_OFFSET}, got {row_offset}")
    return Macro(match["view"], row_offset, int(match["column"]), bool(match["absolute"]), pattern, is_wapiti)
