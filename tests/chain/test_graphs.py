"""Compares inference on sparse graphs with an enumeration of all paths. Each row has its own graph."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from dscrf_jax import InputError, chain

pytestmark = pytest.mark.usefixtures("float64")

ROW_COUNT = 30
ROW_LENGTH = 5
STATE_COUNT = 4
ARC_COUNT = 2


class GraphProblem(NamedTuple):
    emissions: np.ndarray
    graph: chain.Graph
    mask: np.ndarray


class ReferenceResults(NamedTuple):
    log_partitions: np.ndarray
    marginals: np.ndarray
    best_paths: np.ndarray
    best_scores: np.ndarray


@pytest.fixture(scope="module")
def problem():
    rng = np.random.default_rng(0)

    def sample_scores(*shape):
        return np.where(rng.random(shape) < 0.3, -np.inf, 3 * rng.normal(size=shape))

    all_source_states = np.tile(np.arange(STATE_COUNT)[:, None], (ROW_COUNT, 1, STATE_COUNT))
    graph = chain.Graph(
        sources=rng.permuted(all_source_states, axis=1)[:, :ARC_COUNT],
        scores=sample_scores(ROW_COUNT, ARC_COUNT, STATE_COUNT),
        start=sample_scores(ROW_COUNT, STATE_COUNT),
        end=sample_scores(ROW_COUNT, STATE_COUNT),
    )
    mask = rng.random((ROW_COUNT, ROW_LENGTH)) < 0.8
    mask[:, 2] = True
    emissions = rng.normal(size=(ROW_COUNT, ROW_LENGTH, STATE_COUNT))
    emissions[~mask] = np.nan
    return GraphProblem(emissions, graph, mask)


@pytest.fixture(scope="module")
def reference(problem):
    emissions, graph, mask = problem
    reference = ReferenceResults(
        np.zeros(ROW_COUNT), np.zeros(emissions.shape), np.full(mask.shape, -1), np.zeros(ROW_COUNT)
    )
    for row in range(ROW_COUNT):
        transitions = np.full((STATE_COUNT, STATE_COUNT), -np.inf)
        transitions[graph.sources[row], np.arange(STATE_COUNT)] = graph.scores[row]
        positions = np.flatnonzero(mask[row])
        paths = np.array(list(itertools.product(range(STATE_COUNT), repeat=len(positions))))
        path_scores = emissions[row, positions, paths].sum(1) + transitions[paths[:, :-1], paths[:, 1:]].sum(1)
        path_scores += graph.start[row, paths[:, 0]] + graph.end[row, paths[:, -1]]
        reference.log_partitions[row] = np.logaddexp.reduce(path_scores)
        reference.best_scores[row] = path_scores.max()
        if path_scores.max() > -np.inf:
            reference.marginals[row, positions] = np.tensordot(softmax(path_scores), np.eye(STATE_COUNT)[paths], 1)
            reference.best_paths[row, positions] = paths[path_scores.argmax()]
    assert 0 < np.isfinite(reference.log_partitions).sum() < ROW_COUNT  # Some rows have no legal path.
    return reference


def test_graph_log_partition_matches_enumeration(problem, reference):
    log_partitions = chain.graph_log_partition(problem.emissions, problem.graph, mask=problem.mask)
    assert_allclose(log_partitions, reference.log_partitions)


def test_graph_marginals_match_enumeration(problem, reference):
    marginals = chain.graph_marginals(problem.emissions, problem.graph, mask=problem.mask)
    assert_allclose(marginals, reference.marginals, atol=1e-12)


def test_graph_viterbi_matches_enumeration(problem, reference):
    paths, scores = chain.graph_viterbi(problem.emissions, problem.graph, mask=problem.mask)
    assert_array_equal(paths, reference.best_paths)
    assert_allclose(scores, reference.best_scores)


def test_graph_viterbi_rejects_mismatched_state_count(problem):
    with pytest.raises(InputError, match="emissions, mask and graph do not match"):
        chain.graph_viterbi(problem.emissions[..., :3], problem.graph)
