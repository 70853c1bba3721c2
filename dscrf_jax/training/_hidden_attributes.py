"""The sparse attributes that the first hidden layer of the `deep` preset reads: those of the token itself.

The stack gets its context through posterior windows instead, which share a word's weights across positions.
"""

import dataclasses

import numpy as np
from jaxtyping import Int

from dscrf_jax.features import occurrences
from dscrf_jax.training._corpus import Corpus

_MAX_HIDDEN_ATTRIBUTES = 30_000


def order_hidden_attributes_first(corpus: Corpus) -> tuple[Int[np.ndarray, " attributes"], int]:
    """Returns new attribute ids that start with those that the first hidden layer reads, and the count of those."""
    return order_counted_attributes(count_attributes(corpus))


def count_attributes(corpus: Corpus) -> Int[np.ndarray, "2 attributes"]:
    """Counts each attribute in the slots of the current token, and in all slots."""
    if corpus.frames.ids is None:
        return np.zeros((2, 0), int)
    attribute_count = len(corpus.pipeline.attributes)
    slot_subsets = (drop_context_features(corpus).frames, corpus.frames)
    return np.stack([occurrences(frames.collect_ids(), attribute_count) for frames in slot_subsets])


def order_counted_attributes(counts: Int[np.ndarray, "2 attributes"]) -> tuple[Int[np.ndarray, " attributes"], int]:
    """Computes `order_hidden_attributes_first` from the result of `count_attributes`, or from a sum of those."""
    current_token_counts, total_occurrence_counts = counts
    attribute_count = len(current_token_counts)
    if not attribute_count:
        return np.zeros(0, int), 0
    # Two template lines can produce the same string. Such an attribute would also reach the layer from context slots.
    is_current_token_only = (current_token_counts >= 2) & (current_token_counts == total_occurrence_counts)
    hidden_attribute_ids = np.flatnonzero(is_current_token_only)[:_MAX_HIDDEN_ATTRIBUTES]
    old_id_by_new_id = np.argsort(~np.isin(np.arange(attribute_count), hidden_attribute_ids), kind="stable")
    return np.argsort(old_id_by_new_id), max(1, len(hidden_attribute_ids))


def drop_context_features(corpus: Corpus) -> Corpus:
    """Keeps only the feature slots that describe the current token."""
    current_token_slots = corpus.pipeline.own_slots()
    if current_token_slots is None or corpus.frames.ids is None:
        return corpus
    return dataclasses.replace(
        corpus, frames=dataclasses.replace(corpus.frames, ids=corpus.frames.ids[:, current_token_slots])
    )
