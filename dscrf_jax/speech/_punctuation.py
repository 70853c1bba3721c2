"""Removes the punctuation of a transcript, except where it is a part of a word in the lexicon."""

from collections.abc import Callable

import regex

# The excluded characters are read aloud, as in "50%".
_PUNCTUATION = r"[\p{P}\p{Cf}`\xb4--[&%#@\xa7\u200c\u200d]]"
_OUTER_PUNCTUATION_PATTERN = regex.compile(rf"({_PUNCTUATION}*)(.*?)({_PUNCTUATION}*)", regex.V1 | regex.DOTALL)
# An apostrophe, or punctuation between two digits, does not separate words.
_SEPARATOR_PATTERN = regex.compile(rf"(?!'|(?<=\d)[.,:]\d){_PUNCTUATION}+", regex.V1)
_ANNOTATION_PATTERN = regex.compile(r"(\[\w[\w -]*\]|<\w[\w -]*>|\{\w[\w -]*\})")
_APOSTROPHE_PATTERN = regex.compile("['\u2018\u2019\u02bc]")
_APOSTROPHES = ("'", "\u2019")


def is_annotation(word: str) -> bool:
    """Returns whether a word names an event in brackets, such as `[laughter]`, `<noise>` or `{cough}`."""
    return bool(_ANNOTATION_PATTERN.fullmatch(word))


def join_annotation_words(text: str) -> str:
    """Replaces the spaces in each annotation by underscores, so that `[door slams]` is one token."""
    return _ANNOTATION_PATTERN.sub(lambda match: "_".join(match[0].split()), text)


def split_at_punctuation(token: str, is_known: Callable[[str], bool]) -> list[str]:
    """Converts a run of characters without spaces to words.

    Args:
        token: The characters.
        is_known: Returns whether a spelling is in the lexicon.

    Returns:
        The longest known spelling that only lacks outer punctuation. If there is none, the parts between the
        punctuation, so that `"well-known,"` gives two words and a dash gives none.
    """
    if is_known(token) or is_annotation(token):
        return [token]
    if len(parts := _ANNOTATION_PATTERN.split(token)) > 1:
        return [word for part in parts for word in split_at_punctuation(part, is_known)]
    prefix, stem, suffix = _OUTER_PUNCTUATION_PATTERN.fullmatch(token).groups()
    if not stem:
        return []
    # An apostrophe or a period next to the stem can belong to the word, as in "'em" and "U.S.".
    for spelling in (prefix[-1:] + stem + suffix[:1], stem + suffix[:1], prefix[-1:] + stem, stem):
        for variant in (spelling, *(_APOSTROPHE_PATTERN.sub(apostrophe, spelling) for apostrophe in _APOSTROPHES)):
            if is_known(variant):
                return [variant]
    parts = _SEPARATOR_PATTERN.split(_APOSTROPHE_PATTERN.sub("'", stem))
    if len(parts) == 1:
        return parts
    return [word for part in parts for word in split_at_punctuation(part, is_known)]
