"""Converts models of CRFsuite, CRF++ and Wapiti to taggers, and converts between HMMs and taggers."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from dscrf_jax import generative, io, model
from dscrf_jax.errors import InputError
from dscrf_jax.estimators._crf import CRF
from dscrf_jax.estimators._hidden import HiddenCRF
from dscrf_jax.estimators._tagger import Tagger
from dscrf_jax.features import Pipeline, Template
from dscrf_jax.generative import HMM, Discrete
from dscrf_jax.generative.standardization import compute_model_scaling, replace_zero_weights, scale_mixtures
from dscrf_jax.labels.constraints import AllowedTransitions
from dscrf_jax.labels.encoding import Label, collect_classes, encode_labels, to_list
from dscrf_jax.model import Constraints, LayerParams, LayerSpec, StackSpec
from dscrf_jax.optim import Result
from dscrf_jax.serialization import PathLike
from dscrf_jax.training import FittedStack

_WORD_PREFIX = "U:"
_WORD_TEMPLATE = Template(f"{_WORD_PREFIX}%x[0,0]\nB")
# The sources do not record how their training ended.
_CONVERTED_RESULT = Result(float("nan"), 0, "converged")


class _ConvertedLayer(NamedTuple):
    """The log-linear form of an HMM, with the pipeline and the tagger settings that produce its features."""

    pipeline: Pipeline
    params: LayerParams
    settings: dict[str, Any]


def from_crfsuite(model: object, encoding: str = "utf-8") -> CRF:
    """Converts a CRFsuite model.

    Args:
        model: A fitted `sklearn_crfsuite.CRF`, or the path of a CRFsuite model file.
        encoding: The encoding of the model's names, for tagging with text features. Under the default, bytes features
            match the model's bytes, whatever their encoding.

    Returns:
        A `CRF` with the same predictions.

    Raises:
        InputError: The file cannot be read, or is not a CRFsuite model.
    """
    path = model if isinstance(model, str | os.PathLike) else getattr(getattr(model, "modelfile", None), "name", None)
    if path is None:
        raise InputError(f"expected a fitted sklearn_crfsuite.CRF or a model file's path, got {model!r:.80}")
    peer_model = io.read_crfsuite_model(path, encoding)
    return CRF().set_stack(_convert_peer_model(peer_model, Pipeline("dicts", peer_model.attributes)))


def from_crfpp(path: PathLike, encoding: str = "utf-8") -> CRF:
    """Converts a CRF++ model.

    Args:
        path: The text model that `crf_learn -t` writes.
        encoding: The encoding of that file.

    Returns:
        A `CRF` with the same predictions. It takes raw tokens, and ignores the columns that it does not read.

    Raises:
        InputError: The file cannot be read, or is not a CRF++ text model.
    """
    return _convert_template_model(io.read_crfpp_model(path, encoding))


def from_wapiti(path: PathLike, encoding: str = "utf-8") -> CRF:
    """Converts a Wapiti model that was trained with a pattern file.

    Args:
        path: The model that `wapiti train` writes, of the type `crf` or `maxent`.
        encoding: The encoding of its training data.

    Returns:
        A `CRF` that takes raw tokens, and ignores the columns that it does not read. It has Wapiti's predictions,
        except where `%X` or a pattern reads non-ASCII characters, which Wapiti treats as bytes.

    Raises:
        InputError: The file cannot be read, is not a Wapiti model, or holds a MEMM or a model without patterns.
    """
    return _convert_template_model(io.read_wapiti_model(path, encoding))


def _convert_template_model(peer_model: io.ImportedModel) -> CRF:
    assert peer_model.template is not None
    pipeline = Pipeline(
        "tokens",
        peer_model.attributes,
        peer_model.transition_attributes,
        template=peer_model.template.text,
        columns=peer_model.min_column_count,
        open_ended=True,
    )
    crf = CRF(features=peer_model.template, all_possible_states=True, all_possible_transitions=True)
    return crf.set_stack(_convert_peer_model(peer_model, pipeline))


def from_hmm(
    hmm: HMM, labels: Sequence[Label] | None = None, symbols: Sequence[str | None] | None = None, **settings: Any
) -> Tagger:
    """Converts an HMM to a tagger with the same posteriors. Its `fit` starts from the converted weights.

    Args:
        hmm: An HMM with discrete or Gaussian mixture emissions.
        labels: The label of each HMM state. The default is its index.
        symbols: For discrete emissions, the word of each symbol. One entry may be None, for all other words.
        **settings: Further constructor arguments of the tagger, such as `c2`.

    Returns:
        A `CRF`, or a `HiddenCRF` if a label has several states or mixture components.

    Raises:
        InputError: `labels` or `symbols` does not match the HMM, or a discrete emission has probability 0.
    """
    if not isinstance(hmm, HMM):
        raise InputError(f"expected an HMM, such as the first of what fit_hmm returns, got a {type(hmm).__name__}")
    labels = list(to_list(range(len(hmm.start)) if labels is None else labels))
    if len(labels) != len(hmm.start):
        raise InputError(f"the HMM has {len(hmm.start)} states, but there are {len(labels)} labels")
    if isinstance(hmm.emissions, Discrete):
        pipeline, layer_params, feature_settings = _convert_discrete_hmm(hmm, symbols)
    else:
        pipeline, layer_params, feature_settings = _convert_gaussian_hmm(hmm)
    states, layer_params = _sort_states_by_label(layer_params, labels)

    # A transition with probability 0 becomes a constraint, since the weights of a CRF are finite.
    allowed_transitions = _find_possible_transitions(layer_params)
    finite_params = jax.tree.map(lambda weights: np.nan_to_num(weights, neginf=0), layer_params)
    spec = StackSpec(
        labels=len(states),
        layers=(LayerSpec(chain=True),),
        attributes=len(pipeline.attributes),
        dense_dim=0 if layer_params.dense is None else len(layer_params.dense),
        constraints=None if allowed_transitions.all() else Constraints.of(allowed_transitions),
    )
    tagger = _create_tagger(states, allowed_transitions)
    tagger.set_params(**{"warm_start": True, **feature_settings, **settings})
    return tagger.set_stack(FittedStack(states, pipeline, spec, (finite_params,), _CONVERTED_RESULT))


def to_hmm(tagger: Tagger) -> tuple[HMM, list[str | None] | None]:
    """Converts a single-layer tagger to an HMM with the same posteriors over its `states_`.

    The HMM does not clip frames, so the posteriors are equal only within `pipeline_.scaling.clip_bounds`.

    Args:
        tagger: A tagger that reads only the current word, as one from `from_hmm` does, or dense frames with a
            `degree` of at most 2.

    Returns:
        The HMM, and the `symbols` argument of `from_hmm` if it emits words, or otherwise None.

    Raises:
        InputError: The tagger has no equivalent HMM.
    """
    if not isinstance(tagger, Tagger):
        raise InputError(f"expected a CRF or a HiddenCRF, got a {type(tagger).__name__}")
    _, pipeline, spec, params, _ = tagger.get_stack()
    scaling = pipeline.scaling
    reads_words = pipeline.template == _WORD_TEMPLATE.text and not pipeline.hash_bits
    is_beyond_quadratic = scaling is not None and (scaling.expanded or scaling.degree > 2)
    reads_frames = pipeline.kind == "arrays" and not is_beyond_quadratic
    if len(params) > 1 or spec.layers[0].reads_neighbors or not (reads_words or reads_frames):
        raise InputError(
            "only a single layer is an HMM, over frames with no window, knots or degree above 2, or over the "
            f"Template({_WORD_TEMPLATE.text!r})"
        )
    layer_params = model.constrained(params[0], spec.constraints)
    if reads_words:
        # A last row of zeros is the symbol for all other words.
        padded_weights = np.pad(np.asarray(layer_params.sparse), ((0, 1), (0, 0)))
        words = [attribute.removeprefix(_WORD_PREFIX) for attribute in pipeline.attributes]
        return generative.crf_to_hmm(layer_params.replace(sparse=padded_weights)), [*words, None]
    hmm: Any = generative.crf_to_hmm(layer_params, pipeline.dense_dim)
    hmm = hmm.replace(feature_names=tuple(pipeline.feature_names))
    if scaling is not None:
        hmm = hmm.replace(emissions=hmm.emissions.mapped(scaling.scale, scaling.mean))
    return hmm, None


def _convert_peer_model(peer_model: io.ImportedModel, pipeline: Pipeline) -> FittedStack:
    spec = StackSpec(
        labels=len(peer_model.labels),
        layers=(LayerSpec(chain=True, bias=False),),
        attributes=len(peer_model.attributes),
        move_attributes=len(peer_model.transition_attributes),
    )
    layer_params = LayerParams().replace(
        sparse=peer_model.attribute_weights,
        transitions=peer_model.transitions,
        moves=peer_model.transition_attribute_weights,
    )
    return FittedStack(peer_model.labels, pipeline, spec, (layer_params,), _CONVERTED_RESULT)


def _convert_discrete_hmm(hmm: HMM, symbols: Sequence[str | None] | None) -> _ConvertedLayer:
    layer_params = generative.hmm_to_crf(hmm)
    log_emissions = np.asarray(layer_params.sparse)
    symbols = [] if symbols is None else list(symbols)
    words = [symbol for symbol in symbols if isinstance(symbol, str)]
    distinct_symbol_count = len(set(words)) + (None in symbols)
    if not words or not distinct_symbol_count == len(symbols) == len(log_emissions):
        raise InputError(f"symbols must be {len(log_emissions)} different strings, one of which may be None instead")
    if not np.isfinite(log_emissions).all():
        raise InputError("a CRF's weights are finite, and some state never emits some symbol: smooth the HMM")
    # An unknown word has no attribute, so its scores become the bias, and the other words' weights are relative to it.
    is_word = np.array([symbol is not None for symbol in symbols])
    bias = log_emissions[~is_word].sum(0)
    layer_params = layer_params.replace(sparse=log_emissions[is_word] - bias, bias=bias)
    pipeline = Pipeline("tokens", [_WORD_PREFIX + word for word in words], template=_WORD_TEMPLATE.text, columns=1)
    return _ConvertedLayer(pipeline, layer_params, {"features": _WORD_TEMPLATE})


def _convert_gaussian_hmm(hmm: HMM) -> _ConvertedLayer:
    mixtures = hmm.emissions
    assert isinstance(mixtures, generative.Mixtures)
    scaling = compute_model_scaling(mixtures)
    valid_bounds = generative.estimate_feature_ranges(mixtures).valid
    scaling = dataclasses.replace(
        scaling,
        degree=2,
        cross_terms=mixtures.full,
        clip_bounds=valid_bounds.tolist(),
        valid_bounds=valid_bounds.tolist(),
        fill_values=scaling.mean,
    )
    standardized_mixtures = scale_mixtures(scaling, replace_zero_weights(mixtures)[0])
    layer_params = generative.hmm_to_crf(hmm.replace(emissions=standardized_mixtures))
    pipeline = Pipeline("arrays", dense_dim=len(scaling.mean), scaling=scaling, feature_names=list(hmm.feature_names))
    return _ConvertedLayer(pipeline, layer_params, {"degree": 2, "cross_terms": mixtures.full})


def _sort_states_by_label(layer_params: LayerParams, labels: list[Label]) -> tuple[list[Label], LayerParams]:
    """Makes the states of each label adjacent. The layer has one state per mixture component of each HMM state."""
    classes = collect_classes(labels)
    component_count = len(np.asarray(layer_params.start)) // len(labels)
    class_indices = np.repeat(encode_labels(labels, classes), component_count)
    state_order = np.argsort(class_indices, kind="stable")
    sorted_params = jax.tree.map(lambda weights: np.asarray(weights)[..., state_order], layer_params)
    sorted_params = sorted_params.replace(transitions=sorted_params.transitions[state_order])
    return [classes[index] for index in class_indices[state_order]], sorted_params


def _find_possible_transitions(layer_params: LayerParams) -> AllowedTransitions:
    transitions, start, end = map(np.asarray, (layer_params.transitions, layer_params.start, layer_params.end))
    return np.block([[transitions, end[:, None]], [start, 0]]) > -np.inf


def _create_tagger(states: list[Label], allowed_transitions: AllowedTransitions) -> Tagger:
    """Returns an unfitted tagger whose settings keep these states and constraints in a further `fit`."""
    states_per_label = max(map(states.count, states))
    if states_per_label > 1:
        return HiddenCRF(states=states_per_label)
    labels_with_boundary = [*states, None]
    allowed_pairs = (
        None
        if allowed_transitions.all()
        else [
            (labels_with_boundary[row], labels_with_boundary[column])
            for row, column in np.argwhere(allowed_transitions)
        ]
    )
    return CRF(bias=True, all_possible_states=True, all_possible_transitions=True, constraints=allowed_pairs)
