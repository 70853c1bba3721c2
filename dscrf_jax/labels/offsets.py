"""Converts spans with character offsets to one BIO label per token."""

import bisect
import collections
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Unpack

from dscrf_jax.errors import DataWarning, InputError, Location, format_location, warn

type TokenOffsets = Sequence[tuple[int, int]]

_MAX_LISTED_SPANS = 5
_LAST_BMP_CHARACTER = "\uffff"
_DESCRIPTION_BY_ADJUSTMENT = {
    "misaligned_spans": "start or end inside a token, and are extended to whole tokens",
    "overlapping_spans": "share a token with a span that is longer or earlier, and are left out",
    "empty_spans": "contain no token, and are left out",
    "converted_spans": "have offsets that count an emoji twice or CRLF once, and are converted",
}


class CharacterSpan(NamedTuple):
    """An annotated range of a text.

    Attributes:
        start: The offset of its first character.
        end: The offset after its last character.
        label: Its type.
        text: The characters that the annotation tool recorded for it, if any.
    """

    start: int
    end: int
    label: str
    text: str | None = None


def parse_spans(annotations: object) -> list[CharacterSpan]:
    """Validates the spans of one text.

    Args:
        annotations: A list of spans, or spaCy's `{"entities": spans}`. A span is `(start, end, label)`, a `Span`, or a
            dict with the keys of doccano, Label Studio, Prodigy or spaCy.

    Returns:
        The spans. One with several labels is repeated for each.

    Raises:
        InputError: A span lacks integer offsets or a label.

    Examples:
        >>> parse_spans([{"start_offset": 0, "end_offset": 3, "label": "PER"}])
        [CharacterSpan(start=0, end=3, label='PER', text=None)]
    """
    if isinstance(annotations, Mapping) and "entities" in annotations:
        annotations = annotations["entities"]
    if isinstance(annotations, str | Mapping) or not isinstance(annotations, Iterable):
        raise InputError(f"a raw text needs a list of spans such as (0, 3, 'PER'), got {annotations!r:.80}")
    return [span for annotation in annotations for span in _parse_span(annotation)]


def _parse_span(annotation: object) -> list[CharacterSpan]:
    fields: Mapping[str, object] = {}
    if isinstance(annotation, Mapping):
        fields = annotation
    elif hasattr(annotation, "_asdict"):
        fields = annotation._asdict()
    elif isinstance(annotation, list | tuple) and len(annotation) == 3:
        fields = dict(zip(("start", "end", "label"), annotation, strict=True))
    start = fields.get("start", fields.get("start_offset"))
    end = fields.get("end", fields.get("end_offset"))
    label = next((fields[key] for key in ("label_name", "label", "labels", "type") if key in fields), None)
    labels = label if isinstance(label, list) else [label]
    has_labels = bool(labels) and all(isinstance(label, str | int) and label != "" for label in labels)
    if not (isinstance(start, numbers.Integral) and isinstance(end, numbers.Integral) and has_labels):
        raise InputError(f"a span needs an integer start and end, and a label, got {annotation!r:.120}")
    recorded_text = fields.get("text")
    text = recorded_text if isinstance(recorded_text, str) else None
    return [CharacterSpan(int(start), int(end), str(label), text) for label in labels]


