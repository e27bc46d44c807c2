"""Giving ML-IAP forces for pairs that it has not listed itself.

ML-IAP's own list cannot be used. In LAMMPS 2025.07.22, `MLIAPData::grow_neigharrays` allots each
atom a row as long as all the pairs of its rank, which for 27,000 atoms is 126 GB. So ML-IAP gets a
cutoff within which there is no pair. Yet only its `update_pair_forces` can tally virials, and
that reads the pairs from the C++ object behind the Python one. It gets a copy of that object,
which names our pairs. LAMMPS's own is only read.
"""

import ctypes
import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpi_train.errors import InputError
from mpi_train.records import Floats, Integers

PROBED_WORDS = 1024  # the C++ object has about 64


class Layout(NamedTuple):
    """Where the C++ object keeps its pairs, which differs between releases."""

    npairs: int  # in ints
    pointers: list[int]  # in words: to the centres, the neighbours and the vectors' rows


def add_pair_forces(
    data: Any, centre: Integers, neighbour: Integers, vector: Floats, gradient: Floats
) -> None:
    """`centre` and `neighbour` are [pairs], LAMMPS's rows. The others are [pairs, 3], Å, eV/Å."""
    wrapper: type = type(data)
    layout = _layout_of(wrapper)
    vector = np.ascontiguousarray(vector, np.float64)
    rows = _addresses_of_rows(vector)
    arrays = (centre.astype(np.intc), neighbour.astype(np.intc), rows)
    words = _copy_of(_pointer_in(data))
    words.view(np.intc)[layout.npairs] = len(vector)
    words[layout.pointers] = [array.ctypes.data for array in arrays]
    _wrapped(wrapper, words).update_pair_forces(gradient)


@functools.cache
def _layout_of(wrapper: type) -> Layout:
    """The wrapper's properties give it away, on objects in which each field holds its own place."""
    if wrapper.__basicsize__ != object.__basicsize__ + ctypes.sizeof(ctypes.c_void_p):
        raise InputError("This LAMMPS has an ML-IAP of an unknown make. Pass --coupling fix.")
    places = np.arange(2 * PROBED_WORDS, dtype=np.intc)
    count = _wrapped(wrapper, places).npairs
    words = np.empty(PROBED_WORDS, np.uintp)
    words[:] = _addresses_of_rows(words)
    words.view(np.intc)[count] = 1
    probe = _wrapped(wrapper, words)
    found = (array.ctypes.data for array in (probe.pair_i, probe.pair_j, probe.rij))
    return Layout(count, [(address - words.ctypes.data) // words.itemsize for address in found])


def _pointer_in(data: Any) -> ctypes.c_void_p:
    """To the C++ object. It is the wrapper's only field."""
    return ctypes.c_void_p.from_address(id(data) + object.__basicsize__)


def _wrapped(wrapper: type, content: NDArray[Any]) -> Any:
    """Valid while `content` lives."""
    data = wrapper()
    _pointer_in(data).value = content.ctypes.data
    return data


def _copy_of(pointer: ctypes.c_void_p) -> NDArray[np.uintp]:
    size = ctypes.CDLL(None).malloc_usable_size(pointer)
    return np.frombuffer(ctypes.string_at(pointer, size), np.uintp).copy()


def _addresses_of_rows(array: NDArray[Any]) -> NDArray[np.uintp]:
    start = array.ctypes.data
    return np.arange(start, start + array.nbytes, array.strides[0], dtype=np.uintp)
