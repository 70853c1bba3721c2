"""The compiled epochs of online training.

A step is so small that XLA's cost per operation would exceed its arithmetic several times. But XLA on a CPU compiles a
loop with a small body to a single kernel, unless it contains a scatter. The weights are therefore read and updated in
place by loops over the entries of the features. A loop that writes a vector must read it only through `_add_to_slice`,
or XLA copies the vector in each iteration.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from dscrf_jax import chain, jit, model
from dscrf_jax.model import Inputs, LayerParams
from dscrf_jax.training._online_data import BOUNDARY_FRAME_COUNT, TrainingData

type _Scalar = Float[Array, ""]


class UpdateRule(NamedTuple):
    """The traced settings of an update. The first two are SGD's, and the others are for passive-aggressive updates."""

    initial_rate: float = 1.0
    weight_decay: float = 0.0
    max_step_size: float = float("inf")
    slack: float = 0.0
    error_sensitive: bool = True

    def compute_rate[Count: (float, Array)](self, step_count: Count) -> Count:
        """Returns the factor that converts the sum of the updates to the weights, after `step_count` sequences.

        With this learning rate, the weight decay of the L2 penalty telescopes, so no step rescales all weights.
        """
        return self.initial_rate / (1 + self.weight_decay * self.initial_rate * step_count)


class UpdateSums(NamedTuple):
    """The state of training.

    Attributes:
        update_total: The sum of the updates.
        step_weighted_total: For averaging, the sum of each update times the index of its sequence's step.
        previous_step_count: The number of sequences in earlier epochs, which can exceed int32. The host updates it.
    """

    update_total: Float[Array | np.ndarray, " weights"]
    step_weighted_total: Float[Array | np.ndarray, " weights"] | None
    previous_step_count: float | _Scalar


class _EpochState(NamedTuple):
    """The carry of an epoch. `scratch` is a vector of zeros for the passive-aggressive algorithm, and else None."""

    loss: _Scalar
    sums: UpdateSums
    scratch: Float[Array, " weights"] | None
    step_count: Int[Array, ""]

    @property
    def step_index(self) -> _Scalar:
        """The number of steps in this and all earlier epochs."""
        return self.step_count + self.sums.previous_step_count


@functools.partial(jit.quick_jit, static_argnums=(0, 1))
def run_updates(
    is_optimistic: bool,
    algorithm: Literal["l2sgd", "ap", "pa"],
    update_sums: UpdateSums,
    is_trained: Bool[Array, " weights"],
    data: TrainingData,
    update_rule: UpdateRule,
    row_order: Int[Array, " rows"],
    row_count: ArrayLike,
) -> tuple[_Scalar, UpdateSums]:
    """Applies the updates of each row in `row_order[:row_count]`. Returns the summed loss and the new sums."""
    update_row = _apply_gradient if algorithm == "l2sgd" else _correct_errors

    def run_step(step_index: Array, state: _EpochState) -> _EpochState:
        return update_row(state, is_trained, _take_row(data, _get_item(row_order, step_index)), update_rule)

    scratch = jnp.zeros_like(update_sums.update_total) if algorithm == "pa" else None
    with chain.optimistic(is_optimistic):
        state = lax.fori_loop(0, row_count, run_step, _EpochState(jnp.zeros(()), update_sums, scratch, jnp.int32(0)))
    return state.loss, state.sums


# Indexing.


def _get_item(array: Array | np.ndarray, *indices: ArrayLike) -> Array:
    """Returns `array[indices]`, without the code for negative indices."""
    item_shape = jnp.shape(array)[len(indices) :]
    starts = [lax.convert_element_type(index, jnp.int32) for index in (*indices, *[0] * len(item_shape))]
    item = lax.dynamic_slice(array, starts, (1,) * len(indices) + item_shape, allow_negative_indices=False)
    return item.reshape(item_shape)


def _get_slice(vector: Array | np.ndarray, start: ArrayLike, size: int) -> Array:
    return lax.dynamic_slice(vector, [start], [size], allow_negative_indices=False)


