"""Encoders of one short sequence, for which the number of Python and NumPy calls determines the time.

Each caches a fixed-size record of bytes for every feature or word that it has seen, so a sequence becomes an array in
one join. They accept only plain, valid input. For any other they return None, and `Pipeline.encode` then converts it or
reports the error.
"""

import abc
import functools
import itertools
import struct
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from dscrf_jax.columns import ColumnLayout
from dscrf_jax.features._dicts import name_attribute
from dscrf_jax.features._expansion import list_boundary_tokens
from dscrf_jax.features._frames import MAX_ABSOLUTE_VALUE, Frames
from dscrf_jax.features._hash_index import HashIndex, hash_string, hash_strings
from dscrf_jax.features._sequences import RawSequence
from dscrf_jax.features._template import Macro, Template
from dscrf_jax.features._views import VIEWS
from dscrf_jax.features._vocabulary import Vocabulary
from dscrf_jax.unicode import normalize_nfc

_MAX_TOKENS = 256
_MAX_CACHE_ENTRIES = 2**17
_MAX_CACHED_CHARACTERS = 200
_MAX_SLOTS = 512  # Wider tokens need `Frames.overflow`.
_SLOT_STRUCT = struct.Struct("=qd")  # An attribute's index and its value.
_HASH_STRUCT = struct.Struct("=QQ")  # The two fields of `StringHashes`.


class _RecordCache(dict[Hashable, bytes]):
    """Computes each missing record, and is emptied when it is full. A hit runs no Python code."""

    def __init__(self, compute_record: Callable[[Any], bytes]) -> None:
        self._compute_record = compute_record

    def __missing__(self, key: Hashable) -> bytes:
        if len(self) >= _MAX_CACHE_ENTRIES:
            self.clear()
        record = self[key] = self._compute_record(key)
        return record


class CachedEncoder(abc.ABC):
    """The base class of the encoders. They are thread-safe."""

    def encode(self, sequence: RawSequence) -> Frames | None:
        """Returns frames with the features that `Pipeline.encode([sequence])` gives, or None for unsupported input."""
        if type(sequence) is not list or not 0 < len(sequence) <= _MAX_TOKENS:
            return None
        try:
            return self._encode_tokens(sequence)
        except (TypeError, ValueError):
            return None

    @abc.abstractmethod
    def _encode_tokens(self, tokens: list[Any]) -> Frames:
        """Raises `TypeError` or `ValueError` for unsupported input."""


class CachedDictEncoder(CachedEncoder):
    """Encodes flat feature dicts and lists of names. An empty slot has the attribute 0 with the value 0."""

    def __init__(self, vocabulary: Vocabulary, compose_unicode: bool) -> None:
        # The caches do not refer to this object, so that reference counting frees them with the model.
        encode_item = functools.partial(_encode_item, vocabulary, compose_unicode)
        self._item_getters = itertools.repeat(_RecordCache(encode_item).__getitem__)
        self._name_getters = itertools.repeat(_RecordCache(lambda name: encode_item((name, 1))).__getitem__)

    def _encode_tokens(self, tokens: list[Any]) -> Frames:
        if type(tokens[0]) is dict:
            record_iterators = map(map, self._item_getters, map(dict.items, tokens))
        else:
            record_iterators = map(map, self._name_getters, map(list.__iter__, tokens))
        rows = list(map(b"".join, record_iterators))
        if not 0 < max(map(len, rows)) <= _MAX_SLOTS * _SLOT_STRUCT.size:
            raise ValueError("no feature is known, or a token has too many features")
        padded_rows = np.array(rows, bytes)[:, None]
        ids = padded_rows.view(np.int64)[:, ::2]
        return Frames(np.array([len(tokens)]), None, ids, padded_rows.view(np.float64)[:, 1::2])


def _encode_item(vocabulary: Vocabulary, compose_unicode: bool, item: tuple[Any, Any]) -> bytes:
    """Returns the slot of a key and its value, or no bytes if it adds nothing to the scores."""
    key, value = item
    is_string = isinstance(value, str)
    is_number = not is_string and isinstance(value, int | float) and abs(value) <= MAX_ABSOLUTE_VALUE
    if not isinstance(key, str) or not (is_string or is_number):
        raise TypeError("the key must be a string, and the value a string or a finite number")
    attribute_id = vocabulary.find_attribute_id(_prepare_string(name_attribute(key, value), compose_unicode))
    if attribute_id < 0 or value == 0:
        return b""
    return _SLOT_STRUCT.pack(attribute_id, 1 if is_string else value)


