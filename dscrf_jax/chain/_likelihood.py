"""The score of a path, the partition function, marginals and log-likelihoods."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dscrf_jax.chain._forward_backward import compute_marginals
from dscrf_jax.chain._lattice import (
    BoundaryScores,
    Candidates,
    Emissions,
    Labels,
    PathTerms,
    PositionFlags,
    RowArguments,
    SequenceWeights,
    Transitions,
    build_lattice,
    convert_labels,
    map_row_blocks,
    score_paths,
    to_batch_major,
)
from dscrf_jax.chain._losses import (
    clip_log_probabilities,
    compute_log_likelihoods,
    compute_log_partition_ratio,
    compute_path_loss,
)
from dscrf_jax.errors import InputError


@jax.jit
def path_score(
    emissions: Emissions,
    transitions: Transitions,
    labels: Labels,
    *,
    mask: PositionFlags = None,
    start: BoundaryScores = None,
    end: BoundaryScores = None,
    resets: PositionFlags = None,
    weights: SequenceWeights = None,
) -> Float[Array, "*batch"]:
    """Computes the unnormalized score of a label sequence, which is its negative energy.

        score(y) = start[y_1] + sum_t emissions[t, y_t] + sum_{t>1} transitions[y_{t-1}, y_t] + end[y_T]

    Args:
        emissions: The score of each label at each position, `(*batch, time, labels)`.
        transitions: `transitions[i, j]` is the score of label `i` followed by label `j`. The shape is
            `(labels, labels)` or `(*batch or 1, time or 1, labels, labels)`.
        labels: The integer label of each position, `(*batch, time)`.
        mask: Boolean `(*batch, time)`, false at positions to skip.
        start: The score of each label at the start of a sequence, `(labels,)`.
        end: The score of each label at the end of a sequence, `(labels,)`.
        resets: Boolean `(*batch, time)`, true where a new sequence starts within a row.
        weights: The non-negative weight of the sequence that contains each position, `(*batch, time)`. It must be
            constant within a sequence, and it is not differentiated.

    Returns:
        The score of each row, `(*batch,)`. It is minus infinity if the path is forbidden or a label is out of range.

    Raises:
        InputError: The shapes of the arguments do not match, or `labels` is not an integer array.
    """
    arguments = RowArguments(emissions=emissions, labels=labels, mask=mask, resets=resets, weights=weights)
    lattice = build_lattice(arguments, transitions, start, end)
    return score_paths(lattice, convert_labels(arguments)).reshape(arguments.batch_shape)


@jax.jit
def log_partition(
    emissions: Emissions,
    transitions: Transitions,
    *,
    mask: PositionFlags = None,
    start: BoundaryScores = None,
    end: BoundaryScores = None,
    resets: PositionFlags = None,
) -> Float[Array, "*batch"]:
    """Computes the log partition function with the forward algorithm.

        log Z = log sum_y exp(score(y))

    Args:
        emissions: The score of each label at each position, `(*batch, time, labels)`.
        transitions: `transitions[i, j]` is the score of label `i` followed by label `j`. The shape is
            `(labels, labels)` or `(*batch or 1, time or 1, labels, labels)`.
        mask: Boolean `(*batch, time)`, false at positions to skip.
        start: The score of each label at the start of a sequence, `(labels,)`.
        end: The score of each label at the end of a sequence, `(labels,)`.
        resets: Boolean `(*batch, time)`, true where a new sequence starts within a row.

    Returns:
        `log Z` of each row, `(*batch,)`. It is 0 for an empty row, and minus infinity for a row without a legal path.

    Raises:
        InputError: The shapes of the arguments do not match.

    Examples:
        >>> round(float(jnp.exp(log_partition(jnp.zeros((3, 2)), jnp.zeros((2, 2))))))
        8

    References:
        Lafferty, McCallum and Pereira, 2001. Conditional Random Fields: Probabilistic Models for Segmenting and
        Labeling Sequence Data.
    """

    def compute_block_log_partitions(block: RowArguments) -> Array:
        lattice = build_lattice(block, transitions, start, end)
        zero_scores = jnp.zeros_like(lattice.emissions[..., 0])
        # For a path whose score is 0, the negative log-likelihood is `log Z`.
        return compute_path_loss(lattice, PathTerms(zero_scores, zero_scores)).reshape(block.batch_shape)

    return map_row_blocks(
        compute_block_log_partitions, RowArguments(emissions=emissions, mask=mask, resets=resets), transitions
    )


@jax.jit
def marginals(
    emissions: Emissions,
    transitions: Transitions,
    *,
    mask: PositionFlags = None,
    start: BoundaryScores = None,
    end: BoundaryScores = None,
    resets: PositionFlags = None,
) -> Float[Array, "*batch time labels"]:
    """Computes the posterior probability of each label at each position with the forward-backward algorithm.

        marginals[t, k] = p(y_t = k) = d log Z / d emissions[t, k]

    Args:
        emissions: The score of each label at each position, `(*batch, time, labels)`.
        transitions: `transitions[i, j]` is the score of label `i` followed by label `j`. The shape is
            `(labels, labels)` or `(*batch or 1, time or 1, labels, labels)`.
        mask: Boolean `(*batch, time)`, false at positions to skip.
        start: The score of each label at the start of a sequence, `(labels,)`.
        end: The score of each label at the end of a sequence, `(labels,)`.
        resets: Boolean `(*batch, time)`, true where a new sequence starts within a row.

    Returns:
        Probabilities of shape `(*batch, time, labels)`. They are 0 at masked positions and in rows without a legal
        path.

    Raises:
        InputError: The shapes of the arguments do not match.

    References:
        Rabiner, 1989. A Tutorial on Hidden Markov Models and Selected Applications in Speech Recognition.
    """

    def compute_block_marginals(block: RowArguments) -> Array:
        lattice = build_lattice(block, transitions, start, end)
        return to_batch_major(compute_marginals(lattice), block.position_shape)

    return map_row_blocks(
        compute_block_marginals, RowArguments(emissions=emissions, mask=mask, resets=resets), transitions
    )


@jax.jit
def log_likelihood(
    emissions: Emissions,
    transitions: Transitions,
    labels: Labels,
    *,
    mask: PositionFlags = None,
    start: BoundaryScores = None,
    end: BoundaryScores = None,
    resets: PositionFlags = None,
    weights: SequenceWeights = None,
) -> Float[Array, "*batch"]:
    """Computes the log probability of a label sequence.

        log p(y) = score(y) - log Z

    Args:
        emissions: The score of each label at each position, `(*batch, time, labels)`.
        transitions: `transitions[i, j]` is the score of label `i` followed by label `j`. The shape is
            `(labels, labels)` or `(*batch or 1, time or 1, labels, labels)`.
        labels: The integer label of each position, `(*batch, time)`.
        mask: Boolean `(*batch, time)`, false at positions to skip.
        start: The score of each label at the start of a sequence, `(labels,)`.
        end: The score of each label at the end of a sequence, `(labels,)`.
        resets: Boolean `(*batch, time)`, true where a new sequence starts within a row.
        weights: The non-negative weight of the sequence that contains each position, `(*batch, time)`. It must be
            constant within a sequence, and it is not differentiated.

    Returns:
        The weighted sum of `log p(y)` over the sequences of each row, `(*batch,)`, which is at most 0. If the path is
        forbidden or a label is out of range, the value is minus infinity and its gradient is 0.

    Raises:
        InputError: The shapes of the arguments do not match, or `labels` is not an integer array.

    References:
        Lafferty, McCallum and Pereira, 2001. Conditional Random Fields: Probabilistic Models for Segmenting and
        Labeling Sequence Data.
    """
    arguments = RowArguments(emissions=emissions, labels=labels, mask=mask, resets=resets, weights=weights)
    return compute_log_likelihoods(arguments, (transitions, start, end), "per_row")


@jax.jit
def total_log_likelihood(
    emissions: Emissions,
    transitions: Transitions,
    labels: Labels,
    *,
    mask: PositionFlags = None,
    start: BoundaryScores = None,
    end: BoundaryScores = None,
    resets: PositionFlags = None,
    weights: SequenceWeights = None,
) -> Float[Array, ""]:
    """Computes the sum of `log_likelihood` over the batch.

    Use this function for a training loss. Its gradient is faster than that of `log_likelihood(...).sum()`, because it
    does not compute a separate transition gradient for each row.

    Args:
        emissions: The score of each label at each position, `(*batch, time, labels)`.
        transitions: `transitions[i, j]` is the score of label `i` followed by label `j`. The shape is
            `(labels, labels)` or `(*batch or 1, time or 1, labels, labels)`.
        labels: The integer label of each position, `(*batch, time)`.
        mask: Boolean `(*batch, time)`, false at positions to skip.
        start: The score of each label at the start of a sequence, `(labels,)`.
        end: The score of each label at the end of a sequence, `(labels,)`.
        resets: Boolean `(*batch, time)`, true where a new sequence starts within a row.
        weights: The non-negative weight of the sequence that contains each position, `(*batch, time)`. It must be
            constant within a sequence, and it is not differentiated.

    Returns:
        A scalar. It is minus infinity if the path of any row is forbidden; the other rows still have their gradients.

    Raises:
        InputError: The shapes of the arguments do not match, or `labels` is not an integer array.
    """
    arguments = RowArguments(emissions=emissions, labels=labels, mask=mask, resets=resets, weights=weights)
    return compute_log_likelihoods(arguments, (transitions, start, end), "total")


@jax.jit
def partial_log_likelihood(
    emissions: Emissions,
    transitions: Transitions,
    candidates: Candidates,
    *,
    mask: PositionFlags = None,
    start: BoundaryScores = None,
    end: BoundaryScores = None,
    resets: PositionFlags = None,
    weights: SequenceWeights = None,
) -> Float[Array, "*batch"]:
    """Computes the log-likelihood of partial labels: the log probability that every label is one of its candidates.

        log sum_{y: candidates[t, y_t] for all t} exp(score(y)) - log Z

    Args:
        emissions: The score of each label at each position, `(*batch, time, labels)`.
        transitions: `transitions[i, j]` is the score of label `i` followed by label `j`. The shape is
            `(labels, labels)` or `(*batch or 1, time or 1, labels, labels)`.
        candidates: Boolean `(*batch, time, labels)`, true for the labels that each position may have.
        mask: Boolean `(*batch, time)`, false at positions to skip.
        start: The score of each label at the start of a sequence, `(labels,)`.
        end: The score of each label at the end of a sequence, `(labels,)`.
        resets: Boolean `(*batch, time)`, true where a new sequence starts within a row.
        weights: The non-negative weight of the sequence that contains each position, `(*batch, time)`. It must be
            constant within a sequence, and it is not differentiated.

    Returns:
        The weighted sum over the sequences of each row, `(*batch,)`. It is at most 0, and minus infinity if no legal
        path consists of candidates.

    Raises:
        InputError: The shapes of the arguments do not match.

    References:
        Tsuboi, Kashima, Mori, Oda and Matsumoto, 2008. Training Conditional Random Fields Using Incomplete Annotations.
    """
    if jnp.shape(candidates) != jnp.shape(emissions):
        raise InputError(f"candidates has shape {jnp.shape(candidates)}, but emissions has {jnp.shape(emissions)}")

    def compute_block_log_likelihoods(block: RowArguments) -> Array:
        assert block.candidates is not None
        candidate_emissions = jnp.where(block.candidates, block.emissions, -jnp.inf)
        candidate_block = dataclasses.replace(block, emissions=candidate_emissions)
        candidate_lattice = build_lattice(candidate_block, transitions, start, end)
        full_lattice = build_lattice(block, transitions, start, end)
        log_ratios = compute_log_partition_ratio(candidate_lattice, full_lattice)
        return clip_log_probabilities(log_ratios, log_ratios == -jnp.inf).reshape(block.batch_shape)

    arguments = RowArguments(emissions=emissions, candidates=candidates, mask=mask, resets=resets, weights=weights)
    return map_row_blocks(compute_block_log_likelihoods, arguments, transitions)
