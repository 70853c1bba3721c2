"""Chooses how much context the `deep` preset reads.

Training a stack per candidate would cost a compilation each. The candidates are therefore ranked by the held-out error
of a proxy: ridge regression of the labels on a sample of frames, with one layer of random rectified features.
"""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from dscrf_jax import batching
from dscrf_jax.features import Frames
from dscrf_jax.model import SCALE_RATIO
from dscrf_jax.training._corpus import Corpus
from dscrf_jax.training._validation_split import GroupIndices, iterate_held_out_segments

type _Matrix = Float[np.ndarray, "_ _"]

_WINDOWS = (1, 2, 4, 8)
_SCALE_COUNTS = (2, 3, 4, 5)
# A wider context must lower the proxy's error by these fractions.
_MIN_WINDOW_GAIN = 0.005
_MIN_SCALE_GAIN = 0.02
_MAX_PROXY_DIM = 32
_MAX_ATTRIBUTE_VECTORS = 65_536
_RANDOM_FEATURE_COUNT = 384
_RELATIVE_PENALTIES = (0.003, 0.03, 0.3, 3.0)
_MAX_SAMPLE_FRAMES = 8000
_VALIDATION_FRACTION = 0.3
_MAX_SEGMENT_LENGTH = 8192
_MAX_CONTEXT_FRAMES = 200_000
_MAX_CONTEXT_VALUES = 2**25


class Context(NamedTuple):
    """The context that the proxy found useful.

    Attributes:
        window: The number of frames on each side.
        scales: The number of time scales, as in `LayerSpec`.
    """

    window: int = 0
    scales: int = 0


class _FrameSample(NamedTuple):
    """Random frames of a corpus, with what is needed to read their context."""

    features: _Matrix
    cumulative_moments: Float[np.ndarray, "frames_and_one 2 dim"]
    indices: Int[np.ndarray, " sample"]
    sequence_starts: Int[np.ndarray, " sample"]
    sequence_stops: Int[np.ndarray, " sample"]
    targets: Float[np.ndarray, "sample labels"]


