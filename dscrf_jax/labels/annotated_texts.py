"""Converts raw texts with character spans, as `fit` and `score` take them, to words and BIO labels."""

from collections.abc import Iterable, Mapping, Sequence

from dscrf_jax.errors import InputError, locate_errors
from dscrf_jax.features import RawSequence, Tokenizer
from dscrf_jax.labels.encoding import LabelSequences, PartialLabel
from dscrf_jax.labels.offsets import SpanAligner, parse_spans


def has_character_spans(X: Sequence[RawSequence], y: LabelSequences) -> bool:
    """Returns whether the sequences are raw texts, and `y` has spans instead of labels."""
    if not len(X) or not all(isinstance(text, str) for text in X):
        return False
    return all(
        isinstance(spans, Mapping)
        or (isinstance(spans, Iterable) and all(isinstance(span, tuple | list | Mapping) for span in spans))
        for spans in y
    )


def tokenize_annotated_texts(
    texts: Sequence[str], span_lists: LabelSequences, tokenizer: Tokenizer, dataset_name: str | None = None
) -> tuple[list[RawSequence], list[Sequence[PartialLabel]]]:
    """Returns the words and the BIO labels of each text. A `DataWarning` counts the spans that do not fit the words."""
    if len(texts) != len(span_lists):
        raise InputError(f"there are {len(texts)} texts but {len(span_lists)} lists of spans", dataset=dataset_name)
    aligner = SpanAligner()
    word_lists = []
    label_lists: list[Sequence[PartialLabel]] = []
    for index, (text, spans) in enumerate(zip(texts, span_lists, strict=True)):
        token_offsets = tokenizer(text)
        word_lists.append([text[start:end] for start, end in token_offsets])
        with locate_errors(dataset=dataset_name, sequence_index=index):
            label_lists.append(aligner.label_tokens(text, token_offsets, parse_spans(spans), sequence_index=index))
    aligner.warn_about_adjustments(dataset=dataset_name)
    return word_lists, label_lists
