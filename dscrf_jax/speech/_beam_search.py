"""Time-synchronous token passing over one copy of the lexical tree per LM state (section 2.7 of Ney, 2009).

The set of active tokens depends on the data at every frame, so the search cannot be written as array operations, and
numba compiles it.
"""

import numpy as np

from dscrf_jax.ngram import Automaton
from dscrf_jax.ngram.stepping import compile_with_numba, step
from dscrf_jax.speech._lexical_tree import SILENCE_WORD_ID, LexicalTree

# A token is a partial hypothesis: a tree node, an LM state, and the lattice junction at which its word began.
_TOKEN_DTYPE = np.dtype(
    [("node", np.int32), ("lm_state", np.int32), ("start_junction", np.int32), ("score", float)], align=True
)
# `Lattice` documents these two. A junction's `history` is its LM state.
_JUNCTION_DTYPE = np.dtype([("time", np.int32), ("history", np.int32), ("score", float), ("final", float)], align=True)
_ARC_DTYPE = np.dtype(
    [("source", np.int32), ("target", np.int32), ("word", np.int32), ("acoustic", float), ("language", float)],
    align=True,
)
_HISTOGRAM_BIN_COUNT = 128


@compile_with_numba
def run_beam_search(
    acoustic_scores: np.ndarray,
    tree: LexicalTree,
    lm: Automaton,
    lm_scale: float,
    word_penalty: float,
    beam_width: float,
    max_tokens: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Decodes one utterance into a word lattice. Word ends with the same time and LM state are recombined.

    Args:
        acoustic_scores: The acoustic scores, shape `(time, senones)`.
        tree: The lexical tree.
        lm: The language model.
        lm_scale: The weight of the LM log probabilities.
        word_penalty: The amount that each word subtracts from the score.
        beam_width: Tokens that score this much below the best token of a frame are pruned.
        max_tokens: The approximate number of tokens that histogram pruning keeps at each frame.

    Returns:
        The junctions and the arcs of the lattice, each in order of time.
    """
    junctions = np.empty(256, _JUNCTION_DTYPE)
    junctions[0].time = 0
    junctions[0].history = lm.start_state
    junctions[0].score = 0.0
    junction_count = 1
    first_new_junction = 0  # The junctions from this index on were created at the previous frame.
    arcs = np.empty(1024, _ARC_DTYPE)
    arc_count = 0
    tokens = np.empty(64, _TOKEN_DTYPE)
    next_tokens = np.empty(64, _TOKEN_DTYPE)
    token_count = 0
    hash_table = np.empty(64, np.int32)
    latest_junction_by_lm_state = np.zeros(len(lm.backoffs), np.int32)

    for time_index in range(len(acoustic_scores)):
        max_successors = (junction_count - first_new_junction) * (tree.child_offsets[1] - tree.child_offsets[0])
        for index in range(token_count):
            max_successors += 1 + tree.child_offsets[tokens[index].node + 1] - tree.child_offsets[tokens[index].node]
        hash_table_size = 16
        while hash_table_size < 2 * max_successors:
            hash_table_size *= 2
        next_tokens = _ensure_capacity(next_tokens, max_successors)
        hash_table = _ensure_capacity(hash_table, hash_table_size)
        successor_count, best_score = _propagate_tokens(
            acoustic_scores[time_index],
            tree,
            lm_scale,
            beam_width,
            tokens[:token_count],
            junctions[:junction_count],
            first_new_junction,
            next_tokens,
            hash_table[:hash_table_size],
        )

        pruning_threshold = best_score - beam_width
        if successor_count > max_tokens:
            histogram_threshold = _find_histogram_threshold(
                next_tokens[:successor_count], max_tokens, best_score, beam_width
            )
            pruning_threshold = max(pruning_threshold, histogram_threshold)
        token_count = 0
        word_end_count = 0
        for index in range(successor_count):
            if next_tokens[index].score >= pruning_threshold:
                node = next_tokens[index].node
                next_tokens[token_count] = next_tokens[index]
                token_count += 1
                word_end_count += tree.word_offsets[node + 1] - tree.word_offsets[node]
        tokens, next_tokens = next_tokens, tokens

        first_new_junction = junction_count
        junctions = _ensure_capacity(junctions, junction_count + word_end_count)
        arcs = _ensure_capacity(arcs, arc_count + word_end_count)
        word_end_threshold = pruning_threshold if time_index < len(acoustic_scores) - 1 else -np.inf
        junction_count, arc_count = _emit_word_ends(
            tokens[:token_count],
            tree,
            lm,
            lm_scale,
            word_penalty,
            word_end_threshold,
            time_index + 1,
            junctions,
            junction_count,
            arcs,
            arc_count,
            latest_junction_by_lm_state,
        )

    # The latest junctions are final. If the audio stops inside a word, they are those of the previous word.
    for index in range(junction_count):
        is_final = junctions[index].time == junctions[junction_count - 1].time
        junctions[index].final = step(lm, junctions[index].history, lm.end_word)[0] if is_final else -np.inf
    return junctions[:junction_count], arcs[:arc_count]


@compile_with_numba
def _propagate_tokens(
    frame_scores: np.ndarray,
    tree: LexicalTree,
    lm_scale: float,
    beam_width: float,
    tokens: np.ndarray,
    junctions: np.ndarray,
    first_new_junction: int,
    next_tokens: np.ndarray,
    hash_table: np.ndarray,
) -> tuple[int, float]:
    """Advances every token by one frame, and starts a token in the root for each new junction.

    Successors with the same node and LM state are recombined through `hash_table`, which uses linear probing and has a
    power-of-two size. Returns the number of successors in `next_tokens`, and their best score.
    """
    hash_table[:] = -1
    slot_mask = len(hash_table) - 1
    successor_count = 0
    best_score = -np.inf
    for index in range(len(tokens) + len(junctions) - first_new_junction):
        if index < len(tokens):
            node = tokens[index].node
            lm_state = tokens[index].lm_state
            start_junction = tokens[index].start_junction
            token_score = tokens[index].score
            exit_score = token_score + tree.exit_log_probs[node] - lm_scale * tree.lm_lookahead_scores[node]
        else:
            node = 0
            start_junction = first_new_junction + index - len(tokens)
            lm_state = junctions[start_junction].history
            token_score = -np.inf
            exit_score = junctions[start_junction].score
        # Except in the root, the index before the first child stands for the self-loop.
        for child_node in range(tree.child_offsets[node] - (node > 0), tree.child_offsets[node + 1]):
            if child_node < tree.child_offsets[node]:
                next_node = node
                next_score = token_score + tree.self_loop_log_probs[node]
            else:
                next_node = child_node
                next_score = exit_score + lm_scale * tree.lm_lookahead_scores[child_node]
            next_score += frame_scores[tree.senones[next_node]]
            if next_score < best_score - beam_width:
                continue
            best_score = max(best_score, next_score)
            hash_slot = (next_node * 40503 + lm_state * 2654435761) & slot_mask
            while hash_table[hash_slot] >= 0 and (
                next_tokens[hash_table[hash_slot]].node != next_node
                or next_tokens[hash_table[hash_slot]].lm_state != lm_state
            ):
                hash_slot = (hash_slot + 1) & slot_mask
            if hash_table[hash_slot] < 0:
                hash_table[hash_slot] = successor_count
                successor_count += 1
            elif next_tokens[hash_table[hash_slot]].score >= next_score:
                continue
            successor = next_tokens[hash_table[hash_slot]]
            successor.node = next_node
            successor.lm_state = lm_state
            successor.start_junction = start_junction
            successor.score = next_score
    return successor_count, best_score


@compile_with_numba
def _emit_word_ends(
    tokens: np.ndarray,
    tree: LexicalTree,
    lm: Automaton,
    lm_scale: float,
    word_penalty: float,
    pruning_threshold: float,
    end_frame: int,
    junctions: np.ndarray,
    junction_count: int,
    arcs: np.ndarray,
    arc_count: int,
    latest_junction_by_lm_state: np.ndarray,
) -> tuple[int, int]:
    """Appends an arc per word end that scores at least `pruning_threshold`. Returns the junction and arc counts."""
    first_new_junction = junction_count
    for index in range(len(tokens)):
        token = tokens[index]
        exit_score = token.score + tree.exit_log_probs[token.node] - lm_scale * tree.lm_lookahead_scores[token.node]
        for word_end_index in range(tree.word_offsets[token.node], tree.word_offsets[token.node + 1]):
            word_id = tree.word_ids[word_end_index]
            lm_log_prob = 0.0
            lm_state = token.lm_state
            total_score = exit_score
            if word_id != SILENCE_WORD_ID:
                lm_log_prob, lm_state = step(lm, lm_state, word_id)
                total_score += lm_scale * lm_log_prob - word_penalty
            if total_score < pruning_threshold:
                continue
            if latest_junction_by_lm_state[lm_state] < first_new_junction:
                junctions[junction_count].time = end_frame
                junctions[junction_count].history = lm_state
                junctions[junction_count].score = total_score
                latest_junction_by_lm_state[lm_state] = junction_count
                junction_count += 1
            target_junction = latest_junction_by_lm_state[lm_state]
            junctions[target_junction].score = max(junctions[target_junction].score, total_score)
            arc = arcs[arc_count]
            arc_count += 1
            arc.source = token.start_junction
            arc.target = target_junction
            arc.word = word_id
            arc.acoustic = exit_score - junctions[token.start_junction].score
            arc.language = lm_log_prob
    return junction_count, arc_count


@compile_with_numba
def _find_histogram_threshold(tokens: np.ndarray, max_tokens: int, best_score: float, beam_width: float) -> float:
    """Returns a score that about `max_tokens` of the tokens exceed."""
    score_range = 0.0
    for index in range(len(tokens)):
        score_range = max(score_range, min(beam_width, best_score - tokens[index].score))
    token_counts_by_bin = np.zeros(_HISTOGRAM_BIN_COUNT + 1, np.int64)
    bin_width = score_range / _HISTOGRAM_BIN_COUNT + 1e-9
    for index in range(len(tokens)):
        token_counts_by_bin[int(min(score_range, best_score - tokens[index].score) / bin_width)] += 1
    bin_count = 1
    while bin_count < len(token_counts_by_bin) and token_counts_by_bin[bin_count - 1] < max_tokens:
        token_counts_by_bin[bin_count] += token_counts_by_bin[bin_count - 1]
        bin_count += 1
    return best_score - bin_count * bin_width


@compile_with_numba
def _ensure_capacity(array: np.ndarray, min_size: int) -> np.ndarray:
    """Returns `array` if it has at least `min_size` elements, and otherwise a larger copy."""
    if len(array) >= min_size:
        return array
    larger_array = np.empty(2 * min_size, array.dtype)
    for index in range(len(array)):
        larger_array[index] = array[index]
    return larger_array


@compile_with_numba
def relax_arcs(
    source_junctions: np.ndarray, target_junctions: np.ndarray, arc_scores: np.ndarray, junction_scores: np.ndarray
) -> np.ndarray:
    """Runs Viterbi over topologically sorted arcs.

    Updates `junction_scores` in place to the score of the best path into each, and returns that path's last arc.
    """
    best_arc_by_junction = np.zeros(len(junction_scores), np.int64)
    for arc_index in range(len(arc_scores)):
        path_score = junction_scores[source_junctions[arc_index]] + arc_scores[arc_index]
        if path_score > junction_scores[target_junctions[arc_index]]:
            junction_scores[target_junctions[arc_index]] = path_score
            best_arc_by_junction[target_junctions[arc_index]] = arc_index
    return best_arc_by_junction
