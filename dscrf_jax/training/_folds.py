"""Assigns sequences to cross-validation folds or to a held-out set, without splitting a group."""

import warnings

import numpy as np
from jaxtyping import Bool, Int

FOLD_COUNT = 4
NO_FOLD_INDEX = -1
_MAX_CROSS_VALIDATION_SEQUENCES = 1000
_HELD_OUT_FOLD_COUNT = 10
_MIN_HELD_OUT_SEQUENCES = 50
_MAX_HELD_OUT_FRACTION = 1 / 3


def select_held_out(
    labels: Int[np.ndarray, " sequences"], groups: Int[np.ndarray, " sequences"], seed: int
) -> Bool[np.ndarray, " sequences"]:
    """Holds out whole groups, about a tenth of the sequences, for early stopping.

    It holds out nothing if that would give fewer than 50 sequences, take more than a third of the data, or
    leave a class without training sequences.

    Args:
        labels: The class index of each sequence, by which the choice is stratified. A tagger passes zeros.
        groups: The group index of each sequence.
        seed: The seed of the choice.

    Returns:
        True for each held-out sequence.
    """
    is_held_out = assign_folds(labels, groups, seed, _HELD_OUT_FOLD_COUNT, max_sequences=len(labels)) == 0
    is_usable = _MIN_HELD_OUT_SEQUENCES <= is_held_out.sum() <= _MAX_HELD_OUT_FRACTION * len(labels)
    return is_held_out & is_usable & np.isin(labels, labels[~is_held_out]).all()


def assign_folds(
    labels: Int[np.ndarray, " sequences"],
    groups: Int[np.ndarray, " sequences"],
    seed: int,
    fold_count: int = FOLD_COUNT,
    max_sequences: int = _MAX_CROSS_VALIDATION_SEQUENCES,
) -> Int[np.ndarray, " sequences"]:
    """Assigns a random sample of the sequences to stratified folds, and -1 to the others.

    A group stays in one fold. The exception is a class that has a single group, as when the label is the speaker: it
    could not be both trained on and held out, so its sequences are spread over the folds. Very small data gets fewer
    folds, or none.
    """
    from sklearn.model_selection import StratifiedGroupKFold

    rng = np.random.default_rng(seed)
    fold_by_sequence = np.full(len(labels), NO_FOLD_INDEX)
    sample_indices = rng.permutation(len(labels))[:max_sequences]
    labels = labels[sample_indices]
    groups = groups[sample_indices]

    groups_per_class = np.bincount(np.unique(np.c_[labels, groups], axis=0)[:, 0])
    singleton_group_ids = groups.max() + 1 + np.arange(len(labels))
    groups = np.where(groups_per_class[labels] > 1, groups, singleton_group_ids)
    distinct_groups, group_indices = np.unique(groups, return_inverse=True)
    fold_count = min(fold_count, len(distinct_groups), int(np.bincount(labels).max()))
    if fold_count < 2:
        return fold_by_sequence

    # The splitter breaks ties by group index, so random indices shuffle the folds and keep them stratified.
    shuffled_group_ids = rng.permutation(len(distinct_groups))[group_indices]
    with warnings.catch_warnings():
        # A class with fewer sequences than folds is valid: a sequence is scored only if another fold has its class.
        warnings.filterwarnings("ignore", "The least populated class")
        fold_splits = list(StratifiedGroupKFold(fold_count).split(labels, labels, shuffled_group_ids))
    for fold, (_, held_out_indices) in enumerate(fold_splits):
        fold_by_sequence[sample_indices[held_out_indices]] = fold
    return fold_by_sequence
