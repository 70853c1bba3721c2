"""Compares `chain` and `nn.CRFHead` with pytorch-crf on one batch of padded sequences."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from dscrf_jax import chain
from dscrf_jax.nn import CRFHead

torch = pytest.importorskip("torch")
torchcrf = pytest.importorskip("torchcrf")

# The batch is large enough for `total_log_likelihood` to use its summed gradient.
ROW_COUNT = 64
ROW_LENGTH = 30
LABEL_COUNT = 9
PYTORCH_PARAMETER_NAMES = {"transitions": "transitions", "start": "start_transitions", "end": "end_transitions"}
REDUCTIONS = ("none", "sum", "mean", "token_mean")


class LabeledBatch(NamedTuple):
    emissions: np.ndarray
    labels: np.ndarray
    mask: np.ndarray


class PytorchCrfResults(NamedTuple):
    log_likelihoods: dict  # By reduction.
    emission_gradient: np.ndarray
    parameter_gradients: dict
    best_paths: list


@pytest.fixture(scope="module")
def parameters():
    rng = np.random.default_rng(0)
    shapes = {"transitions": (LABEL_COUNT, LABEL_COUNT), "start": (LABEL_COUNT,), "end": (LABEL_COUNT,)}
    return {parameter_name: rng.normal(size=shape).astype(np.float32) for parameter_name, shape in shapes.items()}


@pytest.fixture(scope="module")
def batch():
    rng = np.random.default_rng(1)
    emissions = rng.normal(size=(ROW_COUNT, ROW_LENGTH, LABEL_COUNT)).astype(np.float32)
    lengths = rng.integers(1, ROW_LENGTH + 1, ROW_COUNT)
    lengths[:2] = (1, ROW_LENGTH)
    return LabeledBatch(
        emissions, rng.integers(LABEL_COUNT, size=(ROW_COUNT, ROW_LENGTH)), np.arange(ROW_LENGTH) < lengths[:, None]
    )


@pytest.fixture(scope="module")
def batch_with_holes(batch):
    """The same sequences with their padding at random positions, which pytorch-crf does not support."""
    mask = np.random.default_rng(2).permuted(batch.mask, axis=1)
    emissions = np.full_like(batch.emissions, np.nan)
    emissions[mask] = batch.emissions[batch.mask]
    labels = np.full_like(batch.labels, -100)
    labels[mask] = batch.labels[batch.mask]
    return LabeledBatch(emissions, labels, mask)


@pytest.fixture(params=["batch", "batch_with_holes"])
def any_batch(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def peer_results(parameters, batch):
    """Runs pytorch-crf in float64."""
    pytorch_crf = torchcrf.CRF(LABEL_COUNT, batch_first=True).double()
    pytorch_crf.load_state_dict(
        {PYTORCH_PARAMETER_NAMES[parameter_name]: torch.tensor(array) for parameter_name, array in parameters.items()}
    )
    emissions = torch.tensor(batch.emissions, dtype=torch.float64, requires_grad=True)
    labels = torch.tensor(batch.labels)
    mask = torch.tensor(batch.mask)
    log_likelihoods = {reduction: pytorch_crf(emissions, labels, mask, reduction) for reduction in REDUCTIONS}
    log_likelihoods["sum"].backward()
    return PytorchCrfResults(
        log_likelihoods={reduction: value.detach().numpy() for reduction, value in log_likelihoods.items()},
        emission_gradient=emissions.grad.numpy(),
        parameter_gradients={
            parameter_name: getattr(pytorch_crf, PYTORCH_PARAMETER_NAMES[parameter_name]).grad.numpy()
            for parameter_name in parameters
        },
        best_paths=pytorch_crf.decode(emissions, mask),
    )


@pytest.fixture(scope="module")
def head(parameters):
    head = CRFHead(LABEL_COUNT)
    for parameter_name, array in parameters.items():
        getattr(head, parameter_name)[...] = jnp.asarray(array)
    return head


@jax.jit
def differentiate_log_likelihood(parameters, batch):
    """Returns the gradients of the sum for the parameters and the emissions, and the log-likelihood of each row."""

    def sum_log_likelihoods(parameters, emissions):
        log_likelihoods = chain.log_likelihood(emissions, labels=batch.labels, mask=batch.mask, **parameters)
        return log_likelihoods.sum(), log_likelihoods

    return jax.grad(sum_log_likelihoods, argnums=(0, 1), has_aux=True)(parameters, batch.emissions)


def remove_masked_labels(paths):
    return [path[path >= 0].tolist() for path in np.asarray(paths)]


def test_log_likelihood_matches_pytorch_crf(parameters, any_batch, peer_results):
    _, log_likelihoods = differentiate_log_likelihood(parameters, any_batch)
    assert_allclose(log_likelihoods, peer_results.log_likelihoods["none"], rtol=1e-5)


def test_log_likelihood_gradients_match_pytorch_crf(parameters, batch, any_batch, peer_results):
    (parameter_gradients, emission_gradient), _ = jax.device_get(differentiate_log_likelihood(parameters, any_batch))
    assert_allclose(emission_gradient[any_batch.mask], peer_results.emission_gradient[batch.mask], atol=1e-5)
    assert not emission_gradient[~any_batch.mask].any()
    for parameter_name, expected in peer_results.parameter_gradients.items():
        assert_allclose(parameter_gradients[parameter_name], expected, rtol=1e-5, atol=2e-5)


def test_viterbi_matches_pytorch_crf(parameters, any_batch, peer_results):
    paths, _ = chain.viterbi(any_batch.emissions, mask=any_batch.mask, **parameters)
    assert remove_masked_labels(paths) == peer_results.best_paths


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_crf_head_loss_matches_pytorch_crf(head, batch, peer_results, reduction):
    loss = head.loss(batch.emissions, batch.labels, batch.mask, reduction)
    assert_allclose(loss, -peer_results.log_likelihoods[reduction], rtol=1e-5)


def test_crf_head_gradients_match_pytorch_crf(head, batch, peer_results):
    compute_gradients = nnx.jit(nnx.grad(CRFHead.loss, argnums=(0, 1)))
    parameter_gradients, emission_gradient = compute_gradients(head, batch.emissions, batch.labels, batch.mask)
    assert_allclose(emission_gradient, -peer_results.emission_gradient, atol=1e-5)
    for parameter_name, expected in peer_results.parameter_gradients.items():
        assert_allclose(parameter_gradients[parameter_name][...], -expected, rtol=1e-5, atol=2e-5)


def test_crf_head_decode_matches_pytorch_crf(head, batch, peer_results):
    assert remove_masked_labels(head.decode(batch.emissions, batch.mask)) == peer_results.best_paths
