"""Confidence intervals of a tagger's scores, by the jackknife over groups of sequences."""

import itertools
from collections.abc import Hashable, Sequence

import numpy as np

from dscrf_jax._array_types import Float
from dscrf_jax.errors import InputError
from dscrf_jax.features import intern
from dscrf_jax.labels.spans import are_span_labels
from dscrf_jax.metrics._scores import LabelSequences, extract_segments, prepare_labels
from dscrf_jax.validation import check_argument


def compute_intervals(
    gold: LabelSequences, predicted: LabelSequences, groups: Sequence[Hashable] | None = None, level: float = 0.95
) -> dict[str, tuple[float, float]]:
    """Estimates how much the scores of `report` would vary with another sample of sequences or groups.

    Each interval is the score plus or minus Student's t times the delete-one-group jackknife's standard error. It does
    not cover the variation that another training set would cause.

    Args:
        gold: The gold labels of each sequence. See `accuracy` for unknown and ambiguous gold labels.
        predicted: The predicted labels of each sequence.
        groups: The group of each sequence, such as its speaker. By default the sequences are independent.
        level: The confidence level.

    Returns:
        The lower and the upper bound, in percent, of `accuracy` and, for span labels, `precision`, `recall` and `f1`.

    Raises:
        InputError: The arguments differ in length, or fewer than two groups have gold labels.
    """
    from scipy import special  # It is slow to import.

    check_argument(0 < level < 1, "level", "between 0 and 1", level)
    gold_rows, predicted_rows = prepare_labels(gold, predicted)
    if groups is not None and len(groups) != len(gold_rows):
        raise InputError(f"there are {len(gold_rows)} sequences but {len(groups)} groups")
    _, group_indices = intern(range(len(gold_rows)) if groups is None else groups)
    token_counts = np.bincount(group_indices, [sum(label is not None for label in row) for row in gold_rows])
    is_scored = token_counts > 0
    if is_scored.sum() < 2:
        raise InputError("an interval needs at least two sequences or groups with gold labels")
    correct_counts = [
        sum(label is not None and label == prediction for label, prediction in zip(*rows, strict=True))
        for rows in zip(gold_rows, predicted_rows, strict=True)
    ]
    # Every score is a ratio of sums over the groups.
    ratios = {"accuracy": (np.bincount(group_indices, correct_counts), token_counts)}
    if are_span_labels(set(itertools.chain(*gold_rows, *predicted_rows))):
        gold_spans, predicted_spans = extract_segments(gold_rows, predicted_rows)
        gold_counts, predicted_counts, correct_span_counts = (
            np.bincount(group_indices[[span[0] for span in spans]], minlength=len(token_counts)).astype(float)
            for spans in (gold_spans, predicted_spans, gold_spans & predicted_spans)
        )
        ratios["precision"] = (correct_span_counts, predicted_counts)
        ratios["recall"] = (correct_span_counts, gold_counts)
        ratios["f1"] = (2 * correct_span_counts, gold_counts + predicted_counts)
    t_quantile = float(special.stdtrit(is_scored.sum() - 1, (1 + level) / 2))
    return {
        name: _compute_ratio_interval(numerators[is_scored], denominators[is_scored], t_quantile)
        for name, (numerators, denominators) in ratios.items()
    }


def _compute_ratio_interval(
    numerators: Float[np.ndarray, " groups"], denominators: Float[np.ndarray, " groups"], t_quantile: float
) -> tuple[float, float]:
    ratio = numerators.sum() / max(1, denominators.sum())
    jackknife_ratios = (numerators.sum() - numerators) / np.maximum(1, denominators.sum() - denominators)
    half_width = t_quantile * np.sqrt((len(numerators) - 1) * jackknife_ratios.var())
    return 100 * float(max(0, ratio - half_width)), 100 * float(min(1, ratio + half_width))
