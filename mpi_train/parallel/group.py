"""Ranks that communicate, and that fail together instead of leaving each other waiting."""

from __future__ import annotations

import contextlib
import importlib
import io
import socket
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from mpi_train.errors import RunError
from mpi_train.files import load_torch_file, torch_bytes
from mpi_train.liveness import excused_wait
from mpi_train.records import Floats

T = TypeVar("T")
PIECE_BYTES = 1 << 26  # MPI counts are 32-bit, so nothing longer goes in one call


class _OnFirstUse:
    """Stands for mpi4py's MPI, since a rank that works alone needs no MPI library."""

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("mpi4py.MPI"), name)


if TYPE_CHECKING:
    from mpi4py import MPI
else:
    MPI = _OnFirstUse()


class RanksLost(Exception):
    """Raised only under a fault-tolerant MPI. Any other ends the job when a rank dies."""


class Group:
    """Ranks with a communicator. Every method is collective: all call it, in the same order."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._use(comm)

    def _use(self, comm: MPI.Intracomm) -> None:
        self.comm = comm
        self.rank = comm.Get_rank()
        self.size = comm.Get_size()
        self.is_root = self.rank == 0
        self.rank_in_job = self.rank

    @contextlib.contextmanager
    def communicating(self) -> Iterator[MPI.Intracomm]:
        try:
            with excused_wait():
                yield self.comm
        except MPI.Exception as error:
            losses = {MPI.ERR_PROC_FAILED, MPI.ERR_PROC_FAILED_PENDING, MPI.ERR_REVOKED}
            # Built against an MPI without ULFM, mpi4py gives those classes the value ERR_UNKNOWN.
            if error.Get_error_class() in losses - {MPI.ERR_UNKNOWN}:
                raise RanksLost from error
            raise

    def broadcast(self, value: T, root: int = 0) -> T:
        if self.size == 1:
            return value
        with self.communicating() as comm:
            return comm.bcast(value, root)

    def gather(self, value: T, root: int = 0) -> list[T]:
        """Every rank's value on the root, and nothing elsewhere."""
        if self.size == 1:
            return [value]
        with self.communicating() as comm:
            return comm.gather(value, root) or []

    def all_gather(self, value: T) -> list[T]:
        with self.communicating() as comm:
            return comm.allgather(value)

    def scatter(self, values: Sequence[T] | None) -> T:
        if self.size == 1 and values is not None:
            return values[0]
        with self.communicating() as comm:
            return comm.scatter(values)

    def any(self, flag: bool) -> bool:
        return bool(self.stack(np.array([float(flag)])).any())

    def stack(self, values: Floats) -> Floats:
        """[ranks, ...]. Every rank can then add them in the same order, to the same last bit."""
        rows = np.empty((self.size, *values.shape))
        with self.communicating() as comm:
            comm.Allgather(np.ascontiguousarray(values, np.float64), rows)
        return rows

    def sum_on_root(self, values: NDArray[Any]) -> NDArray[Any]:
        """Zeros on the other ranks."""
        total = np.zeros_like(values)
        with self.communicating() as comm:
            comm.Reduce(values, total)
        return total

    def broadcast_array(self, array: NDArray[Any], root: int = 0) -> None:
        """In place, for a contiguous array of any length."""
        content = array.reshape(-1).view(np.uint8)
        with self.communicating() as comm:
            for start in range(0, len(content), PIECE_BYTES):
                comm.Bcast(content[start : start + PIECE_BYTES], root)

    def broadcast_bytes(self, content: bytes, root: int = 0) -> bytes:
        """Other ranks than `root` pass anything."""
        length = self.broadcast(len(content), root)
        is_source = self.rank == root
        array = np.frombuffer(content, np.uint8) if is_source else np.empty(length, np.uint8)
        self.broadcast_array(array, root)
        return content if is_source else array.tobytes()

    def broadcast_tensors(self, value: object, root: int = 0) -> Any:
        """For plain values that hold tensors. Every rank gets a copy of its own, on the CPU."""
        return _loaded(self.broadcast_bytes(torch_bytes(value) if self.rank == root else b"", root))

    def gather_tensors(self, value: T) -> list[T]:
        return [_loaded(content) for content in self.gather(torch_bytes(value))]

    def pass_tensors(self, value: T, source: int, target: int) -> T | None:
        """`source`'s value on `target`, and None elsewhere. No other rank waits for it."""
        if source == target or self.rank not in (source, target):
            return value if self.rank == target else None
        with self.communicating() as comm:
            if self.rank == target:
                return _loaded(b"".join(iter(lambda: comm.recv(source=source), b"")))
            content = torch_bytes(value)
            for start in range(0, len(content), PIECE_BYTES):
                comm.send(content[start : start + PIECE_BYTES], target)
            comm.send(b"", target)
        return None

    def wait_for_all(self) -> None:
        """Or for all that are left."""
        with contextlib.suppress(RanksLost):
            self.any(False)

    def each(self, work: Callable[[], T], in_teams: bool = False) -> T:
        """This rank's result of `work`. If it fails on any rank, all raise the same error.

        Work `in_teams` is itself collective. An error that a team does not raise together then ends
        the job, since the others of that team would never come here.
        """
        failure = None
        try:
            result = work()
        except RanksLost:
            raise
        except Exception as error:
            if in_teams and not isinstance(error, RunError):
                raise
            failure = as_run_error(error)
        if self.any(failure is not None):
            self.raise_together(failure)
        return result

    def on_root(self, work: Callable[[], T]) -> T | None:
        """Like `each`, where only the root works and has a result."""
        return self.each(work if self.is_root else lambda: None)

    def from_root(self, work: Callable[[], T]) -> T:
        """The root's result of `work`, on every rank."""
        return self.broadcast(self.on_root(work))  # type: ignore[return-value]

    def map(self, work: Callable[[Any], T], tasks: Sequence[Any]) -> list[T]:
        """The tasks' results in their order, on the root alone. The ranks take them in turn."""
        parts = self.gather(self.each(lambda: list(map(work, tasks[self.rank :: self.size]))))
        return [parts[n % self.size][n // self.size] for n in range(len(tasks) if parts else 0)]

    def raise_together(self, failure: RunError | None) -> None:
        """Raises the first rank's failure. At least one rank must have one."""
        failures = self.all_gather((self.rank_in_job, failure, socket.gethostname()))
        rank, first, host = next((rank, own, host) for rank, own, host in failures if own)
        if rank > 0:
            first = type(first)(f"On rank {rank} ({host}): {first}")
        raise first


def _loaded(content: bytes) -> Any:
    return load_torch_file(io.BytesIO(content), "what another rank sent")


def as_run_error(error: Exception) -> RunError:
    """Any other exception is our fault, so its traceback becomes the message."""
    if isinstance(error, RunError):
        return error
    trace = "".join(traceback.format_exception(error)).rstrip()
    return RunError(f"An unexpected error. Please report it, with this text:\n{trace}")
