"""Names every weight of a stack, for inspection and for transfer to a larger model in a warm start."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dscrf_jax import model
from dscrf_jax.features import Pipeline, monomials
from dscrf_jax.labels.encoding import Label
from dscrf_jax.model import LayerParams, Params, StackSpec


class Weight(NamedTuple):
    """One weight of a model.

    Attributes:
        layer: The layer number, from 1.
        kind: The field of `LayerParams` that holds the weight.
        feature: The feature name. For `transitions` it is the previous label, and for `bias`, `start` and `end`, None.
        label: The label or the index of the hidden unit. For `moves` it is a pair of labels.
        value: The weight.
    """

    layer: int
    kind: str
    feature: Any
    label: Label
    value: float


class AxisNames(NamedTuple):
    """The names of the rows and of the columns of one weight array. A vector is a single row."""

    rows: Sequence[Hashable]
    columns: Sequence[Hashable]


type LayerAxisNames = dict[str, AxisNames]  # By the field of `LayerParams`.


def build_axis_names(
    spec: StackSpec, pipeline: Pipeline, state_names: Sequence[Label], uses_column_names: bool = True
) -> list[LayerAxisNames]:
    """Names the rows and the columns of every weight array of every layer.

    A warm start turns `uses_column_names` off, since such names may repeat, or exist in only one of its fits.
    """
    unit_names: list[Sequence[Hashable]] = [
        range(spec.units(layer_index)) if layer.states else state_names
        for layer_index, layer in enumerate(spec.layers[:-1])
    ]
    unit_names.append(state_names)
    observation_names = _name_dense_observations(spec, pipeline, uses_column_names)
    if pipeline.temporal_features is not None:
        observation_names = observation_names + pipeline.temporal_features.get_feature_names(observation_names)
    axis_names = []
    for layer_index, layer_unit_names in enumerate(unit_names):
        unit_pairs = list(itertools.product(layer_unit_names, repeat=2)) if spec.move_height(layer_index) else []
        layer_axis_names = {
            "sparse": AxisNames(pipeline.attributes[: spec.sparse_height(layer_index)], layer_unit_names),
            "dense": AxisNames(_name_dense_inputs(spec, layer_index, observation_names, unit_names), layer_unit_names),
            "transitions": AxisNames(layer_unit_names, layer_unit_names),
            "moves": AxisNames(pipeline.move_attributes, unit_pairs),
        }
        axis_names.append(
            layer_axis_names | dict.fromkeys(("bias", "start", "end"), AxisNames([None], layer_unit_names))
        )
    return axis_names


def iterate_weights(params: Params, axis_names: list[LayerAxisNames], strongest: int | None = None) -> Iterator[Weight]:
    """Yields every nonzero weight, or only the `strongest` largest and smallest ones of each array."""
    for layer_number, (layer_params, layer_axis_names) in enumerate(zip(params, axis_names, strict=True), 1):
        for weight_kind, matrix in _get_matrices(layer_params).items():
            flat_weights = matrix.ravel()
            flat_indices = np.flatnonzero(flat_weights)
            if strongest is not None:
                flat_indices = flat_indices[np.argsort(-flat_weights[flat_indices], kind="stable")]
                flat_indices = np.delete(flat_indices, np.s_[strongest : max(0, len(flat_indices) - strongest)])
            row_names, column_names = layer_axis_names[weight_kind]
            row_indices, column_indices = np.divmod(flat_indices, matrix.shape[1])
            for row, column, value in zip(
                row_indices.tolist(), column_indices.tolist(), flat_weights[flat_indices].tolist(), strict=True
            ):
                yield Weight(layer_number, weight_kind, row_names[row], column_names[column], value)


def transfer_weights(
    params: Params, axis_names: list[LayerAxisNames], new_spec: StackSpec, new_axis_names: list[LayerAxisNames]
) -> Params:
    """Returns weights for `new_spec` that equal `params` where the names match, and are zero elsewhere."""
    new_params = model.zeros(new_spec)
    for old_layer, new_layer, old_names, new_names in zip(params, new_params, axis_names, new_axis_names, strict=True):
        new_matrices = _get_matrices(new_layer)
        for weight_kind, matrix in _get_matrices(old_layer).items():
            if weight_kind in new_matrices:
                row_indices = _find_indices(old_names[weight_kind].rows, new_names[weight_kind].rows)
                column_indices = _find_indices(old_names[weight_kind].columns, new_names[weight_kind].columns)
                new_matrices[weight_kind][np.ix_(row_indices, column_indices)] = matrix
    return new_params


def _name_dense_observations(spec: StackSpec, pipeline: Pipeline, uses_column_names: bool) -> list[str]:
    """Names the dense features after scaling and polynomial expansion."""
    feature_names = [f"{key}[{index}]" for key, size in pipeline.vectors.items() for index in range(size)]
    if uses_column_names and pipeline.feature_names:
        feature_names = pipeline.feature_names
    scaling = pipeline.scaling
    if not feature_names or (scaling and scaling.expanded):
        feature_names = [f"x[{index}]" for index in range(len(scaling.mean) if scaling else spec.dense_dim)]
    if scaling is None:
        return feature_names
    monomial_terms = itertools.chain(*monomials(len(feature_names), scaling.degree, scaling.cross_terms))
    return [" times ".join(feature_names[factor] for factor in term) for term in monomial_terms]


def _name_dense_inputs(
    spec: StackSpec, layer_index: int, observation_names: list[str], unit_names: list[Sequence[Hashable]]
) -> list[str]:
    """Names the dense inputs of a layer: observations, posteriors of lower layers, and products of the two."""
    layer = spec.layers[layer_index]
    posterior_names_by_layer = [
        [f"layer {lower_index + 1} = {unit!r}" for unit in unit_names[lower_index]]
        for lower_index in spec.below(layer_index)
    ]
    input_names = []
    if layer.observations:
        input_names += _name_window(observation_names, layer.window)
        input_names += _name_scales(observation_names, layer.scales, "mean")
        input_names += _name_scales(observation_names, layer.scales, "log standard deviation")
    for posterior_names in posterior_names_by_layer:
        input_names += _name_window(posterior_names, layer.posterior_window)
        input_names += _name_scales(posterior_names, layer.posterior_scales, "mean")
    if layer.statistics:
        for posterior_name in itertools.chain.from_iterable(posterior_names_by_layer):
            input_names += [f"{posterior_name} times {observation_name}" for observation_name in observation_names]
    return input_names


def _name_window(feature_names: list[str], radius: int) -> list[str]:
    return [
        f"{name} at {offset:+d}" if offset else name for offset in range(-radius, radius + 1) for name in feature_names
    ]


def _name_scales(feature_names: list[str], scale_count: int, statistic_name: str) -> list[str]:
    return [
        f"{statistic_name} of {name} from {direction:+d} to {direction * model.SCALE_RATIO**scale:+d}"
        for direction in (-1, 1)
        for scale in range(1, scale_count + 1)
        for name in feature_names
    ]


def _get_matrices(layer_params: LayerParams) -> dict[str, np.ndarray]:
    """Returns the layer's arrays as matrices. A NumPy array is not copied, so it can be written through them."""
    arrays_by_field = {field.name: getattr(layer_params, field.name) for field in dataclasses.fields(layer_params)}
    return {
        weight_kind: np.atleast_2d(np.asarray(array))
        for weight_kind, array in arrays_by_field.items()
        if array is not None
    }


def _find_indices(names: Sequence[Hashable], all_names: Sequence[Hashable]) -> list[int]:
    index_by_name = dict(zip(all_names, itertools.count()))
    return [index_by_name[name] for name in names]
