"""Joint training of all layers by back-propagation: section 4.3 of Yu, Deng and Wang."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from dscrf_jax import batching, jit, model, optim
from dscrf_jax.batching import devices
from dscrf_jax.errors import InputError
from dscrf_jax.model import Inputs, Params, StackSpec
from dscrf_jax.serialization import PathLike
from dscrf_jax.serialization.checkpoint import Checkpoint, check_same_run
from dscrf_jax.training._checks import check_non_negative, check_size, prepare_labels
from dscrf_jax.training._context_shuffling import shuffle_contexts
from dscrf_jax.training._finetune_step import (
    FinetuningState,
    compute_squared_norm,
    init_finetuning,
    run_finetuning_step,
)
from dscrf_jax.training._measure import Decoding, measure
from dscrf_jax.training._padding import pad_rows_to_bucket
from dscrf_jax.validation import check_argument

if TYPE_CHECKING:
    import optax

_MAX_STEPS_PER_CALL = 100  # Limits steps per jitted call so that `KeyboardInterrupt` is handled promptly.


class _Hyperparameters(NamedTuple):
    """The settings that are traced, so that other values need no compilation."""

    c2_per_label: float
    labels_per_step: float
    dropout_rates: tuple[float, float] | None  # For the observations, and for the layers' outputs.
    supervision: float
    averaging: float


class BlockStream(NamedTuple):
    """Training data that is read one block `(inputs, labels)` at a time.

    All blocks have the same row length. Masked rows at the end of a block only give it the shape of the others.

    Attributes:
        read_blocks: Maps the number of an epoch, from 1, to its blocks.
        label_count: The number of labels in the data.
        labels_per_epoch: The mean number in an epoch, from which the result's number of steps is estimated.
        fingerprint: Identifies the data in a checkpoint.
    """

    read_blocks: Callable[[int], Iterable[tuple[Inputs, np.ndarray]]]
    label_count: int
    labels_per_epoch: int
    fingerprint: str


def finetune(
    spec: StackSpec,
    params: Params,
    inputs: Inputs,
    labels: Int[ArrayLike, "batch ..."],
    optimizer: "optax.GradientTransformation",
    *,
    epochs: int = 20,
    batch_size: int | None = None,
    c2: float = 0.0,
    dropout: float = 0.0,
    input_dropout: float = 0.0,
    context_shuffling: float = 0.0,
    supervision: float = 0.0,
    averaging: float = 0.0,
    dev: tuple[Inputs, Int[ArrayLike, "_ ..."]] | None = None,
    dev_decoding: Decoding = "viterbi",
    patience: int = 5,
    measure_objective: bool = True,
    checkpoint: PathLike | None = None,
    seed: int = 0,
    mesh: Mesh | None = None,
    callbacks: Sequence[optim.Callback] = (),
    block_stream: BlockStream | None = None,
) -> tuple[Params, optim.Result]:
    """Minimizes `-sum log p(y | x) + c2 sum w^2` over the weights of all layers, with any optax optimizer.

    The optimizer sees that objective divided by the number of labels, so its learning rate does not depend on the size
    of the data.

    Reference: Yu, Deng and Wang, "Learning in the Deep-Structured Conditional Random Fields", eqs. 16-20.

    Args:
        spec: The stack.
        params: The initial weights.
        inputs: The observations, with leading axes `(batch, time)`.
        labels: Integers of shape `(batch, time)`, or `(batch,)` for a pooled stack. Partial labels are boolean
            candidates of shape `(batch, time, labels)`.
        optimizer: An optax optimizer.
        epochs: The maximum number of passes over the data.
        batch_size: The number of rows in a step. None means all, so that an epoch is one step.
        c2: The L2 penalty.
        dropout: The dropout rate of the lower layers' outputs.
        input_dropout: The dropout rate of the observations.
        context_shuffling: The fraction of the rows whose frames are put in a new random order in each epoch. A run of
            equal labels stays together. It keeps the stack from memorizing label sequences, but suits only frames
            that can be read without their neighbors. It needs a chain without constraints.
        supervision: The weight of the frame-level log-likelihood (eq. 6) of each lower layer with one state per label.
        averaging: The decay of the exponential moving average of the weights, which is what is returned. With 0, the
            average equals the last weights.
        dev: Validation inputs and labels. The epoch with the fewest errors on them is returned, and ties go to the
            higher likelihood.
        dev_decoding: The decision rule whose errors count, as in `measure`.
        patience: With `dev`, training stops after this many epochs without improvement.
        measure_objective: If false, the result's objective is the `loss` of the returned epoch, which saves a pass.
        checkpoint: A directory to which the state is saved after each epoch. The same call resumes from it, with the
            same result.
        seed: The seed for shuffling and dropout.
        mesh: The devices over which the rows of each step are sharded, from `batching.devices.mesh_of`.
        callbacks: Functions that receive each new history row.
        block_stream: Data to train on instead of `inputs` and `labels`, which must be one of its blocks. They then only
            give the number of labels per row, and the data of `measure_objective`.

    Returns:
        The weights and the `Result`. Its objective is the sum above at the returned weights, and its `iterations` is
        the number of steps. Its history has a row per epoch with `epoch`, `loss` (also as `objective`) and, with `dev`,
        `dev_loss` and `dev_error`. Those values are means per label.

    Raises:
        InputError: An argument is invalid, or the fit would not fit in memory.
        ModelError: `checkpoint` holds a model or another run's checkpoint.
    """
    labels = prepare_labels(spec, inputs, labels)
    check_non_negative(c2=c2, supervision=supervision)
    check_argument(0 <= dropout < 0.99, "dropout", "in [0, 0.99)", dropout)
    check_argument(0 <= input_dropout < 0.99, "input_dropout", "in [0, 0.99)", input_dropout)
    check_argument(0 <= context_shuffling <= 1, "context_shuffling", "in [0, 1]", context_shuffling)
    if context_shuffling and (spec.pooled or spec.constraints is not None):
        raise InputError("context_shuffling needs a top layer that is a chain without constraints")
    check_argument(0 <= averaging < 1, "averaging", "in [0, 1)", averaging)
    check_argument(epochs >= 1, "epochs", ">= 1", epochs)
    check_argument(patience >= 1, "patience", ">= 1", patience)
    check_argument(batch_size is None or batch_size >= 1, "batch_size", "None or >= 1", batch_size)
    check_size(spec, inputs, None)

    inputs = inputs.replace(mask=inputs.live, transposed=None)
    if dev:
        dev = devices.replicate((dev[0], prepare_labels(spec, *dev)), mesh)
    row_count = len(labels) if block_stream is None else _count_used_rows(inputs)
    label_count = _count_labels(spec, inputs)
    rows_per_step = min(row_count, batch_size or row_count)
    hyperparameters = _Hyperparameters(
        c2_per_label=c2 / (label_count if block_stream is None else block_stream.label_count),
        labels_per_step=label_count * rows_per_step / row_count,
        dropout_rates=(input_dropout, dropout) if dropout or input_dropout else None,
        supervision=float(supervision),
        averaging=float(averaging),
    )
    run_identity = (
        dataclasses.astuple(spec),
        params,
        inputs,
        labels,
        dev,
        rows_per_step,
        hyperparameters,
        context_shuffling,
        dev_decoding,
        patience,
        seed,
        block_stream and block_stream.fingerprint,
    )
    check_same_run(run_identity, mesh)
    checkpoint_store = None
    if checkpoint is not None:
        optimizer_fingerprint = compute_optimizer_fingerprint(optimizer, params)
        checkpoint_store = Checkpoint(checkpoint, (run_identity, optimizer_fingerprint), mesh)
    host_data = (inputs, labels)
    inputs, labels = devices.replicate(host_data, mesh)

    def read_blocks(epoch: int) -> Iterator[tuple[PyTree, int]]:
        """Yields each block `(inputs, labels)` with the number of its rows to train on."""
        if block_stream is None:
            yield host_data if context_shuffling else (inputs, labels), row_count
            return
        for block_inputs, block_labels in block_stream.read_blocks(epoch):
            yield (block_inputs, prepare_labels(spec, block_inputs, block_labels)), _count_used_rows(block_inputs)

    def run_epoch(state: FinetuningState, epoch: int) -> tuple[FinetuningState, optim.Metrics]:
        shuffling_rng = np.random.default_rng([seed, epoch, 1])
        total_loss = 0.0
        total_row_count = 0
        for (block_inputs, block_labels), used_row_count in read_blocks(epoch):
            row_indices_by_step = _shuffle_into_batches(used_row_count, len(block_labels), rows_per_step, seed, epoch)
            if context_shuffling:
                block_inputs, block_labels = shuffle_contexts(
                    shuffling_rng, block_inputs, block_labels, context_shuffling
                )
            if context_shuffling or block_stream is not None:
                block_inputs, block_labels = devices.replicate((block_inputs, block_labels), mesh)
            run_steps = functools.partial(
                _run_steps, spec, optimizer, mesh, block_inputs, block_labels, hyperparameters, np.uint32(seed)
            )
            step_count = batching.ceil_div(used_row_count, rows_per_step)
            for start_step in range(0, step_count, _MAX_STEPS_PER_CALL):
                stop_step = min(step_count, start_step + _MAX_STEPS_PER_CALL)
                state, loss_sum = run_steps(state, row_indices_by_step, start_step, stop_step)
                total_loss += float(loss_sum)
            total_row_count += used_row_count
        loss = total_loss * rows_per_step / total_row_count
        metrics: optim.Metrics = {"objective": loss, "epoch": epoch, "loss": loss}
        if dev:
            dev_inputs, dev_labels = dev
            dev_metric_sums = measure(spec, state.averaged_params, dev_inputs, dev_labels, mesh, dev_decoding).sum(1)
            metrics["dev_loss"], metrics["dev_error"] = (dev_metric_sums / _count_labels(spec, dev_inputs)).tolist()
        return state, metrics

    best_state, result = optim.run_loop(
        run_epoch,
        _init_state(params, optimizer),
        description="fine-tuning",
        unit="epochs",
        max_iterations=epochs,
        stopping_rule=optim.EarlyStopping(get_validation_rank, patience) if dev else None,
        best_key=get_validation_rank,
        trim_best_state=lambda state: state._replace(params=(), optimizer_state=()),
        checkpoint=checkpoint_store,
        prepare_state=functools.partial(devices.replicate, mesh=mesh),
        callbacks=callbacks,
    )
    best_params = best_state.averaged_params
    objective = result.objective
    if measure_objective:
        row_losses, _ = measure(spec, best_params, inputs, labels, mesh)
        objective = float(row_losses.sum(dtype=float)) + c2 * float(_compute_squared_norm(best_params))
    labels_per_epoch = label_count if block_stream is None else block_stream.labels_per_epoch
    steps_per_epoch = batching.ceil_div(row_count * labels_per_epoch // label_count, int(rows_per_step))
    result = dataclasses.replace(
        result,
        objective=objective,
        iterations=result.iterations * steps_per_epoch,
        status=result.status if np.isfinite(objective) else "failed",
    )
    return devices.to_local(best_params, mesh), result


def _count_labels(spec: StackSpec, inputs: Inputs) -> int:
    frame_mask = np.asarray(inputs.live)
    return int((frame_mask.any(-1) if spec.pooled else frame_mask).sum())


def _count_used_rows(inputs: Inputs) -> int:
    """Counts the rows up to the last one that has an unmasked frame."""
    return int(np.flatnonzero(np.asarray(inputs.live).any(-1))[-1]) + 1


def get_validation_rank(row: optim.HistoryRow) -> tuple[float, float]:
    """Ranks an epoch. Without validation data all epochs tie, so the last one that did not diverge is the best."""
    return row.get("dev_error", 0), row.get("dev_loss", 0)


def _shuffle_into_batches(
    row_count: int, padded_row_count: int, batch_size: int, seed: int, epoch: int
) -> Int[np.ndarray, "steps rows"]:
    """Returns each step's rows, padded with -1. Only `seed` and `epoch` set the order, so a resumed run repeats it."""
    row_order = np.random.default_rng([seed, epoch - 1]).permutation(row_count)
    padding_size = batching.round_up(padded_row_count, batch_size) - row_count
    return np.pad(row_order, (0, padding_size), constant_values=-1).reshape(-1, batch_size)


