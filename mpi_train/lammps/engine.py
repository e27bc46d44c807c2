"""What the two ways into LAMMPS have in common."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from mpi_train.errors import RunError
from mpi_train.evaluation.pieces import DomainPredictor
from mpi_train.parallel.group import Group
from mpi_train.records import Floats, Integers


class LammpsError(RunError):
    """LAMMPS has refused a command, or has failed in it."""


class Quit(Exception):
    """The input has asked LAMMPS to end."""

    def __init__(self, status: int) -> None:
        self.status = status


class Engine(ABC):
    """A LAMMPS that takes commands. Every method is collective within `group`."""

    group: Group
    is_pair_style: bool  # to LAMMPS. Otherwise the model is a fix, which not every command sees.

    @abstractmethod
    def call(self, method: str, *arguments: Any) -> Any:
        """A method of LAMMPS's Python class."""

    @abstractmethod
    def expand(self, text: str) -> str:
        """With the values of its variables."""

    @abstractmethod
    def masses(self) -> list[float]:
        """By atom type, in u. Empty if each atom has its own."""

    @abstractmethod
    def style(self, cutoff: float) -> list[str]:
        """The words of `pair_style` that stand for the model."""

    @abstractmethod
    def coefficients(self, types: int) -> list[str]:
        """The words that follow `pair_coeff * *` for that style."""

    @abstractmethod
    def use(self, predictor: DomainPredictor | None, numbers: Integers) -> None:
        """`numbers` are atomic numbers by LAMMPS's atom type. None takes the model away."""

    def prepare(self, words: list[str]) -> list[str]:
        """Comes before each command that `Translator` reads, and may change it."""
        return words

    def command(self, text: str) -> None:
        self.call("command", text)


def require_finite(energies: Floats, slopes: Floats) -> None:
    if not np.isfinite(energies.sum() + slopes.sum()):
        raise RunError(
            "The model's energy or forces are not finite numbers. Look for atoms that overlap, "
            "and for a time step that is too long."
        )
