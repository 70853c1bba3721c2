"""`DeepCRFClassifier`: its pooled top layer, its default stack, and its choice of audio normalization."""

import dataclasses
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

import dscrf_jax
from dscrf_jax import DeepCRFClassifier, FrontEnd, InputError, LayerSpec, limits, model, training
from dscrf_jax.io import datasets
from dscrf_jax.model import Inputs, StackSpec
from dscrf_jax.training import _classifier_design, _classifier_recipe
from dscrf_jax.training._classifier_recipe import _absorb_whitening
from dscrf_jax.training._folds import assign_folds

FILTER_TAPS = [-0.5, 0.5] * 12
CHANNEL_LABELS = ["bright", "dull"] * 12


def make_correlated_sequences(seed):
    """Both classes have the same mean frame. Only the sign of the correlation between the features differs."""
    rng = np.random.default_rng(seed)
    y = ["up", "down"] * 30
    X = [
        rng.normal(size=(length, 1)) * [1, 1, 1, 1 if label == "up" else -1] + 0.3 * rng.normal(size=(length, 4))
        for label, length in zip(y, rng.integers(20, 33, len(y)), strict=True)
    ]
    return X, y


def make_filtered_noise(seed):
    """Returns clips of white noise, each through a filter with one of `FILTER_TAPS` as its second tap."""
    rng = np.random.default_rng(seed)
    return [(np.convolve(0.05 * rng.normal(size=2400), [1, tap]), 8000) for tap in FILTER_TAPS]


X_TRAIN, Y_TRAIN = make_correlated_sequences(0)
X_TEST, Y_TEST = make_correlated_sequences(1)


@pytest.fixture(scope="module")
def classifier():
    return DeepCRFClassifier().fit(X_TRAIN, Y_TRAIN)


@pytest.mark.usefixtures("exact_arithmetic")
def test_pooled_top_scores_the_mean_of_the_frame_scores():
    spec = StackSpec(labels=3, dense_dim=2, layers=(LayerSpec(states=4), LayerSpec(pooled=True, statistics=True)))
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda zeros: rng.normal(size=zeros.shape).astype(np.float32), model.zeros(spec))
    hidden_params, top_params = params
    frames = rng.normal(size=(5, 2))
    posteriors = softmax(frames @ hidden_params.dense + hidden_params.bias, 1)
    statistics = (posteriors[..., None] * frames[:, None]).reshape(5, -1)
    expected_log_probabilities = log_softmax(
        (np.c_[frames, posteriors, statistics] @ top_params.dense).mean(0) + top_params.bias
    )

    @jax.jit
    def score_and_decode(params, inputs):
        return model.log_likelihood(spec, params, inputs, np.array([2])), model.decode(spec, params, inputs)

    inputs = Inputs(np.r_[frames, [[np.nan] * 2]][None], mask=np.arange(6)[None] < 5)
    log_likelihood, predictions = score_and_decode(params, inputs)
    np.testing.assert_allclose(log_likelihood, expected_log_probabilities[2], atol=1e-5)
    assert predictions.tolist() == [expected_log_probabilities.argmax()]


def make_logistic_regression_problem(feature_count):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=40)
    features = (rng.normal(size=(40, feature_count)) + labels[:, None] * 0.3).astype(np.float32)
    features /= np.sqrt(np.square(features).sum(1).mean())
    spec = StackSpec(labels=3, dense_dim=feature_count, layers=(LayerSpec(pooled=True, bias=False),))
    expected_weights = LogisticRegression(C=5, fit_intercept=False, tol=1e-8).fit(features, labels).coef_.T
    return spec, features, labels, expected_weights


@pytest.mark.parametrize("feature_count", [5, 80])
def test_fit_pooled_matches_logistic_regression(feature_count):
    spec, features, labels, expected_weights = make_logistic_regression_problem(feature_count)
    top_params, _ = training.fit_pooled(spec, features, labels, c2=0.1)
    np.testing.assert_allclose(top_params.dense, expected_weights, atol=5e-3)


