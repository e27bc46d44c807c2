"""DeePMD-kit's npy systems, mixed-type ones included."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpi_train.data import limits
from mpi_train.data.readers.labels import Labeller, volume_of
from mpi_train.data.readers.notes import Fault, quoted
from mpi_train.data.readers.text import Lines
from mpi_train.data.readers.values import check_atom_count, elements_of, floats_of
from mpi_train.errors import InputError
from mpi_train.records import Frame, Origin

_KEYS = {"energy": "energy.npy", "forces": "force.npy", "virial": "virial.npy"}
_UNUSED = ("atom_pref.npy", "numb_copy.npy", "fparam.npy", "aparam.npy", "spin.npy")
_EXPORT_AGAIN = "Export the system again."


def is_system(folder: Path) -> bool:
    return (folder / "type.raw").is_file()


def is_set(folder: Path) -> bool:
    return folder.name.startswith("set.") and folder.is_dir() and is_system(folder.parent)


def _system_and_sets(source: Path) -> tuple[Path, list[Path]]:
    """A source is a whole system or one of its sets, as when another is held out."""
    if is_set(source):
        return source.parent, [source]
    return source, sorted(filter(is_set, source.glob("set.*")))


def system_files(source: Path) -> list[Path]:
    system, folders = _system_and_sets(source)
    paths = [system / name for name in ("type.raw", "type_map.raw", "nopbc")]
    paths += [path for folder in folders for path in sorted(folder.glob("*.npy"))]
    return [path for path in paths if path.is_file()]


def read_deepmd(source: Path, labeller: Labeller) -> Iterator[Frame]:
    system, folders = _system_and_sets(source)
    if not folders:
        raise InputError(f"{system}: no set.* folder. Convert the system to deepmd/npy.")
    if not (system / "type_map.raw").is_file():
        raise InputError(
            f"{system}: no type_map.raw, so the elements are not known. Write their symbols into"
            " that file, in the order of the types."
        )
    names = _words(system / "type_map.raw")
    words = _words(system / "type.raw")
    check_atom_count(len(words))
    types = floats_of(words, "type.raw")
    periodic = not (system / "nopbc").exists()
    for folder in folders:
        for name in _UNUSED:
            if (folder / name).exists():
                labeller.report.warn(folder, f"{name} is not used in training.")
        arrays = _open_set(folder, len(types), periodic)
        for index in range(len(arrays["coord"])):
            origin = Origin(str(folder), index)
            try:
                row = {name: array[index] for name, array in arrays.items()}
                frame = _frame({"real_atom_types": types} | row, names, origin, labeller)
            except Fault as fault:
                labeller.report.reject(origin, fault)
                continue
            labeller.label_fixed(frame, _KEYS)
            yield frame


def _words(path: Path) -> list[str]:
    words: list[str] = []
    with closing(Lines(path)) as lines:
        for text, _ in lines:
            words += text.split()
            if len(words) > limits.MAX_ATOMS:
                break
    return words


def _open_set(folder: Path, atoms: int, periodic: bool) -> dict[str, NDArray[Any]]:
    """The set's arrays, memory-mapped, each [frames, numbers a frame]."""
    sizes = {"coord": 3 * atoms, "box": 9, "energy": 1, "force": 3 * atoms, "virial": 9}
    sizes["real_atom_types"] = atoms
    arrays: dict[str, NDArray[Any]] = {}
    for name, size in sizes.items():
        path = folder / f"{name}.npy"
        if name == "box" and not periodic:
            continue
        if not path.exists():
            if name in ("coord", "box"):
                advice = "A system with no cell needs an empty file called nopbc." * (name == "box")
                raise InputError(f"{path}: no such file. {advice or _EXPORT_AGAIN}")
            continue
        try:
            array = np.lib.format.open_memmap(path, mode="r")
        except Exception as error:  # a damaged header fails in Python's own tokenizer or parser
            problem = f"cut off, or not an array of numbers ({quoted(error)})"
            raise InputError(f"{path}: {problem}. {_EXPORT_AGAIN}") from None
        frames = len(arrays["coord"]) if arrays else array.size // size
        if array.dtype.kind not in "fiu" or array.size != frames * size:
            raise InputError(
                f"{path}: {array.dtype} of shape {array.shape} is not {frames} frame(s) of {size}"
                f" number(s), for the {atoms} atoms of type.raw. {_EXPORT_AGAIN}"
            )
        arrays[name] = np.asarray(array).reshape(frames, size)
    return arrays


def _frame(
    row: dict[str, NDArray[Any]], names: list[str], origin: Origin, labeller: Labeller
) -> Frame:
    types = floats_of(row["real_atom_types"], "real_atom_types.npy")
    real = types != -1  # mixed-type systems are padded with -1
    kinds, kind_of_atom = np.unique(types[real], return_inverse=True)
    check_atom_count(len(kind_of_atom))
    for kind in kinds.tolist():
        if not (kind.is_integer() and 0 <= kind < len(names)):
            problem = f"the type {kind:g} is not among the {len(names)} of type_map.raw."
            raise Fault("unknown element", f"{problem} Add its symbol there.")
    numbers = elements_of([names[int(kind)] for kind in kinds])[kind_of_atom]
    positions = floats_of(row["coord"].reshape(-1, 3)[real], "coord.npy")
    cell = floats_of(row.get("box", np.zeros(9)), "box.npy").reshape(3, 3)
    frame = Frame(numbers, positions, cell, np.full(3, "box" in row), origin)
    if "energy" in row:
        frame.energy = float(floats_of(row["energy"], "energy.npy")[0])
    if "force" in row:
        frame.forces = floats_of(row["force"].reshape(-1, 3)[real], "force.npy")
    if "virial" in row:
        virial, volume = floats_of(row["virial"], "virial.npy").reshape(3, 3), volume_of(cell)
        if labeller.has_volume_for_stress(frame, volume):
            frame.stress = -(virial + virial.T) / (2 * volume)
    return frame
