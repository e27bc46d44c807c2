"""Finding the label that a labeller has left, and whether it can be the one that was asked for."""

import dataclasses
import glob
import json
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist

from mpi_train.config.accept import Doubts
from mpi_train.config.learn import LearnConfig
from mpi_train.config.reading import ReadOptions
from mpi_train.data.readers import Needs, ReadNotes, find_sources, read_frames
from mpi_train.data.readers.sources import XYZ_SUFFIXES
from mpi_train.errors import InputError
from mpi_train.records import Frame
from mpi_train.simulation.guards import close_pair
from mpi_train.startup.references.compositions import fractions_of, is_determined
from mpi_train.tables import Row

STRUCTURE = "structure.xyz"
USUAL_READING: Row = dataclasses.asdict(ReadOptions()) | {"type_map": [], "label_file": None}
SILENT_ON_CONVERGENCE = (*XYZ_SUFFIXES, ".traj", ".db", ".aselmdb")
SAME_PLACE = 2e-3  # Å, which allows for the digits that codes print
SAME_ENERGY, SAME_FORCE = 1e-3, 1e-2  # eV/atom and eV/Å, between two files of one calculation
# Of a frame's median force, the part that its median error is. Predicting zero would give 1.
SKILLED_PART, ABSURD_PART = 0.3, 0.9
TIMES_THE_USUAL = 20  # for a model without skill
LEAST_FORCE = 0.3  # eV/Å; the forces of a cold frame are no yardstick
COLLISION = 0.65  # of the sum of two covalent radii
REACH = 1.0  # Å, over which an error of the forces may add up to one of the energy
ABSURD_ENERGY_ERROR = 1.0  # eV/atom, beyond that of the others with its composition
LEAST_OFFSET, THERMAL_REACH = 0.15, 0.5  # eV/atom and Å: the same two, for frames in one cell
NEAR = 0.15  # the part by which densities differ, and that of the atoms by which compositions do


class NoLabel(Exception):
    """The message says why, in whole sentences."""


class Pending(NoLabel):
    """The label may be there, or on its way, so asking for it again could mean paying twice."""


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


def reading_of(config: LearnConfig) -> Row:
    """The flags by which results are read, as JSON values, where they are not the defaults."""
    values = json.loads(json.dumps({name: getattr(config, name) for name in USUAL_READING}))
    return {name: value for name, value in values.items() if value != USUAL_READING[name]}


def with_reading(config: LearnConfig, reading: Row) -> LearnConfig:
    return dataclasses.replace(config, **USUAL_READING | reading)


def read_label(
    folder: Path, asked: Atoms, config: LearnConfig, notes: ReadNotes | None = None
) -> Frame:
    """Raises NoLabel. One damaged or foreign file does not hide a good one beside it.

    `notes` gets the readers' corrections, and their warnings about the label's own file.
    """
    pattern = folder if config.label_file is None else folder / config.label_file
    if config.label_file and not pattern.exists():
        pattern = Path(glob.escape(str(folder)), config.label_file)
    try:
        sources = find_sources([str(pattern)])
    except InputError as error:
        raise _without_the_named_file(str(error), folder, asked, config) from None
    labels, failures, notes = list[Frame](), list[Exception](), notes or ReadNotes()
    objection, is_vouched_for = "", False  # of the DFT code's own output
    for source in sources:
        own, is_of_the_code = ReadNotes(), source.suffix not in SILENT_ON_CONVERGENCE
        try:
            found = _label_in(source, asked, config, own)
        except (NoLabel, InputError) as error:
            failures.append(error)
            if is_of_the_code and own.left_out and isinstance(error, NoLabel):
                objection = objection or str(error)
        else:
            labels += found
            notes.warnings += own.warnings if found else []
            is_vouched_for |= bool(found) and is_of_the_code
        notes.corrections |= own.corrections
    if not labels:
        kind = Pending if any(isinstance(own, Pending) for own in failures) else NoLabel
        nothing = "The command left no file with an energy and forces that can be read."
        raise kind(" ".join(map(str, failures[:3])) or nothing)
    # ASE's calculators return the numbers of an unconverged or biased run, which a script saves.
    if objection and not is_vouched_for:
        raise NoLabel(
            f"{objection} If {labels[0].origin.path} is from another calculation, name it "
            "with --label_file."
        )
    label = max(labels, key=lambda frame: frame.stress is not None)
    for other in labels:
        if not _agree(label, other):
            raise Pending(
                f"{label.origin.path} and {other.origin.path} hold different labels. Choose one "
                "with --label_file."
            )
    return label


