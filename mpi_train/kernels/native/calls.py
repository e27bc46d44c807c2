"""Handing tensors to the compiled kernels. The structures mirror those of `pass.h`."""

import ctypes
import enum
from typing import Any

import torch
from torch import Tensor

from mpi_train.kernels.native.workspace import Workspace
from mpi_train.tensors import Graphs

RADIAL, CHANNELS = 4, 16  # the kernels' basis sizes; smaller models are padded with zeros
EDGES_PER_THREAD = 64  # with fewer, a thread costs more than it saves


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
