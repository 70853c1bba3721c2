"""Trains the acoustic model of a forced aligner from a flat start, on recordings of any length.

The model has monophones with few Gaussians. Larger mixtures and speaker adaptation do not improve the boundaries, and
they fit a wrong transcript better, which hides it from the score.
"""

import numpy as np

from dscrf_jax.errors import InputError
from dscrf_jax.features import FrontEnd
from dscrf_jax.speech._acoustic_model import AcousticModel
from dscrf_jax.speech._bootstrap import bootstrap_model
from dscrf_jax.speech._corpus import Corpus
from dscrf_jax.speech._features import FeatureNormalizer
from dscrf_jax.speech._segmentation import MAX_UNSEGMENTED_FRAMES, find_segments, select_segments
from dscrf_jax.speech._stages import run_flat_start, run_viterbi_training

_MAX_TRAINING_FRAMES = 180_000
_FLAT_START_FRAMES = 15_000
_FLAT_START_ITERATIONS = 6
_SINGLE_GAUSSIAN_SCHEDULE = (1, 1, 1)
_MIXUP_SCHEDULE = (2, 2, 4, 4)

_MIN_SHORT_RECORDING_FRAMES = 6000  # With fewer, training starts on the long recordings.
_MAX_BOOTSTRAP_RECORDINGS = 2
_BOOTSTRAP_FRAMES = 24_000  # Of each of those recordings.


def train_alignment_model(corpus: Corpus, front_end: FrontEnd | None) -> AcousticModel:
    """Trains a preliminary model, segments the long recordings with it, and trains on both kinds."""
    normalizer = FeatureNormalizer(front_end)
    features = corpus.normalize(normalizer)
    lengths = features.utterances.lengths
    is_short = lengths <= MAX_UNSEGMENTED_FRAMES
    if is_short.all() or lengths[is_short].sum() >= _MIN_SHORT_RECORDING_FRAMES:
        subset = _select_training_utterances(features.select(np.flatnonzero(is_short)))
        model = run_flat_start(subset, normalizer, subset.utterances, _FLAT_START_FRAMES, _FLAT_START_ITERATIONS)
    else:
        long_recordings = features.select(np.flatnonzero(~is_short)[:_MAX_BOOTSTRAP_RECORDINGS])
        model = bootstrap_model(long_recordings, normalizer)
        subset = _segment_for_training(long_recordings, model, _BOOTSTRAP_FRAMES)
    model = run_viterbi_training(subset, model, subset.utterances, _SINGLE_GAUSSIAN_SCHEDULE)
    segments = _segment_for_training(features, model, _MAX_TRAINING_FRAMES // max(1, int(np.sum(~is_short))))
    return run_viterbi_training(segments, model, segments.utterances, _MIXUP_SCHEDULE)


def _segment_for_training(features: Corpus, model: AcousticModel, max_frames: int) -> Corpus:
    """Returns the short recordings, and the segments in the first `max_frames` of each long one."""
    return _select_training_utterances(select_segments(features, find_segments(features, model, max_frames)))


def _select_training_utterances(corpus: Corpus) -> Corpus:
    """Returns the alignable utterances, or a random sample of them if they have over `_MAX_TRAINING_FRAMES`."""
    failure_causes = corpus.find_unalignable_utterances()
    if len(failure_causes) == len(corpus.utterances):
        raise InputError(f"{failure_causes[0]}; no recording can be aligned")
    indices = np.setdiff1d(np.arange(len(corpus.utterances)), list(failure_causes))
    indices = np.random.default_rng(corpus.seed).permutation(indices)
    return corpus.select(np.sort(indices[np.cumsum(corpus.utterances.lengths[indices]) <= _MAX_TRAINING_FRAMES]))
