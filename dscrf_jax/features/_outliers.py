"""Detects outliers and constant features in dense training data.

An outlier is separated from the other values of its feature by a gap that is wider than their whole range. A heavy
tail has no such gap, and a sparse feature is measured by its non-default values, so neither counts as outliers. Every
rule is equivariant under an affine map of a feature.
"""

import dataclasses
import math
from typing import Self

import numpy as np

from dscrf_jax._array_types import Bool, Float, Int
from dscrf_jax.errors import DataWarning, warn

Matrix = Float[np.ndarray, "frames dim"]
ValueMask = Bool[np.ndarray, "frames dim"]
Bounds = Float[np.ndarray, "2 dim"]  # The lower and the upper bound of each feature.
Labels = Int[np.ndarray, " frames"]

# These are multiples of a feature's range. The gaps are irrational, so no integer-valued feature lies on a threshold.
_OUTLIER_GAP_RATIO = math.sqrt(2)
_CORRUPT_GAP_RATIO = 5 * math.sqrt(2)
_CLIP_MARGIN_RATIO = 0.5
_DISTANT_CLASS_MARGIN_RATIO = 2

_MAX_OUTLIER_FRACTION = 0.01
_MAX_SENTINEL_FRACTION = 0.2  # A sentinel is one repeated extreme value, such as -9999.
_SMALL_SAMPLE_SIZE = 30  # Fewer values underestimate a range, so the thresholds grow in inverse proportion.
_SCREENING_ROW_COUNT = 4096
_DONOR_SEARCH_RADIUS = 256
_MIN_CORRUPT_NORM_RATIO = 10
_RELATIVE_ERROR_FLOAT32 = 8 * float(np.finfo(np.float32).eps)
_RELATIVE_ERROR_FLOAT64 = 64 * float(np.finfo(np.float64).eps)


@dataclasses.dataclass(frozen=True)
class FeatureRanges:
    """Three nested ranges of each feature's values, each as a `(2, dim)` array of lower and upper bounds.

    Attributes:
        inliers: The range without outliers.
        clip: `inliers` with a margin. For a feature that is constant up to rounding, both bounds are its value.
        valid: The range outside which a value is corrupt: far beyond every value but the single most extreme one.
    """

    inliers: Bounds
    clip: Bounds
    valid: Bounds

    @property
    def is_constant(self) -> Bool[np.ndarray, " dim"]:
        """`(dim,)` whether each feature is constant up to rounding."""
        return self.clip[0] == self.clip[1]

    @classmethod
    def fit(cls, frames: Matrix, labels: Labels | None = None) -> Self:
        """Estimates the ranges from a sample.

        Args:
            frames: `(frames, dim)` finite training features.
            labels: `(frames,)` the class index of each frame. With it, clipping keeps rare, distant classes apart.

        Returns:
            The ranges.
        """
        extreme_values = _compute_extremes(frames)
        inlier_bounds = extreme_values.copy()
        trimmed_range = extreme_values.copy()
        for feature_index in np.flatnonzero(_screen_for_outliers(frames, extreme_values)):
            sorted_values = np.sort(frames[:, feature_index])
            lower_bound, upper_bound = _find_inlier_range(sorted_values)
            if labels is not None and (lower_bound > sorted_values[0] or upper_bound < sorted_values[-1]):
                lower_bound, upper_bound = _extend_to_distant_classes(
                    frames[:, feature_index], labels, lower_bound, upper_bound
                )
            inlier_bounds[:, feature_index] = lower_bound, upper_bound
            trimmed_range[:, feature_index] = min(lower_bound, sorted_values[1]), max(upper_bound, sorted_values[-2])
        return cls._from_inliers(inlier_bounds, trimmed_range, len(frames), frames.dtype)

    @classmethod
    def from_known_range(cls, inliers: Bounds) -> Self:
        """Derives the ranges from inlier bounds that come from a model rather than from a sample.

        Args:
            inliers: `(2, dim)` lower and upper bounds.

        Returns:
            The ranges, with no correction for a small sample.
        """
        return cls._from_inliers(inliers, inliers, _SMALL_SAMPLE_SIZE, inliers.dtype)

    @classmethod
    def _from_inliers(cls, inlier_bounds: Bounds, trimmed_range: Bounds, row_count: int, dtype: np.dtype) -> Self:
        """Adds the margins. `trimmed_range` covers the inliers, and the outliers except for one on each side."""
        margin_factor = _compute_small_sample_factor(row_count)
        is_constant = _is_within_rounding_error(inlier_bounds, dtype)
        clip_bounds = np.where(
            is_constant, inlier_bounds.mean(0), _pad_bounds(inlier_bounds, _CLIP_MARGIN_RATIO * margin_factor)
        )
        return cls(inlier_bounds, clip_bounds, _pad_bounds(trimmed_range, _CORRUPT_GAP_RATIO * margin_factor))


