"""The training procedure of the `deep` preset: a deep stack and a linear CRF, blended on validation data."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Int

from dscrf_jax import optim
from dscrf_jax.features import Frames
from dscrf_jax.labels.spans import are_span_labels
from dscrf_jax.model import Inputs, LayerSpec, Params, StackSpec
from dscrf_jax.training._blending import (
    BlendWeights,
    ScoredFold,
    TopScores,
    blend_params,
    calibrate_blend,
    choose_blend,
    compute_top_scores,
    sample_validation_rows,
    scale_layer,
)
from dscrf_jax.training._context_expansion import expand_observations
from dscrf_jax.training._context_search import search_context
from dscrf_jax.training._corpus import Corpus, FittedStack
from dscrf_jax.training._finetune import BlockStream, get_validation_rank
from dscrf_jax.training._hidden_attributes import drop_context_features, order_hidden_attributes_first
from dscrf_jax.training._layer_fit.heap import release_free_memory
from dscrf_jax.training._presets import adapt_recipe_to_context
from dscrf_jax.training._recipes import Recipe, initialize_params, pretrain_hidden_layers
from dscrf_jax.training._validation_split import (
    GroupIndices,
    SegmentMask,
    index_duplicates,
    index_lexicon_entries,
    select_validation_folds,
)

type SelectedModel = Literal["deep", "deep+linear", "tuned-linear", "linear"]

_MIN_DEEP_TOKENS = 300  # With fewer, the validation data has too few tokens to choose anything.
# Loose L-BFGS tolerances: one for choosing the blend, and one for the final linear CRF. Both save training time.
_CANDIDATE_LBFGS_DELTA = 0.2
_FINAL_LBFGS_DELTA = 0.03
_MIN_CONTINUATION_FRACTION = 0.25  # The epochs on all data, relative to those before.
_LINEAR_LAYERS = (LayerSpec(chain=True),)


class StreamedTraining(NamedTuple):
    """How both models train on a corpus on disk.

    Attributes:
        block_stream: The data of the deep stack.
        train_linear: Continues the training of a linear CRF, given its recipe and its weights.
    """

    block_stream: BlockStream
    train_linear: Callable[[Recipe, Params], tuple[Params, optim.Result]]


class SelectionData(NamedTuple):
    """The data of both models, over the recipe's states.

    The dense features include the first layer's context, and the attributes that it reads have the lowest ids.

    Attributes:
        full_corpus: The training data, with its sequences at full length.
        corpus: The same data, with the long sequences split into segments.
        held_out_masks: The segments of `corpus` that each fold holds out. With development data, one fold has none.
        validation_corpus: The development data, or else what the first fold holds out.
        pretraining_frames: The data for pre-training.
        deep_spec: The deep stack, for those dense features.
        linear_spec: The linear CRF.
        validation_spec: The same, with the constraints of segments if the validation data is split into any.
        stream: The training data, if it is on disk. `corpus` is then a sample, and `full_corpus` has no sequences.
    """

    full_corpus: Corpus
    corpus: Corpus
    held_out_masks: list[SegmentMask]
    validation_corpus: Corpus
    pretraining_frames: Frames
    deep_spec: StackSpec
    linear_spec: StackSpec
    validation_spec: StackSpec
    stream: StreamedTraining | None = None


def train_deep_preset(
    recipe: Recipe,
    corpus: Corpus,
    dev_corpus: Corpus | None,
    pretraining_frames: Frames | None,
    force_span_ends: bool,
    groups: Int[np.ndarray, " sequences"] | None = None,
) -> FittedStack:
    """Trains the deep stack and a linear CRF, and returns the calibrated blend that does best on validation data.

    The outcome is recorded in `result.selected_model`:

    - `"deep+linear"`: a weighted sum of the scores of the deep stack and of the linear CRF.
    - `"deep"`: the deep stack alone, which is possible only without sparse features.
    - `"tuned-linear"`: the linear CRF alone, with the first layer's context and any span-end states.
    - `"linear"`: the `linear` preset, because `corpus` has fewer than 300 labeled tokens.

    Args:
        recipe: The `deep` preset, with the user's overrides.
        corpus: The training data.
        dev_corpus: The validation data. If None, a part of `corpus` is held out, and trained on after the choice.
        pretraining_frames: The data for pre-training. None uses the frames of `corpus`.
        force_span_ends: Whether the `"linear"` outcome also has span-end states.
        groups: The group index of each sequence of `corpus`. A group is held out as a whole or not at all.

    Returns:
        The selected model.
    """
    if corpus.find_supervised_frames().sum() < _MIN_DEEP_TOKENS:
        linear_stack = dataclasses.replace(_to_linear_recipe(recipe), span_ends=force_span_ends).train(corpus)
        return linear_stack._replace(result=dataclasses.replace(linear_stack.result, selected_model="linear"))
    recipe, groups = adapt_recipe(recipe, corpus, groups)
    return select_model(recipe, _prepare_selection_data(recipe, corpus, dev_corpus, pretraining_frames, groups), corpus)


def adapt_recipe(recipe: Recipe, corpus: Corpus, groups: GroupIndices | None = None) -> tuple[Recipe, GroupIndices]:
    """Returns the recipe with the context and the decoding for `corpus`, and the groups to hold out as a whole."""
    # Memorizing a lexicon must not count as a gain, so its entries are held out as a whole.
    lexicon_entries = index_lexicon_entries(corpus) if corpus.frames.ids is None else None
    if groups is None:
        groups = index_duplicates(corpus) if lexicon_entries is None else lexicon_entries
    if recipe.searches_context:
        search_groups = groups if lexicon_entries is None else lexicon_entries
        context = search_context(drop_context_features(corpus), search_groups, recipe.seed)
        recipe = adapt_recipe_to_context(recipe, corpus, context, has_lexicon=lexicon_entries is not None)
    recipe = dataclasses.replace(
        recipe,
        dev_decoding="viterbi" if are_span_labels(corpus.states) else "posterior",
        # Held-out entries understate what the transitions contribute to the entries that recur in new data.
        calibrates_transitions=lexicon_entries is None,
    )
    return recipe, groups


def select_model(recipe: Recipe, data: SelectionData, original_corpus: Corpus) -> FittedStack:
    """Trains both models, and returns their best blend as a stack that reads the features of `original_corpus`."""
    deep_trainer = _DeepTrainer(recipe, data)
    validation_sets = _pack_validation_sets(data, recipe.segment_length)
    deep_scores = [
        compute_top_scores(data.deep_spec, params, inputs)
        for params, (inputs, _) in zip(deep_trainer.train_folds(), validation_sets, strict=True)
    ]
    release_free_memory()
    linear = _train_linear_folds(_to_linear_recipe(recipe), data, validation_sets, deep_scores)
    if data.stream is not None:
        linear = _continue_on_stream(linear, data.linear_spec, data.stream)
    has_span_labels = are_span_labels(original_corpus.states)
    weights, decoding = choose_blend(data.validation_spec, linear.folds, has_span_labels, recipe.calibrates_transitions)

    layers, params, result = _train_final_model(deep_trainer, linear, weights, data)
    spec = _restore_context(data.full_corpus.build_spec(layers), recipe.layers[0], original_corpus)
    return data.full_corpus.to_fitted_stack(spec, params, dataclasses.replace(result, decoding=decoding))


def _to_linear_recipe(recipe: Recipe) -> Recipe:
    return dataclasses.replace(recipe, layers=_LINEAR_LAYERS, epochs=0, pretrain=None, checkpoint=None)


def prepare_corpus(recipe: Recipe, attribute_ids: Int[np.ndarray, " attributes"], corpus: Corpus) -> Corpus:
    """Reorders the attributes, and adds the first layer's context and the span-end states."""
    corpus = dataclasses.replace(corpus, frames=expand_observations(corpus.frames, recipe.layers[0]))
    corpus = corpus.permute_attributes(attribute_ids)
    return corpus.add_span_end_states() if recipe.span_ends else corpus


