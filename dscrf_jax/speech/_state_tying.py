"""Ties triphone states into senones with a phonetic decision tree (CART).

Reference: Young, Odell and Woodland (1994), "Tree-Based State Tying for High Accuracy Acoustic Modelling".
"""

import heapq
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from dscrf_jax.speech._lexicon import (
    LEFT_COLUMN,
    PHONE_COLUMN,
    POSITION_COLUMN,
    RIGHT_COLUMN,
    SILENCE_PHONE_ID,
    STATES_PER_PHONE,
    StateContexts,
)

# The last axis holds a frame count, the sums of the frames, and the sums of their squares.
GaussianStatistics = Float[np.ndarray, "*batch statistics"]

_MIN_FRAMES_PER_SENONE = 100
_VARIANCE_FLOOR = 0.01
_QUESTION_COLUMNS = (LEFT_COLUMN, RIGHT_COLUMN)


class TyingTree(NamedTuple):
    """A forest with one decision tree per monophone state. Each leaf is a senone (a tied state).

    Node `phone * STATES_PER_PHONE + position` is a root. An inner node asks whether a neighboring phone is in a set.

    Attributes:
        context_columns: The column of `StateContexts` that each node asks about.
        questions: Each node's set of phones, as a mask.
        children: Each node's child for the answer "no". The next node is the child for "yes". A leaf has 0.
    """

    context_columns: Int[np.ndarray, " nodes"]
    questions: Bool[np.ndarray, "nodes phones"]
    children: Int[np.ndarray, " nodes"]

    @classmethod
    def create_monophone_tree(cls, phone_count: int) -> "TyingTree":
        """Returns the forest without any split."""
        root_count = phone_count * STATES_PER_PHONE
        return cls(np.zeros(root_count, int), np.zeros((root_count, phone_count), bool), np.zeros(root_count, int))

    @property
    def senone_count(self) -> int:
        """The number of leaves."""
        return int(np.count_nonzero(self.children == 0))

    def append_phone(self) -> tuple["TyingTree", int]:
        """Adds a context-independent phone, which counts as silence in the contexts of its neighbors.

        Returns:
            The new forest, and the index at which the senones of the phone were inserted.
        """
        root_count = self.questions.shape[1] * STATES_PER_PHONE
        new_roots = [root_count] * STATES_PER_PHONE
        questions = np.column_stack([self.questions, self.questions[:, SILENCE_PHONE_ID]])
        children = np.where(self.children > 0, self.children + STATES_PER_PHONE, 0)
        tree = TyingTree(*(np.insert(array, new_roots, 0, 0) for array in (self.context_columns, questions, children)))
        return tree, int(np.count_nonzero(self.children[:root_count] == 0))

    def find_senones(self, contexts: StateContexts) -> Int[np.ndarray, " states"]:
        """Maps states to senones, including contexts that were not in training. Silence has the senones 0 to 2."""
        nodes = _get_root_nodes(contexts)
        context_indices = np.arange(len(contexts))
        while (child_nodes := self.children[nodes]).any():
            is_in_phone_set = self.questions[nodes, contexts[context_indices, self.context_columns[nodes]]]
            nodes = np.where(child_nodes > 0, child_nodes + is_in_phone_set, nodes)
        node_senones = np.cumsum(self.children == 0) - 1
        return node_senones[nodes]


class _Split(NamedTuple):
    """A candidate split of a leaf. The best one sorts first."""

    negative_gain: float
    node: int
    context_column: int
    question_index: int


def grow_tying_tree(
    frames: Float[np.ndarray, "frames dim"], contexts: Int[np.ndarray, "frames 4"], phone_count: int, max_senones: int
) -> TyingTree:
    """Greedily makes the split that most increases the likelihood of the frames under one Gaussian per leaf.

    Args:
        frames: Aligned frames.
        contexts: The state of each frame, as in `StateContexts`.
        phone_count: The size of the phone set.
        max_senones: The number of leaves at which to stop. Silence is never split.

    Returns:
        The forest.
    """
    unique_contexts, context_statistics = _accumulate_context_statistics(frames, contexts, phone_count)
    root_nodes = _get_root_nodes(unique_contexts)
    root_count = phone_count * STATES_PER_PHONE
    context_indices_by_node = [
        np.flatnonzero(root_nodes == root) for root in range(root_count)
    ]  # Rows of `unique_contexts`.
    root_statistics = np.array(
        [context_statistics[context_indices].sum(0) for context_indices in context_indices_by_node]
    )
    questions = _cluster_phones(root_statistics.reshape(phone_count, STATES_PER_PHONE, -1))
    leaf_node_fields = (0, np.zeros(phone_count, bool), 0)
    node_fields = [leaf_node_fields] * root_count  # Each node's values of the fields of `TyingTree`.
    split_heap: list[_Split] = []

    def push_best_split(node: int) -> None:
        context_indices = context_indices_by_node[node]
        split_gains = _compute_split_gains(
            context_statistics[context_indices], unique_contexts[context_indices], questions
        )
        if split_gains.max() > 0:
            side_index, question_index = np.unravel_index(split_gains.argmax(), split_gains.shape)
            heapq.heappush(
                split_heap, _Split(-split_gains.max(), node, _QUESTION_COLUMNS[side_index], int(question_index))
            )

    for root in range((SILENCE_PHONE_ID + 1) * STATES_PER_PHONE, root_count):
        push_best_split(root)
    for _ in range(max_senones - root_count):
        if not split_heap:
            break
        split = heapq.heappop(split_heap)
        phone_set_mask = questions[split.question_index]
        context_indices = context_indices_by_node[split.node]
        is_in_phone_set = phone_set_mask[unique_contexts[context_indices, split.context_column]]
        node_fields[split.node] = (split.context_column, phone_set_mask, len(node_fields))
        for child_context_indices in (context_indices[~is_in_phone_set], context_indices[is_in_phone_set]):
            node_fields.append(leaf_node_fields)
            context_indices_by_node.append(child_context_indices)
            push_best_split(len(node_fields) - 1)
    return TyingTree(*map(np.array, zip(*node_fields, strict=True)))


