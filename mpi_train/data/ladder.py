"""A ladder of sizes to which passes are padded, since a captured graph has fixed shapes."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]

# From one size to the next. Atoms are few, so their padding costs little.
EDGE_STEP, ATOM_STEP, STRUCTURE_STEP = 2 ** (1 / 5), 1.5, 4
FEWEST_EDGES, FEWEST_STRUCTURES, ALIGNMENT = 256, 64, 16
MOST_EDGES = 2**16  # beyond this the launches hide behind the work, and padding only adds to it
# Of the passes, those whose near edges and whose atoms fit the size that their edges choose.
USUAL_PARTS = (0.75, 0.9)
SIZES_TRIED = 3  # for one of the others, before it gets a size with proportions of its own


class Sizes(NamedTuple):
    edges: int
    near: int
    atoms: int
    structures: int

    @classmethod
    def of(cls, graphs: Arrays) -> "Sizes":
        return cls(*(len(graphs[name]) for name in ("centre", "near", "numbers", "inverse_volume")))


class Ladder(NamedTuple):
    """The edges choose the size. Atoms and near edges get their usual part of it, or more."""

    cutoff: float  # Å
    threebody_cutoff: float  # Å
    most_edges: int = MOST_EDGES  # and atoms, in a pass that is padded
    near_per_edge: float = 1 / 16
    atoms_per_edge: float = 1 / 256

    def fitted_to(self, micro_batches: Iterable[Sizes]) -> "Ladder":
        """With the proportions of these passes, which then need few sizes."""
        parts = [
            (own.near / own.edges, own.atoms / own.edges) for own in micro_batches if own.edges
        ]
        if not parts:
            return self
        near, atoms = map(float, map(np.quantile, np.transpose(parts), USUAL_PARTS))
        return self._replace(near_per_edge=near, atoms_per_edge=atoms)

    def slots_for(self, sizes: Sizes) -> Sizes | None:
        """With at least one of each to spare. None for a pass that is better left as it is."""
        if sizes.edges + sizes.atoms > self.most_edges:
            return None
        edges, tried = sizes.edges, []
        for _ in range(SIZES_TRIED):
            edges = _first_above(edges, FEWEST_EDGES, EDGE_STEP)
            tried.append(self._slots(edges, sizes))
            if tried[-1] == self._slots(edges, sizes._replace(near=0, atoms=0)):
                return tried[-1]
        return tried[0]

    def _slots(self, edges: int, sizes: Sizes) -> Sizes:
        return Sizes(
            edges,
            min(_first_above(sizes.near, max(self.near_per_edge * edges, 1), EDGE_STEP), edges),
            _first_above(sizes.atoms, self.atoms_per_edge * edges, ATOM_STEP),
            _first_above(sizes.structures, FEWEST_STRUCTURES, STRUCTURE_STEP),
        )

    def padded(self, graphs: Arrays) -> Arrays | None:
        """Grown by a spare structure without labels, whose edges stay among its own atoms."""
        used = Sizes.of(graphs)
        if (slots := self.slots_for(used)) is None:
            return None
        spare = Sizes(*np.subtract(slots, used).tolist())
        # Spread over the spare atoms, or their atomic additions would all wait for one address.
        centre = np.arange(spare.edges) * spare.atoms // spare.edges
        first_edges = np.unique(centre, return_index=True)[1]
        near = first_edges[np.arange(spare.near) * len(first_edges) // spare.near]
        # At these lengths the radial basis and the three-body envelope are 0. So however many
        # edges a spare atom has, its features cannot overflow.
        vector = np.zeros((spare.edges, 3))
        vector[:, 0] = self.cutoff
        vector[near, 0] = self.threebody_cutoff
        added = {
            "numbers": np.full(spare.atoms, graphs["numbers"][0]),
            "structure": np.full(spare.atoms, used.structures),
            "centre": used.atoms + centre,
            "neighbour": used.atoms + centre,
            "near": used.edges + near,
            "near_centre": used.atoms + centre[near],
            "vector": vector,
            "inverse_volume": np.zeros(spare.structures),
        }
        return {name: np.concatenate([graphs[name], more]) for name, more in added.items()}


def _first_above(count: int, size: float, step: float) -> int:
    while (slots := ALIGNMENT * math.ceil(size / ALIGNMENT)) <= count:
        size *= step
    return slots
