import pickle

import jax
import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.preprocessing import PolynomialFeatures

import dscrf_jax
from dscrf_jax import GaussianClassifier, InputError, LogLinearClassifier, criteria
from dscrf_jax.features import polynomial

X, y = load_iris(return_X_y=True)


def test_polynomial_matches_scikit_learn():
    np.testing.assert_allclose(polynomial(X, 4), PolynomialFeatures(4, include_bias=False).fit_transform(X))
    np.testing.assert_allclose(polynomial(X, 3, cross_terms=False), np.c_[X, X**2, X**3])
    with pytest.raises(InputError, match="terms; the limit"):
        polynomial(np.zeros(784), 3)


def test_criteria_match_their_formulas():
    scores, label = np.log([0.1, 0.3, 0.05]), np.array(0)
    assert criteria.maximum_likelihood(scores, label) == pytest.approx(-np.log(0.1))
    assert criteria.mmi(scores, label) == pytest.approx(-np.log(0.1 / 0.45))
    assert criteria.mce(scores, label, beta=2) == pytest.approx(1 / (1 + (0.1 / 0.3) ** 4))
    assert criteria.squared_error(scores, label) == pytest.approx((7**2 + 6**2 + 1) / 81)


@pytest.mark.parametrize(
    ("covariance", "peer_classifier"),
    [("diagonal", GaussianNB(var_smoothing=0)), ("pooled", LinearDiscriminantAnalysis(solver="lsqr"))],
)
def test_gaussian_posteriors_equal_scikit_learn_far_from_the_origin(covariance, peer_classifier):
    classifier = GaussianClassifier(covariance=covariance).fit(X[20:] + 1e4, y[20:])
    expected_probabilities = peer_classifier.fit(X[20:], y[20:]).predict_proba(X)
    np.testing.assert_allclose(classifier.predict_proba(X + 1e4), expected_probabilities, atol=1e-4)
    np.testing.assert_allclose(classifier.to_log_linear().predict_proba(X + 1e4), expected_probabilities, atol=1e-4)


@pytest.mark.parametrize(("covariance", "components"), [("full", 1), ("diagonal", 2), ("pooled", 2)])
def test_conversions_preserve_posteriors(float64, covariance, components):
    gaussian_classifier = GaussianClassifier(covariance=covariance, components=components).fit(X, y)
    converted_classifier = gaussian_classifier.to_log_linear(c2=0.01)
    np.testing.assert_allclose(converted_classifier.predict_proba(X), gaussian_classifier.predict_proba(X), atol=1e-9)
    refined_probabilities = converted_classifier.fit(X, y).predict_proba(X)
    assert np.abs(refined_probabilities - gaussian_classifier.predict_proba(X)).max() > 0.01
    np.testing.assert_allclose(converted_classifier.to_gaussian().predict_proba(X), refined_probabilities, atol=1e-9)


@pytest.mark.parametrize("optimizer", ["lbfgs", "rprop", "gis"])
def test_each_optimizer_matches_scikit_learn_logistic_regression(float64, optimizer):
    classifier = LogLinearClassifier(optimizer=optimizer, c2=2.0, max_iterations=5000).fit(X, y, sample_weight=1 + y)
    peer_classifier = LogisticRegression(C=1 / 4, tol=1e-8).fit(classifier.scaling_(X), y, sample_weight=1 + y)
    assert classifier.result_.status == "converged"
    tolerance = 0.02 if optimizer == "gis" else 0.01  # Its steps are so small that the stopping rule ends it sooner.
    np.testing.assert_allclose(
        classifier.predict_proba(X), peer_classifier.predict_proba(classifier.scaling_(X)), atol=tolerance
    )


@pytest.mark.parametrize(("components", "c2"), [(1, 0.0), (1, 0.1), (2, 0.1)])
def test_iterative_scaling_is_monotonic(float64, components, c2):
    extended_X = np.c_[X, y == 0]  # Two classes never show the last feature.
    classifier = LogLinearClassifier(optimizer="gis", c2=c2, components=components, max_iterations=60).fit(
        extended_X, y
    )
    assert np.diff([iteration_metrics["objective"] for iteration_metrics in classifier.result_.history]).max() < 0
    log_likelihood = np.log(classifier.predict_proba(extended_X)[np.arange(len(y)), y]).sum()
    assert classifier.result_.objective == pytest.approx(
        c2 * np.square(classifier.model_.weights).sum() - log_likelihood
    )


def test_each_criterion_minimizes_its_own_loss():
    criterion_names, sepal_features = ("mmi", "mce", "squared_error"), X[:, :2]
    classifiers = [
        GaussianClassifier(criterion=criterion_name, c2=0.01).fit(sepal_features, y)
        for criterion_name in (*criterion_names, "maximum_likelihood")
    ]
    for index, criterion_name in enumerate(criterion_names):
        losses = [
            jax.jit(criteria.named(criterion_name))(np.log(classifier.predict_proba(sepal_features) + 1e-30), y).sum()
            for classifier in classifiers
        ]
        assert np.argmin(losses) == index


def test_predict_with_loss_matrix_shifts_the_threshold():
    classifier = GaussianClassifier().fit(X[50:], np.array(["no", "yes"])[y[50:] - 1])
    positive_probabilities = classifier.predict_proba(X)[:, 1]
    assert ((positive_probabilities > 0.1) & (positive_probabilities < 0.5)).any()
    assert (classifier.predict(X, loss=[[0, 1], [9, 0]]) == "yes").tolist() == (positive_probabilities > 0.1).tolist()
    with pytest.raises(InputError, match="2 x 2 matrix"):
        classifier.predict(X, loss=np.eye(3))


@pytest.mark.parametrize("classifier", [GaussianClassifier(), LogLinearClassifier(criterion=criteria.mce)])
def test_classifier_supports_saving_pickling_and_cross_validation(tmp_path, classifier):
    assert cross_val_score(classifier, X, y, cv=3).mean() > 0.85
    classifier.fit(X, y).save(tmp_path / "model")
    for restored_classifier in (dscrf_jax.load(tmp_path / "model"), pickle.loads(pickle.dumps(classifier))):
        np.testing.assert_array_equal(restored_classifier.predict_proba(X), classifier.predict_proba(X))
    with pytest.raises(InputError, match=r"\(examples, 4\)"):
        classifier.predict(X[:, :3])


def test_to_log_linear_keeps_a_zero_weight_class_impossible():
    gaussian_classifier = GaussianClassifier().fit(X, y, sample_weight=y > 0)
    np.testing.assert_allclose(
        gaussian_classifier.to_log_linear().predict_proba(X), gaussian_classifier.predict_proba(X), atol=1e-3
    )


@pytest.mark.parametrize(
    "classifier", [LogLinearClassifier(max_iterations=1), GaussianClassifier(components=2, max_iterations=1)]
)
def test_fit_warns_at_max_iterations(classifier):
    X = np.random.default_rng(0).normal(size=(60, 2))
    with pytest.warns(dscrf_jax.ConvergenceWarning, match="raise max_iterations"):
        classifier.fit(X, X[:, 0] > 0)
