import jax
import numpy as np

from dscrf_jax.optim._inverse_hessian import InitialMatrix, create_inverse_hessian, update_inverse_hessian

VARIABLE_COUNT = 6
MAX_PAIR_COUNT = 3


def compute_bfgs_direction(step_gradient_pairs, gradient, initial_matrix):
    """Applies the textbook dense BFGS update for each (step, gradient change) pair."""
    if not step_gradient_pairs:
        return -initial_matrix @ gradient / np.sqrt(gradient @ initial_matrix @ gradient)
    last_step, last_gradient_change = step_gradient_pairs[-1]
    dense_inverse_hessian = (
        initial_matrix
        * (last_step @ last_gradient_change)
        / (last_gradient_change @ initial_matrix @ last_gradient_change)
    )
    for step, gradient_change in step_gradient_pairs:
        projection = np.eye(VARIABLE_COUNT) - np.outer(step, gradient_change) / (step @ gradient_change)
        dense_inverse_hessian = projection @ dense_inverse_hessian @ projection.T + np.outer(step, step) / (
            step @ gradient_change
        )
    return -dense_inverse_hessian @ gradient


def test_update_inverse_hessian_matches_dense_bfgs_on_the_stored_pairs(float64):
    rng = np.random.default_rng(0)
    random_matrix = rng.normal(size=(VARIABLE_COUNT, VARIABLE_COUNT))
    hessian = random_matrix @ random_matrix.T + np.eye(VARIABLE_COUNT)
    diagonal = np.array([1.0, 0, 2, 3, 0, 0.5])
    initial_matrix = InitialMatrix(diagonal, np.array([4, 1]), np.array([[2.0, 1], [1, 3]]))
    dense_initial_matrix = np.diag(diagonal)
    dense_initial_matrix[np.ix_([4, 1], [4, 1])] = initial_matrix.block
    jitted_update = jax.jit(lambda *arguments: update_inverse_hessian(*arguments, initial_matrix.multiply))
    inverse_hessian = create_inverse_hessian(np.zeros(VARIABLE_COUNT), MAX_PAIR_COUNT)
    step_gradient_pairs = []
    for step_index in range(14):
        should_add = step_index not in (4, 9)
        should_reset = step_index == 9
        curvature_sign = -1 if step_index == 6 else 1
        step, gradient = rng.normal(size=(2, VARIABLE_COUNT))
        gradient_change = curvature_sign * hessian @ step + 0.1 * rng.normal(size=VARIABLE_COUNT)
        inverse_hessian, direction = jitted_update(
            inverse_hessian, step, gradient_change, should_add, should_reset, gradient
        )
        if should_reset:
            step_gradient_pairs = []
        elif should_add and curvature_sign > 0:
            step_gradient_pairs = [*step_gradient_pairs, (step, gradient_change)][-MAX_PAIR_COUNT:]
        expected_direction = compute_bfgs_direction(step_gradient_pairs, gradient, dense_initial_matrix)
        np.testing.assert_allclose(direction, expected_direction, atol=1e-10)
