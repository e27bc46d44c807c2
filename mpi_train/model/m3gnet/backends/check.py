"""A backend proves itself against the plain model, on the CPU in float64, before it is used."""

import copy
import dataclasses
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mpi_train.devices.agreement import against_cpu
from mpi_train.devices.device import Device
from mpi_train.devices.precision import Precision
from mpi_train.model.autograd import PlainPredictor
from mpi_train.model.m3gnet.network import Network
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.tensors import Graphs, Prediction, Predictor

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

    def results(make: MakePredictor, device: Device, dtype: torch.dtype) -> list[Tensor]:
        own = copy.deepcopy(model).to(dtype).to(device.torch_device)
        typed = (part.to(dtype) if part.is_floating_point() else part for part in graphs)
        moved = Graphs(*(part.to(device.torch_device) for part in typed))
        with torch.enable_grad():
            found = make(own, precision)(moved, train=train)
            trained = [parameter for parameter in own.parameters() if parameter.requires_grad]
            loss = found.energy.sum() + (found.forces * found.forces).sum()
            return [*found, *(torch.autograd.grad(loss, trained) if train else ())]

    expected = results(lambda model, _: PlainPredictor(model), Device(), torch.float64)
    counts = len(Prediction._fields), len(expected) - len(Prediction._fields)
    tolerances = np.repeat(TOLERANCES[precision.operand_dtype], counts).tolist()
    verdict = against_cpu(device, lambda: results(make, device, dtype), expected, tolerances)
    difference = f"results differ from the plain model's by {verdict.error:.0e}, relatively"
    return None if verdict.passed else verdict.failure or difference


def random_problem(units: int = SHAPE.units, rows: int | None = None) -> tuple[Network, Graphs]:
    """The same at each call, in float32 on the CPU. `rows` asks for so many atoms and edges."""
    random = np.random.default_rng(0)  # leaves torch's generator alone
    model = Network(dataclasses.replace(SHAPE, units=units)).float()
    randomize(model, random)
    if rows is None:
        return model, _random_graphs(random, ATOMS, EDGES, SHAPE.cutoff)
    # With short edges, the three-body kernels get as many rows as the others.
    return model, _random_graphs(random, rows, rows, SHAPE.threebody_cutoff)


def randomize(model: Network, random: np.random.Generator) -> None:
    """Draws every parameter, also those that start at 0 or 1, so that each of them matters."""
    for values in model.state_dict().values():
        drawn = random.normal(scale=values.shape[-1] ** -0.5, size=values.shape)
        values.copy_(torch.from_numpy(drawn))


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
