"""The user's structures and labels on their way in, and the loop's own extended XYZ files."""

import dataclasses
import hashlib
import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.stress import full_3x3_to_voigt_6_stress, voigt_6_to_full_3x3_stress

from mpi_train.config.learn import LearnConfig
from mpi_train.config.predict import PredictOptions
from mpi_train.data.distributed_read import GraphBuilder
from mpi_train.data.readers import Needs, ReadNotes, find_sources, read_frames
from mpi_train.data.readers.levels import SETTINGS_KEY, STATE_KEY
from mpi_train.data.readers.sources import main_files
from mpi_train.data.xyz_output import as_extended_xyz
from mpi_train.errors import InputError
from mpi_train.records import Floats, Frame
from mpi_train.simulation.structures import frame_of, read_starts
from mpi_train.workflows.learn.folder import LABELLED, LearnFolder, write_file

MOST_STRUCTURES = 1000
VACUUM = 6.0  # Å on either side, along an axis that is not periodic
FREE = "is_free"  # [atoms, 3]: the coordinates that dynamics may move
KEPT_COLUMNS = ("initial_magmoms", "initial_charges", "tags")  # which a labeller may need
WEIGHT_KEYS = ("config_energy_weight", "config_forces_weight", "config_stress_weight")


def read_structures(patterns: Sequence[str], options: PredictOptions) -> list[Atoms]:
    why = "each gets a run of dynamics. Give fewer. Labelled data belongs in --train_data_path."
    return list(map(_structure_of, read_starts(patterns, options, MOST_STRUCTURES, why)))


def require_stated_lengths(config: LearnConfig) -> None:
    """Refuses a structure that the labels' --length_unit would shrink before DFT is paid for."""

    def positions(source: Path, options: LearnConfig) -> Floats:
        frames = read_frames([source], options, ReadNotes(), require_keys=False, needs=Needs(()))
        return np.concatenate([[], *(np.append(own.positions, own.cell) for own in frames)])

    labels = (*config.train_data_path, *config.valid_data_path)
    labelled = {source.resolve() for source in find_sources(labels)}
    as_written = dataclasses.replace(config, length_unit="A")
    for source in find_sources(config.structure_path):
        if source.resolve() in labelled:
            continue
        if not np.array_equal(positions(source, config), positions(source, as_written)):
            raise InputError(
                f"{source} states no unit, and --length_unit {config.length_unit} would rescale "
                f"it. Write length_unit=A or length_unit={config.length_unit} in its frames, or "
                "give a POSCAR."
            )


def read_given_labels(
    patterns: Sequence[str], options: PredictOptions, needs: Needs, graphs: GraphBuilder
) -> Iterator[Atoms]:
    """Reads files that have passed the review, which has said all there is to say of them."""
    sources = find_sources(patterns)
    for frame in read_frames(sources, options, ReadNotes(), require_keys=False, needs=needs):
        if frame.has_labels and (not options.skip_bad_frames or len(graphs([frame])[0])):
            atoms = labelled_atoms(frame)
            atoms.info |= {"source_file": frame.origin.path, "source_frame": frame.origin.frame}
            yield atoms


def labels_in_use(folder: LearnFolder, numbers: Iterable[int]) -> list[Atoms]:
    """The labels of those rounds. A round's record decides, since it is written after them."""
    frames = []
    for number in numbers:
        if record := folder.labelling(number):
            left_out = {row["folder"] for row in record["labels"] if row["failure"]}
            stored = read_atoms(folder.round(number) / LABELLED)
            frames += [atoms for atoms in stored if atoms.info.get("label_folder") not in left_out]
    return frames


def digest_of(patterns: Sequence[str]) -> str:
    digest = hashlib.sha256()
    for source in find_sources(patterns):
        for path in main_files(source):
            with path.open("rb") as stream:
                while piece := stream.read(1 << 20):
                    digest.update(piece)
    return digest.hexdigest()


def labelled_atoms(frame: Frame) -> Atoms:
    """Atoms with all that training takes from the frame, in ASE's units and usual keys."""
    atoms = Atoms(frame.numbers, frame.positions, cell=frame.cell, pbc=frame.pbc)
    forces = frame.forces
    if forces is not None and frame.masked is not None:
        forces = np.where(frame.masked[:, None], 0.0, forces)
        atoms.arrays["selective_dynamics"] = ~frame.masked  # by which a reader masks them again
    stress = None if frame.stress is None else full_3x3_to_voigt_6_stress(frame.stress)
    atoms.calc = SinglePointCalculator(atoms, energy=frame.energy, forces=forces, stress=stress)
    if frame.config_type:
        atoms.info["config_type"] = frame.config_type
    if frame.weights != (1.0, 1.0, 1.0):
        atoms.info |= dict(zip(WEIGHT_KEYS, frame.weights, strict=True))
    atoms.info |= stated_keys(frame)
    return atoms


