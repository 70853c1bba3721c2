"""Builds a phrase table from a word-aligned text: phrase probabilities, lexical weights and orientations."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from dscrf_jax import batching, limits
from dscrf_jax.errors import InputError
from dscrf_jax.translation._text import Sentences, encode_text, split_parallel_text
from dscrf_jax.translation.alignment import Links
from dscrf_jax.translation.phrases._extraction import (
    AlignedSide,
    PhraseSpans,
    build_aligned_sides,
    classify_orientations,
    extract_phrase_pairs,
)
from dscrf_jax.translation.phrases._table import (
    MAX_PHRASE_LENGTH,
    SCORES,
    Phrases,
    PhraseTable,
    gather_phrases,
    to_sort_keys,
)
from dscrf_jax.validation import check_integer

_ORIENTATION_PRIOR_COUNT = 1.5
_BYTES_PER_OCCURRENCE = 300


def phrase_table(
    source: Sentences, target: Sentences, links: Sequence[Links], longest: int = 7, smoothed: bool = True
) -> PhraseTable:
    """Extracts and scores all phrase pairs that are consistent with a word alignment.

    The phrase scores are relative frequencies. The lexical scores are the lexical weights of Koehn, Och and Marcu
    (2003), "Statistical Phrase-Based Translation", maximised over the alignments with which the pair occurs. `rare_n`
    is 1 for a pair that occurs at most `n` times. The noisy-or scores are 0; `Translator.fit` computes them.

    Args:
        source: The source sentences. Each is a list of words or a space-separated string.
        target: Their translations.
        links: For each sentence pair, its `(source position, target position)` links, counted from 0.
        longest: The maximum number of words in a phrase, from 1 to 20.
        smoothed: Whether to apply Kneser-Ney smoothing to the phrase scores.

    Returns:
        The table, with one row per distinct phrase pair.

    Raises:
        InputError: The counts of sentences and link lists differ, a link is out of range, no phrase pair is consistent
            with the links, or the estimated memory exceeds the limit.

    Examples:
        >>> list(phrase_table(["das haus"], ["the house"], [[(0, 0), (1, 1)]]))
        [('das', 'the'), ('das haus', 'the house'), ('haus', 'house')]
    """
    check_integer("longest", longest, 1, MAX_PHRASE_LENGTH)
    source, target = split_parallel_text(source, target)
    source_side, target_side = build_aligned_sides(encode_text(source), encode_text(target), links)
    required_bytes = _BYTES_PER_OCCURRENCE * longest * len(source_side.tokens)
    limits.check_memory(required_bytes, "extracting these phrases", "use fewer sentences or shorter phrases")
    source_spans, target_spans = extract_phrase_pairs(source_side, target_side, longest)
    if len(source_spans.starts) == 0:
        raise InputError(
            f"no phrase pair can be extracted: there are no links, or no spans of up to {longest} words are "
            "consistent with them"
        )

    # Group the occurrences into one table row per distinct phrase pair.
    source_phrases = gather_phrases(source_side.tokens, source_spans.starts, source_spans.stops, longest)
    target_phrases = gather_phrases(target_side.tokens, target_spans.starts, target_spans.stops, longest)
    source_phrase_ids, target_phrase_ids = batching.map_threads(_assign_phrase_ids, [source_phrases, target_phrases])
    _, first_occurrences, occurrence_rows, pair_counts = np.unique(
        source_phrase_ids * len(target_phrase_ids) + target_phrase_ids,
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    source_phrase_ids = source_phrase_ids[first_occurrences]
    target_phrase_ids = target_phrase_ids[first_occurrences]

    scores_by_name = {
        "source_phrase": np.log(
            _estimate_phrase_probabilities(pair_counts, source_phrase_ids, target_phrase_ids, smoothed)
        ),
        "source_lexical": _compute_lexical_weights(source_side, target_side, source_spans, occurrence_rows),
        "target_phrase": np.log(
            _estimate_phrase_probabilities(pair_counts, target_phrase_ids, source_phrase_ids, smoothed)
        ),
        "target_lexical": _compute_lexical_weights(target_side, source_side, target_spans, occurrence_rows),
        "source_noisy_or": np.zeros(len(pair_counts)),
        "target_noisy_or": np.zeros(len(pair_counts)),
        "rare_1": pair_counts <= 1,
        "rare_2": pair_counts <= 2,
        "rare_3": pair_counts <= 3,
    }
    orientation_probs = [
        _estimate_orientation_probabilities(occurrence_rows, orientations)
        for orientations in classify_orientations(source_side, target_side, source_spans, target_spans)
    ]
    return PhraseTable(
        source_words=source_side.vocabulary,
        target_words=target_side.vocabulary,
        sources=source_phrases[first_occurrences],
        targets=target_phrases[first_occurrences],
        scores=np.stack([scores_by_name[name] for name in SCORES], 1, dtype=np.float32),
        orientations=np.log(np.concatenate(orientation_probs, 1, dtype=np.float32)),
    )


def _assign_phrase_ids(phrases: Phrases) -> Int[np.ndarray, " rows"]:
    """Returns the rank of each phrase among the distinct phrases, in the order of the table."""
    _, phrase_ids = np.unique(to_sort_keys(phrases), return_inverse=True)
    return phrase_ids


def _estimate_phrase_probabilities(
    pair_counts: Int[np.ndarray, " rows"],
    generated_ids: Int[np.ndarray, " rows"],
    conditioning_ids: Int[np.ndarray, " rows"],
    is_smoothed: bool,
) -> Float[np.ndarray, " rows"]:
    """Estimates `p(generated phrase | conditioning phrase)`, with Kneser-Ney smoothing if `is_smoothed`."""
    singleton_count, doubleton_count = np.bincount(pair_counts, minlength=3)[1:3]
    discount = singleton_count / (singleton_count + 2 * doubleton_count + 2) if is_smoothed else 0.0
    translation_counts = np.bincount(conditioning_ids)[conditioning_ids]
    continuation_counts = np.bincount(generated_ids)[generated_ids]
    backoff_counts = discount * translation_counts * continuation_counts / len(pair_counts)
    conditioning_totals = np.bincount(conditioning_ids, pair_counts)[conditioning_ids]
    return (pair_counts - discount + backoff_counts) / conditioning_totals


def _compute_lexical_weights(
    generated_side: AlignedSide,
    conditioning_side: AlignedSide,
    spans: PhraseSpans,
    occurrence_rows: Int[np.ndarray, " occurrences"],
) -> Float[np.ndarray, " rows"]:
    """Computes the log lexical weight of each row, maximised over its occurrences.

    The weight is the product, over the generated words, of the mean probability given the words linked to each.
    """
    token_probs = _estimate_token_probabilities(generated_side, conditioning_side)
    cumulative_log_probs = np.append(0, np.cumsum(np.log(np.where(generated_side.tokens > 0, token_probs, 1))))
    occurrence_log_weights = cumulative_log_probs[spans.stops] - cumulative_log_probs[spans.starts]
    log_weights = np.full(occurrence_rows.max() + 1, -np.inf)
    np.maximum.at(log_weights, occurrence_rows, occurrence_log_weights)
    return log_weights


def _estimate_token_probabilities(
    generated_side: AlignedSide, conditioning_side: AlignedSide
) -> Float[np.ndarray, " tokens"]:
    """Returns the mean relative frequency of each generated token given the words that it is linked to."""
    # An unaligned word, on either side, counts as linked to the NULL word.
    unaligned_positions = np.flatnonzero(generated_side.get_unaligned_mask())
    generated_positions = np.append(generated_side.link_positions, unaligned_positions)
    linked_word_ids = conditioning_side.tokens[conditioning_side.link_positions]
    conditioning_ids = np.pad(linked_word_ids, (0, len(unaligned_positions))).astype(np.int64)
    word_pair_keys = conditioning_ids * len(generated_side.vocabulary) + generated_side.tokens[generated_positions]
    _, word_pair_ids, word_pair_counts = np.unique(word_pair_keys, return_inverse=True, return_counts=True)
    conditioning_totals = np.bincount(conditioning_ids, minlength=len(conditioning_side.vocabulary))
    conditioning_totals += np.bincount(
        conditioning_side.tokens[conditioning_side.get_unaligned_mask()], minlength=len(conditioning_totals)
    )
    link_probs = word_pair_counts[word_pair_ids] / conditioning_totals[conditioning_ids]
    return np.bincount(generated_positions, link_probs, len(generated_side.tokens)) / np.maximum(
        generated_side.count_links(), 1
    )


def _estimate_orientation_probabilities(
    occurrence_rows: Int[np.ndarray, " occurrences"], orientations: Int[np.ndarray, " occurrences"]
) -> Float[np.ndarray, "rows 3"]:
    """Estimates the orientation distribution of each row, smoothed towards that of the entire text."""
    row_count = occurrence_rows.max() + 1
    orientation_counts = np.bincount(3 * occurrence_rows + orientations, minlength=3 * row_count).reshape(row_count, 3)
    smoothed_counts = orientation_counts + _ORIENTATION_PRIOR_COUNT * (orientation_counts.sum(0) + 1) / (
        len(occurrence_rows) + 3
    )
    return smoothed_counts / smoothed_counts.sum(1, keepdims=True)
