"""Chooses and configures the tagger for a training job, as `dscrf train` does.

A job trains one of five models, and each name has one meaning:

| Model | Estimator |
| --- | --- |
| `deep`, `stacked`, `linear` | `DeepCRF` with that preset |
| `crfpp` | `CRF` with a weight for every pair, as in CRF++. Inferred constraints apply only in decoding |
| `crfsuite` | `CRF` with a weight only for the pairs seen in training, as in CRFsuite |

The last two have no bias, start or end weights, and `c2` is 1.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

from dscrf_jax.errors import InputError
from dscrf_jax.estimators._crf import CRF
from dscrf_jax.estimators._deep import DeepCRF
from dscrf_jax.estimators._tagger import Tagger
from dscrf_jax.features import Pipeline, Template

Pairs = Literal["seen", "all"]


def create_tagger(
    preset: str | None = None,
    *,
    algorithm: str | None = None,
    pairs: Pairs | None = None,
    has_template: bool = False,
    stream: bool = False,
    **settings: Any,
) -> Tagger:
    """Creates the unfitted tagger for a training job.

    The result is a `DeepCRF` unless the job is linear and asks for a peer's model: through a template, `algorithm`,
    `stream` or `pairs="seen"`. It is then a `CRF`: CRF++'s model with `pairs="all"`, and CRFsuite's with `"seen"`.

    Args:
        preset: One of `PRESETS`. The default is `"linear"` with a template, `algorithm` or `stream`, else `"deep"`.
        algorithm: The training algorithm of a `CRF`.
        pairs: Which attribute-label pairs and transitions get a weight. For a `CRF`, the default is `"seen"` with
            `stream`, and else `"all"`.
        has_template: The features come from the user's CRF++ or Wapiti template.
        stream: The tagger will be trained with `fit_stream`.
        **settings: Further arguments of the estimator.

    Returns:
        The estimator. After fitting it, call `finalize_tagger`.

    Raises:
        InputError: `algorithm` is combined with a preset other than `"linear"`, or `stream` with `"stacked"`.

    Examples:
        >>> create_tagger("linear").preset
        'linear'
        >>> type(create_tagger("linear", pairs="seen")).__name__
        'CRF'
    """
    model_name = _select_model(preset, algorithm, pairs, has_template, stream)
    if model_name in ("crfpp", "crfsuite"):
        has_all_pairs = model_name == "crfpp"
        return CRF(algorithm, all_possible_states=has_all_pairs, all_possible_transitions=has_all_pairs, **settings)
    return DeepCRF(preset=model_name, pairs=pairs or DeepCRF.pairs, **settings)


def configure_warm_start(
    tagger: Tagger,
    *,
    template: Template | None = None,
    gazetteers: Mapping[str, Collection[str]] | None = None,
    stream: bool = False,
    **settings: Any,
) -> None:
    """Sets up a fitted tagger so that its next fit starts from its current weights.

    Args:
        tagger: The tagger, which is modified.
        template: A template that replaces the tagger's features.
        gazetteers: Phrase lists that are added to the tagger's own, by name.
        stream: The tagger will be trained with `fit_stream`.
        **settings: Arguments of the estimator to change.

    Raises:
        InputError: `stream` or a `checkpoint` is requested, and the tagger is not a `CRF`.
    """
    if not isinstance(tagger, CRF):
        if settings.get("checkpoint"):
            raise InputError(f"a warm start of a {type(tagger).__name__} does not support checkpoint")
        if stream:
            raise InputError(f"stream requires a CRF, but the model of the warm start is a {type(tagger).__name__}")
    merged_gazetteers = {**(tagger.gazetteers or {}), **(gazetteers or {})}
    tagger.set_params(warm_start=True, gazetteers=merged_gazetteers or None, **settings)
    if template is not None:
        tagger.set_params(features=template)


def finalize_tagger(
    tagger: Tagger,
    y: Sequence[Sequence[object]],
    *,
    file_pipeline: Pipeline | None = None,
    infer_constraints: bool = True,
) -> None:
    """Adds what prediction needs to a tagger that has just been fitted on a file.

    CRF++'s model is trained without constraints, so that it has CRF++'s objective and weights. It gets them here, so
    that it never predicts an invalid label sequence.

    Args:
        tagger: The fitted tagger, which is modified.
        y: Training label sequences that contain every label transition of the training data.
        file_pipeline: How the file was read, so that later files are read in the same way. Its `header`, `label_key`
            and `label_names` are copied, and its tokenizer if it has one.
        infer_constraints: Give CRF++'s model the constraints of the span scheme that `y` follows, if it has none.
    """
    is_crfpp_model = isinstance(tagger, CRF) and tagger.all_possible_states
    if infer_constraints and is_crfpp_model and tagger.constraints is None:
        tagger.constrain("auto", y)
    if file_pipeline is not None:
        tagger.pipeline_ = dataclasses.replace(
            tagger.pipeline_,
            header=list(file_pipeline.header),
            label_key=file_pipeline.label_key,
            label_names=list(file_pipeline.label_names),
            token_boundaries=file_pipeline.token_boundaries or tagger.pipeline_.token_boundaries,
        )


def _select_model(
    preset: str | None, algorithm: str | None, pairs: Pairs | None, has_template: bool, stream: bool
) -> str:
    """Returns the name of the model in this module's table."""
    requires_crf = algorithm is not None or stream
    if preset is None:
        preset = "linear" if requires_crf or has_template else DeepCRF.preset
    if preset != "linear":
        if algorithm is not None:
            raise InputError(f"preset must be 'linear' with algorithm, got {preset!r}")
        if stream and preset != "deep":
            raise InputError(f"preset must be 'linear' or 'deep' with stream, got {preset!r}")
        return preset
    if pairs == "seen" or (stream and pairs is None):
        return "crfsuite"
    return "crfpp" if requires_crf or has_template else "linear"