def build_selection_data(
    recipe: Recipe, hidden_attribute_count: int, full_corpus: Corpus, segments: Corpus, validation_corpus: Corpus
) -> SelectionData:
    """Sizes both models for prepared data. No segment is held out, and pre-training reads the segments."""
    input_layer = dataclasses.replace(recipe.layers[0], window=0, scales=0, attributes=hidden_attribute_count or None)
    return SelectionData(
        full_corpus=full_corpus,
        corpus=segments,
        held_out_masks=[np.zeros(len(segments.frames.lengths), bool)],
        validation_corpus=validation_corpus,
        pretraining_frames=segments.frames,
        deep_spec=segments.build_spec([input_layer, *recipe.layers[1:]]),
        linear_spec=segments.build_spec(_LINEAR_LAYERS),
        validation_spec=validation_corpus.split_long_sequences(recipe.segment_length).build_spec(_LINEAR_LAYERS),
    )


def _prepare_selection_data(
    recipe: Recipe, corpus: Corpus, dev_corpus: Corpus | None, pretraining_frames: Frames | None, groups: GroupIndices
) -> SelectionData:
    """Prepares a corpus in memory, and sets the validation data aside."""
    attribute_ids, hidden_attribute_count = order_hidden_attributes_first(corpus)
    full_corpus = prepare_corpus(recipe, attribute_ids, corpus)
    segments = full_corpus.split_long_sequences(recipe.segment_length)
    build_data = functools.partial(build_selection_data, recipe, hidden_attribute_count, full_corpus, segments)
    if dev_corpus is None:
        held_out_masks = select_validation_folds(corpus, groups, recipe.segment_length, recipe.seed)
        data = build_data(segments.select_sequences(held_out_masks[0]))._replace(held_out_masks=held_out_masks)
    else:
        data = build_data(prepare_corpus(recipe, attribute_ids, dev_corpus))
    if pretraining_frames is None:
        return data
    pretraining_frames = expand_observations(pretraining_frames, recipe.layers[0])
    return data._replace(pretraining_frames=pretraining_frames.renumbered(attribute_ids))


