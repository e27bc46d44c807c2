"""Spotting labels with a wrong sign, unit or order, by their slope against the starting model.

A model that merely disagrees gives odd slopes too. So a slope counts only if it fits a known cause.
"""

from itertools import permutations
from typing import NamedTuple

import numpy as np

from mpi_train.config.accept import Doubts
from mpi_train.config.reading import ReadOptions
from mpi_train.data.dataset import Subset
from mpi_train.data.readers.units import unit_factor
from mpi_train.data.readers.values import SHEAR_ORDERS
from mpi_train.inference.evaluator import Predicted
from mpi_train.records import Flags, Floats
from mpi_train.startup.references.refit import fit_per_element

FEWEST_VALUES = 8
FEWEST_FRAMES = 5  # files with fewer are judged together
MOST_SMALL_FILES = 4  # whose stresses are judged apart too; among more, one may fit by chance
LARGEST_FORCE = 20.0  # eV/Å. No model is to be trusted on atoms that collide.
LEAST_FORCE = 0.2  # eV/Å, as an RMS
LARGEST_OFFSET = 0.3  # eV/Å³, of one method's pressure against another's
LEAST_SHEAR = 1e-5  # eV/Å³, above what rounding leaves of a symmetric cell's
PLAUSIBLE_SLOPES = (0.6, 1.7)
FAR_FROM_ANY_MODEL = 8.0  # a factor on forces or stresses
ENERGY_UNITS = {"Hartree": 1 / 27.211, "Ry": 1 / 13.606, "kcal/mol": 23.06, "kJ/mol": 96.49}
ENERGY_UNITS |= {"meV": 1e3}
# A unit's size, as the slope that labels in that unit would show.
UNITS = {
    "energy": ENERGY_UNITS,
    "forces": {f"{name}/A": slope for name, slope in ENERGY_UNITS.items()}
    | {"Hartree/Bohr": 1 / 51.42, "Ry/Bohr": 1 / 25.71, "eV/Bohr": 0.529},
    "stress": {"GPa": 160.2, "kbar": 1602.0, "MPa": 1.602e5, "bar": 1.602e6}
    | {"Hartree/Bohr^3": 1 / 183.6, "Ry/Bohr^3": 1 / 91.82},
}
COMPRESSIVE_UNITS = {"kbar": "vasp_kbar", "bar": "lammps_bar"}
MENDS = {
    "energy": "Give the whole frame's energy, in eV or with --energy_unit.",
    "forces": "Give minus the gradient of the energy, in eV/Å or with --forces_unit.",
    "stress": "Stress is positive when stretched, and a virial when compressed. Correct it, or see "
    "--stress_unit, --stress_key and --virial_key.",
}
OUR_UNITS = {"energy": "eV", "forces": "eV/A", "stress": "eV/A^3"}
SHEAR_ROWS, SHEAR_COLUMNS = [1, 0, 0], [2, 2, 1]  # of a tensor: yz, xz, xy


class Trust(NamedTuple):
    correlation: float  # the least at which a slope means something
    tolerance: float  # of the logarithm of a slope, around that of a cause


GENERAL_MODEL, OTHER_MODEL = Trust(0.8, 0.6), Trust(0.98, 0.1)


class Line(NamedTuple):
    """Labels against predictions, through the origin."""

    slope: float = 0.0
    correlation: float = 0.0  # its size. 0 where the values say nothing.
    size: float = 0.0  # the predictions' RMS

    @classmethod
    def through(cls, given: Floats, modelled: Floats) -> "Line":
        given, modelled = given.ravel(), modelled.ravel()
        # Near zero, as in relaxed structures, a slope compares noise with the model's own error.
        if len(given) < FEWEST_VALUES or np.abs(modelled).max() < 1e-3 or not given.any():
            return cls()
        product = float(given @ modelled)
        sizes = np.linalg.norm(given) * np.linalg.norm(modelled)
        square = float(modelled @ modelled)
        return cls(product / square, abs(product) / float(sizes), (square / len(given)) ** 0.5)

    @property
    def agrees(self) -> bool:
        return self.correlation >= 0.7 and PLAUSIBLE_SLOPES[0] < self.slope < PLAUSIBLE_SLOPES[1]

    def misfit(self, size: float) -> float:
        return abs(float(np.log(abs(self.slope) / size))) if self.slope else np.inf


