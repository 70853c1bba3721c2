"""The alignment models with exact posteriors: IBM Model 1, IBM Model 2 and the HMM.

A model covers one direction. Within a model, "source" is the conditioning side, with positions `i` and length `I`, and
"target" is the generated side, with positions `j` and length `J`. The reverse direction swaps the two languages.

Source position 0 is the NULL word. Target position 0 is unused, so that the arrays of the two directions are each
other's transposes. Rows are the last axis, so that they fill the vector registers.

References:
    Brown, Della Pietra, Della Pietra and Mercer (1993), "The Mathematics of Statistical Machine Translation: Parameter
    Estimation". Vogel, Ney and Tillmann (1996), "HMM-Based Word Alignment in Statistical Translation".
"""

import functools
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from dscrf_jax import chain, jit
from dscrf_jax.batching import segment_offsets
from dscrf_jax.serialization import Arrays

# Emissions `p(target word | source word)` or link posteriors. Zero at target position 0 and in the padding.
LinkScores = Float[Array, "target source rows"]
PairLengths = Int[Array, "2 rows"]  # The source and the target length of each row.
WordIdMap = Int[np.ndarray, " _words"]
type ModelCounts = PyTree  # The sufficient statistics of a model. Counts of different blocks add leaf by leaf.

MAX_JUMP = 12  # All longer jumps in one direction share the weight of this distance.

_dot = functools.partial(jnp.dot, precision=lax.Precision.HIGHEST)


class SentenceBatch(NamedTuple):
    """The words and the lengths of a block, with the conditioning side first."""

    word_ids: Int[np.ndarray, "2 size rows"]
    lengths: Int[np.ndarray, "2 rows"]


class AlignmentModel(Protocol):
    """The parameters of one direction, other than the lexicon."""

    def create_counts(self) -> ModelCounts:
        """Returns zero counts."""

    def run_e_step(
        self, emissions: LinkScores, batch: SentenceBatch, counts: ModelCounts
    ) -> tuple[LinkScores, ModelCounts]:
        """Returns the link posteriors, and `counts` plus those of this batch. It may reuse the buffers of `counts`."""

    def run_m_step(self, counts: ModelCounts) -> "AlignmentModel":
        """Returns the re-estimated model."""

    def reindex_words(self, source_id_map: WordIdMap, target_id_map: WordIdMap) -> "AlignmentModel":
        """Returns the model for other vocabularies. The maps give each new word's ID in this model, or -1."""

    def serialize(self) -> tuple[str, dict[str, np.typing.ArrayLike]]:
        """Returns the tag of the model in the saved format, and its parameters."""


class Ibm1(NamedTuple):
    """IBM Model 1: all source positions, including the NULL word, are equally likely."""

    def create_counts(self) -> ModelCounts:
        return 0

    def run_e_step(
        self, emissions: LinkScores, batch: SentenceBatch, counts: ModelCounts
    ) -> tuple[LinkScores, ModelCounts]:
        return _normalize_over_source(emissions), counts

    def run_m_step(self, counts: ModelCounts) -> "Ibm1":
        return self

    def reindex_words(self, source_id_map: WordIdMap, target_id_map: WordIdMap) -> "Ibm1":
        return self

    def serialize(self) -> tuple[str, dict[str, np.typing.ArrayLike]]:
        return "Ibm1", {}


@jit.quick_jit
def _normalize_over_source(scores: LinkScores) -> LinkScores:
    score_totals = scores.sum(1, keepdims=True)
    return scores / jnp.where(score_totals > 0, score_totals, 1)


