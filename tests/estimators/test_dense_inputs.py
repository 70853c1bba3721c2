"""Outliers, constant features, units and DataFrames in each estimator. All data has one shape, to compile once."""

import pickle

import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import pdist
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import check_estimator

import dscrf_jax
from dscrf_jax import (
    CRF,
    DeepCRF,
    DeepCRFClassifier,
    GaussianClassifier,
    InputError,
    LogLinearClassifier,
    generative,
    training,
)
from dscrf_jax.errors import DataWarning
from dscrf_jax.model import Inputs, LayerSpec, StackSpec, zeros
from tests.estimators.tagger_data import DENSE_LABELS, DENSE_NOISE, DENSE_SHAPE, DENSE_SIGNAL

pytestmark = pytest.mark.filterwarnings("ignore::dscrf_jax.errors.DataWarning")

COLUMN_NAMES = ["a", "b", "c", "constant"]
VECTOR_CLASSIFIERS = [GaussianClassifier(), GaussianClassifier(covariance="full"), LogLinearClassifier()]
ESTIMATORS = [*VECTOR_CLASSIFIERS, DeepCRF(preset="linear"), DeepCRFClassifier(c2=0.01)]

property_settings = settings(derandomize=True, deadline=None, database=None, max_examples=5)
parametrize_estimators = pytest.mark.parametrize(
    "estimator", ESTIMATORS, ids=lambda estimator: type(estimator).__name__
)


def make_sequences(seed):
    """24 sequences of 8 frames, each sequence of one class. The last feature is constant."""
    labels = np.arange(24) % 3
    frames = np.random.default_rng(seed).normal(size=DENSE_SHAPE) + 7 * np.eye(4)[labels, None]
    frames[..., 3] = 0.1
    return frames, labels


TRAIN_FRAMES, LABELS = make_sequences(0)
TEST_FRAMES, _ = make_sequences(1)
FRAME_LABELS = np.repeat(LABELS[:, None], 8, 1)


def convert_input(estimator, frames, columns=None):
    def convert_rows(rows):
        return rows if columns is None else pd.DataFrame(rows, np.arange(len(rows))[::-1], COLUMN_NAMES)[columns]

    is_sequential = isinstance(estimator, CRF | DeepCRF | DeepCRFClassifier)
    return list(map(convert_rows, frames)) if is_sequential else convert_rows(frames.reshape(-1, 4))


def get_labels(estimator):
    if isinstance(estimator, CRF | DeepCRF):
        return FRAME_LABELS.tolist()
    return LABELS if isinstance(estimator, DeepCRFClassifier) else FRAME_LABELS.ravel()


def fit_copy(estimator, frames, columns=None):
    return clone(estimator).fit(convert_input(estimator, frames, columns), get_labels(estimator))


def predict_probabilities(estimator, frames, columns=None):
    X = convert_input(estimator, frames, columns)
    if isinstance(estimator, CRF | DeepCRF):
        return np.array([list(token.values()) for sequence in estimator.predict_marginals(X) for token in sequence])
    return estimator.predict_proba(X)


@parametrize_estimators
@property_settings
@given(st.integers(0, 23), st.sampled_from([-9999, 1e9]), st.sampled_from([slice(None), 0, 3]))
def test_one_corrupt_training_frame_costs_at_most_one_point(estimator, sequence_index, value, features):
    frames = TRAIN_FRAMES.copy()
    frames[sequence_index, 2, features] = value
    assert fit_copy(estimator, frames).score(convert_input(estimator, TEST_FRAMES), get_labels(estimator)) >= 0.99


@parametrize_estimators
@property_settings
@given(st.integers(0, 3), st.sampled_from([(1, 1e9), (1e-9, 0), (-3.6, 32)]))
def test_predictions_are_invariant_to_feature_units(estimator, feature, units):
    train_frames, test_frames = TRAIN_FRAMES.copy(), TEST_FRAMES.copy()
    scale, offset = units
    for frames in (train_frames, test_frames):
        frames[..., feature] = frames[..., feature] * scale + offset
    expected_probabilities = predict_probabilities(fit_copy(estimator, TRAIN_FRAMES), TEST_FRAMES)
    np.testing.assert_allclose(
        predict_probabilities(fit_copy(estimator, train_frames), test_frames), expected_probabilities, atol=2e-3
    )


