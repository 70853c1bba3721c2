"""Splits raw text into tokens, by a fixed rule or as a training corpus is split.

The fixed rule yields *atoms*: words, punctuation marks and ideographs. A fitted tokenizer joins and splits atoms.
"""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from dscrf_jax.serialization import Description
from dscrf_jax.unicode import normalize_nfc

TokenOffsets = list[tuple[int, int]]  # The start and the exclusive end of each token, in characters.

_IDEOGRAPH_REGEX = r"[\u3040-\u30ff\p{Han}]"
_LETTER_REGEX = rf"[[\p{{L}}\p{{N}}_]--{_IDEOGRAPH_REGEX}]"
_INVISIBLE_CHARACTER_REGEX = r"[\p{Cf}--\u200b]"  # Such as a soft hyphen. A zero-width space separates words.
_WORD_REGEX = (
    rf"{_LETTER_REGEX}(?:{_LETTER_REGEX}|[\p{{M}}\u200c\u200d]|{_INVISIBLE_CHARACTER_REGEX}+(?={_LETTER_REGEX}))*"
)
_ATOM_REGEX = rf"(?V1){_WORD_REGEX}|(?![\s\x1c-\x1f\p{{Cf}}])\X"
# The rule of format-1 models that have no saved tokenizer. It covers the combining marks of only some scripts.
_FORMAT_1_ATOM_PATTERN = re.compile(
    "(?:[^\\W\u3040-\u30ff\u3400-\u9fff]|[\u0300-\u036f\u0591-\u05c7\u064b-\u065f"
    "\u0900-\u0963\u0966-\u0dff\u0e31-\u0e4e])+|\\S"
)
_GRAPHEME_REGEX = r"\X"
_UNSPACED_SCRIPT_REGEX = r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
# One grapheme of such a script, or a run of other graphemes.
_UNSPACED_GRAPHEME_REGEX = rf"(?:(?!{_UNSPACED_SCRIPT_REGEX})\X)+|\X"
_CLITIC_SUFFIX_REGEX = r"(?i)(?<=\w)(?=(n['\u2019]t|['\u2019]\p{L}+)$)"
_CLITIC_PREFIX_REGEX = r"\p{L}[\p{L}\p{M}]*['\u2019](?=\p{L})"
_CLITIC_REGEX = r"['\u2019]\p{L}+|\p{L}+['\u2019]"

_APOSTROPHE_INFIXES = ("a'a", "a'w", "w'a", "w'w")
_DEFAULT_INFIXES = ("0.0", "0,0", "0:0", "a.a")
_MAX_WORD_PARTS = 24
_MIN_ATTACHED_COMMA_FRACTION = 0.01
# The costs of dictionary-based segmentation.
_KNOWN_WORD_COST = 1
_UNKNOWN_WORD_COST = 1.5
_UNKNOWN_GRAPHEME_COST = 0.4


@functools.cache
def _compile_regex(expression: str) -> Any:
    """Compiles on first use: the `regex` package is slow to import and to compile, and only raw text needs it."""
    import regex

    return regex.compile(expression)


