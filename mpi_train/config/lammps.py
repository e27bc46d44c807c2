"""The options of `lammps`. Flags with one dash are LAMMPS's own."""

import itertools
import re
import shlex
from dataclasses import dataclass

from mpi_train.config.accept import AcceptOptions
from mpi_train.config.hardware import HardwareOptions
from mpi_train.config.option import check_values, option
from mpi_train.config.run import STALL_TIMEOUT
from mpi_train.errors import InputError

REFUSED_FLAGS = {
    ("-kokkos", "-k"): "The model chooses its card by --device, and needs no Kokkos.",
    ("-mpicolor", "-m", "-mdi"): "All ranks of the job must run this command.",
}


@dataclass(frozen=True, kw_only=True)
class LammpsOptions:
    """LAMMPS"""

    lmp_flags: str | None = option(
        None,
        "The flags of `lmp`. They can also be given as they are, such as `-in FILE -var T 300`.",
    )
    coupling: str = option(
        "auto",
        "How LAMMPS takes the model: as a `pair` style, which needs ML-IAP with Python and our "
        "MPI, or as a `fix`, which any build can.",
        choices=("auto", "pair", "fix"),
    )
    stall_timeout: float = option(
        STALL_TIMEOUT,
        "Give up on a silent or stuck rank after this long.",
        duration=True,
        at_least=1,
    )


@dataclass(frozen=True, kw_only=True)
class LammpsConfig(LammpsOptions, AcceptOptions, HardwareOptions):
    """Run a LAMMPS input in which `pair_style mpi_train` is the model."""

    def __post_init__(self) -> None:
        check_values(self)
        self.check_kernels()
        for flags, reason in REFUSED_FLAGS.items():
            for flag in set(flags) & set(self.arguments):
                raise InputError(f"{flag} cannot be used. {reason}")
        if self.arguments[-1:] in (["-in"], ["-i"]):
            raise InputError("-in needs a file.")

    @property
    def arguments(self) -> list[str]:
        try:
            return shlex.split(self.lmp_flags or "")
        except ValueError as error:
            raise InputError(f"--lmp_flags cannot be split into words: {error}.") from None

    @property
    def input_file(self) -> str | None:
        """None is the standard input."""
        pairs = itertools.pairwise(self.arguments)
        return next(reversed([file for flag, file in pairs if flag in ("-in", "-i")]), None)


def with_lmp_flags_joined(words: list[str]) -> list[str]:
    """A flag with one dash, and the words that follow it, become part of --lmp_flags."""
    ours: list[str] = []
    theirs: list[str] = []
    target = ours
    for word in words:
        if word.startswith("--"):
            target = ours
        elif re.fullmatch(r"-[a-z]\w*", word):
            target = theirs
        target.append(word)
    if theirs and any(re.match("--lmp[-_]flags", word) for word in ours):
        raise InputError(f"{theirs[0]} is given beside --lmp_flags. Give all of them in one way.")
    return [*ours, f"--lmp_flags={shlex.join(theirs)}"] if theirs else ours
