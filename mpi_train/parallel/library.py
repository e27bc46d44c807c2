"""mpi4py's MPI, which is loaded when first used. A rank that works alone needs no MPI library."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["MPI"]


class _OnFirstUse:
    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("mpi4py.MPI"), name)


if TYPE_CHECKING:
    from mpi4py import MPI
else:
    MPI = _OnFirstUse()
