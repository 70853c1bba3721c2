"""Applies a fitted stack to ragged sequences with NumPy: the backend of the score functions, and the queries."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from dscrf_jax import model
from dscrf_jax._array_types import Bool, Float, Int, Shaped
from dscrf_jax.batching import segment_offsets, segment_positions, split_sequences
from dscrf_jax.features import Frames
from dscrf_jax.model import NumpyInputs, NumpyLayerParams, StackSpec
from dscrf_jax.prediction import _recursions, _short_chain
from dscrf_jax.prediction._recursions import Lattice, Messages

# The gain of answering each state (column) for each true state (row). None selects Viterbi decoding.
type GainMatrix = Shaped[np.ndarray, "states states"] | None

_FRAMES_PER_BATCH = 16_384
_TRANSITION_SCORES_PER_BATCH = 2**22
_GATHERED_WEIGHTS_PER_BLOCK = 2**17  # A block fits in the processor's cache.


def choose_frames_per_batch(spec: StackSpec) -> int:
    """Input-dependent transitions need a matrix per frame, so such models get smaller batches."""
    if spec.move_height(-1):
        return min(_FRAMES_PER_BATCH, _TRANSITION_SCORES_PER_BATCH // spec.labels**2)
    return _FRAMES_PER_BATCH


class NumpyInference:
    """Implements `Inference` with NumPy. It is thread-safe, and does not copy the weights."""

    def __init__(self, spec: StackSpec, params: Sequence[NumpyLayerParams]) -> None:
        model.check_params(spec, params)
        top_params = model.apply_constraints(_BACKEND, params[-1], spec.constraints)
        assert top_params.transitions is not None
        self._spec = spec
        self._params = (*params[:-1], top_params)
        self._dtype = top_params.transitions.dtype
        self._short_chain = None
        if top_params.moves is None and spec.labels <= _short_chain.MAX_LABELS:
            self._short_chain = _short_chain.ShortChain(top_params.transitions, *_get_boundary_scores(top_params))
        is_sparse_linear = len(params) == 1 and top_params.dense is None and spec.layers[0].attributes is None
        self._linear_weights = top_params.sparse if is_sparse_linear else None

    def decode_paths(self, frames: Frames, gain_matrix: GainMatrix) -> list[list[int]]:
        """Implements `Inference.decode_paths`."""
        if gain_matrix is None and (path := self._decode_linear_sequence(frames)) is not None:
            return [path]
        paths = self._map_frames(lambda lattice: self._decode_lattice(lattice, gain_matrix), frames)
        return [path.tolist() for path in paths]

    def compute_posteriors(self, frames: Frames) -> list[np.ndarray]:
        """Implements `Inference.compute_posteriors`."""
        return self._map_frames(
            lambda lattice: self._compute_messages(lattice).compute_marginals().astype(self._dtype), frames
        )

    def decode_spans(
        self, frames: Frames, gain_matrix: GainMatrix, continues_span: Bool[np.ndarray, "states states"]
    ) -> list[np.ndarray]:
        """Implements `Inference.decode_spans`."""

        def decode_batch(lattice: Lattice) -> np.ndarray:
            messages = self._compute_messages(lattice)
            labels = self._decode_lattice(lattice, gain_matrix, messages)
            confidences = _recursions.compute_span_confidences(lattice, messages, labels, continues_span)
            return np.stack([labels, confidences], 1, dtype=self._dtype)

        return self._map_frames(decode_batch, frames)

    def compute_log_probabilities(self, frames: Frames, candidates: Bool[np.ndarray, "frames states"]) -> list[float]:
        """Implements `Inference.compute_log_probabilities`."""
        log_probabilities = np.zeros(len(frames.lengths))
        with np.errstate(all="ignore"):
            for sequence_slice, frame_slice, lattice in self._iterate_lattices(frames):
                normalized = lattice.normalize_emissions()
                candidate_emissions = np.where(candidates[frame_slice], normalized.emissions, -np.inf)
                log_weights = _recursions.compute_log_partitions(normalized._replace(emissions=candidate_emissions))
                log_probabilities[sequence_slice] = log_weights - _recursions.compute_log_partitions(normalized)
        return log_probabilities.tolist()

    @np.errstate(all="ignore")
    def _decode_linear_sequence(self, frames: Frames) -> list[int] | None:
        """The fast path for one sequence under a linear model of sparse features, which sets up no batch."""
        if self._linear_weights is None or self._short_chain is None or len(frames.lengths) != 1:
            return None
        if frames.ids is None or not len(frames.ids) or frames.pins is not None or frames.overflow is not None:
            return None
        emissions = _sum_weight_rows(self._linear_weights, frames.ids, frames.values)
        (params,) = self._params
        if params.bias is not None:
            emissions += params.bias
        if (path := self._short_chain.find_best_path(emissions)) is not None:
            return path
        assert params.transitions is not None
        lattice = Lattice(emissions, params.transitions, *_get_boundary_scores(params), frames.lengths)
        return _recursions.find_best_paths(lattice).tolist()

    def _decode_lattice(
        self, lattice: Lattice, gain_matrix: GainMatrix, messages: Messages | None = None
    ) -> Int[np.ndarray, " frames"]:
        if gain_matrix is not None:
            marginals = (messages or self._compute_messages(lattice)).compute_marginals()
            return _recursions.find_best_paths(_build_gain_lattice(lattice, marginals @ gain_matrix))
        if self._short_chain is not None and len(lattice.lengths) == 1:
            path = self._short_chain.find_best_path(lattice.emissions)
            if path is not None:
                return np.array(path)
        return _recursions.find_best_paths(lattice)

    def _compute_messages(self, lattice: Lattice) -> Messages:
        messages = None
        if self._short_chain is not None and len(lattice.lengths) == 1:
            messages = self._short_chain.compute_messages(lattice.emissions)
        return messages or _recursions.compute_messages(lattice)

    def _map_frames(self, query_function: Callable[[Lattice], np.ndarray], frames: Frames) -> list[np.ndarray]:
        """Runs a query that has an output per frame on each batch, and returns the outputs of each sequence."""
        sequence_outputs = [np.zeros(0)] * len(frames.lengths)
        with np.errstate(all="ignore"):
            for sequence_slice, _, lattice in self._iterate_lattices(frames):
                sequence_outputs[sequence_slice] = split_sequences(query_function(lattice), lattice.lengths)
        return sequence_outputs

    def _iterate_lattices(self, frames: Frames) -> Iterator[tuple[slice, slice, Lattice]]:
        """Yields the slices of the sequences and of the frames of each batch that has frames, and its scores."""
        offsets = segment_offsets(frames.lengths)
        frames_per_batch = choose_frames_per_batch(self._spec)
        start = 0
        while offsets[start] < offsets[-1]:
            stop = min(int(offsets.searchsorted(offsets[start] + frames_per_batch)), len(frames.lengths))
            lengths = frames.lengths[start:stop]
            frame_slice = slice(offsets[start], offsets[stop])
            inputs = _select_inputs(frames, frame_slice, lengths, self._dtype)
            model.check_inputs(self._spec, inputs)
            emissions, transitions = model.compute_top_scores(_BACKEND, self._spec, self._params, inputs)
            lattice = Lattice(emissions, transitions, *_get_boundary_scores(self._params[-1]), lengths)
            yield slice(start, stop), frame_slice, lattice
            start = stop


def _select_inputs(
    frames: Frames, frame_slice: slice, lengths: Int[np.ndarray, " sequences"], dtype: np.dtype
) -> NumpyInputs:
    arrays_by_field = {field_name: array[frame_slice] for field_name, array in frames.arrays().items()}
    if frames.dense is not None:
        arrays_by_field["dense"] = arrays_by_field["dense"].astype(dtype, copy=False)
    overflow = frames.overflow and frames.overflow.take_frames(np.arange(frame_slice.start, frame_slice.stop))
    return NumpyInputs(**arrays_by_field, resets=segment_positions(lengths) == 0, overflow=overflow)


def _get_boundary_scores(params: NumpyLayerParams) -> tuple[np.ndarray, np.ndarray]:
    """Returns the start and the end scores of a chain, with zeros if it has none."""
    assert params.transitions is not None
    zeros = np.zeros(len(params.transitions), params.transitions.dtype)
    return zeros if params.start is None else params.start, zeros if params.end is None else params.end


def _build_gain_lattice(lattice: Lattice, expected_gains: Float[np.ndarray, "frames labels"]) -> Lattice:
    """Returns the lattice whose best path is the allowed one with the highest expected gain."""
    emissions, transitions, start, end = (np.where(scores == -np.inf, -np.inf, 0) for scores in lattice[:-1])
    return Lattice(emissions + expected_gains, transitions, start, end, lattice.lengths)


def _sum_weight_rows(
    weights: Float[np.ndarray, "attributes units"],
    ids: Int[np.ndarray, "frames slots"],
    values: Float[np.ndarray, "frames slots"] | None,
) -> Float[np.ndarray, "frames units"]:
    """Computes `sum_slot values[slot] * weights[ids[slot]]` at each frame. The id -1 adds 0."""
    block_size = max(1, _GATHERED_WEIGHTS_PER_BLOCK // (ids.shape[1] * weights.shape[1]))
    if len(ids) > block_size:
        blocks = [slice(start, start + block_size) for start in range(0, len(ids), block_size)]
        return np.concatenate(
            [_sum_weight_rows(weights, ids[block], None if values is None else values[block]) for block in blocks]
        )
    ids = np.ascontiguousarray(ids)
    if values is None:
        coefficients = (ids >= 0).astype(weights.dtype)
    else:
        coefficients = values.astype(weights.dtype)
        coefficients[ids < 0] = 0
    return (coefficients[:, None] @ weights.take(ids, 0))[:, 0]


def _compute_sparse_scores(
    weights: Float[np.ndarray, "attributes units"], inputs: NumpyInputs
) -> Float[np.ndarray, "frames units"]:
    assert inputs.ids is not None

    def drop_unread_ids(ids: np.ndarray) -> np.ndarray:
        """A layer with `attributes` has weights for only the first ones."""
        return ids if ids.max(initial=0) < len(weights) else np.where(ids < len(weights), ids, -1)

    scores = _sum_weight_rows(weights, drop_unread_ids(inputs.ids), inputs.values)
    if inputs.overflow is not None:
        frame_indices, ids, values = inputs.overflow
        np.add.at(scores, frame_indices, _sum_weight_rows(weights, drop_unread_ids(ids)[:, None], values[:, None]))
    return scores


def _shift_frames(values: Shaped[np.ndarray, "time dim"], offset: int) -> Shaped[np.ndarray, "time dim"]:
    padding = np.zeros((abs(offset), values.shape[1]), values.dtype)
    return np.concatenate([values[offset:], padding] if offset > 0 else [padding, values[:offset]])


def _compute_log_softmax(scores: Float[np.ndarray, "*shape"], axis: int) -> Float[np.ndarray, "*shape"]:
    return scores - np.expand_dims(_recursions.logsumexp(scores, axis), axis)


def _compute_marginals(
    emissions: Float[np.ndarray, "frames units"], transitions: np.ndarray, params: NumpyLayerParams, inputs: NumpyInputs
) -> Float[np.ndarray, "frames units"]:
    assert inputs.resets is not None
    lengths = np.diff(np.flatnonzero(inputs.resets), append=len(emissions))
    lattice = Lattice(emissions, transitions, *_get_boundary_scores(params), lengths)
    return _recursions.compute_messages(lattice).compute_marginals().astype(emissions.dtype)


_BACKEND = model.Backend(
    xp=np,
    matmul=np.matmul,
    shift_frames=_shift_frames,
    softmax=_recursions.softmax,
    log_softmax=_compute_log_softmax,
    compute_sparse_scores=_compute_sparse_scores,
    compute_marginals=_compute_marginals,
)
