"""The time that the matrix products alone would take at this device's best measured rate."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from mpi_train.devices.device import Device
from mpi_train.kernels.native.calls import Pass, Rounding, Workspace
from mpi_train.kernels.native.steps import Projection
from mpi_train.kernels.tape import Weight
from mpi_train.model.m3gnet.backends.choice import checked_library
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.tensors import Graphs

PRODUCTS_PER_WEIGHT = {"train": 6, "predict": 2, "dynamics": 2}  # see `kernels/tape.py`
TRIES = 64


def operations_per_edge(shape: ModelShape, task: str) -> int:
    """Floating-point operations, with the three-body layer on every edge and the atoms left out."""
    units = shape.units
    block = 8 * units * units + 2 * units * (shape.channels + shape.max_n)
    return 2 * PRODUCTS_PER_WEIGHT[task] * (shape.num_blocks * block + units * shape.max_n)


def matrix_rate(device: Device, dtype: torch.dtype, units: int) -> float:
    """Floating-point operations a second of the best routine, on rows x [units, 4 units]."""
    # A CPU gets many short tries, so that one of them is undisturbed.
    rows, calls = (2**16, 8) if device.is_accelerator else (384 * torch.get_num_threads(), 1)
    values = torch.ones(rows, units, dtype=dtype, device=device.torch_device)
    weight = values.new_ones(4 * units, units)
    routines: list[Callable[[], object]] = [lambda: values.mm(weight.mT)]
    if not device.is_accelerator:
        routines += _cpu_routines(values, weight)

    def repeat(routine: Callable[[], object]) -> None:
        for _ in range(calls):
            _result = routine()  # a lazy device would skip a product that nothing holds
            device.mark_step()

    tries = routines * (TRIES // calls)
    seconds = min(device.seconds_of(partial(repeat, routine)) for routine in tries)
    return 2 * rows * weight.numel() * calls / seconds


def _cpu_routines(values: Tensor, weight: Tensor) -> Iterator[Callable[[], object]]:
    if torch.backends.mkldnn.is_available():
        yield lambda: torch.ops.mkldnn._linear_pointwise(values, weight, None, "none", [], "")
    library, units = checked_library(), values.shape[1]
    if library and values.dtype == torch.float32 and units % library.unit_multiple() == 0:
        index = torch.zeros(len(values), dtype=torch.int64)
        graphs = Graphs._make([index] * len(Graphs._fields))  # a projection reads only its size
        pass_ = Pass(library, Workspace(), graphs, units, Rounding.FP32, train=False)
        yield lambda: Projection(pass_, Weight(weight, is_trained=False), None).forward(values)
