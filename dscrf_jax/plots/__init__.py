"""Matplotlib figures of training runs, models and errors. They need the `plots` extra."""

from dscrf_jax.plots._confusion import confusion
from dscrf_jax.plots._figures import PLAIN_TEXT_STYLE as PLAIN_TEXT_STYLE
from dscrf_jax.plots._figures import check_target, figure, save
from dscrf_jax.plots._figures import shown as shown
from dscrf_jax.plots._overview import overview
from dscrf_jax.plots._states import occupation, posteriors, transitions
from dscrf_jax.plots._training import entropies, training_curves

__all__ = [
    "check_target",
    "confusion",
    "entropies",
    "figure",
    "occupation",
    "overview",
    "posteriors",
    "save",
    "training_curves",
    "transitions",
]