class CachedTemplateEncoder(CachedEncoder):
    """Encodes raw tokens without building attribute names: it caches the hashes of each word's views.

    The *table* of a sequence has one row per token, including the boundary tokens. A row holds the hash of the empty
    string and of every view of each column. A *part* of a name is a literal of its line followed by one table entry,
    and every line is padded to the same number of parts.
    """

    def __init__(self, template: Template, layout: ColumnLayout, hash_index: HashIndex, compose_unicode: bool) -> None:
        self._hash_index = hash_index
        self._map_columns = functools.lru_cache(maxsize=8)(layout.map_columns)
        macros = [macro for line in template.lines for macro in line.macros]
        table_macros: list[Macro | None] = []
        self._record_getters = {}
        for column in layout.feature_columns:
            macro_by_view_key = {macro.view_key: macro for macro in macros if macro.column == column}
            table_macros += [None, *macro_by_view_key.values()]
            view_names = [macro.view for macro in macro_by_view_key.values()]
            hash_views = functools.partial(_hash_views, view_names, compose_unicode)
            self._record_getters[column] = _RecordCache(hash_views).__getitem__

        padding = template.padding
        boundary_rows = [
            b"".join(
                _hash_to_record("" if macro is None else list_boundary_tokens(padding, macro.is_wapiti)[row])
                for macro in table_macros
            )
            for row in range(2 * padding)
        ]
        self._leading_rows = b"".join(boundary_rows[:padding])
        self._trailing_rows = b"".join(boundary_rows[padding:])
        self._prepare_parts(template, table_macros)

    @staticmethod
    def supports(template: Template) -> bool:
        """Returns whether the template has only state features, whose macros are views at relative rows."""
        macros = [macro for line in template.lines for macro in line.macros]
        has_plain_macros = all(macro.view in VIEWS and not macro.is_absolute for macro in macros)
        return bool(macros) and has_plain_macros and not template.move_lines

    def _prepare_parts(self, template: Template, table_macros: list[Macro | None]) -> None:
        """Hashes each part's literal, and finds the indices of its entry's value and power in the flat table."""
        entry_by_view_key = {macro.view_key: entry for entry, macro in enumerate(table_macros) if macro is not None}
        part_count = max(len(line.macros) + bool(line.literals[-1]) for line in template.lines)
        literals = np.full((part_count, len(template.lines)), "", object)
        entry_indices = np.zeros(literals.shape, np.intp)
        for slot, line in enumerate(template.lines):
            literals[: len(line.literals), slot] = line.literals[:part_count]
            for part, macro in enumerate(line.macros):
                row = template.padding + macro.row
                entry_indices[part, slot] = row * len(table_macros) + entry_by_view_key[macro.view_key]
        literal_hashes = hash_strings(literals.ravel().tolist())
        self._literal_values, self._literal_powers = (array.reshape(part_count, 1, -1) for array in literal_hashes)
        entry_indices = entry_indices[:, None] + len(table_macros) * np.arange(_MAX_TOKENS)[:, None]
        self._table_indices = np.stack([2 * entry_indices, 2 * entry_indices + 1])  # (2, parts, tokens, lines)

    def _encode_tokens(self, tokens: list[Any]) -> Frames:
        token_types = set(map(type, tokens))
        columns: list[Any]
        if token_types == {str}:
            columns = [tokens]
        elif token_types <= {list, tuple} and tokens[0]:
            columns = list(zip(*tokens, strict=True))
        else:
            raise TypeError("the tokens must be words or rows of columns")
        column_records = [
            map(self._record_getters[column], columns[index])
            for column, index in self._map_columns(len(columns)).items()
        ]
        records = itertools.chain.from_iterable(zip(*column_records, strict=True))
        table = np.frombuffer(b"".join([self._leading_rows, *records, self._trailing_rows]), np.uint64)

        # This is `StringHashes.concatenate`, in place: first within each part, then from the last part to the first.
        part_hashes = table.take(self._table_indices[:, :, : len(tokens)])
        part_hashes *= self._literal_powers
        part_values = part_hashes[0]
        part_values += self._literal_values
        name_hashes = part_values[-1]
        for part in range(len(part_values) - 2, -1, -1):
            name_hashes *= part_hashes[1, part]
            name_hashes += part_values[part]
        return Frames(np.array([len(tokens)]), None, self._hash_index.look_up(name_hashes))


def _hash_views(view_names: list[str], compose_unicode: bool, word: object) -> bytes:
    """Returns the table entries of one column of a token."""
    if not isinstance(word, str):
        raise TypeError("a token's columns must be strings")
    words = [_prepare_string(word, compose_unicode)]
    return b"".join(map(_hash_to_record, ["", *(value for name in view_names for value in VIEWS[name](words))]))


@functools.lru_cache(maxsize=2**15)
def _hash_to_record(string: str) -> bytes:
    return _HASH_STRUCT.pack(*hash_string(string))


def _prepare_string(string: str, compose_unicode: bool) -> str:
    """Normalizes a string. It rejects a long one, which bounds the memory of a cache."""
    if len(string) > _MAX_CACHED_CHARACTERS:
        raise ValueError("the string is too long to cache")
    return normalize_nfc(string) if compose_unicode and not string.isascii() else string
