"""Detects a process that was forked after JAX started its threads, which do not survive a fork."""

import functools
import os

from dscrf_jax.errors import DscrfError


@functools.cache
def _get_first_process_id() -> int:
    """Returns the process in which an estimator first used JAX. A forked child inherits the cached value."""
    return os.getpid()


def is_forked() -> bool:
    """Returns whether this process was forked from one in which an estimator had used JAX."""
    return _get_first_process_id() != os.getpid()


def check_not_forked() -> None:
    """Raises `DscrfError` in a forked process, where a JAX call would deadlock."""
    if is_forked():
        raise DscrfError(
            "this process was forked from one that had used JAX, which cannot run here. Start workers with "
            "multiprocessing.get_context('spawn'), or fit and load models only after the fork"
        )
