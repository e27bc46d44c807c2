"""Fitting one energy per element, and changing a model's only as far as new data calls for.

Residuals are labels less predictions, in eV/atom. Changes are [max_z + 1], in eV. A model's errors
on frames of one composition are alike, so each composition counts once, by its median.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from mpi_train.data.dataset import Subset
from mpi_train.records import Floats
from mpi_train.startup.references.compositions import (
    ROWS_AT_ONCE,
    Compositions,
    is_determined,
    least_squares,
    occurring,
    open_directions,
)

MODEL_ERROR = 0.02  # eV/atom, of a good model on one composition
OTHER_CODE = 0.15  # eV/atom: a typical residual above this is no error of the model
# The spreads among which the likeliest are chosen: of that error, and of the changes, in eV.
ERROR_SPREADS = MODEL_ERROR * np.array([1.0, 2.0, 4.0])
CHANGE_SPREADS = np.logspace(-3, 7, 41)
FOLDS = 5
CLEAR_GAIN = 2.0  # standard errors
# Against squared residuals in eV/atom. It only decides what the compositions leave open: the
# offsets between codes reach 500,000 eV, so anything stronger would bias the fit.
RIDGE = 1e-12
ROUNDING = 1e-9  # of a composition's fractions
LARGE_CHANGE = 0.3  # eV

Fit = Callable[[Compositions, Floats], Floats]


def is_same_code(residuals: Floats) -> bool:
    return len(residuals) > 0 and bool(np.median(np.abs(residuals)) < OTHER_CODE)


def reference_change(
    compositions: Compositions, residuals: Floats, earlier: Floats, is_needed: bool = False
) -> Floats:
    """`earlier` [compositions, max_z + 1] has the fractions whose energies should stay."""
    if not len(earlier):
        is_needed |= not is_same_code(residuals)
        return _if_it_helps(_fit_freely, compositions, residuals, is_needed)
    fractions, medians = compositions.fractions, compositions.medians(residuals)
    fit = partial(_fit_along, open_directions(earlier, occurring(fractions) | occurring(earlier)))
    is_needed |= np.abs(medians[~is_determined(fractions, earlier)]).max(initial=0) > OTHER_CODE
    change = _if_it_helps(fit, compositions, residuals, is_needed)

    free = _fit_freely(compositions, residuals)
    held_errors, free_errors = (np.abs(medians - fractions @ each) for each in (change, free))
    is_contradicted = held_errors - free_errors > OTHER_CODE
    if not is_contradicted.any() or held_errors.mean() < 2 * free_errors.mean():
        return change
    left_open = open_directions(fractions, occurring(fractions))
    return moved_towards(free, left_open, earlier, np.zeros(len(earlier)))


def moved_towards(change: Floats, directions: Floats, fractions: Floats, wanted: Floats) -> Floats:
    """`change`, moved along `directions` until `fractions @ change` is nearest to `wanted`."""
    return change + directions @ least_squares(fractions @ directions, wanted - fractions @ change)


def _fit_freely(compositions: Compositions, residuals: Floats) -> Floats:
    """One offset for all elements that occur, and differences as far as the data shows them."""
    fractions, medians = compositions.fractions, compositions.medians(residuals)
    is_present = occurring(fractions)
    centred = (fractions - fractions.mean(axis=0))[:, is_present]
    change = np.zeros(len(is_present))
    change[is_present] = _shrunk_fit(centred, medians - medians.mean(), len(medians) - 1)
    return change + is_present * np.median(residuals - compositions.per_atom(change))


def _fit_along(directions: Floats, compositions: Compositions, residuals: Floats) -> Floats:
    medians = compositions.medians(residuals)
    return directions @ _shrunk_fit(compositions.fractions @ directions, medians, len(medians))


def _shrunk_fit(matrix: Floats, values: Floats, degrees_of_freedom: int) -> Floats:
    """Ridge regression, with the ridge under which `values` are likeliest."""
    left, singular, right = np.linalg.svd(matrix, full_matrices=False)
    is_kept = singular > 1e-9
    left, singular, right = left[:, is_kept], singular[is_kept], right[is_kept]
    amounts = values @ left
    unexplained = np.square(values - left @ amounts).sum()

    def surprise(spreads: tuple[float, float]) -> float:
        error, change = np.square(spreads)
        variances = error + change * singular**2
        of_the_rest = unexplained / error + (degrees_of_freedom - len(singular)) * np.log(error)
        # The last term prefers the smaller error, where few compositions cannot tell.
        return (amounts**2 / variances + np.log(variances)).sum() + of_the_rest + np.log(error)

    error, change = min(((e, c) for e in ERROR_SPREADS for c in CHANGE_SPREADS), key=surprise)
    return (amounts * singular / (singular**2 + (error / change) ** 2)) @ right


def _if_it_helps(
    fit: Fit, compositions: Compositions, residuals: Floats, is_needed: bool
) -> Floats:
    if is_needed or _gains_clearly(fit, compositions, residuals):
        return fit(compositions, residuals)
    return np.zeros(compositions.counts.shape[1])


def _gains_clearly(fit: Fit, compositions: Compositions, residuals: Floats) -> bool:
    """On frames that were held out of the fit."""
    if len(residuals) < 2:
        return False
    folds = np.random.RandomState(0).permutation(len(residuals)) % FOLDS
    left = residuals.copy()
    for fold in np.unique(folds):
        change = fit(compositions.select(folds != fold), residuals[folds != fold])
        left[folds == fold] -= compositions.per_atom(change)[folds == fold]
    gains = np.abs(residuals) - np.abs(left)
    # A great gain on a few frames, as for one element with another pseudopotential, counts too.
    is_great = gains.mean() > 0 and np.linalg.norm(left) < np.linalg.norm(residuals) / 2
    return bool(is_great or gains.mean() > CLEAR_GAIN * gains.std(ddof=1) / np.sqrt(len(gains)))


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


def with_energy(subset: Subset) -> Subset:
    """The frames whose energy is to be trusted."""
    rows = subset.having("energy")
    return Subset(subset.dataset, rows[subset.dataset.weights[rows, 0] > 0])
