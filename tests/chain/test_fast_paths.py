"""Compares the code paths that depend on the shape or the backend with a float64 reference in NumPy."""

import dataclasses
import functools
from unittest import mock

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dscrf_jax import chain
from dscrf_jax.chain import _lattice, _scan

# Each shape is `(rows, time, labels)`. No other module uses them, so `small_blocks` is in effect when they are traced.
ROWS_LAST_SHAPE = (37, 11, 5)
LABELS_LAST_SHAPE = (37, 6, 70)
CHUNKED_SHAPE = (3, 1100, 4)
EMISSION_SHAPES = [ROWS_LAST_SHAPE, LABELS_LAST_SHAPE, CHUNKED_SHAPE]


@pytest.fixture
def small_blocks(monkeypatch):
    """Lowers the size thresholds, so that small batches use row blocks."""
    monkeypatch.setattr(_lattice, "_SCORES_PER_BLOCK", 0)
    monkeypatch.setattr(_lattice, "_MIN_SCORES_PER_STEP", 0)


@dataclasses.dataclass
class ReferenceResults:
    """The results of the textbook recursions, for each row."""

    log_partitions: np.ndarray
    marginals: np.ndarray
    transition_counts: np.ndarray
    best_paths: np.ndarray


@dataclasses.dataclass
class InferenceProblem:
    emissions: np.ndarray
    transitions: np.ndarray
    mask: np.ndarray
    resets: np.ndarray
    start: np.ndarray

    @property
    def keywords(self):
        return {"mask": self.mask, "resets": self.resets, "start": self.start}

    def iterate_sequences(self):
        """Yields the row and the positions of each sequence."""
        for row, row_mask in enumerate(self.mask):
            unmasked_positions = np.flatnonzero(row_mask)
            for positions in np.split(unmasked_positions, np.flatnonzero(self.resets[row, unmasked_positions])):
                if len(positions):
                    yield row, positions

    @functools.cached_property
    def reference(self):
        row_count = len(self.mask)
        reference = ReferenceResults(
            log_partitions=np.zeros(row_count),
            marginals=np.zeros(self.emissions.shape),
            transition_counts=np.zeros((row_count, *self.transitions.shape)),
            best_paths=np.full(self.mask.shape, -1),
        )
        for row, positions in self.iterate_sequences():
            emissions = self.emissions[row, positions].astype(np.float64)
            emissions[0] += self.start
            log_partition, marginals, transition_counts = run_forward_backward(emissions, self.transitions)
            reference.log_partitions[row] += log_partition
            reference.marginals[row, positions] = marginals
            reference.transition_counts[row] += transition_counts
            reference.best_paths[row, positions] = run_viterbi(emissions, self.transitions)
        return reference


def run_forward_backward(emissions, transitions):
    """Returns the log partition function, the marginals and the expected transition counts of one sequence."""
    forward_scores = emissions.copy()
    backward_scores = np.zeros_like(emissions)
    for step in range(1, len(emissions)):
        forward_scores[step] += np.logaddexp.reduce(forward_scores[step - 1, :, None] + transitions, axis=0)
        backward_scores[-step - 1] = np.logaddexp.reduce(
            transitions + emissions[-step] + backward_scores[-step], axis=1
        )
    log_partition = np.logaddexp.reduce(forward_scores[-1])
    pair_scores = forward_scores[:-1, :, None] + transitions + (emissions + backward_scores)[1:, None, :]
    return (
        log_partition,
        np.exp(forward_scores + backward_scores - log_partition),
        np.exp(pair_scores - log_partition).sum(0),
    )


def run_viterbi(emissions, transitions):
    best_scores = emissions.copy()
    for step in range(1, len(emissions)):
        best_scores[step] += (best_scores[step - 1, :, None] + transitions).max(0)
    reversed_path = [best_scores[-1].argmax()]
    for step_scores in best_scores[-2::-1]:
        reversed_path.append((step_scores + transitions[:, reversed_path[-1]]).argmax())
    return reversed_path[::-1]


def compute_reference_entropies(problem):
    """Returns `log Z - E[score]` of each row, which is accurate in float64."""
    reference = problem.reference
    emission_scores = np.where(reference.marginals > 0, problem.emissions, 0) * reference.marginals
    transition_scores = np.where(reference.transition_counts > 0, problem.transitions, 0) * reference.transition_counts
    entropies = reference.log_partitions - emission_scores.sum((1, 2)) - transition_scores.sum((1, 2))
    for row, positions in problem.iterate_sequences():
        entropies[row] -= reference.marginals[row, positions[0]] @ problem.start
    return entropies


