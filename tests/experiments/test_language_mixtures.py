import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from scipy.stats import norm

from dscrf_jax import InputError
from experiments._language_mixtures import LanguageMixtures, _sample_crops

LANGUAGES = ["ru", "de"] * 12  # Not sorted.


@pytest.fixture(scope="module")
def clips():
    """The languages differ slightly in feature 0. A large offset per clip in feature 1 misleads EM."""
    rng = np.random.default_rng(0)
    return [
        rng.normal([0.5 * (language == "ru"), rng.normal(0, 3)], size=(rng.integers(30, 300), 2)).astype(np.float32)
        for language in LANGUAGES
    ]


@pytest.fixture(scope="module")
def em_model(clips):
    return LanguageMixtures(component_count=2, variance_floor=0.01, mmi_epochs=400).fit(clips, LANGUAGES)


def compute_log_loss(model, clips):
    gold_indices = [sorted(set(LANGUAGES)).index(language) for language in LANGUAGES]
    return -np.log(model.predict_proba(clips)[range(len(clips)), gold_indices]).mean()


def test_probabilities_follow_the_mean_log_density(em_model, clips):
    mixtures = em_model.mixtures_
    mean_log_densities = []
    for clip in clips:
        log_densities = norm.logpdf(clip[:, None, None], mixtures.means, np.sqrt(mixtures.covariances)).sum(-1)
        mean_log_densities.append(logsumexp(log_densities + mixtures.log_weights, -1).mean(0))
    expected_probabilities = softmax(em_model.score_scale * np.array(mean_log_densities), 1)
    np.testing.assert_allclose(em_model.predict_proba(clips), expected_probabilities, atol=1e-4)


def test_mmi_lowers_the_log_loss_and_leaves_the_em_model_unchanged(em_model, clips):
    em_loss = compute_log_loss(em_model, clips)
    mmi_model = em_model.refine_by_mmi(clips, LANGUAGES)
    assert compute_log_loss(mmi_model, clips) < em_loss / 2
    assert compute_log_loss(em_model, clips) == em_loss
    np.testing.assert_allclose(np.exp(mmi_model.mixtures_.log_weights).sum(1), 1, rtol=1e-5)


def test_mmi_rejects_other_languages(em_model, clips):
    with pytest.raises(InputError, match="the model has"):
        em_model.refine_by_mmi(clips, ["en", "de"] * 12)


def test_crops_stay_inside_their_clips():
    lengths = np.array([1, 30, 200, 900])
    clip_indices, frame_indices = _sample_crops(np.random.default_rng(0), lengths)
    assert (np.repeat(range(4), lengths)[frame_indices] == clip_indices[:, None]).all()
    assert np.ptp(frame_indices, axis=1).max() < 200
