"""Checks that need only one frame and no model. They hold for every format."""

from typing import NamedTuple

import numpy as np
from ase.data import covalent_radii

from mpi_train.data.readers.notes import Report
from mpi_train.data.readers.values import volume_of
from mpi_train.errors import InputError
from mpi_train.records import GPA_PER_EV_A3, Flags, Floats, Frame, Integers

_ATOM_VOLUMES = 4 / 3 * np.pi * covalent_radii**3  # Å³
_NOBLE_GASES = (2, 10, 18, 36, 54, 86)
# Distances, as multiples of the sum of two atoms' covalent radii.
_COLLISION, _BOND, _NO_CONTACT = 0.65, 1.25, 1.6
_HYDROGEN_BOND = 2.1  # Å
_REACH = 4.0  # Å, more than the length of a bond
_LARGEST_FORCE = 1000.0  # eV/Å, unless atoms collide
_LARGEST_FORCE_WITHOUT_CONTACT = 2.0  # eV/Å
_MOST_PACKING, _LEAST_VOLUME = 8.0, 0.3  # atoms' volume over the cell's, and Å³ per atom
_ALWAYS_POSSIBLE = float(_ATOM_VOLUMES.max()) / _MOST_PACKING  # Å³ per atom
_LARGEST_TENSION = 300 / GPA_PER_EV_A3  # eV/Å³, of the mean. Diamond tears well below it.
_LARGEST_VIRIAL, _DENSE = 150.0, 8.0  # eV/atom, and the Å³ per atom below which it grows
_LENGTH_MEND = "If the lengths are not in Å, give their unit with --length_unit."


class Pairs(NamedTuple):
    centre: Integers  # [pairs]
    neighbour: Integers  # [pairs]
    vector: Floats  # [pairs, 3], Å
    distance: Floats  # [pairs], Å
    stretch: Floats  # [pairs]: the distance over the sum of the covalent radii


def check_frame(frame: Frame, report: Report, may_be_in_bohr: bool) -> None:
    volume = volume_of(frame.cell) / len(frame.numbers)  # Å³ per atom
    largest = 0.0 if frame.forces is None else float(np.abs(frame.forces).max())
    if 0 < volume < _ALWAYS_POSSIBLE:
        _check_packing(frame, volume, report)
    # A wrong unit holds for a whole file, so a few frames are worth the neighbour search.
    if may_be_in_bohr and frame.origin.frame < 3:
        _check_contact(frame, largest, report)
    if frame.forces is not None:
        _check_forces(frame, frame.forces, largest, report)
    if frame.stress is not None:
        _check_stress(frame, frame.stress, volume, largest, report)


def mask_fixed_atoms(frame: Frame, is_free: Flags) -> None:
    """`is_free` is [atoms] or [atoms, 3]. Raw forces on fixed atoms are sound, and stay."""
    if frame.forces is None or is_free.size not in (len(frame.forces), frame.forces.size):
        return
    is_fixed = np.broadcast_to(~is_free.reshape(len(frame.forces), -1), frame.forces.shape)
    is_zeroed = is_fixed.any() and not frame.forces[is_fixed].any()
    if is_zeroed and frame.forces.any():
        frame.masked = np.any(is_fixed, axis=1)


def check_open_faces(frame: Frame, report: Report) -> None:
    """GPUMD ignores pbc, so its users' crystals may well say F."""
    if all(frame.pbc.tolist()) or not volume_of(frame.cell):
        return
    inverse = np.linalg.inv(frame.cell)
    vacuum = (1 - np.ptp(frame.positions @ inverse, axis=0)) / np.linalg.norm(inverse, axis=0)
    if (vacuum[~frame.pbc] > _REACH).all():
        return
    pairs = _pairs(
        Frame(frame.numbers, frame.positions, frame.cell, np.ones(3, bool), frame.origin)
    )
    if pairs is None:
        return
    within = frame.positions[pairs.neighbour] - frame.positions[pairs.centre]
    crosses = np.rint((pairs.vector - within) @ inverse)[:, ~frame.pbc].any(axis=1)
    # Images that would collide show that the cell is a mere placeholder.
    stretch, distance = (v[crosses].min(initial=np.inf) for v in (pairs.stretch, pairs.distance))
    if stretch > _COLLISION and (stretch < _BOND or distance < _HYDROGEN_BOND):
        flags = " ".join("FT"[int(flag)] for flag in frame.pbc)
        report.doubt(
            "periodicity",
            frame.origin,
            f'the frame has pbc="{flags}", but its atoms would bond across the faces of its cell.',
            'If it was computed as periodic, write pbc="T T T". If not, remove or widen Lattice.',
        )


