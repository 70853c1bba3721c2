"""Converts a user's labels and weights to arrays.

A partial label is None (unknown) or a collection of candidate labels. Fully labeled data is encoded as one class index
per frame, and data with any partial label as one candidate mask per frame.
"""

import itertools
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from dscrf_jax import limits
from dscrf_jax._array_types import Bool, Float, Int
from dscrf_jax.errors import InputError
from dscrf_jax.features import intern, known_as, locate_frame
from dscrf_jax.labels.spelling import find_spelling_variants
from dscrf_jax.serialization import to_json

# A string or an integer. It is not a union, because predictions have the one type that the training labels had.
type Label = Any
type PartialLabel = Any  # A `Label`, a collection of candidate labels, or None if the label is unknown.
type LabelSequences = Sequence[Sequence[PartialLabel]]
type EncodedLabels = Int[np.ndarray, " frames"] | Bool[np.ndarray, "frames _states"]
# The labels that are fixed in one sequence: by position, one entry per token, or none.
type SequencePins = Mapping[int, PartialLabel] | Sequence[PartialLabel] | None
type ClassWeight = Mapping[Label, float] | str | None

_CANDIDATE_SET_TYPES = (set, frozenset, list, tuple)


def check_aligned(sequences: Sequence[Sized], labellings: Sequence[Sequence[PartialLabel]]) -> None:
    """Checks that there is exactly one label per token.

    Args:
        sequences: The token sequences.
        labellings: The labels of each sequence.

    Raises:
        InputError: The number of sequences differs, or the length of one of them.
    """
    if len(sequences) != len(labellings):
        raise InputError(f"there are {len(sequences)} sequences but {len(labellings)} lists of labels")
    for index, (sequence, labels) in enumerate(zip(sequences, labellings, strict=True)):
        if isinstance(labels, str) or not hasattr(labels, "__len__"):
            raise InputError(f"expected a list with one label per token, got {labels!r:.80}", sequence_index=index)
        if len(sequence) != len(labels):
            raise InputError(f"it has {len(sequence)} tokens but {len(labels)} labels", sequence_index=index)


def to_list(labels: Any) -> Any:
    """Converts an array or a pandas object to a list, by position.

    Args:
        labels: Any value. A DataFrame gives its rows, or the values of its only column.

    Returns:
        A list, or `labels` itself if it has no `tolist` method.
    """
    if hasattr(labels, "columns") and hasattr(labels, "to_numpy"):
        labels = labels.to_numpy()
        if labels.shape[1] == 1:
            labels = labels[:, 0]
    return labels.tolist() if hasattr(labels, "tolist") else labels


def to_optional_list[Item](items: Iterable[Item] | None) -> list[Item] | None:
    """Converts an optional iterable or pandas object to a list that is indexed by position.

    Args:
        items: The items, or None.

    Returns:
        A new list, or None if `items` is None.
    """
    if items is None:
        return None
    return list(to_list(items) if hasattr(items, "columns") else items)


def concatenate_labels(label_sequences: Iterable[Iterable[PartialLabel]]) -> list[PartialLabel]:
    """Joins the labels of several sequences.

    Args:
        label_sequences: For each sequence, a list, an array or a pandas object.

    Returns:
        The label of each frame.
    """
    return list(itertools.chain.from_iterable(map(to_list, label_sequences)))


def is_partial(labels: Sequence[PartialLabel]) -> bool:
    """Tests for partial labels.

    Args:
        labels: The label of each frame.

    Returns:
        Whether any label is None or a collection of candidates.
    """
    label_types = set(map(type, labels))
    return type(None) in label_types or any(issubclass(label_type, _CANDIDATE_SET_TYPES) for label_type in label_types)


