"""Constant Quark Database (CQDB), the two-way map between strings and ids in a CRFsuite model file.

All integers are little-endian uint32, and all offsets are relative to the start of the chunk. A chunk consists of:

1. A header.
2. The offset and the slot count of each of 256 hash tables.
3. One record per string: its id, its size, and its bytes with a terminating NUL.
4. The hash tables, with linear probing. A slot holds a hash and the offset of a record, which is 0 if it is empty.
5. The offset of the record of each id.
"""

import collections
import struct
from collections.abc import Sequence

import numpy as np

from dscrf_jax._array_types import Int, UInt32
from dscrf_jax.batching import ceil_div, segment_offsets

_HEADER = struct.Struct("<4s5I")  # Tag, chunk size, flags, byte order mark, string count and the offset of part 5.
_RECORD_HEADER = struct.Struct("<2I")
_BYTE_ORDER_MARK = 0x62445371
_TABLE_COUNT = 256
_SLOTS_PER_STRING = 2  # The reader derives the string count from this ratio.
_SLOT_BYTES = 8
_RECORDS_OFFSET = _HEADER.size + _TABLE_COUNT * 8

# The parameters of the hash function lookup3 (Bob Jenkins, 2006), in its little-endian variant.
_HASH_SEED = 0xDEADBEEF
_HASH_BLOCK_BYTES = 12
_MIX_ROTATIONS = (4, 6, 8, 16, 19, 4)
_FINAL_ROTATIONS = (14, 11, 25, 16, 4, 14, 24)


def parse_strings(model_bytes: bytes, chunk_offset: int, string_count: int, encoding: str) -> list[str]:
    """Returns the strings of the chunk at `chunk_offset`, in the order of their ids."""
    *_, index_offset = _HEADER.unpack_from(model_bytes, chunk_offset)
    record_offsets = np.frombuffer(model_bytes, "<u4", string_count, chunk_offset + index_offset).tolist()
    string_starts = (chunk_offset + record_offset + _RECORD_HEADER.size for record_offset in record_offsets)
    return [
        model_bytes[start : model_bytes.index(b"\0", start)].decode(encoding, "surrogateescape")
        for start in string_starts
    ]


def compute_chunk_size(strings: Sequence[bytes]) -> int:
    """Returns the length of `build_chunk(strings)`."""
    overhead_per_string = _RECORD_HEADER.size + 1 + _SLOTS_PER_STRING * _SLOT_BYTES + 4
    return _RECORDS_OFFSET + sum(map(len, strings)) + len(strings) * overhead_per_string


def build_chunk(strings: Sequence[bytes]) -> bytes:
    """Returns the chunk in which each string has its index as id. The strings must be distinct and have no NUL."""
    keys = [string + b"\0" for string in strings]
    records = [_RECORD_HEADER.pack(string_id, len(key)) + key for string_id, key in enumerate(keys)]
    record_offsets = _RECORDS_OFFSET + segment_offsets(list(map(len, records)))
    hashes = _hash_keys(keys)

    slot_counts = _SLOTS_PER_STRING * np.bincount(hashes % _TABLE_COUNT, minlength=_TABLE_COUNT)
    table_offsets = record_offsets[-1] + _SLOT_BYTES * segment_offsets(slot_counts)
    table_references = np.stack([np.where(slot_counts > 0, table_offsets[:-1], 0), slot_counts], 1)
    slots = np.zeros((slot_counts.sum(), 2), "<u4")
    slots[_assign_slots(hashes, slot_counts)] = np.stack([hashes, record_offsets[:-1]], 1)

    index_offset = int(table_offsets[-1]) if keys else 0
    header = _HEADER.pack(b"CQDB", compute_chunk_size(strings), 0, _BYTE_ORDER_MARK, len(keys), index_offset)
    return b"".join(
        [
            header,
            table_references.astype("<u4").tobytes(),
            *records,
            slots.tobytes(),
            record_offsets[:-1].astype("<u4").tobytes(),
        ]
    )


def _assign_slots(hashes: UInt32[np.ndarray, " keys"], slot_counts: Int[np.ndarray, " tables"]) -> list[int]:
    """Returns the slot index of each key in the concatenated tables. The low byte of a hash selects the table."""
    table_starts = segment_offsets(slot_counts).tolist()
    table_sizes = slot_counts.tolist()
    is_occupied = bytearray(table_starts[-1])
    slot_indices = []
    for key_hash in hashes.tolist():
        probe, table_index = divmod(key_hash, _TABLE_COUNT)
        while is_occupied[slot_index := table_starts[table_index] + probe % table_sizes[table_index]]:
            probe += 1
        is_occupied[slot_index] = True
        slot_indices.append(slot_index)
    return slot_indices


def _hash_keys(keys: Sequence[bytes]) -> UInt32[np.ndarray, " keys"]:
    """Computes lookup3 of non-empty keys. Keys with the same number of blocks are hashed together."""
    indices_by_block_count = collections.defaultdict(list)
    for key_index, key in enumerate(keys):
        indices_by_block_count[ceil_div(len(key), _HASH_BLOCK_BYTES)].append(key_index)
    lengths = np.array(list(map(len, keys)), np.uint32)
    hashes = np.empty(len(keys), np.uint32)
    for block_count, key_indices in indices_by_block_count.items():
        padded_keys = b"".join(keys[index].ljust(block_count * _HASH_BLOCK_BYTES, b"\0") for index in key_indices)
        blocks = np.frombuffer(padded_keys, "<u4").reshape(len(key_indices), block_count, 3).transpose(1, 2, 0)
        hashes[key_indices] = _hash_blocks(blocks, lengths[key_indices])
    return hashes


def _hash_blocks(
    blocks: UInt32[np.ndarray, "blocks 3 keys"], lengths: UInt32[np.ndarray, " keys"]
) -> UInt32[np.ndarray, " keys"]:
    """Adds each block to a state of three words. Every step updates the next word in cyclic order."""
    state = np.tile(lengths + np.uint32(_HASH_SEED), (3, 1))
    for block in blocks[:-1]:
        state += block
        for step, rotation in enumerate(_MIX_ROTATIONS):
            word, next_word, previous_word = (state[(step + offset) % 3] for offset in range(3))
            word -= previous_word
            word ^= _rotate_left(previous_word, rotation)
            previous_word += next_word
    state += blocks[-1]
    for step, rotation in enumerate(_FINAL_ROTATIONS, 2):
        word, previous_word = state[step % 3], state[(step - 1) % 3]
        word ^= previous_word
        word -= _rotate_left(previous_word, rotation)
    return state[2]


def _rotate_left(words: UInt32[np.ndarray, " keys"], bit_count: int) -> UInt32[np.ndarray, " keys"]:
    return (words << bit_count) | (words >> (32 - bit_count))
