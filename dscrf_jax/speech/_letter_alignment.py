"""Aligns the letters of a lexicon's words with their phones. Each letter has zero, one or two phones.

Reference: Jiampojamarn, Kondrak and Sherif (2007), "Applying Many-to-Many Alignments and Hidden Markov Models to
Letter-to-Phoneme Conversion".
"""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from dscrf_jax import batching, chain, optim
from dscrf_jax.features import intern

MAX_PHONES_PER_LETTER = 2

type Phones = tuple[str, ...]
type Graphone = tuple[str, Phones]  # A letter and its phones.

_CHUNK_SIZES = np.arange(MAX_PHONES_PER_LETTER + 1)
# Without a penalty, EM prefers a silent letter next to a letter with two phones to two letters with one phone each.
_CHUNK_SIZE_LOG_PRIORS = np.array([-1.0, 0.0, -3.0], np.float32)
_EM_ITERATIONS = 6
_MAX_EM_WORDS = 5000
_MAX_LETTERS = 64
_MIN_PADDED_LENGTH = 8
_CELLS_PER_BATCH = 2**17
_MIN_PROBABILITY = 1e-12


class _Batch(NamedTuple):
    """Padded entries. State `3 * j + k` means that a letter has the last `k` of the first `j` phones."""

    entry_indices: Sequence[int]
    letter_ids: Int[np.ndarray, "rows letters"]
    letter_mask: Bool[np.ndarray, "rows letters"]
    chunk_ids: Int[np.ndarray, "rows states"]
    graph: chain.Graph


def align_letters(words: Sequence[str], pronunciations: Sequence[Phones]) -> list[list[Graphone]]:
    """Learns `p(phones | letter)` by EM on a sample of the entries, and returns the most probable alignments.

    An entry with over 64 letters, or with over two phones per letter, is omitted.
    """
    entries = [
        (word, phones)
        for word, phones in zip(words, pronunciations, strict=True)
        if len(word) <= _MAX_LETTERS and len(phones) <= MAX_PHONES_PER_LETTER * len(word)
    ]
    if not entries:
        return []
    encoded_entries = _EncodedEntries(entries)
    sample_indices = np.arange(0, len(entries), batching.ceil_div(len(entries), _MAX_EM_WORDS))
    sample_batches = list(encoded_entries.create_batches(sample_indices))
    table_shape = (len(encoded_entries.letters), len(encoded_entries.chunks))

    def run_em_iteration(log_probs: np.ndarray, _iteration: int) -> tuple[np.ndarray, optim.Metrics]:
        counts = np.zeros(table_shape)
        for batch in sample_batches:
            posteriors = chain.graph_marginals(_get_emissions(batch, log_probs), batch.graph, mask=batch.letter_mask)
            np.add.at(counts, (batch.letter_ids[:, :, None], batch.chunk_ids[:, None]), np.asarray(posteriors, float))
        probabilities = counts / np.maximum(counts.sum(1, keepdims=True), _MIN_PROBABILITY)
        return np.log(np.maximum(probabilities, _MIN_PROBABILITY), dtype=np.float32), {}

    log_probs, _ = optim.run_loop(
        run_em_iteration,
        np.zeros(table_shape, np.float32),
        description="letter alignment",
        max_iterations=_EM_ITERATIONS,
    )
    alignments: list[list[Graphone]] = [[]] * len(entries)
    for batch in encoded_entries.create_batches(np.arange(len(entries))):
        states, _ = chain.graph_viterbi(_get_emissions(batch, log_probs), batch.graph, mask=batch.letter_mask)
        path_chunk_ids = np.take_along_axis(batch.chunk_ids, np.asarray(states), 1).tolist()
        for index, chunk_ids in zip(batch.entry_indices, path_chunk_ids, strict=False):
            word, _ = entries[index]
            alignments[index] = list(zip(word, map(encoded_entries.chunks.__getitem__, chunk_ids), strict=False))
    return alignments


