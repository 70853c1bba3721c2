"""Reads pronunciation lexicons in the format of the CMU Pronouncing Dictionary."""

import collections
import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

from dscrf_jax.errors import InputError, locate_errors
from dscrf_jax.io._text import get_source_name, read_lines
from dscrf_jax.serialization import PathLike

_VARIANT_SUFFIX_PATTERN = re.compile(r"(?<=\S) ?\(\d+\)$")
_INLINE_COMMENT_PATTERN = re.compile(r"\s#\s")
_UNSUPPORTED_SEPARATOR_PATTERN = re.compile(r"\D[,;].")
_PROBABILITY_PATTERN = re.compile(r"\d*\.\d+(e-\d+)?|[01]")
_STRESSED_ARPABET_VOWEL_PATTERN = re.compile(r"(A[AEHOWXY]|AXR|E[HRY]|I[HXY]|O[WY]|U[HWX])[012]", re.IGNORECASE)
_VOWEL_WITH_DIGIT_PATTERN = re.compile(r"([AEIOUY@]|[^\0-\x7f])\D*\d", re.IGNORECASE)
_PHONE_WITH_DIGIT_PATTERN = re.compile(r"[^\d#]+\d")
_MAX_TONE_FRACTION = 0.02


class _Pronunciation(NamedTuple):
    word: str
    phones: list[str]


def read_lexicon(path: PathLike, encoding: str = "utf-8", keep_stress: bool = False) -> dict[str, list[list[str]]]:
    """Reads a pronunciation lexicon.

    A line has a word, optionally with a variant number as in `A(2)`, and then its phones. Several words before a tab
    form one entry. Columns of probabilities after the word are dropped, and so are the stress marks of an ARPAbet
    lexicon.

    Args:
        path: A plain or gzipped file, or `-` for standard input.
        encoding: The text encoding of the file.
        keep_stress: Whether to keep the stress marks.

    Returns:
        The distinct pronunciations of each word. A pronunciation is a list of phones.

    Raises:
        InputError: The file is unreadable or has no entries, or a line has no phones.
    """
    with locate_errors(file=get_source_name(path)):
        entry_by_line_number = _select_entry_lines(read_lines(path, encoding))
        entries = _drop_probabilities(_split_entries(list(entry_by_line_number.values())))
        all_phones = (phone for entry in entries for phone in entry.phones)
        stressed_vowels = set() if keep_stress else find_stressed_vowels(all_phones)
        lexicon: dict[str, list[list[str]]] = {}
        for line_number, (word, phones) in zip(entry_by_line_number, entries, strict=True):
            if not phones:
                raise InputError(f"{word!r} has probabilities but no phones", line=line_number)
            pronunciation = [phone[:-1] if phone in stressed_vowels else phone for phone in phones]
            pronunciations = lexicon.setdefault(_VARIANT_SUFFIX_PATTERN.sub("", word), [])
            if pronunciation not in pronunciations:
                pronunciations.append(pronunciation)
    return lexicon


def _select_entry_lines(lines: list[str]) -> dict[int, str]:
    """Returns the text of each entry by line number, without comments."""
    entry_by_line_number = {}
    for line_number, line in enumerate(lines, 1):
        entry_text = _INLINE_COMMENT_PATTERN.split(line)[0].strip()
        fields = entry_text.split()
        if not fields or fields[0].startswith((";;;", "##")) or fields[0] == "#":
            continue
        if len(fields) < 2 or _UNSUPPORTED_SEPARATOR_PATTERN.search(fields[0]):
            cause = f"expected a word and its phones, separated by spaces or tabs, got {line!r:.80}"
            raise InputError(cause, line=line_number)
        entry_by_line_number[line_number] = entry_text
    if not entry_by_line_number:
        raise InputError("there are no pronunciations")
    return entry_by_line_number


def _split_entries(lines: list[str]) -> list[_Pronunciation]:
    """Splits each line into its word, which may have several parts, and its phones.

    The word ends at the first tab, or at two spaces if most lines use those, as the CMU dictionary does. A probability
    is never part of the word. Unless most lines use a tab, the phones of the file are not part of a word either.
    """
    is_tab_separated = 2 * sum("\t" in line for line in lines) > len(lines)
    is_double_spaced = 2 * sum("  " in line for line in lines) > len(lines)
    separator_pattern = re.compile(r"\t|  " if is_double_spaced and not is_tab_separated else r"\t")
    headwords = [
        separator_pattern.split(line)[0].split() if separator_pattern.search(line) else line.split()[:1]
        for line in lines
    ]
    phone_set = {
        phone for line, word_parts in zip(lines, headwords, strict=True) for phone in line.split()[len(word_parts) :]
    }
    entries = []
    for line, word_parts in zip(lines, headwords, strict=True):
        includes_probability = len(word_parts) > 1 and _is_decimal_probability(word_parts[1])
        includes_phones = not is_tab_separated and phone_set.issuperset(word_parts[1:])
        word_part_count = 1 if includes_probability or includes_phones else len(word_parts)
        fields = line.split()
        entries.append(_Pronunciation(" ".join(fields[:word_part_count]), fields[word_part_count:]))
    return entries


def _is_decimal_probability(field: str) -> bool:
    return "." in field and bool(_PROBABILITY_PATTERN.fullmatch(field))


def _drop_probabilities(entries: list[_Pronunciation]) -> list[_Pronunciation]:
    """Removes the numbers before the phones, if any entry starts with a decimal number."""
    if not any(_is_decimal_probability(entry.phones[0]) for entry in entries):
        return entries
    return [
        _Pronunciation(word, list(itertools.dropwhile(_PROBABILITY_PATTERN.fullmatch, phones)))
        for word, phones in entries
    ]


def find_stressed_vowels(phones: Iterable[str]) -> set[str]:
    """Returns the phones whose last digit is a stress mark. There are none if the digits are tones.

    The digits are stress marks if they are mostly on ARPAbet vowels and almost never above 2. Lower case needs a
    larger majority, since Pinyin has `ao1` and `er2`.
    """
    phone_counts = collections.Counter(
        {
            phone: count
            for phone, count in collections.Counter(phones).items()
            if _PHONE_WITH_DIGIT_PATTERN.fullmatch(phone)
        }
    )
    arpabet_count = sum(
        count for phone, count in phone_counts.items() if _STRESSED_ARPABET_VOWEL_PATTERN.fullmatch(phone)
    )
    tone_count = sum(count for phone, count in phone_counts.items() if phone[-1] not in "012")
    min_arpabet_fraction = 0.5 if "".join(phone_counts).isupper() else 0.75
    if (
        arpabet_count < min_arpabet_fraction * phone_counts.total()
        or tone_count > _MAX_TONE_FRACTION * phone_counts.total()
    ):
        return set()
    return set(filter(_VOWEL_WITH_DIGIT_PATTERN.fullmatch, phone_counts))
