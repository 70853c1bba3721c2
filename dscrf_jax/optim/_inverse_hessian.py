"""The limited-memory inverse Hessian of L-BFGS, in compact form.

Let the columns of `S` be the steps and those of `Y` the gradient changes, and let `R` be the upper triangle of `S'Y`:
the products of each step with the changes that are not older. With the initial matrix `H`, the inverse Hessian times
`g` is `r + S b`, where `a = R^-1 S'g`, `r = scale H (g - Y a)` and `b = R^-T (diag(R) a - Y'r)`. Since `R^-1` itself is
stored, neither the two-loop recursion nor a triangular solve is needed. Nothing that is stored depends on `H`, so `H`
can change between iterations.

Reference: Byrd, Nocedal and Schnabel (1994), "Representations of quasi-Newton matrices and their use in limited memory
methods".
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

Vector = Float[Array, " size"]


class InitialMatrix(NamedTuple):
    """An estimate of the inverse Hessian: a diagonal matrix plus a dense block for some of the variables.

    Attributes:
        diagonal: One entry for each variable, in the order of the flattened pytree.
        block_indices: The variable of each row and column of the block.
        block: A symmetric positive semi-definite matrix.
    """

    diagonal: Float[Array | np.ndarray, " size"]
    block_indices: Int[Array | np.ndarray, " block"]
    block: Float[Array | np.ndarray, "block block"]

    @classmethod
    def create_identity(cls, x: np.ndarray, block_size: int) -> "InitialMatrix":
        """Creates the identity matrix.

        Args:
            x: A vector with the size and dtype of the variables.
            block_size: The number of rows of the block, which is all zeros.

        Returns:
            The matrix, as NumPy arrays.
        """
        return cls(np.ones_like(x), np.zeros(block_size, np.int32), np.zeros((block_size, block_size), x.dtype))

    def multiply(self, vector: Vector) -> Vector:
        """Multiplies this matrix by a vector.

        Args:
            vector: One entry for each variable.

        Returns:
            The product.
        """
        return (vector * self.diagonal).at[self.block_indices].add(dot(self.block, vector[self.block_indices]))


class InverseHessian(NamedTuple):
    """A ring buffer of (step, gradient change) pairs. One spare slot holds a new pair while its curvature is tested.

    Attributes:
        steps: The step of each slot. It is never reshaped, since XLA would copy it.
        gradient_changes: The gradient change of each slot.
        r_inverse: `R^-1`, with zeros for the unused slots.
        curvatures: The diagonal of `R`.
        scale: The factor of the initial matrix.
        pair_count: The number of pairs added since the last reset.
    """

    steps: Float[Array, "slots size"]
    gradient_changes: Float[Array, "slots size"]
    r_inverse: Float[Array, "slots slots"]
    curvatures: Float[Array, " slots"]
    scale: Float[Array, ""]
    pair_count: Int[Array, ""]


def dot(left: Array | np.ndarray, right: Array) -> Array:
    """`jnp.dot` at full precision, since GPUs otherwise use TF32."""
    return jnp.dot(left, right, precision=lax.Precision.HIGHEST)


def create_inverse_hessian(x: np.ndarray, memory: int) -> InverseHessian:
    """Returns an empty buffer of NumPy arrays, for `memory` pairs of vectors like `x`."""
    slot_count = memory + 1
    field_shapes = ((slot_count, x.size), (slot_count, x.size), (slot_count, slot_count), (slot_count,), ())
    return InverseHessian._make([*(np.zeros(shape, x.dtype) for shape in field_shapes), np.int32(0)])


def update_inverse_hessian(
    hessian: InverseHessian,
    step: Vector,
    gradient_change: Vector,
    should_add: Bool[Array, ""],
    should_reset: Bool[Array, ""],
    gradient: Vector,
    multiply_initial_matrix: Callable[[Vector], Vector],
    first_scale: Float[Array, ""] | float = 0.0,
) -> tuple[InverseHessian, Vector]:
    """Updates the inverse Hessian and computes the search direction.

    Args:
        hessian: The current approximation.
        step: The last change of the variables.
        gradient_change: The change of the gradient over `step`.
        should_add: Whether to add the pair. It is added only if its curvature is positive.
        should_reset: Whether to discard all pairs.
        gradient: The gradient at the new point.
        multiply_initial_matrix: Multiplies a vector by a symmetric positive semi-definite matrix.
        first_scale: The factor of that matrix while there are no pairs. 0 gives a direction of unit length.

    Returns:
        The new approximation, and minus its product with `gradient`.
    """
    slot_count = len(hessian.r_inverse)
    new_slot = hessian.pair_count % slot_count
    slot_indices = jnp.arange(slot_count)
    steps = lax.dynamic_update_index_in_dim(hessian.steps, jnp.where(should_add, step, 0), new_slot, 0)
    gradient_changes = lax.dynamic_update_index_in_dim(
        hessian.gradient_changes, jnp.where(should_add, gradient_change, 0), new_slot, 0
    )

    step_change_products = _zero_non_finite(dot(steps, gradient_change))
    curvature = step_change_products[new_slot]
    squared_change_norm = _zero_non_finite(dot(gradient_change, multiply_initial_matrix(gradient_change)))
    is_pair_added = should_add & (curvature > 0) & (squared_change_norm > 0)

    # Deleting the first row and column of a triangular matrix deletes the same row and column of its inverse.
    is_new_slot = slot_indices == new_slot
    is_oldest_slot = slot_indices == (new_slot + 1) % slot_count
    new_r_inverse_column = (is_new_slot - dot(hessian.r_inverse, step_change_products)) / curvature
    r_inverse = jnp.where(
        is_oldest_slot[:, None], 0, jnp.where(is_new_slot, new_r_inverse_column[:, None], hessian.r_inverse)
    )
    r_inverse = jnp.where(is_pair_added, r_inverse, jnp.where(should_reset, 0, hessian.r_inverse))
    curvatures = jnp.where(is_new_slot, curvature, hessian.curvatures)
    pair_count = jnp.where(should_reset, 0, hessian.pair_count + is_pair_added)

    change_coefficients = dot(r_inverse, _zero_non_finite(dot(steps, gradient)))
    unscaled_direction = multiply_initial_matrix(gradient - dot(change_coefficients, gradient_changes))
    scale_without_pairs = jnp.where(first_scale > 0, first_scale, lax.rsqrt(dot(gradient, unscaled_direction)))
    fallback_scale = jnp.where(pair_count > 0, hessian.scale, scale_without_pairs)
    scale = jnp.where(is_pair_added, curvature / squared_change_norm, fallback_scale)
    change_products = scale * _zero_non_finite(dot(gradient_changes, unscaled_direction))
    step_coefficients = dot(curvatures * change_coefficients - change_products, r_inverse)
    direction = -(scale * unscaled_direction + dot(step_coefficients, steps))
    return InverseHessian(steps, gradient_changes, r_inverse, curvatures, scale, pair_count), direction


def _zero_non_finite(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, 0)
