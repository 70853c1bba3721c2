"""Maximum-likelihood linear transforms: fMLLR (constrained MLLR), mean MLLR, and MLLT.

Each estimate includes a prior whose optimum is the identity, so a speaker with little speech is adapted little.

References:
    Gales (1998), "Maximum Likelihood Linear Transformations for HMM-Based Speech Recognition".

    Gales (1999), "Semi-Tied Covariance Matrices for Hidden Markov Models".

    Section 2.8 of Ney (2009).
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dscrf_jax import batching
from dscrf_jax.generative import Mixtures
from dscrf_jax.speech._alignment import StatePath
from dscrf_jax.speech._lexicon import STATES_PER_PHONE
from dscrf_jax.speech._utterances import FrameMatrix, Indices, Utterances

AffineTransform = Float[np.ndarray, "dim dim+1"]  # The last column is the bias.

_FIRST_SPEECH_SENONE = STATES_PER_PHONE  # The senones of silence come first.
_SILENCE_FRAME_WEIGHT = 0.1
_FMLLR_PRIOR_FRAMES = 100.0
_MLLR_PRIOR_FRAMES = 500.0
_ROW_UPDATE_SWEEP_COUNT = 12
_SPEAKERS_PER_BATCH = 64
_FRAMES_PER_BLOCK = 1024


class _TransformStatistics(NamedTuple):
    """The sufficient statistics of the objective `count * log|det A| + sum_i (w_i . k_i - w_i G_i w_i / 2)`.

    `w_i` is row `i` of the transform, and `A` is the transform without its bias column.

    Attributes:
        frame_count: `count`, the weighted number of frames.
        quadratic_statistics: `G`, shape `(dim, columns, columns)`.
        linear_statistics: `k`, shape `(dim, columns)`.
    """

    frame_count: float | np.ndarray
    quadratic_statistics: np.ndarray
    linear_statistics: np.ndarray


def gather_aligned_frames(
    utterances: Utterances, paths: Sequence[StatePath], utterance_indices: Indices | None = None
) -> tuple[FrameMatrix, Int[np.ndarray, " time"]]:
    """Concatenates the frames and senones at `utterance_indices`, or all of them. An empty path adds nothing."""
    if utterance_indices is None:
        utterance_indices = range(len(paths))
    frames = np.concatenate([utterances.frames[index][: len(paths[index].senones)] for index in utterance_indices])
    return frames, np.concatenate([paths[index].senones for index in utterance_indices])


def apply_fmllr(
    utterances: Utterances, paths: Sequence[StatePath], gmms: Mixtures, posterior_features: Utterances
) -> Utterances:
    """Estimates one fMLLR transform per speaker, and applies it.

    Args:
        utterances: The unadapted features.
        paths: The alignment of each utterance.
        gmms: The model under which the transformed frames are most likely.
        posterior_features: The features from which the component posteriors are computed: `utterances`, or the result
            of an earlier call.

    Returns:
        The adapted features.
    """
    accumulate_block = functools.partial(_accumulate_fmllr_statistics, jax.device_put(gmms))
    prior_statistics = _compute_prior_statistics(gmms)

    def accumulate_speaker(utterance_indices: Indices) -> _TransformStatistics:
        frames, senones = gather_aligned_frames(utterances, paths, utterance_indices)
        posterior_frames, _ = gather_aligned_frames(posterior_features, paths, utterance_indices)
        frame_weights = _get_frame_weights(senones)
        frame_count, quadratic_statistics, linear_statistics = _sum_over_blocks(
            accumulate_block, frames, posterior_frames, senones, frame_weights
        )
        return _TransformStatistics(
            frame_count + _FMLLR_PRIOR_FRAMES * prior_statistics.frame_count,
            quadratic_statistics + _FMLLR_PRIOR_FRAMES * prior_statistics.quadratic_statistics,
            linear_statistics + _FMLLR_PRIOR_FRAMES * prior_statistics.linear_statistics,
        )

    indices_by_speaker = utterances.group_by_speaker()
    transforms_by_speaker: dict[int, AffineTransform] = {}
    for speaker_ids in itertools.batched(indices_by_speaker, _SPEAKERS_PER_BATCH, strict=False):
        statistics = [accumulate_speaker(indices_by_speaker[speaker_id]) for speaker_id in speaker_ids]
        transforms_by_speaker.update(zip(speaker_ids, _solve_row_by_row(statistics), strict=True))

    def transform_speaker(speaker_id: int, speaker_frames: list[FrameMatrix]) -> list[FrameMatrix]:
        return [_apply_affine_transform(transforms_by_speaker[speaker_id], frames) for frames in speaker_frames]

    return utterances.map_speakers(transform_speaker)


def apply_mllr(gmms: Mixtures, frames: FrameMatrix, senones: Int[np.ndarray, " time"]) -> Mixtures:
    """Adapts the means of the speech senones to one speaker's aligned frames, with one global MLLR transform."""
    accumulate_block = functools.partial(_accumulate_mllr_statistics, jax.device_put(gmms))
    frame_weights = (senones >= _FIRST_SPEECH_SENONE).astype(float)
    occupancies, frame_sums = _sum_over_blocks(accumulate_block, frames, senones, frame_weights)
    is_observed = occupancies > 0
    extended_means = _to_homogeneous(gmms.means[is_observed])
    precisions = 1 / gmms.covariances[is_observed]
    prior_quadratic = _compute_prior_statistics(gmms).quadratic_statistics
    prior_linear = prior_quadratic.diagonal(0, 0, 1).T
    weighted_precisions = occupancies[is_observed] * precisions.T
    quadratic_statistics = (
        extended_means.T * weighted_precisions[:, None]
    ) @ extended_means + _MLLR_PRIOR_FRAMES * prior_quadratic
    linear_statistics = (frame_sums[is_observed] * precisions).T @ extended_means + _MLLR_PRIOR_FRAMES * prior_linear
    transform = np.linalg.solve(quadratic_statistics, linear_statistics[..., None])[..., 0]
    speech_means = _apply_affine_transform(transform, gmms.means[_FIRST_SPEECH_SENONE:])
    return gmms.replace(means=np.concatenate([gmms.means[:_FIRST_SPEECH_SENONE], speech_means]))


