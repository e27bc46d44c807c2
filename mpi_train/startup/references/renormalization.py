"""MatterSim's --re_normalize: its scales and shifts, and whether they would ruin the start."""

import numpy as np
import torch

from mpi_train.config.accept import Doubts
from mpi_train.config.train import TrainConfig
from mpi_train.console import logger
from mpi_train.data.dataset import Subset
from mpi_train.data.summary import symbols
from mpi_train.errors import InputError
from mpi_train.inference.evaluator import Predicted
from mpi_train.model.potential import Potential, parameters_of
from mpi_train.records import Floats
from mpi_train.startup.references.compositions import Compositions
from mpi_train.startup.references.refit import reference_change, with_energy
from mpi_train.startup.references.residuals import Residuals, residuals_of

GOOD_START = 0.7  # its force error, against that of predicting no forces
RUINED = 2.0  # a factor on the error
HARMLESS_ENERGY_ERROR = 0.3  # eV/atom
ENERGY_NOISE = 0.1  # eV², that MatterSim's Gaussian process assumes


def re_normalize(model: Potential, config: TrainConfig, train: Subset) -> None:
    def chosen(key: str, given: float | None, current: Floats) -> Floats:
        if given is None:
            return statistic_by_element(key, train, current)
        return np.full_like(current, given)

    if not (tables := parameters_of(model, "scale")):
        raise InputError("This kind of model has no scales, so leave out --re_normalize.")
    scale = chosen(config.scale_key, config.init_scale, tables[0].numpy())
    if not scale[train.elements()].all():
        dead = symbols(z for z in train.elements() if not scale[z])
        raise InputError(
            f"--re_normalize gives {dead} a scale of 0, with which nothing can be learnt. "
            "Choose another --scale_key, or set --init_scale."
        )
    tables[0].copy_(torch.from_numpy(scale))
    model.reference_energies = chosen(config.shift_key, config.init_shift, model.reference_energies)
    logger.info(f"Scale and shift set anew for {symbols(train.elements())}")


def require_no_ruin(
    sample: Subset, before: Predicted, after: Predicted, size: int, doubts: Doubts
) -> None:
    """From the predictions for `sample`. `size` is max_z + 1."""
    residuals = _refitted(sample, residuals_of(sample, before), size)
    (energy, forces), (new_energy, new_forces), (_, of_nothing) = (
        [float(np.abs(column).mean()) for column in each]
        for each in (residuals, residuals_of(sample, after), residuals_of(sample, None))
    )
    # Forces that are lost altogether cannot double the error of a start that is only fair.
    loses_forces = new_forces > min(RUINED * forces, (forces + of_nothing) / 2)
    loses_energies = new_energy > max(RUINED * energy, HARMLESS_ENERGY_ERROR)
    if forces < GOOD_START * of_nothing and (loses_forces or loses_energies):
        doubts.refuse(
            "re_normalize",
            "--re_normalize would throw away what the starting model knows: its errors would go "
            f"from {1e3 * energy:,.0f} to {1e3 * new_energy:,.0f} meV/atom, and from "
            f"{1e3 * forces:,.0f} to {1e3 * new_forces:,.0f} meV/Å.",
            "Leave it out: the reference energies are refitted without it.",
        )


def _refitted(sample: Subset, residuals: Residuals, size: int) -> Residuals:
    energy, has_energy = residuals.energy.copy(), sample.dataset.has_label[sample.rows, 0]
    if has_energy.any():
        compositions = Compositions.of(sample, size).select(has_energy)
        change = reference_change(compositions, energy[has_energy], np.zeros((0, size)))
        energy[has_energy] -= compositions.per_atom(change)
    return residuals._replace(energy=energy)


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
