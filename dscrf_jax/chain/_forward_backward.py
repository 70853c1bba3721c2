"""The forward-backward algorithm, for any semiring and with rescaling at every step.

`run_forward_backward` runs it on probabilities if the following bound shows that underflow is harmless, and in the log
domain otherwise.

Let `tiny` be the smallest normal floating-point number. Potentials are shifted to at most 1 and messages are
normalized, so one step loses less than `floor = 2 * (labels + 1) * tiny` of any label's weight to underflow. The
forward messages are therefore lower bounds. The backward pass adds `floor` at each step, so its messages are upper
bounds. Let `overlap` be the dot product of the unnormalized forward message and the backward message at a position. The
weight lost or added at that position changes the partition function by a relative error of at most
`2 * labels * floor / overlap`. The result is accepted only if every overlap is at least `sqrt(tiny)`. In float32, the
total relative error from underflow is then below `5e-19 * time * labels**2`.
"""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from dscrf_jax.chain._lattice import Lattice
from dscrf_jax.chain._scan import Recursion, ScanInputs, choose_chunk_count, run_recursion, run_with_fallback
from dscrf_jax.chain._semirings import (
    LABELS_LAST,
    LOG_SEMIRING,
    ROWS_LAST,
    ProbabilitySemiring,
    Semiring,
    replace_neginf_with_zero,
)

# The shape is `(time, rows, labels)` or `(time, labels, rows)`, depending on the layout of the semiring.
Messages = Float[Array, "time _ _"]
# Whether expected transition counts are computed for each row, summed over the rows, or not computed.
CountMode = Literal["per_row", "total"] | None

_MAX_LABELS_FOR_ROWS_LAST = 64
_MIN_ROWS_FOR_ROWS_LAST = 16


def compute_forward_messages(semiring: Semiring, lattice: Lattice) -> Messages:
    """Runs the forward recursion.

    Args:
        semiring: The arithmetic and the layout.
        lattice: Scores that have been converted to the domain and the layout of `semiring`.

    Returns:
        The weight of all path prefixes that end in each label, divided by the total weight of the prefixes that are one
        position shorter. A masked position repeats the preceding message.
    """

    def run_step(previous_message: Array, transitions: Array, step_inputs: ScanInputs) -> tuple[Array, Array]:
        is_first = semiring.add_label_axis(step_inputs.restarts)
        incoming_weights = jnp.where(
            is_first, semiring.one, _propagate_weights(semiring, previous_message, transitions)
        )
        mask = semiring.add_label_axis(step_inputs.mask)
        message = jnp.where(mask, semiring.multiply(incoming_weights, step_inputs.potentials), previous_message)
        return message, message

    recursion = Recursion(semiring, run_step, compute_carry=lambda weights, _transitions: weights)
    scan_inputs = ScanInputs(lattice.emissions, lattice.structure.mask, lattice.structure.is_first)
    return run_recursion(recursion, _append_sum_column(semiring, lattice.transitions), scan_inputs)


def compute_backward_messages(semiring: Semiring, lattice: Lattice, underflow_floor: float | None = None) -> Messages:
    """Runs the backward recursion.

    Args:
        semiring: The arithmetic and the layout.
        lattice: Scores that have been converted to the domain and the layout of `semiring`.
        underflow_floor: A value to add to every weight at every step, which makes the messages upper bounds.

    Returns:
        The weight of all path suffixes that follow each label, up to one factor per position.
    """

    def compute_carry(weights: Array, transitions: Array) -> Array:
        if underflow_floor is not None:
            weights += underflow_floor
        return _propagate_weights(semiring, weights, transitions)

    def run_step(carry: Array, transitions: Array, step_inputs: ScanInputs) -> tuple[Array, Array]:
        message = jnp.where(semiring.add_label_axis(step_inputs.restarts), semiring.one, carry)
        mask = semiring.add_label_axis(step_inputs.mask)
        next_carry = compute_carry(semiring.multiply(message, step_inputs.potentials), transitions)
        return jnp.where(mask, next_carry, message), message

    recursion = Recursion(semiring, run_step, compute_carry, reverse=True)
    scan_inputs = ScanInputs(lattice.emissions, lattice.structure.mask, lattice.structure.is_last)
    return run_recursion(recursion, _append_sum_column(semiring, lattice.transitions.swapaxes(-1, -2)), scan_inputs)


def _propagate_weights(semiring: Semiring, weights: Array, transitions: Array) -> Array:
    """Computes `normalize(weights) @ transitions`."""
    has_sum_column = transitions.shape[-1] != transitions.shape[-2]
    if not has_sum_column:
        return semiring.apply_matrix(semiring.normalize(weights), transitions)
    products = semiring.apply_matrix(weights, transitions)
    propagated_weights, weight_sums = jnp.split(products, [len(transitions)], semiring.label_axis)
    return semiring.divide(propagated_weights, weight_sums)


