import jax
import numpy as np
import optax
import pytest
from scipy.special import softmax
from scipy.stats import entropy

from dscrf_jax import InputError, model, training
from dscrf_jax.features import Frames
from dscrf_jax.io import datasets
from dscrf_jax.model import Inputs, LayerSpec, StackSpec
from dscrf_jax.serialization import from_json, to_json

ADAM = optax.adam(0.1)  # One instance, since the optimizer is a static argument.


def create_clusters():
    """Returns frames around the four corners of a square, and the corner of each."""
    rng = np.random.default_rng(0)
    cluster_ids = rng.integers(4, size=(30, 10))
    cluster_centers = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    return Inputs(cluster_centers[cluster_ids] + 0.2 * rng.normal(size=(30, 10, 2))), cluster_ids


def create_spec(*hidden_layers):
    return StackSpec(labels=2, dense_dim=2, layers=(*hidden_layers, LayerSpec(chain=True)))


def run_pretraining(spec, **settings):
    rng = np.random.default_rng(0)
    initial_params = jax.tree.map(lambda zeros: rng.normal(0, 0.3, zeros.shape).astype(zeros.dtype), model.zeros(spec))
    inputs, _ = create_clusters()
    params, result = training.pretrain(spec, initial_params, inputs, ADAM, settings=training.Pretraining(**settings))
    np.testing.assert_array_equal(params[-1].dense, initial_params[-1].dense)
    return jax.device_get(params), result


def test_entropy_gradients_match_the_closed_forms(float64):
    rng = np.random.default_rng(0)
    frames = rng.normal(size=(3, 7, 4))
    weights = rng.normal(size=(4, 5))
    mask = rng.random((3, 7)) < 0.7
    posteriors = softmax(frames[mask] @ weights, 1)
    log_occupations = np.log(posteriors.mean(0))
    frame_entropies = -(posteriors * np.log(posteriors)).sum(1, keepdims=True)
    occupation_terms = log_occupations - (posteriors @ log_occupations)[:, None]
    entropy_cases = [
        (training.occupation_entropy, -posteriors.mean(0) @ log_occupations, occupation_terms),
        (training.frame_entropy, frame_entropies.mean(), np.log(posteriors) + frame_entropies),
    ]
    for entropy_function, expected_value, gradient_terms in entropy_cases:

        def compute_entropy(weights, entropy_function=entropy_function):
            return entropy_function(jax.nn.softmax(frames @ weights), mask=mask)

        entropy_value, gradient = jax.jit(jax.value_and_grad(compute_entropy))(weights)
        np.testing.assert_allclose(entropy_value, expected_value)
        np.testing.assert_allclose(gradient, -frames[mask].T @ (posteriors * gradient_terms) / mask.sum(), atol=1e-12)


@pytest.mark.parametrize(
    ("entropy_function", "expected_entropy"), [(training.occupation_entropy, np.log(2)), (training.frame_entropy, 0)]
)
def test_entropy_is_finite_with_zero_probabilities_and_masked_nan(entropy_function, expected_entropy):
    posteriors = np.array([[1, 0, 0], [0, 1, 0], [np.nan] * 3])
    entropy_value, gradient = jax.jit(jax.value_and_grad(entropy_function))(
        posteriors, mask=np.array([True, True, False])
    )
    assert float(entropy_value) == pytest.approx(expected_entropy)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("objective", ["alternating", "mutual_information"])
def test_pretrain_finds_the_clusters_from_random_weights(objective):
    (hidden_params, _), result = run_pretraining(create_spec(LayerSpec(states=4)), objective=objective, k_means=False)
    first_row, last_row = result.history[0], result.history[-1]
    assert last_row["occupation_entropy"] > max(first_row["occupation_entropy"], np.log(4) - 0.02)
    assert last_row["frame_entropy"] < 0.2 * first_row["frame_entropy"]
    inputs, cluster_ids = create_clusters()
    posteriors = softmax(inputs.dense @ hidden_params.dense + hidden_params.bias, -1)
    assert posteriors.mean((0, 1)).min() > 0.15
    assert len(set(zip(cluster_ids.ravel(), posteriors.argmax(-1).ravel(), strict=True))) == 4


def test_entropies_of_groups_are_the_means_of_each_group():
    grouped_posteriors = softmax(np.random.default_rng(0).normal(size=(9, 3, 2)), 1)
    posteriors = grouped_posteriors.reshape(9, 6)
    np.testing.assert_allclose(
        [training.occupation_entropy(posteriors, groups=2), training.frame_entropy(posteriors, groups=2)],
        [entropy(grouped_posteriors.mean(0)).mean(), entropy(grouped_posteriors, axis=1).mean()],
        rtol=1e-5,
    )
    with pytest.raises(InputError, match="groups must be a divisor of the 6 units"):
        training.frame_entropy(posteriors, groups=4)


def test_pretrain_slack_limits_the_loss_of_occupation_entropy():
    def measure_largest_loss(slack):
        # With more states than clusters, the frame entropy is lowest if some states are unused.
        _, result = run_pretraining(create_spec(LayerSpec(states=6)), k_means=False, slack=slack, tightening=0.5)
        assert [row["slack"] for row in result.history[2:6]] == [slack, slack, slack / 2, slack / 2]
        return -np.diff([row["occupation_entropy"] for row in result.history]).min()

    assert measure_largest_loss(0.05) < 0.05 < 0.2 < measure_largest_loss(50)


