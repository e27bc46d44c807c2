"""Isolated atoms: checking them against the other frames, and making a model reproduce them."""

import numpy as np
from ase.data import chemical_symbols

from mpi_train.config.accept import Doubts
from mpi_train.data.dataset import Subset
from mpi_train.devices.device import Device
from mpi_train.inference.evaluator import batcher_for, on_host
from mpi_train.model.potential import Potential
from mpi_train.parallel.world import LoneWorld
from mpi_train.records import Floats
from mpi_train.startup.general_structures import HELD, generated
from mpi_train.startup.references.compositions import Compositions, formula_of
from mpi_train.startup.references.refit import with_energy
from mpi_train.startup.sample import draw_sample

TOLERANCE = 0.05  # eV, to which an atom's energy is reproduced
MOST_COHESION = 15.0  # eV/atom, in either direction. Tungsten has 8.9.
HELD_FRAMES = 64  # of the training data, and as many general ones
CONVERGED = TOLERANCE / 50  # eV


def usable_atoms(atoms: Subset, train: Subset, size: int, doubts: Doubts) -> Subset:
    """One for each element that has any. `size` is max_z + 1."""
    data, rows = with_energy(atoms)
    numbers = atomic_numbers_of(Subset(data, rows))
    distinct = Subset(data, rows[np.unique(numbers, return_index=True)[1]])
    cause = _disagreement(Subset(data, rows)) or _impossible_cohesion(distinct, train, size)
    if cause is None:
        return distinct
    mend = "Compute each atom once, with the code and settings of the other frames, or remove it."
    doubts.refuse("isolated_atoms", cause, mend)
    return Subset(data, rows[:0])


def atomic_numbers_of(atoms: Subset) -> np.ndarray:
    return atoms.dataset.numbers[atoms.dataset.atom_start[atoms.rows]].astype(np.int64)


def atom_errors(model: Potential, atoms: Subset) -> Floats:
    """[atoms], eV: prediction less label. The model is on the CPU."""
    (data, rows), cpu = atoms, Device()
    graphs = batcher_for(model, data, cpu)(rows).to(cpu).graphs
    learned = on_host(model.predictor(cpu, kernels="plain")(graphs, train=False).energy)
    return learned + model.reference_energies[atomic_numbers_of(atoms)] - data.energy[rows]


def reproduce_atoms(model: Potential, atoms: Subset, train: Subset) -> None:
    """Changes the readout of a float64 model on the CPU."""
    errors = np.abs(atom_errors(model, atoms))
    # A larger error is one of the reference energies, and to absorb it would ruin the model.
    is_fitted = errors < 2 * MOST_COHESION
    if errors[is_fitted].max(initial=0) < CONVERGED:
        return
    held = [train]
    if model.record.started_from:  # so that it keeps its predictions for other materials too
        held.append(generated(LoneWorld(), model, HELD_FRAMES, HELD))
    model.fit_isolated_atoms(
        atomic_numbers_of(atoms)[is_fitted],
        atoms.dataset.energy[atoms.rows[is_fitted]],
        [draw_sample(frames, HELD_FRAMES) for frames in held],
        CONVERGED,
    )


def _disagreement(atoms: Subset) -> str | None:
    data, rows = atoms
    numbers = atomic_numbers_of(atoms)
    for number in np.unique(numbers):
        own = rows[numbers == number]
        if np.ptp(data.energy[own]) > TOLERANCE:
            ends = own[[data.energy[own].argmin(), data.energy[own].argmax()]]
            return f"{_named(Subset(data, ends))} disagree."
    return None


def _impossible_cohesion(atoms: Subset, train: Subset, size: int) -> str | None:
    data, rows = with_energy(train)
    if not len(atoms.rows) or not len(rows):
        return None
    compositions, numbers = Compositions.of(Subset(data, rows), size), atomic_numbers_of(atoms)
    energies = np.full(len(compositions.counts), np.inf)  # eV/atom, of the most stable frame
    np.minimum.at(energies, compositions.of_frame, data.energy[rows] / data.atom_count[rows])
    bounds = _possible_energies(size)
    bounds[:, numbers] = data.energy[atoms.rows]
    least, most = bounds @ compositions.fractions.T - energies
    has_atom = compositions.counts[:, numbers] > 0  # [compositions, atoms]
    is_wrong = (most < -MOST_COHESION) | (least > MOST_COHESION)
    is_wrong &= has_atom.any(axis=1)
    # A composition that agrees, and whose atoms are all given, clears them. So a composition
    # whose few frames are just very high in energy is no reason to refuse.
    is_cleared = has_atom[~is_wrong & (least == most)].any(axis=0)
    is_suspect = has_atom[is_wrong].any(axis=0) & ~is_cleared
    if not is_suspect.any():
        return None
    worst = np.flatnonzero(is_wrong & has_atom[:, is_suspect].any(axis=1))[0]
    return (
        f"{_named(Subset(data, atoms.rows[is_suspect]))} cannot be from the same calculations as "
        f"the {formula_of(compositions.counts[worst])} frames, at {energies[worst]:.6g} eV/atom."
    )


def _possible_energies(size: int) -> Floats:
    """[2, size], eV: below an all-electron atom's energy, and above any other convention's."""
    return np.stack([-20 * np.arange(size) ** 2.4, np.full(size, MOST_COHESION)])


def _named(atoms: Subset) -> str:
    data, rows = atoms
    return "The isolated " + " and ".join(
        f"{chemical_symbols[number]} atom at {data.energy[row]:.6g} eV ({data.origin(row)})"
        for number, row in zip(atomic_numbers_of(atoms), rows, strict=True)
    )
