"""Maps labels to the states of a top layer that has several states per label.

A list of `states` holds the label of each state, and the states of one label are adjacent. There are two kinds:

- Span-end states record whether a span continues, as BIOES labels do. This is the part of a second-order chain that
  improves accuracy: the last token of a span gets its own weights. A label that can be continued has two states, and
  the second one must be continued, so each label sequence has exactly one state path.
- Hidden states are unconstrained within their label, so a label sequence has many state paths.
"""

from collections.abc import Sequence

import numpy as np

from dscrf_jax._array_types import Bool, Int
from dscrf_jax.labels import spans as span_labels
from dscrf_jax.labels.constraints import AllowedTransitions
from dscrf_jax.labels.encoding import EncodedLabels, Label


def get_class_indices(states: Sequence[Label]) -> Int[np.ndarray, " states"]:
    """Numbers the labels of the states in order of appearance.

    Args:
        states: The label of each state.

    Returns:
        The class index of each state.

    Examples:
        >>> get_class_indices(["B", "B", "O"]).tolist()
        [0, 0, 1]
    """
    index_by_label = {label: index for index, label in enumerate(dict.fromkeys(states))}
    return np.array([index_by_label[label] for label in states], np.int64)


def get_continuation_mask(states: Sequence[Label]) -> Bool[np.ndarray, " states"]:
    """Finds the span-end states after which the span must continue.

    Args:
        states: The label of each state.

    Returns:
        True for the second state of each label that has two.
    """
    return np.array([index > 0 and states[index - 1] == label for index, label in enumerate(states)], bool)


def encode_span_end_states(
    classes: Sequence[Label], labels: EncodedLabels, lengths: Int[np.ndarray, " sequences"]
) -> tuple[list[Label], EncodedLabels]:
    """Splits each BIO label that can be continued into two span-end states.

    Args:
        classes: The BIO labels.
        labels: The class index or the candidate mask of each frame of the concatenated sequences.
        lengths: The length of each sequence.

    Returns:
        The label of each state, and `labels` encoded over those states.

    Examples:
        >>> states, path = encode_span_end_states(["B", "I", "O"], np.array([0, 1, 2, 0]), np.array([4]))
        >>> states, path.tolist()
        (['B', 'B', 'I', 'I', 'O'], [1, 2, 4, 0])
    """
    continues_span = span_labels.span_joins(classes)
    class_indices = np.repeat(np.arange(len(classes)), 1 + continues_span.any(1))
    states = [classes[index] for index in class_indices.tolist()]
    if labels.ndim > 1:
        return states, labels[:, class_indices]
    is_continued = continues_span[labels, np.roll(labels, -1)]
    is_continued[np.cumsum(lengths) - 1] = False
    first_state_indices = np.searchsorted(class_indices, labels)
    return states, (first_state_indices + is_continued).astype(np.int32)


def to_state_candidates(labels: EncodedLabels, states: Sequence[Label]) -> Bool[np.ndarray, "frames states"]:
    """Converts labels to candidate masks that accept every state of the label.

    Args:
        labels: The class index or the candidate mask of each frame.
        states: The label of each state.

    Returns:
        The candidate mask of each frame, over the states.
    """
    class_indices = get_class_indices(states)
    if labels.ndim > 1:
        return labels[:, class_indices]
    return labels[:, None] == class_indices


def expand_span_end_transitions(
    states: Sequence[Label], allowed_transitions: AllowedTransitions | None
) -> AllowedTransitions | None:
    """Expands constraints between labels to span-end states.

    Args:
        states: The label of each state.
        allowed_transitions: The allowed transitions between labels. None allows all.

    Returns:
        The allowed transitions between states. It is `allowed_transitions` itself if no label has two states.
    """
    must_continue = np.append(get_continuation_mask(states), False)
    if not must_continue.any():
        return allowed_transitions
    is_consistent = span_labels.span_joins([*states, None]) == must_continue[:, None]
    if allowed_transitions is None:
        return is_consistent
    return is_consistent & _select_state_transitions(states, allowed_transitions)


def expand_hidden_transitions(
    states: Sequence[Label], allowed_transitions: AllowedTransitions | None
) -> AllowedTransitions | None:
    """Expands constraints between labels to hidden states.

    Args:
        states: The label of each state.
        allowed_transitions: The allowed transitions between labels. None allows all.

    Returns:
        The allowed transitions between states, or None if `allowed_transitions` is None.
    """
    return None if allowed_transitions is None else _select_state_transitions(states, allowed_transitions)


def _select_state_transitions(states: Sequence[Label], allowed_transitions: AllowedTransitions) -> AllowedTransitions:
    """Repeats the row and the column of each label for each of its states. The boundary stays last."""
    class_indices = np.append(get_class_indices(states), -1)
    return allowed_transitions[np.ix_(class_indices, class_indices)]
