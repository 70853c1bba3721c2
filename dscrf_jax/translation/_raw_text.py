"""Tokenizes and truecases raw text, and reverses both, with sacremoses, the Python port of the Moses scripts."""

import dataclasses
import functools
import itertools
import re
from typing import Any, Self

from dscrf_jax.errors import DataWarning, InputError, import_optional, warn
from dscrf_jax.serialization import Description
from dscrf_jax.translation._preprocessing import has_moses_escape
from dscrf_jax.translation._text import Sentence, SentenceList
from dscrf_jax.unicode import normalize_nfc

DEFAULT_LANGUAGE = "en"

_LANGUAGE_CODE_PATTERN = re.compile("[a-z]{2,3}")
_FINAL_PUNCTUATION = (".", "!", "?")
_DETECTION_SENTENCE_COUNT = 10_000
_MIN_ATTACHED_FRACTION = 0.25
_ADDRESS_PATTERN = re.compile(r"https?://\S*[\w/]|\b[\w.+-]+@[\w-]+(\.[\w-]+)+")  # A URL or an email address.
_PROTECTED_PATTERNS = [_ADDRESS_PATTERN.pattern, r"\b\d+([:/]\d+)+\b"]  # The second is a time, a date or a fraction.
_MAX_PROTECTED_LINE_CHARACTERS = 4000  # A longer line could exceed the 1,000 matches that sacremoses allows.


def is_raw_text(sentences: SentenceList) -> bool:
    """Returns whether final punctuation is attached to the last word in many sentences, and more often than not."""
    last_words = [words[-1] for words in itertools.islice(sentences, _DETECTION_SENTENCE_COUNT) if len(words)]
    punctuated_words = [word for word in last_words if isinstance(word, str) and word.endswith(_FINAL_PUNCTUATION)]
    attached_count = sum(any(map(str.isalnum, word)) for word in punctuated_words)
    return attached_count > max(len(punctuated_words) / 2, _MIN_ATTACHED_FRACTION * len(last_words))


def is_raw_parallel_text(source: SentenceList, target: SentenceList) -> bool:
    """Returns whether both sides are raw, and issues a `DataWarning` if only one is."""
    is_source_raw, is_target_raw = map(is_raw_text, (source, target))
    if is_source_raw != is_target_raw:
        warn(
            f"only the {'source' if is_source_raw else 'target'} sentences end in attached punctuation, so both sides "
            "are split at spaces; --raw (in Python, raw=True) tokenises both",
            DataWarning,
        )
    return is_source_raw and is_target_raw


@dataclasses.dataclass(frozen=True)
class RawTextCodec:
    """Converts between the raw text of one language and truecased tokens with Moses escapes.

    Attributes:
        language: An ISO 639 code, which selects the abbreviations and the rules for apostrophes.
        best_spellings: The most frequent letter case of each word, not counting the first word of a sentence.
        other_spellings: The other spellings that occur inside a sentence.
    """

    language: str = DEFAULT_LANGUAGE
    best_spellings: list[str] = dataclasses.field(default_factory=list)
    other_spellings: list[str] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        if not isinstance(self.language, str) or not _LANGUAGE_CODE_PATTERN.fullmatch(self.language):
            raise InputError(f"a language must be a lower-case ISO 639 code such as 'de', got {self.language!r}")

    def fit_encode(self, sentences: SentenceList) -> tuple["RawTextCodec", SentenceList]:
        """Trains the truecaser on raw sentences that are split at spaces. Returns the new codec and their tokens."""
        tokenized_sentences = [self._tokenize(" ".join(words)) for words in sentences]
        model = _import_sacremoses().MosesTruecaser().train(tokenized_sentences)
        codec = RawTextCodec(self.language, list(model["best"].values()), list(model["known"]))
        return codec, sentences.replace_sentences(map(codec._truecase, tokenized_sentences))

    def encode(self, line: str) -> list[str]:
        """Returns the tokens of a raw line."""
        return self._truecase(self._tokenize(line))

    def encode_words(self, words: Sentence) -> Sentence:
        """Returns the tokens of a line that is split at spaces. A Moses escape shows that it is already encoded."""
        line = " ".join(words)
        return words if has_moses_escape(line) else self.encode(line)

    def decode(self, text: str) -> str:
        """Converts tokens that are separated by spaces to raw text, with a capital at the start of each sentence."""
        tokens = text.split()
        capitalized_tokens = _import_sacremoses().MosesDetruecaser().detruecase(text)
        # Moses also capitalizes "iPhone", a URL and the word after a colon.
        return self._detokenizer.detokenize(
            [
                capitalized if token.islower() and previous != ":" and not _ADDRESS_PATTERN.match(token) else token
                for previous, token, capitalized in zip(["", *tokens], tokens, capitalized_tokens, strict=False)
            ]
        )

    def to_description(self) -> Description:
        """Returns the saved form. The keys are part of the format."""
        return {"language": self.language, "best": self.best_spellings, "known": self.other_spellings}

    @classmethod
    def from_description(cls, description: Description) -> Self:
        """Inverts `to_description`."""
        return cls(description["language"], description["best"], description["known"])

    def _tokenize(self, line: str) -> list[str]:
        patterns = _PROTECTED_PATTERNS if len(line) <= _MAX_PROTECTED_LINE_CHARACTERS else None
        return self._tokenizer.tokenize(self._normalizer.normalize(normalize_nfc(line)), protected_patterns=patterns)

    def _truecase(self, tokens: list[str]) -> list[str]:
        return self._truecaser.truecase(" ".join(tokens), use_known=True)

    @functools.cached_property
    def _normalizer(self) -> Any:
        return _import_sacremoses().MosesPunctNormalizer(self.language, norm_quote_commas=False, norm_numbers=False)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return _import_sacremoses().MosesTokenizer(self.language)

    @functools.cached_property
    def _detokenizer(self) -> Any:
        return _import_sacremoses().MosesDetokenizer(self.language)

    @functools.cached_property
    def _truecaser(self) -> Any:
        truecaser = _import_sacremoses().MosesTruecaser()
        best_spelling_by_word = {spelling.lower(): spelling for spelling in self.best_spellings}
        truecaser.model = {"best": best_spelling_by_word, "known": set(self.other_spellings)}
        return truecaser


def _import_sacremoses() -> Any:
    return import_optional("sacremoses", "translation")
