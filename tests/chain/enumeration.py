"""Small random inference problems of one shape, and their exact solutions by enumeration of all paths in float64."""

import dataclasses
import functools
import itertools

import numpy as np
from scipy.special import logsumexp

ROW_COUNT = 4
ROW_LENGTH = 5
LABEL_COUNT = 3

# The axes of the transitions that precede `(labels, labels)`.
SHARED_SHAPE = ()
PER_POSITION_SHAPE = (ROW_COUNT, ROW_LENGTH)


@dataclasses.dataclass(frozen=True)
class PathTable:
    """All paths through the unmasked positions of one row, and their scores."""

    positions: np.ndarray
    paths: np.ndarray
    scores: np.ndarray

    @functools.cached_property
    def log_partition(self):
        return logsumexp(self.scores)

    @property
    def has_legal_path(self):
        return self.log_partition > -np.inf

    @property
    def log_probabilities(self):
        return self.scores - self.log_partition if self.has_legal_path else self.scores

    @property
    def marginals(self):
        marginals = np.zeros((ROW_LENGTH, LABEL_COUNT))
        marginals[self.positions] = np.tensordot(np.exp(self.log_probabilities), np.eye(LABEL_COUNT)[self.paths], 1)
        return marginals

    def find_path_index(self, row_labels):
        [path_index] = np.flatnonzero((self.paths == row_labels[self.positions]).all(1))
        return path_index

    def find_best_paths(self, path_count):
        """Returns labels and scores in the format of `chain.nbest`."""
        best_path_indices = np.argsort(-self.scores)[: min(path_count, np.isfinite(self.scores).sum())]
        labels = np.full((path_count, ROW_LENGTH), -1)
        labels[: len(best_path_indices), self.positions] = self.paths[best_path_indices]
        return labels, np.pad(
            self.scores[best_path_indices], (0, path_count - len(best_path_indices)), constant_values=-np.inf
        )


@dataclasses.dataclass(frozen=True)
class InferenceProblem:
    """The arguments of the functions of `chain`. `scale` is the standard deviation of the scores."""

    emissions: np.ndarray
    transitions: np.ndarray
    labels: np.ndarray
    keywords: dict
    scale: float

    @functools.cached_property
    def path_tables(self):
        return [self.enumerate_paths(row) for row in range(ROW_COUNT)]

    def enumerate_paths(self, row):
        positions = np.flatnonzero(self.keywords["mask"][row])
        resets = self.keywords["resets"][row, positions]
        transitions = np.broadcast_to(self.transitions, (*PER_POSITION_SHAPE, LABEL_COUNT, LABEL_COUNT))[row]
        paths = np.array(list(itertools.product(range(LABEL_COUNT), repeat=len(positions))), int)
        scores = np.zeros(len(paths))
        for step, position in enumerate(positions):
            labels = paths[:, step]
            scores += self.emissions[row, position, labels]
            if step == 0 or resets[step]:
                scores += self.keywords["start"][labels]
            else:
                scores += transitions[position, paths[:, step - 1], labels]
            if step == len(positions) - 1 or resets[step + 1]:
                scores += self.keywords["end"][labels]
        return PathTable(positions, paths, scores)


@functools.cache
def generate_problem(seed, leading_shape, scale):
    """Odd seeds have forbidden scores, and multiples of 3 have resets. Masked positions hold NaN and the label -100."""
    rng = np.random.default_rng(seed)
    forbidden_rate = 0.15 if seed % 2 else 0
    reset_rate = 0.3 if seed % 3 == 0 else 0

    def sample_scores(*shape):
        return np.where(rng.random(shape) < forbidden_rate, -np.inf, scale * rng.normal(size=shape)).astype(np.float32)

    mask = rng.random((ROW_COUNT, ROW_LENGTH)) < 0.75
    emissions = np.where(mask[..., None], sample_scores(ROW_COUNT, ROW_LENGTH, LABEL_COUNT), np.nan)
    labels = np.where(mask, rng.integers(LABEL_COUNT, size=mask.shape), -100)
    resets = rng.random(mask.shape) < reset_rate
    keywords = {"mask": mask, "start": sample_scores(LABEL_COUNT), "end": sample_scores(LABEL_COUNT), "resets": resets}
    return InferenceProblem(emissions, sample_scores(*leading_shape, LABEL_COUNT, LABEL_COUNT), labels, keywords, scale)


def generate_problems(leading_shape, seed_count=24, scales=(1, 15, 300)):
    """The largest scales underflow in float32, so they exercise the log-domain fallback."""
    return [generate_problem(seed, leading_shape, scale) for seed in range(seed_count) for scale in scales]


def make_default_keywords(mask=None):
    """Returns neutral keywords with the types of `InferenceProblem.keywords`, so calls reuse compiled functions."""
    return {
        "mask": np.ones((ROW_COUNT, ROW_LENGTH), bool) if mask is None else mask,
        "start": np.zeros(LABEL_COUNT, np.float32),
        "end": np.zeros(LABEL_COUNT, np.float32),
        "resets": np.zeros((ROW_COUNT, ROW_LENGTH), bool),
    }
