"""Sets aside the validation data of a tagger, without splitting a group."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Int

from dscrf_jax import batching
from dscrf_jax.training._corpus import Corpus

type GroupIndices = Int[np.ndarray, " sequences"]
type SegmentMask = Bool[np.ndarray, " segments"]

_MAX_VALIDATION_TOKENS = 12_000
_MAX_HELD_OUT_FRACTION = 1 / 3
# A tenth of the data is enough for validation if the data has this many tokens and groups.
_MIN_LARGE_TOKENS = 40_000
_MIN_LARGE_GROUPS = 200
# Otherwise a fifth is held out, and then another unless the first has this many tokens and groups.
_SUFFICIENT_TOKENS = 6000
_SUFFICIENT_GROUPS = 5
_MIN_LEXICON_LABEL_CHANGES = 2
_MIN_LEXICON_SIZE = 10


def select_validation_folds(corpus: Corpus, groups: GroupIndices, max_length: int, seed: int) -> list[SegmentMask]:
    """Returns one or two disjoint masks of the segments of `corpus.split_long_sequences(max_length)`.

    A few tokens, or a few speakers, give a poor estimate of the accuracy, and so a poor calibration.
    """
    segment_sizes, group_by_segment = _measure_segments(corpus, groups, max_length)
    is_large = segment_sizes.sum() >= _MIN_LARGE_TOKENS and group_by_segment.max() + 1 >= _MIN_LARGE_GROUPS
    folds = iterate_held_out_segments(corpus, groups, max_length, 0.1 if is_large else 0.2, seed)
    first_fold = next(folds)
    group_count = len(np.unique(group_by_segment[first_fold]))
    is_sufficient = segment_sizes[first_fold].sum() >= _SUFFICIENT_TOKENS and group_count >= _SUFFICIENT_GROUPS
    return [first_fold] if is_large or is_sufficient else [first_fold, *itertools.islice(folds, 1)]


def iterate_held_out_segments(
    corpus: Corpus, groups: GroupIndices, max_length: int, fraction: float, seed: int
) -> Iterator[SegmentMask]:
    """Yields at least one mask of whole groups with that fraction of the labeled tokens, or 12,000 if that is fewer.

    The masks are disjoint, and have at most a third of the tokens. If the groups are too large for that, the smallest
    sufficient one is held out. A group is never held out if training would then lack most of its labels. If that leaves
    no group, as with a single sequence, the last segments of each label are held out.
    """
    import scipy.sparse

    segment_sizes, group_by_segment = _measure_segments(corpus, groups, max_length)
    segment_lengths, _ = batching.split_lengths(corpus.frames.lengths, max_length)
    frame_labels = corpus.labels if corpus.labels.ndim == 1 else corpus.labels.argmax(1)
    frame_segments = np.repeat(np.arange(len(segment_lengths)), segment_lengths)
    frame_counts = corpus.find_supervised_frames().astype(int)
    segment_label_counts = scipy.sparse.csr_array((frame_counts, (frame_segments, frame_labels)))
    group_label_counts = scipy.sparse.csr_array((frame_counts, (group_by_segment[frame_segments], frame_labels)))
    group_sizes = group_label_counts.sum(1)
    label_counts = group_label_counts.sum(0)
    target_size = min(fraction * group_sizes.sum(), _MAX_VALIDATION_TOKENS)

    def fill_fold(candidate_groups: np.ndarray, max_size: float) -> list[int]:
        held_out_groups: list[int] = []
        training_counts = label_counts
        for group in candidate_groups.tolist():
            held_out_size = label_counts.sum() - training_counts.sum()
            if held_out_size >= target_size:
                break
            if 0 < group_sizes[group] <= max_size - held_out_size:
                counts = group_label_counts[[group]].toarray()[0]
                if 2 * counts[counts == training_counts].sum() <= group_sizes[group]:
                    held_out_groups.append(group)
                    training_counts = training_counts - counts
        return held_out_groups if 2 * group_sizes[held_out_groups].sum() >= target_size else []

    remaining_groups = np.random.default_rng(seed).permutation(len(group_sizes))
    while held_out_groups := fill_fold(remaining_groups, _MAX_HELD_OUT_FRACTION * group_sizes.sum()):
        remaining_groups = remaining_groups[~np.isin(remaining_groups, held_out_groups)]
        yield np.isin(group_by_segment, held_out_groups)
    if len(remaining_groups) < len(group_sizes):
        return
    if held_out_groups := fill_fold(np.argsort(group_sizes, kind="stable"), 2 / 3 * group_sizes.sum()):
        yield np.isin(group_by_segment, held_out_groups)
    else:
        yield _select_last_segments(segment_label_counts.argmax(1), segment_sizes, target_size / group_sizes.sum())


def _measure_segments(
    corpus: Corpus, groups: GroupIndices, max_length: int
) -> tuple[Int[np.ndarray, " segments"], Int[np.ndarray, " segments"]]:
    """Returns the number of labeled tokens of each segment, and its group, numbered from 0."""
    segment_lengths, sequence_by_segment = batching.split_lengths(corpus.frames.lengths, max_length)
    segment_starts = batching.segment_offsets(segment_lengths)[:-1]
    segment_sizes = np.add.reduceat(corpus.find_supervised_frames(), segment_starts, dtype=int)
    return segment_sizes, np.unique(groups[sequence_by_segment], return_inverse=True)[1]


def _select_last_segments(
    majority_labels: Int[np.ndarray, " segments"], segment_sizes: Int[np.ndarray, " segments"], fraction: float
) -> SegmentMask:
    """Holds out about that fraction of the segments of each majority label, from the end, but not all of them."""
    is_held_out = np.zeros(len(segment_sizes), bool)
    for label in np.unique(majority_labels):
        segments = np.flatnonzero((majority_labels == label) & (segment_sizes > 0))
        is_held_out[segments[max(1, int((1 - fraction) * len(segments))) :]] = True
    if not is_held_out.any():
        is_held_out[np.flatnonzero(segment_sizes)[-1]] = True
    return is_held_out


def index_duplicates(corpus: Corpus) -> GroupIndices:
    """Returns, for each sequence, the index of the first one with the same features."""
    frames = corpus.frames
    feature_arrays = [array for array in (frames.dense, frames.ids, frames.values) if array is not None]
    return _index_identical_sequences(feature_arrays, frames.lengths)


def index_lexicon_entries(corpus: Corpus) -> GroupIndices | None:
    """Returns, for each sequence, the index of the first one with the same labels.

    The result is None unless the label sequences form a lexicon, as when a few words are written many times: most
    frames are in one of at least ten label sequences that occur repeatedly, and whose label changes at least twice.
    A Markov chain with the same label transitions must not repeat its sequences as often by chance.
    """
    lengths = corpus.frames.lengths
    entry_indices = _index_identical_sequences([corpus.labels], lengths)
    labels = corpus.labels.reshape(len(corpus.labels), -1)
    is_change = (labels != np.roll(labels, 1, 0)).any(1) & (batching.segment_positions(lengths) > 0)
    change_counts = np.bincount(np.repeat(np.arange(len(lengths)), lengths), is_change, len(lengths))
    is_entry = (np.bincount(entry_indices)[entry_indices] > 1) & (change_counts >= _MIN_LEXICON_LABEL_CHANGES)
    entry_count = len(np.unique(entry_indices[is_entry]))
    has_lexicon = 2 * lengths[is_entry].sum() > lengths.sum() and entry_count >= _MIN_LEXICON_SIZE
    if not has_lexicon:
        return None
    sequence_entropy = lengths[is_entry].mean() * _compute_transition_entropy(corpus)
    return entry_indices if sequence_entropy > np.log(len(lengths)) + 1 else None


def _compute_transition_entropy(corpus: Corpus) -> float:
    """Returns the entropy of a label given the previous one, in nats."""
    from scipy.stats import entropy

    labels = corpus.labels if corpus.labels.ndim == 1 else corpus.labels.argmax(1)
    previous_labels = np.where(batching.segment_positions(corpus.frames.lengths) > 0, np.roll(labels, 1) + 1, 0)
    _, pair_counts = np.unique(previous_labels * len(corpus.states) + labels, return_counts=True)
    return float(entropy(pair_counts) - entropy(np.bincount(previous_labels)))


def _index_identical_sequences(
    frame_arrays: Sequence[np.ndarray], lengths: Int[np.ndarray, " sequences"]
) -> GroupIndices:
    first_index_by_digest: dict[bytes, int] = {}
    first_indices = []
    for index, (start, stop) in enumerate(itertools.pairwise(batching.segment_offsets(lengths).tolist())):
        digest = hashlib.sha256(b"".join(array[start:stop].tobytes() for array in frame_arrays)).digest()
        first_indices.append(first_index_by_digest.setdefault(digest, index))
    return np.array(first_indices)
