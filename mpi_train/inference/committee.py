"""The models that make up a committee, and how far they disagree."""

import contextlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from mpi_train.errors import InputError
from mpi_train.files import BEST_MODEL, MEMBERS, SPREAD, SUMMARY
from mpi_train.model.files import model_digest
from mpi_train.model.pretrained import find_model
from mpi_train.paths import readable_path
from mpi_train.records import Floats

CALIBRATED = "calibrated_force_spread"


def find_models(names: Iterable[str]) -> list[Path]:
    """The files that `names` mean. A committee's run folder stands for all of its members."""
    return [path for name in names for path in _members(name) or [find_model(name)]]


def force_spreads(forces: Floats) -> Floats:
    """[models, atoms, 3] to [atoms]: the RMS distance of the models' forces from their mean."""
    return np.sqrt(forces.var(axis=0).sum(axis=1))


def frame_spreads(
    energies: Floats, forces: Floats, factor: float | None = None
) -> dict[str, float]:
    """Of one structure, in eV and eV/Å, from energies [models] and forces [models, atoms, 3]."""
    by_atom = force_spreads(forces)
    spreads = {
        "energy_spread": float(energies.std()),
        "force_spread": float(np.sqrt(np.square(by_atom).mean())),
        "max_force_spread": float(by_atom.max()),
    }
    return spreads | ({CALIBRATED: factor * spreads["force_spread"]} if factor else {})


def spread_factor(paths: Sequence[Path]) -> float | None:
    """From force_spread to the expected force RMSE, if just these models were calibrated."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, IndexError):
        stored = json.loads((paths[0].absolute().parents[2] / SPREAD).read_bytes())
        if sorted(stored["sha256"]) == sorted(model_digests(paths)):
            return float(stored["factor"])
    return None


def model_digests(paths: Iterable[Path]) -> list[str]:
    return list(map(model_digest, paths))


def committee_size(folder: Path) -> int:
    """0 for anything but a committee's run folder."""
    mode, members = _population(folder) or (None, 0)
    return members if mode == "committee" else 0


def _population(folder: Path) -> tuple[str, int] | None:
    """Its mode and size, where the run's summary gives them."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        population = json.loads((folder / SUMMARY).read_bytes())["population"]
        return population["mode"], int(population["members"])
    return None


def _members(name: str) -> list[Path]:
    folder = readable_path(name, "a model")
    members = readable_path(str(folder / MEMBERS), "a model")
    if _population(folder) is None and any(members.glob(f"*/{BEST_MODEL}")):
        raise InputError(
            f"{folder / SUMMARY} is missing or damaged, so it is not known whether {folder} is a "
            f"committee. Name the models themselves: {members}/*/{BEST_MODEL} for a committee, or "
            f"{folder / BEST_MODEL} for the best member alone."
        )
    paths = [members / str(member) / BEST_MODEL for member in range(committee_size(folder))]
    for path in paths:
        if not readable_path(str(path), "a model").is_file():
            raise InputError(
                f"The committee in {folder} lacks {path}. Let its run finish an epoch, or name "
                "the models one by one."
            )
    return paths
