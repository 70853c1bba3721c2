"""The state of a training run on disk, so that an interrupted run can resume."""

import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from dscrf_jax.batching import devices
from dscrf_jax.errors import ModelError
from dscrf_jax.serialization import storage
from dscrf_jax.serialization._arrays import Arrays
from dscrf_jax.serialization._file_system import PathLike
from dscrf_jax.serialization._json import Description

_FIRST_SAVE_DELAY_SECONDS = 2.0
_WORK_TO_SAVE_RATIO = 20  # The interval between saves, as a multiple of the duration of the last save.


class Checkpoint:
    """A directory that belongs to one training run. With several processes, the first writes it and all read it.

    Args:
        path: The directory, which need not exist.
        run: A pytree of the data and settings that determine the run. Only its fingerprint is saved.
        mesh: The devices of the run.

    Raises:
        ModelError: `path` cannot be written.
    """

    def __init__(self, path: PathLike, run: PyTree, mesh: Mesh | None = None) -> None:
        storage.check_target(path)
        self._path = path
        self._fingerprint = devices.compute_fingerprint(run)
        self._mesh = mesh
        self._next_save_time = time.monotonic() + _FIRST_SAVE_DELAY_SECONDS

    def is_save_due(self) -> bool:
        """Returns whether a save now keeps the time spent on saves under about 5%."""
        return time.monotonic() >= self._next_save_time

    def write(self, description: Description, arrays: Arrays) -> None:
        """Atomically replaces the checkpoint with JSON values and named arrays."""
        start_time = time.monotonic()
        if devices.is_primary_process(self._mesh):
            storage.save(self._path, {"run": self._fingerprint, **description}, arrays)
        end_time = time.monotonic()
        self._next_save_time = end_time + _WORK_TO_SAVE_RATIO * (end_time - start_time)

    def read(self) -> tuple[Description, Arrays] | None:
        """Returns what `write` saved, or None if nothing is saved. Raises `ModelError` if it is from another run."""
        description, arrays = storage.load(self._path) if storage.exists(self._path) else ({}, {})
        message = f"the processes find different checkpoints at {self._path}; all must share that directory"
        devices.check_same_in_all_processes(description, self._mesh, message)
        if not description:
            return None
        if description.get("run") != self._fingerprint:
            raise self._create_mismatch_error()
        return description, arrays

    def save(self, state: PyTree, history: Sequence[Mapping[str, object]]) -> None:
        """Writes a pytree of arrays, keyed by their paths, and the history rows."""
        leaves = _flatten_with_keys(state)
        arrays = {key: np.array(leaf) for key, leaf in leaves.items() if np.size(leaf)}  # Orbax rejects empty arrays.
        self.write({"shapes": _get_shapes(leaves), "history": list(history)}, arrays)

    def restore(self, initial_state: PyTree) -> tuple[PyTree, list[Any]]:
        """Inverts `save`. Returns `initial_state` and an empty history if nothing is saved."""
        saved_document = self.read()
        if saved_document is None:
            return initial_state, []
        description, arrays = saved_document
        leaves = _flatten_with_keys(initial_state)
        if description.get("shapes") != _get_shapes(leaves):
            raise self._create_mismatch_error()
        restored_leaves = [arrays.get(key, leaf) for key, leaf in leaves.items()]
        return jax.tree.unflatten(jax.tree.structure(initial_state), restored_leaves), description["history"]

    def _create_mismatch_error(self) -> ModelError:
        return ModelError(
            f"{self._path} holds a model, or a checkpoint of other data, settings or library version; "
            "remove it or choose another directory"
        )


def check_same_run(run: PyTree, mesh: Mesh | None) -> None:
    """Raises `InputError` unless every process of `mesh` has the same data and settings in `run`."""
    message = "the processes were given different data or settings; each needs the whole corpus and the same seed"
    devices.check_same_in_all_processes(run, mesh, message)


def _flatten_with_keys(state: PyTree) -> dict[str, np.ndarray | jax.Array]:
    """Keys each leaf by its index and path, such as `3-params-0-dense`. The index keeps the keys distinct."""
    leaves = {}
    for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(state)):
        path_components = re.findall(r"\w+", jax.tree_util.keystr(path), re.ASCII)
        leaves["-".join([str(index), *path_components])] = leaf
    return leaves


def _get_shapes(leaves: dict[str, np.ndarray | jax.Array]) -> dict[str, list[int]]:
    return {key: list(np.shape(leaf)) for key, leaf in leaves.items()}
