"""Pads a small stack and its data to bucketed sizes, so that fits on other data reuse the stored executables.

No function here changes a score or a gradient. Large arrays are left as they are, since their arithmetic outweighs
compilation.
"""

import dataclasses
import functools

import jax
import numpy as np

from dscrf_jax import batching, jit, model
from dscrf_jax.model import BatchOverflow, Inputs, Params, StackSpec

_MAX_PADDED_FRAMES = 2**14
_MIN_ROW_COUNT = 16
_MAX_PADDED_ATTRIBUTES = 2048
_MIN_ATTRIBUTE_COUNT = 512


def pad_rows_to_bucket[*Arrays](inputs: Inputs, *arrays: *Arrays) -> tuple[Inputs, *Arrays]:
    """Appends masked rows to a batch, and zeros to each of `arrays`."""
    row_count, row_length = inputs.live.shape
    padded_row_count = batching.round_up_to_bucket(row_count, minimum=_MIN_ROW_COUNT)
    if padded_row_count == row_count or padded_row_count * row_length > _MAX_PADDED_FRAMES:
        return inputs, *arrays
    overflow_entries = None if inputs.overflow is None else inputs.overflow.to_entries()
    padded_inputs, arrays = jax.tree.map(
        lambda array: batching.pad_rows(np.asarray(array), 0, padded_row_count),
        (inputs.replace(mask=inputs.live, transposed=None, overflow=None), arrays),
    )
    overflow = BatchOverflow.from_entries(overflow_entries, (padded_row_count, row_length))
    return padded_inputs.replace(overflow=overflow), *arrays


class AttributePadding:
    """Appends rows of zeros to the sparse weights of a stack in which they all have one small height.

    Args:
        spec: The stack.
        is_enabled: If false, no method changes its argument.

    Attributes:
        spec: The padded stack.
    """

    def __init__(self, spec: StackSpec, is_enabled: bool = True) -> None:
        heights = {spec.sparse_height(index) for index in range(len(spec.layers))} - {0}
        self._is_active = is_enabled and len(heights) == 1 and max(heights) <= _MAX_PADDED_ATTRIBUTES
        self._height = max(heights, default=0)
        self.spec = spec
        if self._is_active:
            self.spec = dataclasses.replace(
                spec,
                attributes=batching.round_up_to_bucket(self._height, minimum=_MIN_ATTRIBUTE_COUNT),
                layers=tuple(dataclasses.replace(layer, attributes=None) for layer in spec.layers),
            )

    def pad_params(self, params: Params) -> Params:
        """Converts the weights of the original stack to those of the padded one."""
        return self._resize_tables(params, self.spec.attributes)

    def trim_params(self, params: Params) -> Params:
        """Converts the weights of the padded stack to those of the original one."""
        return self._resize_tables(params, self._height)

    def drop_unread_attributes(self, inputs: Inputs) -> Inputs:
        """Removes the attributes that the original stack ignores, which would train the appended rows."""
        if not self._is_active:
            return inputs

        def drop_ids(ids: object) -> np.ndarray:
            return np.where(np.asarray(ids) < self._height, np.asarray(ids), -1)

        overflow = None if inputs.overflow is None else inputs.overflow.replace(ids=drop_ids(inputs.overflow.ids))
        return inputs.replace(ids=drop_ids(inputs.ids), overflow=overflow)

    def _resize_tables(self, params: Params, height: int) -> Params:
        if not self._is_active:
            return params
        return tuple(
            layer
            if layer.sparse is None
            else layer.replace(sparse=batching.pad_rows(np.asarray(layer.sparse), 0, height))
            for layer in params
        )


def draw_initial_params(spec: StackSpec, seed: int) -> Params:
    """Returns `model.init(jax.random.key(seed), spec)`. A row of random weights does not depend on the later rows."""
    padding = AttributePadding(spec)
    return padding.trim_params(_init_params(dataclasses.replace(padding.spec, constraints=None), np.uint32(seed)))


@functools.partial(jit.quick_jit, static_argnums=0)
def _init_params(spec: StackSpec, seed: jax.Array) -> Params:
    return model.init(jax.random.key(seed), spec)
