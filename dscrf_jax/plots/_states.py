"""Plots of a layer stack: state occupation, posteriors and transition scores.

A `model` is typed `Any` because it is an estimator, which is in the same import layer, or the arrays to draw.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dscrf_jax.errors import InputError
from dscrf_jax.plots._figures import MAX_TICK_LABELS, Panel, create_matrix_panel, set_tick_labels, stack_panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure
    from matplotlib.image import AxesImage

_MAX_PLOTTED_POSITIONS = 1000
_MAX_WORD_TICKS = 70
_MAX_SAMPLED_SEQUENCES = 500


def occupation(model: Any, X: Sequence[Any] = (), groups: int = 1) -> "Figure":
    """Draws the sorted mean posterior of each hidden state. A state far below the uniform line is nearly unused.

    Args:
        model: A fitted estimator with a hidden layer; or one layer's `(*frames, units)` posteriors, zero where masked.
        X: For an estimator, its input sequences. At most 500 are used.
        groups: For an array, the layer's number of groups.

    Returns:
        The figure, with one panel per hidden layer.

    Raises:
        InputError: The model has no hidden layer, or there are no frames.
    """
    if not _is_estimator(model):
        posterior_sums = np.reshape(model, (-1, np.shape(model)[-1])).sum(0)
        return stack_panels([_plot_occupation("Occupation", posterior_sums, groups)])
    panels = create_occupation_panels(model, X)
    if not panels:
        raise InputError("occupation needs a model with a hidden layer, and sequences X that have tokens")
    return stack_panels(panels)


def posteriors(model: Any, sequence: Any = None, labels: Sequence[object] = ()) -> "Figure":
    """Draws each layer's posteriors over the first 1,000 positions of a sequence, with the top layer first.

    Args:
        model: A fitted estimator; or one `(time, units)` array per layer, from the bottom layer up.
        sequence: For an estimator, one input sequence.
        labels: For arrays, the names of the top layer's units.

    Returns:
        The figure.

    Raises:
        InputError: The sequence is empty, or the arrays or labels have the wrong shape.
    """
    if _is_estimator(model):
        return stack_panels([create_posterior_panel(model, sequence)])
    layer_posteriors = list(map(np.asarray, model))
    if not layer_posteriors or any(layer.ndim != 2 for layer in layer_posteriors):
        shapes = [layer.shape for layer in layer_posteriors]
        raise InputError(f"expected one sequence's (time, units) posteriors for each layer, got {shapes}")
    if len(labels) not in (0, layer_posteriors[-1].shape[1]):
        raise InputError(f"there are {len(labels)} labels for the top layer's {layer_posteriors[-1].shape[1]} units")
    return stack_panels([_plot_posteriors(layer_posteriors, [*[()] * (len(layer_posteriors) - 1), labels], ())])


def transitions(model: Any, labels: Sequence[object] = ()) -> "Figure":
    """Draws the top layer's transition scores, with forbidden transitions in grey.

    Beyond 50 labels, those with the largest scores are shown. Scores from a template's `B` features are left out.

    Args:
        model: A fitted tagger, or a `(labels, labels)` matrix of scores from row to column.
        labels: For a matrix, the names of its rows.

    Returns:
        The figure.

    Raises:
        InputError: The model has no transitions, or the matrix does not match `labels`.
    """
    if not _is_estimator(model):
        return stack_panels([_plot_transitions(np.asarray(model), labels if len(labels) else range(len(model)))])
    panels = create_transition_panels(model)
    if not panels:
        raise InputError("this model gives a sequence one label, so it has no transitions")
    return stack_panels(panels)


def drop_empty_sequences(model: Any, X: Sequence[Any]) -> list[Any]:
    """Keeps all of a classifier's inputs, since they may be paths."""
    return [sequence for sequence in X if model.spec_.pooled or len(sequence)]