def _append_sum_column(semiring: Semiring, transitions: Array) -> Array:
    """Appends a column of ones to shared transition probabilities.

    The matrix product of a step then also yields the normalizer. The matrix is multiplied by a large constant, so that
    small weights lose no more to underflow than if they had been normalized before the product.
    """
    if transitions.ndim > 2 or not isinstance(semiring, ProbabilitySemiring):
        return transitions
    underflow_scale = 2 * float(jnp.finfo(transitions.dtype).tiny) ** -0.5
    return jnp.pad(transitions, ((0, 0), (0, 1)), constant_values=1) * underflow_scale


class Expectations(NamedTuple):
    """The results of forward-backward.

    The log partition function is the sum over time of the first three fields. They are separate so that a caller can
    subtract the score of a path from the shifts first, which preserves precision.

    Attributes:
        log_scales: The log of the sum of the forward message at each position.
        emission_shifts: The maximum that was subtracted from the emissions of each position.
        transition_shifts: The maximum that was subtracted from the transitions into each position.
        marginals: The posterior probability of each label, if requested.
        transition_counts: The weighted expected count of each transition, if requested. It has the shape of the
            transitions, except that `"per_row"` adds a leading axis of rows to a shared matrix.
    """

    log_scales: Float[Array, "time rows"]
    emission_shifts: Float[Array, "time rows"]
    transition_shifts: Float[Array, "time rows"]
    marginals: Float[Array, "time rows labels"] | None
    transition_counts: Float[Array, "... labels labels"] | None


class ForwardBackwardPasses(NamedTuple):
    """The forward and the backward pass over the shifted `potentials`. A masked position has an overlap of one."""

    potentials: Lattice
    emission_shifts: Float[Array, "time rows"]
    transition_shifts: Float[Array, "time rows"]
    forward_messages: Messages
    backward_messages: Messages
    overlaps: Float[Array, "time rows"]


def compute_marginals(lattice: Lattice) -> Float[Array, "time rows labels"]:
    """Computes the posterior probability of each label at each position."""
    marginals = compute_expectations(lattice, with_marginals=True, count_mode=None).marginals
    assert marginals is not None
    return marginals