def _run_steps(
    spec: StackSpec,
    optimizer: "optax.GradientTransformation",
    mesh: Mesh | None,
    inputs: Inputs,
    labels: ArrayLike,
    hyperparameters: _Hyperparameters,
    seed: np.uint32,
    state: FinetuningState,
    row_indices_by_step: Int[np.ndarray, "steps rows"],
    start_step: int,
    stop_step: int,
) -> tuple[FinetuningState, Float[Array, ""]]:
    """Calls `_run_padded_steps` with bucketed numbers of rows and of steps. No step reads the padding."""
    if mesh is None:
        inputs, labels = pad_rows_to_bucket(inputs, labels)
    padded_step_count = batching.round_up_to_bucket(len(row_indices_by_step), minimum=_MAX_STEPS_PER_CALL)
    padded_indices = batching.pad_rows(row_indices_by_step, 0, padded_step_count)
    return _run_padded_steps(
        spec, optimizer, mesh, inputs, labels, hyperparameters, seed, state, padded_indices, start_step, stop_step
    )


_init_state = jit.quick_jit(init_finetuning, static_argnums=1)
_compute_squared_norm = jit.quick_jit(compute_squared_norm)


@functools.partial(jit.stored_jit, static_argnums=(0, 1, 2))
def _run_padded_steps(
    spec: StackSpec,
    optimizer: "optax.GradientTransformation",
    mesh: Mesh | None,
    inputs: Inputs,
    labels: Array,
    hyperparameters: _Hyperparameters,
    seed: Int[Array, ""],
    state: FinetuningState,
    row_indices_by_step: Int[Array, "steps rows"],
    start_step: int,
    stop_step: int,
) -> tuple[FinetuningState, Float[Array, ""]]:
    """Runs the optimizer steps in `range(start_step, stop_step)`. Returns the state and the sum of the losses."""

    def run_step(batch_index: Array, carry: tuple[FinetuningState, Array]) -> tuple[FinetuningState, Array]:
        state, loss_sum = carry
        row_indices = row_indices_by_step[batch_index]
        batch_inputs = inputs.take_rows(row_indices)
        batch_inputs = batch_inputs.replace(mask=batch_inputs.live & (row_indices >= 0)[:, None])
        batch_inputs, batch_labels = devices.constrain_row_sharding((batch_inputs, labels[row_indices]), mesh)
        dropout = None
        if hyperparameters.dropout_rates is not None:
            dropout = model.Dropout(jax.random.key(seed), *hyperparameters.dropout_rates)
        state, loss = run_finetuning_step(
            spec,
            optimizer,
            state,
            batch_inputs,
            batch_labels,
            dropout=dropout,
            c2=hyperparameters.c2_per_label,
            supervision=hyperparameters.supervision,
            averaging=hyperparameters.averaging,
            label_count=hyperparameters.labels_per_step,
        )
        return devices.constrain_replicated((state, loss_sum + loss), mesh)

    return devices.constrain_replicated(lax.fori_loop(start_step, stop_step, run_step, (state, jnp.zeros(()))), mesh)


def compute_optimizer_fingerprint(optimizer: "optax.GradientTransformation", params: Params) -> str:
    """Identifies an optimizer, whose settings are opaque, by the length of its step on a fixed problem."""
    return f"{_measure_first_step(optimizer, params):.2g}"


@functools.partial(jit.stored_jit, static_argnums=0)
def _measure_first_step(optimizer: "optax.GradientTransformation", params: Params) -> Float[Array, ""]:
    squared_norm, gradient = jax.value_and_grad(compute_squared_norm)(params)
    new_params, _ = optim.optax_step(
        optimizer, params, optimizer.init(params), compute_squared_norm, squared_norm, gradient
    )
    return compute_squared_norm(jax.tree.map(jnp.subtract, new_params, params))
