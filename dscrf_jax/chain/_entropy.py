"""The entropy of the distribution over paths, and its derivative.

The posterior `p(y)` is itself a Markov chain, so its entropy is a sum of local conditional entropies. The shorter
formula `log Z - E[score]` subtracts one large total from another, which would lose precision on long sequences.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dscrf_jax.chain._forward_backward import (
    Expectations,
    ForwardBackwardPasses,
    Messages,
    compute_expectations,
    extract_marginals,
    run_forward_backward,
)
from dscrf_jax.chain._lattice import (
    BoundaryScores,
    Emissions,
    Lattice,
    PositionFlags,
    RowArguments,
    Transitions,
    build_lattice,
    map_row_blocks,
)
from dscrf_jax.chain._losses import compute_loss_tangent
from dscrf_jax.chain._semirings import (
    LOG_SEMIRING,
    ROWS_LAST,
    ProbabilitySemiring,
    Semiring,
    normalize_log_scores,
    replace_neginf_with_zero,
)

# A label with a higher marginal is dominant. The threshold is above 1/2, so a position has at most one such label.
_MIN_DOMINANT_MARGINAL = 2 / 3


@jax.jit
def entropy(
    emissions: Emissions,
    transitions: Transitions,
    *,
    mask: PositionFlags = None,
    start: BoundaryScores = None,
    end: BoundaryScores = None,
    resets: PositionFlags = None,
) -> Float[Array, "*batch"]:
    """Computes the entropy of the distribution over paths.

        H(y) = -sum_y p(y) log p(y) = H(y_T) + sum_{t>1} H(y_{t-1} | y_t)

    Args:
        emissions: The score of each label at each position, `(*batch, time, labels)`.
        transitions: `transitions[i, j]` is the score of label `i` followed by label `j`. The shape is
            `(labels, labels)` or `(*batch or 1, time or 1, labels, labels)`.
        mask: Boolean `(*batch, time)`, false at positions to skip.
        start: The score of each label at the start of a sequence, `(labels,)`.
        end: The score of each label at the end of a sequence, `(labels,)`.
        resets: Boolean `(*batch, time)`, true where a new sequence starts within a row.

    Returns:
        The entropy of each row in nats, `(*batch,)`. It is 0 for a row without a legal path.

    Raises:
        InputError: The shapes of the arguments do not match.

    Examples:
        >>> round(float(jnp.exp(entropy(jnp.zeros((3, 2)), jnp.zeros((2, 2))))))
        8

    References:
        Mann and McCallum, 2007. Efficient Computation of Entropy Gradient for Semi-Supervised Conditional Random
        Fields.
    """

    def compute_block_entropies(block: RowArguments) -> Array:
        return _compute_entropies(build_lattice(block, transitions, start, end)).reshape(block.batch_shape)

    return map_row_blocks(
        compute_block_entropies, RowArguments(emissions=emissions, mask=mask, resets=resets), transitions
    )


@jax.custom_jvp
def _compute_entropies(lattice: Lattice) -> Float[Array, " rows"]:
    """Computes the entropy of each row."""

    def sum_entropy_terms(semiring: Semiring, passes: ForwardBackwardPasses) -> Float[Array, " rows"]:
        if isinstance(semiring, ProbabilitySemiring):
            return jnp.maximum(_compute_terms_on_probabilities(semiring, passes).sum(0), 0)
        return _compute_terms_in_log_domain(passes).sum(0)

    return run_forward_backward(lattice, sum_entropy_terms)


@_compute_entropies.defjvp
def _compute_entropies_jvp(primals: tuple[Lattice], tangents: tuple[Lattice]) -> tuple[Array, Array]:
    # The gradient of the entropy is `-Cov(score, features)`. That is the derivative of the expected features in the
    # direction of the negated scores.
    [lattice] = primals

    def compute_expected_features(emissions: Array, transitions: Array) -> Expectations:
        return compute_expectations(Lattice(emissions, transitions, lattice.structure), True, "per_row")

    direction = (_compute_score_deficits(lattice.emissions, -1), _compute_score_deficits(lattice.transitions, (-1, -2)))
    _, gradients = jax.jvp(compute_expected_features, (lattice.emissions, lattice.transitions), direction)
    return _compute_entropies(lattice), compute_loss_tangent(lattice, gradients, tangents[0])


def _compute_score_deficits(scores: Array, axes: int | tuple[int, ...]) -> Array:
    """Returns `max - scores`, or 0 for a score that is forbidden or so low that a sum of deficits could overflow."""
    deficits = lax.stop_gradient(scores).max(axes, keepdims=True) - scores
    return jnp.where(deficits < float(jnp.finfo(scores.dtype).max) ** 0.5, deficits, 0)


def _compute_terms_on_probabilities(semiring: Semiring, passes: ForwardBackwardPasses) -> Float[Array, "time rows"]:
    """Computes `H(y_t | y_{t+1})`, or `H(y_t)` at the last position of a sequence, with matrix products.

    Let `a` be the filtered distribution at `t`, `T` the transition probabilities, and `m = a @ T`. Then

        H(y_t | y_{t+1}) = sum_ij p(y_t = i, y_{t+1} = j) * (log m[j] - log a[i] - log T[i, j])

    For a dominant label `i`, the three logarithms almost cancel. Its terms therefore use the equal expression
    `log1p(r[j] / d[j])`, where `d` is its contribution to `m` and `r` is that of the remaining labels. The rounding
    error is then proportional to the probability of the remaining labels, and not to 1.
    """
    emissions, transitions, structure = passes.potentials
    tiny = float(jnp.finfo(emissions.dtype).tiny)  # It makes `0 * log(0)` equal to 0.
    # A masked position repeats the messages of its predecessor, so it can be the source of a transition.
    is_source = jnp.roll(structure.has_transition, -1, 0)
    filtered_probs = semiring.normalize(passes.forward_messages)
    marginals = semiring.normalize(lax.optimization_barrier(passes.forward_messages * passes.backward_messages))
    is_dominant = semiring.add_label_axis(is_source) & (marginals > _MIN_DOMINANT_MARGINAL)
    source_terms = _sum_labels(semiring, jnp.where(is_dominant, 0, -marginals * jnp.log(filtered_probs + tiny)))

    if passes.potentials.has_varying_transitions:
        transitions = transitions[1:]
    remaining_probs = jnp.where(is_dominant, 0, filtered_probs)[:-1]
    dominant_weights = _apply_transitions(semiring, jnp.where(is_dominant, filtered_probs, 0)[:-1], transitions)
    remaining_weights = _apply_transitions(semiring, remaining_probs, transitions)
    weighted_log_ratios = (
        dominant_weights * jnp.log1p(remaining_weights / (dominant_weights + tiny))
        + remaining_weights * jnp.log(dominant_weights + remaining_weights + tiny)
        - _apply_transitions(semiring, remaining_probs, transitions * jnp.log(transitions + tiny))
    )
    target_weights = emissions[1:] * passes.backward_messages[1:]
    target_terms = _sum_labels(semiring, weighted_log_ratios * target_weights) / passes.overlaps[1:]
    target_terms = jnp.pad(target_terms, ((0, 1), (0, 0)))
    return jnp.where(is_source, source_terms + target_terms, jnp.where(structure.is_last, source_terms, 0))


def _sum_labels(semiring: Semiring, terms: Messages) -> Float[Array, "time rows"]:
    """Sums over the labels. The barrier keeps XLA from fusing the terms with their sum, which is slower."""
    return semiring.reduce_sum(lax.optimization_barrier(terms))


def _apply_transitions(semiring: Semiring, weights: Messages, transitions: Array) -> Messages:
    """Computes `weights @ transitions` at all positions."""
    if transitions.ndim > 2:
        return jnp.einsum("tri,trij->trj", weights, transitions, precision=lax.Precision.HIGHEST)
    if semiring.label_axis == ROWS_LAST:
        matrices = jnp.broadcast_to(transitions.T, (len(weights), *transitions.shape))
        return jnp.matmul(matrices, weights, precision=lax.Precision.HIGHEST)
    return jnp.matmul(weights, transitions, precision=lax.Precision.HIGHEST)


def _compute_terms_in_log_domain(passes: ForwardBackwardPasses) -> Float[Array, "time rows"]:
    """Computes `H(y_{t-1} | y_t)` at each position, and adds `H(y_t)` at the last position of a sequence."""
    _, transitions, structure = passes.potentials
    log_filtered_probs = LOG_SEMIRING.normalize(passes.forward_messages)
    marginals = extract_marginals(LOG_SEMIRING, passes, has_legal_path=jnp.all(passes.overlaps != -jnp.inf, 0))

    def compute_conditional_entropy(step_inputs: tuple[Array, Array | None, Array]) -> Float[Array, " rows"]:
        previous_log_probs, step_transitions, step_marginals = step_inputs
        if step_transitions is None:
            step_transitions = transitions
        log_conditionals = normalize_log_scores(previous_log_probs[:, :, None] + step_transitions, 1)
        negative_entropies = (jnp.exp(log_conditionals) * replace_neginf_with_zero(log_conditionals)).sum(1)
        return -(step_marginals * negative_entropies).sum(-1)

    varying_transitions = transitions if passes.potentials.has_varying_transitions else None
    scan_inputs = (jnp.roll(log_filtered_probs, 1, 0), varying_transitions, marginals)
    conditional_entropies = lax.map(compute_conditional_entropy, scan_inputs)
    # At the last position of a sequence, the filtered distribution equals the marginals.
    final_entropies = -(marginals * replace_neginf_with_zero(log_filtered_probs)).sum(-1)
    return jnp.where(structure.has_transition, conditional_entropies, 0) + jnp.where(
        structure.is_last, final_entropies, 0
    )
