"""What ranks do together for a prediction: sharing a model, and dividing one structure."""

from collections.abc import Callable

import numpy as np

from mpi_train.data.domains import Domain, compact_groups
from mpi_train.data.moving_neighbours import MovingNeighbours
from mpi_train.data.neighbours import face_distances
from mpi_train.inference.domain_results import AtomResults, DomainResult
from mpi_train.inference.pieces import DomainPredictor
from mpi_train.model.files import model_from
from mpi_train.model.potential import Potential
from mpi_train.parallel.group import Group
from mpi_train.parallel.halo import HaloExchange
from mpi_train.records import Frame, Integers

DIVIDE_EVERY = 200  # predictions, after which the atoms of a liquid may have mixed


def broadcast_model(group: Group, make_on_root: Callable[[], Potential | None]) -> Potential:
    """Gives every rank a model of its own, on the CPU in float64. Collective."""
    model = group.on_root(make_on_root)
    content = group.broadcast_tensors(group.on_root(lambda: model and model.as_checkpoint()))
    return group.each(lambda: model_from(content, "rank 0's model"))


class SharedPredictor:
    """Predicts one structure, of which each rank has a domain. Collective."""

    def __init__(self, group: Group, predictor: DomainPredictor) -> None:
        self.predictor = predictor
        self._halo = HaloExchange(group) if group.size > 1 else None

    def __call__(self, domain: Domain) -> DomainResult:
        if self._halo is not None:
            self._halo.connect(domain.ids[: domain.own], domain.ids[domain.own :])
        return self.predictor(domain, self._halo)


class FramePredictor:
    """Divides a frame that one rank holds among all ranks. The frame may move from call to call."""

    def __init__(
        self, group: Group, predictor: DomainPredictor, neighbours: MovingNeighbours
    ) -> None:
        self.group, self.neighbours = group, neighbours
        self._predict = SharedPredictor(group, predictor)
        self._own: Integers = np.zeros(0, np.int64)
        self._atoms = self._calls_left = 0

    def __call__(self, frame: Frame | None, per_atom: bool, holder: int = 0) -> AtomResults | None:
        """Predicts the frame that `holder` passes, which alone gets the results. Collective."""
        group = self.group
        bare = frame and Frame(frame.numbers, frame.positions, frame.cell, frame.pbc, frame.origin)
        shared = group.broadcast(bare, holder)
        assert shared is not None
        if len(shared.numbers) != self._atoms or not self._calls_left:
            # One rank decides, since unlike processors may round the positions differently.
            self._own = group.scatter(group.on_root(lambda: _divided(shared, group.size)))
            self._atoms, self._calls_left = len(shared.numbers), DIVIDE_EVERY
        self._calls_left -= 1
        result = self._predict(group.each(lambda: self.neighbours.domain(shared, self._own)))
        parts = group.gather(group.each(lambda: result.by_atom(per_atom)), holder)
        return AtomResults.summed(parts, self._atoms) if parts else None


def _divided(frame: Frame, ranks: int) -> list[Integers]:
    return compact_groups(face_distances(frame)[0], np.ones(len(frame.numbers), np.int64), ranks)
