"""Named arrays as an Orbax checkpoint, in a directory of any name.

Orbax globs and rewrites the paths that it is given, and TensorStore needs them in UTF-8 and syncs and locks their
directories. Neither is therefore given the model's path: Orbax writes to a staging directory, and TensorStore, which is
Orbax's storage layer, reads from memory.
"""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import numpy as np

# Orbax and TensorStore reserve names that contain "orbax" or "__lock".
_SAFE_PATH = re.compile(r"(?!.*(orbax|__lock))[\w /:.~@+-]+", re.ASCII)
_STAGING_MARGIN_BYTES = 2**20
_TREE_METADATA = "_METADATA"
_COMMIT_MARKER = "commit_success.txt"


def choose_staging_directory(destination: Path, byte_count: int) -> Path:
    """The first directory with a safe name and free space, of the system's temporary ones and `destination`."""
    candidate_directories = dict.fromkeys(
        [Path(tempfile.gettempdir()).resolve(), destination, Path("/tmp"), Path("/var/tmp")]
    )
    needed_bytes = byte_count + _STAGING_MARGIN_BYTES
    for candidate_directory in candidate_directories:
        is_usable = _SAFE_PATH.fullmatch(candidate_directory.as_posix()) and os.access(candidate_directory, os.W_OK)
        if is_usable and shutil.disk_usage(candidate_directory).free >= needed_bytes:
            return candidate_directory
    raise OSError(f"no temporary directory has {needed_bytes:,} free bytes and a plain ASCII name; set TMPDIR to one")


def write_arrays(directory: Path, arrays: dict[str, np.ndarray]) -> None:
    """Creates `directory`, whose parent exists, as an Orbax checkpoint."""
    from absl import logging  # Loading a model must not need absl.

    from dscrf_jax._logging import silence_logger

    staging_parent = choose_staging_directory(directory.parent, sum(array.nbytes for array in arrays.values()))
    with tempfile.TemporaryDirectory(
        prefix="dscrf-", dir=staging_parent, ignore_cleanup_errors=True
    ) as staging_directory:
        checkpoint_directory = Path(staging_directory) / "arrays"
        with silence_logger(logging.get_absl_logger()):  # Orbax logs a failure's traceback from several threads.
            _save_checkpoint(checkpoint_directory, arrays)
        (checkpoint_directory / _COMMIT_MARKER).write_text("committed\n")  # Orbax writes the local path into it.
        for relative_name, source_file in list_files(checkpoint_directory).items():
            (directory / relative_name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source_file, directory / relative_name)


def _save_checkpoint(path: Path, arrays: dict[str, np.ndarray]) -> None:
    import jax
    import orbax.checkpoint as ocp
    from orbax.checkpoint import v1

    if not jax.distributed.is_initialized():
        v1.save(path, arrays)
        return
    # The current API makes a collective call whatever its options say, and only the first process saves.
    options = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0}, barrier_sync_key_prefix="dscrf0")
    handler = ocp.PyTreeCheckpointHandler(use_zarr3=True, multiprocessing_options=options)
    ocp.Checkpointer(handler, multiprocessing_options=options).save(path, args=ocp.args.PyTreeSave(arrays))


def decode_arrays(files: Iterable[tuple[str, bytes]]) -> dict[str, np.ndarray]:
    """The arrays of the one Orbax checkpoint among these files, which are relative names with their content."""
    import tensorstore

    context = tensorstore.Context()  # It owns the in-memory store.
    store = tensorstore.KvStore.open("memory://", context=context).result()
    tree_metadata_by_prefix = {}
    for relative_name, content in files:
        store[relative_name] = content
        if PurePosixPath(relative_name).name == _TREE_METADATA:
            tree_metadata_by_prefix[relative_name.removesuffix(_TREE_METADATA)] = json.loads(content)["tree_metadata"]
    [(prefix, leaf_metadata)] = tree_metadata_by_prefix.items()
    read_futures = {}
    for leaf in leaf_metadata.values():
        [key] = [key_component["key"] for key_component in leaf["key_metadata"]]
        kvstore = {"driver": "ocdbt", "base": {"driver": "memory", "path": prefix}, "path": f"{key}/"}
        read_futures[key] = tensorstore.open({"driver": "zarr3", "kvstore": kvstore}, context=context).result().read()
    return {key: read_future.result() for key, read_future in read_futures.items()}


def list_files(directory: Path) -> dict[str, Path]:
    """The regular files below `directory`, by relative POSIX name."""
    return {path.relative_to(directory).as_posix(): path for path in sorted(directory.rglob("*")) if path.is_file()}