class SpanAligner:
    """Labels the tokens of texts, and counts the spans that BIO labels cannot represent exactly.

    Attributes:
        counts: The number of spans so far for each kind of adjustment, such as `"misaligned_spans"`.
    """

    def __init__(self) -> None:
        self.counts = collections.Counter[str]()
        self._examples_by_adjustment: dict[str, list[str]] = collections.defaultdict(list)

    def label_tokens(
        self, text: str, token_offsets: TokenOffsets, spans: Sequence[CharacterSpan], **location: Unpack[Location]
    ) -> list[str]:
        """Converts the spans of one text. White space at the edges of a span is ignored.

        Args:
            text: The raw text.
            token_offsets: The start and the exclusive end of each token.
            spans: Its spans, in any order.
            **location: Where the text is, for the warning.

        Returns:
            One BIO label per token.

        Raises:
            InputError: A span is outside the text, or its offsets do not select its recorded text.

        Examples:
            >>> SpanAligner().label_tokens("Ada Lee sings", [(0, 3), (4, 7), (8, 13)], [CharacterSpan(0, 7, "PER")])
            ['B-PER', 'I-PER', 'O']
        """
        converted_spans = _convert_to_code_points(text, token_offsets, spans)
        for span, converted_span in zip(spans, converted_spans, strict=True):
            if span != converted_span:
                self._record_adjustment("converted_spans", text, converted_span, location)

        token_starts = [start for start, _ in token_offsets]
        token_ends = [end for _, end in token_offsets]
        labels = ["O"] * len(token_offsets)
        unique_spans = dict.fromkeys(span._replace(text=None) for span in converted_spans)
        for span in sorted(unique_spans, key=lambda span: (span.start - span.end, span.start)):
            first = bisect.bisect_right(token_ends, span.start)
            last = bisect.bisect_left(token_starts, span.end)
            if first >= last or span.start == span.end:
                self._record_adjustment("empty_spans", text, span, location)
            elif set(labels[first:last]) != {"O"}:
                self._record_adjustment("overlapping_spans", text, span, location)
            else:
                labels[first:last] = [f"B-{span.label}", *[f"I-{span.label}"] * (last - first - 1)]
                if token_starts[first] < span.start or token_ends[last - 1] > span.end:
                    self._record_adjustment("misaligned_spans", text, span, location)
        return labels

    def warn_about_adjustments(self, **location: Unpack[Location]) -> None:
        """Issues one `DataWarning` for each kind of adjustment, with its count and its first spans.

        Args:
            **location: The file or the data set of the texts.
        """
        for adjustment, examples in self._examples_by_adjustment.items():
            description = f"{self.counts[adjustment]:,} span(s) {_DESCRIPTION_BY_ADJUSTMENT[adjustment]}"
            ellipsis = "; ..." if self.counts[adjustment] > len(examples) else ""
            warn(InputError(f"{description}: {'; '.join(examples)}{ellipsis}", **location), DataWarning)

    def _record_adjustment(self, adjustment: str, text: str, span: CharacterSpan, location: Location) -> None:
        self.counts[adjustment] += 1
        if self.counts[adjustment] <= _MAX_LISTED_SPANS:
            example = f"{format_location(**location)}, {span.label} {text[span.start : span.end]!r:.60}"
            self._examples_by_adjustment[adjustment].append(f"{example} at {span.start}-{span.end}")


def _convert_to_code_points(
    text: str, token_offsets: TokenOffsets, spans: Sequence[CharacterSpan]
) -> list[CharacterSpan]:
    """Returns the spans with Python's offsets. A tool in a browser may have counted UTF-16 units, or CRLF as one.

    Another unit is chosen only if Python's does not fit every span and that unit does. A span fits if it selects its
    recorded text or, without one, if it starts and ends at token boundaries.
    """
    token_starts = {start for start, _ in token_offsets}
    token_ends = {end for _, end in token_offsets}

    def fits_text(span: CharacterSpan) -> bool:
        if span.text is None:
            return span.start in token_starts and span.end in token_ends
        return 0 <= span.start <= span.end <= len(text) and _has_recorded_text(text, span)

    def fits_without_white_space(span: CharacterSpan) -> bool:
        selected_text = text[span.start : span.end]
        start = span.end - len(selected_text.lstrip())
        end = span.start + len(selected_text.rstrip())
        return span.text is None and span.end <= len(text) and start in token_starts and end in token_ends

    if not all(fits_text(span) or fits_without_white_space(span) for span in spans):
        for index_by_offset in _iterate_offset_maps(text):
            converted_spans = [
                span._replace(start=index_by_offset.get(span.start, -1), end=index_by_offset.get(span.end, -1))
                for span in spans
            ]
            if all(map(fits_text, converted_spans)):
                return converted_spans
    for span in spans:
        if not 0 <= span.start <= span.end <= len(text):
            raise InputError(f"the span {span.start}-{span.end} is not within the text's {len(text):,} characters")
        if not _has_recorded_text(text, span):
            selected_text = text[span.start : span.end]
            raise InputError(f"the span {span.start}-{span.end} selects {selected_text!r:.60}, not {span.text!r:.60}")
    return list(spans)


def _has_recorded_text(text: str, span: CharacterSpan) -> bool:
    """Compares without white space, which tools trim or escape. True if no text was recorded."""
    if span.text is None:
        return True
    selected_words, recorded_words = (
        value.replace("\\n", " ").replace("\\r", " ").split() for value in (text[span.start : span.end], span.text)
    )
    return selected_words == recorded_words


def _iterate_offset_maps(text: str) -> Iterator[dict[int, int]]:
    """Yields the index in `text` of each offset: for UTF-16 units, for CRLF as one character, and for both."""
    for counts_utf16, joins_crlf in ((True, False), (False, True), (True, True)):
        if (counts_utf16 and max(text, default="") <= _LAST_BMP_CHARACTER) or (joins_crlf and "\r\n" not in text):
            continue
        index_by_offset: dict[int, int] = {}
        offset = 0
        for index, character in enumerate(text):
            index_by_offset.setdefault(offset, index)
            if not (joins_crlf and text.startswith("\r\n", index)):
                offset += 2 if counts_utf16 and character > _LAST_BMP_CHARACTER else 1
        yield index_by_offset | {offset: len(text)}
