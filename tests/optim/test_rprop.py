import jax
import numpy as np
import pytest

from dscrf_jax import optim


def test_rprop_matches_a_manually_computed_trajectory():
    # On x^2 from 2.5, steps of 1, 1.2 and 1.3 (the maximum) overshoot to -1. One update is skipped while the step size
    # halves to 0.65. Steps of 0.65 and 0.78 overshoot again, and another update is skipped.
    optimizer = optim.rprop(first_step=1, most=1.3)
    compute_update = jax.jit(optimizer.update)
    x = np.float32(2.5)
    optimizer_state = optimizer.init(x)
    trajectory = []
    for _ in range(8):
        update, optimizer_state = compute_update(2 * x, optimizer_state)
        x += np.float32(update)
        trajectory.append(float(x))
    assert trajectory == pytest.approx([1.5, 0.3, -1.0, -1.0, -0.35, 0.43, 0.43, 0.04], abs=1e-6)
