"""Looks up attribute names without building them: the polynomial hash of a name follows from the hashes of its parts.

Hashes have 64 bits. With a million attributes, the probability that a name collides with another is about 1e-13.
A portable model stores its `HashIndex`, so the hash function and the lookup are part of the saved format.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dscrf_jax._array_types import Int, UInt64
from dscrf_jax.batching import segment_offsets, segment_positions
from dscrf_jax.errors import ModelError

_POLYNOMIAL_HASH_BASE = 0x9E3779B97F4A7C15
_MIXING_MULTIPLIER = 0xD6E8FEB86659FD93
_HASH_BITS = 64
_HASH_MASK = 2**_HASH_BITS - 1
_MAX_ROUNDS = 10_000
_NAMES_PER_BATCH = 4096  # Hashing needs several words of temporary memory per character.


class StringHashes(NamedTuple):
    """The polynomial hashes of strings, modulo `2**64`.

    Attributes:
        values: For each string, `sum((ord(string[i]) + 1) * base**i)`.
        powers: For each string, `base**len(string)`.
    """

    values: UInt64[np.ndarray, " strings"]
    powers: UInt64[np.ndarray, " strings"]

    def concatenate(self, suffixes: "StringHashes") -> "StringHashes":
        """Returns the hashes of each string followed by its suffix. The two operands are broadcast."""
        return StringHashes(self.values + self.powers * suffixes.values, self.powers * suffixes.powers)

    def concatenate_pairs(self, suffixes: "StringHashes") -> "StringHashes":
        """Returns the hashes of each string followed by each suffix, with the suffix varying fastest."""
        values = self.values[:, None] + self.powers[:, None] * suffixes.values
        return StringHashes(values.ravel(), np.outer(self.powers, suffixes.powers).ravel())

    def take(self, indices: Int[np.ndarray, " selected"]) -> "StringHashes":
        """Returns the hashes of the strings with these indices."""
        return StringHashes(self.values.take(indices), self.powers.take(indices))


def hash_strings(strings: Sequence[str]) -> StringHashes:
    """Returns the polynomial hash of each string."""
    lengths = np.fromiter(map(len, strings), np.int64, len(strings))
    code_points = np.frombuffer("".join(strings).encode("utf-32-le", "surrogatepass"), np.uint32)
    base_powers = np.cumprod(np.append(np.uint64(1), np.full(lengths.max(initial=0), _POLYNOMIAL_HASH_BASE, np.uint64)))
    prefix_sums = np.append(np.uint64(0), np.cumsum(base_powers[segment_positions(lengths)] * (code_points + 1)))
    return StringHashes(np.diff(prefix_sums[segment_offsets(lengths)]), base_powers[lengths])


def hash_string(string: str) -> tuple[int, int]:
    """Returns the value and the power that `hash_strings` gives one string, and is faster for a short one."""
    base_powers, power_sum = _list_base_powers(len(string))
    value = sum(map(operator.mul, map(ord, string), base_powers), power_sum)
    return value & _HASH_MASK, base_powers[-1]


@functools.lru_cache(maxsize=256)
def _list_base_powers(max_exponent: int) -> tuple[list[int], int]:
    """Returns the powers of the base from the exponent 0 on, and the sum of all but the last."""
    base_powers = [pow(_POLYNOMIAL_HASH_BASE, exponent, 2**_HASH_BITS) for exponent in range(max_exponent + 1)]
    return base_powers, sum(base_powers[:-1])


class HashIndex:
    """A vectorized perfect hash table from names to their indices, so a lookup needs no loop.

    A name's key is its mixed hash. The top bits of the key select a bucket, and the top bits of the key times that
    bucket's multiplier select a slot, which no other name has.

    Attributes:
        keys: The key of each name, followed by an unused one for the index -1.
        multipliers: The multiplier of each bucket.
        slots: The index of the name in each slot, or -1.
    """

    def __init__(
        self,
        keys: UInt64[np.ndarray, " keys"],
        multipliers: UInt64[np.ndarray, " buckets"],
        slots: Int[np.ndarray, " slots"],
    ) -> None:
        self.keys = keys
        self.multipliers = multipliers
        self.slots = slots
        self._bucket_shift = _get_index_shift(len(multipliers))
        self._slot_shift = _get_index_shift(len(slots))
        # NumPy is faster with an array operand than with a scalar one.
        self._operands = [
            np.array(operand, np.uint64) for operand in (_MIXING_MULTIPLIER, self._bucket_shift, self._slot_shift)
        ]

    @classmethod
    def from_names(cls, names: Sequence[str]) -> "HashIndex":
        """Builds the table in rounds: each remaining bucket tries a multiplier, and keeps it if nothing collides."""
        batch_starts = range(0, len(names) + 1, _NAMES_PER_BATCH)
        batch_hashes = [hash_strings(names[start : start + _NAMES_PER_BATCH]).values for start in batch_starts]
        keys = np.concatenate(batch_hashes) * _MIXING_MULTIPLIER
        multipliers = np.zeros(2 ** max(1, len(names).bit_length()), np.uint64)
        slots = np.full(2 * len(multipliers), -1, np.int32)
        slot_claims = np.empty(len(slots), np.uint64)
        # Every multiplier maps the key 0, which the empty string has, to slot 0.
        slots[0] = np.flatnonzero(keys == 0).max(initial=-1)
        pending_indices = np.flatnonzero(keys)
        multiplier = 1
        for _ in range(_MAX_ROUNDS):
            multiplier = multiplier * _POLYNOMIAL_HASH_BASE & _HASH_MASK
            pending_keys = keys[pending_indices]
            bucket_indices = (pending_keys >> _get_index_shift(len(multipliers))).view(np.int64)
            slot_indices = (pending_keys * multiplier >> _get_index_shift(len(slots))).view(np.int64)
            slot_claims[slot_indices] = pending_keys
            is_colliding = (slots[slot_indices] >= 0) | (slot_claims[slot_indices] != pending_keys)
            multipliers[bucket_indices] = multiplier
            multipliers[bucket_indices[is_colliding]] = 0
            is_assigned = multipliers[bucket_indices] != 0
            slots[slot_indices[is_assigned]] = pending_indices[is_assigned]
            pending_indices = pending_indices[~is_assigned]
            if not len(pending_indices):
                return cls(np.append(keys, np.uint64(0)), multipliers, slots)
        raise ModelError(
            f"cannot index the attribute {names[pending_indices[0]]!r}: its hash collides in all {_MAX_ROUNDS} rounds"
        )

    def look_up(self, hash_values: UInt64[np.ndarray, "*strings"]) -> Int[np.ndarray, "*strings"]:
        """Returns the index of each hashed string among the names, or -1."""
        mixing_multiplier, bucket_shift, slot_shift = self._operands
        keys = hash_values * mixing_multiplier
        slot_indices = self.multipliers.take((keys >> bucket_shift).view(np.int64))
        slot_indices *= keys
        slot_indices >>= slot_shift
        name_indices = self.slots.take(slot_indices.view(np.int64))
        np.putmask(name_indices, self.keys.take(name_indices) != keys, -1)
        return name_indices

    def find_name(self, name: str) -> int:
        """Returns the index of one name, or -1."""
        key = hash_string(name)[0] * _MIXING_MULTIPLIER & _HASH_MASK
        multiplier = self.multipliers.item(key >> self._bucket_shift)
        name_index = self.slots.item((key * multiplier & _HASH_MASK) >> self._slot_shift)
        return name_index if self.keys.item(name_index) == key else -1


def _get_index_shift(table_size: int) -> int:
    """Returns the right shift that maps a key to an index of a table whose size is a power of two."""
    return _HASH_BITS - (table_size - 1).bit_length()
