"""`dscrf inspect`: prints a saved model's layers and weights."""

import collections
from typing import TypedDict

import jax
import numpy as np

from dscrf_jax import plots
from dscrf_jax.cli._models import load_model
from dscrf_jax.cli._options import InspectOptions
from dscrf_jax.cli._output import print_results, quote_value
from dscrf_jax.estimators import Estimator

_SECTION_TITLES = {"sparse": "features", "dense": "dense features", "moves": "features of transitions"}


class _ModelSummary(TypedDict):
    estimator: str
    input: str
    constrained: bool
    labels: list[object]
    layers: list[dict[str, object]]


def inspect_model(options: InspectOptions) -> None:
    """Runs `dscrf inspect`."""
    model = load_model(Estimator, options.model)
    if options.json:
        weights = [weight._asdict() for weight in model.weights(None if options.dump else options.top)]
        print_results({**_summarize_model(model), "weights": weights}, as_json=True)
    elif options.dump:
        for layer_number, kind, feature, label, value in model.weights():
            print(layer_number, kind, quote_value(feature), quote_value(label), f"{value:.9g}", sep="\t")
    else:
        _print_summary(_summarize_model(model))
        _print_top_weights(model, options.top)
    if options.plot:
        plots.save(plots.overview(model), options.plot)


def _summarize_model(model: Estimator) -> _ModelSummary:
    return {
        "estimator": type(model).__name__,
        "input": model.pipeline_.kind,
        "constrained": model.spec_.constraints is not None,
        "labels": list(dict.fromkeys(model.states_)),
        "layers": [_summarize_layer(model, layer_index) for layer_index in range(len(model.spec_.layers))],
    }


def _summarize_layer(model: Estimator, layer_index: int) -> dict[str, object]:
    spec = model.spec_
    layer = spec.layers[layer_index]
    if layer.pooled:
        layer_kind = "pooled"
    elif layer.chain:
        layer_kind = "chain"
    else:
        layer_kind = "zeroth"
    weight_arrays = jax.tree.leaves(model.params_[layer_index])
    return {
        "kind": layer_kind,
        "states": spec.units(layer_index) // layer.groups,
        "groups": layer.groups,
        "sparse": spec.sparse_height(layer_index) + spec.move_height(layer_index),
        "dense": spec.dense_width(layer_index),
        "weights": sum(array.size for array in weight_arrays),
        "non_zero": sum(int(np.count_nonzero(array)) for array in weight_arrays),
    }


def _print_summary(summary: _ModelSummary) -> None:
    quoted_labels = " ".join(map(quote_value, summary["labels"]))
    layer_table = {f"layer {layer_number}": layer for layer_number, layer in enumerate(summary["layers"], 1)}
    print_results({**summary, "labels": quoted_labels, "layers": layer_table}, as_json=False)


def _print_top_weights(model: Estimator, weight_count: int) -> None:
    """Prints the largest and smallest weights of each kind, except in hidden layers, whose units have no names."""
    weights_by_section = collections.defaultdict(list)
    for weight in model.weights(weight_count):
        is_hidden_layer = bool(model.spec_.layers[weight.layer - 1].states)
        if weight.feature is not None and not is_hidden_layer:
            weights_by_section[weight.layer, weight.kind].append(weight)
    for (layer_number, kind), weights in weights_by_section.items():
        print(f"\nlayer {layer_number}, strongest {_SECTION_TITLES.get(kind, kind)}")
        for weight in weights:
            print(f"{weight.value:10.4f}  {quote_value(weight.feature)} -> {quote_value(weight.label)}")
