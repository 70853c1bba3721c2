"""Trains HMMs: by counting on known states, and by Baum-Welch or Viterbi training from a flat start."""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dscrf_jax import batching, chain, jit, metrics, optim
from dscrf_jax.errors import InputError
from dscrf_jax.features import find_column_names, remove_outliers
from dscrf_jax.generative._em import DEFAULT_ROUNDS, fit_mixtures
from dscrf_jax.generative._estimation import (
    Form,
    compute_log_frequencies,
    compute_standardization,
    convert_to_float64,
    reestimate_mixtures,
    standardize_initial_mixtures,
)
from dscrf_jax.generative._hmm import FRAMES_PER_BATCH, HMM, Discrete, Sequences, concatenate_sequences
from dscrf_jax.generative._mixtures import (
    Mixtures,
    SufficientStatistics,
    accumulate_statistics,
    compute_responsibilities,
    factorize_mixtures,
)
from dscrf_jax.validation import check_choice, check_integer, check_number

_MIN_LANE_LENGTH = 128  # So that the models of different words share one compiled shape.


class _ExpectedCounts(NamedTuple):
    """The expected number of uses of each parameter of an HMM."""

    start: Float[Array, " states"]
    transitions: Float[Array, "states states"]
    emissions: SufficientStatistics | Float[Array, "states symbols"]
    end: Float[Array, " states"] | None


def count_hmm(
    sequences: Sequences,
    states: Sequences,
    *,
    smoothing: float = 0.1,
    symbols: int | None = None,
    components: int = 1,
    form: Form = Form(),
    seed: int | None = 0,
) -> HMM:
    """Estimates a bigram HMM with end probabilities from known states (section 3.3 of Ney's lecture).

    Args:
        sequences: Sequences of symbols or of frames.
        states: The state index at each position of each sequence, from 0.
        smoothing: The pseudo-count added to every transition and every symbol.
        symbols: The number of symbols. None means the largest one in `sequences`, plus 1.
        components: For frames, the number of mixture components per state.
        form: For frames, the covariance structure.
        seed: For frames, the seed for splitting components.

    Returns:
        The HMM, with relative frequencies as probabilities.

    Raises:
        InputError: `sequences` and `states` do not match, or an argument is out of range.
    """
    observations, lengths = concatenate_sequences(sequences)
    state_indices, _ = concatenate_sequences(states)
    metrics.check_aligned(sequences, states)
    check_number("smoothing", smoothing, 0)
    if not len(state_indices) or state_indices.ndim > 1:
        raise InputError("count_hmm needs at least one position, and one state index at each position")
    state_count = int(state_indices.max()) + 1
    emissions: Discrete | Mixtures
    if observations.ndim > 1:
        emissions, _ = fit_mixtures(observations, state_indices, components=components, form=form, seed=seed)
    else:
        emissions = _count_symbols(observations, state_indices, state_count, symbols, smoothing)

    # The sequence boundary is one more state, so that start and end probabilities are counted as transitions.
    delimited_states = np.insert(state_indices, batching.segment_offsets(lengths[lengths > 0]), state_count)
    transition_counts = np.full((state_count + 1, state_count + 1), float(smoothing))
    np.add.at(transition_counts, (delimited_states[:-1], delimited_states[1:]), 1)
    transition_counts[-1, -1] = 0  # No sequence is empty.
    log_transition_matrix = compute_log_frequencies(transition_counts, -np.log(state_count + 1))
    return HMM(
        log_transition_matrix[-1, :-1],
        log_transition_matrix[:-1, :-1],
        emissions,
        log_transition_matrix[:-1, -1],
        tuple(find_column_names(sequences)),
    )


def _count_symbols(
    symbols: np.ndarray, state_indices: np.ndarray, state_count: int, symbol_count: int | None, smoothing: float
) -> Discrete:
    symbol_count = symbol_count or int(symbols.max()) + 1
    if symbol_count <= symbols.max():
        raise InputError(f"symbols is {symbol_count}, but the sequences have the symbol {symbols.max()}")
    emission_counts = np.full((state_count, symbol_count), float(smoothing))
    np.add.at(emission_counts, (state_indices, symbols), 1)
    return Discrete(compute_log_frequencies(emission_counts, -np.log(symbol_count)))