def create_occupation_panels(model: Any, X: Sequence[Any]) -> list[Panel]:
    sequences = drop_empty_sequences(model, X)
    sampled_sequences = sequences[:: 1 + len(sequences) // (_MAX_SAMPLED_SEQUENCES + 1)]
    if not model.spec_.hidden_depth or not sampled_sequences:
        return []
    posterior_sums_by_layer = _split_by_layer(
        model, sum(activations.sum(0) for activations in model.transform(sampled_sequences))
    )
    return [
        _plot_occupation(f"Occupation in layer {layer_number}", posterior_sums, layer.groups)
        for layer_number, (layer, posterior_sums) in enumerate(
            zip(model.spec_.layers, posterior_sums_by_layer, strict=False), 1
        )
        if layer.states
    ]


def create_posterior_panel(model: Any, sequence: Any) -> Panel:
    spec = model.spec_
    if spec.pooled:
        top_posteriors = model.predict_proba([sequence])
    else:
        sequence = sequence[: 2 * _MAX_PLOTTED_POSITIONS]  # Later positions hardly affect those that are shown.
        top_posteriors = np.array([list(token.values()) for token in model.predict_marginals([sequence])[0]])
    if not len(top_posteriors):
        raise InputError("the sequence to draw has no tokens")
    lower_posteriors = _split_by_layer(model, model.transform([sequence])[0]) if len(spec.layers) > 1 else []
    lower_unit_names = [() if layer.states else model.state_names_ for layer in spec.layers[:-1]]
    words = _extract_words(model, sequence)
    return _plot_posteriors([*lower_posteriors, top_posteriors], [*lower_unit_names, model.classes_], words)


def create_transition_panels(model: Any) -> list[Panel]:
    from dscrf_jax.model import constrained  # Imported here, since a confusion matrix needs no JAX.

    if model.spec_.pooled:
        return []
    transition_scores = constrained(model.params_[-1], model.spec_.constraints).transitions
    return [_plot_transitions(np.asarray(transition_scores), model.state_names_)]


def _is_estimator(model: object) -> bool:
    if hasattr(model, "fit") and not hasattr(model, "spec_"):
        raise InputError(f"this plot needs a fitted CRF or layer stack, and this {type(model).__name__} is not one")
    return hasattr(model, "fit")


def _extract_words(model: Any, sequence: Any) -> list[str]:
    """Returns the first feature column of raw tokens, or nothing for other kinds of input."""
    if model.pipeline_.kind != "tokens":
        return []
    token_rows = [[token] if isinstance(token, str) else token for token in sequence]
    column_indices = model.pipeline_.places(len(token_rows[0]))
    return [row[column_indices[min(column_indices)]] for row in token_rows] if column_indices else []


def _split_by_layer(model: Any, activations: Any) -> list[np.ndarray]:
    """Splits the output of `transform` into the layers below the top."""
    unit_counts = [model.spec_.units(index) for index in range(len(model.spec_.layers) - 2)]
    return np.split(activations, np.cumsum(unit_counts, dtype=int), -1)


def _plot_occupation(title: str, posterior_sums: np.ndarray, group_count: int) -> Panel:
    if not posterior_sums.sum() > 0:
        raise InputError("the posteriors to draw are all zero, or not all numbers")
    mean_posteriors = group_count * posterior_sums / posterior_sums.sum()
    state_count = len(posterior_sums) // group_count
    entropy = -(mean_posteriors @ np.log(np.where(mean_posteriors > 0, mean_posteriors, 1))) / group_count
    title += f": {np.exp(entropy):.1f} of {state_count} states in effective use"
    if group_count > 1:
        title += f" per group, over {group_count} groups"

    def draw_panel(subfigure: "SubFigure") -> None:
        axes = subfigure.add_subplot(title=title, xlabel="states, by use", ylabel="mean posterior")
        axes.stairs(np.sort(mean_posteriors)[::-1], fill=True)
        axes.axhline(1 / state_count, color="C1", label="uniform use")
        axes.set_xlim(0, len(mean_posteriors))
        axes.locator_params("x", integer=True)
        axes.legend(frameon=False)

    return Panel(2.4, draw_panel)


def _plot_posteriors(
    layer_posteriors: list[np.ndarray], unit_names: Sequence[Sequence[object]], words: Sequence[str]
) -> Panel:
    position_count = min(max(map(len, layer_posteriors)), _MAX_PLOTTED_POSITIONS)
    unit_names = [tick_labels if len(tick_labels) <= MAX_TICK_LABELS else () for tick_labels in unit_names]
    axes_heights = [max(1.2, 0.14 * len(tick_labels)) if len(tick_labels) else 1.8 for tick_labels in unit_names]

    def draw_panel(subfigure: "SubFigure") -> None:
        layer_axes = subfigure.subplots(
            len(layer_posteriors), sharex=True, squeeze=False, height_ratios=axes_heights[::-1]
        )[::-1, 0]
        for layer_number, (axes, unit_posteriors, tick_labels) in enumerate(
            zip(layer_axes, layer_posteriors, unit_names, strict=True), 1
        ):
            # A pooled layer's single frame is stretched over the sequence.
            extent = (-0.5, position_count - 0.5, unit_posteriors.shape[1] - 0.5, -0.5)
            image = axes.imshow(
                unit_posteriors[:position_count].T,
                "Blues",
                aspect="auto",
                interpolation="nearest",
                vmin=0,
                vmax=1,
                extent=extent,
            )
            axes.set_ylabel(f"layer {layer_number}")
            axes.locator_params(integer=True)
            if len(tick_labels):
                set_tick_labels(axes.yaxis, tick_labels)
        if 0 < len(words) <= _MAX_WORD_TICKS:
            set_tick_labels(layer_axes[0].xaxis, words)
        else:
            layer_axes[0].set_xlabel("position")
        layer_axes[-1].set_title("Posteriors of each layer")
        subfigure.colorbar(image, ax=list(layer_axes), fraction=0.02, pad=0.02, aspect=40, label="posterior")

    return Panel(sum(axes_heights) + 1.3, draw_panel)


def _plot_transitions(scores: np.ndarray, state_names: Sequence[object]) -> Panel:
    if scores.shape != (len(state_names), len(state_names)):
        raise InputError(
            f"expected a square matrix with a row for each of {len(state_names)} labels, got {scores.shape}"
        )
    score_magnitudes = np.where(np.isfinite(scores), np.abs(scores), 0)
    shown_indices = np.sort(
        np.argsort(-score_magnitudes.sum(0) - score_magnitudes.sum(1), kind="stable")[:MAX_TICK_LABELS]
    )
    color_limit = score_magnitudes.max() or 1
    title = "Transitions"
    if len(shown_indices) < len(state_names):
        title += f" of the {len(shown_indices)} strongest of {len(state_names)} labels"

    def draw_matrix(axes: "Axes") -> "AxesImage":
        axes.set(title=title, ylabel="from", xlabel="to", facecolor="0.6")
        shown_scores = np.ma.masked_invalid(scores[np.ix_(shown_indices, shown_indices)])
        return axes.imshow(shown_scores, "RdBu_r", vmin=-color_limit, vmax=color_limit, label="score")

    return create_matrix_panel([state_names[index] for index in shown_indices], draw_matrix)
