"""A deep-structured CRF as a hybrid acoustic model.

Its zeroth-order layers compute the senone posteriors of each frame. The decoder takes the role of its linear-chain top
layer.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from dscrf_jax import batching, generative, limits, model, training
from dscrf_jax.errors import TrainingError
from dscrf_jax.model import Inputs, LayerSpec, Params, StackSpec
from dscrf_jax.speech._alignment import AcousticScores, StatePath
from dscrf_jax.speech._lexicon import STATES_PER_PHONE
from dscrf_jax.speech._utterances import FrameMatrix

_CONTEXT_FRAMES = 3  # On each side.
_HIDDEN_LAYER_COUNT = 2
_GROUPS_PER_LAYER = 256
_STATES_PER_GROUP = 2

_PEAK_LEARNING_RATE = 4e-3
_WARMUP_STEPS = 10
_WEIGHT_DECAY = 0.1
_BATCH_SIZE = 512
_DROPOUT_RATE = 0.1
_INPUT_DROPOUT_RATE = 0.15
_TRAINING_FRAME_BUDGET = 2_000_000  # Over all epochs.
_MIN_EPOCHS = 3
_MAX_EPOCHS = 20
_SILENCE_SAMPLING_RATE = 0.4


@dataclasses.dataclass(frozen=True)
class HybridModel:
    """A senone classifier whose scaled likelihoods are interpolated with the GMM scores.

    Attributes:
        spec: The architecture.
        params: The weights.
        feature_std: The standard deviation by which each input feature is divided.
        log_priors: The log frequency of each senone in training.
        interpolation_weight: The weight of this model's score. The GMM score gets the remainder.
    """

    spec: StackSpec
    params: Params
    feature_std: Float[np.ndarray, " dim"]
    log_priors: Float[np.ndarray, " senones"]
    interpolation_weight: float = 0.8

    def compute_scores(self, utterance_frames: Sequence[FrameMatrix]) -> AcousticScores:
        """Returns `log p(senone | frames) - log p(senone)` for the concatenated utterances."""
        score_block = functools.partial(_compute_log_posteriors, self.spec, jax.device_put(self.params))
        spliced_frames = np.concatenate([_splice_frames(frames, self.feature_std) for frames in utterance_frames])
        return batching.map_rows(score_block, spliced_frames, max_rows=1024) - self.log_priors


def fit_hybrid_model(
    utterance_frames: Sequence[FrameMatrix], paths: Sequence[StatePath], senone_count: int, seed: int
) -> HybridModel:
    """Trains all layers jointly by backpropagation, with frame-level cross-entropy against the alignments.

    Raises:
        TrainingError: The loss diverged.
    """
    import optax

    feature_std = np.concatenate(utterance_frames).std(0) + 1e-6
    spliced_frames, senone_labels = _build_training_set(utterance_frames, paths, feature_std, seed)
    spec = _create_spec(senone_count, spliced_frames.shape[1])
    epochs = int(np.clip(round(_TRAINING_FRAME_BUDGET / len(senone_labels)), _MIN_EPOCHS, _MAX_EPOCHS))
    step_count = epochs * batching.ceil_div(len(senone_labels), _BATCH_SIZE)
    schedule = optax.warmup_cosine_decay_schedule(0, _PEAK_LEARNING_RATE, _WARMUP_STEPS, _WARMUP_STEPS + 1 + step_count)
    params, result = training.finetune(
        spec,
        model.init(jax.random.key(seed), spec),
        Inputs(dense=spliced_frames[:, None]),  # type: ignore[arg-type]
        senone_labels,
        optax.adamw(schedule, weight_decay=_WEIGHT_DECAY),
        epochs=epochs,
        batch_size=_BATCH_SIZE,
        dropout=_DROPOUT_RATE,
        input_dropout=_INPUT_DROPOUT_RATE,
        seed=seed,
    )
    if result.status == "failed":
        raise TrainingError("training of the deep CRF diverged; remove 'crf' from stages")
    senone_counts = np.bincount(senone_labels, minlength=senone_count) + 1
    log_priors = np.log(senone_counts / senone_counts.sum()).astype(np.float32)
    return HybridModel(spec, jax.device_get(params), feature_std, log_priors)


def _build_training_set(
    utterance_frames: Sequence[FrameMatrix],
    paths: Sequence[StatePath],
    feature_std: Float[np.ndarray, " dim"],
    seed: int,
) -> tuple[Float[np.ndarray, "examples width"], Int[np.ndarray, " examples"]]:
    """Returns spliced frames in float16, and their senones. Silence frames are redundant, so they are subsampled."""
    rng = np.random.default_rng(seed)
    sampled_time_indices = []
    for path in paths:
        is_speech = path.senones >= STATES_PER_PHONE
        sampled_time_indices.append(np.flatnonzero(is_speech | (rng.random(len(is_speech)) < _SILENCE_SAMPLING_RATE)))
    senone_labels = np.concatenate(
        [path.senones[time_indices] for path, time_indices in zip(paths, sampled_time_indices, strict=True)]
    )
    window_width = len(feature_std) * (2 * _CONTEXT_FRAMES + 1)
    limits.check_memory(6 * len(senone_labels) * window_width, "the stage 'crf'", "remove it from stages")
    spliced_frames = [
        _splice_frames(frames, feature_std)[time_indices].astype(np.float16)
        for frames, time_indices in zip(utterance_frames, sampled_time_indices, strict=True)
    ]
    return np.concatenate(spliced_frames), senone_labels


def _create_spec(senone_count: int, input_dim: int) -> StackSpec:
    hidden_layers = [
        LayerSpec(states=_STATES_PER_GROUP, groups=_GROUPS_PER_LAYER, centred=True, reach=1, observations=index == 0)
        for index in range(_HIDDEN_LAYER_COUNT)
    ]
    output_layer = LayerSpec(pooled=True, observations=False)
    return StackSpec(labels=senone_count, dense_dim=input_dim, layers=(*hidden_layers, output_layer))


def _splice_frames(frames: FrameMatrix, feature_std: Float[np.ndarray, " dim"]) -> Float[np.ndarray, "time width"]:
    return generative.spliced(frames / feature_std, _CONTEXT_FRAMES)


@functools.partial(jax.jit, static_argnums=0)
def _compute_log_posteriors(
    spec: StackSpec, params: Params, spliced_frames: Float[Array, "time width"]
) -> Float[Array, "time senones"]:
    logits = model.scores(spec, params, Inputs(dense=spliced_frames[:, None]))[0][:, 0]
    return jax.nn.log_softmax(logits)
