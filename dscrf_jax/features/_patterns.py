"""Wapiti's subset of regular expressions, which the template macros `%t` and `%m` use."""

import functools
import math
import re
import string
import unicodedata
from collections.abc import Callable, Sequence

from dscrf_jax.errors import InputError

PatternAtom = tuple[str, str]  # An expression for one character, and its quantifier: `*`, `?` or empty.

# On ASCII these equal Wapiti's classes. On other text Wapiti sees only bytes. An upper-case letter negates a class.
_CHARACTER_CLASSES: dict[str, Callable[[str], bool]] = {
    "a": str.isalpha,
    "d": str.isdigit,
    "l": str.islower,
    "p": lambda character: character in string.punctuation or unicodedata.category(character)[0] in "PS",
    "s": str.isspace,
    "u": str.isupper,
    "w": str.isalnum,
}
_QUANTIFIED_ATOM_PATTERN = re.compile(r"(\\.|[^\\*?])([*?]?)", re.DOTALL)
_MAX_BACKTRACKING_STEPS = 1024  # Per character. Up to this bound, `re` is about as fast as `_LinearMatcher`.


def find_first_matches(pattern: str, words: Sequence[str]) -> list[str | None]:
    r"""Searches each word for a pattern, in time linear in the word's length.

    Args:
        pattern: A Wapiti regular expression. As in Wapiti, `*` is not greedy.
        words: The strings to search.

    Returns:
        The first match in each word, or None.

    Raises:
        InputError: The pattern is invalid.

    Examples:
        >>> find_first_matches(r"^\u\l?", ["Éva", "eva"]), find_first_matches("..?$", ["word"])
        (['Év', None], ['rd'])
    """
    atoms, has_start_anchor, has_end_anchor = _parse_pattern(pattern, set("".join(words)))
    search_word = _compile_search(atoms, has_start_anchor, has_end_anchor)
    max_backtracking_length = _compute_max_backtracking_length(
        [quantifier for _, quantifier in atoms], has_start_anchor
    )
    if max_backtracking_length == math.inf or max(map(len, words), default=0) <= max_backtracking_length:
        return [match[0] if match else None for match in map(search_word, words)]
    matcher = _LinearMatcher(atoms, has_start_anchor, has_end_anchor)
    matches = []
    for word in words:
        if len(word) > max_backtracking_length:
            matches.append(matcher.search(word))
        else:
            match = search_word(word)
            matches.append(match[0] if match else None)
    return matches


def _parse_pattern(pattern: str, alphabet: set[str]) -> tuple[list[PatternAtom], bool, bool]:
    """Returns the atoms in the syntax of `re`, and whether the pattern is anchored at the start and at the end."""
    pattern_body = pattern.removeprefix("^")
    atoms = _QUANTIFIED_ATOM_PATTERN.findall(pattern_body)
    if "".join(map("".join, atoms)) != pattern_body:
        raise InputError("a * or ? has nothing to repeat")
    has_end_anchor = atoms[-1:] == [("$", "")]
    if has_end_anchor:
        atoms.pop()
    translated_atoms = [(_translate_atom(expression, alphabet), quantifier) for expression, quantifier in atoms]
    return translated_atoms, pattern.startswith("^"), has_end_anchor


def _translate_atom(expression: str, alphabet: set[str]) -> str:
    """Converts a character, escape or class to the syntax of `re`. A class lists its members in `alphabet`."""
    if expression == ".":
        return expression
    character = expression[-1]
    if len(expression) == 1 or character.lower() not in _CHARACTER_CLASSES:
        return re.escape(character)
    is_in_class = _CHARACTER_CLASSES[character.lower()]
    is_negated = not character.islower()
    class_members = "".join(
        candidate_character for candidate_character in alphabet if is_in_class(candidate_character) != is_negated
    )
    return f"[{re.escape(class_members)}]" if class_members else "(?!)"


def _compile_search(
    atoms: list[PatternAtom], has_start_anchor: bool, has_end_anchor: bool
) -> Callable[[str], re.Match[str] | None]:
    """Returns a backtracking search function from `re`."""
    expression = "".join(expression + quantifier.replace("*", "*?") for expression, quantifier in atoms)
    if has_end_anchor:
        expression += r"\Z"
    compiled_pattern = re.compile(expression, re.DOTALL)
    return compiled_pattern.match if has_start_anchor else compiled_pattern.search


def _compute_max_backtracking_length(quantifiers: list[str], has_start_anchor: bool) -> float:
    """Returns the longest word length for which backtracking stays within `_MAX_BACKTRACKING_STEPS` per character.

    Each `?` doubles the steps. Each `*`, and an unanchored start, multiplies them by the word's length.
    """
    step_budget = _MAX_BACKTRACKING_STEPS >> quantifiers.count("?")
    if not step_budget:
        return -1
    length_exponent = quantifiers.count("*") - has_start_anchor
    return step_budget ** (1 / length_exponent) if length_exponent > 0 else math.inf


class _LinearMatcher:
    """Finds the match that backtracking finds, in one backward and one forward pass over a word.

    The backward pass computes a bit set for each position, with bit `j` set if the atoms from `j` on match there.
    The forward pass then takes the first choice that leads to a match.
    """

    def __init__(self, atoms: list[PatternAtom], has_start_anchor: bool, has_end_anchor: bool) -> None:
        self._atoms = [(re.compile(expression, re.DOTALL).match, quantifier) for expression, quantifier in atoms]
        self._has_start_anchor = has_start_anchor
        self._has_end_anchor = has_end_anchor
        self._get_cached_state = functools.lru_cache(maxsize=1 << 16)(self._compute_state)

    def search(self, word: str) -> str | None:
        """Returns the first match in the word, or None."""
        state_by_position = [self._get_cached_state("", 0)]
        for character in reversed(word):
            state_by_position.append(self._get_cached_state(character, state_by_position[-1]))
        state_by_position.reverse()
        start_states = state_by_position[:1] if self._has_start_anchor else state_by_position
        match_start = next((position for position, state in enumerate(start_states) if state & 1), None)
        if match_start is None:
            return None
        match_end = match_start
        for atom_index, (match_atom, quantifier) in enumerate(self._atoms):
            remainder_bit = 1 << (atom_index + 1)
            if quantifier == "*":
                while not state_by_position[match_end] & remainder_bit:
                    match_end += 1
            elif match_atom(word, match_end) and state_by_position[match_end + 1] & remainder_bit:
                match_end += 1
        return word[match_start:match_end]

    def _compute_state(self, character: str, next_state_bits: int) -> int:
        """Returns the bit set of a position, from its character (empty at the end) and the next position's bit set."""
        state_bits = 0 if self._has_end_anchor and character else 1 << len(self._atoms)
        for atom_index, (match_atom, quantifier) in reversed(list(enumerate(self._atoms))):
            next_atom_index = atom_index if quantifier == "*" else atom_index + 1
            can_consume = bool(next_state_bits >> next_atom_index & 1) and match_atom(character) is not None
            can_skip = quantifier != "" and bool(state_bits >> (atom_index + 1) & 1)
            if can_consume or can_skip:
                state_bits |= 1 << atom_index
        return state_bits
