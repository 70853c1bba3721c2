"""The behavior of `Pipeline` that is common to all kinds of input."""

import subprocess
import sys

import numpy as np
import pytest

from dscrf_jax.errors import InputError
from dscrf_jax.features import Pipeline, Template, fit_pipeline
from dscrf_jax.serialization import from_json, to_json
from tests.features.helpers import decode_names

ENCODING_SCRIPT = """
import sys

import numpy as np

from dscrf_jax.features import fit_pipeline

for sequences, features in (([["a", "b"]], "text"), ([[{"word": "a"}]], None), ([np.eye(3)], None)):
    pipeline, frames = fit_pipeline(sequences, features)
    pipeline, _ = pipeline.scaled(frames)
    assert len(pipeline.encode(sequences * 1000).with_usual_slots().lengths) == 1000
print(sorted({"jax", "scipy", "sklearn"} & sys.modules.keys()))
"""


def test_encode_does_not_import_jax_or_scipy():
    process = subprocess.run([sys.executable, "-c", ENCODING_SCRIPT], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.strip() == "[]"


def test_min_freq_counts_occurrences_not_values():
    pipeline, _ = fit_pipeline([[{"rare": 9}, {"negative": -1}, {"negative": -1}]], min_freq=2)
    assert pipeline.attributes == ["negative"]


@pytest.mark.parametrize(
    ("sequences", "message"),
    [
        ([[{"a": 1}], [{"a": 1}, {"b": float("nan")}]], "sequence 1, position 1: feature 'b' is nan"),
        ([np.zeros((2, 2)), np.array([[0, np.inf]])], "sequence 1, position 0: feature 1 is inf"),
        ([np.zeros((2, 2)), np.zeros((2, 3))], r"sequence 1: expected a \(time, 2\)"),
        ([["word"]], "features='text'"),
        (["a sentence"], "list of sequences"),
        ([[{"a": None}]], "feature 'a' is None"),
        ([[]], "nothing to train on"),
    ],
)
def test_fit_pipeline_reports_invalid_sequences(sequences, message):
    with pytest.raises(InputError, match=message):
        fit_pipeline(sequences)


@pytest.mark.parametrize("hash_bits", [None, 20])
def test_after_keeps_earlier_indices_and_appends_frequent_attributes(hash_bits):
    template = Template("U:%x[0,0]")
    earlier_pipeline, _ = fit_pipeline([["old"]], template, hash_bits=hash_bits)
    new_sequences = [["new", "old", "rare", "new"]]
    pipeline, frames = fit_pipeline(new_sequences, template, hash_bits=hash_bits)
    merged_pipeline, merged_frames = pipeline.after(earlier_pipeline, frames, min_freq=2)
    assert merged_frames.ids.tolist() == [[1], [0], [-1], [1]]
    assert merged_pipeline.encode(new_sequences).ids.tolist() == [[1], [0], [-1], [1]]


def test_encode_accepts_tokens_without_the_label_column():
    pipeline, frames = fit_pipeline([[["O", "a", "DT"]]], Template("U:%x[0,1]/%x[0,2]"), label_column=0)
    assert pipeline.read_columns() == [1, 2]
    assert pipeline.places(2) == {1: 0, 2: 1}
    assert decode_names(pipeline, pipeline.encode([[["a", "DT"]]])) == decode_names(pipeline, frames) == [["U:a/DT"]]


@pytest.mark.parametrize("kind", ["dicts", "arrays"])
def test_pipeline_without_a_template_has_no_token_columns(kind):
    pipeline = Pipeline(kind)
    assert (pipeline.read_columns(), pipeline.own_slots(), pipeline.word_slots) == ([], None, {})


def test_tokenizer_is_saved_under_the_format_keys():
    pipeline, _ = fit_pipeline([["Mr.", "Lee"]], "text")
    loaded_pipeline = from_json(to_json(pipeline))
    assert list(loaded_pipeline.token_boundaries) == [
        "words",
        "infixes",
        "whitespace_only",
        "keeps_graphemes",
        "splits_unspaced_scripts",
    ]
    assert loaded_pipeline.tokenizer.split("Mr. Ng.") == ["Mr.", "Ng", "."]
