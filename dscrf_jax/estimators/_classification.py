"""The base class of the estimators that give one label per example, and the validation of their labels."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import ArrayLike, Float, Int

from dscrf_jax import criteria
from dscrf_jax.errors import InputError
from dscrf_jax.estimators._storable import Storable
from dscrf_jax.labels import encoding
from dscrf_jax.optim import Result

if TYPE_CHECKING:
    import sklearn.utils

type ClassLabels = Sequence[object] | np.ndarray  # Or a pandas object.
type SampleWeights = Sequence[float] | np.ndarray | None


class Classifier(Storable):
    """The base class of the estimators that give one label per example.

    Attributes:
        classes_: The labels, sorted.
        result_: How training ended.
    """

    classes_: Any
    result_: Result

    @abc.abstractmethod
    def predict_proba(self, X: Any) -> Float[np.ndarray, "examples classes"]:
        """Returns each example's probabilities, in the order of `classes_`."""

    def predict(self, X: Any, loss: Float[ArrayLike, "classes classes"] | None = None) -> Any:
        """Predicts one label per example.

        Args:
            X: The examples, as for `fit`.
            loss: The cost `loss[true class, predicted class]`, in the order of `classes_`.

        Returns:
            The most probable labels or, with `loss`, those with the smallest expected cost.

        Raises:
            InputError: `X` does not match the training data, or `loss` has the wrong shape.
        """
        posteriors = self.predict_proba(X)
        if loss is None:
            return self.classes_[posteriors.argmax(1)]
        return self.classes_[criteria.bayes_decision(posteriors, criteria.checked_loss(loss, len(self.classes_)))]

    def score(self, X: Any, y: ClassLabels, sample_weight: SampleWeights = None) -> float:
        """Computes the accuracy.

        Args:
            X: The examples, as for `fit`.
            y: The gold labels. One that the training data lacks counts as an error.
            sample_weight: A non-negative weight per example.

        Returns:
            The weighted fraction of correct predictions, from 0 to 1.

        Raises:
            InputError: The numbers of examples, labels and weights differ.
        """
        predictions = encoding.to_list(self.predict(X))
        labels = _read_labels(y, len(predictions), "examples")
        is_correct = [label == prediction for label, prediction in zip(labels, predictions, strict=True)]
        return float(np.average(is_correct, weights=_read_weights(sample_weight, len(labels))))

    def __sklearn_tags__(self) -> "sklearn.utils.Tags":
        from sklearn.utils import ClassifierTags

        tags = super().__sklearn_tags__()
        return dataclasses.replace(tags, estimator_type="classifier", classifier_tags=ClassifierTags())

    def _set_classes_and_result(self, classes: Sequence[object], result: Result) -> None:
        result.check()
        # scikit-learn's metrics reject numbers in an array of dtype object.
        is_numeric = set(map(type, classes)) in ({bool}, {int}, {float})
        self.classes_ = np.array(classes, None if is_numeric else object)
        self.result_ = result


def encode_class_labels(
    y: ClassLabels, example_count: int, sample_weight: SampleWeights = None, noun: str = "examples"
) -> tuple[list[Any], Int[np.ndarray, " examples"], Float[np.ndarray, " examples"]]:
    """Returns the classes, and each example's class index and weight. `noun` names the examples in errors."""
    labels = _read_labels(y, example_count, noun)
    if encoding.is_partial(labels):
        raise InputError(f"each of the {noun} needs one label, a string or an integer")
    integer_labels = [int(label) if isinstance(label, float) else label for label in labels]
    classes = encoding.collect_classes(integer_labels)
    class_indices = encoding.encode_labels(integer_labels, classes)
    example_weights = _read_weights(sample_weight, example_count)
    if all(isinstance(label, float) for label in labels):
        return np.array(classes, float).tolist(), class_indices, example_weights
    return classes, class_indices, example_weights


def _read_labels(y: ClassLabels | None, example_count: int, noun: str) -> list[Any]:
    """Returns one Python value per example, by position. A float must be a whole number."""
    if y is None:
        raise InputError("a classifier requires y to be passed, but the target y is None")
    if hasattr(y, "__array__"):
        y = np.asarray(y)
        if y.shape[1:] == (1,):
            from sklearn.utils import column_or_1d

            y = column_or_1d(y, warn=True)
    labels = [label.item() if isinstance(label, np.generic) else label for label in encoding.to_list(y)]
    if len(labels) != example_count or not example_count:
        raise InputError(f"there are {example_count} {noun} but {len(labels)} labels")
    for index, label in enumerate(labels):
        if isinstance(label, float) and not label.is_integer():
            cause = f"the label is {label}: y must hold classes, not continuous or missing values"
            raise InputError(cause, sequence_index=index, unit=noun.removesuffix("s"))
    return labels


def _read_weights(sample_weight: SampleWeights, example_count: int) -> Float[np.ndarray, " examples"]:
    if sample_weight is None:
        return np.ones(example_count)
    example_weights = np.asarray(sample_weight) if hasattr(sample_weight, "__array__") else sample_weight
    if np.asarray(example_weights, object).tolist() == [0] * example_count:
        raise InputError("every sample_weight is zero; at least one must be positive")
    return encoding.validate_sample_weights(example_weights, example_count)


def compute_class_posteriors(scores: Float[np.ndarray, "examples classes"]) -> Float[np.ndarray, "examples classes"]:
    """Returns the softmax of the scores in float64. Raises `InputError` for a row whose scores overflowed."""
    from scipy.special import softmax

    has_overflow = ~np.isfinite(scores.max(1))
    if has_overflow.any():
        cause = "a score overflows; its values are far larger than any in training"
        raise InputError(cause, sequence_index=int(has_overflow.argmax()), unit="row")
    return softmax(scores.astype(float), 1)