def check_label_scales(
    sample: Subset,
    predicted: Predicted,
    is_general: bool,
    labels: tuple[str, ...],
    options: ReadOptions,
    doubts: Doubts,
) -> None:
    """Of the `labels` that are trained on. Files are judged apart, since one alone may be wrong."""
    data, rows = sample
    files = data.place[rows, 0]
    is_small = np.bincount(files)[files] < FEWEST_FRAMES
    groups = [(is_small, labels)] if is_small.any() else []
    groups += [(files == file, labels) for file in np.unique(files[~is_small])]
    if 1 < len(small := np.unique(files[is_small])) <= MOST_SMALL_FILES and "stress" in labels:
        groups += [(files == file, ("stress",)) for file in small]
    for is_own, judged in groups:
        path = data.origin(rows[is_own][0]).path
        place = (
            f"{path} and other small files" if len(set(data.place[rows[is_own], 0])) > 1 else path
        )
        own = Predicted(*_parts(sample, predicted, is_own))
        findings = _findings(Subset(data, rows[is_own]), own, is_general, options)
        for label, (name, cause, mend) in findings.items():
            if label in judged:
                doubts.refuse(name, f"{place}: {cause}", mend)


def _parts(sample: Subset, predicted: Predicted, is_own: Flags) -> tuple[Floats, Floats, Floats]:
    of_atoms = is_own[sample.dataset.owners(sample.rows)]
    return predicted.energy[is_own], predicted.forces[of_atoms], predicted.stress[is_own]


def _findings(
    frames: Subset, predicted: Predicted, is_general: bool, options: ReadOptions
) -> dict[str, tuple[str, str, str]]:
    """By label: the doubt's name, its cause and its mend."""
    data, rows = frames
    trust = GENERAL_MODEL if is_general else OTHER_MODEL
    has_energy, _, has_stress = (data.has_label[rows] & (data.weights[rows] > 0)).T
    with_energy = Subset(data, rows[has_energy])
    totals, atoms = data.energy[with_energy.rows], data.atom_count[with_energy.rows]
    modelled = _beyond_composition(with_energy, predicted.energy[has_energy])
    energy, per_atom = (
        Line.through(_beyond_composition(with_energy, given), modelled)
        for given in (totals, totals * atoms)
    )
    forces = _forces_line(frames, predicted)
    stresses = data.stress[rows[has_stress]], predicted.stress[has_stress]
    lines = {"forces": forces, "stress": _stress_line(*stresses), "energy": energy}

    found = {label: _cause(label, line, trust, options) for label, line in lines.items()}
    # A softer energy surface, such as EMT's for gold, looks like Bohr, but its energies show it.
    is_soft = energy.correlation < 0.95 or energy.misfit(1) > 0.15
    # Where energies and forces disagree alike, the labels are sound and the model is wrong.
    is_turned = forces.slope < 0 and energy.slope < 0 and energy.correlation > 0.7
    if forces.misfit(1) < 1 and (is_turned or (forces.slope > 0 and is_soft)):
        found["forces"] = None
    # A barely trained model predicts forces in the right direction, but far too small.
    if not is_general and forces.size < LEAST_FORCE and not 0 < abs(forces.slope) < 2.5:
        return {}
    knows_forces = forces.correlation >= 0.7 and 0.4 < forces.slope < 2.5
    if forces.correlation and not knows_forces and not found["forces"]:
        # Such a model cannot judge what follows from the forces, short of a huge factor.
        for label, line in lines.items():
            if not (is_general and line.correlation > 0.99 and line.misfit(1) > 2):
                found[label] = None
    elif (
        per_atom.agrees
        and per_atom.correlation >= trust.correlation
        and not 0.35 < energy.slope < 3
    ):
        found["energy"] = "energies per atom", MENDS["energy"]
    findings = {
        label: (
            "label_scale",
            f"the {label} labels are {lines[label].slope:.3g} times the starting model's "
            f"predictions, which suggests {cause[0]}.",
            cause[1],
        )
        for label, cause in found.items()
        if cause
    }
    if "stress" not in findings and (mend := _shear_mend(*stresses)):
        cause = "the shear stresses match the starting model's only in another order."
        findings["stress"] = "stress_order", cause, mend
    return findings


def _forces_line(frames: Subset, predicted: Predicted) -> Line:
    data, rows = frames
    atoms, owners = data.atoms_of(rows), data.owners(rows)
    is_wild = np.bincount(owners, np.abs(predicted.forces).max(axis=1) > LARGEST_FORCE) > 0
    is_used = (data.has_label[rows, 1] & (data.weights[rows, 1] > 0) & ~is_wild)[owners]
    is_used &= ~data.masked[atoms]
    return Line.through(data.forces[atoms][is_used], predicted.forces[is_used])


