"""Models saved in format 1, from synthetic data, must keep their predictions in every later version."""

import json
from pathlib import Path

import numpy as np
import pytest

import dscrf_jax
from tests.estimators.format_1_inputs import PREDICT_FUNCTIONS_BY_MODEL_NAME

MODEL_DIRECTORY = Path(__file__).parent / "format_1"
CASES_BY_MODEL_NAME = json.loads((MODEL_DIRECTORY / "expected.json").read_text())


@pytest.mark.parametrize("model_name", CASES_BY_MODEL_NAME)
def test_format_1_model_keeps_its_predictions(model_name):
    model = dscrf_jax.load(MODEL_DIRECTORY / model_name)
    X, expected = CASES_BY_MODEL_NAME[model_name]
    if hasattr(model, "predict_proba"):
        actual_probabilities = model.predict_proba([np.array(X)])[0]
    else:
        actual_probabilities = [list(token.values()) for token in model.predict_marginals_single(X)]
    np.testing.assert_allclose(actual_probabilities, expected, atol=1e-4)


@pytest.mark.parametrize("model_name", PREDICT_FUNCTIONS_BY_MODEL_NAME)
def test_corrections_for_new_models_leave_saved_models_unchanged(model_name):
    expected = json.loads((MODEL_DIRECTORY / "expected_edge_cases.json").read_text())[model_name]
    np.testing.assert_allclose(
        PREDICT_FUNCTIONS_BY_MODEL_NAME[model_name](dscrf_jax.load(MODEL_DIRECTORY / model_name)), expected, atol=1e-3
    )