def run_forward_backward[Result](
    lattice: Lattice, extract_result: Callable[[Semiring, ForwardBackwardPasses], Result]
) -> Result:
    """Runs forward-backward on probabilities, and again in the log domain if the error bound does not hold.

    It must not be differentiated, because the derivative would pass through a run that underflowed.

    Args:
        lattice: The scores.
        extract_result: Computes the result from the passes of either domain.

    Returns:
        The result of `extract_result` for the accepted passes.
    """
    semiring = _choose_probability_layout(lattice)
    # Both branches read one copy of the emissions. XLA would otherwise store a copy in each layout.
    layout_emissions = semiring.swap_layout(lattice.emissions)
    contiguous_emissions = _make_contiguous(layout_emissions)

    def run_passes(passes_semiring: Semiring) -> ForwardBackwardPasses:
        emissions = semiring.swap_layout(contiguous_emissions.reshape(layout_emissions.shape))
        return _run_passes(passes_semiring, lattice._replace(emissions=emissions))

    passes = run_passes(semiring)
    return run_with_fallback(
        _is_error_bounded(passes),
        lambda: extract_result(semiring, passes),
        lambda: extract_result(LOG_SEMIRING, run_passes(LOG_SEMIRING)),
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def compute_expectations(lattice: Lattice, with_marginals: bool, count_mode: CountMode) -> Expectations:
    """Computes the terms of the log partition function and the requested expectations. It is differentiable."""
    # The marginals leave both branches in the fast layout, so that XLA can fuse their transposition with its consumer.
    swap_layout = _choose_probability_layout(lattice).swap_layout

    def swap_marginal_layout(expectations: Expectations) -> Expectations:
        return expectations._replace(marginals=jax.tree.map(swap_layout, expectations.marginals))

    def extract_result(semiring: Semiring, passes: ForwardBackwardPasses) -> Expectations:
        return swap_marginal_layout(_extract_expectations(semiring, passes, with_marginals, count_mode))

    return swap_marginal_layout(run_forward_backward(lattice, extract_result))


@compute_expectations.defjvp
def _compute_expectations_jvp(
    with_marginals: bool, count_mode: CountMode, primals: tuple[Lattice], tangents: tuple[Lattice]
) -> tuple[Expectations, Expectations]:
    # The branch is chosen outside the differentiated function, so no derivative passes through a run that underflowed.
    semiring = _choose_probability_layout(primals[0])
    is_error_bounded = _is_error_bounded(_run_passes(semiring, lax.stop_gradient(primals[0])))

    def run_chosen_branch(lattice: Lattice) -> Expectations:
        return run_with_fallback(
            is_error_bounded,
            lambda: _extract_expectations(semiring, _run_passes(semiring, lattice), with_marginals, count_mode),
            lambda: _extract_expectations(LOG_SEMIRING, _run_passes(LOG_SEMIRING, lattice), with_marginals, count_mode),
        )

    return jax.jvp(run_chosen_branch, primals, tangents)


def _choose_probability_layout(lattice: Lattice) -> ProbabilitySemiring:
    """Returns the probability semiring with the faster layout for this lattice."""
    length, row_count, label_count = lattice.emissions.shape
    parallel_row_count = row_count * choose_chunk_count(length, row_count)
    prefers_rows_last = (
        label_count <= _MAX_LABELS_FOR_ROWS_LAST
        and parallel_row_count >= _MIN_ROWS_FOR_ROWS_LAST
        and not lattice.has_varying_transitions
    )
    return ProbabilitySemiring(ROWS_LAST if prefers_rows_last else LABELS_LAST)


def _get_underflow_floor(transitions: Array) -> float:
    """Returns `floor`, as the module docstring defines it."""
    return 2 * (transitions.shape[-1] + 1) * float(jnp.finfo(transitions.dtype).tiny)


def _is_error_bounded(passes: ForwardBackwardPasses) -> Bool[Array, "time rows"]:
    """Returns whether each overlap of a run on probabilities is large enough for the error bound."""
    return passes.overlaps >= float(jnp.finfo(passes.overlaps.dtype).tiny) ** 0.5


def _run_passes(semiring: Semiring, lattice: Lattice) -> ForwardBackwardPasses:
    """Shifts the scores to at most 0, converts them to the semiring, and runs both recursions."""
    emissions, transitions, structure = lattice
    emissions = semiring.swap_layout(emissions)
    emission_shifts = replace_neginf_with_zero(lax.stop_gradient(emissions).max(semiring.label_axis))
    transition_shifts = replace_neginf_with_zero(lax.stop_gradient(transitions).max((-1, -2)))
    potentials = Lattice(
        semiring.from_log(_subtract_max(emissions, semiring.label_axis)),
        semiring.from_log(transitions - transition_shifts[..., None, None]),
        structure,
    )
    underflow_floor = _get_underflow_floor(transitions) if isinstance(semiring, ProbabilitySemiring) else None
    forward_messages = compute_forward_messages(semiring, potentials)
    backward_messages = compute_backward_messages(semiring, potentials, underflow_floor)
    # The barrier keeps XLA from fusing this product with its sum, which would be several times slower.
    message_products = lax.optimization_barrier(semiring.multiply(forward_messages, backward_messages))
    overlaps = jnp.where(structure.mask, semiring.reduce_sum(message_products), semiring.one)
    transition_shifts = jnp.where(structure.has_transition, transition_shifts, 0)
    return ForwardBackwardPasses(
        potentials, emission_shifts, transition_shifts, forward_messages, backward_messages, overlaps
    )


def _make_contiguous(array: Float[Array, "_ _ _"]) -> Float[Array, "_ _"]:
    """Merges the first two axes, which makes XLA store a transposed array in one pass instead of two."""
    return lax.optimization_barrier(lax.collapse(array, 0, 2))


def _subtract_max(scores: Array, axis: int) -> Array:
    """Shifts the scores to a maximum of 0, unless all are minus infinity.

    The barrier gives this maximum no other consumer. XLA then runs it, the subtraction and a following exponential as
    one vectorized library call. Otherwise it fuses the exponential with a transposition, into scalar code.
    """
    scores = lax.optimization_barrier(scores)
    return scores - jnp.maximum(lax.stop_gradient(scores).max(axis, keepdims=True), jnp.finfo(scores.dtype).min)


def _extract_expectations(
    semiring: Semiring, passes: ForwardBackwardPasses, with_marginals: bool, count_mode: CountMode
) -> Expectations:
    """Computes the requested results from the messages."""
    forward_sums = semiring.reduce_sum(passes.forward_messages)
    log_scales = semiring.to_log(jnp.where(passes.potentials.structure.mask, forward_sums, semiring.one))
    # A row without a legal path never satisfies the error bound, so it occurs only in the log domain.
    has_legal_path = True if isinstance(semiring, ProbabilitySemiring) else jnp.all(log_scales != -jnp.inf, axis=0)
    marginals = extract_marginals(semiring, passes, has_legal_path) if with_marginals else None
    transition_counts = None
    if count_mode is not None:
        transition_counts = _extract_transition_counts(semiring, passes, forward_sums, has_legal_path, count_mode)
    return Expectations(log_scales, passes.emission_shifts, passes.transition_shifts, marginals, transition_counts)


def extract_marginals(
    semiring: Semiring, passes: ForwardBackwardPasses, has_legal_path: Bool[Array, " rows"] | bool
) -> Float[Array, "time rows labels"]:
    """Computes `forward * backward / overlap`, with zeros at masked positions and in rows without a legal path."""
    emissions, transitions, structure = passes.potentials
    message_products = semiring.multiply(passes.forward_messages, passes.backward_messages)
    marginals = semiring.to_probability(semiring.divide(message_products, semiring.add_label_axis(passes.overlaps)))
    is_nonzero_marginal = semiring.add_label_axis(structure.mask & has_legal_path)
    if isinstance(semiring, ProbabilitySemiring):
        # A marginal below the error bound may come from the floor alone, and an impossible label must get exactly 0.
        max_error = 2 * len(emissions) * transitions.shape[-1] * _get_underflow_floor(transitions)
        is_nonzero_marginal &= marginals > semiring.add_label_axis(max_error / passes.overlaps.min(0))
    return semiring.swap_layout(jnp.where(is_nonzero_marginal, marginals, 0))


def _extract_transition_counts(
    semiring: Semiring,
    passes: ForwardBackwardPasses,
    forward_sums: Float[Array, "time rows"],
    has_legal_path: Bool[Array, " rows"] | bool,
    count_mode: CountMode,
) -> Array:
    """Computes the expected transition counts, which are summed over time if the transitions are shared.

    At one position, the count from `i` to `j` is `source_weights[i] * transitions[i, j] * target_weights[j]`.
    """
    emissions, transitions, structure = passes.potentials
    is_log_domain = not isinstance(semiring, ProbabilitySemiring)
    sequence_weights = 1 if structure.weights is None else structure.weights
    position_weights = jnp.where(structure.has_transition & has_legal_path, sequence_weights, 0).astype(
        forward_sums.dtype
    )
    if is_log_domain:
        position_weights = jnp.log(lax.stop_gradient(position_weights))
    position_weights = semiring.divide(position_weights, passes.overlaps)
    target_weights = semiring.multiply(emissions, passes.backward_messages)
    target_weights = semiring.multiply(target_weights, semiring.add_label_axis(position_weights))
    source_weights = semiring.divide(passes.forward_messages, semiring.add_label_axis(forward_sums))
    if transitions.ndim == 2 and not is_log_domain:
        return transitions * _sum_outer_products(semiring, source_weights[:-1], target_weights[1:], count_mode)
    source_weights = jnp.roll(source_weights, 1, axis=0)

    def count_transitions(step_source_weights: Array, step_target_weights: Array) -> Array:
        outgoing_weights = semiring.multiply(step_source_weights[..., :, None], transitions)
        return semiring.to_probability(semiring.multiply(outgoing_weights, step_target_weights[..., None, :]))

    if transitions.ndim > 2:
        return count_transitions(source_weights, target_weights)

    # The log domain has no matrix product. A scan avoids an array of shape `(time, rows, labels, labels)`.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add_position_counts(counts: Array, step_weights: tuple[Array, Array]) -> tuple[Array, None]:
        return counts + count_transitions(*step_weights), None

    zero_counts = jnp.zeros((forward_sums.shape[1], *transitions.shape), source_weights.dtype)
    row_transition_counts, _ = lax.scan(add_position_counts, zero_counts, (source_weights, target_weights))
    return row_transition_counts.sum(0) if count_mode == "total" else row_transition_counts


def _sum_outer_products(
    semiring: Semiring, source_weights: Messages, target_weights: Messages, count_mode: CountMode
) -> Array:
    """Sums `outer(source, target)` over time, and for `"total"` over the rows too."""
    if count_mode == "per_row":
        row_weights = (semiring.swap_layout(weights).swapaxes(0, 1) for weights in (source_weights, target_weights))
        row_operands = (_make_contiguous(weights).reshape(weights.shape) for weights in row_weights)
        return jnp.einsum("rti,rtj->rij", *row_operands, precision=lax.Precision.HIGHEST)
    has_rows_last = semiring.label_axis == ROWS_LAST
    input_subscripts = "tir,tjr" if has_rows_last else "tri,trj"
    operands = lax.optimization_barrier((source_weights, target_weights))
    if has_rows_last and source_weights.shape[-1] >= _MIN_ROWS_FOR_ROWS_LAST:
        # With the rows last, one matrix product per position needs no transposes.
        return jnp.einsum(f"{input_subscripts}->tij", *operands, precision=lax.Precision.HIGHEST).sum(0)
    return jnp.einsum(f"{input_subscripts}->ij", *operands, precision=lax.Precision.HIGHEST)
