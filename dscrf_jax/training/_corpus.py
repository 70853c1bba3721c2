"""Labeled sequences as arrays: the input of every training recipe of the estimators."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from dscrf_jax import batching, optim
from dscrf_jax.features import Frames, Pipeline
from dscrf_jax.labels import spans as span_labels
from dscrf_jax.labels import states as label_states
from dscrf_jax.labels.constraints import AllowedTransitions
from dscrf_jax.labels.encoding import EncodedLabels, Label
from dscrf_jax.model import Constraints, Inputs, LayerSpec, Params, StackSpec


class FittedStack(NamedTuple):
    """A trained stack, with everything that is needed to apply it to raw sequences.

    Attributes:
        states: The label of each state of the top layer.
        pipeline: Converts raw sequences to frames.
        spec: The structure of the stack.
        params: Its weights.
        result: How training ended.
    """

    states: list[Label]
    pipeline: Pipeline
    spec: StackSpec
    params: Params
    result: optim.Result


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Encoded training or development data.

    Attributes:
        pipeline: The pipeline that produced `frames`.
        states: The label of each state of the top layer. Several states may have the same label.
        frames: The features of the concatenated sequences.
        labels: The state index of each frame, or with partial labels its candidate mask. For a classifier, the class
            index of each sequence.
        allowed: The allowed transitions between the states. None allows all.
    """

    pipeline: Pipeline
    states: list[Label]
    frames: Frames
    labels: EncodedLabels
    allowed: AllowedTransitions | None = None

    def build_spec(self, layers: Sequence[LayerSpec]) -> StackSpec:
        """Sizes a stack for this corpus.

        Args:
            layers: The layers, bottom first.

        Returns:
            The spec, with this corpus's feature counts, states and constraints.
        """
        return StackSpec(
            labels=len(self.states),
            layers=tuple(layers),
            dense_dim=0 if self.frames.dense is None else self.frames.dense.shape[1],
            attributes=len(self.pipeline.attributes),
            move_attributes=len(self.pipeline.move_attributes),
            constraints=None if self.allowed is None else Constraints.of(self.allowed),
        )

    def pack(
        self, sequence_mask: Bool[np.ndarray, " sequences"] | None = None, tight: bool = False
    ) -> tuple[Inputs, np.ndarray]:
        """Packs the sequences into rows of equal length.

        Args:
            sequence_mask: The sequences to use. The others are masked and not removed, so the shapes do not change.
            tight: As in `batching.pack`.

        Returns:
            The inputs, and the labels with leading shape `(rows, time)`.
        """
        lanes = batching.pack(self.frames.lengths, tight)
        inputs = Inputs.packed(self.frames, lanes)
        if sequence_mask is not None:
            frame_mask = np.repeat(sequence_mask, self.frames.lengths)
            inputs = inputs.replace(mask=lanes.gather(frame_mask, False))
        return inputs, lanes.gather(self.labels)

    def find_supervised_frames(self) -> Bool[np.ndarray, " frames"]:
        """Finds the frames of a tagger's corpus that carry information about the labels.

        Returns:
            True for each frame that has a positive weight, and a label or only some of the labels as its candidates.
        """
        is_labeled = np.ones(len(self.labels), bool) if self.labels.ndim == 1 else ~self.labels.all(1)
        return is_labeled if self.frames.weights is None else is_labeled & (self.frames.weights > 0)

    def select_sequences(self, sequence_mask: Bool[np.ndarray, " sequences"]) -> "Corpus":
        """Selects a subset of the sequences.

        Args:
            sequence_mask: True for each sequence to keep.

        Returns:
            The corpus of those sequences.
        """
        labels = self.labels[np.repeat(sequence_mask, self.frames.lengths)]
        return dataclasses.replace(self, frames=self.frames.take(sequence_mask), labels=labels)

    def split_long_sequences(self, max_length: int) -> "Corpus":
        """Splits long sequences into segments.

        Args:
            max_length: The maximum length of a segment.

        Returns:
            A corpus of the same frames. If any sequence is split, every label may start and end a sequence.
        """
        segment_lengths, _ = batching.split_lengths(self.frames.lengths, max_length)
        allowed_transitions = self.allowed
        if allowed_transitions is not None and self.frames.lengths.max() > max_length:
            allowed_transitions = np.pad(allowed_transitions[:-1, :-1], (0, 1), constant_values=True)
        frames = dataclasses.replace(self.frames, lengths=segment_lengths)
        return dataclasses.replace(self, frames=frames, allowed=allowed_transitions)

    def permute_attributes(self, new_ids: Int[np.ndarray, " attributes"]) -> "Corpus":
        """Renumbers the sparse attributes.

        Args:
            new_ids: The new id of each attribute.

        Returns:
            The corpus with the new ids in its frames and its pipeline.
        """
        attribute_names = [self.pipeline.attributes[old_id] for old_id in np.argsort(new_ids).tolist()]
        pipeline = dataclasses.replace(self.pipeline, attributes=attribute_names)
        return dataclasses.replace(self, pipeline=pipeline, frames=self.frames.renumbered(new_ids))

    def scale_features(self, knots: int, degree: int = 1, cross_terms: bool = True) -> "Corpus":
        """Fits and applies the scaling of `features.fit_scaling`.

        Args:
            knots: The number of spline features per continuous feature. 0 disables splines.
            degree: The degree of the polynomial expansion.
            cross_terms: Whether that expansion has products of different features.

        Returns:
            The scaled corpus, whose pipeline applies the same scaling to new data.
        """
        if self.labels.ndim > 1:
            frame_labels = None  # The scaling does not use partial labels.
        elif len(self.labels) == self.frames.lengths.sum():
            frame_labels = self.labels
        else:
            frame_labels = np.repeat(self.labels, self.frames.lengths)
        pipeline, frames = self.pipeline.scaled(self.frames, knots, degree, cross_terms, labels=frame_labels)
        return dataclasses.replace(self, pipeline=pipeline, frames=frames)

    def add_span_end_states(self) -> "Corpus":
        """Splits the `B-` and `I-` labels into the span-end states of `labels.states`.

        Returns:
            The corpus over those states, or this corpus itself if its labels are not BIO.
        """
        if span_labels.likely_scheme(self.states) != "BIO":
            return self
        states, labels = label_states.encode_span_end_states(self.states, self.labels, self.frames.lengths)
        allowed_transitions = label_states.expand_span_end_transitions(states, self.allowed)
        return dataclasses.replace(self, states=states, labels=labels, allowed=allowed_transitions)

    def add_hidden_states(self, state_counts: Sequence[int]) -> "Corpus":
        """Gives each label several hidden states.

        Args:
            state_counts: The number of states of each label.

        Returns:
            The corpus over those states, with candidate masks as its labels.
        """
        states = [self.states[index] for index in np.repeat(np.arange(len(self.states)), state_counts)]
        labels = label_states.to_state_candidates(self.labels, states)
        allowed_transitions = label_states.expand_hidden_transitions(states, self.allowed)
        return dataclasses.replace(self, states=states, labels=labels, allowed=allowed_transitions)

    def to_fitted_stack(self, spec: StackSpec, params: Params, result: optim.Result) -> FittedStack:
        """Combines the outcome of training on this corpus with its states and pipeline.

        Args:
            spec: The structure of the stack.
            params: The trained weights.
            result: How training ended.

        Returns:
            The fitted stack.
        """
        return FittedStack(self.states, self.pipeline, spec, params, result)