def test_layerwise_on_a_pooled_layer_matches_logistic_regression():
    spec, features, labels, expected_weights = make_logistic_regression_problem(80)
    (top_params,), _ = training.layerwise(spec, Inputs(features[:, None]), labels, c2=0.1)
    np.testing.assert_allclose(top_params.dense, expected_weights, atol=5e-3)


def test_default_stack_separates_classes_with_equal_means(classifier):
    assert list(classifier.classes_) == ["down", "up"]
    assert classifier.score(X_TEST, Y_TEST) > 0.95
    assert DeepCRFClassifier(layers=[LayerSpec(pooled=True)], c2=0.01).fit(X_TRAIN, Y_TRAIN).score(X_TEST, Y_TEST) < 0.8


def test_default_stack_adds_no_features_to_independent_frames(classifier):
    assert classifier.result_.selected_model.startswith("unordered")
    assert classifier.spec_.dense_dim == 4


def make_reversed_sequences(seed):
    """A sequence of one class is a time-reversed sequence of the other."""
    rng = np.random.default_rng(seed)
    y = ["rising", "falling"] * 15
    ramp = np.linspace(-1, 1, 12)[:, None]
    return [(ramp if label == "rising" else -ramp) * [1, 2] + 0.5 * rng.normal(size=(12, 2)) for label in y], y


@pytest.fixture(scope="module")
def ordered_classifier():
    """It is forced to whiten, so that its weights have to absorb the whitening matrix."""
    select_design = _classifier_design.DesignSearch.select_design
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(
            _classifier_design.DesignSearch,
            "select_design",
            lambda *arguments: dataclasses.replace(select_design(*arguments), is_whitened=True),
        )
        return DeepCRFClassifier().fit(*make_reversed_sequences(0))


def test_default_stack_separates_reversed_sequences(ordered_classifier):
    assert not ordered_classifier.result_.selected_model.startswith("unordered")
    assert ordered_classifier.score(*make_reversed_sequences(1)) == 1
    assert ordered_classifier.n_features_in_ == 2


def test_temporal_features_are_saved_in_the_pipeline(ordered_classifier, tmp_path):
    X, _ = make_reversed_sequences(1)
    ordered_classifier.save(tmp_path)
    loaded_classifier = dscrf_jax.load(tmp_path)
    assert loaded_classifier.result_.selected_model == ordered_classifier.result_.selected_model
    states, pipeline, spec, params, _ = loaded_classifier.get_stack()
    rebuilt_classifier = DeepCRFClassifier.from_params(spec, params, states, pipeline)
    np.testing.assert_array_equal(rebuilt_classifier.predict_proba(X), ordered_classifier.predict_proba(X))


def test_weights_name_the_temporal_features(ordered_classifier):
    feature_names = {weight.feature for weight in ordered_classifier.weights() if weight[:2] == (1, "dense")}
    assert len(feature_names) == ordered_classifier.spec_.dense_dim > 2


def test_absorbed_whitening_keeps_the_class_scores():
    spec = StackSpec(labels=3, dense_dim=2, layers=(LayerSpec(states=4), LayerSpec(pooled=True, statistics=True)))
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda zeros: rng.normal(size=zeros.shape), model.zeros(spec))
    frames, whitening = rng.normal(size=(5, 2)), rng.normal(size=(2, 2))

    def compute_scores(params, frames):
        posteriors = softmax(frames @ np.asarray(params[0].dense) + params[0].bias, 1)
        statistics = (posteriors[..., None] * frames[:, None]).reshape(5, -1)
        return np.c_[frames, posteriors, statistics] @ np.asarray(params[1].dense)

    scores = compute_scores(_absorb_whitening(spec, params, whitening), frames)
    np.testing.assert_allclose(scores, compute_scores(params, frames @ whitening), atol=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("sequence_count", "length"), [(2, 4), (8, 1)])
