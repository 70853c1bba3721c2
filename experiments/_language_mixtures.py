"""The paper's baseline for language identification: one diagonal Gaussian mixture per language, by EM and then MMI."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int
from scipy.special import softmax

from dscrf_jax import InputError, batching, criteria, generative, optim
from dscrf_jax.generative import Mixtures

type _Clips = Sequence[Float[np.ndarray, "_ dim"]]

# The components are split on every few frames, which are nearly as informative as all, and then refined on all.
_SPLITTING_FRAMES_PER_COMPONENT = 100
_SPLITTING_ROUNDS = optim.Rounds(10, delta=0)
_FINAL_ROUNDS = optim.Rounds(4, delta=0)

_CROP_FRAMES = 200  # 2 seconds.
_SCORED_FRAMES_PER_CROP = 50
_CROPS_PER_STEP = 64
_FRAMES_PER_BLOCK = 2048


class _Offsets(NamedTuple):
    """The parameters of MMI: changes to the EM model, in units for which one learning rate suits them all."""

    log_weights: Float[Array, "languages components"]
    means: Float[Array, "languages components dim"]  # In standard deviations of the component.
    log_variances: Float[Array, "languages components dim"]


@dataclasses.dataclass(kw_only=True)
class LanguageMixtures:
    """A classifier of clips, which scores each language by the mean log-likelihood per frame under its mixture.

    The defaults were selected by training on one source of CV3-Eval and scoring the other.

    Args:
        component_count: The number of Gaussians per language.
        use_mmi: Whether `fit` continues from EM with `refine_by_mmi`.
        seed: The seed for splitting components and for sampling crops.
        variance_floor: The minimum variance in EM, as a fraction of the data's variance. A high floor lowers the
            likelihood, but is more accurate on recordings from another source.
        score_scale: The factor from a mean log-likelihood per frame to a logit, in MMI and in `predict_proba`.
        mmi_epochs: The total length of the crops of MMI, as a multiple of the length of the training clips.
        learning_rate: Adam's initial learning rate in MMI, which decays to 0 on a cosine.
    """

    component_count: int = 256
    use_mmi: bool = False
    seed: int = 0
    variance_floor: float = 0.6
    score_scale: float = 5.0
    mmi_epochs: float = 6.0
    learning_rate: float = 0.01

    def fit(self, clips: _Clips, languages: Sequence[str], groups: Sequence[object] | None = None) -> Self:
        """Trains the mixtures. `groups` is accepted as by `DeepCRFClassifier`, and unused, since nothing is tuned."""
        self.classes_, labels = np.unique(languages, return_inverse=True)
        self.mixtures_ = self._train_em(np.concatenate(clips), np.repeat(labels, _get_lengths(clips)))
        if self.use_mmi:
            self.mixtures_ = self._train_mmi(clips, labels)
        return self

    def refine_by_mmi(self, clips: _Clips, languages: Sequence[str]) -> Self:
        """Returns a copy of a fitted EM model that is trained by MMI. It equals a `fit` with `use_mmi=True`."""
        classes, labels = np.unique(languages, return_inverse=True)
        if not np.array_equal(classes, self.classes_):
            raise InputError(f"languages has {classes.tolist()}, but the model has {self.classes_.tolist()}")
        refined_model = dataclasses.replace(self, use_mmi=True)
        refined_model.classes_ = classes
        refined_model.mixtures_ = self._train_mmi(clips, labels)
        return refined_model

    def predict_proba(self, clips: _Clips) -> Float[np.ndarray, "clips languages"]:
        """Returns the probability of each language, in sorted order, under equal priors."""
        mixtures = jax.tree.map(jnp.asarray, self.mixtures_)
        frame_scores = batching.map_rows(mixtures.scores, np.concatenate(clips), max_rows=_FRAMES_PER_BLOCK)
        clip_scores = np.split(frame_scores, np.cumsum(_get_lengths(clips))[:-1])
        return softmax([self.score_scale * scores.mean(0, dtype=float) for scores in clip_scores], 1)

    def _train_em(self, frames: Float[np.ndarray, "frames dim"], labels: Int[np.ndarray, " frames"]) -> Mixtures:
        fit_mixtures = functools.partial(
            generative.fit_mixtures,
            components=self.component_count,
            form=generative.Form(floor=self.variance_floor),
            seed=self.seed,
        )
        stride = max(1, np.bincount(labels).min() // (_SPLITTING_FRAMES_PER_COMPONENT * self.component_count))
        initial_mixtures, _ = fit_mixtures(frames[::stride], labels[::stride], rounds=_SPLITTING_ROUNDS)
        mixtures, _ = fit_mixtures(frames, labels, start=initial_mixtures, rounds=_FINAL_ROUNDS)
        return mixtures

    def _train_mmi(self, clips: _Clips, labels: Int[np.ndarray, " clips"]) -> Mixtures:
        """Maximizes the posterior of the language of random crops, by Adam from `mixtures_`."""
        frames = np.concatenate(clips)
        lengths = _get_lengths(clips)
        em_mixtures = jax.tree.map(jnp.asarray, self.mixtures_)
        step_count = int(np.ceil(self.mmi_epochs * len(frames) / (_CROP_FRAMES * _CROPS_PER_STEP)))
        optimizer = optax.adam(optax.cosine_decay_schedule(self.learning_rate, step_count))
        rng = np.random.default_rng(self.seed)

        def compute_loss(offsets: _Offsets, crops: Array, crop_labels: Array) -> Array:
            crop_scores = _apply_offsets(em_mixtures, offsets).scores(crops).mean(1)
            return criteria.mmi(self.score_scale * crop_scores, crop_labels).mean()

        @jax.jit
        def update(state: tuple[_Offsets, optax.OptState], *batch: Array) -> tuple[tuple, Array]:
            offsets, optimizer_state = state
            loss, gradients = jax.value_and_grad(compute_loss)(offsets, *batch)
            updates, optimizer_state = optimizer.update(gradients, optimizer_state)
            return (optax.apply_updates(offsets, updates), optimizer_state), loss

        def run_step(state: tuple, _iteration: int) -> tuple[tuple, optim.Metrics]:
            clip_indices, frame_indices = _sample_crops(rng, lengths)
            state, loss = update(state, frames[frame_indices], labels[clip_indices])
            return state, {"objective": float(loss)}

        offsets = _Offsets(*map(jnp.zeros_like, jax.tree.leaves(em_mixtures)))
        (offsets, _), result = optim.run_loop(
            run_step, (offsets, optimizer.init(offsets)), description="MMI", max_iterations=step_count
        )
        result.check()
        return jax.device_get(_apply_offsets(em_mixtures, offsets))


def _get_lengths(clips: _Clips) -> Int[np.ndarray, " clips"]:
    return np.array(list(map(len, clips)))


def _apply_offsets(mixtures: Mixtures, offsets: _Offsets) -> Mixtures:
    return Mixtures(
        jax.nn.log_softmax(mixtures.log_weights + offsets.log_weights),
        mixtures.means + offsets.means * jnp.sqrt(mixtures.covariances),
        mixtures.covariances * jnp.exp(offsets.log_variances),
    )


def _sample_crops(
    rng: np.random.Generator, lengths: Int[np.ndarray, " clips"]
) -> tuple[Int[np.ndarray, " crops"], Int[np.ndarray, "crops frames"]]:
    """Returns each crop's clip, and evenly spaced indices into the concatenated clips. A short clip is a whole crop."""
    clip_indices = rng.integers(len(lengths), size=_CROPS_PER_STEP)
    crop_lengths = np.minimum(lengths[clip_indices], _CROP_FRAMES)
    clip_starts = batching.segment_offsets(lengths)[clip_indices]
    crop_starts = clip_starts + rng.integers(lengths[clip_indices] - crop_lengths + 1)
    frame_offsets = np.arange(_SCORED_FRAMES_PER_CROP) * crop_lengths[:, None] // _SCORED_FRAMES_PER_CROP
    return clip_indices, crop_starts[:, None] + frame_offsets
