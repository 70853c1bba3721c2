"""The AdaGrad epoch, the sampled Fisher matrix and the bucketed shapes of the L-BFGS layer fit."""

import dataclasses

import jax
import numpy as np
import pytest

from dscrf_jax import optim, training
from dscrf_jax.features import Overflow
from dscrf_jax.model import BatchOverflow, Constraints, Inputs, StackSpec
from dscrf_jax.serialization.checkpoint import Checkpoint
from dscrf_jax.training._layer_fit import fisher, objective, stochastic_start, trainer

SPEC = StackSpec(labels=5, attributes=60)
SUPPORT = training.Support("frequent")
TIGHT_LBFGS = optim.Lbfgs(delta=1e-7)


def create_data(seed, shape=(90, 10), label_count=5):
    """Returns weighted sequences with masked frames, whose overlapping attributes depend on the label."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(rng.integers(label_count, size=(shape[0], shape[1] // 2)), 2, 1)
    ids = (np.minimum(rng.zipf(1.5, (*shape, 3)), 40) + 2 * labels[..., None]) % 50
    overflow_frames = np.arange(0, labels.size, 7)
    overflow = Overflow(overflow_frames, 50 + labels.ravel()[overflow_frames], np.full(len(overflow_frames), 3.0))
    inputs = Inputs(
        ids=ids,
        values=rng.uniform(0.5, 1.5, ids.shape),
        mask=rng.random(shape) < 0.95,
        weights=np.repeat(rng.uniform(0, 3, (shape[0], 1)), shape[1], 1),
        overflow=BatchOverflow.from_entries(overflow, shape),
    )
    return inputs, labels


def fit_layer(spec=SPEC, data=None, optimizer=TIGHT_LBFGS, **options):
    return training.layerwise(spec, *(data or create_data(0)), support=SUPPORT, optimizer=optimizer, **options)


def enable_acceleration(monkeypatch):
    monkeypatch.setattr(trainer, "_MIN_ACCELERATED_SCORES", 0)
    monkeypatch.setattr(fisher, "_SMALL_BLOCK_SIZE", 128)  # Less than the number of weights.


@pytest.mark.parametrize("penalties", [{"c2": 0.1}, {"c1": 0.3, "c2": 0.05}])
def test_accelerated_fit_reaches_the_same_minimum_in_fewer_iterations(monkeypatch, penalties):
    [expected_params], expected_result = fit_layer(**penalties)
    enable_acceleration(monkeypatch)
    [params], result = fit_layer(**penalties)
    assert result.status == "converged"
    assert result.objective == pytest.approx(expected_result.objective, rel=2e-5)
    np.testing.assert_allclose(params.sparse, expected_params.sparse, atol=0.1)
    assert result.iterations < 0.7 * expected_result.iterations


@pytest.mark.parametrize(
    ("value_factor", "weight_factor", "c2"),
    [(1000, 1, 1.0), (1e-3, 1, 0.1), (1, 1000, 1.0), (1, 1000, 100.0), (1, 1e-3, 1e-4)],
)
def test_accelerated_fit_is_no_worse_at_any_scale(monkeypatch, value_factor, weight_factor, c2):
    inputs, labels = create_data(0)
    values = inputs.values * np.where(inputs.ids % 3, value_factor, 1)
    data = (inputs.replace(values=values, weights=inputs.weights * weight_factor), labels)
    options = {"data": data, "c2": c2, "optimizer": optim.Lbfgs(max_iterations=30)}
    _, plain_result = fit_layer(**options)
    enable_acceleration(monkeypatch)
    _, result = fit_layer(**options)
    assert result.objective <= plain_result.objective * (1 + 1e-4)


@pytest.mark.parametrize("diagonal_value", [np.nan, 0.0], ids=["failed_search", "stall"])
def test_accelerated_fit_falls_back_from_a_bad_estimate(monkeypatch, diagonal_value):
    def create_bad_matrix(self, variables, iteration):
        matrix = optim.InitialMatrix.create_identity(variables, self.block_size)
        matrix.diagonal[5:] = diagonal_value
        return matrix

    _, expected_result = fit_layer()
    enable_acceleration(monkeypatch)
    monkeypatch.setattr(fisher.FisherEstimator, "estimate", create_bad_matrix)
    _, result = fit_layer()
    assert result.status == "converged"
    assert result.objective == pytest.approx(expected_result.objective, rel=2e-5)


def test_accelerated_fit_discards_a_start_that_is_worse_than_zeros(monkeypatch):
    enable_acceleration(monkeypatch)
    monkeypatch.setattr(stochastic_start, "_LEARNING_RATE", 5.0)
    inputs, _ = create_data(0)
    _, result = fit_layer(c2=100.0)
    assert result.history[0]["objective"] < inputs.weights[inputs.mask].sum() * np.log(SPEC.labels)


def test_fisher_factor_is_sampled_down_to_its_size_limit(monkeypatch):
    entry_counts = []
    original_invert = fisher._invert_approximately

    def record_entry_count(factor, *arguments):
        entry_counts.append(factor.nnz)
        return original_invert(factor, *arguments)

    enable_acceleration(monkeypatch)
    monkeypatch.setattr(fisher, "_invert_approximately", record_entry_count)
    _, expected_result = fit_layer()
    max_entry_count = min(entry_counts) // 3
    entry_counts.clear()
    monkeypatch.setattr(fisher, "_MAX_ENTRIES_PER_SLOT", 0)
    monkeypatch.setattr(fisher, "_MIN_ENTRY_LIMIT", max_entry_count)
    _, result = fit_layer()
    assert max(entry_counts) < 1.3 * max_entry_count
    assert result.objective == pytest.approx(expected_result.objective, rel=2e-5)


def test_accelerated_fit_resumes_to_the_same_weights(monkeypatch, tmp_path):
    enable_acceleration(monkeypatch)
    expected_params, expected_result = fit_layer()
    original_save = Checkpoint.save

    def save_and_interrupt_between_estimates(self, state, history):
        if len(history) == 3:
            original_save(self, state, history)
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "is_save_due", lambda self: True)
    monkeypatch.setattr(Checkpoint, "save", save_and_interrupt_between_estimates)
    with pytest.raises(KeyboardInterrupt):
        fit_layer(checkpoint=tmp_path)
    monkeypatch.delattr(trainer, "run_adagrad_epoch")
    params, result = fit_layer(checkpoint=tmp_path)
    assert result == expected_result
    jax.tree.map(np.testing.assert_array_equal, params, expected_params)


def test_accelerated_fit_keeps_a_warm_start(monkeypatch):
    start, expected_result = fit_layer()
    enable_acceleration(monkeypatch)
    _, result = fit_layer(start=start)
    assert result.history[0]["objective"] == pytest.approx(expected_result.objective, rel=1e-5)


def test_small_fits_on_other_data_have_the_same_argument_shapes(monkeypatch):
    class FitInterruptedError(Exception):
        pass

    signatures = []

    def record_signature(_mesh, _is_fallback_disabled, *arguments):
        signatures.append((jax.tree.structure(arguments), [np.shape(leaf) for leaf in jax.tree.leaves(arguments)]))
        raise FitInterruptedError

    monkeypatch.setattr(objective._accumulate_batch, "in_background", record_signature)
    for seed, (shape, label_count) in enumerate([((90, 10), 5), ((40, 18), 7)]):
        allowed = np.ones((label_count + 1, label_count + 1), bool)
        spec = dataclasses.replace(SPEC, labels=label_count, attributes=60 + seed, constraints=Constraints.of(allowed))
        with pytest.raises(FitInterruptedError):
            fit_layer(spec, create_data(seed, shape, label_count))
    assert signatures[0] == signatures[1]
