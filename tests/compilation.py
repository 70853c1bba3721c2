"""A pytest plugin that reduces XLA compilation, which is most of the suite's time. It loads before JAX is imported."""

import atexit
import gc
import os
import shutil
import tempfile

import pytest

from dscrf_jax.cache import enable_compilation_cache

# Workers and subprocesses inherit these settings.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1",
)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Idle BLAS threads spin on the other worker's core.
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # To keep compiled code between runs, set it yourself.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="dscrf-tests-")
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)
    os.environ.setdefault("DSCRF_STORE_EXECUTABLES", "true")
os.environ.setdefault("DSCRF_STORE_EXECUTABLES", "false")  # An edit invalidates them, but not JAX's cache.
enable_compilation_cache()

gc.set_threshold(100_000)  # Tracing allocates many objects that stay alive in JAX's caches.


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Turns LLVM's optimisation off, except for tests that run on real data or are marked `compute_bound`."""
    import jax

    is_compute_bound = "data" in getattr(item, "fixturenames", ()) or item.get_closest_marker("compute_bound")
    jax.config.update("jax_disable_most_optimizations", not is_compute_bound)
