"""Reads feature dicts and lists of attribute names as python-crfsuite does. Vector values become dense features."""

import itertools
import numbers
import sys
from collections.abc import Collection, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from dscrf_jax import limits
from dscrf_jax._array_types import Float, Int
from dscrf_jax.errors import InputError
from dscrf_jax.features._dataframes import NUMERIC_DTYPE_KINDS
from dscrf_jax.features._frames import Frames, Lengths, find_invalid_value, locate_frame, make_invalid_value_error
from dscrf_jax.features._key_checks import check_known_keys
from dscrf_jax.features._overflow import fill_slots
from dscrf_jax.features._sequences import Sequences, Token
from dscrf_jax.features._vocabulary import intern

FeatureItem = tuple[object, str | float]  # A feature's key, and its value.

_SCALAR_TYPES = frozenset({str, float, int, bool})
_CONTAINER_TYPES = (Mapping, list, tuple, set, frozenset)


class _InternedItems(NamedTuple):
    """The scalar features of all tokens.

    Attributes:
        item_counts: The number of items of each token.
        distinct_items: The distinct pairs of a key and a value.
        item_indices: For the concatenated items of all tokens, their index in `distinct_items`.
    """

    item_counts: Int[np.ndarray, " frames"]
    distinct_items: list[FeatureItem]
    item_indices: Int[np.ndarray, " items"]


def unwrap_item_sequences(sequences: Sequences) -> Sequences:
    """Replaces each `pycrfsuite.ItemSequence`, which is not iterable, by its list of feature dicts."""
    sequence_types = set(map(type, sequences))
    wrapper_types = {sequence_type for sequence_type in sequence_types if sequence_type.__name__ == "ItemSequence"}
    if not wrapper_types:
        return sequences
    unwrapped_sequences = []
    for index, sequence in enumerate(sequences):
        try:
            unwrapped_sequences.append(sequence.items() if type(sequence) in wrapper_types else sequence)
        except UnicodeDecodeError:
            message = "an ItemSequence only returns UTF-8 names; pass the feature dicts themselves"
            raise InputError(message, sequence_index=index) from None
    return unwrapped_sequences


def read_dicts(
    tokens: Sequence[Token], lengths: Lengths, vector_sizes: dict[str, int] | None, decode_bytes: bool = True
) -> tuple[list[str], Frames, dict[str, int]]:
    """Converts feature dicts or lists to frames.

    A string value `v` of the key `k` becomes the attribute `k:v` with the value 1. A number becomes the value of the
    attribute `k`.

    Args:
        tokens: The tokens of all sequences.
        lengths: The length of each sequence.
        vector_sizes: The expected size of each vector value by key, or None to infer the sizes.
        decode_bytes: Whether `bytes` keys are decoded as UTF-8. Otherwise their `repr` is the name.

    Returns:
        The attribute names, frames whose ids index them, and the size of each vector. There is one name per distinct
        pair of a key and a value, so a name can occur more than once.

    Raises:
        InputError: A token is malformed, a value is invalid, or a vector is missing or has the wrong size.
    """
    item_reader = _ItemReader(decode_bytes)
    interned_items = item_reader.read_tokens(tokens, lengths)
    if len(interned_items.item_indices) > limits.MAX_FEATURE_SLOTS:
        raise InputError(
            f"the tokens have {len(interned_items.item_indices):,} features in total; "
            f"the limit is {limits.MAX_FEATURE_SLOTS:,}"
        )
    attribute_names = list(itertools.starmap(name_attribute, interned_items.distinct_items))
    item_values = _read_values(interned_items, attribute_names, lengths)

    if vector_sizes is None:
        vector_sizes = {
            name: len(next(iter(item_reader.vectors_by_name[name].values())))
            for name in sorted(item_reader.vectors_by_name)
        }
    dense_features = _concatenate_vectors(item_reader.vectors_by_name, vector_sizes, lengths)

    slot_ids, overflow = fill_slots(interned_items.item_counts, interned_items.item_indices, item_values)
    slot_values = None if (item_values == 1).all() else item_values[slot_ids]
    return attribute_names, Frames(lengths, dense_features, slot_ids, slot_values, overflow=overflow), vector_sizes


def name_attribute(key: object, value: str | float) -> str:
    """Returns the name of the attribute of one item of a feature dict."""
    return f"{key}:{value}" if isinstance(value, str) else str(key)


