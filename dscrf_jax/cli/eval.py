"""`dscrf eval`: scores a saved tagger on a labelled file, and lists its errors."""

import functools
import itertools
from collections.abc import Mapping

from dscrf_jax import io, metrics, plots
from dscrf_jax.cli import _data
from dscrf_jax.cli._data import Dataset
from dscrf_jax.cli._error_report import ErrorReport, SequenceText
from dscrf_jax.cli._gold_labels import LabelSequences, convert_to_text
from dscrf_jax.cli._options import EvalOptions, ReportOptions
from dscrf_jax.cli._output import print_results
from dscrf_jax.cli._predictors import PredictorSelector
from dscrf_jax.cli._reports import compute_full_scores
from dscrf_jax.features import Pipeline


def evaluate_tagger(options: EvalOptions) -> None:
    """Runs `dscrf eval`."""
    selector = PredictorSelector(options.model)
    pipeline = selector.predictor.pipeline_
    dataset = _data.read_dataset(pipeline, options.file, options, options.partial, options.label_column)
    tagger = selector.select_predictor(dataset.X)
    gold_labels, predicted_labels = _data.predict_dataset(tagger, dataset, options.get_decoding())
    report_evaluation(options, dataset, pipeline, gold_labels, predicted_labels)


def report_evaluation(
    options: ReportOptions,
    dataset: Dataset,
    pipeline: Pipeline,
    gold_labels: LabelSequences,
    predicted_labels: LabelSequences,
    tables: Mapping[str, object] | None = None,
) -> None:
    """Prints the scores and any further `tables`, and gives the errors and the plot that `options` requests."""
    gold_labels, predicted_labels = convert_to_text(gold_labels), convert_to_text(predicted_labels)
    results = {**compute_full_scores(gold_labels, predicted_labels), **dataset.span_adjustments, **(tables or {})}
    results = dict(sorted(results.items(), key=lambda item: isinstance(item[1], dict)))  # The tables come last.
    errors = metrics.find_errors(gold_labels, predicted_labels) if options.errors or options.html else []
    get_text = functools.partial(_get_sequence_text, dataset, pipeline)
    error_report = ErrorReport(errors, "f1" in results, dataset.sentences, get_text)
    print_results(results | error_report.to_json() if options.errors and options.json else results, options.json)
    if options.errors and not options.json:
        print(*error_report.format_lines(), sep="\n")
    if options.html:
        io.write_lines(options.html, error_report.format_page(f"Errors on {dataset.file_name}", results))
    if options.plot:
        plots.save(plots.confusion(*metrics.prepare_labels(gold_labels, predicted_labels)), options.plot)


def _get_sequence_text(dataset: Dataset, pipeline: Pipeline, sequence_index: int) -> SequenceText | None:
    if not (feature_columns := pipeline.read_columns()):
        return None
    if (raw_text := dataset.sentences[sequence_index].text) is not None:
        return SequenceText(raw_text, pipeline.tokenizer(raw_text), is_raw=True)
    words = [token[feature_columns[0]] for token in dataset.X[sequence_index]]
    starts = itertools.accumulate((len(word) + 1 for word in words), initial=0)
    token_offsets = [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]
    return SequenceText(" ".join(words), token_offsets, is_raw=False)
