"""Basis expansions of dense features: polynomials and natural cubic splines."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from dscrf_jax import limits
from dscrf_jax._array_types import Float, Int
from dscrf_jax.errors import InputError
from dscrf_jax.validation import check_integer


@functools.lru_cache(maxsize=32)
def monomials(dim: int, degree: int, cross_terms: bool = True) -> tuple[Int[np.ndarray, "terms factors"], ...]:
    """Lists the terms of a polynomial, in the order of `polynomial`.

    Args:
        dim: The number of features.
        degree: The highest degree.
        cross_terms: Whether to include products of different features. Otherwise there are only powers.

    Returns:
        For each degree `d` from 1 to `degree`, a `(terms, d)` array of the feature indices that each term multiplies.

    Raises:
        InputError: `degree` is not a positive integer, or there are more than `limits.MAX_POLYNOMIAL_TERMS` terms.

    Examples:
        >>> [terms.tolist() for terms in monomials(2, 2)]
        [[[0], [1]], [[0, 0], [0, 1], [1, 1]]]
    """
    check_integer("degree", degree, 1)
    term_count = math.comb(dim + degree, dim) - 1 if cross_terms else dim * degree
    if term_count > max(dim, limits.MAX_POLYNOMIAL_TERMS):
        raise InputError(
            f"degree {degree} of {dim} features has {term_count:,} terms; the limit is "
            f"{limits.MAX_POLYNOMIAL_TERMS:,}. Lower the degree, or set cross_terms=False"
        )
    term_degrees = range(1, degree + 1)
    if not cross_terms:
        return tuple(np.repeat(np.arange(dim)[:, None], term_degree, 1) for term_degree in term_degrees)
    return tuple(
        np.array(list(itertools.combinations_with_replacement(range(dim), term_degree))) for term_degree in term_degrees
    )


def polynomial(frames: Any, degree: int, cross_terms: bool = True) -> Any:
    """Expands features into all their products up to a degree, without a constant term.

    Args:
        frames: `(*batch, dim)` a NumPy or JAX array.
        degree: The highest degree.
        cross_terms: Whether to include products of different features. Otherwise there are only powers.

    Returns:
        `(*batch, terms)` an array of the same type: the features followed by their products, in the order of
        `monomials`.

    Raises:
        InputError: `degree` is invalid; see `monomials`.

    Examples:
        >>> polynomial(np.array([2, 3]), 2).tolist()
        [2, 3, 4, 6, 9]
    """
    _, *nonlinear_terms = monomials(frames.shape[-1], degree, cross_terms)
    if not nonlinear_terms:
        return frames
    products = [math.prod(frames.take(factor_indices, -1) for factor_indices in terms.T) for terms in nonlinear_terms]
    return frames.__array_namespace__().concat([frames, *products], axis=-1)


def spline_weights(u: Float[np.ndarray, "*shape"], knots: int) -> Float[np.ndarray, "*shape knots"]:
    """Evaluates the cardinal basis of natural cubic splines on evenly spaced knots in [1, 2].

    The basis function `a_l` is 1 at knot `l` and 0 at the other knots. These are the weights of the distribution
    constraint, eq. 5 in D. Yu, L. Deng and S. Wang, *Learning in the Deep-Structured Conditional Random Fields*.

    Args:
        u: Values in [1, 2], of any shape.
        knots: The number of knots, at least 2.

    Returns:
        `(*u.shape, knots)` the values `a_l(u)`, in the floating-point type of `u`.

    Examples:
        >>> spline_weights(np.array(1.5), 4).round(3).tolist()
        [-0.075, 0.575, 0.575, -0.075]
    """
    positions = (np.asarray(u, float) - 1) * (knots - 1)
    interval_indices = np.searchsorted(np.arange(1, knots - 1), positions)
    fractions = (positions - interval_indices)[..., None]
    weights = np.zeros((*positions.shape, knots))
    for coefficients in _compute_spline_coefficients(knots):
        weights *= fractions
        weights += coefficients.take(interval_indices, 0)
    return weights.astype(np.result_type(np.float32, u), copy=False)


@functools.lru_cache(maxsize=32)
def _compute_spline_coefficients(knot_count: int) -> Float[np.ndarray, "4 intervals knots"]:
    """Returns each basis function as a cubic in the fraction of each interval, from the highest power down.

    SciPy's `CubicSpline` is not used, since a portable model predicts without SciPy.
    """
    values = np.eye(knot_count)
    curvatures = np.zeros_like(values)  # A sixth of the second derivatives, which are 0 at the first and last knot.
    continuity_matrix = (values[:-2] + 4 * values[1:-1] + values[2:])[:, 1:-1]
    curvatures[1:-1] = np.linalg.solve(continuity_matrix, values[:-2] - 2 * values[1:-1] + values[2:])
    slopes = np.diff(values, axis=0) - 2 * curvatures[:-1] - curvatures[1:]
    return np.stack([np.diff(curvatures, axis=0), 3 * curvatures[:-1], slopes, values[:-1]])
