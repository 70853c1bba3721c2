"""Reads the model files of CRFsuite and CRF++, and writes those of CRFsuite."""

import dataclasses
import itertools
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dscrf_jax import limits
from dscrf_jax._array_types import Float, Int
from dscrf_jax.batching import round_up, segment_offsets
from dscrf_jax.errors import DataWarning, InputError, ModelError, warn
from dscrf_jax.features import Template
from dscrf_jax.io import _cqdb
from dscrf_jax.io._atomic_file import replace_atomically
from dscrf_jax.io._text import read_lines
from dscrf_jax.serialization import PathLike

_SURROGATE_ESCAPE_PATTERN = re.compile("[\udc80-\udcff]")
_CRFSUITE_MAGIC = b"lCRF"
_CRFSUITE_MODEL_TYPE = b"FOMC"
_CRFSUITE_VERSION = 100
_CRFSUITE_HEADER = struct.Struct("<4sI4s9I")
_CRFSUITE_CHUNK_HEADER = struct.Struct("<4s2I")  # A tag, the size of the chunk, and its number of items.
_CRFSUITE_WORD_BYTES = 4
_CRFSUITE_MAX_FILE_BYTES = 2**32 - 1
_CRFSUITE_FEATURE = np.dtype([("type", "<u4"), ("source", "<u4"), ("label", "<u4"), ("weight", "<f8")])
_CRFSUITE_STATE_FEATURE = 0  # Its source is an attribute.
_CRFSUITE_TRANSITION_FEATURE = 1  # Its source is the previous label.
_CRFPP_SECTION_COUNT = 5


@dataclasses.dataclass(frozen=True)
class ImportedModel:
    """A linear-chain CRF that CRFsuite, CRF++ or Wapiti trained.

    Attributes:
        labels: The label names.
        attributes: The names of the attributes that score labels.
        attribute_weights: Their weights.
        transitions: The weights of label pairs, indexed by the previous and the current label.
        transition_attributes: For CRF++ and Wapiti, the names of the attributes that score label pairs.
        transition_attribute_weights: Their weights, or None if there are none.
        template: For CRF++ and Wapiti, the feature template.
        min_column_count: For CRF++ and Wapiti, the minimum number of columns of a token.
    """

    labels: list[str]
    attributes: list[str]
    attribute_weights: Float[np.ndarray, "attributes labels"]
    transitions: Float[np.ndarray, "labels labels"]
    transition_attributes: list[str] = dataclasses.field(default_factory=list)
    transition_attribute_weights: Float[np.ndarray, "transition_attributes label_pairs"] | None = None
    template: Template | None = None
    min_column_count: int = 0


class _CrfsuiteHeader(NamedTuple):
    magic: bytes
    file_size: int
    model_type: bytes
    version: int
    feature_count: int  # Not used: the count is read from the feature chunk.
    label_count: int
    attribute_count: int
    features_offset: int
    labels_offset: int
    attributes_offset: int
    label_references_offset: int
    attribute_references_offset: int


def read_crfsuite_model(path: PathLike, encoding: str = "utf-8") -> ImportedModel:
    """Reads CRFsuite's binary model file. Its weights are exact, whereas the text dump has six decimals.

    Args:
        path: The model file.
        encoding: The encoding of the label and attribute names. Undecodable bytes become surrogate escapes, as they do
            in feature dicts, and cause a `DataWarning`.

    Returns:
        The names and the float32 weights.

    Raises:
        InputError: The file is unreadable, is not a CRFsuite model, or exceeds a size limit.
    """
    try:
        model = _parse_crfsuite_model(Path(path).read_bytes(), encoding)
    except OSError as error:
        raise InputError(f"cannot read the file: {error.strerror}", file=path) from None
    except (ValueError, LookupError, struct.error) as error:
        raise InputError(f"not a usable CRFsuite model: {error}", file=path) from None
    if invalid_names := list(filter(_SURROGATE_ESCAPE_PATTERN.search, itertools.chain(model.labels, model.attributes))):
        warn(
            f"{len(invalid_names):,} names in {path} are not valid {encoding}, such as {invalid_names[0]!a:.60}, so "
            "only bytes features match them. To tag text, give the model's encoding (encoding= or --encoding)",
            DataWarning,
        )
    return model


