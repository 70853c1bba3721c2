"""`dscrf tag`: prints a file with its predicted labels, in the file's own format and in batches as it is read."""

import codecs
import contextlib
import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from dscrf_jax import io, metrics
from dscrf_jax.cli import _data
from dscrf_jax.cli._error_locations import locate_in_file
from dscrf_jax.cli._gold_labels import read_labels
from dscrf_jax.cli._options import TagOptions, find_set_flag
from dscrf_jax.cli._output import format_json_line
from dscrf_jax.cli._predictions import ColumnFormatter, Prediction, compute_predictions
from dscrf_jax.cli._predictors import PredictorSelector
from dscrf_jax.cli._tag_series import format_tagged_series
from dscrf_jax.errors import InputError
from dscrf_jax.prediction import Predictor

_FIRST_BATCH_TOKENS = 15_000  # The first batch is small so that output starts soon. The size then doubles.
_MAX_BATCH_TOKENS = 60_000
_JAX_FLAG_NAMES = ("entropy", "nbest", "samples", "plot")
_CELL_SEPARATOR_PATTERN = re.compile("[\t\n\r]")


def tag_file(options: TagOptions) -> None:
    """Runs `dscrf tag`."""
    selector = PredictorSelector(options.model, find_set_flag(options, _JAX_FLAG_NAMES))
    tagger = selector.predictor
    text_tagger = _TextFileTagger(selector, options)
    reader = _data.open_reader(tagger.pipeline_, options.file, options, on_pause=text_tagger.flush)
    first_sequence: Any
    if reader is None:
        first_sequence = _tag_frames(tagger, options)
    elif isinstance(reader, io.SeriesReader):
        series = io.split_table_for_model(reader.read_table(), tagger.pipeline_)
        _LineWriter(options.encoding).write_lines(format_tagged_series(tagger, reader, series, options))
        first_sequence = series.X[0]
    else:
        first_sequence = text_tagger.tag_sentences(reader)
    if options.plot:
        from dscrf_jax import plots

        if first_sequence is None:
            raise InputError("there are no tokens for --plot to draw", file=io.get_source_name(options.file))
        plots.save(plots.posteriors(tagger, first_sequence), options.plot)


def _tag_frames(tagger: Predictor, options: TagOptions) -> np.ndarray | None:
    """Prints the labels of an .npz archive, and returns its first non-empty sequence."""
    if options.pinned:
        raise InputError("--pinned requires a text file, but this one holds frames", file=options.file)
    sequences, gold_labels = io.read_frames(options.file)
    with locate_in_file(options.file):
        predictions = compute_predictions(tagger, sequences, options, options.seed)
    formatter = ColumnFormatter(tagger.classes_, options)
    writer = _LineWriter(options.encoding)
    for sequence_index, prediction in enumerate(predictions):
        if options.json or options.segments:
            gold_fields = {} if gold_labels is None else {"tags": gold_labels[sequence_index]}
            writer.write_lines([format_json_line({**gold_fields, **prediction})])
        else:
            rows = zip(*formatter.format_columns(prediction).values(), strict=True)
            writer.write_lines([*map("\t".join, rows), ""])
    return next(filter(len, sequences), None)


class _LineWriter:
    """Writes lines to standard output in the encoding of the input, and flushes them at once."""

    def __init__(self, encoding: str) -> None:
        io.check_encoding(encoding)
        self._encoding = encoding
        self._stream = codecs.getwriter(encoding)(sys.stdout.buffer)

    def write_lines(self, lines: Sequence[str]) -> None:
        try:
            self._stream.write("\n".join([*lines, ""]))
        except UnicodeEncodeError as error:
            raise InputError(f"the labels cannot be written with --encoding {self._encoding}: {error}") from None
        self._stream.flush()