def _pack_validation_sets(data: SelectionData, segment_length: int) -> list[tuple[Inputs, np.ndarray]]:
    """Packs each fold's validation data. Several folds are masks of one layout, so that they share compiled code."""
    if len(data.held_out_masks) == 1:
        return [
            sample_validation_rows(
                data.linear_spec, *data.validation_corpus.split_long_sequences(segment_length).pack()
            )
        ]
    return [sample_validation_rows(data.linear_spec, *data.corpus.pack(mask)) for mask in data.held_out_masks]


class _DeepTrainer:
    """Trains the deep stack: on the first fold with early stopping, and then for the number of epochs that did best.

    Attributes:
        result: The result of the early-stopped run.
        stages: The results of pre-training, of that run and of the final one.
    """

    def __init__(self, recipe: Recipe, data: SelectionData) -> None:
        self._recipe = recipe
        self._data = data
        self._corpus = drop_context_features(data.corpus)
        self._initial_params = initialize_params(data.deep_spec, data.corpus, recipe.seed, recipe.hidden_weight_scale)
        self.stages: tuple[optim.Result, ...] = ()
        if recipe.pretrain is not None:
            self._initial_params, pretraining_result = pretrain_hidden_layers(
                data.deep_spec, self._initial_params, data.pretraining_frames, recipe.pretrain, recipe.seed, recipe.mesh
            )
            self.stages = pretraining_result.stages
        block_stream = None if data.stream is None else data.stream.block_stream
        if block_stream is None:
            inputs, labels = self._corpus.pack(~data.held_out_masks[0])
        else:
            inputs, labels = next(iter(block_stream.read_blocks(1)))
        validation_data = drop_context_features(data.validation_corpus).pack()
        self._params, self.result = recipe.train_jointly(
            data.deep_spec,
            self._initial_params,
            inputs,
            labels,
            validation_data,
            measure_objective=False,
            block_stream=block_stream,
        )
        self.result.check()
        self.stages += (self.result,)
        self._best_epoch = min(self.result.history, key=get_validation_rank)["epoch"]

    def train_folds(self) -> list[Params]:
        """Returns the weights of each fold."""
        other_masks = self._data.held_out_masks[1:]
        return [self._params, *(self._train(self._initial_params, self._best_epoch, ~mask)[0] for mask in other_masks)]

    def train_on_all_data(self) -> Params:
        """Continues the first fold on all data, for more epochs if more of it was held out.

        Data that needs two folds is quickly overfitted, and further epochs would undo the calibration. Its stack is
        therefore trained again from the start.
        """
        held_out_fraction = np.average(self._data.held_out_masks[0], weights=self._corpus.frames.lengths)
        if not held_out_fraction:
            return self._params
        if len(self._data.held_out_masks) > 1:
            params, result = self._train(self._initial_params, self._best_epoch)
        else:
            epochs = int(max(_MIN_CONTINUATION_FRACTION, 2 * held_out_fraction) * len(self.result.history))
            params, result = self._train(self._params, int(np.clip(epochs, 1, self._best_epoch)))
        self.stages += (result,)
        return params

    def _train(self, params: Params, epochs: int, train_mask: SegmentMask | None = None) -> tuple[Params, optim.Result]:
        recipe = dataclasses.replace(self._recipe, epochs=epochs, checkpoint=None, seed=self._recipe.seed + 1)
        inputs, labels = self._corpus.pack(train_mask)
        return recipe.train_jointly(self._data.deep_spec, params, inputs, labels, measure_objective=False)


class _LinearCandidate(NamedTuple):
    """A linear CRF that is trained to a loose tolerance.

    Attributes:
        recipe: Its penalties.
        params: Its weights in the first fold.
        folds: Its scores in each fold, beside those of the deep stack.
        final_result: How training ended, if the weights are already those of all training data.
    """

    recipe: Recipe
    params: Params
    folds: list[ScoredFold]
    final_result: optim.Result | None = None


