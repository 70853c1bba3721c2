"""The lexical prefix tree of the decoder, with unigram LM look-ahead."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from dscrf_jax import batching, ngram
from dscrf_jax.speech._alignment import HmmTopology
from dscrf_jax.speech._lexicon import SILENCE_STATES, Lexicon

SILENCE_WORD_ID = -1


class LexicalTree(NamedTuple):
    """A trie of senone sequences, in which words with a common prefix share nodes. Node 0 is the non-emitting root.

    Attributes:
        senones: The senone of each node.
        child_offsets: The children of node `n` are the nodes `child_offsets[n]:child_offsets[n + 1]`.
        word_offsets: The words that end in node `n` are `word_ids[word_offsets[n]:word_offsets[n + 1]]`.
        word_ids: Ids in the language model's vocabulary, or `SILENCE_WORD_ID`.
        lm_lookahead_scores: The highest unigram log probability of the words that are reachable from each node.
        self_loop_log_probs: The log probability of staying in each node.
        exit_log_probs: The log probability of leaving each node.
    """

    senones: Int[np.ndarray, " nodes"]
    child_offsets: Int[np.ndarray, " nodes+1"]
    word_offsets: Int[np.ndarray, " nodes+1"]
    word_ids: Int[np.ndarray, " word_ends"]
    lm_lookahead_scores: Float[np.ndarray, " nodes"]
    self_loop_log_probs: Float[np.ndarray, " nodes"]
    exit_log_probs: Float[np.ndarray, " nodes"]


def build_lexical_tree(
    vocabulary: Sequence[str | None], lm: ngram.Model, lexicon: Lexicon, topology: HmmTopology
) -> LexicalTree:
    """Builds the tree of silence and of every word that can be recognized.

    Args:
        vocabulary: The lexicon entry of each word of `lm`, or None if it has none.
        lm: The language model, whose unigrams give the look-ahead scores.
        lexicon: The pronunciations.
        topology: The state tying and the transitions.

    Returns:
        The tree.
    """
    pronunciations = _list_senone_sequences(vocabulary, lexicon, topology)
    prefix_set = {senones[:length] for senones, _ in pronunciations for length in range(len(senones) + 1)}
    # Breadth-first order makes the children of each node contiguous.
    senone_prefixes = sorted(prefix_set, key=lambda prefix: (len(prefix), prefix))
    nodes_by_prefix = {prefix: node for node, prefix in enumerate(senone_prefixes)}
    parent_nodes = np.array([nodes_by_prefix[prefix[:-1]] for prefix in senone_prefixes])
    end_nodes, word_ids = np.array(sorted((nodes_by_prefix[senones], word_id) for senones, word_id in pronunciations)).T

    lm_lookahead_scores = np.full(len(senone_prefixes), -np.inf)
    unigram_log_probs = np.where(word_ids == SILENCE_WORD_ID, 0, lm.log_probs[1 + word_ids])
    np.maximum.at(lm_lookahead_scores, end_nodes, unigram_log_probs)
    for node in range(len(senone_prefixes) - 1, 0, -1):
        lm_lookahead_scores[parent_nodes[node]] = max(
            lm_lookahead_scores[parent_nodes[node]], lm_lookahead_scores[node]
        )

    node_senones = np.array([0, *(prefix[-1] for prefix in senone_prefixes[1:])], np.int32)
    node_boundaries = np.arange(len(senone_prefixes) + 1)
    self_loop_probs = topology.self_loop_probs[node_senones]
    return LexicalTree(
        senones=node_senones,
        child_offsets=(1 + np.searchsorted(parent_nodes[1:], node_boundaries)).astype(np.int32),
        word_offsets=np.searchsorted(end_nodes, node_boundaries).astype(np.int32),
        word_ids=word_ids.astype(np.int32),
        lm_lookahead_scores=lm_lookahead_scores,
        self_loop_log_probs=np.log(self_loop_probs),
        exit_log_probs=np.log1p(-self_loop_probs),
    )


def _list_senone_sequences(
    vocabulary: Sequence[str | None], lexicon: Lexicon, topology: HmmTopology
) -> set[tuple[tuple[int, ...], int]]:
    """Returns the senones and the word id of silence and of each pronunciation."""
    word_ids = [SILENCE_WORD_ID]
    state_sequences = [SILENCE_STATES]
    for word_id, word in enumerate(vocabulary):
        if word:
            for states in lexicon.get_pronunciation_states(word):
                word_ids.append(word_id)
                state_sequences.append(states)
    all_senones = topology.tree.find_senones(np.concatenate(state_sequences))
    senone_sequences = batching.split_sequences(all_senones, list(map(len, state_sequences)))
    return {(tuple(senones.tolist()), word_id) for senones, word_id in zip(senone_sequences, word_ids, strict=True)}