def _set_slice(vector: Array | np.ndarray, start: ArrayLike, values: Array) -> Array:
    return lax.dynamic_update_slice(vector, values.ravel(), [start], allow_negative_indices=False)


def _add_to_slice(vector: Array | np.ndarray, start: ArrayLike, increments: Array) -> Array:
    return _set_slice(vector, start, _get_slice(vector, start, increments.size) + increments)


def _take_row(data: TrainingData, row_index: Array) -> TrainingData:
    return data._replace(rows=jax.tree.map(lambda array: _get_item(array, row_index), data.rows))


class _Entry(NamedTuple):
    """One feature of one frame."""

    position: Int[Array, ""]
    source: Int[Array, ""]
    weight_index: Int[Array, ""]
    value: _Scalar


def _fold_entries[Carry](
    data: TrainingData,
    ranges: Int[Array | np.ndarray, "time sources 2"],
    visit: Callable[[_Entry, Carry], Carry],
    carry: Carry,
    positions: tuple[ArrayLike, ArrayLike] | None = None,
) -> Carry:
    """Folds `visit` over the entries of the frames from `positions[0]` to `positions[1]`, or of all frames."""
    length, source_count, _ = ranges.shape
    start, stop = (0, length) if positions is None else positions

    def visit_range(range_index: Array, carry: Carry) -> Carry:
        position = lax.div(range_index, lax.full_like(range_index, source_count))  # `//` has code for negative numbers.
        source = range_index - position * source_count

        def visit_entry(index: Array, carry: Carry) -> Carry:
            return visit(
                _Entry(position, source, _get_item(data.weight_indices, index), _get_item(data.values, index)), carry
            )

        return lax.fori_loop(
            _get_item(ranges, position, source, 0), _get_item(ranges, position, source, 1), visit_entry, carry
        )

    return lax.fori_loop(start * source_count, stop * source_count, visit_range, carry)


# Scores.


class _Scores(NamedTuple):
    """The scores of one row, or their gradient. The pairs have one entry per frame only if they depend on features."""

    emissions: Float[Array, "time labels"]
    pairs: Float[Array, "_ labels*labels"]


def _compute_scores(weights: Array | np.ndarray, data: TrainingData) -> _Scores:
    label_count = len(data.constraint_scores)

    def sum_weight_rows(ranges: Array | np.ndarray, row_size: int) -> Array:
        def add_entry(entry: _Entry, scores: Array) -> Array:
            return _add_to_slice(
                scores, entry.position * row_size, entry.value * _get_slice(weights, entry.weight_index, row_size)
            )

        return _fold_entries(data, ranges, add_entry, jnp.zeros(len(ranges) * row_size, weights.dtype)).reshape(
            -1, row_size
        )

    emissions = sum_weight_rows(data.rows.emission_ranges, label_count)
    if data.rows.pair_ranges.shape[1] == 1:
        return _Scores(emissions, _get_slice(weights, 0, label_count**2)[None])
    return _Scores(emissions, sum_weight_rows(data.rows.pair_ranges, label_count**2))


def _build_layer(scores: _Scores, data: TrainingData) -> tuple[LayerParams, Inputs, Float[Array, "time labels"]]:
    """Returns the weights, inputs and emissions of a constrained layer with these scores."""
    length, label_count = scores.emissions.shape
    is_allowed = data.rows.is_boundary[:, None] == (jnp.arange(label_count) == label_count - 1)
    emissions = jnp.where(is_allowed, scores.emissions, -jnp.inf)
    transitions = jnp.asarray(data.constraint_scores)
    inputs = data.rows.weighting
    if len(scores.pairs) == 1:
        return LayerParams(transitions=transitions + scores.pairs.reshape(transitions.shape)), inputs, emissions
    inputs = inputs.replace(move_ids=jnp.arange(length)[:, None])
    return LayerParams(transitions=transitions, moves=scores.pairs), inputs, emissions


def _compute_loss(scores: _Scores, data: TrainingData) -> _Scalar:
    return -model.sequence_log_likelihood(*_build_layer(scores, data), jnp.asarray(data.rows.labels))


