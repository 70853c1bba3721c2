"""The estimator for speech recognition and forced alignment."""

import dataclasses
import numbers
import sys
from collections.abc import Sequence
from typing import Self

from tqdm.auto import tqdm

from dscrf_jax import limits, ngram, optim
from dscrf_jax.errors import DataWarning, InputError, import_optional, locate_errors, warn
from dscrf_jax.estimators import Storable, check_not_forked, resolve_seed
from dscrf_jax.features import Timeline
from dscrf_jax.serialization import Arrays, Description, PathLike, saved_as, storage
from dscrf_jax.speech._acoustic_model import (
    AcousticModel,
    deserialize_acoustic_model,
    limit_blas_threads,
    serialize_acoustic_model,
)
from dscrf_jax.speech._corpus import Corpus, tokenize_transcripts
from dscrf_jax.speech._decoder import NON_WORD_TOKENS, Beam, Decoder
from dscrf_jax.speech._lattice import Lattice
from dscrf_jax.speech._lexicon import Lexicon, LexiconEntries, Sentence, load_lexicon
from dscrf_jax.speech._scored_alignment import align_corpus
from dscrf_jax.speech._timings import Alignment, restore_lattice_times
from dscrf_jax.speech._training import STAGES, Trainer, train_default_lm
from dscrf_jax.speech._utterances import (
    Recording,
    Speakers,
    Utterances,
    choose_front_end,
    read_training_utterances,
    read_utterances,
)
from dscrf_jax.speech._word_errors import WordErrors, word_errors
from dscrf_jax.validation import check_argument, check_integer

DEFAULT_STAGES = ("monophones", "triphones", "lda", "vtn", "sat", "mmi", "mllr", "crf")


