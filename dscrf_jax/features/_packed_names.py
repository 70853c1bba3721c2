"""Attribute names and their hash table as arrays, which a portable model maps from its file without parsing them."""

from collections.abc import Sequence
from typing import overload

import numpy as np

from dscrf_jax.batching import segment_offsets
from dscrf_jax.features._hash_index import HashIndex
from dscrf_jax.serialization import Arrays


class PackedNames(Sequence[str]):
    """A read-only list of names, each decoded when it is accessed.

    Args:
        arrays: The result of `pack`, whose keys are part of the saved format.

    Attributes:
        hash_index: The table from a name to its index.
    """

    def __init__(self, arrays: Arrays) -> None:
        self._text = arrays["text"]
        self._offsets = arrays["offsets"]
        self.hash_index = HashIndex(arrays["keys"], arrays["multipliers"], arrays["slots"])

    @staticmethod
    def pack(names: Sequence[str]) -> Arrays:
        """Returns the names as concatenated UTF-8 with offsets, and the arrays of their hash table."""
        encoded_names = [name.encode(errors="surrogatepass") for name in names]
        hash_index = HashIndex.from_names(names)
        return {
            "text": np.frombuffer(b"".join(encoded_names), np.uint8),
            "offsets": segment_offsets(list(map(len, encoded_names))),
            "keys": hash_index.keys,
            "multipliers": hash_index.multipliers,
            "slots": hash_index.slots,
        }

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return list(map(self.__getitem__, range(len(self))[index]))
        index = range(len(self))[index]
        return self._text[self._offsets[index] : self._offsets[index + 1]].tobytes().decode(errors="surrogatepass")
