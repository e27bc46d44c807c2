"""The neighbour list of a structure that moves a little at a time, as in dynamics."""

from dataclasses import dataclass

import numpy as np

from mpi_train.data.domains import Domain
from mpi_train.data.limits import MIN_DISTANCE
from mpi_train.data.neighbours import face_distances, find_edges
from mpi_train.errors import InputError
from mpi_train.records import Floats, Frame, Integers

SKIN = 1.0  # Å


@dataclass
class Search:
    """The pairs that were within the cutoff and the skin, and the geometry at that time."""

    frame: Frame
    own: int  # the first so many rows are the centres
    ids: Integers  # [rows], atoms of the frame
    wrapping: Floats  # [rows, 3], Å, the lattice translation that took each into the cell
    degree: Integers  # [own atoms]
    centre: Integers  # [edges], rows
    neighbour: Integers  # [edges], rows
    offset: Floats  # [edges, 3], Å, the lattice translation of the neighbour's image


class MovingNeighbours:
    """Searches again only when a pair from beyond the skin may have come within the cutoff."""

    def __init__(self, cutoff: float, skin: float, min_distance: float = MIN_DISTANCE) -> None:
        self.cutoff, self.skin, self.min_distance = cutoff, skin, min_distance  # Å
        self._search: Search | None = None

    def domain(self, frame: Frame, own: Integers | None = None) -> Domain:
        """Of the atoms `own`, or of all. Its pairs and its refusals are those of `find_edges`."""
        own = np.arange(len(frame.numbers)) if own is None else own
        search = self._search
        deformation = None if search is None else self._deformation_since(search, frame, own)
        if search is None or deformation is None:
            self._search = None  # frees its memory first
            search = self._search = self._search_again(frame, own)
            deformation = np.eye(3)
        positions = frame.positions.take(search.ids, axis=0) + search.wrapping @ deformation
        vector = positions.take(search.neighbour, axis=0)
        vector -= np.repeat(positions[: search.own], search.degree, axis=0)
        is_deformed = (frame.cell != search.frame.cell).any()
        vector += search.offset @ deformation if is_deformed else search.offset
        squared_length = np.einsum("ij,ij->i", vector, vector)
        if squared_length.min(initial=np.inf) < self.min_distance**2:
            find_edges(frame, self.cutoff, self.min_distance)  # raises the error that names them
        near = np.flatnonzero(squared_length < self.cutoff**2)
        graph = (search.centre.take(near), search.neighbour.take(near), vector.take(near, axis=0))
        numbers = frame.numbers.take(search.ids)
        return Domain(search.ids, numbers, positions[: search.own], *graph).without_unused_ghosts()

    def _search_again(self, frame: Frame, own: Integers) -> Search:
        reach = self.cutoff + self.skin
        cell, pbc = np.array(frame.cell), np.array(frame.pbc)
        frame = Frame(frame.numbers, frame.positions.copy(), cell, pbc, frame.origin)
        if not len(own):
            return Search(frame, 0, own, np.zeros((0, 3)), own, own, own, np.zeros((0, 3)))
        ids = np.concatenate([own, _others_near(frame, own, reach)])
        nearby = Frame(frame.numbers[ids], frame.positions[ids], cell, pbc, frame.origin)
        try:
            edges = find_edges(nearby, reach, self.min_distance)
        except InputError:
            find_edges(frame, reach, self.min_distance)  # which counts the atoms as the user does
            raise
        degree = edges.degree[: len(own)].astype(np.int64)
        centre = np.repeat(np.arange(len(own)), degree)
        neighbour = edges.neighbour[: len(centre)].astype(np.int64)
        offset = edges.shift[: len(centre)].astype(np.float64) @ cell
        wrapping = edges.positions - nearby.positions
        return Search(frame, len(own), ids, wrapping, degree, centre, neighbour, offset)

    def _deformation_since(self, search: Search, frame: Frame, own: Integers) -> Floats | None:
        """[3, 3], which takes that cell to this one. None if `search` no longer serves."""
        then = search.frame
        if then.positions.shape != frame.positions.shape or (then.pbc != frame.pbc).any():
            return None
        if not np.array_equal(own, search.ids[: search.own]):
            return None
        deformation, shrinkage = np.eye(3), 1.0
        if (then.cell != frame.cell).any():
            if abs(np.linalg.det(then.cell)) < 1e-9 or not np.isfinite(frame.cell).all():
                return None
            deformation = np.linalg.solve(then.cell, frame.cell).astype(np.float64)
            shrinkage = np.linalg.svd(deformation, compute_uv=False).min()
        moves = frame.positions - then.positions @ deformation
        moved = np.sqrt(np.einsum("ij,ij->i", moves, moves).max())
        nearest_unlisted = shrinkage * (self.cutoff + self.skin) - 2 * moved
        return deformation if nearest_unlisted >= self.cutoff else None


def _others_near(frame: Frame, own: Integers, reach: float) -> Integers:
    """All other atoms within `reach` (Å) of the box around those of `own`."""
    if len(own) == len(frame.numbers):
        return own[:0]
    distances, periods = face_distances(frame)
    low, high = distances[own].min(axis=0) - reach, distances[own].max(axis=0) + reach
    is_near = ((distances - low) % periods <= high - low).all(axis=1)
    is_near[own] = False
    return np.flatnonzero(is_near)
