"""Joint training of a stack that gives one label per sequence, on random crops that are gathered on the host."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from dscrf_jax import batching, jit, model, optim
from dscrf_jax.batching import devices
from dscrf_jax.errors import InputError
from dscrf_jax.features import Frames, Scaling
from dscrf_jax.model import Inputs, Params, StackSpec
from dscrf_jax.serialization import PathLike
from dscrf_jax.serialization.checkpoint import Checkpoint, check_same_run
from dscrf_jax.training._finetune import compute_optimizer_fingerprint, get_validation_rank
from dscrf_jax.training._finetune_step import FinetuningState, init_finetuning, run_finetuning_step
from dscrf_jax.training._pooled import pool_batch, pool_features
from dscrf_jax.training._reparameterization import Reparameterization, fit_reparameterization
from dscrf_jax.validation import check_argument, check_number

if TYPE_CHECKING:
    import optax


def finetune_pooled(
    spec: StackSpec,
    params: Params,
    frames: Frames,
    labels: Int[np.ndarray, " sequences"],
    optimizer: "optax.GradientTransformation",
    *,
    epochs: int = 12,
    crop_length: int = 400,
    frames_per_crop: int = 50,
    batch_size: int = 64,
    noise_scale: float = 0.25,
    scaling: Scaling | None = None,
    sequence_weights: Float[np.ndarray, " sequences"] | None = None,
    validation_mask: Bool[np.ndarray, " sequences"] | None = None,
    checkpoint: PathLike | None = None,
    seed: int = 0,
    mesh: Mesh | None = None,
    callbacks: Sequence[optim.Callback] = (),
) -> tuple[Params, optim.Result]:
    """Trains all layers of a pooled stack jointly, on random crops that each have the label of their sequence.

    The optimizer's updates are multiplied by a cosine schedule from 1 to 0. It sees the top layer's weights for
    centered inputs, in which each mean posterior is multiplied by its layer's number of states.

    Args:
        spec: A stack whose top layer is pooled.
        params: The initial weights.
        frames: The sequences, of any lengths, with dense features.
        labels: The class index of each sequence.
        optimizer: An optax optimizer.
        epochs: The length of the schedule. An epoch reads about as many frames as the data has.
        crop_length: The length of a crop. A shorter sequence is used whole.
        frames_per_crop: The number of evenly spaced frames of a crop that are read. Neighboring frames are redundant,
            so this is faster and overfits less. A stack with a window or a chain reads every frame.
        batch_size: The number of crops in a step.
        noise_scale: A random training frame, times this factor, is added to every frame of a crop. It imitates another
            speaker or channel, and assumes centered features.
        scaling: The transform that produced `frames`. If it has splines, the optimizer sees the first layer's weights
            in a basis that favors smooth functions of each feature.
        sequence_weights: The weight of each sequence. None means 1.
        validation_mask: True for each sequence that is used only for validation. The epoch with the fewest
            errors on them is returned, which may be the initial weights. Training stops after
            `max(4, epochs // 2)` epochs without improvement.
        checkpoint: A directory to which the state is saved after each epoch. The same call resumes from it, with the
            same result.
        seed: The seed for the crops and their order.
        mesh: The devices over which the crops of each step are sharded.
        callbacks: Functions that receive each new history row.

    Returns:
        The weights and the `Result`. Its history has a row for the initial weights and one per epoch, with `epoch`,
        the mean `loss` of the crops (also as `objective`) and, with `validation_mask`, the `dev_loss` and `dev_error`
        of those whole sequences.

    Raises:
        InputError: An argument is invalid.
        ModelError: `checkpoint` holds a model or another run's checkpoint.
    """
    sequence_count = len(frames.lengths)
    labels = np.asarray(labels)
    sequence_weights = np.ones(sequence_count) if sequence_weights is None else np.asarray(sequence_weights, float)
    validation_mask = np.zeros(sequence_count, bool) if validation_mask is None else np.asarray(validation_mask, bool)
    _check_data(spec, frames, labels, sequence_weights, validation_mask)
    model.check_params(spec, params)
    check_argument(epochs >= 1, "epochs", ">= 1", epochs)
    check_argument(crop_length >= 1, "crop_length", ">= 1", crop_length)
    check_number("noise_scale", noise_scale, 0)
    check_argument(batch_size >= 1, "batch_size", ">= 1", batch_size)
    check_argument(frames_per_crop >= 1, "frames_per_crop", ">= 1", frames_per_crop)

    row_length = crop_length if spec.has_context else frames_per_crop
    sampler = _CropSampler(
        frames, labels, sequence_weights * ~validation_mask, crop_length, row_length, batch_size, noise_scale
    )
    step_count = epochs * sampler.steps_per_epoch
    run_identity = (
        dataclasses.astuple(spec),
        params,
        frames.dense,
        frames.lengths,
        labels,
        sequence_weights,
        validation_mask,
    )
    run_settings = (epochs, crop_length, frames_per_crop, batch_size, noise_scale, scaling, seed)
    check_same_run((run_identity, run_settings), mesh)
    checkpoint_store = None
    if checkpoint is not None:
        optimizer_fingerprint = compute_optimizer_fingerprint(optimizer, params)
        checkpoint_store = Checkpoint(checkpoint, (run_identity, run_settings, optimizer_fingerprint), mesh)
    sample_inputs, _ = next(sampler.iterate_batches(seed, epoch=0))
    pooled_mean = np.asarray(pool_batch(spec, params[:-1], sample_inputs)).mean((0, 1))
    reparameterization = fit_reparameterization(spec, pooled_mean, frames, scaling)
    replicated_reparameterization = devices.replicate(reparameterization, mesh)
    scheduled_optimizer = _add_cosine_decay(optimizer, step_count)
    dev_frames = frames.take(validation_mask)

    def run_epoch(state: FinetuningState, epoch: int) -> tuple[FinetuningState, optim.Metrics]:
        losses = []
        for batch in sampler.iterate_batches(seed, epoch):
            next_state, loss = _run_sharded_step(
                spec, scheduled_optimizer, mesh, replicated_reparameterization, state, *devices.replicate(batch, mesh)
            )
            losses.append(loss)
            if epoch == 0:  # It only measures the initial weights, with the loss of one batch.
                break
            state = next_state
        mean_loss = float(np.mean(jax.device_get(losses)))
        metrics: optim.Metrics = {"objective": mean_loss, "epoch": epoch, "loss": mean_loss}
        if validation_mask.any():
            epoch_params = reparameterization.to_weights(jax.device_get(state.params))
            metrics["dev_loss"], metrics["dev_error"] = _validate(
                spec, epoch_params, dev_frames, labels[validation_mask], sequence_weights[validation_mask]
            )
        return state, metrics

    best_state, result = optim.run_loop(
        run_epoch,
        init_finetuning(reparameterization.to_variables(params), scheduled_optimizer),
        description="fine-tuning",
        unit="epochs",
        first_iteration=0,
        max_iterations=epochs,
        stopping_rule=optim.EarlyStopping(get_validation_rank, max(4, epochs // 2)) if validation_mask.any() else None,
        best_key=get_validation_rank,
        trim_best_state=lambda state: state._replace(averaged_params=(), optimizer_state=()),
        checkpoint=checkpoint_store,
        prepare_state=functools.partial(devices.replicate, mesh=mesh),
        callbacks=callbacks,
    )
    best_params = jax.device_put(reparameterization.to_weights(jax.device_get(best_state.params)))
    return best_params, dataclasses.replace(result, iterations=result.iterations * sampler.steps_per_epoch)


def _check_data(
    spec: StackSpec, frames: Frames, labels: np.ndarray, sequence_weights: np.ndarray, validation_mask: np.ndarray
) -> None:
    if not spec.pooled or frames.dense is None:
        raise InputError("finetune_pooled needs dense frames and a top layer with pooled=True; use finetune otherwise")
    for name, array in (
        ("labels", labels),
        ("sequence_weights", sequence_weights),
        ("validation_mask", validation_mask),
    ):
        check_argument(array.shape == frames.lengths.shape, f"{name}.shape", str(frames.lengths.shape), array.shape)
    if labels.dtype.kind not in "iu" or labels.min() < 0 or labels.max() >= spec.labels:
        raise InputError(f"labels must be integers from 0 to {spec.labels - 1}, got {labels.min()} to {labels.max()}")
    if not (np.isfinite(sequence_weights) & (sequence_weights >= 0)).all():
        raise InputError("sequence_weights must be finite and at least 0")
    if not (sequence_weights * frames.lengths)[~validation_mask].any():
        raise InputError("there is no sequence to train on: each is held out, empty or has weight 0")


class _CropSampler:
    """Draws the crops of an epoch. Only the seed and the epoch determine them, so a resumed run repeats them."""

    def __init__(
        self,
        frames: Frames,
        labels: np.ndarray,
        sequence_weights: np.ndarray,
        crop_length: int,
        frames_per_crop: int,
        batch_size: int,
        noise_scale: float,
    ) -> None:
        self._noise_scale = noise_scale
        self._frames = frames
        self._labels = labels
        self._crop_length = crop_length
        self._row_length = min(frames_per_crop, crop_length, int(frames.lengths.max()))
        sequence_indices = np.flatnonzero(sequence_weights * frames.lengths)
        # Every sequence has the same number of crops, so that long sequences do not outweigh short ones.
        crops_per_sequence = max(1, round(frames.lengths[sequence_indices].mean() / self._row_length))
        self._sequence_by_crop = np.tile(sequence_indices, crops_per_sequence)
        self._sequence_indices = sequence_indices
        self._weights = sequence_weights / sequence_weights[sequence_indices].mean()
        self._batch_size = min(batch_size, len(self._sequence_by_crop))
        self.steps_per_epoch = len(self._sequence_by_crop) // self._batch_size

    def iterate_batches(self, seed: int, epoch: int) -> Iterator[tuple[Inputs, np.ndarray]]:
        dense = self._frames.dense
        assert dense is not None
        rng = np.random.default_rng([seed, epoch])
        sequence_starts = batching.segment_offsets(self._frames.lengths)
        shuffled_sequences = rng.permutation(self._sequence_by_crop)[: self.steps_per_epoch * self._batch_size]
        for sequence_indices in shuffled_sequences.reshape(self.steps_per_epoch, -1):
            lengths = self._frames.lengths[sequence_indices, None]
            crop_lengths = np.minimum(lengths, self._crop_length)
            crop_starts = sequence_starts[sequence_indices, None] + rng.integers(lengths - crop_lengths + 1)
            # The frames are evenly spaced over the crop, from a random phase.
            strided_lengths = np.maximum(crop_lengths, self._row_length)
            offsets = (
                np.arange(self._row_length) * strided_lengths + rng.integers(strided_lengths)
            ) // self._row_length
            mask = offsets < crop_lengths
            crops = dense.take(crop_starts + offsets * mask, 0)
            noise_sequences = rng.choice(self._sequence_indices, (len(crops), 1))
            crops += (
                self._noise_scale
                * dense[sequence_starts[noise_sequences] + rng.integers(self._frames.lengths[noise_sequences])]
            )
            frame_weights = (self._weights[sequence_indices, None] * mask).astype(dense.dtype)
            arrays: dict[str, Any] = {
                "dense": crops,
                "mask": mask,
                "weights": frame_weights,
            }
            yield Inputs(**arrays, holes=False), self._labels[sequence_indices]


@functools.lru_cache(maxsize=8)
def _add_cosine_decay(optimizer: "optax.GradientTransformation", step_count: int) -> "optax.GradientTransformation":
    """It is cached because an optimizer is a static argument: a new instance would be compiled again."""
    import optax

    return optax.chain(optimizer, optax.scale_by_schedule(optax.cosine_decay_schedule(1.0, step_count)))


@functools.partial(jit.stored_jit, static_argnums=(0, 1, 2))
def _run_sharded_step(
    spec: StackSpec,
    optimizer: "optax.GradientTransformation",
    mesh: Mesh | None,
    reparameterization: Reparameterization,
    state: FinetuningState,
    inputs: Inputs,
    labels: Array,
) -> tuple[FinetuningState, Float[Array, ""]]:
    inputs, labels = devices.constrain_row_sharding((inputs, labels), mesh)
    to_weights = jax.tree_util.Partial(Reparameterization.to_weights, reparameterization)
    return devices.constrain_replicated(
        run_finetuning_step(spec, optimizer, state, inputs, labels, to_weights=to_weights), mesh
    )


def _validate(
    spec: StackSpec, params: Params, frames: Frames, labels: np.ndarray, sequence_weights: np.ndarray
) -> tuple[float, float]:
    """Returns the weighted means of the negative log-likelihood and of the errors."""
    from scipy.special import log_softmax

    top = params[-1]
    scores = pool_features(spec, params[:-1], frames) @ top.dense + (0 if top.bias is None else top.bias)
    losses = -log_softmax(scores.astype(float), 1)[np.arange(len(labels)), labels]
    sequence_weights = sequence_weights / max(sequence_weights.sum(), np.finfo(float).tiny)
    return float(sequence_weights @ losses), float(sequence_weights @ (scores.argmax(1) != labels))
