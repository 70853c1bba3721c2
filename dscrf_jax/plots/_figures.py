"""Creates, lays out, labels and saves figures. Matplotlib is imported on first use."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dscrf_jax.errors import InputError, import_optional
from dscrf_jax.serialization import PathLike, check_output_file

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure, SubFigure
    from matplotlib.image import AxesImage

PLAIN_TEXT_STYLE = {"parse_math": False}  # A user's label or word between dollar signs must not be parsed as a formula.
MAX_TICK_LABELS = 50

_FILE_SUFFIXES = (".png", ".svg", ".pdf")
_WIDTH_INCHES = 10


class Panel(NamedTuple):
    """A horizontal strip of a figure: its height in inches, and the function that draws into its subfigure."""

    height: float
    draw: Callable[["SubFigure"], object]


def figure(width: float, height: float) -> "Figure":
    """Creates an empty figure without using pyplot's global state.

    Args:
        width: The width in inches.
        height: The height in inches.

    Returns:
        A figure with constrained layout.

    Raises:
        DscrfError: Matplotlib is not installed.
    """
    return import_optional("matplotlib.figure", "plots").Figure((width, height), layout="constrained")


def stack_panels(panels: Sequence[Panel]) -> "Figure":
    """Draws the panels from top to bottom in a new figure."""
    panel_heights = [panel.height for panel in panels]
    parent_figure = figure(_WIDTH_INCHES, sum(panel_heights))
    subfigures = parent_figure.subfigures(len(panels), squeeze=False, height_ratios=panel_heights)
    for subfigure, panel in zip(subfigures.flat, panels, strict=True):
        panel.draw(subfigure)
    return parent_figure


def shown(name: object, most: int = 24) -> str:
    """Shortens a label or word to `most` printable characters. Draw it with `PLAIN_TEXT_STYLE`."""
    text = "".join(character if character.isprintable() else "\N{REPLACEMENT CHARACTER}" for character in str(name))
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def set_tick_labels(axis: "Axis", tick_labels: Sequence[object]) -> None:
    tick_texts = list(map(shown, tick_labels))
    needs_rotation = axis.axis_name == "x" and max(map(len, tick_texts)) > 2  # type: ignore[attr-defined]
    axis.set_ticks(range(len(tick_texts)), tick_texts, rotation=90 if needs_rotation else 0, size=8, **PLAIN_TEXT_STYLE)


def create_matrix_panel(tick_labels: Sequence[object], draw_matrix: Callable[["Axes"], "AxesImage"]) -> Panel:
    """Creates a panel for a square matrix whose rows and columns have these names, with a colour bar."""

    def draw_panel(subfigure: "SubFigure") -> None:
        axes = subfigure.add_subplot()
        image = draw_matrix(axes)
        subfigure.colorbar(image, cax=axes.inset_axes((1.03, 0, 0.03, 1)), label=image.get_label())
        set_tick_labels(axes.xaxis, tick_labels)
        set_tick_labels(axes.yaxis, tick_labels)

    return Panel(min(_WIDTH_INCHES - 1, 3 + 0.2 * len(tick_labels)), draw_panel)


def check_target(path: PathLike) -> None:
    """Checks that `save` can write to a path, so that a caller can fail before a long job.

    Args:
        path: The file name.

    Raises:
        DscrfError: Matplotlib is not installed.
        InputError: The suffix is not `.png`, `.svg` or `.pdf`, or the file cannot be written.
    """
    import_optional("matplotlib", "plots")
    if Path(path).suffix.lower() not in _FILE_SUFFIXES:
        raise InputError(f"the name of a plot file must end in one of {', '.join(_FILE_SUFFIXES)}", file=path)
    check_output_file(path)


def save(picture: "Figure", path: PathLike) -> None:
    """Writes a figure to a file, replacing any file of that name.

    Args:
        picture: The figure.
        path: A file name that ends in `.png`, `.svg` or `.pdf`.

    Raises:
        InputError: The suffix is another one, or the file cannot be written.
    """
    check_target(path)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # One per character, each already drawn as a box.
            picture.savefig(path, dpi=120)
    except OSError as error:
        raise InputError(f"cannot write the file: {error.strerror}", file=path) from None
