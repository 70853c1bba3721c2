"""Passes a training file to a tagger's `fit_stream` while it is being read."""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterator

from jax.sharding import Mesh

from dscrf_jax import io
from dscrf_jax.batching import devices
from dscrf_jax.cli._data import Dataset
from dscrf_jax.estimators import TOKENS_PER_CHUNK

# An error concerns a chunk that has just been read, so only that many line numbers are needed.
_MAX_RECENT_TOKENS = 4 * TOKENS_PER_CHUNK
_DIFFERENT_DATA_MESSAGE = "the processes were given different data"


class ExampleStream:
    """An iterable of `(tokens, labels, weight)` that retains only what later checks and messages need.

    Args:
        dataset: The first chunk of the file, with the others in `remaining_chunks`.
        mesh: The devices of the job. If `dataset` is partitioned, only process 0 yields its first chunk.
        check_labels: Validates `transition_examples` once they cover the whole file: at the end of the iteration, or
            in `merge_processes` if `dataset` is partitioned.

    Raises:
        InputError: The first chunk differs between the processes.

    Attributes:
        recent_sentences: The line numbers of the latest sentences, by sequence index.
        transition_examples: The labels and the sentence of the first occurrence of each label transition, from which
            constraints can be inferred after training.
        sequence_count: The number of sequences read so far.
        token_count: The number of tokens read so far.
    """

    def __init__(self, dataset: Dataset, mesh: Mesh | None, check_labels: Callable[[Dataset], None] | None) -> None:
        self._check_labels = check_labels
        self._mesh = mesh if dataset.is_partitioned else None
        first_lines = [sentence.lines for sentence in dataset.sentences]
        devices.check_same_in_all_processes(first_lines, self._mesh, _DIFFERENT_DATA_MESSAGE)
        self.recent_sentences: dict[int, io.Sentence] = {}
        self.transition_examples = Dataset(dataset.file_name, X=[], y=[], sentences=[])
        self.sequence_count = 0
        self.token_count = 0
        self._dataset = dataset
        self._recent_lengths = collections.deque[int]()
        self._recent_token_count = 0
        self._seen_transitions: set[tuple[str, str]] = set()

    def __iter__(self) -> Iterator[tuple[object, list[Hashable], float]]:
        first_chunks = [self._dataset] if devices.is_primary_process(self._mesh) else []
        for chunk in itertools.chain(first_chunks, self._dataset.remaining_chunks):
            for tokens, labels, sentence in zip(chunk.X, chunk.y, chunk.sentences, strict=True):
                self._record_location(sentence)
                self._record_transitions(labels, sentence)
                yield tokens, labels, sentence.weight
        if self._check_labels and not self._dataset.is_partitioned:
            self._check_labels(self.transition_examples)

    def merge_processes(self) -> None:
        """After the iteration, extends the counts and the transition examples to the parts of all processes.

        Raises:
            InputError: The processes have read different files, or `check_labels` rejects the labels.
        """
        if get_line_checksum := self._dataset.get_line_checksum:
            devices.check_same_in_all_processes(get_line_checksum(), self._mesh, _DIFFERENT_DATA_MESSAGE)
        examples = self.transition_examples
        local_summary = (self.sequence_count, self.token_count, examples.y, examples.sentences)
        summaries = devices.exchange_values(local_summary, self._mesh)
        sequence_counts, token_counts, label_lists, sentence_lists = zip(*summaries, strict=True)
        self.sequence_count, self.token_count = sum(sequence_counts), sum(token_counts)
        self.transition_examples = examples._replace(
            y=list(itertools.chain(*label_lists)), sentences=list(itertools.chain(*sentence_lists))
        )
        if self._check_labels and self._dataset.is_partitioned:
            self._check_labels(self.transition_examples)

    def _record_location(self, sentence: io.Sentence) -> None:
        """Counts a sentence and keeps its line numbers, and discards those of the oldest sentences."""
        self.recent_sentences[self.sequence_count] = io.Sentence(
            sentence.first_line, token_line_indices=sentence.token_line_indices
        )
        self.sequence_count += 1
        self.token_count += len(sentence.tokens)
        self._recent_lengths.append(min(len(sentence.tokens), TOKENS_PER_CHUNK))
        self._recent_token_count += self._recent_lengths[-1]
        while self._recent_token_count > _MAX_RECENT_TOKENS:
            del self.recent_sentences[self.sequence_count - len(self._recent_lengths)]
            self._recent_token_count -= self._recent_lengths.popleft()

    def _record_transitions(self, labels: list[Hashable], sentence: io.Sentence) -> None:
        transitions = set(itertools.pairwise(["", *map(str, labels), ""]))  # "" is the edge of the sequence.
        if not transitions <= self._seen_transitions:
            self._seen_transitions |= transitions
            self.transition_examples.y.append(labels)
            self.transition_examples.sentences.append(sentence)
