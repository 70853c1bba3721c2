"""The host-side checks of the training functions: penalties, observations, labels and memory."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from dscrf_jax import limits, model
from dscrf_jax.errors import InputError
from dscrf_jax.model import Inputs, StackSpec
from dscrf_jax.training._layer_fit.feature_counts import Support
from dscrf_jax.validation import check_argument

# The number of copies at the peak of training.
_LBFGS_COPIES_PER_WEIGHT = 26
_ADAM_COPIES_PER_WEIGHT = 8
_COPIES_PER_TABLE_CELL = 4
_COPIES_PER_SCORE = 6
_VALUES_PER_SPARSE_SLOT = 8


def check_non_negative(**arguments: float) -> None:
    """Raises `InputError` unless each argument is finite and at least 0."""
    for argument_name, value in arguments.items():
        check_argument(0 <= value < np.inf, argument_name, "a finite number >= 0", value)


def check_observations(spec: StackSpec, inputs: Inputs) -> None:
    """Raises `InputError` unless the inputs match `spec`, and their unmasked ids, values and weights are valid."""
    model.check_inputs(spec, inputs)
    frame_mask = np.asarray(inputs.live)
    if frame_mask.ndim != 2 or not frame_mask.any():
        raise InputError(
            f"training needs (batch, time) inputs with an unmasked frame, got a mask of shape {frame_mask.shape}"
        )
    if inputs.ids is not None:
        _check_index_range("id", np.asarray(inputs.ids)[frame_mask], -1, spec.attributes)
    if inputs.overflow is not None:
        inputs.overflow.check_shape(frame_mask.size)
        _check_index_range("id", np.asarray(inputs.overflow.ids), -1, spec.attributes)
    for field_name, weights in (("weights", inputs.weights), ("frame_weights", inputs.frame_weights)):
        if weights is not None:
            is_valid_weight = np.isfinite(weights) & (np.asarray(weights) >= 0)
            if not is_valid_weight[frame_mask].all():
                raise InputError(f"inputs.{field_name} must be finite and at least 0")
    for field_name, feature_values in (("dense", inputs.dense), ("values", inputs.values)):
        if feature_values is not None:
            _check_no_invalid_frame(
                frame_mask & ~np.isfinite(feature_values).all(-1), f"inputs.{field_name} is not finite"
            )


def prepare_labels(spec: StackSpec, inputs: Inputs, labels: ArrayLike) -> np.ndarray:
    """Checks the inputs and the labels, and replaces masked labels by valid ones.

    Args:
        spec: The stack.
        inputs: The observations.
        labels: Integer labels, or boolean candidates of shape `(batch, time, labels)`.

    Returns:
        The labels as int32 with 0 at masked frames, or the candidates with every label allowed at masked frames.

    Raises:
        InputError: The inputs or the labels are invalid.
    """
    check_observations(spec, inputs)
    labels = np.asarray(labels)
    frame_mask = np.asarray(inputs.live)
    if spec.pooled:
        frame_mask = np.asarray(frame_mask.any(-1))
    elif labels.dtype == bool and labels.shape == (*frame_mask.shape, spec.labels):
        _check_no_invalid_frame(frame_mask & ~labels.any(-1), "labels has no candidate")
        return labels | ~frame_mask[..., None]
    if labels.shape != frame_mask.shape or labels.dtype.kind not in "iu":
        raise InputError(f"labels must be integers of shape {frame_mask.shape}, got {labels.dtype} {labels.shape}")
    _check_index_range("label", labels[frame_mask], 0, spec.labels)
    return np.where(frame_mask, labels, 0).astype(np.int32)


def _check_no_invalid_frame(is_invalid: np.ndarray, error_message: str) -> None:
    """Raises `InputError` with the location of the first invalid frame, if there is one."""
    if is_invalid.any():
        row, position = np.argwhere(is_invalid)[0]
        raise InputError(f"{error_message} at row {row}, position {position}")


def _check_index_range(index_kind: str, indices: np.ndarray, start: int, stop: int) -> None:
    if indices.min(initial=0) < start or indices.max(initial=0) >= stop:
        raise InputError(
            f"every unmasked {index_kind} must be from {start} to {stop - 1}, got {indices.min()} to {indices.max()}"
        )


def check_size(spec: StackSpec, inputs: Inputs, support: Support | None) -> None:
    """Checks, from shapes alone, that a stack is small enough to train.

    Args:
        spec: The stack.
        inputs: The training data. Only its shapes are read.
        support: The trained weights of layer-wise training, or None for joint training.

    Raises:
        InputError: A layer has too many weights, or the estimated peak memory exceeds the limit.
    """
    frame_count = (inputs.dense if inputs.ids is None else inputs.ids)[..., 0].size  # type: ignore[index]
    slot_count = 0 if inputs.ids is None else inputs.ids.size
    layer_float_counts = [
        _estimate_layer_float_count(spec, index, frame_count, support) for index in range(len(spec.layers))
    ]
    model_float_count = sum(layer_float_counts) if support is None else max(layer_float_counts)
    data_float_count = _VALUES_PER_SPARSE_SLOT * slot_count + 2 * frame_count * spec.dense_dim
    error_hint = "raise min_freq, give weights only to pairs that are seen, or use less data"
    limits.check_memory(
        (model_float_count + data_float_count) * jnp.result_type(float).itemsize, "training", error_hint
    )


def _estimate_layer_float_count(spec: StackSpec, layer_index: int, frame_count: int, support: Support | None) -> int:
    """Returns the number of floats that training a layer allocates. Raises `InputError` if it has too many weights."""
    layer = spec.layers[layer_index]
    unit_count = spec.units(layer_index)
    dense_width = spec.dense_width(layer_index)
    table_cell_count = (spec.sparse_height(layer_index) + spec.move_height(layer_index) * unit_count) * unit_count
    transition_count = unit_count**2 if layer.chain else 0
    weight_count = table_cell_count + dense_width * unit_count + transition_count
    if weight_count > limits.MAX_TABLE_WEIGHTS:
        raise InputError(
            f"layer {layer_index + 1} has {weight_count:,} weights, features times labels; the limit is "
            f"{limits.MAX_TABLE_WEIGHTS:,}. Raise min_freq"
        )
    if support is None:
        return _ADAM_COPIES_PER_WEIGHT * weight_count
    trained_weight_count = weight_count
    if support.pairs != "all":  # Each attribute has at least one trained weight.
        trained_weight_count += spec.sparse_height(layer_index) - table_cell_count
    scored_frame_count = 1 if layer.pooled else frame_count
    return (
        _LBFGS_COPIES_PER_WEIGHT * trained_weight_count
        + _COPIES_PER_TABLE_CELL * table_cell_count
        + scored_frame_count * (_COPIES_PER_SCORE * unit_count + 2 * dense_width)
    )
