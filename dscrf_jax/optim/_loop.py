"""The loop driver that every training method runs through, and its stopping rules."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from jaxtyping import PyTree
from tqdm.auto import tqdm

from dscrf_jax import progress
from dscrf_jax.optim._result import History, HistoryRow, Metrics, Result, Status
from dscrf_jax.validation import check_argument

StoppingRule = Callable[[History], Status | None]
"""Maps the history so far, which may be empty, to the final status, or to None to continue."""

Callback = Callable[[HistoryRow], object]
"""Receives each new history row. The return value is ignored."""

RankKey = Callable[[HistoryRow], float | tuple[float, ...]]
"""Maps a history row to a sort key. A lower key is better."""


class CheckpointStore(Protocol):
    """Saves the state of a loop so that it can resume. `serialization.checkpoint.Checkpoint` implements it."""

    def restore(self, initial_state: PyTree, /) -> tuple[PyTree, list[Any]]:
        """Reads the checkpoint.

        Args:
            initial_state: The loop's initial state, which gives the structure.

        Returns:
            The saved state and history rows, or `initial_state` and an empty list if nothing is saved.
        """

    def save(self, state: PyTree, history: list[Any], /) -> None:
        """Replaces the checkpoint.

        Args:
            state: A pytree of arrays.
            history: The history rows so far.
        """

    def is_save_due(self) -> bool:
        """Limits the time that a loop with short steps spends on saving.

        Returns:
            Whether enough time has passed since the last save to justify another.
        """


def run_loop[State](
    step: Callable[[State, int], tuple[State, Metrics | None]],
    state: State,
    *,
    description: str,
    max_iterations: int | None = None,
    stopping_rule: StoppingRule | None = None,
    best_key: RankKey | None = None,
    trim_best_state: Callable[[State], State] = lambda state: state,
    first_iteration: int = 1,
    unit: str = "iterations",
    callbacks: Sequence[Callback] = (),
    checkpoint: CheckpointStore | None = None,
    save_every_step: bool = True,
    prepare_state: Callable[[State], State] | None = None,
) -> tuple[State, Result]:
    """Repeats `step` until a stopping condition holds, and records one history row per iteration.

    The conditions are checked before each step, in this order: the last objective is not finite (status `"failed"`),
    `stopping_rule` returns a status, and iteration `max_iterations` is complete (status `"max_iterations"`).

    Args:
        step: Maps the state and the iteration number to the next state and its `Metrics`. It returns None for the
            metrics if the iteration is not complete, as after a rejected line search trial, and is called again.
        state: The initial state. With `checkpoint` it must be a pytree of arrays; otherwise it may be any object.
        description: The label of the progress bar.
        max_iterations: The number of the last iteration, or None for no limit.
        stopping_rule: An additional condition, such as `Rounds.create_stopping_rule()` or an `EarlyStopping`.
        best_key: If given, the state of the row with the lowest key is returned instead of the last state. Ties go to
            the later row, and rows whose objective or key is not finite are ignored. `step` must not mutate the state.
        trim_best_state: Drops the parts of the best state that the caller does not need, to save memory.
        first_iteration: The number of the first iteration. Use 0 if the first step measures the initial state.
        unit: The plural noun that the progress bar counts.
        callbacks: Functions that receive each new history row, after it is saved.
        checkpoint: The store to resume from and to save to.
        save_every_step: If false, saves only when `checkpoint.is_save_due()` and at the end.
        prepare_state: Applied to the initial or restored state before the first step, to transfer it to devices.

    Returns:
        The last or best state, and a `Result` with its objective (NaN if there is none). If the loop failed, the
        objective is the value that was not finite.

    Examples:
        >>> def halve(value, iteration):
        ...     return value / 2, {"objective": value / 2}
        >>> value, result = run_loop(halve, 8.0, description="halving", max_iterations=3)
        >>> value, result.status, result.history[0]
        (1.0, 'max_iterations', {'iteration': 1, 'objective': 4.0})
    """
    history: History = []
    best_state = None if best_key is None else trim_best_state(state)
    if checkpoint is not None:
        (state, best_state), history = checkpoint.restore((state, best_state))
    if prepare_state is not None:
        state = prepare_state(state)
        best_state = None if best_state is None else prepare_state(best_state)
    best_row = None if best_key is None else _find_best_row(history, best_key)

    max_row_count = None if max_iterations is None else max_iterations - first_iteration + 1
    status = _get_status(history, max_row_count, stopping_rule)
    with progress.create_bar(description, unit, max_row_count) as progress_bar:
        progress_bar.update(len(history))
        while status is None:
            iteration = first_iteration + len(history)
            state, metrics = step(state, iteration)
            if metrics is not None:
                history_row: HistoryRow = {"iteration": iteration, **metrics}
                history.append(history_row)
                if best_key is not None and _is_new_best(history_row, best_row, best_key):
                    best_state = trim_best_state(state)
                    best_row = history_row
            status = _get_status(history, max_row_count, stopping_rule)
            if checkpoint is not None and (save_every_step or status is not None or checkpoint.is_save_due()):
                checkpoint.save((state, best_state), history)
            if metrics is not None:
                _advance_progress_bar(progress_bar, history_row)
                for callback in callbacks:
                    callback(history_row)

    last_row: HistoryRow = history[-1] if history else {"iteration": 0}
    reported_row = last_row if best_row is None or status == "failed" else best_row
    result = Result(reported_row.get("objective", math.nan), last_row["iteration"], status, history=tuple(history))
    return (state if best_state is None else best_state), result


def _find_best_row(history: Sequence[HistoryRow], rank_key: RankKey) -> HistoryRow | None:
    """Returns the latest row with the lowest key, among those whose objective and key are finite, or None."""
    best_row = None
    for row in history:
        if _is_new_best(row, best_row, rank_key):
            best_row = row
    return best_row


def _is_new_best(row: HistoryRow, best_row: HistoryRow | None, rank_key: RankKey) -> bool:
    rank = _get_rank(row, rank_key)
    if _has_diverged(row) or not all(map(math.isfinite, rank)):
        return False
    return best_row is None or rank <= _get_rank(best_row, rank_key)


def _get_rank(row: HistoryRow, rank_key: RankKey) -> tuple[float, ...]:
    rank = rank_key(row)
    return rank if isinstance(rank, tuple) else (rank,)


def _has_diverged(row: HistoryRow) -> bool:
    return "objective" in row and not math.isfinite(row["objective"])


def _get_status(history: History, max_row_count: int | None, stopping_rule: StoppingRule | None) -> Status | None:
    """Returns the status with which the loop ends, or None if it continues."""
    if history and _has_diverged(history[-1]):
        return "failed"
    if stopping_rule is not None and (status := stopping_rule(history)) is not None:
        return status
    if max_row_count is not None and len(history) >= max_row_count:
        return "max_iterations"
    return None


def _advance_progress_bar(progress_bar: tqdm, row: HistoryRow) -> None:
    if not progress_bar.disable:
        displayed_metric_names = ("objective", "dev_loss", "dev_error", "dev_bleu", "held_out_wer")
        progress_bar.set_postfix(
            {key: f"{value:.7g}" for key, value in row.items() if key in displayed_metric_names}, refresh=False
        )
    progress_bar.update()


@dataclasses.dataclass(frozen=True)
class Rounds:
    """Stopping criteria for methods without a line search: EM, iterative scaling and RPROP.

    Args:
        max_iterations: The maximum number of iterations.
        delta: The method has converged when the lowest objective fell by less than this fraction of the objective over
            the last `period` iterations. For EM it is an amount per frame. With 0, all iterations run.
        period: The number of iterations over which the decrease is measured.

    Raises:
        InputError: A value is out of range.
    """

    max_iterations: int = 1000
    delta: float = 1e-5
    period: int = 10

    def __post_init__(self) -> None:
        check_argument(self.max_iterations >= 0, "max_iterations", "at least 0", self.max_iterations)
        check_argument(self.delta >= 0, "delta", "at least 0", self.delta)
        check_argument(self.period >= 1, "period", "at least 1", self.period)

    def create_stopping_rule(self, scale: float = 0) -> StoppingRule:
        """Creates the `delta` and `period` test for one call of `run_loop`.

        Args:
            scale: The quantity of which `delta` is a fraction. With 0, it is the magnitude of the last objective.

        Returns:
            A rule that returns `"converged"` when the decrease is below the threshold.
        """
        objective_running_minima: list[float] = []

        def check_decrease(history: History) -> Status | None:
            for row in history[len(objective_running_minima) :]:
                objective_running_minima.append(min([row["objective"], *objective_running_minima[-1:]]))
            if len(history) <= self.period:
                return None
            objective_decrease = objective_running_minima[-1 - self.period] - objective_running_minima[-1]
            min_decrease = self.delta * (scale or abs(history[-1]["objective"]))
            return "converged" if objective_decrease < min_decrease else None

        return check_decrease


@dataclasses.dataclass(frozen=True)
class EarlyStopping:
    """A stopping rule that returns `"stopped_early"` when a validation metric no longer improves.

    Args:
        key: Maps a history row to its validation metric, where lower is better. Pass the same function to `run_loop`
            as `best_key` to get the best state.
        max_iterations_without_improvement: The number of iterations after the best one at which to stop.
    """

    key: RankKey
    max_iterations_without_improvement: int

    def __call__(self, history: History) -> Status | None:
        best_row = _find_best_row(history, self.key)
        iterations_since_best = len(history) if best_row is None else history[-1]["iteration"] - best_row["iteration"]
        return "stopped_early" if iterations_since_best >= self.max_iterations_without_improvement else None


def iterate[State](
    step: Callable[[State], tuple[float, State]],
    state: State,
    rounds: Rounds,
    description: str,
    unit: float = 0,
    callbacks: Sequence[Callback] = (),
) -> tuple[State, Result]:
    """Runs a fixed-point iteration such as EM, in which one pass gives a state's objective and the next state.

    Args:
        step: Maps a state to its objective and the next state.
        state: The initial state.
        rounds: The stopping criteria.
        description: The label of the progress bar.
        unit: The quantity of which `rounds.delta` is a fraction, such as the frame count. With 0, it is the objective.
        callbacks: Functions that receive each new history row.

    Returns:
        The state with the lowest objective, and a `Result` whose history starts at iteration 0, the initial state.
    """

    def run_step(state_pair: tuple[State, State], iteration: int) -> tuple[tuple[State, State], Metrics]:
        _, current_state = state_pair
        objective, next_state = step(current_state)
        return (current_state, next_state), {"objective": objective}

    (best_state, _), result = run_loop(
        run_step,
        (state, state),
        description=description,
        max_iterations=rounds.max_iterations,
        stopping_rule=rounds.create_stopping_rule(unit),
        best_key=lambda row: row["objective"],
        first_iteration=0,
        callbacks=callbacks,
    )
    return best_state, result
