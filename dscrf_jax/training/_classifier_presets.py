"""The presets of `DeepCRFClassifier`, with the hyperparameters that did best on development data."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from dscrf_jax.features import Frames, FrontEnd
from dscrf_jax.model import LayerSpec
from dscrf_jax.training._pretrain import Pretraining

CONTEXT_SPANS = (2, 4, 8, 16)
CUSTOM_STACK_FRONT_END = FrontEnd(deltas=1, shifted_deltas=(7, 1, 3, 7), normalise="auto")
"""The default preset's front end for a stack that the user gives, whose weights may have been trained for it."""

_MAX_POOLED_FEATURE_VALUES = 2**27
_MAX_GROUP_COUNT = 8
_MIN_FRAMES_PER_STATE = 30
_LONG_SEQUENCE_FRAMES = 250


class ClassifierPreset(NamedTuple):
    """The values that a preset gives the settings of `DeepCRFClassifier`.

    Attributes:
        layers: The stack. None sizes it to the data.
        front_end: Converts audio to frames.
        knots: The number of spline features per continuous feature.
        pretrain: The settings for training the hidden layers.
        epochs: The maximum number of epochs of fine-tuning.
        learning_rate: The initial learning rate of fine-tuning.
    """

    layers: Sequence[LayerSpec] | None
    front_end: FrontEnd
    knots: int
    pretrain: Pretraining
    epochs: int
    learning_rate: float


CLASSIFIER_PRESETS = {
    "default": ClassifierPreset(
        layers=None,
        front_end=FrontEnd(deltas=0, context_spans=CONTEXT_SPANS, normalise="auto"),
        knots=0,
        pretrain=Pretraining(epochs=0),
        epochs=0,
        learning_rate=0.001,  # Its top layer starts at a cross-validated optimum, which large steps would leave.
    ),
    "paper": ClassifierPreset(
        layers=(LayerSpec(states=128), LayerSpec(pooled=True)),
        front_end=FrontEnd(cepstra=7, deltas=0, shifted_deltas=(7, 1, 3, 7)),
        knots=4,
        pretrain=Pretraining(k_means=False, c2=0.15),
        epochs=12,
        learning_rate=0.03,
    ),
}


def list_state_counts(lengths: Int[np.ndarray, " sequences"]) -> list[int]:
    """Lists the candidate numbers of states per group of the default stack, in descending order.

    The first is as large as the data supports. With the second, a state covers about five frames of a sequence.
    """
    max_state_count = 64 if lengths.mean() >= _LONG_SEQUENCE_FRAMES else 32
    state_counts = np.array([lengths.sum() / _MIN_FRAMES_PER_STATE, lengths.mean() / 5]).clip(2, max_state_count)
    large_count, small_count = (2 ** np.round(np.log2(state_counts))).astype(int).tolist()
    return [large_count, small_count] if small_count < large_count else [large_count]


def choose_classifier_layers(frames: Frames, state_count: int) -> list[LayerSpec]:
    """Sizes the default stack of `DeepCRFClassifier`: one hidden layer under a pooled top.

    The memory of the pooled features limits the number of groups, and with a single group the number of states.
    """
    assert frames.dense is not None
    max_unit_count = _MAX_POOLED_FEATURE_VALUES // (len(frames.lengths) * frames.dense.shape[1])
    state_count = int(np.clip(max_unit_count, 2, state_count))
    group_count = int(np.clip(max_unit_count // state_count, 1, _MAX_GROUP_COUNT))
    return [LayerSpec(states=state_count, groups=group_count), LayerSpec(pooled=True, statistics=True)]
