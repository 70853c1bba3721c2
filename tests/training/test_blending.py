"""Calibration recovers the factors by which the scores of a known chain were distorted."""

import jax
import numpy as np
import pytest

from dscrf_jax import chain
from dscrf_jax.model import Inputs, LayerParams, LayerSpec, StackSpec
from dscrf_jax.training._blending import ScoredFold, TopScores, choose_blend

SHAPE = (64, 128, 3)
TRANSITIONS = 1.5 * np.eye(3, dtype=np.float32)


@pytest.mark.parametrize(("emission_factor", "transition_factor"), [(1, 1), (3, 3), (1, 2)])
def test_blend_undoes_the_distortion_of_the_true_scores(emission_factor, transition_factor):
    emissions = 1.5 * np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    labels = np.asarray(chain.sample(jax.random.key(0), emissions, TRANSITIONS))
    scores = TopScores(emission_factor * emissions, LayerParams(transitions=transition_factor * TRANSITIONS))
    fold = ScoredFold(Inputs(dense=emissions, mask=np.ones(SHAPE[:2], bool)), labels, scores, scores)
    weights, decoding = choose_blend(StackSpec(labels=3, dense_dim=3, layers=(LayerSpec(chain=True),)), [fold], False)
    scale = weights.deep + weights.linear
    assert scale * emission_factor == pytest.approx(1, rel=0.15)
    assert scale * weights.transitions * transition_factor == pytest.approx(1, rel=0.15)
    assert decoding == "posterior"  # It has the fewest expected errors under the true distribution.