def flat_start(
    sequences: Sequences,
    states: int,
    *,
    topology: Literal["left_to_right", "ergodic"] = "left_to_right",
    symbols: int | None = None,
    components: int = 1,
    form: Form = Form(),
    seed: int | None = 0,
) -> HMM:
    """Creates an initial HMM for `fit_hmm` from unlabelled sequences.

    Args:
        sequences: Sequences of symbols or of frames.
        states: The number of states.
        topology: A `"left_to_right"` model visits every state in order, and is initialised by splitting each sequence
            evenly among them. In an `"ergodic"` one any state can follow any other, and the states are initialised
            from k-means clusters of the frames, or from random groups of symbols.
        symbols: As in `count_hmm`.
        components: As in `count_hmm`.
        form: As in `count_hmm`.
        seed: The seed of every random choice.

    Returns:
        The initial HMM.

    Raises:
        InputError: The sequences are too short for that many states, or an argument is invalid.
    """
    observations, lengths = concatenate_sequences(sequences)
    check_choice("topology", topology, ("left_to_right", "ergodic"))
    max_states = int(lengths.max(initial=0) if topology == "left_to_right" else lengths.sum())
    check_integer("for these sequences, states", states, 1, max_states)
    if topology == "left_to_right":
        state_indices = batching.segment_positions(lengths) * states // np.repeat(lengths, lengths)
    else:
        state_indices = _cluster_observations(observations, states, np.random.default_rng(seed))
    paths = batching.split_sequences(state_indices, lengths)
    hmm = count_hmm(sequences, paths, smoothing=1, symbols=symbols, components=components, form=form, seed=seed)
    if topology == "ergodic":
        return hmm
    is_loop_or_next = np.eye(states, states + 1) + np.eye(states, states + 1, 1)
    outgoing_log_probs = compute_log_frequencies(np.exp(np.c_[hmm.transitions, hmm.end]) * is_loop_or_next, 0)
    start_log_probs = compute_log_frequencies(np.eye(states)[0], 0)
    return HMM(start_log_probs, outgoing_log_probs[:, :-1], hmm.emissions, outgoing_log_probs[:, -1], hmm.feature_names)


def _cluster_observations(
    observations: np.ndarray, state_count: int, rng: np.random.Generator
) -> Int[np.ndarray, " _"]:
    frame_count = len(observations)
    if observations.ndim == 1:
        preferred_states = rng.permutation(observations.max() + 1)[observations] % state_count
        cluster_ids = np.where(
            rng.random(frame_count) < 0.5, preferred_states, rng.integers(state_count, size=frame_count)
        )
    else:
        from sklearn.cluster import MiniBatchKMeans

        frames = remove_outliers(observations)
        mean, deviation = compute_standardization(frames)
        k_means = MiniBatchKMeans(state_count, n_init=3, random_state=rng.integers(2**31))
        cluster_ids = k_means.fit_predict((frames - mean) / deviation)
    cluster_ids[rng.choice(frame_count, state_count, replace=False)] = np.arange(state_count)  # No state is empty.
    return cluster_ids


def fit_hmm(
    start: HMM,
    sequences: Sequences,
    *,
    method: Literal["baum_welch", "viterbi"] = "baum_welch",
    form: Form | None = None,
    rounds: optim.Rounds = DEFAULT_ROUNDS,
) -> tuple[HMM, optim.Result]:
    """Trains an HMM on unlabelled sequences by EM (section 2.4 and 2.5 of Ney's lecture).

    A transition that `start` forbids stays forbidden, and a state that no frame visits is unchanged. Rare outliers are
    imputed first.

    Args:
        start: The initial model, such as one from `flat_start`.
        sequences: Sequences of symbols or of frames.
        method: `"baum_welch"` minimises `-log p(sequences)`. `"viterbi"` minimises
            `-max_states log p(sequences, states)`.
        form: The covariance structure. None gives each component its own covariance, of the kind that `start` has.
        rounds: The stopping rule. Its `delta` is in nats per frame.

    Returns:
        The trained model and the result.

    Raises:
        InputError: A sequence does not match the emissions or has no path, or all sequences are empty.
    """
    check_choice("method", method, ("baum_welch", "viterbi"))
    feature_names = start.feature_names or tuple(find_column_names(sequences))
    observations, lengths = concatenate_sequences(sequences, start.emissions, feature_names)
    if not lengths.any():
        raise InputError("there is nothing to train on: every sequence is empty")
    hmm = convert_to_float64(start.replace(feature_names=()))
    log_jacobian = 0.0
    if isinstance(start.emissions, Mixtures):
        form = form or Form("full" if start.emissions.full else "diagonal")
        observations = remove_outliers(observations)
        mean, deviation = compute_standardization(observations)
        hmm = hmm.replace(emissions=standardize_initial_mixtures(start.emissions, mean, deviation, form))
        observations = (observations - mean) / deviation
        log_jacobian = len(observations) * np.log(deviation).sum()
    observation_blocks = [
        jax.device_put((lanes.gather(observations), lanes.mask, lanes.resets))
        for lanes in batching.pack(lengths, longest=_MIN_LANE_LENGTH).batches(FRAMES_PER_BATCH)
    ]

    def run_em_step(hmm: HMM) -> tuple[float, HMM]:
        run_block = functools.partial(_run_expectation_step, method, jax.device_put(hmm))
        log_likelihood, expected_counts = batching.map_sum(run_block, observation_blocks)
        if not np.isfinite(log_likelihood):
            _check_paths_exist(start, sequences, lengths)
        return float(log_jacobian - log_likelihood), _reestimate_hmm(hmm, expected_counts, form or Form())

    method_display_name = "Baum-Welch" if method == "baum_welch" else "Viterbi"
    hmm, em_result = optim.iterate(run_em_step, hmm, rounds, method_display_name, len(observations))
    if isinstance(hmm.emissions, Mixtures):
        hmm = hmm.replace(emissions=hmm.emissions.mapped(deviation, mean))
    return hmm.replace(feature_names=feature_names), em_result


