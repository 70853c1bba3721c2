"""A language model as a finite-state automaton with back-off arcs, for decoders."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from dscrf_jax.ngram._model import END, ROOT, START, Model


class Automaton(NamedTuple):
    """A deterministic automaton whose states are the histories that a model distinguishes.

    State 0 is the empty history, and its arc `w` is for word id `w`. Word ids index `Model.words`.

    Attributes:
        first_arcs: Offsets of shape `(states + 1,)`. State `s` has the arcs `first_arcs[s]:first_arcs[s + 1]`.
        words: The word id of each arc, ascending within a state, shape `(arcs,)`.
        log_probs: The log probability of each arc, shape `(arcs,)`.
        next_states: The target state of each arc, shape `(arcs,)`. An arc for `</s>` leads to state 0.
        backoffs: The log weight that a state adds for a word that has no arc, shape `(states,)`.
        backoff_states: The state in which such a word is looked up next, shape `(states,)`. It has a lower index.
        start_state: The state after `<s>`.
        end_word: The id of `</s>`.
    """

    first_arcs: Int[np.ndarray, " states+1"]
    words: Int[np.ndarray, " arcs"]
    log_probs: Float[np.ndarray, " arcs"]
    next_states: Int[np.ndarray, " arcs"]
    backoffs: Float[np.ndarray, " states"]
    backoff_states: Int[np.ndarray, " states"]
    start_state: int
    end_word: int


def automaton(model: Model) -> Automaton:
    """Converts a model to the arrays that `dscrf_jax.ngram.stepping.step` walks.

    Args:
        model: The language model.

    Returns:
        The equivalent automaton, in int32 and float32.
    """
    is_state = model.backoffs != 0
    is_state[model.history_nodes[1:]] = True
    state_by_node = np.cumsum(is_state) - 1
    for level in model.levels:  # An n-gram with no extension and no back-off weight shares the state of its suffix.
        state_by_node[level] = np.where(is_state[level], state_by_node[level], state_by_node[model.suffix_nodes[level]])
    state_nodes = np.flatnonzero(is_state)
    end_word_id = model.ids_by_word[END]
    return Automaton(
        first_arcs=np.searchsorted(model.history_nodes[1:], np.append(state_nodes, len(state_by_node))).astype(
            np.int32
        ),
        words=model.last_word_ids[1:].astype(np.int32),
        log_probs=model.log_probs[1:].astype(np.float32),
        next_states=np.where(model.last_word_ids == end_word_id, ROOT, state_by_node)[1:].astype(np.int32),
        backoffs=model.backoffs[state_nodes].astype(np.float32),
        backoff_states=state_by_node[model.suffix_nodes[state_nodes]].astype(np.int32),
        start_state=int(state_by_node[1 + model.ids_by_word[START]]),
        end_word=end_word_id,
    )
