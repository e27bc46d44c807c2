"""GPUMD's and MACE's per-frame weights, as factors on the three loss terms."""

import re
from typing import Any

from mpi_train.data import limits
from mpi_train.data.readers.keys import Choice
from mpi_train.data.readers.notes import Fault, quoted
from mpi_train.data.readers.values import number_of, numbers_of
from mpi_train.errors import InputError

# Key: the power with which it enters the energy, force and stress terms.
_POWERS = {
    "weight": (2, 2, 2),  # GPUMD weights the error before squaring it
    "energy_weight": (1, 0, 0),
    "config_weight": (1, 1, 1),
    "config_energy_weight": (1, 0, 0),
    "config_forces_weight": (0, 1, 0),
    "config_stress_weight": (0, 0, 1),
    "config_virials_weight": (0, 0, 1),
}
UNTYPED = "Default"  # MACE's name for frames with no config_type


def parse_type_weights(text: str | None) -> dict[str, float]:
    """From `a=1,b=2`, or from MACE's `{"a": 1, "b": 2}`."""
    weights = {}
    for item in filter(str.strip, (text or "").strip().strip("{}").split(",")):
        match = re.fullmatch(r"(.+)[=:]([^=:]+)", item)
        try:
            weight = number_of(match[2].strip(), "") if match else -1
        except Fault:
            weight = -1
        if not match or weight < 0:
            raise InputError(
                f"--config_type_weights has {quoted(item)}. Give each config_type a weight of 0"
                " or more, as in bulk=1,surface=5."
            )
        weights[match[1].strip().strip("\"'")] = weight
    return weights


def frame_weights(
    info: dict[str, Any], choice: Choice, type_weight: float
) -> tuple[float, float, float]:
    energy = forces = stress = type_weight
    if choice.spelling.keys().isdisjoint(_POWERS):
        return energy, forces, stress
    present = [name for name in _POWERS if name in choice.spelling]
    if "config_stress_weight" in present and "config_virials_weight" in present:
        # MACE has a loss term for each, where there is one here. The key that was read decides.
        only_virial = choice.keys["virial"] and not choice.keys["stress"]
        present.remove("config_stress_weight" if only_virial else "config_virials_weight")
    for name in present:
        key = choice.spelling[name]
        (weight,) = numbers_of(info[key], key, (1,))
        powers = _POWERS[name]
        energy *= weight ** powers[0]
        forces *= weight ** powers[1]
        stress *= weight ** powers[2]
        if weight < 0 or max(energy, forces, stress) > limits.MAX_MAGNITUDE:
            problem = f"{key} is {quoted(info[key])}, which is negative or absurdly large."
            raise Fault("bad weight", f"{problem} Correct it.")
    return energy, forces, stress
