"""The Viterbi and forward-backward recursions in NumPy, for concatenated sequences of any lengths.

All sequences advance together, so one step is a few NumPy calls on the sequences that have not ended. Forbidden labels
and transitions have the score minus infinity, so the caller must silence floating-point warnings.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from dscrf_jax._array_types import Bool, Float, Int
from dscrf_jax.batching import segment_offsets, segment_positions

type _RowScores = Float[np.ndarray, "rows labels"]
type _Transitions = Float[np.ndarray, "... labels labels"]  # One matrix, or the matrix into each frame.

_TRANSITION_SCORES_PER_BLOCK = 2**17  # A block fits in the processor's cache.
_MIN_ROWS_FOR_MATMUL = 32
_MIN_ACCURATE_SUM = 1e-280  # Terms that underflow are negligible in a sum of at least this size.


class Lattice(NamedTuple):
    """The scores of a linear chain over concatenated sequences."""

    emissions: Float[np.ndarray, "frames labels"]
    transitions: _Transitions
    start: Float[np.ndarray, " labels"]
    end: Float[np.ndarray, " labels"]
    lengths: Int[np.ndarray, " sequences"]

    def find_first_frames(self) -> Int[np.ndarray, " nonempty"]:
        """Returns the index of the first frame of each sequence that is not empty."""
        return segment_offsets(self.lengths)[:-1][self.lengths > 0]

    def find_last_frames(self) -> Int[np.ndarray, " nonempty"]:
        """Returns the index of the last frame of each sequence that is not empty."""
        return np.cumsum(self.lengths)[self.lengths > 0] - 1

    def normalize_emissions(self) -> "Lattice":
        """Returns the same distribution with float64 emissions whose maximum is 0 in each frame.

        Otherwise one large emission would reduce the precision of the messages of all other frames.
        """
        return self._replace(emissions=self.emissions - _find_shifts(self.emissions, 1).astype(float))


class Messages(NamedTuple):
    """The log-domain results of forward-backward, each up to a constant per frame.

    Attributes:
        forward: The total score of the prefixes that end in each label, including the frame's emission.
        backward: The total score of the suffixes that follow each label.
    """

    forward: Float[np.ndarray, "frames labels"]
    backward: Float[np.ndarray, "frames labels"]

    def compute_marginals(self) -> Float[np.ndarray, "frames labels"]:
        """Returns the probability of each label at each frame."""
        return softmax(self.forward + self.backward, -1)


class _Schedule:
    """Orders the frames by position, and within a position by decreasing length of their sequences.

    Attributes:
        frame_order: The frames in that order.
        frame_ranks: The inverse permutation.
        first_rows: The slice of the first frames.
        steps: For each later position, the slices of the predecessors of its frames, and of those frames.
    """

    def __init__(self, lengths: Int[np.ndarray, " sequences"]) -> None:
        sequence_starts = segment_offsets(lengths)[np.argsort(-lengths, stable=True)]
        row_counts = len(lengths) - np.cumsum(np.bincount(lengths))[:-1]
        positions = np.repeat(np.arange(len(row_counts)), row_counts)
        self.frame_order = sequence_starts[segment_positions(row_counts)] + positions
        self.frame_ranks = np.empty_like(self.frame_order)
        self.frame_ranks[self.frame_order] = np.arange(len(positions))
        row_slices = list(itertools.starmap(slice, itertools.pairwise(segment_offsets(row_counts).tolist())))
        self.first_rows = row_slices[0]
        self.steps = [
            (slice(previous_rows.start, previous_rows.start + rows.stop - rows.start), rows)
            for previous_rows, rows in itertools.pairwise(row_slices)
        ]

    def select_transitions(self, transitions: _Transitions, rows: slice) -> _Transitions:
        """Returns the matrices into the frames `rows`, or the one that all frames share."""
        return transitions if transitions.ndim == 2 else transitions[self.frame_order[rows]]


def find_best_paths(lattice: Lattice) -> Int[np.ndarray, " frames"]:
    """Returns the Viterbi label of each frame, or -1 throughout a sequence whose best score is not finite.

    As in `chain.viterbi`, the backtrace recomputes one argmax per frame, and a tie goes to the lowest label. The
    scores are normalized at every step, since in float32 one large emission would absorb those of the later frames.
    """
    schedule = _Schedule(lattice.lengths)
    scores = lattice.emissions[schedule.frame_order]
    scores[schedule.first_rows] += lattice.start
    scores[schedule.first_rows] -= scores[schedule.first_rows].max(1, keepdims=True)
    for previous_rows, rows in schedule.steps:
        step_scores = _multiply_max_plus(scores[previous_rows], schedule.select_transitions(lattice.transitions, rows))
        step_scores += scores[rows]
        np.subtract(step_scores, np.maximum.reduce(step_scores, 1, keepdims=True), scores[rows])
    last_rows = schedule.frame_ranks[lattice.find_last_frames()]
    scores[last_rows] += lattice.end
    is_finite = np.isfinite(scores[last_rows].max(1))

    for previous_rows, rows in reversed(schedule.steps):
        transitions = schedule.select_transitions(lattice.transitions, rows)
        scores[previous_rows] += _take_rows(transitions.swapaxes(-1, -2), scores[rows].argmax(1))
    labels = scores.argmax(1)[schedule.frame_ranks]
    return np.where(np.repeat(is_finite, lattice.lengths[lattice.lengths > 0]), labels, -1)


def _multiply_max_plus(scores: _RowScores, transitions: _Transitions) -> _RowScores:
    """Computes `max_i scores[row, i] + transitions[i, j]`, with the reduced axis first, where NumPy is fastest."""
    if transitions.ndim == 3:
        return (scores[:, :, None] + transitions).max(1)
    block_rows = max(1, _TRANSITION_SCORES_PER_BLOCK // transitions.size)
    if len(scores) > block_rows:
        blocks = np.split(scores, range(block_rows, len(scores), block_rows))
        return np.concatenate([_multiply_max_plus(block, transitions) for block in blocks])
    if len(scores) < _MIN_ROWS_FOR_MATMUL:
        return np.maximum.reduce(np.add(scores.T[:, :, None], transitions[:, None], order="C"))
    # The product `[score, 1] @ [1, transition]` is the same sum, and is three times as fast as broadcasting.
    score_pairs = np.ones((len(transitions), 2, len(scores)), scores.dtype)
    score_pairs[:, 0] = scores.T
    transition_pairs = np.ones((*transitions.shape, 2), scores.dtype)
    transition_pairs[:, :, 1] = transitions
    return np.maximum.reduce(transition_pairs @ score_pairs).T


def compute_messages(lattice: Lattice) -> Messages:
    """Runs forward-backward in float64. The messages are not normalized."""
    lattice = lattice.normalize_emissions()
    schedule = _Schedule(lattice.lengths)
    emissions = lattice.emissions[schedule.frame_order]
    multiply = _LogProduct(lattice.transitions.swapaxes(-1, -2), schedule)
    backward = np.full_like(emissions, lattice.end)
    for previous_rows, rows in reversed(schedule.steps):
        backward[previous_rows] = multiply(backward[rows] + emissions[rows], rows)
    return Messages(_compute_forward_messages(lattice, schedule), backward[schedule.frame_ranks])


def compute_log_partitions(lattice: Lattice) -> Float[np.ndarray, " sequences"]:
    """Returns the log of the total weight of each sequence's paths, which is 0 for an empty sequence."""
    forward = _compute_forward_messages(lattice, _Schedule(lattice.lengths))
    log_partitions = np.zeros(len(lattice.lengths))
    log_partitions[lattice.lengths > 0] = logsumexp(forward[lattice.find_last_frames()] + lattice.end, 1)
    return log_partitions


