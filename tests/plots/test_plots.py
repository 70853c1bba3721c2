"""Compares the data in the figures with the numbers that they should show."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix

import dscrf_jax
from dscrf_jax import CRF, DscrfError, InputError, plots
from dscrf_jax.optim import Result

SAVED_MODEL_DIRECTORY = Path(__file__).parent.parent / "estimators/format_1"
CASE_BY_MODEL_NAME = json.loads((SAVED_MODEL_DIRECTORY / "expected.json").read_text())


def get_images(figure):
    return [image.get_array() for axes in figure.axes for image in axes.images]


def get_lines(figure):
    return [line.get_xydata().tolist() for axes in figure.axes for line in axes.lines]


def test_confusion_matches_scikit_learn():
    gold, predicted = np.random.default_rng(0).integers(12, size=(2, 30, 9))
    for label_lists in ((gold, predicted), (gold.ravel(), predicted.ravel())):
        [row_fractions] = get_images(plots.confusion(*label_lists))
        np.testing.assert_allclose(row_fractions, confusion_matrix(gold.ravel(), predicted.ravel(), normalize="true"))


def test_confusion_merges_rare_labels():
    [axes] = plots.confusion(range(1000), range(1000)).axes
    assert axes.get_xticklabels()[-1].get_text() == "951 others"


def test_confusion_skips_partial_labels():
    [axes] = plots.confusion([["a", None, {"a", "b"}, ["a", "b"]]], [["a"] * 4]).axes
    assert "100.00% of 1 right" in axes.get_title()


def test_confusion_rejects_different_lengths():
    with pytest.raises(InputError, match="1 sequences but 2"):
        plots.confusion([["a"], ["b"]], [["a"]])


def test_curves_and_entropies_plot_each_stage_history():
    history_rows = [(0, 1.0, 0.9), (0, 2.0, 0.9), (1, 1.9, 0.5), (1, 2.1, 0.6)]
    history_keys = ("epoch", "occupation_entropy", "frame_entropy")
    pretraining_result = Result(
        0, 0, "converged", history=tuple(dict(zip(history_keys, row, strict=True)) for row in history_rows)
    )
    finetuning_result = Result(0, 0, "converged", history=({"epoch": 1, "loss": 3, "dev_loss": 4, "dev_error": 0.5},))
    training_result = Result(0, 0, "converged", (pretraining_result, finetuning_result, finetuning_result))
    assert get_lines(plots.entropies(training_result))[1] == [[0, 0.9], [0, 0.9], [0.5, 0.5], [1, 0.6]]
    assert get_lines(plots.training_curves(training_result)) == [[[1, 3]], [[1, 4]], [[1, 0.5]]]
    with pytest.raises(InputError, match="not pre-trained"):
        plots.entropies(finetuning_result)


def test_occupation_counts_used_states_and_ignores_padding():
    [axes] = plots.occupation([[[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0]]]).axes
    assert "2.0 of 4 states" in axes.get_title()
    with pytest.raises(InputError, match="that have tokens"):
        plots.occupation(dscrf_jax.load(SAVED_MODEL_DIRECTORY / "deep"), [[]])
    assert axes.patches[0].get_data().values.tolist() == [0.5, 0.5, 0, 0]


def test_posteriors_plots_each_layer():
    model, (sequence, expected_posteriors) = dscrf_jax.load(SAVED_MODEL_DIRECTORY / "deep"), CASE_BY_MODEL_NAME["deep"]
    top_posteriors, *lower_posteriors = get_images(plots.posteriors(model, sequence))
    np.testing.assert_allclose(top_posteriors.T, expected_posteriors, atol=1e-4)
    np.testing.assert_allclose(np.concatenate(lower_posteriors[::-1]).T, model.transform([sequence])[0])


def test_transitions_run_from_rows_to_columns_and_labels_stay_text(tmp_path):
    y = [["B-$\\x$", "I-$\\x$", "O"], ["O", "O", "B-猫\x00"]]
    crf = CRF(features="text", constraints="BIO").fit([["$a^$", "b", "c"], ["c", "c", "d"]], y)
    [transition_scores] = get_images(plots.transitions(crf))
    assert transition_scores[0, 2] == crf.transition_features_["B-$\\x$", "I-$\\x$"] > 0
    assert transition_scores.mask.sum() == 2 and transition_scores.mask[-1, 2]
    plots.save(plots.overview(crf, [[], ["$a^$", "b", "c"]], [[], y[0]]), tmp_path / "all.svg")
    assert "<!-- $a^$ -->" in (tmp_path / "all.svg").read_text()


@pytest.mark.parametrize("model_name", CASE_BY_MODEL_NAME)
def test_overview_supports_every_model_kind(model_name):
    model, (example, _) = dscrf_jax.load(SAVED_MODEL_DIRECTORY / model_name), CASE_BY_MODEL_NAME[model_name]
    X = [np.array(example) if hasattr(model, "predict_proba") else example]
    titles = [axes.get_title() for axes in plots.overview(model, X, model.predict(X)).axes]
    assert titles[-1].startswith("Confusions: 100.00%")
    assert ("Posteriors of each layer" in titles) == hasattr(model, "spec_")


@pytest.mark.parametrize("plot_function", [plots.transitions, plots.training_curves, plots.overview])
def test_plots_reject_an_unfitted_model(plot_function):
    with pytest.raises(InputError, match="fitted"):
        plot_function(CRF())


def test_score_command_plots_without_importing_jax(tmp_path):
    (tmp_path / "tagged").write_text("a X X\nb Y X\n")
    script = "import sys, dscrf_jax.cli.main as m; m.main(); assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, "score", "tagged", "--plot=a.svg"], cwd=tmp_path, check=True)
    assert "50.00% of 2 right" in (tmp_path / "a.svg").read_text()


def test_train_command_checks_the_plot_path_first(dscrf, tmp_path, monkeypatch):
    train_arguments = ["train", "--train", tmp_path / "missing", "--model", tmp_path / "model", "--plot"]
    assert "must end in one of .png" in dscrf(*train_arguments, tmp_path / "curves.txt")[2]
    assert "directory does not exist" in dscrf(*train_arguments, tmp_path / "no/curves.png")[2]
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install 'dscrf-jax[plots]'" in dscrf(*train_arguments, tmp_path / "curves.png")[2]
    with pytest.raises(DscrfError, match="'plots' extra"):
        plots.check_target("curves.png")
