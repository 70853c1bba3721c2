import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import Lasso

from dscrf_jax import InputError, TrainingError, optim

ROSENBROCK_START = {"x": -1.2, "y": 1.0}


def compute_rosenbrock(point):
    return (1 - point["x"]) ** 2 + 100 * (point["y"] - point["x"] ** 2) ** 2


def compute_log_barrier(x):
    """Has its minimum at 0.01, and is NaN for negative `x`."""
    return (100 * x - jnp.log(x)).sum()


def test_minimize_finds_the_minimum_of_a_pytree_function(float64):
    solution, result = optim.minimize(compute_rosenbrock, ROSENBROCK_START)
    solution = jax.device_get(solution)
    assert result.status == "converged"
    np.testing.assert_allclose([solution["x"], solution["y"]], 1, atol=1e-4)
    assert result.objective == pytest.approx(compute_rosenbrock(solution))


def test_minimize_records_one_row_per_iteration_up_to_the_limit(float64):
    _, result = optim.minimize(compute_rosenbrock, ROSENBROCK_START, settings=optim.Lbfgs(max_iterations=3))
    assert (result.status, result.iterations) == ("max_iterations", 3)
    assert [row["iteration"] for row in result.history] == [1, 2, 3]
    assert result.history[-1]["objective"] == result.objective


def test_minimize_gives_the_same_result_with_lagged_reports(float64, monkeypatch):
    expected_solution, expected_result = optim.minimize(compute_rosenbrock, ROSENBROCK_START)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    solution, result = optim.minimize(compute_rosenbrock, ROSENBROCK_START)
    assert result == expected_result
    assert jax.device_get(solution) == jax.device_get(expected_solution)


def test_minimize_fails_on_a_wrong_gradient():
    def compute_norm_with_negated_gradient(x):
        return 2 * jax.lax.stop_gradient((x**2).sum()) - (x**2).sum()

    solution, result = optim.minimize(compute_norm_with_negated_gradient, np.ones(2))
    np.testing.assert_allclose(solution, 1, atol=1e-3)
    with pytest.raises(TrainingError, match="no step lowered it"):
        result.check()


def test_minimize_fails_on_a_non_finite_start():
    _, result = optim.minimize(compute_log_barrier, -np.ones(2))
    with pytest.raises(TrainingError, match="after 0 iterations at objective nan: it diverged"):
        result.check()


def test_minimize_backtracks_from_nan():
    solution, result = optim.minimize(compute_log_barrier, np.full(2, 0.5))
    assert result.status == "converged"
    np.testing.assert_allclose(solution, 0.01, rtol=1e-3)


def test_minimize_with_l1_matches_lasso(float64):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(50, 20))
    targets = features[:, :3].sum(1) + rng.normal(size=50)
    expected_coefficients = Lasso(0.2, fit_intercept=False, tol=1e-12).fit(features, targets).coef_
    solution, _ = optim.minimize(
        lambda w: ((features @ w - targets) ** 2).mean() / 2, np.zeros(20), l1=np.full(20, 0.2)
    )
    np.testing.assert_allclose(solution, expected_coefficients, atol=1e-4)
    np.testing.assert_array_equal(np.asarray(solution) == 0, expected_coefficients == 0)


def test_minimize_traces_once_for_different_arguments_and_settings():
    trace_count = 0

    def compute_squared_distance(x, target):
        nonlocal trace_count
        trace_count += 1
        return ((x - target) ** 2).sum()

    for target in (1.0, 2.0):
        settings = optim.Lbfgs(delta=1e-5 * target)
        solution, _ = optim.minimize(compute_squared_distance, np.zeros(2), target, settings=settings)
        np.testing.assert_allclose(solution, target, atol=1e-4)
    assert trace_count == 1


def test_lbfgs_rejects_an_invalid_setting():
    with pytest.raises(InputError, match="memory must be at least 1, got 0"):
        optim.Lbfgs(memory=0)
