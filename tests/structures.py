"""Small awkward structures, and models whose forces are large enough to test."""

import os
from pathlib import Path

import numpy as np
import torch
from ase import Atoms
from ase.build import bulk, fcc111, molecule

from mpi_train.data.batching import Batcher
from mpi_train.data.dataset import dataset_from_frames
from mpi_train.devices.device import Device
from mpi_train.model.autograd import PlainPredictor
from mpi_train.model.m3gnet.model import M3GNet
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.records import Frame, Origin
from tests.conftest import require

SMALL = ModelShape(units=16, num_blocks=2)
BESIDE_THE_CLONE = Path(__file__).resolve().parents[2] / "shared" / "data"
SHARED_DATA = Path(os.environ.get("MPI_TRAIN_TEST_DATA", BESIDE_THE_CLONE))


def shared_file(name):
    require((SHARED_DATA / name).exists(), f"the public data set {name} is not beside the checkout")
    return SHARED_DATA / name


def rattled(atoms, seed=0):
    atoms.rattle(0.08, seed=seed)
    return atoms


def skewed_crystal():
    """Its cell is smaller than the cutoff, so atoms are neighbours of their own images."""
    atoms = bulk("NaCl", "rocksalt", a=5.3).repeat((2, 1, 1))
    strain = np.array([[1, 0.1, 0], [0.03, 0.95, 0.05], [0, -0.08, 1.04]])
    atoms.set_cell(atoms.cell @ strain, scale_atoms=True)
    return rattled(atoms)


def assorted():
    """Frames without edges or triplets come first and last."""
    slab = rattled(fcc111("Cu", (1, 2, 2), vacuum=6.0))
    dimer = Atoms("CO", positions=[[0, 0, 0], [0.3, 0.5, 1.0]])
    one_atom_cell = bulk("Al", "fcc", a=4.0)
    return [
        Atoms("H"),
        skewed_crystal(),
        rattled(molecule("CH3OH")),
        slab,
        one_atom_cell,
        dimer,
        Atoms("O"),
    ]


def frame_of(atoms, index=0, **labels):
    cell = np.array(atoms.cell)
    return Frame(atoms.numbers, atoms.positions, cell, atoms.pbc, Origin("made", index), **labels)


def labelled_frames(structures, seed=0):
    """With random labels: stress for the periodic ones only."""
    random = np.random.default_rng(seed)
    frames = []
    for index, atoms in enumerate(structures):
        stress = 0.01 * random.normal(size=(3, 3))
        labels = {
            "energy": random.normal() * len(atoms),
            "forces": random.normal(size=(len(atoms), 3)),
            "stress": stress + stress.T if atoms.pbc.all() else None,
        }
        frames.append(frame_of(atoms, index, **labels))
    return frames


def amplified_model(shape=SMALL, dtype=torch.float64, seed=0):
    """Every parameter is random and matters, biases and per-element values included."""
    generator = torch.Generator().manual_seed(seed)
    model = M3GNet(shape).double()
    for name, values in model.state_dict().items():
        if "bias" in name or name == "shift_correction":
            spread = 0.2
        elif name == "embedding" or "radial" in name:
            spread = 1.0
        elif name == "edge_encoder" or "three_body" in name:
            spread = 3.0
        else:
            spread = values.shape[-1] ** -0.5
        values.copy_(spread * torch.randn(values.shape, generator=generator))
    model.scale.data.uniform_(2, 4, generator=generator)
    model.reference_energies = -np.linspace(1, 5, shape.max_z + 1)
    return model.to(dtype)


def batch_of(model, frames, coefficient=(1.0, 1.0, 0.1), device=None):
    device = device or Device()
    dataset = dataset_from_frames(frames, model.shape.cutoff)
    batcher = Batcher(
        dataset, model.shape.threebody_cutoff, model.reference_energies, device, model.scale.dtype
    )
    return batcher(np.arange(len(frames)), np.array(coefficient)).to(device)


def predict(model, *structures):
    """Energy without the references, forces and stress, as arrays."""
    graphs = batch_of(model, [frame_of(atoms) for atoms in structures]).graphs
    return [values.numpy() for values in PlainPredictor(model)(graphs, train=False)]


def relative_error(values, reference):
    values, reference = np.asarray(values, np.float64), np.asarray(reference, np.float64)
    assert values.shape == reference.shape
    return np.abs(values - reference).max() / np.abs(reference).max()