def _train_linear_folds(
    recipe: Recipe,
    data: SelectionData,
    validation_sets: Sequence[tuple[Inputs, np.ndarray]],
    deep_scores: Sequence[TopScores],
) -> _LinearCandidate:
    """Chooses the penalties by the calibrated loss in the first fold, and trains the other folds with those."""
    spec = data.linear_spec

    def train_fold(recipe: Recipe, fold_index: int) -> _LinearCandidate:
        params, _ = dataclasses.replace(recipe, delta=_CANDIDATE_LBFGS_DELTA).train_layerwise(
            spec, *data.corpus.pack(~data.held_out_masks[fold_index], tight=True)
        )
        release_free_memory()
        inputs, labels = validation_sets[fold_index]
        fold = ScoredFold(inputs, labels, deep_scores[fold_index], compute_top_scores(spec, params, inputs))
        return _LinearCandidate(recipe, params, [fold])

    def measure_calibrated_loss(candidate: _LinearCandidate) -> float:
        return calibrate_blend(data.validation_spec, candidate.folds, BlendWeights(deep=0, linear=1)).marginal_loss

    candidates = [
        train_fold(dataclasses.replace(recipe, dense_c2=recipe.dense_c2 and recipe.dense_c2 * factor), 0)
        for factor in recipe.dense_c2_factors
    ]
    best = candidates[0] if len(candidates) == 1 else min(candidates, key=measure_calibrated_loss)
    for fold_index in range(1, len(validation_sets)):
        best.folds.extend(train_fold(best.recipe, fold_index).folds)
    return best


def _continue_on_stream(linear: _LinearCandidate, spec: StackSpec, stream: StreamedTraining) -> _LinearCandidate:
    """Trains the linear CRF of a sample on the whole corpus, and scores the validation data again."""
    params, result = stream.train_linear(dataclasses.replace(linear.recipe, delta=_FINAL_LBFGS_DELTA), linear.params)
    release_free_memory()
    folds = [fold._replace(linear=compute_top_scores(spec, params, fold.inputs)) for fold in linear.folds]
    return _LinearCandidate(linear.recipe, params, folds, result)


def _train_final_model(
    deep_trainer: _DeepTrainer, linear: _LinearCandidate, weights: BlendWeights, data: SelectionData
) -> tuple[tuple[LayerSpec, ...], Params, optim.Result]:
    """Trains the models that have a weight on all training data, and returns the stack of their weighted sum."""
    deep_layers = data.deep_spec.layers
    deep_params = deep_trainer.train_on_all_data() if weights.deep else ()
    if not weights.linear:
        params = (*deep_params[:-1], scale_layer(deep_params[-1], weights.deep, weights.transitions))
        return deep_layers, params, _summarize_stages(deep_trainer.result, deep_trainer.stages, "deep")
    (linear_params,), linear_result = linear.params, linear.final_result
    if linear_result is None:
        release_free_memory()
        # In a blend, the start and end scores must be those of segments, as in the deep stack.
        corpus = data.corpus if weights.deep else data.full_corpus
        linear_recipe = dataclasses.replace(linear.recipe, delta=_FINAL_LBFGS_DELTA)
        (linear_params,), linear_result = linear_recipe.train_layerwise(
            corpus.build_spec(_LINEAR_LAYERS), *corpus.pack(tight=True), initial_params=linear.params
        )
        release_free_memory()
    if not weights.deep:
        params = (scale_layer(linear_params, weights.linear, weights.transitions),)
        return _LINEAR_LAYERS, params, _summarize_stages(linear_result, linear_result.stages, "tuned-linear")
    # The top layer reads the observations too, so that it can hold the weights of the linear CRF.
    layers = (*deep_layers[:-1], dataclasses.replace(deep_layers[-1], observations=True))
    result = _summarize_stages(deep_trainer.result, (*deep_trainer.stages, *linear_result.stages), "deep+linear")
    return layers, blend_params(deep_params, linear_params, weights), result


def _summarize_stages(
    result: optim.Result, stages: tuple[optim.Result, ...], selected_model: SelectedModel
) -> optim.Result:
    """Returns `result`, which need not be the last stage, with a list of all stages."""
    return dataclasses.replace(optim.staged(stages, result), stages=stages, selected_model=selected_model)


def _restore_context(spec: StackSpec, input_layer: LayerSpec, original_corpus: Corpus) -> StackSpec:
    """Returns the stack that computes from the original features what `expand_observations` computed in advance."""
    layers = tuple(
        dataclasses.replace(layer, window=input_layer.window, scales=input_layer.scales)
        if layer.observations
        else layer
        for layer in spec.layers
    )
    return dataclasses.replace(spec, layers=layers, dense_dim=original_corpus.build_spec(layers).dense_dim)
