"""The teacher: its labels, one structure at a time, and the thermal motion that it finds."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from ase.data import chemical_symbols

from mpi_train.config.hardware import HardwareOptions
from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.devices.device import Device
from mpi_train.errors import InputError
from mpi_train.inference.evaluator import evaluator_on
from mpi_train.inference.prediction import NamedModel
from mpi_train.inference.prediction_file import annotate
from mpi_train.liveness import note_advance
from mpi_train.records import Floats
from mpi_train.simulation.structures import frame_of
from mpi_train.stop_signals import StopRequest

PROBE = 0.01  # Å, of each coordinate
HOT_QUANTILE = 0.9
COOLEST, HOTTEST = 1000.0, 6000.0  # K, of a temperature that is measured
LARGEST_AMPLITUDE = 0.2  # Å; atoms of a gas have no stiffness
Label = Callable[[Atoms], Atoms]  # gives a copy with results; InputError if atoms overlap


class Teacher:
    """Labels with the mean of `models`, as `predict` does, on this rank. A signal stops it."""

    def __init__(
        self,
        models: Sequence[NamedModel],
        device: Device,
        options: HardwareOptions,
        stop: StopRequest,
    ) -> None:
        self.name, self._stop = "; ".join(name for name, _ in models), stop
        self._evaluators = [evaluator_on(device, copy.deepcopy(own), options) for _, own in models]

    def __call__(self, atoms: Atoms) -> Atoms:
        self._stop.raise_if_signalled()
        note_advance()
        frame = frame_of(atoms, "A generated structure")
        cutoffs = {own.model.shape.cutoff for own in self._evaluators}
        graphs = {cutoff: Subset.whole(dataset_from_frames([frame], cutoff)) for cutoff in cutoffs}
        by_model = [own.predict(graphs[own.model.shape.cutoff]) for own in self._evaluators]
        return annotate([frame], by_model, self.name)[0]


class ThermalMotion(NamedTuple):
    temperature: float  # K
    amplitudes: dict[str, float]  # Å by element: the RMS of a coordinate at that temperature

    def amplitudes_of(self, atoms: Atoms) -> Floats:
        """[atoms, 1], Å"""
        return np.array([[self.amplitudes[symbol]] for symbol in atoms.symbols])


def measure_motion(
    structures: Sequence[Atoms], label: Label, temperature: float | None
) -> ThermalMotion:
    """Measures it from forces: a component's mean square is kT times the mean curvature.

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
