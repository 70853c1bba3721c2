"""The metrics of sklearn-crfsuite: scikit-learn's classification metrics over the tokens of all sequences."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dscrf_jax._array_types import Float
from dscrf_jax.metrics._scores import LabelSequences, prepare_labels

Score = float | Float[np.ndarray, " labels"]


def flatten[Item](sequences: Iterable[Iterable[Item]]) -> list[Item]:
    """Concatenates sequences.

    Args:
        sequences: Any iterables.

    Returns:
        Their items, in order.

    Examples:
        >>> flatten([["B", "I"], ["O"]])
        ['B', 'I', 'O']
    """
    return list(itertools.chain.from_iterable(sequences))


def flat_accuracy_score(y_true: LabelSequences, y_pred: LabelSequences) -> float:
    """Computes `sklearn.metrics.accuracy_score` over the tokens of all sequences.

    Args:
        y_true: The gold labels of each sequence. See `accuracy` for unknown and ambiguous gold labels.
        y_pred: The predicted labels of each sequence.

    Returns:
        The fraction of tokens with the correct label.

    Raises:
        InputError: The two arguments differ in length, or their labels differ only in letter case.
    """
    return _apply_sklearn_metric("accuracy_score", y_true, y_pred)


def flat_precision_score(y_true: LabelSequences, y_pred: LabelSequences, **options: object) -> Score:
    """Computes precision over the tokens of all sequences.

    Args:
        y_true: The gold labels of each sequence. See `accuracy` for unknown and ambiguous gold labels.
        y_pred: The predicted labels of each sequence.
        **options: Keyword arguments of `sklearn.metrics.precision_score`, such as `average` and `labels`.

    Returns:
        The score from 0 to 1, or one score per label with `average=None`.

    Raises:
        InputError: The two arguments differ in length, or their labels differ only in letter case.
    """
    return _apply_sklearn_metric("precision_score", y_true, y_pred, **options)


def flat_recall_score(y_true: LabelSequences, y_pred: LabelSequences, **options: object) -> Score:
    """Computes recall over the tokens of all sequences.

    Args:
        y_true: The gold labels of each sequence. See `accuracy` for unknown and ambiguous gold labels.
        y_pred: The predicted labels of each sequence.
        **options: Keyword arguments of `sklearn.metrics.recall_score`, such as `average` and `labels`.

    Returns:
        The score from 0 to 1, or one score per label with `average=None`.

    Raises:
        InputError: The two arguments differ in length, or their labels differ only in letter case.
    """
    return _apply_sklearn_metric("recall_score", y_true, y_pred, **options)


def flat_f1_score(y_true: LabelSequences, y_pred: LabelSequences, **options: object) -> Score:
    """Computes the F1 score over the tokens of all sequences.

    Args:
        y_true: The gold labels of each sequence. See `accuracy` for unknown and ambiguous gold labels.
        y_pred: The predicted labels of each sequence.
        **options: Keyword arguments of `sklearn.metrics.f1_score`, such as `average` and `labels`.

    Returns:
        The score from 0 to 1, or one score per label with `average=None`.

    Raises:
        InputError: The two arguments differ in length, or their labels differ only in letter case.
    """
    return _apply_sklearn_metric("f1_score", y_true, y_pred, **options)


def flat_fbeta_score(y_true: LabelSequences, y_pred: LabelSequences, beta: float, **options: object) -> Score:
    """Computes the F-beta score over the tokens of all sequences.

    Args:
        y_true: The gold labels of each sequence. See `accuracy` for unknown and ambiguous gold labels.
        y_pred: The predicted labels of each sequence.
        beta: The weight of recall relative to precision.
        **options: Keyword arguments of `sklearn.metrics.fbeta_score`, such as `average` and `labels`.

    Returns:
        The score from 0 to 1, or one score per label with `average=None`.

    Raises:
        InputError: The two arguments differ in length, or their labels differ only in letter case.
    """
    return _apply_sklearn_metric("fbeta_score", y_true, y_pred, beta=beta, **options)


def flat_classification_report(
    y_true: LabelSequences, y_pred: LabelSequences, labels: ArrayLike | None = None, **options: object
) -> str | dict[str, Any]:
    """Computes each label's precision, recall and F1 score over the tokens of all sequences.

    Args:
        y_true: The gold labels of each sequence. See `accuracy` for unknown and ambiguous gold labels.
        y_pred: The predicted labels of each sequence.
        labels: The labels to report, in order. By default, all of them.
        **options: Keyword arguments of `sklearn.metrics.classification_report`, such as `digits`.

    Returns:
        A text table, or a dict with `output_dict=True`.

    Raises:
        InputError: The two arguments differ in length, or their labels differ only in letter case.
    """
    return _apply_sklearn_metric("classification_report", y_true, y_pred, labels=labels, **options)


def sequence_accuracy_score(y_true: LabelSequences, y_pred: LabelSequences) -> float:
    """Computes the exact-match accuracy of whole sequences.

    Args:
        y_true: The gold labels of each sequence. See `accuracy` for unknown and ambiguous gold labels.
        y_pred: The predicted labels of each sequence.

    Returns:
        The fraction of sequences in which every label is correct, or 0 if there are no sequences.

    Raises:
        InputError: The two arguments differ in length, or their labels differ only in letter case.
    """
    gold_rows, predicted_rows = prepare_labels(y_true, y_pred)
    match_count = sum(gold == predicted for gold, predicted in zip(gold_rows, predicted_rows, strict=True))
    return match_count / max(1, len(gold_rows))


def _apply_sklearn_metric(metric_name: str, y_true: LabelSequences, y_pred: LabelSequences, **options: object) -> Any:
    """Calls a function of `sklearn.metrics` on the flattened labels of the scored tokens."""
    from sklearn import metrics  # Prediction imports this package, and must not import scikit-learn.

    gold_rows, predicted_rows = prepare_labels(y_true, y_pred)
    gold_labels = [label for label in flatten(gold_rows) if label is not None]
    predicted_labels = [label for label in flatten(predicted_rows) if label is not None]
    return getattr(metrics, metric_name)(gold_labels, predicted_labels, **options)
