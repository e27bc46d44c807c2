"""Summing a vector over hosts, so that it crosses the network once a host and not once a rank.

Each host owns one piece. It receives that piece from all the others, adds them in the hosts' order
and sends the sum back, so all get the same bits, and every link works in both directions at once.
"""

import time
from typing import Any

import numpy as np
import torch
from mpi4py import MPI
from numpy.typing import NDArray

from mpi_train.parallel.group import Group

POLL_SECONDS = 3e-4
Vector = NDArray[Any]


class HostAllreduce:
    """`leaders` has the first rank of each host, and is None where no other host takes part."""

    def __init__(self, host: Group, leaders: Group | None, residual: Vector | None = None) -> None:
        """With `residual`, the wire carries bf16, and what that rounds off joins the next sum."""
        self.host, self.leaders = host, leaders
        self.is_bf16 = residual is not None and leaders is not None and host.is_root
        self.residual = residual if residual is not None and self.is_bf16 else np.zeros(0)
        self._next_residual = self.residual.copy()
        # MPI spins while it waits. Beside a computation on the same cores, it should sleep instead.
        self.sleeps = False

    def sum(self, values: Vector, span: slice = slice(None)) -> None:
        """Collective, in place, over `values[span]`."""
        part, host = values[span], self.host
        if self.leaders is None:
            return self._call(host, "Allreduce", MPI.IN_PLACE, part)
        if host.size > 1:
            self._call(host, "Reduce", *((MPI.IN_PLACE, part) if host.is_root else (part, None)))
        if host.is_root:
            self._sum_over_hosts(self.leaders, part, span)
        if host.size > 1:
            self._call(host, "Bcast", part)

    def commit(self) -> None:
        """The last sums were used. Those of a step that is repeated or skipped leave no trace."""
        self.residual[:] = self._next_residual

    def _sum_over_hosts(self, leaders: Group, part: Vector, span: slice) -> None:
        bounds = np.arange(leaders.size + 1) * len(part) // leaders.size
        counts, own = np.diff(bounds), slice(*bounds[leaders.rank : leaders.rank + 2])
        if self.is_bf16:
            part += self.residual[span]
        sent = self._encode(part)
        received = np.empty((leaders.size, counts[leaders.rank]), sent.dtype)
        received_counts = [received.shape[1]] * leaders.size
        self._call(leaders, "Alltoallv", [sent, counts], [received, received_counts])
        total = self._decode(received).sum(axis=0)
        if self.is_bf16:
            self._next_residual[span] = part - self._decode(sent)
        sent[own] = self._encode(total)
        if self.is_bf16:
            self._next_residual[span][own] += total - self._decode(sent[own])
        self._call(leaders, "Allgatherv", MPI.IN_PLACE, [sent, counts])
        if self.is_bf16:
            part[:] = self._decode(sent)

    def _encode(self, values: Vector) -> Vector:
        if not self.is_bf16:
            return values
        return torch.from_numpy(values).to(torch.bfloat16).view(torch.int16).numpy()

    def _decode(self, values: Vector) -> Vector:
        if not self.is_bf16:
            return values
        return torch.from_numpy(values).view(torch.bfloat16).float().numpy()

    def _call(self, group: Group, collective: str, *buffers: Any) -> None:
        with group.communicating() as comm:
            if not self.sleeps:
                return getattr(comm, collective)(*buffers)
            request = getattr(comm, f"I{collective.lower()}")(*buffers)
            while not request.Test():  # which is also what makes it advance
                time.sleep(POLL_SECONDS)
