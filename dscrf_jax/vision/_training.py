"""Trains the log-linear distortion model by Adam, with a new random affine map of each image in each epoch.

Most images contribute almost nothing to the gradient of most units. Every image of a batch is scored, but each
unit takes its gradient from a few, chosen by priority sampling, which keeps that gradient unbiased (Duffield, Lund and
Thorup, 2007, "Priority sampling for estimation of arbitrary subset sums").
"""

import functools
import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from dscrf_jax import batching, criteria, limits, optim
from dscrf_jax.vision._canvas import Images
from dscrf_jax.vision._distance import list_displacements
from dscrf_jax.vision._log_linear import (
    BATCH_SIZE,
    DistortionParams,
    DistortionSpec,
    extract_source_features,
    find_best_displacements,
    pool_unit_scores,
)

if TYPE_CHECKING:
    import optax

# The learning rate and the weight decay are scaled by the window, since patches overfit sooner than single pixels.
_LEARNING_RATE = 0.06
_WEIGHT_DECAY = 0.005
_WARM_UP_STEPS = 50
_AFFINE_NOISE_SCALE = 0.08
_DROPOUT_RATE = 0.2
_TRUE_CLASS_SCORE_MARGIN = 5.0
_INITIAL_WEIGHT_SCALE = 0.003
_INITIAL_COST_PER_PIXEL = 0.01
_SAMPLED_IMAGES_PER_UNIT = 16
_MIN_SINGLE_PIXEL_STEPS = 8000  # A model without a window learns slowly.
_UNCHECKED_INDEX_OPTIONS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}

type _TrainState = tuple[DistortionParams, PyTree]  # The parameters and Adam's state.


def choose_epoch_count(spec: DistortionSpec, image_count: int) -> int:
    """Returns the default number of epochs, which is larger for fewer images."""
    epoch_count = 60 * (7000 / image_count) ** 0.5
    if spec.window == 1:
        epoch_count = max(epoch_count, _MIN_SINGLE_PIXEL_STEPS * BATCH_SIZE / image_count)
    return int(np.clip(round(epoch_count), 5, 200))


def fit_log_linear(
    spec: DistortionSpec,
    images: Images,
    labels: Int[np.ndarray, " images"],
    epoch_count: int,
    criterion: criteria.Criterion,
    seed: int,
) -> tuple[DistortionParams, optim.Result]:
    """Minimises the criterion with a margin, under the maximum approximation. The objective is an epoch's loss."""
    rng = np.random.default_rng(seed)
    key = jax.random.key(seed)
    steps_per_epoch = batching.ceil_div(len(images), BATCH_SIZE)
    total_steps = epoch_count * steps_per_epoch

    def run_epoch(train_state: _TrainState, epoch: int) -> tuple[_TrainState, optim.Metrics]:
        params, adam_state = train_state
        index_batches = np.resize(rng.permutation(len(images)), (steps_per_epoch, BATCH_SIZE))
        losses = []
        for step, batch_indices in enumerate(index_batches, (epoch - 1) * steps_per_epoch):
            learning_rate = _LEARNING_RATE / spec.window * min((step + 1) / _WARM_UP_STEPS, 1 - step / total_steps)
            params, adam_state, loss = _run_training_step(
                spec,
                criterion,
                params,
                adam_state,
                images[batch_indices],
                labels[batch_indices],
                learning_rate,
                key,
                step,
            )
            losses.append(loss)
        return (params, adam_state), {"epoch": epoch, "objective": float(np.mean(losses)) * len(images)}

    params = _initialize_params(spec, rng)
    initial_state = (params, _create_optimizer(spec).init(params))
    (params, _), training_result = optim.run_loop(
        run_epoch, initial_state, description="training", unit="epochs", max_iterations=epoch_count
    )
    return jax.device_get(params), training_result


def _initialize_params(spec: DistortionSpec, rng: np.random.Generator) -> DistortionParams:
    weight_shape = (spec.pixels, spec.units, spec.depth)
    limits.check_memory(40 * math.prod(weight_shape), "training this model", "lower side, window or components")
    move_scores = np.zeros((spec.table.max() + 1, spec.units))
    move_scores[spec.table] = -_INITIAL_COST_PER_PIXEL * np.hypot(*list_displacements(spec.warp).T)[:, None]
    weights = rng.normal(0, _INITIAL_WEIGHT_SCALE, weight_shape)
    return DistortionParams(*jax.device_put((np.zeros(spec.units), weights, move_scores)))


