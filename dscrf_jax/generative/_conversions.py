"""Converts between generative and log-linear models with equal posteriors (sections 3.2 and 3.3 of Ney's lecture).

The arithmetic is in float64, and the results are NumPy arrays.
"""

import numpy as np
from jaxtyping import ArrayLike, Float

from dscrf_jax.errors import InputError
from dscrf_jax.features import monomials
from dscrf_jax.generative._estimation import convert_to_float64
from dscrf_jax.generative._hmm import HMM, Discrete
from dscrf_jax.generative._mixtures import Mixtures
from dscrf_jax.model import LayerParams, LogLinear

# Relative to the largest curvature. The mean of a flatter Gaussian would be too far away to be exact.
_MIN_RELATIVE_CURVATURE = 1e-9
_BALANCING_STEPS_PER_ROUND = 100
_MAX_BALANCING_ROUNDS = 50
_BALANCING_TOLERANCE = 1e-11


def to_log_linear(mixtures: Mixtures, log_priors: Float[ArrayLike, " classes"] | float = 0.0) -> LogLinear:
    """Converts Gaussians to a quadratic log-linear model. Mixture components become its latent components.

    Args:
        mixtures: The class-conditional densities.
        log_priors: The log prior of each class.

    Returns:
        A model of degree 2 whose scores are `log p(x, class)`. It has cross terms if the covariances are full.
    """
    mixtures = convert_to_float64(mixtures)
    means, covariances = mixtures.means, mixtures.covariances
    if mixtures.full:
        precisions = np.linalg.inv(covariances)
        _, log_determinants = np.linalg.slogdet(2 * np.pi * covariances)
        linear_weights = (precisions @ means[..., None])[..., 0]
        row_indices, column_indices = monomials(means.shape[-1], 2)[1].T
        quadratic_weights = -precisions[..., row_indices, column_indices] / np.where(
            row_indices == column_indices, 2, 1
        )
    else:
        log_determinants = np.log(2 * np.pi * covariances).sum(-1)
        linear_weights = means / covariances
        quadratic_weights = -0.5 / covariances
    log_normalizers = (log_determinants + (linear_weights * means).sum(-1)) / 2
    bias = np.asarray(log_priors, float)[..., None] + mixtures.log_weights - log_normalizers
    weights = np.moveaxis(np.concatenate([linear_weights, quadratic_weights], -1), -1, 0)
    return LogLinear(bias, weights, 2, mixtures.full)


def to_mixtures(model: LogLinear) -> tuple[Mixtures, Float[np.ndarray, " classes"]]:
    """Converts a log-linear model to Gaussian mixtures with the same posteriors.

    The solution is not unique, and need not resemble the data. For a model from `to_log_linear`, it is the original.

    Args:
        model: A model of degree 1 or 2.

    Returns:
        The mixtures, and the log prior of each class.

    Raises:
        InputError: The degree is above 2.
    """
    mixtures, log_masses = _convert_to_unnormalized_mixtures(model)
    return mixtures, log_masses - np.logaddexp.reduce(log_masses)


def _convert_to_unnormalized_mixtures(model: LogLinear) -> tuple[Mixtures, Float[np.ndarray, " classes"]]:
    """Returns the mixtures, and the log of each class's integral over the feature space."""
    if model.degree > 2:
        raise InputError(f"only a model of degree 1 or 2 has a Gaussian form, and this one has degree {model.degree}")
    model = convert_to_float64(model)
    weights = np.moveaxis(np.asarray(model.weights), 0, -1)
    term_count = weights.shape[-1]
    if model.degree == 2 and model.cross_terms:
        dim = round((np.sqrt(9 + 8 * term_count) - 3) / 2)  # There are dim * (dim + 3) / 2 terms.
        linear_weights = weights[..., :dim]
        row_indices, column_indices = monomials(dim, 2)[1].T
        upper_triangle = np.zeros((*linear_weights.shape, dim))
        upper_triangle[..., row_indices, column_indices] = -weights[..., dim:]
        curvatures, eigenvectors = np.linalg.eigh(upper_triangle + upper_triangle.swapaxes(-1, -2))
        precisions = _shift_to_positive(curvatures, axis=None)
        covariances = eigenvectors / precisions[..., None, :] @ eigenvectors.swapaxes(-1, -2)
        means = (covariances @ linear_weights[..., None])[..., 0]
    else:
        dim = term_count // model.degree
        linear_weights = weights[..., :dim]
        curvatures = -2 * weights[..., dim:] if model.degree == 2 else np.zeros_like(linear_weights)
        precisions = _shift_to_positive(curvatures, axis=(0, 1))
        means = linear_weights / precisions
        covariances = 1 / precisions
    component_log_masses = model.bias + (np.log(2 * np.pi / precisions) + means * linear_weights).sum(-1) / 2
    class_log_masses = np.logaddexp.reduce(component_log_masses, 1, keepdims=True)
    uniform_log_weight = -np.log(component_log_masses.shape[1])
    with np.errstate(invalid="ignore"):
        log_weights = np.where(
            np.isfinite(class_log_masses), component_log_masses - class_log_masses, uniform_log_weight
        )
    return Mixtures(log_weights, means, covariances), class_log_masses[:, 0]


def _shift_to_positive(curvatures: np.ndarray, axis: tuple[int, int] | None) -> np.ndarray:
    """Adds the same amount to every class's curvature, which changes no posterior, unless all are positive."""
    min_curvature = curvatures.min(axis)
    max_magnitude = np.abs(curvatures).max(axis)
    curvature_shift = np.where(max_magnitude > 0, max_magnitude, 1) - min_curvature
    return curvatures + np.where(min_curvature > _MIN_RELATIVE_CURVATURE * max_magnitude, 0, curvature_shift)


