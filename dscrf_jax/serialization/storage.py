"""A directory of Orbax arrays and JSON that is replaced atomically.

    dscrf.json             the format version, the name of the current generation, and its files' checksums
    generation-<id>/       model.json and arrays/

Saving writes a whole new generation, reads it back, and only then replaces `dscrf.json` in one step.
"""

import contextlib
import json
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypedDict

import numpy as np

from dscrf_jax.errors import ModelError
from dscrf_jax.serialization._arrays import Arrays
from dscrf_jax.serialization._compatibility import check_format_version
from dscrf_jax.serialization._file_system import (
    PROBE_PREFIX,
    PathLike,
    probe_directory,
    resolve_local_path,
    sync_paths,
    try_lock,
)
from dscrf_jax.serialization._json import Description
from dscrf_jax.serialization._migrations import FORMAT_VERSION, migrate
from dscrf_jax.serialization._orbax import choose_staging_directory, decode_arrays, list_files, write_arrays

_POINTER_FILE = "dscrf.json"
_LOCK_FILE = ".dscrf.lock"
_DESCRIPTION_FILE = "model.json"
_GENERATION_NAME_PATTERN = re.compile(r"generation-[0-9a-f]{32}")

Verifier = Callable[[Description, Arrays], object]


class _Pointer(TypedDict):
    format: int
    generation: str
    sha256: dict[str, str]


def exists(path: PathLike) -> bool:
    """Whether a save to this path has ever finished."""
    try:
        return (resolve_local_path(path) / _POINTER_FILE).is_file()
    except (OSError, ValueError):
        return False


def check_target(path: PathLike) -> None:
    """Refuses a path that `save` would not write, so that a caller can find out before training.

    It makes a test write, and leaves nothing behind.

    Args:
        path: The model's directory, which need not exist.

    Raises:
        ModelError: `path` is a URL, cannot be written, or is neither empty nor a model.
    """
    check_directory(path)
    with _raise_as_model_error(f"cannot save to {path}"):
        directory = resolve_local_path(path)
        entry_names = [entry.name for entry in directory.iterdir()] if directory.exists() else []
    generation_names = set(filter(_GENERATION_NAME_PATTERN.fullmatch, entry_names))
    # A first save that was killed leaves generations with no pointer.
    is_unused = all(
        name == _LOCK_FILE or name in generation_names or name.startswith(PROBE_PREFIX) for name in entry_names
    )
    if not is_unused and not (_POINTER_FILE in entry_names and generation_names):
        raise ModelError(f"cannot save to {path}: the directory is not empty and is not a model; choose another")


def check_directory(path: PathLike) -> None:
    """`check_target` for a directory that may hold anything, such as the parent of a run's checkpoints.

    Args:
        path: The directory, which need not exist.

    Raises:
        ModelError: `path` is a URL or cannot be written.
    """
    with _raise_as_model_error(f"cannot save to {path}", TypeError):
        directory = resolve_local_path(path)
        probe_directory(directory)
        choose_staging_directory(directory, 0)


def save(path: PathLike, description: Description, arrays: Arrays, verify: Verifier | None = None) -> None:
    """Writes a model. If this fails or is killed, the model that was there is still there.

    Args:
        path: The model's directory.
        description: JSON values.
        arrays: At least one array, and no empty one.
        verify: Called with the description and the arrays as they were read back. It raises to reject them.

    Raises:
        ModelError: The model cannot be written, or cannot be read back unchanged.
    """
    import jax

    check_target(path)
    if jax.distributed.is_initialized() and jax.process_index():  # Orbax would leave the arrays out.
        raise ModelError(f"cannot save to {path}: in a distributed job, save only if jax.process_index() == 0")
    with _raise_as_model_error(f"cannot save to {path}", TypeError):
        description_json = json.dumps(description)
        arrays = {name: np.asarray(array) for name, array in arrays.items()}
        directory = resolve_local_path(path)
        directory.mkdir(parents=True, exist_ok=True)
        generation_directory = directory / f"generation-{uuid.uuid4().hex}"
        with try_lock(directory / _LOCK_FILE) as is_locked:
            try:
                _write_generation(generation_directory, description_json, arrays)
                _verify_generation(generation_directory, description_json, arrays, verify)
            except BaseException:
                shutil.rmtree(generation_directory, ignore_errors=True)
                raise
            obsolete_generations = _list_obsolete_generations(generation_directory, is_locked)
            (generation_directory / _POINTER_FILE).replace(directory / _POINTER_FILE)
            sync_paths(directory)
            for obsolete_generation in obsolete_generations:
                shutil.rmtree(obsolete_generation, ignore_errors=True)


