"""Span labels such as `B-NP`: parsing them, extracting their spans, and the transitions that a scheme allows."""

import functools
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dscrf_jax._array_types import Bool, Shaped

SCHEMES = ("BIO", "BIOES", "BILOU")
"""The names of the tagging schemes that can constrain transitions."""

# The roles are Begin, Inside, Middle, End, Last, Single, Unit and Outside.
_STARTING_ROLES = ("B", "S", "U")
_ENDING_ROLES = ("E", "L", "S", "U")
_CONTINUABLE_ROLES = ("B", "I", "M")
_CONTINUING_ROLES = ("I", "M", "E", "L")

_STANDARD_LABEL_PATTERN = re.compile(r"([BIMELSU])-(.+)", re.DOTALL)
_VARIANT_LABEL_PATTERN = re.compile(r"([BIMELSU])[-_](.+)", re.DOTALL | re.IGNORECASE)
_UNTYPED_SCHEMES = (set("BIESO"), set("BMESO"), set("BILUO"))
_CONLLEVAL_UNTYPED_ROLES = ("B", "I", "E")
_OUTSIDE_LABELS = ("O", "o", "None")
_GROBID_OUTSIDE_TYPE = "<other>"


class SpanLabel(NamedTuple):
    """A parsed label.

    Attributes:
        role: The position in a span, as one of the letters `BIMELSU`, or `O` outside any span.
        span_type: The type of the span, such as `NP`. It is empty for `O` and for untyped labels.
    """

    role: str
    span_type: str = ""


_OUTSIDE_SPAN_LABEL = SpanLabel("O")


def parse_labels(labels: Iterable[Hashable]) -> dict[str, SpanLabel]:
    """Parses a label set. The whole set decides how each label is read.

    `B-X` and `B-x` are always span labels. `b-x` and `B_X` are span labels if every label but `O` has such a prefix.
    If a type has one prefix and also occurs alone, as in GROBID's `I-<x>` and `<x>`, the prefix begins a span.

    Args:
        labels: The labels of a data set.

    Returns:
        The role and span type of each label, keyed by `str(label)`.

    Examples:
        >>> parse_labels(["I-<name>", "<name>"])["I-<name>"]
        SpanLabel(role='B', span_type='<name>')
    """
    return dict(_parse_label_set(frozenset(map(str, labels))))


@functools.lru_cache(maxsize=256)
def _parse_label_set(label_names: frozenset[str]) -> dict[str, SpanLabel]:
    non_outside_names = label_names.difference(_OUTSIDE_LABELS)
    typed_labels = _parse_typed_labels(non_outside_names)
    parsed_labels = dict.fromkeys(label_names, _OUTSIDE_SPAN_LABEL)
    if _is_start_marked(typed_labels, non_outside_names):
        for label_name in non_outside_names:
            label = (
                SpanLabel("B", typed_labels[label_name].span_type)
                if label_name in typed_labels
                else SpanLabel("I", label_name)
            )
            if label.span_type != _GROBID_OUTSIDE_TYPE:
                parsed_labels[label_name] = label
    elif typed_labels:
        parsed_labels |= {
            label_name: SpanLabel(label_name) for label_name in _CONLLEVAL_UNTYPED_ROLES if label_name in label_names
        }
        parsed_labels |= typed_labels
    elif any(non_outside_names <= scheme for scheme in _UNTYPED_SCHEMES):
        parsed_labels |= {label_name: SpanLabel(label_name) for label_name in non_outside_names}
    return parsed_labels


def _parse_typed_labels(label_names: frozenset[str]) -> dict[str, SpanLabel]:
    """Parses the labels that consist of a role prefix and a span type."""
    variant_labels = _match_labels(_VARIANT_LABEL_PATTERN, label_names)
    if len(variant_labels) == len(label_names) and any(label.role in ("B", "I") for label in variant_labels.values()):
        return variant_labels
    # Among standard labels, a variant prefix counts only for one of their types.
    standard_labels = _match_labels(_STANDARD_LABEL_PATTERN, label_names)
    span_types = {label.span_type.casefold() for label in standard_labels.values()}
    return standard_labels | {
        name: label for name, label in variant_labels.items() if label.span_type.casefold() in span_types
    }


def _match_labels(pattern: re.Pattern[str], label_names: Iterable[str]) -> dict[str, SpanLabel]:
    matches = filter(None, map(pattern.fullmatch, label_names))
    return {match[0]: SpanLabel(match[1].upper(), match[2]) for match in matches}


def _is_start_marked(typed_labels: dict[str, SpanLabel], label_names: frozenset[str]) -> bool:
    """Returns whether a prefix marks only the first token of a span, and the type alone marks the others."""
    roles = {label.role for label in typed_labels.values()}
    span_types = {label.span_type for label in typed_labels.values()}
    is_grobid = roles == {"I"} and all(name.startswith("<") and name.endswith(">") for name in span_types)
    return is_grobid or (roles in ({"B"}, {"I"}) and not span_types.isdisjoint(label_names))