def test_default_stack_fits_tiny_data(sequence_count, length):
    y = [0, 1] * (sequence_count // 2)
    X = [np.full((length, 1), label + 0.01 * index) for index, label in enumerate(y)]
    assert DeepCRFClassifier().fit(X, y).predict(X) == y


def test_identical_sequences_share_a_fold_by_default(monkeypatch):
    fold_assignments = []

    def record_folds(*args, **kwargs):
        fold_assignments.append(assign_folds(*args, **kwargs))
        return fold_assignments[-1]

    monkeypatch.setattr(_classifier_recipe, "assign_folds", record_folds)
    DeepCRFClassifier().fit(X_TRAIN[:30] * 2, Y_TRAIN[:30] * 2)
    assert len(fold_assignments) == 2
    for folds in fold_assignments:
        assert set(folds) == {0, 1, 2, 3}
        np.testing.assert_array_equal(folds[:30], folds[30:])


def test_temporal_features_that_exceed_the_memory_limit_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "get_memory_limit", lambda: 6000)
    with pytest.raises(InputError, match=r"features of .* for 360 frames needs about .* downsample"):
        DeepCRFClassifier().fit(*make_reversed_sequences(0))


def test_custom_layers_keep_the_shifted_delta_front_end():
    preset = DeepCRFClassifier(layers=[LayerSpec(pooled=True)])._resolve_preset()
    assert preset.front_end == FrontEnd(deltas=1, shifted_deltas=(7, 1, 3, 7), normalise="auto")


def test_saving_and_pickling_keep_the_probabilities(classifier, tmp_path):
    classifier.save(tmp_path)
    for restored_classifier in (dscrf_jax.load(tmp_path), pickle.loads(pickle.dumps(classifier))):
        np.testing.assert_array_equal(restored_classifier.predict_proba(X_TEST), classifier.predict_proba(X_TEST))


def test_transform_gives_one_distribution_per_group(classifier):
    np.testing.assert_allclose(classifier.transform(X_TEST)[3].sum(1), 8, rtol=1e-5)


def test_predict_accepts_no_sequences_but_rejects_an_empty_one(classifier):
    assert classifier.predict([]) == []
    with pytest.raises(InputError, match="sequence 1: it has no frames"):
        classifier.predict([X_TEST[0], np.zeros((0, 4))])


def test_grid_search_scores_the_probabilities():
    indices = np.arange(len(Y_TRAIN))
    splits = [(indices, indices + len(indices))]
    search = GridSearchCV(
        DeepCRFClassifier(), {"c2": [0.01]}, cv=splits, scoring="roc_auc", refit=False, error_score="raise"
    )
    assert search.fit(X_TRAIN + X_TEST, Y_TRAIN + Y_TEST).best_score_ > 0.9


def test_balanced_class_weight_favors_the_rare_class():
    y = ["rare" if index % 6 == 0 else "common" for index in range(len(X_TRAIN))]
    unweighted_predictions, balanced_predictions = (
        DeepCRFClassifier(c2=1, class_weight=class_weight).fit(X_TRAIN, y).predict(X_TEST)
        for class_weight in (None, "balanced")
    )
    assert balanced_predictions.count("rare") > unweighted_predictions.count("rare") + 10


@pytest.mark.parametrize("groups", [None, CHANNEL_LABELS], ids=["no groups", "one group per class"])
def test_auto_normalization_is_disabled_when_classes_differ_by_channel(tmp_path, groups):
    DeepCRFClassifier(c2=0.01).fit(make_filtered_noise(0), CHANNEL_LABELS, groups).save(tmp_path)
    classifier = dscrf_jax.load(tmp_path)
    clips = make_filtered_noise(1)
    assert classifier.front_end_.normalise is False
    assert classifier.score(clips, CHANNEL_LABELS) == 1
    padded_clips = [(np.pad(samples, 80_001), rate) for samples, rate in clips]
    np.testing.assert_array_equal(classifier.predict_proba(padded_clips), classifier.predict_proba(clips))


