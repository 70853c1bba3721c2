"""Word clustering by the exchange algorithm. Importing this module requires numba.

The algorithm moves one word at a time to the class that maximises the likelihood of a class bigram model. Up to a
constant, that is `sum N(c, d) log N(c, d) - 2 sum N(c) log N(c)` over the class counts `N`.

Reference: Kneser and Ney (1993), "Improved Clustering Techniques for Class-Based Statistical Language Modelling".
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from dscrf_jax.ngram.stepping import compile_with_numba
from dscrf_jax.translation._text import EncodedText

_MAX_SWEEPS = 8
# Signs of a count update. With plain integers, numba would compile a specialisation for each value.
_ADD_SIGN = np.int64(1)
_REMOVE_SIGN = np.int64(-1)


class _NeighborCounts(NamedTuple):
    """The bigram counts of each word with the words on one side of it, as a CSR matrix."""

    offsets: Int[np.ndarray, " words+1"]
    neighbor_ids: Int[np.ndarray, " bigrams"]
    counts: Int[np.ndarray, " bigrams"]


def cluster_words(text: EncodedText, class_count: int) -> Int[np.ndarray, " words"]:
    """Assigns each word a class from 1 to `class_count - 1`.

    Class 0 is reserved for the NULL word, which serves as the sentence boundary here.
    """
    vocabulary_size = len(text.vocabulary)
    tokens = np.insert(text.word_ids.astype(np.int64), text.offsets, 0)
    successor_counts = _count_neighbors(tokens[:-1], tokens[1:], vocabulary_size)
    predecessor_counts = _count_neighbors(tokens[1:], tokens[:-1], vocabulary_size)
    class_by_word = np.append(0, 1 + np.arange(vocabulary_size - 1) % (class_count - 1))
    bigram_keys = class_by_word[tokens[:-1]] * class_count + class_by_word[tokens[1:]]
    bigram_counts = np.bincount(bigram_keys, minlength=class_count**2).reshape(class_count, class_count)
    possible_counts = np.arange(len(tokens) + 1)
    x_log_x = possible_counts * np.log(np.maximum(possible_counts, 1))
    for _ in range(_MAX_SWEEPS):
        moved_word_count = _exchange_words(class_by_word, bigram_counts, successor_counts, predecessor_counts, x_log_x)
        if moved_word_count == 0:
            break
    return class_by_word.astype(np.int32)


def _count_neighbors(
    word_ids: Int[np.ndarray, " tokens"], neighbor_ids: Int[np.ndarray, " tokens"], vocabulary_size: int
) -> _NeighborCounts:
    bigram_keys, bigram_counts = np.unique(word_ids * vocabulary_size + neighbor_ids, return_counts=True)
    word_offsets = np.searchsorted(bigram_keys, vocabulary_size * np.arange(vocabulary_size + 1))
    return _NeighborCounts(word_offsets, bigram_keys % vocabulary_size, bigram_counts)


@compile_with_numba
def _exchange_words(
    class_by_word: Int[np.ndarray, " words"],
    bigram_counts: Int[np.ndarray, "classes classes"],
    successor_counts: _NeighborCounts,
    predecessor_counts: _NeighborCounts,
    x_log_x: Float[np.ndarray, " counts"],
) -> int:
    """Moves each word to its best class, in place, and returns the number of words whose class changed."""
    class_count = len(bigram_counts)
    unigram_counts = bigram_counts.sum(1)
    incoming_counts = np.zeros(class_count, np.int64)
    outgoing_counts = np.zeros(class_count, np.int64)
    moved_word_count = 0
    for word_id in range(1, len(class_by_word)):
        repeat_count = _count_neighbor_classes(word_id, successor_counts, class_by_word, outgoing_counts)
        _count_neighbor_classes(word_id, predecessor_counts, class_by_word, incoming_counts)
        word_frequency = outgoing_counts.sum() + repeat_count
        old_class = class_by_word[word_id]
        _update_bigram_counts(bigram_counts, old_class, outgoing_counts, incoming_counts, repeat_count, _REMOVE_SIGN)
        unigram_counts[old_class] -= word_frequency

        best_gain = -np.inf
        neighbor_classes = np.nonzero(incoming_counts + outgoing_counts)[0]
        for new_class in range(1, class_count):
            diagonal_count = bigram_counts[new_class, new_class]
            added_diagonal_count = outgoing_counts[new_class] + incoming_counts[new_class] + repeat_count
            likelihood_gain = x_log_x[diagonal_count + added_diagonal_count] - x_log_x[diagonal_count]
            likelihood_gain -= 2 * (
                x_log_x[unigram_counts[new_class] + word_frequency] - x_log_x[unigram_counts[new_class]]
            )
            for neighbor_class in neighbor_classes:
                if neighbor_class != new_class:
                    outgoing_bigram_count = bigram_counts[new_class, neighbor_class]
                    likelihood_gain += (
                        x_log_x[outgoing_bigram_count + outgoing_counts[neighbor_class]]
                        - x_log_x[outgoing_bigram_count]
                    )
                    incoming_bigram_count = bigram_counts[neighbor_class, new_class]
                    likelihood_gain += (
                        x_log_x[incoming_bigram_count + incoming_counts[neighbor_class]]
                        - x_log_x[incoming_bigram_count]
                    )
            if likelihood_gain > best_gain:
                best_gain = likelihood_gain
                class_by_word[word_id] = new_class

        _update_bigram_counts(
            bigram_counts, class_by_word[word_id], outgoing_counts, incoming_counts, repeat_count, _ADD_SIGN
        )
        unigram_counts[class_by_word[word_id]] += word_frequency
        if class_by_word[word_id] != old_class:
            moved_word_count += 1
    return moved_word_count


@compile_with_numba
def _count_neighbor_classes(
    word_id: int,
    neighbors: _NeighborCounts,
    class_by_word: Int[np.ndarray, " words"],
    class_counts: Int[np.ndarray, " classes"],
) -> int:
    """Fills `class_counts` from the neighbours other than the word itself, and returns how often it repeats."""
    class_counts[:] = 0
    repeat_count = 0
    for bigram_index in range(neighbors.offsets[word_id], neighbors.offsets[word_id + 1]):
        neighbor_id = neighbors.neighbor_ids[bigram_index]
        if neighbor_id == word_id:
            repeat_count = neighbors.counts[bigram_index]
        else:
            class_counts[class_by_word[neighbor_id]] += neighbors.counts[bigram_index]
    return repeat_count


@compile_with_numba
def _update_bigram_counts(
    bigram_counts: Int[np.ndarray, "classes classes"],
    word_class: int,
    outgoing_counts: Int[np.ndarray, " classes"],
    incoming_counts: Int[np.ndarray, " classes"],
    repeat_count: int,
    sign: int,
) -> None:
    """Adds the bigrams of a word to `word_class` if `sign` is `_ADD_SIGN`, and removes them if it is `_REMOVE_SIGN`."""
    for neighbor_class in range(len(bigram_counts)):
        bigram_counts[word_class, neighbor_class] += sign * outgoing_counts[neighbor_class]
        bigram_counts[neighbor_class, word_class] += sign * incoming_counts[neighbor_class]
    bigram_counts[word_class, word_class] += sign * repeat_count
