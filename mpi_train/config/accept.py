"""Doubts that are refused unless the user accepts them by name, with --accept."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from mpi_train.config.option import free_option, known_names, setting
from mpi_train.console import logger
from mpi_train.errors import InputError

# Name: what accepting it does, in words that follow "--accept NAME".
DOUBTS = {
    "asymmetric_stress": "uses its symmetric part",
    "charge_or_spin": "fits one model to them all",
    "density": "uses the structure as it is",
    "energy_offsets": "uses the energies as they are",
    "energy_outliers": "uses them as they are",
    "frame_parameters": "trains without them",
    "impossible_forces": "uses them as they are",
    "impossible_stress": "uses it as it is",
    "isolated_atoms": "goes on without the isolated atoms",
    "label_scale": "uses the labels as they are",
    "large_forces": "gives them their full weight",
    "masses": "runs LAMMPS with these masses",
    "mixed_settings": "uses the energies as they are",
    "nep_prediction": "trains all the same",
    "periodicity": "uses the structure as it was read",
    "re_normalize": "goes on all the same",
    "reference_energies": "uses the given values all the same",
    "stress_order": "uses the stresses as they are",
    "uncertain_offsets": "shifts them by that estimate",
    "units": "goes on with that unit",
    "unread_files": "goes on without such files",
    "unread_labels": "goes on without that label",
    "unseen_elements": "goes on all the same",
}


@dataclass(frozen=True, kw_only=True)
class AcceptOptions:
    """Doubts"""

    accept: tuple[str, ...] = free_option(
        (),
        f"Go on despite these doubts, which a message names: {', '.join(DOUBTS)}.",
        choices=tuple(DOUBTS),
    )


def checked_names(names: str | Iterable[str]) -> tuple[str, ...]:
    """As DOUBTS spells them."""
    return known_names([names] if isinstance(names, str) else names, DOUBTS, setting("accept"))


@dataclass
class Doubts:
    """Decides each doubt that comes up, and keeps what a summary should list."""

    accept: tuple[str, ...]  # the names that the user gave
    accepted: list[str] = field(default_factory=list)  # those of them that came up
    warnings: list[str] = field(default_factory=list)
    only_warns: bool = False  # for a run that began before its data was read as it is now

    def refuse(self, name: str, cause: str, mend: str) -> None:
        """Returns only if the doubt is accepted. `cause` and `mend` are whole sentences."""
        if self._accepts(name, cause):
            return
        if not self.only_warns:
            raise InputError(f"{cause} {mend} Otherwise, {setting('accept', name)} {DOUBTS[name]}.")
        self.warn(f"{cause} {mend} This run goes on, but a new one would be refused.")

    def should_mend(self, name: str, cause: str, mend: str) -> bool:
        """For a doubt that the program mends by itself, as `mend` says, unless it is accepted."""
        if self._accepts(name, cause):
            return False
        self.warn(f"{cause} {mend} In a new run, --accept {name} {DOUBTS[name]}.")
        return True

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            logger.warning(message)

    def _accepts(self, name: str, cause: str) -> bool:
        if name not in self.accept:
            return False
        if name not in self.accepted:
            self.accepted.append(name)
        self.warn(f"{cause} Accepted as {name}.")
        return True
