"""Normalises images to one size, background 0 and contrast 1, and corrects each one's value range and polarity."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from dscrf_jax.errors import DataWarning, InputError, warn
from dscrf_jax.vision._inputs import ImageBatch, read_grey_images, resize_images

Images = Float[np.ndarray, "images height width"]
ImageMask = Bool[np.ndarray, " images"]
PerImageScalars = Float[np.ndarray, " images"]

_STANDARD_RANGES = np.array([(0, 1), (-1, 1), (0, 255), (0, 65535)], np.float32)
_RANGE_TOLERANCE = 0.05  # The fraction of a range by which noise or interpolation may exceed it.
_MAX_SPREAD_RATIO = 8.0
_PLAIN_SPREAD_RATIO = 2.0  # On a plain background a spread can be corrected, so the limits are narrower.
_MAX_BACKGROUND_OFFSET = 0.4


@dataclasses.dataclass(frozen=True)
class Canvas:
    """The size and the grey values of the training images. Its fields are plain JSON values.

    An image's spread is its maximum less its minimum, in units of the contrast.

    Attributes:
        contrast: The grey value furthest from the background, less the background. It is negative for dark on light.
        spread: The median spread.
        has_plain_background: Whether nearly all images have that background, so that an inverted one is recognisable.
        spread_limits: The lowest and the highest spread that need no correction. None in a model that predates it.
    """

    height: int
    width: int
    background: float
    contrast: float
    spread: float
    has_plain_background: bool
    spread_limits: list[float] | None = None

    def __call__(self, X: ImageBatch) -> Images:
        """Normalises new images, each independently of the others."""
        images = resize_images(read_grey_images(X), self.height, self.width)
        self.correct_images(images)
        images = self.normalize(images)
        # Without spread_limits, one faint image cannot be told from a blank one that training also had.
        if self.spread_limits is None and len(images):
            median_spread = np.median(_measure_spreads(images))
            if 0 < median_spread < self.spread / _MAX_SPREAD_RATIO:
                raise InputError(self._describe_spread(median_spread))
        return images

    def normalize(self, grey_values: np.ndarray) -> np.ndarray:
        return (grey_values - self.background) / self.contrast

    def correct_images(self, images: Images) -> None:
        """Applies every correction in place, and warns once for each kind."""
        if not len(images):
            return
        _warn_corrected(self.convert_ranges(images), "had another value range and were converted")
        if self.has_plain_background:
            _warn_corrected(self.correct_polarity(images), "were inverted and were corrected")
        _warn_corrected(self._correct_levels(images), "had another background or contrast and were rescaled")

    def convert_ranges(self, images: Images) -> ImageMask:
        """Converts in place the images that have another standard range, such as 0 to 1 for 0 to 255."""
        range_indices = _find_standard_ranges(images.min((1, 2)), images.max((1, 2)))
        range_minima, range_maxima = _STANDARD_RANGES[range_indices].T
        target_min, target_max = self._infer_value_range()
        scale_factors = (target_max - target_min) / (range_maxima - range_minima)
        spread_ratios = _measure_spreads(images) / abs(self.contrast) / (self.spread or 1.0)
        log_errors = np.abs(np.log(np.maximum(spread_ratios, 1e-30)))
        converted_log_errors = np.abs(np.log(np.maximum(spread_ratios * scale_factors, 1e-30)))
        is_mismatched = log_errors > np.log(_MAX_SPREAD_RATIO)
        if self.has_plain_background:
            is_mismatched |= self._has_other_background(images)
        if self.has_plain_background and [target_min, target_max] in _STANDARD_RANGES.tolist():
            # Dark on light has the same background in 0 to 1 and in -1 to 1, and only twice the spread.
            is_mismatched |= log_errors - converted_log_errors > np.log(1.4)
        is_converted = is_mismatched & (converted_log_errors < log_errors) & (range_indices >= 0)
        for index in np.flatnonzero(is_converted):
            images[index] = (images[index] - range_minima[index]) * scale_factors[index] + target_min
        return is_converted

    def correct_polarity(self, images: Images) -> ImageMask:
        """Inverts in place the images whose border is nearer to their own foreground value than to their background."""
        is_inverted = self._has_other_background(images) & (_detect_polarities(images) == -np.sign(self.contrast))
        # A negative is made about the ends of the value range, or about the extremes of the data.
        inversion_pivots = np.array([sum(self._infer_value_range()), 2 * self.background + self.contrast], np.float32)
        background_errors = inversion_pivots - _measure_border_medians(images[is_inverted])[:, None] - self.background
        images[is_inverted] = inversion_pivots[np.abs(background_errors).argmin(1), None, None] - images[is_inverted]
        return is_inverted

    def _correct_levels(self, images: Images) -> ImageMask:
        """Gives the model's background and median spread, in place, to the images that still differ from them."""
        spreads = _measure_spreads(images) / abs(self.contrast)
        min_spread, max_spread = self.spread_limits or (0.0, _MAX_SPREAD_RATIO)
        is_mismatched = (spreads > 0) & ((spreads < min_spread) | (spreads > max_spread))
        if not self.has_plain_background:
            if is_mismatched.any():
                index = int(is_mismatched.argmax())
                raise InputError(self._describe_spread(spreads[index]), sequence_index=index, unit="image")
            return is_mismatched
        polarities = _detect_polarities(images)
        is_mismatched |= self._has_other_background(images) & (polarities == np.sign(self.contrast))
        for index in np.flatnonzero(is_mismatched).tolist():
            image = images[index] - _measure_border_medians(images[index, None])
            polarity_sign = polarities[index] * np.sign(self.contrast) or 1.0
            images[index] = image * polarity_sign * (self.spread or 1.0) / spreads[index] + self.background
        return is_mismatched

    def _has_other_background(self, images: Images) -> ImageMask:
        return np.abs(self.normalize(_measure_border_medians(images))) > _MAX_BACKGROUND_OFFSET

    def _infer_value_range(self) -> tuple[float, float]:
        """Returns the training images' standard range if they use over a quarter of it, or else their extremes."""
        min_value, max_value = sorted([self.background, self.background + self.contrast])
        [range_index] = _find_standard_ranges(np.array([min_value]), np.array([max_value]))
        standard_min, standard_max = _STANDARD_RANGES[range_index].tolist()
        if range_index >= 0 and max_value - min_value > (standard_max - standard_min) / 4:
            return standard_min, standard_max
        return min_value, max_value

    def _describe_spread(self, spread: float) -> str:
        return (
            f"the grey values span {spread * abs(self.contrast):g}, and those of a typical training image span "
            f"{self.spread * abs(self.contrast):g}: rescale them"
        )


