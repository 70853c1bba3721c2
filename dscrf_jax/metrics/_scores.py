"""Token accuracy, and span precision, recall and F1 as the CoNLL script conlleval counts them."""

import collections
import itertools
from collections.abc import Hashable, Mapping, Sequence

from dscrf_jax.errors import InputError
from dscrf_jax.labels.encoding import check_aligned
from dscrf_jax.labels.spans import SpanLabel, are_span_labels, extract_spans, parse_labels
from dscrf_jax.labels.spelling import match_spelling

LabelSequences = Sequence[Sequence[Hashable]]
Segments = set[tuple[int, int, int, str]]  # The sequence index, start, exclusive end and type of spans or tokens.

_CANDIDATE_SET_TYPES = (set, frozenset, list)


def accuracy(gold: LabelSequences, predicted: LabelSequences) -> float:
    """Computes token accuracy.

    Every metric of this package reads gold labels in the same way. A token whose gold label is None is not scored. A
    set of candidates is correct if it contains the prediction. Labels match in any Unicode normal form, and span
    labels also match in any letter case.

    Args:
        gold: The gold labels of each sequence.
        predicted: The predicted labels of each sequence.

    Returns:
        The fraction of scored tokens with the correct label, from 0 to 1.

    Raises:
        InputError: The two arguments differ in length, their labels differ only in letter case, or no token is scored.

    Examples:
        >>> accuracy([["DET", "NOUN", None]], [["DET", "VERB", "VERB"]])
        0.5
    """
    correct_count, token_count = _count_correct_tokens(*prepare_labels(gold, predicted))
    return correct_count / token_count


def report(gold: LabelSequences, predicted: LabelSequences) -> dict[str, float]:
    """Computes the overall scores of conlleval. A span is correct if its boundaries and its type are.

    Args:
        gold: The gold labels of each sequence. See `accuracy` for unknown and ambiguous gold labels.
        predicted: The predicted labels of each sequence.

    Returns:
        The count `tokens` and the percentage `accuracy`. For span labels, also the counts `gold_spans`, `found_spans`
        (predicted) and `correct_spans`, and the micro-averaged percentages `precision`, `recall` and `f1`.

    Raises:
        InputError: The two arguments differ in length, their labels differ only in letter case, or no token is scored.

    Examples:
        >>> scores = report([["B-NP", "I-NP", "B-VP"]], [["B-NP", "I-NP", "O"]])
        >>> scores["precision"], scores["recall"]
        (100.0, 50.0)
    """
    return _compute_report(*prepare_labels(gold, predicted))


def label_report(gold: LabelSequences, predicted: LabelSequences) -> dict[str, dict[str, float]]:
    """Computes the scores of each span type or, if the labels are not span labels, of each label.

    Args:
        gold: The gold labels of each sequence. See `accuracy` for unknown and ambiguous gold labels.
        predicted: The predicted labels of each sequence.

    Returns:
        For each type or label in sorted order, the percentages `precision`, `recall` and `f1`, and the gold count
        `support`.

    Raises:
        InputError: The two arguments differ in length, or their labels differ only in letter case.
    """
    gold_segments, predicted_segments = extract_segments(*prepare_labels(gold, predicted))
    gold_counts = _count_segment_types(gold_segments)
    predicted_counts = _count_segment_types(predicted_segments)
    correct_counts = _count_segment_types(gold_segments & predicted_segments)
    scores_by_type = {}
    for segment_type in sorted(gold_counts | predicted_counts):
        scores = _compute_precision_recall_f1(
            gold_counts[segment_type], predicted_counts[segment_type], correct_counts[segment_type]
        )
        scores_by_type[segment_type] = scores | {"support": gold_counts[segment_type]}
    return scores_by_type


def compute_span_f1(gold: LabelSequences, predicted: LabelSequences) -> float:
    """Computes the metric of `scorers.span_f1`.

    Args:
        gold: The gold labels of each sequence.
        predicted: The predicted labels of each sequence.

    Returns:
        The micro-averaged span F1 from 0 to 1. It is 0 if every gold label is `O`, as can happen in a small fold.

    Raises:
        InputError: The gold labels are not span labels, or as for `report`.
    """
    gold_rows, predicted_rows = prepare_labels(gold, predicted)
    scores = _compute_report(gold_rows, predicted_rows)
    gold_labels = _collect_labels(gold_rows) - {"O", None}
    has_span_labels = "f1" in scores and (scores["gold_spans"] > 0 or gold_labels <= _collect_labels(predicted))
    if gold_labels and not has_span_labels:
        example_labels = sorted(gold_labels, key=str)[:5]
        raise InputError(f"span_f1 needs span labels such as B-NP, got {example_labels}; use scorers.flat_accuracy")
    return scores.get("f1", 0) / 100