class Ibm2(NamedTuple):
    """IBM Model 2: `p(i | j, I, J)` is proportional to `position_weights[offsets[I, J] + j * (I + 1) + i]`.

    Attributes:
        offsets: The start of the weights for each pair of lengths. It is -1 for lengths that did not occur in training,
            whose distribution is uniform.
        position_weights: The smoothed counts.
        smoothing: The pseudo-count of the M-step.
    """

    offsets: Int[Array | np.ndarray, "lengths lengths"]
    position_weights: Float[Array | np.ndarray, " weights"]
    smoothing: np.floating | Float[np.ndarray, ""]

    @classmethod
    def initialize(cls, lengths: Int[np.ndarray, "2 pairs"], smoothing: float) -> "Ibm2":
        """Creates a uniform model for the pairs of source and target lengths that occur."""
        source_lengths, target_lengths = np.unique(lengths, axis=1)
        weight_offsets = segment_offsets((source_lengths + 1) * (target_lengths + 1))
        axis_size = lengths.max() + 2  # Longer sentences are clipped to the last index, whose offset stays -1.
        offsets = np.full((axis_size, axis_size), -1, np.int32)
        offsets[source_lengths, target_lengths] = weight_offsets[:-1]
        return cls(jnp.asarray(offsets), jnp.ones(weight_offsets[-1], jnp.float32), np.float32(smoothing))

    def create_counts(self) -> ModelCounts:
        return jnp.zeros_like(self.position_weights)

    def run_e_step(
        self, emissions: LinkScores, batch: SentenceBatch, counts: ModelCounts
    ) -> tuple[LinkScores, ModelCounts]:
        return _run_ibm2_e_step(self, emissions, batch.lengths, counts)

    def run_m_step(self, counts: ModelCounts) -> "Ibm2":
        return self._replace(position_weights=counts + self.smoothing)

    def reindex_words(self, source_id_map: WordIdMap, target_id_map: WordIdMap) -> "Ibm2":
        return self

    def serialize(self) -> tuple[str, dict[str, np.typing.ArrayLike]]:
        return "Ibm2", {"starts": self.offsets, "table": self.position_weights, "smoothing": self.smoothing}

    @classmethod
    def deserialize(cls, arrays: Arrays) -> "Ibm2":
        return cls(np.array(arrays["starts"]), np.array(arrays["table"]), np.array(arrays["smoothing"]))


@functools.partial(jax.jit, donate_argnums=3)
def _run_ibm2_e_step(
    model: Ibm2, emissions: LinkScores, lengths: PairLengths, position_counts: Float[Array, " weights"]
) -> tuple[LinkScores, Float[Array, " weights"]]:
    weight_offsets = jnp.asarray(model.offsets).at[lengths[0], lengths[1]].get(mode="clip")
    has_weights = weight_offsets >= 0
    source_positions = jnp.arange(len(emissions))[:, None]
    target_positions = source_positions[:, None]
    weight_indices = weight_offsets + target_positions * (lengths[0] + 1) + source_positions
    weight_indices = jnp.where(has_weights & (emissions > 0), weight_indices, 0)
    link_scores = emissions * jnp.where(has_weights, jnp.asarray(model.position_weights)[weight_indices] + 1e-12, 1)
    posteriors = link_scores / jnp.maximum(link_scores.sum(1, keepdims=True), jnp.finfo(link_scores.dtype).tiny)
    return posteriors, position_counts.at[weight_indices].add(posteriors)


class Hmm(NamedTuple):
    """The HMM alignment model, whose hidden state is the source position of the most recent link.

    With `null_probability`, a target word is generated by the NULL word and the state is unchanged. Otherwise the state
    jumps to one of the positions 1 to `I + 1`, with a probability proportional to `jump_weights[MAX_JUMP + distance]`.
    The first jump starts from 0, and a final jump after the last word goes to `I + 1`.
    """

    jump_weights: Float[np.ndarray, " distances"]
    null_probability: np.floating | Float[np.ndarray, ""]

    @classmethod
    def initialize(cls, null_probability: float) -> "Hmm":
        """Creates a model that favours a jump of +1."""
        distances = np.arange(-MAX_JUMP, MAX_JUMP + 1)
        jump_weights = 1 / (1 + np.abs(distances - 1))
        return cls(jump_weights.astype(np.float32), np.float32(null_probability))

    def create_counts(self) -> ModelCounts:
        """Row 0 counts the jumps of each distance. Row 1 counts its opportunities, each divided by the normaliser."""
        return np.zeros((2, 2 * MAX_JUMP + 1), np.float32)

    def run_e_step(
        self, emissions: LinkScores, batch: SentenceBatch, counts: ModelCounts
    ) -> tuple[LinkScores, ModelCounts]:
        return _run_forward_backward(self, emissions, batch.lengths, counts)

    def run_m_step(self, counts: ModelCounts) -> "Hmm":
        """Sets the weight of each distance to its smoothed ratio of jumps to opportunities."""
        jump_counts, opportunity_counts = np.asarray(counts, np.float64)
        jump_weights = (jump_counts + 1) / (opportunity_counts + 1 / np.asarray(self.jump_weights))
        return self._replace(jump_weights=np.maximum(jump_weights / jump_weights.max(), 1e-6).astype(np.float32))

    def find_best_alignments(self, emissions: LinkScores, batch: SentenceBatch) -> Int[Array, "rows target"]:
        """Returns the source position of each target word on the Viterbi path, or 0 for the NULL word."""
        return _run_viterbi(self, emissions, batch.lengths)

    def reindex_words(self, source_id_map: WordIdMap, target_id_map: WordIdMap) -> "Hmm":
        return self

    def serialize(self) -> tuple[str, dict[str, np.typing.ArrayLike]]:
        return "Hmm", {"jumps": self.jump_weights, "empty": self.null_probability}

    @classmethod
    def deserialize(cls, arrays: Arrays) -> "Hmm":
        return cls(np.array(arrays["jumps"]), np.array(arrays["empty"]))


