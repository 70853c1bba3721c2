"""Applies a fitted stack to ragged sequences with JAX: the compiled queries, and their batching."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from dscrf_jax import batching, chain, jit, model, progress
from dscrf_jax.features import Frames, Pipeline
from dscrf_jax.model import Inputs, LayerSpec, Params, StackSpec
from dscrf_jax.prediction import GainMatrix, choose_frames_per_batch

_MIN_LARGE_JOB_FRAMES = 8192
_LARGE_JOB_ROW_LENGTH = 128  # A minimum row length, with which nearly all large jobs share one compiled shape.


class JaxInference:
    """Implements `prediction.Inference` with compiled queries."""

    def __init__(self, spec: StackSpec, params: Params, pipeline: Pipeline) -> None:
        self._spec = spec
        self._params = params
        self._pipeline = pipeline

    def decode_paths(self, frames: Frames, gain_matrix: GainMatrix) -> list[list[int]]:
        return [path.tolist() for path in self._map_frames(functools.partial(decode_paths, gain_matrix), frames)]

    def compute_posteriors(self, frames: Frames) -> list[np.ndarray]:
        return self._map_frames(compute_top_posteriors, frames)

    def decode_spans(
        self, frames: Frames, gain_matrix: GainMatrix, continues_span: Bool[np.ndarray, "states states"]
    ) -> list[np.ndarray]:
        return self._map_frames(functools.partial(decode_spans, gain_matrix, continues_span), frames)

    def compute_log_probabilities(self, frames: Frames, candidates: Bool[np.ndarray, "frames states"]) -> list[float]:
        pins = np.ones_like(candidates) if frames.pins is None else frames.pins
        # As part of the pins, the candidates are laid out in the batches with them.
        frames = dataclasses.replace(pad_slots(frames, self._pipeline), pins=np.stack([pins, candidates], 1))
        return list(map(float, map_sequences(compute_log_probabilities, self._spec, self._params, frames)))

    def _map_frames(
        self, query_function: Callable[[StackSpec, Params, Inputs], Array], frames: Frames
    ) -> list[np.ndarray]:
        return map_frames(query_function, self._spec, self._params, pad_slots(frames, self._pipeline))


def pad_slots(frames: Frames, pipeline: Pipeline) -> Frames:
    """Pads the slots of feature dicts, whose number varies between calls, so that few shapes are compiled."""
    return frames.with_usual_slots() if pipeline.kind == "dicts" else frames


def map_frames(
    query_function: Callable[[StackSpec, Params, Inputs], Array], spec: StackSpec, params: Params, frames: Frames
) -> list[np.ndarray]:
    """Runs a query that has an output per frame, on packed batches of a few shapes.

    Args:
        query_function: Returns an array with leading shape `(rows, time)`.
        spec: The stack.
        params: Its weights.
        frames: The encoded sequences.

    Returns:
        For each sequence, its outputs with leading shape `(length,)`.
    """
    frame_count = int(frames.lengths.sum())
    if len(frames.lengths) == 1:
        return [np.asarray(query_function(spec, params, Inputs.alone(frames)))[0, :frame_count].copy()]
    min_row_length = _LARGE_JOB_ROW_LENGTH if frame_count > _MIN_LARGE_JOB_FRAMES else 1
    batches = batching.pack(frames.lengths, longest=min_row_length).batches(choose_frames_per_batch(spec))
    dispatched_batches = (
        (batch_layout, query_function(spec, params, Inputs.packed(frames, batch_layout))) for batch_layout in batches
    )
    frame_outputs = np.zeros(0)
    with progress.create_bar("predicting", "tokens", frame_count) as progress_bar:
        for batch_layout, batch_outputs in _prefetch_one(dispatched_batches):
            if not len(frame_outputs):
                frame_outputs = np.empty((frame_count, *batch_outputs.shape[2:]), batch_outputs.dtype)
            batch_layout.scatter(np.asarray(batch_outputs), frame_outputs)
            progress_bar.update(int(batch_layout.mask.sum()))
    return batching.split_sequences(frame_outputs, frames.lengths)


def map_sequences(
    query_function: Callable[[StackSpec, Params, Inputs], Array | tuple[Array, ...]],
    spec: StackSpec,
    params: Params,
    frames: Frames,
    path_count: int = 1,
) -> list[Any]:
    """Runs a query that has an output per sequence, on batches with one sequence per row.

    Args:
        query_function: Returns an array, or a tuple of arrays, with leading shape `(rows,)`.
        spec: The stack.
        params: Its weights.
        frames: The encoded sequences.
        path_count: The number of paths that the query computes per sequence. Batches are smaller by that factor.

    Returns:
        For each sequence, its row of the array, or the tuple of its rows.
    """
    sequence_outputs: list[Any] = [None] * len(frames.lengths)
    frames_per_batch = choose_frames_per_batch(spec) // path_count
    for sequence_indices, batch_layout in batching.batch_by_length(frames.lengths, frames_per_batch):
        batch_outputs = jax.device_get(query_function(spec, params, Inputs.packed(frames, batch_layout)))
        for row, sequence_index in enumerate(sequence_indices.tolist()):
            if isinstance(batch_outputs, tuple):
                sequence_outputs[sequence_index] = tuple(array[row] for array in batch_outputs)
            else:
                sequence_outputs[sequence_index] = batch_outputs[row]
    return sequence_outputs


@functools.partial(jit.stored_jit, static_argnums=0)
def compute_top_posteriors(spec: StackSpec, params: Params, inputs: Inputs) -> Float[Array, "rows _ states"]:
    """Returns the posteriors of the top layer's states: per frame, or once per row for a pooled layer."""
    return model.posteriors(spec, params, inputs)[-1]