def compute_reference_log_likelihood(problem, labels, row_weights):
    """Returns the weighted log-likelihood, and its gradients for the emissions, the transitions and `start`."""
    reference = problem.reference
    total_log_likelihood = -row_weights @ reference.log_partitions
    emission_gradient = -row_weights[:, None, None] * reference.marginals
    transition_gradient = -np.tensordot(row_weights, reference.transition_counts, 1)
    start_gradient = np.zeros(len(problem.start))
    for row, positions in problem.iterate_sequences():
        if row_weights[row] == 0:
            continue
        path = labels[row, positions]
        path_score = problem.emissions[row, positions, path].sum() + problem.transitions[path[:-1], path[1:]].sum()
        total_log_likelihood += row_weights[row] * (path_score + problem.start[path[0]])
        emission_gradient[row, positions, path] += row_weights[row]
        np.add.at(transition_gradient, (path[:-1], path[1:]), row_weights[row])
        start_gradient += emission_gradient[row, positions[0]]
    return total_log_likelihood, (emission_gradient, transition_gradient, start_gradient)


@functools.cache
def generate_problem(shape):
    """Returns a problem with masked NaN, padding, resets and a forbidden transition from label 0 to the last label."""
    row_count, length, label_count = shape
    rng = np.random.default_rng(0)
    row_lengths = length * rng.uniform(0.6, 1.1, (row_count, 1))
    mask = (rng.random((row_count, length)) > 0.1) & (np.arange(length) < row_lengths)
    emissions = np.where(mask[..., None], 2 * rng.normal(size=shape), np.nan).astype(np.float32)
    transitions = rng.normal(size=(label_count, label_count)).astype(np.float32)
    transitions[0, -1] = -np.inf
    resets = rng.random((row_count, length)) < 2 / length
    return InferenceProblem(emissions, transitions, mask, resets, start=rng.normal(size=label_count).astype(np.float32))


@functools.cache
def generate_non_mixing_problem():
    """Returns a problem that allows only self-transitions, so the influence of the initial carry never decays."""
    _, length, label_count = CHUNKED_SHAPE
    emissions = 0.05 * np.random.default_rng(0).normal(size=CHUNKED_SHAPE).astype(np.float32)
    transitions = np.where(np.eye(label_count), 0, -np.inf).astype(np.float32)
    mask = np.arange(length) < np.array([[length], [700], [900]])
    return InferenceProblem(
        emissions, transitions, mask, resets=np.zeros_like(mask), start=np.zeros(label_count, np.float32)
    )


def generate_legal_labels(shape):
    return np.random.default_rng(1).integers(1, shape[2], size=shape[:2])


