"""Merges what the chunks of a stream have learned: their pipelines, and the counts of their attributes and labels."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from dscrf_jax.batching import devices
from dscrf_jax.features import VOCABULARY_FIELDS, Frames, Pipeline, frequent, occurrences

# A bounded counter is pruned from the first of these multiples of its limit to the second.
_MAX_CAPACITY_FACTOR = 3
_PRUNED_CAPACITY_FACTOR = 1.5


class ItemCounter:
    """Counts items, optionally in bounded memory. The counts are exact until the counter is first pruned.

    Pruning is Misra and Gries's: it discards the items with the lowest priorities, and subtracts the highest of those
    from the others. An item that is frequent only late in a sorted stream therefore displaces earlier ones.

    Reference: Agarwal et al. (2012), "Mergeable summaries".

    Args:
        item_limit: The number of frequent items that the caller needs, or None to keep all.
    """

    _totals: np.ndarray

    def __init__(self, item_limit: int | None = None) -> None:
        self._item_limit = item_limit
        self._reset()

    def add_items(self, items: Iterable[Hashable], counts: float | np.ndarray = 1) -> None:
        """Adds `counts` occurrences of each of some distinct items."""
        item_ids = np.fromiter(map(self._id_by_item.__getitem__, items), np.int32)
        if len(self._id_by_item) > len(self._totals):
            self._totals = np.pad(self._totals, ((0, 2 * len(self._id_by_item) - len(self._totals)), (0, 0)))
        self._totals[item_ids] += np.reshape(counts, (-1, 1))
        if self._item_limit is not None and len(self._id_by_item) > _MAX_CAPACITY_FACTOR * self._item_limit:
            self._prune(int(_PRUNED_CAPACITY_FACTOR * self._item_limit))

    def merge_processes(self, mesh: Mesh | None) -> None:
        """Replaces the counts by their sums over all processes."""
        if devices.get_process_count(mesh) > 1:
            local_counts = (self.get_items(), self.get_counts())
            self._reset()
            for items, counts in devices.exchange_values(local_counts, mesh):
                self.add_items(items, counts)

    def get_items(self) -> list[Any]:
        return list(self._id_by_item)

    def get_counts(self) -> Float[np.ndarray, " items"]:
        return self._totals[: len(self._id_by_item), 0]

    def list_frequent_items(self, min_count: float, max_item_count: int | None) -> list[Any]:
        """Returns the items in order of decreasing count.

        With `max_item_count`, ties are sorted by item, so that the order in which they were added does not matter.
        """
        items, counts = self.get_items(), self.get_counts()
        if max_item_count is not None:
            sorted_ids = sorted(range(len(items)), key=items.__getitem__)
            items, counts = list(map(items.__getitem__, sorted_ids)), counts[sorted_ids]
        return frequent(items, counts, min_count)[0][:max_item_count]

    def _reset(self) -> None:
        self._id_by_item: dict[Hashable, int] = collections.defaultdict(itertools.count().__next__)
        self._totals = np.zeros((0, 2))  # Each item's count and priority. It grows geometrically.

    def _prune(self, item_count: int) -> None:
        items = self.get_items()
        totals = self._totals[: len(items)]
        id_order = np.argsort(-totals[:, 1], kind="stable")
        retained_ids = np.sort(id_order[:item_count])
        self._reset()
        self.add_items(map(items.__getitem__, retained_ids.tolist()), totals[retained_ids, 0])
        self._totals[:item_count, 1] = totals[retained_ids, 1] - totals[id_order[item_count], 1]


class PipelineBuilder:
    """Builds the pipeline of a stream from those of its chunks.

    Args:
        previous_pipeline: In a warm start, the pipeline to extend.
        item_limit: The number of attributes, and of the tokenizer's words, that must be counted. None counts all.
    """

    def __init__(self, previous_pipeline: Pipeline | None, item_limit: int | None) -> None:
        self._item_limit = item_limit
        self._pipeline: Pipeline | None = None  # Its attributes and its tokenizer's words are in the counters.
        self._word_counter = ItemCounter(item_limit)
        self._attribute_counters = {name: ItemCounter(item_limit) for name in VOCABULARY_FIELDS.values()}
        if previous_pipeline is not None:
            for vocabulary_name, counter in self._attribute_counters.items():
                # An infinite count keeps the attributes of a warm start, whatever min_freq is.
                counter.add_items(getattr(previous_pipeline, vocabulary_name), np.inf)
            self._merge_pipeline(previous_pipeline)

    def add_chunk(self, pipeline: Pipeline, frames: Frames) -> Frames:
        """Counts the attributes of a chunk, and returns its frames with the dense features of the earlier chunks."""
        pipeline, frames = pipeline.align_dense_features(self._pipeline or pipeline, frames, "every sequence")
        for id_field, vocabulary_name in VOCABULARY_FIELDS.items():
            if names := getattr(pipeline, vocabulary_name):
                occurrence_counts = occurrences(frames.collect_ids(id_field), len(names))
                self._attribute_counters[vocabulary_name].add_items(names, occurrence_counts)
        self._merge_pipeline(pipeline)
        return frames

    def merge_processes(self, mesh: Mesh | None) -> None:
        """Adds the chunks of the other processes."""
        for counter in (self._word_counter, *self._attribute_counters.values()):
            counter.merge_processes(mesh)
        pipelines = list(filter(None, devices.exchange_values(self._pipeline, mesh)))
        self._pipeline = None
        for pipeline in reversed(pipelines):  # The last one merged gives the other fields.
            pipeline.check_like(pipelines[0], "every sequence")
            self._merge_pipeline(pipeline)

    def build_pipeline(self, min_freq: float, max_attributes: int | None, max_move_attributes: int | None) -> Pipeline:
        """Returns the pipeline with the most frequent attributes that occur at least `min_freq` times."""
        assert self._pipeline is not None
        counters = self._attribute_counters
        pipeline = dataclasses.replace(
            self._pipeline,
            attributes=counters["attributes"].list_frequent_items(min_freq, max_attributes),
            move_attributes=counters["move_attributes"].list_frequent_items(min_freq, max_move_attributes),
        )
        pipeline.check_has_features(min_freq)
        if pipeline.kind != "tokens":
            return pipeline
        words = sorted(self._word_counter.list_frequent_items(1, self._item_limit))
        return pipeline.with_tokenizer(dataclasses.replace(pipeline.tokenizer, words=words))

    def _merge_pipeline(self, pipeline: Pipeline) -> None:
        earlier_pipeline = self._pipeline or pipeline
        merged_pipeline = pipeline.merge_key_prefixes(earlier_pipeline)
        if pipeline.kind == "tokens":
            self._word_counter.add_items(pipeline.tokenizer.words)
            tokenizer = pipeline.tokenizer.merge(earlier_pipeline.tokenizer)
            merged_pipeline = merged_pipeline.with_tokenizer(dataclasses.replace(tokenizer, words=[]))
        self._pipeline = dataclasses.replace(merged_pipeline, attributes=[], move_attributes=[])
