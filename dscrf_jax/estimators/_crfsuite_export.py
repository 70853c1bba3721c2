"""Converts a linear tagger to CRFsuite's model, which has only attribute-label weights and transition weights.

The other weights are rewritten so that every label sequence keeps its probability:

- The bias of a label is added to the transitions into it, and to its start score.
- The start and the end scores are added to the weights of an attribute that only the first or the last token has.
- A forbidden transition gets a weight whose exponential is zero.
"""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from dscrf_jax import io
from dscrf_jax.batching import segment_offsets
from dscrf_jax.errors import DscrfWarning, ModelError, warn
from dscrf_jax.estimators._weights import build_axis_names
from dscrf_jax.features import WHOLE_VALUE_VIEWS, Pipeline, Template
from dscrf_jax.serialization import PathLike
from dscrf_jax.training import FittedStack, RawSequence

_FORBIDDEN_WEIGHT = -1e30  # It is finite in float32, so that `from_crfsuite` can read the file.
_MARKER_BY_ROW_OFFSET = {-1: "__BOS__", 1: "__EOS__"}  # The names in CRFsuite's examples.


class _BoundaryAttribute(NamedTuple):
    """An attribute of only the first or only the last token, which carries the start or the end scores.

    Attributes:
        name: The name of the attribute.
        token_index: 0 for the first token, and -1 for the last.
        scores: The score of each label, to be added to any weights that the attribute already has.
    """

    name: str
    token_index: int
    scores: Float[np.ndarray, " labels"]


class _ChainScores(NamedTuple):
    """The scores that do not depend on the observations, including the bias and the constraints."""

    transitions: Float[np.ndarray, "labels labels"]
    boundary_attributes: list[_BoundaryAttribute]


def export_stack(stack: FittedStack, path: PathLike, *, boundary_attributes: bool = False) -> None:
    """Implements `Estimator.export` for the format `"crfsuite"`."""
    _check_representable(stack)
    chain_scores = _convert_chain_scores(stack)
    marker_names = [name for name, _, _ in chain_scores.boundary_attributes if name in _MARKER_BY_ROW_OFFSET.values()]
    if marker_names and not boundary_attributes:
        raise ModelError(
            "cannot export to CRFsuite: the format has no bias, start or end scores, and no constraints on the first "
            "or last label. Pass boundary_attributes=True (--boundary_attributes) to store them in "
            f"{' and '.join(marker_names)}, and give CRFsuite __BOS__ at each first token and __EOS__ at each last one"
        )
    names, weights = _collect_attribute_weights(stack, chain_scores.boundary_attributes)
    io.write_crfsuite_model(path, list(map(str, stack.states)), names, weights, chain_scores.transitions)
    if stack.result.decoding == "posterior":
        warn(
            "this model predicts by posterior decoding (result_.decoding), and CRFsuite by Viterbi decoding, so "
            'their labels can differ; CRFsuite gives those of predict(X, decode="viterbi")',
            DscrfWarning,
        )


def extract_items(stack: FittedStack, X: Sequence[RawSequence]) -> list[list[dict[str, float]]]:
    """Implements `Estimator.extract_crfsuite_items`."""
    _check_representable(stack)
    frames = stack.pipeline.encode(list(X))
    items: list[dict[str, float]] = [{} for _ in range(frames.lengths.sum())]

    def add_values(frame_indices: np.ndarray, ids: np.ndarray, values: np.ndarray, names: Sequence[str]) -> None:
        for frame_index, attribute_id, value in zip(frame_indices.tolist(), ids.tolist(), values.tolist(), strict=True):
            if attribute_id >= 0:
                item = items[frame_index]
                item[names[attribute_id]] = item.get(names[attribute_id], 0.0) + value

    if frames.ids is not None:
        frame_indices = np.repeat(np.arange(len(items)), frames.ids.shape[1])
        values = np.ones(frames.ids.shape) if frames.values is None else frames.values
        add_values(frame_indices, frames.ids.ravel(), values.ravel(), stack.pipeline.attributes)
    if frames.overflow is not None:
        add_values(*frames.overflow, stack.pipeline.attributes)
    if frames.dense is not None:
        frame_indices, columns = np.nonzero(frames.dense)
        add_values(frame_indices, columns, frames.dense[frame_indices, columns], _get_dense_names(stack))

    item_sequences = [items[start:stop] for start, stop in itertools.pairwise(segment_offsets(frames.lengths))]
    for name, token_index, _ in _convert_chain_scores(stack).boundary_attributes:
        for item_sequence in filter(None, item_sequences):
            item_sequence[token_index][name] = 1.0
    return item_sequences