def check_has_known_key(tokens: Sequence[Token], frames: Frames, attributes: Sequence[str], decode_bytes: bool) -> None:
    """Raises `InputError` if the tokens share no key with a model's `attributes`, which the ids of `frames` index."""
    if any(attributes) and frames.collect_ids().max() < 0:
        distinct_items = _ItemReader(decode_bytes).read_tokens(tokens, frames.lengths).distinct_items
        tokens_are_lists = not any(isinstance(token, Mapping) for token in tokens)
        check_known_keys([(str(key), value) for key, value in distinct_items], tokens_are_lists, attributes)


class _ItemReader:
    """Flattens tokens to items, and collects their vector values separately.

    Attributes:
        vectors_by_name: For each key that has vector values, the vector by frame index.
    """

    def __init__(self, decode_bytes: bool) -> None:
        self._decode_bytes = decode_bytes
        self.vectors_by_name: dict[str, dict[int, np.ndarray]] = {}

    def read_tokens(self, tokens: Sequence[Token], lengths: Lengths) -> _InternedItems:
        """Returns the scalar items of all tokens."""
        return self._read_flat_tokens(tokens) or self._read_nested_tokens(tokens, lengths)

    def _read_flat_tokens(self, tokens: Sequence[Token]) -> _InternedItems | None:
        """The fast path for flat dicts and lists of strings, which checks only the types of the distinct items.

        Returns None for any other input.
        """
        token_types = set(map(type, tokens))
        if token_types not in ({dict}, {list}):
            return None
        tokens_are_lists = token_types == {list}
        distinct_items: list[Any]
        try:
            item_lists = tokens if tokens_are_lists else map(dict.items, tokens)
            distinct_items, item_indices = intern(itertools.chain.from_iterable(item_lists))
        except TypeError:  # A nested value is unhashable.
            return None
        if tokens_are_lists:
            if not set(map(type, distinct_items)) <= {str, bytes}:
                return None
            distinct_items = [(name, 1) for name in distinct_items]
        item_types = set(map(type, itertools.chain.from_iterable(distinct_items)))
        if not item_types <= _SCALAR_TYPES | {bytes}:
            return None
        if bytes in item_types:
            distinct_items = [(self._decode_key(key), _decode_bytes(value)) for key, value in distinct_items]
        return _InternedItems(_count_items(tokens), distinct_items, item_indices)

    def _read_nested_tokens(self, tokens: Sequence[Token], lengths: Lengths) -> _InternedItems:
        """The general path, which flattens and validates one token at a time."""
        item_lists = []
        for frame_index, token in enumerate(tokens):
            try:
                item_lists.append(self._read_token(token, frame_index))
            except InputError as error:
                raise error.add_location(**locate_frame(lengths, frame_index)) from None
            except RecursionError:
                raise InputError("the features are nested too deeply", **locate_frame(lengths, frame_index)) from None
        distinct_items, item_indices = intern(itertools.chain.from_iterable(item_lists))
        return _InternedItems(_count_items(item_lists), distinct_items, item_indices)

    def _read_token(self, token: Token, frame_index: int) -> Collection[FeatureItem]:
        if type(token) is dict and _SCALAR_TYPES.issuperset(map(type, itertools.chain(token.values(), token))):
            return token.items()
        if not isinstance(token, _CONTAINER_TYPES):
            raise InputError(
                f"a token must be a feature dict or a list of strings, got {token!r:.80}. A sequence looks like "
                "[{'word': 'a'}, ...] or [['word=a', 'short'], ...]; for raw words, pass features='text'"
            )
        return self._flatten_container(token, "", frame_index)

    def _flatten_container(self, container: Collection[Any], key_prefix: str, frame_index: int) -> list[FeatureItem]:
        """Returns the items of a dict, list or set, with nested keys joined by `:`."""
        if not isinstance(container, Mapping):
            return _read_name_list(container, key_prefix)
        feature_items: list[FeatureItem] = []
        for key, value in container.items():
            feature_name = f"{key_prefix}{self._decode_key(key)}"
            if isinstance(value, str | float | int | bytes | numbers.Real | np.bool_):
                feature_items.append((feature_name, _decode_bytes(value)))
            elif _is_vector(value):
                self.vectors_by_name.setdefault(feature_name, {})[frame_index] = _read_vector(feature_name, value)
            elif isinstance(value, _CONTAINER_TYPES):
                feature_items += self._flatten_container(value, f"{feature_name}:", frame_index)
            else:
                raise InputError(
                    f"feature {feature_name!r} is {value!r}; expected a string, number, dict, list, set or vector"
                )
        return feature_items

    def _decode_key(self, key: object) -> object:
        return _decode_bytes(key) if self._decode_bytes else key


