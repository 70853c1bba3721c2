"""`dscrf classify`."""

import json
import shutil

import numpy as np
import pytest
import soundfile

import dscrf_jax
from tests.cli.runner import get_error, get_json_output, get_output, run_command
from tests.cli.sample_data import synthesize_sweep

AUDIO_FORMATS = [("wav", 8000), ("flac", 22050), ("mp3", 44100)]
LABELS_BY_DIRECTION = {
    "rising": "ri\u2028sing",
    "falling": "falling",
}  # The first label holds a Unicode line separator.


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """18 recordings, of which six are stereo. train.csv lists the first twelve, and test.csv the others."""
    directory = tmp_path_factory.mktemp("recordings")
    rng = np.random.default_rng(0)
    manifest_rows = []
    for index, direction in enumerate(list(LABELS_BY_DIRECTION) * 9):
        suffix, sample_rate = AUDIO_FORMATS[index % 3]
        samples = synthesize_sweep(direction, sample_rate, rng)
        soundfile.write(directory / f"{index}.{suffix}", np.c_[samples, samples] if index < 6 else samples, sample_rate)
        manifest_rows.append(f"{index}.{suffix},{LABELS_BY_DIRECTION[direction]}")
    (directory / "train.csv").write_text("\n".join(["path,label", *manifest_rows[:12]]), "utf-8")
    (directory / "test.csv").write_text("\n".join(["path,label", *manifest_rows[12:]]), "utf-8")
    return directory


@pytest.fixture(scope="module")
def training_result(data_directory):
    flags = ["--model", data_directory / "model", "--plot", data_directory / "overview.svg"]
    command_result = run_command("classify", "train", "--train", data_directory / "train.csv", *flags)
    assert command_result.exit_status == 0, command_result.stderr
    return command_result


@pytest.fixture(scope="module")
def model_path(training_result, data_directory):
    return data_directory / "model"


def test_train_reports_the_manifest_and_plots_the_overview(training_result, data_directory, model_path):
    expected_prefix = f"read {data_directory / 'train.csv'} (columns path, label): 12 recordings, no speakers, 2 labels"
    assert training_result.stderr.startswith(expected_prefix)
    assert "Occupation in layer 1" in (data_directory / "overview.svg").read_text("utf-8")
    assert dscrf_jax.load(model_path).preset == "default"


def test_eval_prints_the_accuracy_and_plots_the_confusions(model_path, data_directory, tmp_path):
    plot_path = tmp_path / "confusions.svg"
    scores = get_json_output(
        "classify", "eval", "--model", model_path, data_directory / "test.csv", "--plot", plot_path
    )
    assert scores == {"sequences": 6, "accuracy": 100}
    assert "100.00% of 6 " in plot_path.read_text("utf-8")


def test_predict_prints_path_label_and_probability(model_path, data_directory):
    lines = get_output("classify", "predict", "--model", model_path, data_directory / "test.csv").splitlines()
    path, label, probability = lines[1].split("\t")
    assert (len(lines), path, label) == (6, "13.flac", "falling")
    assert 0.5 < float(probability) <= 1


def test_predict_quotes_tabs_and_line_separators(model_path, data_directory, tmp_path):
    shutil.copy(data_directory / "12.wav", tmp_path / "a\tb.wav")
    (tmp_path / "new.csv").write_text('path,speaker\n"a\tb.wav",x\n')
    [line] = get_output("classify", "predict", "--model", model_path, tmp_path / "new.csv").splitlines()
    assert list(map(json.loads, line.split("\t")[:2])) == ["a\tb.wav", LABELS_BY_DIRECTION["rising"]]


def test_export_writes_posteriors_and_never_overwrites(model_path, data_directory, tmp_path):
    arguments = [
        "classify",
        "export",
        "--model",
        model_path,
        data_directory / "test.csv",
        "--output",
        tmp_path / "a.npz",
    ]
    get_output(*arguments)
    assert np.load(tmp_path / "a.npz")["12.wav"].shape == (48, 128)
    assert "File exists" in get_error(*arguments)


def test_tag_rejects_a_classifier(model_path, data_directory):
    assert "use dscrf classify" in get_error("tag", "--model", model_path, data_directory / "test.csv")


@pytest.mark.parametrize(
    ("corrupt_file", "expected_message"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_text("not sound"), "not readable as audio"),
        (lambda path: soundfile.write(path, np.zeros(8000), 8000), "the audio is silent"),
        (lambda path: soundfile.write(path, np.sin(np.arange(80)), 8000), "the audio is too short"),
    ],
)
def test_train_names_the_line_of_an_invalid_recording(data_directory, tmp_path, corrupt_file, expected_message):
    directory = shutil.copytree(data_directory, tmp_path / "recordings", ignore=shutil.ignore_patterns("model"))
    corrupt_file(directory / "3.wav")
    error_output = get_error("classify", "train", "--train", directory / "train.csv", "--model", tmp_path / "model")
    assert f"train.csv, line 5: {directory / '3.wav'}: {expected_message}" in error_output


def test_predict_accepts_a_file_or_a_directory(data_directory, model_path):
    lines = get_output("classify", "predict", "--model", model_path, data_directory).split("\n")[:-1]
    assert len(lines) == 18
    assert lines[1].startswith(f"{data_directory / '1.flac'}\tfalling\t")
    assert get_output("classify", "predict", "--model", model_path, data_directory / "1.flac") == f"{lines[1]}\n"


def test_train_passes_the_preset_to_the_classifier(data_directory, tmp_path, monkeypatch):
    def report_preset(classifier, *_):
        raise dscrf_jax.InputError(f"fit with preset {classifier.preset}")

    monkeypatch.setattr(dscrf_jax.DeepCRFClassifier, "fit", report_preset)
    flags = ["--train", data_directory / "train.csv", "--model", tmp_path / "model", "--preset", "paper"]
    assert "fit with preset paper" in get_error("classify", "train", *flags)