def fit_canvas(
    images: Sequence[np.ndarray], labels: Int[np.ndarray, " images"], max_side: int
) -> tuple[Canvas, Images]:
    """Returns the canvas for these images, whose longer side is at most `max_side`, and the normalised images.

    The images are first corrected to the value range and the polarity that most of them have.
    """
    median_shape = np.median([image.shape for image in images], 0)
    height, width = np.maximum(1, np.round(median_shape * min(1, max_side / median_shape.max()))).astype(int).tolist()
    resized_images = resize_images(images, height, width)
    _estimate_majority_canvas(resized_images, labels).correct_images(resized_images)
    canvas = _estimate_canvas(resized_images)
    return canvas, canvas.normalize(resized_images)


def _estimate_canvas(images: Images) -> Canvas:
    border_medians = _measure_border_medians(images)
    background = float(np.median(border_medians))
    contrast = max(float(images.max()) - background, float(images.min()) - background, key=abs) or 1.0
    has_plain_background = bool(np.mean(np.abs((border_medians - background) / contrast) < 0.25) > 0.9)
    spreads = _measure_spreads(images) / abs(contrast)
    spread_limit_ratio = _PLAIN_SPREAD_RATIO if has_plain_background else _MAX_SPREAD_RATIO
    spread_limits = [float(np.quantile(spreads, 0.01)) / spread_limit_ratio, float(spreads.max()) * spread_limit_ratio]
    height, width = images.shape[1:]
    return Canvas(height, width, background, contrast, float(np.median(spreads)), has_plain_background, spread_limits)


