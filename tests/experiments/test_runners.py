"""The flags that the runners share."""

import pkgutil
import re
import sys

import numpy as np
import pytest
from absl import flags
from absl.testing import flagsaver

import dscrf_jax
import experiments
from dscrf_jax.io import datasets
from dscrf_jax.io.datasets import Split
from experiments import _common

RUNNERS = [
    module.name
    for module in pkgutil.iter_modules(experiments.__path__)
    if not module.name.startswith("_") and not module.ispkg
]
TABLE_RUNNERS = [name for name in RUNNERS if name not in ("train", "evaluate")]


@pytest.fixture
def stub_datasets(monkeypatch, tmp_path):
    """Makes every data set two splits of one example, whose label also serves as a transcript and a speaker."""
    split = Split([np.zeros((2, 2))], [("a", "b")])
    monkeypatch.setattr(datasets, "load", lambda name: {"train": split, "test": split})
    monkeypatch.setattr(datasets, "folder", lambda name: tmp_path)
    monkeypatch.setattr(dscrf_jax, "read_template", lambda path: None)
    monkeypatch.setattr(dscrf_jax.ngram, "read_arpa", lambda path: None)


@pytest.mark.parametrize("runner_name", TABLE_RUNNERS)
def test_help_lists_own_and_shared_flags(runner_name, run_runner, capsys):
    run_runner(runner_name, "--help")
    listed_names = set(re.findall(r"^  --(?:\[no\])?(\w+):", capsys.readouterr().out, re.MULTILINE))
    own_names = {flag.name for flag in flags.FLAGS.get_flags_for_module(f"{experiments.__path__[0]}/{runner_name}.py")}
    assert listed_names >= own_names | {"seed", "models", "restore", "plot"}


@pytest.mark.parametrize("runner_name", TABLE_RUNNERS)
def test_positional_argument_is_rejected(runner_name, run_runner):
    assert "unexpected argument 'deep'" in run_runner(runner_name, "deep")


@pytest.mark.parametrize(
    ("runner_name", "argument", "valid_name"),
    [
        ("alignment", "--only=typo", "IBM-1"),
        ("conll2000", "--systems=linear,typo", "second-order"),
        ("digits", "--sets=typo", "usps"),
        ("digits", "--only=typo", "SVM"),
        ("language_id", "--rows=typo", "gmm_mmi"),
        ("variants", "--tables=typo", "labels"),
        ("ocr_letters", "--systems=typo", "deep"),
        ("ocr_letters", "--folds=typo", "train"),
        ("tagging", "--sets=typo", "atis"),
        ("tagging", "--systems=typo", "crfsuite"),
        ("timit", "--systems=typo", "deep"),
        ("timit", "--folds=typo", "train"),
        ("translation", "--only=typo", "default"),
    ],
)
def test_unknown_name_is_rejected_before_any_output(
    runner_name, argument, valid_name, run_runner, stub_datasets, capsys
):
    message = run_runner(runner_name, argument)
    assert message.startswith(argument.split("=")[0])
    assert "'typo'" in message
    assert repr(valid_name) in message
    assert not capsys.readouterr().out


@pytest.mark.parametrize(("argument", "cause"), [("--only=(", "not a regular expression"), ("--sets=", "nothing")])
def test_malformed_selection_is_rejected(argument, cause, run_runner):
    assert cause in run_runner("digits", argument)


@pytest.mark.parametrize(
    ("runner_name", "estimator_name", "arguments"),
    [
        ("classification", "DeepCRFClassifier", []),
        ("conll2000", "CRF", []),
        ("digital_silence", "Recogniser", []),
        ("digits", "ImageClassifier", []),
        ("ocr_letters", "DeepCRF", []),
        ("optimisers", "LogLinearClassifier", []),
        ("speech_ladder", "Recogniser", []),
        ("tagging", "DeepCRF", ["--systems=deep"]),
    ],
)
def test_seed_reaches_estimator(runner_name, estimator_name, arguments, run_runner, stub_datasets, monkeypatch):
    monkeypatch.setattr(getattr(dscrf_jax, estimator_name), "fit", lambda self, *_, **__: sys.exit(self.random_state))
    assert run_runner(runner_name, "--seed=7", *arguments) == 7


def test_saved_models_of_different_seeds_do_not_collide(run_runner, stub_datasets, monkeypatch, tmp_path):
    monkeypatch.setattr(dscrf_jax.DeepCRF, "fit", lambda *_: None)
    monkeypatch.setattr(dscrf_jax.DeepCRF, "save", lambda _, path: sys.exit(path.name))
    model_names = []
    for seed in (0, 2):
        with flagsaver.flagsaver():
            model_names.append(run_runner("ocr_letters", "--systems=deep", f"--seed={seed}", f"--models={tmp_path}"))
    assert model_names == ["ocr-deep-train", "ocr-deep-train-seed2"]


def test_runner_without_model_flags_takes_only_seed(isolated_flags, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["runner", "--seed=3"])
    with pytest.raises(SystemExit, match="3"):
        _common.run_main(lambda: sys.exit(_common.get_seed()), has_model_flags=False)
    assert not {"models", "restore", "plot"} & set(flags.FLAGS)
