"""Gazetteers: lists of phrases whose matches become features."""

import bisect
from collections.abc import Collection, Sequence

from dscrf_jax.errors import InputError
from dscrf_jax.features._views import fold_case


class Gazetteer:
    """A list of words and phrases. Matching ignores case and white space, so it works with any tokenization.

    Args:
        phrases: The words and phrases.

    Attributes:
        phrases: The distinct phrases, case-folded, without white space, and sorted.

    Raises:
        InputError: `phrases` is not a non-empty collection of strings.

    Examples:
        >>> Gazetteer(["New York", "york", "St. Louis"]).marks(["in", "new", "York", "or", "St", ".", "Louis"])
        ['O', 'B', 'E', 'O', 'B', 'I', 'E']
    """

    def __init__(self, phrases: Collection[str]) -> None:
        is_collection = isinstance(phrases, Collection) and not isinstance(phrases, str)
        if not is_collection or not len(phrases) or not all(isinstance(phrase, str) for phrase in phrases):
            raise InputError(f"a gazetteer must be a non-empty list of strings, got {phrases!r:.80}")
        self.phrases = sorted(set(map(_normalize_phrase, phrases)) - {""})

    def marks(self, words: Sequence[str]) -> list[str]:
        """Tags the leftmost longest matches in a sequence.

        Args:
            words: The tokens of one sequence.

        Returns:
            One BIOES tag per token: `B`, `I` and `E` for the beginning, inside and end of a match, `S` for a match of
            a single token, and `O` outside any match.
        """
        normalized_words = list(map(_normalize_phrase, words))
        tags: list[str] = []
        while len(tags) < len(normalized_words):
            match_length = self._find_longest_match(normalized_words, len(tags))
            if match_length == 0:
                tags.append("O")
            elif match_length == 1:
                tags.append("S")
            else:
                tags += ["B", *["I"] * (match_length - 2), "E"]
        return tags

    def _find_longest_match(self, words: list[str], start_position: int) -> int:
        """Returns the number of words in the longest phrase that begins at `start_position`, or 0."""
        phrase_prefix = ""
        phrase_index = 0
        match_length = 0
        for position in range(start_position, len(words)):
            phrase_prefix += words[position]
            phrase_index = bisect.bisect_left(self.phrases, phrase_prefix, phrase_index)
            is_prefix = phrase_index < len(self.phrases) and self.phrases[phrase_index].startswith(phrase_prefix)
            if not words[position] or not is_prefix:
                break
            if self.phrases[phrase_index] == phrase_prefix:
                match_length = position + 1 - start_position
        return match_length


def _normalize_phrase(text: str) -> str:
    return "".join(fold_case(text).split())
