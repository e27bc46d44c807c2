"""Whatever else ASE reads, and MatterSim's pickled lists of Atoms."""

import io
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mpi_train.data.readers.keys import SHADOWED
from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.notes import Fault, quoted
from mpi_train.data.readers.text import COMPRESSED_SUFFIXES, read_blocks
from mpi_train.data.readers.values import check_atom_count, elements_of, floats_of
from mpi_train.records import Frame, Origin

PICKLE = "pickle"
_PER_ATOM_RESULTS = ("forces", "energies", "stresses", "charges", "magmoms")


def ase_format(path: Path) -> str | None:
    from ase.io.formats import filetype, ioformats

    try:
        # ASE takes a relative name that starts with "postgres" or "mysql" for a server's address.
        name = filetype(str(path.absolute()))
    except Exception:  # its guesses fail in many ways on a file of another kind
        return None
    return name if name in ioformats and ioformats[name].can_read else None


def read_with_ase(path: Path, kind: str, labeller: Labeller) -> Iterator[Frame]:
    images = _unpickled(path) if kind == PICKLE else _images(path, kind)
    index = 0
    while True:
        origin = Origin(str(path), index)
        try:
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
        try:
            frame = _frame(atoms, origin, labeller, check_results=kind == PICKLE)
        except Fault as fault:
            labeller.report.reject(origin, fault)
        else:
            yield frame
        index += 1


def _images(path: Path, kind: str) -> Iterator[Any]:
    name = str(path.absolute())
    if kind not in ("db", "json", "aselmdb"):
        import ase.io

        yield from ase.io.iread(name, ":", kind, parallel=False, do_not_split_by_at_sign=True)
        return
    import ase.db

    # ase.io drops a row's own keys, which is where MACE's labels and weights are kept.
    extra = {"readonly": True} if kind == "aselmdb" else {}
    database = ase.db.connect(name, type=kind, serial=True, use_lock_file=False, **extra)
    for row in database.select():
        atoms = row.toatoms()
        for key, value in (dict(row.data) | row.key_value_pairs).items():
            if "forc" in key.lower() and np.shape(value) == (len(atoms), 3):
                atoms.arrays[key] = np.asarray(value)
            else:
                atoms.info[key] = value
        yield atoms


def _unpickled(path: Path) -> Iterator[Any]:
    from ase import Atoms

    compressed = path.suffix.lower() in COMPRESSED_SUFFIXES
    with io.BytesIO(b"".join(read_blocks(path))) if compressed else path.open("rb") as file:
        content = pickle.load(file)
    for item in content if isinstance(content, list | tuple) else [content]:
        if not isinstance(item, Atoms):
            problem = f"the pickle holds a {type(item).__name__}."
            raise Fault(None, f"{problem} Save a list of ase.Atoms instead.")
        yield item


def _frame(atoms: Any, origin: Origin, labeller: Labeller, check_results: bool) -> Frame:
    check_atom_count(len(atoms))
    positions, cell = floats_of(atoms.positions, "positions"), floats_of(atoms.cell, "the cell")
    frame = Frame(elements_of(atoms.numbers.tolist()), positions, cell, atoms.pbc.copy(), origin)
    computed_for = getattr(atoms.calc, "atoms", None)
    if check_results and computed_for is not None and computed_for != atoms:
        problem = "the calculator's results are those of another structure."
        raise Fault("stale results", f"{problem} Give each its own SinglePointCalculator.")

    info = {str(key): value for key, value in atoms.info.items() if value is not None}
    arrays = {k: v for k, v in atoms.arrays.items() if k not in ("numbers", "positions")}
    # The results are taken as they are, since get_forces() would zero those of fixed atoms.
    for key, value in (getattr(atoms.calc, "results", None) or {}).items():
        group = arrays if key in _PER_ATOM_RESULTS else info
        if value is not None:
            if key in group:
                group[SHADOWED + key] = group.pop(key)
            group[key] = value
    choice = labeller.keys.choose(info, tuple(arrays))
    labeller.label(frame, choice, info, [floats_of(arrays[k], k) for k in choice.keys["forces"]])
    if labeller.keep_extras:
        frame.info = labeller.other_keys(choice, info)
        frame.arrays = {
            key: np.asarray(value)
            for key, value in arrays.items()
            if key not in choice.spent and ":" not in key and np.ndim(value) in (1, 2)
        }
        if (mask := _move_mask(atoms)) is not None:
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