def test_shapes_select_row_blocks_and_chunks(small_blocks, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    assert _lattice.choose_rows_per_block(*ROWS_LAST_SHAPE) == 16
    assert _lattice.choose_rows_per_block(*LABELS_LAST_SHAPE) == 16
    assert _scan.choose_chunk_count(length=CHUNKED_SHAPE[1], row_count=CHUNKED_SHAPE[0]) == 16


def test_log_partition_in_padded_row_blocks_without_mask_matches_reference(small_blocks):
    problem = generate_problem(ROWS_LAST_SHAPE)
    mask = np.ones_like(problem.mask)
    problem = dataclasses.replace(problem, emissions=np.nan_to_num(problem.emissions), mask=mask)
    log_partitions = chain.log_partition(
        problem.emissions, problem.transitions, resets=problem.resets, start=problem.start
    )
    assert_allclose(log_partitions, problem.reference.log_partitions, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("shape", EMISSION_SHAPES, ids=str)
def test_marginals_match_reference(small_blocks, shape):
    problem = generate_problem(shape)
    marginals = chain.marginals(problem.emissions, problem.transitions, **problem.keywords)
    assert_allclose(marginals, problem.reference.marginals, atol=1e-4)


@pytest.mark.parametrize("shape", EMISSION_SHAPES, ids=str)
def test_viterbi_matches_reference(small_blocks, shape):
    problem = generate_problem(shape)
    labels, _ = chain.viterbi(problem.emissions, problem.transitions, **problem.keywords)
    assert_array_equal(labels, problem.reference.best_paths)


@pytest.mark.parametrize("shape", [ROWS_LAST_SHAPE, CHUNKED_SHAPE], ids=str)
def test_entropy_matches_reference(small_blocks, shape):
    problem = generate_problem(shape)
    entropies = chain.entropy(problem.emissions, problem.transitions, **problem.keywords)
    assert_allclose(entropies, compute_reference_entropies(problem), rtol=1e-5)


def test_entropy_near_zero_is_precise_on_long_constrained_rows():
    problem = generate_problem(CHUNKED_SHAPE)
    sharp_emissions = problem.emissions / 8 + 16 * np.eye(4, dtype=np.float32)[generate_legal_labels(CHUNKED_SHAPE)]
    problem = dataclasses.replace(problem, emissions=sharp_emissions)
    entropies = chain.entropy(problem.emissions, problem.transitions, **problem.keywords)
    expected = compute_reference_entropies(problem)
    assert expected.max() < 0.1
    assert_allclose(entropies, expected, rtol=1e-3)


def test_entropy_of_non_mixing_chain_does_not_accumulate_error():
    problem = generate_non_mixing_problem()
    entropies = chain.entropy(problem.emissions, problem.transitions, **problem.keywords)
    assert_allclose(entropies, compute_reference_entropies(problem), atol=1e-4)


@pytest.mark.parametrize("shape", [ROWS_LAST_SHAPE, CHUNKED_SHAPE], ids=str)
def test_sample_frequencies_match_reference(small_blocks, shape):
    problem = generate_problem(shape)
    keys = jax.random.split(jax.random.key(0), 200)
    draw_sample = functools.partial(chain.sample, emissions=problem.emissions, transitions=problem.transitions)
    samples = np.asarray(jax.vmap(lambda key: draw_sample(key, **problem.keywords))(keys))
    label_frequencies = (samples[..., None] == np.arange(shape[2])).mean(0)
    assert_allclose(label_frequencies, problem.reference.marginals, atol=0.18)  # 5 standard deviations.
    transition_counts = np.zeros(problem.transitions.shape)
    for row, positions in problem.iterate_sequences():
        np.add.at(transition_counts, (samples[:, row, positions[:-1]], samples[:, row, positions[1:]]), 1)
    expected_counts = len(keys) * problem.reference.transition_counts.sum(0)
    assert (np.abs(transition_counts - expected_counts) <= 5 * np.sqrt(expected_counts)).all()


@functools.partial(jax.jit, static_argnums=0)
def compute_sum_and_gradients(likelihood_function, emissions, transitions, labels, keywords):
    """Returns the sum of `likelihood_function`, and its gradients for the emissions, the transitions and `start`."""

    def compute_total(emissions, transitions, start):
        return likelihood_function(emissions, transitions, labels, **keywords | {"start": start}).sum()

    return jax.value_and_grad(compute_total, argnums=(0, 1, 2))(emissions, transitions, keywords["start"])


@pytest.mark.parametrize("has_forbidden_row", [False, True], ids=["legal", "forbidden row"])
@pytest.mark.parametrize(
    ("likelihood_function", "shape"),
    [*((chain.total_log_likelihood, shape) for shape in EMISSION_SHAPES), (chain.log_likelihood, ROWS_LAST_SHAPE)],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_weighted_log_likelihood_and_gradients_match_reference(
    small_blocks, likelihood_function, shape, has_forbidden_row
):
    problem = generate_problem(shape)
    labels = generate_legal_labels(shape)
    row_weights = np.linspace(2, 0, shape[0])
    keywords = problem.keywords | {"weights": np.repeat(row_weights[:, None], shape[1], axis=1)}
    if has_forbidden_row:
        labels[0, 0::2] = 0
        labels[0, 1::2] = shape[2] - 1
        row_weights[0] = 0  # The reference omits the row.
    actual_total, gradients = compute_sum_and_gradients(
        likelihood_function, problem.emissions, problem.transitions, labels, keywords
    )
    expected_total, expected_gradients = compute_reference_log_likelihood(problem, labels, row_weights)
    assert_allclose(actual_total, -np.inf if has_forbidden_row else expected_total, rtol=1e-5)
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-4, atol=1e-4), gradients, expected_gradients)


def test_total_log_likelihood_without_differentiation_matches_reference(small_blocks):
    problem = generate_problem(ROWS_LAST_SHAPE)
    labels = generate_legal_labels(ROWS_LAST_SHAPE)
    total = chain.total_log_likelihood(problem.emissions, problem.transitions, labels, **problem.keywords)
    expected_total, _ = compute_reference_log_likelihood(problem, labels, row_weights=np.ones(len(labels)))
    assert_allclose(total, expected_total, rtol=1e-5)


@pytest.mark.parametrize("shape", [(17, 5, 3), (1, 520, 3)], ids=["rows last", "chunks"])
def test_total_log_likelihood_second_derivative_matches_finite_differences(float64, small_blocks, shape):
    rng = np.random.default_rng(1)
    emissions = rng.normal(size=shape)
    transitions, direction = rng.normal(size=(2, 3, 3))
    labels = rng.integers(3, size=shape[:2])

    @jax.jit
    def compute_gradient_and_tangent(transitions):
        compute_gradient = jax.grad(lambda transitions: chain.total_log_likelihood(emissions, transitions, labels))
        return jax.jvp(compute_gradient, (transitions,), (direction,))

    with chain.optimistic():  # `test_derivatives.py` covers the log domain, which doubles the compilation time.
        _, tangent = compute_gradient_and_tangent(transitions)
        upper_gradient, _ = jax.device_get(compute_gradient_and_tangent(transitions + 1e-5 * direction))
        lower_gradient, _ = jax.device_get(compute_gradient_and_tangent(transitions - 1e-5 * direction))
    assert_allclose(tangent, (upper_gradient - lower_gradient) / 2e-5, rtol=1e-5, atol=1e-6, equal_nan=False)


class SpeculationRecorder:
    """Runs a function of `chain` as on a given backend, and records whether each speculative scan is accepted.

    It traces the function beneath its `jax.jit` decorator, so the patches neither use nor affect the shared caches.
    """

    def __init__(self, function, backend):
        self.acceptance_flags = []
        scan_speculatively = _scan._scan_speculatively

        def scan_and_record(*arguments):
            outputs, is_verified = scan_speculatively(*arguments)
            jax.debug.callback(lambda is_accepted: self.acceptance_flags.append(bool(is_accepted)), is_verified.all())
            return outputs, is_verified

        def call_with_patches(emissions, transitions, keywords):
            with (
                mock.patch.object(jax, "default_backend", return_value=backend),
                mock.patch.object(_scan, "_scan_speculatively", scan_and_record),
                chain.optimistic(),
            ):
                return function.__wrapped__(emissions, transitions, **keywords)

        self.jitted_function = jax.jit(call_with_patches)

    def run_problem(self, problem):
        """Returns the result of the function, and one flag per speculative scan."""
        self.acceptance_flags.clear()
        inference_result = jax.device_get(
            self.jitted_function(problem.emissions, problem.transitions, problem.keywords)
        )
        jax.effects_barrier()
        return inference_result, list(self.acceptance_flags)


get_recorder = functools.cache(SpeculationRecorder)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_marginals_accept_chunks_of_mixing_chain(backend):
    problem = generate_problem(CHUNKED_SHAPE)
    marginals, acceptance_flags = get_recorder(chain.marginals, backend).run_problem(problem)
    assert acceptance_flags == [True, True]
    assert_allclose(marginals, problem.reference.marginals, atol=1e-4)


def test_warmup_scan_is_rejected_for_non_mixing_chain():
    marginals, acceptance_flags = get_recorder(chain.marginals, "cpu").run_problem(generate_non_mixing_problem())
    assert acceptance_flags == [False, False]
    assert np.isnan(marginals).all()


def test_sequential_fallback_matches_reference_for_non_mixing_chain():
    problem = generate_non_mixing_problem()
    marginals = chain.marginals(problem.emissions, problem.transitions, **problem.keywords)
    labels, _ = chain.viterbi(problem.emissions, problem.transitions, **problem.keywords)
    assert_allclose(marginals, problem.reference.marginals, atol=1e-4)
    assert_array_equal(labels, problem.reference.best_paths)


def test_transfer_matrices_are_accepted_for_non_mixing_chain():
    problem = generate_non_mixing_problem()
    marginals, acceptance_flags = get_recorder(chain.marginals, "gpu").run_problem(problem)
    assert acceptance_flags == [True, True]
    assert_allclose(marginals, problem.reference.marginals, atol=1e-4)


def test_viterbi_with_transfer_matrices_accepts_chunks_with_masks_and_resets():
    problem = generate_problem(CHUNKED_SHAPE)
    (labels, _), acceptance_flags = get_recorder(chain.viterbi, "gpu").run_problem(problem)
    assert acceptance_flags == [True, True]
    assert_array_equal(labels, problem.reference.best_paths)


def test_viterbi_with_transfer_matrices_matches_reference_for_non_mixing_chain():
    problem = generate_non_mixing_problem()
    (labels, _), _ = get_recorder(chain.viterbi, "gpu").run_problem(problem)
    assert_array_equal(labels, problem.reference.best_paths)


def test_total_log_likelihood_gradient_memory_is_linear_in_length_times_labels():
    length = 20_000
    label_count = 50
    emissions = jax.ShapeDtypeStruct((length, label_count), np.float32)
    transitions = jax.ShapeDtypeStruct((label_count, label_count), np.float32)
    labels = jax.ShapeDtypeStruct((length,), np.int32)
    compute_gradients = jax.jit(jax.grad(chain.total_log_likelihood, argnums=(0, 1)))
    compiled_gradients = compute_gradients.lower(emissions, transitions, labels).compile()
    emission_bytes = length * label_count * emissions.dtype.itemsize
    assert compiled_gradients.memory_analysis().temp_size_in_bytes < 16 * emission_bytes
