"""Encodes a corpus that does not fit in memory: it is read once, in chunks, and kept on disk as arrays.

The first pass writes each chunk with its own attribute names and labels, and counts them. The second pass, over those
files, applies the final vocabulary. With several processes, each encodes and stores only its own chunks.
"""

import dataclasses
import itertools
import pickle
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int, PyTree

from dscrf_jax import batching, limits, progress
from dscrf_jax.batching import devices
from dscrf_jax.errors import InputError
from dscrf_jax.features import VOCABULARY_FIELDS, Features, Frames, Pipeline, intern
from dscrf_jax.labels import constraints as label_constraints
from dscrf_jax.labels import encoding
from dscrf_jax.labels import spans as span_labels
from dscrf_jax.labels.encoding import PartialLabel
from dscrf_jax.serialization import PathLike
from dscrf_jax.training._corpus import Corpus
from dscrf_jax.training._corpus_encoder import CorpusEncoder, ExtractedFeatures, RawSequence
from dscrf_jax.training._layer_fit.heap import release_free_memory
from dscrf_jax.training._spooled_corpus import SpooledCorpus, flatten_frames
from dscrf_jax.training._stream_consistency import ExampleDigest, check_same_settings, share_input_errors
from dscrf_jax.training._stream_vocabulary import ItemCounter, PipelineBuilder

type StreamExample = tuple[RawSequence, Sequence[PartialLabel]] | tuple[RawSequence, Sequence[PartialLabel], float]

TOKENS_PER_CHUNK = 150_000

# The size of a bounded vocabulary. A model's table has a weight for each attribute and state, and a label has up to
# two states.
_MAX_ATTRIBUTES = 500_000
_MAX_ATTRIBUTE_LABEL_PAIRS = 2**23


class _ChunkHeader(NamedTuple):
    """What a chunk's arrays refer to after the first pass.

    Attributes:
        chunk_index: Its index among the chunks of all processes.
        first_sequence_index: The index of its first sequence in this process's `examples`.
        names_by_field: The attribute names, for each field of `Frames` that holds ids.
        labels: The distinct labels. A set of candidates counts as one label.
    """

    chunk_index: int
    first_sequence_index: int
    names_by_field: dict[str, list[str]]
    labels: list[Hashable]