def hmm_to_crf(hmm: HMM) -> LayerParams:
    """Converts an HMM to a linear-chain CRF layer whose path scores are `log p(sequence, states)`.

    Args:
        hmm: The model. Each mixture component becomes the CRF state `state * components + component`.

    Returns:
        The layer's parameters. The layer reads a symbol as its only sparse attribute, and frames as
        `features.polynomial(frames, 2, hmm.emissions.full)`.
    """
    hmm = convert_to_float64(hmm)
    end = np.zeros_like(hmm.start) if hmm.end is None else hmm.end
    if isinstance(hmm.emissions, Discrete):
        symbol_weights = hmm.emissions.log_probabilities.T
        bias = np.zeros_like(end)
        return LayerParams(sparse=symbol_weights, bias=bias, transitions=hmm.transitions, start=hmm.start, end=end)
    hmm_states = np.repeat(np.arange(len(end)), hmm.emissions.means.shape[1])
    transitions = hmm.transitions[np.ix_(hmm_states, hmm_states)]
    layer = to_log_linear(hmm.emissions).as_layer()
    return layer.replace(transitions=transitions, start=hmm.start[hmm_states], end=end[hmm_states])


def crf_to_hmm(layer: LayerParams, dim: int | None = None) -> HMM:
    """Converts a linear-chain CRF layer to an HMM with the same posteriors.

    Args:
        layer: A layer with fixed transitions. It reads either one sparse attribute per position, or a polynomial of
            degree 1 or 2 in one frame.
        dim: For dense features, the size of a frame.

    Returns:
        A normalised HMM with end probabilities.

    Raises:
        InputError: The layer has another structure, or allows no sequence.
    """
    layer = convert_to_float64(layer)
    if layer.transitions is None or layer.moves is not None or (layer.sparse is None) == (layer.dense is None):
        raise InputError("only a chain with fixed transitions, over one symbol or one frame at a time, is an HMM")
    zero_scores = np.zeros(len(layer.transitions))
    bias, start, end = (zero_scores if weights is None else weights for weights in (layer.bias, layer.start, layer.end))
    emissions: Discrete | Mixtures
    if layer.dense is None:
        symbol_scores = (np.asarray(layer.sparse) + bias).T
        log_masses = np.logaddexp.reduce(symbol_scores, 1)
        emissions = Discrete(symbol_scores - log_masses[:, None])
    else:
        degree, cross_terms = _infer_polynomial(len(layer.dense), dim)
        model = LogLinear(bias[:, None], layer.dense[..., None], degree, cross_terms)
        emissions, log_masses = _convert_to_unnormalized_mixtures(model)
    transition_scores = np.block([[layer.transitions + log_masses, end[:, None]], [start + log_masses, -np.inf]])
    log_transition_matrix = _normalize_transitions(transition_scores)
    return HMM(
        log_transition_matrix[-1, :-1], log_transition_matrix[:-1, :-1], emissions, log_transition_matrix[:-1, -1]
    )


def _infer_polynomial(term_count: int, dim: int | None) -> tuple[int, bool]:
    """Returns the degree of the polynomial with that many terms, and whether it has cross terms."""
    polynomial_by_term_count = {dim * (dim + 3) // 2: (2, True), 2 * dim: (2, False), dim: (1, False)} if dim else {}
    if term_count not in polynomial_by_term_count:
        raise InputError(f"{term_count} dense features are not a polynomial of degree 1 or 2 in dim={dim}")
    return polynomial_by_term_count[term_count]


def _normalize_transitions(scores: Float[np.ndarray, "states states"]) -> Float[np.ndarray, "states states"]:
    """Turns transition scores into log probabilities that rank the paths of any one length in the same way.

    The result is `log(M[a, b] v[b] / (rho v[a]))` for `M = exp(scores)` and its Perron pair `M v = rho v`. The last
    state is the sequence boundary. A state that is on no cycle through it gets a single transition to it.
    """
    from scipy.sparse.csgraph import connected_components

    _, component_ids = connected_components(scores > -np.inf, connection="strong")
    usable_states = np.flatnonzero(component_ids == component_ids[-1])
    if len(usable_states) < 2:
        raise InputError("the chain allows no sequence at all")
    log_probabilities = np.full(scores.shape, -np.inf)
    log_probabilities[:, -1] = 0
    usable_submatrix_index = np.ix_(usable_states, usable_states)
    log_probabilities[usable_submatrix_index] = _balance_rows(scores[usable_submatrix_index])
    return log_probabilities


def _balance_rows(scores: np.ndarray) -> np.ndarray:
    """Equalises the row sums. The Perron vector can exceed float64's range, so each round rescales by an estimate."""
    for _ in range(_MAX_BALANCING_ROUNDS):
        for _ in range(_BALANCING_STEPS_PER_ROUND):
            log_row_sums = np.logaddexp.reduce(scores, 1)
            if np.ptp(log_row_sums) < _BALANCING_TOLERANCE:
                return scores - log_row_sums[:, None]
            scores = scores - log_row_sums.mean() + (log_row_sums - log_row_sums[:, None]) / 2
        eigenvalues, eigenvectors = np.linalg.eig(np.exp(scores - scores.max()))
        log_perron_vector = np.log(np.maximum(np.abs(eigenvectors[:, eigenvalues.real.argmax()]), 1e-12))
        scores = scores + log_perron_vector - log_perron_vector[:, None]
    raise InputError("the weights are too extreme to be normalised in float64; train with a larger penalty")