@functools.partial(jit.stored_jit, static_argnums=0)
def compute_hidden_posteriors(spec: StackSpec, params: Params, inputs: Inputs) -> Float[Array, "rows time units"]:
    """Returns the concatenated posteriors of all layers below the top one."""
    # The top layer is not evaluated. It is replaced because a pooled one would reject packed rows.
    lower_spec = dataclasses.replace(spec, layers=(*spec.layers[:-1], LayerSpec(chain=True)))
    emissions_by_layer = model.activations(lower_spec, params[:-1], inputs).emissions
    posteriors = [
        model.layer_posteriors(layer_params, inputs, emissions, layer.groups)
        for layer, layer_params, emissions in zip(spec.layers, params, emissions_by_layer, strict=False)
    ]
    return jnp.concatenate(posteriors, -1)


def _decode_paths(gain_matrix: GainMatrix, spec: StackSpec, params: Params, inputs: Inputs) -> Int[Array, "rows time"]:
    """Returns the Viterbi paths, or the allowed paths with the highest expected gain."""
    if gain_matrix is None:
        return model.decode(spec, params, inputs)
    scores = model.scores(spec, params, inputs)
    return chain.posterior_decode(*scores, gain=gain_matrix, mask=inputs.mask, resets=inputs.resets)


decode_paths = jit.quick_jit(_decode_paths, static_argnums=1)


@functools.partial(jit.stored_jit, static_argnums=2)
def decode_spans(
    gain_matrix: GainMatrix,
    continues_span: Bool[ArrayLike, "states states"],
    spec: StackSpec,
    params: Params,
    inputs: Inputs,
) -> Float[Array, "rows time 2"]:
    """Returns each frame's decoded state, and the probability of the span that starts there."""
    paths = _decode_paths(gain_matrix, spec, params, inputs)
    scores = model.scores(spec, params, inputs)
    confidences = chain.span_confidence(*scores, paths, continues_span, mask=inputs.mask, resets=inputs.resets)
    return jnp.stack([paths, confidences], -1)


@functools.partial(jit.stored_jit, static_argnums=(0, 1))
def decode_nbest(
    path_count: int, spec: StackSpec, params: Params, inputs: Inputs
) -> tuple[Int[Array, "rows paths time"], Float[Array, "rows paths"]]:
    """Returns the best paths and their log-probabilities, which are `-inf` where there are too few allowed paths."""
    scores = model.scores(spec, params, inputs)
    paths, path_scores = chain.nbest(*scores, path_count, mask=inputs.mask)
    best_log_probabilities = chain.log_likelihood(*scores, paths[:, 0], mask=inputs.mask)
    log_probabilities = best_log_probabilities[:, None] + (path_scores - path_scores[:, :1])
    return paths, jnp.where(path_scores > -np.inf, log_probabilities, -np.inf)


@functools.partial(jit.stored_jit, static_argnums=(0, 1))
def sample_paths(
    path_count: int, spec: StackSpec, params: Params, inputs: Inputs, seed: int
) -> Int[Array, "rows paths time"]:
    """Draws independent paths from the posterior of each row."""
    scores = model.scores(spec, params, inputs)
    keys = jax.random.split(jax.random.key(seed), path_count)
    return jax.vmap(lambda key: chain.sample(key, *scores, mask=inputs.mask), out_axes=1)(keys)


@functools.partial(jit.stored_jit, static_argnums=0)
def compute_log_probabilities(spec: StackSpec, params: Params, inputs: Inputs) -> Float[Array, " rows"]:
    """Returns the log-probability of the candidates, which are stacked onto the pins, given those."""
    assert inputs.pins is not None
    pins = inputs.pins[:, :, 0]
    candidates = inputs.pins[:, :, 1]
    return model.log_likelihood(spec, params, inputs.replace(pins=pins), candidates)


@functools.partial(jit.stored_jit, static_argnums=0)
def compute_entropies(spec: StackSpec, params: Params, inputs: Inputs) -> Float[Array, " rows"]:
    """Returns the entropy of each row's distribution over paths, in nats."""
    return chain.entropy(*model.scores(spec, params, inputs), mask=inputs.mask)


def _prefetch_one[Item](items: Iterable[Item]) -> Iterator[Item]:
    """Yields each item after the next one is created, so that JAX computes a batch while the previous one is read."""
    pending_items: list[Item] = []
    for item in items:
        pending_items.append(item)
        if len(pending_items) > 1:
            yield pending_items.pop(0)
    yield from pending_items
