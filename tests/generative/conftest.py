import numpy as np
import pytest

from dscrf_jax.generative import HMM, Discrete, Mixtures


def sample_log_probabilities(rng, *shape):
    return np.log(rng.dirichlet(np.ones(shape[-1]), shape[:-1]))


@pytest.fixture
def random_mixtures():
    def create_mixtures(rng, classes=3, components=2, dim=3, full=False):
        covariance_roots = rng.normal(size=(classes, components, dim, dim))
        covariances = covariance_roots @ covariance_roots.swapaxes(-1, -2) + 0.3 * np.eye(dim)
        means = 2 * rng.normal(size=(classes, components, dim))
        return Mixtures(
            sample_log_probabilities(rng, classes, components),
            means,
            covariances if full else covariances.diagonal(0, 2, 3),
        )

    return create_mixtures


@pytest.fixture
def random_hmm(random_mixtures):
    """Creates a model with three states, and ragged sequences for it."""

    def create_hmm_and_sequences(rng, emission_kind, components=2, end=True):
        outgoing_log_probs, lengths = sample_log_probabilities(rng, 3, 3 + end), [1, 4, 2, 9, 5, 30, 17]
        if emission_kind == "discrete":
            emissions, sequences = (
                Discrete(sample_log_probabilities(rng, 3, 5)),
                [rng.integers(5, size=length) for length in lengths],
            )
        else:
            emissions = random_mixtures(rng, components=components, full=emission_kind == "full")
            sequences = [2 * rng.normal(size=(length, 3)) for length in lengths]
        return HMM(
            sample_log_probabilities(rng, 3),
            outgoing_log_probs[:, :3],
            emissions,
            outgoing_log_probs[:, 3] if end else None,
        ), sequences

    return create_hmm_and_sequences
