"""Compares the PyTorch layer with pytorch-crf and with enumeration. Most tests share one compiled shape."""

import copy
import itertools
import pickle
import runpy
import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from dscrf_jax import InputError, metrics
from dscrf_jax.errors import DscrfError

torch = pytest.importorskip("torch")
torchcrf = pytest.importorskip("torchcrf")
CRF = pytest.importorskip("dscrf_jax.torch", exc_type=ModuleNotFoundError).CRF

TAG_COUNT = 3
BIO_TRANSITIONS = metrics.scheme_moves(["O", "B-X", "I-X"], "BIO")


def create_layers(batch_first=True, **options):
    """Returns our layer, and pytorch-crf's in float64 with the same parameters."""
    torch.manual_seed(0)
    peer = torchcrf.CRF(TAG_COUNT, batch_first)
    for parameter in peer.parameters():
        torch.nn.init.normal_(parameter)
    layer = CRF(TAG_COUNT, batch_first, **options)
    layer.load_state_dict(peer.state_dict())
    return layer, peer.double()


def create_batch(batch_size=5, length=7):
    """Returns batch-first emissions, tags and a mask. The first sequence has the full length."""
    generator = torch.Generator().manual_seed(1)
    lengths = torch.randint(1, length + 1, (batch_size,), generator=generator)
    lengths[0] = length
    emissions = torch.randn(batch_size, length, TAG_COUNT, generator=generator)
    tags = torch.randint(TAG_COUNT, (batch_size, length), generator=generator)
    return emissions, tags, torch.arange(length) < lengths[:, None]


def differentiate(layer, emissions, tags, mask, reduction="sum"):
    """Returns the log-likelihood, and the gradients of its sum with weights of both signs."""
    emissions = emissions.detach().requires_grad_()
    log_likelihood = layer(emissions, tags, mask, reduction)
    weights = torch.linspace(-2, 1, log_likelihood.numel()).view(log_likelihood.shape)
    return log_likelihood.detach(), *torch.autograd.grad(log_likelihood, [emissions, *layer.parameters()], weights)


def assert_all_close(tensors, expected_tensors, tolerance=2e-5):
    for tensor, expected in zip(tensors, expected_tensors, strict=True):
        torch.testing.assert_close(tensor, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


def enumerate_paths(layer, emissions):
    """Returns all allowed tag sequences of one sequence, and their log probabilities, by PyTorch in float64."""
    allowed = np.ones((TAG_COUNT + 1,) * 2, bool) if layer.allowed is None else BIO_TRANSITIONS
    all_paths = itertools.product(range(TAG_COUNT), repeat=len(emissions))
    paths = torch.tensor([path for path in all_paths if allowed[[-1, *path], [*path, -1]].all()])
    scores = emissions.double()[torch.arange(len(emissions)), paths].sum(1)
    scores = scores + layer.start_transitions[paths[:, 0]] + layer.end_transitions[paths[:, -1]]
    return paths, (scores + layer.transitions.double()[paths[:, :-1], paths[:, 1:]].sum(1)).log_softmax(0)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "token_mean"])
def test_log_likelihood_and_gradients_match_pytorch_crf(reduction, batch_first):
    layer, peer = create_layers(batch_first)
    batch = [tensor if batch_first else tensor.transpose(0, 1) for tensor in create_batch()]  # Not contiguous.
    assert_all_close(differentiate(layer, *batch, reduction), differentiate(peer, *batch, reduction))


def test_batch_of_several_blocks_matches_pytorch_crf():
    layer, peer = create_layers()
    batch = create_batch(batch_size=70, length=80)
    assert batch[2].sum() > 16 * 128
    assert_all_close(differentiate(layer, *batch), differentiate(peer, *batch), 1e-4)


@pytest.mark.parametrize("batch_first", [False, True])
def test_decode_matches_pytorch_crf(batch_first):
    layer, peer = create_layers(batch_first)
    emissions, _, mask = (tensor if batch_first else tensor.transpose(0, 1) for tensor in create_batch())
    assert layer.decode(emissions, mask.byte()) == peer.decode(emissions, mask)
    assert layer.decode(emissions) == peer.decode(emissions, torch.ones_like(mask))


def test_initial_state_dict_and_repr_match_pytorch_crf():
    torch.manual_seed(3)
    layer = CRF(TAG_COUNT, allowed=BIO_TRANSITIONS)
    torch.manual_seed(3)
    peer = torchcrf.CRF(TAG_COUNT)
    assert list(layer.state_dict()) == list(peer.state_dict())
    assert_all_close(layer.parameters(), peer.parameters(), 0)
    assert repr(layer) == repr(peer)


