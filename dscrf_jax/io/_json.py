"""The reader of JSON Lines and of JSON arrays, whose records hold tokens and tags, or raw text and character spans."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator

from dscrf_jax.errors import DataWarning, InputError, warn
from dscrf_jax.io._annotations import AnnotatedText, parse_annotated_text
from dscrf_jax.io._reader import GOLD_COPY_COLUMN, PREDICTION_COLUMN, JsonObject, Label, Reader, Sentence, Token
from dscrf_jax.labels.offsets import SpanAligner

_JSON_START_PATTERN = re.compile(r'[\[{]+"')
_ARRAY_START_PATTERN = re.compile(r"\[[\[{]")
_ARRAY_SEPARATOR_PATTERN = re.compile(r"\s*([\[\],]?)\s*")
_JSON_DETECTION_LINES = 20
_MAX_JSON_DEPTH = 32
_TOKEN_KEYS = ("tokens", "words")
_LABEL_KEYS = ("tags", "labels", "ner_tags", "ner", "label", "tag")


class JsonReader(Reader):
    """Reads one record per line, or one array of records. `Sentence.record` keeps all keys.

    A token is a word, a list of columns or a feature dict. A record with raw text is split by `tokenizer`.

    Attributes:
        span_aligner: Counts the character spans that do not fit the tokens.
    """

    @property
    def is_partitionable(self) -> bool:
        """Whether the file has one sentence per line, and is not one array."""
        return not self._is_array

    def _can_end_block(self, line: str) -> bool:
        return True

    def _parse_sentences(self) -> Iterator[Sentence]:
        yield from self._parse_array() if self._is_array else self._parse_lines()
        if self._malformed_lines.is_fatal:
            return
        self.span_aligner.warn_about_adjustments(file=self.name)
        if line_numbers := self._multiply_annotated_lines:
            cause = f"{len(line_numbers):,} task(s) have several annotations; the ground truth or else the last is read"
            warn(self._make_error(line_numbers[0], cause), DataWarning)
        if self.label_key and self._span_keys and not self._has_spans:
            cause = (
                f"no text has a span under {self.label_key!r}, so every gold label is O; the spans are under "
                f"{sorted(self._span_keys)!r:.120}. Select one with --label_column"
            )
            warn(InputError(cause, file=self.name), DataWarning)

    @classmethod
    def matches_format(cls, head_lines: list[str]) -> bool:
        """Returns whether the file is JSON of any shape, so that other JSON is rejected and not read as columns."""
        compact_text = _remove_white_space(head_lines)
        return bool(_JSON_START_PATTERN.match(compact_text)) and ('":' in compact_text or '",' in compact_text)

    def _infer_layout(self, head_lines: list[str]) -> None:
        self.span_aligner = SpanAligner()
        self._multiply_annotated_lines: list[int] = []
        self._span_keys: set[str] = set()
        self._has_spans = False
        self._previous_task: tuple[object, str] | None = None
        self._is_array = bool(_ARRAY_START_PATTERN.match(_remove_white_space(head_lines)))
        if self._is_array:
            self._array_items = list(self._split_array("\n".join(line for _, line in self._numbered_lines)))
        values = (value for _, value in self._array_items) if self._is_array else _decode_valid_lines(head_lines)
        self.width = next(_iterate_token_widths(values), 1)

    def _split_array(self, text: str) -> Iterator[tuple[int, object]]:
        """Yields the line number and the value of each item of a JSON array."""
        decoder = json.JSONDecoder()
        line_number = 1
        item_start = item_end = 0
        expected_separators = ("[",)
        try:
            while (separator := _ARRAY_SEPARATOR_PATTERN.match(text, item_end)) and separator[1] in expected_separators:
                line_number += text.count("\n", item_start, separator.end())
                item_start = separator.end()
                value, item_end = decoder.raw_decode(text, item_start)
                yield line_number, value
                expected_separators = (",",)
            if text[item_end:].strip() != "]":
                raise json.JSONDecodeError("expected a comma, or a bracket that ends the file", text, item_end)
        except (ValueError, RecursionError) as error:
            raise self._make_error(getattr(error, "lineno", line_number), f"not JSON: {error}") from None

    def _parse_array(self) -> Iterator[Sentence]:
        for item_number, (line_number, value) in enumerate(self._array_items, 1):
            try:
                yield self._parse_value(value, line_number, item_number)
            except InputError as error:
                self._malformed_lines.record(line_number, f"item {item_number}: {error.cause}", item_number)

    def _parse_lines(self) -> Iterator[Sentence]:
        for line_number, line in self._numbered_lines:
            sentence = Sentence(line_number)
            try:
                if line.strip():
                    sentence = self._parse_value(_decode_line(line), line_number, may_be_deep=_may_be_deep(line))
            except InputError as error:
                self._malformed_lines.record(line_number, error.cause)
            sentence.lines = [line]
            yield sentence

    def _parse_value(
        self, value: object, line_number: int, item_number: int | None = None, may_be_deep: bool = True
    ) -> Sentence:
        if may_be_deep and _is_nested_too_deeply(value):
            raise InputError(f"the JSON is nested deeper than the limit of {_MAX_JSON_DEPTH} levels")
        record = _convert_to_record(value)
        fields = _lowercase_keys(record)
        label_key = self.label_key and self.label_key.lower()
        sentence = Sentence(line_number, record=record)
        if not _has_tokens(fields) and (annotated_text := parse_annotated_text(fields, label_key)):
            self._tokenize_text(sentence, annotated_text, item_number)
        else:
            sentence.tokens = _parse_tokens(fields)
            label_keys: tuple[str, ...] = (label_key,) if label_key else _LABEL_KEYS
            if PREDICTION_COLUMN in fields:
                label_keys = (GOLD_COPY_COLUMN, *label_keys)
            sentence.labels = _parse_labels(fields, label_keys, len(sentence.tokens))
        for token in sentence.tokens:
            if _get_token_width(token) != self.width:
                raise InputError(f"the token {token!r:.80} does not have the same form as the first token of the file")
        return sentence

    def _tokenize_text(self, sentence: Sentence, annotated_text: AnnotatedText, item_number: int | None) -> None:
        text, spans, exclusion_reason, has_other_annotations, span_keys, task_id = annotated_text
        # The annotations of a task are adjacent, newest first. Copies of a text would leak between folds.
        if task_id is not None and (task_id, text) == self._previous_task:
            exclusion_reason = "earlier annotations of the preceding task"
        self._previous_task = (task_id, text)
        token_offsets = self.tokenizer(text)
        sentence.text = text
        sentence.tokens = [[text[start:end]] for start, end in token_offsets]
        sentence.exclusion_reason = exclusion_reason
        if has_other_annotations:
            self._multiply_annotated_lines.append(sentence.first_line)
        if spans is None or exclusion_reason:
            return
        self._span_keys.update(span_keys)
        self._has_spans |= bool(spans)
        # An array is often a single line, so there the number of the item locates a span.
        line_number = sentence.first_line if item_number is None else None
        sentence.labels = self.span_aligner.label_tokens(
            text, token_offsets, spans, line=line_number, sequence_index=item_number, unit="item"
        )


def find_conflicting_label_keys(record: JsonObject) -> tuple[str, str] | None:
    """Returns the key that is read as the labels and another label key, if only the other holds span labels."""
    fields = _lowercase_keys(record)
    label_keys = [key for key in _LABEL_KEYS if isinstance(fields.get(key), list)]
    if len(label_keys) < 2 or GOLD_COPY_COLUMN in fields:
        return None
    selected_key = label_keys[0]
    span_keys = [key for key in label_keys if any(str(label).startswith(("B-", "I-")) for label in fields[key])]
    if span_keys and selected_key not in span_keys and all(isinstance(label, str) for label in fields[selected_key]):
        return selected_key, span_keys[0]
    return None


def _remove_white_space(head_lines: list[str]) -> str:
    return "".join("".join(line[:100_000] for line in head_lines[:_JSON_DETECTION_LINES]).split())


def _decode_line(line: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not JSON; each line must be one complete object: {error}") from None


def _decode_valid_lines(lines: Iterable[str]) -> Iterator[object]:
    for line in lines:
        with contextlib.suppress(InputError):  # The error recurs in parsing.
            yield _decode_line(line)


def _iterate_token_widths(values: Iterable[object]) -> Iterator[int]:
    """Yields the width of the first token of each valid record that has one."""
    for value in values:
        fields = _lowercase_keys(_convert_to_record(value))
        with contextlib.suppress(InputError):
            yield from map(_get_token_width, _parse_tokens(fields)[:1] if _has_tokens(fields) else [])


def _convert_to_record(value: object) -> JsonObject:
    """spaCy's pair `[text, {"entities": ...}]` becomes an object. Other JSON gives an empty one."""
    match value:
        case dict():
            return value
        case [str() as text, dict() as annotations]:
            return {"text": text, **annotations}
    return {}


