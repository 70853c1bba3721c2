"""The pronunciation lexicon: maps words to phones, and phones to HMM states in their triphone contexts."""

import dataclasses
import functools
import itertools
import os
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from jaxtyping import Int

from dscrf_jax import io, ngram
from dscrf_jax.errors import InputError, format_location
from dscrf_jax.serialization import Description, PathLike
from dscrf_jax.speech._punctuation import join_annotation_words, split_at_punctuation
from dscrf_jax.unicode import normalize_nfc

STATES_PER_PHONE = 3
SILENCE_PHONE_ID = 0  # As a left or right context, it stands for a word boundary.
SILENCE_NAME = "<sil>"
MARKER_TOKENS = (ngram.START, ngram.END, SILENCE_NAME)

# One row per HMM state: its phone, its position in the phone, and the phones to the left and to the right.
StateContexts = Int[np.ndarray, "states 4"]
PHONE_COLUMN, POSITION_COLUMN, LEFT_COLUMN, RIGHT_COLUMN = range(4)

type Sentence = str | Sequence[str]  # Words separated by white space, or a list of words.
# A word has one string of phones, or a list of pronunciations, each such a string or a list of phones.
type LexiconEntries = Mapping[str, str | Sequence[str | Sequence[str]]]

_MAX_WORDS_WITH_LOCATION = 50


