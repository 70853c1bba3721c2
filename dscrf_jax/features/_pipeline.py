"""`Pipeline`, which converts sequences to frames in the same way in training and in prediction, and its fitting."""

import dataclasses
import functools
import operator
from collections.abc import Collection, Mapping
from typing import Any, Literal

import numpy as np

from dscrf_jax._array_types import Int
from dscrf_jax.columns import ColumnLayout
from dscrf_jax.errors import InputError
from dscrf_jax.features._cached_encoders import CachedEncoder
from dscrf_jax.features._dataframes import check_no_extra_columns, find_column_names, match_columns
from dscrf_jax.features._dicts import read_dicts, unwrap_item_sequences
from dscrf_jax.features._extractors import (
    ArrayExtractor,
    DictExtractor,
    Extractor,
    TemplateExtractor,
    normalize_strings,
)
from dscrf_jax.features._frames import Frames, Lengths
from dscrf_jax.features._gazetteer import Gazetteer
from dscrf_jax.features._key_checks import collect_key_prefixes, merge_key_prefixes
from dscrf_jax.features._scaling import Scaling, fit_numeric_scaling, fit_scaling, scale_numeric_values
from dscrf_jax.features._sequences import (
    Sequences,
    is_dense_sequence,
    join_tokens,
    lengths_of,
    read_arrays,
    to_token_rows,
)
from dscrf_jax.features._step_tables import StepTable, TableEncoder, fit_table_encoder
from dscrf_jax.features._template import Template, text_template
from dscrf_jax.features._temporal import TemporalFeatures
from dscrf_jax.features._tokenizer import Tokenizer, fit_tokenizer
from dscrf_jax.features._vocabulary import NamedFrames, Vocabulary, fit_vocabulary
from dscrf_jax.serialization import Description, saved_as
from dscrf_jax.unicode import normalize_nfc
from dscrf_jax.validation import check_argument, check_integer

Features = Template | Literal["text"] | None
"""The `features` argument of a tagger: a template, the default text features, or None for dicts and arrays."""

VOCABULARY_FIELDS = {"ids": "attributes", "move_ids": "move_attributes"}
"""For each field of `Frames` that holds attribute indices, the field of `Pipeline` that holds their names."""

_MAX_HASH_BITS = 30
_GAZETTEER_ROW_OFFSETS = (-1, 0, 1)


