"""Aligns recordings of any length, and scores how well each transcript matches its audio."""

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from dscrf_jax.features import Timeline
from dscrf_jax.generative import Mixtures
from dscrf_jax.speech._acoustic_model import AcousticModel, create_gmm_scorer
from dscrf_jax.speech._alignment import StatePath, split_into_chunks
from dscrf_jax.speech._corpus import Corpus
from dscrf_jax.speech._lexicon import SILENCE_STATES
from dscrf_jax.speech._segmentation import find_segments, select_segments
from dscrf_jax.speech._timings import Alignment, convert_paths_to_alignment, restore_alignment_times
from dscrf_jax.speech._utterances import FRAMES_PER_SECOND, Utterances

_SCORE_WINDOW_FRAMES = 300


class ScoredAlignment(NamedTuple):
    """The result of `ForcedAligner.align` for one recording.

    Attributes:
        alignment: The times of the words and the phones.
        score: The log-likelihood of the aligned states minus that of each frame's best state, per frame of speech. It
            is at most 0, and a wrong transcript has a lower score than the correct ones under the same model.
        worst_score: The same for the 3 seconds of speech that score lowest, which exposes an error in a long recording.
        worst_time: The start of those 3 seconds in the recording.
        guessed_pronunciations: The phones that were used for each word that the lexicon lacks.
    """

    alignment: Alignment
    score: float
    worst_score: float
    worst_time: float
    guessed_pronunciations: dict[str, list[str]]


class _FrameScores(NamedTuple):
    log_ratios: Float[np.ndarray, " time"]
    is_speech: Bool[np.ndarray, " time"]


def align_corpus(
    corpus: Corpus, model: AcousticModel, timelines: list[Timeline | None], guesses: dict[str, list[str]]
) -> list[ScoredAlignment | str]:
    """Returns for each recording its alignment, or the cause for which it has none."""
    features = corpus.normalize(model.normalizer)
    segments = find_segments(features, model)
    segment_corpus = select_segments(features, segments)
    failure_causes = segment_corpus.find_unalignable_utterances()
    alignable_indices = [index for index in range(len(segments)) if index not in failure_causes]
    adapted_features, path_list = model.adapt_and_align(
        segment_corpus.utterances.select(alignable_indices),
        [segment_corpus.graphs[index] for index in alignable_indices],
    )
    paths = dict(zip(alignable_indices, path_list, strict=True))
    frame_scores = dict(zip(alignable_indices, _score_frames(adapted_features, path_list, model.gmms), strict=True))

    results: list[ScoredAlignment | str] = []
    for recording_index, group in itertools.groupby(
        range(len(segments)), lambda index: segments[index].recording_index
    ):
        indices = list(group)
        timeline = timelines[recording_index]
        failed_index = next((index for index in indices if index in failure_causes), None)
        if failed_index is not None:
            start_time = _convert_frame_to_seconds(segments[failed_index].frame_slice.start, timeline)
            prefix = f"from {start_time:.0f} s on, " if len(indices) > 1 else ""
            results.append(prefix + failure_causes[failed_index])
            continue
        words = corpus.transcripts[recording_index]
        graphs = [segment_corpus.graphs[index] for index in indices]
        alignment = convert_paths_to_alignment(words, graphs, [paths[index] for index in indices], corpus.lexicon)
        log_ratios, is_speech = map(np.concatenate, zip(*(frame_scores[index] for index in indices), strict=True))
        score, worst_score, worst_frame_index = _summarize_scores(log_ratios, is_speech)
        results.append(
            ScoredAlignment(
                alignment=restore_alignment_times(alignment, timeline),
                score=score,
                worst_score=worst_score,
                worst_time=_convert_frame_to_seconds(worst_frame_index, timeline),
                guessed_pronunciations={word: guesses[word] for word in words if word in guesses},
            )
        )
    return results


def _score_frames(features: Utterances, paths: list[StatePath], gmms: Mixtures) -> list[_FrameScores]:
    """Compares the aligned senone of each frame with the best one. A frame is speech unless both are silence."""
    scorer = create_gmm_scorer(gmms, features)
    frame_scores = []
    for indices in split_into_chunks(np.arange(len(features)), features.lengths):
        for index, scores in zip(indices, scorer(indices), strict=True):
            senones = paths[index].senones
            log_ratios = scores[np.arange(len(senones)), senones] - scores.max(1)
            frame_scores.append(_FrameScores(log_ratios, np.maximum(senones, scores.argmax(1)) >= len(SILENCE_STATES)))
    return frame_scores


def _summarize_scores(
    log_ratios: Float[np.ndarray, " time"], is_speech: Bool[np.ndarray, " time"]
) -> tuple[float, float, int]:
    """Returns the mean over the speech frames, the lowest mean of a window of them, and that window's first frame."""
    speech_indices = np.flatnonzero(is_speech)
    if not len(speech_indices):
        return 0.0, 0.0, 0
    speech_scores = log_ratios[speech_indices].astype(float)
    window_size = min(_SCORE_WINDOW_FRAMES, len(speech_scores))
    window_means = np.convolve(speech_scores, np.full(window_size, 1 / window_size), "valid")
    return float(speech_scores.mean()), float(window_means.min()), int(speech_indices[window_means.argmin()])


def _convert_frame_to_seconds(frame_index: int, timeline: Timeline | None) -> float:
    compact_time = frame_index / FRAMES_PER_SECOND
    return compact_time if timeline is None else round(float(timeline.restore_starts(compact_time)), 2)
