"""The language model lookup that numba-compiled decoders call. Importing this module needs numba."""

from collections.abc import Callable
from typing import Any

from dscrf_jax.errors import import_optional
from dscrf_jax.ngram._automaton import Automaton
from dscrf_jax.ngram._model import NEVER

__all__ = ["step"]


def compile_with_numba(function: Callable[..., object]) -> Any:
    """Compiles a function with `numba.njit`, so that it releases the GIL and follows NumPy's error model.

    Args:
        function: A function in the subset of Python that numba supports.

    Returns:
        The numba dispatcher. It caches the machine code on disk if a cache directory is writable.

    Raises:
        DscrfError: numba is not installed.
    """
    njit = import_optional("numba", "translation").njit
    try:
        return njit(function, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:
        return njit(function, nogil=True, error_model="numpy")


@compile_with_numba
def step(machine: Automaton, state: int, word: int) -> tuple[float, int]:
    """Scores one word, by binary search in the state's arcs and backing off until the word has an arc.

    Args:
        machine: The result of `ngram.automaton`.
        state: The current state. A sentence begins in `machine.start_state`.
        word: A word id. Id -1 scores `NEVER`.

    Returns:
        The word's log probability, and the next state.
    """
    if word < 0:
        return NEVER, 0
    backoff_sum = 0.0
    while state:
        low_arc = machine.first_arcs[state]
        arc_stop = machine.first_arcs[state + 1]
        high_arc = arc_stop
        while low_arc < high_arc:
            middle_arc = (low_arc + high_arc) >> 1
            if machine.words[middle_arc] < word:
                low_arc = middle_arc + 1
            else:
                high_arc = middle_arc
        if low_arc < arc_stop and machine.words[low_arc] == word:
            return backoff_sum + machine.log_probs[low_arc], machine.next_states[low_arc]
        backoff_sum += machine.backoffs[state]
        state = machine.backoff_states[state]
    return backoff_sum + machine.log_probs[word], machine.next_states[word]
