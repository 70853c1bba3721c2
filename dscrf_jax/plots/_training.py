"""Plots of training histories."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from dscrf_jax.errors import InputError
from dscrf_jax.plots._figures import Panel, stack_panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

type _History = Sequence[Mapping[str, Any]]  # Rows as in `optim.Result.history`.
type _ChartTable = dict[str, dict[str, str]]  # For each y axis label, the legend label of each history key.

_X_AXIS_KEYS = ("stage", "epoch", "round", "iteration")  # The first that the history has is used.
_TRAINING_CHARTS: _ChartTable = {
    "objective": {"objective": "training"},
    "loss": {"loss": "training", "dev_loss": "held out"},
    "label error rate": {"dev_error": "held out"},
    "word error, %": {"held_out_wer": "held out"},
    "Gaussians": {"gaussians": "model size"},
    "BLEU": {"dev_bleu": "tuning set"},
}
_ENTROPY_CHARTS: _ChartTable = {
    "occupation entropy, nats": {"occupation_entropy": "maximised"},
    "frame entropy, nats": {"frame_entropy": "minimised"},
}
_CHARTS_PER_ROW = 3
_MAX_MARKED_POINTS = 50
_MAX_LINEAR_SCALE_RATIO = 30


class _Chart(NamedTuple):
    title: str
    y_label: str
    legend_labels: dict[str, str]
    history: _History


def training_curves(model: object) -> "Figure":
    """Draws the objective or loss, and any validation metrics, for each stage of training.

    Args:
        model: Any fitted estimator, or the `Result` of a function in `training`, `generative` or `optim`.

    Returns:
        The figure.

    Raises:
        InputError: The model has no training history.
    """
    panels = create_curve_panels(model)
    if not panels:
        raise InputError("this model has no training curve: it was converted, or is not trained iteratively")
    return stack_panels(panels)


def entropies(model: object) -> "Figure":
    """Draws each hidden layer's occupation and frame entropy during pre-training. Their gap is the mutual information.

    Args:
        model: An estimator that was pre-trained, or the `Result` of `training.pretrain`.

    Returns:
        The figure.

    Raises:
        InputError: The model was not pre-trained for at least one epoch.
    """
    panels = create_entropy_panels(model)
    if not panels:
        raise InputError("this model was not pre-trained by its entropies: give pretrain= at least one epoch")
    return stack_panels(panels)


def create_curve_panels(model: object) -> list[Panel]:
    histories = [history for history in _collect_histories(model) if history and "frame_entropy" not in history[0]]
    charts = []
    for stage_number, history in enumerate(histories, 1):
        title = f"Stage {stage_number} of {len(histories)}" if len(histories) > 1 else "Training"
        charts += _select_charts(title, history, _TRAINING_CHARTS)
    return _arrange_charts(charts)


def create_entropy_panels(model: object) -> list[Panel]:
    histories = [history for history in _collect_histories(model) if len(history) > 1 and "frame_entropy" in history[0]]
    charts = []
    for layer_number, history in enumerate(histories, 1):
        charts += _select_charts(f"Pre-training of layer {layer_number}", _assign_half_epochs(history), _ENTROPY_CHARTS)
    return _arrange_charts(charts)


def _collect_histories(model: object) -> list[_History]:
    if hasattr(model, "history_"):  # The recogniser has one row per stage, and the translator one BLEU per round.
        history_rows = enumerate(model.history_, 1)
        return [
            [
                row if isinstance(row, dict) else {"round": round_number, "dev_bleu": row}
                for round_number, row in history_rows
            ]
        ]
    if hasattr(model, "lexicon_"):  # The aligner's EM computes no likelihood.
        return []
    training_result: Any = getattr(model, "result_", model)
    if not hasattr(training_result, "history"):
        raise InputError(f"expected a fitted estimator or a Result, got a {type(model).__name__} with no history")
    histories: list[_History] = []
    for stage in (*training_result.stages, training_result):
        if stage.history not in histories:  # A result repeats one of its stages.
            histories.append(stage.history)
    return histories


def _assign_half_epochs(history: _History) -> _History:
    """Moves the first of an epoch's two rows to its middle. Epoch 0 has the initial state and the first phase."""
    history_rows = [dict(row) for row in history]
    for row, next_row in itertools.pairwise(history_rows):
        if 0 < row["epoch"] == next_row["epoch"]:
            row["epoch"] -= 0.5
    return history_rows


def _select_charts(title: str, history: _History, chart_table: _ChartTable) -> list[_Chart]:
    history_keys = set(history[-1])
    if "loss" in history_keys:  # The objective of a method that trains by epochs repeats its loss.
        history_keys.discard("objective")
    return [
        _Chart(title, y_label, legend_labels, history)
        for y_label, legend_labels in chart_table.items()
        if history_keys & legend_labels.keys()
    ]


def _arrange_charts(charts: list[_Chart]) -> list[Panel]:
    def draw_row(row_charts: Sequence[_Chart], subfigure: "SubFigure") -> None:
        row_axes = subfigure.subplots(1, min(len(charts), _CHARTS_PER_ROW), squeeze=False)[0]
        for chart, axes in zip(row_charts, row_axes, strict=False):
            _draw_chart(chart, axes)
        for unused_axes in row_axes[len(row_charts) :]:
            unused_axes.set_axis_off()

    chart_rows = itertools.batched(charts, _CHARTS_PER_ROW, strict=False)
    return [Panel(3, functools.partial(draw_row, row_charts)) for row_charts in chart_rows]


def _draw_chart(chart: _Chart, axes: "Axes") -> None:
    x_key = next(history_key for history_key in _X_AXIS_KEYS if history_key in chart.history[-1])
    all_y_values = []
    for history_key, legend_label in chart.legend_labels.items():
        history_rows = [row for row in chart.history if history_key in row]
        if history_rows:
            y_values = [row[history_key] for row in history_rows]
            color = "C1" if legend_label == "held out" else "C0"
            marker = "." if len(history_rows) <= _MAX_MARKED_POINTS else ""
            axes.plot([row[x_key] for row in history_rows], y_values, color, marker=marker, label=legend_label)
            all_y_values += y_values
    needs_log_scale = max(all_y_values) > _MAX_LINEAR_SCALE_RATIO * min(all_y_values) > 0
    axes.set(title=chart.title, xlabel=x_key, ylabel=chart.y_label, yscale="log" if needs_log_scale else "linear")
    if x_key == "stage":
        axes.tick_params("x", rotation=45)
    else:
        axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.legend(frameon=False)
