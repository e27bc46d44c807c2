"""A card's predictions are held against the CPU's before any is used."""

import copy

import torch

from mpi_train.config.hardware import HardwareOptions
from mpi_train.config.spelling import setting
from mpi_train.devices.device import Device
from mpi_train.devices.failures import DeviceLost, using
from mpi_train.errors import RunError
from mpi_train.model.backends.autograd import PlainPredictor
from mpi_train.model.backends.check import random_problem
from mpi_train.model.backends.choice import make_predictor
from mpi_train.model.m3gnet import M3GNet
from mpi_train.tensors import Graphs, Predictor

# Of the relative error. fp32's rounding stays far below it, and TF32's goes far above.
TOLERANCE = 1e-4


def predictor_on(device: Device, model: M3GNet, options: HardwareOptions) -> Predictor:
    """Moves `model` to the device, once that has proved itself."""
    require_right_predictions(device, options.enable_op_fusion)
    dtype = getattr(torch, options.dtype)
    model.to(dtype).to(device.torch_device)  # in this order: float64 must not reach an NPU
    return make_predictor(model, device, fusion=options.enable_op_fusion)


def require_right_predictions(device: Device, fusion: bool | None) -> None:
    """Raises an error that names the flag which avoids the path that fails."""
    if not device.is_accelerator or not (fault := _fault(device, fusion)):
        return
    is_plain_right = fusion is not False and not _fault(device, fusion=False)
    advice = setting("enable_op_fusion", False) if is_plain_right else setting("device", "cpu")
    raise RunError(
        f"A test prediction on the {device.kind} does not agree with the CPU's: {fault}. "
        f"Pass {advice}, and please report this with the output of `python -m mpi_train check`."
    )


def _fault(device: Device, fusion: bool | None) -> str | None:
    model, graphs = random_problem()
    in_float64 = Graphs(*(part.double() if part.is_floating_point() else part for part in graphs))
    expected = PlainPredictor(copy.deepcopy(model).double())(in_float64, train=False)
    try:
        with using(device):
            predictor = make_predictor(model.to(device.torch_device), device, fusion=fusion)
            on_device = Graphs(*(part.to(device.torch_device) for part in graphs))
            found = [part.cpu() for part in predictor(on_device, train=False)]
    except DeviceLost:
        raise
    except Exception as error:  # such as an operator that the device lacks
        return f"{type(error).__name__}: {error}".splitlines()[0]
    errors = [(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
    worst = float(torch.stack(errors).max())
    return None if worst <= TOLERANCE else f"relative error {worst:.0e}"
