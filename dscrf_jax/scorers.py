"""Scorers for taggers, to pass as `scoring=` to scikit-learn's `cross_val_score`, `GridSearchCV` and the like.

Each is called as `scorer(tagger, X, y)`, and returns a score from 0 to 1 for `tagger.predict(X)` against the gold label
sequences `y`. Importing this module imports scikit-learn.
"""

from sklearn.metrics import make_scorer

from dscrf_jax import metrics

__all__ = ["flat_accuracy", "sequence_accuracy", "span_f1"]

flat_accuracy = make_scorer(metrics.flat_accuracy_score)
"""The fraction of tokens with the correct label; see `metrics.flat_accuracy_score`."""

sequence_accuracy = make_scorer(metrics.sequence_accuracy_score)
"""The fraction of sequences in which every label is correct; see `metrics.sequence_accuracy_score`."""

span_f1 = make_scorer(metrics.compute_span_f1)
"""The micro-averaged span F1 of conlleval: the `f1` of `metrics.report`, divided by 100.

It is 0 for a fold without spans. It raises `InputError` if the gold labels are not span labels such as `B-NP`.
"""
