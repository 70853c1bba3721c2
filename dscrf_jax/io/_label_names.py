"""Reads the names of integer labels, and applies them."""

import json
from collections.abc import Sequence
from pathlib import Path

from dscrf_jax.errors import InputError
from dscrf_jax.io._csv import split_line
from dscrf_jax.io._reader import Label
from dscrf_jax.io._text import read_lines
from dscrf_jax.serialization import PathLike

_MAX_INDEX_DIGITS = 9


def read_label_names(source: PathLike | Sequence[str], encoding: str = "utf-8") -> list[str]:
    """Reads the name of each integer label.

    Args:
        source: The names in order, as a list or separated by commas. Or a file with one name per line, or with JSON: a
            list of names, an object from name to integer or the reverse, or a model configuration with `id2label`.
        encoding: The text encoding of the file.

    Returns:
        The names of the labels 0, 1, and so on.

    Raises:
        InputError: The file is unreadable, or does not give one distinct name to each integer from 0.
    """
    names: object = source
    if isinstance(source, str) and "," in source and not Path(source[:255]).is_file():
        names = split_line(source, ",")
    elif not isinstance(source, Sequence) or isinstance(source, str):
        names = _parse_names("\n".join(read_lines(source, encoding, split_at_cr=True)))
    is_valid = isinstance(names, Sequence) and all(isinstance(name, str) and name for name in names)
    if not is_valid or not isinstance(names, Sequence) or len(set(names)) < max(2, len(names)):
        raise InputError(f"--label_names must give one distinct name to each integer from 0, got {names!r:.120}")
    return list(names)


def _parse_names(text: str) -> object:
    """Returns a list of names, or whatever else the text holds."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return [line.strip() for line in text.splitlines() if line.strip()]
    if isinstance(value, dict):
        value = value.get("id2label", value.get("names", value))
    if not isinstance(value, dict):
        return value
    has_name_keys = all(isinstance(index, int) for index in value.values())
    name_by_index = {str(index): name for name, index in value.items()} if has_name_keys else value
    return [name_by_index.get(str(index)) for index in range(len(value))]


def replace_label_indices(label: Label, label_names: Sequence[str]) -> Label:
    """Returns the name of an integer or of a string of digits, and any other label unchanged.

    Raises:
        InputError: The integer has no name.
    """
    if isinstance(label, list):
        return [replace_label_indices(candidate, label_names) for candidate in label]
    if isinstance(label, str) and label.isdecimal() and len(label) <= _MAX_INDEX_DIGITS:
        label = int(label)
    if not isinstance(label, int):
        return label
    if not 0 <= label < len(label_names):
        raise InputError(f"the label {label} has no name: --label_names has those of 0 to {len(label_names) - 1}")
    return label_names[label]
