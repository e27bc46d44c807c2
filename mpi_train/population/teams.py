"""The tensors of the members that this rank trains, and their way to other ranks."""

import copy
import io
from typing import Any

import torch

from mpi_train.files import load_torch_file, torch_bytes
from mpi_train.parallel.world import World
from mpi_train.population.layout import lay_out
from mpi_train.step.state import TrainingState

Packed = dict[str, Any]  # a member's snapshot, with its "hosts" and its "reference_energies"


def pack(state: TrainingState, hosts: list[dict[str, Any]]) -> Packed:
    own = {"hosts": hosts, "reference_energies": torch.from_numpy(state.model.reference_energies)}
    return copy.deepcopy(state.snapshot() | own)


def unpack(state: TrainingState, packed: Packed) -> None:
    state.restore(packed)
    # In place, since the batches are built from this array.
    state.model.reference_energies[:] = packed["reference_energies"].numpy()


class Team:
    """One state on the device serves all of a team's members. The others wait on the host."""

    def __init__(self, world: World, members: int, state: TrainingState) -> None:
        """Collective."""
        self.world, self.state = world, state
        self.layout = lay_out(world.host_of_rank, members)
        self.members = self.layout.members_of(world.rank)
        self.ranks = world.team(self.members[0])
        self._waiting: dict[int, Packed] = {}
        self._on_device: int | None = None

    def put(self, member: int, packed: Packed) -> None:
        self._waiting[member] = packed
        if member == self._on_device:
            self._on_device = None

    def bring(self, member: int) -> None:
        """Into `state`."""
        if member != self._on_device:
            self.vacate()
            packed, ranks = self._waiting.pop(member), self.ranks
            unpack(self.state, packed)
            host = ranks.host_of_rank[ranks.rank]
            self.state.restore_host(packed["hosts"], host, ranks.host_count)
            self._on_device = member

    def vacate(self) -> None:
        """Frees `state` for other uses. The team's other ranks need not do the same."""
        if self._on_device is not None:
            # A host's own tensors are restored from its place in the list.
            own = self.state.host_snapshot()
            hosts = [own] * self.ranks.host_count if own else []
            self._waiting[self._on_device], self._on_device = pack(self.state, hosts), None

    def copy(self, parent: int, child: int, keeps_best_model: bool) -> None:
        """Collective over the world."""
        content = self._send(parent, self.layout.ranks_of(child)[0])
        if child in self.members:
            packed = _decoded(self.ranks.broadcast_bytes(content))
            if keeps_best_model:
                self.vacate()
                packed["tensors"]["best_weights"] = self._waiting[child]["tensors"]["best_weights"]
            self.put(child, packed)

    def gather(self) -> list[Packed]:
        """Collective over the world. All members on rank 0, and nothing elsewhere."""
        contents = [self._send(member, 0) for member in range(self.layout.size)]
        return [_decoded(content) for content in contents if content]

    def _send(self, member: int, target: int) -> bytes:
        """Point to point, so that it crosses the network once. Empty except on `target`."""
        content, source = b"", self.layout.ranks_of(member)[0]
        if member in self.members:
            self.bring(member)
            own = self.state.host_snapshot() if self.ranks.host.is_root else None
            hosts = [part for part in self.ranks.gather(own) if part]
            content = torch_bytes(pack(self.state, hosts)) if self.ranks.is_root else b""
        return self.world.pass_bytes(content, source, target)


def _decoded(content: bytes) -> Packed:
    return load_torch_file(io.BytesIO(content), "a member's state")
