"""Expands a template over a batch of sequences.

In a large batch, tokens are combined as integer codes, so each distinct attribute name is built only once
(`expand_template`) or not at all (`look_up_template`). A position outside a sequence holds a boundary token, such as
`_B-1` or `_B+1`.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dscrf_jax._array_types import Int, Shaped
from dscrf_jax.features._frames import Lengths
from dscrf_jax.features._hash_index import HashIndex, StringHashes, hash_strings
from dscrf_jax.features._patterns import find_first_matches
from dscrf_jax.features._template import Line, Macro, Template, ViewKey
from dscrf_jax.features._views import VIEWS
from dscrf_jax.features._vocabulary import intern

ValuesByColumn = Mapping[int, Sequence[str]]  # For each column that the template reads, the values of all tokens.

_MAX_STRING_EXPANSION_TOKENS = 200
_MAX_WAPITI_BOUNDARY_OFFSET = 4  # Wapiti has one name for all boundary tokens beyond this offset.
_MAX_TABLE_ENTRIES_PER_FRAME = 8  # Up to this size, a lookup table is faster than a sort.


class Expansion(NamedTuple):
    """Attribute names, and the index of the name that each template line gives each token."""

    attribute_names: list[str]
    attribute_ids: Int[np.ndarray, "frames lines"]


class _CategoricalStrings(NamedTuple):
    """Strings, as an object array of the distinct ones and an index into it for each position."""

    distinct_strings: Shaped[np.ndarray, " strings"]
    string_codes: Int[np.ndarray, " positions"]


def expand_template(template: Template, columns: ValuesByColumn, lengths: Lengths) -> tuple[Expansion, Expansion]:
    """Returns the expansions of `template.lines` and of `template.move_lines`."""
    is_short_sequence = len(lengths) == 1 and lengths[0] <= _MAX_STRING_EXPANSION_TOKENS
    expander_type = _StringExpander if is_short_sequence else _CodeExpander
    expander = expander_type(template, columns, lengths)
    return expander.expand_lines(template.lines), expander.expand_lines(template.move_lines)


def look_up_template(
    template: Template, columns: ValuesByColumn, lengths: Lengths, state_index: HashIndex, transition_index: HashIndex
) -> tuple[Int[np.ndarray, "frames lines"], Int[np.ndarray, "frames move_lines"]]:
    """Returns the vocabulary indices, or -1, of the names that `expand_template` gives, without building the names."""
    expander = _CodeExpander(template, columns, lengths)
    return expander.look_up_lines(template.lines, state_index), expander.look_up_lines(
        template.move_lines, transition_index
    )


class _StringExpander:
    """Expands one short sequence, for which building every string is faster than setting up arrays."""

    def __init__(self, template: Template, columns: ValuesByColumn, lengths: Lengths) -> None:
        self._columns = columns
        self._token_count = int(lengths[0])
        self._padding = template.padding
        self._padded_views: dict[ViewKey, list[str]] = {}

    def expand_lines(self, lines: Sequence[Line]) -> Expansion:
        attribute_names: list[str] = []
        for _, literals, macros in lines:
            if len(macros) == 1 and not literals[1]:  # The common case. Concatenation is 3 times as fast as `%`.
                prefix = literals[0]
                attribute_names += [prefix + value for value in self._evaluate_macro(macros[0])]
            elif macros:
                macro_value_rows = zip(*map(self._evaluate_macro, macros), strict=True)
                attribute_names += map("%s".join(literals).__mod__, macro_value_rows)
            else:
                attribute_names += literals * self._token_count
        return Expansion(
            attribute_names, np.arange(len(attribute_names), dtype=np.int32).reshape(len(lines), self._token_count).T
        )

    def _evaluate_macro(self, macro: Macro) -> list[str]:
        """Returns the value of the macro at each token."""
        token_count = self._token_count
        padding = self._padding
        view_key = macro.view_key
        if view_key not in self._padded_views:
            view_values = _apply_view(macro, list(self._columns[macro.column]), padding)
            boundary_values = view_values[token_count:]
            self._padded_views[view_key] = (
                boundary_values[:padding] + view_values[:token_count] + boundary_values[padding:]
            )
        padded_values = self._padded_views[view_key]
        if macro.is_absolute:
            origin_position = token_count if macro.row < 0 else -1
            return [padded_values[padding + origin_position + macro.row]] * token_count
        start = padding + macro.row
        return padded_values[start : start + token_count]


class _CodeExpander:
    """Expands any batch. The columns are integer codes, with boundary tokens on both sides of every sequence."""

    def __init__(self, template: Template, columns: ValuesByColumn, lengths: Lengths) -> None:
        padding = template.padding
        self._padding = padding
        self._lengths = lengths
        self._frame_count = int(lengths.sum())
        self._interned_columns = {column: intern(values) for column, values in columns.items()}
        self._padded_views: dict[ViewKey, _CategoricalStrings] = {}

        # The following are positions in the padded concatenation of the sequences.
        preceding_boundary_counts = padding * (2 * np.arange(len(lengths)) + 1)
        self._sequence_ends = np.cumsum(lengths) + preceding_boundary_counts
        self._token_positions = np.arange(self._frame_count) + np.repeat(preceding_boundary_counts, lengths)
        self._is_boundary = np.ones(self._frame_count + 2 * padding * len(lengths), bool)
        self._is_boundary[self._token_positions] = False
        self._boundary_indices = np.tile(np.arange(2 * padding), len(lengths))

    def expand_lines(self, lines: Sequence[Line]) -> Expansion:
        attribute_names: list[str] = []
        attribute_ids = np.empty((len(lines), self._frame_count), np.int32)
        for slot_index, line in enumerate(lines):
            macro_values = [self._evaluate_macro(macro) for macro in line.macros]
            combination_codes, example_frame_indices = _factorize_combinations(macro_values, self._frame_count)
            attribute_ids[slot_index] = combination_codes + len(attribute_names)
            if macro_values:
                example_macro_values = [
                    strings[string_codes[example_frame_indices]].tolist() for strings, string_codes in macro_values
                ]
                attribute_names += map("%s".join(line.literals).__mod__, zip(*example_macro_values, strict=True))
            else:
                attribute_names += line.literals
        return Expansion(attribute_names, attribute_ids.T)

    def look_up_lines(self, lines: Sequence[Line], hash_index: HashIndex) -> Int[np.ndarray, "frames lines"]:
        """Returns the index of the name that each line gives each token, or -1."""
        attribute_ids = np.empty((len(lines), self._frame_count), np.int32)
        hashes_by_view: dict[ViewKey, StringHashes] = {}
        for slot_index, line in enumerate(lines):
            name_hashes, *literal_hashes = (hash_strings([literal]) for literal in line.literals)
            macro_values = [self._evaluate_macro(macro) for macro in line.macros]
            # Every combination of the distinct strings is looked up, unless there are more of those than tokens.
            combination_count = math.prod(len(distinct_strings) for distinct_strings, _ in macro_values)
            looks_up_combinations = len(macro_values) < 2 or combination_count < self._frame_count
            combination_codes: int | np.ndarray = 0
            for macro, (distinct_strings, string_codes), literal_hash in zip(
                line.macros, macro_values, literal_hashes, strict=True
            ):
                if macro.view_key not in hashes_by_view:
                    hashes_by_view[macro.view_key] = hash_strings(distinct_strings.tolist())
                suffix_hashes = hashes_by_view[macro.view_key].concatenate(literal_hash)
                if looks_up_combinations:
                    name_hashes = name_hashes.concatenate_pairs(suffix_hashes)
                    combination_codes = combination_codes * len(distinct_strings) + string_codes
                else:
                    name_hashes = name_hashes.concatenate(suffix_hashes.take(string_codes))
            name_indices = hash_index.look_up(name_hashes.values)
            attribute_ids[slot_index] = name_indices.take(combination_codes) if looks_up_combinations else name_indices
        return np.ascontiguousarray(attribute_ids.T)

    def _evaluate_macro(self, macro: Macro) -> _CategoricalStrings:
        """Returns the value of the macro at each token."""
        if macro.view_key not in self._padded_views:
            self._padded_views[macro.view_key] = self._compute_padded_view(macro)
        distinct_strings, padded_codes = self._padded_views[macro.view_key]
        if not macro.is_absolute:
            origin_positions = self._token_positions
        elif macro.row < 0:
            origin_positions = np.repeat(self._sequence_ends, self._lengths)
        else:
            origin_positions = np.repeat(self._sequence_ends - self._lengths - 1, self._lengths)
        return _CategoricalStrings(distinct_strings, padded_codes[origin_positions + macro.row])

    def _compute_padded_view(self, macro: Macro) -> _CategoricalStrings:
        """Applies the macro's view once to each distinct word, and returns the result at every padded position."""
        words, word_codes = self._interned_columns[macro.column]
        distinct_strings, string_codes = intern(_apply_view(macro, words, self._padding))
        padded_codes = np.empty(len(self._is_boundary), np.int64)
        padded_codes[self._is_boundary] = string_codes[len(words) + self._boundary_indices]
        padded_codes[self._token_positions] = string_codes[word_codes]
        return _CategoricalStrings(np.array(distinct_strings, object), padded_codes)


