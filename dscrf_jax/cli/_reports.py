"""Prints the scores of taggers, and the predictions and accuracy of classifiers. It does not import JAX."""

from collections.abc import Hashable, Sequence

import numpy as np

from dscrf_jax import metrics, plots
from dscrf_jax.cli._error_locations import locate_in_file
from dscrf_jax.cli._gold_labels import LabelSequences, convert_to_text, match_gold_labels
from dscrf_jax.cli._output import format_cell, print_results


def compute_scores(gold_labels: LabelSequences, predicted_labels: LabelSequences) -> dict[str, float]:
    """Returns the overall scores of a tagger."""
    return metrics.report(convert_to_text(gold_labels), convert_to_text(predicted_labels))


def compute_full_scores(gold_labels: LabelSequences, predicted_labels: LabelSequences) -> dict[str, object]:
    """Returns the overall scores of a tagger, and those of each label under `labels`. The labels are strings."""
    return {
        **metrics.report(gold_labels, predicted_labels),
        "labels": metrics.label_report(gold_labels, predicted_labels),
    }


def report_scores(
    gold_labels: LabelSequences, predicted_labels: LabelSequences, as_json: bool, plot_path: str | None
) -> None:
    """Prints a tagger's overall scores and each label's, and plots the confusion matrix if there is a `plot_path`."""
    gold_labels, predicted_labels = metrics.prepare_labels(
        convert_to_text(gold_labels), convert_to_text(predicted_labels)
    )
    print_results(compute_full_scores(gold_labels, predicted_labels), as_json)
    if plot_path:
        plots.save(plots.confusion(gold_labels, predicted_labels), plot_path)


def report_accuracy(
    file_name: str,
    gold_labels: Sequence[Hashable],
    classes: np.ndarray,
    probabilities: np.ndarray,
    *,
    count_key: str,
    as_json: bool,
    plot_path: str | None,
) -> None:
    """Prints a classifier's accuracy.

    Args:
        file_name: The source of the gold labels, for warnings.
        gold_labels: Each example's gold label.
        classes: The classifier's labels.
        probabilities: Each example's posterior over `classes`, of shape `(examples, classes)`.
        count_key: The name under which the number of examples is printed.
        as_json: Print one JSON object.
        plot_path: The file for the confusion matrix, if any.
    """
    predicted_labels = _get_best_labels(classes, probabilities)
    with locate_in_file(file_name):
        gold_labels = metrics.flatten(match_gold_labels([[label] for label in gold_labels], classes.tolist()))
    correct_count = sum(
        str(label) == prediction for label, prediction in zip(gold_labels, predicted_labels, strict=True)
    )
    print_results({count_key: len(gold_labels), "accuracy": 100 * correct_count / len(gold_labels)}, as_json)
    if plot_path:
        plots.save(plots.confusion(gold_labels, predicted_labels), plot_path)


def report_predictions(
    example_names: Sequence[str], classes: np.ndarray, probabilities: np.ndarray, as_json: bool
) -> None:
    """Prints each example's name, its most probable label and the probability of that label."""
    rows = zip(example_names, _get_best_labels(classes, probabilities), probabilities.max(1).tolist(), strict=True)
    if as_json:
        records = [
            {"path": example_name, "label": label, "probability": probability}
            for example_name, label, probability in rows
        ]
        print_results({"predictions": records}, as_json=True)
        return
    for example_name, label, probability in rows:
        print(format_cell(example_name), format_cell(label), f"{probability:.4f}", sep="\t")


def _get_best_labels(classes: np.ndarray, probabilities: np.ndarray) -> list[str]:
    return list(map(str, classes[probabilities.argmax(1)]))
