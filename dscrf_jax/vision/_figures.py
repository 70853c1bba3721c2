"""Figures of an image model's classes, and of its alignment of one image."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int

from dscrf_jax import batching, plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_PLOTTED_CLASSES = 60
_CLASSES_PER_ROW = 12
_MIN_ARROW_GRADIENT = 0.1  # The displacement of a pixel in a flat region is arbitrary, so it gets no arrow.


def draw_class_images(
    class_images: Float[np.ndarray, "classes components height width"], labels: Sequence[object] | np.ndarray
) -> "Figure":
    class_images = class_images[:_MAX_PLOTTED_CLASSES]
    class_count, component_count = class_images.shape[:2]
    column_count = min(class_count, _CLASSES_PER_ROW)
    row_count = batching.ceil_div(class_count, column_count) * component_count
    figure = plots.figure(max(2, 1.1 * column_count), 1.1 * row_count + 0.3 * row_count / component_count)
    axes_grid = figure.subplots(row_count, column_count, squeeze=False)
    for axes in axes_grid.flat:
        axes.set_axis_off()
    for class_index, component_index in np.ndindex(class_count, component_count):
        class_row, column = divmod(class_index, column_count)
        title = plots.shown(labels[class_index], 14) if component_index == 0 else ""
        _draw_image(
            axes_grid[class_row * component_count + component_index, column],
            class_images[class_index, component_index],
            title,
        )
    return figure


def draw_alignment(
    image: Float[np.ndarray, "height width"],
    reference: Float[np.ndarray, "height width"],
    displacements: Int[np.ndarray, "height width 2"],
    label: object,
) -> "Figure":
    figure = plots.figure(12, 4.6)
    image_axes, reference_axes, warped_axes = figure.subplots(1, 3)
    rows, columns = np.indices(image.shape)
    row_offsets, column_offsets = np.moveaxis(displacements, -1, 0)
    target_pixel_indices = np.ravel_multi_index((rows + row_offsets, columns + column_offsets), image.shape, "clip")
    _draw_image(image_axes, image, "The image and its pixel displacements")
    _draw_image(reference_axes, reference, f"Its match, of class {plots.shown(label)}")
    _draw_image(warped_axes, reference.ravel()[target_pixel_indices], "The match, warped to the image")
    gradient_norms = np.hypot(*np.gradient(np.pad(image, 1)))[1:-1, 1:-1]
    has_arrow = (gradient_norms > _MIN_ARROW_GRADIENT) & displacements.any(-1)
    arrow_coordinates = (columns[has_arrow], rows[has_arrow], column_offsets[has_arrow], row_offsets[has_arrow])
    image_axes.quiver(*arrow_coordinates, color="tab:orange", angles="xy", scale_units="xy", scale=1, width=0.004)
    return figure


def _draw_image(axes: "Axes", image: np.ndarray, title: str) -> None:
    axes.imshow(image, cmap="gray_r", vmin=0, vmax=1)
    axes.set_title(title, parse_math=False)  # A label between dollar signs must stay text.
    axes.set_axis_off()
