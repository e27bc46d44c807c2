"""The vendors' Python modules, with the names, signatures and refusals of their sources.

They follow torch_npu 2.7.1 to 2.12 and Gaudi's 1.19. Any other name is an AttributeError.
"""

import enum
import importlib.machinery
import os
import sys
import types
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from mpi_train.devices import accelerators


@dataclass(slots=True)
class NpuMatmul:
    allow_hf32: bool = False
    cube_math_type: int | None = None


@dataclass(slots=True)
class NpuConfig:
    allow_internal_format: bool = True


class Npu:
    """`torch.npu`, with two cards."""

    CubeMathType = enum.IntEnum("CubeMathType", {"KEEP_DTYPE": 0, "USE_FP16": 2, "USE_HF32": 3})

    def __init__(self):
        self.matmul, self.config = NpuMatmul(), NpuConfig()
        self.chip, self.has_inf_nan, self.compiles = "Ascend910B3", True, True
        self.opened = []  # the cards that hold a context
        self.reserved = self.allocated = 0  # bytes

    def is_available(self):
        return True

    def device_count(self):
        return 2

    def set_device(self, device):
        self._require(device)
        self.opened.append(device)

    def get_device_name(self, device_name=None):
        self._initialise(device_name)
        return self.chip

    def get_device_properties(self, device_name=None):
        self._initialise(device_name)
        return SimpleNamespace(name=self.chip, uuid=None)  # empty in 2.7.1

    def mem_get_info(self, device=None):
        self._initialise(device)
        return (1 << 30) - self.reserved, 1 << 35

    def memory_reserved(self, device=None):
        return self.reserved

    def memory_allocated(self, device=None):
        return self.allocated

    def set_compile_mode(self, jit_compile=False):
        self.compiles = jit_compile

    def is_bf16_supported(self):
        self._initialise()
        return True

    def _is_support_inf_nan(self):
        self._initialise()
        return self.has_inf_nan

    def _initialise(self, card=None):
        self._require(card or 0)
        self.opened = self.opened or [0]

    def _require(self, card):
        if not 0 <= card < self.device_count():
            raise AssertionError("Invalid device id")


@dataclass
class ExperimentalConfig:
    profiler_level: str = "Level0"


@dataclass(kw_only=True)
class Profile:
    activities: list
    on_trace_ready: tuple
    experimental_config: ExperimentalConfig


class Hpu:
    """`torch.hpu`, with two modules."""

    def __init__(self):
        self.is_lazy_mode, self.marked_steps = False, 0

    def is_available(self):
        return True

    def device_count(self):
        return 2

    def get_device_name(self, device=None):
        return "GAUDI2"

    def _mark_step(self):
        self.marked_steps += 1


def install_npu(monkeypatch):
    npu = Npu()
    profiler = {
        "profile": Profile,
        "ProfilerActivity": enum.Enum("ProfilerActivity", "CPU NPU"),
        "ProfilerLevel": SimpleNamespace(Level0="Level0", Level1="Level1"),
        "_ExperimentalConfig": ExperimentalConfig,
        "tensorboard_trace_handler": lambda dir_name, worker_name=None: (dir_name, worker_name),
    }
    modules = {
        "torch_npu": {},
        "torch_npu.npu.utils": {"is_support_inf_nan": npu._is_support_inf_nan},
        "torch_npu.profiler": profiler,
    }
    return _install(monkeypatch, "npu", npu, modules)


def install_hpu(monkeypatch):
    hpu = Hpu()
    modules = {
        "habana_frameworks": {},
        "habana_frameworks.torch.core": {"mark_step": hpu._mark_step},
        "habana_frameworks.torch.utils.internal": {"is_lazy": lambda: hpu.is_lazy_mode},
    }
    return _install(monkeypatch, "hpu", hpu, modules)


def _install(monkeypatch, kind, runtime, modules):
    for name, contents in modules.items():
        module = types.ModuleType(name)
        vars(module).update(contents, __spec__=importlib.machinery.ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(torch, kind, runtime, raising=False)
    # Only the real plugin can teach torch.device its name.
    with_any_device = SimpleNamespace(**vars(torch) | {"device": lambda *where: where})
    monkeypatch.setattr(accelerators, "torch", with_any_device)
    monkeypatch.setattr(os, "environ", {"HOME": "/nowhere"})
    return runtime
