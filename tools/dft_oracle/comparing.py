"""Compare the labels that we read with differences of the energies that we read."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.geometry import find_mic

from mpi_train.config.reading import ReadOptions
from mpi_train.data.readers import ReadNotes, find_sources, read_frames
from mpi_train.errors import InputError
from mpi_train.records import GPA_PER_EV_A3, Frame

# Runs the code on a structure in a folder, which exists, and returns the path to read.
Run = Callable[[Atoms, Path], Path]

STEP = 0.01  # Å, the length of the displacement of all atoms together
STRAIN = 0.002  # the norm of the strain
# Crude settings make the code's own derivatives inexact. A wrong sign or unit is far beyond these.
TOLERANCES = {"Å": 1e-3, "eV": 2e-3, "eV/Å": 0.02, "GPa": 0.5}
RELATIVE_TOLERANCE = 0.02  # of a derivative, in addition


class Gap(NamedTuple):
    """How far what we read is from the oracle."""

    name: str
    size: float
    unit: str
    of: float = 0.0  # the oracle's value, where that is a derivative

    @property
    def is_small(self) -> bool:
        return abs(self.size) <= TOLERANCES[self.unit] + RELATIVE_TOLERANCE * abs(self.of)

    def __str__(self) -> str:
        of = f" of {abs(self.of):.3g}" if self.of else ""
        return f"{self.name} {abs(self.size):.2g}{of} {self.unit}"


class Refused(Exception):
    """The readers gave no label, for this reason."""


def read(output: Path) -> list[Frame]:
    """The frames that `train` would take."""
    notes = ReadNotes()
    try:
        frames = list(read_frames(find_sources([str(output)], notes), ReadOptions(), notes))
    except InputError as error:
        raise Refused(str(error)) from None
    if notes.doubts:
        raise Refused(" ".join(next(iter(notes.doubts.values()))))
    if not (labelled := [frame for frame in frames if frame.has_labels]):
        raise Refused("; ".join(notes.left_out) or "no frame")
    return labelled


def atoms_of(frame: Frame) -> Atoms:
    return Atoms(frame.numbers, frame.positions, cell=frame.cell, pbc=frame.pbc)


def by_differences(run: Run, atoms: Atoms, folder: Path, stress: bool = True) -> list[Gap]:
    """Forces along one displacement, and stress along one strain: five single points in all.

    Both are measured between the frames as read, so the code may turn, wrap or sort the atoms.
    """
    centre = _frames(run, atoms, folder / "centre")[-1]
    gaps = []
    random = np.random.default_rng(0)
    direction = _unit(random.normal(size=(len(atoms), 3)))
    if len(centre.numbers) == len(atoms):  # else the reader has dropped ghosts
        gaps.append(Gap("distances", _shape_gap(atoms, atoms_of(centre)), "Å"))
    direction[: len(centre.numbers)] += 2 * _unit(centre.forces)  # or the slope may be near zero
    direction = _unit(direction - direction.mean(axis=0))  # codes remove the net force
    ends = []
    for sign in (1, -1):
        moved = atoms.copy()
        moved.positions += sign * STEP * direction
        ends.append(_frames(run, moved, folder / f"moved{sign:+}")[-1])
    shift = find_mic(ends[0].positions - ends[1].positions, centre.cell, centre.pbc)[0]
    slope = (ends[0].energy - ends[1].energy) / (2 * STEP)
    gaps.append(Gap("force", slope + np.vdot(centre.forces, shift) / (2 * STEP), "eV/Å", slope))
    if not stress:
        return gaps
    if centre.stress is None:
        raise Refused("no stress was read")
    # Triangular, so that a cell whose first vector is along x and second in the xy plane stays so.
    strain = _unit(np.eye(3) + np.tril(random.normal(size=(3, 3))))
    ends = []
    for sign in (1, -1):
        strained = atoms.copy()
        strained.set_cell(atoms.cell @ (np.eye(3) + sign * STRAIN * strain), scale_atoms=True)
        ends.append(_frames(run, strained, folder / f"strained{sign:+}")[-1])
    to_gpa = GPA_PER_EV_A3 / (2 * STRAIN)
    slope = (ends[0].energy - ends[1].energy) / atoms_of(centre).get_volume() * to_gpa
    stated = np.vdot(centre.stress, np.linalg.solve(centre.cell, ends[0].cell - ends[1].cell))
    return [*gaps, Gap("stress", slope - stated * to_gpa, "GPa", slope)]


def by_single_point(trajectory: Run, single: Run, atoms: Atoms, folder: Path) -> list[Gap]:
    """A trajectory's last label against a single point at the geometry that we read for it."""
    frames = _frames(trajectory, atoms, folder / "trajectory")
    last = frames[-1]
    own = _frames(single, atoms_of(last), folder / "single")[-1]
    gaps = [Gap(f"{len(frames)} frames, energy", last.energy - own.energy, "eV")]
    if last.forces is not None:
        gaps.append(Gap("forces", np.abs(last.forces - own.forces).max(), "eV/Å"))
    if last.stress is not None and own.stress is not None:
        gaps.append(Gap("stress", np.abs(last.stress - own.stress).max() * GPA_PER_EV_A3, "GPa"))
    return gaps


def survey(kinds: dict[str, Callable[[Path], list[Gap]]], refused: tuple[str, ...] = ()) -> None:
    """The command line of one code's script. `refused` names the kinds that must give no label."""
    parser = argparse.ArgumentParser(description="Check what is read from real runs.")
    parser.add_argument("folder", type=Path, help="for the runs")
    parser.add_argument("kinds", nargs="*", help=f"default: {' '.join(kinds)}")
    arguments = parser.parse_args()
    failures = 0
    for name in arguments.kinds or kinds:
        try:
            gaps = kinds[name](arguments.folder.resolve() / name)
            is_right = name not in refused and all(gap.is_small for gap in gaps)
            outcome = ", ".join(map(str, gaps))
        except Refused as refusal:
            is_right, outcome = name in refused, f"refused: {refusal}"
        failures += not is_right
        print(f"{'ok' if is_right else 'WRONG':5} {name}: {outcome}", flush=True)
    sys.exit(bool(failures))


def _frames(run: Run, atoms: Atoms, folder: Path) -> list[Frame]:
    folder.mkdir(parents=True, exist_ok=True)
    return read(run(atoms, folder))


def _unit(array: np.ndarray) -> np.ndarray:
    return array / (np.linalg.norm(array) or 1.0)


def _shape_gap(given: Atoms, found: Atoms) -> float:
    """Å. The largest difference in the cell's lengths and the sorted distances between atoms."""
    one, other = (
        np.append(np.sort(atoms.get_all_distances(mic=True), axis=None), atoms.cell.lengths())
        for atoms in (given, found)
    )
    return np.abs(one - other)[: None if found.pbc.any() else -3].max()
