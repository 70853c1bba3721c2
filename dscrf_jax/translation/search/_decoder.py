"""Decodes one sentence: collects its translation options, runs the beam search, and extracts the N-best list."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from dscrf_jax import limits
from dscrf_jax.batching import segment_positions
from dscrf_jax.translation._features import DECODER_FEATURES, PHRASE_FEATURES, REORDERING_CONSTRAINTS, NBestList
from dscrf_jax.translation._system import TranslationSystem
from dscrf_jax.translation._text import Sentence
from dscrf_jax.translation.phrases import gather_phrases
from dscrf_jax.translation.search._beam_search import (
    LM_FEATURE_OFFSET,
    LM_STATE_OFFSET,
    Lattice,
    SearchLimits,
    TranslationOptions,
    run_beam_search,
    score_without_context,
)
from dscrf_jax.translation.search._coverage import FutureCostTable, build_future_cost_table
from dscrf_jax.translation.search._nbest import extract_nbest_paths

_EXPANSIONS_PER_BEAM_ENTRY = 8
_BYTES_PER_EXPANSION = 200
_MAX_UNCHECKED_CAPACITY = 2**20  # Querying the memory limit takes longer than decoding a short sentence.

_DecoderWeights = Float[np.ndarray, " decoder_features"]


class SearchSettings(NamedTuple):
    """The settings of `Translator` that control the search.

    Attributes:
        constraint: The reordering constraint, one of `REORDERING_CONSTRAINTS`.
        distortion_limit: The parameter of the constraint.
        beam_size: The number of hypotheses kept for each number of covered source words.
        max_options_per_span: The number of translations tried for each source phrase.
    """

    constraint: str
    distortion_limit: int
    beam_size: int
    max_options_per_span: int


class _PhraseMatches(NamedTuple):
    """The table rows that match a sentence, and a copy of each word that has no one-word row. Sorted by span."""

    spans: Int[np.ndarray, "matches 2"]
    target_phrases: Int[np.ndarray, "matches max_length"]
    features: Float[np.ndarray, "matches phrase_features"]
    orientations: Float[np.ndarray, "matches 6"]


def decode_sentence(
    system: TranslationSystem,
    weights: _DecoderWeights,
    settings: SearchSettings,
    sentence: Sentence,
    max_hypotheses: int,
) -> NBestList:
    """Searches for the best translations of a sentence.

    Args:
        system: The trained models.
        weights: The weights of `DECODER_FEATURES`.
        settings: The reordering constraint and the pruning limits.
        sentence: The source words.
        max_hypotheses: The maximum length of the N-best list.

    Returns:
        At least one hypothesis. No two have the same words.

    Raises:
        InputError: The lattice would exceed the memory limit.
    """
    source_ids, copy_ids, copied_words = system.encode_source(sentence)
    source_length = len(source_ids)
    if source_length == 0:
        return NBestList(source_ids, np.zeros((1, 1), np.int32), np.zeros((1, len(DECODER_FEATURES))), copied_words)

    phrase_matches = _match_phrases(system, source_ids, copy_ids)
    phrase_matches, options, future_costs = _select_options(
        system, phrase_matches, weights, settings.max_options_per_span, source_length
    )
    # Converting NumPy integers avoids another numba specialisation.
    search_limits = SearchLimits(
        constraint=REORDERING_CONSTRAINTS.index(settings.constraint),
        distortion_limit=int(settings.distortion_limit),
        beam_size=int(settings.beam_size),
        max_expansions=_EXPANSIONS_PER_BEAM_ENTRY * int(settings.beam_size),
    )
    lattice = _allocate_lattice(search_limits.max_expansions * source_length + 2, len(system.lm_automata))
    edge_weights = weights[len(PHRASE_FEATURES) : len(DECODER_FEATURES)]
    final_nodes = run_beam_search(system.lm_automata, options, future_costs, edge_weights, search_limits, lattice)

    option_paths = np.zeros((max_hypotheses, source_length), np.int64)
    edge_features = np.zeros((max_hypotheses, lattice.edge_features.shape[1]))
    path_count = extract_nbest_paths(lattice, final_nodes, phrase_matches.target_phrases, option_paths, edge_features)
    option_paths = option_paths[:path_count]
    target_ids = _left_align_rows(phrase_matches.target_phrases[option_paths].reshape(path_count, -1))
    features = np.hstack([phrase_matches.features[option_paths].sum(1), edge_features[:path_count]])
    return NBestList(source_ids, target_ids, features, copied_words)


def _match_phrases(
    system: TranslationSystem, source_ids: Int[np.ndarray, " length"], copy_ids: Int[np.ndarray, " length"]
) -> _PhraseMatches:
    """Looks up every span of the sentence in the phrase table."""
    phrase_table = system.table
    max_phrase_length = phrase_table.sources.shape[1]
    is_within_sentence = np.arange(len(source_ids))[:, None] + np.arange(max_phrase_length) < len(source_ids)
    span_starts, length_indices = np.nonzero(is_within_sentence)
    span_stops = span_starts + length_indices + 1
    start_rows, stop_rows = phrase_table.find(gather_phrases(source_ids, span_starts, span_stops, max_phrase_length))
    is_untranslatable_word = (start_rows == stop_rows) & (length_indices == 0)
    match_counts = np.where(is_untranslatable_word, 1, stop_rows - start_rows)

    # The row of a copied word is arbitrary, and its values are overwritten.
    table_rows = np.minimum(
        np.repeat(start_rows, match_counts) + segment_positions(match_counts), len(phrase_table) - 1
    )
    spans = np.repeat(np.stack([span_starts, span_stops], 1), match_counts, axis=0)
    is_copied_word = np.repeat(is_untranslatable_word, match_counts)
    target_phrases = phrase_table.targets[table_rows]
    target_phrases[is_copied_word] = 0
    target_phrases[is_copied_word, 0] = copy_ids[spans[is_copied_word, 0]]
    phrase_scores = phrase_table.scores[table_rows]
    phrase_scores[is_copied_word] = 0
    orientations = phrase_table.orientations[table_rows]
    orientations[is_copied_word] = system.mean_orientations

    word_counts = (target_phrases > 0).sum(1)
    phrase_counts = np.ones(len(table_rows))
    features = np.column_stack([phrase_scores, word_counts, phrase_counts, is_copied_word])
    return _PhraseMatches(spans, target_phrases, features, orientations)


def _select_options(
    system: TranslationSystem,
    matches: _PhraseMatches,
    weights: _DecoderWeights,
    max_options_per_span: int,
    source_length: int,
) -> tuple[_PhraseMatches, TranslationOptions, FutureCostTable]:
    """Keeps the best matches of each span. Returns them, the same rows as search options, and the future costs."""
    target_lengths = (matches.target_phrases > 0).sum(1)
    lm_tokens = system.get_lm_tokens(matches.target_phrases)
    phrase_scores = matches.features @ weights[: len(PHRASE_FEATURES)]
    lm_weights = weights[len(PHRASE_FEATURES) + LM_FEATURE_OFFSET :]
    score_estimates = phrase_scores + sum(
        weight * score_without_context(automaton, tokens, target_lengths)
        for weight, automaton, tokens in zip(lm_weights, system.lm_automata, lm_tokens, strict=True)
    )

    max_phrase_length = system.table.sources.shape[1]
    span_count = source_length * max_phrase_length
    span_starts, span_stops = matches.spans.T
    span_indices = span_starts * max_phrase_length + (span_stops - span_starts) - 1
    best_estimates = np.full(span_count, -np.inf)
    np.maximum.at(best_estimates, span_indices, score_estimates)
    future_costs = build_future_cost_table(best_estimates.reshape(source_length, max_phrase_length))

    ranks_in_span = np.arange(len(span_indices)) - span_indices.searchsorted(span_indices)
    selected_rows = np.lexsort((-score_estimates, span_indices))[ranks_in_span < max_options_per_span]
    # Option 0 is all zeros. It stands for the start of the sentence, and for the padding of a path.
    span_offsets = 1 + span_indices[selected_rows].searchsorted(np.arange(span_count + 1))
    selected_rows = np.append(0, selected_rows)
    selected_matches = _PhraseMatches(*(match_field[selected_rows] for match_field in matches))
    for match_field in selected_matches:
        match_field[0] = 0
    options = TranslationOptions(
        span_offsets=span_offsets,
        spans=selected_matches.spans,
        target_lengths=target_lengths[selected_rows],
        lm_tokens=lm_tokens.take(selected_rows, 1),
        orientations=selected_matches.orientations,
        scores=phrase_scores[selected_rows],
        score_estimates=score_estimates[selected_rows],
    )
    return selected_matches, options, future_costs


def _allocate_lattice(capacity: int, lm_count: int) -> Lattice:
    """Allocates uninitialised arrays for `capacity` nodes and as many edges."""
    if capacity > _MAX_UNCHECKED_CAPACITY:
        limits.check_memory(_BYTES_PER_EXPANSION * capacity, "this search", "use a smaller beam or shorter sentences")
    return Lattice(
        nodes=np.empty((capacity, LM_STATE_OFFSET + lm_count), np.int64),
        node_scores=np.empty(capacity),
        first_edges=np.empty(capacity, np.int64),
        edges=np.empty((capacity, 2), np.int64),
        edge_features=np.empty((capacity, LM_FEATURE_OFFSET + lm_count)),
        edge_scores=np.empty(capacity),
    )


def _left_align_rows(word_ids: Int[np.ndarray, "hypotheses slots"]) -> Int[np.ndarray, "hypotheses max_length"]:
    """Moves the zeros of each row to its end, and drops the columns that are then all zero."""
    max_length = (word_ids > 0).sum(1).max()
    column_order = np.argsort(word_ids == 0, axis=1, kind="stable")
    return np.take_along_axis(word_ids, column_order, 1)[:, :max_length]
