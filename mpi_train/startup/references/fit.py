"""Fitting one energy an element, which absorbs the offsets between DFT codes and settings."""

import numpy as np

from mpi_train.data.dataset import Subset
from mpi_train.records import Floats

# Against squared residuals in eV/atom. It only decides what the compositions leave open: the
# offsets between codes reach 500,000 eV, so anything stronger would bias the fit.
RIDGE = 1e-12
ROUNDING = 1e-9  # of a composition's fractions
LARGE_CHANGE = 0.3  # eV
MODEL_ERROR = 0.02  # eV/atom
ROWS_AT_ONCE = 4096


def fit_per_element(subset: Subset, totals: Floats, prior: Floats) -> Floats:
    """Values [max_z + 1] whose sums over each structure's atoms come closest to `totals`.

    Errors count per atom. Among equal fits, the one nearest to `prior` plus a common offset wins,
    so one composition is enough. Elements that do not occur keep the prior.
    """
    data, rows = subset
    fitted, elements = prior.copy(), subset.elements()
    if not len(rows):
        return fitted
    residual = (totals - data.sum_by_element(rows, prior)) / data.atom_count[rows]
    offset = residual.mean()
    parts = [slice(start, start + ROWS_AT_ONCE) for start in range(0, len(rows), ROWS_AT_ONCE)]

    def fractions(part: slice) -> Floats:
        return data.composition(rows[part], elements) / data.atom_count[rows[part], None]

    normal = sum(fractions(part).T @ fractions(part) for part in parts)
    right = sum(fractions(part).T @ (residual[part] - offset) for part in parts)
    weights, directions = np.linalg.eigh(normal)
    amounts = right @ directions / (weights + RIDGE)
    # A few defects in one compound barely separate its elements. A model's ordinary error on them
    # would then be explained by moving the elements' energies by whole eV, against each other.
    reach = np.max([np.abs(fractions(part) @ directions).max(axis=0) for part in parts], axis=0)
    is_spurious = (np.abs(amounts) > LARGE_CHANGE) & (np.abs(amounts) * reach < MODEL_ERROR)
    is_spurious |= reach < ROUNDING  # left open, so the amount is a rounding error over RIDGE
    fitted[elements] += offset + directions @ np.where(is_spurious, 0, amounts)
    return fitted


def estimated_energies(subset: Subset, sample: Subset, predicted: Floats, size: int) -> Floats:
    """[frames], eV: a model's energies, element by element from those for `sample`."""
    by_element = fit_per_element(sample, predicted, np.zeros(size))
    return subset.dataset.sum_by_element(subset.rows, by_element)


def with_energy(subset: Subset) -> Subset:
    """The frames whose energy is to be trusted."""
    rows = subset.having("energy")
    return Subset(subset.dataset, rows[subset.dataset.weights[rows, 0] > 0])
