"""Extracts the phrase pairs that are consistent with a word alignment, vectorised over all sentences.

Reference: Koehn, Och and Marcu (2003), "Statistical Phrase-Based Translation".
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from dscrf_jax.batching import segment_offsets
from dscrf_jax.errors import InputError
from dscrf_jax.translation._text import EncodedText
from dscrf_jax.translation.alignment import Links

MONOTONE, SWAP, DISCONTINUOUS = range(3)  # The orientations of the lexicalised reordering model.

_SOURCE_START, _SOURCE_STOP, _TARGET_START, _TARGET_STOP = range(4)  # The rows of a `_PairBounds` array.
_PairBounds = Int[np.ndarray, "4 _phrase_pairs"]


class AlignedSide(NamedTuple):
    """One language of a word-aligned text.

    Attributes:
        vocabulary: The word of each ID.
        tokens: The word IDs of all sentences, with ID 0 before and after each sentence.
        boundaries: The indices of those zeros in `tokens`.
        link_positions: The index in `tokens` of this side's end of each link.
    """

    vocabulary: list[str]
    tokens: Int[np.ndarray, " tokens"]
    boundaries: Int[np.ndarray, " sentences+1"]
    link_positions: Int[np.ndarray, " links"]

    def count_links(self) -> Int[np.ndarray, " tokens"]:
        """Returns the number of links of each token."""
        return np.bincount(self.link_positions, minlength=len(self.tokens))

    def get_unaligned_mask(self) -> Bool[np.ndarray, " tokens"]:
        """Returns which tokens are words without a link."""
        return (self.count_links() == 0) & (self.tokens > 0)


class PhraseSpans(NamedTuple):
    """The half-open range of `AlignedSide.tokens` of each extracted phrase."""

    starts: Int[np.ndarray, " phrase_pairs"]
    stops: Int[np.ndarray, " phrase_pairs"]


def build_aligned_sides(
    source: EncodedText, target: EncodedText, links: Sequence[Links]
) -> tuple[AlignedSide, AlignedSide]:
    """Converts the links of each sentence pair to positions in the concatenated text. Duplicate links are removed."""
    if len(links) != len(source.lengths):
        raise InputError(f"links has {len(links):,} sentence pairs, but the text has {len(source.lengths):,}")
    unique_links = [sorted(set(map(tuple, pair_links))) for pair_links in links]
    pair_indices = np.repeat(np.arange(len(unique_links)), list(map(len, unique_links)))
    link_positions = np.array(list(itertools.chain.from_iterable(unique_links)), int).reshape(len(pair_indices), 2)
    source_side = _build_aligned_side(source, pair_indices, link_positions[:, 0])
    target_side = _build_aligned_side(target, pair_indices, link_positions[:, 1])
    return source_side, target_side


def _build_aligned_side(
    text: EncodedText, pair_indices: Int[np.ndarray, " links"], link_positions: Int[np.ndarray, " links"]
) -> AlignedSide:
    is_out_of_range = (link_positions < 0) | (link_positions >= text.lengths[pair_indices])
    if is_out_of_range.any():
        raise InputError(
            "a link lies outside its sentence", sequence_index=pair_indices[is_out_of_range][0], unit="pair"
        )
    tokens = np.insert(text.word_ids, text.offsets, 0)
    sentence_boundaries = text.offsets + np.arange(len(text.offsets))
    return AlignedSide(
        text.vocabulary, tokens, sentence_boundaries, sentence_boundaries[pair_indices] + 1 + link_positions
    )


def extract_phrase_pairs(source: AlignedSide, target: AlignedSide, max_length: int) -> tuple[PhraseSpans, PhraseSpans]:
    """Finds every pair of spans with a link inside, no link that leaves it, and at most `max_length` words a side."""
    pair_bounds = _find_minimal_pairs(source, target, max_length)
    pair_bounds = pair_bounds[:, pair_bounds[_TARGET_STOP] - pair_bounds[_TARGET_START] <= max_length]
    is_unaligned = target.get_unaligned_mask()
    pair_bounds = _extend_over_unaligned_words(pair_bounds, _TARGET_START, is_unaligned, max_length)
    pair_bounds = _extend_over_unaligned_words(pair_bounds, _TARGET_STOP, is_unaligned, max_length)
    return PhraseSpans(pair_bounds[_SOURCE_START], pair_bounds[_SOURCE_STOP]), PhraseSpans(
        pair_bounds[_TARGET_START], pair_bounds[_TARGET_STOP]
    )


def _find_minimal_pairs(source: AlignedSide, target: AlignedSide, max_length: int) -> _PairBounds:
    """Pairs each source span with the smallest target span that covers its links, if the two are consistent."""
    min_target_by_token = np.full(len(source.tokens), len(target.tokens))
    max_target_by_token = np.full(len(source.tokens), -1)
    np.minimum.at(min_target_by_token, source.link_positions, target.link_positions)
    np.maximum.at(max_target_by_token, source.link_positions, target.link_positions)
    source_link_offsets = segment_offsets(source.count_links())
    target_link_offsets = segment_offsets(target.count_links())

    source_starts = np.flatnonzero(source.tokens)
    min_target_positions = min_target_by_token[source_starts]
    max_target_positions = max_target_by_token[source_starts]
    bounds_by_length = []
    for phrase_length in range(1, max_length + 1):
        final_positions = source_starts + phrase_length - 1
        is_within_sentence = source.tokens[final_positions] > 0
        source_starts = source_starts[is_within_sentence]
        min_target_positions = np.minimum(min_target_positions, min_target_by_token[final_positions])[
            is_within_sentence
        ]
        max_target_positions = np.maximum(max_target_positions, max_target_by_token[final_positions])[
            is_within_sentence
        ]
        # Every link of the source span ends in the target span, so equal counts mean that no other link does.
        source_link_counts = source_link_offsets[source_starts + phrase_length] - source_link_offsets[source_starts]
        target_link_counts = target_link_offsets[max_target_positions + 1] - target_link_offsets[min_target_positions]
        is_consistent = (source_link_counts > 0) & (source_link_counts == target_link_counts)
        pair_bounds = np.stack(
            [source_starts, source_starts + phrase_length, min_target_positions, max_target_positions + 1]
        )
        bounds_by_length.append(pair_bounds[:, is_consistent])
    return np.concatenate(bounds_by_length, axis=1)


def _extend_over_unaligned_words(
    pair_bounds: _PairBounds, bound_row: int, is_unaligned: Bool[np.ndarray, " tokens"], max_length: int
) -> _PairBounds:
    """Adds the pairs that result from moving `_TARGET_START` or `_TARGET_STOP` outwards over unaligned words."""
    is_start_bound = bound_row == _TARGET_START
    bounds_by_step = [pair_bounds]
    while pair_bounds.size:
        adjacent_positions = pair_bounds[bound_row] - 1 if is_start_bound else pair_bounds[bound_row]
        is_below_max_length = pair_bounds[_TARGET_STOP] - pair_bounds[_TARGET_START] < max_length
        pair_bounds = pair_bounds[:, is_unaligned[adjacent_positions] & is_below_max_length]
        pair_bounds[bound_row] += -1 if is_start_bound else 1
        bounds_by_step.append(pair_bounds)
    return np.concatenate(bounds_by_step, axis=1)


def classify_orientations(
    source: AlignedSide, target: AlignedSide, source_spans: PhraseSpans, target_spans: PhraseSpans
) -> Int[np.ndarray, "2 phrase_pairs"]:
    """Returns the orientation of each phrase pair to the preceding (row 0) and the following (row 1) target word.

    The links at the corners of the pair determine it. Sentence boundaries count as linked to each other.
    """
    target_token_count = len(target.tokens)
    link_keys = source.link_positions * target_token_count + target.link_positions
    boundary_keys = source.boundaries * target_token_count + target.boundaries
    sorted_link_keys = np.sort(np.append(link_keys, boundary_keys))

    def is_linked(source_positions: np.ndarray, target_positions: np.ndarray) -> np.ndarray:
        query_keys = source_positions * target_token_count + target_positions
        return sorted_link_keys[np.searchsorted(sorted_link_keys, query_keys)] == query_keys

    def classify_corners(
        target_positions: np.ndarray, monotone_positions: np.ndarray, swap_positions: np.ndarray
    ) -> np.ndarray:
        is_monotone = is_linked(monotone_positions, target_positions)
        is_swap = is_linked(swap_positions, target_positions)
        return np.select([is_monotone, is_swap], [MONOTONE, SWAP], DISCONTINUOUS)

    left_positions = source_spans.starts - 1
    right_positions = source_spans.stops
    backward_orientations = classify_corners(target_spans.starts - 1, left_positions, right_positions)
    forward_orientations = classify_corners(target_spans.stops, right_positions, left_positions)
    return np.stack([backward_orientations, forward_orientations])
