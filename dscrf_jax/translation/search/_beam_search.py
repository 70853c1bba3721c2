"""Beam search with one hypothesis stack per number of covered source words.

The result is a lattice. A node is a search state, which recombined hypotheses share, and an edge appends one phrase.
"""

import heapq
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from dscrf_jax.ngram import Automaton
from dscrf_jax.ngram.stepping import compile_with_numba, step
from dscrf_jax.translation.search._coverage import (
    COVERAGE_COLUMN,
    COVERAGE_WINDOW_SIZE,
    FIRST_GAP_COLUMN,
    STACK_PARENT_COLUMN,
    FutureCostTable,
    NodeTable,
    compute_future_cost,
    cover_span,
    is_span_allowed,
    write_coverage,
)

# The columns of a node after those of `_coverage`: its most recent option, and then the state of each language model.
LAST_OPTION_COLUMN = STACK_PARENT_COLUMN + 1
LM_STATE_OFFSET = STACK_PARENT_COLUMN + 2
# The columns of an edge. The incoming edges of a node form a linked list, which ends at -1.
TAIL_NODE_COLUMN, NEXT_EDGE_COLUMN = range(2)
# The features of an edge are those that depend on context: three orientations to the preceding phrase, three to the
# following phrase, the jump distance, and the score of each language model.
_MONOTONE, _SWAP, _DISCONTINUOUS = range(3)
_FORWARD_ORIENTATION_OFFSET = 3
_DISTANCE_COLUMN = 6
LM_FEATURE_OFFSET = 7

HASH_MULTIPLIER = 0x5851F42D4C957F2D
_HASH_SLOTS_PER_EXPANSION = 4

EdgeWeights = Float[np.ndarray, " edge_features"]
# A min-heap entry: the negated score estimate, the node to extend, the option, and the future cost after it.
_Expansion = tuple[float, int, int, float]


class TranslationOptions(NamedTuple):
    """The phrase pairs that match a sentence, sorted by span and then best first. Option 0 is the sentence start.

    Attributes:
        span_offsets: `span_offsets[start * max_phrase_length + length - 1]` is the first option of a source span.
        spans: The start and the stop of the source span.
        target_lengths: The number of target words.
        lm_tokens: The target words, with the IDs of each language model.
        orientations: The log probabilities of the lexicalised reordering model.
        scores: The weighted sum of the features that do not depend on context.
        score_estimates: `scores` plus the weighted language model scores without context.
    """

    span_offsets: Int[np.ndarray, " spans+1"]
    spans: Int[np.ndarray, "options 2"]
    target_lengths: Int[np.ndarray, " options"]
    lm_tokens: Int[np.ndarray, "language_models options max_length"]
    orientations: Float[np.ndarray, "options 6"]
    scores: Float[np.ndarray, " options"]
    score_estimates: Float[np.ndarray, " options"]


class SearchLimits(NamedTuple):
    """The reordering constraint and the pruning limits.

    Attributes:
        constraint: An index in `REORDERING_CONSTRAINTS`.
        distortion_limit: The parameter of the constraint.
        beam_size: The number of nodes that each stack keeps.
        max_expansions: The number of expansions that are scored for each stack.
    """

    constraint: int
    distortion_limit: int
    beam_size: int
    max_expansions: int


class Lattice(NamedTuple):
    """The search graph, in preallocated arrays. Node 0 is the empty hypothesis.

    Attributes:
        nodes: The state of each node.
        node_scores: The score of the best path to each node.
        first_edges: The head of each node's list of incoming edges.
        edges: `TAIL_NODE_COLUMN` and `NEXT_EDGE_COLUMN`.
        edge_features: The context-dependent features of each edge.
        edge_scores: The score that each edge adds, including that of its option.
    """

    nodes: NodeTable
    node_scores: Float[np.ndarray, " nodes"]
    first_edges: Int[np.ndarray, " nodes"]
    edges: Int[np.ndarray, "edges 2"]
    edge_features: Float[np.ndarray, "edges edge_features"]
    edge_scores: Float[np.ndarray, " edges"]


@compile_with_numba
def score_without_context(
    automaton: Automaton, tokens: Int[np.ndarray, "phrases max_length"], phrase_lengths: Int[np.ndarray, " phrases"]
) -> Float[np.ndarray, " phrases"]:
    """Computes the language model log probability of each phrase, starting from the empty history."""
    phrase_log_probs = np.zeros(len(phrase_lengths))
    for phrase_index in range(len(phrase_lengths)):
        lm_state = np.int64(0)
        for position in range(phrase_lengths[phrase_index]):
            log_prob, lm_state = step(automaton, lm_state, np.int64(tokens[phrase_index, position]))
            phrase_log_probs[phrase_index] += log_prob
    return phrase_log_probs


@compile_with_numba
def _get_orientation(spans: Int[np.ndarray, "options 2"], previous_option: int, span_start: int, span_stop: int) -> int:
    """Classifies a source span relative to that of the previous option."""
    if span_start == spans[previous_option, 1]:
        return _MONOTONE
    if span_stop == spans[previous_option, 0]:
        return _SWAP
    return _DISCONTINUOUS


