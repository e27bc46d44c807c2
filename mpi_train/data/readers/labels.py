"""A frame's labels from its keys, for extended XYZ and for all that ASE reads."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from mpi_train.config.reading import ReadOptions
from mpi_train.data.readers.keys import Choice, KeyChooser, is_usual
from mpi_train.data.readers.levels import SETTINGS_KEY, STATE_KEY, Levels
from mpi_train.data.readers.notes import Fault, Report, quoted
from mpi_train.data.readers.stress import set_stress
from mpi_train.data.readers.unit_choice import FrameUnits, check_unit_flags
from mpi_train.data.readers.units import KNOWN_UNITS, unit_factor
from mpi_train.data.readers.values import BAD_SHAPE, element_of_kind, numbers_of
from mpi_train.data.readers.weights import UNTYPED, frame_weights, parse_type_weights
from mpi_train.errors import InputError
from mpi_train.records import LABELS, Floats, Frame, Integers

PREDICTION = "prediction of mpi_train (predicted_by); --energy_key energy trains on it"
HEAD = "the MACE head"  # among the settings of a level
PLAIN_KEYS = {label: label for label in LABELS}  # for output that gives them no names
OWN_CALCULATOR = "mpi_train"  # the name that ASE stores with our results
_TOLERANCE = 1e-5  # eV or eV/Å between two keys of one label, to allow for rounding
_MOST_ENTROPY = 0.5  # eV/atom. A free energy further from the energy is left from something else.
_SETTING_KEYS = {"head": HEAD, "functional": "the functional", "xc": "the functional"}
_STATE_KEYS = {
    "charge": ("charge", "total_charge", "net_charge", "tot_charge"),
    "spin": ("spin", "total_spin", "multiplicity", "spin_multiplicity", "mult", "uhf"),
}
_LEVEL_KEYS = frozenset([*_SETTING_KEYS, SETTINGS_KEY, STATE_KEY]).union(*_STATE_KEYS.values())


class Labeller:
    """Holds what one pass over the data shares between its readers."""

    def __init__(self, options: ReadOptions, report: Report, keep_extras: bool) -> None:
        check_unit_flags(options)
        self.options = options
        self.report = report
        self.keep_extras = keep_extras
        self.keys = KeyChooser(options)
        self.levels = Levels(report)
        self._type_weights = parse_type_weights(options.config_type_weights)
        self._unused_types = set(self._type_weights) - {UNTYPED}
        self._heads: dict[str, None] = {}

    def label(
        self,
        frame: Frame,
        choice: Choice,
        info: dict[str, Any],
        column: Callable[[str], Floats],
        has_fixed_units: bool = False,
    ) -> None:
        """Fill in `frame`, and bring it to Å. `column` gives a per-atom array by its key."""
        report, used = self.report, {}
        units = FrameUnits(self.options, choice, info, has_fixed_units, frame)
        if (length := units.factor("length")) != 1:
            frame.positions, frame.cell = frame.positions * length, frame.cell * length
        if choice.keys["energy"]:
            with report.reading(frame, "energy"):
                used["energy"] = self._set_energy(frame, units)
        if keys := choice.keys["forces"]:
            with report.reading(frame, "forces"):
                arrays = [_forces(frame, key, column(key)) for key in keys]
                factor = units.factor("forces", keys[0])
                frame.forces = arrays[0] if factor == 1 else arrays[0] * factor
                self._compare(frame, "forces", keys, arrays)
                used["forces"] = keys[0]
        if choice.keys["virial"] or choice.keys["stress"]:
            with report.reading(frame, "stress", is_needed=any(frame.pbc.tolist())):
                used["stress"] = set_stress(frame, units, report)
        self._set_weights(frame, choice, info)
        if choice.unread:
            self._doubt_unread(frame, choice, info, column)
        self._set_level(frame, choice, info)
        for key in choice.siblings:
            frame.remarks += (f"{key!r} is read, since a flag names its like",)
        for label, key in used.items():  # only now, as a skipped frame must not be counted
            if getattr(frame, label) is not None:
                report.count_key(label, key)

    def label_fixed(self, frame: Frame, keys: dict[str, str], weight: float = 1.0) -> None:
        """Account for a frame of a format whose labels have fixed names and units."""
        self.keys.offer(keys)
        for kind, key in keys.items():
            label = "stress" if kind == "virial" else kind
            if getattr(frame, label) is not None:
                self.report.count_key(label, key)
        weight *= self._type_weights.get(UNTYPED, 1.0)
        frame.weights = (weight, weight, weight)
        if self.keep_extras:
            frame.info, frame.arrays = {}, {}

    def spent_keys(self, frame: Frame, choice: Choice) -> set[str]:
        """Those that the frame's labels stand for. A dropped label's keys are passed on."""
        if choice.predicted:
            return choice.spent
        labels = {kind: "stress" if kind == "virial" else kind for kind in choice.keys}
        kinds = [kind for kind, label in labels.items() if getattr(frame, label) is not None]
        # A rival such as dft_energy is only compared, unless it is the one that is read.
        firsts = {key for kind in kinds for key in choice.keys[kind][:1]}
        return firsts | {key for kind in kinds for key in choice.keys[kind] if is_usual(key)}

    def other_keys(self, frame: Frame, choice: Choice, info: dict[str, Any]) -> dict[str, Any]:
        """`info` without the labels, and without units that no longer describe them."""
        spent = self.spent_keys(frame, choice) | {
            key
            for subject, key in choice.units.items()
            if subject in KNOWN_UNITS and unit_factor(subject, str(info[key])) != 1
        }
        return {key: value for key, value in info.items() if key not in spent}

    def elements_of_types(self, types: Integers, first: int, alternative: str = "") -> Integers:
        """For formats that only number the kinds of atom, from `first` on."""
        names = [name for word in self.options.type_map for name in word.replace(",", " ").split()]
        lowest, highest = int(types.min()), int(types.max())
        if not first <= lowest <= highest < first + len(names):
            problem = f"the file numbers its atom types ({lowest} to {highest})"
            lack = f"--type_map has {len(names)}" if names else "does not name their elements"
            mend = f"Give the elements from type {first} on, as in --type_map Cu Au{alternative}."
            raise Fault(None, f"{problem}, and {lack}. {mend}")
        try:
            return np.array([element_of_kind(name, "--type_map") for name in names])[types - first]
        except Fault as fault:
            raise Fault(None, str(fault)) from None

    def finish(self, data: str, require_keys: bool) -> None:
        if not require_keys:
            return
        self.keys.check_flags_matched(data)
        if (head := self.options.head) and head not in self._heads:
            heads = ", ".join(map(quoted, list(self._heads)[:20])) or "no key called head"
            raise InputError(f"{data}: no frame has --head {head}. The data has {heads}.")
        for name in sorted(self._unused_types):
            message = f"no frame has the config_type {name!r} of --config_type_weights."
            self.report.warn(data, message)

    def _set_energy(self, frame: Frame, units: FrameUnits) -> str:
        """Returns the key that was used."""
        choice, info = units.choice, units.info
        keys = choice.keys["energy"]
        energies = [numbers_of(info[key], key, (1,))[0] for key in keys]
        key, factor = keys[0], units.factor("energy", keys[0])
        frame.energy = energies[0] * factor
        self._compare(frame, "energy", keys, energies)
        free_key = choice.spelling.get("free_energy")
        is_plain = [name.lower() for name in keys] == ["energy"] and not self.options.energy_key
        if not free_key or not is_plain or frame.energy is None:
            return key
        try:
            free_energy = numbers_of(info[free_key], free_key, (1,))[0] * factor
        except Fault:  # a filler
            return key
        if abs(free_energy - frame.energy) > _MOST_ENTROPY * len(frame.numbers):
            self._compare(frame, "energy", [key, free_key], [frame.energy, free_energy])
        elif free_energy != frame.energy:
            # With smearing, the forces are the gradient of the free energy.
            frame.energy = free_energy
            frame.remarks += (f"{free_key!r} is read in place of {key!r}",)
            return free_key
        return key

    def _compare(self, frame: Frame, label: str, keys: list[str], values: list[Any]) -> None:
        if len(keys) == 1:
            return
        for key, value in zip(keys[1:], values[1:], strict=True):
            if (gap := np.abs(value - values[0]).max()) > _TOLERANCE:
                cause = f"{keys[0]!r} and {key!r} both give the {label}, and differ by {gap:.3g}."
                mend = f"Choose with --{label}_key {keys[0]} or --{label}_key {key}."
                if is_usual(key):
                    raise Fault(None, f"{cause} {mend}")
                return self.report.doubt_label(frame, label, "unread_labels", cause, mend)

    def _doubt_unread(
        self, frame: Frame, choice: Choice, info: dict[str, Any], column: Callable[[str], Floats]
    ) -> None:
        for kind, candidates in choice.unread.items():
            for key, flag_value in candidates:
                try:
                    if kind != "forces":
                        numbers_of(info[key], key, (1,) if kind == "energy" else (6, 9))
                    elif column(key).shape != frame.positions.shape:
                        continue
                except Fault:
                    continue
                cause = f"no {kind} label is read, but the frame has {quoted(key)}."
                mend = f"If that is the label, name it with --{kind}_key {flag_value}."
                needed = self.report.needs.labels
                if not needed or kind.replace("virial", "stress") in needed:
                    self.report.doubt_training("unread_labels", frame.origin, cause, mend)

    def _set_weights(self, frame: Frame, choice: Choice, info: dict[str, Any]) -> None:
        if key := choice.spelling.get("config_type"):
            frame.config_type = str(info[key])
            self._unused_types.discard(frame.config_type)
        type_weight = self._type_weights.get(frame.config_type or UNTYPED, 1.0)
        try:
            frame.weights = frame_weights(info, choice, type_weight)
        except Fault:
            if self.report.needs.labels:
                raise
        if len(frame.numbers) == 1 and not self.options.keep_isolated_atoms:
            letters = re.sub("[^a-z]", "", frame.config_type.lower())
            frame.isolated_atom = letters in ("isolatedatom", "isolatedatoms")

    def _set_level(self, frame: Frame, choice: Choice, info: dict[str, Any]) -> None:
        """What made the labels: a model, another head, or DFT with some settings."""
        spelling = choice.spelling
        if choice.predicted and not any(choice.keys.values()):
            return self.report.discard(frame, PREDICTION)
        if _LEVEL_KEYS.isdisjoint(spelling):
            return
        if key := spelling.get("head"):
            head = str(info[key])
            self._heads[head] = None
            if self.options.head not in (None, head):
                return self.report.discard(frame, f"frame of the head {quoted(head)}")
        self.levels.restore(frame, info)
        stated = [(name, spelling[key]) for key, name in _SETTING_KEYS.items() if key in spelling]
        self.levels.assign(frame, {name: str(info[key])[:60] for name, key in stated})
        for quantity, names in _STATE_KEYS.items():
            for key in filter(None, map(spelling.get, names)):
                with suppress(Fault):
                    (value,) = numbers_of(info[key], key, (1,))
                    if quantity == "charge":
                        self.levels.note_state(frame, quantity, value)
                    elif (2 * value).is_integer():  # else a moment that the run found by itself
                        self.levels.note_state(frame, key.lower(), value)


def _forces(frame: Frame, key: str, array: Floats) -> Floats:
    if array.shape != frame.positions.shape:
        problem = f"{key} has the shape {array.shape}, not 3 numbers an atom."
        raise Fault(BAD_SHAPE, f"{problem} Correct it, or set --forces_key.")
    return array
