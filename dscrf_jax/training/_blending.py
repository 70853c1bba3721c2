"""Blends a deep stack with a linear CRF, and calibrates the blend and chooses its decoding on validation data.

Both models end in a chain over the same states, so a weighted sum of their scores is again one stack.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dscrf_jax import chain, jit, model
from dscrf_jax.model import Constraints, Inputs, LayerParams, Params, StackSpec
from dscrf_jax.training._measure import Decoding, find_errors
from dscrf_jax.training._padding import AttributePadding, pad_rows_to_bucket

_DEEP_WEIGHT_FRACTIONS = (0.0, 0.15, 0.3, 0.5, 0.7, 1.0)
_LOG_SCALE_BOUNDS = (-3.0, 1.0)  # Inverse temperatures from 1/8 to 2.
_LOG_SCALE_TOLERANCE = 0.03
# A stack that reads the context has already smoothed its scores, so its chain often smooths too much on new data.
_TRANSITION_FACTORS = (1.0, 0.7, 0.5, 0.35)
_MIN_TRANSITION_FACTOR_GAIN = 0.002  # A fraction of the Brier score.
_TRANSITION_WEIGHT_NAMES = ("transitions", "start", "end", "moves")
# The weight of the relative loss beside the relative error count. Errors are few, so the loss stabilizes the choice.
_RELATIVE_LOSS_WEIGHT = 0.5
_MAX_FRAMES = 32_768
_MAX_TRANSITION_SCORES = 2**26


class BlendWeights(NamedTuple):
    """The factors of the two models' scores, and a further factor of the transition scores of both."""

    deep: float
    linear: float
    transitions: float = 1.0


class TopScores(NamedTuple):
    """A model's emissions on validation data, and the weights of its chain."""

    emissions: Float[np.ndarray, "rows time states"]
    chain_params: LayerParams


class ScoredFold(NamedTuple):
    """Packed validation data, and the scores of two models that were trained without it."""

    inputs: Inputs
    labels: np.ndarray
    deep: TopScores
    linear: TopScores
    paths: Int[np.ndarray, "rows time"] | None = None  # The answers to evaluate, instead of the most probable labels.


class Calibration(NamedTuple):
    """A scaled blend, with weighted sums over the validation frames."""

    weights: BlendWeights
    marginal_loss: float
    brier_score: float
    error_count: float
    overconfidence: float  # The errors minus the number that the marginals expect.


