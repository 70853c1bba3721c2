"""`dscrf inspect`."""

import json

import pytest

from dscrf_jax import CRF
from tests.cli.runner import get_json_output, get_output

LABELS = ["a:b", "line\nbreak\u2028", "nul\0\t\x1b", "back\\slash", "中文", 7]


@pytest.fixture(scope="module")
def tagger():
    return CRF().fit([[{str(label): 1} for label in LABELS]], [LABELS])


@pytest.fixture(scope="module")
def model_path(tagger, tmp_path_factory):
    path = tmp_path_factory.mktemp("inspect")
    tagger.save(path)
    return path


def test_dump_round_trips_every_name_and_weight(tagger, model_path):
    rows = [line.split("\t") for line in get_output("inspect", "--model", model_path, "--dump").splitlines()]
    dumped_weights = {
        (json.loads(feature), json.loads(label)): float(value)
        for _, kind, feature, label, value in rows
        if kind == "sparse"
    }
    assert dumped_weights == pytest.approx(tagger.state_features_, rel=1e-8)


def test_description_escapes_only_unprintable_characters(model_path):
    description = get_output("inspect", "--model", model_path)
    assert '"中文" -> 7' in description
    assert description.replace("\n", "").isprintable()


def test_json_summary_counts_the_dumped_weights(model_path):
    summary = get_json_output("inspect", "--model", model_path, "--dump")
    assert (summary["estimator"], summary["input"]) == ("CRF", "dicts")
    assert summary["layers"][0]["non_zero"] == len(summary["weights"]) > 0
