"""Converts a tagger's `constraints` setting to a table of allowed transitions, and checks labels against it.

The table has shape `(labels + 1, labels + 1)`. Its last row is the start of a sequence, and its last column the end.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from dscrf_jax._array_types import Bool, Int, Shaped
from dscrf_jax.batching import segment_offsets
from dscrf_jax.errors import ConstraintWarning, InputError, warn
from dscrf_jax.features import locate_frame
from dscrf_jax.labels import spans as span_labels
from dscrf_jax.labels.encoding import EncodedLabels, Label

type LabelPairs = Collection[tuple[Label, Label]]
type ConstraintSetting = str | LabelPairs | None
type AllowedTransitions = Bool[np.ndarray, "_ _"]

# Labels with more violations than this per validly opened span follow another scheme, such as IOB1.
_MAX_VIOLATIONS_PER_SPAN = 10
_BOUNDARY_INDEX = -1  # The index of the start row and of the end column.


def build_allowed_transitions(setting: ConstraintSetting, classes: Sequence[Label]) -> AllowedTransitions | None:
    """Builds the table of a named scheme or of explicit pairs.

    Args:
        setting: None, the name of a span scheme, or the allowed `(from, to)` pairs, in which None is the sequence
            boundary. If no pair names the start, every label may be first, and likewise for the end.
        classes: The distinct labels.

    Returns:
        The allowed transitions, or None if `setting` is None.

    Raises:
        InputError: The scheme is unknown or does not apply to `classes`, or a pair is invalid.

    Examples:
        >>> build_allowed_transitions([("a", "b"), (None, "a")], ["a", "b"]).astype(int).tolist()
        [[0, 1, 1], [0, 0, 1], [1, 0, 1]]
    """
    if setting is None:
        return None
    if isinstance(setting, str):
        return _build_scheme_transitions(setting, classes)
    return _build_pair_transitions(setting, classes)


def list_named_labels(pairs: LabelPairs) -> list[Label]:
    """Lists the labels that explicit constraints mention.

    Args:
        pairs: The allowed `(from, to)` pairs.

    Returns:
        The distinct labels in order of appearance, without None.

    Raises:
        InputError: `pairs` is not a collection of pairs of labels.
    """
    is_collection = isinstance(pairs, Collection) and not isinstance(pairs, Mapping)
    named_labels = []
    for pair in pairs if is_collection else [pairs]:
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        if not is_pair or not all(isinstance(label, str | int | np.integer | None) for label in pair):
            raise InputError(f"constraints must hold pairs (from, to) of labels, got {pair!r:.80}")
        named_labels += [label for label in pair if label is not None]
    return list(dict.fromkeys(named_labels))


def is_automatic(setting: ConstraintSetting) -> bool:
    """Tests whether the scheme is to be detected from the training labels.

    Args:
        setting: The `constraints` setting.

    Returns:
        Whether it is `"auto"`.
    """
    return isinstance(setting, str) and setting == "auto"


def fit_allowed_transitions(
    setting: ConstraintSetting, classes: Sequence[Label], labels: EncodedLabels, lengths: Int[np.ndarray, " sequences"]
) -> AllowedTransitions | None:
    """Builds the table for training data, which must satisfy it.

    Args:
        setting: As in `build_allowed_transitions`, or `"auto"` for the labels' scheme if the data satisfies that.
        classes: The distinct labels.
        labels: The class index or the candidate mask of each frame of the concatenated sequences.
        lengths: The length of each sequence.

    Returns:
        The allowed transitions, or None if all are allowed.

    Raises:
        InputError: `setting` is invalid, or it is not `"auto"` and a label violates it.
    """
    if is_automatic(setting):
        detector = SchemeDetector(classes)
        detector.add_sequences(labels, lengths)
        return detector.choose_transitions()
    allowed_transitions = build_allowed_transitions(setting, classes)
    is_invalid = find_infeasible_frames(labels, lengths, allowed_transitions)
    if is_invalid.any():
        raise _make_violation_error(classes, labels, lengths, int(is_invalid.argmax()))
    return allowed_transitions


def find_infeasible_frames(
    labels: EncodedLabels, lengths: Int[np.ndarray, " sequences"], allowed_transitions: AllowedTransitions | None
) -> Bool[np.ndarray, " frames"]:
    """Finds the frames at which the labels of a sequence leave no allowed path.

    Args:
        labels: The class index (-1 if unknown) or the candidate mask of each frame of the concatenated sequences.
        lengths: The length of each sequence.
        allowed_transitions: The allowed transitions. With None, only unknown labels and empty masks are infeasible.

    Returns:
        True at each violation. With candidate masks and a table, all later frames of its sequence are True too.
    """
    end_offsets = np.cumsum(lengths)[lengths > 0]
    first_frame_indices = end_offsets - lengths[lengths > 0]
    last_frame_indices = end_offsets - 1
    if labels.ndim == 1:
        is_valid = labels >= 0
        if allowed_transitions is not None:
            is_valid &= allowed_transitions[_shift_within_sequences(labels, lengths, _BOUNDARY_INDEX), labels]
            is_valid[last_frame_indices] &= allowed_transitions[labels[last_frame_indices], _BOUNDARY_INDEX]
        return ~is_valid

    is_reachable = labels.copy()
    if allowed_transitions is not None:
        is_reachable[first_frame_indices] &= allowed_transitions[_BOUNDARY_INDEX, :-1]
        is_reachable[last_frame_indices] &= allowed_transitions[:-1, _BOUNDARY_INDEX]
        transition_matrix = allowed_transitions[:-1, :-1].astype(np.float32)
        current_frame_indices = first_frame_indices
        while len(current_frame_indices):  # Advances all unfinished sequences by one position.
            has_next_frame = current_frame_indices < last_frame_indices
            current_frame_indices = current_frame_indices[has_next_frame] + 1
            last_frame_indices = last_frame_indices[has_next_frame]
            is_reachable[current_frame_indices] &= is_reachable[current_frame_indices - 1] @ transition_matrix > 0
    return is_reachable.sum(1) == 0


class SchemeDetector:
    """Resolves `constraints="auto"` from training labels, which may arrive in several chunks.

    Args:
        classes: The distinct labels of all chunks.
    """

    def __init__(self, classes: Sequence[Label]) -> None:
        self._classes = classes
        self._scheme = span_labels.likely_scheme(classes)
        self._allowed_transitions = build_allowed_transitions(self._scheme, classes)
        self._sequence_count = 0
        self._violation_count = 0
        self._span_opening_count = 0
        self._first_violation: InputError | None = None

    def add_sequences(self, labels: EncodedLabels, lengths: Int[np.ndarray, " sequences"]) -> None:
        """Counts the violations and the valid span openings in the next chunk.

        Args:
            labels: The class index or the candidate mask of each frame of the concatenated sequences.
            lengths: The length of each sequence.
        """
        if self._allowed_transitions is None:
            return
        is_invalid = find_infeasible_frames(labels, lengths, self._allowed_transitions)
        if self._first_violation is None and is_invalid.any():
            violation = _make_violation_error(self._classes, labels, lengths, int(is_invalid.argmax()))
            violation.sequence_index = self._sequence_count + (violation.sequence_index or 0)
            self._first_violation = violation
        if labels.ndim > 1:
            # With candidate masks, one violation flags all the later frames of its sequence. Count only the first.
            is_invalid &= ~_shift_within_sequences(is_invalid, lengths, False)
            labels = np.where(labels.sum(1) == 1, labels.argmax(1), -1)
        self._violation_count += int(is_invalid.sum())
        self._span_opening_count += self._count_span_openings(labels, lengths, self._allowed_transitions)
        self._sequence_count += len(lengths)

    def choose_transitions(self) -> AllowedTransitions | None:
        """Decides whether to use the scheme. Issues a `ConstraintWarning` if only a few labels violate it.

        Returns:
            The scheme's table if no label violates it, and otherwise None.
        """
        violation = self._first_violation
        if violation is None:
            return self._allowed_transitions
        if self._violation_count <= _MAX_VIOLATIONS_PER_SPAN * self._span_opening_count:
            message = (
                f"{violation.cause}, so constraints='auto' is disabled and predictions may not be valid "
                f"{self._scheme} (invalid labels: {self._violation_count:,})"
            )
            error = InputError(message, sequence_index=violation.sequence_index, token_index=violation.token_index)
            warn(error, ConstraintWarning)
        return None

    def _count_span_openings(
        self,
        labels: Int[np.ndarray, " frames"],
        lengths: Int[np.ndarray, " sequences"],
        allowed_transitions: AllowedTransitions,
    ) -> int:
        """Counts the labels such as `B-NP` that do not follow one of the same type. IOB1 and IOE have none."""
        continues_span = span_labels.span_joins(self._classes).astype(np.float32)
        is_same_type = np.pad(continues_span @ continues_span.T > 0, (0, 1))
        is_in_span = np.array([bool(span_labels.spans([label])) for label in self._classes] + [False])
        is_opening = allowed_transitions[_BOUNDARY_INDEX] & is_in_span & ~is_same_type
        previous_labels = _shift_within_sequences(labels, lengths, _BOUNDARY_INDEX)
        return int(is_opening[previous_labels, labels].sum())


def _build_scheme_transitions(scheme: str, classes: Sequence[Label]) -> AllowedTransitions:
    if scheme.upper() not in span_labels.SCHEMES:
        raise InputError(
            f"constraints must be None, 'auto', one of {', '.join(span_labels.SCHEMES)}, or pairs, got {scheme!r}"
        )
    if not span_labels.are_span_labels(classes):
        raise InputError(f"constraints {scheme!r} are for labels such as B-NP, and these are {classes[:5]}")
    return span_labels.scheme_moves(classes, scheme.upper())


def _build_pair_transitions(pairs: LabelPairs, classes: Sequence[Label]) -> AllowedTransitions:
    index_by_label = {label: index for index, label in enumerate([*classes, None])}
    for label in list_named_labels(pairs):
        if label not in index_by_label:
            raise InputError(
                f"constraints names {label!r}, which is not a label of the training data; the labels are "
                f"{list(classes)!r:.200}. Correct it, or leave out the pairs of a label that the data lacks"
            )
    allowed_transitions = np.zeros((len(index_by_label), len(index_by_label)), bool)
    for from_label, to_label in pairs:
        allowed_transitions[index_by_label[from_label], index_by_label[to_label]] = True
    if all(from_label is not None for from_label, _ in pairs):
        allowed_transitions[_BOUNDARY_INDEX] = True
    if all(to_label is not None for _, to_label in pairs):
        allowed_transitions[:, _BOUNDARY_INDEX] = True
    return allowed_transitions


def _shift_within_sequences(
    values: Shaped[np.ndarray, " frames"], lengths: Int[np.ndarray, " sequences"], fill_value: int
) -> Shaped[np.ndarray, " frames"]:
    """Returns the value of the previous frame, or `fill_value` at the first frame of a sequence."""
    previous_values = np.roll(values, 1)
    previous_values[segment_offsets(lengths)[:-1][lengths > 0]] = fill_value
    return previous_values


def _make_violation_error(
    classes: Sequence[Label], labels: EncodedLabels, lengths: Int[np.ndarray, " sequences"], frame_index: int
) -> InputError:
    location = locate_frame(lengths, frame_index)
    if labels.ndim > 1:
        return InputError("the constraints allow none of its candidates there", **location)
    sequence_offsets = segment_offsets(lengths)
    predecessor_text = "the start" if frame_index in sequence_offsets else repr(classes[labels[frame_index - 1]])
    message = f"the constraints forbid {classes[labels[frame_index]]!r} after {predecessor_text}"
    if frame_index + 1 in sequence_offsets:
        message += " as the last label"
    return InputError(message, **location)