def write_crfsuite_model(
    path: PathLike,
    labels: Sequence[str],
    attributes: Sequence[str],
    attribute_weights: Float[np.ndarray, "attributes labels"],
    transitions: Float[np.ndarray, "labels labels"],
) -> None:
    """Writes CRFsuite's binary model file atomically. Weights that are zero are omitted.

    Args:
        path: The output file.
        labels: The label names, which are written as UTF-8.
        attributes: The attribute names, which are written as UTF-8.
        attribute_weights: The finite weight of each attribute for each label.
        transitions: The finite weights of label pairs, indexed by the previous and the current label.

    Raises:
        ModelError: The format cannot hold a name, or the file would exceed 4 GiB.
        InputError: The file cannot be written.
    """
    try:
        label_names = _encode_names(labels, "label")
        attribute_names = _encode_names(attributes, "attribute")
    except ValueError as error:
        raise ModelError(f"cannot export to CRFsuite: {error}; rename it in the data, and train again") from None
    state_counts = np.count_nonzero(attribute_weights, 1)
    transition_counts = np.count_nonzero(transitions, 1)
    state_feature_count = int(state_counts.sum())
    feature_count = state_feature_count + int(transition_counts.sum())

    def compute_reference_size(feature_counts: Int[np.ndarray, " sources"]) -> int:
        return _CRFSUITE_CHUNK_HEADER.size + _CRFSUITE_WORD_BYTES * (
            2 * len(feature_counts) + int(feature_counts.sum())
        )

    labels_offset = _CRFSUITE_HEADER.size + _CRFSUITE_CHUNK_HEADER.size + feature_count * _CRFSUITE_FEATURE.itemsize
    attributes_offset = labels_offset + _cqdb.compute_chunk_size(label_names)
    attributes_end = attributes_offset + _cqdb.compute_chunk_size(attribute_names)
    label_references_offset = round_up(attributes_end, _CRFSUITE_WORD_BYTES)
    attribute_references_offset = label_references_offset + compute_reference_size(transition_counts)
    file_size = attribute_references_offset + compute_reference_size(state_counts)
    if file_size > _CRFSUITE_MAX_FILE_BYTES:
        raise ModelError(
            f"cannot export to CRFsuite: the file would have {file_size:,} bytes, and the format's limit is "
            f"{_CRFSUITE_MAX_FILE_BYTES:,}; train with c1 or min_freq for fewer weights"
        )
    header = _CrfsuiteHeader(
        magic=_CRFSUITE_MAGIC,
        file_size=file_size,
        model_type=_CRFSUITE_MODEL_TYPE,
        version=_CRFSUITE_VERSION,
        feature_count=0,  # CRFsuite also leaves it 0.
        label_count=len(labels),
        attribute_count=len(attributes),
        features_offset=_CRFSUITE_HEADER.size,
        labels_offset=labels_offset,
        attributes_offset=attributes_offset,
        label_references_offset=label_references_offset,
        attribute_references_offset=attribute_references_offset,
    )
    state_features = _build_features(_CRFSUITE_STATE_FEATURE, attribute_weights)
    transition_features = _build_features(_CRFSUITE_TRANSITION_FEATURE, transitions)
    with replace_atomically(path) as write_path, write_path.open("wb") as file:
        file.write(_CRFSUITE_HEADER.pack(*header))
        file.write(_build_chunk(b"FEAT", feature_count, np.concatenate([state_features, transition_features])))
        file.write(_cqdb.build_chunk(label_names))
        file.write(_cqdb.build_chunk(attribute_names))
        file.write(bytes(label_references_offset - attributes_end))
        file.write(_build_reference_chunk(b"LFRF", label_references_offset, transition_counts, state_feature_count))
        file.write(_build_reference_chunk(b"AFRF", attribute_references_offset, state_counts, 0))


