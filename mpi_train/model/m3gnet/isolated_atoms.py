"""Making M3GNet reproduce the energies of isolated atoms, without training.

An atom without neighbours hands its embedding to the readout, which is unlike the features of any
bonded atom. So a small change of the readout can move its energy and leave theirs alone.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mpi_train.data.batching import Batcher
from mpi_train.data.dataset import Subset
from mpi_train.devices.device import Device
from mpi_train.model.m3gnet.network import Network, Readout
from mpi_train.records import Floats, Integers

MOST_HELD_ATOMS = 1000  # the work grows with their cube
MOST_EDGES = 60_000  # from which they are drawn
RIDGE = 1e-10  # on the held atoms, against the kernel's diagonal
MOST_ITERATIONS = 40


class Layer(NamedTuple):
    weight: Tensor  # [2, out, in]
    inputs: Tensor  # [2, atoms, in]
    slopes: Tensor  # [2, atoms, out], of each atom's output by this layer's


@torch.no_grad()
def fit_readout(
    model: Network, numbers: Integers, energies: Floats, held: list[Subset], tolerance: float
) -> None:
    """Gauss-Newton steps of least length, on a float64 model on the CPU."""
    readout, alone, scale = model.readout, model.embedding[numbers], model.scale[numbers]

    def errors() -> Floats:
        learned = scale * readout(alone) + model.shift_correction[numbers]
        return learned.numpy() + model.reference_energies[numbers] - energies

    features = torch.cat([alone, *(_bonded_features(model, own) for own in held)])
    wanted = readout(features)
    wanted[: len(numbers)] -= torch.from_numpy(errors()) / scale
    for _ in range(MOST_ITERATIONS):
        has_improved = _step(readout, features, wanted, len(numbers))
        if not has_improved or np.abs(errors()).max() < tolerance:
            return


def _step(readout: Readout, features: Tensor, wanted: Tensor, exact: int) -> bool:
    """The first `exact` atoms must be met, and the others nearly."""
    missing, layers = wanted - readout(features), _linearized(readout, features)
    kernel = sum(
        ((layer.inputs @ layer.inputs.mT) * (layer.slopes @ layer.slopes.mT)).sum(dim=0)
        for layer in layers
    )
    assert isinstance(kernel, Tensor)
    kernel.diagonal()[exact:] += RIDGE * kernel.diagonal().mean()
    amounts = torch.linalg.solve_ex(kernel, missing).result
    changes = [(layer.slopes * amounts[:, None]).mT @ layer.inputs for layer in layers]
    before = [layer.weight.clone() for layer in layers]
    for length in 0.5 ** np.arange(10):
        for layer, start, change in zip(layers, before, changes, strict=True):
            layer.weight.copy_(start + length * change)
        if (wanted - readout(features)).norm() < missing.norm():
            return True
    for layer, start in zip(layers, before, strict=True):
        layer.weight.copy_(start)
    return False


def _linearized(readout: Readout, features: Tensor) -> list[Layer]:
    weights = (readout.first_weight, readout.second_weight, readout.last_weight)
    biases = (readout.first_bias, readout.second_bias, readout.last_bias)
    with torch.enable_grad():
        inputs, outputs = [features.expand(2, -1, -1).clone().requires_grad_()], []
        for weight, bias in zip(weights, biases, strict=True):
            outputs.append(inputs[-1] @ weight.mT + bias[:, None])
            inputs.append(functional.silu(outputs[-1]))
        value, gate = outputs[-1]
        slopes = torch.autograd.grad((value * gate.sigmoid()).sum(), outputs)
    return [Layer(*parts) for parts in zip(weights, inputs[:-1], slopes, strict=True)]


def _bonded_features(model: Network, frames: Subset) -> Tensor:
    """[atoms, units]: what the readout gets for some atoms of `frames`, as many of each element."""
    data, random, cpu = frames.dataset, np.random.RandomState(0), Device()
    rows = random.permutation(frames.rows)
    rows = rows[: 1 + np.searchsorted(np.cumsum(data.edge_count[rows]), MOST_EDGES)]
    cutoff, found = model.shape.threebody_cutoff, list[Tensor]()
    batcher = Batcher(data, cutoff, model.reference_energies, cpu, torch.float64)
    with model.readout.register_forward_pre_hook(lambda _, inputs: found.append(inputs[0])):
        for structure in rows[:, None]:
            graphs = batcher(structure).to(cpu).graphs
            model(graphs.vector, graphs)
    atoms = data.atoms_of(rows)
    bonded = np.flatnonzero(data.degree[atoms])
    numbers = data.numbers[atoms][bonded]
    turns = random.uniform(size=len(bonded)) * np.bincount(numbers)[numbers]
    return torch.cat(found)[bonded[np.argsort(turns)[:MOST_HELD_ATOMS]]]
