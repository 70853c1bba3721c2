"""Extracts the N best paths with distinct target sentences from a lattice."""

import heapq

import numpy as np
from jaxtyping import Float, Int

from dscrf_jax.ngram.stepping import compile_with_numba
from dscrf_jax.translation.search._beam_search import (
    HASH_MULTIPLIER,
    LAST_OPTION_COLUMN,
    NEXT_EDGE_COLUMN,
    TAIL_NODE_COLUMN,
    Lattice,
)

_MAX_STEPS_PER_WORD = 50  # For each requested path. At this limit the search stops, and returns fewer paths.


@compile_with_numba
def extract_nbest_paths(
    lattice: Lattice,
    final_nodes: Int[np.ndarray, " final_nodes"],
    target_phrases: Int[np.ndarray, "options max_length"],
    paths: Int[np.ndarray, "paths source_length"],
    path_features: Float[np.ndarray, "paths edge_features"],
) -> int:
    """Runs A* search backwards from the final nodes. The forward score of a node is an exact heuristic.

    Of the suffixes that start at the same node and have the same target words, only the best is extended.

    Args:
        lattice: The result of the beam search.
        final_nodes: The nodes that cover the entire sentence.
        target_phrases: The zero-padded target words of each option.
        paths: A zeroed output array for the options of each path, best path first.
        path_features: A zeroed output array for the sum of the edge features of each path.

    Returns:
        The number of rows that were filled.
    """
    # A suffix is a linked list of `(edge, option, index of the remaining suffix)`, which ends at -1.
    suffix_records = [(0, 0, 0)][:0]  # The slice gives an empty list whose type numba can infer.
    # An entry is the negated score of the best complete path, the node, the suffix, and a hash of the suffix's words.
    suffix_queue = [(-lattice.node_scores[node], node, -1, 0) for node in final_nodes]
    heapq.heapify(suffix_queue)
    visited_states = {(-1, 0)}  # The dummy element gives the set its type.
    path_count = 0
    for _ in range(_MAX_STEPS_PER_WORD * paths.size):
        if not suffix_queue or path_count == len(paths):
            break
        priority, node, suffix_index, suffix_hash = heapq.heappop(suffix_queue)
        if (node, suffix_hash) in visited_states:
            continue
        visited_states.add((node, suffix_hash))

        if node == 0:  # The suffix is a complete path.
            phrase_index = 0
            while suffix_index >= 0:
                edge, option_index, suffix_index = suffix_records[suffix_index]
                paths[path_count, phrase_index] = option_index
                for column in range(path_features.shape[1]):
                    path_features[path_count, column] += lattice.edge_features[edge, column]
                phrase_index += 1
            path_count += 1
            continue

        option_index = lattice.nodes[node, LAST_OPTION_COLUMN]
        for position in range(target_phrases.shape[1] - 1, -1, -1):
            word_id = target_phrases[option_index, position]
            if word_id != 0:
                suffix_hash = (suffix_hash ^ (suffix_hash >> 29) ^ word_id) * HASH_MULTIPLIER
        edge = lattice.first_edges[node]
        while edge >= 0:
            tail_node = lattice.edges[edge, TAIL_NODE_COLUMN]
            # This is exactly 0 for the best edge, so among tied paths one is completed before another is started.
            score_loss = lattice.node_scores[node] - (lattice.node_scores[tail_node] + lattice.edge_scores[edge])
            heapq.heappush(suffix_queue, (priority + score_loss, tail_node, len(suffix_records), suffix_hash))
            suffix_records.append((edge, option_index, suffix_index))
            edge = lattice.edges[edge, NEXT_EDGE_COLUMN]
    return path_count