def search_context(corpus: Corpus, groups: GroupIndices, seed: int) -> Context:
    """Widens the window, and then adds time scales, as far as that lowers the proxy's held-out error.

    Args:
        corpus: The training data.
        groups: The group of each sequence, which is held out as a whole.
        seed: Seeds the split, the sample and the random features.

    Returns:
        The context.
    """
    rng = np.random.default_rng(seed)
    segment_length = int(np.clip(len(corpus.labels) // 10, 1, _MAX_SEGMENT_LENGTH))
    is_held_out = next(iterate_held_out_segments(corpus, groups, segment_length, _VALIDATION_FRACTION, seed))
    segments = corpus.split_long_sequences(segment_length)
    train_part, validation_part = (_limit_size(rng, segments, mask) for mask in (~is_held_out, is_held_out))
    embed_frames = _fit_embedding(rng, train_part)
    samples = [_sample_frames(rng, part, embed_frames(part.frames)) for part in (train_part, validation_part)]
    if not all(len(sample.indices) for sample in samples):
        return Context()

    @functools.cache
    def compute_error(window: int, scale_count: int) -> float:
        train_features, validation_features = (_gather_context(sample, window, scale_count) for sample in samples)
        return _compute_proxy_error(train_features, samples[0].targets, validation_features, samples[1].targets, seed)

    typical_length = np.median(np.repeat(train_part.frames.lengths, train_part.frames.lengths))
    window = _choose_smallest_sufficient(lambda window: compute_error(window, 0), _WINDOWS, _MIN_WINDOW_GAIN)
    scale_counts = [count for count in _SCALE_COUNTS if 2 * SCALE_RATIO**count <= typical_length]
    scale_count = _choose_smallest_sufficient(lambda count: compute_error(window, count), scale_counts, _MIN_SCALE_GAIN)
    if scale_count > _SCALE_COUNTS[0]:  # Long scales make a wide window redundant.
        window = _choose_smallest_sufficient(
            lambda window: compute_error(window, scale_count), _WINDOWS, _MIN_WINDOW_GAIN
        )
    return Context(window, scale_count)


def _choose_smallest_sufficient(compute_error: Callable[[int], float], sizes: Iterable[int], min_gain: float) -> int:
    """Tries ascending sizes after 0. Each replaces the best one only if it is better by `min_gain`."""
    best_size = 0
    for size in sizes:
        if compute_error(size) < (1 - min_gain) * compute_error(best_size):
            best_size = size
    return best_size


def _limit_size(rng: np.random.Generator, corpus: Corpus, sequence_mask: np.ndarray) -> Corpus:
    """Selects the masked sequences, or a random subset if they have too many frames."""
    dense_dim = 1 if corpus.frames.dense is None else corpus.frames.dense.shape[1]
    max_frames = int(np.clip(_MAX_CONTEXT_VALUES / max(dense_dim, 1), _MAX_SEGMENT_LENGTH, _MAX_CONTEXT_FRAMES))
    indices = rng.permutation(np.flatnonzero(sequence_mask))
    indices = indices[np.cumsum(corpus.frames.lengths[indices]) <= max_frames]
    return corpus.select_sequences(np.isin(np.arange(len(sequence_mask)), indices))


def _fit_embedding(rng: np.random.Generator, corpus: Corpus) -> Callable[[Frames], _Matrix]:
    """Returns a map from frames to at most 32 principal components of their features, with a mean variance of 1."""
    import scipy.sparse
    from sklearn.utils.extmath import randomized_svd

    # Random vectors of the attributes keep their inner products. A larger vocabulary reuses them.
    attribute_count = 0 if corpus.frames.ids is None else min(len(corpus.pipeline.attributes), _MAX_ATTRIBUTE_VECTORS)
    attribute_vectors = rng.standard_normal((attribute_count, 4 * _MAX_PROXY_DIM), np.float32)
    attribute_vectors /= np.sqrt(4 * _MAX_PROXY_DIM)

    def concatenate_features(frames: Frames) -> _Matrix:
        blocks = [] if frames.dense is None else [frames.dense]
        if frames.ids is not None:
            rows, slots = np.nonzero(frames.ids >= 0)
            values = np.ones(len(rows), np.float32) if frames.values is None else frames.values[rows, slots]
            shape = (len(frames.ids), len(attribute_vectors))
            blocks.append(
                scipy.sparse.csr_array((values, (rows, frames.ids[rows, slots] % attribute_count)), shape)
                @ attribute_vectors
            )
        return np.hstack(blocks, dtype=np.float32)

    features = concatenate_features(corpus.frames)
    features = features[rng.permutation(len(features))[:_MAX_SAMPLE_FRAMES]]
    mean = features.mean(0)
    _, singular_values, axes = randomized_svd(features - mean, _MAX_PROXY_DIM, random_state=0)
    axes = axes[singular_values >= 1e-3 * singular_values[0]]
    scale = np.sqrt(np.square(singular_values).sum() / len(features) / len(axes)) or 1.0
    return lambda frames: (concatenate_features(frames) - mean) @ (axes.T / np.float32(scale))


def _sample_frames(rng: np.random.Generator, corpus: Corpus, features: _Matrix) -> _FrameSample:
    """Draws frames that have a label and a positive weight."""
    indices = rng.permutation(np.flatnonzero(corpus.find_supervised_frames()))[:_MAX_SAMPLE_FRAMES]
    labels = corpus.labels[indices]
    targets = (
        labels[:, None] == np.arange(len(corpus.states)) if labels.ndim == 1 else labels / labels.sum(1, keepdims=True)
    )
    offsets = batching.segment_offsets(corpus.frames.lengths)
    sequence_indices = np.searchsorted(offsets, indices, side="right") - 1
    moments = np.stack([features, np.square(features)], 1)
    cumulative_moments = np.cumulative_sum(moments, axis=0, dtype=float, include_initial=True)
    starts, stops = offsets[sequence_indices], offsets[sequence_indices + 1]
    return _FrameSample(features, cumulative_moments, indices, starts, stops, targets.astype(np.float32))


def _gather_context(sample: _FrameSample, window: int, scale_count: int) -> _Matrix:
    """Returns the window, and the means and standard deviations at each scale, of the sampled frames alone."""

    def clip_to_sequence(offset: int, margin: int = 0) -> Int[np.ndarray, " sample"]:
        return np.clip(sample.indices + offset, sample.sequence_starts, sample.sequence_stops - margin)

    blocks = []
    for offset in range(-window, window + 1):
        neighbors = clip_to_sequence(offset, margin=1)
        blocks.append(sample.features[neighbors] * (neighbors == sample.indices + offset)[:, None])
    for width in (SCALE_RATIO**scale for scale in range(1, scale_count + 1)):
        for starts, stops in ((clip_to_sequence(-width), sample.indices), map(clip_to_sequence, (1, width + 1))):
            sums = sample.cumulative_moments[stops] - sample.cumulative_moments[starts]
            means, mean_squares = np.unstack(sums / np.maximum(stops - starts, 1)[:, None, None], axis=1)
            blocks += [means, np.sqrt(np.maximum(mean_squares - np.square(means), 0))]
    return np.hstack(blocks, dtype=np.float32)


def _compute_proxy_error(
    train_features: _Matrix,
    train_targets: _Matrix,
    validation_features: _Matrix,
    validation_targets: _Matrix,
    seed: int,
) -> float:
    """Returns the held-out squared error of the proxy, at the best of a few penalties."""
    rng = np.random.default_rng(seed)
    width = train_features.shape[1]
    projection = rng.standard_normal((width, _RANDOM_FEATURE_COUNT), np.float32) / np.float32(np.sqrt(width))
    thresholds = rng.standard_normal(_RANDOM_FEATURE_COUNT, np.float32) / 2
    train_design, validation_design = (
        np.hstack([features, np.maximum(features @ projection, thresholds)])
        for features in (train_features, validation_features)
    )
    design_mean, target_mean = train_design.mean(0), train_targets.mean(0)
    train_design -= design_mean
    validation_design -= design_mean
    gram_matrix = (train_design.T @ train_design).astype(float)
    correlations = train_design.T @ (train_targets - target_mean)
    errors = []
    for relative_penalty in _RELATIVE_PENALTIES:
        penalty = relative_penalty * _MAX_SAMPLE_FRAMES * np.eye(len(gram_matrix))
        weights = np.linalg.solve(gram_matrix + penalty, correlations).astype(np.float32)
        errors.append(float(np.square(validation_design @ weights + target_mean - validation_targets).sum()))
    return min(errors)
