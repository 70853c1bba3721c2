import jax
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import multivariate_normal

from dscrf_jax import chain, model
from dscrf_jax.features import polynomial
from dscrf_jax.generative import crf_to_hmm, hmm_to_crf, to_log_linear, to_mixtures
from dscrf_jax.model import Inputs, LayerParams, LayerSpec, LogLinear, StackSpec


def compute_joint_scores(mixtures, log_priors, frames):
    """Uses SciPy. The shape is (frames, classes, components)."""
    log_densities = [
        [multivariate_normal(*parameters).logpdf(frames) for parameters in zip(*class_parameters, strict=True)]
        for class_parameters in zip(mixtures.means, mixtures.covariances, strict=True)
    ]
    return np.moveaxis(log_densities, -1, 0) + mixtures.log_weights + log_priors[:, None]


@pytest.mark.parametrize(("components", "full"), [(1, False), (3, False), (3, True)])
def test_to_mixtures_inverts_to_log_linear(float64, random_mixtures, components, full):
    rng = np.random.default_rng(components)
    mixtures, frames = random_mixtures(rng, components=components, full=full), 3 * rng.normal(size=(40, 3))
    log_priors = np.log(rng.dirichlet(np.ones(3)))
    log_linear_model = to_log_linear(mixtures, log_priors)
    expected = np.logaddexp.reduce(compute_joint_scores(mixtures, log_priors, frames), -1)
    np.testing.assert_allclose(jax.jit(LogLinear.scores)(log_linear_model, frames), expected, atol=1e-9)
    restored_mixtures, restored_log_priors = to_mixtures(log_linear_model)
    for field_name in ("log_weights", "means", "covariances"):
        np.testing.assert_allclose(getattr(restored_mixtures, field_name), getattr(mixtures, field_name), atol=1e-9)
    np.testing.assert_allclose(restored_log_priors, log_priors)


@pytest.mark.parametrize(("degree", "cross_terms"), [(1, True), (2, False), (2, True)])
@pytest.mark.parametrize("seed", range(3))
def test_to_mixtures_preserves_posteriors(degree, cross_terms, seed):
    rng = np.random.default_rng(seed)
    frames = rng.normal(size=(40, 2 + seed))
    features = polynomial(frames, degree, cross_terms)
    bias, weights = rng.normal(size=(4, 1 + seed)), rng.normal(size=(features.shape[1], 4, 1 + seed))
    actual = compute_joint_scores(*to_mixtures(LogLinear(bias, weights, degree, cross_terms)), frames)
    np.testing.assert_allclose(
        softmax(actual, (1, 2)), softmax(np.tensordot(features, weights, 1) + bias, (1, 2)), atol=1e-9
    )


def test_converted_mixture_works_as_hidden_layer(float64, random_mixtures):
    rng = np.random.default_rng(0)
    mixtures, frames = random_mixtures(rng, 1, 4), rng.normal(size=(6, 3))
    log_linear_model = to_log_linear(mixtures)
    spec = StackSpec(labels=2, dense_dim=6, layers=(LayerSpec(states=4), LayerSpec(chain=True)))
    hidden_posteriors, _ = jax.jit(model.posteriors, static_argnums=0)(
        spec, (log_linear_model.as_layer(), model.zeros(spec)[1]), Inputs(log_linear_model.features(frames))
    )
    np.testing.assert_allclose(
        hidden_posteriors, softmax(compute_joint_scores(mixtures, np.zeros(1), frames)[:, 0], -1), atol=1e-9
    )


jit_marginals = jax.jit(chain.marginals)


def compute_marginals(layer, sequence, has_cross_terms=False):
    scores = layer.sparse[sequence] if layer.dense is None else polynomial(sequence, 2, has_cross_terms) @ layer.dense
    return jit_marginals(scores + layer.bias, layer.transitions, start=layer.start, end=layer.end)


@pytest.mark.parametrize("emission_kind", ["discrete", "diagonal", "full"])
def test_crf_to_hmm_inverts_hmm_to_crf(float64, random_hmm, emission_kind):
    hmm, sequences = random_hmm(np.random.default_rng(0), emission_kind)
    layer, expected = hmm_to_crf(hmm), hmm.posteriors(sequences)[3]
    state_marginals = compute_marginals(layer, sequences[3], emission_kind == "full").reshape(9, 3, -1).sum(-1)
    np.testing.assert_allclose(state_marginals, expected, atol=1e-9)
    np.testing.assert_allclose(crf_to_hmm(layer, 3).log_likelihood(sequences), hmm.log_likelihood(sequences))


@pytest.mark.parametrize("weight_scale", [0.5, 5, 200])
@pytest.mark.parametrize("emission_kind", ["discrete", "full"])
def test_crf_to_hmm_is_normalized_and_preserves_posteriors(float64, emission_kind, weight_scale):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        layer = LayerParams(
            **{"sparse" if emission_kind == "discrete" else "dense": weight_scale * rng.normal(size=(5, 6))},
            **{field_name: weight_scale * rng.normal(size=6) for field_name in ("bias", "start", "end")},
            transitions=np.where(rng.random((6, 6)) < 0.3, -np.inf, weight_scale * rng.normal(size=(6, 6))),
        )
        layer.transitions[5], layer.end[5] = -np.inf, -np.inf  # A dead end.
        sequence = rng.integers(5, size=9) if emission_kind == "discrete" else rng.normal(size=(9, 2))
        hmm = crf_to_hmm(layer, 2)
        np.testing.assert_allclose(hmm.posteriors([sequence])[0], compute_marginals(layer, sequence, True), atol=1e-7)
        np.testing.assert_allclose(
            np.exp(np.c_[np.r_[hmm.transitions, [hmm.start]], np.r_[hmm.end, -np.inf]]).sum(1), 1
        )
