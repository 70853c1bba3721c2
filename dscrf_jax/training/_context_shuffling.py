"""Context shuffling: a regularizer that moves frames, with their labels, into random contexts.

A stack with wide windows can memorize the label sequences of its training data, such as a small lexicon, and then
misread every other sequence. If a part of each epoch has a random order, it must also learn to read a frame alone.
"""

import jax
import numpy as np
from jaxtyping import Int, Shaped

from dscrf_jax.model import BatchOverflow, Inputs

_FRAME_FIELD_NAMES = ("dense", "ids", "values", "move_ids", "frame_weights", "pins")


def shuffle_contexts(
    rng: np.random.Generator, inputs: Inputs, labels: Shaped[np.ndarray, "rows time ..."], row_fraction: float
) -> tuple[Inputs, Shaped[np.ndarray, "rows time ..."]]:
    """Permutes the runs of equal labels among a random fraction of the rows. The mask and the resets do not change.

    A frame only moves among sequences of equal weight, so that it keeps its weight.
    """
    inputs, labels = jax.device_get((inputs, labels))
    source_cells = _sample_source_cells(rng, inputs, labels, row_fraction)

    def gather_frames(array: np.ndarray) -> np.ndarray:
        return array.reshape(-1, *array.shape[2:])[source_cells]

    arrays_by_field = {name: jax.tree.map(gather_frames, getattr(inputs, name)) for name in _FRAME_FIELD_NAMES}
    overflow = None
    if inputs.overflow is not None:
        overflow_entries = inputs.overflow.to_entries().take_frames(source_cells.ravel())
        overflow = BatchOverflow.from_entries(overflow_entries, source_cells.shape)
    return inputs.replace(**arrays_by_field, overflow=overflow), gather_frames(labels)


def _sample_source_cells(
    rng: np.random.Generator, inputs: Inputs, labels: np.ndarray, row_fraction: float
) -> Int[np.ndarray, "rows time"]:
    """Returns the flat index of the frame that each cell gets."""
    mask = np.asarray(inputs.live)
    is_shuffled_row = rng.permutation(len(mask)) < row_fraction * len(mask)
    cells = np.flatnonzero(mask & is_shuffled_row[:, None])
    cell_labels = labels.reshape(mask.size, -1)[cells]
    is_run_start = (cell_labels != np.roll(cell_labels, 1, 0)).any(1)
    if inputs.resets is not None:
        is_run_start |= np.ravel(inputs.resets)[cells]
    run_keys = rng.random(len(cells) + 1)[np.cumsum(is_run_start)]
    weights = np.ones(len(cells)) if inputs.weights is None else np.ravel(inputs.weights)[cells]
    source_cells = np.arange(mask.size)
    source_cells[cells[np.argsort(weights, kind="stable")]] = cells[np.lexsort((run_keys, weights))]
    return source_cells.reshape(mask.shape)