# Updates.


def _apply_gradient(state: _EpochState, is_trained: Array, data: TrainingData, update_rule: UpdateRule) -> _EpochState:
    """Takes one SGD step for all sequences of a row."""
    update_total = state.sums.update_total
    rate = update_rule.compute_rate(state.step_index)
    scores = jax.tree.map(lambda array: rate * array, _compute_scores(update_total, data))
    loss, gradient = jax.value_and_grad(_compute_loss)(scores, data)

    def subtract_row(total: Array | np.ndarray, weight_index: ArrayLike, row_gradient: Array) -> Array:
        return _add_to_slice(
            total, weight_index, -row_gradient * _get_slice(is_trained, weight_index, row_gradient.size)
        )

    def backpropagate(
        total: Array | np.ndarray, ranges: Array | np.ndarray, score_gradient: Array
    ) -> Array | np.ndarray:
        def subtract_entry(entry: _Entry, total: Array | np.ndarray) -> Array | np.ndarray:
            return subtract_row(total, entry.weight_index, entry.value * _get_item(score_gradient, entry.position))

        return _fold_entries(data, ranges, subtract_entry, total)

    update_total = backpropagate(update_total, data.rows.emission_ranges, gradient.emissions)
    if len(gradient.pairs) == 1:
        label_count = len(data.constraint_scores)
        transition_gradient = gradient.pairs.reshape(label_count, label_count)

        def subtract_transitions(label: Array, total: Array | np.ndarray) -> Array | np.ndarray:
            return subtract_row(total, label * label_count, _get_item(transition_gradient, label))

        # Outside a loop, XLA would compile the update to a pass over all weights.
        update_total = lax.fori_loop(0, label_count, subtract_transitions, update_total)
    else:
        update_total = backpropagate(update_total, data.rows.pair_ranges, gradient.pairs)
    step_count = state.step_count + jnp.sum(data.rows.sequence_lengths > 0, dtype=jnp.int32)
    return _EpochState(state.loss + loss, state.sums._replace(update_total=update_total), None, step_count)