def _without_the_named_file(
    message: str, folder: Path, asked: Atoms, config: LearnConfig
) -> NoLabel:
    """A slip in --label_file must not pass for a failed calculation."""
    if config.label_file:
        try:
            other = read_label(folder, asked, dataclasses.replace(config, label_file=None))
        except NoLabel as failure:
            return type(failure)(message)
        return Pending(f"{message} But {other.origin.path} has a label. Correct --label_file.")
    return NoLabel(message)


def _label_in(source: Path, asked: Atoms, config: LearnConfig, notes: ReadNotes) -> list[Frame]:
    """The first for that structure, since a relaxation moves on from it; or none without labels."""
    trained = ("energy", "forces", "stress")
    needs = Needs(trained[: 3 - (config.include_stresses is False)], config.accept)
    frames = read_frames([source], config, notes, require_keys=False, needs=needs)
    labelled = [frame for frame in frames if frame.has_labels]
    if not labelled:
        if notes.left_out:
            raise NoLabel(f"{next(iter(notes.left_out))}.")
        if notes.doubts:
            raise Pending(" ".join(next(iter(notes.doubts.values()))))
        return []
    differences = [difference(asked, frame) for frame in labelled]
    left_out = "".join(f" Left out: {reason}." for reason in list(notes.left_out)[:1])
    if all(differences):
        raise NoLabel(f"{source} is for the wrong structure: {differences[0]}.{left_out}")
    try:
        for name, (cause, mend) in notes.doubts.items():
            Doubts(config.accept).refuse(name, cause, mend)
    except InputError as error:
        raise Pending(str(error)) from None
    frame = labelled[differences.index("")]
    for label in trained[not config.include_energy : 2 + bool(config.include_stresses)]:
        if getattr(frame, label) is None:
            raise NoLabel(f"{source} has no {label}.{left_out}")
    return [frame]


def difference(asked: Atoms, found: Frame) -> str:
    """In words, or "" for the same structure in any order, orientation and origin."""
    if not np.array_equal(np.sort(asked.numbers), np.sort(found.numbers)):
        return f"it has {Atoms(found.numbers).symbols.formula:metal}"
    if (asked.pbc & ~found.pbc).any():
        return "it is not periodic"
    moved = "its atoms are in other places"
    if not (asked.pbc.any() or (found.pbc.any() and _has_the_cell(asked, found))):
        return "" if _has_the_distances(asked, found) else moved
    if not _has_the_cell(asked, found):
        return "it has another cell"
    return "" if _has_the_sites(asked, found) else moved


def _has_the_cell(asked: Atoms, found: Frame) -> bool:
    """By lengths and diagonals, which no rotation changes."""
    corners = [np.vstack([np.zeros(3), cell]) for cell in (asked.cell.array, found.cell)]
    ours, theirs = (cdist(own, own) for own in corners)
    return np.allclose(ours, theirs, rtol=0, atol=SAME_PLACE)


def _has_the_sites(asked: Atoms, found: Frame) -> bool:
    """Along the cell's own axes, with the element as a fourth coordinate."""
    box = np.append(asked.cell.lengths(), 1000.0)

    def sites(numbers: np.ndarray, fractions: np.ndarray) -> np.ndarray:
        return np.column_stack([fractions % 1 % 1 * box[:3], numbers]) % box

    ours, theirs = asked.get_scaled_positions(), found.positions @ np.linalg.inv(found.cell)
    tree = cKDTree(sites(found.numbers, theirs), boxsize=box)
    for partner in np.flatnonzero(found.numbers == asked.numbers[0]):
        gaps, _ = tree.query(sites(asked.numbers, ours + theirs[partner] - ours[0]))
        if gaps.max() < SAME_PLACE:
            return True
    return False


def _has_the_distances(asked: Atoms, found: Frame) -> bool:
    def distances(own: Atoms | Frame, first: int, second: int) -> np.ndarray:
        groups = own.positions[own.numbers == first], own.positions[own.numbers == second]
        return np.sort(cdist(*groups), axis=None)

    elements = np.unique(asked.numbers)
    return all(
        np.abs(distances(asked, one, other) - distances(found, one, other)).max() < SAME_PLACE
        for one in elements
        for other in elements
    )


def _agree(one: Frame, other: Frame) -> bool:
    sizes = [np.sort(np.linalg.norm(np.array(own.forces), axis=1)) for own in (one, other)]
    gap = abs((one.energy or 0) - (other.energy or 0)) / len(one.numbers)
    return gap < SAME_ENERGY and np.abs(sizes[0] - sizes[1]).max() < SAME_FORCE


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
