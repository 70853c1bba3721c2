"""What a tagger derives once from its fitted state, so that a call on one sentence does little else than tag it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from dscrf_jax._array_types import Bool
from dscrf_jax.errors import InputError
from dscrf_jax.features import CachedEncoder, Frames, Pipeline, RawSequence, locate_frame
from dscrf_jax.labels import encoding
from dscrf_jax.labels.constraints import find_infeasible_frames
from dscrf_jax.labels.encoding import Label, SequencePins
from dscrf_jax.labels.spans import span_joins
from dscrf_jax.model import NumpyLayerParams, StackSpec
from dscrf_jax.prediction._column_check import check_columns
from dscrf_jax.prediction._numpy_inference import GainMatrix, NumpyInference


class Inference(Protocol):
    """The queries on the top layer's states, which JAX and NumPy both implement. Each has one result per sequence."""

    def decode_paths(self, frames: Frames, gain_matrix: GainMatrix) -> list[list[int]]:
        """Returns the Viterbi paths, or the allowed ones with the highest expected gain. Overflow gives -1."""

    def compute_posteriors(self, frames: Frames) -> list[np.ndarray]:
        """Returns the probabilities of the states, `(time, states)`."""

    def decode_spans(
        self, frames: Frames, gain_matrix: GainMatrix, continues_span: Bool[np.ndarray, "states states"]
    ) -> list[np.ndarray]:
        """Returns each frame's decoded state and the probability of its span, `(time, 2)`."""

    def compute_log_probabilities(self, frames: Frames, candidates: Bool[np.ndarray, "frames states"]) -> list[float]:
        """Returns the log-probability that every frame has one of its candidate states, given the pins."""


class PreparedModel:
    """The input encoder and the inference of a fitted tagger, with caches that are filled on first use."""

    def __init__(
        self, pipeline: Pipeline, spec: StackSpec, params: Sequence[NumpyLayerParams], states: list[Label]
    ) -> None:
        _check_sizes(pipeline, spec, states)
        self._numpy_inference = NumpyInference(spec, params)
        self._pipeline = pipeline
        self._states = states
        self._classes = list(dict.fromkeys(states))
        self._allowed_transitions = None if spec.constraints is None else spec.constraints.allowed

    def encode(self, X: Sequence[RawSequence], pinned: Sequence[SequencePins] | None) -> Frames:
        """Encodes the sequences and their pins, and checks that each sequence has an allowed labeling."""
        X = list(X)
        frames = self._cached_encoder.encode(X[0]) if len(X) == 1 and self._cached_encoder else None
        if frames is None:
            frames = self._pipeline.encode(X)
        check_columns(self._pipeline, self._classes, X, frames)
        if pinned is not None:
            frames = dataclasses.replace(
                frames, pins=encoding.encode_pinned_labels(pinned, frames.lengths, self._states)
            )
        if self._allowed_transitions is not None and (pinned is not None or not self._allows_every_length):
            self._check_feasible(frames)
        return frames

    def select_inference(self, frames: Frames) -> Inference:
        """Returns the implementation that answers queries on these frames."""
        return self._numpy_inference

    @functools.cached_property
    def continues_span(self) -> Bool[np.ndarray, "states states"]:
        """Whether each state (column) continues the span of each previous state (row)."""
        return span_joins(self._states)

    @functools.cached_property
    def has_same_label(self) -> Bool[np.ndarray, "states states"]:
        """Whether two states have the same label, which is the gain matrix of posterior decoding."""
        return encoding.encode_candidates(self._states, self._states)

    @functools.cached_property
    def _cached_encoder(self) -> CachedEncoder | None:
        return self._pipeline.create_cached_encoder()

    @functools.cached_property
    def _allows_every_length(self) -> bool:
        """Whether a state can start, repeat and end, as O can."""
        is_allowed = self._allowed_transitions
        return is_allowed is None or bool((is_allowed[-1] & is_allowed.diagonal() & is_allowed[:, -1])[:-1].any())

    def _check_feasible(self, frames: Frames) -> None:
        """Raises `InputError` at the first token at which the constraints and the pins leave no path."""
        pins = np.ones((frames.lengths.sum(), len(self._states)), bool) if frames.pins is None else frames.pins
        is_infeasible = find_infeasible_frames(pins, frames.lengths, self._allowed_transitions)
        if is_infeasible.any():
            location = locate_frame(frames.lengths, int(is_infeasible.argmax()))
            raise InputError("the constraints and pins allow no labelling here", **location)


def _check_sizes(pipeline: Pipeline, spec: StackSpec, states: list[Label]) -> None:
    """Raises `InputError` if the vocabularies or the states belong to another spec."""
    for list_name, items, field_name in (
        ("pipeline_.attributes", pipeline.attributes, "attributes"),
        ("pipeline_.move_attributes", pipeline.move_attributes, "move_attributes"),
        ("states_", states, "labels"),
    ):
        if len(items) != (expected_count := getattr(spec, field_name)):
            raise InputError(f"{list_name} has {len(items)} items, but spec_.{field_name} is {expected_count}")
