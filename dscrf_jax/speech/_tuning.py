"""Tunes the LM scale, the word penalty and the hybrid model's weight on held-out utterances."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dscrf_jax.speech._acoustic_model import AcousticModel, get_default_lm_scale
from dscrf_jax.speech._decoder import Decoder
from dscrf_jax.speech._lattice import Lattice, Weights
from dscrf_jax.speech._utterances import Utterances
from dscrf_jax.speech._word_errors import count_edits

# Both axes of the grid are in multiples of the default LM scale.
_LM_SCALE_FACTORS = np.geomspace(0.5, 2, 7)
_WORD_PENALTY_FACTORS = np.linspace(-3, 3, 7)
_HYBRID_WEIGHTS = (0.6, 0.8, 0.9, 1.0)
# The fraction of errors added per squared grid step from the center, so that noise cannot move the optimum far.
_DISTANCE_PENALTY = 0.005


class _TuningTrial(NamedTuple):
    """The best grid point for one hybrid weight. The best trial sorts first."""

    smoothed_error_count: float
    error_count: int
    weights: Weights
    hybrid_weight: float


def tune_decoding_weights(
    decoder: Decoder, utterances: Utterances, references: Sequence[list[str]]
) -> tuple[AcousticModel, float]:
    """Searches a grid of weights by lattice rescoring.

    Args:
        decoder: Holds the model to tune.
        utterances: Utterances on which the model was not trained.
        references: Their transcripts.

    Returns:
        The model with the selected weights, and its word error rate on `utterances` in percent.
    """
    model = decoder.model
    gmm_scorer, features = decoder.run_adaptation_passes(utterances)
    cached_gmm_scorer = functools.lru_cache(1)(gmm_scorer)
    trials = []
    for hybrid_weight in _HYBRID_WEIGHTS if model.hybrid else (0.0,):
        scorer = decoder.interpolate_with_hybrid(
            lambda indices: cached_gmm_scorer(tuple(indices)), features, hybrid_weight
        )
        lattices = decoder.run_pass(utterances, scorer, Weights(get_default_lm_scale(hybrid_weight)), hybrid_weight)
        trials.append(_search_grid(lattices, references, hybrid_weight))
    best_trial = min(trials)

    model = dataclasses.replace(model, final_pass_weights=best_trial.weights)
    if model.hybrid:
        hybrid = dataclasses.replace(model.hybrid, interpolation_weight=best_trial.hybrid_weight)
        model = dataclasses.replace(model, hybrid=hybrid)
    elif model.speaker_independent_gmms is None and not model.uses_mllr:
        # The weights of the last single-pass model serve the adaptation passes of later stages.
        model = dataclasses.replace(model, adaptation_pass_weights=best_trial.weights)
    word_count = sum(map(len, references))
    return model, 100 * best_trial.error_count / max(1, word_count)


def _search_grid(lattices: list[Lattice], references: Sequence[list[str]], hybrid_weight: float) -> _TuningTrial:
    """Selects the minimum of the smoothed error surface. With a few hundred words, the raw surface is noisy."""
    from scipy.ndimage import gaussian_filter

    default_scale = get_default_lm_scale(hybrid_weight)
    weight_grid = [
        Weights(float(scale), float(penalty))
        for scale in default_scale * _LM_SCALE_FACTORS
        for penalty in default_scale * _WORD_PENALTY_FACTORS
    ]
    error_counts = [_count_errors(lattices, references, weights) for weights in weight_grid]
    error_surface = np.reshape(error_counts, (len(_LM_SCALE_FACTORS), len(_WORD_PENALTY_FACTORS))).astype(float)
    grid_center = np.array(error_surface.shape)[:, None, None] // 2
    squared_distances = np.square(np.indices(error_surface.shape) - grid_center).sum(0)
    smoothed_surface = (gaussian_filter(error_surface, 1, mode="nearest") + 1) * (
        1 + _DISTANCE_PENALTY * squared_distances
    )
    best_index = smoothed_surface.argmin()
    return _TuningTrial(float(smoothed_surface.min()), error_counts[best_index], weight_grid[best_index], hybrid_weight)


def _count_errors(lattices: list[Lattice], references: Sequence[list[str]], weights: Weights) -> int:
    _, edit_counts = count_edits(references, [lattice.best(weights) for lattice in lattices])
    return int(edit_counts.sum())
