"""The task suite, the baselines and the table of `experiments.defaults`, on synthetic data."""

import dataclasses
import importlib
import sys

import numpy as np
import pytest
import threadpoolctl
from absl.testing import flagsaver

import dscrf_jax
from dscrf_jax import metrics
from dscrf_jax.errors import InputError
from dscrf_jax.io.datasets import Split
from experiments import _baselines, _task_suite
from experiments._baselines import Prediction
from experiments._task_suite import Fold, Task, load_task, make_dev_fold


@pytest.fixture(scope="module")
def defaults():
    """Imports the runner, and removes its flags, since other runners define the same names."""
    with flagsaver.flagsaver():
        module = importlib.import_module("experiments.defaults")
    del sys.modules["experiments.defaults"]
    return module


@pytest.fixture
def small_boosters(monkeypatch):
    monkeypatch.setattr(_baselines, "_MAX_BOOSTING_ITERATIONS", 10)
    with threadpoolctl.threadpool_limits(1):
        yield


def make_task(gold_labels, kind="symbols", measure="accuracy"):
    split = Split(gold_labels, gold_labels)
    return Task(kind, [Fold(split, split)], measure)


def make_lookahead_task(kind):
    """The label of a token is the symbol two tokens later, which a radius of 1 cannot see."""
    symbols = np.random.default_rng(0).integers(2, size=(60, 12))
    symbols[:, -1] = 0  # Repeating the last frame then gives the label of the last two tokens.
    encode = {
        "text": lambda row: ["ab"[symbol] for symbol in row],
        "symbols": lambda row: [{"letter": "ab"[symbol]} | ({"is_b": True} if symbol else {}) for symbol in row],
        "frames": lambda row: row[:, None] * 2.0 - 7,
    }[kind]
    corpus = Split(list(map(encode, symbols)), [["xy"[symbol] for symbol in row[2:]] + ["x", "x"] for row in symbols])
    return Task(kind, [Fold(corpus.take(range(50)), corpus.take(range(50, 60)))], window_radii=(1, 2))


def test_dev_folds_hold_out_different_whole_groups_of_the_training_data():
    groups = list("abcde" * 3)
    fold = Fold(Split(groups, groups), Split(["test"], ["test"]), groups)
    task = Task("sequences", [fold, fold])
    first, second = make_dev_fold(task, 0), make_dev_fold(task, 1)
    assert (first.test.X, second.test.X) == (["a"] * 3, ["b"] * 3)
    assert first.train.X == first.groups == list("bcde" * 3)


def test_dev_fold_of_sequences_sorted_by_class_has_every_class():
    dev_fold = make_dev_fold(make_task(sorted("abc" * 5), "sequences"))
    assert (dev_fold.test.y, dev_fold.groups) == (list("abc"), None)


@pytest.mark.parametrize("arguments", [("typo",), ("atis", "typo")])
def test_load_task_rejects_an_unknown_name(arguments):
    with pytest.raises(InputError, match="typo"):
        load_task(*arguments)


def test_ocr_disjoint_shares_no_word_between_training_dev_and_test(data):
    data("ocr_letters")
    task = load_task("ocr_disjoint")
    dev_fold = make_dev_fold(task)
    word_sets = [set(map("".join, split.y)) for split in (dev_fold.train, dev_fold.test, task.folds[0].test)]
    assert sum(map(len, word_sets)) == len(set.union(*word_sets)) == 55


def test_har_sensors_shares_no_person(monkeypatch):
    monkeypatch.setattr(_task_suite.datasets, "load", lambda _: {person: Split([person], [0]) for person in range(23)})
    (fold,) = load_task("har_sensors").folds
    assert fold.groups == fold.train.X
    assert set(fold.test.X).isdisjoint(fold.groups)


@pytest.mark.parametrize(
    ("run_baseline", "kind"),
    [
        (_baselines.run_crfsuite, "text"),
        (_baselines.run_crfsuite, "symbols"),
        (_baselines.run_crfsuite, "frames"),
        (_baselines.run_window_boosting, "symbols"),
        (_baselines.run_window_boosting, "frames"),
    ],
)
def test_baseline_selects_the_radius_that_the_labels_need(run_baseline, kind, small_boosters):
    task = make_lookahead_task(kind)
    prediction = run_baseline(task, 0, 0)
    assert prediction.selection.startswith("radius=2")
    assert prediction.labels == task.test_labels


