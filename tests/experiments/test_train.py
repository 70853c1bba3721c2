"""`experiments.train` and `experiments.evaluate`, on the user's own files."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from absl.testing import flagsaver

import dscrf_jax
from dscrf_jax import training
from dscrf_jax.io import datasets
from dscrf_jax.io.datasets import Split
from experiments import _workdir

FLAGFILES = sorted((Path(__file__).parents[2] / "experiments/flags").glob("*.cfg"))


@pytest.fixture
def run_command(run_runner):
    def run(*arguments):
        with flagsaver.flagsaver():
            return run_runner(*map(str, arguments))

    return run


@pytest.fixture
def train_flags(tmp_path):
    frames = np.random.default_rng(0).normal(size=(2, 640, 2)).astype(np.float32)
    for name, split_frames in zip(("train", "test"), frames, strict=True):
        np.savez(tmp_path / name, frames=split_frames, lengths=[32] * 20, labels=(split_frames.prod(1) > 0).astype(int))
    return [f"--train_file={tmp_path}/train.npz", f"--test_file={tmp_path}/test.npz", "--states=4", "--epochs=3"]


def test_interrupted_sweep_resumes_and_evaluates_like_an_uninterrupted_one(
    run_command, train_flags, tmp_path, monkeypatch, capsys
):
    format_row = _workdir._format_row

    def interrupt_finetuning(stage_name, layer_number, row):
        if stage_name == "finetune" and row["epoch"] == 2:
            raise KeyboardInterrupt
        return format_row(stage_name, layer_number, row)

    sweep_path, single_path = tmp_path / "sweep", tmp_path / "single"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_workdir, "_format_row", interrupt_finetuning)
        run_command("train", *train_flags, f"--workdir={single_path}", "--seed=1")
    assert "repeat its command" in run_command("evaluate", f"--workdir={single_path}")
    assert "--seed=1, got 2" in run_command("train", *train_flags, f"--workdir={single_path}", "--seed=2")
    assert not run_command("train", *train_flags, f"--workdir={single_path}", "--seed=1")
    assert not run_command("train", *train_flags, f"--workdir={sweep_path}", "--seeds=0,1")

    resumed_params, other_seed_params, expected_params = (
        dscrf_jax.load(path / "model").params_ for path in (single_path, sweep_path / "seed_0", sweep_path / "seed_1")
    )
    jax.tree.map(np.testing.assert_array_equal, resumed_params, expected_params)
    assert not np.allclose(other_seed_params[0].dense, expected_params[0].dense)
    metrics_text = (single_path / "metrics.jsonl").read_text()
    assert metrics_text == (sweep_path / "seed_1/metrics.jsonl").read_text()
    assert {json.loads(line)["stage"] for line in metrics_text.splitlines()} == {"pretrain", "top", "finetune"}
    assert b"frame_entropy" in next((single_path / "tensorboard/pretrain").iterdir()).read_bytes()

    shutil.rmtree(single_path / "stages")
    (tmp_path / "train.npz").unlink()
    capsys.readouterr()
    for path in (single_path, sweep_path):
        assert not run_command("evaluate", f"--workdir={path}", "--json")
    single_summary, sweep_summary = map(json.loads, capsys.readouterr().out.splitlines())
    assert single_summary["accuracy"] == sweep_summary["accuracy_by_seed"]["1"]
    test_frames = np.load(tmp_path / "test.npz")
    predictions = dscrf_jax.load(single_path / "model").predict(test_frames["frames"].reshape(20, 32, 2))
    assert single_summary["accuracy"] == pytest.approx(100 * np.mean(np.ravel(predictions) == test_frames["labels"]))
    assert sweep_summary["accuracy"] == pytest.approx(np.mean(list(sweep_summary["accuracy_by_seed"].values())))


def test_finished_text_run_can_be_repeated_but_not_on_other_data(run_command, tmp_path):
    corpus_path = tmp_path / "train.txt"
    corpus_path.write_text("".join(f"the D\nword{index} N\n\n" for index in range(8)))
    arguments = ("train", f"--train_file={corpus_path}", f"--workdir={tmp_path}/run", "--hidden_layers=0", "--epochs=0")
    assert not run_command(*arguments)
    assert not run_command(*arguments)
    assert dscrf_jax.load(tmp_path / "run/model").predict_single(["the", "end"]) == ["D", "N"]
    corpus_path.write_text(corpus_path.read_text().replace(" D", " X"))
    assert "checkpoint of other data" in run_command(*arguments)


@pytest.mark.parametrize(
    ("argument", "message"),
    [("--test_fold=x", "valid names are '0', '1'"), ("--test_dataset=name", "equals --dataset")],
)
def test_invalid_test_data_is_rejected(argument, message, run_command, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "load", lambda name: dict.fromkeys("01", Split([], [])))
    assert message in run_command("train", "--dataset=name", argument, f"--workdir={tmp_path}")


def test_directory_with_other_files_is_not_used(run_command, train_flags, tmp_path):
    assert "holds no run" in run_command("train", *train_flags, f"--workdir={tmp_path}")
    assert "holds no run" in run_command("evaluate", f"--workdir={tmp_path}")


def test_last_flagfile_trains_the_same_model_as_the_paper_preset(run_command, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    split = Split([rng.normal(size=(32, 2)).astype(np.float32) for _ in range(8)], ["a", "b"] * 4)
    monkeypatch.setattr(datasets, "load", lambda name: {"0": split})
    monkeypatch.setattr(training._pretrain_stack, "MIN_STEPS_PER_PHASE", 2)
    [flagfile] = (path for path in FLAGFILES if "finetuned" in path.name)
    assert not run_command("train", f"--flagfile={flagfile}", f"--workdir={tmp_path}/run")
    expected_probabilities = dscrf_jax.DeepCRFClassifier(preset="paper").fit(split.X, split.y).predict_proba(split.X)
    probabilities = dscrf_jax.load(tmp_path / "run/model").predict_proba(split.X)
    np.testing.assert_allclose(probabilities, expected_probabilities, atol=1e-4)


@pytest.mark.parametrize("flagfile", FLAGFILES, ids=lambda path: path.stem)
def test_flagfile_parses(flagfile, run_command, tmp_path, monkeypatch):
    def exit_with_name(name):
        raise SystemExit(name)

    monkeypatch.setattr(datasets, "load", exit_with_name)
    assert run_command("train", f"--flagfile={flagfile}", f"--workdir={tmp_path}") == "cv3_eval"
