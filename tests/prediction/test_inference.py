"""The contract of `Inference`: JAX and NumPy must both give the answers of enumeration, and agree on deep stacks."""

import dataclasses
import itertools

import numpy as np
import pytest
from scipy.special import logsumexp

from dscrf_jax import InputError, model
from dscrf_jax.estimators._inference import JaxInference
from dscrf_jax.features import Frames, Overflow, Pipeline
from dscrf_jax.labels.spans import scheme_moves, span_joins, spans
from dscrf_jax.model import Constraints, LayerSpec, NumpyLayerParams, StackSpec
from dscrf_jax.prediction import NumpyInference, _numpy_inference, _recursions
from dscrf_jax.prediction._short_chain import ShortChain

LABELS = ["B-X", "I-X", "O"]
LENGTHS = np.array([3, 0, 5, 1, 4, 5, 2])
BIO_CONSTRAINTS = Constraints.of(scheme_moves(LABELS, "BIO"))
LINEAR_SPECS = {
    "constraints": StackSpec(labels=3, attributes=6, constraints=BIO_CONSTRAINTS),
    "transition features": StackSpec(labels=3, attributes=6, move_attributes=2),
}
DEEP_SPEC = StackSpec(
    labels=3,
    attributes=6,
    dense_dim=4,
    move_attributes=2,
    constraints=BIO_CONSTRAINTS,
    layers=(
        LayerSpec(states=2, groups=3, centred=True, attributes=4, window=1, scales=1),
        LayerSpec(chain=True, log=True, observations=False, posterior_window=1),
        LayerSpec(log=True, reach=1, posterior_scales=1, bias=False),
        LayerSpec(chain=True, reach=2, posterior_window=1),
    ),
)


def sample_weights(spec):
    rng = np.random.default_rng(0)
    weights_by_layer = [
        {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items() if shape}
        for shapes in map(spec.get_weight_shapes, range(len(spec.layers)))
    ]
    weights_by_layer[-1]["transitions"][0, 1] = 2  # This makes spans of several tokens likely.
    return weights_by_layer


def sample_frames(spec):
    rng = np.random.default_rng(1)
    frame_count = LENGTHS.sum()
    pins = rng.random((frame_count, 3)) < 0.9
    pins[:, 0] = True
    return Frames(
        LENGTHS,
        dense=rng.normal(size=(frame_count, spec.dense_dim)) if spec.dense_dim else None,
        ids=rng.integers(-1, spec.attributes, (frame_count, 2), np.int32),
        values=rng.normal(size=(frame_count, 2)),
        move_ids=rng.integers(-1, 2, (frame_count, 1), np.int32) if spec.move_attributes else None,
        pins=pins,
    )


def create_inference(library, spec):
    if library == "jax":
        params = tuple(model.LayerParams(**weights) for weights in sample_weights(spec))
        return JaxInference(spec, params, Pipeline("tokens"))
    return NumpyInference(spec, [NumpyLayerParams(**weights) for weights in sample_weights(spec)])


def enumerate_paths(spec, frames):
    """Returns all paths of one sequence under a linear model, and their probabilities."""
    [weights] = sample_weights(spec)
    length = frames.lengths[0]
    emissions = np.einsum("ts,tsl->tl", frames.values * (frames.ids >= 0), weights["sparse"][frames.ids])
    emissions = np.where(frames.pins, emissions + weights["bias"], -np.inf)
    transitions = np.tile(weights["transitions"], (length, 1, 1))
    if spec.move_attributes:
        transitions += (weights["moves"][frames.move_ids[:, 0]] * (frames.move_ids >= 0)).reshape(-1, 3, 3)
    paths = np.array(list(itertools.product(range(3), repeat=length)))
    scores = emissions[np.arange(length), paths].sum(1) + weights["start"][paths[:, 0]] + weights["end"][paths[:, -1]]
    scores += transitions[np.arange(1, length), paths[:, :-1], paths[:, 1:]].sum(1)
    if spec.constraints:
        bounded_paths = np.pad(paths, ((0, 0), (1, 1)), constant_values=3)
        scores[~spec.constraints.allowed[bounded_paths[:, :-1], bounded_paths[:, 1:]].all(1)] = -np.inf
    return paths, np.exp(scores - logsumexp(scores))


# Each further case for JAX would compile five queries. The deep stack covers its transition features.
@pytest.fixture(
    params=[("jax", "constraints"), *itertools.product(["numpy", "numpy, one sequence per batch"], LINEAR_SPECS)],
    ids=str,
)
def case(request, monkeypatch):
    """An implementation, its input, and for each nonempty sequence its index, its paths and their probabilities."""
    library, spec_name = request.param
    if library.endswith("per batch"):
        monkeypatch.setattr(_numpy_inference, "_FRAMES_PER_BATCH", 1)
    spec = LINEAR_SPECS[spec_name]
    frames = sample_frames(spec)
    distributions = [
        (index, *enumerate_paths(spec, frames.take(np.arange(len(LENGTHS)) == index)))
        for index in np.flatnonzero(LENGTHS)
    ]
    return create_inference(library, spec), frames, distributions


