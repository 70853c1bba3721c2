"""An encoded corpus on disk, in chunks that may be partitioned among the processes of a job."""

import dataclasses
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool, PyTree

from dscrf_jax import batching
from dscrf_jax.batching import devices
from dscrf_jax.features import Frames, Overflow
from dscrf_jax.labels.constraints import AllowedTransitions
from dscrf_jax.model import Inputs
from dscrf_jax.serialization import PathLike
from dscrf_jax.training._corpus import Corpus
from dscrf_jax.training._stream_consistency import share_input_errors

type ChunkFunction[Output] = Callable[[int, Corpus], Output]
"""A function of a chunk's index in the whole corpus, and of the chunk."""

# All shards have the same row length, and so one compiled shape, except those with a sequence longer than this.
_MAX_SHARED_ROW_LENGTH = 255


class _ChunkSummary(NamedTuple):
    token_count: int
    max_length: int


@dataclasses.dataclass(frozen=True)
class SpooledCorpus:
    """A corpus of which only one chunk is in memory at a time.

    With a `mesh`, each process stores at least one chunk, and all processes must call the same methods in the same
    order. For the same chunks, their results do not depend on the number of processes.

    Attributes:
        prototype: A corpus without sequences, with the pipeline, the states and the constraints of all chunks.
        local_chunks: The arrays of this process's chunks.
        local_indices: The index of each of those in the whole corpus.
        token_counts: The size of every process's chunks, by index in ascending order.
        max_length: The length of the longest sequence of any process.
        mesh: The devices of the processes that share the chunks, or None if this process has all of them.
    """

    prototype: Corpus
    local_chunks: batching.Spool
    local_indices: list[int]
    token_counts: dict[int, int]
    max_length: int
    mesh: Mesh | None

    @classmethod
    def from_chunks(
        cls, chunks: Iterable[tuple[int, Corpus]], directory: PathLike | None, mesh: Mesh | None
    ) -> "SpooledCorpus":
        """Writes this process's chunks to disk. A transition is allowed if any chunk allows it."""
        summaries = {}
        allowed_transitions = None
        with share_input_errors(mesh):
            local_chunks = batching.Spool(directory)
            for chunk_index, chunk in chunks:
                local_chunks.append((flatten_frames(chunk.frames), chunk.labels))
                summaries[chunk_index] = _ChunkSummary(len(chunk.labels), int(chunk.frames.lengths.max()))
                allowed_transitions = _unite_transitions(allowed_transitions, chunk.allowed)
        for other_transitions in devices.exchange_values(allowed_transitions, mesh):
            allowed_transitions = _unite_transitions(allowed_transitions, other_transitions)
        prototype = chunk.select_sequences(np.zeros(len(chunk.frames.lengths), bool))
        all_summaries = _merge_by_chunk_index(summaries, mesh)
        return cls(
            prototype=dataclasses.replace(prototype, allowed=allowed_transitions),
            local_chunks=local_chunks,
            local_indices=list(summaries),
            token_counts={index: summary.token_count for index, summary in all_summaries.items()},
            max_length=max(summary.max_length for summary in all_summaries.values()),
            mesh=mesh,
        )

    @property
    def token_count(self) -> int:
        """The number of tokens of all processes."""
        return sum(self.token_counts.values())

    def iterate_local_chunks(self, chunk_indices: Container[int] | None = None) -> Iterator[tuple[int, Corpus]]:
        """Yields the index and the memory-mapped data of each chunk of this process, or only of `chunk_indices`."""
        for position, chunk_index in enumerate(self.local_indices):
            if chunk_indices is None or chunk_index in chunk_indices:
                yield chunk_index, self._restore_chunk(self.local_chunks[position])

    def map_chunks(self, transform: ChunkFunction[Corpus]) -> "SpooledCorpus":
        """Writes a transformed copy. Each transformed chunk must have a token."""
        chunks = ((index, transform(index, chunk)) for index, chunk in self.iterate_local_chunks())
        return self.from_chunks(chunks, self.local_chunks.directory, self.mesh)

    def collect_values[Value](
        self, compute_value: ChunkFunction[Value], chunk_indices: Container[int] | None = None
    ) -> dict[int, Value]:
        """Computes a picklable value for each chunk of every process, and returns them in order of chunk index."""
        local_values = {index: compute_value(index, chunk) for index, chunk in self.iterate_local_chunks(chunk_indices)}
        return _merge_by_chunk_index(local_values, self.mesh)

    def gather_sequences(
        self, select: ChunkFunction[Corpus] = lambda _, chunk: chunk, chunk_indices: Container[int] | None = None
    ) -> Corpus:
        """Loads the sequences that `select` returns for each chunk, in every process. By default it loads all."""

        def select_arrays(chunk_index: int, chunk: Corpus) -> tuple[Frames, np.ndarray]:
            selection = select(chunk_index, chunk)
            return selection.frames, selection.labels

        frames, labels = zip(*self.collect_values(select_arrays, chunk_indices).values(), strict=True)
        return dataclasses.replace(self.prototype, frames=concatenate_frames(frames), labels=np.concatenate(labels))

    def pack_shards(self) -> batching.Spool:
        """Returns a lazy view of this process's chunks as the shards `(inputs, labels)` that `streamed` takes."""
        row_length = min(self.max_length, _MAX_SHARED_ROW_LENGTH)

        def pack_chunk(arrays: PyTree) -> tuple[Inputs, np.ndarray]:
            chunk = self._restore_chunk(arrays)
            use_tight_packing = bool(chunk.frames.lengths.max() <= _MAX_SHARED_ROW_LENGTH)
            lanes = batching.pack(chunk.frames.lengths, use_tight_packing, row_length)
            return Inputs.packed(chunk.frames, lanes), lanes.gather(chunk.labels)

        return self.local_chunks.map_items(pack_chunk)

    def _restore_chunk(self, arrays: PyTree) -> Corpus:
        frame_fields, labels = arrays
        return dataclasses.replace(self.prototype, frames=Frames(**frame_fields), labels=labels)