class _JumpTables(NamedTuple):
    """The transition model of an `Hmm` for one block.

    Attributes:
        weights: The unnormalised weight of a jump between two positions.
        destination_mask: 1 at the positions 1 to `I + 1`.
        final_mask: 1 at position `I + 1`.
        inverse_normalizers: The reciprocal of the total weight of the jumps from each position.
    """

    weights: Float[Array, "size size+1"]
    destination_mask: Float[Array, "size+1 rows"]
    final_mask: Float[Array, "size+1 rows"]
    inverse_normalizers: Float[Array, "size rows"]


def _get_jump_indices(padded_length: int) -> Int[np.ndarray, "size size+1"]:
    """Returns the index in `Hmm.jump_weights` of the jump between each two positions."""
    distances = np.arange(padded_length + 1) - np.arange(padded_length)[:, None]
    return MAX_JUMP + np.clip(distances, -MAX_JUMP, MAX_JUMP)


def _build_jump_tables(model: Hmm, padded_length: int, source_lengths: Int[Array, " rows"]) -> _JumpTables:
    jump_weights = jnp.asarray(model.jump_weights)[_get_jump_indices(padded_length)]
    positions = jnp.arange(padded_length + 1)[:, None]
    destination_mask = ((positions > 0) & (positions <= source_lengths + 1)).astype(jump_weights.dtype)
    inverse_normalizers = 1 / _dot(jump_weights, destination_mask)
    final_mask = (positions == source_lengths + 1).astype(jump_weights.dtype)
    return _JumpTables(jump_weights, destination_mask, final_mask, inverse_normalizers)


def _build_transitions(model: Hmm, jump_weights: Float[Array, "size size+1"]) -> Float[Array, "size size"]:
    """Returns the unnormalised weight of generating the next word from a source word, for each pair of positions."""
    return jump_weights[:, : len(jump_weights)].at[:, 0].set(0) * (1 - model.null_probability)