def _estimate_majority_canvas(images: Images, labels: Int[np.ndarray, " images"]) -> Canvas:
    """Returns the canvas of the images with the most frequent value range and polarity.

    A difference that the labels explain, such as a class of blank images, is a feature and is not corrected.
    """
    spreads = _measure_spreads(images)
    range_indices = 1 + _find_standard_ranges(images.min((1, 2)), images.max((1, 2)))
    range_counts = np.bincount(range_indices, weights=spreads > 0)
    is_in_range = (range_indices == range_counts.argmax()) | (not range_counts.any())
    min_foreground_spread = np.quantile(spreads[is_in_range], 0.9) / _MAX_SPREAD_RATIO
    is_faint = (is_in_range | (spreads == 0)) & (spreads < min_foreground_spread)
    is_majority = is_in_range & ~is_faint

    polarities = _detect_polarities(images) * ~is_faint  # The noise of a blank image has no polarity.
    is_minority_polarity = polarities == -(np.sign(polarities.sum()) or 1)
    has_polarity = bool(np.count_nonzero(polarities) > 0.9 * np.count_nonzero(~is_faint & (spreads > 0)))
    if has_polarity and _is_explained_by_labels(is_minority_polarity, labels):
        has_polarity = False
        _warn_corrected(
            is_minority_polarity, "are inverted and have labels of their own, so polarity is learned as a feature"
        )
    if has_polarity and (is_majority & ~is_minority_polarity).any():
        is_majority &= ~is_minority_polarity

    canvas = _estimate_canvas(images[is_majority])
    has_plain_background = canvas.has_plain_background and has_polarity
    corrects_faint = has_plain_background and is_faint.any() and not _is_explained_by_labels(is_faint, labels)
    min_spread = canvas.spread / _MAX_SPREAD_RATIO if corrects_faint else 0.0
    return dataclasses.replace(
        canvas, has_plain_background=has_plain_background, spread_limits=[min_spread, _MAX_SPREAD_RATIO]
    )


def _is_explained_by_labels(is_selected: ImageMask, labels: Int[np.ndarray, " images"]) -> bool:
    """Returns whether over 90% of the selected images have labels of which over 90% are selected."""
    selected_fractions = np.bincount(labels, is_selected) / np.maximum(np.bincount(labels), 1)
    return bool(is_selected.any() and np.mean(selected_fractions[labels[is_selected]] > 0.9) > 0.9)


def _find_standard_ranges(minima: PerImageScalars, maxima: PerImageScalars) -> Int[np.ndarray, " images"]:
    """Returns the index of the first of `_STANDARD_RANGES` that holds each pair of extremes, or -1."""
    range_minima, range_maxima = _STANDARD_RANGES.T
    upper_margins = _RANGE_TOLERANCE * (range_maxima - range_minima)
    lower_margins = np.minimum(upper_margins, _RANGE_TOLERANCE * np.abs(maxima[:, None] - minima[:, None]))
    is_in_range = (minima[:, None] >= range_minima - lower_margins) & (maxima[:, None] <= range_maxima + upper_margins)
    return np.where(is_in_range.any(1), is_in_range.argmax(1), -1)


def _detect_polarities(images: Images) -> Int[np.ndarray, " images"]:
    """Returns 1 for light on dark, -1 for dark on light, and 0 if the border and the corners do not agree."""
    midpoints = (images.min((1, 2)) + images.max((1, 2))) / 2
    border_signs = np.sign(midpoints - _measure_border_medians(images))
    corner_signs = np.sign(midpoints - images[:, [0, 0, -1, -1], [0, -1, 0, -1]].mean(1))
    has_clear_polarity = np.abs(midpoints - _measure_border_medians(images)) > 0.1 * _measure_spreads(images)
    return np.where(has_clear_polarity & (border_signs == corner_signs), border_signs, 0).astype(int)


def _measure_spreads(images: Images) -> PerImageScalars:
    return np.ptp(images, axis=(1, 2))


def _measure_border_medians(images: Images) -> PerImageScalars:
    """Returns the median of each image's border pixels."""
    return np.median(np.concatenate([images[:, 0], images[:, -1], images[:, :, 0], images[:, :, -1]], 1), 1)


def _warn_corrected(is_corrected: ImageMask, message_predicate: str) -> None:
    if is_corrected.any():
        count_text = f"{is_corrected.sum():,} of {len(is_corrected):,} images"
        warn(f"{count_text} {message_predicate}; the first is image {is_corrected.argmax()}", DataWarning)
