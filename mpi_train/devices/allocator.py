"""The host's memory allocator."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
KEEPING = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1}
# Where glibc's own thresholds settle once large blocks have been freed. It cannot be asked.
USUAL = {M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 32 << 20, M_TRIM_THRESHOLD: 64 << 20}


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Makes glibc reuse large blocks instead of unmapping them and faulting them in again.

    Those page faults can be half of a CPU step. Micro-batches bound what the process keeps.
    """
    libc = ctypes.CDLL(None)
    is_users = any(name.startswith("MALLOC_") and name.endswith("_") for name in os.environ)
    if is_users or not hasattr(libc, "malloc_trim"):
        yield
        return
    for setting in KEEPING.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)
