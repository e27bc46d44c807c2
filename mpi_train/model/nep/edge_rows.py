"""Edges laid out in rows of one width, so that sums over neighbours are matrix products."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

WIDEST = 1.5  # times the mean number of an atom's edges


class EdgeRows(NamedTuple):
    """A row has edges of one atom, which may need several. Spare slots have no species."""

    centre: Tensor  # [rows], atoms
    edge: Tensor  # [rows * width], of the graphs
    neighbour: Tensor  # [rows * width], atoms
    species: Tensor  # [types, rows, width], 1 for the neighbour's type and otherwise 0
    length: Tensor  # [rows, width], Å
    direction: Tensor  # [3, rows, width]

    def by_atom(self, values: Tensor, atoms: int) -> Tensor:
        """[rows, ...] summed to [atoms, ...]."""
        return values.new_zeros(atoms, *values.shape[1:]).index_add(0, self.centre, values)


def edge_rows(
    centre: Tensor,
    edges: Tensor | None,
    neighbour: Tensor,
    vector: Tensor,
    species: Tensor,
    is_on_host: bool,
) -> EdgeRows:
    """Of some `edges` or of all, whose centres ascend. `vector` is [3, all edges].

    `species` is [types, atoms]. On a card, sizes follow from shapes alone, so nothing waits for it.
    """
    count, atoms = len(centre), species.shape[1]

    def numbers(size: int) -> Tensor:
        return torch.arange(size, device=centre.device)

    bounds = torch.searchsorted(centre, numbers(atoms + 1))
    degree = bounds[1:] - bounds[:-1]
    width = max(math.ceil(WIDEST * count / (atoms if not is_on_host else _used(degree))), 1)
    width = min(width, max(int(degree.max()), 1)) if is_on_host else width
    own_rows = (degree + (width - 1)).div(width, rounding_mode="floor")
    row_ends = own_rows.cumsum(0)
    rows = numbers(int(row_ends[-1]) if is_on_host else min(atoms + count // width, count))
    row_centre = torch.searchsorted(row_ends, rows, right=True).clamp(max=atoms - 1)
    shift = (bounds[:-1] - (row_ends - own_rows) * width).index_select(0, row_centre)
    place = (rows * width + shift).unsqueeze(1) + numbers(width)
    is_used = place < bounds[1:].index_select(0, row_centre).unsqueeze(1)
    edge = place.clamp(max=count - 1).flatten()
    edge = edge if edges is None else edges.index_select(0, edge)
    other = neighbour.index_select(0, edge)

    def in_slots(values: Tensor, index: Tensor) -> Tensor:
        return values.gather(1, index.expand(len(values), -1)).view(len(values), *place.shape)

    own = in_slots(vector, edge)
    length = (own * own).sum(dim=0).sqrt()
    kinds = in_slots(species, other) * is_used.to(species.dtype)
    return EdgeRows(row_centre, edge, other, kinds, length, own / length)


def _used(degree: Tensor) -> int:
    """The atoms with edges. Ghosts have none."""
    return max(int(degree.count_nonzero()), 1)