def prepare_labels(
    gold: LabelSequences, predicted: LabelSequences, keeps_positions: bool = False
) -> tuple[list[list[Hashable]], list[list[Hashable]]]:
    """Normalizes gold and predicted labels, so that every metric can compare them by equality.

    Args:
        gold: The gold labels of each sequence, which may include None and sets of candidates.
        predicted: The predicted labels of each sequence.
        keeps_positions: Whether to treat an unknown gold label as for span labels, so that no token is removed.

    Returns:
        The gold and the predicted labels, in one spelling. A set of candidates is replaced by the prediction if it
        contains that. A token whose gold label is None is removed or, for span labels, is None on both sides.

    Raises:
        InputError: The two arguments differ in length, or their labels differ only in letter case.
    """
    check_aligned(predicted, gold)
    predicted_rows = list(map(list, predicted))
    classes = _collect_labels(predicted_rows)
    # The predictions may lack one of the model's labels, so a single pair such as "q" and "Q" is no evidence.
    gold_rows = match_spelling(gold, classes, min_case_conflicts=max(2, len(classes) // 2 + 1))
    gold_types = set(map(type, itertools.chain.from_iterable(gold_rows)))
    if gold_types.isdisjoint(_CANDIDATE_SET_TYPES) and not gold_types.issuperset(map(type, classes)):
        _check_same_label_type(_collect_labels(gold_rows), classes)
    if gold_types.isdisjoint({type(None), *_CANDIDATE_SET_TYPES}):
        return gold_rows, predicted_rows
    keeps_positions = keeps_positions or are_span_labels(classes)
    for index, (gold_row, predicted_row) in enumerate(zip(gold_rows, predicted_rows, strict=True)):
        gold_rows[index], predicted_rows[index] = _resolve_partial_labels(gold_row, predicted_row, keeps_positions)
    return gold_rows, predicted_rows


def _check_same_label_type(gold_labels: set[Hashable], classes: set[Hashable]) -> None:
    """Rejects labels such as 1 against "1", which would all count as wrong."""
    common_names = set(map(str, gold_labels - {None})) & set(map(str, classes))
    if common_names and gold_labels.isdisjoint(classes):
        common_name = min(common_names)
        gold_label, predicted_label = (
            next(label for label in labels if str(label) == common_name) for labels in (gold_labels, classes)
        )
        raise InputError(f"the gold labels differ in type from the predictions: {gold_label!r} and {predicted_label!r}")


def _resolve_partial_labels(
    gold_row: Sequence[object], predicted_row: Sequence[Hashable], keeps_positions: bool
) -> tuple[list[Hashable], list[Hashable]]:
    """Resolves the candidate sets and the unknown gold labels of one sequence."""
    label_pairs: list[tuple[Hashable, Hashable]] = []
    for label, prediction in zip(gold_row, predicted_row, strict=True):
        if isinstance(label, _CANDIDATE_SET_TYPES) and label:
            label_pairs.append((prediction if prediction in label else min(label, key=str), prediction))
        elif label is not None:
            label_pairs.append((label, prediction))
        elif keeps_positions:  # Removing the token would join the spans around it.
            label_pairs.append((None, None))
    return [label for label, _ in label_pairs], [prediction for _, prediction in label_pairs]


def _compute_report(gold_rows: LabelSequences, predicted_rows: LabelSequences) -> dict[str, float]:
    """Implements `report` for the result of `prepare_labels`."""
    correct_count, token_count = _count_correct_tokens(gold_rows, predicted_rows)
    scores = {"tokens": token_count, "accuracy": 100 * (correct_count / token_count)}
    if not are_span_labels(_collect_labels(gold_rows) | _collect_labels(predicted_rows)):
        return scores
    gold_spans, predicted_spans = extract_segments(gold_rows, predicted_rows)
    correct_spans = gold_spans & predicted_spans
    scores["gold_spans"] = len(gold_spans)
    scores["found_spans"] = len(predicted_spans)
    scores["correct_spans"] = len(correct_spans)
    return scores | _compute_precision_recall_f1(len(gold_spans), len(predicted_spans), len(correct_spans))


def _count_correct_tokens(gold_rows: LabelSequences, predicted_rows: LabelSequences) -> tuple[int, int]:
    """Returns the number of correct tokens, and the number of scored tokens."""
    label_pairs = zip(
        itertools.chain.from_iterable(gold_rows), itertools.chain.from_iterable(predicted_rows), strict=True
    )
    is_correct = [bool(label == prediction) for label, prediction in label_pairs if label is not None]
    if not is_correct:
        raise InputError("there are no tokens with a gold label to score")
    return sum(is_correct), len(is_correct)


def _collect_labels(label_rows: LabelSequences) -> set[Hashable]:
    return set(itertools.chain.from_iterable(label_rows))


def extract_segments(gold_rows: LabelSequences, predicted_rows: LabelSequences) -> tuple[Segments, Segments]:
    """Returns the gold and the predicted spans or, if the labels are not span labels, tokens."""
    labels = _collect_labels(gold_rows) | _collect_labels(predicted_rows)
    if not are_span_labels(labels):
        return _collect_tokens(gold_rows), _collect_tokens(predicted_rows)
    parsed_labels = parse_labels(labels)
    return _collect_spans(gold_rows, parsed_labels), _collect_spans(predicted_rows, parsed_labels)


def _collect_tokens(label_rows: LabelSequences) -> Segments:
    return {
        (sequence_index, token_index, token_index + 1, str(label))
        for sequence_index, row in enumerate(label_rows)
        for token_index, label in enumerate(row)
    }


def _collect_spans(label_rows: LabelSequences, parsed_labels: Mapping[str, SpanLabel]) -> Segments:
    return {
        (sequence_index, *span)
        for sequence_index, row in enumerate(label_rows)
        for span in extract_spans(parsed_labels[str(label)] for label in row)
    }


def _count_segment_types(segments: Segments) -> collections.Counter[str]:
    return collections.Counter(segment[-1] for segment in segments)


def _compute_precision_recall_f1(gold_count: int, predicted_count: int, correct_count: int) -> dict[str, float]:
    return {
        "precision": 100 * correct_count / max(1, predicted_count),
        "recall": 100 * correct_count / max(1, gold_count),
        "f1": 200 * correct_count / max(1, gold_count + predicted_count),
    }
