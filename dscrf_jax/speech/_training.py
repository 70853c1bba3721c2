"""Runs the training stages in order: holds out speakers, tunes after each stage, and saves checkpoints."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from dscrf_jax import ngram, optim
from dscrf_jax.batching.devices import compute_fingerprint
from dscrf_jax.features import FrontEnd
from dscrf_jax.serialization import PathLike, to_json
from dscrf_jax.serialization.checkpoint import Checkpoint
from dscrf_jax.speech._acoustic_model import AcousticModel, deserialize_acoustic_model, serialize_acoustic_model
from dscrf_jax.speech._corpus import Corpus
from dscrf_jax.speech._decoder import Beam, Decoder
from dscrf_jax.speech._features import FeatureNormalizer
from dscrf_jax.speech._lexicon import Lexicon
from dscrf_jax.speech._stages import REFINEMENT_STAGES, train_monophones
from dscrf_jax.speech._tuning import tune_decoding_weights
from dscrf_jax.speech._utterances import Utterances

STAGES = ("monophones", *REFINEMENT_STAGES)
"""The names of all training stages, in the order in which they run."""

_MAX_CLOSED_VOCABULARY_SIZE = 20_000
_MAX_HELD_OUT_FRAMES = 100_000
_MIN_HELD_OUT_WORDS = 50
_PSEUDO_LABEL_NBEST_SIZE = 10
_MIN_PSEUDO_LABEL_POSTERIOR = 0.5

type PseudoLabels = list[tuple[int, list[str]]]  # The index of an untranscribed utterance, and its decoded words.


class TrainingState(NamedTuple):
    """The result of the stages so far, which is also the content of a checkpoint.

    Attributes:
        model: The acoustic model, or None before the first stage.
        history: The metrics of each finished stage.
        pseudo_labels: The untranscribed utterances that were added to the training set.
    """

    model: AcousticModel | None
    history: list[optim.Metrics]
    pseudo_labels: PseudoLabels


def train_default_lm(transcripts: Sequence[list[str]], lexicon: Lexicon) -> ngram.Model:
    """Trains a trigram model. Its vocabulary is the whole lexicon if that is small, and otherwise the transcripts'."""
    vocabulary = lexicon.entries if len(lexicon.entries) <= _MAX_CLOSED_VOCABULARY_SIZE else None
    return ngram.train(transcripts, 3, vocabulary=vocabulary)


