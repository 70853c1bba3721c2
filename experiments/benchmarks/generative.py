"""EM beside hmmlearn and scikit-learn on spoken digits: the same start, data and iterations, with compilation."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from hmmlearn.hmm import GMMHMM
from sklearn.mixture import GaussianMixture

from dscrf_jax import FrontEnd, generative
from dscrf_jax.io import datasets
from dscrf_jax.optim import Rounds
from experiments import _common
from experiments.benchmarks._cold_start import force_recompilation

STATE_COUNT = 6
COMPONENT_COUNT = 4
BAUM_WELCH_ITERATIONS = 10
EM_ITERATIONS = 50


def time_cold_call[T](function: Callable[[], T]) -> tuple[float, T]:
    force_recompilation()
    return_value, seconds = _common.time_call(function)
    return seconds, return_value


def print_comparison(job_name: str, seconds: float, peer_seconds: float, log_likelihoods: tuple[float, float]) -> None:
    _common.print_row(
        job_name, seconds, peer_seconds, f"{peer_seconds / seconds:.1f}x", "{:.3f}; {:.3f}".format(*log_likelihoods)
    )


def fit_peer_hmm(initial_hmm: generative.HMM, clips: list[np.ndarray]) -> GMMHMM:
    assert isinstance(initial_hmm.emissions, generative.Mixtures)
    peer_hmm = GMMHMM(
        STATE_COUNT, COMPONENT_COUNT, n_iter=BAUM_WELCH_ITERATIONS, tol=-np.inf, init_params="", params="tmcw"
    )
    peer_hmm.startprob_, peer_hmm.transmat_, peer_hmm.weights_ = map(
        np.exp, (initial_hmm.start, initial_hmm.transitions, initial_hmm.emissions.log_weights)
    )
    peer_hmm.means_, peer_hmm.covars_ = initial_hmm.emissions.means.copy(), initial_hmm.emissions.covariances.copy()
    peer_hmm._init = lambda *_: (
        peer_hmm._init_covar_priors() or peer_hmm._fix_priors_shape()
    )  # Skips the k-means initialisation.
    peer_hmm.n_features = clips[0].shape[1]
    return peer_hmm.fit(np.concatenate(clips), list(map(len, clips)))


def compare_baum_welch(clips_by_word: list[list[np.ndarray]]) -> None:
    initial_hmms = []
    for clips in clips_by_word:  # hmmlearn has no end symbol.
        hmm = generative.flat_start(clips, STATE_COUNT, components=COMPONENT_COUNT)
        transitions = hmm.transitions - np.logaddexp.reduce(hmm.transitions, 1, keepdims=True)
        initial_hmms.append(generative.HMM(hmm.start, transitions, hmm.emissions))
    hmms_and_clips = list(zip(initial_hmms, clips_by_word, strict=True))
    em_schedule = Rounds(BAUM_WELCH_ITERATIONS, 0)
    seconds, fit_results = time_cold_call(
        lambda: [generative.fit_hmm(*hmm_and_clips, rounds=em_schedule)[1] for hmm_and_clips in hmms_and_clips]
    )
    peer_seconds, peer_hmms = time_cold_call(lambda: [fit_peer_hmm(*hmm_and_clips) for hmm_and_clips in hmms_and_clips])
    frame_count = sum(len(clip) for clips in clips_by_word for clip in clips)
    peer_log_likelihoods = [
        peer_hmm.score(np.concatenate(clips), list(map(len, clips)))
        for peer_hmm, clips in zip(peer_hmms, clips_by_word, strict=True)
    ]
    log_likelihoods = (
        -sum(result.objective for result in fit_results) / frame_count,
        sum(peer_log_likelihoods) / frame_count,
    )
    print_comparison(
        f"Baum-Welch, 10 words of {STATE_COUNT} states x {COMPONENT_COUNT} Gaussians",
        seconds,
        peer_seconds,
        log_likelihoods,
    )


def compare_mixture_em(frames: np.ndarray, covariance_type: Any, component_count: int) -> None:
    covariance_form = generative.Form(covariance_type)
    initial_mixtures, _ = generative.fit_mixtures(
        frames[::20], components=component_count, form=covariance_form, rounds=Rounds(2)
    )
    peer_mixture = GaussianMixture(
        component_count,
        covariance_type=covariance_type[:4],
        max_iter=EM_ITERATIONS,
        tol=0,
        init_params="random_from_data",
    )
    precisions = (
        np.linalg.inv(initial_mixtures.covariances[0]) if covariance_form.full else 1 / initial_mixtures.covariances[0]
    )
    peer_mixture.set_params(
        weights_init=np.exp(initial_mixtures.log_weights[0]),
        means_init=initial_mixtures.means[0],
        precisions_init=precisions,
    )
    seconds, (_, fit_result) = time_cold_call(
        lambda: generative.fit_mixtures(
            frames, start=initial_mixtures, form=covariance_form, rounds=Rounds(EM_ITERATIONS, 0)
        )
    )
    peer_seconds, _ = time_cold_call(lambda: peer_mixture.fit(frames))
    print_comparison(
        f"EM, {component_count} {covariance_type} Gaussians",
        seconds,
        peer_seconds,
        (-fit_result.objective / len(frames), peer_mixture.score(frames)),
    )


def main() -> None:
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", ".*did not converge")
    front_end = FrontEnd(gate=None)
    corpus = sum(datasets.load("fsdd").values(), datasets.Split([], []))
    clips = [front_end(*clip) for clip in corpus.X]
    _common.print_header("job", "seconds", "peer's seconds", "ratio", "log-likelihood per frame: ours; the peer's")
    for covariance_type, component_count in (("diagonal", 16), ("diagonal", 64), ("full", 8)):
        compare_mixture_em(np.concatenate(clips), covariance_type, component_count)
    compare_baum_welch(
        [[clip for clip, y in zip(clips, corpus.y, strict=True) if y == word] for word in sorted(set(corpus.y))]
    )


if __name__ == "__main__":
    _common.run_main(main)
