"""Formats a tagger's errors in context: as text, as JSON, and as an HTML page. It does not import JAX."""

import collections
import html
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dscrf_jax import io, metrics
from dscrf_jax.cli._output import quote_value

_CONTEXT_TOKENS = 6
_MAX_LISTED_CONFUSIONS = 10
_PAGE_STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; margin: 1rem 0; }
th, td { padding: 0.2rem 0.8rem; text-align: start; vertical-align: top; }
.numbers td { text-align: end; font-variant-numeric: tabular-nums; }
.errors { width: 100%; }
.errors tbody { border-top: 1px solid #8886; }
.errors th { font-weight: normal; white-space: nowrap; width: 1%; opacity: 0.7; }
mark { color: inherit; background: #e6394640; padding: 0.1rem 0.25rem; border-radius: 0.25rem; }
.gold mark { background: #2a9d8f50; }
small { font-weight: bold; margin-inline-start: 0.3rem; }
summary { font-size: 1.2rem; cursor: pointer; margin-top: 1rem; }
"""


class SequenceText(NamedTuple):
    """The text of one sequence.

    Attributes:
        text: The raw text, or the words joined by spaces.
        token_offsets: The start and the exclusive end of each token in `text`.
        is_raw: Whether `text` is that of the file, so that its offsets are meaningful to the user.
    """

    text: str
    token_offsets: Sequence[tuple[int, int]]
    is_raw: bool


class _Excerpt(NamedTuple):
    """A part of an error's context. `label` is that of the span that it is, or None."""

    text: str
    label: str | None = None


class ErrorReport:
    """The errors of a tagger on one file.

    Args:
        errors: The result of `metrics.find_errors`.
        has_span_labels: Whether the labels are span labels, which decides the kinds of error.
        sentences: The lines of each sequence, or an empty list if the file has no lines.
        get_text: Returns the text of the sequence with an index, or None if it has no words.
    """

    def __init__(
        self,
        errors: Sequence[metrics.TaggingError],
        has_span_labels: bool,
        sentences: Sequence[io.Sentence],
        get_text: Callable[[int], SequenceText | None],
    ) -> None:
        self._sentences = sentences
        self._text_by_index = {index: get_text(index) for index in {error.sequence_index for error in errors}}
        kinds = [kind for kind in metrics.ERROR_KINDS if (kind != "label") == has_span_labels]
        self._errors_by_kind = {kind: [error for error in errors if error.kind == kind] for kind in kinds}

    def to_json(self) -> dict[str, object]:
        """Returns `error_counts` by kind, and `errors` with one record each."""
        return {
            "error_counts": {kind: len(errors) for kind, errors in self._errors_by_kind.items()},
            "errors": [self._describe_error(error) for errors in self._errors_by_kind.values() for error in errors],
        }

    def format_lines(self) -> Iterator[str]:
        """Yields a heading for each kind, and three lines for each error."""
        for kind, errors in self._errors_by_kind.items():
            yield from ["", f"{kind}: {len(errors):,} ({metrics.ERROR_KINDS[kind]})"]
            for error in errors:
                yield f"  {self._format_location(error)}"
                for side, excerpts in self._split_contexts(error).items():
                    yield f"    {side:<11}{_escape_unprintable(_format_brackets(excerpts))}"

    def format_page(self, title: str, scores: Mapping[str, Any]) -> Iterator[str]:
        """Yields the lines of a page that has no script and loads nothing. `scores` is what the command prints."""
        yield '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">'
        yield """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        yield '<meta name="viewport" content="width=device-width">'
        yield f"<title>{_escape_html(title)}</title>\n<style>{_PAGE_STYLE}</style>\n<h1>{_escape_html(title)}</h1>"
        yield _format_table({"all": {name: value for name, value in scores.items() if not isinstance(value, dict)}})
        yield from (_format_table(table) for table in scores.values() if isinstance(table, dict))
        for kind, errors in self._errors_by_kind.items():
            yield f"<details open><summary><b>{kind}: {len(errors):,}</b> ({metrics.ERROR_KINDS[kind]})</summary>"
            confusion_counts = collections.Counter(map(_describe_confusion, errors))
            confusions = confusion_counts.most_common(_MAX_LISTED_CONFUSIONS)
            yield f"<p>{_escape_html(', '.join(f'{name} ({count:,})' for name, count in confusions))}</p>"
            yield '<table class="errors">'
            for error in errors:
                yield f'<tbody><tr><th rowspan="3">{self._format_location(error)}</th></tr>'
                for side, excerpts in self._split_contexts(error).items():
                    yield f'<tr class="{side}"><th>{side}</th><td dir="auto">{_format_marks(excerpts)}</td></tr>'
                yield "</tbody>"
            yield "</table></details>"
        yield "</html>"

    def _get_line_number(self, error: metrics.TaggingError) -> int | None:
        return self._sentences[error.sequence_index].get_line_number(error.extent[0]) if self._sentences else None

    def _format_location(self, error: metrics.TaggingError) -> str:
        line_number = self._get_line_number(error)
        sequence_location = f"sequence {error.sequence_index}"
        return sequence_location if line_number is None else f"line {line_number}, {sequence_location}"

    def _describe_error(self, error: metrics.TaggingError) -> dict[str, object]:
        sequence_text = self._text_by_index[error.sequence_index]
        return {
            "kind": error.kind,
            "sequence": error.sequence_index,
            "line": self._get_line_number(error),
            "gold": _describe_span(error.gold, sequence_text) if error.gold else None,
            "predicted": [_describe_span(span, sequence_text) for span in error.predicted],
            "context": sequence_text and "".join(text for text, _ in self._split_contexts(error)["gold"]),
        }

    def _split_contexts(self, error: metrics.TaggingError) -> dict[str, list[_Excerpt]]:
        sequence_text = self._text_by_index[error.sequence_index]
        spans_by_side = {"gold": [error.gold] if error.gold else [], "predicted": error.predicted}
        return {side: _split_context(sequence_text, error.extent, spans) for side, spans in spans_by_side.items()}


def _split_context(
    sequence_text: SequenceText | None, extent: tuple[int, int], spans: Sequence[tuple[int, int, str]]
) -> list[_Excerpt]:
    """Splits the text around `extent` at the edges of the spans. Without text, a span shows its steps."""
    if sequence_text is None:
        return [_Excerpt(f"steps {first} to {last - 1}", label) for first, last, label in spans]
    text, token_offsets, _ = sequence_text
    first_token = max(0, extent[0] - _CONTEXT_TOKENS)
    last_token = min(len(token_offsets), extent[1] + _CONTEXT_TOKENS) - 1
    excerpts = [_Excerpt("... ")] if first_token else []
    offset = token_offsets[first_token][0]
    for first, last, label in spans:
        start, end = token_offsets[first][0], token_offsets[last - 1][1]
        excerpts += [_Excerpt(text[offset:start]), _Excerpt(text[start:end], label)]
        offset = end
    ellipsis = " ..." if last_token < len(token_offsets) - 1 else ""
    return [*excerpts, _Excerpt(text[offset : token_offsets[last_token][1]] + ellipsis)]


def _describe_span(span: tuple[int, int, str], sequence_text: SequenceText | None) -> dict[str, object]:
    first, last, label = span
    record: dict[str, object] = {"label": label, "first": first, "last": last}
    if sequence_text is None:
        return record
    start, end = sequence_text.token_offsets[first][0], sequence_text.token_offsets[last - 1][1]
    character_offsets = {"start": start, "end": end} if sequence_text.is_raw else {}
    return record | character_offsets | {"text": sequence_text.text[start:end]}


def _describe_confusion(error: metrics.TaggingError) -> str:
    labels = [span[2] for span in [error.gold, *error.predicted[:1]] if span]
    return " as ".join(dict.fromkeys(labels))


def _format_brackets(excerpts: Sequence[_Excerpt]) -> str:
    return "".join(text if label is None else f"[{label} {text}]" for text, label in excerpts)


def _format_marks(excerpts: Sequence[_Excerpt]) -> str:
    return "".join(
        _escape_html(text)
        if label is None
        else f"<mark>{_escape_html(text)}<small><bdi>{_escape_html(label)}</bdi></small></mark>"
        for text, label in excerpts
    )


def _format_table(rows_by_name: Mapping[str, Mapping[str, object]]) -> str:
    column_names = next(iter(rows_by_name.values()), ())
    lines = ["<th></th>" + "".join(f"<th>{_escape_html(name)}</th>" for name in column_names)]
    for row_name, row in rows_by_name.items():
        cells = [f"{value:.2f}" if isinstance(value, float) else str(value) for value in row.values()]
        lines.append(f"<th>{_escape_html(row_name)}</th>" + "".join(f"<td>{_escape_html(cell)}</td>" for cell in cells))
    return '<table class="numbers">' + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _escape_html(text: str) -> str:
    """A lone surrogate, which JSON can hold and UTF-8 cannot, is shown as an escape."""
    return html.escape(text.encode(errors="backslashreplace").decode())


def _escape_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else quote_value(character)[1:-1] for character in text)