class _TextFileTagger:
    """Tags and prints the sentences of one text file, whenever a batch is full or the input pauses.

    The reader is passed to `tag_sentences` and not to the constructor, since opening it needs the `flush` callback.
    """

    _reader: io.Reader

    def __init__(self, selector: PredictorSelector, options: TagOptions) -> None:
        self._selector = selector
        self._pipeline = selector.predictor.pipeline_
        self._classes = selector.predictor.classes_
        self._options = options
        self._layout = self._pipeline.column_layout
        self._rng = np.random.default_rng(options.seed)
        self._formatter = ColumnFormatter(self._classes, options)
        self._writer = _LineWriter(options.encoding)
        self._batch: list[io.Sentence] = []
        self._batch_token_count = 0
        self._first_sequence: list[Any] | None = None
        self._gold_column: int | None = None
        self._copies_gold_column = False

    def tag_sentences(self, reader: io.Reader) -> list[Any] | None:
        """Prints the tagged file, and returns its first non-empty sequence."""
        self._reader = reader
        if io.PREDICTION_COLUMN in reader.header:
            raise InputError("the file already has a column 'predicted'; rename or remove it", file=reader.name)
        uses_small_batches = self._options.has_extra_outputs or self._pipeline.kind == "dicts"
        max_batch_tokens = _FIRST_BATCH_TOKENS if uses_small_batches else _MAX_BATCH_TOKENS
        batch_token_limit = _FIRST_BATCH_TOKENS
        for sentence in reader:
            self._batch.append(sentence)
            self._batch_token_count += max(len(sentence.tokens), len(sentence.lines))
            if self._batch_token_count >= batch_token_limit:
                self.flush()
                batch_token_limit = min(2 * batch_token_limit, max_batch_tokens)
        self._write_batch()
        return self._first_sequence

    def flush(self) -> None:
        """Prints the sentences read so far. A header waits for the first tokens, which decide its added columns."""
        if self._first_sequence is not None or any(map(_needs_prediction, self._batch)):
            self._write_batch()

    def _write_batch(self) -> None:
        batch = self._batch
        self._batch = []
        self._batch_token_count = 0
        predictions = iter(self._predict_sentences(list(filter(_needs_prediction, batch))))
        lines = []
        for sentence in batch:
            prediction = next(predictions) if _needs_prediction(sentence) else Prediction()
            lines += self._format_sentence(sentence, prediction)
        self._writer.write_lines(lines)

    def _predict_sentences(self, sentences: list[io.Sentence]) -> list[Prediction]:
        if not sentences:
            return []
        reader = self._reader
        options = self._options
        pinned_labels = list(map(self._read_pins, sentences)) if options.pinned else None
        raw_texts = [sentence.text for sentence in sentences if sentence.text is not None]
        with locate_in_file(reader.name, sentences):
            if reader.header:
                sequences = _data.get_model_input(self._pipeline, reader, sentences)
            else:
                # This only checks the width. The tagger maps unnamed columns itself, and with the original tokens its
                # errors number the columns as the file does.
                _data.get_model_input(
                    self._pipeline, reader, [max(sentences, key=lambda sentence: len(sentence.tokens))]
                )
                sequences = [sentence.tokens for sentence in sentences]
            if pinned_labels is not None:
                pinned_labels = metrics.match_spelling(pinned_labels, self._classes)
            seed = int(self._rng.integers(2**31))
            predictions = compute_predictions(
                self._selector.select_predictor(sequences),
                sequences,
                options,
                seed,
                pinned_labels,
                raw_texts if len(raw_texts) == len(sentences) else None,
            )
        if self._first_sequence is None and any(sequences):
            self._first_sequence = next(filter(len, sequences))
            self._detect_gold_column([sentence for sentence in sentences if sentence.tokens])
        return predictions

    def _read_pins(self, sentence: io.Sentence) -> list[Any]:
        if sentence.text is not None and sentence.record and self._options.format != "text":
            raise InputError("--pinned needs a label or ? for each token, not character spans", file=self._reader.name)
        gold_column = io.find_gold_column(self._layout, self._reader, sentence)
        return read_labels(self._reader, sentence, gold_column, partial=True)

    def _detect_gold_column(self, sentences: list[io.Sentence]) -> None:
        """Finds the gold column, if any. The output repeats it if `dscrf score` could otherwise choose another."""
        with contextlib.suppress(InputError):  # The file has no gold labels.
            self._gold_column = io.find_gold_column(self._layout, self._reader, sentences[0])
        if self._gold_column is not None:
            self._copies_gold_column = bool(self._reader.label_names) or io.is_gold_column_ambiguous(
                self._reader, sentences, self._gold_column, self._classes
            )

    def _format_sentence(self, sentence: io.Sentence, prediction: Prediction) -> list[str]:
        if sentence.record:
            return [format_json_line({**self._extend_record(sentence, prediction), **prediction})]
        if self._options.json or self._options.segments:
            return self._format_as_json(sentence, prediction)
        columns = self._formatter.format_columns(prediction)
        if self._copies_gold_column and self._gold_column is not None:
            gold_labels = io.get_labels(self._reader, sentence, self._gold_column)
            columns = {io.GOLD_COPY_COLUMN: ["_" if label is None else label for label in gold_labels], **columns}
        if not isinstance(self._reader, io.TableReader):  # A table quotes its cells.
            _check_labels_fit_cells(columns["predicted"])
        return self._reader.format_sentence(sentence, columns, self._layout.label_name)

    def _extend_record(self, sentence: io.Sentence, prediction: Prediction) -> dict[str, Any]:
        """Returns the JSON record with what `dscrf score` needs: the tokens, and the gold labels of each."""
        reader = self._reader
        record = dict(sentence.record or {})
        if sentence.text is not None:
            record["tokens"] = [word for [word] in sentence.tokens]
            if "spans" in record and "spans" in prediction:
                record["gold_spans"] = record.pop("spans")
        if sentence.exclusion_reason:
            record[io.GOLD_COPY_COLUMN] = [None] * len(sentence.tokens)
        elif sentence.labels is not None and (sentence.text is not None or reader.label_key or reader.label_names):
            record[io.GOLD_COPY_COLUMN] = io.get_labels(reader, sentence, None)
        return record

    def _format_as_json(self, sentence: io.Sentence, prediction: Prediction) -> list[str]:
        if not sentence.tokens:
            return sentence.lines if isinstance(self._reader, io.JsonReader) else []
        record: dict[str, object] = {"tokens": sentence.tokens}
        if sentence.labels is not None or self._gold_column is not None:
            record["tags"] = io.get_labels(self._reader, sentence, self._gold_column)
        return [format_json_line({**record, **prediction})]


def _needs_prediction(sentence: io.Sentence) -> bool:
    """Returns false for a run of lines, such as a header or comments, that is only copied to the output."""
    return bool(sentence.tokens or sentence.record)


def _check_labels_fit_cells(labels: list[str]) -> None:
    if _CELL_SEPARATOR_PATTERN.search("".join(labels)):
        invalid_label = next(filter(_CELL_SEPARATOR_PATTERN.search, labels))
        raise InputError(
            f"the label {invalid_label!r} holds a tab or line break, so it cannot be a column; pass --json"
        )