@parametrize_estimators
def test_constant_training_feature_has_no_effect(estimator):
    fitted_estimator = pickle.loads(pickle.dumps(fit_copy(estimator, TRAIN_FRAMES)))
    for shift in (1e-4, 1e4):
        shifted_frames = TEST_FRAMES + shift * np.eye(4)[3]
        np.testing.assert_array_equal(
            predict_probabilities(fitted_estimator, shifted_frames),
            predict_probabilities(fitted_estimator, TEST_FRAMES),
        )


@pytest.mark.parametrize("estimator", ESTIMATORS[-2:], ids=["tagger", "pooled"])
def test_outlier_frame_at_prediction_does_not_change_its_sequence(estimator):
    frames = TEST_FRAMES.copy()
    frames[:12, 3] = -9999
    frames[12:, 3, 0] = 1e9
    predictions = np.array(fit_copy(estimator, TRAIN_FRAMES).predict(list(frames)))
    if predictions.ndim == 2:
        np.testing.assert_array_equal(np.delete(predictions, 3, 1), np.delete(FRAME_LABELS, 3, 1))
    else:
        np.testing.assert_array_equal(predictions, LABELS)


@parametrize_estimators
def test_dataframe_columns_are_matched_by_name(estimator):
    fitted_estimator = pickle.loads(pickle.dumps(fit_copy(estimator, TRAIN_FRAMES, COLUMN_NAMES)))
    assert fitted_estimator.feature_names_in_.tolist() == COLUMN_NAMES
    assert fitted_estimator.n_features_in_ == 4
    np.testing.assert_array_equal(
        predict_probabilities(fitted_estimator, TEST_FRAMES, COLUMN_NAMES[::-1]),
        predict_probabilities(fitted_estimator, TEST_FRAMES),
    )
    with pytest.raises(InputError, match=r"the columns \['a'\] are missing"):
        predict_probabilities(fitted_estimator, TEST_FRAMES, COLUMN_NAMES[1:])
    assert not hasattr(
        fitted_estimator.fit(convert_input(fitted_estimator, TRAIN_FRAMES), get_labels(fitted_estimator)),
        "feature_names_in_",
    )


def test_column_names_survive_conversion_warm_start_and_saving(tmp_path):
    gaussian_classifier = fit_copy(GaussianClassifier(), TRAIN_FRAMES, COLUMN_NAMES)
    refined_classifier = gaussian_classifier.to_log_linear().fit(
        convert_input(gaussian_classifier, TRAIN_FRAMES, COLUMN_NAMES[::-1]), FRAME_LABELS.ravel()
    )
    refined_classifier.to_gaussian().save(tmp_path / "model")
    loaded_classifier = dscrf_jax.load(tmp_path / "model")
    assert loaded_classifier.feature_names_in_.tolist() == COLUMN_NAMES
    assert (
        loaded_classifier.score(
            convert_input(loaded_classifier, TEST_FRAMES + 1e4 * np.eye(4)[3], COLUMN_NAMES[::-1]), FRAME_LABELS.ravel()
        )
        == 1
    )


def test_series_with_a_shuffled_index_are_read_by_position():
    shuffled_index = np.random.default_rng(0).permutation(24)
    weights = np.arange(24.0)
    groups = np.arange(24) // 6
    expected_probabilities = (
        clone(ESTIMATORS[-1])
        .fit(list(TRAIN_FRAMES), LABELS, groups, sample_weight=weights)
        .predict_proba(list(TEST_FRAMES))
    )
    X, y, groups, weights = (
        pd.Series(list(values), shuffled_index) for values in (TRAIN_FRAMES, LABELS, groups, weights)
    )
    fitted_estimator = clone(ESTIMATORS[-1]).fit(X, y, groups, sample_weight=weights)
    np.testing.assert_array_equal(
        fitted_estimator.predict_proba(pd.Series(list(TEST_FRAMES), shuffled_index)), expected_probabilities
    )


