"""Calling ranks that work apart to an early meeting, at no cost while nobody calls."""

import time
from collections.abc import Callable, Sequence

from mpi4py import MPI

from mpi_train.parallel.group import RanksLost
from mpi_train.parallel.world import World, is_fault_tolerant

POLL_SECONDS = 1e-3


class WakeUp:
    """Calls `listeners`, each of which must bring the ranks that it works with. Made by all."""

    def __init__(self, world: World, listeners: Sequence[int]) -> None:
        self._group, self._listeners = world.split(), listeners

    def heard(self) -> int:
        """The caller's reason, or 0."""
        with self._group.communicating() as comm:
            return status.tag if comm.Iprobe(status=(status := MPI.Status())) else 0

    def meet(self, urgency: Callable[[], int]) -> None:
        """Waits for all ranks, and calls them as soon as `urgency` gives a reason. Collective."""
        group, calls = self._group, list[MPI.Request]()
        with group.communicating() as comm:
            arrival = comm.Ibarrier()
            while not _have_all_arrived(arrival):
                if not calls and (reason := int(urgency())):
                    calls = [comm.Isend(b"", rank, reason) for rank in self._listeners]
                time.sleep(POLL_SECONDS)
            # A call that is left unread would summon the next meeting.
            for rank, has_called in enumerate(group.all_gather(bool(calls))):
                if has_called and group.rank in self._listeners:
                    comm.Recv(bytearray(), rank)
            MPI.Request.Waitall(calls)


def _have_all_arrived(arrival: MPI.Request) -> bool:
    try:
        return arrival.Test()
    except MPI.Exception as error:
        # Open MPI's non-blocking collectives may give a dead rank no error class of its own.
        if is_fault_tolerant():
            raise RanksLost from error
        raise
