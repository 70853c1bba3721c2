"""Lists a tagger's errors, by kind."""

import bisect
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from dscrf_jax.labels.spans import SpanLabel, are_span_labels, extract_spans, parse_labels
from dscrf_jax.metrics._scores import LabelSequences, prepare_labels

type TokenSpan = tuple[int, int, str]  # The start, the exclusive end and the type.

ERROR_KINDS = {
    "missed": "no predicted span overlaps the gold span",
    "spurious": "the predicted span overlaps no gold span",
    "boundary": "predicted spans overlap the gold span, with other boundaries",
    "type": "the boundaries are right, and the type is wrong",
    "label": "a run of tokens has the wrong label",
}


class TaggingError(NamedTuple):
    """One error of a tagger. A span is `(first, last, type)`, where `last` is the index after its last token.

    Attributes:
        kind: For span labels, `"missed"`, `"spurious"`, `"boundary"` or `"type"`. For other labels, `"label"`.
        sequence_index: The index of the sequence.
        gold: The gold span, or None for a spurious one.
        predicted: The predicted spans that overlap it, or the spurious one.
    """

    kind: str
    sequence_index: int
    gold: TokenSpan | None
    predicted: list[TokenSpan]

    @property
    def extent(self) -> tuple[int, int]:
        """The start and the exclusive end of the tokens that its spans cover."""
        spans = [self.gold, *self.predicted] if self.gold else self.predicted
        return min(first for first, _, _ in spans), max(last for _, last, _ in spans)


def find_errors(gold: LabelSequences, predicted: LabelSequences) -> list[TaggingError]:
    """Lists each gold span that was not predicted exactly, and each predicted span that overlaps no gold span.

    If the labels are not span labels, an error is a run of tokens with one gold label and one other prediction.

    Args:
        gold: The gold labels of each sequence. See `accuracy` for unknown and ambiguous gold labels.
        predicted: The predicted labels of each sequence.

    Returns:
        The errors, in the order of the text.

    Raises:
        InputError: The two arguments differ in length, or their labels differ only in letter case.

    Examples:
        >>> find_errors([["B-PER", "I-PER", "O"]], [["B-PER", "O", "O"]])
        [TaggingError(kind='boundary', sequence_index=0, gold=(0, 2, 'PER'), predicted=[(0, 1, 'PER')])]
    """
    gold_rows, predicted_rows = prepare_labels(gold, predicted, keeps_positions=True)
    labels = set(itertools.chain(*gold_rows, *predicted_rows))
    parsed_labels = parse_labels(labels) if are_span_labels(labels) else None
    errors: list[TaggingError] = []
    for index, (gold_row, predicted_row) in enumerate(zip(gold_rows, predicted_rows, strict=True)):
        if parsed_labels is None:
            errors += _find_label_errors(index, gold_row, predicted_row)
        else:
            span_errors = _find_span_errors(index, gold_row, predicted_row, parsed_labels)
            errors += sorted(span_errors, key=lambda error: error.extent)
    return errors


def _find_span_errors(
    sequence_index: int,
    gold_row: Sequence[Hashable],
    predicted_row: Sequence[Hashable],
    parsed_labels: Mapping[str, SpanLabel],
) -> Iterator[TaggingError]:
    gold_spans = extract_spans(parsed_labels[str(label)] for label in gold_row)
    predicted_spans = extract_spans(parsed_labels[str(label)] for label in predicted_row)
    predicted_starts = [first for first, _, _ in predicted_spans]
    predicted_ends = [last for _, last, _ in predicted_spans]
    spurious_spans = set(predicted_spans)
    for gold_span in gold_spans:
        first, last, _ = gold_span
        overlapping_spans = predicted_spans[
            bisect.bisect_right(predicted_ends, first) : bisect.bisect_left(predicted_starts, last)
        ]
        spurious_spans.difference_update(overlapping_spans)
        if not overlapping_spans:
            yield TaggingError("missed", sequence_index, gold_span, [])
        elif overlapping_spans != [gold_span]:
            kind = "type" if overlapping_spans[0][:2] == (first, last) else "boundary"
            yield TaggingError(kind, sequence_index, gold_span, overlapping_spans)
    for span in spurious_spans:
        yield TaggingError("spurious", sequence_index, None, [span])


def _find_label_errors(
    sequence_index: int, gold_row: Sequence[Hashable], predicted_row: Sequence[Hashable]
) -> Iterator[TaggingError]:
    last = 0
    for (label, prediction), run in itertools.groupby(zip(gold_row, predicted_row, strict=True)):
        first, last = last, last + len(list(run))
        if label != prediction:
            yield TaggingError("label", sequence_index, (first, last, str(label)), [(first, last, str(prediction))])