def _pairs(frame: Frame, reach: float = _REACH) -> Pairs | None:
    """None for a geometry that the neighbour search refuses, and explains, later."""
    from mpi_train.data.neighbours import find_edges  # it is slow to import, and rarely needed

    try:
        edges = find_edges(frame, reach)
    except InputError:
        return None
    centre, neighbour = np.repeat(np.arange(len(frame.numbers)), edges.degree), edges.neighbour
    vector = edges.positions[neighbour] - edges.positions[centre] + edges.shift @ frame.cell
    distance, radii = np.linalg.norm(vector, axis=1), covalent_radii[frame.numbers]
    return Pairs(centre, neighbour, vector, distance, distance / (radii[centre] + radii[neighbour]))


def _may_collide(frame: Frame) -> bool:
    pairs = _pairs(frame)
    return pairs is None or pairs.stretch.min(initial=np.inf) <= _COLLISION


def _check_packing(frame: Frame, volume: float, report: Report) -> None:
    own = _ATOM_VOLUMES.take(frame.numbers).sum() / len(frame.numbers)
    if volume < max(_LEAST_VOLUME, own / _MOST_PACKING) and frame.pbc.all() and _pairs(frame, 0.5):
        cause = f"the cell has {volume:.3g} Å³ per atom, an impossible density."
        report.doubt("density", frame.origin, cause, _LENGTH_MEND)


def _check_contact(frame: Frame, largest_force: float, report: Report) -> None:
    if len(frame.numbers) < 3 or largest_force <= _LARGEST_FORCE_WITHOUT_CONTACT:
        return
    pairs = None if np.isin(frame.numbers, _NOBLE_GASES).any() else _pairs(frame, 2 * _REACH)
    if pairs and pairs.stretch.min(initial=np.inf) > _NO_CONTACT:
        cause = (
            f"forces reach {largest_force:.3g} eV/Å, but the density is so low that no two"
            " atoms touch, as with lengths in Bohr."
        )
        report.doubt_training("density", frame.origin, cause, _LENGTH_MEND)


def _check_forces(frame: Frame, forces: Floats, largest: float, report: Report) -> None:
    if largest > _LARGEST_FORCE and not _may_collide(frame):
        cause = f"a force of {largest:.3g} eV/Å is impossible, as no atoms collide."
        mend = "Give the unit with --forces_unit, or remove the frame if its run failed."
        return report.doubt_label(frame, "forces", "impossible_forces", cause, mend)
    if not largest and not _is_balanced(frame):
        return report.drop(frame, "forces", "which are all exactly zero without a symmetry")
    if frame.masked is None and largest and np.count_nonzero(forces) < forces.size:
        # True forces add up to nothing, so the missing part was on the atoms that have none.
        is_zero, noise = ~forces.any(axis=1), 0.02 + 0.005 * len(forces) ** 0.5
        if is_zero.any() and np.abs(forces.sum(axis=0)).max() > noise:
            frame.masked = np.asarray(is_zero)
    if frame.masked is not None:
        frame.remarks += ("zeroed or masked forces are not trained on",)
        reason = "only the force on an atom, which a constraint has zeroed or a mask excludes"
        report.leave_out(frame.origin.path, reason, int(frame.masked.sum()))
        if frame.masked.all():
            frame.forces = frame.masked = None


def _is_balanced(frame: Frame) -> bool:
    """Whether symmetry may cancel every force: then it cancels those of any pair potential."""
    pairs = _pairs(frame) if len(frame.numbers) > 1 else None
    if pairs is None:
        return True
    pulls = pairs.vector * (np.square(1 - pairs.distance / _REACH) / pairs.distance)[:, None]
    return all(np.abs(np.bincount(pairs.centre, pull, 1)).max() < 2e-3 for pull in pulls.T)


def _check_stress(
    frame: Frame, stress: Floats, volume: float, largest_force: float, report: Report
) -> None:
    numbers = stress.ravel().tolist()
    size = max(map(abs, numbers))
    if not size:
        if frame.pbc.any() and len(frame.numbers) > 1:
            report.drop(frame, "stress", "which is exactly zero")
        frame.stress = None
    elif volume:
        # Colliding atoms have a virial of about their force times their distance.
        virial = _LARGEST_VIRIAL * max(1.0, _DENSE / volume) ** 2 + 3 * largest_force
        tension = sum(numbers[::4]) / 3
        if tension > _LARGEST_TENSION or (size * volume > virial and not _may_collide(frame)):
            cause = f"a stress of {size * GPA_PER_EV_A3:.3g} GPa is impossible in this structure."
            mend = (
                "Give its unit with --stress_unit (GPa, vasp_kbar, lammps_bar), name a virial with"
                " --virial_key, or train with --no-include_stresses."
            )
            report.doubt_label(frame, "stress", "impossible_stress", cause, mend)
