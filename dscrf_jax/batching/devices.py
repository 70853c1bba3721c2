"""Data parallelism: the devices that share a job, and the sharding of arrays across them.

A job's devices are a `Mesh` with one axis, or None for the default device alone.
"""

import functools
import hashlib
import pickle
from collections.abc import Iterator, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from dscrf_jax.batching._sizes import round_up_to_bucket
from dscrf_jax.errors import InputError

Devices = int | Literal["all"] | None

__all__ = ["mesh_of"]

ROW_AXIS = "rows"
ROW_PARTITION = PartitionSpec(ROW_AXIS)

_MIN_MESSAGE_BYTES = 2**16


def mesh_of(devices: Devices) -> Mesh | None:
    """Creates the `mesh` argument of the training functions.

    Args:
        devices: A number of devices; `"all"` for those of every process that `jax.distributed` has joined; or None
            for the default device.

    Returns:
        A mesh with one axis, or None if there is only one device.

    Raises:
        InputError: There are not that many devices, or a multi-process job does not use all of them.
    """
    if devices is None:
        return None
    device_count = jax.device_count()
    if devices != "all" and not (isinstance(devices, int | np.integer) and 1 <= devices <= device_count):
        raise InputError(
            f"devices must be 'all' or a device count, and JAX has {device_count}, got {devices!r}. For several CPU "
            "devices, set JAX_NUM_CPU_DEVICES before Python starts"
        )
    if jax.process_count() > 1 and devices not in ("all", device_count):
        raise InputError(f"with several processes, devices must be 'all', got {devices}")
    mesh_devices = jax.devices()[: device_count if devices == "all" else devices]
    return Mesh(np.array(mesh_devices), ROW_AXIS) if len(mesh_devices) > 1 else None


def is_primary_process(mesh: Mesh | None) -> bool:
    """Returns whether this is the process that writes the job's files."""
    return get_process_index(mesh) == 0


def get_process_count(mesh: Mesh | None) -> int:
    """Returns the number of processes that share the job."""
    return jax.process_count() if mesh is not None and mesh.is_multi_process else 1


def get_process_index(mesh: Mesh | None) -> int:
    """Returns the index of this process among those that share the job."""
    return jax.process_index() if get_process_count(mesh) > 1 else 0


def get_local_mesh(mesh: Mesh | None) -> Mesh | None:
    """Returns the mesh of this process's devices, or None if it has only one."""
    return None if mesh is None or len(mesh.local_devices) == 1 else mesh.local_mesh


def broadcast_value[Value](value: Value, mesh: Mesh | None, source_index: int = 0) -> Value:
    """Returns the picklable `value` of process `source_index`. Every process of `mesh` must call it."""
    if get_process_count(mesh) == 1:
        return value
    from jax.experimental.multihost_utils import broadcast_one_to_all

    is_source = jax.process_index() == source_index
    message = np.frombuffer(pickle.dumps(value) if is_source else b"", np.uint8)
    byte_count = int(broadcast_one_to_all(np.uint32(len(message)), is_source))
    padded_size = round_up_to_bucket(byte_count, minimum=_MIN_MESSAGE_BYTES)
    received_message = broadcast_one_to_all(np.pad(message, (0, padded_size - len(message))), is_source)
    return value if is_source else pickle.loads(received_message[:byte_count].data)


def exchange_values[Value](value: Value, mesh: Mesh | None) -> Iterator[Value]:
    """Yields the picklable `value` of each process, one at a time. Every process must exhaust the iterator."""
    for source_index in range(get_process_count(mesh)):
        yield broadcast_value(value, mesh, source_index)


def sum_over_processes(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Adds up the arrays of all processes, as NumPy arrays. With one process it returns `tree` itself."""
    if get_process_count(mesh) == 1:
        return tree
    first_devices = [jax.local_devices(process_index)[0] for process_index in range(jax.process_count())]
    process_mesh = Mesh(np.array(first_devices), ROW_AXIS)
    local_rows = jax.tree.map(lambda leaf: np.asarray(leaf)[None], tree)
    global_rows = jax.make_array_from_process_local_data(NamedSharding(process_mesh, ROW_PARTITION), local_rows)
    return jax.device_get(_sum_rows(global_rows, process_mesh))


@functools.partial(jax.jit, static_argnums=1)
def _sum_rows(tree: PyTree, mesh: Mesh) -> PyTree:
    return constrain_replicated(jax.tree.map(lambda leaf: leaf.sum(0), tree), mesh)


def replicate(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Copies the arrays to every device. Each process must hold the same values."""
    if mesh is None:
        return jax.device_put(tree)
    sharding = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(lambda leaf: _create_sharded_array(np.asarray(leaf, jnp.result_type(leaf)), sharding), tree)


def concatenate_across_devices(trees: Sequence[PyTree], mesh: Mesh | None) -> PyTree:
    """Concatenates one pytree per device along the first axis, with each one placed on its device."""
    if mesh is None:
        return jax.device_put(trees[0])
    sharding = NamedSharding(mesh, ROW_PARTITION)
    return jax.tree.map(lambda *leaves: _create_sharded_array(np.concatenate(leaves), sharding), *trees)


def constrain_row_sharding(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Inside `jit`, shards the first axis of the arrays across the devices."""
    return tree if mesh is None else jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, ROW_PARTITION))


def constrain_replicated(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Inside `jit`, replicates the arrays on every device."""
    return tree if mesh is None else jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))


def to_local(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Copies replicated arrays to this process's default device."""
    return tree if mesh is None else jax.device_put(jax.device_get(tree))


def compute_fingerprint(tree: PyTree) -> str:
    """Returns the SHA-256 digest of the arrays and other leaves of a pytree."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        if hasattr(leaf, "shape"):
            digest.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)  # A view, since it may be large.
        else:
            digest.update(repr(leaf).encode())
    return digest.hexdigest()


def check_same_in_all_processes(tree: PyTree, mesh: Mesh | None, message: str) -> None:
    """Raises `InputError(message)` if `tree` differs between processes, which would deadlock or mix gradients."""
    if get_process_count(mesh) > 1:
        from jax.experimental import multihost_utils

        fingerprints = multihost_utils.process_allgather(np.frombuffer(compute_fingerprint(tree).encode(), np.uint8))
        if (fingerprints != fingerprints[0]).any():
            raise InputError(message)


def _create_sharded_array(host_array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    return jax.make_array_from_callback(host_array.shape, sharding, host_array.__getitem__)