@jax.jit
def augment_images(images: Float[Array, "batch height width"], key: PRNGKeyArray) -> Float[Array, "batch height width"]:
    """Applies a small random affine map to each image."""
    center = (np.array(images.shape[1:])[:, None] - 1) / 2
    centered_grid = np.indices(images.shape[1:]).reshape(2, -1) - center
    noise = _AFFINE_NOISE_SCALE * jax.random.normal(key, (len(images), 2, 3))
    coordinates = (
        centered_grid
        + center
        + noise[..., :1] * centered_grid[0]
        + noise[..., 1:2] * centered_grid[1]
        + noise[..., 2:] * center / 2
    )

    def resample_image(image: Array, image_coordinates: Array) -> Array:
        return jax.scipy.ndimage.map_coordinates(image, list(image_coordinates), 1)

    return lax.optimization_barrier(jax.vmap(resample_image)(images, coordinates).reshape(images.shape))


def _create_optimizer(spec: DistortionSpec) -> "optax.GradientTransformation":
    import optax

    return optax.chain(optax.scale_by_adam(), optax.add_decayed_weights(_WEIGHT_DECAY * (1 + spec.window**2)))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=(2, 3))
def _run_training_step(
    spec: DistortionSpec,
    criterion: criteria.Criterion,
    params: DistortionParams,
    adam_state: PyTree,
    images: Array,
    labels: Array,
    learning_rate: float,
    key: PRNGKeyArray,
    step: int,
) -> tuple[DistortionParams, PyTree, Array]:
    augment_key, dropout_key, sample_key = jax.random.split(jax.random.fold_in(key, step), 3)
    features = extract_source_features(spec, augment_images(images, augment_key))
    source_scores, displacement_indices = find_best_displacements(spec, params, features)
    keep_rate = 1 - _DROPOUT_RATE
    dropout_mask = jax.random.bernoulli(dropout_key, keep_rate, source_scores[:, 0].shape) / keep_rate
    dropout_mask = lax.optimization_barrier(dropout_mask)

    def compute_loss(unit_scores: Array) -> Array:
        class_scores = pool_unit_scores(spec, unit_scores)
        return criterion(class_scores - _TRUE_CLASS_SCORE_MARGIN * jax.nn.one_hot(labels, spec.classes), labels).mean()

    unit_scores = lax.optimization_barrier(source_scores * dropout_mask[:, None]).sum(0).T + params.bias
    loss, unit_gradients = jax.value_and_grad(compute_loss)(unit_scores)
    sampled_indices, sampled_gradients = draw_priority_sample(sample_key, unit_gradients.T, _SAMPLED_IMAGES_PER_UNIT)
    displacement_indices = displacement_indices[:, np.arange(spec.units)[:, None], sampled_indices]
    gradient = compute_aligned_gradient(
        spec,
        params,
        features.swapaxes(1, 2)[:, sampled_indices],
        displacement_indices,
        sampled_gradients * dropout_mask[:, sampled_indices],
    )
    gradient = gradient.replace(bias=unit_gradients.sum(0))
    updates, adam_state = _create_optimizer(spec).update(gradient, adam_state, params)
    params = jax.tree.map(lambda weights, update: weights - learning_rate * update, params, updates)
    return params, adam_state, loss


def draw_priority_sample(
    key: PRNGKeyArray, values: Float[Array, "units batch"], sample_size: int
) -> tuple[Int[Array, "units samples"], Float[Array, "units samples"]]:
    """Returns `sample_size` indices into each row, and values for them whose scattered expectation is the row."""
    priorities, indices = lax.top_k(jnp.abs(values) / (1 - jax.random.uniform(key, values.shape)), sample_size + 1)
    sampled_values = jnp.take_along_axis(values, indices[:, :-1], 1)
    return indices[:, :-1], jnp.sign(sampled_values) * jnp.maximum(jnp.abs(sampled_values), priorities[:, -1:])


def compute_aligned_gradient(
    spec: DistortionSpec,
    params: DistortionParams,
    features: Float[Array, "sources units images features"],
    displacement_indices: Int[Array, "sources units images"],
    cotangents: Float[Array, "sources units images"],
) -> DistortionParams:
    """Returns the gradient of `sum(cotangents * source scores)` for fixed displacements. `bias` is copied unchanged."""
    source_offsets = np.arange(len(displacement_indices))[:, None, None] * spec.table.shape[1]
    table_indices = displacement_indices + source_offsets

    def scatter_add(parameter: Array, row_table: np.ndarray, row_updates: Array) -> Array:
        row_indices = jnp.asarray(row_table.ravel()).at[table_indices].get(**_UNCHECKED_INDEX_OPTIONS)
        row_indices = row_indices * spec.units + np.arange(spec.units)[:, None]
        row_indices, row_updates = lax.optimization_barrier(
            (row_indices.ravel(), row_updates.reshape(row_indices.size, -1))
        )
        zero_gradient = jnp.zeros((len(parameter) * spec.units, row_updates.shape[1]), parameter.dtype)
        return zero_gradient.at[row_indices].add(row_updates, **_UNCHECKED_INDEX_OPTIONS).reshape(parameter.shape)

    weight_gradient = scatter_add(params.weights, spec.targets, features * cotangents[..., None])
    return params.replace(weights=weight_gradient, moves=scatter_add(params.moves, spec.table, cotangents))
