"""Pickled lists of ase.Atoms, as MatterSim takes them, read without running what they name.

A pickle may call any function that it names. Here it gets only those in `_CONSTRUCTORS`.
"""

import io
import pickle
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.cell import Cell
from ase.constraints import FixAtoms, FixCartesian

from mpi_train.data.readers.notes import Fault, quoted
from mpi_train.data.readers.text import COMPRESSED_SUFFIXES, read_blocks


class _Attributes(dict[Any, Any]):
    """Takes the place of a calculator, or of another object of which only attributes are read."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__()


class _ItemType:
    """Takes the place of np.dtype, whose pickled flags could pass bytes off as objects."""

    def __init__(self, code: str, *flags: bool) -> None:
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(np.ndarray[Any, Any]):
    def __new__(cls, *placeholders: Any) -> "_Array":
        return super().__new__(cls, 0)

    def __setstate__(self, state: Any) -> None:
        version, shape, item_type, is_fortran, content = state
        if isinstance(content, list) and len(content) != np.prod(shape):
            raise pickle.UnpicklingError("an array's items do not fit its shape")
        super().__setstate__((version, shape, np.dtype(item_type), is_fortran, content))


def _array_of_buffer(content: bytes, item_type: _ItemType, shape: Any, order: Any) -> Any:
    return np.frombuffer(content, item_type.dtype).reshape(shape, order=order)


# By top-level package and name, since both libraries have moved these between their modules.
_CONSTRUCTORS: dict[tuple[str, str], Any] = {
    ("pymatgen", "MSONAtoms"): Atoms,
    ("numpy", "dtype"): _ItemType,
    ("numpy", "ndarray"): _Array,
    ("numpy", "_reconstruct"): _Array,
    ("numpy", "_frombuffer"): _array_of_buffer,
    ("numpy", "scalar"): lambda item_type, content: np.frombuffer(content, item_type.dtype)[0],
    ("collections", "OrderedDict"): OrderedDict,
    ("builtins", "getattr"): _Attributes,  # for the methods that a calculator keeps
    # Protocols 0 to 2 spell objects and bytes with these.
    ("copy_reg", "_reconstructor"): lambda kind, base, items: kind.__new__(kind),
    ("_codecs", "encode"): lambda text, encoding: text.encode("latin-1"),
}
_CONSTRUCTORS |= {("ase", kind.__name__): kind for kind in (Atoms, Cell, FixAtoms, FixCartesian)}
_CONSTRUCTORS |= {
    ("builtins", kind.__name__): kind
    for kind in (object, bytes, complex, dict, list, set, frozenset, slice)
}
_PACKAGES_OF_ATTRIBUTES = ("ase", "collections", "datetime", "pathlib")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0].replace("__builtin__", "builtins")
        if (package, name) in _CONSTRUCTORS:
            return _CONSTRUCTORS[package, name]
        if package in _PACKAGES_OF_ATTRIBUTES:
            return _Attributes
        raise Fault(
            None,
            f"the pickle names {quoted(f'{module}.{name}')}, which could run code, and is no part"
            " of ASE's or NumPy's data. If you trust the file, load it in Python, and write its"
            " structures with ase.io.write as extended XYZ.",
        )


def unpickled_lists(path: Path) -> Iterator[Iterator[Atoms]]:
    """One for each call of pickle.dump that wrote to the file."""
    is_compressed = path.suffix.lower() in COMPRESSED_SUFFIXES
    with io.BytesIO(b"".join(read_blocks(path))) if is_compressed else path.open("rb") as file:
        while file.read(1):
            file.seek(-1, io.SEEK_CUR)
            content = _Unpickler(file).load()
            yield map(_checked, content if isinstance(content, list | tuple) else [content])


def _checked(item: Any) -> Atoms:
    if not isinstance(item, Atoms):
        kind = "another object" if isinstance(item, _Attributes) else f"a {type(item).__name__}"
        raise Fault(None, f"the pickle holds {kind}. Save a list of ase.Atoms instead.")
    item.copy()  # raises if the attributes are damaged, or are those of a much older ASE
    item.info = {key: value for key, value in item.info.items() if type(value) is not _Attributes}
    return item
