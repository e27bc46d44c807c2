"""The compiled kernels prove themselves against the plain model before they are used."""

import ctypes
import dataclasses

import numpy as np
import torch
from torch import Tensor

from mpi_train.kernels.native.calls import Rounding
from mpi_train.kernels.native.compiler import NativeUnavailableError
from mpi_train.model.backends.autograd import PlainPredictor
from mpi_train.model.backends.native import NativePredictor
from mpi_train.model.m3gnet import M3GNet
from mpi_train.model.shape import ModelShape
from mpi_train.tensors import Graphs, Predictor

# Wide enough for every kind of block in `products.h`, with enough edges for two tiles.
SHAPE = ModelShape(units=96, num_blocks=1, max_z=3)
ATOMS, EDGES = 7, 135


def check_library(library: ctypes.CDLL, rounding: Rounding) -> None:
    model, graphs = random_problem()
    expected = _results(PlainPredictor(model), model, graphs)
    found = _results(NativePredictor(model, library, rounding), model, graphs)
    errors = [(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
    error = float(torch.stack(errors).max())
    if not error < (1e-3 if rounding == Rounding.FP32 else 0.1):
        raise NativeUnavailableError(f"they differ from the plain model by {error:.1e}, relatively")


def random_problem(units: int = 96) -> tuple[M3GNet, Graphs]:
    """The same at each call, in float32 on the CPU."""
    random = np.random.default_rng(0)  # leaves torch's generator alone
    return _random_model(random, units), _random_graphs(random)


def _results(predictor: Predictor, model: M3GNet, graphs: Graphs) -> list[Tensor]:
    with torch.enable_grad():
        energy, forces, _ = predictor(graphs, train=True)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(energy.sum() + forces.square().sum(), trained)
    return [forces.detach(), *gradients]


def _random_model(random: np.random.Generator, units: int) -> M3GNet:
    model = M3GNet(dataclasses.replace(SHAPE, units=units)).float()
    for values in model.state_dict().values():
        drawn = random.normal(scale=values.shape[-1] ** -0.5, size=values.shape)
        values.copy_(torch.from_numpy(drawn))
    return model


def _random_graphs(random: np.random.Generator) -> Graphs:
    direction = random.normal(size=(EDGES, 3))
    length = random.uniform(1, SHAPE.cutoff, EDGES)
    vector = direction * (length / np.linalg.norm(direction, axis=1))[:, None]
    centre = np.sort(random.integers(ATOMS, size=EDGES))
    near = np.flatnonzero(length < SHAPE.threebody_cutoff)
    numbers, neighbour = random.integers(1, 4, ATOMS), random.integers(ATOMS, size=EDGES)
    indices = (numbers, np.zeros_like(numbers), centre, neighbour, near, centre[near])
    reals = (vector.astype(np.float32), np.ones(1, np.float32))
    return Graphs(*map(torch.from_numpy, (*indices, *reals)))
