"""An append-only list of pytrees on disk, for corpora larger than memory."""

import array
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dscrf_jax.errors import InputError

if TYPE_CHECKING:
    from jaxtyping import PyTree

_ALIGNMENT_BYTES = 64  # With this alignment, a CPU device uses a mapped array without copying it.


class _LeafLayout(NamedTuple):
    byte_offset: int  # From the start of the item.
    shape: tuple[int, ...]
    dtype: np.dtype


class Spool:
    """A list of pytrees of arrays in a temporary file. An item is memory-mapped while it is in use.

    It supports `len`, indexing and iteration. The file has no name, so a killed process leaves nothing behind. Each
    item's layout follows its arrays in the file, so an item takes only 16 bytes of memory.

    Args:
        folder: The directory of the file. None means the system's temporary directory.

    Raises:
        InputError: The file cannot be created.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.directory = os.fspath(tempfile.gettempdir() if folder is None else folder)
        try:
            self._file = tempfile.TemporaryFile(dir=self.directory)  # noqa: SIM115
        except OSError as error:
            raise self._create_write_error(error) from None
        weakref.finalize(self, self._file.close)
        self._byte_offsets = array.array("q", [0])  # Where each item's arrays start, and then its layout.

    def append(self, item: "PyTree") -> None:
        """Writes an item to the end of the file.

        Args:
            item: A pytree of arrays.

        Raises:
            InputError: The write fails, for example because the disk is full.
        """
        import jax

        leaves, tree_structure = jax.tree.flatten(item)
        item_offset = self._file.seek(self._byte_offsets[-1])
        leaf_layouts = []
        try:
            for leaf in map(np.asarray, leaves):
                leaf_layouts.append(_LeafLayout(self._file.tell() - item_offset, leaf.shape, leaf.dtype))
                self._write_aligned(leaf.tobytes())
            layout_offset = self._file.tell()
            self._write_aligned(pickle.dumps((tree_structure, leaf_layouts)))
            self._file.flush()
        except OSError as error:
            raise self._create_write_error(error) from None
        self._byte_offsets.extend((layout_offset, self._file.tell()))

    def __len__(self) -> int:
        return len(self._byte_offsets) // 2

    def __getitem__(self, index: int) -> "PyTree":
        first_offset_index = 2 * range(len(self))[index]
        item_offset, layout_offset, end_offset = self._byte_offsets[first_offset_index : first_offset_index + 3]
        mapped_bytes = np.memmap(self._file, np.uint8, "r", item_offset, end_offset - item_offset)
        tree_structure, leaf_layouts = pickle.loads(mapped_bytes[layout_offset - item_offset :].data)
        leaves = (np.ndarray(leaf.shape, leaf.dtype, mapped_bytes, leaf.byte_offset) for leaf in leaf_layouts)
        return tree_structure.unflatten(leaves)

    def __iter__(self) -> Iterator["PyTree"]:
        return map(self.__getitem__, range(len(self)))

    def map_items(self, function: Callable[["PyTree"], "PyTree"]) -> "Spool":
        """Creates a lazy view of the items.

        Args:
            function: Applied to an item each time that it is read.

        Returns:
            A read-only spool of the function's outputs.
        """
        return _MappedSpool(self, function)

    def _write_aligned(self, data: bytes) -> None:
        self._file.write(data)
        self._file.write(bytes(-len(data) % _ALIGNMENT_BYTES))

    def _create_write_error(self, error: OSError) -> InputError:
        return InputError(
            f"cannot write the encoded corpus to {self.directory}: {error.strerror}; choose another scratch directory"
        )


class _MappedSpool(Spool):
    def __init__(self, source_spool: Spool, function: Callable[["PyTree"], "PyTree"]) -> None:
        self.directory = source_spool.directory
        self._source_spool = source_spool
        self._function = function

    def __len__(self) -> int:
        return len(self._source_spool)

    def __getitem__(self, index: int) -> "PyTree":
        return self._function(self._source_spool[index])
