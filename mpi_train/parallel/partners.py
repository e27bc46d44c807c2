"""Rounds of messages among a few ranks, which any of them can leave without stalling the others."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from mpi_train.parallel.group import MPI, Group

TAG = 1


class PartnerLeft(Exception):
    """It has its own error to report."""


class Partners:
    """Partnership is mutual. Whatever happens, each rank ends with `leave`."""

    def __init__(self, group: Group, ranks: Iterable[int]) -> None:
        self._group, self._ranks = group, list(ranks)
        self.seconds = 0.0  # in rounds, which is mostly waiting

    def swap(self, messages: Mapping[int, Any]) -> dict[int, Any]:
        """One to each partner, and one from each. A message is never None."""
        received = self._round(messages)
        if len(self._ranks) < len(received):
            raise PartnerLeft
        return received

    def leave(self) -> None:
        self._round(dict.fromkeys(self._ranks))
        self._ranks = []

    def _round(self, messages: Mapping[int, Any]) -> dict[int, Any]:
        start = time.perf_counter()
        with self._group.communicating() as comm:
            sending = [comm.isend(messages[rank], rank, TAG) for rank in self._ranks]
            received = {rank: comm.recv(source=rank, tag=TAG) for rank in self._ranks}
            MPI.Request.waitall(sending)
        self._ranks = [rank for rank in self._ranks if received[rank] is not None]
        self.seconds += time.perf_counter() - start
        return received
