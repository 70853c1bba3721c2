"""Layer-wise supervised training: section 3 of Yu, Deng and Wang, whose equation numbers are used here."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Int

from dscrf_jax import batching, jit, model, optim
from dscrf_jax.batching import devices
from dscrf_jax.errors import InputError
from dscrf_jax.model import Inputs, LayerParams, LayerSpec, Params, StackSpec
from dscrf_jax.serialization import PathLike
from dscrf_jax.training._checks import check_non_negative, check_size, prepare_labels
from dscrf_jax.training._layer_fit.feature_counts import Shard, Support, find_sequence_starts
from dscrf_jax.training._layer_fit.trainer import LayerTrainer
from dscrf_jax.validation import check_argument

_jitted_layer_inputs = jit.quick_jit(model.layer_inputs, static_argnums=0)


def layerwise(
    spec: StackSpec,
    inputs: Inputs,
    labels: Int[ArrayLike, "batch ..."] | Bool[ArrayLike, "batch time labels"],
    *,
    fixed: Params = (),
    start: Params | None = None,
    c1: float = 0.0,
    c2: float = 1.0,
    dense_c2: float | None = None,
    folds: int = 0,
    support: Support = Support(),
    optimizer: optim.Lbfgs = optim.Lbfgs(),
    lower_optimizer: optim.Lbfgs | None = None,
    seed: int | None = 0,
    mesh: Mesh | None = None,
    checkpoint: PathLike | None = None,
    callbacks: Sequence[optim.Callback] = (),
) -> tuple[Params, optim.Result]:
    """Trains each layer in turn on the labels by L-BFGS, with the layers below it fixed.

    The top layer minimizes `-sum log p(y | x) + c1 sum|w| + c2 sum w^2` (eq. 3, with `sigma^2 = 1 / (2 c2)`). Lower
    layers use the frame-level log-likelihood `sum_t log p(y_t | x)` instead (eq. 6).

    Reference: Yu, Deng and Wang, "Learning in the Deep-Structured Conditional Random Fields", section 3.

    Args:
        spec: The stack. Every layer that is not in `fixed` must have one state per label.
        inputs: The observations, with leading axes `(batch, time)`.
        labels: Integers of shape `(batch, time)`, or `(batch,)` for a pooled stack. Partial labels are boolean
            candidates of shape `(batch, time, labels)`.
        fixed: The weights of the lowest layers, such as pre-trained hidden ones. Only the layers above are trained.
        start: The initial weights of all layers, instead of zeros. Sparse attributes that do not occur in the data
            keep these weights.
        c1: The L1 penalty.
        c2: The L2 penalty.
        dense_c2: The L2 penalty of the weights of the dense observations, if it is not `c2`.
        folds: The number of cross-fitting folds, or 0 for none. With folds, each layer is trained on posteriors that
            the layers below computed for held-out sequences. This corrects for a layer's overconfidence on its own
            training data.
        support: The attribute-label pairs and transitions that get a weight.
        optimizer: The L-BFGS settings.
        lower_optimizer: The settings for the layers below the top, if they differ from `optimizer`.
        seed: The seed that assigns sequences to folds.
        mesh: The devices over which the rows are sharded, from `batching.devices.mesh_of`.
        checkpoint: A directory for the optimizer's state. The same call resumes from it, with the same result.
        callbacks: Functions that receive each new history row.

    Returns:
        The weights of all layers, and the top layer's `Result` with each trained layer's in `stages`. Its status is
        `"failed"` if any fit failed.

    Raises:
        InputError: An argument is invalid, or the fit would not fit in memory.
        ModelError: `checkpoint` holds a model or another run's checkpoint.
    """
    labels = prepare_labels(spec, inputs, labels)
    check_non_negative(c1=c1, c2=c2, dense_c2=dense_c2 or 0)
    if start:
        model.check_params(spec, start)
    check_argument(folds >= 0 and folds != 1, "folds", "0 (no cross-fitting) or >= 2", folds)
    top_layer_index = len(spec.layers) - 1
    if len(fixed) > top_layer_index or any(layer.states for layer in spec.layers[len(fixed) : top_layer_index]):
        raise InputError(
            "layer-wise training needs at least one layer above those in fixed, and each must have one state per "
            f"label (states=None); got {len(fixed)} fixed layers and states={[layer.states for layer in spec.layers]}"
        )
    check_size(spec, inputs, support)

    inputs = inputs.replace(mask=np.asarray(inputs.live), transposed=None)
    held_out_masks = _assign_folds(inputs, folds, seed) if len(fixed) < top_layer_index else []
    lower_outputs: list[ArrayLike] = [*model.activations(spec, tuple(fixed), inputs).outputs] if fixed else []
    params = list(fixed)
    stage_results = []
    fold_results = []
    for layer_index in range(len(fixed), len(spec.layers)):
        layer = spec.layers[layer_index]
        layer_inputs = _compute_layer_inputs(layer, inputs, lower_outputs)
        frame_mask = np.asarray(layer_inputs.mask)
        layer_labels = np.broadcast_to(labels[..., None], frame_mask.shape) if spec.pooled else labels
        lbfgs_settings = optimizer if layer_index == top_layer_index else lower_optimizer or optimizer
        trainer = LayerTrainer(
            spec=spec,
            layer_index=layer_index,
            c1=c1,
            c2=c2,
            support=support,
            settings=lbfgs_settings,
            start=start[layer_index] if start else None,
            mesh=mesh,
            checkpoint_directory=checkpoint,
            callbacks=callbacks,
            dense_c2=dense_c2,
        )
        layer_params, result = trainer.fit([(layer_inputs, layer_labels)])
        params.append(layer_params)
        stage_results.append(result)
        if layer_index == top_layer_index:
            trainer.release_layout()
            break

        layer_output = np.asarray(_compute_layer_output(layer_params, layer_inputs, layer.log))
        for fold_number, is_held_out in enumerate(held_out_masks, 1):
            fold_inputs = layer_inputs.replace(mask=frame_mask & ~is_held_out)
            fold_params, fold_result = trainer.fit([(fold_inputs, layer_labels)], fold_number)
            fold_results.append(fold_result)
            fold_output = _compute_layer_output(fold_params, layer_inputs, layer.log)
            layer_output = np.where(is_held_out[..., None], fold_output, layer_output)
        lower_outputs.append(layer_output)

    has_failed = any(stage.status == "failed" for stage in (*stage_results, *fold_results))
    status = "failed" if has_failed else result.status
    return tuple(params), dataclasses.replace(result, status=status, stages=tuple(stage_results))


def streamed(
    spec: StackSpec,
    shards: batching.Spool,
    *,
    start: Params | None = None,
    c1: float = 0.0,
    c2: float = 1.0,
    dense_c2: float | None = None,
    support: Support = Support(),
    optimizer: optim.Lbfgs = optim.Lbfgs(),
    mesh: Mesh | None = None,
    is_partitioned: bool = False,
    checkpoint: PathLike | None = None,
    callbacks: Sequence[optim.Callback] = (),
) -> tuple[Params, optim.Result]:
    """Trains a single chain layer as `layerwise` does, on data that stays on disk.

    Args:
        spec: A stack of one chain layer.
        shards: At least one `(inputs, labels)` pair. Their shapes may differ.
        start: The initial weights, instead of zeros.
        c1: The L1 penalty.
        c2: The L2 penalty.
        dense_c2: The L2 penalty of the weights of the dense observations, if it is not `c2`.
        support: The attribute-label pairs and transitions that get a weight.
        optimizer: The L-BFGS settings.
        mesh: The devices over which the rows are sharded.
        is_partitioned: Whether each process of `mesh` has its own part of the data in `shards`, instead of all of it.
        checkpoint: A directory for the optimizer's state. The same call resumes from it, with the same result.
        callbacks: Functions that receive each new history row.

    Returns:
        The weights and the `Result`.

    Raises:
        InputError: An argument is invalid, or the fit would not fit in memory.
        ModelError: `checkpoint` holds a model or another run's checkpoint.
    """
    check_non_negative(c1=c1, c2=c2, dense_c2=dense_c2 or 0)
    if start:
        model.check_params(spec, start)
    if len(spec.layers) > 1 or spec.pooled or not len(shards):
        raise InputError(
            "streamed training needs a single chain layer and at least one shard, "
            f"got {len(spec.layers)} layers with pooled={spec.pooled} and {len(shards)} shards"
        )

    def prepare_shard(shard: Shard) -> Shard:
        inputs, labels = shard
        labels = prepare_labels(spec, inputs, labels)
        inputs = inputs.replace(mask=np.asarray(inputs.live), transposed=None)
        check_size(spec, inputs, support)
        return _compute_layer_inputs(spec.layers[0], inputs, []), labels

    trainer = LayerTrainer(
        spec=spec,
        layer_index=0,
        c1=c1,
        c2=c2,
        support=support,
        settings=optimizer,
        start=start[0] if start else None,
        mesh=devices.get_local_mesh(mesh) if is_partitioned else mesh,
        checkpoint_directory=checkpoint,
        callbacks=callbacks,
        dense_c2=dense_c2,
        partition_mesh=mesh if is_partitioned else None,
    )
    layer_params, result = trainer.fit(shards.map_items(prepare_shard))
    return (layer_params,), dataclasses.replace(result, stages=(result,))


def _compute_layer_inputs(layer: LayerSpec, inputs: Inputs, lower_outputs: list[ArrayLike]) -> Inputs:
    """Returns what the layer reads, as NumPy arrays. A layer that reads only the observations compiles nothing."""
    if lower_outputs or layer.reads_neighbors or layer.pooled:
        inputs = _jitted_layer_inputs(layer, inputs, lower_outputs)
    return jax.device_get(inputs)


@functools.partial(jit.quick_jit, static_argnums=2)
def _compute_layer_output(params: LayerParams, inputs: Inputs, use_log_posteriors: bool) -> Array:
    return model.layer_posteriors(params, inputs, model.layer_emissions(params, inputs), log=use_log_posteriors)


def _assign_folds(inputs: Inputs, fold_count: int, seed: int | None) -> list[np.ndarray]:
    """Returns each fold's mask of held-out frames. There are no folds if there is only one sequence."""
    frame_mask = np.asarray(inputs.mask)
    is_sequence_start = np.zeros_like(frame_mask)
    is_sequence_start[frame_mask] = find_sequence_starts(inputs, np.flatnonzero(frame_mask))
    sequence_count = int(is_sequence_start.sum())
    fold_count = min(fold_count, sequence_count)
    if fold_count < 2:
        return []
    fold_by_sequence = np.random.default_rng(seed).permutation(sequence_count) % fold_count
    fold_by_frame = fold_by_sequence[np.cumsum(is_sequence_start) - 1].reshape(frame_mask.shape)
    return [frame_mask & (fold_by_frame == fold) for fold in range(fold_count)]
