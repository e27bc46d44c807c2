"""Exchanging values between atoms and their ghosts on other ranks."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from mpi_train.parallel.group import Group
from mpi_train.records import Integers

T = TypeVar("T")


class HaloExchange:
    """Moves rows between ghosts and their owners, by atom id. Every method is collective."""

    def __init__(self, group: Group) -> None:
        self.group = group
        nothing: Integers = np.zeros(0, np.int64)
        self.sent = nothing  # own rows, rank after rank
        self._own: Integers | None = None
        # Of all ranks' atoms: the ids in ascending order, and for each the rank and its row there.
        self._ids = self._ranks = self._rows = nothing
        self._order = nothing  # of the ghosts, by rank
        self._sent_counts = self._ghost_counts = nothing  # by rank

    def connect(self, own: Integers, ghosts: Integers) -> None:
        """Plans the exchanges for these ids."""
        if self.group.any(self._own is None or not np.array_equal(own, self._own)):
            self._list_owners(own)
        places = self.each(lambda: self._places_of(ghosts))
        self._order = np.argsort(self._ranks[places], kind="stable")
        self._ghost_counts = np.bincount(self._ranks[places], minlength=self.group.size)
        self._sent_counts = np.empty_like(self._ghost_counts)
        with self.group.communicating() as comm:
            comm.Alltoall(self._ghost_counts, self._sent_counts)
        self.sent = self.from_ghosts(self._rows[places, None])[:, 0]

    def each(self, work: Callable[[], T]) -> T:
        return self.group.each(work)

    def to_ghosts(self, values: NDArray[Any]) -> NDArray[Any]:
        """[sent, width] to [ghosts, width]."""
        received = self._exchange(values, self._sent_counts, self._ghost_counts)
        in_order = np.empty_like(received)
        in_order[self._order] = received
        return in_order

    def from_ghosts(self, values: NDArray[Any]) -> NDArray[Any]:
        """[ghosts, width] to [sent, width]."""
        return self._exchange(values[self._order], self._ghost_counts, self._sent_counts)

    def _list_owners(self, own: Integers) -> None:
        self._own = own.copy()
        by_rank = self.group.all_gather(self._own)
        ids = np.concatenate(by_rank)
        order = np.argsort(ids)
        self._ids = ids[order]
        self._ranks = np.repeat(np.arange(len(by_rank)), [len(part) for part in by_rank])[order]
        self._rows = np.concatenate([np.arange(len(part)) for part in by_rank])[order]

    def _places_of(self, ghosts: Integers) -> Integers:
        places = np.searchsorted(self._ids, ghosts)
        if not np.array_equal(self._ids.take(places, mode="clip"), ghosts):
            raise LookupError("a ghost belongs to no rank")
        return places

    def _exchange(self, values: NDArray[Any], counts: Integers, incoming: Integers) -> NDArray[Any]:
        width = values.shape[1]
        received = np.empty((incoming.sum(), width), values.dtype)
        with self.group.communicating() as comm:
            comm.Alltoallv(
                [np.ascontiguousarray(values), counts * width], [received, incoming * width]
            )
        return received