class MissingWordsError(InputError):
    """Transcripts contain words that have no usable pronunciation in the lexicon.

    Attributes:
        first_utterance_by_word: For each such word, the index of the first utterance that contains it.
        unpronounceable_words: The subset that is in the lexicon, but only with phones that the acoustic model lacks.
    """

    def __init__(self, first_utterance_by_word: dict[str, int], unpronounceable_words: set[str]) -> None:
        self.first_utterance_by_word = first_utterance_by_word
        self.unpronounceable_words = unpronounceable_words
        super().__init__(self.format_words(lambda index: format_location(sequence_index=index, unit="utterance")))

    def __reduce__(self) -> tuple[type, tuple[object, ...], dict[str, object]]:
        return type(self), (self.first_utterance_by_word, self.unpronounceable_words), vars(self)

    def format_words(self, format_index: Callable[[int], str]) -> str:
        """Formats the error message with other locations, such as the lines of a manifest.

        Args:
            format_index: Maps the index of an utterance to its location.

        Returns:
            A message that lists every missing word, and the locations of the first 50.
        """
        words = list(self.first_utterance_by_word)
        lines = [f"the lexicon has no usable pronunciation of {len(words)} word(s):"]
        for word in words[:_MAX_WORDS_WITH_LOCATION]:
            line = f"  {word!r}, first in {format_index(self.first_utterance_by_word[word])}"
            if word in self.unpronounceable_words:
                line += ": it has a phone that is not in the training data"
            lines.append(line)
        if len(words) > _MAX_WORDS_WITH_LOCATION:
            lines.append("  " + " ".join(map(repr, words[_MAX_WORDS_WITH_LOCATION:])))
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True)
class Lexicon:
    """The pronunciations of words, and the phone set of an acoustic model.

    Attributes:
        entries: The pronunciations of each word, as lists of phones with their stress marks.
        phones: The phone set without stress marks, beginning with silence. A phone's id is its index.
        unpronounceable_words: The words that `restrict_to_phones` removed.
    """

    entries: dict[str, list[list[str]]]
    phones: list[str]
    unpronounceable_words: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def from_entries(cls, entries: LexiconEntries) -> "Lexicon":
        """Validates a user's dict, drops the marker tokens, and merges words that differ only in normal form."""
        if not isinstance(entries, Mapping) or not entries:
            raise InputError(f"lexicon must be a path or a dict from words to pronunciations, got {entries!r:.80}")
        spellings_by_nfc_form: dict[str, str] = {}  # By NFC form.
        merged_entries: dict[str, list[list[str]]] = {}
        for word, raw_pronunciations in entries.items():
            pronunciations = _parse_pronunciations(word, raw_pronunciations)
            if word.lower() in MARKER_TOKENS:
                continue
            spelling = " ".join(word.split())
            spelling = spellings_by_nfc_form.setdefault(normalize_nfc(spelling), spelling)
            merged_pronunciations = merged_entries.setdefault(spelling, [])
            merged_pronunciations += [
                pronunciation for pronunciation in pronunciations if pronunciation not in merged_pronunciations
            ]
        all_phones = list(itertools.chain.from_iterable(itertools.chain.from_iterable(merged_entries.values())))
        stressed_vowels = io.find_stressed_vowels(all_phones)
        phone_set = {phone[:-1] if phone in stressed_vowels else phone for phone in set(all_phones)}
        return cls(merged_entries, [SILENCE_NAME, *sorted(phone_set)])

    @classmethod
    def from_description(cls, description: Description) -> "Lexicon":
        """Inverts `to_description`."""
        return cls(description["entries"], description["phones"], description.get("unsayable", []))

    def to_description(self) -> Description:
        """Returns the saved form. The keys are part of the format."""
        return {"entries": self.entries, "phones": self.phones, "unsayable": self.unpronounceable_words}

    def remove_stress(self, pronunciation: Iterable[str]) -> tuple[str, ...]:
        """Converts a pronunciation of `entries` to members of `phones`."""
        return tuple([phone if phone in self._phone_ids else phone[:-1] for phone in pronunciation])

    def restore_stress(self, word: str, phones: Sequence[str]) -> list[str]:
        """Returns the first pronunciation of an entry that equals `phones` apart from its stress marks."""
        return next(variant for variant in self.entries[word] if self.remove_stress(variant) == tuple(phones))

    def add_entries(self, entries: Mapping[str, list[list[str]]], phones: Sequence[str] = ()) -> "Lexicon":
        """Returns a lexicon with further entries, and with those of `phones` appended that it does not have."""
        new_phones = [phone for phone in phones if phone not in self.phones]
        return Lexicon({**self.entries, **entries}, [*self.phones, *new_phones], self.unpronounceable_words)

    def restrict_to_phones(self, phones: Sequence[str]) -> "Lexicon":
        """Keeps the pronunciations that use only `phones`. A phone without a trained model would match any sound."""
        phones_by_nfc_form = {normalize_nfc(phone): phone for phone in phones}
        spelling_by_phone = {}
        for phone in {phone for variants in self.entries.values() for variant in variants for phone in variant}:
            if phone in phones_by_nfc_form:
                spelling_by_phone[phone] = phones_by_nfc_form[phone]
            elif self.remove_stress([phone])[0] in phones:
                spelling_by_phone[phone] = phone
        usable_entries = {}
        unpronounceable_words = []
        for word, pronunciations in self.entries.items():
            usable_pronunciations = [
                list(map(spelling_by_phone.__getitem__, pronunciation))
                for pronunciation in pronunciations
                if all(map(spelling_by_phone.__contains__, pronunciation))
            ]
            if usable_pronunciations:
                usable_entries[word] = usable_pronunciations
            else:
                unpronounceable_words.append(word)
        if not usable_entries:
            raise InputError(
                f"no word of the lexicon can be pronounced with the model's phones: {' '.join(phones[1:])}"
            )
        return Lexicon(usable_entries, list(phones), unpronounceable_words)

    def restrict_to_training_phones(self, transcripts: Iterable[Sequence[str]]) -> "Lexicon":
        """Keeps the pronunciations that use only the phones of the words in `transcripts`."""
        training_words = {word for words in transcripts for word in words}
        training_phones = {
            phone for word in training_words for variant in self.entries[word] for phone in self.remove_stress(variant)
        }
        return self.restrict_to_phones([SILENCE_NAME, *sorted(training_phones)])

    def find_entry(self, word: str) -> str | None:
        """Returns the key of `entries` that matches exactly, or else in NFC form, or else in any case, or None."""
        if word in self.entries:
            return word
        return self._entries_by_nfc_form.get(normalize_nfc(word)) or self._entries_by_folded_form.get(fold_word(word))

    def tokenize_transcripts(self, texts: Iterable[object], strict: bool = True) -> list[list[str]]:
        """Tokenizes transcripts into the lexicon's entries, without marker tokens and punctuation.

        Args:
            texts: A string or a list of words for each utterance.
            strict: Whether a missing word is an error. If not, it is kept as it is.

        Returns:
            The words of each utterance, in the lexicon's spelling.

        Raises:
            InputError: A text has another type.
            MissingWordsError: `strict` is true and words are missing. The error lists all of them.
        """
        transcripts = []
        first_utterance_by_word: dict[str, int] = {}
        for index, text in enumerate(texts):
            if not isinstance(text, str | list | tuple):
                cause = f"a transcript must be a string or a list of words, got {text!r:.80}"
                raise InputError(cause, sequence_index=index, unit="utterance")
            tokens = split_words(join_annotation_words(text) if isinstance(text, str) else text)
            words = [word for token in tokens for word in split_at_punctuation(token, self._has_spelling)]
            words = self._join_phrases([word for word in words if word.lower() not in MARKER_TOKENS])
            transcripts.append([self.find_entry(word) or word for word in words])
            for word in words:
                if self.find_entry(word) is None:
                    first_utterance_by_word.setdefault(word, index)
        if first_utterance_by_word and strict:
            folded_words = set(map(fold_word, self.unpronounceable_words))
            raise MissingWordsError(
                first_utterance_by_word, {word for word in first_utterance_by_word if fold_word(word) in folded_words}
            )
        return transcripts

    def get_pronunciation_states(self, word: str) -> list[StateContexts]:
        """Returns the HMM states of each pronunciation of an entry."""
        if word not in self._states_by_word:
            self._states_by_word[word] = [
                _expand_to_states([self._phone_ids[phone] for phone in pronunciation])
                for pronunciation in dict.fromkeys(map(self.remove_stress, self.entries[word]))
            ]
        return self._states_by_word[word]

    def count_min_frames(self, words: Sequence[str]) -> int:
        """Returns the length of a transcript's shortest path, which spends one frame in each state."""
        if not words:
            return len(SILENCE_STATES)
        return sum(min(map(len, self.get_pronunciation_states(word))) for word in words)

    def _has_spelling(self, word: str) -> bool:
        """Returns whether a word is an entry, a part of a multi-word entry, an unpronounceable word or a marker."""
        return self.find_entry(word) is not None or fold_word(word) in self._other_folded_spellings

    def _join_phrases(self, words: list[str]) -> list[str]:
        """Joins each longest run of words that is a multi-word entry, unless all of its words are entries too."""
        tokens = []
        start_index = 0
        while start_index < len(words):
            word_runs = (words[start_index : start_index + length] for length in range(self._max_entry_words, 1, -1))
            phrases = (
                word_run
                for word_run in word_runs
                if self.find_entry(" ".join(word_run)) and not all(map(self.find_entry, word_run))
            )
            phrase = next(phrases, words[start_index : start_index + 1])
            tokens.append(" ".join(phrase))
            start_index += len(phrase)
        return tokens

    @functools.cached_property
    def _phone_ids(self) -> dict[str, int]:
        return {phone: phone_id for phone_id, phone in enumerate(self.phones)}

    @functools.cached_property
    def _other_folded_spellings(self) -> set[str]:
        phrase_words = [word for entry in self.entries if " " in entry for word in entry.split()]
        return set(map(fold_word, [*phrase_words, *self.unpronounceable_words, *MARKER_TOKENS]))

    @functools.cached_property
    def _states_by_word(self) -> dict[str, list[StateContexts]]:
        return {}

    @functools.cached_property
    def _max_entry_words(self) -> int:
        return 1 + max((word.count(" ") for word in self.entries), default=0)

    @functools.cached_property
    def _entries_by_nfc_form(self) -> dict[str, str]:
        return {normalize_nfc(word): word for word in reversed(self.entries)}

    @functools.cached_property
    def _entries_by_folded_form(self) -> dict[str, str]:
        """Includes each multi-word entry with underscores, as an ARPA file writes it."""
        underscored_entries = {fold_word(word).replace(" ", "_"): word for word in self.entries if " " in word}
        return underscored_entries | {fold_word(word): word for word in reversed(self.entries)}


