import numpy as np
import pytest
from sklearn.datasets import load_wine
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.mixture import GaussianMixture

from dscrf_jax import InputError
from dscrf_jax.generative import Form, Mixtures, _em, fit_mixtures, lda, split
from dscrf_jax.optim import Rounds


@pytest.mark.filterwarnings("ignore:.*did not converge")
@pytest.mark.parametrize(
    ("covariance", "sklearn_covariance_type"), [("diagonal", "diag"), ("full", "full"), ("pooled", "tied")]
)
def test_fit_mixtures_steps_match_scikit_learn(float64, random_mixtures, covariance, sklearn_covariance_type):
    rng, form = np.random.default_rng(0), Form(covariance, 1e-9)
    frames, initial_mixtures = 2 * rng.normal(size=(300, 3)) + 1, random_mixtures(rng, 1, 3, full=form.full)
    if covariance == "pooled":
        initial_mixtures = initial_mixtures.replace(covariances=np.repeat(initial_mixtures.covariances[:, :1], 3, 1))
    precisions = np.linalg.inv(initial_mixtures.covariances[0]) if form.full else 1 / initial_mixtures.covariances[0]
    sklearn_mixture = GaussianMixture(
        3, covariance_type=sklearn_covariance_type, max_iter=5, tol=0, reg_covar=0, means_init=initial_mixtures.means[0]
    )
    sklearn_mixture.set_params(weights_init=np.exp(initial_mixtures.log_weights[0]))
    sklearn_mixture.set_params(precisions_init=precisions[0] if covariance == "pooled" else precisions).fit(frames)
    mixtures, em_result = fit_mixtures(frames, start=initial_mixtures, form=form, rounds=Rounds(5, 0))
    np.testing.assert_allclose(mixtures.means[0], sklearn_mixture.means_, atol=1e-8)
    np.testing.assert_allclose(mixtures.scores(frames)[:, 0], sklearn_mixture.score_samples(frames), atol=1e-8)
    assert em_result.objective == pytest.approx(-sklearn_mixture.score_samples(frames).sum())


@pytest.mark.parametrize("covariance", ["diagonal", "full", "pooled_diagonal"])
def test_fit_mixtures_is_monotonic_with_floored_variances_and_empty_components(float64, covariance):
    rng = np.random.default_rng(1)
    frames = np.c_[rng.integers(3, size=90), rng.normal(size=90), np.full(90, 7.0)]
    labels = np.r_[np.zeros(88, int), 2, 3]  # Class 1 is empty, and two classes have a single frame.
    mixtures, em_result = fit_mixtures(frames, labels, components=4, form=Form(covariance, 0.05), rounds=Rounds(20, 0))
    for stage in em_result.stages:
        assert np.diff([row["objective"] for row in stage.history]).max() < 1e-9
    assert em_result.objective < em_result.stages[0].history[0]["objective"] - 1
    assert np.isfinite(mixtures.scores(frames)).all()
    assert (mixtures.variances[..., :2] >= 0.05 * frames.var(0)[:2] * (1 - 1e-9)).all()


def test_splitting_finds_clusters_far_from_the_origin_in_float32():
    rng = np.random.default_rng(2)
    centers = np.array([[0, 0], [8, 0], [0, 8], [8, 8]]) + 1e4
    frames = np.repeat(centers, 200, 0) + rng.normal(size=(800, 2))
    mixtures, _ = fit_mixtures(frames, components=4, rounds=Rounds(200, 1e-7, 1))
    assert np.linalg.norm(mixtures.means[0][:, None] - centers, axis=-1).min(0).max() < 0.3
    assert np.abs(mixtures.variances - 1).max() < 0.3


def test_growing_through_exact_sizes_equals_padding_to_the_final_size(float64, monkeypatch):
    rng = np.random.default_rng(2)
    frames, labels = rng.normal(size=(300, 3)), rng.integers(2, size=300)
    padded_mixtures, _ = fit_mixtures(frames, labels, components=np.array([3, 1]), rounds=Rounds(4, 0))
    monkeypatch.setattr(_em, "_MIN_MULTIPLICATIONS_FOR_EXACT_SIZES", 0)
    mixtures, _ = fit_mixtures(frames, labels, components=np.array([3, 1]), rounds=Rounds(4, 0))
    np.testing.assert_allclose(mixtures.log_weights, padded_mixtures.log_weights)
    np.testing.assert_allclose(mixtures.scores(frames), padded_mixtures.scores(frames))


def test_empty_component_keeps_its_mean_until_split_replaces_it():
    initial_mixtures = Mixtures(np.log([[0.5, 0.5]]), np.array([[[0.0], [1e3]]]), np.ones((1, 2, 1)))
    mixtures, _ = fit_mixtures(np.random.default_rng(0).normal(size=(50, 1)), start=initial_mixtures)
    assert mixtures.log_weights.tolist() == [[0, -np.inf]]
    assert mixtures.means[0, 1, 0] == pytest.approx(1e3)
    assert np.abs(split(mixtures, 2).means).max() < 2


def test_fit_mixtures_weights_equal_repeated_frames():
    frames, repeat_counts = np.random.default_rng(0).normal(size=(20, 2)), np.arange(20) % 3
    weighted_mixtures, repeated_mixtures = (
        fit_mixtures(frames, weights=repeat_counts)[0],
        fit_mixtures(np.repeat(frames, repeat_counts, 0))[0],
    )
    np.testing.assert_allclose(weighted_mixtures.covariances, repeated_mixtures.covariances, rtol=1e-5)


def test_fit_mixtures_locates_a_nan():
    frames = np.zeros((20, 2))
    frames[7, 1] = np.nan
    with pytest.raises(InputError, match="row 7: feature 1 is NaN"):
        fit_mixtures(frames)


def test_lda_matches_scikit_learn_on_spliced_frames():
    frames, labels = load_wine(return_X_y=True)
    frame_order = np.random.default_rng(0).permutation(len(frames))
    sequences, label_sequences = np.array_split(frames[frame_order], 9), np.array_split(labels[frame_order], 9)
    spliced_frames = np.concatenate(
        [
            np.c_[np.r_[sequence[:1], sequence[:-1]], sequence, np.r_[sequence[1:], sequence[-1:]]]
            for sequence in sequences
        ]
    )
    expected = LinearDiscriminantAnalysis().fit_transform(spliced_frames, labels[frame_order])
    actual = np.concatenate(list(map(lda(sequences, label_sequences, 2, window=1), sequences)))
    np.testing.assert_allclose(np.abs(actual), np.abs(expected), rtol=0.02, atol=0.01)


def test_fit_mixtures_imposes_its_form_on_the_start():
    frames, labels = np.random.default_rng(0).normal(size=(60, 1)) * np.repeat([1, 9], 30)[:, None], np.arange(60) // 30
    pooled_mixtures, _ = fit_mixtures(
        frames, labels, start=fit_mixtures(frames, labels)[0], form=Form("pooled_diagonal")
    )
    np.testing.assert_allclose(pooled_mixtures.covariances, frames.reshape(2, 30).var(1).mean(), rtol=1e-4)