def is_outside(frames: Matrix, bounds: Bounds) -> ValueMask:
    """Compares values with the bounds of their features.

    Args:
        frames: `(frames, dim)` features.
        bounds: `(2, dim)` lower and upper bounds, which are rounded to the dtype of `frames`.

    Returns:
        `(frames, dim)` whether each value is below the lower bound or above the upper bound.
    """
    lower_bound, upper_bound = np.asarray(bounds, frames.dtype)
    return (frames < lower_bound) | (frames > upper_bound)


def find_corrupt_rows(rows: Matrix) -> Bool[np.ndarray, " frames"]:
    """Finds the rows whose Euclidean norm is far above the norms of all other rows.

    Args:
        rows: `(frames, dim)` features.

    Returns:
        `(frames,)` whether each row is corrupt.
    """
    norms = np.sqrt(np.einsum("rd,rd->r", rows, rows, dtype=float))
    max_valid_norm = FeatureRanges.fit(norms[:, None]).valid[1, 0]
    return norms > max(max_valid_norm, _MIN_CORRUPT_NORM_RATIO * np.median(norms))


def remove_outliers(
    frames: Matrix, labels: Labels | None = None, weights: Float[np.ndarray, " frames"] | None = None
) -> Matrix:
    """Prepares frames for estimating means and variances: imputes rare outliers, and makes constant features exact.

    Outliers that make up at least half of a class describe that class, and are kept.

    Args:
        frames: `(frames, dim)` finite training features.
        labels: `(frames,)` the class index of each frame. By default all frames have one class.
        weights: `(frames,)` frame weights. A frame of weight 0 is ignored, and replaced by a copy of another frame.

    Returns:
        An array of the same shape and dtype.
    """
    if labels is None:
        labels = np.zeros(len(frames), int)
    if weights is not None and not weights.all():
        is_weighted = weights > 0
        weighted_frames = remove_outliers(frames[is_weighted], labels[is_weighted])
        return weighted_frames[np.maximum(np.cumsum(is_weighted) - 1, 0)]

    ranges = FeatureRanges.fit(frames)
    is_outlier = _find_rare_outliers(frames, ranges)
    outlier_feature_indices = np.flatnonzero(is_outlier.any(0))
    class_sizes = np.bincount(labels)
    for feature_index in outlier_feature_indices:
        outlier_counts = np.bincount(labels[is_outlier[:, feature_index]], minlength=len(class_sizes))
        is_outlier[:, feature_index] &= (2 * outlier_counts < class_sizes)[labels]
    if is_outlier.any():
        warn_of_replaced_values(frames, is_outlier & is_outside(frames, ranges.valid))
        frames = _impute_values(frames, is_outlier, labels)

    extreme_values = _compute_extremes(frames) if len(outlier_feature_indices) else ranges.inliers
    is_constant = _is_within_rounding_error(extreme_values, frames.dtype)
    return np.where(is_constant, frames[0], frames) if is_constant.any() else frames


