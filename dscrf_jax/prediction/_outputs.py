"""The types that a tagger's prediction methods return."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from dscrf_jax.labels.encoding import Label


class Span(NamedTuple):
    """A labeled span of tokens.

    Attributes:
        label: The type of the span, such as `"PER"`.
        first: The index of its first token.
        last: The index after its last token.
        confidence: The probability of exactly this span.
        start: For raw text, the offset of its first character.
        end: For raw text, the offset after its last character.
        text: For raw text, the characters from `start` to `end`.
    """

    label: str
    first: int
    last: int
    confidence: float
    start: int | None = None
    end: int | None = None
    text: str | None = None


class Segment(NamedTuple):
    """A maximal run of steps with the same predicted label.

    Attributes:
        label: The label.
        first: The index of its first step.
        last: The index after its last step.
        confidence: The mean probability of the label over those steps.
    """

    label: Label
    first: int
    last: int
    confidence: float


class LabelLists(list[list[Label]]):
    """The list that `predict` returns. Several can be joined by `numpy.concatenate`, as `cross_val_predict` does."""

    def __array_function__(
        self, function: Callable[..., Any], types: Collection[type], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Any:
        joins_label_lists = function is np.concatenate and all(isinstance(part, LabelLists) for part in args[0])
        if joins_label_lists and len(args) == 1 and not kwargs:
            return np.fromiter((labels for part in args[0] for labels in part), object)
        return np.empty(0).__array_function__(function, (np.ndarray,), args, kwargs)  # NumPy's own implementation.


def add_character_offsets(span: Span, text: str, token_offsets: list[tuple[int, int]]) -> Span:
    """Returns the span with the characters that its tokens cover."""
    start, _ = token_offsets[span.first]
    _, end = token_offsets[span.last - 1]
    return span._replace(start=start, end=end, text=text[start:end])
