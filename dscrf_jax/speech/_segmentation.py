"""Splits a long recording and its transcript into short segments, so that aligning it takes linear time.

A window of the audio is aligned with the next words of the transcript, and may end at any of them. The window is cut at
a pause well before its end, where the path no longer depends on that free end, and the next window starts at the cut.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dscrf_jax import progress
from dscrf_jax.speech._acoustic_model import AcousticModel, create_gmm_scorer
from dscrf_jax.speech._alignment import AcousticScores, build_transcript_graph, find_viterbi_paths
from dscrf_jax.speech._corpus import Corpus
from dscrf_jax.speech._lexicon import SILENCE_STATES, Lexicon
from dscrf_jax.speech._timings import find_runs
from dscrf_jax.speech._utterances import FrameMatrix, Utterances

MAX_UNSEGMENTED_FRAMES = 4096

_WINDOW_FRAMES = 2048
_WINDOW_NODES = 2048
_MAX_FINAL_SEGMENT_FRAMES = 8192
# In a window, silence scores at most this much less than the best senone, so it can absorb untranscribed speech.
_FILLER_PENALTY = 6.0


class Segment(NamedTuple):
    """A part of a recording, as slices of its frames and of its transcript."""

    recording_index: int
    frame_slice: slice
    word_slice: slice


class _Cut(NamedTuple):
    frame_index: int
    word_index: int


def find_segments(features: Corpus, model: AcousticModel, max_frames: int | None = None) -> list[Segment]:
    """Splits each recording of over `MAX_UNSEGMENTED_FRAMES`. Any other is one segment.

    Args:
        features: The recordings, normalized for `model`.
        model: Aligns the windows, without speaker adaptation.
        max_frames: If it is given, only the segments in about this many initial frames of a recording are returned.
    """
    segments = []
    for index, (frames, words) in enumerate(zip(features.utterances.frames, features.transcripts, strict=True)):
        cuts = [_Cut(0, 0), _Cut(len(frames), len(words))]
        if len(frames) > MAX_UNSEGMENTED_FRAMES:
            cuts = _find_cuts(frames, words, features.lexicon, model, max_frames or len(frames))
        segments += [
            Segment(index, slice(start.frame_index, stop.frame_index), slice(start.word_index, stop.word_index))
            for start, stop in itertools.pairwise(cuts)
        ]
    return segments


def select_segments(corpus: Corpus, segments: Sequence[Segment]) -> Corpus:
    """Returns a corpus with one utterance per segment."""
    utterances = Utterances(
        [corpus.utterances.frames[segment.recording_index][segment.frame_slice] for segment in segments],
        corpus.utterances.speaker_ids[[segment.recording_index for segment in segments]],
    )
    transcripts = [corpus.transcripts[segment.recording_index][segment.word_slice] for segment in segments]
    return Corpus(utterances, transcripts, corpus.lexicon, corpus.seed)


def _find_cuts(
    frames: FrameMatrix, words: list[str], lexicon: Lexicon, model: AcousticModel, max_frames: int
) -> list[_Cut]:
    """Returns the bounds of the segments of one recording."""
    node_counts = [sum(map(len, lexicon.get_pronunciation_states(word))) + len(SILENCE_STATES) for word in words]
    node_offsets = np.cumsum([len(SILENCE_STATES), *node_counts])
    cuts = [_Cut(0, 0)]
    with progress.create_bar("segmenting", "frames", min(len(frames), max_frames)) as progress_bar:
        while len(frames) - cuts[-1].frame_index > _WINDOW_FRAMES:
            frame_index, word_index = cuts[-1]
            if frame_index >= max_frames:
                return cuts
            max_node_offset = node_offsets[word_index] - len(SILENCE_STATES) + _WINDOW_NODES
            word_stop = max(word_index + 1, int(np.searchsorted(node_offsets, max_node_offset, "right")) - 1)
            window_frames = frames[frame_index : frame_index + _WINDOW_FRAMES]
            cut = _cut_window(window_frames, words[word_index:word_stop], lexicon, model)
            cuts.append(_Cut(frame_index + cut.frame_index, word_index + cut.word_index))
            progress_bar.update(cut.frame_index)
    # If the transcript continues after the audio, the last segment is extended until its words fit.
    while (
        len(cuts) > 1
        and len(frames) - cuts[-1].frame_index < lexicon.count_min_frames(words[cuts[-1].word_index :])
        and len(frames) - cuts[-2].frame_index <= _MAX_FINAL_SEGMENT_FRAMES
    ):
        cuts.pop()
    return [*cuts, _Cut(len(frames), len(words))]


def _cut_window(frames: FrameMatrix, words: list[str], lexicon: Lexicon, model: AcousticModel) -> _Cut:
    """Returns a cut in the middle half of a window: in the longest pause, or else at the last word boundary."""
    graph = build_transcript_graph(words, lexicon).open_end()
    window = Utterances([frames], np.zeros(1, int))
    score_window = create_gmm_scorer(model.speaker_independent_gmms or model.gmms, window)

    def score_with_filler(indices: Sequence[int]) -> list[AcousticScores]:
        [scores] = score_window(indices)
        is_silence = np.arange(scores.shape[1]) < len(SILENCE_STATES)
        filler_scores = scores.max(1, keepdims=True) - _FILLER_PENALTY
        return [np.where(is_silence, np.maximum(scores, filler_scores), scores)]

    [path] = find_viterbi_paths([graph], window.lengths, score_with_filler, model.topology)
    min_frame_index = len(frames) // 4
    max_frame_index = 3 * len(frames) // 4
    word_positions = graph.word_positions[path.nodes]
    candidates = [(-1, max_frame_index)]  # Pairs of a pause's length and a frame. This one is inside a word.
    for start, stop in find_runs(word_positions):
        is_pause = word_positions[start] < 0
        frame_index = min((start + stop) // 2, max_frame_index) if is_pause else start
        if start <= max_frame_index and frame_index >= min_frame_index:
            candidates.append((stop - start if is_pause else 0, frame_index))
    _, frame_index = max(candidates)
    return _Cut(frame_index, int(word_positions[:frame_index].max()) + 1)
