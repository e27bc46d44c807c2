"""Which unit a frame's numbers are in: by its own keys, else by the flags."""

from typing import Any, NamedTuple

from mpi_train.config.reading import ReadOptions
from mpi_train.data.readers.keys import Choice
from mpi_train.data.readers.notes import Fault, quoted
from mpi_train.data.readers.units import KNOWN_UNITS, unit_factor
from mpi_train.errors import InputError
from mpi_train.records import Frame


def check_unit_flags(options: ReadOptions) -> None:
    for quantity, known in KNOWN_UNITS.items():
        unit = getattr(options, f"{quantity}_unit", None)
        if unit and unit_factor(quantity, unit) is None:
            raise InputError(f"--{quantity}_unit is {unit!r}. Use {known}.")


class FrameUnits(NamedTuple):
    options: ReadOptions
    choice: Choice
    info: dict[str, Any]
    are_fixed: bool  # by the format, so that the flags are meant for other files
    frame: Frame

    def factor(self, quantity: str, key: str = "") -> float:
        """To our unit, for the quantity's value under `key`."""
        if self.choice.predicted or self.are_fixed:
            return 1.0
        if factor := self.stated(quantity, key) or self.flagged(quantity):
            return factor
        if quantity == "virial":
            return self.factor("energy")
        if quantity != "forces":
            return 1.0
        # An energy_unit key on its own has always left the forces in eV/Å.
        has_system = self.stated("length") or self.options.length_unit or self.options.energy_unit
        return self.factor("energy") / self.factor("length") if has_system else 1.0

    def flagged(self, quantity: str) -> float | None:
        unit = getattr(self.options, f"{quantity}_unit", None)
        return unit_factor(quantity, unit) if unit and self.takes_flags else None

    @property
    def takes_flags(self) -> bool:
        return not (self.choice.predicted or self.choice.is_own or self.are_fixed)

    def stated(self, quantity: str, key: str = "") -> float | None:
        units = self.choice.units
        unit_key = units and (units.get(key.lower()) or units.get(quantity))
        if not unit_key:
            return None
        factor = unit_factor(quantity, str(self.info[unit_key]))
        if factor is None:
            problem = f"{unit_key} is {quoted(self.info[unit_key])}, which is not a known unit."
            raise Fault(None, f"{problem} Use {KNOWN_UNITS[quantity]}.")
        if factor != 1 and unit_key.lower() not in ("energy_unit", "forces_unit", "stress_unit"):
            self.frame.remarks += (f"the unit of {unit_key!r} is honoured",)
        return factor
