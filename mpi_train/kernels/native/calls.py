"""Handing tensors and memory to the compiled kernels. The structures mirror those of `pass.h`."""

import contextlib
import ctypes
import enum
import mmap
from typing import Any

import torch
from torch import Tensor

from mpi_train.tensors import Graphs

RADIAL, CHANNELS = 4, 16  # the kernels' basis sizes; smaller models are padded with zeros
EDGES_PER_THREAD = 64  # with fewer, a thread costs more than it saves
CACHE_LINE = 16  # floats
HEADROOM = 1.25  # pages that are never touched cost nothing


class Rounding(enum.IntEnum):
    """Of the operands of the edge MLPs' products, after the forward sweep. Sums are in fp32."""

    FP32 = 0
    ROUNDED_BF16 = 1
    ROUNDED_FP16 = 2
    PAIRED_BF16 = 3  # by the processor's bf16 instruction


class Matrix(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("stride", ctypes.c_int64))


def matrix(tensor: Tensor | None) -> Matrix:
    if tensor is None:
        return Matrix(None, 0)
    if tensor.dtype != torch.float32 or (tensor.numel() and tensor.stride(1) != 1):
        raise TypeError(f"The kernels need float32 rows, not {tensor.dtype}, {tensor.stride()}.")
    return Matrix(tensor.data_ptr(), tensor.stride(0))


class Record(ctypes.Structure):
    """A structure whose Matrix fields are set from tensors, which it then keeps alive."""

    def hold(self, **tensors: Tensor | None) -> None:
        for name, tensor in tensors.items():
            getattr(self, name)  # ctypes would accept a misspelt field
            setattr(self, name, matrix(tensor))
        self.__dict__.setdefault("tensors", {}).update(tensors)


def fields(names: str, kind: Any = Matrix) -> tuple[tuple[str, Any], ...]:
    return tuple((name, kind) for name in names.split())


class PassRecord(ctypes.Structure):
    _fields_ = (
        *fields("atoms edges near_edges units parts rounding", ctypes.c_int64),
        *fields("centre neighbour near near_centre scratch", ctypes.c_void_p),
    )


class Workspace:
    """Memory for the per-edge arrays, kept from pass to pass so that it is faulted in once.

    The n-th request of a pass gets the n-th buffer, which grows when it has to.
    """

    def __init__(self) -> None:
        self.buffers: list[Tensor] = []
        self.taken = 0

    def restart(self) -> None:
        self.taken = 0

    def take(self, size: int) -> Tensor:
        """`size` floats with arbitrary content, starting on a cache line."""
        # Arrays that are read side by side would share cache sets if all began on a page.
        offset = CACHE_LINE * (7 * self.taken % 64)
        if self.taken == len(self.buffers):
            self.buffers.append(torch.empty(0, dtype=torch.float32))
        if len(self.buffers[self.taken]) < offset + size:
            self.buffers[self.taken] = _mapped(int(HEADROOM * (offset + size)) + 1)
        self.taken += 1
        return self.buffers[self.taken - 1][offset : offset + size]

    def take_rows(self, rows: int, width: int) -> Tensor:
        """[rows, width], with the stride of `padded` in `pass.h`."""
        stride = width + CACHE_LINE
        return self.take(rows * stride).as_strided((rows, width), (stride, 1))


def _mapped(size: int) -> Tensor:
    """Not from the heap, where an outgrown buffer would leave a hole."""
    try:
        pages = mmap.mmap(-1, 4 * size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"out of memory for a buffer of {4 * size} bytes") from error
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages on request
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.float32)


class Pass:
    """What the native steps of one tape share."""

    def __init__(
        self,
        library: ctypes.CDLL,
        workspace: Workspace,
        graphs: Graphs,
        units: int,
        rounding: Rounding,
        train: bool,
    ) -> None:
        self.library, self.workspace, self.units, self.train = library, workspace, units, train
        self.atoms, self.edges = len(graphs.numbers), len(graphs.centre)
        self.near_edges = len(graphs.near)
        parts = max(1, min(torch.get_num_threads(), self.edges // EDGES_PER_THREAD))
        library.scratch_size.restype = ctypes.c_int64
        scratch = workspace.take(library.scratch_size(ctypes.c_int64(units), ctypes.c_int64(parts)))
        self.deferred = workspace.take_rows(self.edges if parts > 1 else 0, 2 * units)
        indices = (graphs.centre, graphs.neighbour, graphs.near, graphs.near_centre)
        self.arrays = [*(index.long().contiguous() for index in indices), scratch]
        sizes = (self.atoms, self.edges, self.near_edges, units, parts, rounding)
        self.record = PassRecord(*sizes, *(array.data_ptr() for array in self.arrays))

    def run(self, kernel: str, *arguments: Record | Tensor | None) -> None:
        converted = [
            ctypes.byref(argument) if isinstance(argument, Record) else matrix(argument)
            for argument in arguments
        ]
        getattr(self.library, kernel)(ctypes.byref(self.record), *converted)

    def edge_rows(self, branches: int = 1) -> Tensor:
        """[edges, branches x units], uninitialised, valid until the pass ends."""
        return self.workspace.take_rows(self.edges, branches * self.units)