class _EncodedEntries:
    """The entries as integer arrays. A chunk is a run of zero, one or two phones."""

    def __init__(self, entries: Sequence[tuple[str, Phones]]) -> None:
        self.letters, self._letter_ids = intern(itertools.chain.from_iterable(word for word, _ in entries))
        phones, phone_ids = intern(itertools.chain.from_iterable(phones for _, phones in entries))
        self._letter_counts = np.array([len(word) for word, _ in entries])
        self._phone_counts = np.array([len(phones) for _, phones in entries])
        pair_keys, pair_ids = np.unique(
            np.roll(phone_ids, 1).astype(int) * len(phones) + phone_ids, return_inverse=True
        )
        pairs = [(phones[key // len(phones)], phones[key % len(phones)]) for key in pair_keys.tolist()]
        self.chunks: list[Phones] = [(), *((phone,) for phone in phones), *pairs]
        # The chunk of each size that ends at each phone.
        self._chunk_ids = np.stack([np.zeros_like(pair_ids), 1 + phone_ids, 1 + len(phones) + pair_ids], 1)

    def create_batches(self, entry_indices: Int[np.ndarray, " entries"]) -> Iterator[_Batch]:
        """Groups entries by padded length, since each shape is compiled."""
        letter_offsets = batching.segment_offsets(self._letter_counts)
        phone_offsets = batching.segment_offsets(self._phone_counts)
        lengths = np.maximum(self._letter_counts, self._phone_counts)
        padded_lengths = [
            batching.round_up_to_bucket(length, minimum=_MIN_PADDED_LENGTH) for length in range(1, lengths.max() + 1)
        ]
        indices_by_length = collections.defaultdict(list)
        for index in entry_indices.tolist():
            indices_by_length[padded_lengths[lengths[index] - 1]].append(index)
        for length, indices in indices_by_length.items():
            row_count = max(1, _CELLS_PER_BATCH // (length * (length + 1) * len(_CHUNK_SIZES)))
            for batch_indices in itertools.batched(indices, row_count, strict=False):
                rows = np.pad(batch_indices, (0, row_count - len(batch_indices)))
                letter_mask = np.arange(length) < self._letter_counts[rows, None]
                letter_mask[len(batch_indices) :] = False
                phone_indices = phone_offsets[rows, None] + np.arange(-1, length)
                yield _Batch(
                    entry_indices=batch_indices,
                    letter_ids=self._letter_ids.take(letter_offsets[rows, None] + np.arange(length), mode="clip"),
                    letter_mask=letter_mask,
                    chunk_ids=self._chunk_ids.take(phone_indices, 0, mode="clip").reshape(row_count, -1),
                    graph=_build_graph(length, self._phone_counts[rows]),
                )


def _build_graph(max_phone_count: int, phone_counts: Int[np.ndarray, " rows"]) -> chain.Graph:
    """Returns the lattice in which each letter consumes a chunk, and a path ends after its row's last phone."""
    consumed_counts, chunk_sizes = np.divmod(np.arange((max_phone_count + 1) * len(_CHUNK_SIZES)), len(_CHUNK_SIZES))
    previous_counts = consumed_counts - chunk_sizes
    source_states = np.maximum(previous_counts, 0) * len(_CHUNK_SIZES) + _CHUNK_SIZES[:, None]
    entry_scores = np.where(previous_counts >= 0, _CHUNK_SIZE_LOG_PRIORS[chunk_sizes], -np.inf)
    return chain.Graph(
        sources=source_states,
        scores=np.broadcast_to(entry_scores, source_states.shape),
        start=np.where(previous_counts == 0, entry_scores, -np.inf),
        end=np.where(consumed_counts == phone_counts[:, None], 0, -np.inf),
    )


def _get_emissions(
    batch: _Batch, log_probs: Float[np.ndarray, "alphabet chunks"]
) -> Float[np.ndarray, "rows letters states"]:
    return log_probs[batch.letter_ids[:, :, None], batch.chunk_ids[:, None]]
