"""Detects the format of a corpus file, and reads its sequences and labels."""

import itertools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from dscrf_jax.errors import InputError
from dscrf_jax.features import get_column_names
from dscrf_jax.io._conll import ColumnReader, ConlluReader
from dscrf_jax.io._crfsuite import CrfsuiteReader
from dscrf_jax.io._json import JsonReader, find_conflicting_label_keys
from dscrf_jax.io._label_names import read_label_names, replace_label_indices
from dscrf_jax.io._layout import find_label_column, find_unlabeled_columns
from dscrf_jax.io._malformed_lines import MalformedLines
from dscrf_jax.io._parquet import is_parquet_file, stream_parquet_blocks
from dscrf_jax.io._raw_text import TextReader
from dscrf_jax.io._reader import Label, Reader, Sentence
from dscrf_jax.io._series_files import SeriesReader
from dscrf_jax.io._table import TableReader
from dscrf_jax.io._text import get_source_name, stream_line_blocks
from dscrf_jax.io._time_series import TimeSeries, convert_dataframe, split_table
from dscrf_jax.serialization import PathLike
from dscrf_jax.validation import check_argument, check_choice

FORMATS: dict[str, type[Reader]] = {
    "columns": ColumnReader,
    "conllu": ConlluReader,
    "crfsuite": CrfsuiteReader,
    "jsonl": JsonReader,
    "series": SeriesReader,
    "table": TableReader,
    "text": TextReader,
}

_DETECTION_ORDER = ("jsonl", "conllu", "table", "series", "crfsuite")
_FORMAT_BY_SUFFIX = {".conllu": "conllu", ".crfsuite": "crfsuite", ".csv": "table", ".jsonl": "jsonl", ".json": "jsonl"}
_HEAD_LINE_COUNT = 500


def read_columns(path: PathLike, encoding: str = "utf-8") -> list[list[list[str]]]:
    """Reads every column of a column file, a CoNLL-U file or a table.

    The label stays in the tokens. Remove it, pass `label_column` to the tagger, or use `read_corpus` instead.

    Args:
        path: A plain or gzipped file, or `-` for standard input.
        encoding: The text encoding of the file.

    Returns:
        The sentences. A sentence is a list of tokens, and a token is the list of its columns.

    Raises:
        InputError: The file is unreadable or malformed.
    """
    return [sentence.tokens for sentence in open_corpus(path, encoding=encoding) if sentence.tokens]


def read_corpus(
    path: PathLike,
    format: str | None = None,
    encoding: str = "utf-8",
    label_column: int | str | None = None,
    label_names: PathLike | Sequence[str] | None = None,
    skip_malformed: bool = False,
) -> tuple[list[Any], list[list[Label]], list[float]]:
    """Reads a labeled file in any format, with the label column that `dscrf train` would choose.

    Args:
        path: A plain or gzipped file, or `-` for standard input.
        format: `"columns"`, `"conllu"`, `"table"`, `"jsonl"`, `"series"` or `"crfsuite"`. By default it is detected
            from the first lines, or else from the file name.
        encoding: The text encoding of the file.
        label_column: The number (from 0) or name of the label column. By default it is the label column of the header,
            or else the last column. For JSON, it is the key of the labels.
        label_names: The names of integer labels, as a list or as a file that `--label_names` takes.
        skip_malformed: Whether a few malformed lines are skipped with a `DataWarning`.

    Returns:
        `(X, y, weights)`, each with one entry per sentence. A token of `X` is a feature dict, or a list of columns
        without the label and other gold annotation. A weight is 1 unless a file in CRFsuite's format sets it. For a
        time series, `X` is that of `read_time_series`.

    Raises:
        InputError: The file is unreadable or malformed, or its label column is ambiguous.
    """
    reader = open_corpus(path, format, encoding, skip_malformed=skip_malformed)
    reader.label_key = None if label_column is None else str(label_column)
    if isinstance(reader, SeriesReader):
        if label_names is not None:
            raise InputError("label_names does not apply to a time series", file=reader.name)
        series = split_table(reader.read_table(), label_column=reader.label_key)
        return list(series.X), series.get_step_labels(), [1.0] * len(series.X)
    if label_names is not None:
        reader.label_names = read_label_names(label_names, encoding)
    sentences = list(reader.iterate_examples())
    if not sentences:
        return [], [], []
    label_index = find_label_column(reader, sentences, reader.label_key)
    X = [sentence.tokens for sentence in sentences]
    y = [get_labels(reader, sentence, label_index) for sentence in sentences]
    if label_index is not None:
        unlabeled_columns = find_unlabeled_columns(reader, X, label_index)
        X = [[[token[column] for column in unlabeled_columns] for token in tokens] for tokens in X]
    return X, y, [sentence.weight for sentence in sentences]


