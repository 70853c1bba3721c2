"""Pre-trains the hidden layers of a stack one at a time, on minibatches that are gathered on the host."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from dscrf_jax import batching, jit, model, optim
from dscrf_jax.batching import devices
from dscrf_jax.errors import InputError
from dscrf_jax.features import Frames
from dscrf_jax.model import Inputs, LayerParams, LayerSpec, Params, StackSpec
from dscrf_jax.serialization.checkpoint import check_same_run
from dscrf_jax.training._checks import check_observations
from dscrf_jax.training._entropies import frame_entropy, occupation_entropy
from dscrf_jax.training._hidden_layer_init import init_from_k_means, sample_weight_mask
from dscrf_jax.training._padding import pad_rows_to_bucket
from dscrf_jax.training._pretrain import (
    MIN_STEPS_PER_PHASE,
    Pretraining,
    PretrainingObjective,
    PretrainingState,
    compute_last_posteriors,
    init_pretraining,
    run_pretraining_step,
)

if TYPE_CHECKING:
    import optax

# K-means and the entropies of the history read a fixed random sample of this size.
_MAX_SAMPLE_FRAMES = 30_000
_MAX_ROW_LENGTH = 64
_CONTEXT_FREE_ROW_LENGTH = 8
_MIN_UNCOPIED_FRAMES = 100_000


def pretrain(
    spec: StackSpec,
    params: Params,
    inputs: Inputs,
    optimizer: "optax.GradientTransformation",
    *,
    settings: Pretraining = Pretraining(),
    seed: int = 0,
    mesh: Mesh | None = None,
    callbacks: Sequence[optim.Callback] = (),
) -> tuple[Params, optim.Result]:
    """Trains the hidden layers at the bottom of a stack one at a time, without labels.

    Reference: Yu, Deng and Wang, "Learning in the Deep-Structured Conditional Random Fields", sections 4.1 and 4.2.

    Args:
        spec: A stack whose first layer is hidden, that is, has a number of `states`.
        params: The initial weights. Layers above the hidden ones are returned unchanged, and may be omitted.
        inputs: The observations, with leading axes `(batch, time)`.
        optimizer: An optax optimizer. It receives minibatch gradients.
        settings: The objective and the schedule.
        seed: Together with the signs of the initial weights, it seeds the minibatches, the feature subsets and
            k-means. Another `seed` and another key for `model.init` therefore each give another result.
        mesh: The devices over which the rows of each minibatch are sharded.
        callbacks: Functions that receive each new history row.

    Returns:
        The weights, and a `Result` with each layer's in `stages`. Its objective is minus the mutual information, or the
        value of a custom objective. Its history has a row for the initial weights and one for each phase, with `epoch`,
        `slack`, `occupation_entropy` and `frame_entropy`, measured on a fixed sample of up to 30,000 frames.

    Raises:
        InputError: The inputs, weights or settings are invalid, or the first layer is not hidden.
    """
    model.check_params(spec, params, allow_lower_layers=True)
    if spec.pooled:  # Only a pooled top needs one sequence per row, and the top is not evaluated here.
        spec = dataclasses.replace(spec, layers=(*spec.layers[:-1], LayerSpec(chain=True)))
    check_observations(spec, inputs)
    hidden_layer_count = _count_hidden_layers(spec)
    if hidden_layer_count == 0:
        raise InputError(
            "there is no hidden layer to pre-train: set states in the first LayerSpec, below the top layer"
        )
    phase_count = settings.count_phases()
    inputs = jax.device_get(inputs.replace(mask=inputs.live, transposed=None))
    check_same_run((params, inputs, dataclasses.replace(settings, objective="alternating"), seed), mesh)

    rng = np.random.default_rng([seed, *_get_weight_signs(params[0])])
    frames_per_row = np.asarray(inputs.mask).sum(-1)
    row_indices = rng.permutation(np.flatnonzero(frames_per_row))

    def count_rows(frame_count: int) -> int:
        return batching.ceil_div(frame_count * int(np.count_nonzero(frames_per_row)), int(frames_per_row.sum()))

    row_indices = row_indices[: settings.frames and count_rows(settings.frames)]
    [sample_inputs] = jax.device_put(
        pad_rows_to_bucket(inputs.take_rows(row_indices[: count_rows(_MAX_SAMPLE_FRAMES)]))
    )
    rows_per_step = min(len(row_indices), count_rows(settings.batch_frames))
    steps_for_one_pass = batching.ceil_div(len(row_indices) // rows_per_step, max(1, phase_count))
    settings = dataclasses.replace(settings, steps=settings.steps or max(MIN_STEPS_PER_PHASE, steps_for_one_pass))

    trained_params = list(params)
    stage_results = []
    for layer_index, layer in enumerate(spec.layers[:hidden_layer_count]):
        lower_params = tuple(trained_params[:layer_index])
        layer_params = params[layer_index]
        weight_mask = sample_weight_mask(rng, layer_params, layer.groups, settings.subset)
        if settings.k_means and layer_params.dense is not None:
            layer_inputs = _compute_next_layer_inputs(spec, lower_params, sample_inputs)
            layer_params = init_from_k_means(rng, layer_params, weight_mask, layer_inputs, layer.groups)
        state = _init_state(optimizer, settings, (*lower_params, layer_params), weight_mask)
        minibatches = (inputs.take_rows(rows) for rows in _iterate_batches(rng, row_indices, rows_per_step))
        state, result = _run_phases(spec, optimizer, settings, mesh, callbacks, state, minibatches, sample_inputs)
        trained_params[layer_index] = devices.to_local(state.params[-1], mesh)
        stage_results.append(result)
    return tuple(trained_params), optim.staged(stage_results[:-1], stage_results[-1])


def split_into_rows(spec: StackSpec, frames: Frames) -> Inputs:
    """Splits sequences into short rows, so that a minibatch draws on many. Large dense data is not copied.

    Args:
        spec: The stack to pre-train.
        frames: The sequences.

    Returns:
        The `inputs` of `pretrain`, in rows of at most 64 frames.
    """
    if frames.dense is None or frames.ids is not None or len(frames.dense) < _MIN_UNCOPIED_FRAMES:
        segment_lengths, _ = batching.split_lengths(frames.lengths, _MAX_ROW_LENGTH)
        return Inputs.packed(frames, batching.pack(segment_lengths))
    row_length = _MAX_ROW_LENGTH if spec.has_context else _CONTEXT_FREE_ROW_LENGTH
    frame_count = len(frames.dense) // row_length * row_length
    is_sequence_start = batching.segment_positions(frames.lengths) == 0
    arrays: dict[str, Any] = {
        "dense": frames.dense[:frame_count].reshape(-1, row_length, frames.dense.shape[1]),
        "resets": is_sequence_start[:frame_count].reshape(-1, row_length),
    }
    return Inputs(**arrays, holes=False)


@functools.partial(jit.quick_jit, static_argnums=0)
def _compute_next_layer_inputs(spec: StackSpec, lower_params: Params, inputs: Inputs) -> Inputs:
    lower_outputs = model.activations(spec, lower_params, inputs).outputs
    return model.layer_inputs(spec.layers[len(lower_params)], inputs, lower_outputs)


@functools.partial(jit.quick_jit, static_argnums=(0, 1))
def _init_state(
    optimizer: "optax.GradientTransformation", settings: Pretraining, params: Params, weight_mask: LayerParams
) -> PretrainingState:
    return init_pretraining(params, optimizer, settings, weight_mask)


def _count_hidden_layers(spec: StackSpec) -> int:
    """Returns the number of consecutive hidden layers at the bottom of the stack."""
    top_layer_index = len(spec.layers) - 1
    return next(index for index, layer in enumerate(spec.layers) if not layer.states or index == top_layer_index)


def _get_weight_signs(params: LayerParams) -> list[int]:
    """Returns the sign bits of the first weights. Unlike the values, they do not depend on a device's rounding."""
    weight_table = params.sparse if params.dense is None else params.dense
    return np.packbits(np.asarray(weight_table).ravel()[:64] > 0).tolist()


