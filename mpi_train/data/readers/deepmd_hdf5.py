"""DeePMD-kit's systems in one HDF5 file, whose groups are laid out like the folders."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpi_train.data import limits
from mpi_train.data.readers.deepmd import Row, System, array_sizes, frames_of, require_arrays
from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.notes import Fault, missing_extra, quoted
from mpi_train.data.readers.values import BAD_SHAPE, check_atom_count, floats_of
from mpi_train.records import Frame

_NUMBERS_AT_ONCE = 1_000_000


def read_deepmd_hdf5(path: Path, labeller: Labeller) -> Iterator[Frame]:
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
        yield from frames_of(_rows(group[name], system, place), system, place, ".npy", labeller)


def _rows(group: Any, system: System, place: str) -> Iterator[Row]:
    sizes = array_sizes(system)
    arrays = {name: group[f"{name}.npy"] for name in sizes if f"{name}.npy" in group}
    require_arrays(arrays, system, f"{place}/{{}}.npy")
    frames = len(arrays["coord"])
    for name, array in arrays.items():
        if len(array) != frames or array.size != frames * (sizes[name] or array.size // frames):
            problem = f"{array.name} has the shape {array.shape}, which does not fit the others."
            raise Fault(BAD_SHAPE, f"{problem} Export the system again.")
    step = max(1, _NUMBERS_AT_ONCE // sizes["coord"])
    for start in range(0, frames, step):
        blocks = {name: array[start : start + step] for name, array in arrays.items()}
        for index in range(len(blocks["coord"])):
            yield {name: block[index].ravel() for name, block in blocks.items()}
