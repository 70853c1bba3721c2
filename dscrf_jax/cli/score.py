"""`dscrf score`: scores a file of gold and predicted labels. It does not import JAX."""

import re
from collections.abc import Hashable

from dscrf_jax import io, metrics
from dscrf_jax.cli._error_locations import locate_in_file
from dscrf_jax.cli._gold_labels import LabelSequences, read_labels
from dscrf_jax.cli._input_files import open_file
from dscrf_jax.cli._options import ScoreOptions
from dscrf_jax.cli._reports import report_scores
from dscrf_jax.errors import InputError

# A column with more distinct values than this may hold words, so it must share a fraction of them with the predictions.
_MIN_DISTINCT_LABELS = 10
_MIN_SHARED_FRACTION = 0.1
_CONLLU_PREDICTION_PATTERN = re.compile(r"(?:^|\|)Predicted=([^|]+)")


def score_file(options: ScoreOptions) -> None:
    """Runs `dscrf score`."""
    reader = open_file(options.file, options, options.label_column)
    if isinstance(reader, io.SeriesReader):
        _score_series(reader, options)
        return
    sentences = reader.read_sentences()
    prediction_column = io.find_prediction_column(reader)
    predicted_sequences = [_read_predictions(reader, sentence, prediction_column) for sentence in sentences]
    predicted_labels = set(map(str, metrics.flatten(predicted_sequences)))
    gold_column = io.find_reference_column(reader, sentences, predicted_labels, options.label_column)
    gold_sequences = [read_labels(reader, sentence, gold_column) for sentence in sentences]
    with locate_in_file(reader.name, sentences):
        _check_shared_labels(gold_sequences, predicted_labels)
        report_scores(gold_sequences, predicted_sequences, options.json, options.plot)


def _score_series(reader: io.SeriesReader, options: ScoreOptions) -> None:
    table = reader.read_table()
    if io.PREDICTION_COLUMN not in table.names:
        raise InputError(f"expected a column {io.PREDICTION_COLUMN!r}, as dscrf tag writes", file=reader.name)
    gold_column = options.label_column or (io.GOLD_COPY_COLUMN if io.GOLD_COPY_COLUMN in table.names else None)
    gold_sequences, predicted_sequences = (
        io.split_table(table, label_column=column, feature_columns=(), has_known_types=True).get_step_labels()
        for column in (gold_column, io.PREDICTION_COLUMN)
    )
    with locate_in_file(reader.name):
        report_scores(gold_sequences, predicted_sequences, options.json, options.plot)


def _read_predictions(reader: io.Reader, sentence: io.Sentence, prediction_column: int) -> list[Hashable]:
    if isinstance(reader, io.ConlluReader):
        matches = [_CONLLU_PREDICTION_PATTERN.search(token[-1]) for token in sentence.tokens]
        if not all(matches):
            error_message = (
                "CoNLL-U holds one set of labels; score it with dscrf eval, or pipe dscrf tag --json to score"
            )
            raise InputError(error_message, file=reader.name)
        return [match[1] for match in matches if match]
    if sentence.record is not None:
        predictions = sentence.record.get(io.PREDICTION_COLUMN)
        if not isinstance(predictions, list) or len(predictions) != len(sentence.tokens):
            raise InputError(
                'expected a "predicted" label for each token', file=reader.name, line=sentence.get_line_number()
            )
        return predictions
    if not reader.width:  # In CRFsuite's format, the prediction follows the features.
        return [sentence.lines[line_index].split("\t")[-1] for line_index in sentence.token_line_indices]
    return io.get_labels(reader, sentence, prediction_column)


def _check_shared_labels(gold_sequences: LabelSequences, predicted_labels: set[str]) -> None:
    """Rejects a column of words or probabilities in place of labels, which would score about 0."""
    matched_gold_sequences = metrics.match_spelling(gold_sequences, predicted_labels, _MIN_DISTINCT_LABELS)
    gold_labels = set(map(str, metrics.flatten(matched_gold_sequences)))
    if all(labels <= {"O"} or io.is_span_column(labels) for labels in (gold_labels, predicted_labels)):
        return
    shared_label_count = len(set(map(str.casefold, gold_labels)) & set(map(str.casefold, predicted_labels)))
    has_low_label_overlap = len(gold_labels) > _MIN_DISTINCT_LABELS and shared_label_count < _MIN_SHARED_FRACTION * len(
        gold_labels
    )
    if not shared_label_count or has_low_label_overlap:
        raise InputError(
            f"the gold and the predicted column have almost no value in common: {sorted(gold_labels)[:3]} against "
            f"{sorted(predicted_labels)[:3]}. The prediction must be last; --label_column names the gold column"
        )
