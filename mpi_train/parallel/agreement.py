"""Ranks are one job, or are refused: they must be joined by MPI, and run one code and command."""

from __future__ import annotations

import hashlib
import socket
from pathlib import Path

import mpi_train
from mpi_train.errors import InputError
from mpi_train.launcher import sign_of_other_ranks
from mpi_train.parallel.library import MPI

CODE_SUFFIXES = (".py", ".h", ".cpp")


class LaunchedApart(InputError):
    """MPI does not join the launcher's processes, so none can speak for the others."""


def require_joined(comm: MPI.Intracomm, library: str) -> None:
    if comm.Get_size() > 1 or not (sign := sign_of_other_ranks()):
        return
    ranks, variable = sign
    advice = (
        "torchrun and its like do not start MPI: use launch/tcp.sh or mpirun. If this process is "
        "meant to run alone, unset RANK and WORLD_SIZE"
        if variable in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
        else f"mpi4py has loaded {library}: use that library's mpirun, or srun --mpi=pmix, or "
        "point MPI4PY_LIBMPI to the launcher's libmpi.so"
    )
    raise LaunchedApart(
        f"The launcher started {ranks} ranks ({variable}), but MPI reports 1, so each would work "
        f"alone. {advice}."
    )


def require_same_program(comm: MPI.Intracomm, command: str) -> None:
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
