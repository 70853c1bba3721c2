"""Linear discriminant analysis on windows of frames (section 2.3 of Ney's lecture)."""

import dataclasses
import itertools

import numpy as np
from jaxtyping import ArrayLike, Float

from dscrf_jax import batching, metrics
from dscrf_jax._pytree import STATIC, PyTreeNode
from dscrf_jax.errors import InputError
from dscrf_jax.features import compute_moments, find_column_names, read_vectors, remove_outliers
from dscrf_jax.generative._hmm import Sequences, concatenate_sequences
from dscrf_jax.validation import check_integer

_RIDGE_VARIANCE_FRACTION = 1e-6  # Neighbouring frames are nearly linearly dependent.


class Projection(PyTreeNode):
    """An affine map of spliced frames. Call it on one sequence.

    Attributes:
        matrix: The linear part. Its input is a frame with `window` frames on each side.
        offset: The constant part.
        window: The number of context frames on each side.
        feature_names: The column names, if it was trained on DataFrames. Later DataFrames are matched by name.
    """

    matrix: Float[np.ndarray, "width dim"]
    offset: Float[np.ndarray, " dim"]
    window: int = dataclasses.field(metadata=STATIC, default=0)
    feature_names: tuple[str, ...] = dataclasses.field(metadata=STATIC, default=())

    def __call__(self, frames: Float[ArrayLike, "time features"]) -> Float[np.ndarray, "time dim"]:
        """Returns the projected frames of one sequence."""
        feature_count = len(self.matrix) // (2 * self.window + 1)
        windows = spliced(read_vectors(frames, feature_count, self.feature_names), self.window)
        return windows @ self.matrix.astype(windows.dtype) + self.offset.astype(windows.dtype)


def spliced(frames: Float[np.ndarray, "time features"], window: int) -> Float[np.ndarray, "time width"]:
    """Concatenates each frame with its neighbours. The first and the last frame are repeated at the edges.

    Args:
        frames: One sequence.
        window: The number of context frames on each side.

    Returns:
        Rows of `(2 * window + 1) * features` values.
    """
    window_frame_indices = np.clip(np.arange(len(frames))[:, None] + np.arange(-window, window + 1), 0, len(frames) - 1)
    return frames[window_frame_indices].reshape(len(frames), (2 * window + 1) * frames.shape[1])


def lda(sequences: Sequences, labels: Sequences, dim: int, window: int = 0) -> Projection:
    """Finds the directions that best separate the classes of spliced frames.

    They are the leading solutions of `S_between v = lambda S_within v`. Rare outliers are imputed first.

    Args:
        sequences: `(time, features)` arrays.
        labels: The class index of each frame of each sequence.
        dim: The number of directions.
        window: The number of context frames on each side.

    Returns:
        The projection, best direction first. Its outputs have mean 0 and an identity within-class covariance.

    Raises:
        InputError: `sequences` and `labels` do not match, or `dim` or `window` is out of range.
    """
    from scipy.linalg import eigh

    frames, lengths = concatenate_sequences(sequences)
    class_indices, _ = concatenate_sequences(labels)
    metrics.check_aligned(sequences, labels)
    if frames.ndim != 2 or class_indices.ndim != 1:
        raise InputError("lda needs (time, dim) sequences, and one class index for each frame")
    check_integer("window", window, 0)
    spliced_width = frames.shape[1] * (2 * window + 1)
    check_integer("dim", dim, 1, spliced_width)
    _, class_indices = np.unique(class_indices, return_inverse=True)
    frames = remove_outliers(frames, class_indices)
    frame_mean, _ = compute_moments(frames)

    class_sizes = np.bincount(class_indices)
    class_sums = np.zeros((len(class_sizes), spliced_width))
    outer_products = np.zeros((spliced_width, spliced_width))
    for start, stop in itertools.pairwise(batching.segment_offsets(lengths)):
        windows = spliced(frames[start:stop] - frame_mean, window)
        outer_products += windows.T @ windows
        np.add.at(class_sums, class_indices[start:stop], windows)
    window_mean = class_sums.sum(0) / len(frames)
    class_mean_moments = class_sums.T / class_sizes @ class_sums / len(frames)
    variances = outer_products.diagonal() / len(frames)
    ridge = np.diag(np.where(variances > 0, _RIDGE_VARIANCE_FRACTION * variances, 1))
    within_covariance = outer_products / len(frames) - class_mean_moments + ridge
    _, eigenvectors = eigh(class_mean_moments - np.outer(window_mean, window_mean), within_covariance)

    projection_matrix = eigenvectors[:, ::-1][:, :dim]
    projection_matrix = np.where(variances[:, None] > 0, projection_matrix, 0)  # A constant feature has no effect.
    offset = -(window_mean + np.tile(frame_mean, 2 * window + 1)) @ projection_matrix
    return Projection(projection_matrix, offset, window, tuple(find_column_names(sequences)))
