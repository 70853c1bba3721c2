"""The portable file: it predicts like the exported tagger, stays loadable, and needs no JAX."""

import dataclasses
import json
import pickle
import struct
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dscrf_jax
from dscrf_jax import (
    CRF,
    DeepCRF,
    HiddenCRF,
    InputError,
    LayerSpec,
    ModelError,
    Template,
    estimators,
    model,
    optim,
    serialization,
    training,
)
from dscrf_jax.cli import _predictors
from dscrf_jax.features import Pipeline, StepTable
from dscrf_jax.serialization import _mapped_file, _migrations
from tests.cli.runner import get_error, get_json_output, get_output, start_python, wait_for_exit

FORMAT_1_DIRECTORY = Path(__file__).parent.parent / "estimators/format_1"
FIXTURE_DIRECTORY = Path(__file__).parent / "format_2"
WORDS = [["Zoë", "van", "Dam", "sings", "."], ["in", "New", "York"], ["\ud800", "a"]]
NEW_WORDS = [["Zoe\u0308", "sings", "in", "York", "today"], [], ["New", "\ud800"]]
LABELS = [["B-X", "I-X", "I-X", "O", "O"], ["O", "B-Y", "I-Y"], ["B-X", "O"]]
LINEAR_LAYERS = [LayerSpec(chain=True)]
DEEP_LAYERS = [LayerSpec(states=2, groups=2, centred=True, window=1), LayerSpec(chain=True, posterior_window=1)]


def make_dicts(sentences):
    return [[{"word": word, "size": len(word) / 3, "title": word.istitle()} for word in words] for words in sentences]


def make_vector_dicts(sentences):
    return [[{"word": word, "vector": [len(word), ord(word[-1]) % 5]} for word in words] for words in sentences]


def make_dataframes(sentences):
    return [
        pd.DataFrame({"size": map(len, words), "code": [ord(word[0]) % 7 for word in words]}) for words in sentences
    ]


def make_tables(sentences):
    return [
        StepTable({"size": np.array([np.nan, *map(len, words[1:])]), "case": np.array(["a"] * len(words), object)})
        for words in filter(None, sentences)
    ]


def build_tagger(X, tagger=None, layers=LINEAR_LAYERS, prepare=None, decoding=None, **encoder_settings):
    """Returns a tagger with random weights, which avoids compiling a training step."""
    corpus = training.CorpusEncoder(**encoder_settings).encode(X, LABELS)
    corpus = prepare(corpus) if prepare else corpus
    spec = corpus.build_spec(layers)
    rng = np.random.default_rng(0)
    params = tuple(
        model.LayerParams(
            **{
                name: (rng.normal(size=shape) * (rng.random(shape) < 0.45)).astype(np.float32)
                for name, shape in spec.get_weight_shapes(index).items()
                if shape
            }
        )
        for index in range(len(layers))
    )
    result = optim.Result(0.0, 0, "converged", decoding=decoding)
    return (tagger or DeepCRF()).set_stack(corpus.to_fitted_stack(spec, params, result))


CASES = {
    "text": (list, {"features": "text", "constraints": "BIO"}),
    "gazetteers": (list, {"features": "text", "gazetteers": {"city": ["new york"]}, "decoding": "posterior"}),
    "transition features": (list, {"features": Template("U:%x[0,0]\nB1:%shape[0,0]\nB")}),
    "hashed": (list, {"features": "text", "hash_bits": 6}),
    "hidden states": (
        list,
        {"features": "text", "tagger": HiddenCRF(), "prepare": lambda corpus: corpus.add_hidden_states([2] * 5)},
    ),
    "dicts": (make_dicts, {"tagger": CRF()}),
    "scaled dicts": (make_dicts, {"prepare": lambda corpus: corpus.scale_features(0, 1, True)}),
    "vectors": (make_vector_dicts, {"layers": DEEP_LAYERS}),
    "splines": (make_dataframes, {"layers": DEEP_LAYERS, "prepare": lambda corpus: corpus.scale_features(3, 2, True)}),
    "time series": (make_tables, {}),
}


def export_tagger(tagger, directory):
    tagger.export(directory / "tagger.dscrf", format="portable")
    return directory / "tagger.dscrf"


@pytest.fixture(scope="module")
def text_model_path(tmp_path_factory):
    return export_tagger(build_tagger(WORDS, features="text"), tmp_path_factory.mktemp("portable"))