def read_time_series(
    source: PathLike | Any,
    *,
    label_column: str | None = None,
    feature_columns: Sequence[str] | None = None,
    categorical_columns: Sequence[str] = (),
    sequence_columns: Sequence[str] = (),
    group_column: str | None = None,
    encoding: str = "utf-8",
    skip_malformed: bool = False,
) -> TimeSeries:
    """Reads a table with one row per time step, as `dscrf train` does.

    Args:
        source: A CSV, TSV or Parquet file, `-` for standard input, or a pandas or polars DataFrame.
        label_column: The label column. By default it is the one with a name such as `label` or `activity`, or else the
            last one if that is categorical.
        feature_columns: The columns that the model reads. The default is all but the ids, times and labels.
        categorical_columns: Features whose numbers are codes. A column of strings is always categorical.
        sequence_columns: The columns that identify a sequence. The default is those with a name such as `recording`,
            `session`, `series` or `trial`. Without any, each group is one sequence.
        group_column: The column of groups, by default one with a name such as `subject`.
        encoding: The text encoding of the file.
        skip_malformed: Whether a few malformed lines are skipped with a `DataWarning`.

    Returns:
        The sequences, whose `X`, `y` and `groups` are the arguments of a tagger's `fit`.

    Raises:
        InputError: The source is unreadable or malformed, lacks a named column, or is not sorted by time.
    """
    for argument_name, names in [
        ("feature_columns", feature_columns),
        ("categorical_columns", categorical_columns),
        ("sequence_columns", sequence_columns),
    ]:
        check_argument(not isinstance(names, str), argument_name, "a list of column names", names)
    if get_column_names(source):
        table = convert_dataframe(source)
        dtype_names = [str(dtype).lower() for dtype in source.dtypes]  # type: ignore[union-attr]
        named_dtypes = zip(get_column_names(source), dtype_names, strict=True)
        declared_columns = [name for name, dtype_name in named_dtypes if dtype_name.startswith("categor")]
    else:
        check_argument(isinstance(source, str | os.PathLike), "source", "a path or a DataFrame", type(source))
        reader = open_corpus(source, "series", encoding, skip_malformed=skip_malformed)
        assert isinstance(reader, SeriesReader)
        table = reader.read_table()
        declared_columns = []
    return split_table(
        table,
        label_column=label_column,
        feature_columns=feature_columns,
        categorical_columns=[*categorical_columns, *declared_columns],
        sequence_columns=sequence_columns,
        group_column=group_column,
    )


def open_corpus(
    path: PathLike,
    format: str | None = None,
    encoding: str = "utf-8",
    default_format: str = "columns",
    on_pause: Callable[[], None] | None = None,
    skip_malformed: bool = False,
) -> Reader:
    """Opens a corpus file for lazy reading.

    Args:
        path: A plain or gzipped file, or `-` for standard input.
        format: A key of `FORMATS`. By default it is detected from the first lines, or else from the file name.
        encoding: The text encoding of the file.
        default_format: The format if detection finds none.
        on_pause: Called when a pipe has no more input for now, after the reader has yielded every complete sentence.
            If it is set, the format is detected at the first pause that follows a sentence.
        skip_malformed: Whether a few malformed lines are skipped with a `DataWarning`.

    Returns:
        A reader that has read only the first lines.

    Raises:
        InputError: The file is unreadable, or its first lines are malformed.
    """
    if format is not None:
        check_choice("format", format, FORMATS)
    is_interactive = on_pause is not None and (path == "-" or not Path(path).is_file())
    malformed_lines = MalformedLines(get_source_name(path), skip_malformed, fails_fast=is_interactive)
    if is_parquet_file(path):
        line_blocks = stream_parquet_blocks(path)
        default_format = "table"
    else:
        line_blocks = stream_line_blocks(path, encoding, format != "text", malformed_lines)
    initial_lines: list[str] = []
    for block in line_blocks:
        initial_lines += block
        if len(initial_lines) >= _HEAD_LINE_COUNT:
            break
        if on_pause and not block and _has_complete_sentence(initial_lines, format):
            line_blocks = itertools.chain([block], line_blocks)  # The reader must still report this pause.
            break
    head_lines = initial_lines[:_HEAD_LINE_COUNT]
    reader_type = FORMATS[format or _detect_format(path, head_lines) or default_format]
    remaining_lines = itertools.chain.from_iterable(_report_pauses(line_blocks, on_pause))
    lines = itertools.chain(initial_lines, remaining_lines)
    return reader_type(get_source_name(path), head_lines, lines, malformed_lines)


