"""Hosts step on their own and synchronize only now and then, as in DiLoCo (arXiv:2311.08105).

Each takes whole batches of its own, as many as its speed allows. The mean of the hosts' changes is
then the gradient of the outer optimizer. Within a host, ranks still sum their gradients at every
step.
"""

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from mpi_train.data.shards import cost_of, share_in_order
from mpi_train.parallel.exchange import Exchange, ExchangeOptions
from mpi_train.parallel.replicas import Replicas
from mpi_train.parallel.world import World
from mpi_train.records import Floats, Integers
from mpi_train.step.planning import Speeds
from mpi_train.step.synchronous import ByRank, Requests, Stepper, share_status

GAIN_POWER_UNDER_DRIFT = 0.7


class RoundStatus(NamedTuple):
    seconds: ByRank  # of the local steps
    requests: ByRank
    checksum: ByRank  # of the weights before the round
    skipped_in_a_row: ByRank
    tallies: ByRank  # from the first rank of each host


class LocalSteps:
    def __init__(self, world: World, stepper: Stepper, options: ExchangeOptions) -> None:
        self.world, self.stepper = world, stepper
        self.state, self.timer, settings = stepper.state, stepper.timer, stepper.state.settings
        self._speeds = Speeds(world.host_count, settings.balance == "speed", settings.host_speeds)
        self._replicas = Replicas(world, self.state.flat.weights)
        self._change = torch.zeros_like(self.state.flat.weights)
        self.exchange = Exchange(world, stepper.device, self._change, options)

    @property
    def speeds(self) -> Floats:
        hosts = self.world.host_of_rank
        return (self._speeds.relative / np.bincount(hosts))[hosts]

    def take(
        self, batches: Sequence[Integers], requests: Callable[[], Requests]
    ) -> Iterator[Requests]:
        """An epoch's rounds are about equally long. Their ends stay if a run is continued."""
        settings = self.state.settings
        first, steps = self.state.progress.step, settings.steps_per_epoch
        rounds = math.ceil(steps / settings.sync_every)
        ends = [math.ceil(steps * (number + 1) / rounds) - first for number in range(rounds)]
        for start, end in pairwise([0, *(end for end in ends if end > 0)]):
            yield self._round(batches[start:end], requests)

    def _round(self, batches: Sequence[Integers], requests: Callable[[], Requests]) -> Requests:
        """If it fails, the weights and the progress are as after the last round."""
        state, optimizer, progress = self.state, self.state.optimizer, self.state.progress
        world, before = self.world, copy.copy(progress)
        start, averaged = state.flat.weights.clone(), optimizer.averaged_weights.clone()
        frames = np.concatenate(batches)
        costs = cost_of(self.stepper.planner.dataset, frames)
        shares = share_in_order(costs, self._speeds.relative)
        own = frames[shares[world.host_of_rank[world.rank]]]
        try:
            checksum = self._replicas.checksum()
            seconds = world.each(lambda: self._work_alone(own, len(batches)), in_teams=True)
            with self.timer("waiting"):
                tallies = world.host.is_root * (progress.tallies() - before.tallies())
                status = RoundStatus(
                    seconds, requests(), checksum, progress.skipped_in_a_row, tallies
                )
                status = share_status(world, status)
            with self.timer("exchange"):
                # A host counts for as much of the data as it has seen. All its ranks are summed.
                torch.sub(start, state.flat.weights, out=self._change)
                self._change.mul_(len(own) / len(frames) / world.host.size)
                self.exchange.finish()
                state.flat.weights.copy_(start)
                self._replicas.align(status.checksum)
        except BaseException:
            state.flat.weights.copy_(start)
            optimizer.averaged_weights.copy_(averaged)
            progress.step, progress.skipped_in_a_row = before.step, before.skipped_in_a_row
            progress.set_tallies(before.tallies())
            raise
        progress.step = before.step + len(batches)
        progress.set_tallies(before.tallies() + status.tallies.sum(axis=0))
        progress.skipped_in_a_row = int(status.skipped_in_a_row.max())
        by_host = np.bincount(world.host_of_rank, status.seconds) / np.bincount(world.host_of_rank)
        self._speeds.note_step(np.array([costs[share].sum() for share in shares], float), by_host)
        with self.timer("optimizer"):
            self._outer_step(averaged, len(batches))
        return Requests.of_any(status.requests)

    def _work_alone(self, frames: Integers, steps: int) -> float:
        """Its own steps go through the schedule of the round's `steps`. Returns their seconds."""
        progress, began = self.state.progress, time.perf_counter()
        first, batch_size = progress.step, self.state.settings.batch_size / self.world.host_count
        count = min(max(round(len(frames) / batch_size), 1), len(frames))
        batches = np.array_split(frames, count) if count else []
        self.state.local_rate_factor = self._gains()[0]
        try:
            for number, plan in enumerate(self.stepper.planner.plans(batches)):
                progress.step = first + number * steps // count
                self.stepper.step(plan, Requests)
        finally:
            self.state.local_rate_factor = 1.0  # the other hosts may be lost
        self.stepper.device.synchronize()
        return time.perf_counter() - began

    def _outer_step(self, averaged: torch.Tensor, steps: int) -> None:
        """The average takes the hosts' mean, since the momentum carries the weights beyond it."""
        state, hosts = self.state, self.world.host_count
        decay = state.optimizer.averaging_decay(hosts * state.steps_taken) ** (hosts * steps)
        averaged.lerp_(state.flat.weights - self._change, 1 - decay)
        state.optimizer.averaged_weights.copy_(averaged)
        state.outer.step(self._change, state.settings.outer_lr, self._momentum(steps))

    def _gains(self) -> tuple[float, float]:
        """How much further than its own steps a round should go: by the rate, and by momentum.

        The mean of the hosts' changes should go as far as all their steps in a row. Where the drift
        is what limits a run, somewhat less is better.
        """
        settings, progress, hosts = self.state.settings, self.state.progress, self.world.host_count
        is_held = settings.drift_target and progress.refines_the_start(settings, progress.epoch)
        wanted = hosts ** (GAIN_POWER_UNDER_DRIFT if is_held else 1)
        by_rate = min(wanted, max(settings.highest_local_rate / settings.lr, 1))
        return by_rate, wanted / by_rate

    def _momentum(self, steps: int) -> float:
        """It fades with the rate, since the last steps could not mend what it does.

        Over rounds that are short beside the steps' own momentum, the two would swing together.
        """
        state, settings = self.state, self.state.settings
        if settings.outer_momentum is not None:
            return settings.outer_momentum
        lacking = 1 - 1 / self._gains()[1]
        past, coming = (
            state.learning_rate(state.steps_taken + n) for n in (-steps // 2, steps // 2)
        )
        fading = min(max(coming / past, 0), 1) if past > 0 else 0.0
        return lacking * (1 - settings.soap_momentum**steps) * fading