def read_crfpp_model(path: PathLike, encoding: str = "utf-8") -> ImportedModel:
    """Reads the text model that CRF++'s `crf_learn -t` writes.

    Args:
        path: The model file, with five sections: header, labels, template, features and weights.
        encoding: The text encoding of the file.

    Returns:
        The names, the template and the float32 weights, multiplied by the model's cost factor.

    Raises:
        InputError: The file is unreadable, is not a CRF++ text model, or exceeds a size limit.
    """
    lines = [line.strip(" \t") for line in read_lines(path, encoding)]
    sections = [list(group) for has_text, group in itertools.groupby(lines, bool) if has_text]
    try:
        return _parse_crfpp_model(sections)
    except (ValueError, KeyError, IndexError, OverflowError) as error:
        raise InputError(f"not a usable CRF++ text model: {error}", file=path) from None


def _parse_crfsuite_model(model_bytes: bytes, encoding: str) -> ImportedModel:
    header = _CrfsuiteHeader(*_CRFSUITE_HEADER.unpack_from(model_bytes))
    if (header.magic, header.model_type, header.file_size) != (_CRFSUITE_MAGIC, _CRFSUITE_MODEL_TYPE, len(model_bytes)):
        raise ValueError("its header is not CRFsuite's, or the file is truncated")
    _, _, feature_count = _CRFSUITE_CHUNK_HEADER.unpack_from(model_bytes, header.features_offset)
    first_feature_offset = header.features_offset + _CRFSUITE_CHUNK_HEADER.size
    features = np.frombuffer(model_bytes, _CRFSUITE_FEATURE, feature_count, first_feature_offset)
    labels = _cqdb.parse_strings(model_bytes, header.labels_offset, header.label_count, encoding)
    attributes = _cqdb.parse_strings(model_bytes, header.attributes_offset, header.attribute_count, encoding) or [""]
    check_model_size(header.label_count, header.attribute_count)

    def build_weight_table(feature_type: int, row_count: int) -> Float[np.ndarray, "rows labels"]:
        weight_table = np.zeros((row_count, len(labels)), np.float32)
        selected_features = features[features["type"] == feature_type]
        weight_table[selected_features["source"], selected_features["label"]] = convert_to_float32(
            selected_features["weight"]
        )
        return weight_table

    state_weights = build_weight_table(_CRFSUITE_STATE_FEATURE, len(attributes))
    transitions = build_weight_table(_CRFSUITE_TRANSITION_FEATURE, len(labels))
    return ImportedModel(labels, attributes, state_weights, transitions)


def _encode_names(names: Sequence[str], kind: str) -> list[bytes]:
    """Converts the names of labels or attributes to distinct C strings. Surrogate escapes become their bytes."""
    encoded_names: dict[bytes, None] = {}
    for name in names:
        try:
            encoded_name = name.encode("utf-8", "surrogateescape")
        except UnicodeEncodeError:
            raise ValueError(f"the {kind} {name!a:.60} has no UTF-8 encoding") from None
        if b"\0" in encoded_name:
            raise ValueError(f"the {kind} {name!a:.60} contains a NUL character")
        if encoded_name in encoded_names:
            raise ValueError(f"two {kind}s have the name {name!a:.60}")
        encoded_names[encoded_name] = None
    return list(encoded_names)


def _build_features(feature_type: int, weight_table: Float[np.ndarray, "sources labels"]) -> np.ndarray:
    """Returns one feature per nonzero weight, sorted by source."""
    sources, labels = np.nonzero(weight_table)
    features = np.empty(len(sources), _CRFSUITE_FEATURE)
    features["type"] = feature_type
    features["source"] = sources
    features["label"] = labels
    features["weight"] = weight_table[sources, labels]
    return features


