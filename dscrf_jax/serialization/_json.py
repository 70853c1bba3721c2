"""Converts settings and records to and from JSON values."""

import os
from collections.abc import Collection, Mapping, Set
from pathlib import Path
from typing import Any

from dscrf_jax.serialization._schema import SCHEMAS, find_tag, get_record_type

type Description = dict[str, Any]  # A JSON object.


def to_json(value: object) -> Any:
    """Converts a value to JSON. Tuples, dicts and registered records are tagged, so that their types are restored.

    A model holds no code and no local directory, so a function is saved as its name, and a path as its last component.
    """
    if (tag := find_tag(type(value))) is not None:
        return {"record": tag, "fields": _encode_fields(tag, value)}
    if callable(value):
        return getattr(value, "__name__", "a function")
    if isinstance(value, tuple):
        return {"record": "tuple", "fields": [to_json(item) for item in value]}
    if isinstance(value, Mapping):
        return {"record": "dict", "fields": [[to_json(key), to_json(item)] for key, item in value.items()]}
    if hasattr(value, "tolist"):  # A NumPy, JAX or pandas array, or a NumPy scalar.
        return to_json(value.tolist())
    if isinstance(value, os.PathLike):
        return Path(value).name
    if isinstance(value, Set):
        return to_json(sorted(value, key=repr))
    if isinstance(value, Collection) and not isinstance(value, str):
        items = list(value)
        return items if _is_string_list(items) else [to_json(item) for item in items]
    return value


def from_json(value: Any) -> Any:
    """Inverts `to_json`. Raises `KeyError` for a tag or key that this version does not know."""
    if isinstance(value, list):
        return value if _is_string_list(value) else [from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    tag, fields = value["record"], value["fields"]
    if tag == "tuple":
        return tuple(from_json(item) for item in fields)
    if tag == "dict":
        return {from_json(key): from_json(item) for key, item in fields}
    return _decode_fields(tag, fields)


def _encode_fields(tag: str, record: object) -> Description:
    """Converts the fields of a record to JSON, under the keys of its schema."""
    return {key: to_json(getattr(record, name)) for key, name in SCHEMAS[tag].map_keys_to_fields().items()}


def _decode_fields(tag: str, fields: Description) -> Any:
    """Inverts `_encode_fields`. A field whose key is absent gets its default."""
    field_names = SCHEMAS[tag].map_keys_to_fields()
    return get_record_type(tag)(**{field_names[key]: from_json(value) for key, value in fields.items()})


def _is_string_list(items: list[Any]) -> bool:
    """Checks the first item only, since a vocabulary can hold millions of strings."""
    return bool(items) and isinstance(items[0], str)