class _PathDifference(NamedTuple):
    """The feature counts of the labels minus those of the best path. The sources occur twice: once for each path.

    Attributes:
        data: The row.
        ranges: The entries, which are empty where the two paths use the same weights.
        columns: The index, within an entry's row of weights, of the one that the path uses.
        positions: The range of frames.
    """

    data: TrainingData
    ranges: Int[Array, "time sources 2"]
    columns: Int[Array, "time sources"]
    positions: tuple[ArrayLike, ArrayLike] | None = None

    @classmethod
    def from_path(cls, data: TrainingData, best_path: Int[Array, " time"]) -> "_PathDifference":
        """Compares a path with the labels of the row."""
        ranges = jnp.concatenate([data.rows.emission_ranges, data.rows.pair_ranges], 1)
        is_pair_source = np.arange(ranges.shape[1]) >= data.rows.emission_ranges.shape[1]
        gold_columns, best_columns = (
            path[:, None] + is_pair_source * len(data.constraint_scores) * jnp.roll(path, 1)[:, None]
            for path in (jnp.asarray(data.rows.labels), jnp.maximum(best_path, 0))
        )
        ranges = jnp.where((gold_columns != best_columns)[..., None], ranges, 0)
        return cls(data, jnp.tile(ranges, (1, 2, 1)), jnp.concatenate([gold_columns, best_columns], 1))

    def fold[Carry](self, visit: Callable[[Array, Array, Carry], Carry], carry: Carry) -> Carry:
        """Folds `visit(weight_index, count, carry)` over the terms. A weight can occur in several of them."""

        def visit_entry(entry: _Entry, carry: Carry) -> Carry:
            count = jnp.where(entry.source < self.ranges.shape[1] // 2, entry.value, -entry.value)
            return visit(entry.weight_index + _get_item(self.columns, entry.position, entry.source), count, carry)

        return _fold_entries(self.data, self.ranges, visit_entry, carry, self.positions)


def _correct_errors(state: _EpochState, is_trained: Array, data: TrainingData, update_rule: UpdateRule) -> _EpochState:
    """Decodes a row, and takes one step per sequence from its best path toward its labels."""
    rows = data.rows
    params, inputs, emissions = _build_layer(_compute_scores(state.sums.update_total, data), data)
    best_path, _ = chain.viterbi(emissions, model.layer_transitions(params, inputs))
    row_difference = _PathDifference.from_path(data, best_path)
    positions = jnp.arange(len(best_path))

    def has_sequence(carry: tuple[Array, _EpochState]) -> Array:
        start, _ = carry
        return (
            _get_item(rows.sequence_lengths, start) > 0
        )  # An index past the row is clipped to its last, boundary frame.

    def correct_sequence(carry: tuple[Array, _EpochState]) -> tuple[Array, _EpochState]:
        start, state = carry
        length = _get_item(rows.sequence_lengths, start)
        stop = start + length + BOUNDARY_FRAME_COUNT
        error_count = jnp.sum((best_path != rows.labels) & (positions >= start) & (positions < stop), dtype=float)
        difference = row_difference._replace(positions=(start, jnp.where(error_count > 0, stop, start)))
        weight = jnp.ones(()) if inputs.weights is None else _get_item(inputs.weights, start)
        step_size, loss = weight, error_count / length
        if state.scratch is not None:
            scratch = difference.fold(lambda index, count, scratch: _add_to_slice(scratch, index, count), state.scratch)
            state = state._replace(scratch=scratch)
            step_size, loss = _compute_aggressive_step(state, is_trained, difference, error_count, weight, update_rule)
        state = _apply_difference(state, is_trained, difference, step_size)
        return stop, state._replace(loss=state.loss + weight * loss)

    _, state = lax.while_loop(has_sequence, correct_sequence, (jnp.int32(0), state))
    return state


def _compute_aggressive_step(
    state: _EpochState,
    is_trained: Array,
    difference: _PathDifference,
    error_count: _Scalar,
    weight: _Scalar,
    update_rule: UpdateRule,
) -> tuple[_Scalar, _Scalar]:
    """Returns the passive-aggressive step size and the hinge loss. `state.scratch` must hold the summed difference.

    The sequence's `weight` multiplies the cost of its slack, so no step goes beyond the margin.
    """

    def add_term(index: Array, count: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        assert state.scratch is not None
        violation, squared_norm = sums
        violation -= count * _get_item(state.sums.update_total, index)
        return violation, squared_norm + count * _get_item(is_trained, index) * _get_item(state.scratch, index)

    margin = jnp.where(update_rule.error_sensitive, jnp.sqrt(error_count), error_count > 0)
    violation, squared_norm = difference.fold(add_term, (margin, jnp.zeros(())))
    loss = jnp.maximum(violation, 0)  # The step of an earlier sequence of the row can have removed the violation.
    step_size = jnp.minimum(weight * update_rule.max_step_size, loss / (squared_norm + update_rule.slack / weight))
    return jnp.where((squared_norm > 0) & (weight > 0), step_size, 0), loss


def _apply_difference(
    state: _EpochState, is_trained: Array, difference: _PathDifference, step_size: _Scalar
) -> _EpochState:
    """Adds a multiple of the difference to the sums, counts the step, and resets the scratch vector to zeros."""
    step_index = state.step_index

    def add_term(index: Array, count: Array, vectors: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        update_total, step_weighted_total, scratch = vectors
        update = step_size * count * _get_item(is_trained, index)
        return (
            _add_to_slice(update_total, index, update),
            None if step_weighted_total is None else _add_to_slice(step_weighted_total, index, step_index * update),
            None if scratch is None else _set_slice(scratch, index, jnp.zeros(())),
        )

    update_total, step_weighted_total, scratch = difference.fold(
        add_term, (state.sums.update_total, state.sums.step_weighted_total, state.scratch)
    )
    sums = state.sums._replace(update_total=update_total, step_weighted_total=step_weighted_total)
    return _EpochState(state.loss, sums, scratch, state.step_count + 1)
