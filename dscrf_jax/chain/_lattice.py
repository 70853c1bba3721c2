"""Converts the public arguments to a `Lattice`, the input of every recursion.

A lattice has validated shapes, a single batch axis ("rows") and time as its first axis, and its masks are resolved.
This module also splits a large batch into blocks of rows, and looks up the scores of a path in a lattice.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from dscrf_jax.batching import round_up
from dscrf_jax.errors import InputError

Emissions = Float[ArrayLike, "*batch time labels"]
Transitions = Float[ArrayLike, "... labels labels"]
Labels = Int[ArrayLike, "*batch time"]
Candidates = Bool[ArrayLike, "*batch time labels"]
PositionFlags = Bool[ArrayLike, "*batch time"] | None
BoundaryScores = Float[ArrayLike, " labels"] | None
SequenceWeights = Float[ArrayLike, "*batch time"] | None
Paths = Int[Array, "time rows"]

_SCORES_PER_BLOCK = 150_000
_MIN_SCORES_PER_STEP = 2048  # With fewer, the fixed cost of a scan step exceeds the cost of its arithmetic.
_MIN_ROWS_PER_BLOCK = 16
_SIMD_WIDTH = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class RowArguments:
    """The public arguments that have one entry per row, which are the ones that `map_row_blocks` splits."""

    candidates: Candidates | None = None
    emissions: Emissions
    labels: Labels | None = None
    mask: PositionFlags = None
    resets: PositionFlags = None
    uniforms: Float[Array, "*batch time"] | None = None  # The random numbers of `sample`.
    weights: SequenceWeights = None

    @property
    def position_shape(self) -> tuple[int, ...]:
        """The shape `(*batch, time)`."""
        return jnp.shape(self.emissions)[:-1]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape `(*batch,)`."""
        return jnp.shape(self.emissions)[:-2]


class SequenceStructure(NamedTuple):
    """Describes how the positions of each row form sequences.

    Attributes:
        mask: Whether a position belongs to a sequence.
        is_first: Whether it is the first position of its sequence.
        is_last: Whether it is the last position of its sequence.
        previous_index: The index of the preceding unmasked position. It is valid only where `has_transition` is true.
        weights: The weight of the sequence that contains the position. None means 1.
    """

    mask: Bool[Array, "time rows"]
    is_first: Bool[Array, "time rows"]
    is_last: Bool[Array, "time rows"]
    previous_index: Int[Array, "time rows"]
    weights: Float[Array, "time rows"] | None = None

    @property
    def has_transition(self) -> Bool[Array, "time rows"]:
        """Whether a transition leads into each position."""
        return self.mask & ~self.is_first

    def apply_weights(self, position_terms: Float[Array, "time rows"]) -> Float[Array, "time rows"]:
        """Multiplies by the sequence weights. A weight of 0 gives 0 even for an infinite term."""
        if self.weights is None:
            return position_terms
        return jnp.where(self.weights > 0, self.weights * position_terms, 0)

    def gather_previous(self, position_values: Shaped[Array, "time rows"]) -> Shaped[Array, "time rows"]:
        """Returns the value at the preceding position. The result is valid only where `has_transition` is true."""
        return jnp.take_along_axis(position_values, self.previous_index, 0, mode="clip", wrap_negative_indices=False)


class Lattice(NamedTuple):
    """The scores of a batch. Masked scores are zero, and the emissions include the start and end scores."""

    emissions: Float[Array, "time rows labels"]
    transitions: Float[Array, "labels labels"] | Float[Array, "time rows labels labels"]
    structure: SequenceStructure

    @property
    def has_varying_transitions(self) -> bool:
        """Whether each position has its own transition matrix."""
        return self.transitions.ndim > 2


class PathTerms(NamedTuple):
    """The emission score and the transition score of a path at each position."""

    emissions: Float[Array, "time rows"]
    transitions: Float[Array, "time rows"]


