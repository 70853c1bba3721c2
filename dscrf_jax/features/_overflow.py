"""The features of unusually wide tokens, stored as a list so that other tokens are not padded to their width."""

from typing import NamedTuple

import numpy as np

from dscrf_jax._array_types import Float, Int
from dscrf_jax.batching import segment_positions

# A token is wide if it has more features than both this count and this multiple of the mean count.
_MIN_WIDE_COUNT = 32
_MIN_WIDE_TO_MEAN_RATIO = 4


class Overflow(NamedTuple):
    """Sparse features that do not fit the slots of their frame, in coordinate (COO) format and sorted by frame.

    Attributes:
        frames: `(entries,)` the frame index of each feature.
        ids: `(entries,)` its attribute index.
        values: `(entries,)` its value.
    """

    frames: Int[np.ndarray, " entries"]
    ids: Int[np.ndarray, " entries"]
    values: Float[np.ndarray, " entries"]

    def take_frames(self, indices: Int[np.ndarray, " selected"]) -> "Overflow":
        """Selects frames.

        Args:
            indices: `(selected,)` frame indices. The index -1 selects no entries.

        Returns:
            The entries of those frames. Their new frame index is the position in `indices`.
        """
        entry_starts = np.searchsorted(self.frames, indices)
        entry_counts = np.searchsorted(self.frames, indices, side="right") - entry_starts
        new_frame_indices = np.repeat(np.arange(len(indices)), entry_counts)
        entry_indices = entry_starts[new_frame_indices] + segment_positions(entry_counts)
        return Overflow(new_frame_indices, self.ids[entry_indices], self.values[entry_indices])


def fill_slots(
    feature_counts: Int[np.ndarray, " frames"],
    ids: Int[np.ndarray, " features"],
    attribute_values: Float[np.ndarray, " attributes"],
) -> tuple[Int[np.ndarray, "frames slots"], Overflow | None]:
    """Lays out ragged features in a fixed number of slots per frame.

    Args:
        feature_counts: The number of features of each frame.
        ids: The attribute indices of all frames, concatenated.
        attribute_values: The value that belongs to each attribute index.

    Returns:
        The slots, padded with -1, and the features that do not fit, if there are any.
    """
    slot_count = _choose_slot_count(feature_counts)
    overflow = None
    if feature_counts.max(initial=0) > slot_count:
        frame_indices = np.repeat(np.arange(len(feature_counts)), feature_counts)
        is_excess = segment_positions(feature_counts) >= slot_count
        overflow = Overflow(frame_indices[is_excess], ids[is_excess], attribute_values[ids[is_excess]])
        ids = ids[~is_excess]
    slot_ids = np.full((len(feature_counts), slot_count), -1, np.int32)
    slot_ids[np.arange(slot_count) < feature_counts[:, None]] = ids
    return slot_ids, overflow


def _choose_slot_count(feature_counts: Int[np.ndarray, " frames"]) -> int:
    """Returns the largest feature count, ignoring wide tokens if the slots would otherwise be mostly padding.

    Examples:
        >>> _choose_slot_count(np.array([3] * 100 + [40])), _choose_slot_count(np.array([3] * 100 + [5000]))
        (40, 3)
    """
    if not len(feature_counts):
        return 1
    wide_threshold = max(_MIN_WIDE_COUNT, _MIN_WIDE_TO_MEAN_RATIO * feature_counts.mean())
    if feature_counts.max() > 2 * wide_threshold:
        feature_counts = feature_counts[feature_counts <= wide_threshold]
    return max(1, int(feature_counts.max()))