def load(path: PathLike) -> tuple[Description, Arrays]:
    """Reads a model, verifies its checksums, and migrates it to the current format. Raises `ModelError` on failure."""
    with _raise_as_model_error(f"cannot load the model at {path}"):
        directory = resolve_local_path(path)
        if not directory.exists():
            raise ModelError(f"there is no model at {path}: the directory does not exist")
        if not (directory / _POINTER_FILE).is_file():
            raise ModelError(f"{path} is not a model: it has no {_POINTER_FILE}")
    with _raise_as_model_error(f"the model at {path} is damaged", KeyError):
        while True:
            pointer = _read_pointer(directory)
            try:
                description, arrays = _read_generation(directory, pointer)
                break
            except (OSError, ValueError):
                if _read_pointer(directory) == pointer:  # Otherwise a save has just replaced what was being read.
                    raise
        if "estimator" in description:  # A checkpoint is valid only for the version that wrote it.
            return migrate(pointer["format"], description, arrays)
    return description, arrays


def _write_generation(generation_directory: Path, description_json: str, arrays: Arrays) -> None:
    """Its pointer is written inside it. Everything is synced, or a power cut could keep the pointer alone."""
    generation_directory.mkdir()
    (generation_directory / _DESCRIPTION_FILE).write_text(description_json, encoding="ascii")
    write_arrays(generation_directory / "arrays", arrays)
    checksums = {name: _compute_checksum(file.read_bytes()) for name, file in list_files(generation_directory).items()}
    pointer = _Pointer(format=FORMAT_VERSION, generation=generation_directory.name, sha256=checksums)
    (generation_directory / _POINTER_FILE).write_text(json.dumps(pointer, indent=1), encoding="ascii")
    sync_paths(*generation_directory.rglob("*"), generation_directory, generation_directory.parent)


def _verify_generation(
    generation_directory: Path, description_json: str, arrays: Arrays, verify: Verifier | None
) -> None:
    """Reads a new generation as `load` will. Raises `ValueError` unless it holds `description_json` and `arrays`."""
    try:
        loaded_description, loaded_arrays = _read_generation(
            generation_directory.parent, _read_pointer(generation_directory)
        )
        if json.dumps(loaded_description) != description_json:
            raise ValueError(f"{_DESCRIPTION_FILE} differs from what was written")
        if loaded_arrays.keys() != arrays.keys():
            raise ValueError(f"it has the arrays {sorted(loaded_arrays)}, expected {sorted(arrays)}")
        for name, written_array in arrays.items():
            loaded_array = loaded_arrays[name]
            if loaded_array.dtype != written_array.dtype or not np.array_equal(
                loaded_array, written_array, equal_nan=True
            ):
                raise ValueError(f"array {name!r} differs from what was written")
        if verify is not None:
            verify(loaded_description, loaded_arrays)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"the new model cannot be read back, so nothing was replaced ({cause})") from error


def _list_obsolete_generations(generation_directory: Path, is_locked: bool) -> list[Path]:
    """What can be deleted once the pointer names `generation_directory`.

    Without a lock, another process may be writing any generation except one that the pointer has already named.
    """
    directory = generation_directory.parent
    if is_locked:
        return [
            entry
            for entry in directory.iterdir()
            if _GENERATION_NAME_PATTERN.fullmatch(entry.name) and entry != generation_directory
        ]
    try:
        return [directory / _read_pointer(directory)["generation"]]
    except (ValueError, ModelError):
        return []


def _read_pointer(directory: Path) -> _Pointer:
    try:
        pointer = json.loads((directory / _POINTER_FILE).read_bytes())
        check_format_version(directory, pointer["format"])
        if not _GENERATION_NAME_PATTERN.fullmatch(pointer["generation"]) or not isinstance(pointer["sha256"], dict):
            raise ValueError("it names no generation")
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{_POINTER_FILE} cannot be read: {error}") from error
    return pointer


def _read_generation(directory: Path, pointer: _Pointer) -> tuple[Description, Arrays]:
    files = list_files(directory / pointer["generation"])

    def read_file(name: str) -> bytes:
        checksum = pointer["sha256"][name]
        if name not in files and checksum != _compute_checksum(b""):  # Some copying tools skip empty files.
            raise ValueError(f"{pointer['generation']}/{name} is missing")
        content = files[name].read_bytes() if name in files else b""
        if _compute_checksum(content) != checksum:
            raise ValueError(f"{pointer['generation']}/{name} has changed")
        return content

    description = json.loads(read_file(_DESCRIPTION_FILE))
    return description, decode_arrays(
        (name, read_file(name)) for name in pointer["sha256"] if name != _DESCRIPTION_FILE
    )


@contextlib.contextmanager
def _raise_as_model_error(context: str, *other_errors: type[Exception]) -> Iterator[None]:
    written_array: tuple[type[Exception], ...] = (OSError, ValueError, *other_errors)
    try:
        yield
    except written_array as error:
        raise ModelError(f"{context}: {error}") from error


def _compute_checksum(content: bytes) -> str:
    import hashlib  # It loads OpenSSL, which a portable model does not need.

    return hashlib.sha256(content).hexdigest()