def remove_corrupt_values(vectors: Matrix, labels: Labels) -> Matrix:
    """Imputes only the values outside `FeatureRanges.valid`, each from a vector with the same label.

    Args:
        vectors: `(examples, dim)` finite training features.
        labels: `(examples,)` the class index of each vector.

    Returns:
        An array of the same shape and dtype.
    """
    is_corrupt = is_outside(vectors, FeatureRanges.fit(vectors, labels).valid)
    is_corrupt &= (np.bincount(labels) > 1)[labels, None]
    warn_of_replaced_values(vectors, is_corrupt)
    return _impute_values(vectors, is_corrupt, labels) if is_corrupt.any() else vectors


def warn_of_replaced_values(frames: Matrix, is_replaced: ValueMask) -> None:
    """Issues a `DataWarning` if any value is replaced."""
    if is_replaced.any():
        row, feature_index = np.argwhere(is_replaced)[0]
        warn(
            f"outliers in {is_replaced.any(1).sum():,} of {len(frames):,} training frames were treated as missing "
            f"values; the first is {frames[row, feature_index]:g} in feature {feature_index}",
            DataWarning,
        )


def _find_rare_outliers(frames: Matrix, ranges: FeatureRanges) -> ValueMask:
    """Flags the outliers of the features that have few, and values that alone make a feature non-constant."""
    is_outlier = is_outside(frames, ranges.inliers)
    if is_outlier.any():
        is_outlier &= is_outlier.sum(0) <= 2 * _compute_max_tail_size(len(frames))
    return is_outlier | _find_single_deviations(frames, ranges, is_outlier)


def _impute_values(frames: Matrix, is_missing: ValueMask, labels: Labels) -> Matrix:
    """Hot-deck imputation: copies missing values from the nearby frame of the same class that is most similar."""
    imputed_frames = frames.copy()
    class_sorted_rows = np.argsort(labels, kind="stable")
    sorted_position_by_row = np.argsort(class_sorted_rows)
    for row_index in np.flatnonzero(is_missing.any(1)):
        is_missing_feature = is_missing[row_index]
        sorted_position = sorted_position_by_row[row_index]
        donor_rows = class_sorted_rows[
            max(0, sorted_position - _DONOR_SEARCH_RADIUS) : sorted_position + _DONOR_SEARCH_RADIUS
        ]
        donor_rows = donor_rows[
            (labels[donor_rows] == labels[row_index]) & ~is_missing[donor_rows][:, is_missing_feature].any(1)
        ]
        if not len(donor_rows):
            continue
        differences = np.abs(
            frames[donor_rows][:, ~is_missing_feature] - frames[row_index, ~is_missing_feature], dtype=float
        )
        mean_differences = differences.mean(0)
        distances = (differences / np.where(mean_differences > 0, mean_differences, 1)).sum(1).round(6)
        best_donor_row = donor_rows[
            np.lexsort((np.abs(donor_rows - row_index), distances))[0]
        ]  # A tie goes to the nearest row.
        imputed_frames[row_index, is_missing_feature] = frames[best_donor_row, is_missing_feature]
    return imputed_frames


