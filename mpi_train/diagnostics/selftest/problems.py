"""What every path computes: generated structures, and a model with random weights."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from mpi_train.config.bench import BenchConfig
from mpi_train.config.selftest import SelftestConfig
from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.diagnostics.bench.scenarios import Scenario, scenarios_for
from mpi_train.files import torch_bytes
from mpi_train.model.m3gnet.model import M3GNet
from mpi_train.model.m3gnet.shape import ModelShape

BATCH_SIZES = {"cells": 8, "water": 4}


def model_for(config: SelftestConfig) -> M3GNet:
    """Its messages are of order 1, so that a fault in any layer shows."""
    shape = ModelShape(units=config.units, num_blocks=config.num_blocks)
    frames = [frame for name in BATCH_SIZES for frame in two_batches(name).frames[:2]]
    return (
        M3GNet(shape)
        .with_new_weights(Subset.whole(dataset_from_frames(frames, shape.cutoff)), seed=0)
        .float()
    )


def two_batches(name: str, water_atoms: int = 24) -> Scenario:
    """The same structures with other labels, so that one graph or compilation serves both."""
    size = BATCH_SIZES[name]
    config = BenchConfig(scenarios=(name,), batch_size=size, steps=1, water_atoms=water_atoms)
    frames, random = next(scenarios_for(config)).frames, np.random.default_rng(1)
    frames += [
        dataclasses.replace(frame, forces=random.normal(size=frame.positions.shape))
        for frame in frames
    ]
    dataset = dataset_from_frames(frames, ModelShape().cutoff)
    return Scenario(name, frames, dataset, np.split(np.arange(2 * size), 2))


def water_with(model: M3GNet, calculator: Any, water_atoms: int) -> Atoms:
    """`calculator` makes one from a model's file."""
    frame = two_batches("water", water_atoms).frames[0]
    atoms = Atoms(frame.numbers, frame.positions, cell=frame.cell, pbc=frame.pbc)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "model.pth"
        file.write_bytes(torch_bytes(model.as_checkpoint()))
        atoms.calc = calculator(str(file))
    return atoms
