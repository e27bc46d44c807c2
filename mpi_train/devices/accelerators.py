"""CUDA, Ascend and Gaudi. The Ascend and Gaudi classes follow the vendors' sources."""

import contextlib
import importlib
import importlib.util
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from mpi_train.config.option import setting
from mpi_train.devices.device import Device
from mpi_train.devices.graphs import GraphPool, memory_of_graphs, unfinished_graphs
from mpi_train.errors import InputError

# The A2, A3 and 950 series, as CANN names them. A bare "Ascend910B" is of the first generation.
ASCEND_CHIPS = re.compile(r"Ascend(910B\d|910_\d|950)")

# A plugin that failed halfway fails differently the next time, so its first error is kept.
_import_errors: dict[str, Exception] = {}


class Accelerator(Device):
    """A card whose runtime module mirrors `torch.cuda`."""

    plugin = "torch.cuda"  # importing it makes `torch.<kind>` exist
    device_files = "nvidia[0-9]*"  # under /dev
    mask_variable = "CUDA_VISIBLE_DEVICES"
    can_capture = True
    advice = (
        "Check nvidia-smi and CUDA_VISIBLE_DEVICES, and install a CUDA build of torch that suits "
        "the driver and the card. Those for CUDA 12 and for Volta are at "
        "https://download.pytorch.org/whl/cu126."
    )

    @classmethod
    def is_in_host(cls) -> bool:
        """Told without the vendor's software, which may be what is missing."""
        return any(Path("/dev").glob(cls.device_files))

    @classmethod
    def is_installed(cls) -> bool:
        return importlib.util.find_spec(cls.plugin.partition(".")[0]) is not None

    @classmethod
    def load_runtime(cls) -> Any:
        if not cls.is_installed():
            raise LookupError(f"{cls.plugin} is not installed")
        if cls.plugin in _import_errors:
            raise _import_errors[cls.plugin]
        try:
            importlib.import_module(cls.plugin)
        except Exception as error:
            _import_errors[cls.plugin] = error
            raise
        return getattr(torch, cls.kind)

    @classmethod
    def named(cls, card: int) -> "Accelerator":
        """This very card, for a user who asked for it by number."""
        return cls(card)

    def __init__(self, card: int) -> None:
        self.runtime = self.load_runtime()
        self.card = card
        # Most other calls initialise the current card, so it has to be chosen first.
        self.torch_device = self._bind()

    def _bind(self) -> torch.device:
        self.runtime.set_device(self.card)
        return torch.device(self.kind, self.card)

    def describe(self) -> str:
        return f"{self.kind}:{self.card}, {self.runtime.get_device_name(self.card)}"

    def multiplies_natively(self, dtype: torch.dtype) -> bool:
        return dtype == torch.float16 or bool(self.runtime.is_bf16_supported())

    def card_identity(self) -> str | None:
        # Under a scheduler's cgroups every rank calls its own card 0, so a UUID is the better sign.
        uuid = str(getattr(self.runtime.get_device_properties(self.card), "uuid", None) or "")
        if uuid.strip("0-"):
            return uuid
        return f"{self.kind} {os.environ.get(self.mask_variable)} {self.card}"

    def host_tensor(self, array: NDArray[Any]) -> Tensor:
        return super().host_tensor(array).pin_memory()

    def synchronize(self) -> None:
        self.runtime.synchronize()

    def fence(self) -> Callable[[], None]:
        self.mark_step()
        event = self.runtime.Event()
        event.record()
        return event.synchronize

    def new_graph_pool(self) -> GraphPool:
        return GraphPool(self.runtime, self.runtime.CUDAGraph)

    def free_memory(self) -> int | None:
        # The driver counts torch's cached blocks as used, but only those of graphs are.
        cached = self.runtime.memory_reserved() - self.runtime.memory_allocated()
        return int(self.runtime.mem_get_info()[0] + max(0, cached - memory_of_graphs(self.card)))

    def restart_peak(self) -> bool:
        self.synchronize()
        self.runtime.reset_peak_memory_stats()
        return True

    def peak_memory(self) -> int:
        return int(self.runtime.max_memory_allocated())

    def release_memory(self) -> None:
        if not unfinished_graphs:  # the allocator asserts that no capture is under way
            self.runtime.empty_cache()

    def prepare_thread(self) -> None:
        self.runtime.set_device(self.card)


class Cuda(Accelerator):
    kind = "cuda"

    def __init__(self, card: int) -> None:
        super().__init__(card)
        major, minor = self.runtime.get_device_capability(card)
        built_for = re.findall(r"sm_(\d+)", " ".join(self.runtime.get_arch_list()))
        if 10 * major + minor < min(map(int, built_for), default=0):
            raise InputError(
                f"Cannot use {self.describe()}: torch {torch.__version__} has no kernels for a "
                f"card this old. {self.advice} Or use {setting('device', 'cpu')}."
            )

    def multiplies_natively(self, dtype: torch.dtype) -> bool:
        return dtype == torch.float16 or self.runtime.is_bf16_supported(including_emulation=False)


