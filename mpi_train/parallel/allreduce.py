"""Summing a vector over hosts, so that it crosses the network once a host and not once a rank.

Each host owns one piece. It receives that piece from all the others, adds them in the hosts' order
and sends the sum back, so all get the same bits, and every link works in both directions at once.
"""

import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from mpi_train.parallel.codecs import Bytes, Codec, Vector
from mpi_train.parallel.group import MPI, Group

POLL_SECONDS = 3e-4
Piece = Sequence[slice]  # the spans of a vector that one host or rank owns


class HostAllreduce:
    """`leaders` has the first rank of each host, and is None where no other host takes part."""

    def __init__(
        self,
        host: Group,
        leaders: Group | None,
        codec: Codec,
        residual: Vector | None = None,
        owned: Sequence[Piece] = (),
    ) -> None:
        """What `codec` rounds off is kept in `residual`, if given, and joins the next sum.

        With `owned`, by host, each gets only its own piece of the sum, for half of the traffic.
        """
        self.host, self.leaders, self.codec, self.owned = host, leaders, codec, owned
        is_rounded = not codec.is_exact and leaders is not None and host.is_root
        self.residual = residual if residual is not None and is_rounded else np.zeros(0)
        self._keeps_rounding = bool(len(self.residual))
        self._next_residual = self.residual.copy()
        self.scale = 1.0  # a power of 2 that the values carry, and `residual` does not
        # MPI spins while it waits. Beside a computation on the same cores, it should sleep instead.
        self.sleeps = False

    def sum(self, values: Vector, span: slice = slice(None)) -> None:
        """Replaces `values[span]` by its sum over the ranks. Collective."""
        part, host = values[span], self.host
        if self.leaders is None:
            return self._call(host, "Allreduce", MPI.IN_PLACE, part)
        if host.size > 1:
            self._call(host, "Reduce", *((MPI.IN_PLACE, part) if host.is_root else (part, None)))
        if host.is_root:
            with np.errstate(invalid="ignore", over="ignore"):  # such a sum is never used
                self._sum_over_hosts(self.leaders, values, slice(*span.indices(len(values))))
        if host.size > 1:
            self._call(host, "Bcast", part)

    def commit(self) -> None:
        """The last sums were used. Those of a step that is repeated or skipped leave no trace."""
        np.divide(self._next_residual, self.scale, out=self.residual)

    def _sum_over_hosts(self, leaders: Group, values: Vector, span: slice) -> None:
        pieces = self._pieces(span, leaders.size)
        own = pieces[leaders.rank]
        if self._keeps_rounding:
            values[span] += self.scale * self.residual[span]
            self._next_residual[span] = 0
        codes = [self._encode(_packed(values, piece), piece) for piece in pieces]
        sent = [np.concatenate(codes), [len(code) for code in codes]]
        received = np.empty((leaders.size, len(codes[leaders.rank])), np.uint8)
        self._call(leaders, "Alltoallv", sent, [received, [received.shape[1]] * leaders.size])
        total = self.codec.decode(received[0], length_of(own))
        for code in received[1:]:
            total += self.codec.decode(code, len(total))
        if self.owned:
            return _unpack(total, values, own)
        self._spread(leaders, self._encode(total, own), values, pieces, may_sleep=True)

    def share(self, group: Group, own: Vector, values: Vector, pieces: Sequence[Piece]) -> None:
        """Fills `values` with each rank's piece, rounded by the codec. Collective."""
        self._spread(group, self.codec.encode(own), values, pieces, may_sleep=False)

    def _spread(
        self, group: Group, own: Bytes, values: Vector, pieces: Sequence[Piece], may_sleep: bool
    ) -> None:
        sizes = [self.codec.size(length_of(piece)) for piece in pieces]
        received = np.empty(sum(sizes), np.uint8)
        self._call(group, "Allgatherv", own, [received, sizes], may_sleep=may_sleep)
        for piece, code in zip(pieces, np.split(received, np.cumsum(sizes[:-1])), strict=True):
            _unpack(self.codec.decode(code, length_of(piece)), values, piece)

    def _pieces(self, span: slice, hosts: int) -> list[Piece]:
        if self.owned:
            return [
                [own for own in piece if span.start <= own.start < span.stop]
                for piece in self.owned
            ]
        bounds = span.start + np.arange(hosts + 1) * (span.stop - span.start) // hosts
        return [[slice(*pair)] for pair in pairwise(bounds.tolist())]

    def _encode(self, packed: Vector, piece: Piece) -> Bytes:
        code = self.codec.encode(packed)
        if self._keeps_rounding:
            lost = packed - self.codec.decode(code, len(packed))
            _unpack(_packed(self._next_residual, piece) + lost, self._next_residual, piece)
        return code

    def _call(self, group: Group, collective: str, *buffers: Any, may_sleep: bool = True) -> None:
        with group.communicating() as comm:
            if not (self.sleeps and may_sleep):
                return getattr(comm, collective)(*buffers)
            request = getattr(comm, f"I{collective.lower()}")(*buffers)
            while not request.Test():  # which is also what makes it advance
                time.sleep(POLL_SECONDS)


def length_of(piece: Piece) -> int:
    return sum(span.stop - span.start for span in piece)


def _packed(values: Vector, piece: Piece) -> Vector:
    return np.concatenate([values[:0], *(values[span] for span in piece)])


def _unpack(packed: Vector, values: Vector, piece: Piece) -> None:
    end = 0
    for span in piece:
        start, end = end, end + span.stop - span.start
        values[span] = packed[start:end]
