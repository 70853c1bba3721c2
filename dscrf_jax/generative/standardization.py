"""Converts between Gaussians and log-linear models on standardised features, where float32 is accurate enough."""

import numpy as np

from dscrf_jax.features import Scaling
from dscrf_jax.generative._conversions import to_log_linear, to_mixtures
from dscrf_jax.generative._mixtures import Mixtures
from dscrf_jax.model import LogLinear

_MIN_LOG_WEIGHT = -100.0


def compute_model_scaling(mixtures: Mixtures, log_priors: np.ndarray | float = 0.0) -> Scaling:
    """Returns the scaling under which the model's samples have mean 0 and variance 1, so polynomials cancel little."""
    component_weights = np.exp(np.asarray(log_priors, float)[..., None] + mixtures.log_weights)[..., None]
    mean = (component_weights * mixtures.means).sum((0, 1)) / component_weights.sum()
    variance = (component_weights * (mixtures.variances + np.square(mixtures.means - mean))).sum(
        (0, 1)
    ) / component_weights.sum()
    return Scaling(mean.tolist(), np.sqrt(variance).tolist())


def scale_mixtures(scaling: Scaling, mixtures: Mixtures) -> Mixtures:
    """Returns the distributions of the scaled features."""
    return mixtures.mapped(1 / np.array(scaling.scale), -np.divide(scaling.mean, scaling.scale))


def replace_zero_weights(mixtures: Mixtures, log_priors: np.ndarray | float = 0.0) -> tuple[Mixtures, np.ndarray]:
    """Replaces a class or component of weight 0 by a copy of another with a tiny weight, so gradients are finite."""
    log_priors = np.broadcast_to(log_priors, len(mixtures.means))
    source_classes = np.where(np.isfinite(log_priors), np.arange(len(log_priors)), log_priors.argmax())
    log_weights = mixtures.log_weights[source_classes]
    heaviest_components = log_weights.argmax(1)[:, None]
    source_components = np.where(np.isfinite(log_weights), np.arange(log_weights.shape[1]), heaviest_components)
    source_indices = (source_classes[:, None], source_components)
    finite_log_weights = np.nan_to_num(log_weights, neginf=_MIN_LOG_WEIGHT)
    finite_mixtures = Mixtures(finite_log_weights, mixtures.means[source_indices], mixtures.covariances[source_indices])
    return finite_mixtures, np.nan_to_num(log_priors, neginf=_MIN_LOG_WEIGHT)


def convert_to_scaled_log_linear(mixtures: Mixtures, log_priors: np.ndarray) -> tuple[Scaling, LogLinear]:
    """Returns a scaling, and a log-linear model of the scaled features with the same posteriors."""
    scaling = compute_model_scaling(mixtures, log_priors)
    model = to_log_linear(*replace_zero_weights(scale_mixtures(scaling, mixtures), log_priors))
    has_shared_covariance = (mixtures.covariances == mixtures.covariances[0, 0]).all()
    if model.bias.size > 1 and has_shared_covariance:  # The quadratic terms then cancel.
        model = LogLinear(model.bias, model.weights[: len(scaling.mean)])
    return scaling, model


def convert_to_unscaled_mixtures(scaling: Scaling, model: LogLinear) -> tuple[Mixtures, np.ndarray]:
    """Inverts `convert_to_scaled_log_linear`. Returns the mixtures and the log priors."""
    mixtures, log_priors = to_mixtures(model)
    return mixtures.mapped(np.array(scaling.scale), np.array(scaling.mean)), log_priors
