"""Validates the structure of a user's sequences, and converts them to token rows or dense arrays."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dscrf_jax import limits
from dscrf_jax._array_types import Float
from dscrf_jax.errors import InputError, Location, locate_errors
from dscrf_jax.features._dataframes import (
    NUMBER_TYPES,
    NUMERIC_DTYPE_KINDS,
    convert_column,
    find_column_names,
    get_column_names,
    is_dataframe,
    read_dataframe,
)
from dscrf_jax.features._frames import Lengths, find_invalid_value, locate_frame, make_invalid_value_error

# User input before validation. A token is a word, a row of columns, a feature dict or a list of attribute names. A
# sequence is a collection of tokens, an array, a DataFrame or a `pycrfsuite.ItemSequence`.
type Token = Any
type RawSequence = Any
type Sequences = Sequence[RawSequence]
type TokenRows = Sequence[Sequence[str]]


def lengths_of(sequences: Sequences) -> Lengths:
    """Validates a list of sequences, and measures them.

    Args:
        sequences: Lists of tokens, or arrays of frames.

    Returns:
        `(sequences,)` the length of each sequence.

    Raises:
        InputError: An item is not a sequence, or is longer than `limits.MAX_SEQUENCE_TOKENS`.
    """
    for index, sequence in enumerate(sequences):
        if type(sequence) not in (list, np.ndarray) and not _is_sequence(sequence):
            message = f"X must be a list of sequences, each a list of tokens, got the item {sequence!r:.80}"
            raise InputError(message, sequence_index=index)
        if len(sequence) > limits.MAX_SEQUENCE_TOKENS:
            message = f"the sequence has {len(sequence):,} tokens; the limit is {limits.MAX_SEQUENCE_TOKENS:,}"
            raise InputError(message, sequence_index=index)
    return np.fromiter(map(len, sequences), np.int64, len(sequences))


def _is_sequence(value: object) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping)


def is_dense_sequence(sequence: RawSequence) -> bool:
    """Returns whether a non-empty sequence holds dense frames rather than tokens."""
    if is_dataframe(sequence):
        return True
    if hasattr(sequence, "__array__") and (dtype_kind := np.asarray(sequence).dtype.kind) != "O":
        return dtype_kind in NUMERIC_DTYPE_KINDS
    first_token = next(iter(sequence))
    if isinstance(first_token, list | tuple) or (isinstance(first_token, np.ndarray) and first_token.dtype == object):
        return any(isinstance(value, NUMBER_TYPES) for value in first_token)
    return hasattr(first_token, "__array__")


def join_tokens(sequences: Sequences) -> list[Token]:
    """Concatenates sequences of tokens.

    Args:
        sequences: Collections of tokens.

    Returns:
        The tokens of all sequences, in order.

    Raises:
        InputError: A sequence is a DataFrame, which would iterate over its columns.
    """
    for index, sequence in enumerate(sequences):
        if type(sequence) is not list and is_dataframe(sequence):
            raise InputError(
                "a DataFrame is read only as dense features, and this model reads tokens. Pass a list with one item "
                "for each row: a word, a list of columns or a feature dict",
                sequence_index=index,
            )
    return list(itertools.chain.from_iterable(sequences))


def to_token_rows(tokens: list[Token], lengths: Lengths) -> TokenRows:
    """Converts raw tokens to rows of equal width.

    Args:
        tokens: The tokens of all sequences: words, or rows of columns.
        lengths: `(sequences,)` the length of each sequence, for the location of an error.

    Returns:
        One row per token. A word becomes a row of one column.

    Raises:
        InputError: A token is empty, is not a word or a row, or differs in width from the first.
    """
    token_types = set(map(type, tokens))
    if token_types == {str}:
        return list(zip(tokens))
    if token_types <= {list, tuple} and len(set(map(len, tokens))) == 1 and tokens[0]:
        return tokens
    rows = [(token,) if isinstance(token, str) else token for token in tokens]
    for frame_index, row in enumerate(rows):
        if not isinstance(row, list | tuple | np.ndarray) or not len(row) or len(row) != len(rows[0]):
            message = f"expected a word, or as many columns as the first token, got {row!r:.80}"
            raise InputError(message, **locate_frame(lengths, frame_index))
    return rows


def read_arrays(
    sequences: Sequences, lengths: Lengths, dim: int | None, feature_names: Sequence[str] = ()
) -> Float[np.ndarray, "frames dim"]:
    """Validates sequences of dense frames, and concatenates them.

    Args:
        sequences: For each sequence, a `(time, dim)` array, nested list or DataFrame.
        lengths: `(sequences,)` the result of `lengths_of(sequences)`.
        dim: The expected number of features, or None to take it from the first sequence.
        feature_names: The DataFrame columns to read, in order. By default, those of the first DataFrame.

    Returns:
        `(frames, dim)` floating-point features, in at least single precision.

    Raises:
        InputError: A sequence has the wrong shape or columns, or a value is not a finite number.
    """
    feature_names = feature_names or find_column_names(sequences)
    frame_arrays = []
    for index, sequence in enumerate(sequences):
        if not lengths[index]:
            continue
        with locate_errors(sequence_index=index):
            frame_array = _convert_to_array(sequence, feature_names, "the frames differ in size")
            _check_frame_array(frame_array, dim)
        dim = frame_array.shape[1]
        frame_arrays.append(frame_array)
    if not frame_arrays:
        return np.zeros((0, dim or 0))
    dense_features = np.concatenate(
        frame_arrays, dtype=np.result_type(np.float32, *{frame_array.dtype for frame_array in frame_arrays})
    )
    if invalid_position := find_invalid_value(dense_features):
        frame_index, column = invalid_position
        feature_name = feature_names[column] if feature_names else column
        raise make_invalid_value_error(
            locate_frame(lengths, frame_index), feature_name, dense_features[frame_index, column]
        )
    return dense_features


def _check_frame_array(array: np.ndarray, dim: int | None) -> None:
    is_numeric_matrix = array.ndim == 2 and array.dtype.kind in NUMERIC_DTYPE_KINDS and array.size > 0
    if not is_numeric_matrix or (dim and array.shape[1] != dim):
        raise InputError(f"expected a (time, {dim or 'dim'}) array of numbers, got {array.dtype} {array.shape}")


def read_vectors(
    vectors: ArrayLike, dim: int | None = None, feature_names: Sequence[str] = (), model_name: str = "the model"
) -> Float[np.ndarray, "examples dim"]:
    """Validates independent feature vectors, such as the `X` of a scikit-learn classifier.

    Args:
        vectors: An `(examples, dim)` array, nested list or DataFrame.
        dim: The expected number of features, if it is known.
        feature_names: The DataFrame columns to read, in order. By default, all of them.
        model_name: The name of the estimator, for error messages.

    Returns:
        `(examples, dim)` floating-point features, in at least single precision.

    Raises:
        InputError: The input is sparse, has the wrong shape or columns, or a value is not a finite number.
    """
    if hasattr(vectors, "toarray"):
        raise InputError("sparse matrices are not supported; pass X.toarray()")
    feature_names = feature_names or get_column_names(vectors)
    try:
        vector_array = _convert_to_array(vectors, feature_names, "the vectors differ in size")
    except InputError as error:
        raise type(error)(error.cause, sequence_index=error.token_index, unit="row") from None
    if vector_array.shape == (0,) and dim:
        return np.zeros((0, dim))
    _check_vector_array(vector_array, dim, model_name)
    vector_array = vector_array.astype(np.result_type(np.float32, vector_array), copy=False)
    if invalid_position := find_invalid_value(vector_array):
        row, column = invalid_position
        feature_name = feature_names[column] if feature_names else column
        invalid_value = (
            "NaN" if np.isnan(vector_array[row, column]) else vector_array[row, column]
        )  # scikit-learn's checks expect "NaN".
        raise make_invalid_value_error(Location(sequence_index=row, unit="row"), feature_name, invalid_value)
    return vector_array


def _check_vector_array(array: np.ndarray, dim: int | None, model_name: str) -> None:
    """Checks the dtype and the shape. Each cause has the wording that scikit-learn's estimator checks require."""
    if array.dtype.kind == "c":
        message = "Complex data not supported"
    elif array.dtype.kind not in NUMERIC_DTYPE_KINDS:
        message = "Encode the features as numbers"
    elif array.ndim != 2:
        message = "Reshape your data to one row for each example"
    elif not array.shape[1]:
        message = f"X has 0 feature(s) (shape={array.shape}) while a minimum of 1 is required."
    elif dim and array.shape[1] != dim:
        message = f"X has {array.shape[1]} features, but {model_name} is expecting {dim} features as input"
    else:
        return
    raise InputError(
        f"expected an (examples, {dim or 'dim'}) array of numbers, got {array.dtype} {array.shape}. {message}"
    )


def _convert_to_array(rows: RawSequence, feature_names: Sequence[str], ragged_message: str) -> np.ndarray:
    """Converts a DataFrame, array or nested list to an array. The `token_index` of an error is the row."""
    if is_dataframe(rows):
        return read_dataframe(rows, feature_names)
    if isinstance(rows, list | tuple) and rows and hasattr(rows[0], "to_frame") and hasattr(rows[0], "index"):
        dataframe_type = type(rows[0].to_frame())  # The rows are pandas Series, which are aligned by their index.
        return read_dataframe(dataframe_type(list(rows)), feature_names)
    try:
        array = np.asarray(rows)
        if array.dtype == object and array.ndim == 1:  # For example, a Series of vectors.
            array = np.asarray(array.tolist())
    except ValueError:
        raise InputError(ragged_message) from None
    if array.dtype == object and array.ndim == 2 and array.size:
        return np.stack([convert_column(column, index) for index, column in enumerate(array.T)], 1)
    return array
