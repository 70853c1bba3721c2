"""Full-batch training of any classifier by any criterion."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from dscrf_jax import batching, criteria, optim
from dscrf_jax.errors import InputError
from dscrf_jax.training._checks import check_non_negative

ScoreFunction = Callable[[PyTree, PyTree], Float[Array, "batch classes"]]

_MAX_VALUES_PER_BLOCK = 2**19
_MIN_VALUES_PER_BLOCK = 2**11  # Small data sets of one width then share a compiled shape.


def discriminative(
    scores: ScoreFunction,
    params: PyTree,
    examples: PyTree,
    labels: Int[ArrayLike, " examples"],
    *,
    criterion: criteria.Criterion = criteria.mmi,
    c2: float | PyTree = 0.0,
    anchor: PyTree | None = None,
    weights: Float[ArrayLike, " examples"] | None = None,
    optimizer: optim.Lbfgs | optim.Rprop = optim.Lbfgs(),
    callbacks: Sequence[optim.Callback] = (),
) -> tuple[PyTree, optim.Result]:
    """Minimizes `sum criterion(scores(params, examples), labels) + sum c2 (params - anchor) ** 2`.

    Args:
        scores: Maps the parameters and a block of examples to class scores of shape `(batch, classes)`.
        params: The initial parameters, a pytree of arrays.
        examples: A pytree of arrays with one row per example.
        labels: The class of each example.
        criterion: The loss of each example, as in `dscrf_jax.criteria`.
        c2: The L2 penalty: one number, or a pytree like `params` with a number for each array.
        anchor: The center of the penalty, shaped like `params`. None means zeros.
        weights: The weight of each example. None means 1.
        optimizer: The settings of L-BFGS or RPROP.
        callbacks: Functions that receive each new history row.

    Returns:
        The trained parameters and the `Result`.

    Raises:
        InputError: A penalty or label is out of range, or the arrays have different numbers of rows.
    """
    l2_coefficients = jax.tree.map(lambda _: c2, params) if np.isscalar(c2) else c2
    for l2_coefficient in jax.tree.leaves(l2_coefficients):
        check_non_negative(c2=l2_coefficient)
    example_blocks = ExampleBlocks(scores, params, examples, labels, weights)
    anchor = jax.device_put(jax.tree.map(np.zeros_like, params) if anchor is None else anchor)

    def evaluate_objective(params: PyTree) -> tuple[Array, PyTree]:
        loss, gradient = example_blocks.compute_loss_and_gradient(criterion, params)
        return _add_l2_penalty(l2_coefficients, anchor, params, loss, gradient)

    if isinstance(optimizer, optim.Rprop):
        return optim.descend(evaluate_objective, params, optimizer, callbacks)
    return optim.minimize_evaluated(evaluate_objective, params, settings=optimizer, callbacks=callbacks)


class ExampleBlocks:
    """Labeled examples on the device, in blocks of one shape. The arguments are those of `discriminative`."""

    def __init__(
        self, scores: ScoreFunction, params: PyTree, examples: PyTree, labels: ArrayLike, weights: ArrayLike | None
    ) -> None:
        labels = np.asarray(labels)
        examples = jax.tree.map(np.asarray, examples)
        example_count = len(labels)
        weights = np.ones(example_count) if weights is None else np.asarray(weights, float)
        row_counts = {len(array) for array in jax.tree.leaves((examples, labels, weights))}
        if len(row_counts) > 1 or not example_count:
            raise InputError(f"examples, labels and weights need the same number of rows, got {sorted(row_counts)}")
        class_count = jax.eval_shape(scores, params, examples).shape[-1]
        if labels.dtype.kind not in "iu" or labels.min() < 0 or labels.max() >= class_count:
            raise InputError(
                f"labels must be integers from 0 to {class_count - 1}, got {labels.min()} to {labels.max()}"
            )

        values_per_row = sum(array[0].size for array in jax.tree.leaves(examples)) + class_count
        block_count = batching.ceil_div(example_count * values_per_row, _MAX_VALUES_PER_BLOCK)
        rows_per_block = max(batching.ceil_div(example_count, block_count), _MIN_VALUES_PER_BLOCK // values_per_row)
        self._score_function = scores
        self._blocks = []
        for row_indices in np.arange(block_count * rows_per_block).reshape(block_count, -1):
            # Padding rows repeat the last example with weight 0, since zeros might have no finite score.
            take_rows = functools.partial(np.take, indices=row_indices, axis=0, mode="clip")
            block_examples, block_labels, block_weights = jax.tree.map(take_rows, (examples, labels, weights))
            self._blocks.append(
                jax.device_put((block_examples, block_labels, block_weights * (row_indices < example_count)))
            )

    def compute_loss_and_gradient(self, criterion: criteria.Criterion, params: PyTree) -> tuple[np.ndarray, PyTree]:
        """Returns the weighted sum of `criterion` over the examples and its gradient, as float64 NumPy arrays."""
        evaluate_block = functools.partial(_evaluate_block, self._score_function, criterion, params)
        return batching.map_sum(evaluate_block, self._blocks)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _evaluate_block(
    score_function: ScoreFunction, criterion: criteria.Criterion, params: PyTree, block: tuple[PyTree, Array, Array]
) -> tuple[Array, PyTree]:
    examples, labels, weights = block

    def compute_loss(params: PyTree) -> Array:
        return (criterion(score_function(params, examples), labels) * weights).sum()

    return jax.value_and_grad(compute_loss)(params)


@jax.jit
def _add_l2_penalty(
    l2_coefficients: PyTree, anchor: PyTree, params: PyTree, loss: Array, gradient: PyTree
) -> tuple[Array, PyTree]:
    anchor_offsets = jax.tree.map(jnp.subtract, params, anchor)
    penalty_terms = jax.tree.map(lambda c2, offset: c2 * jnp.square(offset).sum(), l2_coefficients, anchor_offsets)
    objective = loss + sum(jax.tree.leaves(penalty_terms))
    gradient = jax.tree.map(lambda leaf, c2, offset: leaf + 2 * c2 * offset, gradient, l2_coefficients, anchor_offsets)
    return objective, gradient