def estimate_mllt(
    gmms: Mixtures, frames: FrameMatrix, senones: Int[np.ndarray, " time"]
) -> Float[np.ndarray, "dim dim"]:
    """Estimates the MLLT (global semi-tied covariance): the linear map under which diagonal covariances fit best."""
    accumulate_block = functools.partial(_accumulate_mllt_statistics, jax.device_put(gmms))
    frame_count, quadratic_statistics = _sum_over_blocks(accumulate_block, frames, senones, _get_frame_weights(senones))
    quadratic_statistics += _FMLLR_PRIOR_FRAMES * _compute_prior_statistics(gmms).quadratic_statistics[:, :-1, :-1]
    statistics = _TransformStatistics(
        frame_count + _FMLLR_PRIOR_FRAMES, quadratic_statistics, np.zeros(quadratic_statistics.shape[:2])
    )
    return _solve_row_by_row([statistics])[0]


def _get_frame_weights(senones: Int[np.ndarray, " time"]) -> Float[np.ndarray, " time"]:
    return np.where(senones < _FIRST_SPEECH_SENONE, _SILENCE_FRAME_WEIGHT, 1.0)


def _sum_over_blocks(compute_statistics: Callable[..., list], *arrays: np.ndarray) -> list[np.ndarray]:
    """Sums a jitted function over zero-padded blocks of rows. Padding rows get a weight of 0."""

    def accumulate_block(start_row: int) -> list:
        return compute_statistics(*(batching.pad_rows(array, start_row, _FRAMES_PER_BLOCK) for array in arrays))

    return batching.map_sum(accumulate_block, range(0, max(1, len(arrays[0])), _FRAMES_PER_BLOCK))


def _to_homogeneous[ArrayT: (np.ndarray, Array)](vectors: ArrayT) -> ArrayT:
    """Converts NumPy or JAX vectors to homogeneous coordinates."""
    array_module = vectors.__array_namespace__()
    return array_module.concat([vectors, array_module.ones_like(vectors[..., :1])], axis=-1)


def _apply_affine_transform(
    transform: AffineTransform, vectors: Float[np.ndarray, "*batch dim"]
) -> Float[np.ndarray, "*batch dim"]:
    return vectors @ transform[:, :-1].T.astype(vectors.dtype) + transform[:, -1].astype(vectors.dtype)


def _compute_prior_statistics(gmms: Mixtures) -> _TransformStatistics:
    """Approximates the fMLLR statistics of one speech frame drawn from the model. The identity maximizes them."""
    speech_senone_count = len(gmms.means) - _FIRST_SPEECH_SENONE
    gaussian_weights = np.exp(gmms.log_weights[_FIRST_SPEECH_SENONE:]).ravel() / speech_senone_count
    extended_means = _to_homogeneous(gmms.means[_FIRST_SPEECH_SENONE:].reshape(len(gaussian_weights), -1))
    variances = gmms.covariances[_FIRST_SPEECH_SENONE:].reshape(len(gaussian_weights), -1)
    second_moments = extended_means.T * gaussian_weights @ extended_means + np.diag(
        np.r_[gaussian_weights @ variances, 0]
    )
    quadratic_statistics = (gaussian_weights @ (1 / variances))[:, None, None] * second_moments
    return _TransformStatistics(
        1.0, quadratic_statistics, quadratic_statistics.diagonal(0, 0, 1).T - np.eye(*quadratic_statistics.shape[:2])
    )


