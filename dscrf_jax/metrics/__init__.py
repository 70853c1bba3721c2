"""Evaluation metrics for label sequences, compatible with conlleval and sklearn-crfsuite, and span label utilities."""

# `__all__` lists the API reference. The other imports serve the rest of the package.
# ruff: noqa: F401

from dscrf_jax.labels.encoding import check_aligned
from dscrf_jax.labels.spans import SCHEMES, are_span_labels, likely_scheme, scheme_moves, span_joins, spans
from dscrf_jax.labels.spelling import match_spelling
from dscrf_jax.metrics._errors import ERROR_KINDS, TaggingError, find_errors
from dscrf_jax.metrics._flat import (
    flat_accuracy_score,
    flat_classification_report,
    flat_f1_score,
    flat_fbeta_score,
    flat_precision_score,
    flat_recall_score,
    flatten,
    sequence_accuracy_score,
)
from dscrf_jax.metrics._intervals import compute_intervals
from dscrf_jax.metrics._scores import accuracy, compute_span_f1, label_report, prepare_labels, report

__all__ = [
    "TaggingError",
    "accuracy",
    "are_span_labels",
    "check_aligned",
    "compute_intervals",
    "find_errors",
    "flat_accuracy_score",
    "flat_classification_report",
    "flat_f1_score",
    "flat_fbeta_score",
    "flat_precision_score",
    "flat_recall_score",
    "flatten",
    "label_report",
    "likely_scheme",
    "report",
    "scheme_moves",
    "sequence_accuracy_score",
    "span_joins",
    "spans",
]