def collect_classes(labels: Sequence[PartialLabel]) -> list[Label]:
    """Lists the distinct labels, including those that occur only as candidates.

    Args:
        labels: The label of each frame.

    Returns:
        The classes as Python values, sorted as scikit-learn expects, with integers before strings.

    Raises:
        InputError: A label is not a string or an integer, or there are no classes or too many.

    Examples:
        >>> collect_classes(["b", None, {"a", "b"}])
        ['a', 'b']
    """
    if is_partial(labels):
        labels = [candidate for label in labels if label is not None for candidate in _get_candidates(label)]
    label_types = set(map(type, labels))
    invalid_types = {label_type for label_type in label_types if not issubclass(label_type, str | int | np.integer)}
    if invalid_types:
        invalid_label = next(label for label in labels if type(label) in invalid_types)
        raise InputError(f"labels must be strings or integers, got {invalid_label!r:.80}")
    classes = sorted(set(labels), key=lambda label: (isinstance(label, str), label))
    if not 0 < len(classes) <= limits.MAX_LABELS:
        raise InputError(
            f"there are {len(classes):,} different labels; the number must be from 1 to {limits.MAX_LABELS:,}"
        )
    return list(map(to_json, classes))


def check_spelling(
    classes: Sequence[Label], labels: Sequence[PartialLabel] = (), lengths: Int[np.ndarray, " sequences"] | None = None
) -> None:
    """Checks that no two classes are spellings of the same label.

    Args:
        classes: The distinct labels.
        labels: The label of each frame. With `lengths`, it lets the error locate the rarer spelling.
        lengths: The length of each sequence.

    Raises:
        InputError: Two classes differ only in letter case, Unicode form or white space.
    """
    spelling_variants = find_spelling_variants(classes)
    if spelling_variants is None:
        return
    error = InputError(
        f"the labels {spelling_variants[0]!a} and {spelling_variants[1]!a} "
        "differ only in letter case, Unicode form or spaces"
    )
    frames_by_variant = [
        [index for index, label in enumerate(labels) if label == variant] for variant in spelling_variants
    ]
    if lengths is not None and any(frames_by_variant):
        rarer_variant_frames = min(filter(None, frames_by_variant), key=len)
        error.add_location(**locate_frame(lengths, rarer_variant_frames[0]))
    raise error


def encode_labels(labels: Sequence[PartialLabel], classes: Sequence[Label]) -> EncodedLabels:
    """Encodes labels as class indices, or as candidate masks if any label is partial.

    Args:
        labels: The label of each frame.
        classes: The distinct labels.

    Returns:
        Shape `(frames,)` int32 indices, with -1 for a label that is not in `classes`, or the result of
        `encode_candidates`.

    Examples:
        >>> encode_labels(["b", "c"], ["a", "b"]).tolist()
        [1, -1]
    """
    if is_partial(labels):
        return encode_candidates(labels, classes)
    return known_as(labels, classes).astype(np.int32)


def encode_candidates(labels: Sequence[PartialLabel], states: Sequence[Label]) -> Bool[np.ndarray, "frames states"]:
    """Encodes labels as masks of the states that they allow.

    Args:
        labels: The label of each frame. None allows every state.
        states: The label of each state.

    Returns:
        The candidate mask of each frame.

    Examples:
        >>> encode_candidates(["a", None], ["a", "b"]).tolist()
        [[True, False], [True, True]]
    """
    candidate_sets, set_indices = intern(
        None if label is None else frozenset(_get_candidates(label)) for label in labels
    )
    candidate_masks = [[candidates is None or state in candidates for state in states] for candidates in candidate_sets]
    return np.array(candidate_masks, bool).reshape(len(candidate_sets), len(states))[set_indices]


def to_hashable(label: PartialLabel) -> Hashable:
    """Converts a partial label to a dictionary key.

    Args:
        label: A label, None, or a collection of candidates.

    Returns:
        A `frozenset` for a collection, and otherwise `label`.
    """
    return frozenset(label) if isinstance(label, _CANDIDATE_SET_TYPES) else label