def _sum_weighted_outer_products(
    precisions: Float[Array, "time dim"], vectors: Float[Array, "time columns"]
) -> Float[Array, "dim columns columns"]:
    weighted_vectors = jax.lax.optimization_barrier(precisions.T[:, None] * vectors.T)
    return jnp.matmul(weighted_vectors, vectors, precision="highest")


@jax.jit
def _accumulate_fmllr_statistics(
    gmms: Mixtures,
    frames: Float[Array, "time dim"],
    posterior_frames: Float[Array, "time dim"],
    senones: Int[Array, " time"],
    weights: Float[Array, " time"],
) -> list[Array]:
    """Returns the fields of `_TransformStatistics` for one block."""
    posteriors = gmms.shares(posterior_frames, senones) * weights[:, None]
    precisions = posteriors[..., None] / gmms.covariances[senones]
    extended_frames = _to_homogeneous(frames)
    precision_weighted_means = (precisions * gmms.means[senones]).sum(1)
    return [
        weights.sum(),
        _sum_weighted_outer_products(precisions.sum(1), extended_frames),
        jnp.matmul(precision_weighted_means.T, extended_frames, precision="highest"),
    ]


@jax.jit
def _accumulate_mllr_statistics(
    gmms: Mixtures, frames: Float[Array, "time dim"], senones: Int[Array, " time"], weights: Float[Array, " time"]
) -> list[Array]:
    """Returns each Gaussian's occupancy and its posterior-weighted sum of frames, for one block."""
    posteriors = gmms.shares(frames, senones) * weights[:, None]
    weighted_frames = posteriors[..., None] * frames[:, None]
    senone_count = len(gmms.means)
    return [
        jax.ops.segment_sum(posteriors, senones, senone_count),
        jax.ops.segment_sum(weighted_frames, senones, senone_count),
    ]


@jax.jit
def _accumulate_mllt_statistics(
    gmms: Mixtures, frames: Float[Array, "time dim"], senones: Int[Array, " time"], weights: Float[Array, " time"]
) -> list[Array]:
    """Returns the count and the quadratic statistics of the residuals from each frame's best Gaussian."""
    best_component_indices = gmms.shares(frames, senones).argmax(1)
    total_weight = weights.sum()
    precisions = weights[:, None] / gmms.covariances[senones, best_component_indices]
    residuals = frames - gmms.means[senones, best_component_indices]
    return [total_weight, _sum_weighted_outer_products(precisions, residuals)]


def _solve_row_by_row(statistics: Sequence[_TransformStatistics]) -> Float[np.ndarray, "batch dim columns"]:
    """Maximizes each objective by block coordinate ascent, with a closed-form update of one row at a time."""
    frame_counts, quadratic_statistics, linear_statistics = map(np.array, zip(*statistics, strict=True))
    batch_size, dim, column_count = linear_statistics.shape
    transforms = np.tile(np.eye(dim, column_count), (batch_size, 1, 1))
    transform_inverses = np.tile(np.eye(dim), (batch_size, 1, 1))
    quadratic_inverses = np.linalg.inv(quadratic_statistics)
    least_squares_rows = (quadratic_inverses @ linear_statistics[..., None])[..., 0]
    for _ in range(_ROW_UPDATE_SWEEP_COUNT):
        for row in range(dim):
            # The best row is `least_squares_row + step * direction`, where `step_size` solves a quadratic equation.
            cofactors = transform_inverses[:, :, row].copy()
            update_direction = (quadratic_inverses[:, row, :, :dim] @ cofactors[..., None])[..., 0]
            square_coefficient = (update_direction[:, :dim] * cofactors).sum(1)
            linear_coefficient = (least_squares_rows[:, row, :dim] * cofactors).sum(1)
            discriminant = linear_coefficient**2 + 4 * square_coefficient * frame_counts
            step_size = (np.sqrt(discriminant) - linear_coefficient) / (2 * square_coefficient)
            new_row = step_size[:, None] * update_direction + least_squares_rows[:, row]
            # The Sherman-Morrison formula updates the inverse.
            inverse_update_row = (new_row - transforms[:, row])[:, None, :dim] @ transform_inverses
            transform_inverses -= cofactors[..., None] * inverse_update_row / (1 + inverse_update_row[..., row, None])
            transforms[:, row] = new_row
    return transforms
