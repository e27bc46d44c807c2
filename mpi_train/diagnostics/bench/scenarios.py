"""What is measured: structures, generated or read, and models with random weights."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from ase import Atoms
from ase.build import bulk, molecule

from mpi_train.config.bench import BenchConfig
from mpi_train.config.reading import ReadOptions
from mpi_train.data.dataset import Dataset, dataset_from_frames
from mpi_train.data.readers import ReadNotes, find_sources, read_frames
from mpi_train.errors import InputError
from mpi_train.model.m3gnet.model import M3GNet
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.records import Frame, Integers, Origin

SHAPES = {"1M": ModelShape(), "5M": ModelShape(units=256, num_blocks=4)}
MOLECULES = ("C6H6", "CH3CH2OH", "CH3COCH3", "C5H5N", "trans-butane", "CH3CONH2", "C4H4S")
CRYSTALS = (
    ("NaCl", "rocksalt", 5.64),
    ("Si", "diamond", 5.43),
    ("Cu", "fcc", 3.61),
    ("CaF2", "fluorite", 5.46),
    ("Li", "bcc", 3.49),
    ("GaAs", "zincblende", 5.65),
    ("MgO", "rocksalt", 4.21),
)
WATER_VOLUME = 29.9  # Å³ a molecule, at 1 g/cm³
BATCH_SIZE, STEPS, DYNAMICS_STEPS = 16, 2, 10
MOST_STRUCTURES, MOST_ATOMS = 100_000, 10_000_000  # of an epoch, which is held in memory


@dataclass(frozen=True)
class Scenario:
    name: str
    frames: list[Frame]
    dataset: Dataset  # the same frames, with their neighbour lists
    batches: list[Integers]  # of one epoch

    @property
    def largest_batch(self) -> int:
        return int(np.argmax([self.dataset.edge_count[batch].sum() for batch in self.batches]))


def scenarios_for(config: BenchConfig) -> Iterator[Scenario]:
    for scenario in _data_sets(config):
        if config.task == "dynamics":
            steps = config.steps or DYNAMICS_STEPS
            _require_moderate_size(steps, len(scenario.frames[0].numbers))
            scenario = _scenario(scenario.name, scenario.frames[:1] * steps, batch_size=1)
        yield scenario


def _data_sets(config: BenchConfig) -> Iterator[Scenario]:
    if config.data_path:
        yield _from_files(config)
        return
    for name in config.scenarios:
        random = np.random.default_rng(0)
        batch_size = config.batch_size or (1 if name == "water" else BATCH_SIZE)
        count = batch_size * (config.steps or STEPS)
        _require_moderate_size(count, config.water_atoms if name == "water" else 1)
        frames = [
            _labelled(
                _structure(name, index, config.water_atoms, random), Origin(name, index), random
            )
            for index in range(count)
        ]
        yield _scenario(name, frames, batch_size)


def _require_moderate_size(structures: int, atoms_each: int = 1) -> None:
    if structures > MOST_STRUCTURES or structures * atoms_each > MOST_ATOMS:
        raise InputError(
            f"bench holds at most {MOST_STRUCTURES:,} structures and {MOST_ATOMS:,} atoms. Lower "
            "--steps, --batch_size or --water_atoms."
        )


def random_model(shape: ModelShape) -> M3GNet:
    """Its activations are of order 1, as in a trained model. Tiny ones can slow a CPU down."""
    generator = torch.Generator().manual_seed(0)
    model = M3GNet(shape)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            spread = 1.0 if name == "embedding" else parameter.shape[-1] ** -0.5
            parameter.data.normal_(std=spread, generator=generator)
    return model.float()


def _from_files(config: BenchConfig) -> Scenario:
    batch_size = config.batch_size or BATCH_SIZE
    wanted = None if config.steps is None else config.steps * batch_size
    _require_moderate_size(wanted or 1)
    sources = find_sources(config.data_path)
    frames = list(itertools.islice(read_frames(sources, ReadOptions(), ReadNotes()), wanted))
    if not frames:
        raise InputError(f"{' '.join(config.data_path)} holds no structures.")
    heaviest = max(frames, key=lambda frame: frame.numbers.max())
    if heaviest.numbers.max() > ModelShape().max_z:
        raise InputError(f"{heaviest.origin}: M3GNet knows elements up to {ModelShape().max_z}.")
    frames = list(itertools.islice(itertools.cycle(frames), wanted or len(frames)))
    return _scenario(Path(sources[0]).name, frames, batch_size)


def batches_of(frames: int, batch_size: int) -> list[Integers]:
    return np.split(np.arange(frames), range(batch_size, frames, batch_size))


def _scenario(name: str, frames: list[Frame], batch_size: int) -> Scenario:
    batches = batches_of(len(frames), batch_size)
    return Scenario(name, frames, dataset_from_frames(frames, ModelShape().cutoff), batches)


def _structure(name: str, index: int, water_atoms: int, random: np.random.Generator) -> Atoms:
    if name == "molecules":
        atoms = molecule(MOLECULES[index % len(MOLECULES)])
    elif name == "cells":
        atoms = bulk(*CRYSTALS[index % len(CRYSTALS)]).repeat((1 + index % 3, 2, 1))
    else:
        atoms = _water(round(water_atoms / 3), random)
    atoms.positions += random.normal(scale=0.05, size=atoms.positions.shape)
    return atoms


def _water(molecules: int, random: np.random.Generator) -> Atoms:
    """Randomly turned molecules on a grid that is just large enough."""
    side = int(np.ceil(molecules ** (1 / 3) - 1e-9))
    length = (molecules * WATER_VOLUME) ** (1 / 3)
    sites = random.permutation(np.indices((side,) * 3).reshape(3, -1).T)[:molecules]
    sites = sites[np.lexsort(sites.T)] * length / side
    turns = np.linalg.qr(random.normal(size=(molecules, 3, 3)))[0]
    positions = sites[:, None] + molecule("H2O").positions @ turns
    return Atoms("OHH" * molecules, positions.reshape(-1, 3), cell=[length] * 3, pbc=True)


def _labelled(atoms: Atoms, origin: Origin, random: np.random.Generator) -> Frame:
    return Frame(
        atoms.numbers,
        atoms.positions,
        np.array(atoms.cell),
        atoms.pbc,
        origin,
        energy=random.normal() * len(atoms),
        forces=random.normal(size=(len(atoms), 3)),
        stress=0.01 * random.normal() * np.eye(3) if atoms.pbc.all() else None,
    )
