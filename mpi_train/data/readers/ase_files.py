"""Whatever else ASE reads, and MatterSim's pickled lists of Atoms."""

import importlib.util
import warnings
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from mpi_train.data.readers.ase_corrections import OPEN_UNITS, PICKLE, Corrections
from mpi_train.data.readers.keys import SHADOWED
from mpi_train.data.readers.labels import OWN_CALCULATOR, Labeller
from mpi_train.data.readers.levels import moment_column
from mpi_train.data.readers.notes import Fault, missing_extra, quoted
from mpi_train.data.readers.sanity import mask_fixed_atoms
from mpi_train.data.readers.text import count_marks
from mpi_train.data.readers.units import unit_key_subject
from mpi_train.data.readers.values import check_atom_count, elements_of, floats_of
from mpi_train.records import Frame, Origin

_PER_ATOM_RESULTS = ("forces", "energies", "stresses", "charges", "magmoms")


def ase_format(path: Path) -> str | None:
    from ase.io.formats import filetype, ioformats

    try:
        # ASE takes a relative name that starts with "postgres" or "mysql" for a server's address.
        name = filetype(str(path.absolute()))
    except Exception:  # its guesses fail in many ways on a file of another kind
        return None
    # Any program's output ends like this. These two codes are known by their first lines.
    if name in ("espresso-out", "gaussian-out") and path.suffix in (".out", ".log"):
        return name if any(count_marks(path, (b"Program PWSCF", b" orientation:"))) else None
    return name if name in ioformats and ioformats[name].can_read else None


def read_with_ase(path: Path, kind: str, labeller: Labeller) -> Iterator[Frame]:
    if kind == "aselmdb" and not importlib.util.find_spec("ase_db_backends"):
        raise missing_extra("An .aselmdb file", "ase-db-backends", "aselmdb")
    corrections = Corrections(path, kind, labeller)
    images = _rows(path, kind) if kind in ("db", "json", "aselmdb") else corrections.images(path)
    for index in count():
        origin = Origin(str(path), index)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)  # of ASE's plans, not of the data
                atoms = next(images, None)
        except Exception as error:  # ASE's readers have no error type of their own
            message = (
                f"the file cannot be read as {kind} ({type(error).__name__}: {quoted(error)})."
                " Check that it is whole, or convert it to extended XYZ."
            )
            fault = error if isinstance(error, Fault) else Fault("unreadable from here", message)
            labeller.report.reject(origin, fault)
            return
        if atoms is None:
            if not index:
                problem = f"the file, read as {kind}, has no structures. Remove it from the data."
                labeller.report.reject(origin, Fault("empty file", problem))
            return
        with labeller.report.rejecting(origin):
            corrections.correct_atoms(atoms)
            frame = _frame(atoms, origin, labeller, kind)
            corrections.correct_labels(frame, atoms)
            yield frame


def _rows(path: Path, kind: str) -> Iterator[Any]:
    """Of a database. ase.io drops a row's own keys, where MACE's labels and weights are kept."""
    import ase.db

    name = str(path.absolute())
    extra = {"readonly": True} if kind == "aselmdb" else {}
    database = ase.db.connect(name, type=kind, serial=True, use_lock_file=False, **extra)
    try:
        units = _stated_units(database.metadata)
        for row in database.select():
            atoms = row.toatoms()
            if atoms.calc:
                atoms.calc.name = row.get("calculator", "")
            for key, value in (units | dict(row.data) | row.key_value_pairs).items():
                if "forc" in key.lower() and np.shape(value) == (len(atoms), 3):
                    atoms.arrays[key] = np.asarray(value)
                else:
                    atoms.info[key] = value
            yield atoms
    finally:
        if kind == "aselmdb":  # LMDB opens a file only once per process
            database.close()


def _stated_units(metadata: dict[str, Any]) -> dict[str, Any]:
    """A database's metadata as unit keys: plain ones, ASE's descriptions, and SchNetPack's."""
    units = {}
    for key, value in metadata.items():
        if isinstance(value, str) and unit_key_subject(key):
            units[key] = value
        elif isinstance(value, dict) and "unit" in key.lower():
            units |= {f"{name}_unit": unit for name, unit in value.items()}
        elif isinstance(value, dict) and key == "key_descriptions":
            units |= {f"{name}_unit": words[2] for name, words in value.items() if any(words[2:])}
    return units


def _frame(atoms: Any, origin: Origin, labeller: Labeller, kind: str) -> Frame:
    check_atom_count(len(atoms))
    positions, cell = floats_of(atoms.positions, "positions"), floats_of(atoms.cell, "the cell")
    frame = Frame(elements_of(atoms.numbers.tolist()), positions, cell, atoms.pbc.copy(), origin)
    computed_for = getattr(atoms.calc, "atoms", None)
    results = getattr(atoms.calc, "results", None) or {}
    if kind == PICKLE and computed_for is not None and atoms != computed_for:
        problem = "the calculator's results are those of another structure."
        if labeller.report.needs.labels:
            raise Fault("stale results", f"{problem} Give each its own SinglePointCalculator.")
        labeller.report.warn(origin, f"the labels are dropped: {problem}")
        results = {}

    info = {str(key): value for key, value in atoms.info.items() if value is not None}
    arrays = {k: v for k, v in atoms.arrays.items() if k not in ("numbers", "positions")}
    # The results are taken as they are, since get_forces() would zero those of fixed atoms.
    for key, value in results.items():
        group = arrays if key in _PER_ATOM_RESULTS else info
        if value is not None:
            if key in group:
                group[SHADOWED + key] = group.pop(key)
            group[key] = value
    if results and getattr(atoms.calc, "name", None) == OWN_CALCULATOR:
        info["predicted_by"] = OWN_CALCULATOR
        info.pop("predicted_energy", None)
    has_fixed_units = kind not in OPEN_UNITS
    choice = labeller.keys.choose(info, tuple(arrays))
    labeller.label(frame, choice, info, lambda key: floats_of(arrays[key], key), has_fixed_units)
    if (column := moment_column(arrays)) and np.asarray(arrays[column]).dtype.kind in "fi":
        labeller.levels.note_moments(frame, arrays[column])
    if (mask := _move_mask(atoms)) is not None:
        mask_fixed_atoms(frame, mask)
    if labeller.keep_extras:
        frame.info = labeller.other_keys(frame, choice, info)
        spent = labeller.spent_keys(frame, choice)
        frame.arrays = {
            key: np.asarray(value)
            for key, value in arrays.items()
            if key not in spent and ":" not in key and np.ndim(value) in (1, 2)
        }
        if mask is not None:
            frame.arrays["move_mask"] = mask
    return frame


def _move_mask(atoms: Any) -> Any:
    """Fixed atoms as extended XYZ marks them: [atoms], or [atoms, 3] if by direction."""
    from ase.constraints import FixAtoms, FixCartesian

    free = np.ones((len(atoms), 3), dtype=bool)
    for constraint in atoms.constraints:
        if isinstance(constraint, FixAtoms):
            free[constraint.index] = False
        elif isinstance(constraint, FixCartesian):
            free[constraint.index] &= ~np.asarray(constraint.mask, dtype=bool)
    if free.all():
        return None
    return free[:, 0].copy() if (free == free[:, :1]).all() else free
