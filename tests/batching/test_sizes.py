import math
import operator

import numpy as np
import pytest

from dscrf_jax import batching


@pytest.mark.parametrize(("minimum", "factor"), [(1, 2), (32, 2), (16, 4), (3, 3)])
def test_round_up_to_bucket_returns_the_smallest_bucket(minimum, factor):
    buckets = [minimum * factor**exponent for exponent in range(12)]
    for size in range(1100):
        expected = min(bucket for bucket in buckets if bucket >= size)
        assert batching.round_up_to_bucket(size, minimum=minimum, factor=factor) == expected


def test_round_up_to_bucket_subdivisions_bound_the_padding_and_the_bucket_count():
    sizes = np.arange(1, 4097)
    buckets = np.array([batching.round_up_to_bucket(size, subdivisions=8) for size in sizes.tolist()])
    assert ((buckets >= sizes) & (buckets <= sizes * 9 / 8)).all()
    assert len(set(buckets)) <= 8 * math.log2(4096)


@pytest.mark.parametrize("warm_up", [False, True])
@pytest.mark.parametrize("item_count", [1, 2, 3, 10])
def test_map_reduce_visits_each_item_once(item_count, warm_up):
    visited_items = batching.map_reduce(
        lambda item: [item], range(item_count), operator.add, warm_up=warm_up, shard_count=3
    )
    assert sorted(visited_items) == list(range(item_count))


def test_map_sum_accumulates_in_float64():
    assert batching.map_sum(np.float32, [2**24, 1, 1, 1]) == 2**24 + 3
