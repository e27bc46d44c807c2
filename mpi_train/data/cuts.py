"""Dividing a batch among ranks by atoms, where whole structures would leave some ranks waiting."""

from typing import NamedTuple

import numpy as np

from mpi_train.data.dataset import Dataset
from mpi_train.data.shards import PassCosts, cost_of
from mpi_train.records import Floats, Integers

# What the exchanges between blocks cost a pass, in edges: in any case, and for each ghost.
EXCHANGE_EDGES, GHOST_EDGES = 60, 1


class Partner(NamedTuple):
    """Another rank with atoms of a structure of ours. The slices are of our own pass."""

    rank: int
    structure: slice  # that one
    sent: slice  # our atoms of that structure, which are its ghosts
    received: slice  # its atoms, which are our ghosts
    atoms: slice  # all of that structure


class Cut(NamedTuple):
    """Each rank owns a run of the batch's atoms, with their edges, and takes it in one pass.

    It holds the structures of that run whole. Their other atoms are its ghosts.
    """

    starts: Integers  # [structures + 1], each one's first atom
    bounds: Integers  # [ranks + 1], each one's first atom
    loads: Floats  # [ranks], in edges

    def structures_of(self, rank: int) -> slice:
        """Places in the batch."""
        start, stop = self.bounds[rank : rank + 2]
        if start == stop:
            return slice(0, 0)
        first = np.searchsorted(self.starts, start, side="right") - 1
        return slice(int(first), int(np.searchsorted(self.starts, stop)))

    def own_atoms(self, rank: int) -> slice:
        """Within its pass."""
        return self._within(rank, *self.bounds[rank : rank + 2])

    def partners_of(self, rank: int) -> list[Partner]:
        held, partners = self.structures_of(rank), []
        for place in sorted({held.start, held.stop - 1}) if held.stop else ():
            start, stop = self.starts[place : place + 2]
            bounds = self.bounds.clip(start, stop)
            runs = {
                other: self._within(rank, *bounds[other : other + 2])
                for other in np.flatnonzero(np.diff(bounds)).tolist()
            }
            own, atoms = runs.pop(rank), self._within(rank, start, stop)
            structure = slice(place - held.start, place - held.start + 1)
            partners += [Partner(other, structure, own, run, atoms) for other, run in runs.items()]
        return partners

    def _within(self, rank: int, start: int, stop: int) -> slice:
        first = self.starts[self.structures_of(rank).start]
        return slice(int(start - first), int(stop - first))


def faster_cut(
    dataset: Dataset, batch: Integers, whole_loads: Floats, speeds: Floats, passes: PassCosts
) -> Cut | None:
    """None unless it ends sooner than ranks with `whole_loads`, and needs no more memory."""
    costs = cost_of(dataset, batch)
    shares = costs.sum() * speeds / speeds.sum()
    if len(speeds) == 1 or not len(batch) or (shares > np.maximum(passes.limit, costs.max())).any():
        return None
    starts = np.concatenate([[0], np.cumsum(dataset.atom_count[batch])])
    before = np.concatenate([[0], np.cumsum(dataset.degree[dataset.atoms_of(batch)] + 1)])
    ideal = np.concatenate([[0], np.cumsum(shares)])
    nearest = starts[_nearest(before[starts], ideal)]
    is_close = np.abs(before[nearest] - ideal) < EXCHANGE_EDGES  # not worth an exchange
    bounds = np.where(is_close, nearest, _nearest(before, ideal))
    first = starts[np.searchsorted(starts, bounds[:-1], side="right") - 1]
    held = starts[np.searchsorted(starts, bounds[1:])] - first
    ghosts = (held - np.diff(bounds)) * (np.diff(bounds) > 0)
    loads = np.diff(before[bounds]) + GHOST_EDGES * ghosts + EXCHANGE_EDGES * (ghosts > 0)
    cut_end = ((loads + passes.fixed) / speeds).max()
    is_faster = cut_end < (passes.added_to(whole_loads) / speeds).max()
    return Cut(starts, bounds, loads.astype(np.float64)) if is_faster else None


def _nearest(ascending: Integers, values: Floats) -> Integers:
    return np.searchsorted((ascending[1:] + ascending[:-1]) / 2, values)