def tokenize(text: str) -> TokenOffsets:
    """Splits text into words, punctuation marks, and single Chinese or Japanese characters.

    Combining marks, joiners and soft hyphens stay inside their word.

    Args:
        text: Raw text.

    Returns:
        The start and the exclusive end of each token, in characters.

    Examples:
        >>> tokenize("Ada, 東京")
        [(0, 3), (3, 4), (5, 6), (6, 7)]
    """
    return [match.span() for match in _compile_regex(_ATOM_REGEX).finditer(text)]


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """Splits raw text at the token boundaries of a training corpus.

    A fitted tagger has one as `pipeline_.tokenizer`. With no arguments it equals `tokenize`.

    Attributes:
        words: The training tokens that `tokenize` would split, and those in scripts written without spaces.
        infixes: Punctuation that stays inside a token, between the classes of its neighbors: `0` is a number, `a` a
            single letter and `w` any other word. With `"0.0"`, `3.5` is one token.
        whitespace_only: Whether punctuation stays attached to words, so that only white space separates tokens.
        keeps_graphemes: False for a model that was saved without a tokenizer, so that its predictions stay the same.
        splits_unspaced_scripts: Whether each grapheme of Thai, Lao, Khmer or Myanmar is a token.
    """

    words: list[str] = dataclasses.field(default_factory=list, repr=False)
    infixes: list[str] = dataclasses.field(default_factory=list)
    whitespace_only: bool = False
    keeps_graphemes: bool = True
    splits_unspaced_scripts: bool = False

    @classmethod
    def for_character_spans(cls) -> "Tokenizer":
        """Creates the tokenizer for training on raw text, where no tokens exist from which to learn one.

        Returns:
            A tokenizer that splits wherever a span is likely to start or end.
        """
        return cls(splits_unspaced_scripts=True)

    def __call__(self, text: str) -> TokenOffsets:
        """Finds the tokens of a text.

        Args:
            text: Raw text.

        Returns:
            The start and the exclusive end of each token, in characters.
        """
        if not self.keeps_graphemes:
            return [match.span() for match in _FORMAT_1_ATOM_PATTERN.finditer(text)]
        atom_offsets = [atom for start, end in tokenize(text) for atom in self._segment_unspaced_run(text, start, end)]
        token_offsets: TokenOffsets = []
        atom_index = 0
        while atom_index < len(atom_offsets):
            last_atom_index = max(
                self._extend_by_rule(text, atom_offsets, atom_index),
                self._extend_by_vocabulary(text, atom_offsets, atom_index),
            )
            token_offsets += self._split_clitics(text, atom_offsets[atom_index][0], atom_offsets[last_atom_index][1])
            atom_index = last_atom_index + 1
        return token_offsets

    def split(self, text: str) -> list[str]:
        """Splits a text.

        Args:
            text: Raw text.

        Returns:
            The tokens.
        """
        return [text[start:end] for start, end in self(text)]

    def merge(self, other: "Tokenizer") -> "Tokenizer":
        """Combines the tokenizers of two corpora.

        Args:
            other: The other tokenizer.

        Returns:
            A tokenizer that joins what either of the two joins.
        """
        return Tokenizer(
            words=sorted({*self.words, *other.words}),
            infixes=sorted({*self.infixes, *other.infixes}),
            whitespace_only=self.whitespace_only or other.whitespace_only,
            splits_unspaced_scripts=self.splits_unspaced_scripts or other.splits_unspaced_scripts,
        )

    def to_description(self) -> Description:
        """Converts the tokenizer to its saved form.

        Returns:
            A JSON object, whose keys are part of the saved format.
        """
        return {
            "words": list(self.words),
            "infixes": list(self.infixes),
            "whitespace_only": self.whitespace_only,
            "keeps_graphemes": self.keeps_graphemes,
            "splits_unspaced_scripts": self.splits_unspaced_scripts,
        }

    @classmethod
    def from_description(cls, description: Description) -> "Tokenizer":
        """Restores a tokenizer from its saved form.

        Args:
            description: The result of `to_description`. A missing key has its default.

        Returns:
            The tokenizer.
        """
        return cls(
            words=description.get("words", []),
            infixes=description.get("infixes", []),
            whitespace_only=description.get("whitespace_only", False),
            keeps_graphemes=description.get("keeps_graphemes", True),
            splits_unspaced_scripts=description.get("splits_unspaced_scripts", False),
        )

    @functools.cached_property
    def _vocabulary(self) -> frozenset[str]:
        return frozenset(self.words)

    def _is_known(self, word: str) -> bool:
        normalized_word = _normalize_word(word)
        return normalized_word in self._vocabulary or normalized_word.lower() in self._vocabulary

    def _extend_by_vocabulary(self, text: str, atom_offsets: TokenOffsets, first_index: int) -> int:
        """Returns the index of the last atom of the longest known word that starts at `first_index`."""
        last_atom_index = first_index
        for atom_index in range(first_index + 1, min(len(atom_offsets), first_index + _MAX_WORD_PARTS)):
            if atom_offsets[atom_index - 1][1] != atom_offsets[atom_index][0]:
                break
            if self._is_known(text[atom_offsets[first_index][0] : atom_offsets[atom_index][1]]):
                last_atom_index = atom_index
        return last_atom_index

    def _extend_by_rule(self, text: str, atom_offsets: TokenOffsets, first_index: int) -> int:
        """Returns the index of the last atom that `whitespace_only` or `infixes` join to the one at `first_index`."""
        atom_index = first_index
        while self.whitespace_only and _classify_adjacent_atoms(text, atom_offsets, atom_index, 2) is not None:
            atom_index += 1
        while _classify_adjacent_atoms(text, atom_offsets, atom_index, 3) in self.infixes:
            atom_index += 2
        if atom_index > first_index and _classify_adjacent_atoms(text, atom_offsets, atom_index - 2, 4) == "a.a.":
            return atom_index + 1  # An abbreviation such as "U.K." includes its final period.
        return atom_index

    def _split_clitics(self, text: str, start: int, end: int) -> TokenOffsets:
        """Separates a known prefix such as `l'` or suffix such as `n't` from a word that is not itself known."""
        word = text[start:end]
        if not self.words or word.isalnum() or self._is_known(word):
            return [(start, end)]
        clitic_boundary = self._find_clitic_boundary(word)
        if clitic_boundary is None:
            return [(start, end)]
        return [(start, start + clitic_boundary), (start + clitic_boundary, end)]

    def _find_clitic_boundary(self, word: str) -> int | None:
        for suffix_match in _compile_regex(_CLITIC_SUFFIX_REGEX).finditer(word):
            if self._is_known(suffix_match[1]):
                return suffix_match.start()
        prefix_match = _compile_regex(_CLITIC_PREFIX_REGEX).match(word)
        return prefix_match.end() if prefix_match and self._is_known(prefix_match[0]) else None

    def _segment_unspaced_run(self, text: str, start: int, end: int) -> TokenOffsets:
        """Splits a run of Thai, Lao, Khmer or Myanmar into known and unknown words, by minimum-cost segmentation."""
        if self.splits_unspaced_scripts and _compile_regex(_UNSPACED_SCRIPT_REGEX).search(text, start, end):
            return [match.span() for match in _compile_regex(_UNSPACED_GRAPHEME_REGEX).finditer(text, start, end)]
        if not self.words or not _compile_regex(_UNSPACED_SCRIPT_REGEX).match(text, start):
            return [(start, end)]
        grapheme_boundaries = [
            start,
            *(match.end() for match in _compile_regex(_GRAPHEME_REGEX).finditer(text, start, end)),
        ]
        backpointers = self._compute_backpointers(text, grapheme_boundaries)
        token_offsets = []
        boundary_index = len(grapheme_boundaries) - 1
        while boundary_index:
            token_offsets.append(
                (grapheme_boundaries[backpointers[boundary_index]], grapheme_boundaries[boundary_index])
            )
            boundary_index = backpointers[boundary_index]
        return token_offsets[::-1]

    def _compute_backpointers(self, text: str, boundaries: list[int]) -> list[int]:
        """Returns, for each grapheme boundary, the one at which the last word of the best segmentation starts."""
        segmentation_costs = [0.0]
        backpointers = [0]
        unknown_word_cost = _UNKNOWN_WORD_COST  # Of the best segmentation that ends in an unknown word.
        unknown_word_start = 0
        for stop in range(1, len(boundaries)):
            new_word_cost_and_start = (segmentation_costs[stop - 1] + _UNKNOWN_WORD_COST, stop - 1)
            unknown_word_cost, unknown_word_start = min(
                (unknown_word_cost, unknown_word_start), new_word_cost_and_start
            )
            unknown_word_cost += _UNKNOWN_GRAPHEME_COST
            cost_start_pairs = [(unknown_word_cost, unknown_word_start)]
            for start in range(max(0, stop - _MAX_WORD_PARTS), stop):
                if self._is_known(text[boundaries[start] : boundaries[stop]]):
                    cost_start_pairs.append((segmentation_costs[start] + _KNOWN_WORD_COST, start))
            best_cost, best_start = min(cost_start_pairs)
            segmentation_costs.append(best_cost)
            backpointers.append(best_start)
        return backpointers