def _iterate_batches(
    rng: np.random.Generator, row_indices: Int[np.ndarray, " rows"], batch_size: int
) -> Iterator[Int[np.ndarray, " batch"]]:
    """Yields full batches without end, and shuffles the rows before each pass."""
    while True:
        yield from rng.permutation(row_indices)[: len(row_indices) // batch_size * batch_size].reshape(-1, batch_size)


def _run_phases(
    spec: StackSpec,
    optimizer: "optax.GradientTransformation",
    settings: Pretraining,
    mesh: Mesh | None,
    callbacks: Sequence[optim.Callback],
    state: PretrainingState,
    minibatches: Iterator[Inputs],
    sample_inputs: Inputs,
) -> tuple[PretrainingState, optim.Result]:
    assert settings.steps is not None
    is_alternating = settings.objective == "alternating"
    state, sample_inputs = devices.replicate((state, sample_inputs), mesh)

    def run_phase(state: PretrainingState, iteration: int) -> tuple[PretrainingState, optim.Metrics]:
        for minibatch in itertools.islice(minibatches, settings.steps if iteration else 0):
            state = _run_sharded_step(
                spec, optimizer, settings.objective, mesh, state, devices.replicate(minibatch, mesh)
            )
        measurements = _measure_sample(spec, settings.objective, state.params, sample_inputs).tolist()
        epoch = iteration // 2 if is_alternating else (iteration + 1) // 2
        has_slack = is_alternating and iteration > 0
        return state, {
            "objective": measurements[0],
            "epoch": epoch,
            "slack": settings.slack * settings.tightening ** max(0, epoch - 1) if has_slack else np.inf,
            "occupation_entropy": measurements[1],
            "frame_entropy": measurements[2],
        }

    state, result = optim.run_loop(
        run_phase,
        state,
        description="pre-training",
        unit="phases",
        first_iteration=0,
        max_iterations=settings.count_phases(),
        callbacks=callbacks,
    )
    return state, dataclasses.replace(result, iterations=result.iterations * settings.steps)


@functools.partial(jit.stored_jit, static_argnums=(0, 1, 2, 3))
def _run_sharded_step(
    spec: StackSpec,
    optimizer: "optax.GradientTransformation",
    objective: PretrainingObjective,
    mesh: Mesh | None,
    state: PretrainingState,
    inputs: Inputs,
) -> PretrainingState:
    state, _ = run_pretraining_step(spec, optimizer, state, devices.constrain_row_sharding(inputs, mesh), objective)
    return devices.constrain_replicated(state, mesh)


@functools.partial(jit.quick_jit, static_argnums=(0, 1))
def _measure_sample(
    spec: StackSpec, objective: PretrainingObjective, params: Params, inputs: Inputs
) -> Float[Array, "3"]:
    """Returns the objective, the occupation entropy and the frame entropy."""
    posteriors = compute_last_posteriors(spec, params, inputs)
    group_count = spec.layers[len(params) - 1].groups
    occupation_nats = occupation_entropy(posteriors, mask=inputs.mask, groups=group_count)
    frame_nats = frame_entropy(posteriors, mask=inputs.mask, groups=group_count)
    if callable(objective):
        return jnp.stack([objective(posteriors, mask=inputs.mask, groups=group_count), occupation_nats, frame_nats])
    return jnp.stack([frame_nats - occupation_nats, occupation_nats, frame_nats])
