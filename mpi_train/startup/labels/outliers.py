"""Finding energies that no reference energies could explain, and forces far above the others."""

from typing import NamedTuple

import numpy as np

from mpi_train.data.dataset import Subset
from mpi_train.records import Flags, Floats
from mpi_train.startup.references.compositions import ROUNDING, Compositions
from mpi_train.startup.references.refit import is_same_code
from mpi_train.startup.references.residuals import Residuals

# The least error of an outlier, in eV/atom: against a model that knows all kinds of structure,
# against the other frames alone, and for a structure unlike them, which may lack all cohesion.
FAR_FROM_A_GENERAL_MODEL, FAR_FROM_THE_OTHERS, FAR_FOR_ANY_STRUCTURE = 0.5, 4.0, 10.0
FAR_FOR_A_SINGLE_FRAME = 1.5  # of its composition: the release misses some Gd compounds by 1.2
UNLIKE = 1.5  # a factor on the range of the others' neighbour counts
GAP = 3.0  # between the errors of outliers and of all other frames; a smooth tail is sound
FORCE_RANGE = 1.0  # Å. A model that misses a frame's forces may miss its energy by so much work.
LARGEST_PART = 0.25  # more frames than this are no outliers, but another kind of data
LARGE_FORCE = 100.0  # eV/Å
LARGE_FORCE_RATIO = 20.0  # to the median frame's largest force


class Energies(NamedTuple):
    """Of the frames that are judged."""

    compositions: Compositions
    labels: Floats  # [frames], eV/atom
    residuals: Residuals
    neighbours: Floats  # [frames], edges per atom
    is_covered: Flags  # [frames]: the starting model's references were fitted to its like


def energy_outliers(energies: Energies, far: float) -> Flags:
    """[frames]. `far` is the least error of one, in eV/atom."""
    is_blank = _is_blank(energies)
    if is_blank.all():
        return is_blank
    errors = _errors(energies, ~is_blank, far)
    errors = np.maximum(errors - FORCE_RANGE * energies.residuals.forces, 0) * ~is_blank
    usual = energies.neighbours[(errors <= far) & ~is_blank]
    low, high = usual.min(initial=np.inf) / UNLIKE, usual.max(initial=0) * UNLIKE
    is_unlike = (energies.neighbours <= low) | (energies.neighbours > high)
    of_frame = energies.compositions.of_frame
    is_single = np.bincount(of_frame)[of_frame] == 1
    least = np.select([is_unlike, is_single], [FAR_FOR_ANY_STRUCTURE, FAR_FOR_A_SINGLE_FRAME])
    is_far = _beyond_a_gap(errors, far) & (errors > least)
    return is_blank | (is_far & (is_far.mean() <= LARGEST_PART))


def largest_forces(subset: Subset) -> Floats:
    """[frames], eV/Å: the length of each one's largest force."""
    data = subset.dataset
    squares = np.einsum("ij,ij->i", data.forces, data.forces)
    return np.sqrt(np.maximum.reduceat(squares, data.atom_start[:-1])[subset.rows])


def typical_force(train: Subset) -> float:
    """eV/Å: the median frame's largest, and at least 1, which any thermal motion gives."""
    largest = largest_forces(Subset(train.dataset, train.having("forces")))
    return max(1.0, float(np.median(largest))) if len(largest) else 1.0


def force_weights(largest: Floats, typical: float) -> Floats:
    """[frames]: 1, or the factor with which a frame of huge forces pulls like a typical one."""
    limit = max(LARGE_FORCE, LARGE_FORCE_RATIO * typical)
    return np.where(largest > limit, typical / np.maximum(largest, limit), 1.0)


def without_large_forces(train: Subset) -> Subset:
    """Such frames say little about scales, reference energies or units."""
    is_ordinary = force_weights(largest_forces(train), typical_force(train)) == 1
    return Subset(train.dataset, train.rows[is_ordinary])


def _is_blank(energies: Energies) -> Flags:
    """Scripts write 0 for a job that failed. It shows even where a rare element could absorb it."""
    is_zero = energies.labels == 0
    others = energies.labels[~is_zero]
    # Energies that are counted from one of the structures lie near 0 themselves.
    is_off_scale = len(others) > 0 and np.median(np.abs(others)) > FAR_FROM_A_GENERAL_MODEL
    return is_zero & is_off_scale & (energies.neighbours > 0)


def _errors(energies: Energies, is_trusted: Flags, far: float) -> Floats:
    """[frames], eV/atom: what is left of each residual by references that fit the other frames."""
    residuals, is_trusted = energies.residuals.energy, is_trusted.copy()
    while True:
        errors, factors = _held_out_errors(energies.compositions, residuals, is_trusted)
        studentized = errors * factors
        # One wrong energy raises the errors of the frames that share its elements, but less.
        is_worst = is_trusted & (studentized > max(far, 0.7 * studentized[is_trusted].max()))
        if not is_worst.any() or (is_trusted & ~is_worst).mean() < 0.5:
            break
        is_trusted &= ~is_worst
    if not is_same_code(residuals[energies.is_covered]):
        return studentized
    # The model's own references are right, so they can judge where the other frames cannot.
    unfitted = np.abs(residuals)
    by_the_model = np.where(factors > 0, np.minimum(unfitted, errors), unfitted)
    judged = np.clip(studentized, by_the_model, unfitted)
    return np.where(energies.is_covered, judged, studentized)


def _held_out_errors(
    compositions: Compositions, residuals: Floats, is_trusted: Flags
) -> tuple[Floats, Floats]:
    """[frames]: the errors of fits to the other trusted frames, and factors that studentize them.

    The factor is 0 where those frames do not determine the energy.
    """
    fractions, of_frame = compositions.fractions, compositions.of_frame
    frames, sums = (
        np.bincount(of_frame, values, len(fractions))
        for values in (is_trusted, is_trusted * residuals)
    )
    _, singular, right = np.linalg.svd(np.sqrt(frames[:, None]) * fractions, full_matrices=False)
    is_kept = singular > ROUNDING * singular[0]
    within = fractions @ right[is_kept].T
    is_open = np.linalg.norm(fractions - within @ right[is_kept], axis=1)[of_frame] > ROUNDING
    whitened = within / singular[is_kept]
    errors = np.abs(residuals - (whitened @ (whitened.T @ sums))[of_frame])
    leverage = np.square(whitened).sum(axis=1)[of_frame]
    rest = np.where(is_trusted, np.maximum(1 - leverage, ROUNDING), 1)
    factors = np.sqrt(np.where(is_trusted, rest, 1 / (1 + leverage)))
    return errors / rest, np.where(is_open | (rest <= ROUNDING), 0, factors)


def _beyond_a_gap(errors: Floats, least: float) -> Flags:
    ordered = np.sort(errors)
    is_gap = (ordered[1:] > GAP * ordered[:-1]) & (ordered[1:] > least)
    return errors >= ordered[1:][is_gap].min(initial=np.inf)
