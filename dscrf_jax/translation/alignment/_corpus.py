"""Lays out a parallel text as padded blocks of a few fixed shapes, and indexes its co-occurring word pairs.

An entry is a pair of a source and a target word that occur in the same sentence pair. A cell is a pair of a source and
a target position. Each cell stores the ID of its entry, so that EM gathers and scatters without any search.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from dscrf_jax import batching, limits
from dscrf_jax.translation._text import EncodedText

# Padded lengths, including the NULL word. Each one costs a compilation, and fewer would cost more padding.
_BUCKET_SIZES = (16, 28, 40, 56, 80, 128, 256, 512, 1024)
MAX_SENTENCE_LENGTH = _BUCKET_SIZES[-1] - 1

_CELLS_PER_BLOCK = 2**17
_MAX_CELLS_PER_BLOCK = 2**22
_SIMD_VECTOR_WIDTH = 16
_CELLS_PER_PASS = 2**21
_KEYS_PER_PASS = 2**23
_BYTES_PER_CELL = 8  # 4 for the entry ID, and the rest for the cell's part of the lexicon and the counts.

Vocabularies = tuple[list[str], list[str]]
WordPairEntries = tuple[Int[np.ndarray, " entries"], Int[np.ndarray, " entries"]]  # Source and target word IDs, sorted.


class SentenceBlock(NamedTuple):
    """Sentence pairs of similar length, one per row. Position 0 and the padding hold the NULL word.

    Attributes:
        pair_indices: The index in the text of each row. Trailing rows are padding, and have none.
        word_ids: The source words and the target words.
        lengths: The source lengths and the target lengths, without the NULL word.
        entry_ids: `entry_ids[row, i, j]` is the entry of source position `i` and target position `j`.
    """

    pair_indices: Int[np.ndarray, " pairs"]
    word_ids: Int[np.ndarray, "2 size rows"]
    lengths: Int[np.ndarray, "2 rows"]
    entry_ids: Int[np.ndarray, "rows size size"]


class BlockedCorpus(NamedTuple):
    """A parallel text that is ready for the E-step.

    Attributes:
        texts: The source and the target text, including the pairs that are in no block.
        blocks: The blocks, by ascending size.
        entries: The word pairs to which `SentenceBlock.entry_ids` refer.
    """

    texts: tuple[EncodedText, EncodedText]
    blocks: list[SentenceBlock]
    entries: WordPairEntries

    @property
    def vocabularies(self) -> Vocabularies:
        return self.texts[0].vocabulary, self.texts[1].vocabulary


class _LengthBucket(NamedTuple):
    """All sentence pairs of one padded length, before they are split into blocks.

    Attributes:
        pair_indices: As in `SentenceBlock`.
        word_ids: As in `SentenceBlock`, but with the rows before the positions.
        entry_ids: As in `SentenceBlock`.
        sorted_positions: The flat source positions, sorted by their word ID.
        word_offsets: Where each source word starts in `sorted_positions`.
    """

    pair_indices: Int[np.ndarray, " pairs"]
    word_ids: Int[np.ndarray, "2 rows size"]
    entry_ids: Int[np.ndarray, "rows size size"]
    sorted_positions: Int[np.ndarray, " rows*size"]
    word_offsets: Int[np.ndarray, " source_words+1"]

    @property
    def padded_length(self) -> int:
        return self.entry_ids.shape[1]

    def get_positions(self, source_id_range: range) -> Int[np.ndarray, " positions"]:
        """Returns the flat source positions whose word ID is in a range."""
        return self.sorted_positions[self.word_offsets[source_id_range.start] : self.word_offsets[source_id_range.stop]]

    def compute_keys(self, source_id_range: range, target_vocabulary_size: int) -> Int[np.ndarray, "positions size"]:
        """For the cells of `get_positions`, returns flat indices in a `(source_id_range, target vocabulary)` table."""
        source_positions = self.get_positions(source_id_range)
        word_pair_keys = self.word_ids[1][source_positions // self.padded_length]
        word_pair_keys += (
            self.word_ids[0].ravel()[source_positions, None] - source_id_range.start
        ) * target_vocabulary_size
        return word_pair_keys


def build_corpus(source: EncodedText, target: EncodedText, max_length: int) -> BlockedCorpus:
    """Builds the blocks and the entries. A pair with an empty side or one longer than `max_length` is in no block."""
    min_lengths = np.minimum(source.lengths, target.lengths)
    max_lengths = np.maximum(source.lengths, target.lengths)
    pair_indices = np.flatnonzero((min_lengths > 0) & (max_lengths <= max_length))
    padded_lengths = np.array(_BUCKET_SIZES)[np.searchsorted(_BUCKET_SIZES, max_lengths[pair_indices] + 1)]
    memory_advice = "train on a part of it with --model, and align the rest with the saved model"
    limits.check_memory(_BYTES_PER_CELL * (padded_lengths**2).sum(), "aligning this text", memory_advice)
    buckets = batching.map_threads(
        lambda padded_length: _build_bucket(
            source, target, pair_indices[padded_lengths == padded_length], padded_length
        ),
        np.unique(padded_lengths).tolist(),
    )
    word_pair_entries = _assign_entry_ids(buckets, len(source.vocabulary), len(target.vocabulary))
    blocks = [block for bucket in buckets for block in _split_bucket(bucket)]
    return BlockedCorpus((source, target), blocks, word_pair_entries)


def _choose_block_rows(padded_length: int) -> int:
    """Fills entire vector registers where memory allows, since a product with fewer rows takes almost as long."""
    vector_count = _CELLS_PER_BLOCK // padded_length**2 // _SIMD_VECTOR_WIDTH
    if vector_count > 0:
        return vector_count * _SIMD_VECTOR_WIDTH
    return min(_SIMD_VECTOR_WIDTH, _MAX_CELLS_PER_BLOCK // padded_length**2)


def _build_bucket(
    source: EncodedText, target: EncodedText, pair_indices: Int[np.ndarray, " pairs"], padded_length: int
) -> _LengthBucket:
    """Pads the selected pairs. Only the cells of the source NULL word have their final entry IDs."""
    row_count = batching.round_up(len(pair_indices), _choose_block_rows(padded_length))
    word_ids = np.zeros((2, row_count, padded_length), np.int32)
    for side_index, text in enumerate((source, target)):
        rows, positions = np.nonzero(np.arange(padded_length) < text.lengths[pair_indices, None])
        word_ids[side_index][rows, 1 + positions] = text.word_ids[text.offsets[pair_indices][rows] + positions]
    # The entries of the source NULL word come first, so their entry ID equals the target word ID.
    entry_ids = np.repeat(word_ids[1, :, None], padded_length, axis=1)
    word_offsets = batching.segment_offsets(np.bincount(word_ids[0].ravel(), minlength=len(source.vocabulary)))
    return _LengthBucket(pair_indices, word_ids, entry_ids, np.argsort(word_ids[0], axis=None), word_offsets)


def _assign_entry_ids(
    buckets: list[_LengthBucket], source_vocabulary_size: int, target_vocabulary_size: int
) -> WordPairEntries:
    """Fills `entry_ids` of each bucket, and returns the entries.

    Each pass handles a range of source words whose possible pairs fit in a dense table, which avoids a search.
    """
    word_ranges = _partition_source_words(buckets, source_vocabulary_size, target_vocabulary_size)
    keys_by_pass = batching.map_threads(
        functools.partial(_find_distinct_keys, buckets, target_vocabulary_size), word_ranges
    )
    entry_offsets = target_vocabulary_size + batching.segment_offsets(list(map(len, keys_by_pass)))

    def write_entry_ids(pass_index: int) -> None:
        source_id_range = word_ranges[pass_index]
        entry_id_by_key = np.empty(len(source_id_range) * target_vocabulary_size, np.int32)
        entry_ids = np.arange(entry_offsets[pass_index], entry_offsets[pass_index + 1], dtype=np.int32)
        entry_id_by_key[keys_by_pass[pass_index]] = entry_ids
        for bucket in buckets:
            cell_entry_ids = entry_id_by_key.take(bucket.compute_keys(source_id_range, target_vocabulary_size))
            bucket.entry_ids.reshape(-1, bucket.padded_length)[bucket.get_positions(source_id_range)] = cell_entry_ids

    batching.map_threads(write_entry_ids, range(len(word_ranges)))

    # The source NULL word has an entry with every target word.
    ranges_with_null = [range(1), *word_ranges]
    keys_with_null = [np.arange(target_vocabulary_size, dtype=np.int32), *keys_by_pass]
    source_ids = np.concatenate(
        [
            id_range.start + keys // target_vocabulary_size
            for id_range, keys in zip(ranges_with_null, keys_with_null, strict=True)
        ]
    )
    target_ids = np.concatenate([keys % target_vocabulary_size for keys in keys_with_null])
    return source_ids, target_ids


def _partition_source_words(
    buckets: list[_LengthBucket], source_vocabulary_size: int, target_vocabulary_size: int
) -> list[range]:
    """Splits the source word IDs after NULL into ranges of about `_CELLS_PER_PASS` cells or `_KEYS_PER_PASS` keys."""
    word_ids = np.arange(1, source_vocabulary_size)
    preceding_cell_counts = sum(
        (bucket.word_offsets[1:-1] - bucket.word_offsets[1]) * bucket.padded_length for bucket in buckets
    )
    words_per_pass = max(1, _KEYS_PER_PASS // target_vocabulary_size)
    pass_indices = preceding_cell_counts // _CELLS_PER_PASS + word_ids // words_per_pass
    range_starts = word_ids[np.diff(pass_indices, prepend=-1) > 0].tolist()
    return [range(start, stop) for start, stop in itertools.pairwise([*range_starts, source_vocabulary_size])]


def _find_distinct_keys(
    buckets: list[_LengthBucket], target_vocabulary_size: int, source_id_range: range
) -> Int[np.ndarray, " keys"]:
    """Returns the sorted keys of the word pairs that occur with a range of source words."""
    is_key_present = np.zeros(len(source_id_range) * target_vocabulary_size, bool)
    for bucket in buckets:
        is_key_present[bucket.compute_keys(source_id_range, target_vocabulary_size)] = True
    return np.flatnonzero(is_key_present).astype(np.int32)


def _split_bucket(bucket: _LengthBucket) -> list[SentenceBlock]:
    rows_per_block = _choose_block_rows(bucket.padded_length)
    blocks = []
    for start_row in range(0, len(bucket.entry_ids), rows_per_block):
        row_slice = slice(start_row, start_row + rows_per_block)
        word_ids = bucket.word_ids[:, row_slice].swapaxes(1, 2).copy()
        sentence_lengths = (word_ids > 0).sum(1, np.int32)
        blocks.append(
            SentenceBlock(bucket.pair_indices[row_slice], word_ids, sentence_lengths, bucket.entry_ids[row_slice])
        )
    return blocks