def _check_paths_exist(hmm: HMM, sequences: Sequences, lengths: np.ndarray) -> None:
    has_no_path = (hmm.log_likelihood(sequences) == -np.inf) & (lengths > 0)
    if has_no_path.any():
        sequence_index = int(has_no_path.argmax())
        raise InputError(
            f"a sequence of length {lengths[sequence_index]} has no path through the HMM", sequence_index=sequence_index
        )


def _reestimate_hmm(hmm: HMM, counts: _ExpectedCounts, form: Form) -> HMM:
    emissions: Discrete | Mixtures
    if isinstance(hmm.emissions, Mixtures):
        assert isinstance(counts.emissions, SufficientStatistics)
        emissions = reestimate_mixtures(hmm.emissions, counts.emissions, form)
    else:
        emissions = Discrete(compute_log_frequencies(np.asarray(counts.emissions), hmm.emissions.log_probabilities))
    start_log_probs = compute_log_frequencies(np.asarray(counts.start), hmm.start)
    if hmm.end is None:
        return HMM(start_log_probs, compute_log_frequencies(np.asarray(counts.transitions), hmm.transitions), emissions)
    outgoing_log_probs = compute_log_frequencies(np.c_[counts.transitions, counts.end], np.c_[hmm.transitions, hmm.end])
    return HMM(start_log_probs, outgoing_log_probs[:, :-1], emissions, outgoing_log_probs[:, -1])


@functools.partial(jit.quick_jit, static_argnums=0)
def _run_expectation_step(method: str, hmm: HMM, block: tuple[Array, Array, Array]) -> tuple[Array, _ExpectedCounts]:
    """Returns the block's log-likelihood, and the expected counts, which are its gradient in the log parameters."""
    observations, mask, resets = block

    def compute_log_likelihood(emission_scores: Array, transitions: Array, start: Array, end: Array | None) -> Array:
        if method == "baum_welch":
            return chain.log_partition(
                emission_scores, transitions, mask=mask, resets=resets, start=start, end=end
            ).sum()
        _, path_scores = chain.viterbi(emission_scores, transitions, mask=mask, resets=resets, start=start, end=end)
        return path_scores.sum()

    if isinstance(hmm.emissions, Mixtures):
        frames = observations.reshape(mask.size, -1).T
        emission_scores, responsibilities = compute_responsibilities(factorize_mixtures(hmm.emissions), frames)
        emission_scores = emission_scores.T.reshape(*mask.shape, -1)
    else:
        emission_scores = hmm.emissions.scores(observations)
    log_likelihood, gradients = jax.value_and_grad(compute_log_likelihood, range(4))(
        emission_scores, hmm.transitions, hmm.start, hmm.end
    )
    occupancies, transition_counts, start_counts, end_counts = gradients
    occupancies = occupancies.reshape(mask.size, -1)
    emission_counts: SufficientStatistics | Array
    if isinstance(hmm.emissions, Mixtures):
        emission_counts = accumulate_statistics(responsibilities * occupancies.T[:, None], frames, hmm.emissions.full)
    else:
        symbol_major_shape = hmm.emissions.log_probabilities.shape[::-1]
        emission_counts = jnp.zeros(symbol_major_shape).at[observations.ravel()].add(occupancies).T
    return log_likelihood, _ExpectedCounts(start_counts, transition_counts, emission_counts, end_counts)
