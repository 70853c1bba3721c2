"""Reads the inputs of `dscrf train`: the training data, the gazetteers and the allowed transitions."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dscrf_jax import io, metrics
from dscrf_jax.cli import _data
from dscrf_jax.cli._data import Dataset
from dscrf_jax.cli._gold_labels import read_labels
from dscrf_jax.cli._input_files import open_file
from dscrf_jax.cli._options import ColumnOptions, TaggerJobOptions, collect_settings, find_set_flag
from dscrf_jax.cli._output import quote_value
from dscrf_jax.errors import InputError, locate_errors
from dscrf_jax.features import Pipeline, StepTable, fit_table_encoder, text_template

_EDGE_LABEL = "_EDGE_"
_TOKEN_INPUT_FLAGS = ("template", "gazetteer", "feature_columns")
_SERIES_INPUT_FLAGS = ("sequence_columns", "categorical_columns")
_SPARSE_FEATURE_FLAGS = ("template", "gazetteer", "min_freq", "hash_bits")
_TABLE_INPUT_FLAGS = ("label_column", "feature_columns", "group_column", "label_names", "partial", "format")
_SAMPLED_SEQUENCE_COUNT = 100
_MAX_LISTED_LABELS = 3


class TrainingData(NamedTuple):
    """A training file, and how it was read.

    Attributes:
        dataset: Its sequences.
        pipeline: An unfitted pipeline with its kind of input and its columns, which the `--dev` file must match.
        feature_settings: The estimator's arguments for extracting features from it.
    """

    dataset: Dataset
    pipeline: Pipeline
    feature_settings: dict[str, Any]


def read_training_data(options: TaggerJobOptions, stream: bool = False) -> TrainingData:
    """Reads `--train` for a new model, and resolves its label and feature columns."""
    if _data.is_frames_file(options.train):
        _reject_flags(options, (*_SPARSE_FEATURE_FLAGS, *_TABLE_INPUT_FLAGS, *_SERIES_INPUT_FLAGS), "holds frames")
        return TrainingData(_data.read_frames_dataset(options.train), Pipeline("arrays"), {})
    template = io.read_template(options.template, options.encoding) if options.template else None
    has_template = template is not None
    reader = open_file(options.train, options, options.label_column)
    if isinstance(reader, io.SeriesReader):
        return _read_training_series(reader, options, stream)
    _reject_flags(options, _SERIES_INPUT_FLAGS, "is not a time series")
    first_chunk, remaining_chunks = _data.read_sentences(reader, stream)
    label_column = io.find_label_column(reader, first_chunk, options.label_column, has_template=has_template)

    def create_dataset(sentences: list[io.Sentence]) -> Dataset:
        y = [read_labels(reader, sentence, label_column, options.partial) for sentence in sentences]
        return Dataset(reader.name, [sentence.tokens for sentence in sentences], y, sentences)

    dataset = create_dataset(first_chunk)._replace(
        remaining_chunks=map(create_dataset, remaining_chunks),
        groups=_read_groups(reader, first_chunk, options.group_column),
        span_adjustments=_data.get_span_adjustments(reader),
        is_partitioned=reader.is_partitioned,
        get_line_checksum=reader.get_line_checksum if reader.is_partitioned else None,
    )
    label_key = options.label_column if isinstance(reader, io.JsonReader) else None
    if not reader.width:
        _reject_flags(options, _TOKEN_INPUT_FLAGS, "holds precomputed features")
        return TrainingData(dataset, Pipeline("dicts", label_key=label_key, label_names=reader.label_names), {})

    feature_columns = io.resolve_feature_columns(reader, dataset.X, label_column, options.feature_columns, has_template)
    if options.group_column and not options.feature_columns and not isinstance(reader, io.JsonReader):
        group_column = io.resolve_column(reader, options.group_column, "--group_column")
        feature_columns = [column for column in feature_columns if column != group_column] or feature_columns
    if template is None:
        template = text_template(feature_columns)
    pipeline = Pipeline(
        "tokens",
        template=template.canonical_text,
        columns=reader.width,
        label_column=label_column,
        header=reader.header,
        label_key=label_key,
        label_names=reader.label_names,
    )
    if first_chunk[0].text is not None:
        pipeline = pipeline.with_tokenizer(reader.tokenizer)
    gazetteers = read_gazetteers(options.gazetteer, options.encoding)
    feature_settings = {"features": template, "label_column": label_column, "gazetteers": gazetteers or None}
    return TrainingData(dataset, pipeline, feature_settings)


def _read_training_series(reader: io.SeriesReader, options: TaggerJobOptions, stream: bool) -> TrainingData:
    _reject_flags(options, _SPARSE_FEATURE_FLAGS, "is a time series")
    if stream:
        raise InputError(f"--stream does not apply, since {options.train} is a time series")
    series = io.split_table(reader.read_table(), **collect_settings(options, ColumnOptions))
    with locate_errors(file=reader.name):
        pipeline = Pipeline("arrays", table_encoding=fit_table_encoder(series.X).to_description())
    return TrainingData(_data.create_series_dataset(series, options.partial), pipeline, {})


def _read_groups(reader: io.Reader, sentences: Sequence[io.Sentence], group_column: str | None) -> list[str] | None:
    """Returns the group of each sentence: that of its first token, or the value of a JSON key such as `meta.source`."""
    if group_column is None:
        return None
    if not isinstance(reader, io.JsonReader):
        column = io.resolve_column(reader, group_column, "--group_column")
        return io.parse_id_column([sentence.tokens[0][column] for sentence in sentences])
    groups = []
    for sentence in sentences:
        value: Any = sentence.record
        for key in [group_column] if group_column in value else group_column.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value is None:
            cause = f"--group_column is {group_column}, but the record has no such key"
            raise InputError(cause, file=reader.name, line=sentence.first_line)
        groups.append(str(value))
    return groups


def check_label_count(dataset: Dataset, pipeline: Pipeline) -> None:
    """Rejects data with fewer than two labels, which usually means that the label column is wrong."""
    labels: set[Hashable] = set()
    for label in metrics.flatten(dataset.y):
        labels.update(label if isinstance(label, set | list) else [label])
    labels.discard(None)
    if len(labels) >= 2:
        return
    label_description = f"every label is {labels.pop()!r}" if labels else "every label is unknown"
    if pipeline.label_column is None:
        raise InputError(f"{label_description}; a model needs at least two labels", file=dataset.file_name)
    column_name = pipeline.column_layout.get_column_name(pipeline.label_column)
    error_message = f"in column {column_name} {label_description}; select the label column with --label_column"
    raise InputError(error_message, file=dataset.file_name)


def describe_dataset(dataset: Dataset, pipeline: Pipeline, is_streamed: bool) -> str:
    """Returns a message with the size of the data, and the columns that give the features and the labels."""
    description = f"read {len(dataset.X):,} sequences, {sum(map(len, dataset.X)):,} tokens"
    if is_streamed:
        description += " so far"
    if dataset.groups:
        description += f", {len(set(dataset.groups)):,} groups"
    if dataset.X and isinstance(dataset.X[0], StepTable):
        if unlabeled_count := sum(labels.count(None) for labels in dataset.y):
            description += f", {unlabeled_count:,} unknown labels"
        return f"{description}; {describe_table_columns(dataset.X[0])}"
    layout = pipeline.column_layout
    if layout.label_column is None:
        if all(type(label) is int for label in metrics.flatten(dataset.y[:_SAMPLED_SEQUENCE_COUNT])) and layout.width:
            description += "; the labels are integers, so spans and F1 need --label_names"
        return description
    feature_column_names = ", ".join(map(layout.get_column_name, layout.feature_columns))
    sampled_tokens = metrics.flatten(dataset.X[:_SAMPLED_SEQUENCE_COUNT])
    labels = list(dict.fromkeys(token[layout.label_column] for token in sampled_tokens))
    label_examples = ", ".join(map(quote_value, labels[:_MAX_LISTED_LABELS]))
    if len(labels) > _MAX_LISTED_LABELS:
        label_examples += ", ..."
    return (
        f"{description}; features from column {feature_column_names}; "
        f"labels from column {layout.get_column_name(layout.label_column)} ({label_examples})"
    )


def describe_table_columns(table: StepTable) -> str:
    """Returns a message with the role of each column of a time series."""
    feature_names = [f"{name} (categorical)" if table[name].dtype == object else name for name in table.columns]
    return (
        f"features from column {', '.join(feature_names)}; labels from column {table.label_column}; "
        f"sequences by {', '.join(table.id_columns) or 'no column'}"
    )


def read_constraints(flag_value: str, encoding: str) -> str | list[tuple[str | None, ...]] | None:
    """Converts `--constraints` to the estimators' argument: None, a scheme's name, or the label pairs of a file."""
    if flag_value.lower() == "none":
        return None
    if flag_value.lower() == "auto" or flag_value.upper() in metrics.SCHEMES:
        return flag_value.lower()
    if not Path(flag_value).exists():
        raise InputError(
            f"--constraints must be auto, none, {', '.join(metrics.SCHEMES)} or a file, got {flag_value!r}"
        )
    reader = io.open_corpus(flag_value, "columns", encoding)
    label_pairs = [row for sentence in reader.read_sentences() for row in sentence.tokens]
    if reader.width != 2:
        raise InputError(
            "each line needs a label and one that may follow it, separated by a tab or space", file=flag_value
        )
    return [tuple(None if label == _EDGE_LABEL else label for label in pair) for pair in label_pairs]


def read_gazetteers(paths: Sequence[str], encoding: str) -> dict[str, list[str]]:
    """Returns each file's phrases under the stem of its name. A repeated stem gets a number as a suffix."""
    gazetteers: dict[str, list[str]] = {}
    for path in paths:
        phrases = list(filter(str.strip, io.read_lines(path, encoding, split_at_cr=True)))
        if not phrases:
            raise InputError("the gazetteer is empty; expected one word or phrase per line", file=path)
        gazetteer_name = Path(path).stem
        if gazetteer_name in gazetteers:
            gazetteer_name = f"{gazetteer_name} {len(gazetteers) + 1}"
        gazetteers[gazetteer_name] = phrases
    return gazetteers


def _reject_flags(options: TaggerJobOptions, flag_names: Sequence[str], reason: str) -> None:
    if flag_name := find_set_flag(options, flag_names):
        raise InputError(f"--{flag_name} does not apply, since {options.train} {reason}")
