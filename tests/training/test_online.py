"""Online training, compared with enumeration on a layer that has every kind of weight."""

import dataclasses
from unittest import mock

import jax
import numpy as np
import pytest
from scipy.special import logsumexp

from dscrf_jax import batching, features, limits, model, training
from dscrf_jax.errors import InputError
from dscrf_jax.training import _online, _online_objective

LABEL_COUNT = 3
ALLOWED = np.array([[1, 1, 0, 1], [1, 1, 1, 0], [1, 1, 1, 1], [1, 0, 1, 0]], bool)
SPEC = model.StackSpec(
    labels=LABEL_COUNT,
    layers=(model.LayerSpec(chain=True, window=1),),
    dense_dim=2,
    attributes=7,
    move_attributes=2,
    constraints=model.Constraints.of(ALLOWED),
)
PATHS = [[0], [2, 2], [0, 1, 2], [2, 1, 1, 0], [0, 0, 1, 2, 0]]  # All of them satisfy ALLOWED.
SEQUENCE_COUNT = 1100  # Enough for several sequences to share a row.


@pytest.fixture(autouse=True)
def use_float64():
    with jax.enable_x64(True):
        yield


def make_data():
    """Returns frames whose first sparse feature reveals the label, and the labels."""
    rng = np.random.default_rng(0)
    paths = [PATHS[index] for index in rng.integers(len(PATHS), size=SEQUENCE_COUNT)]
    labels = np.concatenate(paths)
    frame_count = len(labels)
    lengths = np.array(list(map(len, paths)))
    frames = features.Frames(
        lengths,
        dense=rng.normal(size=(frame_count, 2)),
        ids=np.stack([labels, rng.choice([-1, 3, 4], frame_count)], 1).astype(np.int32),
        values=rng.uniform(1, 2, (frame_count, 2)),
        move_ids=rng.integers(-1, 2, (frame_count, 1), np.int32),
        weights=rng.choice([0.5, 1, 2], SEQUENCE_COUNT).repeat(lengths),
        overflow=features.Overflow(np.array([0, 0, 9]), np.array([5, 6, 5]), np.array([1.0, -2.0, 3.0])),
    )
    return frames, labels


def set_weights(frames, weight):
    return dataclasses.replace(frames, weights=np.full_like(frames.weights, weight))


def make_random_params(scale, seed=1):
    rng = np.random.default_rng(seed)
    shapes = SPEC.get_weight_shapes(0)
    return model.LayerParams(**{name: scale * rng.normal(size=shape) for name, shape in shapes.items()})


def train(frames, labels, start=None, callbacks=(), **settings):
    lanes = batching.pack(frames.lengths)
    inputs = model.Inputs.packed(frames, lanes)
    [params], result = training.online(
        SPEC, inputs, lanes.gather(labels), training.Online(**settings), start=start and (start,), callbacks=callbacks
    )
    return jax.device_get(params), result


def enumerate_paths(params, frames):
    """Yields, for each length, the frame indices of its sequences, all paths, and their scores for each sequence."""
    emissions = params.bias + np.einsum("fs,fsl->fl", frames.values * (frames.ids >= 0), params.sparse[frames.ids])
    np.add.at(emissions, frames.overflow.frames, frames.overflow.values[:, None] * params.sparse[frames.overflow.ids])
    moves = (params.moves[frames.move_ids[:, 0]] * (frames.move_ids >= 0)).reshape(-1, LABEL_COUNT, LABEL_COUNT)
    for length in np.unique(frames.lengths):
        indices = batching.segment_offsets(frames.lengths)[:-1][frames.lengths == length, None] + np.arange(length)
        padded_dense = np.pad(frames.dense[indices], ((0, 0), (1, 1), (0, 0)))
        windows = np.concatenate([padded_dense[:, offset : offset + length] for offset in range(3)], -1)
        paths = np.array(list(np.ndindex(*[LABEL_COUNT] * length)))
        scores = (emissions[indices] + windows @ params.dense)[:, np.arange(length), paths].sum(-1)
        scores += (params.transitions + moves[indices])[:, np.arange(1, length), paths[:, :-1], paths[:, 1:]].sum(-1)
        scores += params.start[paths[:, 0]] + params.end[paths[:, -1]]
        states = np.pad(paths, ((0, 0), (1, 1)), constant_values=-1)
        yield indices, paths, np.where(ALLOWED[states[:, :-1], states[:, 1:]].all(1), scores, -np.inf)


def compute_loss(params, frames, labels):
    """Sums the weighted negative log probabilities of each frame's candidates, given those of the later frames."""
    candidates = labels if labels.dtype == bool else np.eye(LABEL_COUNT, dtype=bool)[labels]
    weights = frames.weights * (1 if frames.frame_weights is None else frames.frame_weights)
    loss = 0
    for indices, paths, scores in enumerate_paths(params, frames):
        for position, frame_indices in reversed(list(enumerate(indices.T))):
            log_partitions = logsumexp(scores, 1)
            scores = np.where(candidates[frame_indices][:, paths[:, position]], scores, -np.inf)
            loss += weights[frame_indices] @ (log_partitions - logsumexp(scores, 1))
    return loss


