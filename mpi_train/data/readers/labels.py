"""A frame's labels from its keys, for extended XYZ and for all that ASE reads."""

import re
from typing import Any

import numpy as np

from mpi_train.config.reading import ReadOptions
from mpi_train.data.readers.keys import Choice, KeyChooser
from mpi_train.data.readers.notes import Fault, Report, quoted
from mpi_train.data.readers.units import KNOWN_UNITS, unit_factor
from mpi_train.data.readers.values import BAD_SHAPE, numbers_of, parse_float
from mpi_train.data.readers.weights import UNTYPED, frame_weights, parse_type_weights
from mpi_train.errors import InputError
from mpi_train.records import Floats, Frame

_NEP_MISSING = -1e6  # what NEP writes in place of a virial or stress that it was not given
_VIRIAL_TOLERANCE = 1e-3  # eV/atom between a virial and a stress, as in GPUMD
_TOLERANCE = 1e-5  # eV or eV/Å between two keys of one label, to allow for rounding


def volume_of(cell: Floats) -> float:
    """Å³, and 0 for a flat cell. NumPy's determinant would cost a tenth of a frame's parse."""
    (a, b, c), (d, e, f), (g, h, i) = cell.tolist()
    volume = abs(a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g))
    return volume if volume > 1e-6 else 0.0