@compile_with_numba
def run_beam_search(
    automata: tuple[Automaton, ...],
    options: TranslationOptions,
    future_costs: FutureCostTable,
    edge_weights: EdgeWeights,
    limits: SearchLimits,
    lattice: Lattice,
) -> Int[np.ndarray, " final_nodes"]:
    """Fills the lattice, and returns the nodes that cover the entire sentence.

    Expansions are scored best first, in the order of the score so far plus the estimate of the option plus the future
    cost. The lattice must have capacity for `limits.max_expansions` nodes and edges per source word.
    """
    nodes = lattice.nodes
    node_scores = lattice.node_scores
    source_length = len(future_costs) - 1
    max_phrase_length = (len(options.span_offsets) - 1) // source_length
    hypothesis_stacks = np.zeros((source_length + 1, limits.beam_size), np.int64)
    stack_sizes = np.zeros(source_length + 1, np.int64)
    node_future_costs = np.zeros(len(nodes))
    hash_table = np.zeros(_HASH_SLOTS_PER_EXPANSION * limits.max_expansions, np.int64)

    nodes[0] = 0
    nodes[0, STACK_PARENT_COLUMN] = -1
    for lm_index in range(len(automata)):
        nodes[0, LM_STATE_OFFSET + lm_index] = automata[lm_index].start_state
    node_scores[0] = 0.0
    stack_sizes[0] = 1
    # With plain integer literals, numba would compile an extra specialisation of each callee.
    new_node = np.int64(1)
    new_edge = np.int64(0)

    for covered_count in range(1, source_length + 1):
        expansion_queue = [(0.0, 0, 0, 0.0)][:0]  # An empty list of `_Expansion` whose type numba can infer.
        for phrase_length in range(1, min(max_phrase_length, covered_count) + 1):
            for node in hypothesis_stacks[covered_count - phrase_length, : stack_sizes[covered_count - phrase_length]]:
                _queue_expansions(
                    options, future_costs, edge_weights, limits, lattice, node, phrase_length, expansion_queue
                )
        heapq.heapify(expansion_queue)

        first_stack_node = new_node
        for _ in range(limits.max_expansions):
            if not expansion_queue:
                break
            priority, node, option_index, future_cost = heapq.heappop(expansion_queue)
            span_start = options.spans[option_index, 0]
            span_stop = options.spans[option_index, 1]
            if option_index + 1 < options.span_offsets[span_start * max_phrase_length + span_stop - span_start]:
                # The next best option of the same span replaces this one in the queue.
                priority += options.score_estimates[option_index] - options.score_estimates[option_index + 1]
                heapq.heappush(expansion_queue, (priority, node, option_index + 1, future_cost))

            write_coverage(limits.constraint, nodes, node, new_node, span_start, span_stop)
            edge_score = _score_edge(
                automata, options, edge_weights, lattice, node, option_index, new_node, new_edge, source_length
            )
            head_node = _recombine_node(nodes, hash_table, new_node, first_stack_node)
            if head_node == new_node:
                node_scores[head_node] = -np.inf
                node_future_costs[head_node] = future_cost
                lattice.first_edges[head_node] = -1
                new_node += 1
            node_scores[head_node] = max(node_scores[head_node], node_scores[node] + edge_score)
            lattice.edges[new_edge, TAIL_NODE_COLUMN] = node
            lattice.edges[new_edge, NEXT_EDGE_COLUMN] = lattice.first_edges[head_node]
            lattice.edge_scores[new_edge] = edge_score
            lattice.first_edges[head_node] = new_edge
            new_edge += 1

        # Histogram pruning keeps the best `beam_size` nodes.
        node_heap = [(-node_scores[node] - node_future_costs[node], node) for node in range(first_stack_node, new_node)]
        heapq.heapify(node_heap)
        stack_sizes[covered_count] = min(limits.beam_size, len(node_heap))
        for rank in range(stack_sizes[covered_count]):
            hypothesis_stacks[covered_count, rank] = heapq.heappop(node_heap)[1]
    return hypothesis_stacks[source_length, : stack_sizes[source_length]]


