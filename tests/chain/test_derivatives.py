"""Checks first and second derivatives in float64. The tests share one compiled program per function and shape."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from dscrf_jax import chain
from tests.chain.enumeration import (
    LABEL_COUNT,
    PER_POSITION_SHAPE,
    ROW_COUNT,
    ROW_LENGTH,
    SHARED_SHAPE,
    generate_problem,
)

pytestmark = pytest.mark.usefixtures("float64")

MARGINAL_COEFFICIENTS = np.random.default_rng(0).normal(size=(ROW_COUNT, ROW_LENGTH, LABEL_COUNT))
CANDIDATE_MASK = MARGINAL_COEFFICIENTS > -0.5
FINITE_DIFFERENCE_STEP = 1e-5


class DifferentiableScores(NamedTuple):
    emissions: np.ndarray
    transitions: np.ndarray
    start: np.ndarray
    end: np.ndarray


class NonDifferentiableInputs(NamedTuple):
    labels: np.ndarray
    mask: np.ndarray
    resets: np.ndarray
    weights: np.ndarray


def compute_row_values(function_name, scores, fixed_inputs):
    """Calls a function of `chain`, and reduces its result to one number per row."""
    score_arguments = (scores.emissions, scores.transitions)
    keywords = {"mask": fixed_inputs.mask, "resets": fixed_inputs.resets, "start": scores.start, "end": scores.end}
    match function_name:
        case "log_likelihood":
            return chain.log_likelihood(*score_arguments, fixed_inputs.labels, weights=fixed_inputs.weights, **keywords)
        case "partial_log_likelihood":
            return chain.partial_log_likelihood(
                *score_arguments, CANDIDATE_MASK, weights=fixed_inputs.weights, **keywords
            )
        case "marginals":
            return (MARGINAL_COEFFICIENTS * chain.marginals(*score_arguments, **keywords)).sum((1, 2))
        case "viterbi":
            return chain.viterbi(*score_arguments, **keywords)[1]
    return getattr(chain, function_name)(*score_arguments, **keywords)


def compute_value_and_gradient(function_name, scores, fixed_inputs):
    """Combines the rows linearly. An infinite row is omitted from the value, but it still receives a cotangent."""
    row_coefficients = MARGINAL_COEFFICIENTS[:, 0, 0]
    row_values, pull_back = jax.vjp(lambda scores: compute_row_values(function_name, scores, fixed_inputs), scores)
    [gradient] = pull_back(row_coefficients)
    return jnp.where(row_values == -jnp.inf, 0, row_values) @ row_coefficients, gradient


@functools.partial(jax.jit, static_argnums=0)
def compute_second_derivatives(function_name, scores, fixed_inputs, direction):
    """Returns the value and the gradient, and the forward-mode derivative of both along `direction`."""
    return jax.jvp(
        lambda scores: compute_value_and_gradient(function_name, scores, fixed_inputs), (scores,), (direction,)
    )


jitted_value_and_gradient = jax.jit(compute_value_and_gradient, static_argnums=0)


def evaluate_value_and_gradient(function_name, scores, fixed_inputs):
    """Returns the value and the gradient in NumPy, from the second-order program if another test compiles that."""
    if function_name in ("log_partition", "viterbi"):
        return jax.device_get(jitted_value_and_gradient(function_name, scores, fixed_inputs))
    return jax.device_get(compute_second_derivatives(function_name, scores, fixed_inputs, scores)[0])


def generate_arguments(seed, leading_shape=SHARED_SHAPE, scale=1):
    problem = generate_problem(seed, leading_shape, scale)
    score_arrays = (problem.emissions, problem.transitions, problem.keywords["start"], problem.keywords["end"])
    scores = DifferentiableScores(*(array.astype(np.float64) for array in score_arrays))
    weights = np.ones((ROW_COUNT, ROW_LENGTH))
    return scores, NonDifferentiableInputs(
        problem.labels.copy(), problem.keywords["mask"], problem.keywords["resets"], weights
    )


def assert_trees_close(actual, expected, atol):
    jax.tree.map(functools.partial(assert_allclose, atol=atol, equal_nan=False), actual, expected)


@pytest.mark.parametrize(
    ("function_name", "leading_shape"),
    [
        ("log_likelihood", SHARED_SHAPE),
        ("log_likelihood", PER_POSITION_SHAPE),
        ("marginals", SHARED_SHAPE),
        ("entropy", SHARED_SHAPE),
        ("partial_log_likelihood", SHARED_SHAPE),
    ],
    ids=str,
)
def test_first_and_second_derivatives_match_finite_differences(function_name, leading_shape):
    for seed, forces_log_domain in itertools.product(range(6), (False, True)):
        scores, fixed_inputs = generate_arguments(seed, leading_shape)
        if forces_log_domain:
            # No path can use this transition, but all other transitions underflow relative to it.
            scores.transitions[..., 0, 0] = 2000
            scores.emissions[..., 0] = -np.inf
            fixed_inputs.labels[fixed_inputs.labels == 0] = 1
        direction = DifferentiableScores(*(np.random.default_rng(seed).normal(size=array.shape) for array in scores))
        upper_scores = jax.tree.map(lambda array, delta: array + FINITE_DIFFERENCE_STEP * delta, scores, direction)
        lower_scores = jax.tree.map(lambda array, delta: array - FINITE_DIFFERENCE_STEP * delta, scores, direction)
        finite_differences = jax.tree.map(
            lambda upper, lower: (upper - lower) / (2 * FINITE_DIFFERENCE_STEP),
            evaluate_value_and_gradient(function_name, upper_scores, fixed_inputs),
            evaluate_value_and_gradient(function_name, lower_scores, fixed_inputs),
        )

        (_, gradient), tangents = jax.device_get(
            compute_second_derivatives(function_name, scores, fixed_inputs, direction)
        )
        assert sum(map(np.vdot, gradient, direction)) == pytest.approx(finite_differences[0], abs=1e-6)
        assert_trees_close(tangents, finite_differences, atol=1e-6)


@pytest.mark.parametrize("scale", [1, 500])
@pytest.mark.parametrize("function_name", ["log_likelihood", "partial_log_likelihood"])
def test_weights_scale_the_value_and_gradient_of_each_sequence(function_name, scale):
    scores, fixed_inputs = generate_arguments(seed=2, scale=scale)
    sequence_ids = np.broadcast_to([0, 0, 1, 2, 2], (ROW_COUNT, ROW_LENGTH))
    resets = np.diff(sequence_ids, prepend=-1) > 0
    mask = np.ones((ROW_COUNT, ROW_LENGTH), bool)
    scores = scores._replace(emissions=np.nan_to_num(scores.emissions))
    fixed_inputs = fixed_inputs._replace(labels=np.maximum(fixed_inputs.labels, 0), mask=mask, resets=resets)

    weighted_inputs = fixed_inputs._replace(weights=np.array([2.5, 0, 0.5])[sequence_ids])
    actual = evaluate_value_and_gradient(function_name, scores, weighted_inputs)

    first_sequence_result = evaluate_value_and_gradient(
        function_name, scores, fixed_inputs._replace(mask=sequence_ids == 0)
    )
    last_sequence_result = evaluate_value_and_gradient(
        function_name, scores, fixed_inputs._replace(mask=sequence_ids == 2)
    )
    expected = jax.tree.map(lambda first, last: 2.5 * first + 0.5 * last, first_sequence_result, last_sequence_result)
    assert_trees_close(actual, expected, atol=1e-9)


@pytest.mark.parametrize("function_name", ["log_likelihood", "log_partition", "viterbi", "marginals"])
def test_row_without_legal_path_does_not_contribute_to_gradient(function_name):
    scores, fixed_inputs = generate_arguments(seed=2)
    scores.emissions[0, fixed_inputs.mask[0].argmax()] = -np.inf
    mask_without_row = fixed_inputs.mask & (np.arange(ROW_COUNT) > 0)[:, None]
    _, gradient = evaluate_value_and_gradient(function_name, scores, fixed_inputs)
    _, expected = evaluate_value_and_gradient(function_name, scores, fixed_inputs._replace(mask=mask_without_row))
    assert not gradient.emissions[0].any()
    assert gradient.emissions[1:].any()
    assert_trees_close(gradient, expected, atol=1e-9)


def test_log_likelihood_gradient_is_finite_with_forbidden_transition_into_padding():
    scores, fixed_inputs = jax.tree.map(np.zeros_like, generate_arguments(seed=2))
    scores.transitions[0, 2] = -np.inf
    scores.emissions[0, 0, 1:] = -np.inf
    fixed_inputs.labels[0, :3] = [0, 0, 2]
    fixed_inputs.mask[0, :2] = True
    fixed_inputs.weights[:] = 1
    value, gradient = evaluate_value_and_gradient("log_likelihood", scores, fixed_inputs)
    assert value == pytest.approx(-np.log(2) * MARGINAL_COEFFICIENTS[0, 0, 0])
    assert all(np.isfinite(array).all() for array in gradient)
