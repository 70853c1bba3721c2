"""Hard constraints on the label transitions of the top layer."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from dscrf_jax._array_types import Bool
from dscrf_jax.errors import InputError
from dscrf_jax.serialization import saved_as


@saved_as("Constraints")
@dataclasses.dataclass(frozen=True)
class Constraints:
    """A hashable matrix of allowed transitions, which can be part of a static `StackSpec`.

    Create an instance with `Constraints.of`.

    Attributes:
        labels: The number of labels.
        bits: The matrix `allowed`, packed to one bit per entry and encoded in hexadecimal.
    """

    labels: int
    bits: str = dataclasses.field(repr=False)

    @classmethod
    def of(cls, allowed: ArrayLike) -> "Constraints":
        """Creates constraints from a boolean matrix.

        Args:
            allowed: A matrix of shape `(labels + 1, labels + 1)`, where `allowed[i, j]` is true if label `j` may follow
                label `i`. The last row lists the labels that may start a sequence, and the last column lists those
                that may end one.

        Returns:
            The constraints.

        Raises:
            InputError: `allowed` is not a square matrix of size at least 2.

        Examples:
            >>> constraints = Constraints.of([[1, 0, 1], [1, 1, 1], [1, 0, 1]])
            >>> constraints.allowed[-1, :-1].tolist()  # Only label 0 can start a sequence.
            [True, False]
        """
        allowed_matrix = np.asarray(allowed, bool)
        if allowed_matrix.ndim != 2 or allowed_matrix.shape[0] != allowed_matrix.shape[1] or len(allowed_matrix) < 2:
            raise InputError(
                "allowed must be a square matrix with one row per label and one for the sequence boundary, "
                f"got shape {allowed_matrix.shape}"
            )
        return cls(labels=len(allowed_matrix) - 1, bits=np.packbits(allowed_matrix).tobytes().hex())

    @property
    def allowed(self) -> Bool[np.ndarray, "states states"]:
        """The boolean matrix of shape `(labels + 1, labels + 1)` that was passed to `of`."""
        matrix_size = self.labels + 1
        packed_bits = np.frombuffer(bytes.fromhex(self.bits), np.uint8)
        return np.unpackbits(packed_bits, count=matrix_size**2).reshape(matrix_size, matrix_size) > 0