def _decode_bytes(value: Any) -> Any:
    """Decodes `bytes` as UTF-8, as CRFsuite compares names. Surrogate escapes keep invalid bytes distinct."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def _count_items(item_lists: Sequence[Sized]) -> Int[np.ndarray, " frames"]:
    return np.fromiter(map(len, item_lists), np.int64, len(item_lists))


def _read_name_list(feature_names: Collection[object], key_prefix: str) -> list[FeatureItem]:
    """Returns an item with the value 1 for each name. A set is sorted, so that the order is deterministic."""
    if isinstance(feature_names, set | frozenset):
        feature_names = sorted(feature_names, key=str)
    try:
        return [(key_prefix + _decode_bytes(name), 1) for name in feature_names]
    except TypeError:
        raise InputError(
            f"a list of features must hold strings, got {feature_names!r:.80}; pass dense frames as a NumPy array"
        ) from None


def _is_vector(value: object) -> bool:
    """Returns whether the value is an array, or a non-empty list or tuple of numbers."""
    if hasattr(value, "__array__"):
        return True
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(issubclass(element_type, numbers.Real) for element_type in set(map(type, value)))


def _read_vector(feature_name: str, value: object) -> np.ndarray:
    vector = np.asarray(value)
    if vector.ndim != 1 or vector.dtype.kind not in NUMERIC_DTYPE_KINDS:
        raise InputError(f"feature {feature_name!r} must be a vector of numbers, got {vector.dtype} {vector.shape}")
    return vector


def _read_values(
    interned_items: _InternedItems, attribute_names: list[str], lengths: Lengths
) -> Float[np.ndarray, " values"]:
    """Returns the validated value of each distinct item, followed by a 1 for the index -1 of an empty slot."""
    raw_values = [1 if isinstance(value, str) else value for _, value in interned_items.distinct_items] + [1]
    try:
        item_values = np.array(raw_values, float)
    except OverflowError:  # An integer that is too large for a float is reported as infinite.
        item_values = np.array([value if abs(value) <= sys.float_info.max else np.inf for value in raw_values], float)
    if invalid_position := find_invalid_value(item_values[:, None]):
        item_index, _ = invalid_position
        first_occurrence = np.argmax(interned_items.item_indices == item_index)
        frame_index = int(np.searchsorted(np.cumsum(interned_items.item_counts), first_occurrence, side="right"))
        raise make_invalid_value_error(
            locate_frame(lengths, frame_index), attribute_names[item_index], item_values[item_index]
        )
    return item_values


def _concatenate_vectors(
    vectors_by_name: Mapping[str, Mapping[int, np.ndarray]], vector_sizes: dict[str, int], lengths: Lengths
) -> Float[np.ndarray, "frames dim"] | None:
    """Returns the dense features of all frames, or None if `vector_sizes` is empty."""
    if not vector_sizes:
        return None
    missing_names = [name for name in vector_sizes if name not in vectors_by_name]
    if missing_names and lengths.any():
        raise InputError(
            f"no token has the vector {missing_names[0]!r}; the model expects the vector keys {list(vector_sizes)}"
        )
    dense_blocks = [
        _stack_vectors(name, size, vectors_by_name.get(name, {}), lengths) for name, size in vector_sizes.items()
    ]
    return np.concatenate(dense_blocks, 1)


def _stack_vectors(
    vector_name: str, vector_size: int, vector_by_frame: Mapping[int, np.ndarray], lengths: Lengths
) -> Float[np.ndarray, "frames size"]:
    """Returns the validated vectors of one key at every frame, with zeros where a token lacks the key."""
    stacked_vectors = np.zeros((lengths.sum(), vector_size))
    for frame_index, vector in vector_by_frame.items():
        if len(vector) != vector_size:
            message = f"vector {vector_name!r} has {len(vector)} values, expected {vector_size}"
            raise InputError(message, **locate_frame(lengths, frame_index))
        stacked_vectors[frame_index] = vector
    if invalid_position := find_invalid_value(stacked_vectors):
        raise make_invalid_value_error(
            locate_frame(lengths, invalid_position[0]), vector_name, stacked_vectors[invalid_position]
        )
    return stacked_vectors
