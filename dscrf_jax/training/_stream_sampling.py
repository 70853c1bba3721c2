"""Random samples of a spooled corpus, and its shuffled order for joint training.

Every draw depends only on the seed and on a chunk's index, so it is the same for any number of processes.
"""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from dscrf_jax import batching
from dscrf_jax.batching import devices
from dscrf_jax.errors import InputError
from dscrf_jax.model import Inputs
from dscrf_jax.training._corpus import Corpus
from dscrf_jax.training._finetune import BlockStream
from dscrf_jax.training._hidden_attributes import drop_context_features
from dscrf_jax.training._spooled_corpus import SpooledCorpus

_MAX_SAMPLE_SEGMENT_LENGTH = 4096  # The context search needs twice the longest time scale.

# A block is a random set of slices, each from one chunk, so that it represents even a sorted corpus.
_TOKENS_PER_SLICE = 2048
_SLICES_PER_BLOCK = 48
_BLOCKS_PER_EPOCH = 10  # Validation and checkpoints follow each epoch.


class _SegmentIndex(NamedTuple):
    """The segments of a chunk that have a labeled token.

    Attributes:
        segments: Their indices.
        token_count: Their total length.
        segment_by_label: For each label that the chunk has, the first segment that has it.
    """

    segments: Int[np.ndarray, " labeled_segments"]
    token_count: int
    segment_by_label: dict[int, int]


def draw_sample(corpus: SpooledCorpus, token_count: int, seed: int) -> Corpus:
    """Loads labeled segments from each chunk in proportion to its size, and one segment with each label.

    A segment is a sequence or a piece of one. The sample has the constraints of whole sequences.

    Args:
        corpus: The corpus.
        token_count: The expected size of the sample.
        seed: Seeds the draw.

    Raises:
        InputError: No token has a label.
    """

    def summarize_chunk(_: int, chunk: Corpus) -> tuple[int, int, dict[int, int]]:
        index = _index_segments(chunk.split_long_sequences(_MAX_SAMPLE_SEGMENT_LENGTH))
        return len(index.segments), index.token_count, index.segment_by_label

    summaries = corpus.collect_values(summarize_chunk)
    segment_counts, token_counts, label_indices = zip(*summaries.values(), strict=True)
    if not sum(token_counts):
        raise InputError("there is nothing to train on: no token has both a positive weight and an informative label")
    cumulative_quotas = np.ceil(min(1, token_count / sum(token_counts)) * np.cumsum(segment_counts)).astype(int)
    quota_by_chunk = dict(zip(summaries, np.diff(cumulative_quotas, prepend=0).tolist(), strict=True))
    required_segments_by_chunk = {}
    seen_labels: set[int] = set()
    for chunk_index, segment_by_label in zip(summaries, label_indices, strict=True):
        new_labels = segment_by_label.keys() - seen_labels
        required_segments_by_chunk[chunk_index] = [segment_by_label[label] for label in new_labels]
        seen_labels |= new_labels

    def select_sample(chunk_index: int, chunk: Corpus) -> Corpus:
        segments = chunk.split_long_sequences(_MAX_SAMPLE_SEGMENT_LENGTH)
        candidates = np.random.default_rng([seed, chunk_index, 0]).permutation(_index_segments(segments).segments)
        is_sampled = np.zeros(len(segments.frames.lengths), bool)
        is_sampled[candidates[: quota_by_chunk[chunk_index]]] = True
        is_sampled[required_segments_by_chunk[chunk_index]] = True
        return segments.select_sequences(is_sampled)

    return corpus.gather_sequences(select_sample)


def _index_segments(segments: Corpus) -> _SegmentIndex:
    lengths = segments.frames.lengths
    is_supervised = segments.find_supervised_frames()
    segment_by_frame = np.repeat(np.arange(len(lengths)), lengths)[is_supervised]
    frame_labels = segments.labels if segments.labels.ndim == 1 else segments.labels.argmax(1)
    labels, first_frames = np.unique(frame_labels[is_supervised], return_index=True)
    labeled_segments = np.unique(segment_by_frame)
    segment_by_label = dict(zip(labels.tolist(), segment_by_frame[first_frames].tolist(), strict=True))
    return _SegmentIndex(labeled_segments, int(lengths[labeled_segments].sum()), segment_by_label)


def shuffle_into_blocks(corpus: SpooledCorpus, seed: int) -> tuple[BlockStream, int]:
    """Orders a corpus of short segments for `finetune`, with only the features that the deep stack reads.

    Each process reads its own slices of a block, and receives the others.

    Returns:
        The blocks, and the number of epochs that make one pass over the corpus.
    """
    tokens_per_slice = max(_TOKENS_PER_SLICE, corpus.max_length)  # So that every slice has a segment.
    slice_counts = {index: batching.ceil_div(size, tokens_per_slice) for index, size in corpus.token_counts.items()}
    chunk_by_slice = np.repeat(list(slice_counts), list(slice_counts.values()))
    offset_by_slice = batching.segment_positions(list(slice_counts.values()))
    block_count = batching.ceil_div(len(chunk_by_slice), _SLICES_PER_BLOCK)
    epochs_per_pass = batching.ceil_div(block_count, _BLOCKS_PER_EPOCH)

    def read_block(slices: Int[np.ndarray, " slices"]) -> tuple[Inputs, np.ndarray]:
        offsets_by_chunk = collections.defaultdict(list)
        for chunk_index, offset in zip(chunk_by_slice[slices].tolist(), offset_by_slice[slices], strict=True):
            offsets_by_chunk[chunk_index].append(offset)

        def select_slices(chunk_index: int, chunk: Corpus) -> Corpus:
            segment_offsets = np.arange(len(chunk.frames.lengths)) % slice_counts[chunk_index]
            return drop_context_features(
                chunk.select_sequences(np.isin(segment_offsets, offsets_by_chunk[chunk_index]))
            )

        return _pack_block(corpus.gather_sequences(select_slices, offsets_by_chunk), corpus.max_length)

    def read_blocks(epoch: int) -> Iterator[tuple[Inputs, np.ndarray]]:
        pass_index, epoch_index = divmod(epoch - 1, epochs_per_pass)
        slice_order = np.random.default_rng([seed, pass_index, 2]).permutation(len(chunk_by_slice))
        return map(read_block, np.array_split(slice_order, block_count)[epoch_index::epochs_per_pass])

    chunk_fingerprints = corpus.collect_values(
        lambda _, chunk: devices.compute_fingerprint((vars(chunk.frames), chunk.labels))
    )
    block_stream = BlockStream(
        read_blocks,
        label_count=corpus.token_count,
        labels_per_epoch=corpus.token_count // epochs_per_pass,
        fingerprint=devices.compute_fingerprint(chunk_fingerprints),
    )
    return block_stream, epochs_per_pass


def _pack_block(block: Corpus, max_length: int) -> tuple[Inputs, np.ndarray]:
    """Packs segments into a number of rows that is a power of 2, so that the blocks share compiled code."""
    lanes = batching.pack(block.frames.lengths, longest=max_length)
    assert lanes.resets is not None
    pad_widths = ((0, batching.round_up_to_bucket(len(lanes.source)) - len(lanes.source)), (0, 0))
    lanes = batching.Lanes(np.pad(lanes.source, pad_widths, constant_values=-1), np.pad(lanes.resets, pad_widths))
    return Inputs.packed(block.frames, lanes), lanes.gather(block.labels)