def neighbours(
    mask: Bool[Array, "*batch time"], resets: Bool[Array, "*batch time"] | None = None
) -> tuple[Int[Array, "*batch time"], Int[Array, "*batch time"]]:
    """Finds the previous and the next unmasked position within each sequence.

    Args:
        mask: Boolean `(*batch, time)`, false at positions to skip.
        resets: Boolean `(*batch, time)`, true where a new sequence starts. It is ignored at masked positions.

    Returns:
        The indices of the previous and of the next position, each `(*batch, time)`. An index is -1 if the sequence has
        no such position, or if the position itself is masked.
    """
    length = mask.shape[-1]
    time_axis = mask.ndim - 1
    if resets is None:
        resets = jnp.zeros_like(mask)
    positions = jnp.arange(length, dtype=jnp.int32)
    padding_column = jnp.full((*mask.shape[:-1], 1), -1, jnp.int32)
    latest_unmasked_index = lax.cummax(jnp.where(mask, positions, -1), time_axis)
    previous_index = jnp.concatenate([padding_column, latest_unmasked_index], time_axis)[..., :-1]

    # A code is `2 * index + reset`. Its low bit marks a position outside the current sequence, which saves a gather
    # of the reset flags. The sentinel and the padding are both odd.
    sentinel_reset_code = 2 * length + 1
    earliest_reset_code = lax.cummin(
        jnp.where(mask, 2 * positions + resets, sentinel_reset_code), time_axis, reverse=True
    )
    next_reset_code = jnp.concatenate([earliest_reset_code, padding_column], time_axis)[..., 1:]

    previous_index = jnp.where(mask & ~resets, previous_index, -1)
    has_next = mask & ((next_reset_code & 1) == 0)
    return previous_index, jnp.where(has_next, next_reset_code >> 1, -1)


def build_lattice(
    arguments: RowArguments, transitions: Transitions, start: BoundaryScores, end: BoundaryScores
) -> Lattice:
    """Validates the shapes of the public arguments and converts them to a lattice."""
    dtype = jnp.result_type(arguments.emissions, transitions, jnp.float32)
    emissions = jnp.asarray(arguments.emissions, dtype)
    transitions = jnp.asarray(transitions, dtype)
    if emissions.ndim < 2 or emissions.shape[-1] == 0:
        raise InputError(f"emissions must have shape (*batch, time, labels) with labels >= 1, got {emissions.shape}")
    position_shape = emissions.shape[:-1]
    label_count = emissions.shape[-1]

    structure = _build_structure(position_shape, arguments.mask, arguments.resets)
    if arguments.weights is not None:
        weights = lax.stop_gradient(to_time_major("weights", arguments.weights, position_shape).astype(dtype))
        structure = structure._replace(weights=jnp.where(structure.mask, weights, 0))

    emissions = _flatten_batch_axes(emissions, len(position_shape) - 1)
    emissions = _add_boundary_scores(emissions, "start", start, structure.is_first)
    emissions = _add_boundary_scores(emissions, "end", end, structure.is_last)
    if arguments.mask is not None:
        emissions = jnp.where(structure.mask[..., None], emissions, 0)
    return Lattice(emissions, _convert_transitions(transitions, position_shape, label_count, structure), structure)


def convert_to_arrays[Tree](tree: Tree) -> Tree:
    """Converts each argument in `tree` to an array. Under `jax.jit`, a nested list arrives as a list of scalars."""
    return jax.tree.map(jnp.asarray, tree, is_leaf=lambda node: isinstance(node, list | tuple))


def convert_labels(arguments: RowArguments) -> Paths:
    """Validates `arguments.labels` and converts it to the layout of a lattice."""
    assert arguments.labels is not None
    paths = to_time_major("labels", arguments.labels, arguments.position_shape)
    if jnp.size(arguments.labels) and not jnp.issubdtype(paths.dtype, jnp.integer):
        raise InputError(f"labels must be integers, got dtype {paths.dtype}")
    return paths.astype(jnp.int32)


def to_batch_major(time_major_array: Array, position_shape: tuple[int, ...]) -> Array:
    """Converts `(time, rows, ...)` back to `(*batch, time, ...)`."""
    length = position_shape[-1]
    return time_major_array[:length].swapaxes(0, 1).reshape(position_shape + time_major_array.shape[2:])


def to_time_major(argument_name: str, argument_array: ArrayLike, position_shape: tuple[int, ...]) -> Array:
    """Validates the `(*batch, time)` argument `argument_name` and converts it to `(time, rows)`."""
    argument_array = jnp.asarray(argument_array)
    if argument_array.shape != position_shape:
        raise InputError(
            f"{argument_name} has shape {argument_array.shape}, but emissions has (*batch, time) = {position_shape}"
        )
    return _flatten_batch_axes(argument_array, len(position_shape) - 1)


