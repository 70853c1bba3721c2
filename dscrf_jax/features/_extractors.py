"""One extractor for each kind of input: dense arrays, feature dicts or lists, and raw tokens.

An extractor validates sequences and converts them to frames. `Pipeline` selects one by its `kind`, and adds the
vocabulary and the scaling. The default text features are a `TemplateExtractor` with `text_template`.
"""

import abc
import dataclasses
import functools
import itertools
import operator
from collections.abc import Mapping, Sequence

import numpy as np

from dscrf_jax._array_types import Int
from dscrf_jax.batching import segment_offsets
from dscrf_jax.columns import ColumnLayout
from dscrf_jax.errors import InputError
from dscrf_jax.features._cached_encoders import CachedDictEncoder, CachedEncoder, CachedTemplateEncoder
from dscrf_jax.features._dicts import check_has_known_key, read_dicts
from dscrf_jax.features._expansion import expand_template, look_up_template
from dscrf_jax.features._frames import Frames, Lengths, locate_frame
from dscrf_jax.features._gazetteer import Gazetteer
from dscrf_jax.features._key_checks import check_key_prefixes
from dscrf_jax.features._sequences import Sequences, TokenRows, join_tokens, read_arrays, to_token_rows
from dscrf_jax.features._step_tables import TableEncoder
from dscrf_jax.features._template import Template
from dscrf_jax.features._vocabulary import NamedFrames, Vocabulary
from dscrf_jax.unicode import normalize_nfc

_MIN_HASH_LOOKUP_TOKENS = 2000  # From this batch size on, looking up hashes is faster than building names.
WHOLE_VALUE_VIEWS = ("x", "X", "lower")


class Extractor(abc.ABC):
    """Converts one kind of input to frames. The defaults are those of input that has no token columns."""

    @abc.abstractmethod
    def encode(self, sequences: Sequences, lengths: Lengths, vocabulary: Vocabulary) -> Frames:
        """Returns the unscaled frames of the sequences, with the attribute indices of `vocabulary`."""

    @functools.cached_property
    def column_layout(self) -> ColumnLayout:
        """Implements `Pipeline.column_layout`."""
        return ColumnLayout(width=0)

    def find_current_token_slots(self) -> list[int]:
        """Implements `Pipeline.own_slots`."""
        return []

    def find_word_slots(self) -> dict[int, int]:
        """Implements `Pipeline.word_slots`."""
        return {}

    def create_cached_encoder(self, vocabulary: Vocabulary) -> CachedEncoder | None:
        """Implements `Pipeline.create_cached_encoder`."""
        return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ArrayExtractor(Extractor):
    """Reads `(time, dim)` arrays and DataFrames as dense features. `Pipeline` describes the fields."""

    dense_dim: int
    feature_names: Sequence[str]
    table_encoder: TableEncoder | None

    def encode(self, sequences: Sequences, lengths: Lengths, vocabulary: Vocabulary) -> Frames:
        if self.table_encoder is not None:
            sequences = self.table_encoder.encode(sequences)
        return Frames(lengths, read_arrays(sequences, lengths, self.dense_dim, self.feature_names))