@functools.cache
def list_boundary_tokens(padding: int, is_wapiti: bool) -> list[str]:
    """Returns the tokens before a sequence, followed by those after it."""
    return [_format_boundary_token(offset, is_wapiti) for offset in range(-padding, padding + 1) if offset]


def _format_boundary_token(offset: int, is_wapiti: bool) -> str:
    if not is_wapiti:
        return f"_B{offset:+d}"
    if abs(offset) <= _MAX_WAPITI_BOUNDARY_OFFSET:
        return f"_x{offset:+d}"
    return "_x-#" if offset < 0 else "_x+#"


def _apply_view(macro: Macro, words: list[str], padding: int) -> list[str]:
    """Returns the macro's value for each word, followed by its value for each boundary token.

    The views in `VIEWS` leave boundary tokens unchanged. Wapiti's macros treat them as words, and their upper-case
    forms convert the result to lower case.
    """
    boundary_tokens = list_boundary_tokens(padding, macro.is_wapiti)
    if macro.view in VIEWS:
        return [*VIEWS[macro.view](words), *boundary_tokens]
    view_values = words + boundary_tokens
    if macro.view in "tT":
        view_values = ["false" if match is None else "true" for match in find_first_matches(macro.pattern, view_values)]
    elif macro.view in "mM":
        view_values = [match or "" for match in find_first_matches(macro.pattern, view_values)]
    return list(map(str.lower, view_values)) if macro.view.isupper() else view_values


def _factorize_combinations(
    macro_values: list[_CategoricalStrings], frame_count: int
) -> tuple[Int[np.ndarray, " frames"], Int[np.ndarray, " combinations"]]:
    """Numbers the distinct combinations of values. Returns each frame's combination, and one frame that has each."""
    combination_codes = np.zeros(frame_count, np.int64)
    combination_count = 1
    for distinct_strings, string_codes in macro_values:
        combination_codes = combination_codes * len(distinct_strings) + string_codes
        table_size = combination_count * len(distinct_strings)
        if table_size <= _MAX_TABLE_ENTRIES_PER_FRAME * frame_count:
            is_present = np.zeros(table_size, bool)
            is_present[combination_codes] = True
            combination_codes = (np.cumsum(is_present) - 1)[combination_codes]
        else:
            _, combination_codes = np.unique(combination_codes, return_inverse=True)
        combination_count = int(combination_codes.max(initial=-1)) + 1
    example_frame_indices = np.empty(combination_count, np.int64)
    example_frame_indices[combination_codes] = np.arange(frame_count)
    return combination_codes, example_frame_indices
