"""Validates a stack that was trained with the functional API, for `Estimator.from_params`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from dscrf_jax.errors import InputError
from dscrf_jax.features import Pipeline
from dscrf_jax.labels import encoding, spans
from dscrf_jax.labels.encoding import Label
from dscrf_jax.model import LayerParams, Params, StackSpec, check_params
from dscrf_jax.optim import Result
from dscrf_jax.training import FittedStack
from dscrf_jax.validation import check_argument

_UNKNOWN_RESULT = Result(float("nan"), 0, "converged")


def build_fitted_stack(
    spec: StackSpec, params: Params, classes: Sequence[Label], pipeline: Pipeline | None
) -> FittedStack:
    """Checks that the arguments describe one model, and combines them. Raises `InputError` for the first mismatch."""
    check_argument(isinstance(spec, StackSpec), "spec", "a StackSpec", type(spec))
    if pipeline is None:
        if spec.attributes or spec.move_attributes:
            raise InputError("spec has sparse attributes, so it needs the pipeline that fit_pipeline returned for them")
        pipeline = Pipeline("arrays", dense_dim=spec.dense_dim)
    _check_pipeline(spec, pipeline)
    return FittedStack(_read_states(spec, classes), pipeline, spec, _read_params(spec, params), _UNKNOWN_RESULT)


def _check_pipeline(spec: StackSpec, pipeline: Pipeline) -> None:
    check_argument(isinstance(pipeline, Pipeline), "pipeline", "a Pipeline or None", type(pipeline))
    dense_dim = pipeline.dense_dim
    if pipeline.scaling is not None:
        dense_dim = pipeline.scaling(np.zeros((1, dense_dim))).shape[1]
    if pipeline.temporal_features is not None:
        dense_dim += pipeline.temporal_features.feature_count
    pipeline_sizes = {
        "dense_dim": dense_dim,
        "attributes": len(pipeline.attributes),
        "move_attributes": len(pipeline.move_attributes),
    }
    for field_name, pipeline_size in pipeline_sizes.items():
        if getattr(spec, field_name) != pipeline_size:
            raise InputError(
                f"spec.{field_name} is {getattr(spec, field_name)}, but the pipeline produces {pipeline_size}"
            )


def _read_states(spec: StackSpec, classes: Sequence[Label]) -> list[Label]:
    """Returns the label of each state as a Python value. Only span-end states may share a label."""
    states = [label.item() if isinstance(label, np.generic) else label for label in encoding.to_list(classes)]
    if len(states) != spec.labels:
        raise InputError(f"spec.labels is {spec.labels}, but there are {len(states)} classes")
    check_argument(all(isinstance(label, str | int) for label in states), "classes", "strings or integers", states)
    distinct_labels = list(dict.fromkeys(states))
    if states != distinct_labels:
        state_counts = 1 + spans.span_joins(distinct_labels).any(1)
        span_end_states = np.repeat(np.array(distinct_labels, object), state_counts).tolist()
        if states != span_end_states or spec.constraints is None:
            repeated_label = max(distinct_labels, key=states.count)
            raise InputError(f"classes must be distinct, but {repeated_label!r} is repeated")
    return states


def _read_params(spec: StackSpec, params: Params) -> Params:
    """Returns a copy of the weights in JAX's default float type, which is the type that loading restores."""
    is_layer_sequence = isinstance(params, tuple | list) and all(isinstance(layer, LayerParams) for layer in params)
    check_argument(is_layer_sequence, "params", "a tuple of one LayerParams per layer", type(params))
    check_params(spec, tuple(params))
    params = jax.tree.map(lambda weights: np.array(weights, jnp.result_type(float)), tuple(params))
    for path, weights in jax.tree.leaves_with_path(params):
        if not np.isfinite(weights).all():
            raise InputError(f"params{jax.tree_util.keystr(path)} has NaN or infinite values")
    return params
