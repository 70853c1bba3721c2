"""Prints results as text or JSON on standard output, and messages on standard error. It does not import JAX."""

import json
import re
import sys
from collections.abc import Mapping, Sequence

from dscrf_jax import io

# Characters that some readers treat as line ends, and lone surrogates, which UTF-8 cannot encode.
_UNSAFE_JSON_CHARACTER_PATTERN = re.compile("[\x85\u2028\u2029\ud800-\udfff]")
_TABLE_COLUMN_WIDTH = 11


def print_message(message: str) -> None:
    """Prints a progress message or a note on standard error."""
    print(message, file=sys.stderr, flush=True)


def print_results(results: Mapping[str, object], as_json: bool) -> None:
    """Prints one JSON object, or else one result per line. In text, a dict of dicts is printed as a table."""
    if as_json:
        print(json.dumps(results))
        return
    name_width = max(map(len, results)) + 2
    for result_name, value in results.items():
        if isinstance(value, dict):
            _print_table(value)
        else:
            print(f"{result_name:{name_width}}{_format_value(value)}")


def format_json_line(record: Mapping[str, object]) -> str:
    """Returns one line of JSON, in which non-ASCII characters are escaped only if they are unsafe."""
    text = json.dumps(record, ensure_ascii=False)
    return _UNSAFE_JSON_CHARACTER_PATTERN.sub(lambda match: _escape_character(match[0]), text)


def format_cell(text: str) -> str:
    """Returns a cell of tab-separated output. Text with a tab or a line break becomes a JSON string."""
    has_line_break = text.splitlines() not in ([], [text])
    return quote_value(text) if "\t" in text or has_line_break else text


def quote_value(value: object) -> str:
    """Returns a value as JSON, with every character escaped that a terminal would interpret or hide."""
    text = json.dumps(value, ensure_ascii=False)
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else _escape_character(character) for character in text)


def describe_manifest(path: str, entries: Sequence[io.ManifestEntry], label_column: str | None) -> str:
    """Returns a message with the columns that were read from a manifest, and the numbers of rows and speakers."""
    speakers = {entry.speaker for entry in entries} - {None}
    column_names = ["path"]
    if label_column:
        column_names.append(label_column)
    if speakers:
        column_names.append("speaker")
    speaker_summary = f"{len(speakers):,} speaker(s)" if speakers else "no speakers"
    file_name = io.get_source_name(path)
    return f"read {file_name} (columns {', '.join(column_names)}): {len(entries):,} recordings, {speaker_summary}"


def _escape_character(character: str) -> str:
    return json.dumps(character)[1:-1]


def _print_table(rows_by_name: Mapping[str, Mapping[str, object]]) -> None:
    row_names = [quote_value(name)[1:-1] for name in rows_by_name]
    name_width = max(map(len, row_names), default=0)
    column_names = next(iter(rows_by_name.values()), ())
    print("\n" + " " * name_width + "".join(f"{name:>{_TABLE_COLUMN_WIDTH}}" for name in column_names))
    for row_name, row in zip(row_names, rows_by_name.values(), strict=True):
        formatted_cells = "".join(f"{_format_value(value):>{_TABLE_COLUMN_WIDTH}}" for value in row.values())
        print(f"{row_name:{name_width}}{formatted_cells}")


def _format_value(value: object) -> str:
    return f"{value:.2f}" if isinstance(value, float) else str(value)
