"""Hosts step on their own and synchronize only now and then, as in DiLoCo (arXiv:2311.08105).

The mean of the hosts' changes is then the gradient of the outer optimizer. Within a host, ranks
still sum their gradients at every step.
"""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
import torch

from mpi_train.parallel.exchange import Exchange, ExchangeOptions
from mpi_train.parallel.replicas import Replicas
from mpi_train.parallel.world import World
from mpi_train.records import Floats, Integers
from mpi_train.step.planning import Plan
from mpi_train.step.synchronous import ByRank, Requests, Stepper, share_status


class RoundStatus(NamedTuple):
    work: ByRank  # the rank's structures, their cost, and the seconds that it computed
    requests: ByRank
    checksum: ByRank  # of the weights before the round
    skipped_in_a_row: ByRank
    tallies: ByRank  # from the first rank of each host


class LocalSteps:
    def __init__(self, world: World, stepper: Stepper, options: ExchangeOptions) -> None:
        self.world, self.stepper = world, stepper
        self.state, self.speeds, self.timer = stepper.state, stepper.speeds, stepper.timer
        self._replicas = Replicas(world, self.state.flat.weights)
        self._change = torch.zeros_like(self.state.flat.weights)
        self.exchange = Exchange(world, stepper.device, self._change, options)

    def take(
        self, batches: Sequence[Integers], requests: Callable[[], Requests]
    ) -> Iterator[Requests]:
        """An epoch's rounds are about equally long. Their ends stay if a run is continued."""
        settings, plans = self.state.settings, self.stepper.planner.plans(batches)
        first, steps = self.state.progress.step, settings.steps_per_epoch
        rounds = math.ceil(steps / settings.sync_every)
        ends = [math.ceil(steps * (number + 1) / rounds) - first for number in range(rounds)]
        for start, end in pairwise([0, *(end for end in ends if end > 0)]):
            yield self._round(islice(plans, end - start), requests)

    def _round(self, plans: Iterable[Plan], requests: Callable[[], Requests]) -> Requests:
        """If it fails, the weights and the progress are as after the last round."""
        state, optimizer, progress = self.state, self.state.optimizer, self.state.progress
        before = copy.copy(progress)
        start, averaged = state.flat.weights.clone(), optimizer.averaged_weights.clone()
        try:
            checksum = self._replicas.checksum()
            work = self.world.each(lambda: self._work_alone(plans))
            with self.timer("waiting"):
                tallies = self.world.host.is_root * (progress.tallies() - before.tallies())
                own = RoundStatus(work, requests(), checksum, progress.skipped_in_a_row, tallies)
                status = share_status(self.world, own)
            structures, costs, seconds = status.work.T
            with self.timer("exchange"):
                # A rank counts for as much of the data as it has seen.
                torch.sub(start, state.flat.weights, out=self._change)
                self._change.mul_(structures[self.world.rank] / structures.sum())
                self.exchange.finish()
                state.flat.weights.copy_(start)
                self._replicas.align(status.checksum)
        except BaseException:
            state.flat.weights.copy_(start)
            optimizer.averaged_weights.copy_(averaged)
            progress.step, progress.skipped_in_a_row = before.step, before.skipped_in_a_row
            progress.set_tallies(before.tallies())
            raise
        self.exchange.allreduce.commit()
        self.speeds.note_step(costs, seconds)
        progress.set_tallies(before.tallies() + status.tallies.sum(axis=0))
        progress.skipped_in_a_row = int(status.skipped_in_a_row.max())
        with self.timer("optimizer"):
            self._outer_step(averaged, progress.step - before.step)
        return Requests.of_any(status.requests)

    def _work_alone(self, plans: Iterable[Plan]) -> Floats:
        work, rank = np.zeros(3), self.world.host.rank
        for plan in plans:
            status, (_, ranks, _, costs) = self.stepper.step(plan, Requests), plan.division
            work += (ranks == rank).sum(), costs[rank], status.seconds[rank]
        return work

    def _outer_step(self, averaged: torch.Tensor, steps: int) -> None:
        state = self.state
        state.outer.step(self._change, state.settings.outer_lr, state.settings.outer_momentum)
        decay = state.optimizer.averaging_decay(state.steps_taken) ** steps
        state.optimizer.averaged_weights.copy_(averaged.lerp_(state.flat.weights, 1 - decay))