def _check_representable(stack: FittedStack) -> None:
    """Raises `ModelError`, with the cause and the remedy, if no CRFsuite model is equivalent to the stack."""
    pipeline, spec = stack.pipeline, stack.spec
    linear_remedy = "train a CRF (dscrf train --preset linear --pairs seen)"
    if spec.pooled:
        cause = "this model labels whole sequences, and CRFsuite labels tokens; serve it with dscrf_jax.load"
    elif len(spec.layers) > 1:
        cause = f"this model has {len(spec.layers)} layers, and the format holds one; {linear_remedy}"
    elif len(set(stack.states)) < len(stack.states):
        cause = f"this model has several states per label, and the format holds one; {linear_remedy}"
    elif spec.move_height(0):
        cause = "this model's transitions depend on features; train with a template whose B line has no macro"
    elif pipeline.hash_bits:
        cause = "this model stores hashes, and CRFsuite looks up attribute names; train without hash_bits"
    elif pipeline.table_encoding:
        cause = "this model imputes and encodes time-series tables, and CRFsuite cannot; train a CRF on numeric arrays"
    elif pipeline.scaling is not None or pipeline.numeric_scaling is not None:
        cause = (
            "this model clips and transforms numeric features, and CRFsuite uses values as given; "
            f"{linear_remedy} with degree=1"
        )
    elif spec.dense_dim and spec.layers[0].reads_neighbors:
        cause = "this model reads a window of frames; concatenate each window into one frame, and train a CRF"
    elif spec.constraints is not None and not _is_primitive(spec.constraints.allowed[:-1, :-1]):
        cause = (
            "this model's constraints keep some label from following another at arbitrarily large distances, so "
            "CRFsuite's marginals can underflow on long sequences; remove them with constrain(None)"
        )
    else:
        return
    raise ModelError(f"cannot export to CRFsuite: {cause}")


def _is_primitive(is_allowed: Bool[np.ndarray, "labels labels"]) -> bool:
    """Returns whether some number of transitions leads from every label to every label.

    CRFsuite has no log-domain recursion. If this does not hold, the forward probability of a label can underflow for
    good, although later tokens would make that label the most probable one.
    """
    max_exponent = (len(is_allowed) - 1) ** 2 + 1  # Wielandt's bound.
    is_reachable = is_allowed
    for _ in range(max_exponent.bit_length()):
        if is_reachable.all():
            break
        is_reachable = np.linalg.matrix_power(is_reachable.astype(np.float32), 2) > 0
    return bool(is_reachable.all())


def _convert_chain_scores(stack: FittedStack) -> _ChainScores:
    [layer] = stack.params
    label_count = stack.spec.labels
    bias, start, end = (
        np.zeros(label_count) if scores is None else np.asarray(scores, float)
        for scores in (layer.bias, layer.start, layer.end)
    )
    # The last row and column are the sequence boundary, as in `Constraints.allowed`.
    scores = np.block([[np.asarray(layer.transitions, float) + bias, end[:, None]], [start + bias, 0]])
    if stack.spec.constraints is not None:
        scores = np.where(stack.spec.constraints.allowed, scores, _FORBIDDEN_WEIGHT)
    boundary_attributes = [
        _BoundaryAttribute(_find_boundary_name(stack.pipeline, row_offset), token_index, boundary_scores)
        for row_offset, token_index, boundary_scores in ((-1, 0, scores[-1, :-1]), (1, -1, scores[:-1, -1]))
        if np.ptp(boundary_scores) > 0  # A score that all labels share changes no probability.
    ]
    return _ChainScores(scores[:-1, :-1], boundary_attributes)


def _find_boundary_name(pipeline: Pipeline, row_offset: int) -> str:
    """Returns an attribute that the template generates only if `row_offset` is outside the sequence, or a marker."""
    lines = Template(pipeline.template, dialect="crfpp").lines if pipeline.kind == "tokens" else []
    for line in lines:
        if len(line.macros) != 1:
            continue
        [macro] = line.macros
        if macro.row == row_offset and not macro.is_absolute and macro.view in WHOLE_VALUE_VIEWS:
            name = f"{'_x' if macro.is_wapiti else '_B'}{row_offset:+d}".join(line.literals)
            if not any(_can_generate(other_line.literals, name) for other_line in lines if other_line is not line):
                return name
    return _MARKER_BY_ROW_OFFSET[row_offset]


def _can_generate(literals: Sequence[str], name: str) -> bool:
    """Returns whether some macro values give the attribute `name` in the template line with these `literals`."""
    return re.fullmatch(".*".join(map(re.escape, literals)), name) is not None


def _get_dense_names(stack: FittedStack) -> list[str]:
    [axis_names] = build_axis_names(stack.spec, stack.pipeline, stack.states)
    return list(map(str, axis_names["dense"].rows))


def _collect_attribute_weights(
    stack: FittedStack, boundary_attributes: Sequence[_BoundaryAttribute]
) -> tuple[list[str], Float[np.ndarray, "attributes labels"]]:
    """Returns the attributes that have a nonzero weight, and their weights."""
    [layer] = stack.params
    pipeline = stack.pipeline
    names = pipeline.attributes[: stack.spec.sparse_height(0)] + _get_dense_names(stack)
    weight_tables = [np.asarray(table) for table in (layer.sparse, layer.dense) if table is not None]
    new_names = [name for name, _, _ in boundary_attributes if name not in names]
    names += new_names
    weights = np.concatenate([*weight_tables, np.zeros((len(new_names), stack.spec.labels), np.float32)])
    for name, _, scores in boundary_attributes:
        weights[names.index(name)] += scores

    rows = np.flatnonzero(weights.any(1)).tolist()
    names = [names[row] for row in rows]
    if pipeline.kind == "dicts" and pipeline.compose_unicode:
        # The pipeline converts names to NFC, and CRFsuite compares bytes, so each name also gets its NFD spelling.
        for name, row in list(zip(names, rows, strict=True)):
            if (decomposed_name := unicodedata.normalize("NFD", name)) != name:
                names.append(decomposed_name)
                rows.append(row)
    return names, weights[rows]
