"""The estimator for forced alignment of raw transcripts."""

import dataclasses
from collections.abc import Sequence
from typing import Self

from dscrf_jax.errors import DataWarning, warn
from dscrf_jax.estimators import Storable, check_not_forked, resolve_seed
from dscrf_jax.serialization import Arrays, Description, PathLike, saved_as
from dscrf_jax.speech._acoustic_model import (
    AcousticModel,
    deserialize_acoustic_model,
    limit_blas_threads,
    serialize_acoustic_model,
)
from dscrf_jax.speech._aligner_training import train_alignment_model
from dscrf_jax.speech._corpus import Corpus, tokenize_transcripts
from dscrf_jax.speech._lexicon import Lexicon, LexiconEntries, Sentence, load_lexicon
from dscrf_jax.speech._recogniser import Recogniser
from dscrf_jax.speech._scored_alignment import ScoredAlignment, align_corpus
from dscrf_jax.speech._unknown_words import SPOKEN_NOISE_PHONE, add_spoken_noise_phone, pronounce_unknown_words
from dscrf_jax.speech._utterances import (
    Recording,
    Speakers,
    choose_front_end,
    read_training_utterances,
    read_utterances,
)

_MAX_LISTED_WORDS = 5

type _Guesses = dict[str, list[str]]