@saved_as("Recogniser")
@dataclasses.dataclass(kw_only=True, eq=False)
class Recogniser(Storable):
    """A speech recognizer and forced aligner: a GMM-HMM with speaker adaptation, and a hybrid deep CRF.

    A recording is the path of an audio file, a pair `(samples, rate)`, or precomputed features with one frame per
    10 ms: an array of shape `(time, dim)`, a `.npy` file, or `"feats.ark:offset"`.

    The recordings of one speaker in a call are normalized and adapted together, so each result depends on the others.
    Digital silence is removed from audio first. Alignments and lattices have the times of the whole recording.

    Args:
        stages: The training stages, from `speech.STAGES`. They always run in that order. `"monophones"` is always
            included, and `"untranscribed"` whenever `fit` gets `X_unlabelled`. The default is all the others except
            `"mce"`.
        held_out: The fraction of the audio, from 0 to 0.5, that is excluded from training and used to tune the decoding
            weights. It consists of whole speakers if there are enough.
        beam: The beam width of the search, in nats of LM probability at the default LM scale. A change takes effect
            without training again.
        hypotheses: The approximate maximum number of active tokens per frame (Kaldi's `max-active`). A change takes
            effect without training again.
        checkpoint: A directory in which each finished stage is saved. A `fit` with the same data and settings resumes
            after the last stage that it finds there.
        verbose: Whether to print one line per stage on standard error.
        random_state: The seed of training. None draws a new seed.

    Attributes:
        system_: The acoustic model.
        lexicon_: The pronunciations, restricted to the phones of the training data.
        lm_: The language model, an `ngram.Model`.
        dim_: The number of features per input frame.
        history_: One dict per stage, with the keys `stage`, `states` (senones), `gaussians` and `seconds`. It has
            `held_out_wer`, in percent, if audio was held out. The stage `untranscribed` adds `guessed`, the number of
            untranscribed recordings that it used.
        skipped_: The index of each training utterance that could not be aligned, mapped to the cause.

    References:
        Ney (2009), "Statistical Methods for Speech, Language and Image Processing: Achievements and Open Problems",
        section 2.
    """

    usage = "recognises speech: use dscrf speech"

    stages: Sequence[str] = DEFAULT_STAGES
    held_out: float = 0.1
    beam: float = Beam.width
    hypotheses: int = Beam.max_tokens
    checkpoint: PathLike | None = None
    verbose: bool = False
    random_state: int | None = 0

    def fit(
        self,
        X: Sequence[Recording],
        y: Sequence[Sentence],
        lexicon: PathLike | LexiconEntries,
        speakers: Speakers = None,
        lm: ngram.Model | PathLike | None = None,
        X_unlabelled: Sequence[Recording] = (),
        speakers_unlabelled: Speakers = None,
    ) -> Self:
        """Trains on transcribed recordings.

        An utterance that is too short for its transcript, or too long to align, is skipped with a `DataWarning`.

        Args:
            X: The recordings: all audio, or all precomputed features.
            y: The transcript of each, as a string or a list of words.
            lexicon: A file for `io.read_lexicon`, or a dict from each word to a string of phones or to a list of
                pronunciations.
            speakers: The speaker of each recording. A recording without one is treated as a separate speaker.
            lm: An `ngram.Model` or an ARPA file. None trains a trigram model on the transcripts.
            X_unlabelled: Recordings without transcripts, for the stage `"untranscribed"`.
            speakers_unlabelled: The speaker of each of those.

        Returns:
            This estimator.

        Raises:
            MissingWordsError: The lexicon lacks words of the transcripts. This is checked before any audio is read.
            InputError: A setting or an input is invalid, or no utterance can be aligned.
            ModelError: `checkpoint` cannot be written.
            TrainingError: The stage `"crf"` diverged.
        """
        check_not_forked()
        for module_name in ("jiwer", "numba"):  # Fails now instead of after the first stage.
            import_optional(module_name, "speech")
        stages = self._resolve_stages(has_untranscribed=len(X_unlabelled) > 0)
        full_lexicon = load_lexicon(lexicon)
        language_model = _load_language_model(lm)
        self._check_settings()
        transcripts = tokenize_transcripts(full_lexicon, X, y)
        if self.checkpoint is not None:
            storage.check_directory(self.checkpoint)
        training_lexicon = full_lexicon.restrict_to_training_phones(transcripts)

        front_end = choose_front_end(X)
        if front_end is None and "vtn" in stages:
            if tuple(self.stages) != DEFAULT_STAGES:
                raise InputError("the stage 'vtn' needs audio, but X has precomputed features")
            stages.remove("vtn")
        utterances, front_end = read_training_utterances(X, speakers, front_end)
        feature_dim = utterances.frames[0].shape[1]
        corpus = Corpus(utterances, transcripts, training_lexicon, resolve_seed(self.random_state))
        with locate_errors(dataset="X_unlabelled"):
            untranscribed_utterances, _ = read_utterances(X_unlabelled, speakers_unlabelled, front_end, feature_dim)
        corpus, skip_causes = _drop_unalignable_utterances(corpus)

        with limit_blas_threads():
            trainer = Trainer(
                corpus,
                untranscribed_utterances,
                front_end=front_end,
                lm=language_model,
                held_out_fraction=self.held_out,
                checkpoint_directory=self.checkpoint,
                report_stage=self._report_stage,
            )
            acoustic_model, self.history_ = trainer.run(stages)
        self.skipped_ = skip_causes
        language_model = language_model or train_default_lm(transcripts, training_lexicon)
        return self._set_fitted_state(acoustic_model, training_lexicon, language_model, feature_dim)

    def use(self, lexicon: PathLike | LexiconEntries | None = None, lm: ngram.Model | PathLike | None = None) -> Self:
        """Replaces the lexicon or the language model in place, without training.

        A word can be recognized if it is in both, and has a pronunciation that uses only the training phones.

        Args:
            lexicon: The new lexicon, as in `fit`. None keeps the current one.
            lm: The new `ngram.Model` or ARPA file. None keeps the current one.

        Returns:
            This estimator.

        Raises:
            InputError: An argument is invalid, or no word can be pronounced with the training phones.
        """
        self._check_fitted()
        new_lexicon = self.lexicon_
        if lexicon is not None:
            new_lexicon = load_lexicon(lexicon).restrict_to_phones(self.lexicon_.phones)
        return self._set_fitted_state(self.system_, new_lexicon, _load_language_model(lm) or self.lm_, self.dim_)

    def unrecognisable(self) -> dict[str, list[str]]:
        """Lists the words of the lexicon and of the language model that can never be output.

        Returns:
            The words for each cause that has any. The keys are `"have a phone that training never heard"`,
            `"are not in the language model"` and `"have no pronunciation"`.
        """
        self._check_fitted()
        lexicon = self.lexicon_
        entries_by_lm_word = {word: lexicon.find_entry(word) for word in self.lm_.words if word not in NON_WORD_TOKENS}
        words_without_entry = {word for word, entry in entries_by_lm_word.items() if entry is None}
        words_by_cause = {
            "have a phone that training never heard": lexicon.unpronounceable_words,
            "are not in the language model": sorted(lexicon.entries.keys() - entries_by_lm_word.values()),
            "have no pronunciation": sorted(words_without_entry - set(lexicon.unpronounceable_words)),
        }
        return {cause: words for cause, words in words_by_cause.items() if words}

    def predict(self, X: Sequence[Recording], speakers: Speakers = None) -> list[str]:
        """Transcribes recordings.

        Args:
            X: The recordings, of the same kind as in training.
            speakers: The speaker of each. A recording without one is adapted on its own.

        Returns:
            The best sentence of each recording, with spaces between the words.

        Raises:
            InputError: A recording is unreadable or does not suit the model.
        """
        return [" ".join(lattice.best()) for lattice in self.lattices(X, speakers)]

    def predict_nbest(self, X: Sequence[Recording], n: int, speakers: Speakers = None) -> list[list[tuple[str, float]]]:
        """Computes the N-best list of each recording.

        Args:
            X: The recordings, of the same kind as in training.
            n: The maximum number of sentences per recording.
            speakers: The speaker of each recording.

        Returns:
            For each recording, pairs of a sentence and its score, best first.

        Raises:
            InputError: `n` is out of range, or a recording is unreadable or does not suit the model.
        """
        check_integer("n", n, 1, limits.MAX_PATHS)
        lattices = self.lattices(X, speakers)
        return [[(" ".join(words), score) for words, score in lattice.nbest(n)] for lattice in lattices]

    def lattices(self, X: Sequence[Recording], speakers: Speakers = None) -> list[Lattice]:
        """Decodes recordings into word lattices.

        Args:
            X: The recordings, of the same kind as in training.
            speakers: The speaker of each recording.

        Returns:
            The lattice of each recording.

        Raises:
            InputError: A recording is unreadable or does not suit the model, or no word is in both the lexicon and the
                language model.
        """
        utterances, timelines = self._read_recordings(X, speakers)
        decoder = self._get_decoder()
        with limit_blas_threads():
            return list(map(restore_lattice_times, decoder.decode(utterances), timelines))

    def align(self, X: Sequence[Recording], y: Sequence[Sentence], speakers: Speakers = None) -> list[Alignment | str]:
        """Finds the times of the words and phones of known transcripts (forced alignment).

        `ForcedAligner.from_recognizer` also pronounces unknown words, and scores each transcript.

        Args:
            X: The recordings, of the same kind as in training.
            y: The transcript of each, as a string or a list of words.
            speakers: The speaker of each recording.

        Returns:
            For each recording its `Alignment`, or a string that says why it cannot be aligned.

        Raises:
            MissingWordsError: The lexicon lacks words of the transcripts.
            InputError: A recording is unreadable or does not suit the model.
        """
        self._check_fitted()
        transcripts = tokenize_transcripts(self.lexicon_, X, y)
        check_not_forked()
        front_end = self.system_.normalizer.front_end
        utterances, timelines = read_utterances(X, speakers, front_end, self.dim_, allow_long=True)
        with limit_blas_threads():
            results = align_corpus(Corpus(utterances, transcripts, self.lexicon_, seed=0), self.system_, timelines, {})
        return [result if isinstance(result, str) else result.alignment for result in results]

    def errors(self, X: Sequence[Recording], y: Sequence[Sentence], speakers: Speakers = None) -> WordErrors:
        """Transcribes recordings and counts the word errors.

        Args:
            X: The recordings, of the same kind as in training.
            y: The reference transcript of each. A word that the lexicon lacks counts as an error.
            speakers: The speaker of each recording.

        Returns:
            The word error rate, its confidence interval and the counts.

        Raises:
            InputError: `X` and `y` differ in length, or a recording is unreadable or does not suit the model.
        """
        self._check_fitted()
        references = tokenize_transcripts(self.lexicon_, X, y, strict=False)
        return word_errors(references, self.predict(X, speakers))

    def score(self, X: Sequence[Recording], y: Sequence[Sentence], speakers: Speakers = None) -> float:
        """Computes the word accuracy.

        Args:
            X: The recordings, of the same kind as in training.
            y: The reference transcript of each.
            speakers: The speaker of each recording.

        Returns:
            1 minus the word error rate as a fraction. Insertions can make it negative.

        Raises:
            InputError: As in `errors`.
        """
        return 1 - self.errors(X, y, speakers).wer / 100

    def _resolve_stages(self, has_untranscribed: bool) -> list[str]:
        """Validates `stages`, adds the implied ones, and sorts them into training order."""
        has_valid_stages = not isinstance(self.stages, str) and set(self.stages) <= set(STAGES)
        check_argument(has_valid_stages, "stages", f"a list of names from {', '.join(STAGES)}", self.stages)
        selected_stages = {"monophones", *self.stages}
        if has_untranscribed:
            selected_stages.add("untranscribed")
        elif "untranscribed" in selected_stages:
            raise InputError("the stage 'untranscribed' needs untranscribed recordings")
        if selected_stages & {"lda", "vtn"} and "triphones" not in selected_stages:
            raise InputError("the stages 'lda' and 'vtn' retrain the triphones, so stages must include 'triphones'")
        return [stage for stage in STAGES if stage in selected_stages]

    def _check_settings(self) -> None:
        Beam(self.beam, self.hypotheses)  # The constructor validates them.
        is_valid_fraction = isinstance(self.held_out, numbers.Real) and 0 <= self.held_out <= 0.5
        check_argument(is_valid_fraction, "held_out", "a number from 0 to 0.5", self.held_out)

    def _report_stage(self, metrics: optim.Metrics, is_resumed: bool) -> None:
        if not self.verbose:
            return
        message_parts = [f"{metrics['states']} states", f"{metrics['gaussians']} Gaussians"]
        if "held_out_wer" in metrics:
            message_parts.append(f"{metrics['held_out_wer']:.1f}% word error held out")
        if "guessed" in metrics:
            message_parts.append(f"{metrics['guessed']} untranscribed recordings used")
        message_parts.append("resumed" if is_resumed else f"{metrics['seconds']:.0f} s")
        tqdm.write(
            f"{metrics['stage']}: {', '.join(message_parts)}", file=sys.stderr
        )  # Unlike print, it clears the bar.

    def _read_recordings(self, X: Sequence[Recording], speakers: Speakers) -> tuple[Utterances, list[Timeline | None]]:
        self._check_fitted()
        check_not_forked()
        return read_utterances(X, speakers, self.system_.normalizer.front_end, self.dim_)

    def _get_decoder(self) -> Decoder:
        """Returns the decoder for the current beam settings. The most recent one is cached."""
        beam = Beam(self.beam, self.hypotheses)
        if beam not in self._derived:
            self._derived: dict[Beam, Decoder] = {beam: Decoder(self.system_, self.lexicon_, self.lm_, beam)}
        return self._derived[beam]

    def _set_fitted_state(
        self, acoustic_model: AcousticModel, lexicon: Lexicon, lm: ngram.Model, feature_dim: int
    ) -> Self:
        self.system_ = acoustic_model
        self.lexicon_ = lexicon
        self.lm_ = lm
        self.dim_ = feature_dim
        self._derived = {}
        return self

    def _serialize_state(self) -> tuple[Description, Arrays]:
        model_description, model_arrays = serialize_acoustic_model(self.system_)
        lm_description, lm_arrays = self.lm_.stored("lm-")
        description = {
            "system": model_description,
            "lexicon": self.lexicon_.to_description(),
            "dim": self.dim_,
            "history": self.history_,
            "skipped": list(self.skipped_.items()),
        }
        return description | lm_description, model_arrays | lm_arrays

    def _deserialize_state(self, description: Description, arrays: Arrays) -> Self:
        self.history_ = description["history"]
        self.skipped_ = dict(description["skipped"])
        return self._set_fitted_state(
            deserialize_acoustic_model(description["system"], arrays),
            Lexicon.from_description(description["lexicon"]),
            ngram.Model.restored(description, arrays, "lm-"),
            description["dim"],
        )


def _load_language_model(model_or_path: ngram.Model | PathLike | None) -> ngram.Model | None:
    return (
        model_or_path
        if model_or_path is None or isinstance(model_or_path, ngram.Model)
        else ngram.read_arpa(model_or_path)
    )


def _drop_unalignable_utterances(corpus: Corpus) -> tuple[Corpus, dict[int, str]]:
    """Returns the alignable part of a training set, and the cause for each other utterance. Warns if there are any."""
    causes_by_utterance = corpus.find_unalignable_utterances()
    utterance_count = len(corpus.utterances)
    if len(causes_by_utterance) == utterance_count:
        raise InputError(f"{causes_by_utterance[0]}; no utterance can be aligned", sequence_index=0, unit="utterance")
    if causes_by_utterance:
        warn(
            f"{len(causes_by_utterance):,} of {utterance_count:,} utterances cannot be aligned "
            "and are left out of training; "
            f"the first because {next(iter(causes_by_utterance.values()))}",
            DataWarning,
        )
    return corpus.select(
        [index for index in range(utterance_count) if index not in causes_by_utterance]
    ), causes_by_utterance
