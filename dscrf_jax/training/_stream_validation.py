"""Holds out the validation data of a spooled corpus, together with all of its duplicates.

Segments with the same hash form a group, and the groups with the lowest hashes are held out. That depends neither on
the chunk boundaries nor on the number of processes.
"""

import dataclasses
import hashlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt64

from dscrf_jax import batching
from dscrf_jax.batching import devices
from dscrf_jax.features import Frames
from dscrf_jax.training._corpus import Corpus
from dscrf_jax.training._spooled_corpus import SpooledCorpus
from dscrf_jax.training._stream_consistency import share_input_errors

_MAX_VALIDATION_TOKENS = 30_000
# These are fractions of the tokens of labeled segments.
_MAX_VALIDATION_FRACTION = 0.05
_MAX_GROUP_FRACTION = 1 / 3


class _GroupTable(NamedTuple):
    """Groups of labeled segments. A hash may be repeated until `_merge_tables` is applied.

    Attributes:
        hashes: The hash of each group.
        token_counts: The total length of its segments.
        lengths: The length of one segment.
    """

    hashes: UInt64[np.ndarray, " groups"]
    token_counts: Int[np.ndarray, " groups"]
    lengths: Int[np.ndarray, " groups"]


class ValidationSplit:
    """Divides the segments of a corpus into training and validation data. The training data keeps every label.

    The methods take chunks of `corpus`, or of a transformed copy with the same sequence lengths.

    Args:
        corpus: The corpus, before any context is added to its frames.
        max_length: The maximum length of a segment.
        seed: Seeds the hash.
        has_lexicon: Whether segments are grouped by their labels, instead of by their features.
    """

    def __init__(self, corpus: SpooledCorpus, max_length: int, seed: int, has_lexicon: bool = False) -> None:
        self._max_length = max_length
        self._seed = seed
        self._position_by_chunk = {chunk_index: position for position, chunk_index in enumerate(corpus.local_indices)}
        table = _GroupTable(np.zeros(0, np.uint64), np.zeros(0, int), np.zeros(0, int))
        max_hash_by_label = np.zeros(len(corpus.prototype.states), np.uint64)
        labeled_token_count = 0
        with share_input_errors(corpus.mesh):
            self._segment_hashes = batching.Spool(corpus.local_chunks.directory)
            for _, chunk in corpus.iterate_local_chunks():
                segments = chunk.split_long_sequences(max_length)
                lengths = segments.frames.lengths
                hashes = _hash_segments(segments, seed, has_lexicon)
                self._segment_hashes.append(hashes)
                is_labeled = _find_labeled_segments(segments)
                table = _merge_tables(
                    [table, _GroupTable(hashes[is_labeled], lengths[is_labeled], lengths[is_labeled])]
                )
                labeled_token_count += int(lengths[is_labeled].sum())
                is_supervised = segments.find_supervised_frames()
                frame_labels = segments.labels if segments.labels.ndim == 1 else segments.labels.argmax(1)
                np.maximum.at(max_hash_by_label, frame_labels[is_supervised], np.repeat(hashes, lengths)[is_supervised])

        summaries = devices.exchange_values((table, max_hash_by_label, labeled_token_count), corpus.mesh)
        tables, max_hashes, token_counts = zip(*summaries, strict=True)
        held_out_groups = _select_groups(_merge_tables(tables), np.max(max_hashes, 0), sum(token_counts))
        self._held_out_hashes = held_out_groups.hashes
        self._validation_probability = _MAX_VALIDATION_TOKENS / max(1, held_out_groups.token_counts.sum())

    def select_training_data(self, chunk_index: int, chunk: Corpus) -> Corpus:
        """Returns the segments that are not held out. A chunk cannot be empty, so it may keep one with weight 0."""
        segments = chunk.split_long_sequences(self._max_length)
        is_held_out = self._find_held_out_segments(chunk_index)
        if not is_held_out.all():
            return segments.select_sequences(~is_held_out)
        first_segment = segments.select_sequences(np.arange(len(is_held_out)) == 0)
        frames = dataclasses.replace(first_segment.frames, weights=np.zeros(len(first_segment.labels)))
        return dataclasses.replace(first_segment, frames=frames)

    def select_validation_data(self, chunk_index: int, chunk: Corpus) -> Corpus:
        """Returns the labeled segments that are held out, or a random subset if duplicates make them too many."""
        segments = chunk.split_long_sequences(self._max_length)
        is_candidate = self._find_held_out_segments(chunk_index) & _find_labeled_segments(segments)
        draws = np.random.default_rng([self._seed, chunk_index, 1]).random(len(is_candidate))
        return segments.select_sequences(is_candidate & (draws < self._validation_probability))

    def _find_held_out_segments(self, chunk_index: int) -> Bool[np.ndarray, " segments"]:
        hashes = self._segment_hashes[self._position_by_chunk[chunk_index]]
        return np.isin(hashes, self._held_out_hashes)


