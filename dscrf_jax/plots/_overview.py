"""One figure with every plot that applies to a model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from dscrf_jax.plots._confusion import create_confusion_panel
from dscrf_jax.plots._figures import Panel, stack_panels
from dscrf_jax.plots._states import (
    create_occupation_panels,
    create_posterior_panel,
    create_transition_panels,
    drop_empty_sequences,
)
from dscrf_jax.plots._training import create_curve_panels, create_entropy_panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def overview(model: Any, X: Sequence[Any] = (), y: Sequence[Any] = ()) -> "Figure":
    """Draws every plot that applies to a fitted estimator, from top to bottom.

    Args:
        model: Any fitted estimator.
        X: Inputs. For a layer stack they add the state occupation, and the posteriors of the first sequence.
        y: The gold labels of `X`. They add the confusion matrix.

    Returns:
        The figure.

    Raises:
        InputError: `model` is not a fitted estimator.
    """
    panels = create_entropy_panels(model) + create_curve_panels(model)
    if hasattr(model, "spec_"):
        panels += create_occupation_panels(model, X)
        if sequences := drop_empty_sequences(model, X):
            panels.append(create_posterior_panel(model, sequences[0]))
        panels += create_transition_panels(model)
    if len(y):
        panels.append(create_confusion_panel(y, model.predict(X)))
    if not panels:
        panels.append(Panel(1, lambda subfigure: subfigure.suptitle("This model has no training history")))
    return stack_panels(panels)