@pytest.mark.parametrize("dtype", [bool, float, "boolean"])
def test_boolean_and_float_labels_work_with_scikit_learn_scorers(dtype):
    y = pd.Series(FRAME_LABELS.ravel() > 0).astype(dtype)
    assert cross_val_score(GaussianClassifier(), TRAIN_FRAMES.reshape(-1, 4), y, cv=2, scoring="f1").tolist() == [1, 1]


def test_score_weights_each_example():
    fitted_estimator = fit_copy(GaussianClassifier(), TRAIN_FRAMES)
    assert fitted_estimator.score(TEST_FRAMES[:2, 0], [0, 0], sample_weight=pd.Series([3, 1], [1, 0])) == 0.75


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("classifier", [GaussianClassifier(), LogLinearClassifier()], ids=["gaussian", "log_linear"])
def test_vector_classifier_passes_check_estimator(classifier):
    check_estimator(classifier)


@pytest.mark.parametrize(("factor", "offset"), [(1, 0), (1, 1e9), (1e-9, 0)])
def test_hmm_ignores_corrupt_frames_constant_features_and_units(factor, offset):
    train_frames, test_frames = TRAIN_FRAMES.copy(), TEST_FRAMES + 50 * np.eye(4)[3]
    train_frames[4, 2] = -9999
    test_frames[:, 3] = 1e9
    train_frames, test_frames = (
        pd.Series(list(frames * factor + offset), np.arange(24)[::-1]) for frames in (train_frames, test_frames)
    )
    hmm, _ = generative.fit_hmm(generative.count_hmm(train_frames, FRAME_LABELS), train_frames)
    np.testing.assert_array_equal(hmm.decode(test_frames), FRAME_LABELS)


def test_lda_ignores_a_corrupt_frame_and_a_constant_feature():
    frames = TRAIN_FRAMES.copy()
    frames[4, 2] = 1e9
    expected = generative.lda(list(TRAIN_FRAMES), FRAME_LABELS, 2)(TEST_FRAMES[:, 0])
    projected_frames = generative.lda(list(frames), FRAME_LABELS, 2)(TEST_FRAMES[:, 0] + 50 * np.eye(4)[3])
    np.testing.assert_allclose(pdist(projected_frames), pdist(expected), atol=0.3)


def test_hmm_and_lda_match_dataframe_columns_by_name():
    train_frames, test_frames = (
        convert_input(CRF(), TRAIN_FRAMES, COLUMN_NAMES),
        convert_input(CRF(), TEST_FRAMES, COLUMN_NAMES[::-1]),
    )
    hmm, _ = generative.fit_hmm(
        generative.count_hmm(train_frames, FRAME_LABELS), convert_input(CRF(), TRAIN_FRAMES, COLUMN_NAMES[::-1])
    )
    np.testing.assert_array_equal(hmm.decode(test_frames), FRAME_LABELS)
    assert dscrf_jax.to_hmm(dscrf_jax.from_hmm(hmm))[0].feature_names == tuple(COLUMN_NAMES)
    projection = generative.lda(train_frames, FRAME_LABELS, 2)
    np.testing.assert_array_equal(projection(test_frames[0]), projection(TEST_FRAMES[0]))


def test_fit_pooled_excludes_a_sequence_with_a_corrupt_frame():
    spec = StackSpec(labels=3, dense_dim=4, layers=(LayerSpec(pooled=True),))
    frames = TRAIN_FRAMES.astype(np.float32)
    frames[4, 2] = 1e9
    with pytest.warns(DataWarning, match="sequence 4: .* left out"):
        top_params, _ = training.fit_pooled(spec, frames.mean(1), LABELS, c2=0.01)
    np.testing.assert_array_equal((TEST_FRAMES.mean(1) @ top_params.dense + top_params.bias).argmax(1), LABELS)


