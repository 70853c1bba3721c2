"""Plots the alignment matrix of one sentence pair."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from dscrf_jax import plots
from dscrf_jax.errors import InputError
from dscrf_jax.translation._text import Sentence, split_sentences
from dscrf_jax.translation.alignment._links import Link

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_SENTENCE_WORDS = 255
_INCHES_PER_WORD = 0.24
_INCHES_PER_CHARACTER = 0.09
_MIN_FIGURE_INCHES = 3.5


def plot_alignment(
    source: Sentence,
    target: Sentence,
    links: Collection[Link],
    sure: Collection[Link] = (),
    possible: Collection[Link] = (),
) -> "Figure":
    """Plots the alignment matrix of a sentence pair. It requires the `plots` extra.

    Args:
        source: The sentence on the horizontal axis, as a list of words or a space-separated string.
        target: The sentence on the vertical axis.
        links: The predicted `(source position, target position)` links, drawn as squares.
        sure: The sure reference links, drawn as filled circles.
        possible: The possible reference links. Those that are not in `sure` are drawn as open circles.

    Returns:
        A Matplotlib figure.

    Raises:
        InputError: A sentence is empty or has over 255 words, or a link is out of range.
    """
    source_words, target_words = split_sentences([source, target])
    _check_arguments(len(source_words), len(target_words), [*links, *sure, *possible])
    source_labels = [plots.shown(word) for word in source_words]
    target_labels = [plots.shown(word) for word in target_words]
    width_inches = _compute_figure_inches(source_labels, target_labels)
    height_inches = _compute_figure_inches(target_labels, source_labels)
    figure = plots.figure(width_inches, height_inches)
    axes = figure.add_subplot(aspect="equal")
    _draw_grid(axes, source_labels, target_labels)

    square_centers = [source_position for source_position, _ in links]
    square_bottoms = [target_position - 0.5 for _, target_position in links]
    axes.bar(square_centers, height=1, width=1, bottom=square_bottoms, color="#8fb8de", label="link")
    _draw_markers(axes, set(sure), label="sure", fill_color="black")
    _draw_markers(axes, set(possible) - set(sure), label="possible", fill_color="none")
    if sure or possible:
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
    axes.set(xlim=(-0.5, len(source_words) - 0.5), ylim=(-0.5, len(target_words) - 0.5))
    return figure


def _check_arguments(source_length: int, target_length: int, links: list[Link]) -> None:
    if not (0 < source_length <= _MAX_SENTENCE_WORDS and 0 < target_length <= _MAX_SENTENCE_WORDS):
        raise InputError(
            f"a plot needs from 1 to {_MAX_SENTENCE_WORDS} words on each side, got {source_length} and {target_length}"
        )
    for source_position, target_position in links:
        if not (0 <= source_position < source_length and 0 <= target_position < target_length):
            raise InputError(
                f"the link ({source_position}, {target_position}) lies outside its pair of {source_length} and "
                f"{target_length} words"
            )


def _compute_figure_inches(axis_labels: list[str], other_axis_labels: list[str]) -> float:
    """Returns the figure size along one axis, including the margin for the labels of the other axis."""
    margin_inches = _INCHES_PER_CHARACTER * max(map(len, other_axis_labels)) + 1
    return max(_MIN_FIGURE_INCHES, _INCHES_PER_WORD * len(axis_labels) + margin_inches)


def _draw_grid(axes: "Axes", source_labels: list[str], target_labels: list[str]) -> None:
    for axis, tick_labels, rotation in ((axes.xaxis, source_labels, 90), (axes.yaxis, target_labels, 0)):
        axis.set_ticks(range(len(tick_labels)), tick_labels, rotation=rotation, **plots.PLAIN_TEXT_STYLE)
        axis.set_ticks(np.arange(len(tick_labels) + 1) - 0.5, minor=True)
    axes.grid(which="minor", color="0.88")
    axes.tick_params(which="both", length=0)


def _draw_markers(axes: "Axes", links: set[Link], label: str, fill_color: str) -> None:
    if links:
        source_positions, target_positions = zip(*links, strict=True)
        axes.scatter(
            source_positions, target_positions, s=28, facecolors=fill_color, edgecolors="black", label=label, zorder=3
        )
