"""The `deep` preset on a corpus that stays on disk.

A sample chooses the recipe, the context and the penalties. Both models then train on the whole corpus except for the
validation data, on which `_selection` stops training and calibrates their blend.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from jax.sharding import Mesh

from dscrf_jax import optim
from dscrf_jax.batching import devices
from dscrf_jax.errors import ModelError
from dscrf_jax.model import Params, StackSpec
from dscrf_jax.serialization import PathLike, storage
from dscrf_jax.training._corpus import Corpus, FittedStack
from dscrf_jax.training._corpus_encoder import CorpusEncoder
from dscrf_jax.training._corpus_stream import StreamExample, spool_corpus
from dscrf_jax.training._hidden_attributes import count_attributes, order_counted_attributes
from dscrf_jax.training._layer_fit.heap import release_free_memory
from dscrf_jax.training._layer_fit.layerwise import streamed
from dscrf_jax.training._recipes import Recipe
from dscrf_jax.training._selection import (
    StreamedTraining,
    adapt_recipe,
    build_selection_data,
    prepare_corpus,
    select_model,
)
from dscrf_jax.training._spooled_corpus import SpooledCorpus
from dscrf_jax.training._stream_sampling import draw_sample, shuffle_into_blocks
from dscrf_jax.training._stream_scaling import scale_sample
from dscrf_jax.training._stream_validation import ValidationSplit
from dscrf_jax.training._validation_split import index_lexicon_entries

_SAMPLE_TOKENS = 130_000  # A corpus of at most this size is trained in memory.
_MAX_VALIDATION_SEGMENT_LENGTH = 1024


def encode_deep_stream(
    encoder: CorpusEncoder,
    examples: Iterable[StreamExample],
    scratch: PathLike | None,
    mesh: Mesh | None,
    is_partitioned: bool,
) -> Corpus | SpooledCorpus:
    """Runs `spool_corpus` for the `deep` preset.

    Returns:
        The corpus in memory if it is no larger than a sample, and otherwise on disk, with a bounded vocabulary.
    """
    corpus = spool_corpus(encoder, examples, scratch, mesh, is_partitioned, max_unbounded_tokens=_SAMPLE_TOKENS)
    return corpus.gather_sequences() if corpus.token_count <= _SAMPLE_TOKENS else corpus


def train_streamed_deep_preset(
    corpus: SpooledCorpus,
    *,
    scale_features: Callable[[Corpus], Corpus],
    build_recipe: Callable[[Corpus], Recipe],
    encode_dev: Callable[[Corpus], Corpus | None],
    pass_count: int | None,
    seed: int,
) -> FittedStack:
    """Runs the procedure of `train_deep_preset` in memory that does not grow with the corpus.

    Args:
        corpus: The training data, unscaled.
        scale_features: Fits a scaling to a sample, and applies it.
        build_recipe: Returns the `deep` preset for the scaled sample, with the user's overrides.
        encode_dev: Encodes the validation data like the scaled sample. If it returns None, a part of `corpus` is held
            out, and never trained on.
        pass_count: The maximum number of passes of joint training. None derives it from the size of `corpus`.
        seed: Seeds the sample.

    Returns:
        The selected model.

    Raises:
        ModelError: The recipe's checkpoint directory holds a model, or the checkpoint of a fit in memory.
    """
    sample = scale_sample(corpus, draw_sample(corpus, _SAMPLE_TOKENS, seed), scale_features)
    recipe = build_recipe(sample)
    if recipe.checkpoint is not None and storage.exists(recipe.checkpoint):
        raise ModelError(
            f"{recipe.checkpoint} holds a model, or the checkpoint of a fit in memory; choose another directory"
        )
    pass_count = pass_count or _compute_pass_count(recipe.epochs, corpus.token_count)
    dev_corpus = encode_dev(sample)
    recipe, _ = adapt_recipe(recipe, sample)
    local_counts = sum(count_attributes(chunk) for _, chunk in corpus.iterate_local_chunks())
    attribute_counts = sum(devices.exchange_values(local_counts, corpus.mesh))
    attribute_ids, hidden_attribute_count = order_counted_attributes(np.asarray(attribute_counts))

    def prepare_chunk(_: int, chunk: Corpus) -> Corpus:
        frames = sample.pipeline.scale(chunk.frames, is_training=True)
        return prepare_corpus(
            recipe, attribute_ids, dataclasses.replace(chunk, pipeline=sample.pipeline, frames=frames)
        )

    full_corpus = corpus.map_chunks(prepare_chunk)
    if dev_corpus is None:
        has_lexicon = sample.frames.ids is None and index_lexicon_entries(sample) is not None
        max_length = max(_MAX_VALIDATION_SEGMENT_LENGTH, recipe.segment_length)
        split = ValidationSplit(corpus, max_length, recipe.seed, has_lexicon)
        segments, validation_corpus = _apply_split(split, full_corpus, recipe.segment_length)
    else:
        segments = full_corpus.map_chunks(lambda _, chunk: chunk.split_long_sequences(recipe.segment_length))
        validation_corpus = prepare_corpus(recipe, attribute_ids, dev_corpus)
    full_prototype = full_corpus.prototype
    del full_corpus  # Frees its disk space.
    segment_sample = draw_sample(segments, _SAMPLE_TOKENS, recipe.seed)

    block_stream, epochs_per_pass = shuffle_into_blocks(segments, recipe.seed)
    data = build_selection_data(
        recipe, hidden_attribute_count, full_prototype, segment_sample, validation_corpus or segment_sample
    )
    train_linear = functools.partial(_train_linear_model, data.linear_spec, segments, recipe.checkpoint)
    recipe = dataclasses.replace(
        recipe,
        epochs=pass_count * epochs_per_pass,
        checkpoint=recipe.checkpoint and Path(recipe.checkpoint) / "joint",
    )
    return select_model(recipe, data._replace(stream=StreamedTraining(block_stream, train_linear)), sample)


def _compute_pass_count(sample_epoch_count: int, token_count: int) -> int:
    """Scales the epochs of the sample's recipe, so that the steps grow as the square root of `token_count`."""
    return max(1, round(sample_epoch_count * (_SAMPLE_TOKENS / token_count) ** 0.5))


