"""Finds the raw text and its character spans in a JSON record of doccano, Label Studio, Prodigy or spaCy."""

from collections.abc import Sequence
from typing import NamedTuple

from dscrf_jax.errors import InputError
from dscrf_jax.io._reader import JsonObject
from dscrf_jax.labels.offsets import CharacterSpan, parse_spans

_TEXT_KEYS = ("text", "data", "content", "sentence")
_SPAN_KEYS = ("label", "labels", "entities", "ents", "spans", "annotations", "ner")
_LABEL_STUDIO_ANNOTATION_KEYS = ("annotations", "completions")
_NOT_ANNOTATED_REASON = "not annotated, or skipped by the annotator"


class AnnotatedText(NamedTuple):
    """One text of an annotation tool's export.

    Attributes:
        text: The raw text.
        spans: Its spans, or None if the record has no annotation.
        exclusion_reason: Why the spans are not gold labels, if they are not.
        has_other_annotations: Whether the record has further annotations of the text, which are not read.
        span_keys: The keys or `<Labels>` tags that have spans in this record, whether or not they are read.
        task_id: In Label Studio's JSON-MIN, which has one record per annotation, the id of the task.
    """

    text: str
    spans: list[CharacterSpan] | None
    exclusion_reason: str | None = None
    has_other_annotations: bool = False
    span_keys: Sequence[str] = ()
    task_id: object = None


def parse_annotated_text(fields: JsonObject, label_key: str | None) -> AnnotatedText | None:
    """Reads a record whose keys are in lower case.

    Args:
        fields: The record.
        label_key: The key of the spans or, in Label Studio's full export, the name of their `<Labels>` tag.

    Returns:
        The text and its spans, or None if the record has no raw text.

    Raises:
        InputError: A span is malformed, or the key of the text is ambiguous.
    """
    text = next((fields[key] for key in _TEXT_KEYS if isinstance(fields.get(key), str)), None)
    has_task_annotations = any(key in fields for key in _LABEL_STUDIO_ANNOTATION_KEYS)
    if isinstance(fields.get("data"), dict) and (text is None or has_task_annotations):
        return _parse_label_studio_task(fields, label_key)
    if text is None:
        return None
    if "annotation_id" in fields:
        return _parse_label_studio_min_record(fields, text, label_key)
    span_lists = [fields[key] for key in ([label_key] if label_key else _SPAN_KEYS) if _is_span_list(fields.get(key))]
    spans = parse_spans(next(filter(None, span_lists), [])) if span_lists else None
    if fields.get("answer") in ("reject", "ignore"):
        return AnnotatedText(text, spans, "rejected or ignored by the annotator")
    if spans is None and fields.get("answer") == "accept":  # Prodigy omits the key if a text has no span.
        spans = []
    span_keys = [key for key in _SPAN_KEYS if fields.get(key) and _is_span_list(fields[key])]
    return AnnotatedText(text, spans, span_keys=span_keys)


def _parse_label_studio_min_record(fields: JsonObject, text: str, label_key: str | None) -> AnnotatedText:
    """JSON-MIN has one key per `<Labels>` tag that has spans, and a null `annotation_id` for an unannotated task."""
    span_keys = [
        key
        for key, value in fields.items()
        if _is_span_list(value) and (key in (label_key, *_SPAN_KEYS) or any(map(_has_label_list, value))) and value
    ]
    if fields["annotation_id"] is None and not span_keys:
        return AnnotatedText(text, None, _NOT_ANNOTATED_REASON)
    spans = [span for key in span_keys if label_key in (None, key) for span in parse_spans(fields[key])]
    return AnnotatedText(text, spans, span_keys=span_keys, task_id=fields.get("id"))


def _has_label_list(value: object) -> bool:
    return isinstance(value, dict) and any(key.endswith("labels") for key in value)


def _is_span_list(value: object) -> bool:
    """A list of strings is not one: it holds the classes of the whole text."""
    return isinstance(value, list) and all(isinstance(item, list | dict) for item in value)


def _parse_label_studio_task(fields: JsonObject, label_key: str | None) -> AnnotatedText:
    """Reads the annotation that is marked as ground truth, or else the last that was not cancelled."""
    texts_by_key = {key.lower(): value for key, value in fields["data"].items() if isinstance(value, str)}
    if "text" not in texts_by_key and len(texts_by_key) != 1:
        raise InputError(f'"data" needs the key "text", or exactly one string, but it has {list(texts_by_key)!r:.120}')
    text = texts_by_key["text"] if "text" in texts_by_key else next(iter(texts_by_key.values()))
    all_annotations: object = next((fields[key] for key in _LABEL_STUDIO_ANNOTATION_KEYS if key in fields), [])
    annotations = [annotation for annotation in _get_objects(all_annotations) if not annotation.get("was_cancelled")]
    if not annotations:
        return AnnotatedText(text, None, _NOT_ANNOTATED_REASON)
    annotation = next((annotation for annotation in annotations if annotation.get("ground_truth")), annotations[-1])
    tagged_values = [
        (str(result.get("from_name")).lower(), result.get("value"))
        for result in _get_objects(annotation.get("result", []))
        if str(result.get("type")).endswith("labels")
    ]
    spans = parse_spans([value for tag_name, value in tagged_values if label_key in (None, tag_name)])
    span_keys = [tag_name for tag_name, _ in tagged_values]
    return AnnotatedText(text, spans, has_other_annotations=len(annotations) > 1, span_keys=span_keys)


def _get_objects(value: object) -> list[JsonObject]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise InputError(f"expected a list of objects, as Label Studio exports, got {value!r:.80}")
    return value
