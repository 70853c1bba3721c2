"""The errors for a model that a later release saved."""

import contextlib
from collections.abc import Iterator

from dscrf_jax.errors import ModelError
from dscrf_jax.serialization._file_system import PathLike
from dscrf_jax.serialization._migrations import FORMAT_VERSION


def check_format_version(path: PathLike, version: int) -> None:
    """Raises `ModelError` if the model at `path` has a newer format than this release reads."""
    if version > FORMAT_VERSION:
        raise ModelError(
            f"the model at {path} has format {version}, newer than format {FORMAT_VERSION}, which this version reads; "
            "upgrade dscrf-jax"
        )


@contextlib.contextmanager
def report_unknown_keys(path: PathLike) -> Iterator[None]:
    """Raises `ModelError` if the block, which restores the model at `path`, meets an unknown tag or key."""
    try:
        yield
    except (KeyError, TypeError) as error:
        raise ModelError(
            f"the model at {path} needs something that this version lacks ({error}); upgrade dscrf-jax"
        ) from error