def _screen_for_outliers(frames: Matrix, extreme_values: Bounds) -> Bool[np.ndarray, " dim"]:
    """Flags the features that may have outliers. It tests a sample, so that the others need not be sorted."""
    if len(frames) < 4:
        return np.zeros(frames.shape[1], bool)
    sorted_sample = np.sort(frames[:: max(1, len(frames) // _SCREENING_ROW_COUNT)], axis=0)
    tail_size = min(2 * _compute_max_tail_size(len(sorted_sample)), (len(sorted_sample) - 1) // 2)
    central_range = sorted_sample[[tail_size, -1 - tail_size]].astype(float)
    has_distant_extreme = is_outside(extreme_values, _pad_bounds(central_range, _OUTLIER_GAP_RATIO)).any(0)
    has_repeated_extreme = (central_range == extreme_values).any(0)
    return (has_distant_extreme | has_repeated_extreme) & (extreme_values[0] < extreme_values[1])


def _find_inlier_range(sorted_values: Float[np.ndarray, " frames"]) -> tuple[float, float]:
    """Starts from the central values of one feature, and extends the range across every gap that is small enough."""
    value_count = len(sorted_values)
    middle_values = sorted_values[[(value_count - 1) // 2, value_count // 2]].astype(float)
    median = middle_values.mean()
    rounding_error = _estimate_rounding_error(middle_values[:, None], sorted_values.dtype)[0]
    median_start = np.searchsorted(sorted_values, median - rounding_error, "left")
    median_stop = np.searchsorted(sorted_values, median + rounding_error, "right")

    # The median of a sparse feature is its default value, so only the other values measure the spread.
    non_median_values = np.concatenate([sorted_values[:median_start], sorted_values[median_stop:]], dtype=float)
    if len(non_median_values) < 2:
        return float(sorted_values[0]), float(sorted_values[-1])
    lower_tail_size = _count_outlier_candidates(non_median_values, value_count)
    upper_tail_size = _count_outlier_candidates(non_median_values[::-1], value_count)
    central_values = non_median_values[lower_tail_size : len(non_median_values) - upper_tail_size]
    if not len(central_values):
        distances = np.abs(non_median_values - median)
        central_values = non_median_values[distances == distances.min()]
    lower_bound = min(central_values[0], float(sorted_values[min(median_start, value_count // 2)]))
    upper_bound = max(central_values[-1], float(sorted_values[median_stop - 1]))
    return _grow_range(non_median_values, lower_bound, upper_bound)


def _grow_range(
    sorted_values: Float[np.ndarray, " values"], lower_bound: float, upper_bound: float
) -> tuple[float, float]:
    """Repeatedly extends the range to the values within `_OUTLIER_GAP_RATIO` of its widths, until none is left."""
    relative_gap = _OUTLIER_GAP_RATIO * _compute_small_sample_factor(len(sorted_values))
    while True:
        max_gap = relative_gap * (upper_bound - lower_bound)
        lower_index = min(int(np.searchsorted(sorted_values, lower_bound - max_gap)), len(sorted_values) - 1)
        upper_index = max(int(np.searchsorted(sorted_values, upper_bound + max_gap, "right")) - 1, 0)
        next_range = min(lower_bound, sorted_values[lower_index]), max(upper_bound, sorted_values[upper_index])
        if next_range == (lower_bound, upper_bound):
            return lower_bound, upper_bound
        lower_bound, upper_bound = next_range


def _extend_to_distant_classes(
    feature_values: Float[np.ndarray, " frames"], labels: Labels, lower_bound: float, upper_bound: float
) -> tuple[float, float]:
    """Extends the range towards classes that lie outside it: to keep several apart, or to give one a margin."""
    outlier_counts = np.bincount(labels, (feature_values < lower_bound) | (feature_values > upper_bound))
    distant_classes = np.flatnonzero((outlier_counts > 1) & (2 * outlier_counts > np.bincount(labels)))
    class_medians = np.array([np.median(feature_values[labels == label]) for label in distant_classes], float)
    medians_below = set(class_medians[class_medians < lower_bound])
    medians_above = set(class_medians[class_medians > upper_bound])
    margin = _DISTANT_CLASS_MARGIN_RATIO * (upper_bound - lower_bound)
    min_lower_bound = -math.inf if len(medians_below) > 1 else lower_bound - margin
    max_upper_bound = math.inf if len(medians_above) > 1 else upper_bound + margin
    return max(min(medians_below, default=lower_bound), min_lower_bound), min(
        max(medians_above, default=upper_bound), max_upper_bound
    )


def _count_outlier_candidates(sorted_values: Float[np.ndarray, " values"], row_count: int) -> int:
    """Returns how many of the leading values may be outliers: the tail, or all copies of a sentinel."""
    extreme_count = int(np.count_nonzero(sorted_values == sorted_values[0]))
    is_sentinel = extreme_count <= min(_MAX_SENTINEL_FRACTION * row_count, (len(sorted_values) - 1) / 2)
    return max(_compute_max_tail_size(len(sorted_values)), extreme_count if is_sentinel else 0)


def _compute_max_tail_size(value_count: int) -> int:
    """Returns the maximum number of distinct outliers on each side."""
    return max(1, min(3, value_count // 10), int(_MAX_OUTLIER_FRACTION * value_count))


def _find_single_deviations(frames: Matrix, ranges: FeatureRanges, is_outlier: ValueMask) -> ValueMask:
    """Flags the values that alone make a feature non-constant, except those that may be rare indicators."""
    is_single_deviation = np.zeros(frames.shape, bool)
    if len(frames) < _SMALL_SAMPLE_SIZE / 3:
        return is_single_deviation
    # If all values but one are equal, then so are two of the first three, and their median is the common value.
    sorted_leading_frames = np.sort(frames[:3], axis=0).astype(float)
    medians = sorted_leading_frames[1]
    tolerances = _estimate_rounding_error(sorted_leading_frames[[1, 1]], frames.dtype)
    has_ties = np.diff(sorted_leading_frames, axis=0).min(0) <= tolerances
    candidate_feature_indices = np.flatnonzero(has_ties & ~ranges.is_constant)
    median_bounds = np.array([medians - tolerances, medians + tolerances])
    is_deviation = is_outside(frames[:, candidate_feature_indices], median_bounds[:, candidate_feature_indices])
    is_single_deviation[:, candidate_feature_indices] = is_deviation & (is_deviation.sum(0) == 1)

    deviating_row_indices = np.flatnonzero(is_single_deviation.any(1))
    is_removable = is_outlier[deviating_row_indices].any(1)
    if 0 < len(deviating_row_indices) <= _compute_max_tail_size(len(frames)):
        # In a one-hot frame the single value is the only one that differs from its feature's median.
        is_informative = (frames[deviating_row_indices] != np.median(frames, 0)) & ~ranges.is_constant
        is_removable |= (is_informative & ~is_single_deviation[deviating_row_indices]).any(1)
    is_single_deviation[deviating_row_indices] &= is_removable[:, None]
    return is_single_deviation


def _compute_extremes(frames: Matrix) -> Bounds:
    return np.array([frames.min(0), frames.max(0)], float)


def _is_within_rounding_error(bounds: Bounds, dtype: np.dtype) -> Bool[np.ndarray, " dim"]:
    return bounds[1] - bounds[0] <= _estimate_rounding_error(bounds, dtype)


def _estimate_rounding_error(bounds: Bounds, dtype: np.dtype) -> Float[np.ndarray, " dim"]:
    """Returns the spread that rounding can give a constant.

    A float64 non-integer that float32 represents exactly is assumed to have been computed in float32.
    """
    is_float32_fraction = (bounds.astype(np.float32) == bounds) & (bounds % 1 != 0)
    was_float32 = is_float32_fraction.any(0) | (dtype == np.float32)
    return np.where(was_float32, _RELATIVE_ERROR_FLOAT32, _RELATIVE_ERROR_FLOAT64) * np.abs(bounds).max(0)


def _compute_small_sample_factor(value_count: int) -> float:
    return max(1.0, _SMALL_SAMPLE_SIZE / value_count)


def _pad_bounds(bounds: Bounds, relative_margin: float) -> Bounds:
    margin = relative_margin * (bounds[1] - bounds[0])
    return np.array([bounds[0] - margin, bounds[1] + margin])
