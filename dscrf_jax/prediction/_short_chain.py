"""Both recursions for one short sequence, with two NumPy calls per token.

On so little data the number of calls determines the time, and a max-plus step needs several slow ones. Forward-backward
on unnormalized probabilities needs only an elementwise product and a matrix product, and one block-diagonal matrix runs
both directions at once.

It also decodes exactly. Multiplying all scores by an inverse temperature keeps the best path, and concentrates the
distribution on it. If the path of each frame's most probable label then has a probability above 1/2, no path is better.
Near a tie that proof fails, and the caller runs Viterbi.
"""

import math
from typing import NamedTuple

import numpy as np

from dscrf_jax._array_types import Float
from dscrf_jax.prediction._recursions import Messages

MAX_LABELS = 128  # The matrix has four times as many entries as the transitions.

_MAX_LENGTH = 80
# The limit on the product of the inverse temperature, the length and the median transition cost. Above it, underflow
# becomes common. It affects only the speed.
_MAX_TOTAL_COST = 500
_MIN_TRANSITION_COST = 1.0
# No message exceeds 1, so each term that underflows changes the partition function by less than 1e-307.
_MIN_PARTITION = 1e-280
_MIN_PATH_PROBABILITY = 0.5001


class _StepWeights(NamedTuple):
    """The exponentiated scores at one inverse temperature. No row or column of `matrix` sums to more than 1."""

    inverse_temperature: Float[np.ndarray, ""]
    matrix: Float[np.ndarray, "2*labels 2*labels"]
    initial_message: Float[np.ndarray, " 2*labels"]


class _Workspace:
    """The buffers for sequences of one length, with all their views, since a view costs a third of an operation.

    Row `t` of a buffer has frame `t` in its first half, and frame `t` from the end in its second half.

    Attributes:
        potentials: The exponentiated emissions, with a maximum of 1 in each frame.
        forward: The forward messages as probabilities.
        backward: The backward messages. In each frame, their products with `forward` sum to the partition function.
    """

    def __init__(self, length: int, label_count: int) -> None:
        self.potentials = np.empty((length, label_count))
        self._products = np.empty((length, 2, label_count))
        messages = np.empty((length + 1, 2, label_count))
        self._initial_message, *next_messages = messages.reshape(length + 1, -1)
        self._steps = list(zip(self._products.reshape(length, -1), next_messages, strict=True))
        self._frame_indices = np.stack([np.arange(length), np.arange(length)[::-1]], 1)
        self.forward = self._products[:, 0]
        self.backward = messages[length - 1 :: -1, 1]

    def propagate(
        self,
        emissions: Float[np.ndarray, "time labels"],
        label_scores: Float[np.ndarray, " labels"],
        weights: _StepWeights,
    ) -> None:
        """Fills the attributes, for the scores `emissions + label_scores`."""
        inverse_temperature, matrix, message = weights
        scores = self.potentials
        scores[...] = emissions
        scores += label_scores
        scores -= np.maximum.reduce(scores, 1, keepdims=True)
        scores *= inverse_temperature
        np.exp(scores, scores).take(self._frame_indices, 0, self._products, "clip")
        self._initial_message[...] = message
        for product, next_message in self._steps:
            product *= message
            message = product.dot(matrix, next_message)


class ShortChain:
    """The weights of a linear chain with one transition matrix, prepared for short sequences. It is thread-safe.

    The largest scores of each column and row of the transitions are moved into the emissions. That changes no path's
    score, and keeps the product of a good path's weights far from underflow.
    """

    def __init__(
        self,
        transitions: Float[np.ndarray, "labels labels"],
        start: Float[np.ndarray, " labels"],
        end: Float[np.ndarray, " labels"],
    ) -> None:
        transitions = transitions.astype(float)
        entry_scores = np.nan_to_num(transitions.max(0), neginf=0)
        self._exit_scores = np.nan_to_num((transitions - entry_scores).max(1), neginf=0)
        self._label_scores = entry_scores + self._exit_scores
        self._transitions = transitions - entry_scores - self._exit_scores[:, None]
        self._boundary_scores = np.stack([start - entry_scores, end - self._exit_scores])
        self._boundary_scores -= np.nan_to_num(self._boundary_scores.max(1, keepdims=True), neginf=0)
        costs = np.sort(-self._transitions[self._transitions > -np.inf])
        self._transition_cost = max(_MIN_TRANSITION_COST, costs.item(len(costs) // 2) if len(costs) else 0)
        self._weights_by_exponent: dict[int, _StepWeights] = {}
        self._idle_workspaces: dict[int, _Workspace] = {}  # By length. A call removes the one that it uses.

    def find_best_path(self, emissions: Float[np.ndarray, "time labels"]) -> list[int] | None:
        """Returns the Viterbi path, or None if the sequence is too long, or a tie or underflow prevents the proof."""
        length, label_count = emissions.shape
        if not 0 < length <= _MAX_LENGTH:
            return None
        weights = self._get_weights(math.floor(math.log2(_MAX_TOTAL_COST / (length * self._transition_cost))))
        workspace = self._idle_workspaces.pop(length, None) or _Workspace(length, label_count)
        workspace.propagate(emissions, self._label_scores, weights)
        label_weights = workspace.forward * workspace.backward
        partition = sum(label_weights[0].tolist())
        path = label_weights.argmax(1).tolist()
        path_weight = weights.initial_message.item(path[0]) * weights.initial_message.item(label_count + path[-1])
        path_weight *= math.prod(map(workspace.potentials.item, range(length), path))
        path_weight *= math.prod(map(weights.matrix.item, path, path[1:]))
        self._idle_workspaces[length] = workspace
        return path if partition > _MIN_PARTITION and path_weight > _MIN_PATH_PROBABILITY * partition else None

    def compute_messages(self, emissions: Float[np.ndarray, "time labels"]) -> Messages | None:
        """Runs forward-backward. Returns None if the sequence is too long, or underflow may affect the result."""
        length, label_count = emissions.shape
        if not 0 < length <= _MAX_LENGTH:
            return None
        workspace = self._idle_workspaces.pop(length, None) or _Workspace(length, label_count)
        workspace.propagate(emissions, self._label_scores, self._get_weights(0))
        partition = workspace.forward[0] @ workspace.backward[0]
        messages = Messages(
            np.log(workspace.forward) - self._exit_scores, np.log(workspace.backward) + self._exit_scores
        )
        self._idle_workspaces[length] = workspace
        return messages if partition > _MIN_PARTITION else None

    def _get_weights(self, exponent: int) -> _StepWeights:
        """Returns the weights at the inverse temperature `2**exponent`."""
        if exponent not in self._weights_by_exponent:
            inverse_temperature = np.array(2.0**exponent)
            weights = np.exp(inverse_temperature * self._transitions)
            weights /= max(1, weights.sum(0).max(), weights.sum(1).max())
            matrix = np.block([[weights, np.zeros_like(weights)], [np.zeros_like(weights), weights.T]])
            initial_message = np.exp(inverse_temperature * self._boundary_scores).ravel()
            self._weights_by_exponent[exponent] = _StepWeights(
                inverse_temperature, np.asfortranarray(matrix), initial_message
            )
        return self._weights_by_exponent[exponent]