def flatten_frames(frames: Frames) -> dict[str, PyTree]:
    """Returns the fields of `frames` as a pytree, which `Frames(**fields)` restores."""
    return frames.arrays() | {"lengths": frames.lengths, "overflow": frames.overflow}


def _merge_by_chunk_index[Value](local_values: Mapping[int, Value], mesh: Mesh | None) -> dict[int, Value]:
    values = {index: value for part in devices.exchange_values(local_values, mesh) for index, value in part.items()}
    return {index: values[index] for index in sorted(values)}


def _unite_transitions(
    first: AllowedTransitions | None, second: AllowedTransitions | None
) -> Bool[np.ndarray, "_ _"] | None:
    return second if first is None or second is None else first | second


def concatenate_frames(parts: Sequence[Frames]) -> Frames:
    """Joins frames that may differ in their numbers of slots, and in whether they have values and weights."""
    frame_offsets = batching.segment_offsets([part.lengths.sum() for part in parts])
    arrays_by_part = [part.arrays() for part in parts]
    joined_arrays = {}
    for field_name in {name for arrays in arrays_by_part for name in arrays}:
        array_by_part = {
            index: arrays[field_name] for index, arrays in enumerate(arrays_by_part) if field_name in arrays
        }
        shape_source = "ids" if field_name == "values" else field_name
        frame_shape = max(arrays[shape_source].shape[1:] for arrays in arrays_by_part if shape_source in arrays)
        default_value = -1 if field_name.endswith("ids") else 1
        dtype = np.result_type(*{array.dtype for array in array_by_part.values()})
        joined_array = np.full((frame_offsets[-1], *frame_shape), default_value, dtype)
        for index, array in array_by_part.items():
            joined_array[frame_offsets[index] :][tuple(map(slice, array.shape))] = array
        joined_arrays[field_name] = joined_array
    overflows = [
        part.overflow._replace(frames=part.overflow.frames + frame_offset)
        for part, frame_offset in zip(parts, frame_offsets, strict=False)
        if part.overflow is not None
    ]
    overflow = Overflow._make(map(np.concatenate, zip(*overflows, strict=True))) if overflows else None
    return Frames(np.concatenate([part.lengths for part in parts]), overflow=overflow, **joined_arrays)
