"""Reads the data files of the tagging commands into the form that a model takes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from dscrf_jax import io
from dscrf_jax.cli._error_locations import locate_in_file
from dscrf_jax.cli._gold_labels import LabelSequences, match_gold_labels, parse_partial_labels, read_labels
from dscrf_jax.cli._input_files import open_file
from dscrf_jax.cli._options import InputOptions
from dscrf_jax.errors import InputError
from dscrf_jax.features import Pipeline
from dscrf_jax.prediction import Predictor


class Dataset(NamedTuple):
    """The labelled sequences of a file. With `--stream`, it holds only the first chunk.

    Attributes:
        file_name: The file's name in messages.
        X: The sequences: lists of tokens or of feature dicts, or `(time, dim)` arrays.
        y: Each sequence's labels.
        sentences: Each sequence's lines and weight. It is empty for frames.
        remaining_chunks: With `--stream`, the rest of the file, which is read on iteration.
        groups: Each sequence's group, or None.
        span_adjustments: For raw text, the number of spans that did not fit the tokens, by the kind of adjustment.
        is_partitioned: Whether `remaining_chunks` has only this process's part. Every process has the first chunk.
        get_line_checksum: For a partitioned file, returns the checksum of the lines of all parts that were scanned.
    """

    file_name: str
    X: list[Any]
    y: list[Any]
    sentences: list[io.Sentence]
    remaining_chunks: Iterable["Dataset"] = ()
    groups: list[str] | None = None
    span_adjustments: Mapping[str, int] = {}
    is_partitioned: bool = False
    get_line_checksum: Callable[[], int] | None = None

    def select_sequences(self, indices: Sequence[int]) -> "Dataset":
        """Returns the sequences with these indices."""

        def select_items(items: list[Any]) -> list[Any]:
            return [items[index] for index in indices] if items else []

        groups = select_items(self.groups or []) or None
        return Dataset(
            self.file_name, select_items(self.X), select_items(self.y), select_items(self.sentences), groups=groups
        )


def is_frames_file(path: str) -> bool:
    """Returns whether a file holds dense frames, judging by its name."""
    return path.lower().endswith(".npz")


def read_frames_dataset(path: str) -> Dataset:
    """Reads labelled frames from an .npz archive."""
    sequences, labels = io.read_frames(path)
    if labels is None:
        raise InputError("the archive has no 'labels' array", file=path)
    return Dataset(path, sequences, labels, sentences=[])


def read_sentences(reader: io.Reader, stream: bool) -> tuple[list[io.Sentence], Iterable[list[io.Sentence]]]:
    """Reads the sentences that have tokens.

    Returns:
        All the sentences and an empty iterable; or with `stream`, the first chunk and a lazy iterator of the others.
        With several processes, those are only this process's part if the format allows it.
    """
    if not stream:
        return reader.read_sentences(), ()
    import jax

    if jax.process_count() > 1 and reader.is_partitionable:
        first_chunk, remaining_sentences = reader.read_partition(jax.process_index(), jax.process_count())
        chunks = _split_into_chunks(remaining_sentences)
    else:
        chunks = _split_into_chunks(reader.iterate_examples())
        first_chunk = next(chunks, [])
    if not first_chunk:
        raise InputError("the file has no tokens", file=reader.name)
    return first_chunk, chunks


def open_reader(
    pipeline: Pipeline,
    path: str,
    options: InputOptions,
    label_column: str | None = None,
    on_pause: Callable[[], None] | None = None,
) -> io.Reader | None:
    """Opens a file as input for a model.

    Args:
        pipeline: The model's pipeline.
        path: The file, or `-` for standard input.
        options: The flags that say how to read it.
        label_column: The value of `--label_column`.
        on_pause: Called when a pipe has no more input for now.

    Returns:
        The reader of a text file or a time series, or None for frames.

    Raises:
        InputError: The model takes another kind of input.
    """
    if is_frames_file(path):
        if pipeline.kind != "arrays":
            raise InputError("this model reads a text file", file=path)
        return None
    if pipeline.kind == "arrays":
        reader = open_file(path, options, label_column, "series")
        if not isinstance(reader, io.SeriesReader):
            raise InputError("this model reads .npz frames or a time series", file=path)
        return reader
    default_format = "crfsuite" if pipeline.kind == "dicts" else "columns"
    reader = open_file(path, options, label_column or pipeline.label_key, default_format, on_pause)
    if isinstance(reader, io.SeriesReader):
        raise InputError("the file is a table of numbers with no word column, but this model reads text", file=path)
    reader.tokenizer = pipeline.tokenizer
    reader.label_names = reader.label_names or pipeline.label_names
    if pipeline.kind == "tokens" and not reader.width:
        error_message = "the file holds precomputed features, but this model extracts features from words or columns"
        raise InputError(error_message, file=reader.name)
    if pipeline.kind == "dicts" and (reader.header or options.format in ("columns", "text")):
        error_message = "this model takes precomputed features, in CRFsuite's format or as JSON objects"
        raise InputError(error_message, file=reader.name)
    return reader


def get_model_input(pipeline: Pipeline, reader: io.Reader, sentences: Sequence[io.Sentence]) -> list[list[Any]]:
    """Returns the tokens of the sentences, with any columns in the order of the training data."""
    if pipeline.kind == "tokens":
        return io.arrange_tokens(pipeline.column_layout, reader, sentences)
    return [sentence.tokens for sentence in sentences]


def read_dataset(
    pipeline: Pipeline,
    path: str,
    options: InputOptions,
    partial: bool = False,
    label_column: str | None = None,
    stream: bool = False,
) -> Dataset:
    """Reads a labelled file for a model with this pipeline. The last three arguments are the flags of those names."""
    reader = open_reader(pipeline, path, options, label_column)
    if reader is None:
        return read_frames_dataset(path)
    if isinstance(reader, io.SeriesReader):
        return create_series_dataset(io.split_table_for_model(reader.read_table(), pipeline, label_column), partial)
    first_chunk, remaining_chunks = read_sentences(reader, stream)
    if label_column is None:
        gold_column = io.find_gold_column(pipeline.column_layout, reader, first_chunk[0])
    else:
        gold_column = io.find_label_column(reader, first_chunk, label_column)

    def create_dataset(sentences: list[io.Sentence]) -> Dataset:
        y = [read_labels(reader, sentence, gold_column, partial) for sentence in sentences]
        return Dataset(reader.name, get_model_input(pipeline, reader, sentences), y, sentences)

    return create_dataset(first_chunk)._replace(
        remaining_chunks=map(create_dataset, remaining_chunks),
        span_adjustments=get_span_adjustments(reader),
        is_partitioned=reader.is_partitioned,
        get_line_checksum=reader.get_line_checksum if reader.is_partitioned else None,
    )


def create_series_dataset(series: io.TimeSeries, partial: bool) -> Dataset:
    """Returns the labelled sequences of a time series. A single group counts as none."""
    y = series.get_step_labels()
    return Dataset(
        str(series.table.file_name),
        series.X,
        list(map(parse_partial_labels, y)) if partial else y,
        series.locate_sequences(),
        groups=series.groups if len(set(series.groups or ())) > 1 else None,
    )


def get_span_adjustments(reader: io.Reader) -> dict[str, int]:
    """Returns the numbers of character spans so far that did not fit the tokens."""
    return dict(reader.span_aligner.counts) if isinstance(reader, io.JsonReader) else {}


def predict_dataset(
    tagger: Predictor, dataset: Dataset, decoding: Literal["viterbi", "posterior"] | None = None
) -> tuple[LabelSequences, LabelSequences]:
    """Returns the gold labels in the model's spelling, and the predicted labels."""
    with locate_in_file(dataset.file_name, dataset.sentences):
        predicted_labels = tagger.predict(dataset.X, decode=decoding)
        return match_gold_labels(dataset.y, tagger.classes_), predicted_labels


def _split_into_chunks(sentences: Iterable[io.Sentence]) -> Iterator[list[io.Sentence]]:
    """Yields non-empty lists of consecutive sentences, each with about `TOKENS_PER_CHUNK` tokens."""
    from dscrf_jax.estimators import TOKENS_PER_CHUNK  # Tagging with a portable model does not import JAX.

    chunk = []
    token_count = 0
    for sentence in sentences:
        chunk.append(sentence)
        token_count += max(len(sentence.tokens), len(sentence.lines))
        if token_count >= TOKENS_PER_CHUNK:
            yield chunk
            chunk = []
            token_count = 0
    if chunk:
        yield chunk
