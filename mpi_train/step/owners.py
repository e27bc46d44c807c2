"""Dividing the optimizer's work: each parameter has a rank that updates it for all.

The gradient is summed at its owner, and the owner's step is sent to the others. That moves no more
bytes than a sum on all ranks, and gives unlike devices the same weights.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from mpi_train.config.resolved import Settings
from mpi_train.devices.capture import GraphCapture, Work
from mpi_train.inference.evaluator import on_host
from mpi_train.optim.flat import FlatParameters, concatenate
from mpi_train.optim.optimizer import COSTLY_RULES
from mpi_train.parallel.allreduce import Piece, length_of
from mpi_train.parallel.exchange import Exchange
from mpi_train.parallel.world import World, is_fault_tolerant
from mpi_train.records import Floats
from mpi_train.step.state import TrainingState

LARGEST_EXCESS = 1.5  # of a host's piece over the mean; its link carries as much more


def choose_owners(
    world: World, flat: FlatParameters, settings: Settings, has_device_buffers: bool
) -> list[Piece]:
    """A piece for each rank that shares gradients, or none if all update everything. Collective."""
    group = world.host if settings.sync_every > 1 else world
    # Where ranks may be lost, any survivor must have the whole state.
    if world.any(is_fault_tolerant() or has_device_buffers):
        return []
    if group.size == 1 or settings.optimizer not in COSTLY_RULES:
        return []
    if settings.sync_every > 1 or world.host_count == 1:
        return divide(flat, np.ones(group.size))
    ranks_of_host = np.bincount(world.host_of_rank)
    is_timed = len(settings.host_speeds) == world.host_count and settings.balance == "speed"
    host_speeds = np.array(settings.host_speeds) if is_timed else ranks_of_host
    pieces = divide(flat, (host_speeds / ranks_of_host)[world.host_of_rank])
    by_host = np.bincount(world.host_of_rank, [length_of(piece) for piece in pieces])
    # Between two hosts, each link carries both pieces once, whatever their sizes.
    is_even = world.host_count == 2 or by_host.max() <= LARGEST_EXCESS * by_host.mean()
    # Steps are sent without error feedback, for which integers are too coarse.
    return pieces if is_even and not settings.exchange_dtype.startswith("int") else []


def divide(flat: FlatParameters, speeds: Floats) -> list[Piece]:
    """By `speeds` [ranks] within each bucket too, since those cross the link one after another."""
    pieces, loads = [list[slice]() for _ in speeds], np.zeros(len(speeds))
    for bucket in flat.buckets:
        spans = [span for span in flat.spans().values() if bucket.start <= span.start < bucket.stop]
        for span in sorted(spans, key=lambda span: span.start - span.stop):
            rank = int((loads / speeds).argmin())
            pieces[rank].append(span)
            loads[rank] += span.stop - span.start
    return [sorted(piece, key=lambda span: span.start) for piece in pieces]


class Owner:
    """This rank's part in an update, around that of its restricted optimizer."""

    def __init__(self, state: TrainingState, exchange: Exchange, capture: GraphCapture) -> None:
        self.optimizer, self.exchange, flat = state.optimizer, exchange, state.flat
        piece = exchange.options.owned[exchange.group.rank]
        names = [name for name, span in flat.spans().items() if span in piece]
        self.optimizer.restrict_to(names)
        self._gradients = [flat.gradient[span] for span in piece]
        self._capture = capture
        state.owners = exchange.group

    def load_gradient(self) -> float:
        """Hands the optimizer its part, and returns the norm over all owners. Collective."""
        optimizer, gradients = self.optimizer, self._gradients
        for_covariances = optimizer.rule.takes_covariances(optimizer.updates + 1)

        def load() -> Sequence[Tensor]:
            concatenate(gradients, out=optimizer.own.gradient)
            return [optimizer.load(for_covariances)]

        work = Work((optimizer.own, for_covariances), load, lambda: optimizer.rule.buffers)
        (norm,) = self._capture.run(work) if self._capture.is_on else load()
        return float(np.sqrt(np.square(self.exchange.group.stack(on_host(norm))).sum()))

    def share_step(self) -> None:
        """Leaves all owners' steps in the flat gradient. Collective."""
        self.exchange.share(self.optimizer.own.gradient)
