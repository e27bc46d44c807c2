"""A training pass over structures that other ranks have parts of.

As in `inference/pieces.py`, a rank computes its own atoms' edges, and the ghosts' features are
exchanged between layers. Here that is a step on the tape, which derives the other three sweeps.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpi_train.config.resolved import Settings
from mpi_train.data.cuts import Cut
from mpi_train.devices.device import Device
from mpi_train.kernels.linear import FixedLinear
from mpi_train.kernels.tape import Tensors
from mpi_train.model.potential import Ghosts, PartialPredictor
from mpi_train.parallel.group import Group
from mpi_train.parallel.link import shortest_meeting
from mpi_train.parallel.partners import Partners
from mpi_train.parallel.world import World, is_fault_tolerant
from mpi_train.tensors import Batch, Graphs, Prediction, Predictor

LONGEST_LATENCY = 2e-3  # seconds; a split pass waits for its partners ten times


def can_split(world: World, device: Device, predictor: Predictor, settings: Settings) -> bool:
    """Whether ranks may divide a frame. Collective. A card would lose its graphs, and wait."""
    is_able = isinstance(predictor, PartialPredictor) and not device.is_accelerator
    # A rank that dies must find the others in one place from which they can regroup.
    if world.any(not is_able or is_fault_tolerant()):
        return False
    uses_link = world.host_count > 1 and settings.sync_every == 1
    # With --balance edges, no measurement may decide how a batch is divided.
    is_timed = uses_link and settings.balance == "speed"
    return not is_timed or shortest_meeting(world) < LONGEST_LATENCY


class SplitPass:
    """This rank's part of a cut, in one step."""

    def __init__(self, group: Group, cut: Cut) -> None:
        self.own, self.shared = cut.own_atoms(group.rank), cut.partners_of(group.rank)
        self.partners = Partners(group, (partner.rank for partner in self.shared))

    def narrowed(self, batch: Batch) -> Batch:
        """To the own atoms' edges. A structure's errors count where its first atom is owned."""
        graphs, targets = batch
        ends = torch.tensor([self.own.start, self.own.stop])
        edges = slice(*torch.searchsorted(graphs.centre, ends).tolist())
        near = slice(*torch.searchsorted(graphs.near_centre, ends).tolist())
        graphs = graphs._replace(
            centre=graphs.centre[edges],
            neighbour=graphs.neighbour[edges],
            vector=graphs.vector[edges],
            near=graphs.near[near] - edges.start,
            near_centre=graphs.near_centre[near],
        )
        counted = torch.ones_like(graphs.inverse_volume)
        counted[0] = self.own.start == 0
        of_forces = counted[graphs.structure].repeat_interleave(3)
        entries = torch.cat([counted, of_forces, counted.repeat_interleave(9)])
        return Batch(graphs, targets._replace(present=targets.present * entries))

    def completed(self, part: Prediction) -> Prediction:
        """With the partners' parts. Those are constants here, since the ranks' gradients add."""
        places = {own.rank: (own.structure, own.atoms, own.structure) for own in self.shared}
        sent = {
            rank: [values[at].detach().numpy() for values, at in zip(part, place, strict=True)]
            for rank, place in places.items()
        }
        others = [torch.zeros_like(values) for values in part]
        for rank, received in self.partners.swap(sent).items():
            for total, at, values in zip(others, places[rank], received, strict=True):
                total[at] += torch.from_numpy(values)
        return Prediction(*(own + other for own, other in zip(part, others, strict=True)))


class GhostExchange(FixedLinear):
    """atoms [atoms, width] to the same, with the ghosts' rows from their owners."""

    def __init__(self, split: SplitPass, units: int) -> None:
        # The columns of zeros stay behind, since another kind of processor has other ones.
        self.split, self.units = split, slice(units)

    def forward(self, atoms: Tensor) -> Tensors:
        shared, atoms = self.split.shared, atoms.clone()
        received = self._swap(atoms, [partner.sent for partner in shared])
        for partner, rows in zip(shared, received, strict=True):
            atoms[partner.received, self.units] = rows
        return (atoms,)

    def adjoint(self, atoms: Tensor) -> Tensors:
        shared, result = self.split.shared, torch.zeros_like(atoms)
        received = self._swap(atoms, [partner.received for partner in shared])
        result[self.split.own] = atoms[self.split.own]
        for partner, rows in zip(shared, received, strict=True):
            result[partner.sent, self.units] += rows
        return (result,)

    def _swap(self, atoms: Tensor, rows: list[slice]) -> list[Tensor]:
        sent = {
            partner.rank: np.ascontiguousarray(atoms[own, self.units].numpy())
            for partner, own in zip(self.split.shared, rows, strict=True)
        }
        return list(map(torch.from_numpy, self.split.partners.swap(sent).values()))


class SplitPredictor(NamedTuple):
    """A Predictor of whole structures, from graphs that `split` has narrowed."""

    predictor: PartialPredictor
    split: SplitPass

    @property
    def backend(self) -> str:
        return self.predictor.backend

    def __call__(self, graphs: Graphs, *, train: bool) -> Prediction:
        is_own = graphs.vector.new_zeros(len(graphs.numbers))
        is_own[self.split.own] = 1
        ghosts = Ghosts(is_own, GhostExchange(self.split, self.predictor.exchanged_units))
        return self.split.completed(self.predictor(graphs, train=train, ghosts=ghosts))
