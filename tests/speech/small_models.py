"""Reduces the model sizes of the training stages, because each mixture size is a separate XLA compilation."""

import contextlib

import pytest

from dscrf_jax.speech import _discriminative, _features, _hybrid, _stages


@contextlib.contextmanager
def use_small_models():
    """Limits GMMs to two components and the deep CRF to narrow layers. `test_an4.py` trains the real sizes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_stages, "_MAX_COMPONENTS", 2)
        patch.setattr(_stages, "_MONOPHONE_MIXUP_SCHEDULE", (1, 1, 2, 2))
        patch.setattr(_stages, "_TRIPHONE_MIXUP_SCHEDULE", (2,))
        patch.setattr(_stages, "_SELF_TRAINING_MIXUP_SCHEDULE", (2,))
        patch.setattr(_stages, "_LDA_MAX_DIM", 16)
        patch.setattr(_features, "_VTLN_MAX_COMPONENTS", 8)
        patch.setattr(_discriminative, "_LBFGS_ITERATIONS", 5)
        patch.setattr(_hybrid, "_GROUPS_PER_LAYER", 32)
        patch.setattr(_hybrid, "_MAX_EPOCHS", 4)
        patch.setattr(_hybrid, "_PEAK_LEARNING_RATE", 0.02)
        yield
