"""One rank's device. What differs between vendors is in the subclasses, and nowhere else."""

import ctypes
import functools
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mpi_train.devices.graphs import GraphPool


class Device:
    """The CPU, and the interface of every accelerator."""

    kind = "cpu"
    has_float64 = True
    wants_fixed_shapes = False  # each new shape costs a compilation
    can_capture = False  # graphs; until a capture has failed

    def __init__(self) -> None:
        self.torch_device = torch.device("cpu")

    @property
    def is_accelerator(self) -> bool:
        return self.kind != "cpu"

    def describe(self) -> str:
        threads = torch.get_num_threads()
        return f"cpu, {threads} thread{'s' * (threads > 1)}"

    def multiplies_natively(self, dtype: torch.dtype) -> bool:
        """Whether matrix products in this 16-bit type have instructions of their own."""
        # Without these, a library only converts the type, which gains nothing.
        needed = {"avx512_bf16", "amx_bf16", "bf16"}
        if dtype == torch.float16:
            needed = {"avx512_fp16", "amx_fp16"}
        return bool(needed & cpu_features()) and _has_fast_products(dtype)

    def saturates(self) -> bool:
        """Whether an overflow gives the largest number instead of infinity."""
        return False

    def card_identity(self) -> str | None:
        """The same for two ranks of a host only if they use the same card."""
        return None

    def host_tensor(self, array: NDArray[Any]) -> Tensor:
        """`array` in the memory from which it is copied to the device fastest."""
        return torch.from_numpy(np.ascontiguousarray(array))

    @functools.cached_property
    def _workers(self) -> dict[str, ThreadPoolExecutor]:
        return {}

    def worker(self, name: str, count: int = 1) -> ThreadPoolExecutor:
        """Threads that may use the device. Each starts with its first task."""
        if name not in self._workers:
            self._workers[name] = ThreadPoolExecutor(count, name, initializer=self.prepare_thread)
        return self._workers[name]

    def stop_workers(self, wait: bool = True) -> None:
        while self._workers:
            self._workers.popitem()[1].shutdown(wait, cancel_futures=True)

    def prepare_thread(self) -> None:
        """Makes this the current device of a new thread, which would otherwise open card 0."""

    def synchronize(self) -> None:
        """Waits for the work that is queued on the device."""

    def seconds_of(self, work: Callable[[], object]) -> float:
        """The wall time of `work`, with all that it queues on the device."""
        self.synchronize()
        start = time.perf_counter()
        work()
        self.synchronize()
        return time.perf_counter() - start

    def fence(self) -> Callable[[], None]:
        """A function with which any thread can wait for the work that is queued now."""
        return lambda: None

    def mark_step(self) -> None:
        """Ends the graph that a lazy device is collecting."""

    def new_graph_pool(self) -> GraphPool:
        raise NotImplementedError(f"the {self.kind} captures no graphs")

    def free_memory(self) -> int | None:
        """Bytes, where the device has memory of its own."""
        return None

    def restart_peak(self) -> bool:
        """Lowers `peak_memory` to what is now in use, and says whether this system can."""
        try:
            ctypes.CDLL(None).malloc_trim(0)  # or earlier work's free blocks would be used unseen
            Path("/proc/self/clear_refs").write_text("5")  # Linux's code for this
        except (AttributeError, OSError):
            return False
        return True

    def peak_memory(self) -> int:
        """Bytes, since a `restart_peak` that has succeeded."""
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

    def release_memory(self) -> None:
        """Hands cached blocks back, after an allocation has failed."""

    def profiler(self, folder: Path, name: str) -> Any:
        """An unstarted profiler that leaves a trace in `folder` when it stops."""
        return torch.profiler.profile(
            activities=list(torch.profiler.supported_activities()),
            on_trace_ready=lambda trace: trace.export_chrome_trace(str(folder / f"{name}.json")),
        )


@functools.cache
def _has_fast_products(dtype: torch.dtype) -> bool:
    """A torch that was built without the routines falls back on one that is many times slower."""

    def seconds(kind: torch.dtype) -> float:
        matrix = torch.ones(256, 256, dtype=kind)
        return min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=8))

    return seconds(dtype) < 4 * seconds(torch.float32)


def cpu_features() -> set[str]:
    """The instruction sets that Linux reports, on x86 and on Arm."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return set()
    listed = (line.partition(":")[2] for line in lines if line.startswith(("flags", "Features")))
    return set(next(listed, "").split())


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA and recent torch_npu raise the dedicated class; the others are told by text."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    signs = ("out of memory", "can't allocate memory", "allocation failed")
    return isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
