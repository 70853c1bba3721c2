"""Vocabulary lookup that treats canonically equivalent Unicode spellings as one word."""

from collections.abc import Mapping, Sequence

from dscrf_jax.unicode import normalize_nfc


def normalize_word(word: str) -> str:
    """Converts a word to Unicode normal form NFC.

    Args:
        word: A word. A token that is not a string, such as a class number, is also accepted.

    Returns:
        The NFC form of a string, and any other token unchanged.
    """
    return normalize_nfc(word) if isinstance(word, str) else word


class WordIndex:
    """Finds a word in a vocabulary by its exact spelling, or else by its NFC form.

    Args:
        words: The vocabulary, in any Unicode normal form.

    Examples:
        >>> WordIndex(["a", "e\\u0301"]).find_word_id("\\xe9")
        1
    """

    def __init__(self, words: Sequence[str]) -> None:
        ids_by_exact_word = {word: word_id for word_id, word in enumerate(words)}
        ids_by_normalized_word = {
            normalize_word(word): word_id for word, word_id in reversed(ids_by_exact_word.items())
        }
        self._ids_by_word: Mapping[str, int] = ids_by_normalized_word | ids_by_exact_word

    def find_word_id(self, word: str) -> int:
        """Looks up a word.

        Args:
            word: A word in any Unicode normal form.

        Returns:
            Its index in the vocabulary, or -1 if it is absent.
        """
        word_id = self._ids_by_word.get(word)
        return self._ids_by_word.get(normalize_word(word), -1) if word_id is None else word_id