@saved_as("ForcedAligner")
@dataclasses.dataclass(kw_only=True, eq=False)
class ForcedAligner(Storable):
    """Finds the times of the words and phones of transcribed recordings, with a GMM-HMM that it trains on them.

    Recordings are given as for `Recogniser`, and may be up to 4 hours long. Transcripts may have any letter case and
    punctuation.

    Args:
        guess_pronunciations: Whether a word that the lexicon lacks is pronounced by a letter-to-phoneme model, with a
            `DataWarning`. A word that has a digit or an unknown letter, or is in brackets, gets the spoken-noise phone
            `spn`. If false, such words raise `MissingWordsError`.
        random_state: The seed of training. None draws a new seed.

    Attributes:
        system_: The acoustic model.
        lexicon_: The pronunciations, restricted to the phones of the training data.
        guesses_: The phones of each word of the training transcripts that the lexicon lacks.
        dim_: The number of features per input frame.
    """

    usage = "aligns speech: use dscrf speech align"

    guess_pronunciations: bool = True
    random_state: int | None = 0

    @classmethod
    def from_recognizer(cls, recognizer: Recogniser) -> Self:
        """Creates an aligner with the acoustic model and the lexicon of a recognizer.

        Args:
            recognizer: A fitted recognizer.

        Returns:
            A fitted aligner.
        """
        recognizer._check_fitted()
        return cls()._set_fitted_state(recognizer.system_, recognizer.lexicon_, {}, recognizer.dim_)

    def fit(
        self,
        X: Sequence[Recording],
        y: Sequence[Sentence],
        lexicon: PathLike | LexiconEntries,
        speakers: Speakers = None,
    ) -> Self:
        """Trains from a flat start, on up to 30 minutes of the recordings. It skips those that cannot be aligned.

        Args:
            X: The recordings: all audio, or all precomputed features.
            y: The transcript of each, as a string or a list of words.
            lexicon: A file for `io.read_lexicon`, or a dict from each word to a string of phones or to a list of
                pronunciations.
            speakers: The speaker of each recording. A recording without one is treated as a separate speaker.

        Returns:
            This estimator.

        Raises:
            MissingWordsError: The lexicon lacks words, and `guess_pronunciations` is false.
            InputError: An input is invalid, or no recording can be aligned.
        """
        check_not_forked()
        seed = resolve_seed(self.random_state)
        full_lexicon = load_lexicon(lexicon)
        transcripts = self._tokenize_transcripts(full_lexicon, X, y)
        utterances, front_end = read_training_utterances(X, speakers, choose_front_end(X), allow_long=True)
        guesses = _guess_missing_words(transcripts, full_lexicon, {})
        training_lexicon = _add_guesses(full_lexicon, guesses).restrict_to_training_phones(transcripts)
        with limit_blas_threads():
            model = train_alignment_model(Corpus(utterances, transcripts, training_lexicon, seed), front_end)
        entries = {word: variants for word, variants in training_lexicon.entries.items() if word not in guesses}
        saved_lexicon = dataclasses.replace(training_lexicon, entries=entries)
        return self._set_fitted_state(model, saved_lexicon, guesses, utterances.frames[0].shape[1])

    def use(self, lexicon: PathLike | LexiconEntries) -> Self:
        """Replaces the lexicon in place, without training.

        Args:
            lexicon: The new lexicon, as in `fit`. A pronunciation with a phone that is not in the training data is
                ignored.

        Returns:
            This estimator.

        Raises:
            InputError: The lexicon is invalid, or no word can be pronounced with the training phones.
        """
        self._check_fitted()
        new_lexicon = load_lexicon(lexicon).restrict_to_phones(self.lexicon_.phones)
        return self._set_fitted_state(self.system_, new_lexicon, self.guesses_, self.dim_)

    def align(
        self, X: Sequence[Recording], y: Sequence[Sentence], speakers: Speakers = None
    ) -> list[ScoredAlignment | str]:
        """Aligns and scores recordings.

        Args:
            X: The recordings, of the same kind as in training.
            y: The transcript of each, as a string or a list of words.
            speakers: The speaker of each recording.

        Returns:
            For each recording its `ScoredAlignment`, or a string that says why it cannot be aligned.

        Raises:
            MissingWordsError: The lexicon lacks words, and `guess_pronunciations` is false.
            InputError: A recording is unreadable or does not suit the model.
        """
        self._check_fitted()
        check_not_forked()
        model = self.system_
        transcripts = self._tokenize_transcripts(self.lexicon_, X, y)
        utterances, timelines = read_utterances(X, speakers, model.normalizer.front_end, self.dim_, allow_long=True)
        guesses = _guess_missing_words(transcripts, self.lexicon_, self.guesses_)
        lexicon = _add_guesses(self.lexicon_, guesses)
        if lexicon.phones != self.lexicon_.phones:
            model = add_spoken_noise_phone(model)
        with limit_blas_threads():
            return align_corpus(Corpus(utterances, transcripts, lexicon, seed=0), model, timelines, guesses)

    def _tokenize_transcripts(self, lexicon: Lexicon, X: Sequence[Recording], y: Sequence[Sentence]) -> list[list[str]]:
        """Returns the entries of each transcript. A word that has none is in lower case."""
        transcripts = tokenize_transcripts(lexicon, X, y, strict=not self.guess_pronunciations)
        return [[word if word in lexicon.entries else word.lower() for word in words] for words in transcripts]

    def _set_fitted_state(self, model: AcousticModel, lexicon: Lexicon, guesses: _Guesses, feature_dim: int) -> Self:
        self.system_ = model
        self.lexicon_ = lexicon
        self.guesses_ = guesses
        self.dim_ = feature_dim
        return self

    def _serialize_state(self) -> tuple[Description, Arrays]:
        model_description, arrays = serialize_acoustic_model(self.system_)
        description = {
            "system": model_description,
            "lexicon": self.lexicon_.to_description(),
            "guesses": list(self.guesses_.items()),
            "dim": self.dim_,
        }
        return description, arrays

    def _deserialize_state(self, description: Description, arrays: Arrays) -> Self:
        return self._set_fitted_state(
            deserialize_acoustic_model(description["system"], arrays),
            Lexicon.from_description(description["lexicon"]),
            dict(description["guesses"]),
            description["dim"],
        )


def _guess_missing_words(transcripts: Sequence[list[str]], lexicon: Lexicon, earlier_guesses: _Guesses) -> _Guesses:
    """Returns the phones of each word that is not an entry, and warns about those that were not guessed earlier."""
    missing_words = sorted({word for words in transcripts for word in words if word not in lexicon.entries})
    new_words = [word for word in missing_words if word not in earlier_guesses]
    if new_words:
        examples = ", ".join(map(repr, new_words[:_MAX_LISTED_WORDS]))
        warn(
            f"the lexicon has no usable pronunciation of {len(new_words):,} word(s), such as {examples}; "
            "their phones are guessed",
            DataWarning,
        )
    guesses = earlier_guesses | pronounce_unknown_words(new_words, lexicon)
    return {word: guesses[word] for word in missing_words}


def _add_guesses(lexicon: Lexicon, guesses: _Guesses) -> Lexicon:
    extra_phones = [SPOKEN_NOISE_PHONE] if [SPOKEN_NOISE_PHONE] in guesses.values() else []
    return lexicon.add_entries({word: [phones] for word, phones in guesses.items()}, extra_phones)