def _has_tokens(fields: JsonObject) -> bool:
    """Prodigy's and spaCy's tokens with offsets do not count: their text is split again, as new text will be."""
    match _get_first_value(fields, _TOKEN_KEYS):
        case None | [] | [{"start": int(), "end": int()}, *_] if "text" in fields:
            return "tags" in fields and any(key in fields for key in _TOKEN_KEYS)
        case None:
            return False
    return True


def _parse_tokens(fields: JsonObject) -> list[Token]:
    raw_tokens = _get_first_value(fields, _TOKEN_KEYS)
    if raw_tokens is None and isinstance(fields.get(PREDICTION_COLUMN), list):
        raw_tokens = [""] * len(fields[PREDICTION_COLUMN])  # `dscrf tag --json` writes no tokens for frames.
    if not isinstance(raw_tokens, list):
        raise InputError(
            'expected one object per line, such as {"tokens": ["Ada"], "tags": ["B-PER"]} or '
            '{"text": "Ada", "label": [[0, 3, "PER"]]}'
        )
    tokens = [[raw_token] if isinstance(raw_token, str) else raw_token for raw_token in raw_tokens]
    for token in tokens:
        is_row = isinstance(token, list) and len(token) > 0 and all(type(cell) is str for cell in token)
        if not is_row and not isinstance(token, dict):
            raise InputError(f"a token must be a string, a list of strings or an object, got {token!r:.80}")
    return tokens


