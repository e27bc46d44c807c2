"""The generated structures, with teachers whose physics is known."""

from collections import Counter

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.calculators.singlepoint import SinglePointCalculator

from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.simulation.structures import pair_distances
from mpi_train.workflows.distill.generation import coverage_note
from mpi_train.workflows.distill.given_data import Sources
from mpi_train.workflows.distill.teacher import ThermalMotion, measure_motion
from mpi_train.workflows.distill.variation import BATCH, Variation
from tests.structures import frame_of

COPPER = bulk("Cu", cubic=True).repeat(2)
STIFFNESS = {"Li": 3.0, "F": 30.0}  # eV/Å²


def with_results(atoms, energy, forces):
    atoms = atoms.copy()
    atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=forces)
    return atoms


def einstein_crystal(sites):
    stiffness = np.array([[STIFFNESS[symbol]] for symbol in sites.symbols])

    def label(atoms):
        moved = atoms.positions - sites.positions
        return with_results(atoms, (stiffness * moved**2).sum() / 2, -stiffness * moved)

    return stiffness, label


def soft_spheres(hole=0.0):
    """Springs that repel within 2.6 Å, but attract within `hole`."""

    def label(atoms):
        vectors = atoms.positions[None] - atoms.positions[:, None]
        vectors -= np.rint(vectors @ np.linalg.inv(atoms.cell)) @ atoms.cell.array
        distances = np.linalg.norm(vectors, axis=2) + 9 * np.eye(len(atoms))
        overlaps = np.maximum(2.6 - hole - np.abs(distances - hole), 0)
        pushes = 10 * overlaps * np.sign(distances - hole) / distances
        forces = -(pushes[..., None] * vectors).sum(axis=1)
        return with_results(atoms, 2.5 * (overlaps**2).sum(), forces)

    return label


def generated(start, label, motion, batches):
    variations = (Variation(lambda _: start, label, motion, 0, n) for n in range(batches))
    return [atoms for variation in variations for atoms in variation]


def of_kind(frames, kind):
    return [atoms for atoms in frames if atoms.info["config_type"] == kind]


def shortest(frames):
    return min(pair_distances(atoms, 3)[1].min() for atoms in frames)


def test_the_temperature_and_amplitudes_of_an_einstein_crystal_are_found():
    sites, random = bulk("LiF", "rocksalt", a=4).repeat(5), np.random.RandomState(0)
    stiffness, label = einstein_crystal(sites)
    hot = [sites.copy() for _ in range(4)]
    for atoms in hot:
        atoms.positions += random.normal(0, np.sqrt(units.kB * 1300 / stiffness), (len(sites), 3))
    found = measure_motion(hot, label, None)
    assert found.temperature == pytest.approx(1300, rel=0.12)
    given = measure_motion(hot, label, 600.0)
    expected = {name: np.sqrt(units.kB * 600 / own) for name, own in STIFFNESS.items()}
    assert given.temperature == 600 and given.amplitudes == pytest.approx(expected, rel=0.05)
    assert measure_motion([sites], label, None).temperature == 1000


def test_dynamics_heats_soft_and_stiff_atoms_to_the_temperature():
    sites = bulk("LiF", "rocksalt", a=4).repeat(3)
    stiffness, label = einstein_crystal(sites)
    frames = generated(sites, label, measure_motion([sites], label, 800.0), batches=6)
    moved = np.array([atoms.positions - sites.positions for atoms in of_kind(frames, "dynamics")])
    temperatures = (stiffness * moved**2).mean(axis=(0, 2)) / units.kB
    for symbol in STIFFNESS:  # trajectories have 15% to 100% of it
        assert 0.3 * 800 < temperatures[sites.symbols == symbol].mean() < 800


def test_every_kind_is_made_and_reaches_beyond_the_data():
    frames = generated(COPPER, soft_spheres(), ThermalMotion(1000, {"Cu": 0.1}), batches=4)
    kinds = Counter(atoms.info["config_type"] for atoms in frames)
    assert set(kinds) == {"rattled", "strained", "compressed", "close_pairs", "dynamics"}
    assert len({atoms.positions.tobytes() for atoms in frames}) == len(frames) == 4 * BATCH
    assert all(np.allclose(atoms.cell, COPPER.cell) for atoms in of_kind(frames, "rattled"))
    assert all(abs(atoms.cell[0, 1]) > 0 for atoms in of_kind(frames, "strained"))
    assert min(a.cell.volume for a in of_kind(frames, "compressed")) < 0.8 * COPPER.cell.volume
    assert shortest(of_kind(frames, "close_pairs")) < 1.45


def test_a_teachers_hole_is_not_passed_on():
    frames = generated(COPPER, soft_spheres(hole=1.7), ThermalMotion(1000, {"Cu": 0.05}), 4)
    assert 1.7 < shortest(of_kind(frames, "close_pairs")) < 1.9


@pytest.mark.parametrize("force", [np.nan, 500.0])
def test_unsound_labels_are_left_out(force):
    def label(atoms):
        return with_results(atoms, 0.0, np.full((len(atoms), 3), force))

    assert generated(COPPER, label, ThermalMotion(1000, {"Cu": 0.1}), batches=1) == []


def test_a_rare_element_comes_first_and_a_unit_cell_is_repeated():
    structures = [bulk("Cu")] * 30 + [molecule("H2O", vacuum=1), Atoms("Au", cell=[3] * 3, pbc=1)]
    frames = [frame_of(atoms, index) for index, atoms in enumerate(structures)]
    sources = Sources(Subset.whole(dataset_from_frames(frames, 3.0)), seed=1)
    first = {sources[index].symbols[0]: sources[index] for index in range(3)}
    assert len(first["Cu"]) == len(first["Au"]) == 27
    assert len(first["O"]) == 3 and not first["O"].cell.any()


def test_structures_that_are_never_varied_are_counted():
    asked = set()

    def source(index):
        asked.add(index)
        return COPPER.copy()

    for number in range(2):
        list(Variation(source, soft_spheres(), ThermalMotion(1000, {"Cu": 0.1}), 1, number))
    assert coverage_note(2 * BATCH, len(asked)) is None
    note = coverage_note(2 * BATCH, 100)
    assert f"Only {len(asked)} of your 100 " in note
    assert coverage_note(int(note.split()[-1].rstrip(".")), 100) is None