def fit_tokenizer(words: Iterable[str], min_count: float = 1) -> Tokenizer:
    """Learns the token boundaries of a tokenized corpus.

    Args:
        words: The corpus's tokens. In running order they also show what the corpus splits; a vocabulary shows only
            what it joins.
        min_count: A token that occurs fewer times is not stored.

    Returns:
        A tokenizer that joins punctuation to its neighbors where the corpus does so at least as often as not.

    Examples:
        >>> tokenizer = fit_tokenizer("Mr. Lee does n't own 3.5 well-kept acres .".split())
        >>> tokenizer.split("Mr. Ng isn't ill-bred, at 10.25.")
        ['Mr.', 'Ng', 'is', "n't", 'ill-bred', ',', 'at', '10.25', '.']
    """
    tokens = list(words)
    token_counts = collections.Counter(tokens)
    atoms_by_compound, punctuation_marks = _find_compounds_and_punctuation(token_counts)
    joined_infix_counts = _count_joined_infixes(atoms_by_compound, token_counts)
    split_infix_counts, detached_word_counts = _count_split_punctuation(tokens, punctuation_marks, joined_infix_counts)

    infixes = {
        infix
        for infix in {*joined_infix_counts, *_DEFAULT_INFIXES}
        if joined_infix_counts[infix] >= split_infix_counts[infix]
    }
    # A clitic such as 's is separated from a whole word, so its apostrophe must first be joined.
    if infixes.intersection(_APOSTROPHE_INFIXES) or any(
        map(_compile_regex(_CLITIC_REGEX).fullmatch, atoms_by_compound)
    ):
        infixes.update(_APOSTROPHE_INFIXES)
    known_words = {
        _normalize_word(word)
        for word in atoms_by_compound
        if token_counts[word] >= max(min_count, detached_word_counts[word])
    }
    attached_comma_count = sum(token_counts[word] for word in atoms_by_compound if word.endswith(","))
    return Tokenizer(
        words=sorted(known_words),
        infixes=sorted(infixes),
        whitespace_only=attached_comma_count > max(token_counts[","], _MIN_ATTACHED_COMMA_FRACTION * len(tokens)),
    )


