"""Gives freed memory back to the system between the phases of an ingest."""

import ctypes

import pyarrow as pa


def release_freed_memory() -> None:
    """Allocators keep what a reader thread freed for that thread, where no later phase uses it."""
    pa.default_memory_pool().release_unused()
    # Only glibc has it.
    if trim := getattr(ctypes.pythonapi, "malloc_trim", None):
        trim(0)
