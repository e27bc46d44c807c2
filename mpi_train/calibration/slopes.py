"""Spotting labels with a wrong sign or unit, by their slope against a pretrained model."""

import numpy as np

from mpi_train.calibration.references import fit_per_element
from mpi_train.data.dataset import Subset
from mpi_train.evaluation.evaluator import Predicted
from mpi_train.records import LABELS, Floats

LEAST_CORRELATION = 0.7  # below it the model does not know this data, and the slope means nothing
FEWEST_VALUES = 8
FEWEST_FRAMES = 5  # files with fewer are judged together
POOLED = -1
PLAUSIBLE_SLOPES = (0.6, 1.7)
# A model that is too soft or too stiff for the data gives such slopes too, but with more scatter.
SLOPES_OF_A_POOR_MODEL, CLOSE_CORRELATION = (0.25, 4.0), 0.98
# A unit's size, as the slope that labels in that unit would show.
ENERGY_UNITS = {"Hartree": 1 / 27.211, "Rydberg": 1 / 13.606, "kcal/mol": 23.06, "kJ/mol": 96.49}
UNITS = {
    "energy": ENERGY_UNITS | {"meV": 1e3},
    "forces": {f"{name} per Å": slope for name, slope in ENERGY_UNITS.items()}
    | {"Hartree/Bohr": 1 / 51.42, "Rydberg/Bohr": 1 / 25.71, "eV/Bohr": 0.529, "meV/Å": 1e3},
    "stress": {"GPa": 160.2, "kbar": 1602.0, "MPa": 1.602e5, "bar": 1.602e6},
}
ADVICE = {
    "energy": "Energies must be in eV.",
    "forces": "Forces must be in eV/Å, and are minus the gradient.",
    "stress": "Stress is positive when stretched, and a virial when compressed. "
    "See --stress_unit, --stress_key and --virial_key.",
}


def suspicious_labels(sample: Subset, predicted: Predicted) -> list[str]:
    """A warning for each file and label. Files are judged apart, since one alone may be wrong."""
    data, rows = sample
    files, owners = data.place[rows, 0], data.owners(rows)
    files = np.where(np.bincount(files)[files] < FEWEST_FRAMES, POOLED, files)
    forces = data.forces[data.atoms_of(rows)]
    warnings = []
    for file in np.unique(files):
        for kind, label in enumerate(LABELS):
            is_used = (files == file) & data.has_label[rows, kind] & ~data.isolated_atom[rows]
            used = Subset(data, rows[is_used])
            if label == "energy":
                totals = (data.energy[used.rows], predicted.energy[is_used])
                given, modelled = (_beyond_composition(used, energy) for energy in totals)
            elif label == "forces":
                given, modelled = forces[is_used[owners]], predicted.forces[is_used[owners]]
            else:
                given, modelled = map(
                    _beyond_offset, (data.stress[used.rows], predicted.stress[is_used])
                )
            finding = _judge(label, given.ravel(), modelled.ravel())
            if finding:
                first = data.origin(used.rows[0]).path
                place = f"The small files, such as {first}" if file == POOLED else first
                warnings.append(f"{place}: {finding} {ADVICE[label]}")
    return warnings


def _beyond_composition(subset: Subset, energy: Floats) -> Floats:
    """eV/atom. Nothing where the frames are too few to say more than their compositions do."""
    if len(subset.rows) < len(subset.elements()) + FEWEST_VALUES:
        return np.zeros(0)
    fitted = fit_per_element(subset, energy, np.zeros(subset.elements().max() + 1))
    rest = energy - subset.dataset.sum_by_element(subset.rows, fitted)
    return rest / subset.dataset.atom_count[subset.rows]


def _beyond_offset(stress: Floats) -> Floats:
    """Functionals and basis sets differ by a constant pressure, which says nothing of the sign."""
    return stress - stress.mean(axis=0) if len(stress) >= FEWEST_FRAMES else stress[:0]


def _judge(label: str, given: Floats, modelled: Floats) -> str | None:
    # Near zero, as in relaxed structures, a slope compares noise with the model's own error.
    if len(given) < FEWEST_VALUES or np.abs(modelled).max() < 1e-3 or not given.any():
        return None
    product = given @ modelled
    correlation = product / (np.linalg.norm(given) * np.linalg.norm(modelled))
    slope = product / (modelled @ modelled)
    low, high = PLAUSIBLE_SLOPES
    if not abs(correlation) >= LEAST_CORRELATION or low < slope < high:
        return None
    if SLOPES_OF_A_POOR_MODEL[0] < slope < SLOPES_OF_A_POOR_MODEL[1] and (
        label == "energy" or correlation < CLOSE_CORRELATION  # no unit of energy is that near eV
    ):
        return None
    causes = ["the wrong sign"] if slope < 0 else []
    if not low < abs(slope) < high:
        misfit = {unit: abs(np.log(abs(slope) / size)) for unit, size in UNITS[label].items()}
        unit = min(misfit, key=misfit.__getitem__)
        causes.append(f"the unit {unit}" if misfit[unit] < 0.35 else "a wrong unit")
    return (
        f"the {label} labels are {slope:.3g} times the starting model's predictions, "
        f"which suggests {' and '.join(causes)}."
    )
