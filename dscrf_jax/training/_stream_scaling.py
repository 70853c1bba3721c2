"""Fits the scaling of a spooled corpus to a sample, extended by frames whose values the sample does not cover."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float

from dscrf_jax.errors import DataWarning, warn
from dscrf_jax.features import Frames, Pipeline, is_outside
from dscrf_jax.training._corpus import Corpus
from dscrf_jax.training._spooled_corpus import SpooledCorpus, concatenate_frames

_MAX_EXTRA_FRAMES_PER_FEATURE = 32


def scale_sample(corpus: SpooledCorpus, sample: Corpus, scale_features: Callable[[Corpus], Corpus]) -> Corpus:
    """Fits a scaling that keeps a feature even if it is constant in `sample`, and applies it to `sample`.

    Issues one `DataWarning` if training on `corpus` replaces corrupt values.

    Args:
        corpus: The training data, unscaled.
        sample: A sample of `corpus`, unscaled.
        scale_features: Fits a scaling to a corpus in memory, and applies it.

    Returns:
        The scaled sample, whose pipeline has the scaling.
    """
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # It would count only the sample's outliers.
        scaled_sample = scale_features(sample)
        if scaled_sample.pipeline.scaling is None and scaled_sample.pipeline.numeric_scaling is None:
            return scaled_sample
        extra_data = _gather_clipped_frames(corpus, scaled_sample.pipeline)
        frames = concatenate_frames([sample.frames, extra_data.frames])
        labels = np.concatenate([sample.labels, extra_data.labels])
        pipeline = scale_features(dataclasses.replace(sample, frames=frames, labels=labels)).pipeline

    corrupt_counts = corpus.collect_values(
        lambda _, chunk: int(_find_values_outside(pipeline, chunk.frames, "valid_bounds").any(1).sum())
    )
    if corrupt_count := sum(corrupt_counts.values()):
        message = f"outliers in {corrupt_count:,} of {corpus.token_count:,} training frames"
        warn(f"{message} were treated as missing values", DataWarning)
    return dataclasses.replace(sample, pipeline=pipeline, frames=pipeline.scale(sample.frames, is_training=True))


def _gather_clipped_frames(corpus: SpooledCorpus, pipeline: Pipeline) -> Corpus:
    """Loads, for each feature, evenly spaced frames among those that `pipeline` clips. Each is one sequence."""
    counts_by_chunk = corpus.collect_values(
        lambda _, chunk: _find_values_outside(pipeline, chunk.frames, "clip_bounds").sum(0)
    )
    *chunk_offsets, total_counts = itertools.accumulate(counts_by_chunk.values(), initial=np.zeros(1, int))
    offsets_by_chunk = dict(zip(counts_by_chunk, chunk_offsets, strict=True))
    strides = total_counts // _MAX_EXTRA_FRAMES_PER_FEATURE + 1

    def select_frames(chunk_index: int, chunk: Corpus) -> Corpus:
        is_clipped = _find_values_outside(pipeline, chunk.frames, "clip_bounds")
        first_positions = -offsets_by_chunk[chunk_index] % strides
        is_selected = np.zeros(len(is_clipped), bool)
        for feature in np.flatnonzero(counts_by_chunk[chunk_index]):
            is_selected[np.flatnonzero(is_clipped[:, feature])[first_positions[feature] :: strides[feature]]] = True
        return chunk.split_long_sequences(1).select_sequences(is_selected)

    return corpus.gather_sequences(select_frames)


def _find_values_outside(
    pipeline: Pipeline, frames: Frames, bounds_name: Literal["clip_bounds", "valid_bounds"]
) -> Bool[np.ndarray, "frames features"]:
    """Compares the dense features, and then the numeric attributes, with those bounds of their scalings."""
    masks = [np.zeros((frames.lengths.sum(), 0), bool)]
    if pipeline.scaling is not None and frames.dense is not None:
        masks.append(is_outside(frames.dense, np.asarray(getattr(pipeline.scaling, bounds_name))))
    if pipeline.numeric_scaling is not None:
        bounds = np.asarray(getattr(pipeline.numeric_scaling, bounds_name))
        masks.append(is_outside(_gather_numeric_values(pipeline, frames), bounds))
    return np.hstack(masks)


def _gather_numeric_values(pipeline: Pipeline, frames: Frames) -> Float[np.ndarray, "frames attributes"]:
    """Returns a column for each of `pipeline.numeric_names`, with NaN where a frame lacks the attribute."""
    column_count = len(pipeline.numeric_names)
    column_by_id = np.full(len(pipeline.attributes) + 1, column_count)  # Other slots go to an extra column.
    column_by_id[list(map(pipeline.attributes.index, pipeline.numeric_names))] = np.arange(column_count)
    values = np.full((frames.lengths.sum(), column_count + 1), np.nan)
    np.put_along_axis(values, column_by_id[frames.ids], 1 if frames.values is None else frames.values, 1)
    return values[:, :-1]