def load_lexicon(path_or_entries: PathLike | LexiconEntries) -> Lexicon:
    """Reads a UTF-8 lexicon file, or validates a user's dict."""
    if isinstance(path_or_entries, str | os.PathLike):
        return Lexicon.from_entries(io.read_lexicon(path_or_entries, keep_stress=True))
    return Lexicon.from_entries(path_or_entries)


def fold_word(word: str) -> str:
    """Returns the key for Unicode's canonical caseless matching."""
    return normalize_nfc(unicodedata.normalize("NFD", word).casefold())


def split_words(sentence: Sentence) -> list[str]:
    """Splits a string at white space, or copies a sequence of words."""
    return sentence.split() if isinstance(sentence, str) else list(sentence)


def _parse_pronunciations(word: str, raw_pronunciations: str | Sequence[str | Sequence[str]]) -> list[list[str]]:
    """Validates one item of a user's dict, and returns its pronunciations as lists of NFC phones."""
    pronunciation_variants = [raw_pronunciations] if isinstance(raw_pronunciations, str) else raw_pronunciations
    pronunciations = [list(map(normalize_nfc, split_words(variant))) for variant in pronunciation_variants]
    if not isinstance(word, str) or not word.split() or not pronunciations or not all(pronunciations):
        raise InputError(f"a lexicon entry needs a word and pronunciations, got {word!r}: {raw_pronunciations!r:.80}")
    if len(pronunciation_variants) > 1 and all(
        isinstance(variant, str) and len(variant.split()) == 1 for variant in pronunciation_variants
    ):
        raise InputError(
            f"the lexicon entry {word!r}: {raw_pronunciations!r:.80} is ambiguous; "
            "write one pronunciation as a string, "
            "and several as a list of lists"
        )
    return pronunciations


def _expand_to_states(phone_ids: list[int]) -> StateContexts:
    """Returns the states of a pronunciation, with word-internal triphone contexts."""
    padded_ids = [SILENCE_PHONE_ID, *phone_ids, SILENCE_PHONE_ID]
    triphones = zip(phone_ids, padded_ids, padded_ids[2:], strict=False)
    return np.array(
        [
            (phone, position, left_phone, right_phone)
            for phone, left_phone, right_phone in triphones
            for position in range(STATES_PER_PHONE)
        ]
    )


SILENCE_STATES = _expand_to_states([SILENCE_PHONE_ID])
