"""Versions of `jax.jit` that store their executables on disk, so that a later process neither traces nor compiles."""

from dscrf_jax.jit._dispatch import quick_jit as quick_jit
from dscrf_jax.jit._dispatch import stored_jit as stored_jit
