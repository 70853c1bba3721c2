"""The output of `dscrf tag` for a table with one row per time step."""

from collections.abc import Iterator, Sequence

from dscrf_jax import io, metrics
from dscrf_jax.cli._error_locations import locate_in_file
from dscrf_jax.cli._gold_labels import parse_partial_labels
from dscrf_jax.cli._options import TagOptions
from dscrf_jax.cli._output import format_json_line
from dscrf_jax.cli._predictions import ColumnFormatter, Prediction, compute_predictions
from dscrf_jax.errors import InputError
from dscrf_jax.prediction import Predictor


def format_tagged_series(
    tagger: Predictor, reader: io.SeriesReader, series: io.TimeSeries, options: TagOptions
) -> list[str]:
    """Returns the table with the predictions added, or a table of segments, or one JSON line per sequence."""
    if io.PREDICTION_COLUMN in reader.header:
        raise InputError("the file already has a column 'predicted'; rename or remove it", file=reader.name)
    pinned_labels = None
    with locate_in_file(reader.name, series.locate_sequences()):
        if options.pinned:
            pinned_labels = _read_pins(series, tagger)
        predictions = compute_predictions(tagger, series.X, options, options.seed, pinned_labels)
    if options.segments:
        _add_segment_times(series, predictions)
    if options.json:
        gold_fields = [{"tags": labels} for labels in series.y] if series.y else [{}] * len(series.X)
        records = zip(series.names, gold_fields, predictions, strict=True)
        return [format_json_line({"sequence": name, **fields, **prediction}) for name, fields, prediction in records]
    if options.segments:
        return list(_format_segments(series, predictions))

    formatter = ColumnFormatter(tagger.classes_, options)
    # `dscrf score` finds a column with a label's name by itself.
    copies_gold_labels = series.y is not None and series.X[0].label_column != io.find_series_label_name(series.table)
    cells_by_column: dict[str, list[str]] = {}
    for sequence_index, row_indices in enumerate(series.row_indices):
        columns = formatter.format_columns(predictions[sequence_index])
        if copies_gold_labels:
            gold_cells = ["" if label is None else label for label in series.get_step_labels()[sequence_index]]
            columns = {io.GOLD_COPY_COLUMN: gold_cells, **columns}
        for column_name, cells in columns.items():
            if column_name not in cells_by_column:
                cells_by_column[column_name] = [""] * len(series.table.line_numbers)
            for row_index, cell in zip(row_indices.tolist(), cells, strict=True):
                cells_by_column[column_name][row_index] = cell
    return reader.format_table(cells_by_column)


def _read_pins(series: io.TimeSeries, tagger: Predictor) -> list[list[object]]:
    """A file's labels are text, and a model's may be integers."""
    label_by_text = {str(label): label for label in tagger.classes_}
    label_lists = metrics.match_spelling(map(parse_partial_labels, series.get_step_labels()), label_by_text)
    return [
        [label_by_text.get(label, label) if isinstance(label, str) else label for label in row] for row in label_lists
    ]


def _add_segment_times(series: io.TimeSeries, predictions: Sequence[Prediction]) -> None:
    """Adds the cells of the time column at the first and at the last step of each segment."""
    if series.time_column is None:
        return
    times = series.table.columns[series.time_column]
    for row_indices, prediction in zip(series.row_indices, predictions, strict=True):
        for segment in prediction["segments"]:
            segment["start_time"] = times[row_indices[segment["first"]]]
            segment["end_time"] = times[row_indices[segment["last"] - 1]]


def _format_segments(series: io.TimeSeries, predictions: Sequence[Prediction]) -> Iterator[str]:
    separator = series.table.separator
    yield io.format_cells(["sequence", *predictions[0]["segments"][0]], separator)
    for name, prediction in zip(series.names, predictions, strict=True):
        for segment in prediction["segments"]:
            cells = [f"{value:.6g}" if isinstance(value, float) else str(value) for value in segment.values()]
            yield io.format_cells(map(io.escape_formula, [name, *cells]), separator)
