"""The neighbour list of a structure that moves a little at a time, as in dynamics."""

from typing import NamedTuple

import numpy as np

from mpi_train.data.limits import MIN_DISTANCE
from mpi_train.data.neighbours import find_edges
from mpi_train.records import Edges, Flags, Floats, Frame, Integers


class Search(NamedTuple):
    """The pairs that were within the cutoff and the skin, and the geometry at that time."""

    edges: Edges
    centre: Integers  # [edges]
    positions: Floats  # [atoms, 3], Å, not wrapped
    cell: Floats
    pbc: Flags


class MovingNeighbours:
    """Searches again only when a pair from beyond the skin may have come within the cutoff."""

    def __init__(self, cutoff: float, skin: float) -> None:
        self.cutoff, self.skin = cutoff, skin  # Å
        self._search: Search | None = None

    def edges(self, frame: Frame) -> Edges:
        """The same pairs as `find_edges` gives, and the same refusal of atoms that overlap."""
        search = self._search
        deformation = None if search is None else self._deformation_since(search, frame)
        if search is None or deformation is None:
            search, deformation = self._search_again(frame), np.eye(3)
        known = search.edges
        # Each atom is wrapped by the lattice vectors that it was wrapped by then.
        positions = frame.positions + (known.positions - search.positions) @ deformation
        vector = positions.take(known.neighbour, axis=0) - positions.take(search.centre, axis=0)
        vector += known.shift @ frame.cell
        squared_length = np.einsum("ij,ij->i", vector, vector)
        if squared_length.min(initial=np.inf) < MIN_DISTANCE**2:
            self._search_again(frame)  # raises the error that names the atoms
        near = np.flatnonzero(squared_length < self.cutoff**2)
        degree = np.bincount(search.centre[near], minlength=len(positions)).astype(np.int32)
        return Edges(positions, degree, known.neighbour[near], known.shift.take(near, axis=0))

    def _search_again(self, frame: Frame) -> Search:
        edges = find_edges(frame, self.cutoff + self.skin)
        centre = np.repeat(np.arange(len(edges.degree)), edges.degree)
        self._search = Search(
            edges, centre, frame.positions.copy(), frame.cell.copy(), frame.pbc.copy()
        )
        return self._search

    def _deformation_since(self, search: Search, frame: Frame) -> Floats | None:
        """[3, 3], which takes that cell to this one. None if `search` no longer serves."""
        if search.positions.shape != frame.positions.shape or (search.pbc != frame.pbc).any():
            return None
        deformation, shrinkage = np.eye(3), 1.0
        if (search.cell != frame.cell).any():
            if abs(np.linalg.det(search.cell)) < 1e-9 or not np.isfinite(frame.cell).all():
                return None
            deformation = np.linalg.solve(search.cell, frame.cell).astype(np.float64)
            shrinkage = np.linalg.svd(deformation, compute_uv=False).min()
        moved = np.linalg.norm(frame.positions - search.positions @ deformation, axis=1).max()
        nearest_unlisted = shrinkage * (self.cutoff + self.skin) - 2 * moved
        return deformation if nearest_unlisted >= self.cutoff else None
