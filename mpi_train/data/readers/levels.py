"""Levels of theory: frames whose energies can be compared, by the settings that files state."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from ase.data import chemical_symbols
from numpy.typing import NDArray

from mpi_train.data.readers.notes import Report
from mpi_train.data.readers.xyz_header import typed
from mpi_train.records import Floats, Frame, Origin

Level = dict[str, list[str]]  # setting: its value, and the first file that has it
_MOST_LEVELS = 256
_SAME_ENERGY, _SAME_MOMENT = 2e-3, 0.2  # eV/atom, and μB
_MOMENT_COLUMNS = ("magmoms", "magmom", "ref_magmoms", "dft_magmoms", "initial_magmoms")
# By these keys, our copy of a label keeps what the DFT code's own file stated.
SETTINGS_KEY, STATE_KEY = "dft_settings", "dft_state"


def moment_column(names: Iterable[str]) -> str | None:
    spelling = {name.lower(): name for name in names}
    return next(filter(None, map(spelling.get, _MOMENT_COLUMNS)), None)


class Conflict(NamedTuple):
    setting: str
    in_words: str


def conflict(level: Level, other: Level) -> Conflict | None:
    """The first setting that both have with different values."""
    for setting, (value, path) in level.items():
        if setting in other and other[setting][0].lower() != value.lower():
            rest = " in ".join(other[setting])
            return Conflict(setting, f"{setting} is {value} in {path}, but {rest}")
    return None


class Levels:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._latest: tuple[dict[str, str], int] = {}, -1
        self._states: dict[tuple[str, bytes], tuple[float, str]] = {}
        self._moments: dict[bytes, tuple[NDArray[np.float32], float, Origin]] = {}  # by structure
        self._parameters: dict[str, tuple[frozenset[Any], str]] = {}

    def assign(self, frame: Frame, settings: dict[str, str]) -> None:
        """To the first level that has nothing against these settings."""
        if not settings or frame.is_left_out:
            return
        if settings != self._latest[0]:
            levels = self._report.notes.levels
            own = {name: [value, frame.origin.path] for name, value in settings.items()}
            fitting = (index for index, level in enumerate(levels) if not conflict(level, own))
            index = next(fitting, min(len(levels), _MOST_LEVELS - 1))
            if index == len(levels):
                levels.append({})
            levels[index] = own | levels[index]
            self._latest = settings, index
        frame.settings, frame.level = self._latest

    def restore(self, frame: Frame, info: dict[str, Any]) -> None:
        """What SETTINGS_KEY and STATE_KEY hold, as the JSON that ASE makes of a dictionary."""
        settings, state = (typed(info.get(key)) for key in (SETTINGS_KEY, STATE_KEY))
        if isinstance(settings, dict):
            self.assign(frame, {name: str(value) for name, value in settings.items()})
        for quantity, value in state.items() if isinstance(state, dict) else ():
            if isinstance(value, int | float):
                self.note_state(frame, quantity, value)

    def note_parameter(self, frame: Frame, name: str, values: Any) -> None:
        """An input of another kind of model, such as DeePMD's electronic temperature."""
        own = frozenset(np.ravel(values).tolist())
        first, place = self._parameters.setdefault(name, (own, str(frame.origin)))
        has_spins = name.startswith("spin") and len(own) > 1
        if (own != first or has_spins) and self._report.needs.labels:
            how = "differs between atoms" if own == first else f"differs from that in {place}"
            cause = f"{name} {how}. The labels depend on it, but the model cannot see it."
            self._report.doubt("frame_parameters", frame.origin, cause, "Keep to one value of it.")

    def note_moments(self, frame: Frame, moments: Floats) -> None:
        """[atoms], [atoms, 3] or the cell's total, in μB. The same structure must have one order.

        Other structures may differ, since the model can tell their order from their geometry.
        """
        if frame.energy is None or not self._report.needs.labels:
            return
        own = np.reshape(moments, (len(np.atleast_1d(moments)), -1)).astype(np.float32)
        geometry = np.concatenate([[own.size], frame.numbers, *frame.positions, *frame.cell])
        key = hashlib.blake2b(np.rint(geometry * 1e3).astype(np.int64), digest_size=8).digest()
        first, energy, place = self._moments.setdefault(key, (own, frame.energy, frame.origin))
        gap = abs(frame.energy - energy) / len(frame.numbers)
        if (
            gap > _SAME_ENERGY
            and min(abs(own - first).max(), abs(own + first).max()) > _SAME_MOMENT
        ):
            self._report.doubt(
                "charge_or_spin",
                frame.origin,
                f"the structure of {place} comes again with other magnetic moments, and an energy"
                f" {gap:.3g} eV/atom apart. The model sees no spin, so it cannot fit both.",
                "Keep one magnetic order for each structure, such as the lowest.",
            )

    def note_state(self, frame: Frame, quantity: str, value: float) -> None:
        """The model sees only atoms, so the same atoms must have one charge and one spin."""
        frame.state = (frame.state or {}) | {quantity: float(value)}
        if frame.is_left_out or frame.isolated_atom or not self._report.needs.labels:
            return
        counts = np.bincount(frame.numbers)
        elements = np.flatnonzero(counts)
        formula = elements.tobytes() + counts[elements].tobytes()
        first, place = self._states.setdefault((quantity, formula), (value, str(frame.origin)))
        if abs(first - value) > 0.05:
            name = "".join(f"{chemical_symbols[z]}{counts[z]}" for z in elements)
            self._report.doubt(
                "charge_or_spin",
                frame.origin,
                f"{name} has the {quantity} {value:g}, but {first:g} in {place}. The model sees"
                " neither charge nor spin, so it cannot fit both.",
                "Train one model for each state.",
            )