def _build_reference_chunk(
    tag: bytes, chunk_offset: int, feature_counts: Int[np.ndarray, " sources"], first_feature_id: int
) -> bytes:
    """Builds the index from a source to its features, whose ids are consecutive from `first_feature_id`.

    The chunk has the file offset of each source's list, and then the lists: a length followed by the feature ids.
    """
    source_count = len(feature_counts)
    first_feature_indices = segment_offsets(feature_counts)[:-1]
    feature_lists = np.insert(first_feature_id + np.arange(feature_counts.sum()), first_feature_indices, feature_counts)
    list_word_indices = source_count + first_feature_indices + np.arange(source_count)
    list_offsets = chunk_offset + _CRFSUITE_CHUNK_HEADER.size + _CRFSUITE_WORD_BYTES * list_word_indices
    return _build_chunk(tag, source_count, np.concatenate([list_offsets, feature_lists]).astype("<u4"))


def _build_chunk(tag: bytes, item_count: int, content: np.ndarray) -> bytes:
    chunk_size = _CRFSUITE_CHUNK_HEADER.size + content.nbytes
    return _CRFSUITE_CHUNK_HEADER.pack(tag, chunk_size, item_count) + content.tobytes()


def _parse_crfpp_model(sections: list[list[str]]) -> ImportedModel:
    if len(sections) != _CRFPP_SECTION_COUNT:
        raise ValueError(
            f"it has {len(sections)} sections, not {_CRFPP_SECTION_COUNT}; crf_learn -t writes the text model"
        )
    header_lines, labels, template_lines, feature_lines, weight_lines = sections
    header = {name: float(value) for name, value in map(str.split, header_lines)}
    weights = convert_to_float32(np.array(weight_lines, float) * header["cost-factor:"])
    if len(weights) != header["maxid:"]:
        raise ValueError(f"it has {len(weights):,} weights, but its header declares {header['maxid:']:,.0f}")

    # A feature has consecutive weights: one per label if its name starts with U, and one per label pair if with B.
    offset_by_feature = {name: int(offset) for offset, name in (line.split(" ", 1) for line in feature_lines)}
    constant_bigrams = [
        line for line in template_lines if line[0] == "B" and "%" not in line and line in offset_by_feature
    ]
    attributes = [name for name in offset_by_feature if name[0] == "U"]
    transition_attributes = [name for name in offset_by_feature if name[0] == "B" and name not in constant_bigrams]
    label_count = len(labels)
    check_model_size(label_count, len(attributes) + label_count * len(transition_attributes))

    def gather_weights(feature_names: list[str], weights_per_feature: int) -> Float[np.ndarray, "features width"]:
        weight_offsets = np.array([offset_by_feature[name] for name in feature_names], int)
        return weights[weight_offsets[:, None] + np.arange(weights_per_feature)]

    state_weights = gather_weights(attributes, label_count)
    transition_weights = gather_weights(transition_attributes, label_count**2)
    transitions = gather_weights(constant_bigrams, label_count**2).sum(0).reshape(label_count, -1)
    template = Template("\n".join(template_lines), "its template", dialect="crfpp")
    if not attributes:
        raise ValueError("it has no U feature")
    return ImportedModel(
        labels=labels,
        attributes=attributes,
        attribute_weights=state_weights,
        transitions=transitions,
        transition_attributes=transition_attributes,
        transition_attribute_weights=transition_weights if transition_attributes else None,
        template=template,
        min_column_count=max(template.columns(), default=0) + 1,
    )


def check_model_size(label_count: int, row_count: int) -> None:
    """Raises `ValueError` if a table of `row_count` by `label_count` weights exceeds a size limit."""
    if not 0 < label_count <= limits.MAX_LABELS or label_count * row_count > limits.MAX_TABLE_WEIGHTS:
        raise ValueError(
            f"it has {label_count:,} labels and {label_count * row_count:,} weights; the limits are 1 to "
            f"{limits.MAX_LABELS:,} labels, and {limits.MAX_TABLE_WEIGHTS:,} weights"
        )


def convert_to_float32(weights: Float[np.ndarray, " weights"]) -> Float[np.ndarray, " weights"]:
    """Raises `ValueError` if a weight is not finite in float32."""
    if not (np.abs(weights) < np.finfo(np.float32).max).all():
        raise ValueError("a weight is not finite")
    return weights.astype(np.float32)