@pytest.mark.parametrize("run_baseline", [_baselines.run_summary_boosting, _baselines.run_minirocket])
def test_sequence_baseline_distinguishes_rising_from_falling_sequences(run_baseline, small_boosters):
    if run_baseline is _baselines.run_minirocket:
        pytest.importorskip("aeon")
    ramps = [np.linspace(0, 1, length)[:, None] for length in range(3, 33)]
    split = Split(ramps + [ramp[::-1] for ramp in ramps], ["up"] * 30 + ["down"] * 30)
    task = Task("sequences", [Fold(split, split.take([0, 59]))])
    assert run_baseline(task, 0, 0).labels == ["up", "down"]


def test_wide_window_has_the_statistics_before_around_and_after_a_frame():
    frames = np.random.default_rng(0).normal(size=(100, 1))
    segments = [frames[34:50], frames[42:58], frames[50:66]]
    expected = [statistic for segment in segments for statistic in (segment.mean(), segment.std())]
    np.testing.assert_allclose(_baselines.compute_frame_windows(frames, 16)[50, -6:], expected)


@pytest.mark.parametrize("best_penalty", [0.01, 0.1, 1, 100])
def test_search_penalty_finds_the_maximum(best_penalty):
    assert _baselines.search_penalty(lambda penalty: -abs(np.log(penalty / best_penalty))) == best_penalty


@pytest.mark.parametrize("measure", ["f1", "accuracy"])
def test_score_counts_sum_to_the_corpus_score(defaults, measure):
    gold, predicted = np.random.default_rng(0).choice(["O", "B-X", "I-X", "B-Y"], (2, 30, 6)).tolist()
    counts = defaults.compute_score_counts(make_task(gold, measure=measure), predicted)
    assert defaults.compute_score(counts) == pytest.approx(metrics.report(gold, predicted)[measure])


def test_paired_interval_matches_the_normal_interval_of_the_differences(defaults):
    is_correct = np.arange(400) < 240
    is_baseline_correct = np.arange(400) < 200
    counts = [np.column_stack([hits, np.ones(400, int)]) for hits in (is_correct, is_baseline_correct)]
    half_width = 196 * (0.1 * 0.9 / 400) ** 0.5
    assert defaults.compute_paired_interval(*counts, 0) == pytest.approx((10 - half_width, 10 + half_width), abs=0.4)


def test_calibration_error_weights_each_bin_by_its_size(defaults):
    task = make_task([list("aaaa")])
    error = defaults.compute_calibration_error(task, [list("abaa")], [0.7, 0.7, 0.3, 1.0000001])
    assert error == pytest.approx((2 * 0.2 + 0.7 + 0) / 4)


def test_cache_reruns_only_the_selected_systems(defaults, tmp_path):
    task = make_task([list("ab"), list("ba")])
    calls = []

    def collect(task, run_names, seed=0):
        calls.clear()
        systems = {
            "default": lambda *_: calls.append("default") or Prediction(task.test_labels, "deep", [0.9] * 4),
            "crfsuite": lambda *_: calls.append("crfsuite") or Prediction([list("aa"), list("bb")], ""),
            "linear": lambda *_: calls.append("linear") or Prediction([list("ab"), list("bb")], ""),
        }
        return defaults.collect_outputs(task, systems, run_names, seed, tmp_path)

    assert list(collect(task, ["crfsuite"])) == calls == ["crfsuite"]
    outputs = collect(task, None)
    assert calls == ["default", "linear"]
    assert collect(task, []) == outputs
    assert defaults.format_cells(task, outputs, 0)[-3:] == ["+25.00 (+0.00 to +50.00), linear", "0.100", "deep"]
    assert len(collect(task, ["default"])) == 3 and calls == ["default"]
    assert not collect(task, [], seed=1)
    assert not collect(make_task([list("bb"), list("ba")]), [])


@pytest.mark.parametrize(("kind", "estimator_name"), [("text", "DeepCRF"), ("sequences", "DeepCRFClassifier")])
def test_default_estimator_receives_the_seed_and_the_groups(defaults, monkeypatch, kind, estimator_name):
    monkeypatch.setattr(
        getattr(dscrf_jax, estimator_name), "fit", lambda self, *_, groups: sys.exit([self.random_state, groups])
    )
    task = make_task([["a"]], kind)
    task = dataclasses.replace(task, folds=[dataclasses.replace(task.folds[0], groups=["ada"])])
    with pytest.raises(SystemExit) as exit_request:
        defaults.get_systems(task, "toy")["default"](task, 0, 7)
    assert exit_request.value.code == [7, ["ada"]]