@pytest.mark.parametrize(
    "call_layer",
    [
        lambda layer, *_: type(layer)(0),
        lambda layer, emissions, tags, _: layer(emissions[0], tags),
        lambda layer, emissions, tags, _: layer(emissions[..., 1:], tags),
        lambda layer, emissions, tags, _: layer(emissions, tags.T),
        lambda layer, emissions, _, mask: layer.decode(emissions, mask.T),
        lambda layer, emissions, tags, mask: layer(emissions, tags, mask, "max"),
        lambda layer, emissions, tags, mask: layer(emissions, tags, mask & (torch.arange(5) != 1)[:, None]),
    ],
)
def test_errors_contain_the_message_of_pytorch_crf(call_layer):
    layer, peer = create_layers()
    with pytest.raises(ValueError) as peer_error:
        call_layer(peer, *create_batch())
    with pytest.raises(InputError) as error:
        call_layer(layer, *create_batch())
    assert str(peer_error.value) in str(error.value)


def test_invalid_tags_scores_and_constraints_are_rejected():
    layer, _ = create_layers()
    emissions, tags, mask = create_batch()
    for invalid_tag in (-1, TAG_COUNT, 2**32):
        tags[0, 2] = invalid_tag
        with pytest.raises(InputError, match=f"sequence 0, position 2: a tag must be .* got {invalid_tag}"):
            layer(emissions, tags, mask)
    with pytest.raises(InputError, match="tags must be integers"):
        layer(emissions, tags.float(), mask)
    with pytest.raises(InputError, match="emissions must not be empty"):
        layer.decode(emissions[:0])
    emissions[3, 0, 0] = torch.nan
    with pytest.raises(InputError, match="sequence 3: a score is NaN"):
        layer.decode(emissions, mask)
    with pytest.raises(InputError, match=r"allowed must have shape \(3, 3\)"):
        CRF(2, allowed=BIO_TRANSITIONS)


@pytest.mark.parametrize("reduction", ["none", "token_mean"])
def test_mask_holes_and_ignored_tags_equal_deleted_positions(reduction):
    layer, peer = create_layers()
    emissions, tags, mask = create_batch()
    sparse_mask = torch.zeros(5, 14, dtype=torch.bool)
    sparse_mask[:, 1::2] = mask
    sparse_emissions = torch.full((5, 14, TAG_COUNT), torch.nan).index_put((sparse_mask,), emissions[mask])
    sparse_tags = torch.full((5, 14), -100).index_put((sparse_mask,), tags[mask])
    expected, expected_emission_gradient, *expected_gradients = differentiate(peer, emissions, tags, mask, reduction)
    for arguments in [(sparse_tags, None), (sparse_tags.abs(), sparse_mask.long())]:
        value, emission_gradient, *gradients = differentiate(layer, sparse_emissions, *arguments, reduction)
        assert_all_close(
            [value, emission_gradient[:, 1::2], *gradients], [expected, expected_emission_gradient, *expected_gradients]
        )
        assert not emission_gradient[:, ::2].any()
    assert layer.decode(sparse_emissions, sparse_mask) == peer.decode(emissions, mask)


@pytest.mark.parametrize("reduction", ["none", "token_mean"])
def test_batch_with_only_ignored_tags_has_zero_loss_and_gradients(reduction):
    emissions, tags, mask = create_batch()
    results = differentiate(create_layers()[0], emissions, torch.full_like(tags, -100), mask, reduction)
    assert not any(tensor.any() for tensor in results)


def test_constrained_layer_matches_enumeration():
    layer, _ = create_layers(batch_first=False, allowed=BIO_TRANSITIONS)
    emissions = (create_batch()[0][:, :1] + torch.tensor([0, 0, 2])).requires_grad_()
    mask = torch.tensor([[False], [True], [True], [False], [True]])
    paths, log_probabilities = enumerate_paths(layer, emissions[mask])
    assert layer.decode(emissions, mask) == [paths[log_probabilities.argmax()].tolist()]

    tags = torch.zeros(5, 1, dtype=torch.long).index_put((mask,), paths[-1])
    marginals = layer.marginals(emissions, mask)
    expected_marginals = torch.tensordot(log_probabilities.exp(), torch.eye(TAG_COUNT).double()[paths], 1)
    assert_all_close([marginals[mask]], [expected_marginals])
    assert not marginals[~mask].any()

    inputs = [emissions, *layer.parameters()]
    objective = layer(emissions, tags, mask) + marginals.square().sum()
    expected = log_probabilities[-1] + expected_marginals.square().sum()
    assert_all_close(
        [objective, *torch.autograd.grad(objective, inputs)], [expected, *torch.autograd.grad(expected, inputs)]
    )


def test_forbidden_sequence_leaves_the_gradients_of_the_others():
    layer, _ = create_layers(allowed=BIO_TRANSITIONS)
    emissions, tags, mask = create_batch()
    tags = tags.clamp(max=1)
    tags[0, 0] = 2
    total, emission_gradient, *gradients = differentiate(layer, emissions, tags, mask)
    _, *expected_gradients = differentiate(layer, emissions[1:], tags[1:], mask[1:])
    assert total == -torch.inf
    assert not emission_gradient[0].any()
    assert_all_close([emission_gradient[1:], *gradients], expected_gradients)


def test_scores_that_underflow_as_probabilities_match_pytorch_crf():
    layer, peer = create_layers()
    with torch.no_grad():
        for parameter in (layer.transitions, peer.transitions):
            parameter *= 128
    emissions, tags, mask = create_batch()
    batch = (128 * emissions, tags, mask)
    assert_all_close(differentiate(layer, *batch), differentiate(peer, *batch), 1e-3)


