"""Parallel map and map-reduce over CPU cores.

XLA runs a small operation on one core, but calls from different Python threads run concurrently. All functions share
one thread pool, so a mapped function must not call them.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from dscrf_jax import limits

if TYPE_CHECKING:
    from concurrent.futures import Executor


@functools.cache
def _get_thread_pool() -> "Executor":
    from concurrent.futures import ThreadPoolExecutor  # The import is 4% of a portable model's start-up.

    return ThreadPoolExecutor(limits.get_core_count())


def map_threads[Item, Output](function: Callable[[Item], Output], items: Iterable[Item]) -> list[Output]:
    """Maps a function over items with one thread per core.

    Args:
        function: Runs with the caller's JAX precision and default device, which are thread-local.
        items: The arguments.

    Returns:
        The outputs, in the order of `items`.
    """
    import jax

    enable_x64 = jax.enable_x64.value
    default_device = jax.default_device.value

    def call_with_jax_config(item: Item) -> Output:
        with jax.enable_x64(enable_x64), jax.default_device(default_device):
            return function(item)

    return list(_get_thread_pool().map(call_with_jax_config, items))


def map_blocks[Block, Output](function: Callable[[Block], Output], blocks: Iterable[Block]) -> list[Output]:
    """Maps a jitted function over blocks in threads. The first block runs alone, so that tracing happens once.

    Args:
        function: Returns a pytree of arrays.
        blocks: The arguments.

    Returns:
        The outputs as pytrees of NumPy arrays, in the order of `blocks`.
    """
    import jax

    def evaluate_block(block: Block) -> Output:
        return jax.device_get(function(block))

    remaining_blocks = iter(blocks)
    first_outputs = [evaluate_block(block) for block in itertools.islice(remaining_blocks, 1)]
    return first_outputs + map_threads(evaluate_block, remaining_blocks)


def map_reduce[Item, Output](
    function: Callable[[Item], Output],
    items: Sequence[Item],
    combine: Callable[[Output, Output], Output],
    *,
    warm_up: bool = True,
    shard_count: int | None = None,
) -> Output:
    """Maps a function over items in threads and reduces the outputs in a fixed order.

    Each thread reduces a strided shard of the items, so memory holds one output per thread, and the result is
    reproducible for a given `shard_count`.

    Args:
        function: Computes the output of one item.
        items: At least one item.
        combine: An associative function of two outputs.
        warm_up: Runs the first item alone, so that a jitted `function` is traced once.
        shard_count: The number of shards. None means one per core.

    Returns:
        The reduction of all outputs. With one item, it is that item's output, unchanged.

    Examples:
        >>> map_reduce(lambda number: number**2, range(4), max)
        9
    """

    def reduce_shard(shard: Sequence[Item]) -> Output:
        return functools.reduce(combine, map(function, shard))

    shard_count = shard_count or limits.get_core_count()
    warm_up_count = 1 if warm_up else 0
    partial_results = [function(item) for item in items[:warm_up_count]]
    shard_starts = range(warm_up_count, min(warm_up_count + shard_count, len(items)))
    partial_results += map_threads(reduce_shard, [items[start::shard_count] for start in shard_starts])
    return functools.reduce(combine, partial_results)


def map_sum[Block, Output](function: Callable[[Block], Output], blocks: Sequence[Block]) -> Output:
    """Sums a jitted function over blocks, by `map_reduce`.

    Args:
        function: Returns a pytree of arrays.
        blocks: At least one argument.

    Returns:
        The sum of the outputs, as a pytree of float64 NumPy arrays.
    """
    import jax

    def evaluate_block(block: Block) -> Output:
        return jax.tree.map(lambda array: np.asarray(array, float), function(block))

    return map_reduce(evaluate_block, blocks, functools.partial(jax.tree.map, np.add))