@pytest.mark.parametrize("case_name", CASES)
def test_portable_tagger_predicts_like_the_estimator(case_name, tmp_path):
    convert_words, settings = CASES[case_name]
    tagger = build_tagger(convert_words(WORDS), **settings)
    portable = dscrf_jax.load(export_tagger(tagger, tmp_path))
    X = convert_words(NEW_WORDS)
    assert portable.classes_ == tagger.classes_
    assert portable.predict(X) == list(map(portable.predict_single, X)) == tagger.predict(X)
    for actual, expected in zip(portable.predict_proba(X), tagger.predict_proba(X), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    if convert_words is list:
        X = [*X, "Zoë sings in New York."]
    expected_spans = [pytest.approx(tuple(span), abs=1e-5) for spans in tagger.predict_spans(X) for span in spans]
    assert [tuple(span) for spans in portable.predict_spans(X) for span in spans] == expected_spans != []


@pytest.mark.parametrize("model_name", ["crf", "deep", "hidden"])
def test_exported_format_1_model_keeps_its_marginals(model_name, tmp_path):
    X, expected = json.loads((FORMAT_1_DIRECTORY / "expected.json").read_text())[model_name]
    portable = dscrf_jax.load(export_tagger(dscrf_jax.load(FORMAT_1_DIRECTORY / model_name), tmp_path))
    np.testing.assert_allclose(portable.predict_proba([X])[0], expected, atol=1e-4)


@pytest.mark.parametrize("model_name", ["text", "dicts"])
def test_file_of_format_2_keeps_its_predictions(model_name):
    sequence, labels, probabilities = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())[model_name]
    portable = dscrf_jax.load(FIXTURE_DIRECTORY / f"{model_name}.dscrf")
    assert portable.predict_single(sequence) == portable.predict([sequence, sequence])[1] == labels
    np.testing.assert_allclose(portable.predict_proba([sequence])[0], probabilities, atol=1e-4)


def test_pickled_tagger_does_not_need_the_file(tmp_path):
    path = export_tagger(build_tagger(WORDS, features="text"), tmp_path)
    portable = dscrf_jax.load(path)
    expected = portable.predict_single(NEW_WORDS[0])
    pickled_tagger = pickle.dumps(portable)
    path.unlink()
    assert pickle.loads(pickled_tagger).predict_single(NEW_WORDS[0]) == expected


def test_export_over_a_loaded_file_leaves_the_loaded_model_unchanged(tmp_path):
    portable = dscrf_jax.load(export_tagger(build_tagger(WORDS, features="text"), tmp_path))
    expected = portable.predict_marginals(NEW_WORDS)
    assert dscrf_jax.load(export_tagger(build_tagger(make_dicts(WORDS)), tmp_path)).pipeline_.kind == "dicts"
    assert portable.predict_marginals(NEW_WORDS) == expected


@pytest.mark.parametrize(
    ("damage_content", "message"),
    [
        (lambda content: b"", "is not a model"),
        (lambda content: b"word label\n", "is not a model"),
        (lambda content: b"lCRF" + content, "from_crfsuite"),
        (lambda content: content[:5], "truncated: it has only 5 bytes"),
        (lambda content: content[:-1], r"truncated: it has [\d,]+ of [\d,]+ bytes"),
        (lambda content: content + b"\n", "checksum"),
        (lambda content: content[:9000] + bytes([content[9000] ^ 1]) + content[9001:], "checksum"),
        (lambda content: content[:4096] + content[8192:12288] + content[4096:8192] + content[12288:], "checksum"),
        (lambda content: content[:8] + struct.pack("<I", 99) + content[12:], "format 99, newer than"),
    ],
)
def test_load_reports_an_unusable_file(damage_content, message, text_model_path, tmp_path):
    (tmp_path / "damaged").write_bytes(damage_content(text_model_path.read_bytes()))
    with pytest.raises(ModelError, match=message):
        dscrf_jax.load(tmp_path / "damaged")


@pytest.mark.parametrize("copy_location", ["memory", "temporary file", "missing temporary directory"])
def test_overwriting_a_file_in_place_leaves_the_loaded_model_unchanged(
    copy_location, text_model_path, tmp_path, monkeypatch
):
    expected = dscrf_jax.load(text_model_path).predict_marginals(NEW_WORDS)
    if copy_location != "memory":
        monkeypatch.setattr(_mapped_file, "_MAX_IN_MEMORY_BYTES", 0)
    if copy_location == "missing temporary directory":
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    content = text_model_path.read_bytes()
    path = tmp_path / "live.dscrf"
    path.write_bytes(content)
    portable = dscrf_jax.load(path)
    path.write_bytes(content[:100].ljust(len(content), b"\0"))
    assert portable.predict_marginals(NEW_WORDS) == expected
    with pytest.raises(ModelError, match="checksum"):
        dscrf_jax.load(path)


