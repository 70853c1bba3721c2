"""The image distortion model in log-linear form. Each source pixel `t` chooses its displacement `d` independently:

    score(unit) = bias[unit] + sum_t max_d (moves[table[t, d], unit] + weights[t + d, unit] . features[t])

With a window, `features[t]` describes a patch around `t`, and the sources may be a subset of the pixels.
A unit is one mixture component of a class, and a class's score is the `logsumexp` of its units' scores.
"""

import dataclasses
import functools
import typing
from collections.abc import Iterable
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from dscrf_jax import batching
from dscrf_jax._pytree import PyTreeNode
from dscrf_jax.validation import check_choice
from dscrf_jax.vision._canvas import Images
from dscrf_jax.vision._distance import list_displacements
from dscrf_jax.vision._features import (
    FEATURE_COUNTS,
    FeatureKind,
    blur_images,
    move_batch_last,
    pad_images,
    pixel_features,
)

Tying = Literal["none", "distance", "moved"]

BATCH_SIZE = 128

_MAX_UNROLLED_FEATURES = 8
_EXEMPLAR_CANDIDATES_PER_CLASS = 256
_IMAGES_PER_EXEMPLAR = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistortionSpec:
    """The static structure of a log-linear distortion model.

    Args:
        height: The image height in pixels.
        width: The image width in pixels.
        classes: The number of classes.
        components: The number of latent mixture components per class.
        features: The kind of `pixel_features`.
        warp: The largest displacement along each axis, in pixels.
        tying: How displacement scores are shared. A unit has one for each displacement of each source (`"none"`), one
            for each pair of absolute vertical and horizontal distances (`"distance"`), or one for staying and one for
            moving (`"moved"`).
        window: If above 1, a source is described by blurred features on a `window x window` grid with a spacing of 2.
        stride: The spacing of the sources, which are the pixels that are aligned.

    Raises:
        InputError: `features` or `tying` is not one of its choices.
    """

    height: int
    width: int
    classes: int
    components: int = 1
    features: FeatureKind = "rectified"
    warp: int = 2
    tying: Tying = "none"
    window: int = 1
    stride: int = 1

    def __post_init__(self) -> None:
        check_choice("features", self.features, FEATURE_COUNTS)
        check_choice("tying", self.tying, typing.get_args(Tying))

    @property
    def pixels(self) -> int:
        """The number of pixels in an image."""
        return self.height * self.width

    @property
    def units(self) -> int:
        """The number of mixture components of all classes."""
        return self.classes * self.components

    @property
    def depth(self) -> int:
        """The number of features of a source."""
        return FEATURE_COUNTS[self.features] * self.window**2

    @property
    def sources(self) -> Int[np.ndarray, "rows columns 2"]:
        """The `(row, column)` of each source, on a grid that is centred on the image."""
        axis_coordinates = (
            np.arange((size - 1) % self.stride // 2, size, self.stride) for size in (self.height, self.width)
        )
        return np.stack(np.meshgrid(*axis_coordinates, indexing="ij"), -1)

    @property
    def targets(self) -> Int[np.ndarray, "sources displacements"]:
        """The flat index of the pixel that each displacement leads to, clipped to the image."""
        coordinates = self.sources.reshape(-1, 1, 2) + list_displacements(self.warp)
        return np.ravel_multi_index(tuple(np.moveaxis(coordinates, -1, 0)), (self.height, self.width), "clip")

    @property
    def table(self) -> Int[np.ndarray, "sources displacements"]:
        """The row of `DistortionParams.moves` for each displacement of each source."""
        row_distances, column_distances = np.abs(list_displacements(self.warp)).T
        source_count = self.sources[..., 0].size
        if self.tying == "none":
            return np.arange(source_count * len(row_distances)).reshape(source_count, -1)
        if self.tying == "distance":
            return np.tile(row_distances * (self.warp + 1) + column_distances, (source_count, 1))
        return np.tile(np.minimum(row_distances + column_distances, 1), (source_count, 1))


class DistortionParams(PyTreeNode):
    """The parameters of a log-linear distortion model. Unit `class * components + component` belongs to `class`.

    Attributes:
        bias: The bias of each unit.
        weights: The feature weights of each target pixel and unit.
        moves: The displacement scores, indexed by `DistortionSpec.table`.
    """

    bias: Float[Array, " units"]
    weights: Float[Array, "pixels units features"]
    moves: Float[Array, "rows units"]


@functools.partial(jax.jit, static_argnums=0)
def scores(
    spec: DistortionSpec, params: DistortionParams, images: Float[Array, "batch height width"]
) -> Float[Array, "batch classes"]:
    """Computes the class scores of a log-linear distortion model.

    A unit scores `bias + sum_t max_d (moves[table[t, d]] + weights[t + d] . features[t])` over sources `t` and
    displacements `d`. A class scores the `logsumexp` of its units.

    Args:
        spec: The model's structure.
        params: Its parameters.
        images: Images whose background is 0 and whose contrast is 1.

    Returns:
        Each class's log posterior, up to a constant per image.
    """
    return pool_unit_scores(spec, _score_units(spec, params, images))


def extract_source_features(
    spec: DistortionSpec, images: Float[Array, "batch height width"]
) -> Float[Array, "sources features batch"]:
    feature_maps = pixel_features(move_batch_last(images), spec.features)
    if spec.window > 1:
        feature_maps = blur_images(lax.optimization_barrier(pad_images(feature_maps, spec.window)))
    window_offsets = 2 * np.indices((spec.window, spec.window)).reshape(2, -1)
    rows, columns = spec.sources.reshape(-1, 2).T[..., None] + window_offsets[:, None]
    patches = lax.optimization_barrier(feature_maps)[rows, columns]
    return lax.optimization_barrier(patches.reshape(-1, spec.depth, len(images)))


def pool_unit_scores(spec: DistortionSpec, unit_scores: Float[Array, "batch units"]) -> Float[Array, "batch classes"]:
    return jax.nn.logsumexp(unit_scores.reshape(len(unit_scores), spec.classes, spec.components), -1)


def find_best_displacements(
    spec: DistortionSpec, params: DistortionParams, features: Float[Array, "sources features batch"]
) -> tuple[Float[Array, "sources units batch"], Int[Array, "sources units batch"]]:
    """Returns each source's best score, and the index of the displacement that gives it."""
    if spec.depth <= _MAX_UNROLLED_FEATURES:  # One fused kernel, which keeps every candidate in a register.
        weights, move_scores = lax.optimization_barrier((params.weights[spec.targets], params.moves[spec.table]))

        def score_displacement(displacement_index: int) -> Array:
            feature_terms = (
                weights[:, displacement_index, :, feature, None] * features[:, None, feature]
                for feature in range(spec.depth)
            )
            return sum(feature_terms, move_scores[:, displacement_index, :, None])

        return _compute_max_and_argmax(map(score_displacement, range(move_scores.shape[1])))

    def align_source(source_inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        target_pixels, move_rows, source_features = source_inputs
        feature_scores = jnp.matmul(params.weights[target_pixels], source_features, precision=lax.Precision.HIGHEST)
        return _compute_max_and_argmax(lax.optimization_barrier(feature_scores) + params.moves[move_rows][..., None])

    return lax.map(align_source, (spec.targets, spec.table, features))


def _compute_max_and_argmax(candidates: Iterable[Array]) -> tuple[Array, Array]:
    running_max, *other_candidates = candidates
    running_argmax = jnp.zeros(running_max.shape, jnp.int32)
    for index, candidate in enumerate(other_candidates, 1):
        running_max, running_argmax = (
            jnp.where(candidate > running_max, candidate, running_max),
            jnp.where(candidate > running_max, index, running_argmax),
        )
    # Without the barriers XLA fuses this with the following sum, which is 20 times slower.
    return lax.optimization_barrier(running_max), lax.optimization_barrier(running_argmax)


@functools.partial(jax.jit, static_argnums=0)
def _align_images(spec: DistortionSpec, params: DistortionParams, images: Array) -> tuple[Array, Array]:
    return find_best_displacements(spec, params, extract_source_features(spec, images))


@functools.partial(jax.jit, static_argnums=0)
def _score_units(spec: DistortionSpec, params: DistortionParams, images: Array) -> Float[Array, "batch units"]:
    source_scores, _ = _align_images(spec, params, images)
    return source_scores.sum(0).T + params.bias


@dataclasses.dataclass(frozen=True)
class LogLinearModel:
    """A trained model. Its weights do not look like images, so each unit also has an exemplar for plots."""

    spec: DistortionSpec
    params: DistortionParams
    exemplars: Float[np.ndarray, "classes components height width"]

    @classmethod
    def create(cls, spec: DistortionSpec, params: DistortionParams, images: Images, labels: np.ndarray) -> Self:
        """Takes as each unit's exemplar the mean of the images of its class on which it scores highest."""
        indices_by_class = [
            np.flatnonzero(labels == label)[:_EXEMPLAR_CANDIDATES_PER_CLASS] for label in range(spec.classes)
        ]
        score_block = functools.partial(_score_units, spec, jax.device_put(params))
        unit_scores = batching.map_rows(score_block, images[np.concatenate(indices_by_class)], max_rows=BATCH_SIZE)
        score_margins = unit_scores - unit_scores.mean(1, keepdims=True)
        class_margins = batching.split_sequences(score_margins, list(map(len, indices_by_class)))
        exemplars = np.empty((spec.classes, spec.components, *images.shape[1:]), images.dtype)
        for label, component in np.ndindex(spec.classes, spec.components):
            image_ranking = np.argsort(-class_margins[label][:, label * spec.components + component])
            exemplars[label, component] = images[indices_by_class[label][image_ranking[:_IMAGES_PER_EXEMPLAR]]].mean(0)
        return cls(spec, params, exemplars)

    def count_parameters(self) -> int:
        return sum(array.size for array in jax.tree.leaves(self.params))

    def score_images(self, images: Images) -> Float[np.ndarray, "images classes"]:
        score_block = functools.partial(scores, self.spec, jax.device_put(self.params))
        return batching.map_rows(score_block, images, max_rows=BATCH_SIZE)

    def get_class_images(self) -> Float[np.ndarray, "classes components height width"]:
        return self.exemplars

    def align_image(self, image: Float[np.ndarray, "height width"]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the best unit's exemplar, and for each pixel the displacement of its nearest source."""
        source_scores, displacement_indices = jax.device_get(_align_images(self.spec, self.params, image[None]))
        unit_scores = (source_scores.sum((0, 2)) + self.params.bias).reshape(self.spec.classes, -1)
        best_class = np.logaddexp.reduce(unit_scores, 1).argmax()
        best_component = unit_scores[best_class].argmax()
        best_unit = best_class * self.spec.components + best_component
        source_displacements = list_displacements(self.spec.warp)[displacement_indices[:, best_unit, 0]]
        pixel_coordinates = np.moveaxis(np.indices(image.shape), 0, -1)
        source_distances = np.abs(pixel_coordinates[:, :, None] - self.spec.sources.reshape(-1, 2)).sum(-1)
        return self.exemplars[best_class, best_component], source_displacements[source_distances.argmin(-1)]