class Trainer:
    """One training run.

    Args:
        corpus: The transcribed utterances.
        untranscribed: The utterances for the stage `untranscribed`.
        front_end: The front end that computed the frames, or None for precomputed features.
        lm: The language model for tuning and pseudo-labeling. None means a trigram model of the training transcripts.
        held_out_fraction: The fraction of the frames to hold out for tuning.
        checkpoint_directory: The parent directory of the checkpoints, or None to save none.
        report_stage: Receives the metrics of each finished stage, and whether it was restored from a checkpoint.
    """

    def __init__(
        self,
        corpus: Corpus,
        untranscribed: Utterances,
        *,
        front_end: FrontEnd | None,
        lm: ngram.Model | None,
        held_out_fraction: float,
        checkpoint_directory: PathLike | None,
        report_stage: Callable[[optim.Metrics, bool], None],
    ) -> None:
        is_held_out = _select_held_out_utterances(corpus, held_out_fraction)
        self._training_set = corpus.select(np.flatnonzero(~is_held_out))
        self._held_out_set = corpus.select(np.flatnonzero(is_held_out))
        self._untranscribed = untranscribed
        self._front_end = front_end
        self._lm = lm or train_default_lm(self._training_set.transcripts, corpus.lexicon)
        self._checkpoint_directory = checkpoint_directory
        self._report_stage = report_stage
        self._input_fingerprint = compute_fingerprint(
            [
                [corpus.utterances.frames, corpus.utterances.speaker_ids, is_held_out],
                [untranscribed.frames, untranscribed.speaker_ids],
                repr((corpus.transcripts, corpus.lexicon.entries, corpus.lexicon.phones, corpus.seed)),
                self._lm.stored(),
                repr(to_json(front_end)),
            ]
        )

    def run(self, stages: Sequence[str]) -> tuple[AcousticModel, list[optim.Metrics]]:
        """Runs the stages that no checkpoint covers. Returns the final model and the metrics of every stage."""

        def run_iteration(training_state: TrainingState, iteration: int) -> tuple[TrainingState, optim.Metrics]:
            training_state = self._run_stage(stages[iteration - 1], training_state)
            self._save_checkpoint(stages[:iteration], training_state)
            self._report_stage(training_state.history[-1], False)
            return training_state, training_state.history[-1]

        training_state = self._restore_latest_checkpoint(stages)
        for metrics in training_state.history:
            self._report_stage(metrics, True)
        training_state, _ = optim.run_loop(
            run_iteration,
            training_state,
            description="training",
            unit="stages",
            first_iteration=len(training_state.history) + 1,
            max_iterations=len(stages),
        )
        assert training_state.model is not None
        return training_state.model, training_state.history

    def _run_stage(self, stage: str, training_state: TrainingState) -> TrainingState:
        """Trains one stage, tunes its decoding weights, and appends its metrics."""
        start_time = time.perf_counter()
        metrics: optim.Metrics = {"stage": stage}
        pseudo_labels = training_state.pseudo_labels
        if training_state.model is None:
            model = train_monophones(self._training_set, FeatureNormalizer(self._front_end))
        else:
            if stage == "untranscribed":
                pseudo_labels = self._generate_pseudo_labels(training_state.model)
                metrics["guessed"] = len(pseudo_labels)
            model = REFINEMENT_STAGES[stage](self._extend_training_set(pseudo_labels), training_state.model)
        held_out_set = self._held_out_set
        if held_out_set.transcripts:
            decoder = self._create_decoder(model)
            model, word_error_rate = tune_decoding_weights(decoder, held_out_set.utterances, held_out_set.transcripts)
            metrics["held_out_wer"] = word_error_rate
        metrics["states"] = model.topology.tree.senone_count
        metrics["gaussians"] = int(np.isfinite(model.gmms.log_weights).sum())
        metrics["seconds"] = time.perf_counter() - start_time
        return TrainingState(model, [*training_state.history, metrics], pseudo_labels)

    def _generate_pseudo_labels(self, model: AcousticModel) -> PseudoLabels:
        """Decodes the untranscribed utterances, and keeps those whose best hypothesis dominates its N-best list."""
        lm_scale = model.final_pass_weights.scale
        pseudo_labels = []
        for index, lattice in enumerate(self._create_decoder(model).decode(self._untranscribed)):
            best_hypothesis, *competitors = lattice.nbest(_PSEUDO_LABEL_NBEST_SIZE)
            competitor_odds = sum(
                np.exp((competitor.score - best_hypothesis.score) / lm_scale) for competitor in competitors
            )
            if best_hypothesis.words and 1 / (1 + competitor_odds) >= _MIN_PSEUDO_LABEL_POSTERIOR:
                pseudo_labels.append((index, list(best_hypothesis.words)))
        return pseudo_labels

    def _extend_training_set(self, pseudo_labels: PseudoLabels) -> Corpus:
        corpus = self._training_set
        if not pseudo_labels:
            return corpus
        utterances = corpus.utterances + self._untranscribed.select([index for index, _ in pseudo_labels])
        transcripts = corpus.transcripts + [words for _, words in pseudo_labels]
        return dataclasses.replace(corpus, utterances=utterances, transcripts=transcripts)

    def _create_decoder(self, model: AcousticModel) -> Decoder:
        return Decoder(model, self._training_set.lexicon, self._lm, Beam())

    def _open_checkpoint(self, finished_stages: Sequence[str]) -> Checkpoint | None:
        """Returns the checkpoint after these stages, or None if checkpoints are disabled.

        Its directory name has a fingerprint of the inputs and the stages. Runs can therefore share the parent directory
        and any common prefix of stages, and never resume from other data or settings.
        """
        if self._checkpoint_directory is None:
            return None
        run_identity = [self._input_fingerprint, *finished_stages]
        directory_name = f"{finished_stages[-1]}-{compute_fingerprint(run_identity)[:16]}"
        return Checkpoint(Path(self._checkpoint_directory) / directory_name, run_identity)

    def _save_checkpoint(self, finished_stages: Sequence[str], training_state: TrainingState) -> None:
        checkpoint = self._open_checkpoint(finished_stages)
        if checkpoint is not None and training_state.model is not None:
            description, arrays = serialize_acoustic_model(training_state.model)
            checkpoint.write(
                {"system": description, "history": training_state.history, "guesses": training_state.pseudo_labels},
                arrays,
            )

    def _restore_latest_checkpoint(self, stages: Sequence[str]) -> TrainingState:
        """Returns the state after the longest prefix of `stages` that has a checkpoint, or the initial state."""
        for stage_count in range(len(stages), 0, -1):
            checkpoint = self._open_checkpoint(stages[:stage_count])
            checkpoint_content = None if checkpoint is None else checkpoint.read()
            if checkpoint_content is not None:
                description, arrays = checkpoint_content
                model = deserialize_acoustic_model(description["system"], arrays)
                return TrainingState(model, description["history"], description["guesses"])
        return TrainingState(None, [], [])


def _select_held_out_utterances(corpus: Corpus, fraction: float) -> Bool[np.ndarray, " utterances"]:
    """Selects random speakers with about `fraction` of the frames, or single utterances if the speakers are too few.

    Nothing is selected if that would give too few words to tune on.
    """
    rng = np.random.default_rng(corpus.seed)
    lengths = corpus.utterances.lengths
    word_counts = np.array(list(map(len, corpus.transcripts)))
    target_frame_count = min(fraction * lengths.sum(), _MAX_HELD_OUT_FRAMES)
    _, speaker_indices = np.unique(corpus.utterances.speaker_ids, return_inverse=True)
    for group_indices in (speaker_indices, np.arange(len(lengths))):
        group_order = rng.permutation(group_indices.max() + 1)
        group_frame_counts = np.bincount(group_indices, lengths)[group_order]
        cumulative_frame_counts = np.cumsum(group_frame_counts)
        # A group is selected if at least half of it is within the target, and the total is at most 50% above it.
        is_selected = (cumulative_frame_counts - group_frame_counts / 2 <= target_frame_count) & (
            cumulative_frame_counts <= 1.5 * target_frame_count
        )
        is_held_out = np.isin(group_indices, group_order[is_selected])
        if word_counts[is_held_out].sum() >= _MIN_HELD_OUT_WORDS and not is_held_out.all():
            return is_held_out
    return np.zeros(len(lengths), bool)
