import itertools

import numpy as np
import pytest
from hmmlearn.hmm import GMMHMM, CategoricalHMM, GaussianHMM

from dscrf_jax import InputError
from dscrf_jax.generative import Form, count_hmm, fit_hmm, flat_start
from dscrf_jax.optim import Rounds


def create_hmmlearn_model(hmm, emission_kind, iteration_count=1):
    training_options = {"n_iter": iteration_count, "tol": -np.inf, "init_params": ""}
    emissions = hmm.emissions
    if emission_kind == "discrete":
        hmmlearn_model = CategoricalHMM(3, **training_options)
        hmmlearn_model.emissionprob_ = np.exp(emissions.log_probabilities)
    elif emissions.means.shape[1] == 1:
        hmmlearn_model = GaussianHMM(3, covariance_type=emission_kind[:4], covars_prior=0, **training_options)
        hmmlearn_model.means_, hmmlearn_model.covars_ = emissions.means[:, 0], emissions.covariances[:, 0]
    else:
        hmmlearn_model = GMMHMM(3, 2, covariance_type=emission_kind[:4], **training_options)
        hmmlearn_model.weights_, hmmlearn_model.means_, hmmlearn_model.covars_ = (
            np.exp(emissions.log_weights),
            emissions.means,
            emissions.covariances,
        )
    hmmlearn_model.startprob_, hmmlearn_model.transmat_ = np.exp(hmm.start), np.exp(hmm.transitions)
    return hmmlearn_model


def reshape_to_matrix(sequence):
    return sequence.reshape(len(sequence), -1)


@pytest.mark.parametrize("emission_kind", ["discrete", "diagonal", "full"])
def test_hmm_likelihoods_and_paths_match_hmmlearn(float64, random_hmm, emission_kind):
    hmm, sequences = random_hmm(np.random.default_rng(0), emission_kind, end=False)
    hmmlearn_model = create_hmmlearn_model(hmm, emission_kind)
    np.testing.assert_allclose(
        hmm.log_likelihood(sequences),
        [hmmlearn_model.score(reshape_to_matrix(sequence)) for sequence in sequences],
        rtol=1e-10,
    )
    assert [path.tolist() for path in hmm.decode(sequences)] == [
        hmmlearn_model.predict(reshape_to_matrix(sequence)).tolist() for sequence in sequences
    ]


@pytest.mark.parametrize("emission_kind", ["discrete", "full"])
def test_fit_hmm_steps_match_hmmlearn(float64, random_hmm, emission_kind):
    hmm, sequences = random_hmm(np.random.default_rng(3), emission_kind, components=1, end=False)
    hmmlearn_model = create_hmmlearn_model(hmm, emission_kind, 2).fit(
        reshape_to_matrix(np.concatenate(sequences)), list(map(len, sequences))
    )
    trained_hmm, em_result = fit_hmm(hmm, sequences, form=Form("full", 1e-9), rounds=Rounds(2, 0))
    np.testing.assert_allclose(np.exp(trained_hmm.transitions), hmmlearn_model.transmat_, atol=1e-8)
    assert -em_result.objective == pytest.approx(
        sum(hmmlearn_model.score(reshape_to_matrix(sequence)) for sequence in sequences)
    )


@pytest.mark.parametrize("method", ["baum_welch", "viterbi"])
def test_fit_hmm_is_monotonic_and_matches_enumeration(float64, method):
    rng = np.random.default_rng(1)
    sequences = [np.sort(rng.normal(size=(length, 2)), 0) for length in rng.integers(3, 7, 12)]
    hmm, em_result = fit_hmm(flat_start(sequences, 3, components=2), sequences, method=method, rounds=Rounds(8, 0))
    objectives = [history_row["objective"] for history_row in em_result.history]
    assert np.diff(objectives).max() < 1e-9
    assert objectives[-1] < objectives[0] - 1
    assert (np.tril(np.exp(hmm.transitions), -1) == 0).all()
    np.testing.assert_allclose(np.exp(hmm.transitions).sum(1) + np.exp(hmm.end), 1)

    total_log_likelihood, emission_scores = 0, np.asarray(hmm.emissions.scores(np.concatenate(sequences)))
    for scores in np.split(emission_scores, np.cumsum(list(map(len, sequences)))[:-1]):
        paths = np.array(list(itertools.product(range(3), repeat=len(scores))))
        path_scores = (
            hmm.start[paths[:, 0]] + hmm.transitions[paths[:, :-1], paths[:, 1:]].sum(1) + hmm.end[paths[:, -1]]
        )
        path_scores += scores[np.arange(len(scores)), paths].sum(1)
        total_log_likelihood += np.logaddexp.reduce(path_scores) if method == "baum_welch" else path_scores.max()
    assert em_result.objective == pytest.approx(-total_log_likelihood)
    with pytest.raises(InputError, match="sequence 12: a sequence of length 2 has no path"):
        fit_hmm(hmm, [*sequences, sequences[0][:2]], method=method)


def test_count_hmm_gives_relative_frequencies():
    hmm = count_hmm([[0, 1, 1], [], [2]], [[0, 1, 1], [], [0]], smoothing=0)
    np.testing.assert_allclose(np.exp(np.c_[hmm.transitions, hmm.end]), [[0, 0.5, 0.5], [0, 0.5, 0.5]])
    np.testing.assert_allclose(np.exp(hmm.emissions.log_probabilities), [[0.5, 0, 0.5], [0, 1, 0]])
    np.testing.assert_allclose(np.exp(hmm.log_likelihood([[], [2]])), [0, 0.25], rtol=1e-6)
    with pytest.raises(InputError, match="sequence 0, position 1: a symbol must be from 0 to 2, got 3"):
        hmm.decode([[0, 3]])