def _parse_labels(fields: JsonObject, label_keys: tuple[str, ...], token_count: int) -> list[Label] | None:
    # Under a singular key, a value that is not a list is the class of the whole sentence.
    usable_keys = tuple(key for key in label_keys if key not in ("label", "tag") or isinstance(fields.get(key), list))
    labels = _get_first_value(fields, usable_keys)
    if labels is None:
        return None
    if not isinstance(labels, list) or len(labels) != token_count or not all(map(_is_valid_label, labels)):
        raise InputError(f"{token_count} tokens need as many tags, which are strings or integers, got {labels!r:.80}")
    return labels


def _lowercase_keys(record: JsonObject) -> JsonObject:
    return {key.lower(): value for key, value in record.items()}


def _get_first_value(fields: JsonObject, keys: tuple[str, ...]) -> object:
    """Returns the value of the first of `keys` that is present, or None."""
    return next((fields[key] for key in keys if key in fields), None)


def _may_be_deep(line: str) -> bool:
    return line.count("{") + line.count("[") > _MAX_JSON_DEPTH


def _is_nested_too_deeply(json_value: object) -> bool:
    containers = [json_value] if isinstance(json_value, dict | list) else []
    for _ in range(_MAX_JSON_DEPTH):
        child_lists = (container.values() if isinstance(container, dict) else container for container in containers)
        containers = [child for children in child_lists for child in children if isinstance(child, dict | list)]
    return bool(containers)


def _get_token_width(token: Token) -> int:
    return 0 if isinstance(token, dict) else len(token)


def _is_valid_label(label: object) -> bool:
    """A label is a string or an integer. A partial label is null or a list of candidates."""
    candidate_labels = label if isinstance(label, list) else [label]
    return label is None or all(type(candidate) in (str, int) for candidate in candidate_labels)