def test_float64_is_exact_and_leaves_the_jax_configuration():
    layer, peer = create_layers()
    emissions, tags, mask = create_batch()
    batch = (emissions.double(), tags, mask)
    assert_all_close(differentiate(layer.double(), *batch), differentiate(peer, *batch), 1e-12)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_under_autocast_is_computed_in_float32(dtype):
    layer, peer = create_layers()
    emissions, tags, mask = create_batch()
    with torch.autocast("cpu", dtype):
        emissions = emissions @ torch.eye(TAG_COUNT)
        total, emission_gradient, *gradients = differentiate(layer, emissions, tags, mask)
    expected_total, expected_emission_gradient, *expected_gradients = differentiate(
        peer, emissions.double(), tags, mask
    )
    assert (total.dtype, emission_gradient.dtype) == (torch.float32, dtype)
    assert_all_close([total, *gradients], [expected_total, *expected_gradients])
    assert_all_close([emission_gradient], [expected_emission_gradient], 1e-2)


def test_second_derivatives_match_pytorch_crf():
    emissions, tags, mask = create_batch()
    emissions.requires_grad_()

    def differentiate_gradient_norm(layer):
        [gradient] = torch.autograd.grad(layer(emissions, tags, mask), emissions, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), [emissions, *layer.parameters()])

    assert_all_close(*map(differentiate_gradient_norm, create_layers()))


@pytest.mark.parametrize("disable_gradients", [torch.no_grad, torch.inference_mode])
def test_evaluation_without_gradients_matches_pytorch_crf(disable_gradients):
    layer, peer = create_layers()
    with disable_gradients():
        emissions, tags, mask = create_batch()
        assert_allclose(layer(emissions, tags, mask), peer(emissions, tags, mask), rtol=1e-5)
        assert layer.decode(emissions, mask) == peer.decode(emissions, mask)


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_result_can_be_modified_in_place_and_differentiated_twice(reduction):
    layer, _ = create_layers()
    log_likelihood = layer(*create_batch(), reduction)
    [gradient] = torch.autograd.grad(log_likelihood.sum(), layer.transitions, retain_graph=True)
    log_likelihood *= -1
    assert_all_close(torch.autograd.grad(log_likelihood.sum(), layer.transitions), [-gradient])


@pytest.mark.parametrize("copy_layer", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copy_keeps_the_parameters_and_constraints(copy_layer):
    layer, _ = create_layers(allowed=BIO_TRANSITIONS)
    emissions, _, mask = create_batch()
    assert torch.equal(copy_layer(layer).marginals(emissions, mask), layer.marginals(emissions, mask))


def test_layer_runs_outside_the_graph_of_torch_compile():
    def reject_graph(graph, _example_inputs):
        raise AssertionError(graph)

    layer, peer = create_layers()
    compiled_layer = torch.compile(layer, backend=reject_graph)
    assert_all_close(differentiate(compiled_layer, *create_batch()), differentiate(peer, *create_batch()))


def test_random_batch_sizes_and_lengths_compile_nothing_new(caplog):
    layer, _ = create_layers()
    differentiate(layer, *create_batch())
    with jax.log_compiles():
        for batch_size, length in [(1, 1), (3, 128), (32, 17), (33, 100), (64, 65)]:
            differentiate(layer, *create_batch(batch_size, length))
        assert not caplog.records
        jax.jit(lambda value: value)(0)
        assert caplog.records


@pytest.mark.parametrize(
    ("tag_count", "expected_shape"), [(32, (16, 128)), (33, (8, 128)), (129, (1, 64)), (182, (1, 32))]
)
def test_minimum_shape_shrinks_with_the_tag_count(monkeypatch, tag_count, expected_shape):
    shapes = []

    def record_shape(kernel, positions, _inputs):
        shapes.append(positions.mask.shape)
        return (torch.zeros(() if kernel.name == "total" else len(positions.mask)),)

    monkeypatch.setattr("dscrf_jax.torch._autograd._run_kernel", record_shape)
    for reduction in ("sum", "none"):
        with torch.no_grad():
            CRF(tag_count)(torch.zeros(5, 1, tag_count), torch.zeros(5, 1, dtype=torch.long), reduction=reduction)
    assert shapes == [expected_shape] * 2


def test_missing_pytorch_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(DscrfError, match="the 'torch' extra"):
        runpy.run_path(sys.modules["dscrf_jax.torch"].__file__)


def test_package_import_does_not_import_torch():
    python_code = "import sys, dscrf_jax.cli.main; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", python_code], check=True)


def test_decoding_a_long_row_with_strong_self_transitions_equals_the_peer():
    layer, peer = create_layers()
    layer.transitions.data = 8 * torch.eye(TAG_COUNT)
    peer.transitions.data = layer.transitions.data.double()
    emissions = 0.3 * torch.randn(1, 2048, TAG_COUNT)
    assert layer.decode(emissions) == peer.decode(emissions.double())