def compute_marginals(paths, probabilities):
    return np.einsum("p,ptl->tl", probabilities, np.eye(3)[paths])


def test_decode_paths_finds_the_most_probable_path(case):
    inference, frames, distributions = case
    actual_paths = inference.decode_paths(frames, None)
    assert actual_paths[1] == []
    for index, paths, probabilities in distributions:
        assert actual_paths[index] == paths[probabilities.argmax()].tolist()


def test_decode_paths_finds_the_allowed_path_with_the_highest_gain(case):
    inference, frames, distributions = case
    gain_matrix = np.array([[1, 0.9, 0], [0, 3, 0.2], [0.1, 0.8, 1]])
    actual_paths = inference.decode_paths(frames, gain_matrix)
    for index, paths, probabilities in distributions:
        expected_gains = compute_marginals(paths, probabilities) @ gain_matrix
        allowed_paths = paths[probabilities > 0]
        path_gains = expected_gains[np.arange(LENGTHS[index]), allowed_paths].sum(1)
        assert actual_paths[index] == allowed_paths[path_gains.argmax()].tolist()


def test_compute_posteriors_gives_the_marginals(case):
    inference, frames, distributions = case
    posteriors = inference.compute_posteriors(frames)
    for index, paths, probabilities in distributions:
        assert posteriors[index].dtype == np.float32
        np.testing.assert_allclose(posteriors[index], compute_marginals(paths, probabilities), atol=1e-5)


def test_decode_spans_gives_the_probability_of_exactly_each_span(case):
    inference, frames, distributions = case
    sequence_outputs = inference.decode_spans(frames, None, span_joins(LABELS))
    span_lengths = []
    for index, paths, probabilities in distributions:
        best_path, confidences = sequence_outputs[index].T
        assert best_path.tolist() == paths[probabilities.argmax()].tolist()
        for start, stop, span_type in spans([LABELS[int(label)] for label in best_path]):
            has_span = [(start, stop, span_type) in spans([LABELS[label] for label in path]) for path in paths]
            has_labels = (paths[:, start:stop] == best_path[start:stop]).all(1)
            assert confidences[start] == pytest.approx(probabilities[has_span & has_labels].sum(), abs=1e-5)
            span_lengths.append(stop - start)
    assert len(set(span_lengths)) > 1


def test_compute_log_probabilities_sums_over_the_candidates(case):
    inference, frames, distributions = case
    candidates = np.random.default_rng(2).random((LENGTHS.sum(), 3)) < 0.7
    log_probabilities = inference.compute_log_probabilities(frames, candidates)
    assert log_probabilities[1] == 0
    for index, paths, probabilities in distributions:
        is_candidate = candidates[LENGTHS[:index].sum() + np.arange(LENGTHS[index]), paths].all(1)
        assert np.exp(log_probabilities[index]) == pytest.approx(probabilities[is_candidate].sum(), abs=1e-5)


def test_numpy_matches_jax_on_a_stack_with_every_kind_of_layer(monkeypatch):
    overflow = Overflow(np.array([0, 9, 9]), np.array([1, 5, -1]), np.array([0.5, 2.0, 3.0]))
    frames = dataclasses.replace(sample_frames(DEEP_SPEC), overflow=overflow)
    expected = create_inference("jax", DEEP_SPEC).compute_posteriors(frames)
    monkeypatch.setattr(_numpy_inference, "_FRAMES_PER_BATCH", 8)
    monkeypatch.setattr(_numpy_inference, "_GATHERED_WEIGHTS_PER_BLOCK", 30)
    actual = create_inference("numpy", DEEP_SPEC).compute_posteriors(frames)
    np.testing.assert_allclose(np.concatenate(list(filter(len, actual))), np.concatenate(expected), atol=1e-4)


def sample_lattice(rng, lengths, scale):
    """Returns random scores of 4 labels, with some transitions forbidden."""
    transitions = np.where((rng.random((4, 4)) < 0.3) & ~np.eye(4, dtype=bool), -np.inf, rng.normal(size=(4, 4)))
    scores = (rng.normal(size=(sum(lengths), 4)), transitions, *rng.normal(size=(2, 4)))
    return _recursions.Lattice(*(scale * array for array in scores), np.array(lengths))


def run_reference_recursion(lattice, reduce_scores):
    """Returns, for each frame of one sequence, the reduction of the scores of all paths through each label."""
    forward, backward = [lattice.start + lattice.emissions[0]], [lattice.end]
    for emissions, later_emissions in zip(lattice.emissions[1:], lattice.emissions[:0:-1], strict=True):
        forward.append(reduce_scores(forward[-1][:, None] + lattice.transitions, 0) + emissions)
        backward.append(reduce_scores(lattice.transitions + later_emissions + backward[-1], 1))
    return np.array(forward) + backward[::-1]


