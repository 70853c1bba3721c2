"""The L-BFGS layer fit on sparse data: threads, partial supports, shards on disk and checkpoints."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dscrf_jax import CRF, ModelError, batching, model, optim, training
from dscrf_jax.model import Inputs, StackSpec
from dscrf_jax.serialization.checkpoint import Checkpoint
from dscrf_jax.training._layer_fit import bucketing, microbatches
from dscrf_jax.training._layer_fit.feature_counts import FeatureCounts
from dscrf_jax.training._layer_fit.sparse_blocks import BlockSizes

SPEC = StackSpec(labels=5, dense_dim=2, attributes=59)
SEEN_PAIRS_SUPPORT = training.Support("seen")  # The fits that use it share their compiled programs.
TIGHT_LBFGS = optim.Lbfgs(delta=0, epsilon=1e-7)

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture(scope="module")
def training_data():
    rng = np.random.default_rng(0)
    batch_shape = (45, 7)
    mask = rng.random(batch_shape) < 0.85
    inputs = Inputs(
        dense=np.where(mask[..., None], rng.normal(size=(*batch_shape, 2)), np.nan),
        ids=np.minimum(rng.zipf(1.4, (*batch_shape, 4)), 60) - 2,
        values=rng.normal(size=(*batch_shape, 4)),
        mask=mask,
        resets=rng.random(batch_shape) < 0.2,
    )
    return inputs, rng.integers(5, size=batch_shape)


@jax.jit
@jax.value_and_grad
def evaluate_objective(params, inputs, labels):
    """Returns the objective with `c2=1` and its gradient, without microbatches or a preconditioner."""
    penalty = sum(jnp.square(weights).sum() for weights in jax.tree.leaves(params))
    return penalty - model.log_likelihood(SPEC, params, inputs, labels).sum()


def test_layerwise_with_many_microbatches_and_threads_reaches_the_minimum(monkeypatch, training_data):
    monkeypatch.setattr(bucketing, "_MAX_SMALL_FIT_FRAMES", 0)
    monkeypatch.setattr(microbatches, "_SCORES_PER_SPARSE_MICROBATCH", 400)
    monkeypatch.setattr(microbatches, "_MIN_ROWS_PER_MICROBATCH", 1)
    monkeypatch.setattr(microbatches, "_MIN_SCORES_PER_THREAD", 1)
    monkeypatch.setattr(microbatches.limits, "get_core_count", lambda: 3)
    params, result = training.layerwise(SPEC, *training_data, optimizer=TIGHT_LBFGS)
    objective_value, gradient = jax.device_get(evaluate_objective(params, *training_data))
    assert result.objective == pytest.approx(objective_value, rel=1e-10)
    assert max(np.abs(array).max() for array in jax.tree.leaves(gradient)) < 1e-4


@pytest.mark.parametrize(("wide_count", "expected_narrow_count"), [(100_000, 12), (1000, 1000)])
def test_a_wide_token_pads_other_global_batches_only_if_that_is_cheap(wide_count, expected_narrow_count):
    sizes = [
        microbatches._MicrobatchSizes((4, 7), {"sparse": BlockSizes(1, 1, direct_weight_count, 1, 1, 0)})
        for direct_weight_count in [10, wide_count, *[11, 12] * 50]
    ]
    common_sizes = microbatches._choose_common_sizes(sizes, device_count=2)
    padded_counts = [block_sizes["sparse"].direct_weight_count for block_sizes in common_sizes]
    assert padded_counts == [wide_count] * 2 + [expected_narrow_count] * 100


@pytest.mark.parametrize(
    ("pairs", "expected_mask"), [("seen", [[1, 0], [0, 1]]), ("frequent", [[1, 1], [0, 1]]), ("all", [[1, 1], [1, 1]])]
)
def test_support_selects_pairs_by_their_counts(pairs, expected_mask):
    labels = np.array([[0] * 10 + [1] * 9])  # Attribute 0 occurs 10 times, and attribute 1 occurs 9 times.
    inputs = Inputs(ids=labels[..., None], mask=np.ones(labels.shape, bool))
    trained_mask_by_table = training.Support(pairs).of_layer(FeatureCounts([(inputs, labels)], 2, 2, 0))
    np.testing.assert_array_equal(trained_mask_by_table["sparse"], expected_mask)


def test_layerwise_reaches_the_minimum_for_rare_attributes_with_one_weight(training_data):
    params, result = training.layerwise(SPEC, *training_data, support=SEEN_PAIRS_SUPPORT, optimizer=TIGHT_LBFGS)
    objective_value, [gradient] = jax.device_get(evaluate_objective(params, *training_data))
    is_trained = np.asarray(params[0].sparse) != 0
    assert (is_trained.sum(1) == 1).sum() > 5
    assert result.objective == pytest.approx(objective_value)
    assert abs(gradient.sparse[is_trained]).max() < 1e-3


def test_streamed_with_shards_of_different_shapes_matches_layerwise(training_data, tmp_path):
    shards = batching.Spool(tmp_path)
    shards.append(jax.tree.map(lambda array: array[:10], training_data))
    shards.append(jax.tree.map(lambda array: np.pad(array[10:], [(0, 0), (0, 2), (0, 0)][: array.ndim]), training_data))
    _, result = training.streamed(SPEC, shards, support=SEEN_PAIRS_SUPPORT)
    _, expected_result = training.layerwise(SPEC, *training_data, support=SEEN_PAIRS_SUPPORT)
    assert result.objective == pytest.approx(expected_result.objective, rel=1e-5)
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("exact_arithmetic")
def test_layerwise_resumes_to_the_same_weights(monkeypatch, training_data, tmp_path):
    expected_params, expected_result = training.layerwise(SPEC, *training_data, support=SEEN_PAIRS_SUPPORT)
    original_save = Checkpoint.save

    def save_and_interrupt_at_iteration_5(self, state, history):
        if len(history) == 5:
            original_save(self, state, history)
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "is_save_due", lambda self: True)
    monkeypatch.setattr(Checkpoint, "save", save_and_interrupt_at_iteration_5)
    with pytest.raises(KeyboardInterrupt):
        training.layerwise(SPEC, *training_data, support=SEEN_PAIRS_SUPPORT, checkpoint=tmp_path)

    saved_iterations = []
    monkeypatch.setattr(Checkpoint, "save", lambda self, state, history: saved_iterations.append(len(history)))
    params, result = training.layerwise(SPEC, *training_data, support=SEEN_PAIRS_SUPPORT, checkpoint=tmp_path)
    assert min(saved_iterations) >= 5
    assert result == expected_result
    jax.tree.map(np.testing.assert_array_equal, params, expected_params)


def test_layerwise_rejects_a_checkpoint_of_other_settings(training_data, tmp_path):
    training.layerwise(SPEC, *training_data, support=SEEN_PAIRS_SUPPORT, checkpoint=tmp_path)
    with pytest.raises(ModelError, match="checkpoint of other data"):
        training.layerwise(SPEC, *training_data, c2=2.0, support=SEEN_PAIRS_SUPPORT, checkpoint=tmp_path)


def test_warm_start_with_a_checkpoint_and_no_trained_sparse_weight(tmp_path):
    X = [[{"a": 1}, {"b": 1}]] * 2
    y = [["A", "B"], ["B", "A"]]
    crf = CRF(min_freq=2, warm_start=True, checkpoint=tmp_path).fit(X, y).fit(X, y)
    assert crf.result_.objective == pytest.approx(4 * np.log(2))