@pytest.mark.parametrize(
    ("edit_description", "message"),
    [
        (lambda description: description.update(estimator="SemiCRF"), "SemiCRF.*upgrade"),
        (lambda description: description["settings"].update(temperature=2), "temperature.*upgrade"),
        (lambda description: description["result"]["fields"].update(beam=2), "beam.*upgrade"),
        (lambda description: description["labels"].pop(), "damaged: states_ has 4 items, but spec_.labels is 5"),
    ],
)
def test_load_rejects_an_unknown_or_inconsistent_description(edit_description, message, text_model_path, tmp_path):
    description, arrays = serialization.read_mapped_file(text_model_path)
    edit_description(description)
    serialization.write_mapped_file(tmp_path / "edited", description, arrays)
    with pytest.raises(ModelError, match=message):
        dscrf_jax.load(tmp_path / "edited")


def test_unpickling_migrates_an_older_format_and_rejects_a_newer_one(text_model_path, monkeypatch):
    def rename_labels(description, arrays):
        return description | {"labels": list("abcde")}, arrays

    portable = dscrf_jax.load(text_model_path)
    with monkeypatch.context() as patch:
        patch.setattr(serialization, "FORMAT_VERSION", 99)
        newer_pickle = pickle.dumps(portable)
    with pytest.raises(ModelError, match="format 99, newer than"):
        pickle.loads(newer_pickle)
    older_pickle = pickle.dumps(portable)
    monkeypatch.setattr(_migrations, "_MIGRATIONS", (*_migrations._MIGRATIONS, rename_labels))
    assert pickle.loads(older_pickle).classes_ == list("abcde")


def test_load_of_the_estimators_package_opens_a_portable_file(text_model_path):
    assert estimators.load(text_model_path).predict(NEW_WORDS) == dscrf_jax.load(text_model_path).predict(NEW_WORDS)


class LowercasePipeline(Pipeline):
    def encode(self, sequences):
        return super().encode([list(map(str.lower, words)) for words in sequences])


def test_single_sequence_uses_an_overridden_encode():
    tagger = build_tagger(WORDS, features="text")
    expected = tagger.predict_proba([["new", "york"]])
    tagger.pipeline_ = LowercasePipeline(**dataclasses.asdict(tagger.pipeline_))
    np.testing.assert_allclose(tagger.predict_proba([["New", "York"]]), expected, atol=1e-5)


def test_export_refuses_what_a_file_cannot_hold(tmp_path):
    tagger = build_tagger(WORDS, features="text")
    with pytest.raises(InputError, match="only for the format crfsuite"):
        tagger.export(tmp_path / "tagger", "portable", boundary_attributes=True)
    tagger.pipeline_ = LowercasePipeline(**dataclasses.asdict(tagger.pipeline_))
    with pytest.raises(ModelError, match="custom class LowercasePipeline"):
        export_tagger(tagger, tmp_path)
    with pytest.raises(ModelError, match="labels whole sequences"):
        export_tagger(dscrf_jax.load(FORMAT_1_DIRECTORY / "classifier"), tmp_path)
    assert not list(tmp_path.iterdir())


def test_estimator_notices_replaced_weights():
    tagger = build_tagger(WORDS, features="text")
    assert set(tagger.predict_single(WORDS[0])) != {"O"}
    tagger.params_ = (tagger.params_[0].replace(bias=100 * np.eye(5, dtype=np.float32)[-1]),)
    assert set(tagger.predict_single(WORDS[0])) == {"O"}


def test_estimator_notices_changes_in_place():
    tagger = build_tagger(WORDS, features="text")
    [layer_params] = tagger.params_
    tagger.params_ = [layer_params]
    assert set(tagger.predict_single(WORDS[0])) != {"O"}
    transitions = np.zeros((5, 5), np.float32)
    transitions[4, 4] = 1000
    tagger.params_[0] = layer_params.replace(transitions=transitions)
    assert set(tagger.predict_single(WORDS[0])) == {"O"}
    tagger.params_ = tuple(tagger.params_)
    assert set(tagger.predict_single(WORDS[0])) == {"O"}
    transitions[0, 0] = 2000
    assert set(tagger.predict_single(WORDS[0])) == {"B-X"}