def test_alternating_schedule_gives_sharp_and_balanced_states_on_raw_pixels(data):
    state_count = 64
    frames = np.concatenate(datasets.load("ocr_letters")["0"].X).astype(np.float32)
    spec = StackSpec(labels=26, dense_dim=128, layers=(LayerSpec(states=state_count), LayerSpec(chain=True)))
    params = model.init(jax.random.key(0), spec)
    settings = training.Pretraining(k_means=False)
    (hidden_params, _), _ = training.pretrain(
        spec, params, Inputs(frames[:, None]), optax.adam(0.01), settings=settings
    )
    posteriors = softmax(frames @ np.asarray(hidden_params.dense) + np.asarray(hidden_params.bias), 1)
    assert posteriors.max(1).mean() > 0.8
    assert entropy(posteriors.mean(0)) > 0.95 * np.log(state_count)


def test_k_means_start_depends_on_the_seed_and_on_the_initial_weights():
    spec = create_spec(LayerSpec(states=6))

    def compute_weights(key, seed):
        params = model.init(jax.random.key(key), spec)
        settings = training.Pretraining(epochs=0)
        return training.pretrain(spec, params, create_clusters()[0], ADAM, settings=settings, seed=seed)[0][0].dense

    np.testing.assert_array_equal(compute_weights(0, 0), compute_weights(0, 0))
    assert not np.allclose(compute_weights(0, 0), compute_weights(1, 0))
    assert not np.allclose(compute_weights(0, 0), compute_weights(0, 1))


def prefer_first_state(posteriors, *, mask, groups):
    return -(posteriors[..., 0] * mask).sum() / mask.sum()


def test_pretrain_minimizes_a_custom_objective_and_reports_each_row():
    spec = create_spec(LayerSpec(states=4))
    settings = training.Pretraining(objective=prefer_first_state, epochs=1, k_means=False)
    rows = []
    _, result = training.pretrain(
        spec,
        model.init(jax.random.key(0), spec),
        create_clusters()[0],
        ADAM,
        settings=settings,
        callbacks=[rows.append],
    )
    assert result.objective < -0.99 < -0.5 < rows[0]["objective"]
    assert tuple(rows) == result.history
    assert from_json(to_json(settings)).objective == "prefer_first_state"


def test_pretrain_rejects_an_unknown_objective():
    with pytest.raises(InputError, match="objective"):
        run_pretraining(create_spec(LayerSpec(states=4)), objective="entropy")


def test_pure_steps_under_vmap_and_scan_equal_separate_runs():
    spec = create_spec(LayerSpec(states=4))
    inputs, cluster_ids = create_clusters()
    labels = cluster_ids % 2

    def train(key):
        params = model.init(key, spec)
        state = training.init_pretraining(params[:1], ADAM, training.Pretraining(steps=10))
        state, entropies = jax.lax.scan(
            lambda state, _: training.run_pretraining_step(spec, ADAM, state, inputs), state, length=30
        )
        state = training.init_finetuning((*state.params, params[1]), ADAM)
        _, losses = jax.lax.scan(
            lambda state, _: training.run_finetuning_step(spec, ADAM, state, inputs, labels), state, length=30
        )
        return entropies["frame_entropy"], losses

    keys = jax.random.split(jax.random.key(0))
    frame_entropies, losses = jax.jit(jax.vmap(train))(keys)
    np.testing.assert_allclose(jax.jit(train)(keys[1]), [frame_entropies[1], losses[1]], atol=1e-3)
    assert not np.allclose(losses[0], losses[1])
    assert (frame_entropies[:, -1] < 0.5 * frame_entropies[:, 0]).all()
    assert (losses[:, -1] < 0.1 * losses[:, 0]).all()


def test_split_into_rows_does_not_copy_large_dense_data():
    frames = Frames(np.array([100_003, 20]), np.zeros((100_023, 2), np.float32))
    inputs = training.split_into_rows(create_spec(LayerSpec(states=4)), frames)
    assert np.shares_memory(inputs.dense, frames.dense)
    assert np.flatnonzero(inputs.resets).tolist() == [0, 100_003]


def test_pretrain_trains_groups_and_stacked_hidden_layers():
    spec = create_spec(LayerSpec(states=2, groups=6), LayerSpec(states=4, chain=True, observations=False))
    params, result = run_pretraining(spec, epochs=2)

    @jax.jit
    def compute_posteriors_and_information(inputs):
        lower_posteriors, upper_posteriors, _ = model.posteriors(spec, params, inputs)
        return lower_posteriors, training.occupation_entropy(upper_posteriors) - training.frame_entropy(
            upper_posteriors
        )

    group_posteriors, mutual_information = jax.device_get(compute_posteriors_and_information(create_clusters()[0]))
    assert ((params[0].dense != 0).sum(0) == 1).all()
    states_by_frame_and_group = group_posteriors.reshape(300, 2, 6).argmax(1)
    assert len({tuple(partition ^ partition[0]) for partition in states_by_frame_and_group.T}) == 2
    assert len(result.stages) == 2
    assert -result.objective == pytest.approx(mutual_information, abs=1e-4)
    assert mutual_information > 1.2


def test_pretrain_requires_a_hidden_layer():
    with pytest.raises(InputError, match="no hidden layer"):
        run_pretraining(create_spec(LayerSpec()))
