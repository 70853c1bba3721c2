"""`DeepCRF`: model selection of the `deep` preset, custom stacks, pre-training and splines."""

import collections
import dataclasses

import jax
import numpy as np
import pytest

import dscrf_jax
from dscrf_jax import DeepCRF, InputError, LayerSpec, metrics, model, training
from dscrf_jax.io import datasets
from dscrf_jax.training import _selection
from dscrf_jax.training._blending import BlendWeights
from tests.estimators.tagger_data import (
    DENSE_LABELS,
    DENSE_NOISE,
    DENSE_SHAPE,
    DENSE_SIGNAL,
    TINY_X,
    TINY_Y,
    get_weights_by_name,
)

pytestmark = pytest.mark.compute_bound

NOISY_FRAMES = DENSE_SIGNAL + DENSE_NOISE
SMALL_STACK_LAYERS = [LayerSpec(states=4), LayerSpec(chain=True)]


def make_parity_pairs(sequence_count, seed):
    """Two words form a span if their numbers have equal parity, which no sum of per-word weights can express."""
    word_numbers = np.random.default_rng(seed).choice(4, (sequence_count, 4, 2), p=[0.45, 0.2, 0.25, 0.1])
    X = []
    y = []
    for pairs in word_numbers:
        X.append([token for left, right in pairs for token in ({"left": str(left)}, {"right": str(right)})])
        y.append([label for pair in pairs for label in (("O", "O") if pair.sum() % 2 else ("B-X", "I-X"))])
    return X, y


PARITY_TRAIN_SET = make_parity_pairs(500, 0)
PARITY_TEST_SET = make_parity_pairs(50, 1)  # As large as the held-out part of the training data, to share its shapes.
PARITY_SETTINGS = {"input_dropout": 0, "epochs": 24}  # Faster than the defaults.


@pytest.fixture(scope="module")
def deep_tagger():
    return DeepCRF(**PARITY_SETTINGS).fit(*PARITY_TRAIN_SET)


@pytest.fixture(scope="module")
def linear_tagger():
    return DeepCRF(preset="linear").fit(*PARITY_TRAIN_SET)


@pytest.fixture
def select_on_small_data(monkeypatch):
    monkeypatch.setattr(_selection, "_MIN_DEEP_TOKENS", 0)


def test_deep_preset_learns_what_a_linear_crf_cannot(deep_tagger, linear_tagger):
    assert deep_tagger.result_.selected_model == "deep+linear"
    assert deep_tagger.classes_ == ["B-X", "I-X", "O"]
    assert deep_tagger.score(*PARITY_TEST_SET) > 0.98
    assert linear_tagger.score(*PARITY_TEST_SET) < 0.93


def test_transform_concatenates_the_lower_layers(deep_tagger):
    assert deep_tagger.transform(PARITY_TEST_SET[0])[0].shape == (
        8,
        sum(map(deep_tagger.spec_.units, range(len(deep_tagger.spec_.layers) - 1))),
    )


def test_saving_keeps_the_blend_and_the_selected_model(deep_tagger, tmp_path):
    deep_tagger.save(tmp_path)
    restored_tagger = dscrf_jax.load(tmp_path)
    assert restored_tagger.predict_marginals(PARITY_TEST_SET[0]) == deep_tagger.predict_marginals(PARITY_TEST_SET[0])
    assert restored_tagger.result_.selected_model == "deep+linear"


def test_development_data_decides_the_selection(linear_tagger):
    X_dev, y_dev = PARITY_TEST_SET
    tagger = DeepCRF(**PARITY_SETTINGS)
    assert tagger.fit(*PARITY_TRAIN_SET, X_dev, y_dev).result_.selected_model == "deep+linear"
    tagger.fit(*PARITY_TRAIN_SET, X_dev, linear_tagger.predict(X_dev))
    assert tagger.predict(X_dev) == linear_tagger.predict(X_dev) != y_dev


def test_small_data_selects_exactly_the_linear_preset():
    tagger = DeepCRF().fit(NOISY_FRAMES, DENSE_LABELS)
    linear_tagger = DeepCRF(preset="linear").fit(NOISY_FRAMES, DENSE_LABELS)
    assert (tagger.result_.selected_model, linear_tagger.result_.selected_model) == ("linear", None)
    assert get_weights_by_name(tagger) == get_weights_by_name(linear_tagger)


def test_warm_start_keeps_the_selected_model():
    tagger = DeepCRF(warm_start=True).fit(NOISY_FRAMES, DENSE_LABELS)
    assert tagger.fit(NOISY_FRAMES, DENSE_LABELS).result_.selected_model == "linear"


def test_warm_start_with_a_new_label_keeps_the_outputs_of_the_frozen_layers():
    layers = [LayerSpec(), LayerSpec(states=4, observations=False), LayerSpec(chain=True)]
    tagger = DeepCRF(layers=layers, epochs=1, warm_start=True).fit(NOISY_FRAMES, DENSE_LABELS)
    expected_outputs = np.array(tagger.transform(NOISY_FRAMES))[..., -4:]
    tagger.fit(NOISY_FRAMES, np.where(DENSE_LABELS == 0, 9, DENSE_LABELS))
    assert 9 in tagger.classes_
    np.testing.assert_allclose(np.array(tagger.transform(NOISY_FRAMES))[..., -4:], expected_outputs, atol=1e-6)


