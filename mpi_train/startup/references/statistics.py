"""The scales and shifts that MatterSim's `--re_normalize` takes from the labels."""

import numpy as np

from mpi_train.data.dataset import Subset
from mpi_train.errors import InputError
from mpi_train.records import Floats
from mpi_train.startup.references.fit import with_energy

ENERGY_NOISE = 0.1  # eV², that MatterSim's Gaussian process assumes


def statistic_by_element(key: str, train: Subset, current: Floats) -> Floats:
    """[max_z + 1]. Elements without the labels for it keep their `current` value."""
    label = "forces" if "forces" in key else "energy"
    subset = with_energy(train) if label == "energy" else Subset(train.dataset, train.having(label))
    if not len(subset.rows):
        raise InputError(f"--re_normalize needs {label} labels for {key}, and the data has none.")
    values = current.copy()
    statistic = _of_forces if label == "forces" else _of_energies
    values[subset.elements()] = statistic(key, subset)
    return values


def _of_forces(key: str, subset: Subset) -> Floats:
    atoms = subset.dataset.atoms_of(subset.rows)
    squares = np.square(subset.dataset.forces[atoms]).mean(axis=1)
    if key == "forces_rms":
        return np.sqrt(squares.mean())
    # MatterSim's per_species_forces_rms takes no root, whatever its name says.
    numbers, elements = subset.dataset.numbers[atoms], subset.elements()
    return np.array([squares[numbers == element].mean() for element in elements])


def _of_energies(key: str, subset: Subset) -> Floats:
    data, rows = subset
    energy = data.energy[rows]
    if not key.startswith("per_species"):
        values = energy / data.atom_count[rows] if key.startswith("per_atom") else energy
        return values.mean() if key.endswith("mean") else values.std(ddof=min(1, len(rows) - 1))
    counts = data.composition(rows, subset.elements())
    if key.endswith("linear_reg"):
        return np.linalg.lstsq(counts, energy, rcond=1e-10)[0].astype(np.float64)
    # A Gaussian process that is linear in the counts, with a prior variance of 1 / their RMS.
    precision = counts.T @ counts / ENERGY_NOISE + np.diag(np.sqrt(np.mean(counts**2, axis=0)))
    covariance = np.linalg.inv(precision)
    if key.endswith("std"):
        return np.sqrt(np.diag(covariance))
    mean = energy.sum() / counts.sum()
    return mean + covariance @ counts.T @ (energy - mean * counts.sum(axis=1)) / ENERGY_NOISE
