"""Makes compilation count in a timing within this process."""

import os

import jax


def force_recompilation() -> None:
    """Empties JAX's caches in memory, and stops the use of stored executables."""
    os.environ["DSCRF_STORE_EXECUTABLES"] = "false"
    jax.clear_caches()
