import dataclasses
import itertools
import re

import jax
import numpy as np
import pytest
from scipy.special import softmax

import dscrf_jax
from dscrf_jax import CRF, DeepCRF, DeepCRFClassifier, FrontEnd, InputError, LayerSpec, model
from dscrf_jax.features import fit_pipeline
from dscrf_jax.model import Constraints, StackSpec

HIDDEN_LAYER = LayerSpec(states=4)
CHAIN_SPEC = StackSpec(labels=2, dense_dim=3, layers=(HIDDEN_LAYER, LayerSpec(chain=True)))
POOLED_SPEC = StackSpec(labels=2, dense_dim=3, layers=(HIDDEN_LAYER, LayerSpec(pooled=True)))
CLASSES = ["on", "off"]  # Not sorted.
FRAMES = np.random.default_rng(1).normal(size=(5, 3)).astype(np.float32)


def sample_params(spec):
    rng = np.random.default_rng(0)
    return tuple(
        model.LayerParams(
            **{name: rng.normal(size=shape) for name, shape in spec.get_weight_shapes(index).items() if shape}
        )
        for index in range(len(spec.layers))
    )


def compute_top_emissions(params, frames):
    hidden_params, top_params = params
    posteriors = softmax(frames @ hidden_params.dense + hidden_params.bias, 1)
    return np.hstack([frames, posteriors]) @ top_params.dense + top_params.bias


def save_and_load(estimator, spec, params, directory):
    estimator.save(directory)
    loaded_estimator = dscrf_jax.load(directory)
    assert loaded_estimator.spec_ == spec
    jax.tree.map(
        lambda actual, expected: np.testing.assert_array_equal(actual, np.float32(expected)),
        loaded_estimator.params_,
        params,
    )
    return loaded_estimator


def test_loaded_tagger_predicts_best_enumerated_path(tmp_path):
    params = sample_params(CHAIN_SPEC)
    tagger = save_and_load(DeepCRF.from_params(CHAIN_SPEC, params, CLASSES), CHAIN_SPEC, params, tmp_path)
    emissions = compute_top_emissions(params, FRAMES)
    top_params = params[-1]

    def score_path(path):
        boundary_score = top_params.start[path[0]] + top_params.end[path[-1]]
        return boundary_score + emissions[range(5), path].sum() + top_params.transitions[path[:-1], path[1:]].sum()

    best_path = max(itertools.product(range(2), repeat=5), key=score_path)
    assert tagger.predict_single(FRAMES) == [CLASSES[index] for index in best_path]


def test_loaded_classifier_applies_pipeline_scaling(tmp_path):
    raw_frames = 10 * FRAMES + 50
    pipeline, frames = fit_pipeline([raw_frames])
    pipeline, frames = pipeline.scaled(frames)
    params = sample_params(POOLED_SPEC)
    front_end = FrontEnd(cepstra=3, deltas=0, normalise=False)
    classifier = DeepCRFClassifier.from_params(POOLED_SPEC, params, np.array(CLASSES), pipeline, front_end=front_end)
    classifier = save_and_load(classifier, POOLED_SPEC, params, tmp_path)
    expected_probabilities = softmax(compute_top_emissions(params, frames.dense).mean(0))
    np.testing.assert_allclose(classifier.predict_proba([raw_frames])[0], expected_probabilities, rtol=5e-3)
    assert classifier.classes_.tolist() == CLASSES
    assert classifier.front_end_ == front_end


def test_sparse_pipeline_reads_raw_tokens():
    pipeline, _ = fit_pipeline([[{"word": "a"}, {"word": "b"}]])
    spec = StackSpec(labels=2, attributes=2, layers=(LayerSpec(chain=True, bias=False),))
    params = (model.LayerParams(sparse=np.eye(2), transitions=np.zeros((2, 2))),)
    tokens = [{"word": name.removeprefix("word:")} for name in reversed(pipeline.attributes)]
    assert CRF.from_params(spec, params, CLASSES, pipeline).predict_single(tokens) == CLASSES[::-1]


def test_span_end_states_may_repeat_labels():
    spec = StackSpec(labels=5, dense_dim=3, constraints=Constraints.of(np.ones((6, 6))))
    tagger = DeepCRF.from_params(spec, sample_params(spec), ["B-X", "B-X", "I-X", "I-X", "O"])
    assert tagger.classes_ == ["B-X", "I-X", "O"]


@pytest.mark.parametrize(
    ("estimator_class", "arguments", "message"),
    [
        (DeepCRFClassifier, {}, "one label per token: use DeepCRF.from_params"),
        (DeepCRF, {"spec": POOLED_SPEC, "params": sample_params(POOLED_SPEC)}, "use DeepCRFClassifier.from_params"),
        (CRF, {}, "spec has 2 layers"),
        (DeepCRF, {"spec": sample_params(CHAIN_SPEC)}, "spec must be a StackSpec"),
        (DeepCRF, {"params": {"dense": FRAMES}}, "one LayerParams per layer"),
        (DeepCRF, {"params": sample_params(CHAIN_SPEC)[:1]}, "params has 1 layers, but spec has 2"),
        (DeepCRF, {"spec": dataclasses.replace(CHAIN_SPEC, dense_dim=4)}, "params[0].dense has shape (3, 4)"),
        (
            DeepCRF,
            {"params": jax.tree.map(lambda weights: weights * np.nan, sample_params(CHAIN_SPEC))},
            "params[0].dense has NaN",
        ),
        (DeepCRF, {"classes": ["a", "b", "c"]}, "spec.labels is 2, but there are 3 classes"),
        (DeepCRF, {"classes": ["a", "a"]}, "'a' is repeated"),
        (DeepCRF, {"classes": [1, 1]}, "1 is repeated"),
        (DeepCRF, {"classes": ["a", None]}, "strings or integers"),
        (DeepCRF, {"spec": dataclasses.replace(CHAIN_SPEC, attributes=2)}, "needs the pipeline"),
        (DeepCRF, {"pipeline": fit_pipeline([FRAMES[:, :2]])[0]}, "dense_dim is 3, but the pipeline produces 2"),
        (DeepCRF, {"pipeline": fit_pipeline([FRAMES])}, "pipeline must be a Pipeline"),
        (DeepCRF, {"typo": 1}, "no setting 'typo'"),
    ],
)
def test_mismatch_is_rejected(estimator_class, arguments, message):
    valid_arguments = {"spec": CHAIN_SPEC, "params": sample_params(CHAIN_SPEC), "classes": CLASSES}
    with pytest.raises(InputError, match=re.escape(message)):
        estimator_class.from_params(**valid_arguments | arguments)
