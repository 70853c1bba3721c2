"""The confusion matrix."""

import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dscrf_jax import metrics
from dscrf_jax.errors import InputError
from dscrf_jax.plots._figures import MAX_TICK_LABELS, Panel, create_matrix_panel, stack_panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.image import AxesImage

_MAX_LABELS_WITH_COUNTS = 26
_PARTIAL_LABEL_TYPES = (type(None), set, frozenset, list, tuple)


def confusion(gold: Sequence[Any], predicted: Sequence[Any]) -> "Figure":
    """Draws the confusion matrix, shaded by the fraction of each row, with the counts if they fit.

    Labels are compared as text, and partial gold labels are left out. Beyond 50 labels, the rarest are merged.

    Args:
        gold: One list of labels per sequence, or one label per example.
        predicted: The predictions, in the same layout.

    Returns:
        The figure.

    Raises:
        InputError: The two have different lengths, or there is no gold label.
    """
    return stack_panels([create_confusion_panel(gold, predicted)])


def create_confusion_panel(gold: Sequence[Any], predicted: Sequence[Any]) -> Panel:
    label_pairs = _pair_labels(gold, predicted)
    label_names, confusion_counts = _count_confusions(label_pairs)
    row_fractions = confusion_counts / np.maximum(confusion_counts.sum(1, keepdims=True), 1)
    gold_labels, predicted_labels = zip(*label_pairs, strict=True)
    accuracy = metrics.accuracy([gold_labels], [predicted_labels])

    def draw_matrix(axes: "Axes") -> "AxesImage":
        axes.set(title=f"Confusions: {accuracy:.2%} of {len(label_pairs):,} right", ylabel="gold", xlabel="predicted")
        if len(label_names) <= _MAX_LABELS_WITH_COUNTS:
            for row, column in np.argwhere(confusion_counts):
                color = "white" if row_fractions[row, column] > 0.6 else "black"
                axes.text(column, row, confusion_counts[row, column], ha="center", va="center", size=6.5, color=color)
        return axes.imshow(row_fractions, "Blues", vmin=0, vmax=1, label="fraction of the gold label")

    return create_matrix_panel(label_names, draw_matrix)


def _pair_labels(gold: Sequence[Any], predicted: Sequence[Any]) -> list[tuple[str, str]]:
    gold_rows = list(map(_wrap_single_label, gold))
    predicted_rows = list(map(_wrap_single_label, predicted))
    metrics.check_aligned(predicted_rows, gold_rows)
    label_pairs = [
        (str(gold_label), str(predicted_label))
        for gold_label, predicted_label in zip(metrics.flatten(gold_rows), metrics.flatten(predicted_rows), strict=True)
        if not isinstance(gold_label, _PARTIAL_LABEL_TYPES)
    ]
    if not label_pairs:
        raise InputError("there are no labels to draw")
    return label_pairs


def _wrap_single_label(labels: Any) -> Sequence[Any]:
    return labels if isinstance(labels, list | tuple) or np.ndim(labels) else [labels]


def _count_confusions(label_pairs: list[tuple[str, str]]) -> tuple[list[str], np.ndarray]:
    """Returns the row names, and the count of each gold label (row) and prediction (column)."""
    label_counts = collections.Counter(metrics.flatten(zip(*label_pairs, strict=True)))
    shown_label_count = len(label_counts) if len(label_counts) <= MAX_TICK_LABELS else MAX_TICK_LABELS - 1
    label_names = [name for name, _ in label_counts.most_common(shown_label_count)]
    label_names.sort(key=lambda name: name.zfill(20) if name.isdecimal() else name)
    index_by_label = {name: index for index, name in enumerate(label_names)}
    if shown_label_count < len(label_counts):
        label_names.append(f"{len(label_counts) - shown_label_count} others")
    confusion_counts = np.zeros((len(label_names), len(label_names)), int)
    for (gold_label, predicted_label), count in collections.Counter(label_pairs).items():
        confusion_counts[index_by_label.get(gold_label, -1), index_by_label.get(predicted_label, -1)] += count
    return label_names, confusion_counts