def _get_root_nodes(contexts: StateContexts) -> Int[np.ndarray, " states"]:
    return contexts[:, PHONE_COLUMN] * STATES_PER_PHONE + contexts[:, POSITION_COLUMN]


def _accumulate_context_statistics(
    frames: Float[np.ndarray, "frames dim"], contexts: Int[np.ndarray, "frames 4"], phone_count: int
) -> tuple[StateContexts, Float[np.ndarray, "states 1+2*dim"]]:
    """Returns the distinct contexts, and the `GaussianStatistics` of the standardized frames of each."""
    key_shape = (phone_count, STATES_PER_PHONE, phone_count, phone_count)
    unique_keys, context_indices = np.unique(np.ravel_multi_index(tuple(contexts.T), key_shape), return_inverse=True)
    standardized_frames = (frames - frames.mean(0)) / (frames.std(0) + 1e-9)
    bincount_weights = (None, *standardized_frames.T, *np.square(standardized_frames.T))
    statistics = np.stack([np.bincount(context_indices, column) for column in bincount_weights], 1)
    return np.stack(np.unravel_index(unique_keys, key_shape), 1), statistics


def _compute_split_gains(
    statistics: Float[np.ndarray, "states statistics"],
    contexts: StateContexts,
    questions: Bool[np.ndarray, "questions phones"],
) -> Float[np.ndarray, "2 questions"]:
    """Returns each question's log-likelihood gain for the left and the right phone, or 0 if a child is too small."""
    parent_statistics = statistics.sum(0)
    yes_statistics = np.stack([questions[:, contexts[:, column]] @ statistics for column in _QUESTION_COLUMNS])
    no_statistics = parent_statistics - yes_statistics
    has_enough_frames = np.minimum(yes_statistics[..., 0], no_statistics[..., 0]) >= _MIN_FRAMES_PER_SENONE
    split_log_likelihoods = _compute_log_likelihood(yes_statistics) + _compute_log_likelihood(no_statistics)
    return np.where(has_enough_frames, split_log_likelihoods - _compute_log_likelihood(parent_statistics), 0)


def _compute_moments(statistics: GaussianStatistics) -> list[np.ndarray]:
    """Returns the means, and the means of the squares."""
    return np.split(statistics[..., 1:] / np.maximum(statistics[..., :1], 1), 2, -1)


def _compute_log_likelihood(statistics: GaussianStatistics) -> Float[np.ndarray, "*batch"]:
    """Returns the log-likelihood of frames under their own diagonal Gaussian, up to a constant per frame."""
    means, mean_squares = _compute_moments(statistics)
    return -statistics[..., 0] * np.log(np.maximum(mean_squares - means**2, _VARIANCE_FLOOR)).sum(-1) / 2


def _cluster_phones(
    statistics: Float[np.ndarray, "phones positions statistics"],
) -> Bool[np.ndarray, "questions phones"]:
    """Derives the questions from the data, so that no phonetic classes are needed.

    They are the single phones, and every cluster that Ward's method forms from the phones' means at any position.
    """
    from scipy.cluster.hierarchy import linkage

    means, _ = _compute_moments(statistics)
    questions = []
    for position in range(STATES_PER_PHONE):
        cluster_masks = list(np.eye(len(statistics), dtype=bool))
        for left_cluster, right_cluster in linkage(means[:, position], "ward")[:-1, :2].astype(int):
            cluster_masks.append(cluster_masks[left_cluster] | cluster_masks[right_cluster])
        questions += cluster_masks
    return np.unique(questions, axis=0)
