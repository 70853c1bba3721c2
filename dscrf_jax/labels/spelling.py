"""Matches labels that differ only in letter case or Unicode normalization."""

import itertools
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

from dscrf_jax.errors import InputError
from dscrf_jax.labels.spans import are_span_labels, parse_labels
from dscrf_jax.unicode import normalize_nfc

type GoldLabel = Any  # A hashable label, None, or a collection of candidate labels.

_CANDIDATE_SET_TYPES = (set, frozenset, list, tuple)
_MAX_CONFLICTS_IN_MESSAGE = 5


def match_spelling(
    labellings: Iterable[Iterable[GoldLabel]], classes: Iterable[Hashable], min_case_conflicts: int = 1
) -> list[list[GoldLabel]]:
    """Converts gold labels to the spelling of a model's labels.

    Labels match in any Unicode normal form. Span labels match in any letter case, unless `classes` has two that differ
    only in case. For other labels case may carry meaning, so a mismatch is an error.

    Args:
        labellings: The gold labels of each sequence. None and sets of candidates are allowed.
        classes: The labels with the reference spelling.
        min_case_conflicts: The number of distinct non-span labels that must differ in case to cause an error.

    Returns:
        The labels of each sequence as a list, in the reference spelling.

    Raises:
        InputError: Labels that are not span labels differ from `classes` only in case.

    Examples:
        >>> match_spelling([["b-per", "i-per"]], ["B-PER", "I-PER", "O"])
        [['B-PER', 'I-PER']]
    """
    label_rows = list(map(list, labellings))
    reference_names = {label for label in classes if isinstance(label, str)}
    gold_names = _collect_names(itertools.chain.from_iterable(label_rows))
    if gold_names <= reference_names:
        return label_rows

    reference_by_nfc = {normalize_nfc(name): name for name in reference_names}
    spelling_by_label = {
        name: reference_by_nfc[normalize_nfc(name)]
        for name in gold_names - reference_names
        if normalize_nfc(name) in reference_by_nfc
    }
    unknown_names = gold_names - reference_names - spelling_by_label.keys()
    reference_by_casefold = {_casefold_label(name): name for name in reference_names}
    is_case_significant = len(reference_by_casefold) < len(reference_names)
    if not is_case_significant:
        case_conflicts = {
            name: reference_by_casefold[_casefold_label(name)]
            for name in unknown_names
            if _casefold_label(name) in reference_by_casefold
        }
        if are_span_labels(reference_names) or are_span_labels(gold_names):
            spelling_by_label |= _match_span_types(unknown_names, reference_names) | case_conflicts
        elif len(case_conflicts) >= min_case_conflicts:
            raise _make_case_conflict_error(label_rows, case_conflicts)
    if not spelling_by_label:
        return label_rows
    return [[_respell_label(label, spelling_by_label) for label in row] for row in label_rows]


def find_spelling_variants(labels: Collection[Hashable]) -> tuple[str, str] | None:
    """Finds two labels that are one label, or have one span type, in different spellings.

    Args:
        labels: The distinct labels of a training set.

    Returns:
        The first such pair in sorted order, or None.
    """
    label_names = sorted(label for label in labels if isinstance(label, str))
    normalize_label = _casefold_label if are_span_labels(label_names) else normalize_nfc
    parsed_labels = parse_labels(label_names)
    first_name_by_label: dict[str, str] = {}
    first_name_by_type: dict[str, str] = {}
    for label_name in label_names:
        earlier_name = first_name_by_label.setdefault(normalize_label(label_name), label_name)
        if earlier_name != label_name:
            return earlier_name, label_name
        span_type = parsed_labels[label_name].span_type
        earlier_name = first_name_by_type.setdefault(_casefold_label(span_type), label_name)
        if parsed_labels[earlier_name].span_type != span_type:
            return earlier_name, label_name
    return None


def _match_span_types(label_names: Collection[str], reference_names: Collection[str]) -> dict[str, str]:
    """Respells the type in labels such as `I-RATING`, which the reference may have only as `B-Rating`."""
    parsed_labels = parse_labels([*label_names, *reference_names])
    reference_by_label = {parsed_labels[name]: name for name in reference_names if parsed_labels[name].span_type}
    reference_types = [parsed_labels[name].span_type for name in reference_names]
    reference_type_by_casefold = {_casefold_label(span_type): span_type for span_type in reference_types}
    spelling_by_label = {}
    for name in label_names:
        if span_type := parsed_labels[name].span_type:
            reference_type = reference_type_by_casefold.get(_casefold_label(span_type), span_type)
            label = parsed_labels[name]._replace(span_type=reference_type)
            spelling_by_label[name] = reference_by_label.get(label, name.removesuffix(span_type) + reference_type)
    return spelling_by_label


def _collect_names(labels: Iterable[GoldLabel]) -> set[str]:
    """Returns the distinct strings among labels and sets of candidates."""
    labels = list(labels)
    if any(issubclass(label_type, _CANDIDATE_SET_TYPES) for label_type in set(map(type, labels))):
        candidate_sets = (label if isinstance(label, _CANDIDATE_SET_TYPES) else [label] for label in labels)
        labels = itertools.chain.from_iterable(candidate_sets)
    return {label for label in set(labels) if isinstance(label, str)}


def _make_case_conflict_error(
    label_rows: Sequence[Sequence[GoldLabel]], case_conflicts: Mapping[str, str]
) -> InputError:
    """Returns an error that lists the conflicts, with the location of the first one in `label_rows`."""
    conflicting_labels = sorted(case_conflicts)[:_MAX_CONFLICTS_IN_MESSAGE]
    examples_text = ", ".join(f"{name!r} against {case_conflicts[name]!r}" for name in conflicting_labels)
    sequence_index, token_index = next(
        (sequence_index, token_index)
        for sequence_index, row in enumerate(label_rows)
        for token_index, label in enumerate(row)
        if not _collect_names([label]).isdisjoint(case_conflicts)
    )
    return InputError(
        f"gold labels differ from the model's only in letter case: {examples_text}",
        sequence_index=sequence_index,
        token_index=token_index,
    )


def _respell_label(label: GoldLabel, spelling_by_label: dict[str, str]) -> GoldLabel:
    if isinstance(label, _CANDIDATE_SET_TYPES):
        return {spelling_by_label.get(candidate, candidate) for candidate in label}
    return spelling_by_label.get(label, label)


def _casefold_label(label: str) -> str:
    return normalize_nfc(label).casefold().strip()
