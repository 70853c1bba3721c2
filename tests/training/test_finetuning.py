import jax
import numpy as np
import optax
import pytest
from scipy.special import softmax

from dscrf_jax import InputError, ModelError, TrainingError, chain, model, optim, training
from dscrf_jax.model import Inputs, LayerSpec, StackSpec
from dscrf_jax.serialization import storage

SPEC = StackSpec(labels=2, dense_dim=2, layers=(LayerSpec(states=4, groups=2), LayerSpec(chain=True)))
ADAM = optax.adam(0.05)


def create_xor_data(seed=0):
    """Returns frames whose label is the exclusive or of their two features, which no linear model can learn."""
    feature_bits = np.random.default_rng(seed).integers(2, size=(22, 8, 2))
    return Inputs(2.0 * feature_bits - 1), feature_bits.sum(-1) % 2


def create_random_params(spec, scale):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda zeros: rng.normal(0, scale, zeros.shape).astype(zeros.dtype), model.zeros(spec))


@pytest.fixture
def initial_params():
    return create_random_params(SPEC, 0.5)


@jax.jit
def evaluate_model(params, inputs, labels):
    return -model.log_likelihood(SPEC, params, inputs, labels).sum(), model.decode(SPEC, params, inputs)


def test_hidden_layer_gradient_matches_equation_20_summed_over_all_labels(float64):
    spec = StackSpec(labels=2, dense_dim=2, layers=(LayerSpec(states=3, log=True), LayerSpec(chain=True)))
    hidden_params, top_params = create_random_params(spec, 1.0)
    inputs, labels = create_xor_data()

    @jax.jit
    def compute_gradient_and_marginals(hidden_params):
        gradient = jax.grad(
            lambda layer_params: model.log_likelihood(spec, (layer_params, top_params), inputs, labels).sum()
        )(hidden_params)
        return gradient, chain.marginals(*model.scores(spec, (hidden_params, top_params), inputs))

    gradient, marginals = jax.device_get(compute_gradient_and_marginals(hidden_params))
    posteriors = softmax(inputs.dense @ hidden_params.dense + hidden_params.bias, -1)
    output_gradient = (np.eye(2)[labels] - marginals) @ top_params.dense[2:].T
    score_gradient = output_gradient - posteriors * output_gradient.sum(-1, keepdims=True)
    np.testing.assert_allclose(gradient.dense, np.einsum("btd,bth->dh", inputs.dense, score_gradient), atol=1e-9)


@pytest.mark.parametrize(
    ("optimizer", "batch_size", "steps_per_epoch"),
    [(ADAM, 4, 6), (optim.rprop(), None, 1), (optax.lbfgs(), None, 1)],
    ids=["adam", "rprop", "lbfgs"],
)
def test_finetune_learns_xor_with_any_optimizer(initial_params, optimizer, batch_size, steps_per_epoch):
    inputs, labels = create_xor_data()
    params, result = training.finetune(
        SPEC, initial_params, inputs, labels, optimizer, epochs=60, batch_size=batch_size, c2=0.01
    )
    loss, predictions = evaluate_model(params, inputs, labels)
    penalty = 0.01 * sum(np.square(weights).sum() for weights in jax.tree.leaves(jax.device_get(params)))
    np.testing.assert_array_equal(predictions, labels)
    assert result.objective == pytest.approx(float(loss) + penalty, 1e-4)
    assert (result.status, len(result.history), result.iterations) == ("max_iterations", 60, 60 * steps_per_epoch)


def test_finetune_stops_early_and_returns_the_best_epoch(initial_params):
    inputs, labels = create_xor_data()
    dev_data = (inputs, 1 - labels)
    params, result = training.finetune(
        SPEC, initial_params, inputs, labels, ADAM, epochs=50, batch_size=4, dev=dev_data, patience=3
    )
    best_row = min(result.history, key=lambda row: (row["dev_error"], row["dev_loss"]))
    dev_loss, _ = evaluate_model(params, *dev_data)
    assert (result.status, len(result.history)) == ("stopped_early", best_row["epoch"] + 3)
    assert float(dev_loss) / labels.size == pytest.approx(best_row["dev_loss"], 1e-5)


def test_finetune_reports_divergence_and_keeps_finite_weights(initial_params):
    params, result = training.finetune(SPEC, initial_params, *create_xor_data(), ADAM, batch_size=4, c2=1e300)
    jax.tree.map(np.testing.assert_array_equal, params, initial_params)
    with pytest.raises(TrainingError, match="training failed"):
        result.check()


def test_finetune_resumes_to_the_same_result(initial_params, tmp_path, monkeypatch):
    def run_finetune(**extra_settings):
        settings = {"epochs": 5, "batch_size": 4, "dropout": 0.2, "averaging": 0.9, "dev": create_xor_data(1)}
        return training.finetune(SPEC, initial_params, *create_xor_data(), ADAM, **settings | extra_settings)

    original_save = storage.save
    save_count = 0

    def interrupt_third_save(*arguments):
        nonlocal save_count
        save_count += 1
        if save_count == 3:
            raise KeyboardInterrupt
        original_save(*arguments)

    monkeypatch.setattr(storage, "save", interrupt_third_save)
    with pytest.raises(KeyboardInterrupt):
        run_finetune(checkpoint=tmp_path)
    params, result = run_finetune(checkpoint=tmp_path)
    expected_params, expected_result = run_finetune()
    assert save_count == 6
    assert result == expected_result
    jax.tree.map(np.testing.assert_array_equal, params, expected_params)


@pytest.mark.parametrize(
    "changed_settings", [{"dropout": 0.3}, {"optimizer": optax.adam(1e-5)}], ids=["dropout", "optimizer"]
)
def test_finetune_rejects_a_checkpoint_of_other_settings(initial_params, tmp_path, changed_settings):
    settings = {"optimizer": ADAM, "epochs": 1, "batch_size": 4, "dropout": 0.2, "checkpoint": tmp_path}
    training.finetune(SPEC, initial_params, *create_xor_data(), **settings)
    with pytest.raises(ModelError, match="checkpoint of other data"):
        training.finetune(SPEC, initial_params, *create_xor_data(), **settings | changed_settings)


@pytest.mark.parametrize(
    ("setting_name", "invalid_value"), [("dropout", 0.99), ("averaging", 1), ("batch_size", 0), ("epochs", 0)]
)
def test_finetune_rejects_an_invalid_setting(initial_params, setting_name, invalid_value):
    with pytest.raises(InputError, match=f"{setting_name} must be .*, got {invalid_value}"):
        training.finetune(SPEC, initial_params, *create_xor_data(), ADAM, **{setting_name: invalid_value})


def test_dropout_preserves_the_mean():
    apply_dropout = jax.jit(lambda values: model.Dropout(jax.random.key(0), posteriors=0.25).of_output(0, values))
    dropout_outputs = np.asarray(apply_dropout(np.ones(100_001)))
    assert (dropout_outputs == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert dropout_outputs.mean() == pytest.approx(1, abs=0.01)
