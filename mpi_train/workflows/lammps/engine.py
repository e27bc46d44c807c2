"""What the two ways into LAMMPS have in common."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from mpi_train.data.moving_neighbours import SKIN, MovingNeighbours
from mpi_train.errors import RunError
from mpi_train.inference.pieces import DomainPredictor
from mpi_train.parallel.group import Group
from mpi_train.records import Floats, Integers, Origin
from mpi_train.workflows.lammps.pair_style import SubStyle

ORIGIN = Origin("LAMMPS's structure", 0)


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
    def masses(self) -> list[float]:
        """By atom type, in u. Empty if each atom has its own."""

    @abstractmethod
    def styles(self, cutoff: float) -> list[SubStyle]:
        """Those that stand for the model."""

    @abstractmethod
    def use(self, predictor: DomainPredictor | None, numbers: Integers, factor: str = "1") -> None:
        """None takes the model away. `numbers` are atomic numbers by LAMMPS's atom type, and
        `factor` is the model's in `hybrid/scaled`."""

    def prepare(self, words: list[str]) -> list[str]:
        """Comes before each command that `Translator` reads, and may change it."""
        return words

    def is_prepared_for(self, words: list[str]) -> bool:
        """Whether LAMMPS may carry out the command by itself, and so without `prepare`."""
        return True

    def expand(self, text: str) -> str:
        """With the values of its variables."""
        return self.call("expand", text) or ""

    def command(self, text: str) -> None:
        self.call("command", text)


def neighbours_for(predictor: DomainPredictor) -> MovingNeighbours:
    """Monte Carlo tries places that overlap, so those are not refused."""
    return MovingNeighbours(predictor.cutoff, SKIN, min_distance=0)


def require_finite(energies: Floats, slopes: Floats) -> None:
    if not np.isfinite(energies.sum() + slopes.sum()):
        raise RunError(
            "The model's energy or forces are not finite numbers. Look for atoms that overlap, "
            "and for a time step that is too long."
        )
