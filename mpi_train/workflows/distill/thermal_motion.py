"""How hot the user's structures are, and how far their atoms move, as the teacher finds them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from ase.data import chemical_symbols

from mpi_train.errors import InputError
from mpi_train.records import Floats
from mpi_train.workflows.distill.teacher import Label

PROBE = 0.01  # Å, of each coordinate
HOT_QUANTILE = 0.9
COOLEST, HOTTEST = 1000.0, 6000.0  # K, of a temperature that is measured
LARGEST_AMPLITUDE = 0.2  # Å; atoms of a gas have no stiffness


class ThermalMotion(NamedTuple):
    temperature: float  # K
    amplitudes: dict[str, float]  # Å by element: the RMS of a coordinate at that temperature

    def amplitudes_of(self, atoms: Atoms) -> Floats:
        """[atoms, 1], Å"""
        return np.array([[self.amplitudes[symbol]] for symbol in atoms.symbols])


def measure_motion(
    structures: Sequence[Atoms], label: Label, temperature: float | None
) -> ThermalMotion:
    """In equilibrium, a force component's mean square is kT times the mean curvature.

    One small random displacement of each structure gives the curvatures. The results are rounded,
    so that the last bits of the arithmetic do not decide them.
    """
    random, curvatures, temperatures = np.random.RandomState(0), [], []
    for atoms in structures:
        moved, step = atoms.copy(), PROBE * random.choice((-1, 1), (len(atoms), 3))
        moved.positions += step
        forces, later = (label(own).get_forces() for own in (atoms, moved))
        if not np.isfinite(forces - later).all():
            raise InputError(f"The teacher's forces in {atoms.symbols.formula} are not finite.")
        curvatures.append(((forces - later) / step).mean(axis=1))  # [atoms], eV/Å²
        if (curvature := curvatures[-1].mean()) > 0:
            temperatures.append(np.square(forces).mean() / curvature / units.kB)
    if temperature is None:
        found = np.quantile(temperatures or [0.0], HOT_QUANTILE)
        temperature = float(np.clip(found, COOLEST, HOTTEST).round(-2))
    numbers, by_atom = np.concatenate([a.numbers for a in structures]), np.concatenate(curvatures)
    energy, amplitudes = units.kB * temperature, {}
    for number in np.unique(numbers):
        stiffness = max(by_atom[numbers == number].mean(), energy / LARGEST_AMPLITUDE**2)
        amplitudes[chemical_symbols[number]] = float(f"{np.sqrt(energy / stiffness):.2g}")
    return ThermalMotion(temperature, amplitudes)
