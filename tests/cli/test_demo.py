"""`dscrf demo`."""

import re

import pytest

import dscrf_jax
from dscrf_jax.cli import demo
from dscrf_jax.training import _selection
from tests.cli.runner import get_output, slow_test

pytestmark = pytest.mark.compute_bound


def parse_digit_error_rates(output):
    return [float(error_rate) for error_rate in re.findall(r"error: +([\d.]+)% of digits", output)]


def test_demo_reports_both_presets_and_keeps_the_model(tmp_path, monkeypatch):
    # The deep preset then trains the linear model, so that only one model is compiled.
    monkeypatch.setattr(_selection, "_MIN_DEEP_TOKENS", 2000)
    monkeypatch.setattr(demo, "_TRAIN_DATE_COUNT", 200)
    output = get_output("demo", "--model", tmp_path)
    linear_error_rate, deep_error_rate = parse_digit_error_rates(output)
    assert deep_error_rate == linear_error_rate < 15
    assert "the same predictions" in output
    assert dscrf_jax.load(tmp_path).preset == "deep"


@slow_test
def test_demo_deep_model_beats_the_linear_one():
    linear_error_rate, deep_error_rate = parse_digit_error_rates(get_output("demo"))
    assert deep_error_rate < linear_error_rate < 15
