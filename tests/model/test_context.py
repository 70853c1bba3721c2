"""The time scales of a layer, against a loop over each frame's neighbors."""

import jax
import numpy as np
import pytest

from dscrf_jax import InputError, LayerSpec, model
from dscrf_jax.model import Inputs

compute_layer_inputs = jax.jit(model.layer_inputs, static_argnums=0)


def compute_expected_features(sequence, scale_count, has_deviations):
    rows = []
    for time in range(len(sequence)):
        widths = [4**scale for scale in range(1, scale_count + 1)]
        spans = [sequence[max(0, time - width) : time] for width in widths]
        spans += [sequence[time + 1 : time + 1 + width] for width in widths]
        spans = [span if len(span) else np.zeros((1, sequence.shape[1])) for span in spans]
        log_deviations = [np.log((span.var(0) + 0.0025) / 0.1) / 2 for span in spans] if has_deviations else []
        rows.append(np.concatenate([sequence[time], *(span.mean(0) for span in spans), *log_deviations]))
    return np.array(rows)


@pytest.mark.parametrize("seed", range(3))
def test_scales_skip_masked_frames_and_stop_at_resets(seed):
    rng = np.random.default_rng(seed)
    observations, posteriors = rng.normal(size=(2, 1, 60, 2)).astype(np.float32)
    mask = rng.random((1, 60)) < 0.8
    resets = mask & (rng.random((1, 60)) < 0.05)
    observations[~mask] = np.nan
    inputs = Inputs(dense=observations, mask=mask, resets=resets)
    features = np.asarray(compute_layer_inputs(LayerSpec(scales=3, posterior_scales=2), inputs, [posteriors]).dense)
    sequence_ids = np.cumsum(resets, 1)
    for sequence_id in np.unique(sequence_ids[mask]):
        is_in_sequence = mask & (sequence_ids == sequence_id)
        expected_blocks = [
            compute_expected_features(observations[is_in_sequence], 3, has_deviations=True),
            compute_expected_features(posteriors[is_in_sequence], 2, has_deviations=False),
        ]
        np.testing.assert_allclose(features[is_in_sequence], np.hstack(expected_blocks), atol=2e-4)
    assert not features[~mask].any()


@pytest.mark.parametrize("settings", [{"scales": -1}, {"posterior_scales": 11}, {"scales": 1, "pooled": True}])
def test_invalid_scales_are_rejected(settings):
    with pytest.raises(InputError, match="scales"):
        LayerSpec(**settings)