class Labeller:
    """Holds what one pass over the data shares between its readers."""

    def __init__(self, options: ReadOptions, report: Report, keep_extras: bool) -> None:
        self.report = report
        self.keep_extras = keep_extras
        self.keys = KeyChooser(options)
        self._options = options
        self._type_weights = parse_type_weights(options.config_type_weights)
        self._unused_types = set(self._type_weights) - {UNTYPED}
        self._first_head: str | None = None
        if options.stress_unit and unit_factor("stress", options.stress_unit) is None:
            raise InputError(
                f"--stress_unit is {options.stress_unit!r}. Use {KNOWN_UNITS['stress']}."
            )

    def label(
        self, frame: Frame, choice: Choice, info: dict[str, Any], forces: list[Floats]
    ) -> None:
        """Fill in `frame`. `forces` has an array for each of the chosen force columns."""
        for message in choice.warnings:
            self.report.warn(frame.origin, message)
        used = {}
        if keys := choice.keys["energy"]:
            energies = [numbers_of(info[key], key, (1,))[0] for key in keys]
            _check_agreement("energy", keys, energies)
            frame.energy = energies[0] * self._factor("energy", frame, choice, info)
            used["energy"] = keys[0]
            self._check_free_energy(frame, choice, info, energies[0])
        if keys := choice.keys["forces"]:
            for key, array in zip(keys, forces, strict=True):
                if array.shape != frame.positions.shape:
                    problem = f"{key} has the shape {array.shape}, not 3 numbers an atom."
                    raise Fault(BAD_SHAPE, f"{problem} Correct it, or set --forces_key.")
            _check_agreement("forces", keys, forces)
            factor = self._factor("forces", frame, choice, info)
            frame.forces = forces[0] if factor == 1 else forces[0] * factor
            used["forces"] = keys[0]
        if key := self._set_stress(frame, choice, info):
            used["stress"] = key
        self._set_weights(frame, choice, info)
        for label, key in used.items():  # only now, as a skipped frame must not be counted
            self.report.count_key(label, key)

    def label_fixed(self, frame: Frame, keys: dict[str, str]) -> None:
        """Account for a frame of a format whose labels have fixed names and units."""
        self.keys.offer(keys)
        for kind, key in keys.items():
            label = "stress" if kind == "virial" else kind
            if getattr(frame, label) is not None:
                self.report.count_key(label, key)
        weight = self._type_weights.get(UNTYPED, 1.0)
        frame.weights = (weight, weight, weight)
        if self.keep_extras:
            frame.info, frame.arrays = {}, {}

    def other_keys(self, choice: Choice, info: dict[str, Any]) -> dict[str, Any]:
        """`info` without the labels, and without units that no longer describe them."""
        spent = set(choice.spent)
        for label in KNOWN_UNITS:
            key = choice.spelling.get(f"{label}_unit")
            if key and unit_factor(label, str(info[key])) != 1:
                spent.add(key)
        return {key: value for key, value in info.items() if key not in spent}

    def has_volume_for_stress(self, frame: Frame, volume: float) -> bool:
        if not volume:
            self.report.leave_out(frame.origin.path, "only the stress, as the cell has no volume")
        return bool(volume)

    def finish(self, data: str, require_keys: bool) -> None:
        if require_keys:
            self.keys.check_flags_matched(data)
            for name in sorted(self._unused_types):
                message = f"no frame has the config_type {name!r} of --config_type_weights."
                self.report.warn(data, message)

    def _factor(self, label: str, frame: Frame, choice: Choice, info: dict[str, Any]) -> float:
        """From the label's unit to ours: by the flag, else by the frame's own `*_unit` key."""
        if choice.predicted:
            return 1.0
        key = choice.spelling.get(f"{label}_unit")
        factor = unit_factor(label, str(info[key])) if key else 1.0
        if label == "stress" and (flag := self._options.stress_unit):
            stated, factor = factor, unit_factor(label, flag)
            if key and stated != factor:
                message = f"--stress_unit {flag} overrides {key}={quoted(info[key])}."
                self.report.warn(frame.origin, message)
        if factor is None:
            problem = f"{key} is {quoted(info[str(key)])}, which is not a known unit."
            raise Fault(None, f"{problem} Use {KNOWN_UNITS[label]}.")
        return factor

    def _check_free_energy(
        self, frame: Frame, choice: Choice, info: dict[str, Any], energy: float
    ) -> None:
        key = choice.spelling.get("free_energy")
        if key is None or self._options.energy_key or choice.keys["energy"][0].lower() != "energy":
            return
        try:
            differs = abs(parse_float(str(info[key])) - energy) > 1e-4 * len(frame.numbers)
        except ValueError:
            return
        if differs:
            self.report.warn(
                frame.origin,
                f"'energy' is read, and {key!r} differs from it. With smearing, the forces belong"
                f" to the free energy: pass --energy_key {key}, or --energy_key energy to keep it.",
            )

    def _set_stress(self, frame: Frame, choice: Choice, info: dict[str, Any]) -> str:
        """Returns the key that was used, if any."""
        if not (choice.keys["virial"] or choice.keys["stress"]):
            return ""
        tensors = []  # kind, key, and nine numbers
        for kind in ("virial", "stress"):
            for key in choice.keys[kind]:
                numbers = numbers_of(info[key], key, (6, 9))
                if numbers.count(_NEP_MISSING) < len(numbers):
                    tensors.append((kind, key, self._symmetric(frame, key, numbers)))
        if not tensors:
            self.report.leave_out(frame.origin.path, "only the stress, which is NEP's -1e6 mark")
            return ""
        volume = volume_of(frame.cell)
        if not self.has_volume_for_stress(frame, volume):
            return ""
        stresses = []
        for kind, _, numbers in tensors:
            factor = self._factor("energy" if kind == "virial" else kind, frame, choice, info)
            factor /= -volume if kind == "virial" else 1
            stresses.append(np.array([factor * value for value in numbers]).reshape(3, 3))
        kind, key, numbers = tensors[0]
        for (other_kind, other_key, _), other in zip(tensors[1:], stresses[1:], strict=True):
            gap = np.abs(other - stresses[0]).max()
            if gap > _VIRIAL_TOLERANCE * (len(frame.numbers) / volume + np.abs(other).max()):
                raise Fault(
                    None,
                    f"{key!r} and {other_key!r} disagree by {gap:.3g} eV/Å³ (virial = -stress ×"
                    f" volume). Choose with either --{kind}_key {key} or --{other_kind}_key"
                    f" {other_key}, or correct --stress_unit.",
                )
        if not any(numbers) and frame.pbc.any():
            message = f"{key!r} is exactly zero, and is trained on. Remove it if it is a filler."
            self.report.warn(frame.origin, message)
        frame.stress = stresses[0]
        return key

    def _symmetric(self, frame: Frame, key: str, numbers: list[float]) -> list[float]:
        if len(numbers) == 6:
            xx, yy, zz, yz, xz, xy = numbers
        else:
            xx, xy, xz, yx, yy, yz, zx, zy, zz = numbers
            if abs(xy - yx) + abs(xz - zx) + abs(yz - zy) > 0.1 * max(map(abs, numbers)) + 1e-5:
                message = f"{key!r} is far from symmetric, and its symmetric part is used."
                self.report.warn(frame.origin, f"{message} Check the order of its numbers.")
            xy, xz, yz = (xy + yx) / 2, (xz + zx) / 2, (yz + zy) / 2
        return [xx, xy, xz, xy, yy, yz, xz, yz, zz]

    def _set_weights(self, frame: Frame, choice: Choice, info: dict[str, Any]) -> None:
        if key := choice.spelling.get("config_type"):
            frame.config_type = str(info[key])
            self._unused_types.discard(frame.config_type)
        type_weight = self._type_weights.get(frame.config_type or UNTYPED, 1.0)
        frame.weights = frame_weights(info, choice, type_weight)
        if len(frame.numbers) == 1 and not self._options.keep_isolated_atoms:
            letters = re.sub("[^a-z]", "", frame.config_type.lower())
            frame.isolated_atom = letters in ("isolatedatom", "isolatedatoms")
        if key := choice.spelling.get("head"):
            self._first_head = self._first_head or str(info[key])
            if str(info[key]) != self._first_head:
                message = "the data has several MACE heads, and one model is fitted to them all."
                self.report.warn(frame.origin, message)


def _check_agreement(kind: str, keys: list[str], values: list[Any]) -> None:
    for key, value in zip(keys[1:], values[1:], strict=True):
        gap = np.abs(value - values[0]).max()
        if gap > _TOLERANCE:
            raise Fault(
                None,
                f"{keys[0]!r} and {key!r} both give the {kind}, and differ by {gap:.3g}. Choose"
                f" with --{kind}_key {keys[0]} or --{kind}_key {key}.",
            )
