import numpy as np
import pytest

from dscrf_jax import LogLinearClassifier, TrainingError, criteria


def compute_nan_loss(scores, labels):
    return np.nan * criteria.mmi(scores, labels)


def test_estimator_raises_training_error_and_stays_unfitted_when_the_objective_diverges():
    classifier = LogLinearClassifier(criterion=compute_nan_loss)
    with pytest.raises(TrainingError, match="at objective nan: it diverged"):
        classifier.fit([[0.0], [1.0], [2.0], [3.0]], ["a", "b", "a", "b"])
    assert not hasattr(classifier, "model_")
