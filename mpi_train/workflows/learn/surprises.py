"""New labels against the model that asked for them: its errors, and which labels are nonsense."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import covalent_radii

from mpi_train.inference.prediction import Totals
from mpi_train.inference.prediction_file import error_sums
from mpi_train.records import Frame
from mpi_train.simulation.guards import close_pair
from mpi_train.startup.references.compositions import fractions_of, is_determined

# Of a frame's median force, the part that its median error is. Predicting zero would give 1.
SKILLED_PART, ABSURD_PART = 0.3, 0.9
TIMES_THE_USUAL = 20  # for a model without skill
LEAST_FORCE = 0.3  # eV/Å; the forces of a cold frame are no yardstick
COLLISION = 0.65  # of the sum of two covalent radii
REACH = 1.0  # Å, over which an error of the forces may add up to one of the energy
ABSURD_ENERGY_ERROR = 1.0  # eV/atom, beyond that of the others with its composition
LEAST_OFFSET, THERMAL_REACH = 0.15, 0.5  # eV/atom and Å: the same two, for frames in one cell
NEAR = 0.15  # the part by which densities differ, and that of the atoms by which compositions do
Judged = tuple[Frame, Atoms]  # a label, and the prediction of the model that asked for it


class Surprise(NamedTuple):
    """A label against the prediction of the model that asked for it."""

    formula: str  # reduced
    system: str  # its atoms and its cell
    density: float  # atoms/Å³; 0 unless it is periodic
    energy_error: float  # eV/atom; 0 without an energy
    force_rmse: float  # eV/Å, of the components
    median_error: float  # eV/Å, over the atoms
    median_force: float  # of the predicted ones
    has_collision: bool


def surprise_of(label: Frame, predicted: Atoms) -> Surprise:
    results = predicted.calc.results
    counted = slice(None) if label.masked is None else ~label.masked
    errors = (results["forces"] - label.forces)[counted]
    return Surprise(
        predicted.get_chemical_formula(empirical=True),
        f"{predicted.get_chemical_formula()} {label.cell.round(2) + 0.0}",
        len(predicted) / predicted.cell.volume if predicted.pbc.all() else 0.0,
        0.0 if label.energy is None else (label.energy - results["energy"]) / len(predicted),
        float(np.sqrt(np.square(errors).mean())),
        float(np.median(np.linalg.norm(errors, axis=1))),
        float(np.median(np.linalg.norm(results["forces"], axis=1))),
        close_pair(predicted, COLLISION) is not None,
    )


def absurdities(
    new: Sequence[Surprise], earlier: Sequence[Surprise], accept: Sequence[str]
) -> list[str]:
    """For each new label, why it is nonsense, or "". `earlier` are labels that were used.

    A frame that surprises the model is the most valuable kind. So forces are absurd only if most
    atoms are wrong, by a model that gets the other frames right, as after a wrong sign or unit.
    """
    everyone, reasons = [*new, *earlier], []
    parts = [own.median_error / max(own.median_force, LEAST_FORCE) for own in everyone]
    usual_part = float(np.quantile(parts, 0.5, method="lower")) if parts else 0.0
    offsets = [_offset(own, everyone) for own in new]
    if sum(map(bool, offsets)) > len(new) / 2:  # the labeller's, for which the round is refused
        offsets = [
            offset and _offset(own, new, fewest=1) for own, offset in zip(new, offsets, strict=True)
        ]
    for own, part, offset in zip(new, parts, offsets, strict=False):
        limit = ABSURD_PART if usual_part < SKILLED_PART else TIMES_THE_USUAL * usual_part
        if part > limit and not own.has_collision and "large_forces" not in accept:
            reasons.append(
                f"Most of its forces are {part:.0%} or more from the model's, against "
                f"{usual_part:.0%} in other labels. --accept large_forces uses such labels."
            )
        elif offset and "energy_outliers" not in accept:
            reasons.append(
                f"Its energy is {offset:.3g} eV/atom from what the other labels imply. "
                "--accept energy_outliers uses such labels."
            )
        else:
            reasons.append("")
    return reasons


def _offset(own: Surprise, others: Sequence[Surprise], fewest: int = 3) -> float:
    """eV/atom from the `others` of its composition, itself among them. 0 unless it is absurd."""
    alike = [other.energy_error for other in others if other.formula == own.formula]
    offset = float(abs(own.energy_error - np.median(alike))) if len(alike) >= fewest else 0.0
    return offset if offset > max(ABSURD_ENERGY_ERROR, own.force_rmse * REACH) else 0.0


def absurd_offset(new: Sequence[Surprise], earlier: Sequence[Surprise]) -> str:
    """In words, one that the new labels share and that no change of structure explains; or "".

    In one cell, dynamics leads from the earlier frames to the new. The model can then be wrong in
    the energy only by as much as its error in the forces adds up to on the way. It is nearly so
    for a composition next to the earlier ones.
    """
    rules = [
        ("formula", _of_its_formula, ABSURD_ENERGY_ERROR, REACH),
        ("system", _of_its_system, LEAST_OFFSET, THERMAL_REACH),
        ("formula", _next_to_its_composition, LEAST_OFFSET, REACH),
    ]
    for shared, comparable, least, reach in rules:
        for kind in dict.fromkeys(map(key := attrgetter(shared), new)):
            now = [own for own in new if key(own) == kind]
            if not (then := comparable(now[0], earlier)):
                continue
            errors = np.array([own.energy_error for own in then])
            gaps = np.array([own.energy_error for own in now]) - np.median(errors)
            limits = [max(least, reach * own.force_rmse, 2 * np.ptp(errors)) for own in now]
            if abs(np.sign(gaps) @ (np.abs(gaps) > limits)) > len(now) / 2:
                return (
                    f"The new {now[0].formula} energies lie {np.median(gaps):+.3g} eV/atom from "
                    "what the earlier labels imply, as with another DFT code."
                )
    return ""


def _of_its_formula(own: Surprise, earlier: Sequence[Surprise]) -> list[Surprise]:
    return [other for other in earlier if other.formula == own.formula]


def _of_its_system(own: Surprise, earlier: Sequence[Surprise]) -> list[Surprise]:
    return [other for other in earlier if other.system == own.system]


def _next_to_its_composition(own: Surprise, earlier: Sequence[Surprise]) -> list[Surprise]:
    """For a new composition: the crystals of its density, if theirs are near it and imply it."""
    dense = [other for other in earlier if abs(other.density - own.density) < NEAR * own.density]
    if not dense or _of_its_formula(own, earlier):
        return []
    fractions = fractions_of([each.formula for each in (own, *dense)], len(covalent_radii))
    is_near = np.abs(fractions[1:] - fractions[0]).sum(axis=1).min() / 2 < NEAR
    return dense if is_near and is_determined(fractions[:1], fractions[1:])[0] else []


def errors_before_training(new: Sequence[Judged], fitted: set[int]) -> dict[str, float]:
    """The model's errors. `fitted` are the elements whose references fit this labeller.

    A frame with others has an arbitrary offset, so only differences within its composition count.
    """
    frames, predicted = [frame for frame, _ in new], [atoms for _, atoms in new]
    unfitted = defaultdict[str, dict[int, float]](dict)  # errors in eV/atom, by formula and index
    for index, (frame, atoms) in enumerate(new):
        if frame.energy is not None and not fitted.issuperset(frame.numbers.tolist()):
            error = (frame.energy - atoms.calc.results["energy"]) / len(atoms)
            unfitted[atoms.get_chemical_formula(empirical=True)][index] = error
    for alike in unfitted.values():
        offset = np.mean(list(alike.values()))
        for index, error in alike.items():
            atoms = predicted[index]
            energy = atoms.calc.results["energy"] + (error - offset) * len(atoms)
            frames[index] = replace(frames[index], energy=energy if len(alike) > 1 else None)
    errors = Totals(len(new), [], *error_sums(frames, predicted)).errors()
    return {f"new_{key}": value for key, value in errors.items() if key != "loss"}