def sample_validation_rows(spec: StackSpec, inputs: Inputs, labels: np.ndarray) -> tuple[Inputs, np.ndarray]:
    """Limits the size of packed data, preferring rows with unmasked frames. The shapes do not depend on the mask."""
    row_count, row_length = inputs.live.shape
    max_frames = min(_MAX_FRAMES, _MAX_TRANSITION_SCORES // spec.labels**2) if spec.move_attributes else _MAX_FRAMES
    row_order = np.random.default_rng(0).permutation(row_count)
    is_empty = ~np.asarray(inputs.live).any(1)
    rows = row_order[np.argsort(is_empty[row_order], kind="stable")][: max(1, max_frames // row_length)]
    return pad_rows_to_bucket(inputs.take_rows(rows), labels[rows])


def compute_top_scores(spec: StackSpec, params: Params, inputs: Inputs) -> TopScores:
    """Runs a model's layers once, so that each blend only needs to run the chain."""
    padding = AttributePadding(spec)
    emissions = np.asarray(_compute_top_emissions(padding.spec, padding.pad_params(params), inputs))
    return TopScores(emissions, jax.device_get(params[-1].replace(sparse=None, dense=None, bias=None)))


def choose_blend(
    spec: StackSpec, folds: Sequence[ScoredFold], has_span_labels: bool, calibrates_transitions: bool = True
) -> tuple[BlendWeights, Decoding]:
    """Returns the calibrated blend with the best combination of errors and loss, and its decision rule.

    Span labels get Viterbi decoding, and the scale with the lowest loss, since a span's confidence depends on several
    labels. Other labels get the transition factor with the lowest Brier score, the rule with fewer errors, and the
    scale at which the mean probability of its answers equals their accuracy. Ties go to the linear model and to Viterbi
    decoding, which are faster.
    """
    # With sparse features, the linear model reads attributes that the deep stack does not, so it is never left out.
    deep_fractions = [fraction for fraction in _DEEP_WEIGHT_FRACTIONS if fraction < 1 or not spec.attributes]
    candidates = [calibrate_blend(spec, folds, BlendWeights(fraction, 1 - fraction)) for fraction in deep_fractions]
    metrics = np.array([(candidate.marginal_loss, candidate.error_count) for candidate in candidates])
    ranks = metrics / np.maximum(metrics[0], 1) @ [_RELATIVE_LOSS_WEIGHT, 1]
    best_index = np.nan_to_num(ranks, nan=np.inf).argmin()
    if has_span_labels:
        return candidates[best_index].weights, "viterbi"

    weights = BlendWeights(deep_fractions[best_index], 1 - deep_fractions[best_index])
    if calibrates_transitions:
        weights = _choose_transition_factor(spec, folds, weights)
    # The scale does not change the Viterbi paths.
    viterbi_folds = [
        fold._replace(paths=np.asarray(_decode_viterbi(spec.constraints, *_blend_scores(fold, weights))))
        for fold in folds
    ]
    viterbi_blend, posterior_blend = (
        calibrate_blend(spec, rule_folds, weights, lambda blend: abs(blend.overconfidence))
        for rule_folds in (viterbi_folds, folds)
    )
    if posterior_blend.error_count < viterbi_blend.error_count:
        return posterior_blend.weights, "posterior"
    return viterbi_blend.weights, "viterbi"


def _choose_transition_factor(spec: StackSpec, folds: Sequence[ScoredFold], weights: BlendWeights) -> BlendWeights:
    """Returns `weights` with its transition factor lowered for as long as that improves the Brier score."""
    best_weights = weights
    best_score = np.inf
    for factor in _TRANSITION_FACTORS:
        weights = best_weights._replace(transitions=factor)
        score = calibrate_blend(spec, folds, weights, lambda blend: blend.brier_score).brier_score
        if not score < (1 - _MIN_TRANSITION_FACTOR_GAIN) * best_score:
            break
        best_weights, best_score = weights, score
    return best_weights


def calibrate_blend(
    spec: StackSpec,
    folds: Sequence[ScoredFold],
    weights: BlendWeights,
    get_cost: Callable[[Calibration], float] = lambda blend: blend.marginal_loss,
) -> Calibration:
    """Scales both models' weights by the factor that gives the lowest cost."""
    from scipy.optimize import minimize_scalar

    @functools.cache
    def evaluate_scale(log_scale: float) -> Calibration:
        scale = float(2**log_scale)
        scaled_weights = weights._replace(deep=weights.deep * scale, linear=weights.linear * scale)
        fold_metrics = [
            _measure_marginals(spec.constraints, *_blend_scores(fold, scaled_weights), fold.labels, fold.paths)
            for fold in folds
        ]
        return Calibration(scaled_weights, *np.sum(fold_metrics, axis=0, dtype=float).tolist())

    minimum = minimize_scalar(
        lambda log_scale: get_cost(evaluate_scale(log_scale)),
        bounds=_LOG_SCALE_BOUNDS,
        options={"xatol": _LOG_SCALE_TOLERANCE},
    )
    return min(evaluate_scale(0.0), evaluate_scale(minimum.x), key=get_cost)  # A constant cost keeps the scale 1.


def scale_layer(layer_params: LayerParams, factor: float, transition_factor: float) -> LayerParams:
    """Multiplies every weight of a layer by `factor`, and those of its chain also by `transition_factor`."""
    layer_params = jax.tree.map(lambda weights: factor * np.asarray(weights), layer_params)
    transition_weights = {name: getattr(layer_params, name) for name in _TRANSITION_WEIGHT_NAMES}
    return layer_params.replace(**jax.tree.map(lambda weights: transition_factor * weights, transition_weights))


def blend_params(deep_params: Params, linear_params: LayerParams, weights: BlendWeights) -> Params:
    """Returns the deep stack with a top layer that also reads the observations, as the linear CRF does."""
    return (*deep_params[:-1], _blend_layers(deep_params[-1], linear_params, weights))


def _blend_layers(deep_params: LayerParams, linear_params: LayerParams, weights: BlendWeights) -> LayerParams:
    deep_params = scale_layer(deep_params, weights.deep, weights.transitions)
    linear_params = scale_layer(linear_params, weights.linear, weights.transitions)
    summed_weights = {
        name: getattr(deep_params, name) + getattr(linear_params, name)
        for name in ("bias", "transitions", "start", "end")
        if getattr(linear_params, name) is not None
    }
    dense_tables = [table for table in (linear_params.dense, deep_params.dense) if table is not None]
    return linear_params.replace(dense=np.concatenate(dense_tables) if dense_tables else None, **summed_weights)


def _blend_scores(fold: ScoredFold, weights: BlendWeights) -> tuple[np.ndarray, LayerParams, Inputs]:
    """Returns the emissions and the chain of a blend, and the inputs without the features that the emissions hold."""
    return (
        weights.deep * fold.deep.emissions + weights.linear * fold.linear.emissions,
        _blend_layers(fold.deep.chain_params, fold.linear.chain_params, weights),
        fold.inputs.replace(dense=None, ids=None, values=None, overflow=None),
    )


@functools.partial(jit.quick_jit, static_argnums=0)
def _compute_top_emissions(spec: StackSpec, params: Params, inputs: Inputs) -> Float[Array, "rows time states"]:
    return model.activations(spec, params, inputs).emissions[-1]


@functools.partial(jit.quick_jit, static_argnums=0)
def _measure_marginals(
    constraints: Constraints | None,
    emissions: Array,
    params: LayerParams,
    inputs: Inputs,
    labels: Array,
    paths: Array | None,
) -> tuple[Array, Array, Array, Array]:
    """Returns the metrics of `Calibration`, in the order of its fields."""
    log_marginals = model.layer_posteriors(model.constrained(params, constraints), inputs, emissions, log=True)
    loss = -model.frame_log_likelihood(LayerParams(), inputs, log_marginals, labels).sum()
    answers = log_marginals.argmax(-1) if paths is None else paths
    is_error = find_errors(answers, labels)
    error_probabilities = -jnp.expm1(jnp.take_along_axis(log_marginals, answers[..., None], -1)[..., 0])
    # A frame with several candidate labels has no single answer whose probability could be checked.
    is_known = labels.sum(-1) == 1 if labels.dtype == bool else True
    targets = labels if labels.dtype == bool else jax.nn.one_hot(labels, log_marginals.shape[-1])
    squared_errors = jnp.square(jnp.exp(log_marginals) - targets).sum(-1)
    return (
        loss,
        _sum_weighted(is_known * squared_errors, inputs),
        _sum_weighted(is_error, inputs),
        _sum_weighted(is_known * (is_error - error_probabilities), inputs),
    )


@functools.partial(jit.quick_jit, static_argnums=0)
def _decode_viterbi(constraints: Constraints | None, emissions: Array, params: LayerParams, inputs: Inputs) -> Array:
    params = model.constrained(params, constraints)
    paths, _ = chain.viterbi(emissions, model.layer_transitions(params, inputs), **model.chain_keywords(params, inputs))
    return paths


def _sum_weighted(frame_values: Array, inputs: Inputs) -> Float[Array, ""]:
    for weights in (inputs.weights, inputs.frame_weights):
        if weights is not None:
            frame_values = frame_values * weights
    return jnp.where(inputs.live, frame_values, 0.0).sum()
