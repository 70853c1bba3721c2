"""Converts raw text to the tokenisation, escapes and case of a training text."""

import bisect
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence

from dscrf_jax.features import Tokenizer, fit_tokenizer
from dscrf_jax.ngram import WordIndex, normalize_word
from dscrf_jax.translation._text import split

_MOSES_ESCAPES = {
    "&amp;": "&",
    "&apos;": "'",
    "&quot;": '"',
    "&lt;": "<",
    "&gt;": ">",
    "&#124;": "|",
    "&#91;": "[",
    "&#93;": "]",
}
_ESCAPE_PATTERN = re.compile("|".join(_MOSES_ESCAPES))
_MOSES_HYPHEN = "@-@"
_SPECIAL_TOKENS = {_MOSES_HYPHEN: "-", "``": '"', "''": '"', "-LRB-": "(", "-RRB-": ")", "-lrb-": "(", "-rrb-": ")"}
_ASCII_PUNCTUATION_TABLE = str.maketrans(
    dict.fromkeys("\u2018\u2019\u201a", "'")
    | dict.fromkeys("\u201c\u201d\u201e\xab\xbb", '"')
    | dict.fromkeys("\u2010\u2011\u2013\u2014", "-")
    | {"\u2026": "..."}
)
_PLACEHOLDER_PATTERN = re.compile(r"</?\w+>|\|\|\|")
_MAX_FULL_STOP_RANK = 100  # A text that detaches full stops has them among its most frequent words.


def canonicalize_word(word: str) -> str:
    """Returns a word in NFC, without Moses or Penn Treebank escapes, and with ASCII quotes and dashes."""
    word = _SPECIAL_TOKENS.get(word, word)
    unescaped_word = _ESCAPE_PATTERN.sub(lambda match: _MOSES_ESCAPES[match[0]], word)
    return normalize_word(unescaped_word).translate(_ASCII_PUNCTUATION_TABLE)


def has_moses_escape(text: str) -> bool:
    """Returns whether `text` contains an escape such as `&apos;`."""
    return bool(_ESCAPE_PATTERN.search(text))


def fit_text_tokenizer(sentences: Iterable[Sequence[str]]) -> Tokenizer:
    """Learns the token boundaries of a tokenised text."""
    return fit_tokenizer(map(functools.cache(canonicalize_word), itertools.chain.from_iterable(sentences)))


def fit_vocabulary_tokenizer(vocabulary: Sequence[str]) -> Tokenizer:
    """Learns token boundaries from a vocabulary, for a model that was saved without a tokenizer."""
    canonical_words = filter(None, map(canonicalize_word, vocabulary))
    # Punctuation is sorted first, so that it does not appear to separate two words.
    return fit_tokenizer(sorted(canonical_words, key=_has_alphanumeric))