def test_k_means_initialization_ignores_a_corrupt_frame():
    spec = StackSpec(labels=3, dense_dim=4, layers=(LayerSpec(states=3), LayerSpec(chain=True)))
    frames = TRAIN_FRAMES.astype(np.float32)
    frames[4, 2] = 1e9
    pretraining = training.Pretraining(epochs=0)
    (layer_params, _), _ = training.pretrain(
        spec, zeros(spec), Inputs(dense=frames), optax.sgd(0.1), settings=pretraining
    )
    assert (
        adjusted_rand_score(
            (TEST_FRAMES @ layer_params.dense + layer_params.bias).argmax(2).ravel(), FRAME_LABELS.ravel()
        )
        == 1
    )


def test_value_beyond_the_training_events_keeps_their_label():
    rng = np.random.default_rng(1)
    frames = rng.normal(size=(600, 3))
    labels = np.zeros(600, int)
    event_indices = rng.choice(600, 20, replace=False)
    frames[event_indices, 0] = rng.uniform(40, 60, 20)
    labels[event_indices] = 1
    tagger = DeepCRF(preset="linear").fit(frames.reshape(60, 10, 3), labels.reshape(60, 10))
    assert tagger.predict([np.array([[value, 0.0, 0.0]]) for value in (0, 60, 600, 5000)]) == [[0], [1], [1], [1]]


def test_numeric_dicts_are_scaled_like_arrays(tmp_path):
    def convert_to_records(frames):
        return [pd.DataFrame(sequence, columns=COLUMN_NAMES).to_dict("records") for sequence in frames]

    train_frames = 3 * DENSE_SIGNAL + DENSE_NOISE + 1e7
    train_frames[0, 0] = -9999
    test_frames = 3 * DENSE_SIGNAL - DENSE_NOISE + 1e7
    expected_accuracy = DeepCRF(preset="linear").fit(train_frames, DENSE_LABELS).score(test_frames, DENSE_LABELS)
    DeepCRF(preset="linear").fit(convert_to_records(train_frames), DENSE_LABELS).save(tmp_path)
    assert expected_accuracy > 0.9
    assert dscrf_jax.load(tmp_path).score(convert_to_records(test_frames), DENSE_LABELS) == pytest.approx(
        expected_accuracy, abs=0.011
    )


def test_features_of_any_scale_converge():
    frames = (DENSE_SIGNAL + 0.2 * DENSE_NOISE) * [1e5, 1, 100, 1] + [1e6, 0, -500, 0]
    tagger = DeepCRF(preset="linear").fit(frames, DENSE_LABELS)
    assert tagger.result_.status == "converged"
    assert tagger.score(frames, DENSE_LABELS) > 0.97


def test_warm_start_learns_a_feature_that_was_constant():
    frames = DENSE_NOISE * [1, 1, 1, 0]
    labels = np.minimum(DENSE_LABELS, 1)
    labels[0, 0] = 2  # A third label, for the shapes that are already compiled.
    tagger = DeepCRF(preset="linear", warm_start=True).fit(frames, labels)
    frames[..., 3] = labels
    assert tagger.fit(frames, labels).score(frames, labels) > 0.99


def test_crf_reaches_the_optimum_despite_a_corrupt_frame():
    labels = np.random.default_rng(0).integers(2, size=DENSE_SHAPE[:2])
    frames = DENSE_NOISE.copy()
    frames[..., 0] += 8 * labels - 4
    expected_objective = CRF().fit(frames, labels).result_.objective
    frames[3, 3, 0] *= 1e9
    assert CRF().fit(frames, labels).result_.objective == pytest.approx(expected_objective, rel=0.02)


def test_series_rows_are_matched_by_name():
    table = pd.DataFrame({"a": [0.0, 0.1, 3.0, 3.1], "b": [3.0, 3.2, 0.0, 0.2]})
    classifier = GaussianClassifier().fit(table, [0, 0, 1, 1])
    assert classifier.predict([row for _, row in table[["b", "a"]].iterrows()]).tolist() == [0, 0, 1, 1]