@jit.quick_jit
def _run_forward_backward(
    model: Hmm, emissions: LinkScores, lengths: PairLengths, counts: Float[Array, "2 distances"]
) -> tuple[LinkScores, Float[Array, "2 distances"]]:
    """Runs the scaled forward-backward algorithm.

    With `chain`, the NULL word would double the states, as in `_run_viterbi`. Here it adds one term per step. A value
    that underflows cannot become significant later, because every position reaches every other at a bounded cost.
    """
    padded_length = len(emissions)
    source_lengths, target_lengths = lengths[0], lengths[1]
    jump_weights, destination_mask, final_mask, inverse_normalizers = _build_jump_tables(
        model, padded_length, source_lengths
    )
    transitions = _build_transitions(model, jump_weights)
    positions = jnp.arange(padded_length)[:, None]
    # At target position 0 and in the padding, a weight of 1 leaves the state unchanged.
    is_target_word = (positions > 0) & (positions <= target_lengths)
    null_weights = jnp.where(is_target_word, model.null_probability * emissions[:, 0], 1)

    def step_forward(alpha: Array, step_inputs: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array, Array]]:
        emission, null_weight = step_inputs
        linked_alpha = _dot(transitions.T, alpha * inverse_normalizers) * emission
        step_scale = 1 / (linked_alpha.sum(0) + null_weight)
        return (linked_alpha + alpha * null_weight) * step_scale, (alpha, linked_alpha, step_scale)

    def step_backward(
        carry: tuple[Array, Array, Array], step_inputs: tuple[Array, Array, tuple[Array, Array, Array]]
    ) -> tuple[tuple[Array, Array, Array], Array]:
        beta, transition_sums, departure_counts = carry
        emission, null_weight, (alpha, linked_alpha, step_scale) = step_inputs
        beta *= step_scale
        emitted_beta = emission * beta
        jump_beta = inverse_normalizers * _dot(transitions, emitted_beta)
        null_posteriors = (alpha * beta).sum(0) * model.null_probability * emission[0]
        posteriors = jnp.where(positions == 0, null_posteriors, linked_alpha * beta)
        previous_beta = jump_beta + beta * null_weight
        transition_sums += _dot(alpha * inverse_normalizers, emitted_beta.T)
        departure_counts += alpha * jump_beta
        return (previous_beta, transition_sums, departure_counts), posteriors

    initial_alpha = jnp.zeros_like(inverse_normalizers).at[0].set(1)
    final_alpha, forward_outputs = lax.scan(step_forward, initial_alpha, (emissions, null_weights))
    end_probs = inverse_normalizers * _dot(jump_weights, final_mask)
    final_step_scale = (source_lengths > 0) / (final_alpha * end_probs).sum(0)  # Zero for padding rows.
    initial_carry = (
        end_probs * final_step_scale,
        jnp.zeros_like(transitions),
        final_alpha * end_probs * final_step_scale,
    )
    (_, transition_sums, departure_counts), posteriors = lax.scan(
        step_backward, initial_carry, (emissions, null_weights, forward_outputs), reverse=True
    )
    final_jump_counts = jump_weights * _dot(final_alpha * inverse_normalizers * final_step_scale, final_mask.T)
    jump_counts = final_jump_counts.at[:, :padded_length].add(transition_sums * transitions)
    opportunity_counts = _dot(departure_counts * inverse_normalizers, destination_mask.T)
    return posteriors, counts.at[:, _get_jump_indices(padded_length)].add(jnp.stack([jump_counts, opportunity_counts]))


@jax.jit
def _run_viterbi(model: Hmm, emissions: LinkScores, lengths: PairLengths) -> Int[Array, "rows target"]:
    """Runs `chain.viterbi` on `2 * padded_length` labels. Label `padded_length + i` is the NULL word in state `i`."""
    padded_length = len(emissions)
    source_lengths, target_lengths = lengths[0], lengths[1]
    jump_weights, _, final_mask, inverse_normalizers = _build_jump_tables(model, padded_length, source_lengths)
    link_transitions = _build_transitions(model, jump_weights)
    null_transitions = model.null_probability * jnp.eye(padded_length, dtype=jump_weights.dtype)
    log_transitions = jnp.log(jnp.tile(jnp.concatenate([link_transitions, null_transitions], 1), (2, 1)))

    source_positions = jnp.arange(padded_length)[:, None]
    target_positions = source_positions[:, None]
    emissions = emissions.at[0, 0].set(1)  # Every path starts with the NULL word at position 0.
    # The normaliser of a jump depends on the row, so it cannot be part of the shared transitions. It is applied on
    # arrival at a position instead. Each arrival is followed by exactly one jump, so the product is the same.
    link_scores = jnp.where(target_positions > 0, emissions * inverse_normalizers, 0)
    null_scores = emissions[:, :1] * ((target_positions > 0) | (source_positions == 0))
    end_scores = jnp.where(target_positions == target_lengths, _dot(jump_weights, final_mask), 1)
    label_scores = jnp.concatenate([link_scores, null_scores], 1) * jnp.tile(end_scores, (1, 2, 1))

    target_mask = jnp.arange(padded_length) <= target_lengths[:, None]
    labels, _ = chain.viterbi(jnp.log(label_scores).transpose(2, 0, 1), log_transitions, mask=target_mask)
    return jnp.where(labels < padded_length, jnp.maximum(labels, 0), 0)
