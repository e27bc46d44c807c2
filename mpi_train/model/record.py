"""What a model says about its own training. It is saved in the model's file."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from ase.data import atomic_numbers, chemical_symbols
from ase.formula import Formula

from mpi_train.config.accept import Doubts
from mpi_train.errors import InputError
from mpi_train.records import Integers

# eV/Å. At this drift, force errors on other materials have grown by about a fifth.
DRIFT_LIMIT = 0.045


def outweighs_drift(start_error: float, error: float, metric: str) -> bool:
    """Whether a gain on the user's data is so large that it comes first, as for another functional.

    The error must halve, and the forces must have had to change by more than the limit anyway.
    """
    return start_error - error > max(start_error / 2, DRIFT_LIMIT * (metric == "mae_f"))


class LastRound(NamedTuple):
    optimizer: str
    lr: float
    frames: tuple[int, ...]  # checksums of a sample of the training frames


@dataclass(frozen=True)
class TrainingRecord:
    """The default is for a file without a record, such as a release."""

    # Name and SHA-256 of each round's starting model, the latest last.
    started_from: tuple[tuple[str, str], ...] = ()
    # Atomic numbers that the model has seen, in pretraining too. None stands for all.
    known_elements: tuple[int, ...] | None = None
    # Atomic numbers, and reduced formulas, in the training data of all rounds on record.
    trained_elements: tuple[int, ...] = ()
    compositions: tuple[str, ...] = ()
    # Those whose energies the present reference energies reproduce. Another code's drop out.
    fitted_compositions: tuple[str, ...] = ()
    last_round: LastRound | None = None
    drift: float = 0.0  # eV/Å, on other materials, in all rounds that have measured it
    # Past DRIFT_LIMIT, the atomic numbers that it still serves. Otherwise empty.
    served_elements: tuple[int, ...] = ()
    # Of a model that has weights for some elements only. They are part of its shape, so not saved.
    types: tuple[int, ...] = ()

    @property
    def has_forgotten(self) -> bool:
        return self.served_elements not in ((), self.known_elements)

    def with_drift(self, drift: float, elements: Iterable[int]) -> "TrainingRecord":
        """After a round on these elements. Rounds drift independently, so the squares add."""
        total, served = math.hypot(self.drift, drift), set(elements)
        if drift <= DRIFT_LIMIT:  # so this round has spared what the earlier ones learned
            served.update(self.served_elements or self.trained_elements)
        is_past = total > DRIFT_LIMIT
        return replace(self, drift=total, served_elements=tuple(sorted(served)) * is_past)

    def unseen(self, numbers: Integers) -> list[int]:
        if self.known_elements is None:
            return []
        return np.setdiff1d(numbers, self.known_elements).tolist()

    def as_plain_values(self) -> dict[str, Any]:
        known = self.known_elements
        return {
            "started_from": [{"name": name, "sha256": sha} for name, sha in self.started_from],
            "known_elements": None if known is None else _symbols(known),
            "trained_elements": _symbols(self.trained_elements),
            "compositions": list(self.compositions),
            "fitted_compositions": list(self.fitted_compositions),
            "last_round": self.last_round and self.last_round._asdict(),
            "drift": self.drift,
            "served_elements": _symbols(self.served_elements),
        }

    @classmethod
    def from_plain_values(cls, stored: dict[str, Any]) -> "TrainingRecord":
        """Raises KeyError, TypeError or ValueError for what `as_plain_values` did not write."""
        known, last = stored["known_elements"], stored.get("last_round")
        return cls(
            tuple((str(start["name"]), str(start["sha256"])) for start in stored["started_from"]),
            None if known is None else _numbers(known),
            _numbers(stored["trained_elements"]),
            _formulas(stored["compositions"]),
            _formulas(stored["fitted_compositions"]),
            last and LastRound(str(last["optimizer"]), float(last["lr"]), tuple(last["frames"])),
            float(stored.get("drift", 0.0)),
            _numbers(stored.get("served_elements", ())),
        )


def require_seen_elements(
    record: TrainingRecord, numbers: Integers, subject: str, doubts: Doubts
) -> None:
    """`subject` has the atoms, and begins the message."""
    if record.types and len(others := np.setdiff1d(numbers, record.types)):
        raise InputError(
            f"{subject} has {' '.join(_symbols(others))}, but the model has weights only for "
            f"{' '.join(_symbols(record.types))}. Train one on these elements too."
        )
    if unseen := record.unseen(numbers):
        doubts.refuse(
            "unseen_elements",
            f"{subject} has {' '.join(_symbols(unseen))}, but the model is trained only on "
            f"{' '.join(_symbols(record.known_elements or ()))}, so its predictions mean nothing "
            "there.",
            "Train on these elements too, or start from a released model.",
        )
    elif record.has_forgotten and len(others := np.setdiff1d(numbers, record.served_elements)):
        doubts.refuse(
            "unseen_elements",
            f"{subject} has {' '.join(_symbols(others))}, but the model was fine-tuned on "
            f"{' '.join(_symbols(record.served_elements))}, and has forgotten other materials: "
            f"its drift is {1e3 * record.drift:.0f} meV/Å, and the limit {1e3 * DRIFT_LIMIT:.0f}.",
            "Use a released model for these elements, or fine-tune on them too.",
        )


def atom_counts(formula: str) -> dict[int, int]:
    """By atomic number."""
    return {atomic_numbers[symbol]: count for symbol, count in Formula(formula).count().items()}


def _symbols(numbers: Iterable[int]) -> list[str]:
    return [chemical_symbols[number] for number in numbers]


def _numbers(symbols: Iterable[str]) -> tuple[int, ...]:
    return tuple(atomic_numbers[symbol] for symbol in symbols)


def _formulas(stored: Iterable[str]) -> tuple[str, ...]:
    if not all(sum(atom_counts(str(formula)).values()) for formula in stored):
        raise ValueError("a formula has no atoms")
    return tuple(map(str, stored))
