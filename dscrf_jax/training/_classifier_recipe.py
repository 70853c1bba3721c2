"""Trains the stack of `DeepCRFClassifier`: unsupervised hidden layers under a pooled top layer.

The default stack's features are chosen in `_classifier_design`. For audio the recipe can also cross-validate per-clip
mean and variance normalization (CMVN), which removes the channel and much of the voice. That helps unless the classes
differ in exactly those, or the clips are so short that their means depend on the words.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float, Int

from dscrf_jax import limits, optim
from dscrf_jax.errors import InputError
from dscrf_jax.features import Frames, FrontEnd, fit_pipeline
from dscrf_jax.labels.encoding import Label
from dscrf_jax.model import LayerParams, LayerSpec, Params, StackSpec
from dscrf_jax.training._classifier_design import (
    POSTERIOR_SHARPNESS,
    ClassifierDesign,
    DesignSearch,
    fit_whitening,
    get_initial_design,
    is_significantly_lower,
    list_normalizations,
)
from dscrf_jax.training._classifier_presets import choose_classifier_layers, list_state_counts
from dscrf_jax.training._corpus import Corpus, FittedStack
from dscrf_jax.training._corpus_encoder import RawSequence
from dscrf_jax.training._finetune_pooled import finetune_pooled
from dscrf_jax.training._folds import FOLD_COUNT, NO_FOLD_INDEX, assign_folds, select_held_out
from dscrf_jax.training._least_squares import MAX_LEAST_SQUARES_ROWS, LabeledFolds
from dscrf_jax.training._padding import draw_initial_params
from dscrf_jax.training._pooled import fit_pooled, fit_pooled_least_squares, pool_features
from dscrf_jax.training._pretrain import Pretraining
from dscrf_jax.training._recipes import get_adamw, pretrain_hidden_layers
from dscrf_jax.training._validation_split import index_duplicates

_FINETUNING_WEIGHT_DECAY = 0.12

_CROSS_VALIDATION_C2 = 1e-2


class Clip(NamedTuple):
    """One sequence to classify.

    Attributes:
        frames: Its features, of shape `(time, dim)`, without per-clip normalization.
        is_audio: Whether they were extracted from audio. Only those are normalized.
    """

    frames: np.ndarray
    is_audio: bool

    def get_frames(self, front_end: FrontEnd) -> RawSequence:
        """Returns the input of the pipeline.

        Args:
            front_end: Its per-clip normalization is applied to audio features.

        Returns:
            The features, of shape `(time, dim)`.
        """
        return front_end.normalize_frames(self.frames) if self.is_audio else self.frames


class ClassifierData(NamedTuple):
    """The training data of a sequence classifier.

    Attributes:
        clips: The labeled sequences.
        unlabeled_clips: Further sequences for the hidden layers.
        classes: The distinct labels.
        labels: The class index of each clip.
        weights: The weight of each clip.
        groups: The group index of each clip, such as its speaker. Cross-validation keeps a group in one fold. If no
            two clips share a group, identical clips are grouped.
    """

    clips: list[Clip]
    unlabeled_clips: list[Clip]
    classes: list[Label]
    labels: Int[np.ndarray, " clips"]
    weights: Float[np.ndarray, " clips"]
    groups: Int[np.ndarray, " clips"]

    def get_targets(self, fold_by_clip: Int[np.ndarray, " clips"]) -> LabeledFolds:
        """Combines the labels with folds.

        Args:
            fold_by_clip: The result of `assign_folds`.

        Returns:
            The labels, weights and folds of the clips that have a fold.
        """
        has_fold = fold_by_clip != NO_FOLD_INDEX
        return LabeledFolds(self.labels[has_fold], len(self.classes), self.weights[has_fold], fold_by_clip[has_fold])


class _FeatureExtractor(NamedTuple):
    """A stack whose hidden layers are trained, with the top layer's input for each training clip.

    With `whitening`, the weights and the frames of `corpus` are those for the pipeline's output times that matrix.
    """

    corpus: Corpus
    spec: StackSpec
    params: Params
    stages: tuple[optim.Result, ...]
    pooled_features: Float[np.ndarray, "clips width"]
    whitening: Float[np.ndarray, "dim dim"] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassifierRecipe:
    """A sequence classifier's stack and its training hyperparameters.

    Args:
        layers: Hidden layers under a pooled top. None chooses them, and the temporal features, from the data.
        front_end: What extracted the audio features. Its `normalise` is applied here, or cross-validated.
        knots: The number of spline features per continuous feature. 0 disables splines.
        pretrain: The settings for training the hidden layers.
        c2: The top layer's L2 penalty. None chooses it by cross-validation.
        epochs: The number of epochs of joint fine-tuning. 0 skips it.
        learning_rate: The learning rate of AdamW in fine-tuning.
        seed: Seeds every random choice.
        mesh: The devices that share the data.
    """

    layers: Sequence[LayerSpec] | None
    front_end: FrontEnd
    knots: int
    pretrain: Pretraining
    c2: float | None
    epochs: int
    learning_rate: float
    seed: int
    mesh: Mesh | None

    def train(self, data: ClassifierData) -> tuple[FittedStack, FrontEnd]:
        """Trains the hidden layers, then the top layer, and optionally fine-tunes all of them.

        Args:
            data: The training data.

        Returns:
            The trained stack, and the front end with the selected normalization.

        Raises:
            InputError: The clips are not numeric arrays, or `layers` is not a classifier's stack.
        """
        front_ends = self._list_front_ends(data)
        corpus = self._encode_corpus(data, front_ends[0])
        if len(np.unique(data.groups)) == len(data.groups):
            data = data._replace(groups=index_duplicates(corpus))
        design = None
        if self.layers:
            extractor, front_end = self._select_extractor(corpus, data, front_ends)
        else:
            corpus, front_end, design = self._select_design(corpus, data, front_ends)
            corpus, whitening = _apply_design(corpus, design)
            extractor = self._train_extractor(corpus, data, front_end, design, whitening)
        params, result = self._train_top_layer(extractor, data)
        if extractor.whitening is not None:
            params = _absorb_whitening(extractor.spec, params, extractor.whitening)
        result = dataclasses.replace(result, selected_model=design.name if design else None)
        return extractor.corpus.to_fitted_stack(extractor.spec, params, result), front_end

    def _train_top_layer(self, extractor: _FeatureExtractor, data: ClassifierData) -> tuple[Params, optim.Result]:
        """Returns all the weights after fitting the top layer and any fine-tuning, and the result of all stages."""
        hidden_params = extractor.params[:-1]
        clip_count = len(data.labels)
        if not self.layers and self.c2 is None and not self.epochs and clip_count <= MAX_LEAST_SQUARES_ROWS:
            targets = data.get_targets(assign_folds(data.labels, data.groups, self.seed, max_sequences=clip_count))
            if targets.list_splits():
                top_params, result = fit_pooled_least_squares(
                    extractor.spec,
                    extractor.pooled_features,
                    targets,
                    groups=data.groups,
                    seed=self.seed,
                    mesh=self.mesh,
                )
                return (*hidden_params, top_params), optim.staged(extractor.stages, result)

        is_held_out = np.zeros(clip_count, bool)
        if self.epochs:
            is_held_out = select_held_out(data.labels, data.groups, self.seed)
        top_params, result = fit_pooled(
            extractor.spec,
            extractor.pooled_features,
            data.labels,
            c2=self.c2,
            groups=data.groups,
            weights=data.weights * ~is_held_out,
            seed=self.seed,
            mesh=self.mesh,
        )
        if not self.epochs:
            return (*hidden_params, top_params), optim.staged(extractor.stages, result)
        params, finetuning_result = self._finetune(extractor, top_params, data, is_held_out)
        return params, optim.staged((*extractor.stages, result), finetuning_result)

    def _list_front_ends(self, data: ClassifierData) -> list[FrontEnd]:
        """Lists the candidate normalizations of the front end, in order of preference."""
        if self.front_end.normalise != "auto" or not all(clip.is_audio for clip in data.clips):
            return [dataclasses.replace(self.front_end, normalise=bool(self.front_end.normalise))]
        if self.layers:
            return [dataclasses.replace(self.front_end, normalise=normalise) for normalise in (True, False)]
        return list_normalizations(self.front_end, float(np.median([len(clip.frames) for clip in data.clips])))

    def _select_design(
        self, corpus: Corpus, data: ClassifierData, front_ends: Sequence[FrontEnd]
    ) -> tuple[Corpus, FrontEnd, ClassifierDesign]:
        """Returns the selected front end's corpus, that front end, and the design. `corpus` is from `front_ends[0]`."""
        is_audio = all(clip.is_audio for clip in data.clips)
        front_end = front_ends[0]
        design = get_initial_design(corpus.frames, has_context=is_audio and bool(front_end.context_spans))
        fold_by_clip = assign_folds(data.labels, data.groups, self.seed)
        targets = data.get_targets(fold_by_clip)
        if not targets.list_splits():
            return corpus, front_end, design

        def create_search(corpus: Corpus) -> DesignSearch:
            has_fold = fold_by_clip != NO_FOLD_INDEX
            return DesignSearch(
                corpus.frames.take(has_fold), targets, data.groups[has_fold], self.pretrain.subset, self.seed
            )

        search = create_search(corpus)
        for other_front_end in front_ends[1:]:
            other_corpus = self._encode_corpus(data, other_front_end)
            other_search = create_search(other_corpus)
            if other_search.is_clearly_better(search, design):
                corpus, search, front_end = other_corpus, other_search, other_front_end
            del other_corpus, other_search  # They are freed before the next ones are built.
        return corpus, front_end, search.select_design(design, list_state_counts(corpus.frames.lengths))

    def _select_extractor(
        self, corpus: Corpus, data: ClassifierData, front_ends: Sequence[FrontEnd]
    ) -> tuple[_FeatureExtractor, FrontEnd]:
        """Returns the given hidden layers and their front end. `"auto"` uses CMVN unless it is significantly worse."""
        front_end = front_ends[0]
        extractor = self._train_extractor(corpus, data, front_end)
        if len(front_ends) == 1:
            return extractor, front_end
        unnormalized_front_end = front_ends[1]
        unnormalized_corpus = self._encode_corpus(data, unnormalized_front_end)
        unnormalized_extractor = self._train_extractor(unnormalized_corpus, data, unnormalized_front_end)
        fold_by_clip = assign_folds(data.labels, data.groups, self.seed)
        unnormalized_losses = self._cross_validate(unnormalized_extractor, data, fold_by_clip)
        normalized_losses = self._cross_validate(extractor, data, fold_by_clip)
        if is_significantly_lower(unnormalized_losses, normalized_losses, data.weights):
            return unnormalized_extractor, unnormalized_front_end
        return extractor, front_end

    def _encode_corpus(self, data: ClassifierData, front_end: FrontEnd) -> Corpus:
        pipeline, frames = fit_pipeline([clip.get_frames(front_end) for clip in data.clips])
        if pipeline.kind != "arrays":
            raise InputError("a sequence to classify is a (time, dim) array of numbers, a path, or (samples, rate)")
        return Corpus(pipeline, data.classes, frames, data.labels).scale_features(self.knots)

    def _train_extractor(
        self,
        corpus: Corpus,
        data: ClassifierData,
        front_end: FrontEnd,
        design: ClassifierDesign | None = None,
        whitening: Float[np.ndarray, "dim dim"] | None = None,
    ) -> _FeatureExtractor:
        """Trains the hidden layers of `design` or, without one, of `self.layers`."""
        settings = self.pretrain
        layers = self.layers or ()
        if design is not None:
            layers = choose_classifier_layers(corpus.frames, design.state_count)
            settings = dataclasses.replace(settings, subset=design.get_feature_fraction(settings.subset))
        spec = corpus.build_spec(layers)
        if not spec.pooled or not all(layer.states for layer in spec.layers[:-1]):
            raise InputError("layers must be hidden ones (with states) under a last LayerSpec(pooled=True)")

        params = draw_initial_params(spec, self.seed)
        pretraining_stages: tuple[optim.Result, ...] = ()
        if len(spec.layers) > 1:
            pretraining_frames = corpus.frames
            if data.unlabeled_clips:
                sequences = [clip.get_frames(front_end) for clip in data.clips + data.unlabeled_clips]
                pretraining_frames = _whiten_frames(corpus.pipeline.encode(sequences), whitening)
            params, pretraining_result = pretrain_hidden_layers(
                spec, params, pretraining_frames, settings, self.seed, self.mesh
            )
            pretraining_stages = pretraining_result.stages
        if design is not None and not settings.epochs:
            params = (jax.tree.map(lambda weights: POSTERIOR_SHARPNESS * np.asarray(weights), params[0]), params[1])
        pooled_features = pool_features(spec, params[:-1], corpus.frames)
        return _FeatureExtractor(corpus, spec, params, pretraining_stages, pooled_features, whitening)

    def _cross_validate(
        self, extractor: _FeatureExtractor, training_data: ClassifierData, fold_by_clip: Int[np.ndarray, " clips"]
    ) -> Float[np.ndarray, " clips"]:
        """Returns each clip's Brier score under a top layer fitted to the other folds, or NaN if it is not scored.

        Unlike the log loss, the Brier score is bounded, so a few confident errors cannot decide the comparison.
        """
        from scipy.special import softmax

        brier_scores = np.full(len(fold_by_clip), np.nan)
        sample_indices = np.flatnonzero(fold_by_clip != NO_FOLD_INDEX)
        features = extractor.pooled_features[sample_indices]
        labels = training_data.labels[sample_indices]
        c2 = self.c2 or _CROSS_VALIDATION_C2
        for fold in range(FOLD_COUNT):
            is_held_out = fold_by_clip[sample_indices] == fold
            # Held-out rows get weight 0 and stay in the array, so that all folds share one compiled shape.
            train_weights = training_data.weights[sample_indices] * ~is_held_out
            is_scored = is_held_out & np.isin(labels, labels[train_weights > 0])
            if not is_scored.any():
                continue
            top_params, _ = fit_pooled(extractor.spec, features, labels, c2=c2, weights=train_weights, mesh=self.mesh)
            class_scores = features[is_scored] @ np.asarray(top_params.dense)
            if top_params.bias is not None:
                class_scores = class_scores + np.asarray(top_params.bias)
            one_hot_labels = labels[is_scored, None] == np.arange(extractor.spec.labels)
            brier_scores[sample_indices[is_scored]] = np.square(
                softmax(class_scores.astype(float), 1) - one_hot_labels
            ).sum(1)
        return brier_scores

    def _finetune(
        self, extractor: _FeatureExtractor, top_params: LayerParams, data: ClassifierData, is_held_out: np.ndarray
    ) -> tuple[Params, optim.Result]:
        pipeline = extractor.corpus.pipeline
        # `finetune_pooled` finds the splines of `scaling` in the last columns of the frames.
        has_scaled_frames = pipeline.temporal_features is None and extractor.whitening is None
        return finetune_pooled(
            extractor.spec,
            (*extractor.params[:-1], top_params),
            extractor.corpus.frames,
            data.labels,
            get_adamw(float(self.learning_rate), _FINETUNING_WEIGHT_DECAY),
            epochs=self.epochs,
            scaling=pipeline.scaling if has_scaled_frames else None,
            sequence_weights=data.weights,
            validation_mask=is_held_out,
            seed=self.seed,
            mesh=self.mesh,
        )


