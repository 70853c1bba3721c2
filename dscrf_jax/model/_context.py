"""The context of a frame within its sequence: a window of neighbors, and means at several time scales.

Both skip masked frames, and never cross a reset. This module does not import JAX.
"""

from collections.abc import Callable

from dscrf_jax._array_types import Float, Int
from dscrf_jax.model._backend import AnyArray, AnyInputs, Backend
from dscrf_jax.model._spec import SCALE_RATIO

FrameFeatures = Float[AnyArray, "*batch time _"]
_SequenceIds = Int[AnyArray, "*batch time 1"]

# Both suit standardized features. They are part of the saved format, since a model's weights depend on them.
_VARIANCE_FLOOR = 0.0025
_TYPICAL_VARIANCE = 0.1


def zero_masked_frames(backend: Backend, features: FrameFeatures, mask: AnyArray) -> FrameFeatures:
    """Sets the features to 0 where `mask` is false."""
    return backend.xp.where(mask[..., None], features, 0)


def concatenate_window(backend: Backend, features: FrameFeatures, radius: int, inputs: AnyInputs) -> FrameFeatures:
    """Concatenates each frame with `radius` neighbors on each side, in time order, with zeros beyond its sequence."""
    if radius == 0:
        return zero_masked_frames(backend, features, inputs.live)

    def concatenate_neighbors(features: FrameFeatures, sequence_ids: _SequenceIds) -> FrameFeatures:
        offsets = range(-radius, radius + 1)
        return backend.xp.concatenate(
            [_shift_within_sequence(backend, features, sequence_ids, offset) for offset in offsets], -1
        )

    return _apply_without_holes(backend, concatenate_neighbors, features, inputs)


def multiply_window(
    backend: Backend, features: FrameFeatures, radius: int, inputs: AnyInputs, weights: Float[AnyArray, "width units"]
) -> Float[AnyArray, "*batch time units"]:
    """Computes `concatenate_window(features) @ weights`.

    If there are more features than units, it multiplies first and shifts the products, which copies less data.
    """
    feature_count = features.shape[-1]
    unit_count = weights.shape[-1]
    if radius == 0 or feature_count <= unit_count:
        return backend.matmul(concatenate_window(backend, features, radius, inputs), weights)

    def sum_shifted_blocks(offset_scores: FrameFeatures, sequence_ids: _SequenceIds) -> FrameFeatures:
        blocks = enumerate(backend.xp.split(offset_scores, 2 * radius + 1, -1), -radius)
        shifted_blocks = [_shift_within_sequence(backend, block, sequence_ids, offset) for offset, block in blocks]
        return sum(shifted_blocks[1:], shifted_blocks[0])

    weights_by_offset = weights.reshape(-1, feature_count, unit_count).swapaxes(0, 1).reshape(feature_count, -1)
    masked_features = zero_masked_frames(backend, features, inputs.live)
    offset_scores = backend.matmul(masked_features, weights_by_offset)
    return _apply_without_holes(backend, sum_shifted_blocks, offset_scores, inputs)


def compute_scale_means(
    backend: Backend, features: FrameFeatures, scale_count: int, inputs: AnyInputs
) -> FrameFeatures:
    """Concatenates the means of the 4, 16, ... frames before each frame, and then of those after it.

    A mean is over the frames that the sequence has, and is 0 if there are none. Each scale adds four shifted sums of
    the previous one. A difference of cumulative sums would lose float32's precision on a long sequence.
    """

    def compute_means(features: FrameFeatures, sequence_ids: _SequenceIds) -> FrameFeatures:
        means = []
        for direction in (-1, 1):
            sums = _shift_within_sequence(backend, features, sequence_ids, direction)
            counts = _shift_within_sequence(
                backend, (sequence_ids >= 0).astype(features.dtype), sequence_ids, direction
            )
            for scale_index in range(scale_count):
                stride = direction * SCALE_RATIO**scale_index
                sums, counts = (_add_shifted_copies(backend, array, sequence_ids, stride) for array in (sums, counts))
                means.append(sums / backend.xp.maximum(counts, 1))
        return backend.xp.concatenate(means, -1)

    return _apply_without_holes(backend, compute_means, features, inputs)


def compute_scale_statistics(
    backend: Backend, features: FrameFeatures, scale_count: int, inputs: AnyInputs
) -> FrameFeatures:
    """Concatenates the result of `compute_scale_means` with the log standard deviations over the same frames."""
    moments = compute_scale_means(
        backend, backend.xp.concatenate([features, backend.xp.square(features)], -1), scale_count, inputs
    )
    means, mean_squares = backend.xp.unstack(moments.reshape(*moments.shape[:-1], 2 * scale_count, 2, -1), axis=-2)
    variances = backend.xp.maximum(mean_squares - backend.xp.square(means), 0)
    log_deviations = backend.xp.log((variances + _VARIANCE_FLOOR) / _TYPICAL_VARIANCE) / 2
    return backend.xp.concatenate([means, log_deviations], -2).reshape(moments.shape)


def _add_shifted_copies(
    backend: Backend, values: FrameFeatures, sequence_ids: _SequenceIds, stride: int
) -> FrameFeatures:
    shifted_copies = (
        _shift_within_sequence(backend, values, sequence_ids, stride * index) for index in range(1, SCALE_RATIO)
    )
    return sum(shifted_copies, values)


def _apply_without_holes(
    backend: Backend,
    transform: Callable[[FrameFeatures, _SequenceIds], FrameFeatures],
    features: FrameFeatures,
    inputs: AnyInputs,
) -> FrameFeatures:
    """Calls `transform` on rows in which each neighbor is at a constant offset. A masked frame has the id -1."""
    mask = inputs.live
    features = zero_masked_frames(backend, features, mask)
    reset_counts = 0 if inputs.resets is None else backend.xp.cumsum(inputs.resets & mask, -1)
    sequence_ids = backend.xp.where(mask, reset_counts, -1)[..., None]
    if not inputs.holes or inputs.mask is None:
        return transform(features, sequence_ids)
    unmasked_first_order = backend.xp.argsort(~mask, -1, stable=True)[..., None]
    outputs = transform(
        backend.xp.take_along_axis(features, unmasked_first_order, -2),
        backend.xp.take_along_axis(sequence_ids, unmasked_first_order, -2),
    )
    return backend.xp.take_along_axis(outputs, backend.xp.argsort(unmasked_first_order, -2), -2)


def _shift_within_sequence(
    backend: Backend, values: FrameFeatures, sequence_ids: _SequenceIds, offset: int
) -> FrameFeatures:
    """Returns `values[t + offset]` at frame `t` if both frames are in one sequence, and otherwise 0."""
    if offset == 0:
        return values
    if abs(offset) >= values.shape[-2]:
        return backend.xp.zeros_like(values)
    is_same_sequence = backend.shift_frames(sequence_ids, offset) == sequence_ids
    return backend.xp.where(is_same_sequence, backend.shift_frames(values, offset), 0)