@saved_as("Pipeline")
@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Everything that is needed to convert new sequences to a model's inputs.

    A pipeline is an immutable record of JSON values that is saved with the model. `fit_pipeline` creates one, and a
    fitted estimator has it as `pipeline_`. Encoding has three steps: the extractor for `kind` reads the sequences, the
    vocabulary maps attribute names to indices, and the scaling standardizes the numeric features.

    Attributes:
        kind: The kind of input: `"tokens"` (words or rows of string columns), `"dicts"` (feature dicts or lists of
            attribute names) or `"arrays"` (a `(time, dim)` array per sequence).
        attributes: The name of each sparse attribute. Frequent ones come first, which keeps their weights in cache.
        move_attributes: The name of each attribute of the transitions.
        dense_dim: The number of dense input features.
        vectors: For dicts, the size of each vector value by key, in the order of the dense features.
        template: For tokens, the template's `canonical_text`.
        columns: For tokens, the number of columns in training.
        open_ended: For tokens, whether `columns` is only a lower bound, as in an imported model.
        label_column: For tokens, the training column that held the label, if any. New tokens may omit it.
        header: For tokens from a file with named columns, the column names.
        gazetteers: For tokens, lists of phrases by name. Each appends a column of match tags for the template to read.
        scaling: The transform of the dense features, if any.
        hash_bits: If not 0, each attribute is named by this many bits of the CRC-32 of its name.
        feature_names: For arrays that were DataFrames in training, the column name of each dense feature.
        compose_unicode: Whether tokens and attribute names are converted to Unicode normal form NFC.
        token_boundaries: For tokens, the saved form of `tokenizer`.
        decode_bytes: Whether `bytes` keys of feature dicts are decoded as UTF-8. Otherwise their `repr` is the name.
        key_prefixes: For dicts with `hash_bits`, the feature keys, which the hashed names no longer show.
        numeric_names: For dicts, the numeric attributes that nearly every token has.
        numeric_scaling: The transform of the values of `numeric_names`.
        label_key: For a JSON training file, the key of its labels, if the user selected one.
        label_names: For a training file with integer labels, the name of each integer.
        table_encoding: For arrays that were time-series tables in training, the saved form of their encoder.
        temporal_features: For a sequence classifier, what `encode` appends to the scaled dense features, if anything.
    """

    kind: Literal["tokens", "dicts", "arrays"]
    attributes: list[str] = dataclasses.field(default_factory=list, repr=False)
    move_attributes: list[str] = dataclasses.field(default_factory=list, repr=False)
    dense_dim: int = 0
    vectors: dict[str, int] = dataclasses.field(default_factory=dict)
    template: str = dataclasses.field(default="", repr=False)
    columns: int = 0
    open_ended: bool = False
    label_column: int | None = None
    header: list[str] = dataclasses.field(default_factory=list)
    gazetteers: dict[str, list[str]] = dataclasses.field(default_factory=dict, repr=False)
    scaling: Scaling | None = dataclasses.field(default=None, repr=False)
    hash_bits: int = 0
    feature_names: list[str] = dataclasses.field(default_factory=list, repr=False)
    compose_unicode: bool = False
    token_boundaries: Description = dataclasses.field(default_factory=dict, repr=False)
    decode_bytes: bool = dataclasses.field(default=True, repr=False)
    key_prefixes: list[str] = dataclasses.field(default_factory=list, repr=False)
    numeric_names: list[str] = dataclasses.field(default_factory=list, repr=False)
    numeric_scaling: Scaling | None = dataclasses.field(default=None, repr=False)
    label_key: str | None = dataclasses.field(default=None, repr=False)
    label_names: list[str] = dataclasses.field(default_factory=list, repr=False)
    table_encoding: Description = dataclasses.field(default_factory=dict, repr=False)
    temporal_features: TemporalFeatures | None = dataclasses.field(default=None, repr=False)

    def encode(self, sequences: Sequences) -> Frames:
        """Converts new sequences to frames. Attributes that were not seen in training are dropped.

        Args:
            sequences: Sequences of the same kind as in training.

        Returns:
            The scaled frames of all sequences, concatenated.

        Raises:
            InputError: A sequence is malformed, or does not match the training data.
        """
        sequences = unwrap_item_sequences(sequences)
        frames = self._extractor.encode(sequences, lengths_of(sequences), self._vocabulary)
        frames = self.scale(self.fitting(frames))
        return frames if self.temporal_features is None else self.temporal_features(frames)

    def create_cached_encoder(self) -> CachedEncoder | None:
        """Creates a faster equivalent of `encode` for one short sequence, which caches the features that it has seen.

        Returns:
            The encoder, or None unless the features are sparse, unscaled and not hashed, and those of tokens depend
            only on views of their neighbors. A subclass gets None, since it may override a step of `encode`.
        """
        if type(self) is not Pipeline:
            return None
        if self.dense_dim or self.hash_bits or self.numeric_scaling is not None or not self.attributes:
            return None
        return self._extractor.create_cached_encoder(self._vocabulary)

    def fitting(self, frames: Frames) -> Frames:
        """Makes the sparse fields of frames conform to the vocabulary.

        Args:
            frames: Frames with this pipeline's attribute indices.

        Returns:
            Frames that have `ids` exactly if there are `attributes`, and `move_ids` exactly if there are
            `move_attributes`. A missing array is replaced by one empty slot per frame.
        """
        return dataclasses.replace(
            frames,
            ids=_default_to_empty_slots(frames.ids, frames.lengths) if self.attributes else None,
            values=frames.values if self.attributes else None,
            overflow=frames.overflow if self.attributes else None,
            move_ids=_default_to_empty_slots(frames.move_ids, frames.lengths) if self.move_attributes else None,
        )

    def scale(self, frames: Frames, is_training: bool = False) -> Frames:
        """Applies `scaling` and `numeric_scaling`.

        Args:
            frames: Unscaled frames.
            is_training: Whether to impute corrupt values first. In prediction they are only clipped.

        Returns:
            The scaled frames.
        """
        if self.numeric_scaling is not None:
            numeric_ids = self._vocabulary.find_attribute_ids(self.numeric_names)
            frames = scale_numeric_values(frames, numeric_ids, self.numeric_scaling, is_training)
        if self.scaling is None or frames.dense is None:
            return frames
        dense_features = self.scaling.fill_corrupt_values(frames.dense) if is_training else frames.dense
        return dataclasses.replace(frames, dense=self.scaling(dense_features))

    def scaled(
        self, frames: Frames, *form: Any, labels: Int[np.ndarray, " frames"] | None = None
    ) -> tuple["Pipeline", Frames]:
        """Fits the scaling to training frames, and applies it.

        Args:
            frames: Unscaled training frames.
            *form: The arguments `knots`, `degree` and `cross_terms` of `fit_scaling`.
            labels: `(frames,)` the class index of each frame, as for `fit_scaling`.

        Returns:
            This pipeline with the fitted scaling, and the scaled frames.
        """
        numeric_names, numeric_scaling = fit_numeric_scaling(frames, self.attributes, labels)
        pipeline = dataclasses.replace(self, numeric_names=numeric_names, numeric_scaling=numeric_scaling)
        if frames.dense is not None:
            scaling = fit_scaling(frames.dense, *form, labels=labels)  # type: ignore[misc]
            pipeline = dataclasses.replace(pipeline, scaling=scaling)
        return pipeline, pipeline.scale(frames, is_training=True)

    def after(self, earlier: "Pipeline", frames: Frames, min_freq: float) -> tuple["Pipeline", Frames]:
        """Merges this pipeline into that of an earlier fit, for a warm start.

        Args:
            earlier: The pipeline of the earlier fit. Its attributes keep their indices, and its scaling is reused.
            frames: This pipeline's unscaled training frames.
            min_freq: A new attribute is added if it occurs at least this many times in `frames`.

        Returns:
            The merged pipeline, and the frames with its indices and scaling.

        Raises:
            InputError: The pipelines are incompatible; see `check_like`.
        """
        pipeline, frames = self.align_dense_features(earlier, frames, "a warm start")
        named_frames = NamedFrames(
            frames, {field: names for field, names in self._vocabulary.names_by_field.items() if names}
        )
        new_names_by_field = fit_vocabulary(named_frames, min_freq).names_by_field
        merged_names_by_field = dict(earlier._vocabulary.names_by_field)
        for field, names in new_names_by_field.items():
            merged_names_by_field[field] = list(dict.fromkeys(merged_names_by_field[field] + names))
        pipeline = pipeline._with_attributes(merged_names_by_field).merge_key_prefixes(earlier)
        pipeline = pipeline.with_tokenizer(self.tokenizer.merge(earlier.tokenizer))
        # This vocabulary has no `hash_bits`, because the names in `named_frames` are already hashed.
        return pipeline, pipeline.fitting(Vocabulary(merged_names_by_field).encode(named_frames))

    def align_dense_features(
        self, earlier: "Pipeline", frames: Frames, operation_name: str
    ) -> tuple["Pipeline", Frames]:
        """Adopts the column order and the scaling of an earlier pipeline.

        Args:
            earlier: The pipeline to conform to.
            frames: This pipeline's unscaled training frames.
            operation_name: The subject of the error message, as for `check_like`.

        Returns:
            This pipeline with the earlier scaling, whose bounds are extended to `frames`, and the scaled frames.

        Raises:
            InputError: The pipelines are incompatible; see `check_like`.
        """
        if self.feature_names and earlier.feature_names and frames.dense is not None:
            column_indices = match_columns(self.feature_names, earlier.feature_names)
            check_no_extra_columns(self.feature_names, earlier.feature_names)
            frames = dataclasses.replace(frames, dense=frames.dense.take(column_indices, 1))
        pipeline = dataclasses.replace(
            self,
            feature_names=earlier.feature_names or self.feature_names,
            table_encoding=earlier.table_encoding,
            label_key=earlier.label_key,
            label_names=earlier.label_names,
            numeric_names=earlier.numeric_names,
            numeric_scaling=earlier.numeric_scaling,
        )
        pipeline.check_like(earlier, operation_name)
        if earlier.scaling is not None and frames.dense is not None:
            pipeline = dataclasses.replace(pipeline, scaling=earlier.scaling.extend_bounds(frames.dense))
        return pipeline, pipeline.scale(frames, is_training=True)

    def merge_key_prefixes(self, earlier: "Pipeline") -> "Pipeline":
        """Adds the `key_prefixes` of another pipeline.

        Args:
            earlier: The pipeline of earlier training data.

        Returns:
            This pipeline with the key prefixes of both.
        """
        return dataclasses.replace(self, key_prefixes=merge_key_prefixes(self.key_prefixes, earlier.key_prefixes))

    def check_has_features(self, min_freq: float) -> None:
        """Checks that there is at least one feature to train on.

        Args:
            min_freq: The frequency cutoff that was applied, for the error message.

        Raises:
            InputError: There are neither attributes nor dense features.
        """
        if not self.attributes and not self.dense_dim:
            raise InputError(f"no feature occurs {max(1, min_freq)} times or more, so there is nothing to learn from")

    def check_like(self, earlier: "Pipeline", what: str) -> None:
        """Checks that this pipeline's features can share a model with those of another.

        Args:
            earlier: The other pipeline.
            what: The subject of the error message, such as `"a warm start"`.

        Raises:
            InputError: The pipelines differ in `kind`, `dense_dim`, `vectors`, `hash_bits` or `feature_names`.
        """
        get_layout = operator.attrgetter("kind", "dense_dim", "vectors", "hash_bits")
        if get_layout(self) != get_layout(earlier):
            raise InputError(
                f"{what} needs the same kind of input, dense features and hash_bits: expected {earlier}, got {self}"
            )
        if self.feature_names and earlier.feature_names and self.feature_names != earlier.feature_names:
            raise InputError(f"{what} needs the columns {earlier.feature_names}, got {self.feature_names}")

    @property
    def column_layout(self) -> ColumnLayout:
        """The roles of the columns of the training tokens. It has no columns unless `kind` is `"tokens"`."""
        return self._extractor.column_layout

    def read_columns(self) -> list[int]:
        """Lists the token columns that the template reads.

        Returns:
            Column indices of the training data, in ascending order. The first is treated as the word. The list is
            empty unless `kind` is `"tokens"`.
        """
        return list(self.column_layout.feature_columns)

    def places(self, width: int) -> dict[int, int]:
        """Maps the training columns to those of new tokens, which may omit the label and unused columns.

        Args:
            width: The number of columns of the new tokens.

        Returns:
            For each of `read_columns()`, its index in a new token.

        Raises:
            InputError: No layout has this width.
        """
        if width not in self._column_indices_by_width:
            self._column_indices_by_width[width] = self.column_layout.map_columns(width)
        return self._column_indices_by_width[width].copy()

    def own_slots(self) -> list[int] | None:
        """Finds the slots of `Frames.ids` that depend only on the current token, and not on its neighbors.

        Returns:
            The slot indices, or None if there is no template or no such slot.
        """
        return self._extractor.find_current_token_slots() or None

    @functools.cached_property
    def word_slots(self) -> dict[int, int]:
        """For each column that has one, the slot of `Frames.ids` whose attribute is the token's whole value."""
        return self._extractor.find_word_slots()

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer that splits raw text as the training data is split."""
        return Tokenizer.from_description(self.token_boundaries)

    @functools.cached_property
    def table_encoder(self) -> TableEncoder | None:
        """What converts a `StepTable` to dense features, or None if the training sequences were not such tables."""
        return TableEncoder.from_description(self.table_encoding) if self.table_encoding else None

    def with_tokenizer(self, tokenizer: Tokenizer) -> "Pipeline":
        """Replaces the tokenizer.

        Args:
            tokenizer: The new tokenizer. With `hash_bits`, its `words` are not stored.

        Returns:
            A copy of this pipeline with that tokenizer.
        """
        if self.hash_bits:
            tokenizer = dataclasses.replace(tokenizer, words=[])
        return dataclasses.replace(self, token_boundaries=tokenizer.to_description())

    @functools.cached_property
    def _column_indices_by_width(self) -> dict[int, dict[int, int]]:
        return {}

    @functools.cached_property
    def _extractor(self) -> Extractor:
        return _EXTRACTOR_FACTORIES[self.kind](self)

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary({"ids": self.attributes, "move_ids": self.move_attributes}, self.hash_bits)

    def _with_attributes(self, names_by_field: Mapping[str, list[str]]) -> "Pipeline":
        """Returns a copy with these attribute names, which are keyed by the field of `Frames`."""
        return dataclasses.replace(
            self, attributes=names_by_field.get("ids", []), move_attributes=names_by_field.get("move_ids", [])
        )


def _default_to_empty_slots(ids: np.ndarray | None, lengths: Lengths) -> np.ndarray:
    return np.full((lengths.sum(), 1), -1, np.int32) if ids is None else ids


def _make_array_extractor(pipeline: Pipeline) -> ArrayExtractor:
    return ArrayExtractor(
        dense_dim=pipeline.dense_dim, feature_names=pipeline.feature_names, table_encoder=pipeline.table_encoder
    )


def _make_dict_extractor(pipeline: Pipeline) -> DictExtractor:
    return DictExtractor(
        vector_sizes=pipeline.vectors,
        key_prefixes=pipeline.key_prefixes,
        compose_unicode=pipeline.compose_unicode,
        decode_bytes=pipeline.decode_bytes,
    )


def _make_template_extractor(pipeline: Pipeline) -> TemplateExtractor:
    return TemplateExtractor(
        template_text=pipeline.template,
        column_count=pipeline.columns,
        open_ended=pipeline.open_ended,
        label_column=pipeline.label_column,
        header=pipeline.header,
        gazetteer_phrases=pipeline.gazetteers,
        compose_unicode=pipeline.compose_unicode,
    )


_EXTRACTOR_FACTORIES = {
    "arrays": _make_array_extractor,
    "dicts": _make_dict_extractor,
    "tokens": _make_template_extractor,
}


def fit_pipeline(
    sequences: Sequences,
    features: Features = None,
    min_freq: float = 0,
    label_column: int | None = None,
    gazetteers: Mapping[str, Collection[str]] | None = None,
    hash_bits: int | None = None,
) -> tuple[Pipeline, Frames]:
    """Learns the vocabulary of training sequences, and encodes them.

    Args:
        sequences: The training sequences. With `features`, a token is a word or a row of string columns. Without, a
            token is a feature dict or a list of attribute names, or a sequence is a `(time, dim)` array or DataFrame.
        features: A `Template`, `"text"` for the default text features, or None.
        min_freq: Attributes that occur fewer times are dropped.
        label_column: With `features`, the column that holds the label, which no feature may read.
        gazetteers: With `features`, lists of phrases by name. Each adds features for its matches; see `Gazetteer`.
        hash_bits: If set, attributes are merged by this many bits (1 to 30) of the CRC-32 of their names.

    Returns:
        The pipeline and the frames of `sequences`. Both are unscaled; `Pipeline.scaled` fits a scaling.

    Raises:
        InputError: An argument or a sequence is invalid, or no feature remains.

    Examples:
        >>> pipeline, frames = fit_pipeline([[{"word": "a"}, {"word": "b"}], [{"word": "b"}]])
        >>> pipeline.attributes, frames.ids.tolist()
        (['word:b', 'word:a'], [[1], [0], [0]])
        >>> pipeline.encode([[{"word": "a"}, {"word": "unseen"}]]).ids.tolist()
        [[1], [-1]]
    """
    sequences = unwrap_item_sequences(list(sequences))  # A pandas Series is indexed by label, not by position.
    lengths = lengths_of(sequences)
    if not lengths.any():
        raise InputError("there is nothing to train on: every sequence is empty")
    if hash_bits is not None:
        check_integer("hash_bits", hash_bits, 1, _MAX_HASH_BITS)
    hash_bits = int(hash_bits or 0)

    if features is not None:
        pipeline, named_frames = _fit_tokens(
            sequences, lengths, features, min_freq, label_column, gazetteers, hash_bits
        )
    elif gazetteers:
        raise InputError("gazetteers need features='text' or a Template; for feature dicts, use Gazetteer(...).marks")
    elif is_dense_sequence(sequences[int(np.flatnonzero(lengths)[0])]):
        pipeline, named_frames = _fit_arrays(sequences, lengths, hash_bits)
    else:
        pipeline, named_frames = _fit_dicts(sequences, lengths, hash_bits)

    frames, names_by_field = fit_vocabulary(named_frames, min_freq, hash_bits)
    pipeline = pipeline._with_attributes(names_by_field)
    pipeline.check_has_features(min_freq)
    return pipeline, pipeline.fitting(frames)


def _fit_arrays(sequences: Sequences, lengths: Lengths, hash_bits: int) -> tuple[Pipeline, NamedFrames]:
    """Returns the pipeline for dense arrays, and their frames."""
    if hash_bits:
        raise InputError(f"hash_bits must be None for sequences that are dense arrays, got {hash_bits}")
    table_encoding = {}
    if all(isinstance(sequence, StepTable) for sequence in sequences):
        table_encoder = fit_table_encoder(sequences)
        table_encoding = table_encoder.to_description()
        sequences = table_encoder.encode(sequences)
    feature_names = find_column_names(sequences)
    dense_features = read_arrays(sequences, lengths, None, feature_names)
    pipeline = Pipeline(
        "arrays", dense_dim=dense_features.shape[1], feature_names=feature_names, table_encoding=table_encoding
    )
    return pipeline, NamedFrames(Frames(lengths, dense_features), {})


def _fit_dicts(sequences: Sequences, lengths: Lengths, hash_bits: int) -> tuple[Pipeline, NamedFrames]:
    """Returns the pipeline for feature dicts, still without a vocabulary, and their frames."""
    attribute_names, frames, vector_sizes = read_dicts(join_tokens(sequences), lengths, None)
    attribute_names = normalize_strings(attribute_names)
    pipeline = Pipeline(
        "dicts",
        dense_dim=sum(vector_sizes.values()),
        vectors=vector_sizes,
        hash_bits=hash_bits,
        compose_unicode=True,
        key_prefixes=collect_key_prefixes(attribute_names) if hash_bits else [],
    )
    return pipeline, NamedFrames(frames, {"ids": attribute_names})


def _fit_tokens(
    sequences: Sequences,
    lengths: Lengths,
    features: Features,
    min_freq: float,
    label_column: int | None,
    gazetteers: Mapping[str, Collection[str]] | None,
    hash_bits: int,
) -> tuple[Pipeline, NamedFrames]:
    """Returns the pipeline for raw tokens, still without a vocabulary, and their frames."""
    token_rows = to_token_rows(join_tokens(sequences), lengths)
    column_count = len(token_rows[0])
    template = _resolve_template(features, column_count, label_column)
    pipeline = Pipeline(
        "tokens",
        template=normalize_nfc(template.canonical_text),
        columns=column_count,
        label_column=label_column,
        hash_bits=hash_bits,
        compose_unicode=True,
    )
    if gazetteers:
        pipeline = _add_gazetteers(pipeline, gazetteers)
    extractor = _make_template_extractor(pipeline)
    named_frames = extractor.extract_named_frames(token_rows, lengths)
    if feature_columns := extractor.column_layout.feature_columns:
        words = map(operator.itemgetter(feature_columns[0]), token_rows)
        pipeline = pipeline.with_tokenizer(fit_tokenizer(words, min_freq))
    return pipeline, named_frames


def _resolve_template(features: Features, column_count: int, label_column: int | None) -> Template:
    """Returns the template for `features`, and checks that it reads only existing columns other than the label."""
    if label_column is not None and not (0 <= label_column < column_count and column_count > 1):
        raise InputError(f"label_column is {label_column}, but tokens have {column_count} columns (indexed from 0)")
    if not isinstance(features, Template):
        check_argument(features == "text", "features", "None, 'text' or a Template", features)
        return text_template([column for column in range(column_count) if column != label_column])
    for column, line_number in features.columns().items():
        if column == label_column:
            message = f"column {column} holds the label"
        elif column >= column_count:
            message = f"column {column} does not exist: tokens have {column_count}"
        else:
            continue
        raise InputError(f"{message} (columns are indexed from 0)", file=features.source, line=line_number)
    return features


def _add_gazetteers(pipeline: Pipeline, gazetteers: Mapping[str, Collection[str]]) -> Pipeline:
    """Adds the gazetteers, and template lines that read their match tags at the token and its two neighbors."""
    if not isinstance(gazetteers, Mapping):
        raise InputError(f"gazetteers must be a dict from a name to a list of phrases, got {gazetteers!r:.80}")
    if not pipeline.read_columns():
        raise InputError("gazetteers need a template that reads at least one column")
    for gazetteer_name in gazetteers:
        check_argument(isinstance(gazetteer_name, str), "the name of a gazetteer", "a string", gazetteer_name)
    phrases_by_name = {gazetteer_name: Gazetteer(phrases).phrases for gazetteer_name, phrases in gazetteers.items()}
    template_lines = [pipeline.template]
    for column, gazetteer_name in enumerate(phrases_by_name, pipeline.columns):
        sanitized_name = " ".join(
            gazetteer_name.replace("%", " ").split()
        )  # A template line may hold no `%` or line break.
        template_lines += [
            f"Uin {sanitized_name}[{row_offset}]:%x[{row_offset},{column}]" for row_offset in _GAZETTEER_ROW_OFFSETS
        ]
    return dataclasses.replace(pipeline, template="\n".join(template_lines), gazetteers=phrases_by_name)
