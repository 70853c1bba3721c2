"""Fine-tuning of a pooled stack on random crops."""

import jax
import numpy as np
import optax
import pytest
from scipy.special import log_softmax, softmax

from dscrf_jax import InputError, model, training
from dscrf_jax.features import Frames, fit_scaling
from dscrf_jax.model import LayerSpec, StackSpec
from dscrf_jax.training._finetune_pooled import _CropSampler
from dscrf_jax.training._reparameterization import fit_reparameterization

SPEC = StackSpec(labels=2, dense_dim=2, layers=(LayerSpec(states=4), LayerSpec(pooled=True)))
ADAM = optax.adam(0.05)
LABELS = np.arange(40) % 2
HELD_OUT = np.arange(40) >= 30


def create_frames():
    """Both classes have the mean frame 0, and differ in the sign of the correlation between the features."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(17, 33, len(LABELS))
    signs = np.c_[np.ones(lengths.sum()), np.repeat(2 * LABELS - 1, lengths)]
    return Frames(lengths, (rng.normal(size=(lengths.sum(), 1)) * signs).astype(np.float32))


def run_finetuning(optimizer=ADAM, **options):
    options = {
        "epochs": 12,
        "crop_length": 16,
        "frames_per_crop": 8,
        "batch_size": 8,
        "validation_mask": HELD_OUT,
    } | options
    params = model.init(jax.random.key(0), SPEC)
    return training.finetune_pooled(SPEC, params, create_frames(), LABELS, optimizer, **options)


def test_returned_weights_have_the_best_validation_metrics():
    params, result = run_finetuning()
    hidden_params, top_params = jax.device_get(params)
    frames = create_frames()
    pooled_features = [
        np.c_[sequence, softmax(sequence @ hidden_params.dense + hidden_params.bias, 1)].mean(0)
        for sequence in np.split(frames.dense, np.cumsum(frames.lengths)[:-1])
    ]
    log_probabilities = log_softmax(pooled_features @ top_params.dense + top_params.bias, 1)[np.arange(40), LABELS]
    best_error, best_loss = min((row["dev_error"], row["dev_loss"]) for row in result.history)
    assert best_error == 0
    assert -log_probabilities[HELD_OUT].mean() == pytest.approx(best_loss, abs=1e-4)


def test_scaled_reparameterization_keeps_the_initial_weights():
    params, _ = run_finetuning(optax.sgd(0.0), epochs=1)
    for actual, expected in zip(*map(jax.tree.leaves, (params, model.init(jax.random.key(0), SPEC))), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_spline_reparameterization_is_invertible_and_starts_with_the_feature_itself():
    rng = np.random.default_rng(0)
    raw_frames = np.c_[rng.integers(2, size=2000), rng.random(2000)]
    scaling = fit_scaling(raw_frames, knots=4)
    frames = Frames(np.array([2000]), scaling(raw_frames))
    spec = StackSpec(labels=2, dense_dim=5, layers=(LayerSpec(states=4, window=1), LayerSpec(pooled=True)))
    reparameterization = fit_reparameterization(spec, rng.normal(size=9), frames, scaling)
    spline_terms = (frames.dense @ reparameterization.basis)[:, 1:]
    assert abs(np.corrcoef(spline_terms[:, 0], raw_frames[:, 1])[0, 1]) > 0.9999
    np.testing.assert_allclose(np.cov(spline_terms[:, :2].T), np.diag([1, 0.4**2]), atol=0.01)
    assert spline_terms[:, 2:].var(0).max() < 0.4**4
    params = jax.tree.map(lambda zeros: rng.normal(size=zeros.shape), model.zeros(spec))
    jax.tree.map(
        np.testing.assert_allclose, reparameterization.to_weights(reparameterization.to_variables(params)), params
    )


def test_interrupted_run_resumes_with_the_same_weights(tmp_path):
    def interrupt(row):
        if row["epoch"] == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_finetuning(epochs=2, checkpoint=tmp_path / "run", callbacks=[interrupt])
    rows = []
    resumed_params, _ = run_finetuning(epochs=2, checkpoint=tmp_path / "run", callbacks=[rows.append])
    assert [row["epoch"] for row in rows] == [2]
    jax.tree.map(np.testing.assert_array_equal, resumed_params, run_finetuning(epochs=2)[0])


@pytest.mark.parametrize("seed", range(5))
def test_crops_are_ordered_frames_of_one_training_sequence(seed):
    lengths = np.random.default_rng(seed).integers(0, 60, 20)
    sequence_ids = np.repeat(np.arange(20), lengths)
    frames = Frames(lengths, np.c_[sequence_ids, np.arange(lengths.sum())].astype(np.float32))
    weights = np.arange(20) % 3.0
    sampler = _CropSampler(
        frames, np.arange(20), weights, crop_length=30, frames_per_crop=8, batch_size=4, noise_scale=0
    )
    for inputs, labels in sampler.iterate_batches(seed, epoch=1):
        for crop, mask, label in zip(inputs.dense, inputs.mask, labels, strict=True):
            crop_sequence_ids, frame_indices = crop[mask].T
            assert weights[label] > 0
            assert set(crop_sequence_ids) == {label}
            assert len(frame_indices) == min(8, lengths[label])
            assert (np.diff(frame_indices) > 0).all()
            assert np.ptp(frame_indices) < 30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation_mask": np.ones(40, bool)}, "no sequence to train on"),
        ({"sequence_weights": np.ones(3)}, r"weights\.shape"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        run_finetuning(**options)


def test_select_held_out_keeps_groups_whole_and_needs_enough_data():
    indices = np.arange(600)
    is_held_out = training.select_held_out(indices % 3, indices // 6, seed=0)
    assert is_held_out.sum() == 60
    assert set(is_held_out.reshape(-1, 6).sum(1)) == {0, 6}
    assert not training.select_held_out(indices[:100] % 3, indices[:100], seed=0).any()
    assert not training.select_held_out(indices % 3, indices // 300, seed=0).any()