@pytest.mark.usefixtures("select_on_small_data")
@pytest.mark.parametrize(
    ("weights", "expected_model", "expected_layer_count"),
    [(BlendWeights(deep=0.7, linear=0.0), "deep", 4), (BlendWeights(deep=0.0, linear=0.7), "tuned-linear", 1)],
)
def test_selected_model_names_the_blend_weights(monkeypatch, weights, expected_model, expected_layer_count):
    monkeypatch.setattr(_selection, "choose_blend", lambda *_: (weights, "viterbi"))
    tagger = DeepCRF(epochs=3).fit(NOISY_FRAMES, DENSE_LABELS, NOISY_FRAMES, DENSE_LABELS)
    assert tagger.result_.selected_model == expected_model
    assert len(tagger.spec_.layers) == expected_layer_count


def make_noisy_segments(sequence_count, seed):
    """A hidden state that lasts about 100 frames sets the spread of a signal, whose mean is always 0."""
    rng = np.random.default_rng(seed)
    y = (np.cumsum(rng.random((sequence_count, 256)) < 0.01, 1) + rng.integers(2, size=(sequence_count, 1))) % 2
    return rng.normal(size=(*y.shape, 1)) * (1 + y[..., None]), y


def test_default_finds_the_time_scale_of_a_signal_and_is_calibrated(tmp_path):
    tagger = DeepCRF(epochs=6).fit(*make_noisy_segments(30, 0))
    assert tagger.spec_.layers[0].scales >= 2
    X, y = make_noisy_segments(60, 1)
    probabilities = np.array(tagger.predict_proba(X))
    accuracy = np.mean(probabilities.argmax(-1) == y)
    assert accuracy > 0.9  # One frame allows 0.66, and a linear CRF without context 0.5.
    assert abs(probabilities.max(-1).mean() - accuracy) < 0.03
    assert len(
        {weight.feature for weight in tagger.weights() if weight[:2] == (1, "dense")}
    ) == tagger.spec_.dense_width(0)

    tagger.result_ = dataclasses.replace(tagger.result_, decoding="posterior")
    tagger.save(tmp_path)
    assert (
        dscrf_jax.load(tmp_path).predict(X) == probabilities.argmax(-1).tolist() != tagger.predict(X, decode="viterbi")
    )


def test_dense_penalty_gives_a_stationary_point_of_its_objective():
    X = [
        [{"word": str(label), "vector": frame} for frame, label in zip(frames, labels, strict=True)]
        for frames, labels in zip(NOISY_FRAMES, np.roll(DENSE_LABELS, 1) // 2, strict=True)
    ]
    tagger = DeepCRF(preset="linear", pairs="all", c2=0.5, dense_c2=20).fit(X, DENSE_LABELS)
    frames = tagger.pipeline_.encode(X)
    inputs = model.Inputs(dense=frames.dense.reshape(DENSE_SHAPE), ids=frames.ids.reshape(*DENSE_LABELS.shape, -1))
    [gradient] = jax.grad(lambda params: model.log_likelihood(tagger.spec_, params, inputs, DENSE_LABELS).sum())(
        tagger.params_
    )
    [params] = tagger.params_
    np.testing.assert_allclose(gradient.dense, 2 * 20 * params.dense, atol=0.1)
    np.testing.assert_allclose(gradient.sparse, 2 * 0.5 * params.sparse, atol=0.1)


def test_default_tagger_accuracy_on_conll2000(data):
    data("conll2000")
    splits = datasets.load("conll2000")
    X, y = splits["train"].X[:90], splits["train"].y[:90]
    X_test, y_test = splits["test"].X[:200], splits["test"].y[:200]
    tagger = DeepCRF(features="text").fit(X, y)
    test_labels = metrics.flatten(y_test)
    majority_accuracy = max(collections.Counter(test_labels).values()) / len(test_labels)
    assert tagger.score(X_test, y_test) > 0.86 > majority_accuracy  # Measured: 0.888 and 0.325.


def test_pretraining_learns_from_unlabeled_sequences():
    rng = np.random.default_rng(0)
    bits = rng.integers(2, size=(100, 8, 2))
    X = bits + 0.1 * rng.normal(size=bits.shape)
    y = bits.sum(-1) % 2
    layers = [LayerSpec(states=8), LayerSpec(chain=True)]
    tagger = DeepCRF(layers=layers, pretrain=training.Pretraining(epochs=2), epochs=0, c2=0.1)
    assert tagger.fit(X[:6], y[:6], X_unlabelled=X[6:]).score(X, y) > 0.95
    assert len(tagger.result_.stages[0].history) == 6


def test_hidden_layers_need_epochs_or_pretraining():
    with pytest.raises(InputError, match="pretrain=True"):
        DeepCRF(layers=SMALL_STACK_LAYERS, epochs=0).fit(TINY_X, TINY_Y)


def test_joint_training_rejects_a_layerwise_setting():
    with pytest.raises(InputError, match="c2 would have no effect"):
        DeepCRF(layers=SMALL_STACK_LAYERS, c2=3).fit(TINY_X, TINY_Y)


def test_splines_fit_a_nonlinear_boundary():
    X = np.random.default_rng(0).uniform(-2, 2, (*DENSE_SHAPE[:2], 1))
    y = np.digitize(abs(X[..., 0]), [1, 1.9])
    assert DeepCRF(preset="linear", knots=4, c2=0.1).fit(X, y).score(X, y) > 0.9
    padded_X = np.pad(X, ((0, 0), (0, 0), (0, 3)))  # The same number of features, without splines.
    assert DeepCRF(preset="linear", c2=0.1).fit(padded_X, y).score(padded_X, y) < 0.75