def stated_keys(frame: Frame) -> dict[str, Any]:
    """What its file said of the calculation, by which labels of other settings are refused."""
    stated: dict[str, Any] = {SETTINGS_KEY: frame.settings, STATE_KEY: frame.state}
    return {key: values for key, values in stated.items() if values}


def has_same_labels(one: Atoms, other: Atoms, tolerance: float = 1e-7) -> bool:
    """Whether labels and structures agree, by default up to the digits that our files have."""

    def numbers(atoms: Atoms) -> np.ndarray:
        results = [value for _, value in sorted(atoms.calc.results.items())]
        parts = [atoms.numbers, atoms.positions, atoms.cell.array, *results]
        return np.concatenate([np.ravel(part) for part in parts])

    ours, theirs = numbers(one), numbers(other)
    return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=0, atol=tolerance)


def label_of(atoms: Atoms) -> Frame:
    """The reverse of `labelled_atoms`, for comparing with predictions."""
    frame, results = frame_of(atoms, LABELLED), atoms.calc.results
    frame.energy, frame.forces = results.get("energy"), results.get("forces")
    if "stress" in results:
        frame.stress = voigt_6_to_full_3x3_stress(results["stress"])
    if "selective_dynamics" in atoms.arrays:
        frame.masked = ~atoms.arrays["selective_dynamics"]
    return frame


def for_the_labeller(atoms: Atoms) -> Atoms:
    """A copy without constraints, which would hide forces, and in a cell, as a POSCAR needs."""
    plain = Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc)
    plain.arrays |= {key: atoms.arrays[key] for key in KEPT_COLUMNS if key in atoms.arrays}
    plain.cell = plain.cell.complete()
    plain.wrap()
    heights = 1 / plain.cell.reciprocal().lengths()
    gaps = heights * (1 - np.ptp(plain.get_scaled_positions(wrap=False), axis=0))
    for axis in np.flatnonzero(~plain.pbc).tolist():
        plain.center(vacuum=VACUUM if gaps[axis] < 2 * VACUUM else None, axis=axis)
    return plain


def input_for_the_labeller(atoms: Atoms, kind: str) -> bytes:
    """A file in a format of ASE. It states no unit, which a result would inherit with its keys."""
    plain, text = atoms.copy(), io.StringIO()
    plain.info = {}
    options = {"direct": True} if kind == "vasp" else {}
    ase.io.write(text, plain, format=kind, parallel=False, **options)
    return text.getvalue().encode()


def write_atoms(path: Path, frames: Iterable[Atoms]) -> None:
    write_file(path, as_extended_xyz(list(frames)))


def read_atoms(path: Path) -> list[Atoms]:
    """Reads a file that `write_atoms` wrote."""
    try:
        text = io.StringIO(path.read_text("utf-8"))
        return list(ase.io.iread(text, ":", format="extxyz", parallel=False))
    except Exception as error:  # ASE fails in many ways on an edited file
        raise InputError(f"Cannot read {path}: {error}. The run needs it, so restore it.") from None


def assign_sides(new: Iterable[Atoms], earlier: Iterable[Atoms], valid_fraction: float) -> None:
    """Sets each new frame's `split`, for good. The first of each composition is trained on."""
    counts, trained = Counter[str](), set[str]()
    for atoms in (*earlier, *new):
        formula = atoms.get_chemical_formula(empirical=True)
        is_due = counts["valid"] < valid_fraction * counts.total() - 1e-9
        is_spare = formula in trained and len(atoms) > 1 and "forces" in atoms.calc.results
        side = atoms.info.setdefault("split", "valid" if is_due and is_spare else "train")
        counts[side] += 1
        trained |= {formula} if side == "train" else set()


def _structure_of(frame: Frame) -> Atoms:
    """With each element's atoms together, so that one POTCAR fits all frames."""
    atoms = Atoms(frame.numbers, frame.positions, cell=frame.cell, pbc=frame.pbc)
    columns = frame.arrays or {}
    atoms.arrays |= {key: columns[key] for key in KEPT_COLUMNS if key in columns}
    free = columns.get("move_mask", columns.get("selective_dynamics", np.ones(len(atoms))))
    atoms.arrays[FREE] = np.ones((len(atoms), 3), bool) & free.astype(bool).reshape(len(atoms), -1)
    if not atoms.arrays[FREE].any() or (len(atoms) == 1 and not atoms.pbc.all()):
        raise InputError(f"{frame.origin}: no atom can move, so dynamics would find nothing new.")
    if len(atoms) == 1:
        raise InputError(f"{frame.origin}: a cell of one atom has no forces. Give a supercell.")
    elements = list(dict.fromkeys(frame.numbers.tolist()))
    atoms = atoms[np.argsort([elements.index(number) for number in frame.numbers], kind="stable")]
    atoms.info["name"] = f"{frame.origin.path}, frame {frame.origin.frame}"
    return atoms
