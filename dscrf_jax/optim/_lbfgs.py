"""L-BFGS, and OWL-QN for an L1 penalty, with the line search and the stopping rule on the device.

One step consumes one evaluation of the objective and returns the next point to evaluate. The evaluation may be the
initial point, a rejected line search trial or an accepted one; only the last completes an iteration. The host only
enqueues evaluations and steps, so an evaluation can be distributed over threads, devices or files.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, PyTree

from dscrf_jax.jit import quick_jit
from dscrf_jax.optim._inverse_hessian import (
    InitialMatrix,
    InverseHessian,
    Vector,
    create_inverse_hessian,
    dot,
    update_inverse_hessian,
)
from dscrf_jax.optim._loop import Callback, CheckpointStore, run_loop
from dscrf_jax.optim._result import History, Metrics, Result, Status
from dscrf_jax.validation import check_argument

_STATUS_RUNNING, _STATUS_CONVERGED, _STATUS_MAX_ITERATIONS, _STATUS_FAILED = range(4)
_STATUS_BY_CODE: dict[int, Status] = {
    _STATUS_CONVERGED: "converged",
    _STATUS_MAX_ITERATIONS: "max_iterations",
    _STATUS_FAILED: "failed",
}
_WOLFE_DECREASE_FACTOR = 1e-4
_WOLFE_CURVATURE_FACTOR = 0.9
_MIN_OBJECTIVE_HISTORY_LENGTH = 16  # The usual values of `period` then share one compiled step.
_FIRST_ESTIMATE_SCALE = 0.25  # Far from the minimum, a full Newton step is too long.
_ESTIMATE_PERIOD_DIVISOR = 3  # An iteration with an estimate makes the progress of about this many without one.
_MIN_ESTIMATE_PERIOD = 4  # Over fewer iterations, one backtracked step would look like convergence.
_NO_FALLBACK = np.iinfo(np.int32).max
_MAX_DEFAULT_MEMORY = 16
_MAX_DEFAULT_MEMORY_WITH_ESTIMATOR = 8

ValueAndGradient = Callable[[PyTree], tuple[Float[Array, ""], PyTree]]


@dataclasses.dataclass(frozen=True)
class Lbfgs:
    """Settings of L-BFGS. The stopping rule and its defaults are CRFsuite's.

    Args:
        max_iterations: The maximum number of iterations.
        memory: The number of stored steps. None means 16, or 8 with an `InitialMatrixEstimator`, or as few as 6 for
            millions of variables, where reading the stored steps costs more than the iterations that they save.
        epsilon: The fit has converged when `|gradient| / max(1, |x|) <= epsilon`.
        delta: It has also converged when `period` iterations lowered the objective by at most this fraction.
        period: The number of iterations over which the decrease is measured.
        max_trials: The maximum number of evaluations in one line search.

    Raises:
        InputError: A value is out of range.
    """

    max_iterations: int = 10_000
    memory: int | None = None
    epsilon: float = 1e-5
    delta: float = 1e-5
    period: int = 10
    max_trials: int = 30

    def __post_init__(self) -> None:
        for setting_name in ("max_iterations", "memory", "period", "max_trials"):
            setting_value = getattr(self, setting_name)
            check_argument(setting_value is None or setting_value >= 1, setting_name, "at least 1", setting_value)
        check_argument(self.epsilon >= 0, "epsilon", "at least 0", self.epsilon)
        check_argument(self.delta >= 0, "delta", "at least 0", self.delta)


class InitialMatrixEstimator(Protocol):
    """Estimates the inverse Hessian during a run. L-BFGS then applies its updates to that instead of the identity.

    The decrease is then measured over a third of `Lbfgs.period`, but at least 4 iterations unless `period` is less.
    An estimate never ends a run: if the decrease is at most `delta` or a line search fails, L-BFGS falls back to the
    identity. It stops if the test still holds one iteration later, and otherwise continues with the full `period`.

    Attributes:
        block_size: The size of the block of every estimate.
        iterations: The iterations that start with a new estimate. 0 is the evaluation of the starting point.
    """

    block_size: int
    iterations: Sequence[int]

    def estimate(self, x: Float[np.ndarray, " size"], iteration: int, /) -> InitialMatrix:
        """Estimates the inverse Hessian. A resumed run is reproducible if this depends only on the arguments.

        Args:
            x: The leaves of the current point, flattened and concatenated.
            iteration: One of `iterations`.

        Returns:
            A positive definite estimate.
        """


class _StoppingCriteria(NamedTuple):
    """The settings that are traced, so that other values need no compilation."""

    max_iterations: int
    epsilon: float
    delta: float
    period: int
    estimate_period: int
    max_trials: int


class _Point(NamedTuple):
    x: Vector
    value: Float[Array, ""]  # Includes the L1 penalty.
    smooth_gradient: Vector  # Excludes the L1 penalty.
    pseudo_gradient: Vector  # The subgradient of minimum norm. Without L1 it is the gradient.


class _LineSearch(NamedTuple):
    direction: Vector
    step_size: Float[Array, ""]
    lower_bound: Float[Array, ""]  # The largest step size that was too short.
    upper_bound: Float[Array, ""]  # The smallest step size that was too long.
    trial_count: Int[Array, ""]


class _LbfgsState(NamedTuple):
    point: _Point
    line_search: _LineSearch
    inverse_hessian: InverseHessian
    recent_values: Float[Array, " recent"]  # The objective after each of the last iterations.
    initial_value: Float[Array, ""]
    iteration: Int[Array, ""]
    fallback_iteration: Int[Array, ""]  # The first iteration that uses the identity instead of an estimate.
    status_code: Int[Array, ""]


class _StepReport(NamedTuple):
    """The scalars that the host reads after a step."""

    status_code: Int[Array, ""]
    iteration: Int[Array, ""]
    value: Float[Array, ""]


_LoopState = tuple[_LbfgsState, PyTree, InitialMatrix | None]  # The second element is the point to evaluate next.


def minimize(
    objective: Callable[..., Float[Array, ""]],
    start: PyTree,
    *args: PyTree,
    l1: PyTree | None = None,
    settings: Lbfgs = Lbfgs(),
    description: str = "L-BFGS",
) -> tuple[PyTree, Result]:
    """Minimizes `objective(x, *args) + sum(l1 * |x|)` by L-BFGS, or by OWL-QN if any `l1` is positive.

    References: Liu and Nocedal (1989), "On the limited memory BFGS method for large scale optimization"; Andrew and
    Gao (2007), "Scalable training of L1-regularized log-linear models".

    Args:
        objective: A differentiable JAX function that returns a scalar.
        start: The initial `x`, a pytree of arrays.
        *args: Further arguments of `objective`. They are traced, so other values need no compilation.
        l1: The L1 coefficient of each variable, shaped like `start`. It is traced too.
        settings: The memory and the stopping criteria.
        description: The label of the progress bar.

    Returns:
        The final `x`, and the `Result`.

    Examples:
        >>> x, result = minimize(lambda x, target: ((x - target) ** 2).sum(), jnp.zeros(2), jnp.array([1.0, 2.0]))
        >>> [round(value, 3) for value in x.tolist()], result.status
        ([1.0, 2.0], 'converged')
    """
    evaluate = functools.partial(_compute_value_and_gradient, objective, jax.device_put(args))
    return minimize_evaluated(evaluate, start, l1=l1, settings=settings, description=description)


@functools.partial(jax.jit, static_argnums=0)
def _compute_value_and_gradient(
    objective: Callable[..., Array], args: tuple[PyTree, ...], x: PyTree
) -> tuple[Array, PyTree]:
    objective_value, gradient = jax.value_and_grad(objective)(x, *args)
    return objective_value.astype(jnp.result_type(*jax.tree.leaves(x))), gradient


def minimize_evaluated(
    evaluate: ValueAndGradient,
    start: PyTree,
    *,
    l1: PyTree | None = None,
    settings: Lbfgs = Lbfgs(),
    description: str = "L-BFGS",
    place: Callable[[PyTree], PyTree] = jax.device_put,
    store: CheckpointStore | None = None,
    callbacks: Sequence[Callback] = (),
    estimator: InitialMatrixEstimator | None = None,
) -> tuple[PyTree, Result]:
    """Runs `minimize` on an objective whose value and gradient come from any Python function.

    Args:
        evaluate: Maps `x` to the objective and its gradient, both without the L1 penalty. It is not traced.
        start: The initial `x`, a pytree of arrays.
        l1: The L1 coefficient of each variable, shaped like `start`.
        settings: The memory and the stopping criteria.
        description: The label of the progress bar.
        place: Transfers a pytree to the devices on which `evaluate` expects `x`.
        store: The checkpoint to resume from and to save to.
        callbacks: Functions that receive each new history row.
        estimator: The source of the initial matrix, or None for the identity.

    Returns:
        The final `x`, and the `Result`.
    """
    start = jax.tree.map(lambda leaf: np.asarray(leaf, jnp.result_type(float, leaf)), start)
    flat_start = flatten_pytree(start)
    flat_l1 = None if l1 is None else flatten_pytree(l1).astype(flat_start.dtype)
    # On an accelerator each report is read one step late, so that the device never waits for the host.
    report_lag = 0 if jax.default_backend() == "cpu" or store is not None or estimator is not None else 1
    step_runner = _StepRunner(evaluate, flat_l1, settings, place, report_lag, estimator)
    max_memory = _MAX_DEFAULT_MEMORY if estimator is None else _MAX_DEFAULT_MEMORY_WITH_ESTIMATOR
    memory = settings.memory or min(max_memory, max(6, 2**24 // flat_start.size))
    initial_matrix = None if estimator is None else InitialMatrix.create_identity(flat_start, estimator.block_size)
    (state, solution, _), result = run_loop(
        step_runner.run_step,
        (_create_initial_state(flat_start, memory, settings.period), start, initial_matrix),
        description=description,
        stopping_rule=step_runner.get_status,
        checkpoint=store,
        callbacks=callbacks,
        save_every_step=False,
        prepare_state=step_runner.prepare_state,
    )
    return solution, dataclasses.replace(result, objective=float(state.point.value))


class _StepRunner:
    """The host side of L-BFGS: enqueues evaluations and steps for `run_loop`, and reads their reports."""

    def __init__(
        self,
        evaluate: ValueAndGradient,
        l1: np.ndarray | None,
        settings: Lbfgs,
        transfer_to_devices: Callable[[PyTree], PyTree],
        report_lag: int,
        estimator: InitialMatrixEstimator | None,
    ) -> None:
        period = settings.period
        estimate_period = max(min(period, _MIN_ESTIMATE_PERIOD), math.ceil(period / _ESTIMATE_PERIOD_DIVISOR))
        stopping_criteria = _StoppingCriteria(
            settings.max_iterations, settings.epsilon, settings.delta, period, estimate_period, settings.max_trials
        )
        self._evaluate = evaluate
        self._transfer_to_devices = transfer_to_devices
        self._l1, self._criteria = transfer_to_devices((l1, stopping_criteria))
        self._report_lag = report_lag
        self._estimator = estimator
        self._unread_reports = collections.deque[_StepReport]()

    def prepare_state(self, loop_state: _LoopState) -> _LoopState:
        """Transfers the state to the devices, and compiles the step while the first evaluation compiles."""
        state, trial_x, initial_matrix = self._transfer_to_devices(loop_state)
        self._status_code = int(state.status_code)
        self._compiled_step = _run_lbfgs_step.in_background(
            state, trial_x, state.point.value, trial_x, self._l1, initial_matrix, self._criteria
        )
        return state, trial_x, initial_matrix

    def run_step(self, loop_state: _LoopState, iteration: int) -> tuple[_LoopState, Metrics | None]:
        """Runs one evaluation and one step. Returns metrics if the report that it reads completes `iteration`."""
        state, trial_x, initial_matrix = loop_state
        initial_matrix = self._estimate_if_due(state) or initial_matrix
        objective_value, gradient = self._evaluate(trial_x)
        state, trial_x, report = self._compiled_step(
            state, trial_x, objective_value, gradient, self._l1, initial_matrix, self._criteria
        )
        self._unread_reports.append(report)
        if len(self._unread_reports) > self._report_lag:
            report = self._unread_reports.popleft()
            self._status_code, reported_iteration, objective = (np.asarray(scalar).item() for scalar in report)
            if reported_iteration >= iteration:
                return (state, trial_x, initial_matrix), {"objective": objective}
        return (state, trial_x, initial_matrix), None

    def get_status(self, history: History) -> Status | None:
        return _STATUS_BY_CODE.get(self._status_code)

    def _estimate_if_due(self, state: _LbfgsState) -> InitialMatrix | None:
        """Estimates at the last accepted point, before the first trial of an iteration that the estimator lists."""
        if self._estimator is None:
            return None
        iteration = int(state.iteration) + 1
        is_due = iteration in self._estimator.iterations and iteration < int(state.fallback_iteration)
        if not is_due or int(state.line_search.trial_count):
            return None
        return self._transfer_to_devices(self._estimator.estimate(np.array(state.point.x), iteration))


def flatten_pytree(tree: PyTree) -> np.ndarray:
    """Concatenates the flattened leaves, in the order of the variables of L-BFGS."""
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def unflatten_pytree(flat_array: np.ndarray, example_tree: PyTree) -> PyTree:
    """Inverts `flatten_pytree`, with views of `flat_array`."""
    leaves, structure = jax.tree.flatten(example_tree)
    flat_leaves = np.split(flat_array, np.cumsum([leaf.size for leaf in leaves[:-1]], dtype=int))
    return jax.tree.unflatten(
        structure, (flat.reshape(leaf.shape) for flat, leaf in zip(flat_leaves, leaves, strict=True))
    )


def _create_initial_state(x: np.ndarray, memory: int, period: int) -> _LbfgsState:
    """Returns iteration -1 as NumPy arrays. Its direction is zero, so its only trial is the starting point."""
    to_float = x.dtype.type
    create_zeros = functools.partial(np.zeros, x.size, x.dtype)
    point = _Point._make([x, to_float(np.inf), create_zeros(), create_zeros()])
    line_search = _LineSearch._make([create_zeros(), to_float(1), to_float(0), to_float(np.inf), np.int32(0)])
    inverse_hessian = create_inverse_hessian(x, memory)
    recent_values = np.full(max(period, _MIN_OBJECTIVE_HISTORY_LENGTH), np.inf, x.dtype)
    counters = map(np.int32, (-1, _NO_FALLBACK, _STATUS_RUNNING))
    return _LbfgsState._make([point, line_search, inverse_hessian, recent_values, to_float(np.inf), *counters])


@functools.partial(quick_jit, donate_argnums=0)
def _run_lbfgs_step(
    state: _LbfgsState,
    trial_x: PyTree,
    objective_value: Array,
    gradient: PyTree,
    l1: Vector | None,
    initial_matrix: InitialMatrix | None,
    stopping_criteria: _StoppingCriteria,
) -> tuple[_LbfgsState, PyTree, _StepReport]:
    """Consumes the evaluation at `trial_x`. It has no branches, and after the run has ended it changes no result.

    Returns:
        The next state, the point to evaluate next (the solution, once the run has ended), and the report.
    """
    previous_point = state.point
    flat_trial_x, unflatten_x = ravel_pytree(trial_x)
    trial_point = _add_l1_penalty(flat_trial_x, objective_value, ravel_pytree(gradient)[0], l1)
    is_orthant_wise = np.False_ if l1 is None else jnp.any(l1 > 0)
    is_first_evaluation = state.iteration < 0
    initial_value = jnp.where(is_first_evaluation, trial_point.value, state.initial_value)

    # A sum whose terms have nearly vanished still has the rounding error of their initial magnitude.
    rounding_error = jnp.finfo(flat_trial_x.dtype).eps * (8 * jnp.abs(previous_point.value) + jnp.abs(initial_value))
    may_extrapolate = ~is_orthant_wise & (state.line_search.trial_count < stopping_criteria.max_trials - 1)
    is_accepted, continued_search = _check_wolfe_conditions(
        previous_point, trial_point, state.line_search, rounding_error, may_extrapolate
    )
    is_running = state.status_code == _STATUS_RUNNING
    is_accepted = is_running & (is_accepted | is_first_evaluation)
    point = jax.tree.map(lambda new, old: jnp.where(is_accepted, new, old), trial_point, previous_point)

    iteration = state.iteration + is_accepted
    has_search_failed = ~is_accepted & (continued_search.trial_count >= stopping_criteria.max_trials)

    # A stall or a failed line search may be due to the estimate, so the next iteration uses the identity.
    has_estimator = np.bool_(initial_matrix is not None)
    used_estimate = has_estimator & (state.fallback_iteration == _NO_FALLBACK)
    has_short_period = has_estimator & (iteration <= state.fallback_iteration)
    period = jnp.where(has_short_period, stopping_criteria.estimate_period, stopping_criteria.period)
    has_stalled = state.recent_values[-period] - point.value <= stopping_criteria.delta * jnp.abs(point.value)
    has_stalled &= is_accepted | (has_search_failed & has_short_period)
    starts_fallback = used_estimate & (has_stalled | has_search_failed)
    fallback_iteration = jnp.where(starts_fallback, iteration + 1, state.fallback_iteration)
    uses_estimate = used_estimate & ~starts_fallback

    # The curvature along a variable that the L1 penalty holds at zero must not shorten the steps of the others.
    is_active = ~is_orthant_wise | (point.x != 0) | (point.pseudo_gradient != 0)

    def multiply_initial_matrix(vector: Vector) -> Vector:
        vector = jnp.where(is_active, vector, 0)
        if initial_matrix is None:
            return vector
        return jnp.where(is_active & uses_estimate, initial_matrix.multiply(vector), vector)

    # A failed line search restarts along the steepest descent direction. If that fails too, the fit has failed.
    inverse_hessian, direction = update_inverse_hessian(
        state.inverse_hessian,
        step=trial_point.x - previous_point.x,
        gradient_change=trial_point.smooth_gradient - previous_point.smooth_gradient,
        should_add=is_accepted & ~is_first_evaluation,
        should_reset=has_search_failed,
        gradient=point.pseudo_gradient,
        multiply_initial_matrix=multiply_initial_matrix,
        first_scale=jnp.where(uses_estimate, _FIRST_ESTIMATE_SCALE, 0.0),
    )
    is_free_variable = ~is_orthant_wise | (point.x != 0) | (direction * point.pseudo_gradient < 0)
    new_search = _LineSearch._make([jnp.where(is_free_variable, direction, 0), 1, 0, np.inf, 0])
    starts_new_search = is_accepted | has_search_failed
    line_search = jax.tree.map(lambda new, old: jnp.where(starts_new_search, new, old), new_search, continued_search)

    squared_gradient_norm = dot(point.pseudo_gradient, point.pseudo_gradient)
    has_invalid_start = is_first_evaluation & ~jnp.isfinite(trial_point.value + squared_gradient_norm)
    has_failed = (has_search_failed & ~used_estimate & (state.inverse_hessian.pair_count == 0)) | has_invalid_start
    has_small_gradient = squared_gradient_norm <= stopping_criteria.epsilon**2 * jnp.maximum(1, dot(point.x, point.x))
    has_converged = (is_accepted & has_small_gradient) | (has_stalled & ~used_estimate)
    status_code = jnp.where(iteration >= stopping_criteria.max_iterations, _STATUS_MAX_ITERATIONS, _STATUS_RUNNING)
    status_code = jnp.where(has_converged, _STATUS_CONVERGED, status_code)
    status_code = jnp.where(has_failed, _STATUS_FAILED, status_code)
    status_code = jnp.where(is_running, status_code, state.status_code).astype(jnp.int32)
    recent_values = jnp.where(is_accepted, jnp.append(state.recent_values[1:], point.value), state.recent_values)

    next_x = point.x + line_search.step_size * line_search.direction
    next_x = jnp.where(is_orthant_wise & (next_x * point.x < 0), 0, next_x)
    next_x = jnp.where(status_code == _STATUS_RUNNING, next_x, point.x)
    state = _LbfgsState(
        point, line_search, inverse_hessian, recent_values, initial_value, iteration, fallback_iteration, status_code
    )
    return state, unflatten_x(next_x), _StepReport(status_code, iteration, point.value)


def _add_l1_penalty(x: Vector, objective_value: Array, gradient: Vector, l1: Vector | None) -> _Point:
    if l1 is None:
        return _Point(x, objective_value, gradient, gradient)
    subgradient_at_zero = jnp.sign(gradient) * jnp.maximum(jnp.abs(gradient) - l1, 0)
    pseudo_gradient = jnp.where(x == 0, subgradient_at_zero, gradient + l1 * jnp.sign(x))
    return _Point(x, objective_value + dot(l1, jnp.abs(x)), gradient, pseudo_gradient)


def _check_wolfe_conditions(
    point: _Point, trial_point: _Point, line_search: _LineSearch, rounding_error: Array, may_extrapolate: Array
) -> tuple[Bool[Array, ""], _LineSearch]:
    """Returns whether `trial_point` meets the weak Wolfe conditions, and the next line search state otherwise."""
    displacement = trial_point.x - point.x
    start_slope = dot(point.pseudo_gradient, displacement)
    end_slope = dot(trial_point.pseudo_gradient, displacement)
    objective_change = trial_point.value - point.value
    # Near the optimum the decrease is below the objective's rounding error, and only the slopes can show it.
    is_within_rounding = (objective_change <= rounding_error) & (-start_slope <= 8 * rounding_error)
    has_decreased = (objective_change <= _WOLFE_DECREASE_FACTOR * start_slope) | (
        is_within_rounding & (end_slope <= -start_slope)
    )
    has_decreased &= jnp.isfinite(trial_point.value + end_slope)
    is_too_short = (end_slope < _WOLFE_CURVATURE_FACTOR * start_slope) & may_extrapolate

    step_size = line_search.step_size
    lower_bound = jnp.where(has_decreased, step_size, line_search.lower_bound)
    upper_bound = jnp.where(has_decreased, line_search.upper_bound, step_size)
    parabola_minimum = jnp.nan_to_num(-start_slope / (2 * (objective_change - start_slope)))
    backtracked_step_size = jnp.clip(parabola_minimum, 0.1, 0.5) * step_size
    bracketed_step_size = jnp.where(lower_bound > 0, (lower_bound + upper_bound) / 2, backtracked_step_size)
    next_step_size = jnp.where(jnp.isinf(upper_bound), 4 * step_size, bracketed_step_size)
    next_search = _LineSearch(
        line_search.direction, next_step_size, lower_bound, upper_bound, line_search.trial_count + 1
    )
    return has_decreased & ~is_too_short, next_search
