"""Giving freed memory back to the system."""

import ctypes
import gc
import platform


def release() -> None:
    """Python's graph objects are in cycles, and glibc keeps what is freed in the middle of its heaps."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