def _compute_forward_messages(lattice: Lattice, schedule: _Schedule) -> Float[np.ndarray, "frames labels"]:
    multiply = _LogProduct(lattice.transitions, schedule)
    forward = lattice.emissions[schedule.frame_order].astype(float)
    forward[schedule.first_rows] += lattice.start
    for previous_rows, rows in schedule.steps:
        forward[rows] += multiply(forward[previous_rows], rows)
    return forward[schedule.frame_ranks]


class _LogProduct:
    """Computes `logsumexp_i scores[row, i] + transitions[i, j]` for one step.

    With one shared matrix, that is a matrix product of probabilities. Only a sum that may have lost terms to underflow
    is recomputed in the log domain.
    """

    def __init__(self, transitions: _Transitions, schedule: _Schedule) -> None:
        self._transitions = transitions
        self._schedule = schedule

    @functools.cached_property
    def _scaled_transitions(self) -> tuple[Float[np.ndarray, "labels labels"], Float[np.ndarray, "1 labels"]]:
        column_shifts = _find_shifts(self._transitions, 0).astype(float)
        return np.exp(self._transitions - column_shifts), column_shifts

    def __call__(self, scores: _RowScores, rows: slice) -> _RowScores:
        if self._transitions.ndim == 3:
            return logsumexp(scores[:, :, None] + self._schedule.select_transitions(self._transitions, rows), 1)
        transition_weights, column_shifts = self._scaled_transitions
        row_shifts = _find_shifts(scores, 1)
        sums = np.exp(scores - row_shifts) @ transition_weights
        products = np.log(sums) + row_shifts + column_shifts
        row_indices, labels = np.nonzero(sums < _MIN_ACCURATE_SUM)
        block_size = max(1, _TRANSITION_SCORES_PER_BLOCK // len(transition_weights))
        for start in range(0, len(labels), block_size):
            block_rows, block_labels = row_indices[start : start + block_size], labels[start : start + block_size]
            products[block_rows, block_labels] = logsumexp(scores[block_rows] + self._transitions.T[block_labels], 1)
        return products


def compute_span_confidences(
    lattice: Lattice,
    messages: Messages,
    labels: Int[np.ndarray, " frames"],
    continues_span: Bool[np.ndarray, "labels labels"],
) -> Float[np.ndarray, " frames"]:
    """Returns the probability of exactly the span of `labels` that contains each frame, as `chain.span_confidence`.

    It is the marginal of the span's last label, times the probability of each earlier label given the next one, times
    the probabilities that neither neighbor joins the span.
    """
    frame_indices = np.arange(len(labels))
    previous_frames = frame_indices - 1
    next_frames = (frame_indices + 1) % len(labels)
    transitions = lattice.transitions
    incoming_scores = _take_rows(transitions.swapaxes(-1, -2), labels)
    outgoing_scores = _take_rows(transitions, labels[previous_frames])[next_frames]
    previous_probabilities = softmax(messages.forward[previous_frames] + incoming_scores, 1)
    next_probabilities = softmax((lattice.emissions + messages.backward)[next_frames] + outgoing_scores, 1)

    first_frames = lattice.find_first_frames()
    is_continuation = continues_span[labels[previous_frames], labels]
    is_continuation[first_frames] = False
    entry_factors = np.where(
        is_continuation,
        previous_probabilities[frame_indices, labels[previous_frames]],
        np.vecdot(previous_probabilities, ~continues_span.T[labels]),
    )
    entry_factors[first_frames] = 1
    exit_factors = np.vecdot(next_probabilities, ~continues_span[labels])
    exit_factors[first_frames - 1] = 1
    exit_factors *= messages.compute_marginals()[frame_indices, labels]
    factors = entry_factors * np.where(is_continuation[next_frames], 1, exit_factors)
    factors[np.isnan(factors)] = 0  # The condition has the probability 0.
    span_probabilities = np.multiply.reduceat(factors, np.flatnonzero(~is_continuation))
    return span_probabilities[np.cumsum(~is_continuation) - 1]


def _take_rows(transitions: _Transitions, labels: Int[np.ndarray, " rows"]) -> _RowScores:
    """Returns the row `labels[i]` of the shared matrix, or of matrix `i`."""
    return transitions[labels] if transitions.ndim == 2 else transitions[np.arange(len(labels)), labels]


def softmax(scores: Float[np.ndarray, "*shape"], axis: int) -> Float[np.ndarray, "*shape"]:
    """Returns probabilities that are proportional to `exp(scores)` along an axis."""
    weights = np.exp(scores - scores.max(axis, keepdims=True))
    weights /= weights.sum(axis, keepdims=True)
    return weights


def logsumexp(scores: Float[np.ndarray, "..."], axis: int) -> Float[np.ndarray, "..."]:
    """Returns `log(sum(exp(scores)))` along an axis. It is minus infinity if all scores are."""
    shifts = _find_shifts(scores, axis)
    return np.log(np.exp(scores - shifts).sum(axis)) + shifts.squeeze(axis)


def _find_shifts(scores: Float[np.ndarray, "..."], axis: int) -> Float[np.ndarray, "..."]:
    """Returns the maxima along an axis, which is kept, with the lowest finite number instead of minus infinity."""
    return np.maximum.reduce(scores, axis, keepdims=True, initial=np.finfo(scores.dtype).min)
