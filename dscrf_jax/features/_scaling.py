"""Scaling of numeric features: clipping, spline expansion, standardization and polynomial expansion."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from dscrf_jax import limits
from dscrf_jax._array_types import Float, Int
from dscrf_jax.features._basis_functions import monomials, polynomial, spline_weights
from dscrf_jax.features._frames import MAX_ABSOLUTE_VALUE, Frames
from dscrf_jax.features._outliers import FeatureRanges, Labels, Matrix, is_outside, warn_of_replaced_values
from dscrf_jax.features._vocabulary import occurrences
from dscrf_jax.serialization import saved_as
from dscrf_jax.validation import check_argument

BoundLists = list[list[float]]  # The lower bound of each feature, and the upper bound of each feature.

_SPLINE_TAIL_QUANTILE = 0.001
_MAX_SPLINE_ROUNDING_ERROR = 1e-5
_SAMPLE_FRAME_COUNT = 50_000  # Statistics come from a strided sample of one to two times this size.
_FRAMES_PER_BLOCK = 4096
_MAX_SCALED_RANGE = 8
_WIDEST_CLIP_BOUNDS = ((-MAX_ABSOLUTE_VALUE,), (MAX_ABSOLUTE_VALUE,))
_MIN_NUMERIC_TOKEN_FRACTION = 0.9  # A rarer attribute is sparse: its absence means 0, which scaling would shift.


@saved_as("Scaling")
@dataclasses.dataclass(frozen=True)
class Scaling:
    """A fitted transform of dense features. `fit_scaling` creates one, and calling it applies these steps in order:

    1. Clip each feature to `clip_bounds`.
    2. Map each feature in `expanded` linearly from `bounds` to `u` in [1, 2], and replace it by the `knots` features
       `a_l(u) * u`, where `a_l` is from `spline_weights`. These come after the other features.
    3. Subtract `mean`, and divide by `scale`.
    4. Expand the result with `polynomial`.

    The fields are JSON values. A field of bounds is a pair of lists, with one value per feature in each.

    Attributes:
        mean: The mean of each feature after step 2.
        scale: The divisor of each feature after step 2.
        knots: The number of spline knots, or 0.
        expanded: The indices of the features that are expanded into splines.
        bounds: For each feature in `expanded`, the values that map to `u = 1` and to `u = 2`.
        degree: The degree of the polynomial.
        cross_terms: Whether the polynomial has products of different features.
        clip_bounds: The lower and upper bounds of step 1. If it is empty, nothing is clipped.
        valid_bounds: The lower and upper bounds outside which a training value is corrupt. It may be empty.
        fill_values: The replacement for a corrupt training value of each feature.
    """

    mean: list[float]
    scale: list[float]
    knots: int = 0
    expanded: list[int] = dataclasses.field(default_factory=list)
    bounds: BoundLists = dataclasses.field(default_factory=list)
    degree: int = 1
    cross_terms: bool = True
    clip_bounds: BoundLists = dataclasses.field(default_factory=list)
    valid_bounds: BoundLists = dataclasses.field(default_factory=list)
    fill_values: list[float] = dataclasses.field(default_factory=list)

    def __call__(self, frames: Matrix) -> Float[np.ndarray, "frames scaled_dim"]:
        """Applies the transform.

        Args:
            frames: `(frames, dim)` floating-point features.

        Returns:
            `(frames, scaled_dim)` features of the same dtype.
        """
        first_block = self._transform_block(frames[:_FRAMES_PER_BLOCK])
        if len(frames) <= _FRAMES_PER_BLOCK:
            return first_block
        # Blocks bound the temporary arrays, which for splines are several times the size of the result.
        scaled_frames = np.empty((len(frames), first_block.shape[1]), first_block.dtype)
        scaled_frames[:_FRAMES_PER_BLOCK] = first_block
        for start in range(_FRAMES_PER_BLOCK, len(frames), _FRAMES_PER_BLOCK):
            block = slice(start, start + _FRAMES_PER_BLOCK)
            scaled_frames[block] = self._transform_block(frames[block])
        return scaled_frames

    def _transform_block(self, frames: Matrix) -> Float[np.ndarray, "frames scaled_dim"]:
        if self.clip_bounds:
            frames = np.clip(frames, *np.asarray(self.clip_bounds, frames.dtype))
        frames = self._expand_splines(frames)
        frames = (frames - np.asarray(self.mean, frames.dtype)) / np.asarray(self.scale, frames.dtype)
        return polynomial(frames, self.degree, self.cross_terms)

    def fill_corrupt_values(self, frames: Matrix) -> Matrix:
        """Imputes corrupt training values.

        In prediction such a value is only clipped, since it may be a more extreme case of an event seen in training.

        Args:
            frames: `(frames, dim)` unscaled training features.

        Returns:
            The features with each value outside `valid_bounds` replaced by its feature's entry in `fill_values`.
        """
        if not self.valid_bounds:
            return frames
        is_invalid = is_outside(frames, np.asarray(self.valid_bounds))
        return np.where(is_invalid, np.asarray(self.fill_values, frames.dtype), frames)

    def extend_bounds(self, frames: Matrix) -> Self:
        """Widens the bounds to cover more training data, for a warm start.

        Args:
            frames: `(frames, dim)` unscaled training features.

        Returns:
            A copy whose `clip_bounds` and `valid_bounds` also cover the inliers of `frames`.
        """
        if not self.valid_bounds and self.expanded:
            return self
        scaling = self if self.valid_bounds else self._infer_bounds()
        ranges = FeatureRanges.fit(frames)
        clip_bounds = _merge_bounds(scaling.clip_bounds, ranges.clip.tolist())
        valid_bounds = _merge_bounds(scaling.valid_bounds, ranges.valid.tolist(), clip_bounds)
        return dataclasses.replace(scaling, clip_bounds=clip_bounds, valid_bounds=valid_bounds)

    def _infer_bounds(self) -> Self:
        """Derives bounds from `mean` and `scale`, for a converted model or one that was saved without bounds."""
        inlier_bounds = self.mean + np.outer([-0.5, 0.5], self.scale) * _MAX_SCALED_RANGE
        ranges = FeatureRanges.from_known_range(inlier_bounds)
        return dataclasses.replace(
            self, clip_bounds=ranges.clip.tolist(), valid_bounds=ranges.valid.tolist(), fill_values=self.mean
        )

    def _expand_splines(self, frames: Matrix) -> Float[np.ndarray, "frames expanded_dim"]:
        if not self.expanded:
            return frames
        start_values, end_values = np.asarray(self.bounds, frames.dtype)
        spline_positions = 1 + np.clip((frames[:, self.expanded] - start_values) / (end_values - start_values), 0, 1)
        spline_features = spline_weights(spline_positions, self.knots) * spline_positions[..., None]
        spline_features = spline_features.reshape(len(frames), len(self.expanded) * self.knots)
        return np.concatenate([np.delete(frames, self.expanded, 1), spline_features], 1)


def fit_scaling(
    frames: Matrix, knots: int = 0, degree: int = 1, cross_terms: bool = True, labels: Labels | None = None
) -> Scaling:
    """Fits a scaling that gives each feature mean 0 and variance 1.

    Outliers are clipped, corrupt values are excluded from the statistics with a `DataWarning`, and a constant feature
    maps to 0. A nearly constant feature gets a smaller variance, so that its scaled range is at most 8.

    Args:
        frames: `(frames, dim)` finite training features.
        knots: If not 0, each feature with more than two values is first expanded into this many spline features.
        degree: The degree of the polynomial expansion of the standardized features.
        cross_terms: Whether the polynomial has products of different features.
        labels: `(frames,)` the class index of each frame. With it, outliers that separate rare classes are not clipped.

    Returns:
        The fitted scaling.

    Raises:
        InputError: `knots` or `degree` is invalid, or the polynomial features would not fit in memory.

    Examples:
        >>> frames = np.array([[1.0], [3.0]])
        >>> fit_scaling(frames)(frames).tolist()
        [[-1.0], [1.0]]
    """
    check_argument(knots >= 0 and knots != 1, "knots", "0 (no splines) or at least 2", knots)
    frames = frames.astype(np.result_type(np.float32, frames), copy=False)
    ranges = FeatureRanges.fit(frames, labels)
    is_corrupt = is_outside(frames, ranges.valid)
    warn_of_replaced_values(frames, is_corrupt)

    stride = max(1, len(frames) // _SAMPLE_FRAME_COUNT)
    sample_frames = np.clip(frames[::stride], *ranges.clip, dtype=float)
    is_corrupt = is_corrupt[::stride]
    fill_values = np.where(ranges.is_constant, ranges.clip[0], sample_frames.mean(0, where=~is_corrupt))
    scaling = Scaling(
        mean=[],
        scale=[],
        degree=degree,
        cross_terms=cross_terms,
        clip_bounds=ranges.clip.tolist(),
        valid_bounds=ranges.valid.tolist(),
        fill_values=fill_values.tolist(),
    )
    if knots:
        scaling = _fit_splines(scaling, np.where(is_corrupt, np.nan, sample_frames), knots)
    sample_frames = scaling._expand_splines(np.where(is_corrupt, fill_values, sample_frames))

    term_count = sum(map(len, monomials(sample_frames.shape[1], degree, cross_terms)))
    if degree > 1:
        limits.check_memory(4 * frames.itemsize * len(frames) * term_count, "this polynomial", "lower the degree")

    mean, scale = _compute_mean_and_scale(sample_frames, _estimate_widths(sample_frames, ranges, scaling.expanded))
    return dataclasses.replace(scaling, mean=mean, scale=scale)


def fit_vector_scaling(
    vectors: Matrix, labels: Labels, weights: Float[np.ndarray, " frames"], earlier: Scaling | None = None
) -> Scaling:
    """Fits a scaling for independent, weighted vectors. Only features that are constant or have outliers are clipped.

    An extreme value affects only its own vector here, so the model may extrapolate.

    Args:
        vectors: `(examples, dim)` finite training features.
        labels: `(examples,)` the class index of each vector.
        weights: `(examples,)` the weight of each vector.
        earlier: For a warm start, the scaling whose mean and scale are kept, and whose bounds are extended.

    Returns:
        The fitted scaling.
    """
    ranges = FeatureRanges.fit(vectors, labels)
    has_outliers = np.array([vectors.min(0) < ranges.inliers[0], vectors.max(0) > ranges.inliers[1]])
    clip_bounds = np.where(has_outliers | ranges.is_constant, ranges.clip, _WIDEST_CLIP_BOUNDS)
    if earlier is not None:
        merged_bounds = _merge_bounds(earlier.clip_bounds, clip_bounds.tolist()) if earlier.clip_bounds else []
        return dataclasses.replace(earlier, clip_bounds=merged_bounds)
    clipped_vectors = np.clip(vectors, *clip_bounds, dtype=float)
    mean, scale = _compute_mean_and_scale(clipped_vectors, np.ptp(clipped_vectors, axis=0), weights)
    return Scaling(mean, scale, clip_bounds=clip_bounds.tolist())


def compute_constant_bounds(vectors: Matrix) -> BoundLists:
    """Computes clip bounds that fix each exactly constant feature at its value, and leave the others unbounded.

    Args:
        vectors: `(examples, dim)` training features.

    Returns:
        A value for `Scaling.clip_bounds`.
    """
    return np.where(np.ptp(vectors, axis=0) == 0, vectors[0], _WIDEST_CLIP_BOUNDS).tolist()


def compute_moments(
    frames: Matrix, weights: Float[np.ndarray, " frames"] | None = None
) -> tuple[Float[np.ndarray, " dim"], Float[np.ndarray, " dim"]]:
    """Computes the mean and the standard deviation of each feature.

    Args:
        frames: `(frames, dim)` features.
        weights: `(frames,)` the weight of each frame. By default all are equal.

    Returns:
        The `(dim,)` means and the `(dim,)` standard deviations, in float64. For a constant feature they are exact.
    """
    deviations = np.subtract(frames, frames[0], dtype=float)
    mean_deviation = np.average(deviations, 0, weights)
    deviations -= mean_deviation
    variances = np.average(np.square(deviations, out=deviations), 0, weights)
    return frames[0] + mean_deviation, np.sqrt(variances)


def _fit_splines(scaling: Scaling, sample_frames: Matrix, knots: int) -> Scaling:
    """Selects the features to expand and their bounds. Corrupt values in `sample_frames` are NaN."""
    lower_quantiles, upper_quantiles = np.nanquantile(
        sample_frames, [_SPLINE_TAIL_QUANTILE, 1 - _SPLINE_TAIL_QUANTILE], axis=0
    )
    has_inner_values = (
        (sample_frames > np.nanmin(sample_frames, 0)) & (sample_frames < np.nanmax(sample_frames, 0))
    ).any(0)
    expanded_indices = np.flatnonzero(has_inner_values & (upper_quantiles > lower_quantiles))
    # `a_l(u) * u` is not symmetric in `u`. To be invariant to a feature's sign, `u` is 1 at the bound nearer the mean.
    is_ascending = np.asarray(scaling.fill_values) <= (lower_quantiles + upper_quantiles) / 2
    spline_bounds = np.where(is_ascending, [lower_quantiles, upper_quantiles], [upper_quantiles, lower_quantiles])
    return dataclasses.replace(
        scaling, knots=knots, expanded=expanded_indices.tolist(), bounds=spline_bounds[:, expanded_indices].tolist()
    )


def _estimate_widths(
    sample_frames: Matrix, ranges: FeatureRanges, expanded_indices: list[int]
) -> Float[np.ndarray, " dim"]:
    """Returns the range of each feature of a sample whose features `expanded_indices` have been replaced by splines."""
    inlier_widths = np.delete(np.where(ranges.is_constant, 0, np.ptp(ranges.inliers, axis=0)), expanded_indices)
    unexpanded_widths, spline_widths = np.split(np.ptp(sample_frames, axis=0), [len(inlier_widths)])
    # The sample can miss every non-zero value of a sparse feature, so the range of all frames is a lower bound.
    unexpanded_widths = np.maximum(unexpanded_widths, inlier_widths)
    # If every value lies on another knot, a spline feature is only rounding noise. This width gives it the scale 1.
    spline_widths = np.where(spline_widths <= _MAX_SPLINE_ROUNDING_ERROR, _MAX_SCALED_RANGE, spline_widths)
    return np.concatenate([unexpanded_widths, spline_widths])


def _compute_mean_and_scale(
    sample_frames: Matrix, range_widths: Float[np.ndarray, " dim"], weights: Float[np.ndarray, " frames"] | None = None
) -> tuple[list[float], list[float]]:
    mean, standard_deviation = compute_moments(sample_frames, weights)
    # Without a floor, the rare other values of a nearly constant feature would become very large.
    scale = np.maximum(standard_deviation, range_widths / _MAX_SCALED_RANGE)
    return mean.tolist(), np.where(scale > 0, scale, 1).tolist()


def _merge_bounds(*bounds: BoundLists) -> BoundLists:
    """Returns the smallest bounds that contain all of the arguments."""
    return [np.min(bounds, (0, 1)).tolist(), np.max(bounds, (0, 1)).tolist()]


# The rest scales the numeric values of feature dicts, such as the rows of `DataFrame.to_dict("records")`.


class _NumericTable(NamedTuple):
    """The values of some sparse attributes as a dense table, and the coordinates of each value.

    Attributes:
        values: One column per attribute, with NaN where a frame lacks it.
        row_indices: The frame of each value.
        slot_indices: Its column in `Frames.values`.
        column_indices: Its column in `values`.
    """

    values: Float[np.ndarray, "frames attributes"]
    row_indices: Int[np.ndarray, " entries"]
    slot_indices: Int[np.ndarray, " entries"]
    column_indices: Int[np.ndarray, " entries"]


def fit_numeric_scaling(
    frames: Frames, attributes: Sequence[str], labels: Labels | None
) -> tuple[list[str], Scaling | None]:
    """Finds the attributes that nearly every token has, with values other than 0 and 1, and fits their scaling.

    Args:
        frames: Training frames, whose ids index `attributes`.
        attributes: The attribute names.
        labels: The class index of each frame, as for `fit_scaling`.

    Returns:
        The names of those attributes, and a scaling with one feature for each, or None if there are none.
    """
    if frames.ids is None or frames.values is None:
        return [], None
    is_frequent = occurrences(frames.ids, len(attributes)) >= _MIN_NUMERIC_TOKEN_FRACTION * len(frames.ids)
    is_non_binary = (frames.values != 0) & (frames.values != 1)
    is_numeric = occurrences(frames.ids[is_non_binary], len(attributes)) > 0
    numeric_ids = np.flatnonzero(is_frequent & is_numeric)
    if not len(numeric_ids):
        return [], None
    numeric_values = _gather_numeric_table(frames.ids, frames.values, numeric_ids).values
    numeric_values = np.where(np.isnan(numeric_values), np.nanmedian(numeric_values, 0), numeric_values)
    return [attributes[index] for index in numeric_ids.tolist()], fit_scaling(numeric_values, labels=labels)


def scale_numeric_values(
    frames: Frames, numeric_ids: Int[np.ndarray, " attributes"], scaling: Scaling, is_training: bool
) -> Frames:
    """Scales the values of the attributes `numeric_ids`. In training, corrupt values are imputed first."""
    if frames.ids is None:
        return frames
    slot_values = np.ones(frames.ids.shape) if frames.values is None else frames.values.copy()
    numeric_table = _gather_numeric_table(frames.ids, slot_values, numeric_ids)
    scaled_values = scaling(scaling.fill_corrupt_values(numeric_table.values) if is_training else numeric_table.values)
    slot_values[numeric_table.row_indices, numeric_table.slot_indices] = scaled_values[
        numeric_table.row_indices, numeric_table.column_indices
    ]
    return dataclasses.replace(frames, values=slot_values)


def _gather_numeric_table(
    ids: Int[np.ndarray, "frames slots"],
    slot_values: Float[np.ndarray, "frames slots"],
    numeric_ids: Int[np.ndarray, " attributes"],
) -> _NumericTable:
    id_order = np.argsort(numeric_ids)
    sorted_ids = numeric_ids[id_order]
    sorted_positions = np.searchsorted(sorted_ids, ids).clip(max=len(id_order) - 1)
    row_indices, slot_indices = np.nonzero((sorted_ids[sorted_positions] == ids) & (ids >= 0))
    column_indices = id_order[sorted_positions[row_indices, slot_indices]]
    table_values = np.full((len(ids), len(numeric_ids)), np.nan)
    table_values[row_indices, column_indices] = slot_values[row_indices, slot_indices]
    return _NumericTable(table_values, row_indices, slot_indices, column_indices)
