"""Computes the outputs that `dscrf tag` can print for a sequence, as a JSON record and as text columns."""

from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, cast

from dscrf_jax import metrics
from dscrf_jax.cli._options import TagOptions
from dscrf_jax.prediction import Predictor, Span

if TYPE_CHECKING:
    from dscrf_jax.estimators import Tagger

_EMPTY_CELL = "_"


class _RankedPath(TypedDict):
    labels: Sequence[Hashable]
    probability: float


class Prediction(TypedDict, total=False):
    """The outputs for one sequence, under their JSON keys. It is empty for a run of lines that has no tokens."""

    predicted: Sequence[Hashable]
    confidence: Sequence[float]
    marginals: Sequence[dict[Hashable, float]]
    spans: Sequence[dict[str, Any]]
    segments: Sequence[dict[str, Any]]
    probability: float
    entropy: float
    nbest: Sequence[_RankedPath]
    samples: Sequence[Sequence[Hashable]]


def compute_predictions(
    tagger: Predictor,
    sequences: Sequence[Any],
    options: TagOptions,
    seed: int,
    pinned_labels: Sequence[Sequence[object]] | None = None,
    raw_texts: Sequence[str] | None = None,
) -> list[Prediction]:
    """Computes the requested outputs for a batch.

    Args:
        tagger: The model.
        sequences: Its input.
        options: The flags that select the outputs.
        seed: The random seed of the sampled paths.
        pinned_labels: For each token, None, a fixed label or a set of allowed labels.
        raw_texts: The raw text of each sequence. With it, spans get character offsets, and JSON input always gets them.

    Returns:
        One record per sequence.
    """
    decoding = options.get_decoding()
    predicted_paths = tagger.predict(sequences, pinned_labels, decoding)
    outputs_by_key: dict[str, Sequence[object]] = {"predicted": predicted_paths}
    marginals = tagger.predict_marginals(sequences, pinned_labels) if options.confidence or options.marginals else []
    if options.confidence:
        outputs_by_key["confidence"] = [
            list(map(dict.get, distributions, path))
            for distributions, path in zip(marginals, predicted_paths, strict=True)
        ]
    if options.marginals:
        outputs_by_key["marginals"] = marginals
    has_annotated_texts = raw_texts is not None and options.format != "text"
    if options.spans or (has_annotated_texts and metrics.are_span_labels(tagger.classes_)):
        span_lists = tagger.predict_spans(raw_texts or sequences, pinned_labels, decoding)
        outputs_by_key["spans"] = [list(map(_convert_span_to_dict, spans)) for spans in span_lists]
    if options.segments:
        segment_lists = tagger.predict_segments(sequences, pinned_labels, decoding)
        outputs_by_key["segments"] = [[segment._asdict() for segment in segments] for segments in segment_lists]
    if options.probability:
        outputs_by_key["probability"] = tagger.path_probability(sequences, predicted_paths, pinned_labels)
    estimator = cast("Tagger", tagger)  # `PredictorSelector` loads one for the following options.
    if options.entropy:
        outputs_by_key["entropy"] = estimator.entropy(sequences, pinned_labels)
    if options.nbest:
        outputs_by_key["nbest"] = [
            [{"labels": labels, "probability": probability} for labels, probability in ranked_paths]
            for ranked_paths in estimator.predict_nbest(sequences, options.nbest, pinned_labels)
        ]
    if options.samples:
        outputs_by_key["samples"] = estimator.sample(sequences, options.samples, pinned_labels, seed)
    records = [
        dict(zip(outputs_by_key, sequence_outputs, strict=True))
        for sequence_outputs in zip(*outputs_by_key.values(), strict=True)
    ]
    return cast(list[Prediction], records)


class ColumnFormatter:
    """Converts predictions to text columns with one cell per token.

    Every prediction gets the same columns, even an empty one. A value of the whole path is repeated for each token.

    Args:
        classes: The model's labels.
        options: The flags that select the columns.
    """

    def __init__(self, classes: Sequence[Hashable], options: TagOptions) -> None:
        self._classes = classes
        self._options = options
        self._has_extra_columns = options.has_extra_outputs

    def format_columns(self, prediction: Prediction) -> dict[str, list[str]]:
        """Returns the cells of each column, by the column's name."""
        cells_by_column = {"predicted": list(map(str, prediction.get("predicted", ())))}
        if self._has_extra_columns:
            for column_name, column_values in self._get_extra_columns(prediction).items():
                cells_by_column[column_name] = [
                    f"{value:.6g}" if isinstance(value, float) else str(value) for value in column_values
                ]
        return cells_by_column

    def _get_extra_columns(self, prediction: Prediction) -> dict[str, Iterable[object]]:
        options = self._options
        token_count = len(prediction.get("predicted", ()))
        values_by_column: dict[str, Iterable[object]] = {}
        if options.confidence:
            values_by_column["confidence"] = prediction.get("confidence", ())
        if options.marginals:
            marginals = prediction.get("marginals", ())
            for label in self._classes:
                values_by_column[f"p({label})"] = [f"{label}/{distribution[label]:.6g}" for distribution in marginals]
        if options.spans:
            values_by_column["span_confidence"] = _get_span_confidences(prediction.get("spans", ()), token_count)
        if options.probability:
            values_by_column["probability"] = [prediction.get("probability")] * token_count
        if options.entropy:
            values_by_column["entropy"] = [prediction.get("entropy")] * token_count
        ranked_paths = prediction.get("nbest", ())
        placeholder_path = _RankedPath(labels=[_EMPTY_CELL] * token_count, probability=0)
        for rank in range(options.nbest):
            ranked_path = ranked_paths[rank] if rank < len(ranked_paths) else placeholder_path
            values_by_column[f"best_{rank + 1}"] = ranked_path["labels"]
            values_by_column[f"best_{rank + 1}_probability"] = [ranked_path["probability"]] * token_count
        for sample_index in range(options.samples):
            values_by_column[f"sample_{sample_index + 1}"] = prediction["samples"][sample_index] if prediction else ()
        return values_by_column


def _convert_span_to_dict(span: Span) -> dict[str, object]:
    return {name: value for name, value in span._asdict().items() if value is not None}


def _get_span_confidences(spans: Iterable[dict[str, Any]], token_count: int) -> list[object]:
    """Returns, for each token, the probability of the span that contains it."""
    confidences: list[object] = [_EMPTY_CELL] * token_count
    for span in spans:
        for token_index in range(span["first"], span["last"]):
            confidences[token_index] = span["confidence"]
    return confidences
