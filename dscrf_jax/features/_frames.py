"""`Frames`, the arrays that every kind of input is converted to, and the check of their values."""

import dataclasses

import numpy as np

from dscrf_jax._array_types import Bool, Float, Int
from dscrf_jax.batching import round_up, round_up_to_bucket
from dscrf_jax.errors import InputError, Location, format_location
from dscrf_jax.features._overflow import Overflow

Lengths = Int[np.ndarray, " sequences"]

MAX_ABSOLUTE_VALUE = 1e15  # Its square is well within the range of float32.

_MAX_SMALL_BATCH_FRAMES = 4096
_MIN_SMALL_BATCH_SLOTS = 32
_LARGE_BATCH_SLOT_MULTIPLE = 8


@dataclasses.dataclass(frozen=True)
class Frames:
    """The features of a list of sequences, concatenated in order, with one row per frame (token).

    The arrays correspond to the fields of `model.Inputs`, and are None where they do not apply. A sparse feature
    occupies one *slot* (column) of `ids`.

    Attributes:
        lengths: `(sequences,)` the number of frames in each sequence.
        dense: `(frames, dim)` dense features.
        ids: `(frames, slots)` indices into `Pipeline.attributes`. An empty slot holds -1.
        values: `(frames, slots)` the value of the attribute in each slot. None means that every value is 1.
        move_ids: `(frames, move_slots)` indices into `Pipeline.move_attributes`, for the transition into each frame.
        weights: `(frames,)` the weight of the sequence that each frame belongs to.
        frame_weights: `(frames,)` the class weight of each frame.
        pins: `(frames, labels)` a mask of the labels that each frame may take.
        overflow: The features that exceed the slots of `ids`, if a few tokens have far more features than the others.
    """

    lengths: Lengths
    dense: Float[np.ndarray, "frames dim"] | None = None
    ids: Int[np.ndarray, "frames slots"] | None = None
    values: Float[np.ndarray, "frames slots"] | None = None
    move_ids: Int[np.ndarray, "frames move_slots"] | None = None
    weights: Float[np.ndarray, " frames"] | None = None
    frame_weights: Float[np.ndarray, " frames"] | None = None
    pins: Bool[np.ndarray, "frames labels"] | None = None
    overflow: Overflow | None = None

    def arrays(self) -> dict[str, np.ndarray]:
        """Collects the per-frame arrays.

        Returns:
            Each field that has one row per frame and is not None, by name.
        """
        fields = vars(self).items()
        return {name: array for name, array in fields if name not in ("lengths", "overflow") and array is not None}

    def collect_ids(self, field: str = "ids") -> Int[np.ndarray, "..."]:
        """Collects all attribute indices of a field, for counting.

        Args:
            field: `"ids"` or `"move_ids"`.

        Returns:
            The indices in an unspecified shape, including those of `overflow`. Empty slots are -1.
        """
        ids = getattr(self, field)
        if field == "ids" and self.overflow is not None:
            return np.append(ids, self.overflow.ids)
        return ids

    def take(self, sequences: Bool[np.ndarray, " sequences"]) -> "Frames":
        """Selects sequences.

        Args:
            sequences: `(sequences,)` a mask that is true for the sequences to keep.

        Returns:
            The frames of those sequences.
        """
        is_selected = np.repeat(sequences, self.lengths)
        selected_arrays = {name: array[is_selected] for name, array in self.arrays().items()}
        overflow = None if self.overflow is None else self.overflow.take_frames(np.flatnonzero(is_selected))
        return Frames(self.lengths[sequences], overflow=overflow, **selected_arrays)

    def with_usual_slots(self) -> "Frames":
        """Pads the slots to a bucket size, so that few shapes are compiled however many features the tokens have.

        Up to 4,096 frames are padded to a power of two of at least 32 slots, and always get `values`. Larger batches
        are only padded to a multiple of 8, since more padding would cost more than a compilation.

        Returns:
            The same features, with empty slots appended.
        """
        if self.ids is None:
            return self
        frame_count, slot_count = self.ids.shape
        is_small_batch = frame_count <= _MAX_SMALL_BATCH_FRAMES
        if is_small_batch:
            padded_slot_count = round_up_to_bucket(slot_count, minimum=_MIN_SMALL_BATCH_SLOTS)
        else:
            padded_slot_count = round_up(slot_count, _LARGE_BATCH_SLOT_MULTIPLE)
        padded_ids = np.full((frame_count, padded_slot_count), -1, np.int32)
        padded_ids[:, :slot_count] = self.ids
        if self.values is None:
            return dataclasses.replace(
                self, ids=padded_ids, values=np.ones(padded_ids.shape) if is_small_batch else None
            )
        padded_values = np.ones(padded_ids.shape)
        padded_values[:, :slot_count] = self.values
        return dataclasses.replace(self, ids=padded_ids, values=padded_values)

    def renumbered(self, numbers: Int[np.ndarray, " attributes"], field: str = "ids") -> "Frames":
        """Maps the attribute indices to those of another vocabulary.

        Args:
            numbers: `(attributes,)` the new index of each attribute, or -1 to drop it.
            field: `"ids"` or `"move_ids"`.

        Returns:
            The same frames with each index `i` of `field` replaced by `numbers[i]`.
        """
        new_id_by_old_id = np.append(numbers, np.int32(-1)).astype(np.int32)  # The last entry maps -1 to itself.
        old_ids = getattr(self, field)
        renumbered_ids = None if old_ids is None else new_id_by_old_id[old_ids]
        if field == "move_ids":
            return dataclasses.replace(self, move_ids=renumbered_ids)
        overflow = None if self.overflow is None else self.overflow._replace(ids=new_id_by_old_id[self.overflow.ids])
        return dataclasses.replace(self, ids=renumbered_ids, overflow=overflow)


def locate_frame(lengths: Lengths, frame: int) -> Location:
    """Finds the sequence and the token of a row of the concatenated frames.

    Args:
        lengths: `(sequences,)` the length of each sequence.
        frame: The row index.

    Returns:
        The `sequence_index` and `token_index`, as keyword arguments for `InputError`.
    """
    sequence_ends = np.cumsum(lengths)
    sequence_index = int(np.searchsorted(sequence_ends, frame, side="right"))
    sequence_start = sequence_ends[sequence_index] - lengths[sequence_index]
    return Location(sequence_index=sequence_index, token_index=int(frame - sequence_start))


def place(lengths: Lengths, frame: int) -> str:
    """Formats the location of a row of the concatenated frames.

    Args:
        lengths: `(sequences,)` the length of each sequence.
        frame: The row index.

    Returns:
        Text such as `"sequence 2, position 0"`.
    """
    return format_location(**locate_frame(lengths, frame))


def find_invalid_value(values: Float[np.ndarray, "frames columns"]) -> tuple[int, int] | None:
    """Returns the row and column of the first value that is NaN or exceeds `MAX_ABSOLUTE_VALUE`, if there is one."""
    if values.min(initial=0) >= -MAX_ABSOLUTE_VALUE and values.max(initial=0) <= MAX_ABSOLUTE_VALUE:
        return None
    row, column = np.argwhere(~(np.abs(values) <= MAX_ABSOLUTE_VALUE))[0]
    return int(row), int(column)


def make_invalid_value_error(location: Location, feature: str | int, value: float | str) -> InputError:
    """Returns the error for a value that `find_invalid_value` reported."""
    return InputError(
        f"feature {feature!r} is {value}; values must be finite and within ±{MAX_ABSOLUTE_VALUE:g}", **location
    )