@pytest.mark.parametrize("supervision", ["class weights", "partial labels"])
def test_sgd_epoch_with_a_tiny_rate_follows_the_gradient(supervision):
    frames, labels = make_data()
    if supervision == "class weights":
        frames = dataclasses.replace(frames, frame_weights=1.0 + labels)
    else:
        labels = np.eye(LABEL_COUNT, dtype=bool)[labels] | (frames.dense[:, :1] > 0.5)
    start = make_random_params(0.3)
    rate = 1e-9
    params, result = train(frames, labels, start, algorithm="l2sgd", epochs=1, c2=0, rates=(rate,))
    initial_loss = compute_loss(start, frames, labels)
    assert result.history[0]["loss"] == pytest.approx(initial_loss, rel=1e-4)
    assert result.objective == pytest.approx(compute_loss(params, frames, labels))
    for name, direction in vars(make_random_params(1e-7, seed=2)).items():
        initial_table = getattr(start, name)
        expected_change = (
            compute_loss(start.replace(**{name: initial_table + direction}), frames, labels) - initial_loss
        )
        gradient = (initial_table - getattr(params, name)) / rate
        assert np.vdot(gradient, direction) == pytest.approx(expected_change, rel=1e-3), name


def test_passive_aggressive_updates_separate_separable_data():
    frames, labels = make_data()
    history_rows = []
    params, result = train(frames, labels, callbacks=[history_rows.append], algorithm="pa", averaging=False)
    assert result.status == "converged"
    assert history_rows == list(result.history)
    assert history_rows[0]["loss"] > history_rows[-1]["loss"] == 0
    for indices, paths, scores in enumerate_paths(params, frames):
        np.testing.assert_array_equal(paths[scores.argmax(1)], labels[indices])


@pytest.mark.parametrize(
    ("pa_type", "c", "equivalent_settings"),
    [(0, 1, {}), (1, 1e-4, {"c": 1e-3}), (1, 100, {"pa_type": 0}), (2, 0.01, {"c": 0.1})],
)
def test_passive_aggressive_sequence_weight_multiplies_only_c(pa_type, c, equivalent_settings):
    frames, labels = make_data()
    settings = {"algorithm": "pa", "averaging": False, "epochs": 1, "pa_type": pa_type, "c": c}
    params, _ = train(set_weights(frames, 10), labels, **settings)
    expected_params, _ = train(set_weights(frames, 1), labels, **settings | equivalent_settings)
    assert params.sparse.any()
    np.testing.assert_allclose(params.sparse, expected_params.sparse, atol=1e-9)


@pytest.mark.parametrize("pa_type", range(3))
def test_passive_aggressive_ignores_sequences_of_weight_zero(pa_type):
    frames, labels = make_data()
    params, _ = train(set_weights(frames, 0), labels, algorithm="pa", averaging=False, epochs=1, pa_type=pa_type)
    assert not any(table.any() for table in jax.tree.leaves(params))


def test_training_uses_the_default_device_without_a_cpu_backend():
    frames, labels = make_data()
    settings = {"algorithm": "pa", "averaging": False, "epochs": 1}
    with mock.patch.object(jax, "local_devices", side_effect=RuntimeError("Unknown backend cpu")):
        _, result = train(frames, labels, **settings)
    assert result.objective == train(frames, labels, **settings)[1].objective


def test_memory_check_counts_the_padded_arrays(monkeypatch):
    frames, labels = make_data()
    monkeypatch.setattr(limits, "get_memory_limit", lambda: 2_000_000)  # The unpadded data needs a fourth of this.
    with pytest.raises(InputError, match="online training needs about"):
        train(frames, labels, algorithm="pa")


def test_learning_rate_keeps_decaying_beyond_int32_steps(monkeypatch):
    frames, labels = make_data()
    frames = dataclasses.replace(frames, frame_weights=1.0 + labels)
    create_sums = _online._Trainer.create_sums

    def train_from_step(step_count):
        monkeypatch.setattr(
            _online._Trainer, "create_sums", lambda *args: create_sums(*args)._replace(previous_step_count=step_count)
        )
        return train(frames, labels, algorithm="l2sgd", epochs=2)[0].sparse

    np.testing.assert_allclose(train_from_step(2.0**31 - 100), train_from_step(2.0**32) * 2, rtol=0.01)


def test_diverging_calibration_rate_does_not_compile_the_exact_program(monkeypatch):
    frames, labels = make_data()
    frames = dataclasses.replace(frames, frame_weights=1.0 + labels)
    run_updates = mock.Mock(wraps=_online.run_updates)
    monkeypatch.setattr(_online, "run_updates", run_updates)
    _, result = train(frames, labels, algorithm="l2sgd", epochs=1, c2=0, rates=(1e-3, 1e6))
    assert np.isfinite(result.objective)
    run_updates.assert_not_called()  # Only `in_background`, which compiles the optimistic program, is called.


def test_objective_is_exact_when_probabilities_underflow(monkeypatch):
    frames, labels = make_data()
    monkeypatch.setattr(_online_objective, "choose_frames_per_batch", lambda _: 1000)  # For several blocks.
    start = make_random_params(1000)
    _, result = train(frames, labels, start, algorithm="pa", epochs=0, averaging=False)
    assert result.objective == pytest.approx(compute_loss(start, frames, labels))


@pytest.mark.parametrize(("best_rate", "max_stable_rate"), [(4, 16), (1, 16), (0.25, 16), (0.125, 0.25)])
def test_calibration_finds_the_best_rate(best_rate, max_stable_rate):
    def compute_sample_loss(rate):
        return abs(np.log(rate / best_rate)) if rate <= max_stable_rate else np.nan

    assert _online._search_rates([1, 0.5, 2, 0.25, 4, 0.125, 8, 0.0625], compute_sample_loss) == best_rate
