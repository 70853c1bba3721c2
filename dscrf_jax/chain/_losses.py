"""Log-likelihoods and log partition functions of a lattice, and their derivatives.

Derivatives do not differentiate through the recursions. Custom JVP rules compute them from the expectations of
forward-backward: the gradient of `log Z` is the marginals for the emissions, and the expected counts for the
transitions.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from dscrf_jax.chain._forward_backward import CountMode, Expectations, compute_expectations
from dscrf_jax.chain._lattice import (
    BoundaryScores,
    Lattice,
    Paths,
    PathTerms,
    RowArguments,
    Transitions,
    build_lattice,
    convert_labels,
    convert_to_arrays,
    gather_path_terms,
    map_row_blocks,
    to_batch_major,
)
from dscrf_jax.chain._semirings import replace_neginf_with_zero

# The transitions, the start scores and the end scores.
_ChainScores = tuple[Transitions, BoundaryScores, BoundaryScores]


def compute_log_likelihoods(arguments: RowArguments, chain_scores: _ChainScores, count_mode: CountMode) -> Array:
    """Computes the log-likelihood of each row, or for `"total"` their sum."""
    arguments = convert_to_arrays(arguments)
    transitions, start, end = chain_scores
    transitions = jnp.asarray(transitions)
    chain_scores = (transitions, convert_to_arrays(start), convert_to_arrays(end))
    if transitions.ndim != 2:
        return _evaluate_log_likelihoods(arguments, chain_scores, count_mode)
    dtype = jnp.result_type(arguments.emissions, transitions, jnp.float32)
    emissions, chain_scores = jax.tree.map(lambda scores: scores.astype(dtype), (arguments.emissions, chain_scores))
    return _evaluate_with_shared_transitions(
        dataclasses.replace(arguments, emissions=emissions), chain_scores, count_mode
    )


def _evaluate_log_likelihoods(arguments: RowArguments, chain_scores: _ChainScores, count_mode: CountMode) -> Array:
    """Implements `compute_log_likelihoods` for any transitions."""

    def evaluate_block(block: RowArguments) -> Array:
        lattice = build_lattice(block, *chain_scores)
        path_terms, is_forbidden = _gather_finite_path_terms(lattice, convert_labels(block))
        return clip_log_probabilities(-compute_path_loss(lattice, path_terms), is_forbidden).reshape(block.batch_shape)

    log_likelihoods = map_row_blocks(evaluate_block, arguments, transitions=chain_scores[0])
    return log_likelihoods.sum() if count_mode == "total" else log_likelihoods


# The same function, with a faster derivative that requires one shared transition matrix.
_evaluate_with_shared_transitions = jax.custom_jvp(_evaluate_log_likelihoods, nondiff_argnums=(2,))


@_evaluate_with_shared_transitions.defjvp
def _compute_log_likelihoods_jvp(
    count_mode: CountMode, primals: tuple[RowArguments, _ChainScores], tangents: tuple[RowArguments, _ChainScores]
) -> tuple[Array, Array]:
    arguments, chain_scores = primals
    arguments_tangent, chain_scores_tangent = tangents
    # The gradients of a block are computed together with its values, while the block is still in cache.
    log_likelihoods, emission_gradient, chain_gradients = map_row_blocks(
        lambda block: _differentiate_block(block, chain_scores, count_mode), arguments, transitions=chain_scores[0]
    )
    emission_terms = emission_gradient * arguments_tangent.emissions
    if arguments.mask is not None:
        emission_terms = jnp.where(jnp.expand_dims(arguments.mask, -1), emission_terms, 0)
    chain_terms = jax.tree.map(
        lambda gradients, tangent: jnp.tensordot(gradients, tangent, tangent.ndim, precision=lax.Precision.HIGHEST),
        chain_gradients,
        chain_scores_tangent,
    )
    tangent_terms = [emission_terms.sum((-1, -2)), *jax.tree.leaves(chain_terms)]
    if count_mode == "total":
        return log_likelihoods.sum(), -functools.reduce(jnp.add, map(jnp.sum, tangent_terms))
    return log_likelihoods, -functools.reduce(jnp.add, (term.reshape(arguments.batch_shape) for term in tangent_terms))


def _differentiate_block(
    block: RowArguments, chain_scores: _ChainScores, count_mode: CountMode
) -> tuple[Float[Array, "*batch"], Float[Array, "*batch time labels"], tuple[Array, Array | None, Array | None]]:
    """Returns the log-likelihood of each row, and the gradients of its negative for the emissions and `chain_scores`.

    A gradient is the expected count of a feature minus its count in the path. Those for `chain_scores` have a leading
    axis of rows. For `"total"`, the transition gradient is summed over the rows, and that axis has size 1.
    """
    lattice = build_lattice(block, *chain_scores)
    _, row_count, label_count = lattice.emissions.shape
    paths = convert_labels(block)
    path_terms, is_forbidden = _gather_finite_path_terms(lattice, paths)
    # A forbidden row gets weight 0, so that it has no gradient.
    weights = lattice.structure.apply_weights((lattice.structure.mask & ~is_forbidden).astype(lattice.emissions.dtype))
    structure = lattice.structure._replace(weights=weights)
    lattice = lattice._replace(structure=structure)
    expectations = compute_expectations(lattice, with_marginals=True, count_mode=count_mode)
    assert expectations.marginals is not None
    assert expectations.transition_counts is not None
    log_likelihoods = clip_log_probabilities(-_sum_loss_terms(lattice, expectations, path_terms), is_forbidden)

    is_path_label = paths.T[..., None] == jnp.arange(label_count)
    emission_gradient = weights.T[..., None] * (expectations.marginals.swapaxes(0, 1) - is_path_label)
    start_gradient, end_gradient = (
        None if scores is None else jnp.where(is_boundary.T[..., None], emission_gradient, 0).sum(1)
        for scores, is_boundary in zip(chain_scores[1:], (structure.is_first, structure.is_last), strict=True)
    )
    matrix_indices = jnp.arange(row_count) if count_mode == "per_row" else 0
    transition_gradient = (
        expectations.transition_counts.reshape(-1, label_count, label_count)
        .at[matrix_indices, structure.gather_previous(paths), paths]
        .add(jnp.where(structure.has_transition, -weights, 0), mode="drop", wrap_negative_indices=False)
    )
    return (
        log_likelihoods.reshape(block.batch_shape),
        to_batch_major(emission_gradient.swapaxes(0, 1), block.position_shape),
        (transition_gradient, start_gradient, end_gradient),
    )


def _gather_finite_path_terms(lattice: Lattice, paths: Paths) -> tuple[PathTerms, Bool[Array, " rows"]]:
    """Returns the terms of the paths, with zeros for a forbidden path, and whether each path is forbidden."""
    path_terms = gather_path_terms(lattice, paths)
    is_forbidden = jnp.any((path_terms.emissions == -jnp.inf) | (path_terms.transitions == -jnp.inf), axis=0)
    finite_terms = PathTerms(
        jnp.where(is_forbidden, 0, path_terms.emissions), jnp.where(is_forbidden, 0, path_terms.transitions)
    )
    return finite_terms, is_forbidden


def clip_log_probabilities(
    log_probabilities: Float[Array, " rows"], is_forbidden: Bool[Array, " #rows"] | Bool[Array, ""]
) -> Float[Array, " rows"]:
    """Removes rounding error above 0 without changing the gradient, and sets forbidden rows to minus infinity."""
    rounding_excess = lax.stop_gradient(jnp.where(is_forbidden, 0, jnp.maximum(log_probabilities, 0)))
    return jnp.where(is_forbidden, -jnp.inf, log_probabilities - rounding_excess)


@jax.custom_jvp
def compute_path_loss(lattice: Lattice, path_terms: PathTerms) -> Float[Array, " rows"]:
    """Computes the weighted `log Z - score(path)` of each row."""
    expectations = compute_expectations(lattice, with_marginals=False, count_mode=None)
    return _sum_loss_terms(lattice, expectations, path_terms)


@compute_path_loss.defjvp
def _compute_path_loss_jvp(
    primals: tuple[Lattice, PathTerms], tangents: tuple[Lattice, PathTerms]
) -> tuple[Array, Array]:
    lattice, path_terms = primals
    lattice_tangent, path_terms_tangent = tangents
    expectations = compute_expectations(lattice, with_marginals=True, count_mode="per_row")
    losses = _sum_loss_terms(lattice, expectations, path_terms)
    path_tangent = path_terms_tangent.emissions + path_terms_tangent.transitions
    return losses, compute_loss_tangent(lattice, expectations, lattice_tangent, path_tangent)


def _sum_loss_terms(lattice: Lattice, expectations: Expectations, path_terms: PathTerms) -> Float[Array, " rows"]:
    """Subtracts the path score from `log Z` per position, because the two totals can be large and almost equal."""
    emission_differences = expectations.emission_shifts - path_terms.emissions
    transition_differences = expectations.transition_shifts - path_terms.transitions
    loss_terms = expectations.log_scales + (emission_differences + transition_differences)
    return lattice.structure.apply_weights(loss_terms).sum(0)


def compute_loss_tangent(
    lattice: Lattice,
    expectations: Expectations,
    lattice_tangent: Lattice,
    path_tangent: Float[Array, "time rows"] | float = 0,
) -> Float[Array, " rows"]:
    """Computes the tangent of `log Z`, which is the expected tangent of the path score, minus `path_tangent`."""
    assert expectations.marginals is not None
    assert expectations.transition_counts is not None
    emission_tangents = (expectations.marginals * lattice_tangent.emissions).sum(-1)
    position_tangents = lattice.structure.apply_weights(emission_tangents - path_tangent)
    transition_tangents = (expectations.transition_counts * lattice_tangent.transitions).sum((-1, -2))
    if lattice.has_varying_transitions:
        return (position_tangents + transition_tangents).sum(0)
    return position_tangents.sum(0) + transition_tangents


@jax.custom_jvp
def compute_log_partition_ratio(numerator: Lattice, denominator: Lattice) -> Float[Array, " rows"]:
    """Computes the weighted `log(Z_numerator / Z_denominator)` of two lattices that differ only in their emissions."""
    numerator_expectations = compute_expectations(numerator, with_marginals=False, count_mode=None)
    denominator_expectations = compute_expectations(denominator, with_marginals=False, count_mode=None)
    return _sum_ratio_terms(denominator, numerator_expectations, denominator_expectations)


@compute_log_partition_ratio.defjvp
def _compute_log_partition_ratio_jvp(
    primals: tuple[Lattice, Lattice], tangents: tuple[Lattice, Lattice]
) -> tuple[Array, Array]:
    numerator_lattice, denominator_lattice = primals
    numerator_expectations = compute_expectations(numerator_lattice, with_marginals=True, count_mode="per_row")
    denominator_expectations = compute_expectations(denominator_lattice, with_marginals=True, count_mode="per_row")
    numerator_tangent = compute_loss_tangent(numerator_lattice, numerator_expectations, tangents[0])
    denominator_tangent = compute_loss_tangent(denominator_lattice, denominator_expectations, tangents[1])
    log_ratios = _sum_ratio_terms(denominator_lattice, numerator_expectations, denominator_expectations)
    return log_ratios, numerator_tangent - denominator_tangent


def _sum_ratio_terms(lattice: Lattice, numerator: Expectations, denominator: Expectations) -> Float[Array, " rows"]:
    """Subtracts two log partition functions per position. Their transition shifts are equal and cancel."""
    scale_differences = numerator.log_scales - replace_neginf_with_zero(denominator.log_scales)
    shift_differences = numerator.emission_shifts - denominator.emission_shifts
    return lattice.structure.apply_weights(scale_differences + shift_differences).sum(0)
