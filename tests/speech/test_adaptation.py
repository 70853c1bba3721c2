"""Each estimate of a transform must recover a known distortion."""

import numpy as np
import pytest

from dscrf_jax import FrontEnd
from dscrf_jax.generative import Mixtures
from dscrf_jax.speech._adaptation import apply_fmllr, apply_mllr, estimate_mllt
from dscrf_jax.speech._alignment import StatePath
from dscrf_jax.speech._utterances import Utterances

RNG = np.random.default_rng(0)
GMMS = Mixtures(np.zeros((20, 1)), 3 * RNG.normal(size=(20, 1, 3)), RNG.uniform(0.5, 2, (20, 1, 3)))
SENONES = RNG.integers(3, 20, 60_000)  # The first three are silence.
NOISE = RNG.normal(size=(len(SENONES), 3)) * np.sqrt(GMMS.covariances[SENONES, 0])
FRAMES = GMMS.means[SENONES, 0] + NOISE
DISTORTION_MATRIX = np.eye(3) + 0.2 * RNG.normal(size=(3, 3))
DISTORTION_BIAS = np.array([1, -2, 0.5])


def test_fmllr_inverts_an_affine_distortion():
    utterances = Utterances([FRAMES @ DISTORTION_MATRIX + DISTORTION_BIAS], np.array([0]))
    [adapted_frames] = apply_fmllr(utterances, [StatePath(SENONES, SENONES, 0)], GMMS, utterances).frames
    assert np.abs(adapted_frames - FRAMES).mean() < 0.03


def test_fmllr_is_the_identity_for_a_speaker_without_a_path():
    utterances = Utterances([FRAMES[:900] + 1, FRAMES[:9] + 5], np.array([0, 1]))
    paths = [StatePath(SENONES[:900], SENONES[:900], 0), StatePath(SENONES[:0], SENONES[:0], -np.inf)]
    adapted_utterances = apply_fmllr(utterances, paths, GMMS, utterances)
    np.testing.assert_allclose(adapted_utterances.frames[1], utterances.frames[1], atol=1e-4)


def test_mllr_recovers_the_speech_means_and_keeps_the_silence_means():
    speaker_means = GMMS.means @ DISTORTION_MATRIX + DISTORTION_BIAS
    adapted_means = apply_mllr(GMMS, speaker_means[SENONES, 0] + NOISE, SENONES).means
    np.testing.assert_allclose(adapted_means, np.r_[GMMS.means[:3], speaker_means[3:]], atol=0.08)


def test_mllt_decorrelates_the_residuals():
    def compute_max_correlation(residuals):
        return np.abs(np.corrcoef(residuals.T) - np.eye(3)).max()

    distorted_gmms = GMMS.replace(
        means=GMMS.means @ DISTORTION_MATRIX, covariances=GMMS.covariances @ DISTORTION_MATRIX**2
    )
    mllt_matrix = estimate_mllt(distorted_gmms, FRAMES @ DISTORTION_MATRIX, SENONES)
    assert compute_max_correlation(NOISE @ DISTORTION_MATRIX) > 0.15
    assert compute_max_correlation(NOISE @ DISTORTION_MATRIX @ mllt_matrix.T) < 0.03


@pytest.mark.parametrize("formant_scale", [0.9, 1.1])
def test_vtln_warp_inverts_a_scaling_of_the_formants(formant_scale):
    front_end = FrontEnd(rate=16_000, deltas=0, gate=None, normalise=False)

    def compute_vowel_cepstrum(scale):
        frequencies = np.fft.rfftfreq(32_000, 1 / 16_000)
        envelope = sum(np.exp(-(((frequencies / scale - formant) / 300) ** 2)) for formant in (700, 1800, 3200)) + 0.05
        noise_spectrum = np.fft.rfft(np.random.default_rng(0).normal(size=32_000))
        return front_end(0.1 * np.fft.irfft(noise_spectrum * envelope), 16_000).mean(0)

    cepstrum = compute_vowel_cepstrum(formant_scale)
    reference_cepstrum = compute_vowel_cepstrum(1)
    warp_factors = np.linspace(0.8, 1.2, 21)
    distances = [
        np.square(cepstrum @ front_end.warping(factor) - reference_cepstrum)[1:].sum() for factor in warp_factors
    ]
    assert warp_factors[np.argmin(distances)] == pytest.approx(formant_scale, abs=0.025)
    np.testing.assert_allclose(front_end.warping(1), np.eye(13), atol=1e-9)