def _flatten_batch_axes(batch_array: Array, batch_ndim: int) -> Array:
    """Converts `(*batch, time, ...)` to `(time, rows, ...)`."""
    row_count = math.prod(batch_array.shape[:batch_ndim])
    batch_array = batch_array.reshape(row_count, *batch_array.shape[batch_ndim:]).swapaxes(0, 1)
    if len(batch_array) == 0:
        # An empty time axis becomes one masked position, so that no recursion needs a special case for it.
        return jnp.zeros((1, *batch_array.shape[1:]), batch_array.dtype)
    return batch_array


def _build_structure(position_shape: tuple[int, ...], mask: PositionFlags, resets: PositionFlags) -> SequenceStructure:
    """Finds the boundaries of the sequences in each row."""
    has_full_rows = mask is None and resets is None
    if mask is None:
        mask = jnp.ones(position_shape, bool)
    mask = to_time_major("mask", mask, position_shape).astype(bool)
    if has_full_rows:
        positions = lax.broadcasted_iota(jnp.int32, mask.shape, 0)
        is_first = mask & (positions == 0)
        is_last = mask & (positions == len(mask) - 1)
        return SequenceStructure(mask, is_first, is_last, positions - 1)
    row_resets = None if resets is None else to_time_major("resets", resets, position_shape).astype(bool).T
    previous_index, next_index = neighbours(mask.T, row_resets)
    is_first = mask & (previous_index.T < 0)
    is_last = mask & (next_index.T < 0)
    return SequenceStructure(mask, is_first, is_last, previous_index.T)


def _add_boundary_scores(
    emissions: Float[Array, "time rows labels"],
    argument_name: str,
    boundary_scores: BoundaryScores,
    is_boundary: Bool[Array, "time rows"],
) -> Float[Array, "time rows labels"]:
    """Adds the argument `argument_name`, which is `start` or `end`, to the emissions where `is_boundary` is true."""
    if boundary_scores is None:
        return emissions
    boundary_scores = jnp.asarray(boundary_scores, emissions.dtype)
    label_count = emissions.shape[-1]
    if boundary_scores.shape != (label_count,):
        raise InputError(f"{argument_name} has shape {boundary_scores.shape}, but emissions has {label_count} labels")
    return emissions + jnp.where(is_boundary[..., None], boundary_scores, 0)


def _convert_transitions(
    transitions: Array, position_shape: tuple[int, ...], label_count: int, structure: SequenceStructure
) -> Array:
    """Validates the transitions, and returns either one shared matrix or one matrix per position."""
    matrix_shape = (label_count, label_count)
    leading_shape = transitions.shape[:-2]
    if transitions.shape[-2:] != matrix_shape or not _is_valid_leading_shape(leading_shape, position_shape):
        raise InputError(
            f"transitions has shape {transitions.shape}; expected {matrix_shape}, or {position_shape + matrix_shape} "
            "with 1 for any shared axis"
        )
    if math.prod(leading_shape) == 1:
        return transitions.reshape(matrix_shape)
    transitions = jnp.broadcast_to(transitions, position_shape + matrix_shape)
    transitions = _flatten_batch_axes(transitions, len(position_shape) - 1)
    return jnp.where(structure.has_transition[..., None, None], transitions, 0)


def _is_valid_leading_shape(leading_shape: tuple[int, ...], position_shape: tuple[int, ...]) -> bool:
    """Returns whether the axes before the transition matrix are absent or are `(*batch or 1, time or 1)`."""
    if not leading_shape:
        return True
    has_all_axes = len(leading_shape) == len(position_shape)
    has_single_batch_axis = len(leading_shape) == 2 and leading_shape[0] == 1 and len(position_shape) > 2
    size_pairs = zip(reversed(leading_shape), reversed(position_shape), strict=False)
    return (has_all_axes or has_single_batch_axis) and all(size in (1, full_size) for size, full_size in size_pairs)


