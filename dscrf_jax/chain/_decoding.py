"""Functions that return paths: Viterbi decoding, posterior decoding, sampling and n-best decoding."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from dscrf_jax.chain._forward_backward import (
    ForwardBackwardPasses,
    compute_forward_messages,
    compute_marginals,
    run_forward_backward,
)
from dscrf_jax.chain._lattice import (
    BoundaryScores,
    Emissions,
    Lattice,
    Paths,
    PositionFlags,
    RowArguments,
    Transitions,
    build_lattice,
    map_row_blocks,
    score_paths,
    to_batch_major,
    to_time_major,
)
from dscrf_jax.chain._scan import Recursion, ScanInputs, optimistic, run_recursion
from dscrf_jax.chain._semirings import (
    LABELS_LAST,
    ROWS_LAST,
    MaxSemiring,
    ProbabilitySemiring,
    Semiring,
    replace_neginf_with_zero,
)
from dscrf_jax.validation import check_argument

_MAX_LABELS_FOR_UNROLLING = 128

# For each label, the scores of the `n` best path prefixes that end in it, in descending order.
_RankedScores = Float[Array, "rows labels n"]


@jax.jit
def viterbi(
    emissions: Emissions,
    transitions: Transitions,
    *,
    mask: PositionFlags = None,
    start: BoundaryScores = None,
    end: BoundaryScores = None,
    resets: PositionFlags = None,
) -> tuple[Int[Array, "*batch time"], Float[Array, "*batch"]]:
    """Finds the path with the highest score, `argmax_y score(y)`, with the Viterbi algorithm.

    Args:
        emissions: The score of each label at each position, `(*batch, time, labels)`.
        transitions: `transitions[i, j]` is the score of label `i` followed by label `j`. The shape is
            `(labels, labels)` or `(*batch or 1, time or 1, labels, labels)`.
        mask: Boolean `(*batch, time)`, false at positions to skip.
        start: The score of each label at the start of a sequence, `(labels,)`.
        end: The score of each label at the end of a sequence, `(labels,)`.
        resets: Boolean `(*batch, time)`, true where a new sequence starts within a row.

    Returns:
        The labels, `(*batch, time)`, with -1 at masked positions, and their score, `(*batch,)`. All labels of a row are
        -1 if it has no legal path (the score is minus infinity) or an unmasked NaN (the score is NaN).

    Raises:
        InputError: The shapes of the arguments do not match.

    Examples:
        >>> labels, score = viterbi(jnp.array([[2.0, 0.0], [0.0, 1.0]]), jnp.array([[0.0, -5.0], [0.0, 0.0]]))
        >>> labels.tolist(), float(score)
        ([0, 0], 2.0)

    References:
        Viterbi, 1967. Error Bounds for Convolutional Codes and an Asymptotically Optimum Decoding Algorithm.
    """

    def decode_block(block: RowArguments) -> tuple[Array, Array]:
        lattice = build_lattice(block, transitions, start, end)
        constant_lattice = lax.stop_gradient(lattice)
        raw_paths = _find_best_paths(constant_lattice)
        paths, scores = _mask_and_score_paths(lattice, raw_paths)
        has_nan = _has_nan_scores(constant_lattice, raw_paths)
        paths = jnp.where(has_nan, -1, paths)
        scores = jnp.where(has_nan, jnp.nan, scores)
        return to_batch_major(paths, block.position_shape), scores.reshape(block.batch_shape)

    return map_row_blocks(decode_block, RowArguments(emissions=emissions, mask=mask, resets=resets), transitions)


@jax.jit
def posterior_decode(
    emissions: Emissions,
    transitions: Transitions,
    *,
    gain: Float[ArrayLike, "labels labels"] | None = None,
    mask: PositionFlags = None,
    start: BoundaryScores = None,
    end: BoundaryScores = None,
    resets: PositionFlags = None,
) -> Int[Array, "*batch time"]:
    """Finds the legal path with the highest expected gain, which is minimum Bayes risk decoding.

        argmax_{legal y} sum_t sum_k p(label k at t) * gain[k, y_t]

    Args:
        emissions: The score of each label at each position, `(*batch, time, labels)`.
        transitions: `transitions[i, j]` is the score of label `i` followed by label `j`. The shape is
            `(labels, labels)` or `(*batch or 1, time or 1, labels, labels)`.
        gain: `gain[i, j]` is the reward for predicting label `j` when the true label is `i`. The default is the
            identity matrix, which maximizes the expected number of correct labels.
        mask: Boolean `(*batch, time)`, false at positions to skip.
        start: The score of each label at the start of a sequence, `(labels,)`.
        end: The score of each label at the end of a sequence, `(labels,)`.
        resets: Boolean `(*batch, time)`, true where a new sequence starts within a row.

    Returns:
        The labels, `(*batch, time)`. They are -1 at masked positions and in rows without a legal path.

    Raises:
        InputError: The shapes of the arguments do not match.

    References:
        Lember and Koloydenko, 2014. Bridging Viterbi and Posterior Decoding: A Generalized Risk Approach to Hidden Path
        Inference Based on Hidden Markov Models.
    """

    def decode_block(block: RowArguments) -> Array:
        lattice = lax.stop_gradient(build_lattice(block, transitions, start, end))
        expected_gains = compute_marginals(lattice)
        if gain is not None:
            gain_matrix = jnp.asarray(gain, expected_gains.dtype)
            expected_gains = jnp.matmul(expected_gains, gain_matrix, precision=lax.Precision.HIGHEST)
        gain_lattice = Lattice(
            jnp.where(lattice.emissions == -jnp.inf, -jnp.inf, expected_gains),
            jnp.where(lattice.transitions == -jnp.inf, lattice.transitions, 0),
            lattice.structure,
        )
        paths, _ = _mask_and_score_paths(gain_lattice, _find_best_paths(gain_lattice))
        return to_batch_major(paths, block.position_shape)

    with optimistic(False):  # Labels cannot report a failed check as NaN.
        return map_row_blocks(decode_block, RowArguments(emissions=emissions, mask=mask, resets=resets), transitions)


@jax.jit
def sample(
    key: PRNGKeyArray,
    emissions: Emissions,
    transitions: Transitions,
    *,
    mask: PositionFlags = None,
    start: BoundaryScores = None,
    end: BoundaryScores = None,
    resets: PositionFlags = None,
) -> Int[Array, "*batch time"]:
    """Draws one path per row from `p(y)` by forward filtering and backward sampling.

    Args:
        key: A PRNG key. To draw several samples, apply `jax.vmap` over keys. They then share one forward pass.
        emissions: The score of each label at each position, `(*batch, time, labels)`.
        transitions: `transitions[i, j]` is the score of label `i` followed by label `j`. The shape is
            `(labels, labels)` or `(*batch or 1, time or 1, labels, labels)`.
        mask: Boolean `(*batch, time)`, false at positions to skip.
        start: The score of each label at the start of a sequence, `(labels,)`.
        end: The score of each label at the end of a sequence, `(labels,)`.
        resets: Boolean `(*batch, time)`, true where a new sequence starts within a row.

    Returns:
        The labels, `(*batch, time)`. They are -1 at masked positions and in rows without a legal path.

    Raises:
        InputError: The shapes of the arguments do not match.
    """
    emissions = jnp.asarray(emissions)
    dtype = jnp.result_type(emissions, transitions, jnp.float32)
    # At exactly 0 or 1, the first or the last label would be drawn however small its probability is.
    margin = float(jnp.finfo(dtype).eps)
    uniforms = jax.random.uniform(key, emissions.shape[:-1], dtype, margin, 1 - margin)

    def sample_block(block: RowArguments) -> Array:
        assert block.uniforms is not None
        lattice = lax.stop_gradient(build_lattice(block, transitions, start, end))
        block_uniforms = to_time_major("uniforms", block.uniforms, block.position_shape)
        paths = run_forward_backward(lattice, functools.partial(_draw_paths, uniforms=block_uniforms))
        return to_batch_major(paths, block.position_shape)

    arguments = RowArguments(emissions=emissions, mask=mask, resets=resets, uniforms=uniforms)
    with optimistic(False):  # Labels cannot report a failed check as NaN.
        return map_row_blocks(sample_block, arguments, transitions)


def _draw_paths(semiring: Semiring, passes: ForwardBackwardPasses, uniforms: Float[Array, "time rows"]) -> Paths:
    """Samples backwards by inverse transform. Masked positions and rows without a legal path get the label -1."""
    _, transitions, structure = passes.potentials
    label_count = transitions.shape[-1]
    probability_semiring = ProbabilitySemiring(semiring.label_axis)
    # Column `k` sums the labels below `k`, so the last column gives the total.
    prefix_sum_matrix = jnp.triu(jnp.ones((label_count, label_count + 1), transitions.dtype), 1)

    def draw_labels(weights: Array, step_inputs: ScanInputs) -> Int[Array, " rows"]:
        assert step_inputs.uniforms is not None
        if semiring != probability_semiring:
            weights = semiring.to_probability(semiring.normalize(weights))
        prefix_sums = probability_semiring.apply_matrix(weights, prefix_sum_matrix)
        lower_bounds, totals = jnp.split(prefix_sums, [label_count], semiring.label_axis)
        # The test of the weights excludes a forbidden label regardless of how the sums are rounded.
        is_candidate = (lower_bounds <= totals * semiring.add_label_axis(step_inputs.uniforms)) & (weights > 0)
        return jnp.where(is_candidate, _create_label_ids(semiring, weights), -1).max(semiring.label_axis)

    scan_inputs = ScanInputs(passes.forward_messages, structure.mask, structure.is_last, uniforms)
    paths = _trace_back(semiring, transitions, scan_inputs, draw_labels)
    has_legal_path = ~jnp.any(structure.mask & (paths < 0), 0)
    return jnp.where(structure.mask & has_legal_path, paths, -1)


def _find_best_paths(lattice: Lattice) -> Paths:
    """Runs the Viterbi recursion and its backtrace.

    The labels at masked positions are arbitrary. A position whose scores include NaN gets the label `label_count`.
    """
    label_count = lattice.emissions.shape[-1]
    should_unroll = (
        jax.default_backend() == "cpu"
        and not lattice.has_varying_transitions
        and label_count <= _MAX_LABELS_FOR_UNROLLING
    )
    semiring = MaxSemiring(ROWS_LAST if should_unroll else LABELS_LAST)

    def select_best_labels(scores: Array, _step_inputs: ScanInputs) -> Int[Array, " rows"]:
        # A maximum followed by a minimum is several times faster than `argmax`.
        is_maximum = scores == semiring.add_label_axis(semiring.reduce_sum(scores))
        return jnp.where(is_maximum, _create_label_ids(semiring, scores), label_count).min(semiring.label_axis)

    layout_lattice = lattice._replace(emissions=semiring.swap_layout(lattice.emissions))
    forward_messages = compute_forward_messages(semiring, layout_lattice)
    scan_inputs = ScanInputs(forward_messages, lattice.structure.mask, lattice.structure.is_last)
    return _trace_back(semiring, lattice.transitions, scan_inputs, select_best_labels)


def _trace_back(
    semiring: Semiring,
    transitions: Array,
    scan_inputs: ScanInputs,
    choose_labels: Callable[[Array, ScanInputs], Int[Array, " rows"]],
) -> Paths:
    """Builds the paths from the last position to the first.

    No backpointers are stored, because one argmax per position here is cheaper than one per label in the forward pass.
    The carry is the weight of the transition from each label into the label chosen at the following position.

    Args:
        semiring: The arithmetic and the layout.
        transitions: The transitions, in the domain of `semiring`.
        scan_inputs: Its potentials are the forward messages.
        choose_labels: Maps the weights of the labels, given the following label, to one label per row.

    Returns:
        The chosen labels, which are arbitrary at masked positions.
    """

    def run_step(carry: Array, transposed_transitions: Array, step_inputs: ScanInputs) -> tuple[Array, Array]:
        outgoing_weights = jnp.where(semiring.add_label_axis(step_inputs.restarts), semiring.one, carry)
        labels = choose_labels(semiring.multiply(step_inputs.potentials, outgoing_weights), step_inputs)
        transition_row_index = labels if transposed_transitions.ndim == 2 else (jnp.arange(len(labels)), labels)
        incoming_weights = transposed_transitions.at[transition_row_index].get(mode="clip", wrap_negative_indices=False)
        incoming_weights = semiring.swap_layout(incoming_weights)
        return jnp.where(semiring.add_label_axis(step_inputs.mask), incoming_weights, carry), labels

    return run_recursion(Recursion(semiring, run_step, reverse=True), transitions.swapaxes(-1, -2), scan_inputs)


def _create_label_ids(semiring: Semiring, weights: Array) -> Array:
    """Returns the label of each element of `weights`, which has the layout of `semiring`."""
    return lax.broadcasted_iota(jnp.int32, weights.shape, weights.ndim + semiring.label_axis)


def _mask_and_score_paths(lattice: Lattice, paths: Paths) -> tuple[Paths, Float[Array, " rows"]]:
    """Returns the paths, with -1 at masked positions and in rows whose path is not legal, and their scores."""
    scores = score_paths(lattice, paths)
    return jnp.where(lattice.structure.mask & (scores > -jnp.inf), paths, -1), scores


def _has_nan_scores(lattice: Lattice, raw_paths: Paths) -> Bool[Array, " rows"]:
    """Returns whether each row has an unmasked NaN. The best path can avoid a NaN, so its score does not tell."""
    has_nan_transition = jnp.isnan(lattice.transitions).any((-1, -2)) & lattice.structure.has_transition
    has_nan_message = lattice.structure.mask & (raw_paths == lattice.emissions.shape[-1])
    return jnp.any(has_nan_transition | has_nan_message, 0)


@functools.partial(jax.jit, static_argnames="n")
def nbest(
    emissions: Emissions,
    transitions: Transitions,
    n: int,
    *,
    mask: PositionFlags = None,
    start: BoundaryScores = None,
    end: BoundaryScores = None,
    resets: PositionFlags = None,
) -> tuple[Int[Array, "*batch n time"], Float[Array, "*batch n"]]:
    """Finds the `n` paths with the highest scores, with the parallel list Viterbi algorithm.

    Args:
        emissions: The score of each label at each position, `(*batch, time, labels)`.
        transitions: `transitions[i, j]` is the score of label `i` followed by label `j`. The shape is
            `(labels, labels)` or `(*batch or 1, time or 1, labels, labels)`.
        n: The number of paths. It is a static argument under `jax.jit`.
        mask: Boolean `(*batch, time)`, false at positions to skip.
        start: The score of each label at the start of a sequence, `(labels,)`.
        end: The score of each label at the end of a sequence, `(labels,)`.
        resets: Boolean `(*batch, time)`, true where a new sequence starts within a row.

    Returns:
        The labels, `(*batch, n, time)`, with -1 at masked positions, and their scores, `(*batch, n)`, in descending
        order. If a row has fewer than `n` legal paths, the remaining labels are -1 and their scores are minus infinity.

    Raises:
        InputError: `n` is less than 1, or the shapes of the arguments do not match.

    Examples:
        >>> labels, scores = nbest(jnp.array([[1.0, 3.0]]), jnp.zeros((2, 2)), 3)
        >>> labels.tolist(), scores.tolist()
        ([[1], [0], [-1]], [3.0, 1.0, -inf])

    References:
        Seshadri and Sundberg, 1994. List Viterbi Decoding Algorithms with Applications.
    """
    check_argument(n >= 1, "n", "at least 1", n)
    row_arguments = RowArguments(emissions=emissions, mask=mask, resets=resets)
    lattice = build_lattice(row_arguments, transitions, start, end)
    paths, is_legal = _find_nbest_paths(lax.stop_gradient(lattice), n)
    scores = jnp.where(is_legal, jax.vmap(score_paths, in_axes=(None, 2), out_axes=1)(lattice, paths), -jnp.inf)
    # These scores are rounded differently from those of the search, so two close paths can change order.
    score_order = jnp.argsort(-scores, -1, stable=True)
    paths = jnp.where(lattice.structure.mask[..., None] & is_legal, paths, -1)
    sorted_paths = to_batch_major(jnp.take_along_axis(paths, score_order[None], -1), row_arguments.position_shape)
    return sorted_paths.swapaxes(-1, -2), jnp.take_along_axis(scores, score_order, -1).reshape(
        *row_arguments.batch_shape, n
    )


def _find_nbest_paths(lattice: Lattice, path_count: int) -> tuple[Int[Array, "time rows n"], Bool[Array, "rows n"]]:
    """Returns the `path_count` best paths, and whether each is legal. A backpointer is `label * path_count + rank`."""
    emissions, transitions, structure = lattice
    _, row_count, label_count = emissions.shape
    identity_pointers = jnp.arange(label_count * path_count, dtype=jnp.int32).reshape(label_count, path_count)

    def extend_prefixes(
        previous_scores: _RankedScores, step_inputs: tuple[Array, Array | None, Array, Array]
    ) -> tuple[_RankedScores, Array]:
        step_emissions, step_transitions, mask, is_first = step_inputs
        if step_transitions is None:
            step_transitions = transitions
        step_transitions = jnp.where(is_first[:, None, None], 0, step_transitions)
        scores, pointers = _merge_ranked_scores(previous_scores, step_transitions)
        scores += step_emissions[..., None]
        scores -= replace_neginf_with_zero(scores.max((1, 2), keepdims=True))
        scores = jnp.where(mask[:, None, None], scores, previous_scores)
        return scores, jnp.where(mask[:, None, None], pointers, identity_pointers)

    def follow_backpointers(pointers: Array, step_backpointers: Array) -> tuple[Array, Array]:
        previous_pointers = jnp.take_along_axis(
            step_backpointers.reshape(row_count, label_count * path_count), pointers, -1
        )
        return previous_pointers, pointers // path_count

    # The search starts from one empty prefix, and ends with a merge into one final state.
    initial_scores = jnp.full((row_count, label_count, path_count), -jnp.inf, emissions.dtype).at[:, 0, 0].set(0)
    varying_transitions = transitions if lattice.has_varying_transitions else None
    scan_inputs = (emissions, varying_transitions, structure.mask, structure.is_first)
    last_scores, backpointers = lax.scan(extend_prefixes, initial_scores, scan_inputs)
    final_transitions = jnp.zeros((row_count, label_count, 1), emissions.dtype)
    final_scores, final_pointers = _merge_ranked_scores(last_scores, final_transitions)
    _, paths = lax.scan(follow_backpointers, final_pointers[:, 0], backpointers, reverse=True)
    return paths, final_scores[:, 0] > -jnp.inf


def _merge_ranked_scores(
    ranked_scores: _RankedScores, transitions: Float[Array, "rows labels targets"]
) -> tuple[Float[Array, "rows targets n"], Int[Array, "rows targets n"]]:
    """Returns the scores and backpointers of the `path_count` best prefixes after a transition into each target label.

    The input lists are sorted, so `path_count` argmax operations over their heads replace a sort.
    """
    _, label_count, path_count = ranked_scores.shape
    padded_scores = jnp.pad(ranked_scores, ((0, 0), (0, 0), (0, 1)), constant_values=-jnp.inf)

    def pop_best_head(head_ranks: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        head_scores = jnp.take_along_axis(padded_scores, head_ranks, -1, mode="promise_in_bounds") + transitions
        best_labels = head_scores.argmax(1).astype(jnp.int32)
        is_best_label = jnp.arange(label_count)[:, None] == best_labels[:, None]
        next_ranks = head_ranks + is_best_label
        best_scores = head_scores.max(1)
        best_pointers = best_labels * path_count + (head_ranks * is_best_label).max(1)
        return next_ranks, (best_scores, best_pointers)

    _, (scores, pointers) = lax.scan(pop_best_head, jnp.zeros(transitions.shape, jnp.int32), length=path_count)
    return jnp.moveaxis(scores, 0, -1), jnp.moveaxis(pointers, 0, -1)
