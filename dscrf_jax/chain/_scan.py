"""Runs a recursion along the time axis, either sequentially or speculatively in parallel chunks.

A batch of a few long rows has too little parallelism per step, so its rows are split into chunks that run as additional
rows. Each chunk starts from an estimate of the final carry of the preceding chunk. The result is accepted only if every
estimate matches the computed carry up to rounding. Otherwise the rows are scanned again sequentially.

There are two ways to estimate the carries:

- A warm-up scan over the end of the preceding chunk. It works because in most chains the influence of the initial carry
  decays quickly.
- An associative scan over the transfer matrices of the chunks, which also works when that influence never decays. Only
  accelerators use it, because on a CPU the matrices cost more time than the chunks save.

`run_with_fallback` makes the choice between a fast and an exact computation, here and in `_forward_backward.py`.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from dscrf_jax.chain._semirings import (
    LOG_SEMIRING,
    ROWS_LAST,
    MaxSemiring,
    ProbabilitySemiring,
    Semiring,
    replace_neginf_with_zero,
)

_MAX_ROWS_FOR_CHUNKING = 8
_MAX_TOTAL_CHUNKS = 128  # Over all rows.
_MIN_CHUNK_LENGTH = 64
_CHUNK_COUNT_MULTIPLE = 8
_MAX_LABELS_FOR_TRANSFER_MATRICES = 32

TransferMatrices = Float[Array, "... labels labels"]

_is_fallback_disabled = jax.make_user_context(False)


def optimistic(on: bool = True) -> AbstractContextManager[object]:
    """Returns a context manager that disables the exact fallbacks of the inference functions.

    Sums over paths are first computed on probabilities and, for a few long rows, in parallel chunks. If a run-time
    check cannot verify that result, they are recomputed in the log domain or sequentially. Inside this context they
    are NaN instead. The fallback is then not compiled, and an accelerator does not send a branch condition to the host.
    The caller must check the results for NaN, which for `viterbi` is in the score, and repeat the call outside the
    context if there is one. `sample` and `posterior_decode` return only labels, so they keep their fallbacks.

    Args:
        on: Whether to disable the fallbacks.

    Returns:
        A context manager. Its state is part of the cache key of `jax.jit`.
    """
    return _is_fallback_disabled(on)


def run_with_fallback[Result](
    is_verified: Bool[Array, "..."], compute_fast: Callable[[], Result], compute_exact: Callable[[], Result]
) -> Result:
    """Returns `compute_fast()` if all flags are true. Otherwise returns `compute_exact()`, or NaN if `optimistic`."""
    is_all_verified = _reduce_all(is_verified)
    if not _is_fallback_disabled.value:
        return lax.cond(is_all_verified, compute_fast, compute_exact)
    fast_result = compute_fast()
    if not all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(fast_result)):
        # Integer labels cannot be NaN, so they keep their fallback.
        return lax.cond(is_all_verified, lambda: fast_result, compute_exact)
    return jax.tree.map(lambda leaf: leaf * jnp.where(is_all_verified, 1, jnp.nan).astype(leaf.dtype), fast_result)


@jax.custom_batching.custom_vmap
def _reduce_all(flags: Array) -> Bool[Array, ""]:
    """Computes `jnp.all` over vmapped axes too, because `lax.cond` runs both branches for a batched condition."""
    return jnp.all(flags)


@_reduce_all.def_vmap
def _reduce_all_batched(_axis_size: int, _is_batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _reduce_all(flags), False


class ScanInputs(NamedTuple):
    """The inputs of a recursion at each position. Time is the first axis of each array.

    Attributes:
        potentials: The weight of each label, in the domain and layout of the semiring.
        mask: Whether the position belongs to a sequence.
        restarts: Whether the position is the first of its sequence in the direction of the scan.
        uniforms: One random number between 0 and 1 per position, if the recursion draws a sample.
    """

    potentials: Array
    mask: Bool[Array, "time rows"]
    restarts: Bool[Array, "time rows"]
    uniforms: Float[Array, "time rows"] | None = None


class Recursion(NamedTuple):
    """The definition of a recursion.

    Attributes:
        semiring: Its arithmetic and layout.
        step: Maps `(carry, transitions, inputs at one position)` to the next carry and the output of the position.
        compute_carry: Maps `(weights, transitions)` to the carry after a position at which the partial paths have those
            weights. Only a semiring sum over paths has this function, and transfer matrices require it.
        reverse: Whether it runs from the last position to the first.
    """

    semiring: Semiring
    step: Callable[[Array, Array, ScanInputs], tuple[Array, Array]]
    compute_carry: Callable[[Array, Array], Array] | None = None
    reverse: bool = False


def run_recursion(recursion: Recursion, transitions: Array, inputs: ScanInputs) -> Array:
    """Returns the outputs of all steps, with time as the first axis."""
    if transitions.ndim > 2 or choose_chunk_count(*inputs.mask.shape) == 1:
        return _scan_sequentially(recursion, transitions, inputs)
    return _scan_in_chunks(recursion, transitions, inputs)


def choose_chunk_count(length: int, row_count: int) -> int:
    """Returns the number of chunks per row. 1 means that the scan is sequential."""
    if not 0 < row_count <= _MAX_ROWS_FOR_CHUNKING:
        return 1
    max_chunk_count = min(_MAX_TOTAL_CHUNKS // row_count, length // _MIN_CHUNK_LENGTH)
    return max(1, max_chunk_count // _CHUNK_COUNT_MULTIPLE * _CHUNK_COUNT_MULTIPLE)


def _scan_sequentially(recursion: Recursion, transitions: Array, inputs: ScanInputs) -> Array:
    initial_carry = jnp.full_like(inputs.potentials[0], recursion.semiring.one)
    _, step_outputs = _scan_from_carry(recursion, initial_carry, transitions, inputs)
    return step_outputs


def _scan_from_carry(
    recursion: Recursion, initial_carry: Array, transitions: Array, inputs: ScanInputs
) -> tuple[Array, Array]:
    """Runs `lax.scan`, and returns the final carry and the outputs."""

    # Without rematerialization, reverse-mode differentiation would store a `(labels, labels)` array per position.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def run_step(carry: Array, step_arrays: tuple[Array | None, ScanInputs]) -> tuple[Array, Array]:
        step_transitions, step_inputs = step_arrays
        return recursion.step(carry, transitions if step_transitions is None else step_transitions, step_inputs)

    varying_transitions = transitions if transitions.ndim > 2 else None
    return lax.scan(run_step, initial_carry, (varying_transitions, inputs), reverse=recursion.reverse)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _scan_in_chunks(recursion: Recursion, transitions: Array, inputs: ScanInputs) -> Array:
    """Scans speculatively, and falls back to a sequential scan if the estimate of any carry was wrong."""
    step_outputs, is_verified = _scan_speculatively(recursion, transitions, inputs)
    return run_with_fallback(
        is_verified, lambda: step_outputs, lambda: _scan_sequentially(recursion, transitions, inputs)
    )


@_scan_in_chunks.defjvp
def _compute_chunked_scan_jvp(
    recursion: Recursion, primals: tuple[Array, ScanInputs], tangents: tuple[Array, ScanInputs]
) -> tuple[Array, Array]:
    # An estimate with the correct value can still have a wrong derivative, so derivatives use the sequential scan.
    return jax.jvp(functools.partial(_scan_sequentially, recursion), primals, tangents)


class _ChunkLayout(NamedTuple):
    """Arranges the chunks of all rows as rows of a shorter batch, in scan order: row `chunk * row_count + row`."""

    length: int
    row_count: int
    has_rows_last: bool
    reverse: bool

    def split_rows(self, scan_array: Array) -> Array:
        """Splits the time axis into chunks, which it pads with zeros. A reversed scan becomes a forward scan."""
        chunk_count = choose_chunk_count(self.length, self.row_count)
        row_axis = self._get_row_axis(scan_array)
        pad_widths = [(0, -self.length % chunk_count)] + [(0, 0)] * (scan_array.ndim - 1)
        scan_array = jnp.pad(scan_array[::-1] if self.reverse else scan_array, pad_widths)
        chunks = scan_array.reshape(chunk_count, -1, *scan_array.shape[1:])
        return lax.collapse(jnp.moveaxis(chunks, 0, row_axis), row_axis, row_axis + 2)

    def join_chunks(self, chunked_array: Array) -> Array:
        """Inverts `split_rows`."""
        row_axis = self._get_row_axis(chunked_array)
        chunks = chunked_array.reshape(
            *chunked_array.shape[:row_axis], -1, self.row_count, *chunked_array.shape[row_axis + 1 :]
        )
        chunked_array = lax.collapse(jnp.moveaxis(chunks, row_axis, 0), 0, 2)[: self.length]
        return chunked_array[::-1] if self.reverse else chunked_array

    def shift_to_next_chunk(self, carries: Array) -> Array:
        """Moves the final carry of each chunk to the chunk that follows it."""
        return jnp.roll(carries, self.row_count, axis=1 if self.has_rows_last else 0)

    def is_initial_carry_unused(self, chunk_inputs: ScanInputs) -> Bool[Array, " chunks"]:
        """Returns for each chunk whether the next unmasked position of its row restarts or does not exist."""
        chunk_length, total_chunk_count = chunk_inputs.mask.shape
        # A code is `2 * index + restart`, so the low bit of the minimum is the flag of the earliest position.
        positions = jnp.arange(chunk_length)[:, None] + chunk_length * (jnp.arange(total_chunk_count) // self.row_count)
        restart_codes = 2 * positions + chunk_inputs.restarts
        sentinel_restart_code = 2 * chunk_length * total_chunk_count + 1
        first_position_restart_codes = (
            jnp.where(chunk_inputs.mask, restart_codes, sentinel_restart_code).min(0).reshape(-1, self.row_count)
        )
        return (lax.cummin(first_position_restart_codes, 0, reverse=True).ravel() & 1) == 1

    def _get_row_axis(self, scan_array: Array) -> int:
        return scan_array.ndim - 1 if self.has_rows_last else 1


def _scan_speculatively(
    recursion: Recursion, transitions: Array, inputs: ScanInputs
) -> tuple[Array, Bool[Array, " chunks"]]:
    """Returns the outputs, and for each chunk of each row whether its initial carry was correct or unused."""
    semiring = recursion.semiring
    length, row_count = inputs.mask.shape
    chunk_layout = _ChunkLayout(
        length, row_count, has_rows_last=semiring.label_axis == ROWS_LAST, reverse=recursion.reverse
    )
    chunk_inputs = jax.tree.map(chunk_layout.split_rows, inputs)
    chunk_recursion = recursion._replace(reverse=False)

    estimated_carries = _estimate_final_carries(chunk_recursion, transitions, chunk_inputs, row_count)
    initial_carries = chunk_layout.shift_to_next_chunk(estimated_carries)
    final_carries, chunk_outputs = _scan_from_carry(chunk_recursion, initial_carries, transitions, chunk_inputs)

    is_estimate_correct = _are_carries_close(semiring, estimated_carries, final_carries, len(chunk_inputs.mask))
    has_correct_carry = jnp.roll(is_estimate_correct, row_count)
    return chunk_layout.join_chunks(chunk_outputs), has_correct_carry | chunk_layout.is_initial_carry_unused(
        chunk_inputs
    )


def _estimate_final_carries(
    recursion: Recursion, transitions: Array, chunk_inputs: ScanInputs, row_count: int
) -> Array:
    """Estimates the carry at the end of each chunk, with transfer matrices or with a warm-up scan."""
    prefers_transfer_matrices = jax.default_backend() != "cpu" and len(transitions) <= _MAX_LABELS_FOR_TRANSFER_MATRICES
    if prefers_transfer_matrices and recursion.compute_carry is not None:
        prefix_weights = _scan_transfer_matrices(recursion.semiring, transitions, chunk_inputs, row_count)
        return recursion.compute_carry(prefix_weights, transitions)
    warmup_length = max(_MIN_CHUNK_LENGTH // 2, len(chunk_inputs.mask) // 4)
    warmup_inputs = jax.tree.map(lambda chunk_array: chunk_array[-warmup_length:], chunk_inputs)
    initial_carry = jnp.full_like(chunk_inputs.potentials[0], recursion.semiring.one)
    final_carries, _ = _scan_from_carry(recursion, initial_carry, transitions, warmup_inputs)
    return final_carries


def _are_carries_close(
    semiring: Semiring, estimated_carries: Array, computed_carries: Array, step_count: int
) -> Bool[Array, " chunks"]:
    """Returns whether two carries are equal up to a factor and to the rounding error of `step_count` steps."""
    estimated_log_carries = semiring.to_log(semiring.normalize(estimated_carries))
    computed_log_carries = semiring.to_log(semiring.normalize(computed_carries))
    relative_tolerance = 4 * step_count**0.5 * float(jnp.finfo(estimated_log_carries.dtype).eps)
    tolerance = relative_tolerance * (1 - jnp.maximum(estimated_log_carries, computed_log_carries))
    is_close = (estimated_log_carries == computed_log_carries) | (
        jnp.abs(estimated_log_carries - computed_log_carries) <= tolerance
    )
    return is_close.all(semiring.label_axis)


def _scan_transfer_matrices(semiring: Semiring, transitions: Array, chunk_inputs: ScanInputs, row_count: int) -> Array:
    """Computes the normalized weight of all partial paths into each label, at the end of each chunk of each row.

    Entry `[i, j]` of the transfer matrix of a range of positions is the weight of all paths through the range that come
    from label `i` and end in label `j`. The matrix of two consecutive ranges is the product of their matrices.
    """
    matrix_semiring = MaxSemiring() if isinstance(semiring, MaxSemiring) else LOG_SEMIRING
    label_count = len(transitions)
    # Probabilities may have an extra column and a large factor. See `_forward_backward._append_sum_column`.
    square_transitions = transitions[:, :label_count]
    if isinstance(semiring, ProbabilitySemiring):
        square_transitions /= transitions.max()
    log_transitions = semiring.to_log(square_transitions)

    def multiply_matrices(left: TransferMatrices, right: TransferMatrices) -> TransferMatrices:
        matrix_product = matrix_semiring.reduce_sum(left[..., None] + right[..., None, :, :], -2)
        return matrix_product - replace_neginf_with_zero(matrix_product.max((-1, -2), keepdims=True))

    def append_position(matrices: TransferMatrices, step_inputs: ScanInputs) -> tuple[TransferMatrices, None]:
        scores, mask, restarts, _ = jax.tree.map(lambda step_array: step_array[:, None], step_inputs)
        step_matrices = jnp.where(restarts[..., None], 0, log_transitions) + scores
        extended_matrices = multiply_matrices(matrices, step_matrices)
        return jnp.where(mask[..., None], extended_matrices, matrices), None

    identity_matrix = jnp.log(jnp.eye(label_count, dtype=chunk_inputs.potentials.dtype))
    log_inputs = chunk_inputs._replace(potentials=semiring.to_log(semiring.swap_layout(chunk_inputs.potentials)))
    identity_matrices = jnp.broadcast_to(identity_matrix, (chunk_inputs.mask.shape[1], *identity_matrix.shape))
    chunk_matrices, _ = lax.scan(append_position, identity_matrices, log_inputs)
    prefix_matrices = lax.associative_scan(
        multiply_matrices, chunk_matrices.reshape(-1, row_count, *identity_matrix.shape)
    )
    log_weights = matrix_semiring.reduce_sum(prefix_matrices, -2).reshape(-1, label_count)
    log_weights = matrix_semiring.divide(log_weights, matrix_semiring.reduce_sum(log_weights)[:, None])
    return semiring.swap_layout(semiring.from_log(log_weights))
