"""Lowers a fit's peak memory, by returning freed heap pages to the operating system between its stages."""

import ctypes
import sys

_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_free_memory() -> None:
    """Calls `malloc_trim` if the C library has it. Its cost grows with the heap of the whole process.

    glibc keeps a heap for each thread, so what the compiler or a worker thread has freed is not reused by the others.
    """
    if _MALLOC_TRIM is not None:
        _MALLOC_TRIM(ctypes.c_size_t(0))
