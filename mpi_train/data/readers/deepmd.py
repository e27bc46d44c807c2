"""DeePMD-kit's systems, mixed-type ones included: as npy or raw text, or in one HDF5 file."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpi_train.data import limits
from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.notes import Fault, missing_extra, quoted
from mpi_train.data.readers.stress import NO_VOLUME, NOT_A_NUMBER, is_filler
from mpi_train.data.readers.text import Lines
from mpi_train.data.readers.values import (
    BAD_SHAPE,
    check_atom_count,
    element_of_kind,
    floats_of,
    volume_of,
)
from mpi_train.errors import InputError
from mpi_train.records import Floats, Frame, Origin

Row = dict[str, NDArray[Any]]  # one frame's numbers, by the name of their file
_HIDDEN_INPUTS = ("fparam", "aparam", "spin")
_EXPORT_AGAIN = "Export the system again."
_NEEDS_NOPBC = "A system with no cell needs an empty file called nopbc."
_NUMBERS_AT_ONCE = 1_000_000


class System(NamedTuple):
    types: Floats  # [atoms]
    names: list[str]  # of the types
    is_periodic: bool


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
    paths += [] if folders else sorted(set(system.glob("*.raw")) - set(paths))
    return [path for path in paths if path.is_file()]


def read_deepmd(source: Path, labeller: Labeller) -> Iterator[Frame]:
    folder, sets = _system_and_sets(source)
    words = _words(folder / "type.raw")
    check_atom_count(len(words))
    names = _words(folder / "type_map.raw") if (folder / "type_map.raw").is_file() else []
    system = System(floats_of(words, "type.raw"), names, not (folder / "nopbc").exists())
    if not sets:
        yield from _frames_of(_raw_rows(folder, system), system, str(folder), ".raw", labeller)
    for each in sets:
        yield from _frames_of(_npy_rows(each, system), system, str(each), ".npy", labeller)


def _array_sizes(system: System, exists: Callable[[str], bool], place: str) -> dict[str, int]:
    """Numbers per frame of each array that exists, or 0 for any count. `place` has {} for names."""
    atoms = len(system.types)
    sizes = {"coord": 3 * atoms, "energy": 1, "force": 3 * atoms, "virial": 9, "numb_copy": 1}
    sizes |= {"real_atom_types": atoms} | dict.fromkeys(("atom_pref", *_HIDDEN_INPUTS), 0)
    sizes |= {"box": 9} if system.is_periodic else {}
    for name in ("coord", "box"):
        if name in sizes and not exists(name):
            advice = _NEEDS_NOPBC if name == "box" else _EXPORT_AGAIN
            raise InputError(f"{place.replace('{}', name)}: no such file. {advice}")
    return {name: size for name, size in sizes.items() if exists(name)}


def _frames_of(
    rows: Iterable[Row], system: System, place: str, suffix: str, labeller: Labeller
) -> Iterator[Frame]:
    keys = {"energy": f"energy{suffix}", "forces": f"force{suffix}", "virial": f"virial{suffix}"}
    for index, row in enumerate(rows):
        origin = Origin(place, index)
        with labeller.report.rejecting(origin):
            frame = _frame(row, system, origin, suffix, labeller)
            (copies,) = floats_of(row.get("numb_copy", [1]), f"numb_copy{suffix}").clip(0)
            if copies != 1:
                frame.remarks += ("numb_copy is a weight",)
            labeller.label_fixed(frame, keys, float(copies))
            for name in _HIDDEN_INPUTS:
                if name in row:
                    labeller.levels.note_parameter(frame, f"{name}{suffix}", row[name])
            yield frame


def _words(path: Path) -> list[str]:
    words: list[str] = []
    with Lines(path) as lines:
        for text, _ in lines:
            words += text.split()
            if len(words) > limits.MAX_ATOMS:
                break
    return words


def _raw_rows(folder: Path, system: System) -> Iterator[Row]:
    sizes = _array_sizes(system, lambda n: (folder / f"{n}.raw").is_file(), f"{folder}/{{}}.raw")
    paths = {name: folder / f"{name}.raw" for name in sizes}
    with ExitStack() as stack:
        files = [stack.enter_context(Lines(path)) for path in paths.values()]
        for index, lines in enumerate(zip_longest(*files, fillvalue=("", 0))):
            row = {}
            for (name, path), (text, _) in zip(paths.items(), lines, strict=True):
                row[name] = np.array(text.split(), dtype=object)
                if not text or len(row[name]) != (sizes[name] or len(row[name])):
                    raise InputError(
                        f"{Origin(str(path), index)}: {len(row[name])} number(s) do not fit the"
                        f" other files and the {len(system.types)} atoms. {_EXPORT_AGAIN}"
                    )
            yield row


def _npy_rows(folder: Path, system: System) -> Iterator[Row]:
    sizes = _array_sizes(system, lambda n: (folder / f"{n}.npy").exists(), f"{folder}/{{}}.npy")
    arrays: Row = {}  # memory-mapped, each [frames, numbers a frame]
    for name in sizes:
        path = folder / f"{name}.npy"
        try:
            array = np.lib.format.open_memmap(path, mode="r")
        except Exception as error:  # a damaged header fails in Python's own tokenizer or parser
            problem = f"cut off, or not an array of numbers ({quoted(error)})"
            raise InputError(f"{path}: {problem}. {_EXPORT_AGAIN}") from None
        frames = len(arrays["coord"]) if arrays else array.size // sizes[name]
        size = sizes[name] or array.size // max(frames, 1)
        if array.dtype.kind not in "fiub" or array.size != frames * size:
            raise InputError(
                f"{path}: {array.dtype} of shape {array.shape} is not {frames} frame(s) of {size}"
                f" number(s), for the {len(system.types)} atoms of type.raw. {_EXPORT_AGAIN}"
            )
        arrays[name] = np.asarray(array).reshape(frames, size)
    for index in range(len(arrays["coord"])):
        yield {name: array[index] for name, array in arrays.items()}


def _elements(types: Floats, names: list[str], labeller: Labeller) -> NDArray[Any]:
    kinds, kind_of_atom = np.unique(types, return_inverse=True)
    check_atom_count(len(kind_of_atom))
    if not names or names[0] == "Type_0":  # dpdata's word for an unknown element
        alternative = ", or in a file: the system has no type_map.raw with symbols"
        return labeller.elements_of_types(types.astype(np.int64), 0, alternative)
    for kind in kinds.tolist():
        if not (kind.is_integer() and 0 <= kind < len(names)):
            problem = f"the type {kind:g} is not among the {len(names)} of type_map.raw."
            raise Fault("unknown element", f"{problem} Add its symbol there.")
    return np.array([element_of_kind(names[int(k)], "type_map.raw") for k in kinds])[kind_of_atom]


def _frame(row: Row, system: System, origin: Origin, suffix: str, labeller: Labeller) -> Frame:
    types = floats_of(row.get("real_atom_types", system.types), f"real_atom_types{suffix}")
    real, report = types != -1, labeller.report  # mixed-type systems are padded with -1
    numbers = _elements(types[real], system.names, labeller)
    positions = floats_of(row["coord"].reshape(-1, 3)[real], f"coord{suffix}")
    cell = floats_of(row.get("box", np.zeros(9)), f"box{suffix}").reshape(3, 3)
    frame = Frame(numbers, positions, cell, np.full(3, "box" in row), origin)
    if "energy" in row:
        with report.reading(frame, "energy"):
            frame.energy = float(floats_of(row["energy"], f"energy{suffix}")[0])
    if "force" in row:
        with report.reading(frame, "forces"):
            frame.forces = floats_of(row["force"].reshape(-1, 3)[real], f"force{suffix}")
            if "atom_pref" in row:
                if len(row["atom_pref"]) not in (len(types), 3 * len(types)):
                    raise Fault(None, f"atom_pref{suffix} does not fit the atoms. {_EXPORT_AGAIN}")
                factors = floats_of(row["atom_pref"], f"atom_pref{suffix}").reshape(len(types), -1)
                masked = ~factors[real].all(axis=1)
                frame.masked = masked if masked.any() else None
    if "virial" in row:
        volume = volume_of(cell)
        if not volume or is_filler(row["virial"]):
            report.drop(frame, "stress", NOT_A_NUMBER if volume else NO_VOLUME)
        else:
            with report.reading(frame, "stress"):
                virial = floats_of(row["virial"], f"virial{suffix}").reshape(3, 3)
                frame.stress = -(virial + virial.T) / (2 * volume)
    return frame


def read_deepmd_hdf5(path: Path, labeller: Labeller) -> Iterator[Frame]:
    """Its groups are laid out like the folders."""
    try:
        import h5py
    except ImportError:
        raise missing_extra("An HDF5 file", "h5py", "hdf5") from None
    largest = max(limits.FREE_EXPANSION, limits.MAX_EXPANSION * path.stat().st_size)
    systems = []

    def visit(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.nbytes > largest:
            problem = f"{name} expands more than the limit of {limits.MAX_EXPANSION} times."
            raise Fault(None, f"{problem} If it really is data, write it without compression.")
        if name.rpartition("/")[2] == "type.raw":
            systems.append(item.parent)

    try:
        with h5py.File(path, "r", locking=False) as file:
            file.visititems(visit)
            if not systems:
                problem = "the HDF5 file is not DeePMD's, as it has no type.raw."
                raise Fault(None, f"{problem} Load it with h5py, and write it as extended XYZ.")
            for group in systems:
                yield from _read_system(group, path, labeller)
    except (OSError, KeyError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        problem = f"the HDF5 file is cut off or damaged ({quoted(error)})."
        raise Fault("unreadable from here", f"{problem} Copy it again.") from None


def _read_system(group: Any, path: Path, labeller: Labeller) -> Iterator[Frame]:
    check_atom_count(group["type.raw"].size)
    names = [name.decode() for name in group.get("type_map.raw", ())]
    is_open = "nopbc" in group and bool(group["nopbc"][()])
    system = System(floats_of(group["type.raw"][()], "type.raw").ravel(), names, not is_open)
    for name in sorted(name for name in group if name.startswith("set.")):
        place = f"{path}#{group[name].name}"
        yield from _frames_of(_rows(group[name], system, place), system, place, ".npy", labeller)


def _rows(group: Any, system: System, place: str) -> Iterator[Row]:
    sizes = _array_sizes(system, lambda name: f"{name}.npy" in group, f"{place}/{{}}.npy")
    arrays = {name: group[f"{name}.npy"] for name in sizes}
    frames = len(arrays["coord"])
    for name, array in arrays.items():
        if len(array) != frames or array.size != frames * (sizes[name] or array.size // frames):
            problem = f"{array.name} has the shape {array.shape}, which does not fit the others."
            raise Fault(BAD_SHAPE, f"{problem} {_EXPORT_AGAIN}")
    step = max(1, _NUMBERS_AT_ONCE // sizes["coord"])
    for start in range(0, frames, step):
        blocks = {name: array[start : start + step] for name, array in arrays.items()}
        for index in range(len(blocks["coord"])):
            yield {name: block[index].ravel() for name, block in blocks.items()}
