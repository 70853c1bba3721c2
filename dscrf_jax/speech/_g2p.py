"""Letter-to-phoneme conversion (G2P): predicts the pronunciations of words that a lexicon lacks.

A CRF labels each letter with its phones. A joint n-gram model over letters and phones rescores the CRF's N-best list,
and a second CRF adds the stress marks.
"""

import collections
import functools
import sys
import unicodedata
import warnings
from collections.abc import Iterable, Sequence

import numpy as np

from dscrf_jax import batching, ngram
from dscrf_jax.errors import ConvergenceWarning
from dscrf_jax.estimators import CRF
from dscrf_jax.features import Template
from dscrf_jax.speech._letter_alignment import Graphone, Phones, align_letters
from dscrf_jax.speech._lexicon import Lexicon, fold_word

_MAX_CRF_WORDS = 20_000
_MAX_CANDIDATES_PER_LETTER = 16
_CRF_ITERATIONS = 20
_CRF_L2_PENALTY = 0.3
_NBEST_SIZE = 50
_STRESS_NBEST_SIZE = 8
_NGRAM_ORDER = 7
_CRF_SCORE_WEIGHT = 0.3
_MAX_WORD_LETTERS = 100
_LETTER_WINDOWS = ((0, 0), (-1, 0), (0, 1), (-1, 1), (-2, 0), (0, 2), (-2, 1), (-1, 2), (-3, 0), (0, 3), (-2, 2))
_STRESS_WINDOWS = ((0, 0), (-1, 0), (0, 1), (-1, 1), (0, 2))
_PRIMARY_STRESS = "1"


class LetterToPhonemeModel:
    """Trains on a lexicon, and pronounces other words with that lexicon's phones."""

    def __init__(self, lexicon: Lexicon) -> None:
        entries = [
            (fold_word(word), phones)
            for word, pronunciations in lexicon.entries.items()
            for phones in pronunciations
            if any(map(str.isalpha, word))
        ]
        unstressed_pronunciations = [lexicon.remove_stress(phones) for _, phones in entries]
        alignments = align_letters([word for word, _ in entries], unstressed_pronunciations)
        # A label is the rank of the phones among the candidates of the letter, so there are few labels in any script.
        self._candidates_by_letter: dict[str, list[Phones]] = collections.defaultdict(list)
        self._rank_by_graphone: dict[Graphone, int] = {}
        graphone_counts = collections.Counter(graphone for alignment in alignments for graphone in alignment)
        for (letter, phones), _ in graphone_counts.most_common():
            candidates = self._candidates_by_letter[letter]
            if len(candidates) < _MAX_CANDIDATES_PER_LETTER:
                self._rank_by_graphone[letter, phones] = len(candidates)
                candidates.append(phones)
        self._token_by_graphone = {graphone: str(index) for index, graphone in enumerate(graphone_counts)}
        self._alignments = alignments
        self._stress_model = _StressModel(lexicon, [phones for _, phones in entries])

    def pronounce(self, words: Sequence[str]) -> list[list[str] | None]:
        """Returns the phones of each word, or None if it has a digit or a letter that the lexicon does not have."""
        spellings = list(map(self._respell_word, words))
        valid_spellings = list(dict.fromkeys(filter(None, spellings)))
        pronunciations = self._stress_model.add_stress(self._predict_phones(valid_spellings))
        phones_by_spelling = dict(zip(valid_spellings, pronunciations, strict=True))
        return [phones_by_spelling.get(spelling) or None for spelling in spellings]

    def _respell_word(self, word: str) -> str:
        """Drops the accents and the punctuation that the lexicon lacks. Returns "" if the word cannot be spelled."""
        letters = ""
        for character in fold_word(word):
            if character not in self._candidates_by_letter:
                character = unicodedata.normalize("NFKD", character)[0]
            if character.isdigit():
                return ""
            if character in self._candidates_by_letter:
                letters += character
            elif character.isalpha():
                return ""
        return letters if len(letters) <= _MAX_WORD_LETTERS else ""

    def _predict_phones(self, spellings: Sequence[str]) -> list[Phones]:
        if not spellings:
            return []
        pronunciations = []
        nbest_lists = self._crf.predict_nbest(list(map(list, spellings)), _NBEST_SIZE)
        hypotheses = [
            [self._decode_ranks(spelling, ranks) for ranks, _ in nbest]
            for spelling, nbest in zip(spellings, nbest_lists, strict=True)
        ]
        ngram_scores = self._joint_ngram.score([self._to_tokens(path) for paths in hypotheses for path in paths])
        ngram_scores_by_word = batching.split_sequences(ngram_scores, np.array(list(map(len, hypotheses))))
        for paths, nbest, word_ngram_scores in zip(hypotheses, nbest_lists, ngram_scores_by_word, strict=True):
            crf_scores = np.log([probability + sys.float_info.min for _, probability in nbest])
            best_path = paths[np.argmax(word_ngram_scores + _CRF_SCORE_WEIGHT * crf_scores)]
            pronunciations.append(tuple(phone for _, phones in best_path for phone in phones))
        return pronunciations

    def _decode_ranks(self, spelling: str, ranks: Sequence) -> list[Graphone]:
        """Converts labels to graphones. A rank beyond the candidates of its letter means the last candidate."""
        return [
            (letter, self._candidates_by_letter[letter][: rank + 1][-1])
            for letter, rank in zip(spelling, ranks, strict=True)
        ]

    def _to_tokens(self, alignment: Sequence[Graphone]) -> list[str]:
        return list(map(self._token_by_graphone.__getitem__, alignment))

    @functools.cached_property
    def _crf(self) -> CRF:
        alignments = _subsample(self._alignments)
        letter_sequences = [[letter for letter, _ in alignment] for alignment in alignments]
        last_rank = _MAX_CANDIDATES_PER_LETTER - 1
        rank_sequences = [
            [self._rank_by_graphone.get(graphone, last_rank) for graphone in alignment] for alignment in alignments
        ]
        template_lines = [*_format_window_templates(_LETTER_WINDOWS, column=0), "B"]
        return _fit_crf(template_lines, letter_sequences, rank_sequences)

    @functools.cached_property
    def _joint_ngram(self) -> ngram.Model:
        return ngram.train(list(map(self._to_tokens, self._alignments)), _NGRAM_ORDER)