def _apply_design(corpus: Corpus, design: ClassifierDesign) -> tuple[Corpus, Float[np.ndarray, "dim dim"] | None]:
    """Returns the corpus with the design's temporal features and whitening, and the whitening matrix."""
    frames = corpus.frames
    assert frames.dense is not None
    temporal_features = design.fit_temporal_features(frames)
    dim = frames.dense.shape[1] + (temporal_features.feature_count if temporal_features else 0)
    copy_count = sum([temporal_features is not None, design.is_whitened])
    limits.check_memory(
        frames.dense.nbytes + copy_count * len(frames.dense) * dim * frames.dense.itemsize,
        f"computing the {dim:,} features of {design.name!r} for {len(frames.dense):,} frames",
        "downsample the sequences, train on fewer, or pass layers, with which no features are appended",
    )
    pipeline = corpus.pipeline
    if temporal_features:
        pipeline = dataclasses.replace(pipeline, temporal_features=temporal_features)
        frames = temporal_features(frames)
    assert frames.dense is not None
    whitening = fit_whitening(frames.dense) if design.is_whitened else None
    return dataclasses.replace(corpus, pipeline=pipeline, frames=_whiten_frames(frames, whitening)), whitening


def _whiten_frames(frames: Frames, whitening: Float[np.ndarray, "dim dim"] | None) -> Frames:
    assert frames.dense is not None
    return frames if whitening is None else dataclasses.replace(frames, dense=frames.dense @ whitening)


def _absorb_whitening(spec: StackSpec, params: Params, whitening: Float[np.ndarray, "dim dim"]) -> Params:
    """Converts the default stack's weights for `frames @ whitening` to weights for `frames`."""
    hidden_params, top_params = params
    observation_weights, posterior_weights, statistic_weights = np.split(
        np.asarray(top_params.dense), [spec.dense_dim, spec.dense_dim + spec.units(0)]
    )
    statistic_weights = whitening @ statistic_weights.reshape(spec.units(0), spec.dense_dim, spec.labels)
    top_weights = np.concatenate(
        [whitening @ observation_weights, posterior_weights, statistic_weights.reshape(-1, spec.labels)]
    )
    hidden_weights = whitening @ np.asarray(hidden_params.dense)
    return jax.device_put((hidden_params.replace(dense=hidden_weights), top_params.replace(dense=top_weights)))
