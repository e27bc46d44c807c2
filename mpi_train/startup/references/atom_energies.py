"""Making a model reproduce the energies of isolated atoms, without training.

An atom without neighbours hands its embedding to the readout, which is unlike the features of any
bonded atom. So a small change of the readout can move its energy and leave theirs alone.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.devices.device import Device
from mpi_train.inference.evaluator import batcher_for
from mpi_train.model.m3gnet.model import M3GNet, Readout
from mpi_train.records import Floats
from mpi_train.startup.general_structures import HELD, elements_of, general_structures
from mpi_train.startup.references.isolated_atoms import MOST_COHESION, TOLERANCE, atomic_numbers_of
from mpi_train.startup.sample import draw_sample

MOST_HELD_ATOMS = 1000  # the work grows with their cube
MOST_FRAMES, MOST_EDGES = 64, 60_000  # from which they are drawn
RIDGE = 1e-10  # on the held atoms, against the kernel's diagonal
MOST_ITERATIONS = 40
CONVERGED = TOLERANCE / 50  # eV


class Layer(NamedTuple):
    weight: Tensor  # [2, out, in]
    inputs: Tensor  # [2, atoms, in]
    slopes: Tensor  # [2, atoms, out], of each atom's output by this layer's


@torch.no_grad()
def atom_errors(model: M3GNet, atoms: Subset) -> Floats:
    """[atoms], eV: prediction less label. The model is on the CPU."""
    numbers = atomic_numbers_of(atoms)
    learned = model.scale[numbers] * model.readout(model.embedding[numbers])
    learned += model.shift_correction[numbers]
    return learned.numpy() + model.reference_energies[numbers] - atoms.dataset.energy[atoms.rows]


@torch.no_grad()
def reproduce_atoms(model: M3GNet, atoms: Subset, train: Subset) -> None:
    """Gauss-Newton steps of least length, on a float64 model on the CPU."""
    # A larger error is one of the reference energies, and to absorb it would ruin the model.
    atoms = Subset(atoms.dataset, atoms.rows[np.abs(atom_errors(model, atoms)) < 2 * MOST_COHESION])
    if np.abs(atom_errors(model, atoms)).max(initial=0) < CONVERGED:
        return
    numbers, readout = atomic_numbers_of(atoms), model.readout
    held = [train, _general(model)] if model.record.started_from else [train]
    features = torch.cat(
        [model.embedding[numbers], *(_bonded_features(model, own) for own in held)]
    )
    wanted = readout(features)
    wanted[: len(numbers)] -= torch.from_numpy(atom_errors(model, atoms)) / model.scale[numbers]
    for _ in range(MOST_ITERATIONS):
        has_improved = _step(readout, features, wanted, len(numbers))
        if not has_improved or np.abs(atom_errors(model, atoms)).max() < CONVERGED:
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


def _general(model: M3GNet) -> Subset:
    """So that a fine-tuned model keeps its predictions for other materials too."""
    frames = general_structures(*elements_of(model), np.arange(MOST_FRAMES), HELD)
    return Subset.whole(dataset_from_frames(frames, model.shape.cutoff))


def _bonded_features(model: M3GNet, train: Subset) -> Tensor:
    """[atoms, units]: what the readout gets for some atoms of `train`, as many of each element."""
    data, random, cpu = train.dataset, np.random.RandomState(0), Device()
    rows = random.permutation(draw_sample(train, MOST_FRAMES).rows)
    rows = rows[: 1 + np.searchsorted(np.cumsum(data.edge_count[rows]), MOST_EDGES)]
    batcher, found = batcher_for(model, data, cpu), list[Tensor]()
    with model.readout.register_forward_pre_hook(lambda _, inputs: found.append(inputs[0])):
        for structure in rows[:, None]:
            graphs = batcher(structure).to(cpu).graphs
            model(graphs.vector, graphs)
    atoms = data.atoms_of(rows)
    bonded = np.flatnonzero(data.degree[atoms])
    numbers = data.numbers[atoms][bonded]
    turns = random.uniform(size=len(bonded)) * np.bincount(numbers)[numbers]
    return torch.cat(found)[bonded[np.argsort(turns)[:MOST_HELD_ATOMS]]]