def spool_corpus(
    encoder: CorpusEncoder,
    examples: Iterable[StreamExample],
    scratch: PathLike | None,
    mesh: Mesh | None = None,
    is_partitioned: bool = False,
    max_unbounded_tokens: int | None = None,
) -> SpooledCorpus:
    """Encodes a stream of examples into chunks on disk.

    Args:
        encoder: The tagger's encoding settings.
        examples: Pairs `(sequence, labels)`, or triples that add a weight. They are iterated once.
        scratch: The directory for the temporary files. None is the system's default.
        mesh: The devices of the job. If they belong to several processes, those share the chunks.
        is_partitioned: Whether each process has its own part of the corpus in `examples`, instead of all of it.
        max_unbounded_tokens: A longer stream keeps only a bounded number of frequent attributes. None keeps all.

    Returns:
        The encoded corpus.

    Raises:
        InputError: The stream is empty, too long or invalid, `scratch` cannot be written, or the processes have
            different settings or examples. Every process raises it.
    """
    mesh = mesh if devices.get_process_count(mesh) > 1 else None
    item_limit = None if max_unbounded_tokens is None else _MAX_ATTRIBUTES
    check_same_settings(encoder, mesh)
    chunks = _split_into_chunks(examples)
    example_digest = ExampleDigest()
    if mesh is not None and not is_partitioned:
        chunks = example_digest.hash_chunks(chunks)
    features, chunks = _resolve_features(encoder, chunks, mesh)
    with share_input_errors(mesh):
        chunk_store = _ChunkStore(PipelineBuilder(encoder.previous_pipeline, item_limit), scratch, mesh)
        chunk_store.add_chunks(_encode_chunks(encoder, features, chunks, mesh, is_partitioned))
    example_digest.check_same_in_all_processes(mesh)
    chunk_store.check_has_training_data()
    chunk_store.merge_counts()
    chunk_store.replicate_small_corpus()

    distinct_labels = chunk_store.label_counter.get_items()
    label_counts = chunk_store.label_counter.get_counts()
    _check_token_count(label_counts.sum())
    classes = encoding.collect_classes([*distinct_labels, *encoder.previous_classes])
    encoding.check_spelling(classes)
    encoded_labels = encoding.encode_labels(distinct_labels, classes)
    label_weights = None
    if encoder.class_weight is not None:
        label_weights = encoding.compute_class_weights(encoder.class_weight, classes, encoded_labels, label_counts)
    is_bounded = max_unbounded_tokens is not None and label_counts.sum() > max_unbounded_tokens
    pipeline = chunk_store.finalize_pipeline(encoder.min_freq, len(classes) if is_bounded else None)

    is_automatic = label_constraints.is_automatic(encoder.constraints)
    scheme_detector = label_constraints.SchemeDetector(classes)
    allowed_transitions = None
    if not is_automatic:
        allowed_transitions = label_constraints.build_allowed_transitions(encoder.constraints, classes)

    def build_chunks() -> Iterator[tuple[int, Corpus]]:
        sequence_count = 0
        for header, frames, label_ids in chunk_store.renumber_chunks(pipeline):
            labels = encoded_labels[label_ids]
            if label_weights is not None:
                frames = dataclasses.replace(frames, frame_weights=label_weights[label_ids])
            if is_automatic:
                # Empty sequences stand for those of other processes, so that a warning has the right sequence index.
                skipped_count = max(0, header.first_sequence_index - sequence_count)
                scheme_detector.add_sequences(labels, np.pad(frames.lengths, (skipped_count, 0)))
                sequence_count += skipped_count + len(frames.lengths)
            yield header.chunk_index, Corpus(pipeline, classes, frames, labels)

    corpus = SpooledCorpus.from_chunks(build_chunks(), scratch, chunk_store.mesh)
    release_free_memory()
    if is_automatic:
        choices = list(devices.exchange_values(scheme_detector.choose_transitions(), mesh))
        allowed_transitions = None if any(choice is None for choice in choices) else choices[0]
    return dataclasses.replace(corpus, prototype=dataclasses.replace(corpus.prototype, allowed=allowed_transitions))


