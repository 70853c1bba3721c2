"""Vocabularies: counting attribute names, pruning rare ones, and mapping names to indices."""

import collections
import functools
import itertools
import zlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dscrf_jax._array_types import Int
from dscrf_jax.features._frames import Frames
from dscrf_jax.features._hash_index import HashIndex, hash_strings
from dscrf_jax.features._packed_names import PackedNames


class NamedFrames(NamedTuple):
    """Frames whose ids index their own lists of names, before they are mapped to a model's vocabulary.

    Attributes:
        frames: The frames.
        names_by_field: For each of the fields `"ids"` and `"move_ids"` that is in use, the name of each index. A name
            can occur more than once.
    """

    frames: Frames
    names_by_field: dict[str, list[str]]


class Vocabulary:
    """The attribute names of a model, with indexes that are built on first use.

    Attributes:
        names_by_field: For the fields `"ids"` and `"move_ids"` of `Frames`, the name of each index.
        hash_bits: If not 0, `names_by_field` holds hashes of this many bits instead of the original names.
    """

    def __init__(self, names_by_field: Mapping[str, list[str]], hash_bits: int = 0) -> None:
        self.names_by_field = names_by_field
        self.hash_bits = hash_bits

    @functools.cached_property
    def _name_index_by_field(self) -> dict[str, dict[str, int]]:
        """For each field, a dict from a name to its index."""
        return {field: dict(zip(names, itertools.count())) for field, names in self.names_by_field.items()}

    @functools.cached_property
    def hash_index_by_field(self) -> dict[str, HashIndex]:
        """For each field, a table from the polynomial hash of a name to its index."""
        return {
            field: names.hash_index if isinstance(names, PackedNames) else HashIndex.from_names(names)
            for field, names in self.names_by_field.items()
        }

    def find_attribute_ids(self, stored_names: list[str], field: str = "ids") -> Int[np.ndarray, " names"]:
        """Returns the index of each name, or -1. With `hash_bits`, the names must already be hashed."""
        if isinstance(self.names_by_field[field], PackedNames):
            return self.hash_index_by_field[field].look_up(hash_strings(stored_names).values)
        attribute_ids = map(self._name_index_by_field[field].get, stored_names, itertools.repeat(-1))
        return np.fromiter(attribute_ids, np.int32, len(stored_names))

    def find_attribute_id(self, stored_name: str) -> int:
        """Returns what `find_attribute_ids` gives for one name of the field `"ids"`."""
        if isinstance(self.names_by_field["ids"], PackedNames):
            return self.hash_index_by_field["ids"].find_name(stored_name)
        return self._name_index_by_field["ids"].get(stored_name, -1)

    def encode(self, named_frames: NamedFrames) -> Frames:
        """Returns the frames with this vocabulary's indices. An unknown attribute gets the index -1."""
        frames = named_frames.frames
        for field, names in named_frames.names_by_field.items():
            frames = frames.renumbered(self.find_attribute_ids(_hash_names(names, self.hash_bits), field), field)
        return frames


def fit_vocabulary(named_frames: NamedFrames, min_freq: float, hash_bits: int = 0) -> NamedFrames:
    """Selects the attributes that occur at least `min_freq` times.

    Args:
        named_frames: Training frames.
        min_freq: The minimum number of occurrences, after equal names and equal hashes are merged.
        hash_bits: If not 0, each name is first replaced by a hash of this many bits.

    Returns:
        The distinct names in order of decreasing frequency, and the frames with indices into them.
    """
    frames = named_frames.frames
    frequent_names_by_field = {}
    for field, names in named_frames.names_by_field.items():
        distinct_names, distinct_indices = intern(_hash_names(names, hash_bits))
        occurrence_counts = occurrences(frames.collect_ids(field), len(names))
        distinct_counts = np.bincount(distinct_indices, occurrence_counts, len(distinct_names))
        frequent_names_by_field[field], new_indices = frequent(distinct_names, distinct_counts, min_freq)
        frames = frames.renumbered(new_indices[distinct_indices], field)
    return NamedFrames(frames, frequent_names_by_field)


def _hash_names(names: list[str], hash_bits: int) -> list[str]:
    """Replaces each name by `#N`, where `N` is the low `hash_bits` bits of its CRC-32. With 0 bits it does nothing."""
    if not hash_bits:
        return names
    hash_mask = 2**hash_bits - 1
    return [f"#{zlib.crc32(name.encode(errors='surrogatepass')) & hash_mask}" for name in names]


def intern[Item: Hashable](items: Iterable[Item]) -> tuple[list[Item], Int[np.ndarray, " items"]]:
    """Factorizes items: numbers the distinct ones in order of first appearance.

    Args:
        items: Hashable items.

    Returns:
        The distinct items, and the `(items,)` index of each item among them.
    """
    index_by_item: dict[Item, int] = collections.defaultdict(itertools.count().__next__)
    item_indices = np.fromiter(map(index_by_item.__getitem__, items), np.int32)
    return list(index_by_item), item_indices


def known_as(items: Iterable[Hashable], known: Iterable[Hashable]) -> Int[np.ndarray, " items"]:
    """Looks up items in a vocabulary.

    Args:
        items: The items to look up.
        known: The vocabulary.

    Returns:
        `(items,)` the index of each item in `known`, or -1 if it is absent.
    """
    index_by_item = {item: index for index, item in enumerate(known)}
    return np.fromiter(map(index_by_item.get, items, itertools.repeat(-1)), np.int64)


def occurrences(ids: Int[np.ndarray, "..."], count: int) -> Int[np.ndarray, " count"]:
    """Counts the occurrences of each attribute.

    Args:
        ids: Attribute indices of any shape. The index -1 marks an empty slot, and is not counted.
        count: The number of attributes.

    Returns:
        `(count,)` how often each index occurs in `ids`.

    Examples:
        >>> occurrences(np.array([[0, 2], [2, -1]]), 4).tolist()
        [1, 0, 2, 0]
    """
    return np.bincount(ids.ravel("K") + 1, minlength=count + 1)[1:]


def frequent[Item: Hashable](
    items: Sequence[Item], counts: np.ndarray, min_freq: float
) -> tuple[list[Item], Int[np.ndarray, " items"]]:
    """Selects the frequent items.

    Args:
        items: Distinct items.
        counts: `(items,)` the number of occurrences of each.
        min_freq: The minimum count. An item that never occurs is always dropped.

    Returns:
        The selected items in order of decreasing count, and the `(items,)` index of each item among them, or -1.

    Examples:
        >>> selected, indices = frequent(["a", "b", "c"], np.array([2, 1, 5]), 2)
        >>> selected, indices.tolist()
        (['c', 'a'], [1, -1, 0])
    """
    selected_count = np.count_nonzero(counts >= max(1, min_freq))
    selected_indices = np.argsort(-counts, kind="stable")[:selected_count]
    new_indices = np.full(len(items), -1, np.int32)
    new_indices[selected_indices] = np.arange(selected_count)
    return list(map(items.__getitem__, selected_indices.tolist())), new_indices
