"""The choice of how a model is evaluated: the fastest backend that passes its check."""

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from mpi_train.config.option import setting
from mpi_train.console import logger
from mpi_train.devices.device import Device
from mpi_train.devices.failures import first_line_of
from mpi_train.devices.precision import FULL_PRECISION, Precision
from mpi_train.errors import InputError, RunError
from mpi_train.kernels.native.calls import Rounding
from mpi_train.kernels.native.compiler import NativeUnavailableError, load_library
from mpi_train.kernels.triton.launch import is_interpreted
from mpi_train.model.autograd import PlainPredictor
from mpi_train.model.m3gnet.backends.check import SHAPE, MakePredictor, fault_of
from mpi_train.model.m3gnet.backends.native import NativePredictor, rounding_for
from mpi_train.model.m3gnet.backends.portable import PortablePredictor
from mpi_train.model.m3gnet.backends.separate_trial import fault_in_separate_trial
from mpi_train.model.m3gnet.backends.triton import TritonPredictor, padded_units
from mpi_train.model.m3gnet.network import Network
from mpi_train.tensors import Predictor

CPU = Device()
TRITON_PACKAGES = {"cuda": "triton", "npu": "triton-ascend"}


class Trial(NamedTuple):
    """All that a backend's check depends on."""

    device: Device
    dtype: torch.dtype
    precision: Precision
    units: int


class Backend(NamedTuple):
    make: MakePredictor
    obstacle: Callable[[Trial], str | None] = lambda _: None  # why it cannot even be checked
    trial_units: Callable[[int], int] = lambda _: SHAPE.units  # from the model's


def _native(model: Network, precision: Precision) -> Predictor:
    library, rounding = load_library(), rounding_for(precision)
    if rounding == Rounding.PAIRED_BF16 and not library.has_pair_instruction():
        rounding = Rounding.ROUNDED_BF16
    return NativePredictor(model, library, rounding)


def _native_obstacle(trial: Trial) -> str | None:
    if trial.device.is_accelerator or trial.dtype != torch.float32:
        return "they are for float32 on a CPU"
    try:
        load_library()
    except NativeUnavailableError as error:
        return str(error)
    return None


def _triton_obstacle(trial: Trial) -> str | None:
    device = trial.device
    if trial.dtype != torch.float32 or device.kind not in (*TRITON_PACKAGES, "cpu"):
        return "they are for float32 on CUDA and Ascend"
    try:
        interpreted = is_interpreted()
    except Exception as error:  # a build for another platform fails in many ways
        package = TRITON_PACKAGES.get(device.kind, "triton")
        return f"they need the package {package} ({first_line_of(error)})"
    if not device.is_accelerator:
        return None if interpreted else "on a CPU they need TRITON_INTERPRET=1"
    if interpreted:
        return "TRITON_INTERPRET is set, which is for CPUs"
    return fault_in_separate_trial(device, trial.precision, trial.units)


BACKENDS = {
    # Triton compiles for each width, so its check takes the model's.
    "triton": Backend(TritonPredictor, _triton_obstacle, padded_units),
    "native": Backend(_native, _native_obstacle),
    "portable": Backend(PortablePredictor),
    "plain": Backend(PlainPredictor),
}


def fallback_order(device: Device, dtype: torch.dtype) -> tuple[str, ...]:
    """What `auto` tries, the fastest first."""
    if dtype == torch.float32 and not device.is_accelerator:
        return "native", "plain"
    if dtype == torch.float32 and device.kind in TRITON_PACKAGES:
        return "triton", "portable", "plain"
    return "portable", "plain"


def make_predictor(
    model: Network, device: Device, precision: Precision = FULL_PRECISION, kernels: str = "auto"
) -> Predictor:
    """`model` is on `device` already. `kernels` is `auto` or a name in BACKENDS.

    Warns once of each backend that `auto` passes over, and refuses a named one that fails.
    """
    dtype = model.scale.dtype
    faults: dict[str, str] = {}
    device = device if device.is_accelerator else CPU
    for name in fallback_order(device, dtype) if kernels == "auto" else [kernels]:
        trial = Trial(device, dtype, FULL_PRECISION, BACKENDS[name].trial_units(model.shape.units))
        # The wider tolerance of mixed precision would hide a fault that fp32 shows.
        fault = _fault(name, trial) or _fault(name, trial._replace(precision=precision))
        if not fault:
            for passed_over in faults.items():
                _warn_once(*passed_over, name, device)
            return BACKENDS[name].make(model, precision)
        faults[name] = fault
    if "plain" not in faults:
        raise InputError(
            f"The {kernels} kernels cannot run on the {device.kind}: {faults[kernels]}. "
            f"Use {setting('kernels', 'auto')}."
        )
    raise RunError(
        f"A test prediction on the {device.kind} does not agree with the CPU's: {faults['plain']}. "
        f"Pass {setting('device', 'cpu')}, and please report this with "
        "the output of `python -m mpi_train check`."
    )


def checked_library() -> ctypes.CDLL | None:
    """The compiled CPU kernels, if they work."""
    trial = Trial(CPU, torch.float32, FULL_PRECISION, SHAPE.units)
    return None if _fault("native", trial) else load_library()


@functools.lru_cache(256)
def _fault(name: str, trial: Trial) -> str | None:
    backend = BACKENDS[name]
    if name != "plain":
        return backend.obstacle(trial) or fault_of(backend.make, *trial)
    # Nothing is beneath it, and its training has a test of its own, which names the way out.
    if trial.device.is_accelerator and trial.precision == FULL_PRECISION:
        return fault_of(backend.make, *trial, train=False)
    return None


@functools.lru_cache(256)
def _warn_once(name: str, fault: str, instead: str, device: Device) -> None:
    logger.warning(f"The {name} kernels are off: {fault}. Using the slower {instead} ones.")