@pytest.mark.parametrize("scale", [0.01, 1, 30, 1000])
def test_numpy_recursions_are_exact_for_long_sequences_and_extreme_scores(scale, monkeypatch):
    monkeypatch.setattr(_recursions, "_TRANSITION_SCORES_PER_BLOCK", 80)
    monkeypatch.setattr(_recursions, "_MIN_ROWS_FOR_MATMUL", 3)
    lattice = sample_lattice(np.random.default_rng(0), [40, 3, 17, 1, 18, 2, 9], scale)
    with np.errstate(all="ignore"):
        labels = _recursions.find_best_paths(lattice)
        marginals = _recursions.compute_messages(lattice).compute_marginals()
    for frame_indices in np.split(np.arange(len(labels)), np.cumsum(lattice.lengths)[:-1]):
        sequence_lattice = lattice._replace(emissions=lattice.emissions[frame_indices])
        assert (labels[frame_indices] == run_reference_recursion(sequence_lattice, np.max).argmax(1)).all()
        scores = run_reference_recursion(sequence_lattice, logsumexp)
        np.testing.assert_allclose(marginals[frame_indices], np.exp(scores - logsumexp(scores[0])), atol=1e-9)


def test_short_chain_gives_exact_answers_or_none():
    rng = np.random.default_rng(0)
    outcomes = []
    for scale in [0.01, 0.3, 3, 30, 1000] * 40:
        lattice = sample_lattice(rng, [rng.integers(1, 30)], scale)
        short_chain = ShortChain(lattice.transitions, lattice.start, lattice.end)
        path = short_chain.find_best_path(lattice.emissions)
        assert path in (None, run_reference_recursion(lattice, np.max).argmax(1).tolist())
        with np.errstate(all="ignore"):
            messages = short_chain.compute_messages(lattice.emissions)
            if messages is not None:
                expected = _recursions.compute_messages(lattice).compute_marginals()
                np.testing.assert_allclose(messages.compute_marginals(), expected, atol=1e-9)
        outcomes.append((path is not None, messages is not None))
    assert np.all(np.abs(np.mean(outcomes, 0) - 0.55) < 0.4)


def test_a_tie_goes_to_the_lowest_label():
    spec = StackSpec(labels=3, attributes=1)
    inference = NumpyInference(spec, [NumpyLayerParams(sparse=np.array([[0.0, 1, 1]]), transitions=np.zeros((3, 3)))])
    assert inference.decode_paths(Frames(np.array([2]), ids=np.zeros((2, 1), np.int32)), None) == [[1, 1]]


@pytest.mark.parametrize("large_value", [1e8, 1e15])
@pytest.mark.parametrize("library", ["jax", "numpy"])
def test_one_large_emission_does_not_affect_the_precision_of_other_frames(library, large_value):
    spec = LINEAR_SPECS["constraints"]
    frames = sample_frames(spec)
    is_large = np.isin(np.arange(LENGTHS.sum()), [0, 3, 10, 15])
    frames.pins[is_large] = True
    frames.ids[is_large, 0] = np.flatnonzero(sample_weights(spec)[0]["sparse"].argmax(1) != 1)[0]  # I-X cannot start.
    frames.values[is_large, 0] = large_value
    inference = create_inference(library, spec)
    actual_paths, posteriors = inference.decode_paths(frames, None), inference.compute_posteriors(frames)
    candidates = np.eye(3, dtype=bool)[list(itertools.chain.from_iterable(actual_paths))]
    log_probabilities = inference.compute_log_probabilities(frames, candidates)
    frames.values[is_large, 0] = 1e4  # This determines the same label, and enumeration remains accurate.
    for index in np.flatnonzero(LENGTHS):
        paths, probabilities = enumerate_paths(spec, frames.take(np.arange(len(LENGTHS)) == index))
        assert actual_paths[index] == paths[probabilities.argmax()].tolist()
        np.testing.assert_allclose(posteriors[index], compute_marginals(paths, probabilities), atol=1e-5)
        assert np.exp(log_probabilities[index]) == pytest.approx(probabilities.max(), abs=1e-5)


def test_viterbi_ignores_a_large_emission_of_a_forbidden_label():
    emissions = np.array([[1e9, 0, 1], [0, 1, 0]], np.float32)
    start = np.array([-np.inf, 0, 0], np.float32)
    lattice = _recursions.Lattice(emissions, np.zeros((3, 3), np.float32), start, np.zeros(3), np.array([2]))
    assert _recursions.find_best_paths(lattice).tolist() == [2, 1]


def test_single_sequence_ignores_the_floating_point_error_settings():
    params = NumpyLayerParams(sparse=np.array([[0.0, 1000, 1]]), transitions=np.zeros((3, 3)))
    inference = NumpyInference(StackSpec(labels=3, attributes=1), [params])
    with np.errstate(all="raise"):
        assert inference.decode_paths(Frames(np.array([2]), ids=np.zeros((2, 1), np.int32)), None) == [[1, 1]]


def test_numpy_rejects_frames_of_another_model():
    with pytest.raises(InputError, match="inputs has 4 dense features"):
        create_inference("numpy", LINEAR_SPECS["constraints"]).compute_posteriors(sample_frames(DEEP_SPEC))