def test_explicit_normalization_is_not_cross_validated():
    front_end = dataclasses.replace(training.CLASSIFIER_PRESETS["default"].front_end, normalise=FrontEnd.normalise)
    classifier = DeepCRFClassifier(front_end=front_end, c2=0.01).fit(make_filtered_noise(0), CHANNEL_LABELS)
    assert classifier.front_end_.normalise is True


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(5))
def test_assign_folds_splits_only_the_single_group_of_a_class(seed):
    labels = np.repeat([0, 0, 1, 1, 2], 4)
    groups = np.repeat(np.arange(5), 4)
    folds = assign_folds(labels, groups, seed).reshape(5, 4)
    assert [len(set(group_folds)) for group_folds in folds] == [1, 1, 1, 1, 4]
    assert folds[0, 0] != folds[1, 0]
    assert folds[2, 0] != folds[3, 0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("labels", "groups", "expected_folds"),
    [
        ([0], [0], {-1}),
        ([0, 1, 2], [0, 1, 2], {-1}),
        ([0, 0, 1, 1], [0, 1, 2, 3], {0, 1}),
        ([0, 0, 0, 0, 0, 1], [0, 1, 2, 3, 4, 5], {0, 1, 2, 3}),
        ([0, 1] * 4, [0, 0, 0, 0, 1, 1, 1, 1], {0, 1}),
    ],
)
def test_assign_folds_uses_fewer_folds_for_tiny_classes(labels, groups, expected_folds):
    assert set(assign_folds(np.array(labels), np.array(groups), 0)) == expected_folds


def test_assign_folds_samples_at_most_1000_clips():
    indices = np.arange(1200)
    assert np.count_nonzero(assign_folds(indices % 2, indices // 50, 0) >= 0) == 1000


def test_dataframes_are_matched_by_name_and_series_by_position():
    shuffled_index = np.random.default_rng(0).permutation(len(Y_TRAIN))
    columns = list("abcd")
    dataframes = pd.Series([pd.DataFrame(frames, columns=columns) for frames in X_TRAIN], shuffled_index)
    classifier = DeepCRFClassifier().fit(
        dataframes,
        pd.Series(Y_TRAIN, shuffled_index),
        pd.Series(None, shuffled_index, object),
        sample_weight=pd.Series(1.0, shuffled_index),
    )
    reordered_tables = pd.Series(
        [pd.DataFrame(frames, columns=columns)[columns[::-1]] for frames in X_TEST], shuffled_index
    )
    np.testing.assert_allclose(classifier.predict_proba(reordered_tables), classifier.predict_proba(X_TEST), atol=1e-6)
    assert classifier.score(reordered_tables, pd.Series(Y_TEST, shuffled_index)) > 0.95
    with pytest.raises(InputError, match="got one DataFrame"):
        classifier.predict(dataframes.iloc[0])


def test_splines_pretraining_and_finetuning_run_as_three_stages():
    layers = [LayerSpec(states=8), LayerSpec(pooled=True)]
    classifier = DeepCRFClassifier(layers=layers, knots=4, pretrain=training.Pretraining(epochs=2), c2=0.01, epochs=2)
    assert classifier.fit(X_TRAIN, Y_TRAIN).score(X_TEST, Y_TEST) > 0.95
    assert len(classifier.result_.stages) == 3


def test_default_classifier_accuracy_on_japanese_vowels(data):
    data("japanese_vowels")
    splits = datasets.load("japanese_vowels")
    classifier = DeepCRFClassifier().fit(splits["train"].X, splits["train"].y)
    assert classifier.score(splits["test"].X, splits["test"].y) >= 0.97
