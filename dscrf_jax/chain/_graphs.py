"""Forward-backward and Viterbi on sparse graphs, in which each state has only a few incoming arcs.

Time and memory are proportional to the number of arcs instead of the square of the number of states. Each row of a
batch may have its own graph.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from dscrf_jax.chain._lattice import PositionFlags
from dscrf_jax.chain._semirings import LOG_SEMIRING, MaxSemiring, Semiring, replace_neginf_with_zero
from dscrf_jax.errors import InputError

StateEmissions = Float[ArrayLike, "*#batch time states"]
_RowEmissions = Float[Array, "time states"]
_RowMask = Bool[Array, " time"]


class Graph(NamedTuple):
    """A weighted graph of states, stored as a list of incoming arcs of equal length for each state.

    Attributes:
        sources: `sources[a, s]` is the source state of arc `a` into state `s`. The shape is `(*batch, arcs, states)`.
        scores: The score of each arc, `(*batch, arcs, states)`. An unused arc has the score minus infinity.
        start: The score of starting in each state, `(*batch, states)`.
        end: The score of ending in each state, `(*batch, states)`.
    """

    sources: Int[Array | np.ndarray, "*batch arcs states"]
    scores: Float[Array | np.ndarray, "*batch arcs states"]
    start: Float[Array | np.ndarray, "*batch states"]
    end: Float[Array | np.ndarray, "*batch states"]


@jax.jit
def graph_log_partition(
    emissions: StateEmissions, graph: Graph, *, mask: PositionFlags = None
) -> Float[Array, "*#batch"]:
    """Computes `log Z = log sum_y exp(score(y))` over the paths of a graph.

    The gradient with respect to `emissions` is the state marginals, and the gradient with respect to `graph.scores` is
    the expected count of each arc.

    Args:
        emissions: The score of each state at each position, `(*batch, time, states)`.
        graph: The arcs and the start and end scores. Its batch axes broadcast against those of `emissions`.
        mask: Boolean `(*batch, time)`, false at positions to skip.

    Returns:
        `log Z` of each row, `(*batch,)`. It is 0 for an empty row, and minus infinity for a row without a legal path.

    Raises:
        InputError: The shapes of the arguments do not match.
    """

    def compute_row_log_partition(row_emissions: _RowEmissions, row_mask: _RowMask, row_graph: Graph) -> Array:
        log_partition, _ = _run_forward_pass(LOG_SEMIRING, row_emissions, row_mask, row_graph)
        return log_partition

    return _map_rows(compute_row_log_partition, emissions, graph, mask, output_signature="()")


@jax.jit
def graph_marginals(
    emissions: StateEmissions, graph: Graph, *, mask: PositionFlags = None
) -> Float[Array, "*#batch time states"]:
    """Computes the posterior probability of each state at each position, as `d log Z / d emissions`.

    Args:
        emissions: The score of each state at each position, `(*batch, time, states)`.
        graph: The arcs and the start and end scores. Its batch axes broadcast against those of `emissions`.
        mask: Boolean `(*batch, time)`, false at positions to skip.

    Returns:
        Probabilities with the shape of `emissions`. They are 0 at masked positions and in rows without a legal path.

    Raises:
        InputError: The shapes of the arguments do not match.

    References:
        Eisner, 2016. Inside-Outside and Forward-Backward Algorithms Are Just Backprop.
    """

    def sum_log_partitions(emissions: Array) -> Array:
        return replace_neginf_with_zero(graph_log_partition(emissions, graph, mask=mask)).sum()

    return jax.grad(sum_log_partitions)(jnp.asarray(emissions, jnp.result_type(emissions, jnp.float32)))


@jax.jit
def graph_viterbi(
    emissions: StateEmissions, graph: Graph, *, mask: PositionFlags = None
) -> tuple[Int[Array, "*#batch time"], Float[Array, "*#batch"]]:
    """Finds the path of a graph with the highest score, with the Viterbi algorithm.

    Args:
        emissions: The score of each state at each position, `(*batch, time, states)`.
        graph: The arcs and the start and end scores. Its batch axes broadcast against those of `emissions`.
        mask: Boolean `(*batch, time)`, false at positions to skip.

    Returns:
        The states, `(*batch, time)`, and their score, `(*batch,)`. The states are -1 at masked positions and in rows
        without a legal path.

    Raises:
        InputError: The shapes of the arguments do not match.

    Examples:
        >>> left_to_right = Graph(jnp.array([[0, 1], [0, 0]]), jnp.zeros((2, 2)), *jnp.log(jnp.eye(2)))
        >>> graph_viterbi(jnp.array([[0.0, 9.0], [1.0, 0.0], [9.0, 0.0]]), left_to_right)[0].tolist()
        [0, 0, 1]
    """
    return _map_rows(_find_best_path, emissions, graph, mask, output_signature="(t),()")


def _map_rows[Result](
    row_function: Callable[[Array, Array, Graph], Result],
    emissions: ArrayLike,
    graph: Graph,
    mask: PositionFlags,
    output_signature: str,
) -> Result:
    """Vectorizes a function of the emissions, the mask and the graph of one row over the batch axes."""
    dtype = jnp.result_type(emissions, graph.scores, jnp.float32)
    emissions = jnp.asarray(emissions, dtype)
    graph_scores = [jnp.asarray(scores, dtype) for scores in (graph.scores, graph.start, graph.end)]
    mask = jnp.ones(emissions.shape[:-1], bool) if mask is None else jnp.asarray(mask, bool)
    vectorized_function = jnp.vectorize(
        lambda row_emissions, row_mask, *graph_fields: row_function(row_emissions, row_mask, Graph(*graph_fields)),
        signature=f"(t,s),(t),(a,s),(a,s),(s),(s)->{output_signature}",
    )
    try:
        return vectorized_function(emissions, mask, graph.sources, *graph_scores)
    except ValueError as error:
        raise InputError(f"the shapes of emissions, mask and graph do not match: {error}") from None


def _run_forward_pass(
    semiring: Semiring, emissions: _RowEmissions, mask: _RowMask, graph: Graph
) -> tuple[Float[Array, ""], Float[Array, "time+1 states"]]:
    """Returns the semiring sum over all paths, and the rescaled forward message before each position and at the end."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def run_step(previous_message: Array, step_inputs: tuple[Array, Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        step_emissions, is_unmasked, is_first = step_inputs
        arc_weights = previous_message.at[graph.sources].get(mode="clip", wrap_negative_indices=False) + graph.scores
        incoming_weights = jnp.where(is_first, graph.start, semiring.reduce_sum(arc_weights, 0))
        state_weights = incoming_weights + jnp.where(is_unmasked, step_emissions, 0)
        score_shift = jnp.where(is_unmasked, replace_neginf_with_zero(lax.stop_gradient(state_weights.max())), 0)
        message = jnp.where(is_unmasked, state_weights - score_shift, previous_message)
        return message, (score_shift, previous_message)

    scan_inputs = (emissions, mask, jnp.cumsum(mask) == 1)
    final_message, (score_shifts, previous_messages) = lax.scan(run_step, jnp.zeros_like(graph.start), scan_inputs)
    total_score = jnp.where(mask.any(), semiring.reduce_sum(final_message + graph.end, 0) + score_shifts.sum(), 0)
    return total_score, jnp.concatenate([previous_messages, final_message[None]])


def _find_best_path(
    emissions: _RowEmissions, mask: _RowMask, graph: Graph
) -> tuple[Int[Array, " time"], Float[Array, ""]]:
    """Returns the best path of one row and its score."""
    best_score, forward_messages = _run_forward_pass(MaxSemiring(), emissions, mask, graph)

    def find_previous_state(state: Array, step_inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        previous_message, is_unmasked = step_inputs
        source_states = graph.sources[:, state].astype(state.dtype)
        best_arc = (previous_message[source_states] + graph.scores[:, state]).argmax()
        return jnp.where(is_unmasked, source_states[best_arc], state), state

    final_state = (forward_messages[-1] + graph.end).argmax()
    _, path = lax.scan(find_previous_state, final_state, (forward_messages[:-1], mask), reverse=True)
    return jnp.where(mask & (best_score > -jnp.inf), path, -1), best_score