class Ascend(Accelerator):
    kind = "npu"
    plugin = "torch_npu"
    device_files = "davinci[0-9]*"
    mask_variable = "ASCEND_RT_VISIBLE_DEVICES"
    advice = (
        "Install mpi_train's npu extra, and the torch_npu that matches CANN beside a CPU build of "
        "torch. Source CANN's set_env.sh on every host (launch/rank.sh does), and check "
        "npu-smi info."
    )
    has_float64 = False

    def __init__(self, card: int) -> None:
        super().__init__(card)
        if not ASCEND_CHIPS.match(self.runtime.get_device_name(card)):
            raise InputError(
                f"Cannot use {self.describe()}. mpi_train needs matrix products in true fp32, "
                "which the 910B1 to 910B4 (Atlas A2), the 910_93xx (A3) and the 950 have, and the "
                "first 910 series, the 310P and the 310B lack. Use one of those that have them, "
                f"or {setting('device', 'cpu')}."
            )
        # Prebuilt operators: otherwise each new batch shape compiles its own.
        self.runtime.set_compile_mode(jit_compile=False)
        # Parameters are views of one flat buffer, which a private layout would break.
        self.runtime.config.allow_internal_format = False

    def new_graph_pool(self) -> GraphPool:
        if os.environ.get("TASK_QUEUE_ENABLE") == "2":
            raise RuntimeError("torch_npu cannot capture under TASK_QUEUE_ENABLE=2. Unset it")
        return GraphPool(self.runtime, self.runtime.NPUGraph, may_share_stream=True)

    def saturates(self) -> bool:
        return not importlib.import_module("torch_npu.npu.utils").is_support_inf_nan()

    def profiler(self, folder: Path, name: str) -> Any:
        tools = importlib.import_module("torch_npu.profiler")
        return tools.profile(
            activities=[tools.ProfilerActivity.CPU, tools.ProfilerActivity.NPU],
            on_trace_ready=tools.tensorboard_trace_handler(str(folder), worker_name=name),
            # Level 1 names each kernel's core, which reveals those that run on the slow AI CPU.
            experimental_config=tools._ExperimentalConfig(
                profiler_level=tools.ProfilerLevel.Level1
            ),
        )


class Gaudi(Accelerator):
    kind = "hpu"
    plugin = "habana_frameworks.torch.core"
    has_float64 = False
    wants_fixed_shapes = True
    can_capture = False  # its graphs are for the lazy mode only
    advice = "Install Intel's Gaudi software with its build of torch, and check hl-smi."

    @classmethod
    def is_in_host(cls) -> bool:
        # Other makers' chips appear under /dev/accel too, so the driver is the surer sign.
        return any(Path("/sys/bus/pci/drivers/habanalabs").glob("*:*"))

    @classmethod
    def named(cls, card: int) -> Accelerator:
        modules = cls._visible_modules()
        if modules and card >= len(modules):
            raise InputError(f"There is no hpu:{card}: HABANA_VISIBLE_MODULES lists fewer cards.")
        module = modules[card] if modules else str(card)
        if (owned := os.environ.setdefault("HLS_MODULE_ID", module)) != module:
            raise InputError(f"Cannot use hpu:{card}: this process is bound to module {owned}.")
        return cls(card)

    @staticmethod
    def _visible_modules() -> list[str]:
        return os.environ.get("HABANA_VISIBLE_MODULES", "").replace(",", " ").split()

    def _bind(self) -> torch.device:
        # A process owns one module. Where none is named, the driver hands out the next free one.
        if modules := self._visible_modules():
            os.environ.setdefault("HLS_MODULE_ID", modules[self.card % len(modules)])
        return torch.device("hpu")

    def describe(self) -> str:
        return f"hpu:{self.card}, {self.runtime.get_device_name()}"

    def card_identity(self) -> str | None:
        """The driver does not let two processes share a module."""
        return None

    def mark_step(self) -> None:
        if importlib.import_module("habana_frameworks.torch.utils.internal").is_lazy():
            importlib.import_module(self.plugin).mark_step()

    def free_memory(self) -> int | None:
        statistics = self.runtime.memory_stats()
        return int(statistics["Limit"] - statistics["InUse"])

    def release_memory(self) -> None:
        """Gaudi's allocator holds one pool for the life of the process."""

    def prepare_thread(self) -> None:
        """The module belongs to the whole process."""


ACCELERATORS: dict[str, type[Accelerator]] = {"npu": Ascend, "cuda": Cuda, "hpu": Gaudi}


def load_plugins() -> None:
    """For the Python interface, where a card may be asked for after work on the CPU.

    Autograd counts the devices once, at its first use, and asserts on meeting a later one.
    """
    for accelerator in ACCELERATORS.values():
        with contextlib.suppress(Exception):  # the error is raised again if that card is opened
            accelerator.load_runtime()