def get_labels(reader: Reader, sentence: Sentence, column: int | None) -> list[Label]:
    """Returns the labels of a sentence.

    Args:
        reader: The reader of the file.
        sentence: One of its sentences.
        column: The label column. It is ignored if the format stores its labels apart from the columns.

    Returns:
        One label per token. A label that the format marks as unknown is None, and an integer is replaced by its name
        in `reader.label_names`.

    Raises:
        InputError: The sentence has no labels, or its JSON object has two keys that could hold them.
    """
    labels = _get_raw_labels(reader, sentence, column)
    if not reader.label_names:
        return labels
    named_labels = []
    for token_index, label in enumerate(labels):
        try:
            named_labels.append(replace_label_indices(label, reader.label_names))
        except InputError as error:
            raise error.add_location(file=reader.name, line=sentence.get_line_number(token_index)) from None
    return named_labels


def _get_raw_labels(reader: Reader, sentence: Sentence, column: int | None) -> list[Label]:
    if sentence.labels is not None:
        if sentence.record and not reader.label_key and (keys := find_conflicting_label_keys(sentence.record)):
            cause = f"the label key is ambiguous: {keys[0]!r} or {keys[1]!r}; choose one with --label_column"
            raise InputError(cause, file=reader.name, line=sentence.get_line_number())
        return sentence.labels
    if sentence.record is not None or column is None or reader.width < 2:
        expected_content = "a token and a label, separated by tabs or spaces"
        if sentence.record:
            default_key = "tags" if sentence.text is None else "label"
            expected_content = (
                f'a "{reader.label_key or default_key}" list, or another key given by --label_column; '
                f"the keys are {list(sentence.record)!r:.200}"
            )
        raise InputError(
            f"there are no labels; expected {expected_content}", file=reader.name, line=sentence.get_line_number()
        )
    labels = list(map(operator.itemgetter(column), sentence.tokens))
    if (unknown_label := reader.unknown_labels.get(column)) is not None:
        return [None if label == unknown_label else label for label in labels]
    return labels


def _detect_format(path: PathLike, head_lines: list[str]) -> str | None:
    """Returns the format that the first lines identify, else the one that a suffix of the name does, else None."""
    for format_name in _DETECTION_ORDER:
        if FORMATS[format_name].matches_format(head_lines):
            return format_name
    for suffix in Path(str(path).lower()).suffixes:
        if suffix in _FORMAT_BY_SUFFIX:
            return _FORMAT_BY_SUFFIX[suffix]
    return None


def _has_complete_sentence(lines: list[str], format: str | None) -> bool:
    """Returns whether enough of a paused pipe has been read to detect its format."""
    if format == "text" or JsonReader.matches_format(lines) or (len(lines) > 2 and TableReader.matches_format(lines)):
        return bool(lines)
    return any(previous_line.strip() and not line.strip() for previous_line, line in itertools.pairwise(lines))


def _report_pauses(line_blocks: Iterable[list[str]], on_pause: Callable[[], None] | None) -> Iterator[list[str]]:
    """Yields the blocks, and calls `on_pause` at each empty one."""
    for block in line_blocks:
        if on_pause and not block:
            on_pause()
        yield block
