"""Views: the functions that a template macro applies to a token, such as `%lower[0,0]` or `%suffix3[0,0]`.

Saved models refer to views by name, so their results must never change.
"""

import functools
import itertools
import operator
import unicodedata
from collections.abc import Callable, Iterable, Sequence

View = Callable[[Sequence[str]], Iterable[str]]

_MAX_AFFIX_LENGTH = 5
_MAX_SHAPE_RUN_LENGTH = 2
_CASELESS_LETTER_CATEGORIES = ("Lo", "Lm")
_SHAPE_BY_CATEGORY = {"Lu": "X", "Lt": "X", "Ll": "x", "Nd": "d", "Mn": "", "Mc": ""}


def fold_case(word: str) -> str:
    """Returns the case-folded word in normal form NFKC, so composed and decomposed accents are equal."""
    return word.lower() if word.isascii() else unicodedata.normalize("NFKC", word).casefold()


@functools.lru_cache(maxsize=1 << 14)
def compute_shape(word: str) -> str:
    """Returns the classes of the word's characters, with each run of one class truncated to two.

    Examples:
        >>> compute_shape("McDonald's"), compute_shape("1984"), compute_shape("東京タワー")
        ("XxXxx'x", 'dd', '<CJK><CJK><KATAKANA><KATAKANA>')
    """
    class_runs = itertools.groupby(filter(None, map(_classify_character, word)))
    return "".join(character_class * min(_MAX_SHAPE_RUN_LENGTH, len(list(run))) for character_class, run in class_runs)


@functools.lru_cache(maxsize=1 << 16)
def _classify_character(character: str) -> str:
    """Returns the shape of one character. For a letter without case, that is its script."""
    category = unicodedata.category(character)
    if category in _CASELESS_LETTER_CATEGORIES:
        script = unicodedata.name(character, "?").replace("-", " ").split()[0]
        return f"<{script}>"
    return _SHAPE_BY_CATEGORY.get(category, character)


def _fold_words(words: Sequence[str]) -> Iterable[str]:
    return map(str.lower if "".join(words).isascii() else fold_case, words)


def _make_affix_view(affix_slice: slice) -> View:
    return lambda words: map(operator.itemgetter(affix_slice), _fold_words(words))


VIEWS: dict[str, View] = {
    "x": iter,
    "lower": _fold_words,
    "shape": functools.partial(map, compute_shape),
    **{f"prefix{length}": _make_affix_view(slice(length)) for length in range(1, _MAX_AFFIX_LENGTH + 1)},
    **{f"suffix{length}": _make_affix_view(slice(-length, None)) for length in range(1, _MAX_AFFIX_LENGTH + 1)},
}