class _ChunkStore:
    """The state of the first pass.

    Attributes:
        label_counter: The labels of all chunks.
        mesh: The devices of the processes that have the other chunks, or None if this process has all of them.
    """

    def __init__(self, pipeline_builder: PipelineBuilder, scratch: PathLike | None, mesh: Mesh | None) -> None:
        self.label_counter = ItemCounter()
        self.mesh = mesh
        self._pipeline_builder = pipeline_builder
        self._chunks = batching.Spool(scratch)
        self._has_positive_weight = False

    def add_chunks(self, chunks: Iterable[tuple[int, int, ExtractedFeatures]]) -> None:
        """Counts the attributes and the labels of the results of `_encode_chunks`, and writes them to disk."""
        for chunk_index, first_sequence_index, (pipeline, frames, raw_labels) in chunks:
            frames = self._pipeline_builder.add_chunk(pipeline, frames)
            self._has_positive_weight |= frames.weights is None or bool(frames.weights.any())
            hashable_labels = map(encoding.to_hashable, raw_labels) if encoding.is_partial(raw_labels) else raw_labels
            labels, label_ids = intern(hashable_labels)
            self.label_counter.add_items(labels, np.bincount(label_ids))
            names_by_field = {id_field: getattr(pipeline, name) for id_field, name in VOCABULARY_FIELDS.items()}
            header = _ChunkHeader(chunk_index, first_sequence_index, names_by_field, labels)
            self._chunks.append((np.frombuffer(pickle.dumps(header), np.uint8), flatten_frames(frames), label_ids))

    def check_has_training_data(self) -> None:
        """Raises `InputError` unless some process has an example with a positive weight."""
        if not sum(devices.exchange_values(len(self._chunks), self.mesh)):
            raise InputError("there is nothing to train on: the stream is empty. An iterator can be read only once")
        if not sum(devices.exchange_values(self._has_positive_weight, self.mesh)):
            raise InputError("every example has the weight 0")

    def merge_counts(self) -> None:
        """Adds the label counts, the attribute counts and the pipelines of the other processes."""
        self.label_counter.merge_processes(self.mesh)
        self._pipeline_builder.merge_processes(self.mesh)

    def finalize_pipeline(self, min_freq: float, class_count: int | None) -> Pipeline:
        """Returns the pipeline, with a vocabulary that is bounded for `class_count` labels, and frees the counters."""
        max_attributes = max_move_attributes = None
        if class_count is not None:
            max_attributes = min(_MAX_ATTRIBUTES, _MAX_ATTRIBUTE_LABEL_PAIRS // class_count)
            max_move_attributes = max(1, max_attributes // (2 * class_count))
        pipeline = self._pipeline_builder.build_pipeline(min_freq, max_attributes, max_move_attributes)
        # The retained names are scattered over the counters' memory, which only a compact copy lets Python release.
        pickled_pipeline = pickle.dumps(pipeline)
        del pipeline, self._pipeline_builder
        return pickle.loads(pickled_pipeline)

    def renumber_chunks(self, pipeline: Pipeline) -> Iterator[tuple[_ChunkHeader, Frames, Int[np.ndarray, " frames"]]]:
        """Yields each chunk with the attribute ids of `pipeline`, and with the label ids of `label_counter`."""
        id_by_label = dict(zip(self.label_counter.get_items(), itertools.count()))
        id_by_name_by_field = {
            id_field: dict(zip(getattr(pipeline, vocabulary_name), itertools.count()))
            for id_field, vocabulary_name in VOCABULARY_FIELDS.items()
        }
        for pickled_header, frame_fields, label_ids in self._chunks:
            header = pickle.loads(pickled_header.data)
            frames = Frames(**frame_fields)
            for id_field, names in header.names_by_field.items():
                new_ids = map(id_by_name_by_field[id_field].get, names, itertools.repeat(-1))
                frames = frames.renumbered(np.fromiter(new_ids, np.int32, len(names)), id_field)
            new_label_ids = np.array([id_by_label[label] for label in header.labels], np.int32)
            yield header, pipeline.fitting(frames), new_label_ids[label_ids]

    def replicate_small_corpus(self) -> None:
        """Copies all chunks to every process, if the corpus is too small to give each process one."""
        chunk_counts = list(devices.exchange_values(len(self._chunks), self.mesh))
        if all(chunk_counts):
            return
        all_chunks = batching.Spool(self._chunks.directory)
        for source_index, chunk_count in enumerate(chunk_counts):
            is_source = source_index == devices.get_process_index(self.mesh)
            for position in range(chunk_count):
                chunk: PyTree = self._chunks[position] if is_source else None
                all_chunks.append(devices.broadcast_value(chunk, self.mesh, source_index))
        self._chunks = all_chunks
        self.mesh = None


def _resolve_features(
    encoder: CorpusEncoder, chunks: Iterator[list[StreamExample]], mesh: Mesh | None
) -> tuple[Features, Iterator[list[StreamExample]]]:
    """Returns the features that the first chunk of process 0 selects for all chunks, and all of `chunks`."""
    features = encoder.features
    with share_input_errors(mesh):
        first_chunks = list(itertools.islice(chunks, 1))
        if first_chunks and devices.get_process_index(mesh) == 0:
            features = encoder.resolve_features([example[0] for example in first_chunks[0]])
    # Unlike the list, an exhausted iterator does not keep the first chunk in memory.
    return devices.broadcast_value(features, mesh), itertools.chain(iter(first_chunks), chunks)


def _encode_chunks(
    encoder: CorpusEncoder,
    features: Features,
    chunks: Iterable[list[StreamExample]],
    mesh: Mesh | None,
    is_partitioned: bool,
) -> Iterator[tuple[int, int, ExtractedFeatures]]:
    """Yields the index, the first sequence index and the features of each chunk of this process.

    Sequence indices, also those of errors, count from the start of `chunks`.
    """
    process_index, process_count = devices.get_process_index(mesh), devices.get_process_count(mesh)
    chunk_indices = itertools.count(process_index, process_count) if is_partitioned else itertools.count()
    sequence_count = 0
    token_count = 0
    column_count = None
    with progress.create_bar("reading", "tokens") as progress_bar:
        for chunk_examples in chunks:
            chunk_index = next(chunk_indices)
            if chunk_index % process_count == process_index:
                try:
                    chunk = _encode_chunk(encoder, chunk_examples, features)
                    if column_count not in (None, chunk.pipeline.columns):
                        cause = f"tokens have {chunk.pipeline.columns} columns, and earlier ones {column_count}"
                        raise InputError(cause, sequence_index=0)
                except InputError as error:
                    if error.sequence_index is not None:
                        error.sequence_index += sequence_count
                    raise
                column_count = chunk.pipeline.columns
                yield chunk_index, sequence_count, chunk
            chunk_token_count = sum(len(example[0]) for example in chunk_examples)
            sequence_count += len(chunk_examples)
            token_count += chunk_token_count
            _check_token_count(token_count)
            progress_bar.update(chunk_token_count)


def _check_token_count(token_count: float) -> None:
    if token_count > limits.MAX_STREAMED_TOKENS:
        raise InputError(f"the stream is over the limit of {limits.MAX_STREAMED_TOKENS:,} tokens")


def _encode_chunk(encoder: CorpusEncoder, examples: list[StreamExample], features: Features) -> ExtractedFeatures:
    """Encodes one chunk. Unlike a whole corpus, it may have no known label, no span, or only zero weights."""
    X = [example[0] for example in examples]
    y = [example[1] for example in examples]
    example_weights = [example[2] if len(example) == 3 else 1 for example in examples]
    chunk = encoder.extract_features(X, y, features, min_freq=0)
    if any(label is not None for label in chunk.raw_labels):
        _check_chunk_labels(encoder, chunk.raw_labels, chunk.frames.lengths)
    if all(weight == 1 for weight in example_weights):
        return chunk
    sequence_weights = (
        encoding.validate_sample_weights(example_weights, len(X)) if any(example_weights) else np.zeros(len(X))
    )
    frames = dataclasses.replace(chunk.frames, weights=np.repeat(sequence_weights, chunk.frames.lengths))
    return chunk._replace(frames=frames)


def _check_chunk_labels(
    encoder: CorpusEncoder, raw_labels: list[PartialLabel], lengths: Int[np.ndarray, " sequences"]
) -> None:
    """Raises for invalid labels and violated constraints as soon as their chunk is read."""
    classes, labels = encoder.encode_labels(raw_labels, lengths)
    constraints = encoder.constraints
    if constraints is None or label_constraints.is_automatic(constraints):
        return
    if not isinstance(constraints, str):
        # A label that this chunk lacks may be in another one. `spool_corpus` checks the pairs against all labels.
        classes = list(dict.fromkeys(classes + label_constraints.list_named_labels(constraints)))
        labels = encoding.encode_labels(raw_labels, classes)
    elif not span_labels.are_span_labels(classes):
        return
    label_constraints.fit_allowed_transitions(constraints, classes, labels, lengths)


def _split_into_chunks(examples: Iterable[StreamExample]) -> Iterator[list[StreamExample]]:
    """Yields about `TOKENS_PER_CHUNK` tokens at a time.

    A final chunk of under a quarter of that is merged into the previous one, since it is too small for the data checks.
    """
    pending_chunk: list[StreamExample] = []
    current_chunk: list[StreamExample] = []
    token_count = 0
    for example_index, example in enumerate(examples):
        if not (isinstance(example, tuple | list) and len(example) in (2, 3) and hasattr(example[0], "__len__")):
            raise InputError(
                f"expected (sequence, labels) or (sequence, labels, weight), got {example!r:.80}",
                sequence_index=example_index,
                unit="example",
            )
        current_chunk.append(example)
        token_count += max(1, len(example[0]))
        if pending_chunk and 4 * token_count >= TOKENS_PER_CHUNK:
            yield pending_chunk
            pending_chunk = []
        if token_count >= TOKENS_PER_CHUNK:
            pending_chunk = current_chunk
            current_chunk = []
            token_count = 0
    if pending_chunk or current_chunk:
        yield pending_chunk + current_chunk
