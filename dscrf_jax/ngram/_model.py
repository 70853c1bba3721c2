"""A back-off n-gram model, stored as a trie in flat arrays, and its scores."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from jaxtyping import Float, Int

from dscrf_jax.errors import InputError
from dscrf_jax.ngram._word_index import WordIndex
from dscrf_jax.serialization import Arrays, Description

START = "<s>"
"""The token that a model adds before each sentence."""
END = "</s>"
"""The token that a model adds after each sentence."""
UNKNOWN = "<unk>"
"""The token that stands for any out-of-vocabulary word."""
NEVER = -99 * math.log(10)
"""The log probability of an impossible word: ARPA's -99. Unlike minus infinity, it can be given a weight of 0."""

UNKNOWN_UPPERCASE = "<UNK>"  # As in KenLM, another spelling of UNKNOWN.
ROOT = 0  # The node of the empty history.

_MIN_BACKOFF_MASS = 1e-10

type Sentences = Sequence[Sequence[str]]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A back-off n-gram language model. Create one with `train`, `read_arpa` or `mix`.

    If the n-gram `(history, word)` is listed, the model stores its probability. Otherwise
    `p(word | history) = backoff(history) * p(word | history[1:])`.

    Each listed n-gram is a node of a trie. Node 0 is the empty history, and node `1 + word_id` is a unigram.

    Attributes:
        words: The vocabulary. It includes `<s>` and `</s>`, and `<unk>` unless it is closed. A word's id is its index.
        keys: `history_node * len(words) + word_id` for each node, shape `(nodes,)`. The keys ascend, so shorter n-grams
            come first. Node 0 has the key -1.
        log_probs: The log probability of each node's last word given its history, shape `(nodes,)`.
        backoffs: The log back-off weight of each node as a history, shape `(nodes,)`.
    """

    words: tuple[str, ...]
    keys: Int[np.ndarray, " nodes"]
    log_probs: Float[np.ndarray, " nodes"]
    backoffs: Float[np.ndarray, " nodes"]

    def __repr__(self) -> str:
        return f"<{self.order}-gram model of {len(self.words):,} words and {len(self.keys) - 1:,} n-grams>"

    @property
    def order(self) -> int:
        """The length of the longest listed n-gram."""
        return len(self.levels)

    @functools.cached_property
    def levels(self) -> list[slice]:
        """The node ranges of the trie's levels: the unigrams, the bigrams, and so on."""
        level_boundaries = [1]
        while level_boundaries[-1] < len(self.keys):
            level_boundaries.append(int(np.searchsorted(self.keys, level_boundaries[-1] * len(self.words))))
        return list(itertools.starmap(slice, itertools.pairwise(level_boundaries)))

    @functools.cached_property
    def history_nodes(self) -> Int[np.ndarray, " nodes"]:
        """The node of each n-gram without its last word."""
        return self.keys // len(self.words)

    @functools.cached_property
    def last_word_ids(self) -> Int[np.ndarray, " nodes"]:
        """The id of each n-gram's last word."""
        return self.keys % len(self.words)

    @functools.cached_property
    def suffix_nodes(self) -> Int[np.ndarray, " nodes"]:
        """The node of each n-gram's longest listed proper suffix, to which it backs off."""
        suffix_nodes = np.zeros_like(self.keys)
        for level in self.levels[1:]:
            history_suffix_nodes = suffix_nodes[self.history_nodes[level]]
            _, suffix_nodes[level] = self._advance(history_suffix_nodes, self.last_word_ids[level], suffix_nodes)
        return suffix_nodes

    @functools.cached_property
    def ids_by_word(self) -> dict[str, int]:
        """The id of each word, by its exact spelling."""
        return {word: word_id for word_id, word in enumerate(self.words)}

    @functools.cached_property
    def word_index(self) -> WordIndex:
        """A lookup of word ids that accepts any Unicode normal form."""
        return WordIndex(self.words)

    def ids(self, words: Iterable[str]) -> Int[np.ndarray, " words"]:
        """Converts words to ids.

        Args:
            words: Words in any Unicode normal form.

        Returns:
            The id of each word. An out-of-vocabulary word gets that of `<unk>`, or -1 if the vocabulary is closed.
        """
        word_ids = np.fromiter(map(self.word_index.find_word_id, words), np.int64)
        word_ids[word_ids < 0] = self.ids_by_word.get(UNKNOWN, self.ids_by_word.get(UNKNOWN_UPPERCASE, -1))
        return word_ids

    def grams(self, length: int) -> Int[np.ndarray, "ngrams length"]:
        """Returns the listed n-grams of one length.

        Args:
            length: From 1 to `order`.

        Returns:
            Word ids of shape `(ngrams, length)`, in node order.
        """
        level = self.levels[length - 1]
        nodes = np.arange(level.start, level.stop)
        reversed_columns = []
        for _ in range(length):
            reversed_columns.append(self.last_word_ids[nodes])
            nodes = self.history_nodes[nodes]
        return np.stack(reversed_columns[::-1], axis=1)

    def advance(
        self, nodes: Int[np.ndarray, " batch"], words: Int[np.ndarray, " batch"]
    ) -> tuple[Float[np.ndarray, " batch"], Int[np.ndarray, " batch"]]:
        """Extends each history by one word, backing off where the n-gram is not listed.

        Args:
            nodes: The node of each history, shape `(batch,)`.
            words: The id of each next word, shape `(batch,)`. Id -1 scores `NEVER`.

        Returns:
            The log probability of each word, and the node of the longest listed n-gram that ends in it.
        """
        return self._advance(nodes, words, self.suffix_nodes)

    def conditional(self, grams: Int[np.ndarray, "ngrams length"]) -> Float[np.ndarray, " ngrams"]:
        """Computes the conditional log probabilities of n-grams, listed or not.

        Args:
            grams: Word ids of shape `(ngrams, length)`.

        Returns:
            `log p(row[-1] | row[:-1])` for each row.
        """
        nodes = np.full(len(grams), ROOT)
        for word_ids in grams.T[-self.order :]:
            log_probs, nodes = self.advance(nodes, word_ids)
        return log_probs

    def token_scores(self, sentences: Sentences) -> Float[np.ndarray, " tokens"]:
        """Scores each token of a text.

        Args:
            sentences: Lists of words, without `<s>` and `</s>`.

        Returns:
            The log probability of each word and of each sentence's `</s>`, concatenated over the sentences.

        Raises:
            InputError: A sentence is a string, or contains `<s>` or `</s>`.
        """
        token_ids = self.ids(join_sentences(sentences))
        is_start = token_ids == self.ids_by_word[START]
        history_nodes = np.full(len(token_ids), ROOT)
        for _ in range(self.order):  # Each pass lengthens every history by one word.
            log_probs, next_nodes = self.advance(history_nodes, token_ids)
            history_nodes = np.roll(np.where(is_start, 1 + token_ids, next_nodes), 1)
        return log_probs[~is_start]

    def score(self, sentences: Sentences) -> Float[np.ndarray, " sentences"]:
        """Scores each sentence of a text.

        Args:
            sentences: Lists of words, without `<s>` and `</s>`.

        Returns:
            The log probability of each sentence, including its `</s>`.

        Raises:
            InputError: A sentence is a string, or contains `<s>` or `</s>`.
        """
        sentence_indices = np.repeat(np.arange(len(sentences)), [len(sentence) + 1 for sentence in sentences])
        return np.bincount(sentence_indices, self.token_scores(sentences), len(sentences))

    def perplexity(self, sentences: Sentences) -> float:
        """Computes the perplexity of a text, `exp(-mean(token_scores))`.

        Args:
            sentences: Lists of words, without `<s>` and `</s>`.

        Returns:
            The perplexity over the words and the sentence ends. Words outside a closed vocabulary are excluded.

        Raises:
            InputError: `sentences` is empty, or a sentence is a string or contains `<s>` or `</s>`.
        """
        token_log_probs = self.token_scores(sentences)
        if not len(token_log_probs):
            raise InputError("sentences is empty; perplexity needs at least one sentence")
        return float(np.exp(-token_log_probs[token_log_probs > NEVER].mean()))

    def stored(self, prefix: str = "ngram_") -> tuple[Description, Arrays]:
        """Serializes the model, so that it can be saved as a part of another.

        Args:
            prefix: The start of every key.

        Returns:
            A dict of JSON values and a dict of arrays.
        """
        description = {f"{prefix}words": list(self.words)}
        arrays = {f"{prefix}keys": self.keys, f"{prefix}log_probs": self.log_probs, f"{prefix}backoffs": self.backoffs}
        return description, arrays

    @classmethod
    def restored(cls, description: Description, arrays: Arrays, prefix: str = "ngram_") -> Self:
        """Deserializes what `stored` returned. Other keys are ignored.

        Args:
            description: The JSON values.
            arrays: The arrays.
            prefix: The prefix that was passed to `stored`.

        Returns:
            The model.
        """
        return cls(
            words=tuple(description[f"{prefix}words"]),
            keys=np.asarray(arrays[f"{prefix}keys"]),
            log_probs=np.asarray(arrays[f"{prefix}log_probs"]),
            backoffs=np.asarray(arrays[f"{prefix}backoffs"]),
        )

    def _advance(
        self,
        nodes: Int[np.ndarray, " batch"],
        word_ids: Int[np.ndarray, " batch"],
        suffix_nodes: Int[np.ndarray, " nodes"],
    ) -> tuple[Float[np.ndarray, " batch"], Int[np.ndarray, " batch"]]:
        """Implements `advance` with explicit `suffix_nodes`, so that they can be computed level by level."""
        log_probs = np.where(word_ids < 0, NEVER, 0.0)
        next_nodes = np.full(len(word_ids), ROOT)
        pending_rows = np.flatnonzero(word_ids >= 0)
        nodes = nodes[pending_rows]
        while len(pending_rows):
            query_keys = nodes * len(self.words) + word_ids[pending_rows]
            candidate_nodes = np.minimum(np.searchsorted(self.keys, query_keys), len(self.keys) - 1)
            is_listed = self.keys[candidate_nodes] == query_keys
            log_probs[pending_rows] += np.where(is_listed, self.log_probs[candidate_nodes], self.backoffs[nodes])
            next_nodes[pending_rows] = candidate_nodes
            pending_rows = pending_rows[~is_listed]
            nodes = suffix_nodes[nodes[~is_listed]]
        return log_probs, next_nodes


