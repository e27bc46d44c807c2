"""Settings of the whole process: the variables of vendors' plugins, and the memory allocator."""

import contextlib
import ctypes
import importlib.util
import os
from collections.abc import Iterator

AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
KEEPING = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1}
# Where glibc's own thresholds settle once large blocks have been freed. It cannot be asked.
USUAL = {M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 32 << 20, M_TRIM_THRESHOLD: 64 << 20}


def prepare_environment() -> None:
    """Sets what the plugins read once, so it must precede torch. The user's own values are kept.

    Ascend's tuning variables are left at the vendor's defaults. TASK_QUEUE_ENABLE=2 makes errors
    unrecoverable, CPU_AFFINITY_CONF=1 overrides the launcher's cores without regard to the card's
    place, and expandable segments need a driver that can reserve addresses.
    """
    has_gaudi = importlib.util.find_spec("habana_frameworks") is not None
    if has_gaudi:
        os.environ.setdefault("PT_HPU_LAZY_MODE", "0")  # the default differs between releases
    if has_gaudi or importlib.util.find_spec("torch_npu"):
        # Otherwise `import torch` itself fails where the vendor's libraries are not on the path.
        os.environ.setdefault(AUTOLOAD, "0")


def import_torch_for_a_caller() -> None:
    """Imports torch and the plugins. Only Gaudi's mode stays set, since its plugin rereads it."""
    was_set = AUTOLOAD in os.environ
    prepare_environment()
    try:
        importlib.import_module("mpi_train.devices.accelerators").load_plugins()
    finally:
        if not was_set:
            os.environ.pop(AUTOLOAD, None)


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