def _find_compounds_and_punctuation(words: Iterable[str]) -> tuple[dict[str, list[str]], set[str]]:
    """Returns the atoms of each word that has several or is in an unspaced script, and the punctuation tokens."""
    atoms_by_compound = {}
    punctuation_marks = set()
    for word in words:
        if word.isascii() and word.isalnum():
            continue
        atoms = _compile_regex(_ATOM_REGEX).findall(word)
        if len(atoms) > 1 or _compile_regex(_UNSPACED_SCRIPT_REGEX).match(word):
            atoms_by_compound[word] = atoms
        elif _classify_atom(word) == word:
            punctuation_marks.add(word)
    return atoms_by_compound, punctuation_marks


def _count_joined_infixes(
    atoms_by_compound: Mapping[str, list[str]], token_counts: Mapping[str, int]
) -> collections.Counter[str]:
    """Counts how often each infix occurs inside a token."""
    joined_infix_counts = collections.Counter[str]()
    for word, atoms in atoms_by_compound.items():
        atom_classes = list(map(_classify_atom, atoms))
        for left_class, middle_class, right_class in zip(
            atom_classes, atom_classes[1:], atom_classes[2:], strict=False
        ):
            if left_class in "0aw" and right_class in "0aw" and middle_class not in "0awc":
                joined_infix_counts[left_class + middle_class + right_class] += token_counts[word]
    return joined_infix_counts


def _count_split_punctuation(
    tokens: list[str], punctuation_marks: set[str], joined_infix_counts: collections.Counter[str]
) -> tuple[collections.Counter[str], collections.Counter[str]]:
    """Counts how often each infix is three tokens, and how often a word and the punctuation after it are two."""
    split_infix_counts = collections.Counter[str]()
    detached_word_counts = collections.Counter[str]()
    for index in itertools.compress(range(1, len(tokens)), map(punctuation_marks.__contains__, tokens[1:])):
        previous_token = tokens[index - 1]
        punctuation_mark = tokens[index]
        next_token = tokens[index + 1] if index + 1 < len(tokens) else ""
        detached_word_counts[previous_token + punctuation_mark] += 1
        infix = _classify_atom(previous_token) + punctuation_mark + _classify_atom(next_token)
        # A period, comma or colon between two tokens is usually followed by a space, so it is no evidence of a split.
        is_ambiguous = punctuation_mark in ".,:" and joined_infix_counts[infix] > 1
        if not is_ambiguous:
            split_infix_counts[infix] += 1
    return split_infix_counts, detached_word_counts


def _normalize_word(word: str) -> str:
    return word if word.isascii() else normalize_nfc(word).replace("\u2019", "'")


def _classify_adjacent_atoms(text: str, atom_offsets: TokenOffsets, first_index: int, atom_count: int) -> str | None:
    """Returns the classes of `atom_count` atoms from `first_index`, or None if fewer than that are adjacent."""
    adjacent_atoms = atom_offsets[first_index : first_index + atom_count]
    if len(adjacent_atoms) < atom_count or any(
        left[1] != right[0] for left, right in itertools.pairwise(adjacent_atoms)
    ):
        return None
    return "".join(_classify_atom(text[start:end]) for start, end in adjacent_atoms)


@functools.lru_cache(maxsize=2**14)
def _classify_atom(atom: str) -> str:
    """Returns `0` for a number, `a` for a letter, `w` for a word, `c` for an ideograph, and punctuation itself."""
    atom = _normalize_word(atom)
    if not any(map(str.isalnum, atom)):
        return atom
    if _compile_regex(_IDEOGRAPH_REGEX).search(atom):
        return "c"
    if atom[0].isdigit():
        return "0"
    return "a" if len(atom) == 1 else "w"
