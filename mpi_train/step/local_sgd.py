"""Hosts step on their own and meet only now and then, as in DiLoCo (arXiv:2311.08105).

At a meeting, the mean of the hosts' changes is the gradient of the outer optimizer. Within a host,
ranks still sum their gradients at every step.
"""

import copy
from collections.abc import Callable, Iterable

import numpy as np
import torch

from mpi_train.parallel.exchange import Exchange, ExchangeOptions
from mpi_train.parallel.replicas import Replicas
from mpi_train.parallel.world import World
from mpi_train.records import Floats
from mpi_train.step.synchronous import Plan, Requests, Stepper


class LocalSteps:
    def __init__(self, world: World, stepper: Stepper, options: ExchangeOptions) -> None:
        self.world, self.stepper, self.state = world, stepper, stepper.state
        self.length = self.state.config.sync_every  # steps between meetings
        self._replicas = Replicas(world, self.state.flat.weights)
        self._change = torch.zeros_like(self.state.flat.weights)
        self.exchange = Exchange(world, stepper.local.passes.device, self._change, options)

    def take(self, plans: Iterable[Plan], requests: Callable[[], Requests]) -> Requests:
        """Collective. If it fails, the weights and the progress are as at the last meeting."""
        state, optimizer = self.state, self.state.optimizer
        progress = state.progress
        before = copy.copy(progress)
        start, averaged = state.flat.weights.clone(), optimizer.averaged_weights.clone()
        try:
            checksum = self._replicas.checksum()
            work = self.world.each(lambda: self._work_alone(plans))
            with self.stepper.timer("waiting"):
                is_leader = self.world.host.is_root
                tallies = is_leader * (progress.tallies() - before.tallies())
                flags = [checksum, progress.skipped_in_a_row]
                rows = self.world.stack(np.concatenate([work, requests(), flags, tallies]))
            structures, costs, seconds, stop, save, checksums, in_a_row = rows.T[:7]
            with self.stepper.timer("exchange"):
                # A rank counts for as much of the data as it has seen.
                torch.sub(start, state.flat.weights, out=self._change)
                self._change.mul_(structures[self.world.rank] / structures.sum())
                self.exchange.finish()
                state.flat.weights.copy_(start)
                self._replicas.align(checksums)
        except BaseException:
            state.flat.weights.copy_(start)
            optimizer.averaged_weights.copy_(averaged)
            vars(progress).update(vars(before))
            raise
        self.exchange.wire.commit()
        self.stepper.speeds.note_step(costs, seconds)
        progress.set_tallies(before.tallies() + rows[:, 7:].sum(axis=0))
        progress.skipped_in_a_row = int(in_a_row.max())
        with self.stepper.timer("optimizer"):
            self._outer_step(averaged, progress.step - before.step)
        return Requests(bool(stop.any()), bool(save.any()))

    def _work_alone(self, plans: Iterable[Plan]) -> Floats:
        """This rank's structures, their cost, and the seconds that it computed."""
        work, rank = np.zeros(3), self.world.host.rank
        for plan in plans:
            reports = self.stepper.step(plan, Requests)
            work += len(plan.share.structures), reports.cost[rank], reports.seconds[rank]
        return work

    def _outer_step(self, averaged: torch.Tensor, steps: int) -> None:
        state = self.state
        assert state.outer is not None
        state.outer.step(self._change, state.config.outer_lr, state.config.outer_momentum)
        decay = state.optimizer.averaging_decay(state.steps_taken) ** steps
        state.optimizer.averaged_weights.copy_(averaged.lerp_(state.flat.weights, 1 - decay))