def _stress_line(given: Floats, modelled: Floats) -> Line:
    """Functionals and basis sets differ by a constant pressure, which says nothing of the sign."""
    if len(given) >= FEWEST_FRAMES:
        return Line.through(given - given.mean(axis=0), modelled - modelled.mean(axis=0))
    line = Line.through(given, modelled)
    is_huge = abs(line.slope) > 50 and np.abs(given).max() > LARGEST_OFFSET
    if is_huge:
        return line
    # Without the pressure, a frame still has five numbers, unless symmetry ties them together.
    is_free = np.abs(modelled[:, SHEAR_ROWS, SHEAR_COLUMNS]).min(axis=1) > LEAST_SHEAR
    line = Line.through(*(_without_pressure(stress[is_free]) for stress in (given, modelled)))
    return line if line.correlation >= OTHER_MODEL.correlation else Line()


def _without_pressure(stress: Floats) -> Floats:
    return stress - np.trace(stress, axis1=1, axis2=2)[:, None, None] * np.eye(3) / 3


def _beyond_composition(subset: Subset, energy: Floats) -> Floats:
    """eV/atom. Nothing where the frames are too few to say more than their compositions do."""
    if len(subset.rows) < len(subset.elements()) + FEWEST_VALUES:
        return np.zeros(0)
    fitted = fit_per_element(subset, energy, np.zeros(subset.elements().max() + 1))
    rest = energy - subset.dataset.sum_by_element(subset.rows, fitted)
    return rest / subset.dataset.atom_count[subset.rows]


def _cause(label: str, line: Line, trust: Trust, options: ReadOptions) -> tuple[str, str] | None:
    """In words, and its mend."""
    if line.correlation < trust.correlation:
        return None
    if cause := _misplaced_flag(label, line, options):
        return cause
    sizes = UNITS[label] | {"": 1.0}
    unit = min(sizes, key=lambda name: line.misfit(sizes[name]))
    # Energies along one path correlate with anything, and a soft model looks like Bohr.
    if unit == "eV/Bohr" and line.slope < 0 and line.misfit(1) < 2 * trust.tolerance:
        unit, trust = "", trust._replace(tolerance=2 * trust.tolerance)
    elif unit == "eV/Bohr" or (label == "energy" and not unit):
        trust = OTHER_MODEL
    if line.correlation < trust.correlation or line.misfit(sizes[unit]) > trust.tolerance:
        is_far = line.misfit(1) > np.log(FAR_FROM_ANY_MODEL) and line.correlation > 0.9
        is_sure = is_far and trust == GENERAL_MODEL and (label != "energy" or line.slope > 1)
        return ("a wrong unit", MENDS[label]) if is_sure else None
    if line.slope > 0:
        return (f"the unit {unit}", _unit_mend(label, unit)) if unit else None
    if label == "stress" and unit in COMPRESSIVE_UNITS:
        return f"the wrong sign and the unit {unit}", _unit_mend(label, COMPRESSIVE_UNITS[unit])
    if label == "energy" and unit:
        return None
    return "the wrong sign" + f" and the unit {unit}" * bool(unit), MENDS[label]


def _misplaced_flag(label: str, line: Line, options: ReadOptions) -> tuple[str, str] | None:
    """A unit flag that is meant for other files acts on any file that states no unit."""
    quantity = "energy" if label == "forces" and not options.forces_unit else label
    unit = getattr(options, f"{quantity}_unit")
    factor = unit and unit_factor(quantity, unit)
    if not factor:
        return None
    is_far = line.misfit(1) > np.log(FAR_FROM_ANY_MODEL)
    if not (is_far and line._replace(slope=line.slope / factor).agrees):
        return None
    return f"that --{quantity}_unit {unit} does not hold for them", (
        f"Leave that flag out. If other files need it, write {quantity}_unit="
        f"{OUR_UNITS[quantity]} in this file's frames."
    )


def _unit_mend(label: str, unit: str) -> str:
    return f"If so, pass --{label}_unit {unit}, or write {label}_unit={unit} in that file's frames."


def _shear_mend(given: Floats, modelled: Floats) -> str | None:
    if len(given) < FEWEST_FRAMES:
        return None
    given, modelled = given[:, SHEAR_ROWS, SHEAR_COLUMNS], modelled[:, SHEAR_ROWS, SHEAR_COLUMNS]
    lines = {order: Line.through(given, modelled[:, order]) for order in permutations(range(3))}
    best = max(lines, key=lambda order: lines[order].correlation * lines[order].agrees)
    missed, missed_as_read = (1 - lines[order].correlation ** 2 for order in (best, (0, 1, 2)))
    if not lines[best].agrees or missed > 0.3 or missed_as_read < max(3 * missed, 0.2):
        return None
    shears = tuple(SHEAR_ORDERS["voigt"][index] for index in best)
    flags = [name for name, order in SHEAR_ORDERS.items() if order == shears]
    flag = f"For six numbers, pass --stress_order {flags[0]}. Or write" if flags else "Write"
    return (
        f"What is read as yz xz xy seems to be {' '.join(shears)}. {flag} the whole 3 x 3 tensor."
    )
