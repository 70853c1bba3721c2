"""The list of a tagger's errors, and the confidence intervals of its scores."""

import numpy as np
import pytest
from scipy import stats

from dscrf_jax import InputError, metrics


@pytest.mark.parametrize(
    ("gold", "predicted", "expected_errors"),
    [
        ("B-A I-A O", "B-A I-A O", []),
        ("B-A O O", "O O B-A", [("missed", (0, 1, "A"), []), ("spurious", None, [(2, 3, "A")])]),
        ("B-A I-A", "B-C I-C", [("type", (0, 2, "A"), [(0, 2, "C")])]),
        ("B-A I-A", "B-A B-C", [("boundary", (0, 2, "A"), [(0, 1, "A"), (1, 2, "C")])]),
        ("B-A B-A", "B-A I-A", [("boundary", (0, 1, "A"), [(0, 2, "A")]), ("boundary", (1, 2, "A"), [(0, 2, "A")])]),
        ("? O", "B-A O", []),
        ("? sit sit run", "run run run run", [("label", (1, 3, "sit"), [(1, 3, "run")])]),
    ],
)
def test_find_errors_assigns_kinds(gold, predicted, expected_errors):
    gold_labels = [None if label == "?" else label for label in gold.split()]
    errors = metrics.find_errors([gold_labels], [predicted.split()])
    assert [(error.kind, error.gold, error.predicted) for error in errors] == expected_errors


def test_errors_account_for_every_wrong_span_of_the_report():
    gold, predicted = np.random.default_rng(0).choice(["O", "B-A", "I-A", "B-C", "I-C"], (2, 50, 9)).tolist()
    errors = metrics.find_errors(gold, predicted)
    scores = metrics.report(gold, predicted)
    wrong_predictions = {(error.sequence_index, span) for error in errors for span in error.predicted}
    assert sum(error.gold is not None for error in errors) == scores["gold_spans"] - scores["correct_spans"]
    assert len(wrong_predictions) == scores["found_spans"] - scores["correct_spans"]


def test_interval_of_equal_groups_is_the_t_interval_of_their_means():
    is_correct = np.random.default_rng(0).random((6, 2, 20)) < np.linspace(0.4, 0.8, 6)[:, None, None]
    predicted = np.where(is_correct, "a", "b").reshape(12, 20).tolist()
    intervals = metrics.compute_intervals([["a"] * 20] * 12, predicted, np.repeat(range(6), 2).tolist())
    expected_interval = stats.ttest_1samp(100 * is_correct.mean((1, 2)), 0).confidence_interval()
    assert intervals == {"accuracy": pytest.approx(tuple(expected_interval))}


def test_f1_interval_equals_the_jackknife_of_the_report():
    gold, predicted = np.random.default_rng(1).choice(["O", "B-A"], (2, 12, 9)).tolist()
    scores = [metrics.report(gold[:i] + gold[i + 1 :], predicted[:i] + predicted[i + 1 :])["f1"] for i in range(12)]
    expected_interval = stats.t.interval(0.95, 11, metrics.report(gold, predicted)["f1"], np.sqrt(11 * np.var(scores)))
    assert metrics.compute_intervals(gold, predicted)["f1"] == pytest.approx(expected_interval)


def test_interval_needs_two_groups():
    with pytest.raises(InputError, match="at least two"):
        metrics.compute_intervals([["a"], ["b"]], [["a"], ["a"]], groups=[1, 1])


def test_integer_labels_against_strings_are_an_error():
    with pytest.raises(InputError, match="differ in type from the predictions: 0 and '0'"):
        metrics.accuracy([[0, 1]], [["0", "1"]])
