"""Prediction for a `HiddenCRF`, in which the probability of labels is a sum over state paths."""

import itertools
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from dscrf_jax._array_types import Bool
from dscrf_jax.features import RawSequence
from dscrf_jax.labels.encoding import Label, LabelSequences, PartialLabel, SequencePins, to_optional_list
from dscrf_jax.labels.spans import span_joins
from dscrf_jax.prediction._outputs import Span

type _PathProbability = Callable[..., list[float]]  # A tagger's method `path_probability`.


def get_hidden_decoding(latent: str) -> Literal["viterbi", "posterior"]:
    """Returns the decoding rule that matches the training criterion `latent`."""
    return "posterior" if latent == "sum" else "viterbi"


def score_hypotheses(
    path_probability: _PathProbability,
    X: Sequence[RawSequence],
    hypothesis_lists: Sequence[LabelSequences],
    pinned: Sequence[SequencePins] | None,
) -> list[list[float]]:
    """Computes the probabilities of several label sequences per input sequence, in one batched call."""
    sequence_indices = [index for index, hypotheses in enumerate(hypothesis_lists) for _ in hypotheses]
    pinned = to_optional_list(pinned)
    repeated_pins = None if pinned is None else [pinned[index] for index in sequence_indices]
    repeated_sequences = [X[index] for index in sequence_indices]
    all_hypotheses = list(itertools.chain.from_iterable(hypothesis_lists))
    probabilities = iter(path_probability(repeated_sequences, all_hypotheses, repeated_pins))
    return [list(itertools.islice(probabilities, len(hypotheses))) for hypotheses in hypothesis_lists]


def rescore_spans(
    path_probability: _PathProbability,
    classes: list[Label],
    X: Sequence[RawSequence],
    label_lists: list[list[Label]],
    span_lists: list[list[Span]],
    pinned: Sequence[SequencePins] | None,
) -> list[list[Span]]:
    """Replaces the confidence of each span's state path by that of its labels."""
    continues_span = span_joins(classes)
    hypothesis_lists = [
        [_describe_exact_span(span, labels, classes, continues_span) for span in spans]
        for labels, spans in zip(label_lists, span_lists, strict=True)
    ]
    confidence_lists = score_hypotheses(path_probability, X, hypothesis_lists, pinned)
    return [
        [span._replace(confidence=confidence) for span, confidence in zip(spans, confidences, strict=True)]
        for spans, confidences in zip(span_lists, confidence_lists, strict=True)
    ]


def _describe_exact_span(
    span: Span, labels: list[Label], classes: list[Label], continues_span: Bool[np.ndarray, "classes classes"]
) -> list[PartialLabel]:
    """Returns partial labels that fix the span's labels, and forbid its two neighbors to extend it."""
    partial_labels: list[PartialLabel] = [None] * len(labels)
    partial_labels[span.first : span.last] = labels[span.first : span.last]
    if span.first > 0:
        extends_left = continues_span[:, classes.index(labels[span.first])]
        partial_labels[span.first - 1] = set(itertools.compress(classes, ~extends_left))
    if span.last < len(labels):
        extends_right = continues_span[classes.index(labels[span.last - 1])]
        partial_labels[span.last] = set(itertools.compress(classes, ~extends_right))
    return partial_labels
