"""What the score functions need from an array library, so that JAX and NumPy share them. It does not import JAX."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dscrf_jax._array_types import Bool, Float, Int
from dscrf_jax.features import Overflow

if TYPE_CHECKING:
    from dscrf_jax.model._inputs import Inputs
    from dscrf_jax.model._layer import LayerParams

AnyArray = Any  # A JAX or a NumPy array, according to the backend.
type AnyInputs = Inputs | NumpyInputs
type AnyLayerParams = LayerParams | NumpyLayerParams


class Backend(NamedTuple):
    """An array namespace, and the operations for which each library has its own implementation.

    Attributes:
        xp: `jax.numpy` or `numpy`.
        matmul: The matrix product, in full precision.
        shift_frames: `(values, offset)` gives `values[..., t + offset, :]` at frame `t`, with zeros outside the row.
            The offset is shorter than the row.
        softmax: `(scores, axis)` gives probabilities.
        log_softmax: `(scores, axis)` gives their logarithms.
        compute_sparse_scores: `(weights, inputs)` gives the product of the sparse features with a weight matrix.
        compute_marginals: `(emissions, transitions, params, inputs)` gives the posteriors of a linear chain.
    """

    xp: Any
    matmul: Callable[..., AnyArray]
    shift_frames: Callable[..., AnyArray]
    softmax: Callable[..., AnyArray]
    log_softmax: Callable[..., AnyArray]
    compute_sparse_scores: Callable[..., AnyArray]
    compute_marginals: Callable[..., AnyArray]


@dataclasses.dataclass(frozen=True)
class NumpyLayerParams:
    """The fields of `LayerParams` as NumPy arrays."""

    sparse: Float[np.ndarray, "attributes units"] | None = None
    dense: Float[np.ndarray, "width units"] | None = None
    bias: Float[np.ndarray, " units"] | None = None
    transitions: Float[np.ndarray, "units units"] | None = None
    start: Float[np.ndarray, " units"] | None = None
    end: Float[np.ndarray, " units"] | None = None
    moves: Float[np.ndarray, "move_attributes units*units"] | None = None


@dataclasses.dataclass(frozen=True)
class NumpyInputs:
    """The fields of `Inputs` that prediction reads, for one row of concatenated sequences without padding."""

    dense: Float[np.ndarray, "time dim"] | None = None
    ids: Int[np.ndarray, "time slots"] | None = None
    values: Float[np.ndarray, "time slots"] | None = None
    resets: Bool[np.ndarray, " time"] | None = None
    move_ids: Int[np.ndarray, "time move_slots"] | None = None
    pins: Bool[np.ndarray, "time labels"] | None = None
    overflow: Overflow | None = None

    mask = None
    holes = False

    @property
    def live(self) -> Bool[np.ndarray, " time"]:
        """True at every frame."""
        assert self.resets is not None
        return np.ones_like(self.resets)