def gather_path_terms(lattice: Lattice, paths: Paths) -> PathTerms:
    """Looks up the scores along one path per row. A label that is out of range scores minus infinity."""
    emissions, transitions, structure = lattice
    label_count = emissions.shape[-1]
    is_in_range = (paths >= 0) & (paths < label_count)
    paths = jnp.where(is_in_range, paths, 0)
    emission_terms = jnp.take_along_axis(
        emissions, paths[..., None], -1, mode="promise_in_bounds", wrap_negative_indices=False
    )[..., 0]
    pair_indices = structure.gather_previous(paths) * label_count + paths
    if lattice.has_varying_transitions:
        flattened_matrices = transitions.reshape(*pair_indices.shape, -1)
        transition_terms = jnp.take_along_axis(flattened_matrices, pair_indices[..., None], -1)[..., 0]
    else:
        flattened_matrix = transitions.ravel()
        transition_terms = flattened_matrix.at[pair_indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return PathTerms(
        emissions=jnp.where(structure.mask, jnp.where(is_in_range, emission_terms, -jnp.inf), 0),
        transitions=jnp.where(structure.has_transition, transition_terms, 0),
    )


def score_paths(lattice: Lattice, paths: Paths) -> Float[Array, " rows"]:
    """Computes the weighted score of one path per row."""
    path_terms = gather_path_terms(lattice, paths)
    scores = lattice.structure.apply_weights(path_terms.emissions + path_terms.transitions).sum(0)
    return jnp.where(scores == -jnp.inf, -jnp.inf, scores)  # This makes the gradient of a forbidden path zero.


def choose_rows_per_block(row_count: int, length: int, label_count: int) -> int:
    """Returns a block size for `map_row_blocks` that needs little padding. An accelerator takes all rows at once."""
    target_row_count = max(
        _MIN_ROWS_PER_BLOCK, _MIN_SCORES_PER_STEP // label_count, _SCORES_PER_BLOCK // max(1, length * label_count)
    )
    if row_count < 2 * target_row_count or jax.default_backend() != "cpu":
        return row_count
    min_block_size = round_up(target_row_count, _SIMD_WIDTH)
    block_sizes = range(min_block_size, 2 * min_block_size, _SIMD_WIDTH)
    return min(block_sizes, key=lambda block_size: round_up(row_count, block_size))


def map_row_blocks[Result](
    block_function: Callable[[RowArguments], Result], arguments: RowArguments, transitions: Transitions
) -> Result:
    """Applies a function to blocks of rows, so that on a CPU its temporaries stay in cache and are reused.

    Args:
        block_function: Maps the arguments of one block to a pytree of arrays.
        arguments: The arguments to split. The last block is padded with masked rows.
        transitions: Only its rank is read. Rows are split only if they share one transition matrix.

    Returns:
        The results of the blocks, concatenated along their first axis and truncated to the number of rows.
    """
    arguments = convert_to_arrays(arguments)
    if jnp.ndim(transitions) != 2 or not _can_split_rows(arguments):
        return block_function(arguments)
    row_count, length, label_count = jnp.shape(arguments.emissions)
    rows_per_block = choose_rows_per_block(row_count, length, label_count)
    if rows_per_block == row_count:
        return block_function(arguments)
    padding_row_count = -row_count % rows_per_block
    if padding_row_count and arguments.mask is None:
        arguments = dataclasses.replace(arguments, mask=jnp.ones((row_count, length), bool))

    def split_rows(array: Array) -> Array:
        pad_widths = [(0, padding_row_count)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, pad_widths).reshape(-1, rows_per_block, *array.shape[1:])

    block_results = lax.map(block_function, jax.tree.map(split_rows, arguments))
    return jax.tree.map(lambda array: lax.collapse(array, 0, 2)[:row_count], block_results)


def _can_split_rows(arguments: RowArguments) -> bool:
    """Returns whether there is one batch axis and all shapes agree. An error must report the unsplit shapes."""
    emissions_shape = jnp.shape(arguments.emissions)
    if len(emissions_shape) != 3 or emissions_shape[2] == 0:
        return False
    if arguments.candidates is not None and jnp.shape(arguments.candidates) != emissions_shape:
        return False
    position_arrays = (arguments.labels, arguments.mask, arguments.resets, arguments.weights)
    return all(array is None or jnp.shape(array) == emissions_shape[:2] for array in position_arrays)
