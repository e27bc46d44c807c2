"""A frame's stress from its stress and virial keys."""

import math
from typing import Any

import numpy as np

from mpi_train.data.readers.keys import is_usual
from mpi_train.data.readers.notes import Fault, Report, quoted
from mpi_train.data.readers.unit_choice import FrameUnits
from mpi_train.data.readers.units import EV_A3_PER_KBAR
from mpi_train.data.readers.values import numbers_of, tensor_of, volume_of, words_of
from mpi_train.records import Floats, Frame

NO_VOLUME = "as the cell has no volume"
NOT_A_NUMBER = "which has no finite number"
_NEP_MISSING = -1e6  # what NEP writes in place of a virial or stress that it was not given
_VIRIAL_TOLERANCE = 1e-3  # eV/atom between a virial and a stress, as in GPUMD
_NOISE = 1e-3  # eV/Å³ of asymmetry
NEP_MARK = "which is NEP's -1e6 mark"
_FILLERS = {"nan", "inf", "infinity", "none", "null"}


def is_filler(value: Any) -> bool:
    """Whether all of a tensor is NaN or the like, as programs write where they have none."""
    words = words_of(value) if isinstance(value, str) else np.ravel(value).tolist()
    return bool(words) and all(str(word).lower().lstrip("+-") in _FILLERS for word in words)


def set_stress(frame: Frame, units: FrameUnits, report: Report) -> str:
    """Returns the key that was used, if any."""
    options, choice, info = units.options, units.choice, units.info
    keys = [(kind, key) for kind in ("virial", "stress") for key in choice.keys[kind]]
    if choice.keys["virial"] and "Time" in info and not options.stress_key:
        # GPUMD's dumps call the pressure `stress`, and add the atoms' motion to it.
        keys = [(kind, key) for kind, key in keys if key != "stress"]
    volume, reason = volume_of(frame.cell), NO_VOLUME
    stresses: list[tuple[str, str, list[float]]] = []  # [9], eV/Å³, not yet symmetric
    for kind, key in keys:
        try:
            numbers = numbers_of(info[key], key, (6, 9))
        except Fault:
            if volume and not is_filler(info[key]):
                raise
            reason = NOT_A_NUMBER if volume else NO_VOLUME
            continue
        if numbers.count(_NEP_MISSING) == len(numbers):
            reason = NEP_MARK
        elif volume:
            order = options.stress_order if units.takes_flags else "voigt"
            if len(numbers) == 6:
                numbers = tensor_of(numbers, order).ravel().tolist()
            factor = -units.factor(kind, key) / volume if kind == "virial" else _factor(units, key)
            stresses.append((kind, key, [factor * number for number in numbers]))
    if not stresses:
        report.drop(frame, "stress", reason)
        return ""
    kind, key, stress = stresses[0]
    frame.stress = _symmetric(stress)
    for other_kind, other_key, other in stresses[1:]:
        gap = np.abs(_symmetric(other) - frame.stress).max()
        if gap > _VIRIAL_TOLERANCE * (len(frame.numbers) / volume + np.abs(other).max()):
            cause = f"{key!r} and {other_key!r} disagree by {gap:.3g} eV/Å³"
            cause += " (virial = -stress × volume)." if kind != other_kind else "."
            mend = (
                f"Choose with either --{kind}_key {key} or --{other_kind}_key {other_key}, or"
                " correct --stress_unit."
            )
            if is_usual(key) == is_usual(other_key):
                raise Fault(None, f"{cause} {mend}")
            report.doubt_label(frame, "stress", "unread_labels", cause, mend)
            return key
    _doubt(frame, kind, key, stress, units, report)
    return key


def _symmetric(numbers: list[float]) -> Floats:
    """[3, 3]. For nine numbers, Python's arithmetic is faster than NumPy's."""
    xx, xy, xz, yx, yy, yz, zx, zy, zz = numbers
    xy, xz, yz = (xy + yx) / 2, (xz + zx) / 2, (yz + zy) / 2
    return np.array([xx, xy, xz, xy, yy, yz, xz, yz, zz]).reshape(3, 3)


def _factor(units: FrameUnits, key: str) -> float:
    if flagged := units.flagged("stress"):
        return flagged
    if key == "Stress" and "Timestep" in units.info and not units.stated("stress", key):
        units.frame.remarks += ("LAMMPS's Stress is a pressure in bar",)
        return -1e-3 * EV_A3_PER_KBAR
    return units.factor("stress", key)


def _doubt(
    frame: Frame, kind: str, key: str, stress: list[float], units: FrameUnits, report: Report
) -> None:
    _, xy, xz, yx, _, yz, zx, zy, _ = stress
    if abs(xy - yx) + abs(xz - zx) + abs(yz - zy) > 0.1 * max(map(abs, stress)) + _NOISE:
        cause, mend = f"{key!r} is far from symmetric.", "Write it as xx xy xz yx yy yz zx zy zz."
        return report.doubt_label(frame, "stress", "asymmetric_stress", cause, mend)
    if kind != "stress" or not (flagged := units.flagged(kind)):
        return
    try:
        stated = units.stated(kind, key)
    except Fault:  # the flag says what the unknown unit is
        return
    if stated and not math.isclose(abs(stated), abs(flagged)):
        unit_key = units.choice.units.get(key.lower()) or units.choice.units[kind]
        cause = (
            f"the file says {unit_key}={quoted(units.info[unit_key])}, but --stress_unit takes"
            f" the stress to be in {units.options.stress_unit}."
        )
        mend = "Drop the flag, and state the unit in each file that needs it."
        report.doubt_label(frame, "stress", "units", cause, mend)