def _apply_split(
    split: ValidationSplit, corpus: SpooledCorpus, segment_length: int
) -> tuple[SpooledCorpus, Corpus | None]:
    """Returns the training data in segments, and the validation data, or None if no segment can be held out."""
    segments = corpus.map_chunks(
        lambda index, chunk: split.select_training_data(index, chunk).split_long_sequences(segment_length)
    )
    validation_corpus = corpus.gather_sequences(split.select_validation_data)
    validation_corpus = dataclasses.replace(validation_corpus, allowed=segments.prototype.allowed)
    return segments, validation_corpus if len(validation_corpus.labels) else None


def _train_linear_model(
    spec: StackSpec, corpus: SpooledCorpus, checkpoint: PathLike | None, recipe: Recipe, sample_params: Params
) -> tuple[Params, optim.Result]:
    """Continues the sample's linear CRF on the whole corpus.

    In a large corpus every retained attribute is frequent. The `"frequent"` attributes, which have a weight for every
    label, are therefore those of the sample: the nonzero weights of a warm start are trained too.
    """
    support = (
        dataclasses.replace(recipe.support, pairs="seen") if recipe.support.pairs == "frequent" else recipe.support
    )
    return streamed(
        spec,
        corpus.pack_shards(),
        start=sample_params,
        c1=recipe.c1,
        c2=recipe.c2,
        dense_c2=recipe.dense_c2,
        support=support,
        optimizer=optim.Lbfgs(recipe.max_iterations, delta=recipe.delta),
        mesh=recipe.mesh,
        is_partitioned=corpus.mesh is not None,
        checkpoint=checkpoint,
        callbacks=[lambda _: release_free_memory()],
    )
