"""Checks the errors for invalid specs, and for weights and inputs that do not match their spec."""

import dataclasses

import numpy as np
import optax
import pytest

from dscrf_jax import InputError, model, training
from dscrf_jax.model import Constraints, Inputs, LayerSpec, StackSpec

SPEC = StackSpec(labels=3, dense_dim=2)
WINDOW_SPEC = dataclasses.replace(SPEC, layers=(LayerSpec(chain=True, window=1),))
INPUTS = Inputs(dense=np.zeros((2, 4, 2), np.float32))
LABELS = np.zeros((2, 4), int)
ATTRIBUTE_IDS = np.zeros((2, 4, 1), int)
POOLED_LAYER = LayerSpec(pooled=True)
PARAMS_FUNCTIONS_BY_NAME = {
    "activations": lambda params: model.activations(SPEC, params, INPUTS),
    "scores": lambda params: model.scores(SPEC, params, INPUTS),
    "posteriors": lambda params: model.posteriors(SPEC, params, INPUTS),
    "decode": lambda params: model.decode(SPEC, params, INPUTS),
    "log_likelihood": lambda params: model.log_likelihood(SPEC, params, INPUTS, LABELS),
    "measure": lambda params: training.measure(SPEC, params, INPUTS, LABELS),
    "finetune": lambda params: training.finetune(SPEC, params, INPUTS, LABELS, optax.sgd(0.1)),
    "layerwise": lambda params: training.layerwise(SPEC, INPUTS, LABELS, start=params),
    "streamed": lambda params: training.streamed(SPEC, [(INPUTS, LABELS)], start=params),
    "online": lambda params: training.online(SPEC, INPUTS, LABELS, training.Online(algorithm="ap"), start=params),
    "pretrain": lambda params: training.pretrain(SPEC, params, INPUTS, optax.sgd(0.1)),
    "realigning": lambda params: training.realigning(SPEC, params, INPUTS, np.ones((2, 4, 3), bool)),
}


@pytest.mark.parametrize("function_name", PARAMS_FUNCTIONS_BY_NAME)
def test_functions_reject_params_of_another_window_and_report_both_shapes(function_name):
    with pytest.raises(InputError, match=r"params\[0\].dense has shape \(6, 3\), but in spec it has shape \(2, 3\)"):
        PARAMS_FUNCTIONS_BY_NAME[function_name](model.zeros(WINDOW_SPEC))


@pytest.mark.parametrize(
    ("spec_changes", "message"),
    [
        ({"labels": 4}, r"dense has shape \(2, 4\), but in spec it has shape \(2, 3\)"),
        ({"attributes": 5}, r"sparse has shape \(5, 3\), but in spec it is None"),
        ({"layers": (LayerSpec(), LayerSpec(chain=True))}, "params has 2 layers, but spec has 1"),
    ],
)
def test_activations_rejects_params_of_another_spec(spec_changes, message):
    with pytest.raises(InputError, match=message):
        model.activations(SPEC, model.zeros(dataclasses.replace(SPEC, **spec_changes)), INPUTS)


@pytest.mark.parametrize(
    ("spec_arguments", "message"),
    [
        ({"window": -1}, "window must be >= 0, got -1"),
        ({"posterior_window": -1}, "posterior_window must be >= 0, got -1"),
        ({"states": 0}, "states must be >= 1, got 0"),
        ({"groups": 2}, "groups > 1 requires a hidden layer"),
        ({"pooled": True, "window": 1}, "pooled=True requires"),
        ({"centred": True}, "centred=True requires a hidden layer"),
        ({"statistics": True}, "statistics=True requires pooled=True"),
    ],
)
def test_layer_spec_rejects_invalid_settings(spec_arguments, message):
    with pytest.raises(InputError, match=message):
        LayerSpec(**spec_arguments)


@pytest.mark.parametrize(
    ("spec_arguments", "message"),
    [
        ({"layers": ("chain",)}, "layers must be a list of LayerSpec"),
        ({"layers": (LayerSpec(),)}, "last layer must be a chain"),
        ({"layers": (POOLED_LAYER, POOLED_LAYER)}, "only the last layer can have pooled=True"),
        ({"layers": (POOLED_LAYER,), "attributes": 5}, "dense observations only, got attributes=5"),
        ({"layers": (POOLED_LAYER,), "constraints": Constraints.of(np.ones((3, 3)))}, "but it is pooled"),
        ({"constraints": Constraints.of(np.ones((4, 4)))}, "matrix of size 3 .* got size 4"),
        ({"layers": (LayerSpec(chain=True, observations=False),)}, "first layer must have observations=True"),
    ],
)
def test_stack_spec_rejects_invalid_settings(spec_arguments, message):
    with pytest.raises(InputError, match=message):
        StackSpec(labels=2, **spec_arguments)


@pytest.mark.parametrize(
    ("spec_changes", "input_changes", "message"),
    [
        ({}, {"dense": None}, "0 dense features, but spec.dense_dim is 2"),
        ({}, {"ids": ATTRIBUTE_IDS}, "has ids, but spec.attributes is 0"),
        ({"attributes": 5}, {}, "ids is None, but spec.attributes is 5"),
        ({"move_attributes": 5}, {}, "move_ids is None, but spec.move_attributes is 5"),
        ({"layers": (POOLED_LAYER,)}, {"resets": LABELS > 0}, "resets must be None for a pooled layer"),
    ],
)
def test_decode_rejects_inputs_that_do_not_match_spec(spec_changes, input_changes, message):
    spec = dataclasses.replace(SPEC, **spec_changes)
    with pytest.raises(InputError, match=message):
        model.decode(spec, model.zeros(spec), INPUTS.replace(**input_changes))