@compile_with_numba
def _queue_expansions(
    options: TranslationOptions,
    future_costs: FutureCostTable,
    edge_weights: EdgeWeights,
    limits: SearchLimits,
    lattice: Lattice,
    node: int,
    phrase_length: int,
    expansion_queue: list[_Expansion],
) -> None:
    """Appends the best option of each source span of `phrase_length` words that may follow `node`."""
    nodes = lattice.nodes
    source_length = len(future_costs) - 1
    max_phrase_length = (len(options.span_offsets) - 1) // source_length
    first_uncovered_position = nodes[node, FIRST_GAP_COLUMN]
    coverage_bits = nodes[node, COVERAGE_COLUMN]
    previous_option = nodes[node, LAST_OPTION_COLUMN]
    previous_stop = options.spans[previous_option, 1]
    for span_start in range(
        first_uncovered_position,
        min(source_length, first_uncovered_position + COVERAGE_WINDOW_SIZE) - phrase_length + 1,
    ):
        span_stop = span_start + phrase_length
        span_index = span_start * max_phrase_length + phrase_length - 1
        option_index = options.span_offsets[span_index]
        if option_index == options.span_offsets[span_index + 1]:
            continue
        if is_span_allowed(
            limits.constraint, limits.distortion_limit, nodes, node, previous_stop, span_start, span_stop
        ):
            new_first_gap, new_coverage_bits = cover_span(
                first_uncovered_position, coverage_bits, span_start, span_stop
            )
            return_distance = abs(span_stop - new_first_gap) if new_first_gap < source_length else 0
            future_cost = compute_future_cost(future_costs, new_first_gap, new_coverage_bits)
            future_cost += edge_weights[_DISTANCE_COLUMN] * return_distance

            backward_column = _get_orientation(options.spans, previous_option, span_start, span_stop)
            forward_column = _FORWARD_ORIENTATION_OFFSET + backward_column
            reordering_score = edge_weights[_DISTANCE_COLUMN] * abs(span_start - previous_stop)
            reordering_score += edge_weights[backward_column] * options.orientations[option_index, backward_column]
            reordering_score += edge_weights[forward_column] * options.orientations[previous_option, forward_column]
            priority = (
                -lattice.node_scores[node] - reordering_score - options.score_estimates[option_index] - future_cost
            )
            expansion_queue.append((priority, node, option_index, future_cost))


@compile_with_numba
def _score_edge(
    automata: tuple[Automaton, ...],
    options: TranslationOptions,
    edge_weights: EdgeWeights,
    lattice: Lattice,
    node: int,
    option_index: int,
    new_node: int,
    edge: int,
    source_length: int,
) -> float:
    """Writes the features of `edge`, and the option and language model states of `new_node`. Returns the edge score."""
    nodes = lattice.nodes
    edge_features = lattice.edge_features
    previous_option = nodes[node, LAST_OPTION_COLUMN]
    span_start = options.spans[option_index, 0]
    span_stop = options.spans[option_index, 1]
    nodes[new_node, LAST_OPTION_COLUMN] = option_index
    is_complete = nodes[new_node, FIRST_GAP_COLUMN] == source_length

    for column in range(_DISTANCE_COLUMN):
        edge_features[edge, column] = 0
    backward_column = _get_orientation(options.spans, previous_option, span_start, span_stop)
    forward_column = _FORWARD_ORIENTATION_OFFSET + backward_column
    edge_features[edge, backward_column] = options.orientations[option_index, backward_column]
    edge_features[edge, forward_column] = options.orientations[previous_option, forward_column]
    if is_complete:  # The end of the sentence acts as the following phrase.
        final_column = _FORWARD_ORIENTATION_OFFSET + _get_orientation(
            options.spans, option_index, source_length, source_length + 1
        )
        edge_features[edge, final_column] += options.orientations[option_index, final_column]
    edge_features[edge, _DISTANCE_COLUMN] = abs(span_start - options.spans[previous_option, 1])

    target_length = options.target_lengths[option_index]
    token_count = target_length + 1 if is_complete else target_length
    for lm_index in range(len(automata)):
        automaton = automata[lm_index]
        lm_state = nodes[node, LM_STATE_OFFSET + lm_index]
        lm_score = 0.0
        for position in range(token_count):
            token = (
                options.lm_tokens[lm_index, option_index, position] if position < target_length else automaton.end_word
            )
            log_prob, lm_state = step(automaton, lm_state, token)
            lm_score += log_prob
        nodes[new_node, LM_STATE_OFFSET + lm_index] = lm_state
        edge_features[edge, LM_FEATURE_OFFSET + lm_index] = lm_score

    edge_score = options.scores[option_index]
    for column in range(len(edge_weights)):
        edge_score += edge_weights[column] * edge_features[edge, column]
    return edge_score


@compile_with_numba
def _recombine_node(
    nodes: NodeTable, hash_table: Int[np.ndarray, " slots"], new_node: int, first_stack_node: int
) -> int:
    """Returns the node of the current stack whose state equals that of `new_node`, or else inserts and returns that.

    The hash table uses linear probing. A slot with a node below `first_stack_node` is empty, so it is never cleared.
    """
    state_hash = 0
    for column in range(nodes.shape[1]):
        state_hash = (state_hash ^ nodes[new_node, column]) * HASH_MULTIPLIER
    hash_slot = (state_hash >> 24) % len(hash_table)
    while hash_table[hash_slot] >= first_stack_node:
        is_same_state = True
        for column in range(nodes.shape[1]):
            is_same_state &= nodes[hash_table[hash_slot], column] == nodes[new_node, column]
        if is_same_state:
            return hash_table[hash_slot]
        hash_slot = (hash_slot + 1) % len(hash_table)
    hash_table[hash_slot] = new_node
    return new_node