class Preprocessor:
    """Tokenises and respells the text of one language.

    Args:
        vocabulary: The NULL word, and then the words by descending frequency.
        tokenizer: The token boundaries of the training text.
    """

    def __init__(self, vocabulary: Sequence[str], tokenizer: Tokenizer) -> None:
        self.vocabulary = vocabulary
        self.tokenizer = tokenizer
        self.word_index = WordIndex(vocabulary)
        # In reverse order, so that the most frequent of several equivalent spellings is the one that remains.
        self._id_by_canonical_word = {
            canonicalize_word(vocabulary[word_id]): word_id for word_id in reversed(range(len(vocabulary)))
        }
        self._is_lowercase = all(word == word.lower() for word in vocabulary)

    def find_word(self, word: str) -> int:
        """Returns the ID of a word as typed, or else escaped or in lower case. Returns -1 if it is unknown."""
        word_id = self._find_case_sensitive_id(word)
        return word_id if word_id >= 0 else self._find_case_sensitive_id(word.lower())

    def respell_word(self, word: str) -> str:
        """Returns a word with the escapes of the vocabulary, and in lower case if the entire vocabulary is."""
        if self._is_lowercase:
            word = word.lower()
        word_id = self._find_case_sensitive_id(word)
        return self.vocabulary[word_id] if word_id >= 0 else canonicalize_word(word)

    def tokenize(self, line: str) -> list[str]:
        """Returns the tokens of a line, each as typed. A line that is already tokenised keeps its tokens."""
        raw_tokens = split(line)
        # Raw text has no detached full stop or comma, and no Moses escape.
        has_detached_punctuation = any(raw_token in (".", ",", _MOSES_HYPHEN) for raw_token in raw_tokens)
        is_tokenized = has_detached_punctuation or has_moses_escape(line)
        tokens = []
        for raw_token in raw_tokens:
            if self._is_single_token(raw_token) or (is_tokenized and not raw_token.endswith((",", ";", "!", "?"))):
                tokens.append(raw_token)
            else:
                tokens += self._split_raw_token(raw_token)
        if tokens and not is_tokenized and self._has_attached_full_stop(tokens[-1]):
            tokens[-1] = tokens[-1].removesuffix(".")
            tokens.append(".")
        return tokens

    def _find_case_sensitive_id(self, word: str) -> int:
        word_id = self.word_index.find_word_id(word)
        return word_id if word_id >= 0 else self._id_by_canonical_word.get(canonicalize_word(word), -1)

    def _is_single_token(self, raw_token: str) -> bool:
        """Returns whether `raw_token` is in the vocabulary, has a Moses escape, or is a placeholder such as `<unk>`."""
        if self.find_word(raw_token) >= 0:
            return True
        return has_moses_escape(raw_token) or bool(_PLACEHOLDER_PATTERN.fullmatch(raw_token))

    def _split_raw_token(self, raw_token: str) -> list[str]:
        """Splits an out-of-vocabulary run of characters that contains no space."""
        normalized_token = normalize_word(raw_token)
        token_spans = self.tokenizer(normalized_token)
        if normalized_token != raw_token:
            token_spans = _map_spans(token_spans, normalized_token, raw_token)
        tokens = [raw_token[start:end] for start, end in token_spans]
        if not tokens:
            return [raw_token]
        has_outer_punctuation = not (_has_alphanumeric(tokens[0]) and _has_alphanumeric(tokens[-1]))
        if not has_outer_punctuation and all(self.find_word(token) < 0 for token in tokens):
            return [raw_token]  # The decoder would copy every part, so splitting gains nothing.
        if self.word_index.find_word_id(_MOSES_HYPHEN) >= 0:
            tokens[1:-1] = [_MOSES_HYPHEN if token == "-" else token for token in tokens[1:-1]]
        return tokens

    def _has_attached_full_stop(self, final_token: str) -> bool:
        """Returns whether a vocabulary word such as `street.` is rarer than its stem, unlike an abbreviation."""
        if not final_token.endswith(".") or not final_token.strip("."):
            return False
        is_full_stop_detached = 0 < self.find_word(".") < _MAX_FULL_STOP_RANK and not self.tokenizer.whitespace_only
        return is_full_stop_detached and 0 < self.find_word(final_token[:-1]) < self.find_word(final_token)


def _has_alphanumeric(word: str) -> bool:
    return any(map(str.isalnum, word))


def _map_spans(spans: list[tuple[int, int]], text: str, equivalent_text: str) -> list[tuple[int, int]]:
    """Converts spans of `text` to spans of a canonically equivalent string, through their offsets in NFD."""
    nfd_offsets = _compute_nfd_offsets(text)
    find_offset = functools.partial(bisect.bisect_left, _compute_nfd_offsets(equivalent_text))
    return [(find_offset(nfd_offsets[start]), find_offset(nfd_offsets[end])) for start, end in spans]


def _compute_nfd_offsets(text: str) -> list[int]:
    """Returns the offset of each character boundary after decomposition."""
    decomposed_lengths = (len(unicodedata.normalize("NFD", character)) for character in text)
    return list(itertools.accumulate(decomposed_lengths, initial=0))