class _StressModel:
    """Labels the vowels of a pronunciation with stress marks, if the lexicon has any."""

    def __init__(self, lexicon: Lexicon, pronunciations: Sequence[Sequence[str]]) -> None:
        self._lexicon = lexicon
        self._pronunciations = _subsample(pronunciations)
        self._vowels = {
            unstressed_phone
            for phones in self._pronunciations
            for phone, unstressed_phone in zip(phones, lexicon.remove_stress(phones), strict=True)
            if phone != unstressed_phone
        }

    def add_stress(self, pronunciations: Sequence[Phones]) -> list[list[str]]:
        """Chooses the most probable marks that include exactly one primary stress, or else the most probable."""
        stressed_pronunciations = list(map(list, pronunciations))
        pronunciations_with_vowels = [phones for phones in stressed_pronunciations if self._vowels.intersection(phones)]
        if not pronunciations_with_vowels:
            return stressed_pronunciations
        nbest_lists = self._crf.predict_nbest(
            list(map(self._describe_vowels, pronunciations_with_vowels)), _STRESS_NBEST_SIZE
        )
        for phones, nbest in zip(pronunciations_with_vowels, nbest_lists, strict=True):
            marks = next((marks for marks, _ in nbest if marks.count(_PRIMARY_STRESS) == 1), nbest[0][0])
            for index, mark in zip(self._find_vowels(phones), marks, strict=True):
                phones[index] += str(mark)
        return stressed_pronunciations

    def _find_vowels(self, phones: Sequence[str]) -> list[int]:
        return [index for index, phone in enumerate(phones) if phone in self._vowels]

    def _describe_vowels(self, phones: Sequence[str]) -> list[list[str]]:
        """Returns for each vowel: itself, itself with the adjacent consonants, and its position among the vowels."""
        bounds = [-1, *self._find_vowels(phones), len(phones)]
        vowel_count = len(bounds) - 2
        return [
            [phones[index], "_".join(phones[previous_index + 1 : next_index]), f"{position}_{vowel_count}"]
            for position, (previous_index, index, next_index) in enumerate(
                zip(bounds, bounds[1:], bounds[2:], strict=False)
            )
        ]

    @functools.cached_property
    def _crf(self) -> CRF:
        vowel_sequences, mark_sequences = [], []
        for phones in self._pronunciations:
            unstressed_phones = self._lexicon.remove_stress(phones)
            vowels = [phones[index] for index in self._find_vowels(unstressed_phones)]
            if vowels and not self._vowels.intersection(vowels):
                vowel_sequences.append(self._describe_vowels(unstressed_phones))
                mark_sequences.append([vowel[-1] for vowel in vowels])
        template_lines = [
            *_format_window_templates(_STRESS_WINDOWS, column=0),
            *_format_window_templates(_STRESS_WINDOWS, column=1),
            *(f"Un{offset}:%x[{offset},1]" for offset in (-1, 1, 2)),
            "Up:%x[0,0]/%x[0,2]",
            "Uq:%x[0,2]",
            "B",
        ]
        return _fit_crf(template_lines, vowel_sequences, mark_sequences)


def _subsample[Item](items: Sequence[Item]) -> Sequence[Item]:
    """Returns at most `_MAX_CRF_WORDS` evenly spaced items, which bounds the training time."""
    return items[:: max(1, batching.ceil_div(len(items), _MAX_CRF_WORDS))]


def _format_window_templates(windows: Iterable[tuple[int, int]], column: int) -> list[str]:
    """Returns one template line for the n-gram of each window, which is a first and a last offset."""
    return [
        f"U{column}_{first}_{last}:" + "/".join(f"%x[{offset},{column}]" for offset in range(first, last + 1))
        for first, last in windows
    ]


def _fit_crf(template_lines: Sequence[str], X: Sequence, y: Sequence) -> CRF:
    crf = CRF(features=Template("\n".join(template_lines)), c2=_CRF_L2_PENALTY, max_iterations=_CRF_ITERATIONS)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # Stopping early is intended.
        return crf.fit(X, y)
