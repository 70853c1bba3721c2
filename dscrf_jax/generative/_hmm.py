"""Hidden Markov models, and inference with them on sequences of any length."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from dscrf_jax import batching, chain
from dscrf_jax._pytree import STATIC, PyTreeNode
from dscrf_jax.errors import InputError
from dscrf_jax.features import FeatureRanges, get_column_names, is_outside, lengths_of, locate_frame, read_arrays
from dscrf_jax.generative._mixtures import Mixtures, subtract_center
from dscrf_jax.validation import check_choice

FRAMES_PER_BATCH = 8192

_INLIER_STANDARD_DEVIATIONS = 4
_MAX_ROUNDING_CORRELATION = 1e-6

type Sequences = Sequence[Any]  # Each is a list or array of integers, or a `(time, dim)` array or DataFrame.


class Discrete(PyTreeNode):
    """Categorical emission distributions over symbols, which are integers from 0.

    Attributes:
        log_probabilities: `log p(symbol | state)`.
    """

    log_probabilities: Float[Any, "states symbols"]

    def scores(self, symbols: Int[ArrayLike, "*batch"]) -> Float[Array, "*batch states"]:
        """Looks up the emission scores of symbols.

        Args:
            symbols: Symbol indices, of any shape.

        Returns:
            `log p(symbol | state)` for every state.
        """
        return jnp.asarray(self.log_probabilities).T[symbols]


class HMM(PyTreeNode):
    """A hidden Markov model with discrete or Gaussian mixture emissions, as a pytree of log probabilities.

    A sequence is an array of symbols or, for mixtures, a `(time, dim)` array of frames. For other kinds of inference,
    pass the `emissions.scores` of a batch to a function of `dscrf_jax.chain`, with `transitions`, `start` and `end`.

    Attributes:
        start: The log probability of each first state.
        transitions: `log p(column state | row state)`.
        emissions: The emission distribution of each state.
        end: The log probability of ending after each state. With it, a state's transitions and its end sum to 1. None
            means that the length is not modelled.
        feature_names: The column names, if the model was trained on DataFrames. Later DataFrames are matched by name.
    """

    start: Float[Any, " states"]
    transitions: Float[Any, "states states"]
    emissions: Discrete | Mixtures
    end: Float[Any, " states"] | None = None
    feature_names: tuple[str, ...] = dataclasses.field(metadata=STATIC, default=())

    def log_likelihood(self, sequences: Sequences) -> Float[np.ndarray, " sequences"]:
        """Computes the likelihood of sequences by the forward algorithm.

        Args:
            sequences: Sequences of any lengths.

        Returns:
            `log p(sequence)`, summed over all state paths. It is `-inf` for a sequence that has no path, which includes
            an empty one if the model has `end`.

        Raises:
            InputError: A sequence does not match the emissions.
        """
        log_likelihoods = np.array(self._run_inference(chain.log_partition, sequences, ignore_outliers=False), float)
        if self.end is None:
            return log_likelihoods
        return np.where(lengths_of(sequences) > 0, log_likelihoods, -np.inf)

    def posteriors(self, sequences: Sequences) -> list[Float[np.ndarray, "time states"]]:
        """Computes state posteriors by forward-backward. A frame far from every Gaussian is treated as unobserved.

        Args:
            sequences: Sequences of any lengths.

        Returns:
            `p(state at t | sequence)` for each sequence.

        Raises:
            InputError: A sequence does not match the emissions.
        """
        return self._run_inference(chain.marginals, sequences)

    def decode(
        self, sequences: Sequences, decode: Literal["viterbi", "posterior"] = "viterbi"
    ) -> list[Int[np.ndarray, " time"]]:
        """Finds a state path for each sequence. A frame far from every Gaussian is treated as unobserved.

        Args:
            sequences: Sequences of any lengths.
            decode: `"viterbi"` for the most probable path, or `"posterior"` for the allowed path with the fewest
                expected errors.

        Returns:
            The state indices of each sequence, which are all -1 if it has no path.

        Raises:
            InputError: A sequence does not match the emissions.
        """
        check_choice("decode", decode, ("viterbi", "posterior"))
        return self._run_inference(_find_best_path if decode == "viterbi" else chain.posterior_decode, sequences)

    def _run_inference(
        self, chain_function: Callable[..., Array], sequences: Sequences, ignore_outliers: bool = True
    ) -> list[np.ndarray]:
        observations, lengths = concatenate_sequences(sequences, self.emissions, self.feature_names)
        hmm = self
        is_observed = np.ones(len(observations), bool)
        if isinstance(self.emissions, Mixtures):
            emissions, observations = subtract_center(self.emissions, observations)
            hmm = self.replace(emissions=emissions)
            if ignore_outliers:
                observations = np.where(_find_shared_features(emissions), emissions.means[0, 0], observations)
                is_observed = ~is_outside(observations, estimate_feature_ranges(emissions).valid).any(1)
        output_by_sequence_index: dict[int, np.ndarray] = {}
        for sequence_indices, lanes in batching.batch_by_length(lengths, FRAMES_PER_BATCH):
            batch = (lanes.gather(observations), lanes.gather(is_observed), lanes.mask)
            output_rows = np.asarray(_run_batch(chain_function, hmm, *batch))
            for sequence_index, output_row in zip(sequence_indices.tolist(), output_rows, strict=False):
                output_by_sequence_index[sequence_index] = (
                    output_row[: lengths[sequence_index]] if output_row.ndim else output_row
                )
        return [output_by_sequence_index[sequence_index] for sequence_index in range(len(lengths))]


def concatenate_sequences(
    sequences: Sequences, emissions: Discrete | Mixtures | None = None, feature_names: Sequence[str] = ()
) -> tuple[np.ndarray, np.ndarray]:
    """Validates sequences, against `emissions` if given, and returns their concatenation and their lengths."""
    sequences = list(sequences)
    lengths = lengths_of(sequences)
    if isinstance(emissions, Mixtures):
        return read_arrays(sequences, lengths, emissions.means.shape[-1], feature_names), lengths
    if emissions is None and _has_frames(sequences):
        return read_arrays(sequences, lengths, None, feature_names), lengths
    symbol_count = 2**31 if emissions is None else emissions.log_probabilities.shape[1]
    return _read_symbols(sequences, lengths, symbol_count), lengths


def _has_frames(sequences: Sequences) -> bool:
    first_sequence = next((sequence for sequence in sequences if len(sequence)), None)
    if first_sequence is None:
        return False
    return bool(get_column_names(first_sequence) or np.ndim(next(iter(first_sequence))))


def _read_symbols(sequences: Sequences, lengths: np.ndarray, symbol_count: int) -> Int[np.ndarray, " frames"]:
    symbol_arrays = [np.zeros(0, int)]
    for sequence_index in np.flatnonzero(lengths).tolist():
        sequence_symbols = np.asarray(sequences[sequence_index])
        if sequence_symbols.ndim != 1 or sequence_symbols.dtype.kind not in "iu":
            error_message = f"symbols must be a list of integers, got {sequence_symbols.dtype} {sequence_symbols.shape}"
            raise InputError(error_message, sequence_index=sequence_index)
        symbol_arrays.append(sequence_symbols)
    symbols = np.concatenate(symbol_arrays, dtype=int, casting="unsafe")
    is_out_of_range = (symbols < 0) | (symbols >= symbol_count)
    if is_out_of_range.any():
        frame_index = int(is_out_of_range.argmax())
        error_message = f"a symbol must be from 0 to {symbol_count - 1}, got {symbols[frame_index]}"
        raise InputError(error_message, **locate_frame(lengths, frame_index))
    return symbols


def _find_shared_features(mixtures: Mixtures) -> Bool[np.ndarray, " dim"]:
    """Flags features with the same independent distribution in all components. They add only rounding error."""
    deviations = np.sqrt(np.asarray(mixtures.variances, float))
    tolerance = _MAX_ROUNDING_CORRELATION * deviations.min((0, 1))
    is_shared = (np.ptp(mixtures.means, (0, 1)) <= tolerance) & (np.ptp(deviations, (0, 1)) <= tolerance)
    if mixtures.full:
        correlations = np.asarray(mixtures.covariances) / (deviations[..., None] * deviations[..., None, :])
        is_shared &= np.abs(correlations - np.eye(len(is_shared))).max((0, 1, 2)) <= _MAX_ROUNDING_CORRELATION
    return is_shared


def estimate_feature_ranges(mixtures: Mixtures) -> FeatureRanges:
    """Returns ranges whose inliers are within four standard deviations of some component's mean."""
    inlier_margins = _INLIER_STANDARD_DEVIATIONS * np.sqrt(np.asarray(mixtures.variances, float))
    inlier_bounds = np.array(
        [(mixtures.means - inlier_margins).min((0, 1)), (mixtures.means + inlier_margins).max((0, 1))]
    )
    return FeatureRanges.from_known_range(inlier_bounds)


def _find_best_path(*scores: Array, **keywords: Any) -> Array:
    path, _ = chain.viterbi(*scores, **keywords)
    return path


@functools.partial(jax.jit, static_argnums=0)
def _run_batch(
    chain_function: Callable[..., Array], hmm: HMM, observations: Array, is_observed: Array, mask: Array
) -> Array:
    emission_scores = jnp.where(is_observed[..., None], hmm.emissions.scores(observations), 0)
    return chain_function(emission_scores, hmm.transitions, mask=mask, start=hmm.start, end=hmm.end)