def encode_pinned_labels(
    pinned: Sequence[SequencePins], lengths: Int[np.ndarray, " sequences"], states: Sequence[Label]
) -> Bool[np.ndarray, "frames states"]:
    """Encodes the `pinned` argument of a tagger's prediction methods.

    Args:
        pinned: For each sequence, None, one partial label per token, or a dict from position to partial label.
        lengths: The length of each sequence.
        states: The label of each state.

    Returns:
        The candidate mask of each frame.

    Raises:
        InputError: `pinned` does not match the lengths, names an unknown label, or has an empty set of candidates.
    """
    if len(pinned) != len(lengths):
        raise InputError(f"there are {len(lengths)} sequences but {len(pinned)} entries in pinned")
    label_sequences = [
        _expand_pins(pins, length, index)
        for index, (pins, length) in enumerate(zip(pinned, lengths.tolist(), strict=True))
    ]
    check_aligned(list(map(range, lengths)), label_sequences)
    labels = concatenate_labels(label_sequences)
    known_labels = set(states)
    for frame_index, label in enumerate(labels):
        if label is None:
            continue
        candidates = _get_candidates(label)
        if unknown_labels := [candidate for candidate in candidates if candidate not in known_labels]:
            raise InputError(f"the model has no label {unknown_labels[0]!r}", **locate_frame(lengths, frame_index))
        if not candidates:
            raise InputError(
                "the set of pinned labels is empty; use None for an unpinned token",
                **locate_frame(lengths, frame_index),
            )
    return encode_candidates(labels, states)


def validate_sample_weights(weights: Any, count: int) -> Float[np.ndarray, " sequences"]:
    """Validates a `sample_weight` argument.

    Args:
        weights: The argument, of any type.
        count: The number of sequences.

    Returns:
        The weights as float64.

    Raises:
        InputError: There is not one finite, non-negative number per sequence, or all are 0.
    """
    if np.asarray(weights, object).shape != (count,) or any(map(np.ndim, weights)):
        raise InputError(f"sample_weight needs one number for each of the {count} sequences, got {weights!r:.80}")
    return _to_weight_array("sample_weight", weights)


def compute_class_weights(
    class_weight: ClassWeight,
    classes: Sequence[Label],
    labels: EncodedLabels,
    counts: Float[np.ndarray, " frames"] | None = None,
) -> Float[np.ndarray, " frames"]:
    """Looks up the class weight of each label.

    Args:
        class_weight: A dict from label to weight, where a missing label has weight 1, or `"balanced"`, which gives
            every class the same total weight.
        classes: The distinct labels.
        labels: The class index of each frame.
        counts: The number of occurrences that each entry of `labels` represents. None means 1 each.

    Returns:
        The weight of each entry of `labels`.

    Raises:
        InputError: The labels are partial, or `class_weight` is invalid.
    """
    if labels.ndim > 1:
        raise InputError("class_weight needs every label to be known; with partial labels, use sample_weight")
    if isinstance(class_weight, str) and class_weight == "balanced":
        class_counts = np.bincount(labels, counts)
        return class_counts.sum() / (np.count_nonzero(class_counts) * class_counts[labels])
    if not isinstance(class_weight, Mapping):
        raise InputError(
            f"class_weight must be None, 'balanced' or a dict from label to weight, got {class_weight!r:.80}"
        )
    if unknown_labels := [label for label in class_weight if label not in classes]:
        raise InputError(f"class_weight names {unknown_labels[0]!r}, which is not a label of the training data")
    return _to_weight_array("class_weight", [class_weight.get(label, 1) for label in classes])[labels]


def _expand_pins(pins: SequencePins, length: int, sequence_index: int) -> Sequence[PartialLabel]:
    """Converts the pins of one sequence to one partial label per token."""
    if pins is None:
        return [None] * length
    if not isinstance(pins, Mapping):
        return pins
    if invalid_positions := [position for position in pins if position not in range(length)]:
        raise InputError(
            f"it has {length} tokens, so position {invalid_positions[0]!r} cannot be pinned",
            sequence_index=sequence_index,
        )
    return list(map(pins.get, range(length)))


def _to_weight_array(argument_name: str, weights: Sequence[float]) -> np.ndarray:
    """Validates the weights in the argument `argument_name`, and converts them to float64."""
    weight_array = np.asarray(weights)
    if (
        weight_array.dtype.kind not in "biuf"
        or not (np.isfinite(weight_array) & (weight_array >= 0)).all()
        or not weight_array.any()
    ):
        raise InputError(f"{argument_name} must be finite numbers of at least 0, and not all 0, got {weights!r:.80}")
    return weight_array.astype(float)


def _get_candidates(label: PartialLabel) -> Collection[Label]:
    return label if isinstance(label, _CANDIDATE_SET_TYPES) else (label,)
