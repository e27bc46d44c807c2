"""A backend proves itself against the plain model, on the CPU in float64, before it is used."""

import copy
import dataclasses
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mpi_train.devices.device import Device
from mpi_train.devices.failures import DeviceLost, using
from mpi_train.devices.precision import Precision
from mpi_train.model.autograd import PlainPredictor
from mpi_train.model.m3gnet.network import Network
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.tensors import Graphs, Predictor

MakePredictor = Callable[[Network, Precision], Predictor]

# Wide enough for every kind of block in `products.h`, with enough edges for two tiles.
SHAPE = ModelShape(units=96, num_blocks=1, max_z=3)
ATOMS, EDGES = 7, 135
MOST_ATOMS = 64  # of a structure, since the rounding of a long sum would near the tolerance
# Of the relative errors of predictions and of gradients. For predictions, fp32's rounding stays
# far below the first, and TF32's goes far above.
TOLERANCES = {None: (1e-4, 1e-3), torch.float16: (0.1, 0.1), torch.bfloat16: (0.2, 0.2)}


def fault_of(
    make: MakePredictor,
    device: Device,
    dtype: torch.dtype,
    precision: Precision,
    units: int = SHAPE.units,
    train: bool = True,
    rows: int | None = None,
) -> str | None:
    """What is wrong with the backend's predictions and, with `train`, its gradients."""
    model, graphs = random_problem(units, rows)
    exact = copy.deepcopy(model).double()
    expected = _results(
        PlainPredictor(exact), exact, _moved(graphs, Device(), torch.float64), train
    )
    try:
        with using(device):
            model.to(dtype).to(device.torch_device)
            found = _results(make(model, precision), model, _moved(graphs, device, dtype), train)
    except DeviceLost:
        raise
    except Exception as error:  # from a compiler, or for an operator that the device lacks
        return first_line_of(error)
    tolerances = TOLERANCES[precision.operand_dtype]
    for own, plain, tolerance in zip(found, expected, tolerances, strict=False):
        errors = [(a - b).norm() / b.norm() for a, b in zip(own, plain, strict=True)]
        if not (worst := float(torch.stack(errors).max())) <= tolerance:
            return f"results differ from the plain model's by {worst:.0e}, relatively"
    return None


def first_line_of(error: Exception) -> str:
    """Triton's errors begin with rules and quoted source, and keep their reason aside."""
    lines = str(getattr(error, "error_message", None) or error).splitlines()
    telling = [line for line in lines if "error:" in line] or [
        line for line in lines if any(map(str.isalpha, line))
    ]
    return f"{type(error).__name__}: {telling[0].strip() if telling else ''}".rstrip(".: ")


def random_problem(units: int = SHAPE.units, rows: int | None = None) -> tuple[Network, Graphs]:
    """The same at each call, in float32 on the CPU. `rows` asks for so many atoms and edges."""
    random = np.random.default_rng(0)  # leaves torch's generator alone
    model = _random_model(random, units)
    if rows is None:
        return model, _random_graphs(random, ATOMS, EDGES, SHAPE.cutoff)
    # With short edges, the three-body kernels get as many rows as the others.
    return model, _random_graphs(random, rows, rows, SHAPE.threebody_cutoff)


def _moved(graphs: Graphs, device: Device, dtype: torch.dtype) -> Graphs:
    typed = (part.to(dtype) if part.is_floating_point() else part for part in graphs)
    return Graphs(*(part.to(device.torch_device) for part in typed))


def _results(
    predictor: Predictor, model: Network, graphs: Graphs, train: bool
) -> list[list[Tensor]]:
    """On the host: the prediction, and with `train`, the gradients."""
    with torch.enable_grad():
        prediction = predictor(graphs, train=train)
        groups: list[tuple[Tensor, ...]] = [tuple(prediction)]
        if train:
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            energy, forces = prediction.energy, prediction.forces
            groups.append(torch.autograd.grad(energy.sum() + (forces * forces).sum(), trained))
    return [[part.detach().cpu() for part in group] for group in groups]


def _random_model(random: np.random.Generator, units: int) -> Network:
    model = Network(dataclasses.replace(SHAPE, units=units)).float()
    for values in model.state_dict().values():
        drawn = random.normal(scale=values.shape[-1] ** -0.5, size=values.shape)
        values.copy_(torch.from_numpy(drawn))
    return model


def _random_graphs(random: np.random.Generator, atoms: int, edges: int, longest: float) -> Graphs:
    direction = random.normal(size=(edges, 3))
    length = random.uniform(1, longest, edges)
    vector = direction * (length / np.linalg.norm(direction, axis=1))[:, None]
    centre = np.sort(random.integers(atoms, size=edges))
    near = np.flatnonzero(length < SHAPE.threebody_cutoff)
    numbers, neighbour = random.integers(1, 4, atoms), random.integers(atoms, size=edges)
    structure = np.arange(atoms) // MOST_ATOMS
    indices = (numbers, structure, centre, neighbour, near, centre[near])
    reals = (vector.astype(np.float32), np.ones(structure[-1] + 1, np.float32))
    return Graphs(*map(torch.from_numpy, (*indices, *reals)))
