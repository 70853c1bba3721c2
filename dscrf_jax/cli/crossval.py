"""`dscrf crossval`: estimates a tagger's scores on new data by cross-validation."""

from collections.abc import Hashable

import numpy as np
from sklearn.model_selection import GroupKFold

from dscrf_jax import metrics
from dscrf_jax.cli import _training_data
from dscrf_jax.cli._data import Dataset
from dscrf_jax.cli._error_locations import locate_in_file
from dscrf_jax.cli._gold_labels import LabelSequences, convert_to_text
from dscrf_jax.cli._options import CrossvalOptions
from dscrf_jax.cli._output import print_message
from dscrf_jax.cli._reports import compute_scores
from dscrf_jax.cli.eval import report_evaluation
from dscrf_jax.cli.train import create_new_tagger, fit_in_memory
from dscrf_jax.errors import InputError
from dscrf_jax.estimators import finalize_tagger
from dscrf_jax.features import intern

_FOLD_SCORE_NAMES = ("tokens", "accuracy", "precision", "recall", "f1")


def cross_validate(options: CrossvalOptions) -> None:
    """Runs `dscrf crossval`."""
    training_data = _training_data.read_training_data(options)
    dataset, pipeline, _ = training_data
    _training_data.check_label_count(dataset, pipeline)
    print_message(_training_data.describe_dataset(dataset, pipeline, is_streamed=False))
    folds = assign_folds(dataset, options.folds, options.seed)
    predicted_labels: list[list[Hashable]] = [[] for _ in dataset.X]
    for fold_number, (train_indices, test_indices) in enumerate(folds, 1):
        print_message(f"fold {fold_number} of {len(folds)}: {len(test_indices):,} held-out sequences")
        train_set = dataset.select_sequences(train_indices)
        test_set = dataset.select_sequences(test_indices)
        tagger = create_new_tagger(options, training_data)
        fit_in_memory(tagger, train_set, dev_set=None)
        finalize_tagger(tagger, train_set.y, infer_constraints=options.constraints is None)
        with locate_in_file(test_set.file_name, test_set.sentences):
            for index, labels in zip(test_indices, tagger.predict(test_set.X), strict=True):
                predicted_labels[index] = labels
    tables = {
        "intervals": _tabulate_intervals(dataset, predicted_labels),
        "folds": _tabulate_folds(dataset.y, predicted_labels, [test_indices for _, test_indices in folds]),
    }
    report_evaluation(options, dataset, pipeline, dataset.y, predicted_labels, tables)


def assign_folds(dataset: Dataset, fold_count: int, seed: int) -> list[tuple[list[int], list[int]]]:
    """Returns the training and the held-out indices of each fold. A group is in exactly one held-out part."""
    group_names, group_indices = intern(dataset.groups or range(len(dataset.X)))
    if len(group_names) < fold_count:
        unit = "group(s)" if dataset.groups else "sequence(s)"
        cause = f"--folds is {fold_count}, but there are only {len(group_names)} {unit}"
        raise InputError(cause, file=dataset.file_name)
    splitter = GroupKFold(fold_count, shuffle=True, random_state=seed)
    splits = splitter.split(np.zeros(len(group_indices)), groups=group_indices)
    return [(train_indices.tolist(), test_indices.tolist()) for train_indices, test_indices in splits]


def _tabulate_intervals(dataset: Dataset, predicted_labels: LabelSequences) -> dict[str, dict[str, float]]:
    scores = compute_scores(dataset.y, predicted_labels)
    intervals = metrics.compute_intervals(convert_to_text(dataset.y), convert_to_text(predicted_labels), dataset.groups)
    return {name: {"score": scores[name], "low": low, "high": high} for name, (low, high) in intervals.items()}


def _tabulate_folds(
    gold_labels: LabelSequences, predicted_labels: LabelSequences, fold_indices: list[list[int]]
) -> dict[str, dict[str, float]]:
    """A fold without any gold label has no row, and one without any span has span scores of 0."""
    score_names = [name for name in _FOLD_SCORE_NAMES if name in compute_scores(gold_labels, predicted_labels)]
    rows = {}
    for fold_number, indices in enumerate(fold_indices, 1):
        fold_labels = [gold_labels[index] for index in indices]
        if any(label is not None for label in metrics.flatten(fold_labels)):
            scores = compute_scores(fold_labels, [predicted_labels[index] for index in indices])
            rows[f"fold {fold_number}"] = {name: scores.get(name, 0.0) for name in score_names}
    return rows
