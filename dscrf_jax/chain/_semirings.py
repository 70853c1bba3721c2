"""The three semirings of the recursions: log probabilities, maxima and probabilities.

A semiring also defines the memory layout. The rows of a large batch fill a vector register even when the labels do not,
so a recursion over few labels is faster with the rows on the last axis.
"""

import dataclasses
import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

# The values of `label_axis` for the layouts `(..., rows, labels)` and `(..., labels, rows)`.
LABELS_LAST = -1
ROWS_LAST = -2

# With fewer multiplications, a fused loop is faster than a call to the matrix library.
_MIN_MATMUL_MULTIPLICATIONS = 8_000


@dataclasses.dataclass(frozen=True)
class LogSemiring:
    """The log semiring, whose sum is `logsumexp` and whose product is `+`. It is the base class of the other two.

    Attributes:
        label_axis: `LABELS_LAST` or `ROWS_LAST`. The latter requires a transition matrix that all positions share.
        one: The identity of `multiply`.
    """

    label_axis: int = LABELS_LAST
    one: ClassVar[float] = 0.0

    def swap_layout(self, label_weights: Array) -> Array:
        """Converts `(..., rows, labels)` to the layout of this semiring, or back."""
        return label_weights.swapaxes(self.label_axis, -1)

    def add_label_axis(self, row_values: Array) -> Array:
        """Inserts an axis of size 1, so that one value per row broadcasts over the labels."""
        return jnp.expand_dims(row_values, self.label_axis)

    def from_log(self, scores: Array) -> Array:
        """Converts log-domain scores to weights of this semiring."""
        return scores

    def to_log(self, weights: Array) -> Array:
        """Converts weights of this semiring to log-domain scores."""
        return weights

    def to_probability(self, weights: Array) -> Array:
        """Converts weights of this semiring to the probability domain."""
        return jnp.exp(weights)

    def multiply(self, left: Array, right: Array) -> Array:
        """Computes the elementwise semiring product."""
        return left + right

    def divide(self, weights: Array, divisor: Array) -> Array:
        """Inverts `multiply`. In the log domain, a divisor of minus infinity leaves the weights unchanged."""
        return weights - replace_neginf_with_zero(divisor)

    def reduce_sum(self, weights: Array, axis: int | None = None) -> Array:
        """Computes the semiring sum over `axis`, which defaults to the label axis."""
        axis = self.label_axis if axis is None else axis
        # The derivative of `jax.nn.logsumexp` is NaN where every score is minus infinity.
        max_weight = lax.stop_gradient(weights.max(axis))
        exp_sum = jnp.exp(weights - jnp.expand_dims(replace_neginf_with_zero(max_weight), axis)).sum(axis)
        return jnp.log(jnp.where(exp_sum == 0, 1, exp_sum)) + max_weight

    def normalize(self, weights: Array) -> Array:
        """Divides the weights by their sum over the labels."""
        return self.divide(weights, self.add_label_axis(self.reduce_sum(weights)))

    def apply_matrix(self, vectors: Array, matrix: Array) -> Array:
        """Computes `vector @ matrix` for each row. `matrix` is either shared or has a leading axis of rows."""
        if self.label_axis == LABELS_LAST:
            return self.reduce_sum(self.multiply(vectors[:, :, None], matrix), 1)
        return self.reduce_sum(self.multiply(vectors[:, None], matrix[..., None]), 0)


class MaxSemiring(LogSemiring):
    """The max-plus semiring. With `ROWS_LAST`, `apply_matrix` is unrolled over the labels and may drop a NaN."""

    def reduce_sum(self, weights: Array, axis: int | None = None) -> Array:
        return weights.max(self.label_axis if axis is None else axis)

    def apply_matrix(self, vectors: Array, matrix: Array) -> Array:
        if self.label_axis == LABELS_LAST or vectors.shape[1] == 1:
            return super().apply_matrix(vectors, matrix)
        # On a CPU, XLA stores all terms of a reduction before it reduces them. Unrolled terms stay in registers, and
        # each comparison with its select takes one instruction.
        label_terms = map(lax.add, jnp.unstack(vectors[:, None]), jnp.unstack(matrix[..., None]))
        return functools.reduce(lambda maximum, term: lax.select(lax.gt(maximum, term), maximum, term), label_terms)


class ProbabilitySemiring(LogSemiring):
    """The sum-product semiring. It is the fastest because a step is a matrix product, but it can underflow."""

    one = 1.0

    def from_log(self, scores: Array) -> Array:
        return jnp.exp(scores)

    def to_log(self, weights: Array) -> Array:
        return jnp.log(weights)

    def to_probability(self, weights: Array) -> Array:
        return weights

    def multiply(self, left: Array, right: Array) -> Array:
        return left * right

    def divide(self, weights: Array, divisor: Array) -> Array:
        return _divide_with_stable_jvp(weights, divisor)

    def reduce_sum(self, weights: Array, axis: int | None = None) -> Array:
        if axis is None and self.label_axis == ROWS_LAST and weights.shape[-1] == 1:
            # XLA's reduction is slow if the last axis has size 1, so a single row uses a dot product.
            row_weights = weights[..., 0]
            ones = jnp.ones(weights.shape[-2], weights.dtype)
            return jnp.dot(row_weights, ones, precision=lax.Precision.HIGHEST)[..., None]
        return weights.sum(self.label_axis if axis is None else axis)

    def apply_matrix(self, vectors: Array, matrix: Array) -> Array:
        if matrix.ndim > 2 or vectors.size * len(matrix) < _MIN_MATMUL_MULTIPLICATIONS:
            return super().apply_matrix(vectors, matrix)
        if self.label_axis == LABELS_LAST:
            return jnp.dot(vectors, matrix, precision=lax.Precision.HIGHEST)
        return jnp.dot(matrix.T, vectors, precision=lax.Precision.HIGHEST)


Semiring = LogSemiring
LOG_SEMIRING = LogSemiring()


def replace_neginf_with_zero(scores: Array) -> Array:
    """Makes scores safe to subtract, since `-inf - (-inf)` is NaN."""
    return jnp.where(scores == -jnp.inf, 0, scores)


def normalize_log_scores(scores: Array, axis: int = -1) -> Array:
    """Computes `log_softmax`, except that a slice of only minus infinity stays unchanged instead of becoming NaN."""
    return LOG_SEMIRING.divide(scores, jnp.expand_dims(LOG_SEMIRING.reduce_sum(scores, axis), axis))


@jax.custom_jvp
def _divide_with_stable_jvp(weights: Array, divisor: Array) -> Array:
    """Divides. JAX's derivative rule squares the divisor, which can overflow or underflow, so it is replaced."""
    return weights / divisor


@_divide_with_stable_jvp.defjvp
def _compute_quotient_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    weights, divisor = primals
    weights_tangent, divisor_tangent = tangents
    quotient = _divide_with_stable_jvp(weights, divisor)
    return quotient, _divide_with_stable_jvp(weights_tangent - quotient * divisor_tangent, divisor)
