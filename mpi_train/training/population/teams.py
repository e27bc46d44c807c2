"""Which ranks train which members, and the way of the members' tensors between them.

A team is the ranks that take a member's steps together.
"""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from mpi_train.config.resolved import Settings
from mpi_train.optim.flat import StateTensors
from mpi_train.parallel.world import World
from mpi_train.run_folder.checkpoints import SavedTensors, Snapshot
from mpi_train.step.progress import Progress
from mpi_train.step.state import TrainingState


class Layout(NamedTuple):
    teams: list[list[int]]  # each one's ranks, ascending
    size: int  # members

    def ranks_of(self, member: int) -> list[int]:
        return self.teams[member % len(self.teams)]

    def members_of(self, rank: int) -> list[int]:
        """Several only where the rank is a team of its own, and takes them in turn."""
        return [member for member in range(self.size) if rank in self.ranks_of(member)]


def lay_out(host_of_rank: Sequence[int], members: int) -> Layout:
    ranks = len(host_of_rank)
    if ranks <= members:
        return Layout([[rank] for rank in range(ranks)], members)
    hosts = [
        [rank for rank in range(ranks) if host_of_rank[rank] == host]
        for host in sorted(set(host_of_rank))
    ]
    teams = (
        _parts_of_hosts(hosts, members) if len(hosts) <= members else _whole_hosts(hosts, members)
    )
    # All wait for the smallest team, so very unequal hosts are better cut across.
    if 2 * min(map(len, teams)) < ranks // members:
        teams = _cut([rank for host in hosts for rank in host], members)
    return Layout(sorted(map(sorted, teams)), members)


def _parts_of_hosts(hosts: list[list[int]], members: int) -> list[list[int]]:
    sizes, counts = np.array([len(host) for host in hosts]), np.ones(len(hosts), int)
    for _ in range(members - len(hosts)):
        counts[np.argmax(sizes / (counts + 1))] += 1
    return [team for host, count in zip(hosts, counts, strict=True) for team in _cut(host, count)]


def _whole_hosts(hosts: list[list[int]], members: int) -> list[list[int]]:
    teams: list[list[int]] = [[] for _ in range(members)]
    for host in sorted(hosts, key=len, reverse=True):
        min(teams, key=len).extend(host)
    return teams


def _cut(ranks: list[int], count: int) -> list[list[int]]:
    return [part.tolist() for part in np.array_split(ranks, count)]


def member_snapshot(
    state: TrainingState, hosts: list[SavedTensors], rule: StateTensors | None = None
) -> Snapshot:
    """A copy, which later steps leave alone."""
    snapshot = state.snapshot(hosts, rule)
    snapshot["reference_energies"] = torch.from_numpy(state.model.reference_energies)
    return copy.deepcopy(snapshot)


class Team:
    """One member at a time is on the device. The others wait on the host, as snapshots.

    Only a team of one rank has several members.
    """

    def __init__(self, world: World, members: int, state: TrainingState) -> None:
        """Lays the members out on the ranks. Collective."""
        self.world, self._state = world, state
        self.layout = lay_out(world.host_of_rank, members)
        self.members = self.layout.members_of(world.rank)
        self.ranks = world.team(self.members[0])
        self._waiting: dict[int, Snapshot] = {}
        self._on_device: int | None = None

    def put(self, member: int, snapshot: Snapshot) -> None:
        self._waiting[member] = snapshot
        if member == self._on_device:
            self._on_device = None

    def load(self, member: int, settings: Settings, progress: Progress) -> None:
        """For its turn. The state gets its tensors, its seed and its progress together."""
        state = self._state
        if member != self._on_device:
            if self._on_device is not None:
                self._waiting[self._on_device] = member_snapshot(state, state.host_snapshots())
            snapshot, self._on_device = self._waiting.pop(member), member
            state.restore(snapshot)
            state.restore_host(snapshot["hosts"], self.ranks)
            # In place, since the batches are built from this array.
            state.model.reference_energies[:] = snapshot["reference_energies"].numpy()
        state.settings, state.progress = settings, progress

    def send(self, member: int, target: int) -> Snapshot | None:
        """Point to point, so that it crosses the network once. Collective over the world."""
        own = self._snapshot_of(member) if member in self.members else None
        return self.world.pass_tensors(own, self.layout.ranks_of(member)[0], target)

    def copy(self, parent: int, child: int, keeps_best_model: bool) -> None:
        """Gives the child its parent's tensors. Collective over the world."""
        received = self.send(parent, self.layout.ranks_of(child)[0])
        if child in self.members:
            snapshot: Snapshot = self.ranks.broadcast_tensors(received)
            if keeps_best_model:
                own = self._snapshot_of(child)["tensors"]["best_weights"]
                snapshot["tensors"]["best_weights"] = own
            self.put(child, snapshot)

    @contextlib.contextmanager
    def predicting_with_best_of(self, member: int) -> Iterator[None]:
        """Within it, every rank's model is that member's best. Collective over the world."""
        state, source = self._state, self.layout.ranks_of(member)[0]
        weights = state.best_weights.to("cpu", copy=True)
        references = state.model.reference_energies.copy()
        if waiting := self._waiting.get(member):
            weights = state.flat.joined(waiting["tensors"]["best_weights"])
            references[:] = waiting["reference_energies"].numpy()
        self.world.broadcast_array(weights.numpy(), source)
        self.world.broadcast_array(references, source)
        with state.predicting_with(weights, references):
            yield

    def _snapshot_of(self, member: int) -> Snapshot:
        """The member's, which is whole on the team's first rank. Collective over the team."""
        if member in self._waiting:
            return self._waiting[member]
        return member_snapshot(self._state, *self._state.gather(self.ranks))