def create_empty_model(words: tuple[str, ...], keys: Int[np.ndarray, " nodes"]) -> Model:
    """Returns a model with these n-grams, whose log probabilities and back-off weights are all 0."""
    return Model(words, keys, np.zeros(len(keys)), np.zeros(len(keys)))


def join_sentences(sentences: Sentences) -> list[str]:
    """Concatenates the sentences, each between `<s>` and `</s>`."""
    tokens: list[str] = []
    for index, sentence in enumerate(sentences):
        if isinstance(sentence, str):
            message = "expected a list of words, got a string; split it with str.split"
            raise InputError(message, sequence_index=index, unit="sentence")
        if START in sentence or END in sentence:
            message = f"a sentence must not contain {START} or {END}; the model adds them"
            raise InputError(message, sequence_index=index, unit="sentence")
        tokens += (START, *sentence, END)
    return tokens


def build_trie(
    vocabulary_size: int, ngram_tables: Sequence[Int[np.ndarray, "_ngrams _length"]]
) -> tuple[Int[np.ndarray, " nodes"], list[Int[np.ndarray, " _ngrams"]]]:
    """Builds the trie of all unigrams, the given n-grams and their prefixes.

    Args:
        vocabulary_size: The number of words.
        ngram_tables: Arrays of word ids with one n-gram per row. Their lengths may differ.

    Returns:
        The `keys` of a `Model`, and for each table the node of each row.
    """
    level_keys = [np.arange(-1, vocabulary_size)]
    nodes_by_table = [1 + table[:, 0] for table in ngram_tables]
    level_start = vocabulary_size + 1
    for column in range(1, max(table.shape[1] for table in ngram_tables)):
        keys_by_table = {
            table_index: nodes_by_table[table_index] * vocabulary_size + table[:, column]
            for table_index, table in enumerate(ngram_tables)
            if table.shape[1] > column
        }
        unique_keys = np.unique(np.concatenate(list(keys_by_table.values())))
        for table_index, keys in keys_by_table.items():
            nodes_by_table[table_index] = level_start + np.searchsorted(unique_keys, keys)
        level_keys.append(unique_keys)
        level_start += len(unique_keys)
    return np.concatenate(level_keys), nodes_by_table


def normalize_backoffs(model: Model) -> None:
    """Sets the back-off weights in place, so that the probabilities after each history sum to 1."""
    node_count = len(model.keys)
    for level in model.levels[1:]:
        history_nodes = model.history_nodes[level]
        lower_order_log_probs, _ = model.advance(model.suffix_nodes[history_nodes], model.last_word_ids[level])
        unlisted_mass = 1 - np.bincount(history_nodes, np.exp(model.log_probs[level]), node_count)
        lower_order_mass = 1 - np.bincount(history_nodes, np.exp(lower_order_log_probs), node_count)
        # A history that lists every word cannot back off, so its listed probabilities are rescaled instead.
        lists_all_words = lower_order_mass < _MIN_BACKOFF_MASS
        model.log_probs[level] -= np.log1p(-np.where(lists_all_words, unlisted_mass, 0)[history_nodes])
        backoff_weights = np.maximum(unlisted_mass, 1e-99) / np.where(lists_all_words, 1, lower_order_mass)
        model.backoffs[history_nodes] = np.log(backoff_weights)[history_nodes]
        model.backoffs[lists_all_words] = 0
