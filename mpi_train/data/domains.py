"""A part of one structure: some atoms with their edges, and the ghosts at which those end."""

from typing import NamedTuple

import numpy as np

from mpi_train.data.dataset import Dataset
from mpi_train.records import Floats, Integers


class Domain(NamedTuple):
    """Its rows are the own atoms and then the ghosts. A periodic image has its atom's row."""

    ids: Integers  # [rows], which name the atoms within the whole structure
    numbers: Integers  # [rows], atomic numbers
    positions: Floats  # [own atoms, 3], Å; they only say which atoms lie together
    centre: Integers  # [edges], rows of own atoms, ascending
    neighbour: Integers  # [edges], rows
    vector: Floats  # [edges, 3], Å, from the centre to the neighbour's image

    @property
    def own(self) -> int:
        return len(self.positions)

    @classmethod
    def whole(cls, data: Dataset, structure: int) -> "Domain":
        atoms = slice(*data.atom_start[structure : structure + 2])
        edges = slice(*data.edge_start[structure : structure + 2])
        positions, neighbour = data.positions[atoms], data.neighbour[edges].astype(np.int64)
        ids = np.arange(len(positions))
        centre = np.repeat(ids, data.degree[atoms])
        vector = data.shift[edges].astype(np.float64) @ data.cell[structure]
        vector += positions.take(neighbour, axis=0)
        vector -= positions.take(centre, axis=0)
        return cls(ids, data.numbers[atoms], positions, centre, neighbour, vector)

    def without_unused_ghosts(self) -> "Domain":
        if len(self.ids) == self.own:
            return self
        is_used = np.arange(len(self.ids)) < self.own
        is_used[self.neighbour] = True
        neighbour = (np.cumsum(is_used) - 1).take(self.neighbour)
        return self._replace(
            ids=self.ids[is_used], numbers=self.numbers[is_used], neighbour=neighbour
        )

    def part(self, atoms: Integers, degree: Integers) -> tuple["Domain", Integers]:
        """The domain of some own atoms, whose `ids` are rows of this one, and its edges here.

        `degree` is [own atoms], the number of each one's edges.
        """
        counts = degree[atoms]
        centre = np.repeat(np.arange(len(atoms)), counts)
        shifts = (np.cumsum(degree) - degree)[atoms] - (np.cumsum(counts) - counts)
        edges = np.arange(len(centre)) + shifts.take(centre)
        neighbour = self.neighbour.take(edges)
        is_ghost = np.zeros(len(self.ids), bool)
        is_ghost[neighbour] = True
        is_ghost[atoms] = False
        rows = np.concatenate([atoms, np.flatnonzero(is_ghost)])
        place = np.empty(len(self.ids), np.int64)
        place[rows] = np.arange(len(rows))
        graph = (centre, place.take(neighbour), self.vector.take(edges, axis=0))
        return Domain(rows, self.numbers[rows], self.positions[atoms], *graph), edges


def compact_groups(positions: Floats, costs: Integers, count: int) -> list[Integers]:
    """`count` groups of atoms with about equal costs, by cutting the longest side again and again.

    Each group ascends, and may be empty.
    """

    def divided(atoms: Integers, count: int) -> list[Integers]:
        if count == 1 or not len(atoms):
            return [np.sort(atoms)] * count
        points = positions[atoms]
        atoms = atoms[np.argsort(points[:, np.ptp(points, axis=0).argmax()], kind="stable")]
        sums, half = np.cumsum(costs[atoms]), count // 2
        cut = np.searchsorted(sums, sums[-1] * half / count, side="right")
        return divided(atoms[:cut], half) + divided(atoms[cut:], count - half)

    return divided(np.arange(len(positions)), count)
