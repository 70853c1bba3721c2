"""Per-token log-likelihoods and span probabilities.

The posterior `p(y)` is itself a Markov chain, so each of these is a sum of local conditional terms. None of them
subtracts one large total from another, which would lose precision on long sequences.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Shaped

from dscrf_jax.chain._forward_backward import compute_backward_messages, compute_forward_messages
from dscrf_jax.chain._lattice import (
    BoundaryScores,
    Emissions,
    Labels,
    Lattice,
    Paths,
    PositionFlags,
    RowArguments,
    SequenceStructure,
    Transitions,
    build_lattice,
    convert_labels,
    neighbours,
    to_batch_major,
)
from dscrf_jax.chain._semirings import LOG_SEMIRING, normalize_log_scores

_LabelScores = Float[Array, "time rows labels"]
_PositionScores = Float[Array, "time rows"]


@jax.jit
def token_log_likelihoods(
    emissions: Emissions,
    transitions: Transitions,
    labels: Labels,
    *,
    mask: PositionFlags = None,
    start: BoundaryScores = None,
    end: BoundaryScores = None,
    resets: PositionFlags = None,
) -> Float[Array, "*batch time"]:
    """Splits the log-likelihood of a label sequence into one term per position, by the chain rule.

        log p(y) = sum_t log p(y_t | y_{t+1}, ..., y_T)

    Args:
        emissions: The score of each label at each position, `(*batch, time, labels)`.
        transitions: `transitions[i, j]` is the score of label `i` followed by label `j`. The shape is
            `(labels, labels)` or `(*batch or 1, time or 1, labels, labels)`.
        labels: The integer label of each position, `(*batch, time)`.
        mask: Boolean `(*batch, time)`, false at positions to skip.
        start: The score of each label at the start of a sequence, `(labels,)`.
        end: The score of each label at the end of a sequence, `(labels,)`.
        resets: Boolean `(*batch, time)`, true where a new sequence starts within a row.

    Returns:
        The terms, `(*batch, time)`, which are 0 at masked positions. For a legal path, they sum to `log_likelihood`.

    Raises:
        InputError: The shapes of the arguments do not match, or `labels` is not an integer array.
    """
    row_arguments = RowArguments(emissions=emissions, labels=labels, mask=mask, resets=resets)
    lattice = build_lattice(row_arguments, transitions, start, end)
    paths = convert_labels(row_arguments)
    log_forward_probs, _ = _compute_filtered_distributions(lattice)
    log_previous_probs = _compute_previous_label_distributions(lattice, log_forward_probs, paths)
    token_terms = _compute_token_terms(lattice.structure, log_forward_probs, log_previous_probs, paths)
    return to_batch_major(token_terms, row_arguments.position_shape)


@jax.jit
def span_confidence(
    emissions: Emissions,
    transitions: Transitions,
    labels: Labels,
    joins: Bool[ArrayLike, "labels labels"],
    *,
    mask: PositionFlags = None,
    start: BoundaryScores = None,
    end: BoundaryScores = None,
    resets: PositionFlags = None,
) -> Float[Array, "*batch time"]:
    """Computes the posterior probability of each span of a label sequence.

    This is the probability that a path has the same labels at the positions `a..b` of the span, and that its span
    also starts at `a` and ends at `b`:

        p(y_a..y_b = labels[a..b], not joins[y_{a-1}, y_a], not joins[y_b, y_{b+1}])

    Args:
        emissions: The score of each label at each position, `(*batch, time, labels)`.
        transitions: `transitions[i, j]` is the score of label `i` followed by label `j`. The shape is
            `(labels, labels)` or `(*batch or 1, time or 1, labels, labels)`.
        labels: The integer label of each position, `(*batch, time)`.
        joins: Boolean `(labels, labels)`. `joins[i, j]` is true if label `j` after label `i` continues a span.
        mask: Boolean `(*batch, time)`, false at positions to skip.
        start: The score of each label at the start of a sequence, `(labels,)`.
        end: The score of each label at the end of a sequence, `(labels,)`.
        resets: Boolean `(*batch, time)`, true where a new sequence starts within a row.

    Returns:
        The probability of the span that contains each position, `(*batch, time)`. It is 0 at masked positions and in
        rows without a legal path.

    Raises:
        InputError: The shapes of the arguments do not match, or `labels` is not an integer array.

    References:
        Culotta and McCallum, 2004. Confidence Estimation for Information Extraction.
    """
    row_arguments = RowArguments(emissions=emissions, labels=labels, mask=mask, resets=resets)
    joins = jnp.asarray(joins, bool)
    lattice = build_lattice(row_arguments, transitions, start, end)
    structure = lattice.structure
    paths = convert_labels(row_arguments)
    previous_labels = structure.gather_previous(paths)
    log_forward_probs, log_scales = _compute_filtered_distributions(lattice)
    backward_messages = compute_backward_messages(LOG_SEMIRING, lattice)

    # The distribution of `y_{t-1}` given the path's label at `t`, and of `y_t` given the path's label at `t - 1`.
    log_previous_probs = _compute_previous_label_distributions(lattice, log_forward_probs, paths)
    outgoing_scores = _gather_transition_rows(lattice.transitions, previous_labels)
    log_next_probs = normalize_log_scores(outgoing_scores + lattice.emissions + backward_messages)

    # The first position of a span contributes the probability that the previous label does not join it.
    continues_span = structure.has_transition & joins[previous_labels, paths]
    is_after_span_end = structure.has_transition & ~continues_span
    start_boundary_log_probs = LOG_SEMIRING.reduce_sum(jnp.where(joins.T[paths], -jnp.inf, log_previous_probs))
    start_terms = jnp.where(is_after_span_end, start_boundary_log_probs, 0)

    # The last position contributes its marginal, and the probability that the next label does not join it.
    end_boundary_log_probs = LOG_SEMIRING.reduce_sum(jnp.where(joins[previous_labels], -jnp.inf, log_next_probs))
    end_boundary_log_probs = _gather_next_position_values(structure, end_boundary_log_probs)
    log_marginals = _select_labels(normalize_log_scores(log_forward_probs + backward_messages), paths)
    end_terms = log_marginals + jnp.where(structure.is_last, 0, end_boundary_log_probs)

    # Every position before the last contributes the probability of its label given the next one.
    is_before_span_end = ~structure.is_last & _gather_next_position_values(structure, continues_span)
    token_terms = _compute_token_terms(structure, log_forward_probs, log_previous_probs, paths)
    span_terms = start_terms + jnp.where(is_before_span_end, token_terms, end_terms)

    span_indices = jnp.maximum(jnp.cumsum(structure.mask & ~continues_span, 0) - 1, 0)
    row_indices = jnp.arange(paths.shape[1])
    span_log_probabilities = (
        jnp.zeros_like(span_terms).at[span_indices, row_indices].add(jnp.where(structure.mask, span_terms, 0))
    )
    has_legal_path = ~jnp.any(structure.mask & (log_scales == -jnp.inf), 0)
    has_span_probability = structure.mask & has_legal_path
    probabilities = jnp.exp(jnp.minimum(span_log_probabilities[span_indices, row_indices], 0))
    return to_batch_major(jnp.where(has_span_probability, probabilities, 0), row_arguments.position_shape)


def _compute_filtered_distributions(lattice: Lattice) -> tuple[_LabelScores, _PositionScores]:
    """Returns the log distribution of each label given only the scores up to its position, and the log normalizers."""
    forward_messages = compute_forward_messages(LOG_SEMIRING, lattice)
    log_scales = LOG_SEMIRING.reduce_sum(forward_messages)
    return LOG_SEMIRING.divide(forward_messages, LOG_SEMIRING.add_label_axis(log_scales)), log_scales


def _compute_previous_label_distributions(
    lattice: Lattice, log_forward_probs: _LabelScores, paths: Paths
) -> _LabelScores:
    """Computes `log p(y_{t-1} = k | y_t = paths[t])` for each position `t` and label `k`."""
    previous_log_forward_probs = jnp.roll(log_forward_probs, 1, 0)
    incoming_scores = _gather_transition_rows(lattice.transitions.swapaxes(-1, -2), paths)
    return normalize_log_scores(previous_log_forward_probs + incoming_scores)


def _compute_token_terms(
    structure: SequenceStructure, log_forward_probs: _LabelScores, log_previous_probs: _LabelScores, paths: Paths
) -> _PositionScores:
    """Computes `log p(y_t | y_{t+1})` along the paths, and `log p(y_t)` at the last position of a sequence."""
    conditional_terms = _gather_next_position_values(
        structure, _select_labels(log_previous_probs, structure.gather_previous(paths))
    )
    final_terms = _select_labels(log_forward_probs, paths)
    return jnp.where(structure.mask, jnp.where(structure.is_last, final_terms, conditional_terms), 0)


def _gather_transition_rows(transitions: Array, paths: Paths) -> _LabelScores:
    """Returns row `paths[t]` of the transition matrix of each position `t`. Labels are clipped to their range."""
    paths = jnp.clip(paths, 0, transitions.shape[-1] - 1)
    if transitions.ndim == 2:
        return transitions[paths]
    return jnp.take_along_axis(transitions, paths[..., None, None], -2)[..., 0, :]


def _select_labels(scores: _LabelScores, paths: Paths) -> _PositionScores:
    """Returns the score of the path's label at each position, or minus infinity if the label is out of range."""
    return jnp.where(paths[..., None] == jnp.arange(scores.shape[-1]), scores, -jnp.inf).max(-1)


def _gather_next_position_values(
    structure: SequenceStructure, position_values: Shaped[Array, "time rows"]
) -> Shaped[Array, "time rows"]:
    """Returns the value at the next position of the same sequence. The result is arbitrary where there is none."""
    _, next_index = neighbours(structure.mask.T, structure.is_first.T)
    return jnp.take_along_axis(position_values, next_index.T, 0, mode="clip", wrap_negative_indices=False)
