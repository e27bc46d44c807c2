"""The memory that one piece of work adds at its peak."""

import ctypes
import gc
from pathlib import Path

from mpi_train.devices.accelerators import Accelerator
from mpi_train.devices.device import Device


def restart_peak(device: Device) -> int | None:
    """The bytes now in use, to which the device's peak has been lowered; None if it cannot be."""
    gc.collect()
    if isinstance(device, Accelerator):
        device.synchronize()
        device.runtime.reset_peak_memory_stats()
        return device.peak_memory()
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or earlier work's free blocks would be used unseen
        Path("/proc/self/clear_refs").write_text("5")  # Linux's code for this
    except (AttributeError, OSError):
        return None
    return peak_since_restart(device)


def peak_since_restart(device: Device) -> int:
    if device.is_accelerator:
        return device.peak_memory()
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM"))