def spans(labels: Sequence[Hashable], classes: Iterable[Hashable] = ()) -> list[tuple[int, int, str]]:
    """Extracts the spans of one sequence in IOB1, IOB2, IOE, BIOES, BMES, BILOU or GROBID labels.

    As in conlleval, an inside label that has no span to continue begins one.

    Args:
        labels: One label per token.
        classes: The other labels of the data set. The whole label set decides how a label is read, and one sequence
            may lack some of it.

    Returns:
        The start, the exclusive end and the type of each span.

    Examples:
        >>> spans(["B-NP", "I-NP", "O", "I-VP", "B-VP"])
        [(0, 2, 'NP'), (3, 4, 'VP'), (4, 5, 'VP')]
    """
    parsed_labels = parse_labels([*labels, *classes])
    return extract_spans([parsed_labels[str(label)] for label in labels])


def extract_spans(labels: Iterable[SpanLabel]) -> list[tuple[int, int, str]]:
    """Extracts the spans of one sequence of parsed labels.

    Args:
        labels: One parsed label per token.

    Returns:
        The start, the exclusive end and the type of each span.
    """
    extracted_spans: list[tuple[int, int, str]] = []
    open_span_type = None
    for index, (role, span_type) in enumerate(labels):
        if role == "O":
            open_span_type = None
            continue
        if role in _STARTING_ROLES or span_type != open_span_type:
            span_start = index
        else:
            span_start, _, _ = extracted_spans.pop()
        extracted_spans.append((span_start, index + 1, span_type))
        open_span_type = None if role in _ENDING_ROLES else span_type
    return extracted_spans


def are_span_labels(labels: Iterable[Hashable]) -> bool:
    """Tests whether a label set encodes spans.

    Args:
        labels: The labels of a data set.

    Returns:
        Whether some labels have the form `B-NP` or `I-NP`, or all are untyped roles such as `B`, `I` and `O`.

    Examples:
        >>> are_span_labels(["B-NP", "O"]), are_span_labels(["NOUN", "VERB"])
        (True, False)
    """
    parsed_labels = parse_labels(labels).values()
    return any(role == "B" or (span_type != "" and role in ("I", "E", "S", "U")) for role, span_type in parsed_labels)


def span_joins(labels: Sequence[Hashable]) -> Bool[np.ndarray, "labels labels"]:
    """Finds the transitions that continue a span.

    Args:
        labels: The label set, in the order of the label indices.

    Returns:
        `(labels, labels)` whose entry `[i, j]` is true if label `j` after label `i` belongs to the same span.

    Examples:
        >>> span_joins(["B-X", "I-X", "O"])[:, 1].tolist()
        [True, True, False]
    """
    roles, span_types = _get_roles_and_types(labels)
    has_same_type = span_types[:, None] == span_types
    return np.isin(roles, _CONTINUABLE_ROLES)[:, None] & np.isin(roles, _CONTINUING_ROLES) & has_same_type


def scheme_moves(labels: Sequence[Hashable], scheme: str) -> Bool[np.ndarray, "states states"]:
    """Builds the mask of the transitions that a tagging scheme allows.

    Args:
        labels: The label set, in the order of the label indices.
        scheme: `"BIO"`, `"BIOES"` or `"BILOU"`. The last two require every span to end with an end label.

    Returns:
        `(labels + 1, labels + 1)` whose entry `[i, j]` is true if label `j` may follow label `i`. The last row is the
        start of a sequence, and the last column is its end.

    Examples:
        >>> scheme_moves(["B-X", "I-X", "O"], "BIO")[:, 1].tolist()
        [True, True, False, False]
    """
    labels = [*labels, "O"]  # The boundary of a sequence behaves like `O`.
    roles, _ = _get_roles_and_types(labels)
    needs_continuation = np.isin(roles, _CONTINUABLE_ROLES) & (scheme != "BIO")
    needs_predecessor = np.isin(roles, _CONTINUING_ROLES)
    return span_joins(labels) | ~(needs_continuation[:, None] | needs_predecessor)


def likely_scheme(labels: Sequence[Hashable]) -> str | None:
    """Infers the tagging scheme from a label set. It does not check that any sequence follows the scheme.

    Args:
        labels: The labels of a data set.

    Returns:
        `"BIOES"` if a label ends a span (which includes BILOU), `"BIO"` for other span labels, and otherwise None.
    """
    if not are_span_labels(labels):
        return None
    has_ending_role = any(label.role in _ENDING_ROLES for label in parse_labels(labels).values())
    return "BIOES" if has_ending_role else "BIO"


def _get_roles_and_types(
    labels: Sequence[Hashable],
) -> tuple[Shaped[np.ndarray, " labels"], Shaped[np.ndarray, " labels"]]:
    parsed_labels = parse_labels(labels)
    ordered_labels = [parsed_labels[str(label)] for label in labels]
    roles = np.array([label.role for label in ordered_labels])
    span_types = np.array([label.span_type for label in ordered_labels], object)
    return roles, span_types
