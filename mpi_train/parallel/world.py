"""All ranks of the job: how they are joined, and how they are spread over hosts."""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

import mpi_train
from mpi_train.errors import InputError, RunError
from mpi_train.launcher import sign_of_other_ranks
from mpi_train.parallel.group import MPI, Group
from mpi_train.records import Floats

T = TypeVar("T")
ULFM_VARIABLE = "OMPI_MCA_mpi_ft_enable"  # which mpirun --with-ft ulfm sets
CODE_SUFFIXES = (".py", ".h", ".cpp")


class LaunchedApart(InputError):
    """MPI does not join the launcher's processes, so none can speak for the others."""


class World(Group):
    def __init__(self, comm: MPI.Intracomm) -> None:
        self.has_lost_ranks = False
        self._form(comm)

    def _form(self, comm: MPI.Intracomm) -> None:
        self._use(comm)
        self._parts: list[MPI.Intracomm] = []
        self._teams: list[World] = []
        with self.communicating():
            self.host = self._part(self._ranks_of_this_host())
            # The first rank of each host speaks for it. The others form a group that is not used.
            self.leaders = self.split(self.host.is_root)
        self.host_names = self.all_gather(socket.gethostname())  # by rank
        self.host_of_rank = self.all_gather(self.host.broadcast(self.leaders.rank))
        self.host_count = max(self.host_of_rank) + 1

    def _ranks_of_this_host(self) -> MPI.Comm:
        """MPI knows this under any launcher. Slurm's variables can be wrong under mpirun."""
        return self.comm.Split_type(MPI.COMM_TYPE_SHARED, key=self.rank)

    def split(self, colour: int = 0) -> Group:
        """The ranks that pass the same colour, with a communicator of their own."""
        with self.communicating() as comm:
            return self._part(comm.Split(colour, key=self.rank))

    def _part(self, comm: MPI.Comm) -> Group:
        part = MPI.Intracomm(comm)
        self._parts.append(part)
        return Group(part)

    def team(self, colour: int) -> World:
        """Like `split`, for ranks that will work as a job of their own."""
        with self.communicating() as comm:
            team = World(MPI.Intracomm(comm.Split(colour, key=self.rank)))
        team.rank_in_job = self.rank
        self._teams.append(team)
        return team

    @contextlib.contextmanager
    def freeing_groups(self) -> Iterator[None]:
        """Frees the groups and teams that are made within it, unless ranks are out of step."""
        parts, teams = len(self._parts), len(self._teams)
        try:
            yield
        except RunError:  # which all ranks raise together
            self._free_from(parts, teams)
            raise
        self._free_from(parts, teams)

    def free(self) -> None:
        self._free_from(0, 0)
        if not self.has_lost_ranks:
            self.comm.Free()

    def _free_from(self, parts: int, teams: int) -> None:
        while len(self._teams) > teams and not self.has_lost_ranks:
            self._teams.pop().free()
        while len(self._parts) > parts and not self.has_lost_ranks:
            self._parts.pop().Free()

    def name_of(self, rank: int) -> str:
        return f"rank {rank} ({self.host_names[rank]})"

    def interrupt(self) -> None:
        """After RanksLost: makes every rank raise it too, whatever it is waiting in."""
        for comm in (self.comm, *self._parts):
            with contextlib.suppress(MPI.Exception, NotImplementedError):
                comm.Revoke()
        for team in self._teams:
            team.interrupt()

    def regroup(self) -> list[str]:
        """After `interrupt`: the survivors become the world. Returns who was lost."""
        names = [self.name_of(rank) for rank in range(self.size)]
        old_rank, self.has_lost_ranks = self.rank, True
        self._form(MPI.Intracomm(self.comm.Shrink()))
        survivors = self.all_gather(old_rank)
        return [name for rank, name in enumerate(names) if rank not in survivors]

    def abort(self, status: int) -> None:
        """For a rank that cannot tell the others. Without it, they would wait for ever."""
        if self.size > 1:
            self.comm.Abort(status)


class LoneWorld(World):
    """This rank alone, for a test or a timing of the step that a job would take. It uses no MPI."""

    def __init__(self) -> None:
        self.rank = self.rank_in_job = 0
        self.size = self.host_count = 1
        self.is_root, self.has_lost_ranks = True, False
        self.host = self.leaders = self
        self.host_names, self.host_of_rank = [socket.gethostname()], [0]
        self._parts, self._teams = [], []

    def split(self, colour: int = 0) -> Group:
        return self

    def all_gather(self, value: T) -> list[T]:
        return [value]

    def stack(self, values: Floats) -> Floats:
        return np.array([values], np.float64)


def is_fault_tolerant() -> bool:
    return os.environ.get(ULFM_VARIABLE, "0").lower() in ("1", "true")


def library_name() -> str:
    name, version = MPI.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def join_world(command: str = "train") -> World:
    """Refuses ranks that MPI does not join, or that run another code or command. Collective."""
    _require_joined(MPI.COMM_WORLD)
    _require_same_program(MPI.COMM_WORLD, command)
    return World(MPI.COMM_WORLD.Dup())


def _require_joined(comm: MPI.Intracomm) -> None:
    if comm.Get_size() > 1 or not (sign := sign_of_other_ranks()):
        return
    ranks, variable = sign
    advice = (
        "torchrun and its like do not start MPI: use launch/tcp.sh or mpirun. If this process is "
        "meant to run alone, unset RANK and WORLD_SIZE"
        if variable in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
        else f"mpi4py has loaded {library_name()}: use that library's mpirun, or srun --mpi=pmix, "
        "or point MPI4PY_LIBMPI to the launcher's libmpi.so"
    )
    raise LaunchedApart(
        f"The launcher started {ranks} ranks ({variable}), but MPI reports 1, so each would work "
        f"alone. {advice}."
    )


def _require_same_program(comm: MPI.Intracomm, command: str) -> None:
    """The job's first collective.

    Every version sends a text and the host's name here, and refuses unless all texts are equal.
    That form must never change, or ranks with older code would hang instead.
    """
    if comm.Get_size() == 1:
        return
    code = f"{mpi_train.__version__} (code {code_digest(Path(mpi_train.__file__).parent)})"
    answers = comm.allgather((f"{code} for {command}", socket.gethostname()))
    codes, commands = zip(*(text.partition(" for ")[::2] for text, _ in answers), strict=True)
    hosts = [host for _, host in answers]
    if len(set(codes)) > 1:
        raise InputError(
            f"The ranks run different versions of mpi_train: {_who_has(codes, hosts)}. Install "
            "the same code on every host, and check that no PYTHONPATH or working directory there "
            "holds another copy."
        )
    if len(set(commands)) > 1:
        raise InputError(
            f"The ranks were given different commands: {_who_has(commands, hosts)}. Give all "
            "ranks the same one."
        )


def code_digest(package: Path) -> str:
    """The same for a checkout and a wheel of it, with either kind of line end."""
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*")):
        name = path.relative_to(package)
        if path.suffix in CODE_SUFFIXES and not any(part.startswith(".") for part in name.parts):
            digest.update(f"\0{name}\0".encode() + path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:10]


def _who_has(values: tuple[str, ...], hosts: list[str]) -> str:
    """Both are by rank. Each host is named with its first rank."""
    holders: dict[str, dict[str, int]] = {}
    for rank, (value, host) in enumerate(zip(values, hosts, strict=True)):
        holders.setdefault(value, {}).setdefault(host, rank)
    return "; ".join(
        f"{value} on " + ", ".join(f"{host} (rank {rank})" for host, rank in ranks.items())
        for value, ranks in holders.items()
    )