def _find_labeled_segments(segments: Corpus) -> Bool[np.ndarray, " segments"]:
    segment_starts = batching.segment_offsets(segments.frames.lengths)[:-1]
    return np.logical_or.reduceat(segments.find_supervised_frames(), segment_starts)


def _merge_tables(tables: Sequence[_GroupTable]) -> _GroupTable:
    """Returns the groups with the lowest hashes, in ascending order. They suffice even if each has one token."""
    table = _GroupTable._make(map(np.concatenate, zip(*tables, strict=True)))
    hashes, first_rows, group_by_row = np.unique(table.hashes, return_index=True, return_inverse=True)
    token_counts = np.bincount(group_by_row, table.token_counts).astype(int)
    columns = (hashes, token_counts, table.lengths[first_rows])
    return _GroupTable._make(column[:_MAX_VALIDATION_TOKENS] for column in columns)


def _select_groups(
    table: _GroupTable, reserved_hashes: UInt64[np.ndarray, " labels"], labeled_token_count: int
) -> _GroupTable:
    """Takes groups until they reach the maximum fraction, or the maximum size without counting duplicates."""
    is_eligible = ~np.isin(table.hashes, reserved_hashes)
    is_eligible &= table.token_counts <= _MAX_GROUP_FRACTION * labeled_token_count
    table = _GroupTable._make(column[is_eligible] for column in table)
    is_selected = np.cumsum(table.token_counts) - table.token_counts < _MAX_VALIDATION_FRACTION * labeled_token_count
    is_selected &= np.cumsum(table.lengths) <= _MAX_VALIDATION_TOKENS
    return _GroupTable._make(column[is_selected] for column in table)


def _hash_segments(segments: Corpus, seed: int, has_lexicon: bool) -> UInt64[np.ndarray, " segments"]:
    frames = segments.frames
    frame_arrays = [segments.labels] if has_lexicon else []
    if frames.dense is not None and not has_lexicon:
        frame_arrays.append(frames.dense.astype(np.float32, copy=False))
    if frames.ids is not None and not has_lexicon:
        frame_arrays.append(_hash_sparse_features(frames, len(segments.pipeline.attributes)))
    salt = seed.to_bytes(8)
    digests = [
        hashlib.sha256(b"".join([salt, *(array[start:stop].tobytes() for array in frame_arrays)])).digest()[:8]
        for start, stop in itertools.pairwise(batching.segment_offsets(frames.lengths).tolist())
    ]
    return np.frombuffer(b"".join(digests), np.uint64)


def _hash_sparse_features(frames: Frames, attribute_count: int) -> UInt64[np.ndarray, " frames"]:
    """Sums a hash of each attribute and its value, so that the slot layout of a chunk does not matter."""
    hash_by_id = np.random.default_rng(0).integers(2**64, size=attribute_count + 1, dtype=np.uint64)
    hash_by_id[-1] = 0  # An empty slot.

    def hash_entries(ids: np.ndarray | None, values: np.ndarray | None) -> np.ndarray:
        return hash_by_id[ids] * np.asarray(1 if values is None else values, np.float32).view(np.uint32)

    frame_hashes = hash_entries(frames.ids, frames.values).sum(1)
    if frames.overflow is not None:
        np.add.at(frame_hashes, frames.overflow.frames, hash_entries(frames.overflow.ids, frames.overflow.values))
    return frame_hashes