def test_estimator_predicts_with_assigned_attributes():
    tagger, new_tagger = build_tagger(WORDS, features="text"), CRF()
    for name in ("classes_", "states_", "pipeline_", "spec_", "params_", "result_"):
        setattr(new_tagger, name, getattr(tagger, name))
    assert new_tagger.predict(NEW_WORDS) == tagger.predict(NEW_WORDS)


@pytest.mark.parametrize(
    ("name", "message"),
    [("params_", r"params\[0\].sparse has shape"), ("pipeline_", r"pipeline_.attributes has \d+ items, but spec_")],
)
def test_estimator_rejects_an_attribute_of_another_model(name, message):
    tagger = build_tagger(WORDS, features="text")
    setattr(tagger, name, getattr(build_tagger(make_dicts(WORDS)), name))
    with pytest.raises(InputError, match=message):
        tagger.predict(NEW_WORDS)


def test_commands_switch_a_directory_to_the_estimator_for_long_sequences(text_model_path, tmp_path):
    tagger = build_tagger(WORDS, features="text")
    tagger.save(tmp_path / "model")
    selector = _predictors.PredictorSelector(str(tmp_path / "model"))
    long_sequences = [["a"] * 30_000] * 2
    assert type(selector.select_predictor([["a"] * 50] * 20_000)) is dscrf_jax.PortableTagger
    assert type(selector.select_predictor(long_sequences)) is dscrf_jax.PortableTagger
    assert type(selector.select_predictor(long_sequences)) is DeepCRF
    assert selector.select_predictor(NEW_WORDS).predict(NEW_WORDS) == tagger.predict(NEW_WORDS)
    file_selector = _predictors.PredictorSelector(str(text_model_path))
    assert type(file_selector.select_predictor(long_sequences * 2)) is dscrf_jax.PortableTagger


def test_tag_command_gives_the_same_output_for_a_file_and_a_directory(tmp_path):
    model_directory, model_file, data_file = tmp_path / "model", tmp_path / "model.dscrf", tmp_path / "data.txt"
    tagger = build_tagger(WORDS, features="text")
    tagger.save(model_directory)
    data_file.write_text("New B-Y\nYork I-Y\nsings O\n")
    get_output("export", "--model", model_directory, "--format", "portable", "--output", model_file)
    record = get_json_output("tag", "--model", model_file, "--spans", "--confidence", data_file)
    assert record == get_json_output("tag", "--model", model_directory, "--spans", "--confidence", data_file)
    assert record["predicted"] == tagger.predict_single(["New", "York", "sings"])
    assert "--nbest needs the model's directory" in get_error("tag", "--model", model_file, "--nbest", 2, data_file)
    assert "is a portable file" in get_error("inspect", "--model", model_file)


SLIM_INSTALL_PROGRAM = """
import sys

class ImportBlocker:
    def find_spec(self, name, path=None, target=None):
        allowed_packages = sys.stdlib_module_names | {"dscrf_jax", "numpy", "psutil", "regex"}
        if name.partition(".")[0] not in allowed_packages and not name.startswith("_sysconfigdata"):
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, ImportBlocker())
import numpy as np
import dscrf_jax
from dscrf_jax.cli.main import main

text_path, frames_path, data_path = sys.argv[1:]
tagger = dscrf_jax.load(text_path)
print(tagger.predict_single(["New", "York"]))
tagger.predict_spans(["Ada sings in New York."])
tagger.predict([["New", "York"]], pinned=[{0: "O"}], loss=1 - np.eye(5))
dscrf_jax.load(frames_path).predict_segments([np.ones((3, 2))])
main(["tag", "--model", text_path, "--confidence", "--spans", "--probability", data_path])
main(["eval", "--model", text_path, data_path])
main(["inspect", "--model", text_path])
"""


def test_prediction_imports_only_the_packages_of_the_slim_install(text_model_path, tmp_path):
    convert_words, settings = CASES["splines"]
    frames_path = export_tagger(build_tagger(convert_words(WORDS), **settings), tmp_path)
    (tmp_path / "data.txt").write_text("New B-Y\nYork I-Y\n")
    process = start_python("-c", SLIM_INSTALL_PROGRAM, text_model_path, frames_path, tmp_path / "data.txt")
    _, output, messages = wait_for_exit(process, expected_status=1)
    assert output.startswith(str(dscrf_jax.load(text_model_path).predict_single(["New", "York"])))
    assert "accuracy" in output
    assert "which is not installed" in messages  # Only the last command fails.
