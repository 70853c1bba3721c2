import math

import pytest

from dscrf_jax import TrainingError, optim


def replay_objectives(objectives, **loop_options):
    """Runs a loop whose state is its iteration number, and whose objectives are given."""

    def run_step(state, iteration):
        return state + 1, {"objective": objectives[state]}

    return optim.run_loop(run_step, 0, description="test", **{"max_iterations": len(objectives)} | loop_options)


def get_objective(row):
    return row["objective"]


class InMemoryCheckpointStore:
    """A `CheckpointStore` that is never due."""

    def __init__(self):
        self.saved_checkpoints = []

    def restore(self, initial_state):
        state, history = self.saved_checkpoints[-1] if self.saved_checkpoints else (initial_state, [])
        return state, list(history)

    def save(self, state, history):
        self.saved_checkpoints.append((state, list(history)))

    def is_save_due(self):
        return False


def test_run_loop_numbers_rows_and_passes_them_to_callbacks():
    callback_rows = []
    state, result = replay_objectives([3.0, 1.0, 2.0], callbacks=[callback_rows.append])
    assert (state, result.objective, result.iterations, result.status) == (3, 2.0, 3, "max_iterations")
    assert callback_rows == list(result.history)
    assert callback_rows[1] == {"iteration": 2, "objective": 1.0}


def test_run_loop_with_zero_iterations_returns_the_initial_state():
    state, result = replay_objectives([])
    assert (state, result.iterations, result.status, result.history) == (0, 0, "max_iterations", ())


def test_run_loop_repeats_an_iteration_that_returns_no_metrics():
    def run_step(call_count, iteration):
        return call_count + 1, {"objective": float(iteration)} if call_count % 3 == 2 else None

    call_count, result = optim.run_loop(run_step, 0, description="test", max_iterations=2)
    assert call_count == 6
    assert result.history == ({"iteration": 1, "objective": 1.0}, {"iteration": 2, "objective": 2.0})


def test_run_loop_accepts_a_method_without_an_objective():
    _, result = optim.run_loop(lambda state, _: (state, {}), None, description="test", max_iterations=2)
    assert (result.status, result.history[-1]) == ("max_iterations", {"iteration": 2})
    assert math.isnan(result.objective)


def test_run_loop_returns_the_latest_best_state():
    state, result = replay_objectives([3.0, 1.0, 1.0, 2.0], best_key=get_objective, trim_best_state=str)
    assert (state, result.objective, result.iterations) == ("3", 1.0, 4)


@pytest.mark.parametrize("objective", [math.nan, math.inf, -math.inf])
def test_run_loop_fails_on_a_non_finite_objective(objective):
    state, result = replay_objectives([2.0, objective, 1.0], best_key=get_objective)
    assert state == 1
    with pytest.raises(TrainingError, match=f"after 2 iterations at objective {objective}: it diverged"):
        result.check()


@pytest.mark.parametrize(("scale", "expected_iterations"), [(0, 5), (1000, 3)])
def test_rounds_stops_on_the_decrease_of_the_running_minimum(scale, expected_iterations):
    stopping_rule = optim.Rounds(delta=0.1, period=2).create_stopping_rule(scale)
    _, result = replay_objectives([100.0, 200.0, 50.0, 49.0, 48.0, 1.0], stopping_rule=stopping_rule)
    assert (result.status, result.iterations) == ("converged", expected_iterations)


def test_early_stopping_counts_iterations_since_the_best():
    stopping_rule = optim.EarlyStopping(get_objective, max_iterations_without_improvement=2)
    _, result = replay_objectives([3.0, 4.0, 2.0, 2.5, 2.1, 1.0], stopping_rule=stopping_rule)
    assert (result.status, result.iterations) == ("stopped_early", 5)


def test_run_loop_resumes_with_the_best_state_of_the_earlier_run():
    objectives = [3.0, 1.0, 2.0, 4.0]
    checkpoint_store = InMemoryCheckpointStore()
    replay_objectives(objectives, best_key=get_objective, checkpoint=checkpoint_store, max_iterations=3)
    resumed_state_and_result = replay_objectives(objectives, best_key=get_objective, checkpoint=checkpoint_store)
    assert resumed_state_and_result == replay_objectives(objectives, best_key=get_objective)
    assert len(checkpoint_store.saved_checkpoints) == 4


def test_run_loop_saves_at_the_end_even_if_no_save_is_due():
    checkpoint_store = InMemoryCheckpointStore()
    replay_objectives([3.0, 2.0, 1.0], checkpoint=checkpoint_store, save_every_step=False)
    assert [len(history) for _, history in checkpoint_store.saved_checkpoints] == [3]


def test_iterate_returns_the_state_that_had_the_lowest_objective():
    state, result = optim.iterate(lambda x: (abs(x - 2.0), x + 1), 0, optim.Rounds(4, 0), "test")
    assert (state, result.objective, result.iterations) == (2, 0.0, 4)
    assert result.history[0] == {"iteration": 0, "objective": 2.0}


def test_staged_keeps_a_failure_and_the_selected_model():
    earlier_results = [optim.Result(1.0, 1, "failed"), optim.Result(1.0, 1, "converged", selected_model="linear")]
    result = optim.staged(earlier_results, optim.Result(0.5, 2, "converged"))
    assert (result.objective, result.status, result.selected_model, len(result.stages)) == (0.5, "failed", "linear", 3)