@dataclasses.dataclass(frozen=True, kw_only=True)
class DictExtractor(Extractor):
    """Reads tokens that are feature dicts or lists of attribute names. `Pipeline` describes the fields."""

    vector_sizes: dict[str, int]
    key_prefixes: list[str]
    compose_unicode: bool
    decode_bytes: bool

    def encode(self, sequences: Sequences, lengths: Lengths, vocabulary: Vocabulary) -> Frames:
        tokens = join_tokens(sequences)
        attribute_names, frames, _ = read_dicts(tokens, lengths, self.vector_sizes, self.decode_bytes)
        if self.compose_unicode:
            attribute_names = normalize_strings(attribute_names)
        frames = vocabulary.encode(NamedFrames(frames, {"ids": attribute_names}))
        if not tokens or self.vector_sizes:  # `read_dicts` has already required the keys of the vectors.
            return frames
        if vocabulary.hash_bits:
            check_key_prefixes(attribute_names, self.key_prefixes)
        else:
            check_has_known_key(tokens, frames, vocabulary.names_by_field["ids"], self.decode_bytes)
        return frames

    def create_cached_encoder(self, vocabulary: Vocabulary) -> CachedEncoder:
        return CachedDictEncoder(vocabulary, self.compose_unicode)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TemplateExtractor(Extractor):
    """Applies a template to raw tokens: words, or rows of string columns. `Pipeline` describes the fields."""

    template_text: str
    column_count: int
    open_ended: bool
    label_column: int | None
    header: list[str]
    gazetteer_phrases: Mapping[str, list[str]]
    compose_unicode: bool

    def encode(self, sequences: Sequences, lengths: Lengths, vocabulary: Vocabulary) -> Frames:
        token_rows = to_token_rows(join_tokens(sequences), lengths)
        if len(token_rows) < _MIN_HASH_LOOKUP_TOKENS or vocabulary.hash_bits:
            return vocabulary.encode(self.extract_named_frames(token_rows, lengths))
        values_by_column = self._read_columns(token_rows, lengths)
        hash_index_by_field = vocabulary.hash_index_by_field
        ids, move_ids = look_up_template(
            self._template, values_by_column, lengths, hash_index_by_field["ids"], hash_index_by_field["move_ids"]
        )
        return _make_token_frames(lengths, ids, move_ids)

    def extract_named_frames(self, rows: TokenRows, lengths: Lengths) -> NamedFrames:
        """Returns the frames of the tokens, with the name of every attribute that the template generates."""
        state_expansion, transition_expansion = expand_template(
            self._template, self._read_columns(rows, lengths), lengths
        )
        frames = _make_token_frames(lengths, state_expansion.attribute_ids, transition_expansion.attribute_ids)
        return NamedFrames(
            frames, {"ids": state_expansion.attribute_names, "move_ids": transition_expansion.attribute_names}
        )

    @functools.cached_property
    def column_layout(self) -> ColumnLayout:
        # The template reads the gazetteers' tags as columns past `column_count`.
        feature_columns = sorted(column for column in self._template.columns() if column < self.column_count)
        return ColumnLayout(
            width=self.column_count,
            feature_columns=tuple(feature_columns),
            label_column=self.label_column,
            header=tuple(self.header),
            allows_extra_columns=self.open_ended,
        )

    def find_current_token_slots(self) -> list[int]:
        lines = self._template.lines
        return [slot for slot, line in enumerate(lines) if {macro.row for macro in line.macros} == {0}]

    def find_word_slots(self) -> dict[int, int]:
        slot_by_column = {}
        for slot, line in enumerate(self._template.lines):
            if len(line.macros) != 1:
                continue
            macro = line.macros[0]
            if macro.view in WHOLE_VALUE_VIEWS and macro.row == 0 and macro.column < self.column_count:
                slot_by_column[macro.column] = slot
        return slot_by_column

    def create_cached_encoder(self, vocabulary: Vocabulary) -> CachedEncoder | None:
        if self.gazetteer_phrases or not CachedTemplateEncoder.supports(self._template):
            return None
        hash_index = vocabulary.hash_index_by_field["ids"]
        return CachedTemplateEncoder(self._template, self.column_layout, hash_index, self.compose_unicode)

    @functools.cached_property
    def _template(self) -> Template:
        return Template(self.template_text, dialect="crfpp")

    @functools.cached_property
    def _gazetteers(self) -> list[Gazetteer]:
        return list(map(Gazetteer, self.gazetteer_phrases.values()))

    def _read_columns(self, rows: TokenRows, lengths: Lengths) -> dict[int, list[str]]:
        """Returns the values of all tokens in each column that the template reads."""
        index_by_column = self.column_layout.map_columns(len(rows[0]) if rows else self.column_count)
        values_by_column = {}
        for column, index in index_by_column.items():
            column_values = list(map(operator.itemgetter(index), rows))
            is_ascii = _join_strings(column_values, lengths).isascii()
            needs_composition = self.compose_unicode and not is_ascii
            values_by_column[column] = normalize_strings(column_values) if needs_composition else column_values
        for column, gazetteer in enumerate(self._gazetteers, self.column_count):
            words = values_by_column[min(index_by_column)]
            sentences = (words[start:stop] for start, stop in itertools.pairwise(segment_offsets(lengths)))
            values_by_column[column] = list(itertools.chain.from_iterable(map(gazetteer.marks, sentences)))
        return values_by_column


def normalize_strings(strings: list[str]) -> list[str]:
    """Returns the strings in Unicode normal form NFC."""
    if all(map(str.isascii, strings)):
        return strings
    return list(map(normalize_nfc, strings))


def _join_strings(column_values: list[str], lengths: Lengths) -> str:
    """Concatenates a token column, which is the fastest check that its values are strings. Raises `InputError`."""
    try:
        return "".join(column_values)
    except TypeError:
        frame_index = next(frame_index for frame_index, value in enumerate(column_values) if not isinstance(value, str))
        message = f"a token's columns must be strings, got {column_values[frame_index]!r}"
        raise InputError(message, **locate_frame(lengths, frame_index)) from None


def _make_token_frames(
    lengths: Lengths, ids: Int[np.ndarray, "frames slots"], move_ids: Int[np.ndarray, "frames move_slots"]
) -> Frames:
    """Builds frames, and clears `move_ids` in place at the first token of each sequence, which has no transition."""
    if move_ids.size:
        move_ids[segment_offsets(lengths)[:-1][lengths > 0]] = -1
    return Frames(lengths, ids=ids, move_ids=move_ids)
