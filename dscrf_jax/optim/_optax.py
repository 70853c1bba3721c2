"""One step of any optax optimizer, and RPROP as an optax optimizer. optax is imported only when it is used."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from dscrf_jax.optim._lbfgs import ValueAndGradient
from dscrf_jax.optim._loop import Callback, Rounds, iterate
from dscrf_jax.optim._result import Result

if TYPE_CHECKING:
    import optax

_STEP_GROWTH_FACTOR = 1.2
_STEP_SHRINK_FACTOR = 0.5
_MIN_STEP_SIZE = 1e-6


def optax_step(
    optimizer: "optax.GradientTransformation",
    params: PyTree,
    state: PyTree,
    loss: Callable[[PyTree], Array] | None,
    value: Array,
    gradient: PyTree,
) -> tuple[PyTree, PyTree]:
    """Applies one update of an optax optimizer, including one with a line search such as `optax.lbfgs`.

    Args:
        optimizer: The optimizer.
        params: The current parameters.
        state: The optimizer's state.
        loss: The loss as a function of the parameters. Only optimizers with a line search need it.
        value: The loss at `params`.
        gradient: The gradient at `params`.

    Returns:
        The new parameters and the optimizer's new state.
    """
    import optax

    compute_updates = optax.with_extra_args_support(optimizer).update
    updates, state = compute_updates(gradient, state, params, value=value, grad=gradient, value_fn=loss)
    return optax.apply_updates(params, updates), state


class RpropState(NamedTuple):
    """Each parameter's step size, and the sign of its last gradient (0 after a sign change)."""

    step_sizes: PyTree
    gradient_signs: PyTree


def rprop(first_step: float = 0.01, most: float = 1.0) -> "optax.GradientTransformation":
    """Creates an iRPROP- optimizer, for full-batch gradients.

    Each parameter moves against the sign of its gradient by its own step size. The step size grows by a factor of 1.2
    while the sign is unchanged. When the sign changes, it is halved and the parameter skips one update. This replaces
    `optax.rprop`, which in optax 0.2.9 applies each update one step late.

    Reference: Igel and Hüsken (2000), "Improving the Rprop learning algorithm".

    Args:
        first_step: The initial step size.
        most: The maximum step size.

    Returns:
        An optax gradient transformation.
    """
    import optax

    def init_state(params: PyTree) -> RpropState:
        step_sizes = jax.tree.map(lambda param: jnp.full_like(param, first_step), params)
        return RpropState(step_sizes, jax.tree.map(jnp.zeros_like, params))

    def update_step_size(step_size: Array, previous_sign: Array, gradient: Array) -> Array:
        sign_agreement = previous_sign * jnp.sign(gradient)
        step_size_factor = jnp.where(
            sign_agreement > 0, _STEP_GROWTH_FACTOR, jnp.where(sign_agreement < 0, _STEP_SHRINK_FACTOR, 1)
        )
        return jnp.clip(step_size * step_size_factor, _MIN_STEP_SIZE, most)

    def update_sign(previous_sign: Array, gradient: Array) -> Array:
        return jnp.where(previous_sign * gradient < 0, 0, jnp.sign(gradient))

    def compute_updates(gradient: PyTree, state: RpropState, params: PyTree = None) -> tuple[PyTree, RpropState]:
        step_sizes = jax.tree.map(update_step_size, state.step_sizes, state.gradient_signs, gradient)
        gradient_signs = jax.tree.map(update_sign, state.gradient_signs, gradient)
        updates = jax.tree.map(lambda step_size, sign: -step_size * sign, step_sizes, gradient_signs)
        return updates, RpropState(step_sizes, gradient_signs)

    return optax.GradientTransformation(init_state, compute_updates)


@dataclasses.dataclass(frozen=True)
class Rprop(Rounds):
    """Settings of full-batch RPROP, for `descend`.

    Args:
        max_iterations: The maximum number of iterations.
        delta: The relative decrease of the objective below which RPROP has converged, as in `Rounds`.
        period: The number of iterations over which the decrease is measured.
        first_step: The initial step size of each parameter.
    """

    first_step: float = 0.01


def descend(
    evaluate: ValueAndGradient,
    start: PyTree,
    settings: Rprop = Rprop(),
    callbacks: Sequence[Callback] = (),
) -> tuple[PyTree, Result]:
    """Minimizes an objective by full-batch RPROP.

    Args:
        evaluate: Maps the parameters to the objective and its gradient.
        start: The initial parameters.
        settings: The initial step size and the stopping criteria.
        callbacks: Functions that receive each new history row.

    Returns:
        The parameters with the lowest objective, and the `Result`.
    """

    def run_step(state: tuple[PyTree, PyTree]) -> tuple[float, tuple[PyTree, PyTree]]:
        params, optimizer_state = state
        objective_value, gradient = evaluate(params)
        return float(objective_value), _apply_rprop_update(params, optimizer_state, objective_value, gradient)

    start = jax.device_put(start)
    initial_state = (start, rprop(settings.first_step).init(start))
    (best_params, _), result = iterate(run_step, initial_state, settings, "RPROP", callbacks=callbacks)
    return best_params, result


@jax.jit
def _apply_rprop_update(
    params: PyTree, state: RpropState, objective_value: Array, gradient: PyTree
) -> tuple[PyTree, PyTree]:
    return optax_step(rprop(), params, state, None, objective_value, gradient)
