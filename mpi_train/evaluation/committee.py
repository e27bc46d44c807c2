"""The models that make up a committee, and how far they disagree."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from mpi_train.errors import InputError
from mpi_train.files import BEST_MODEL, MEMBERS, SUMMARY
from mpi_train.model.pretrained import find_model
from mpi_train.records import Floats


def find_models(names: Iterable[str]) -> list[Path]:
    """The files that `names` mean. A committee's run folder stands for all of its members."""
    return [path for name in names for path in _members(name) or [find_model(name)]]


def force_spreads(forces: Floats) -> Floats:
    """[models, atoms, 3] to [atoms]: the RMS distance of the models' forces from their mean."""
    return np.sqrt(forces.var(axis=0).sum(axis=1))


def frame_spreads(energies: Floats, forces: Floats) -> dict[str, float]:
    """Of one structure, in eV and eV/Å, from energies [models] and forces [models, atoms, 3]."""
    by_atom = force_spreads(forces)
    return {
        "energy_spread": float(energies.std()),
        "force_spread": float(np.sqrt(np.square(by_atom).mean())),
        "max_force_spread": float(by_atom.max()),
    }


def committee_size(folder: Path) -> int:
    """0 for anything but a committee's run folder."""
    population = {}
    with contextlib.suppress(OSError, ValueError):
        population = json.loads((folder / SUMMARY).read_bytes()).get("population", {})
    return population["members"] if population.get("mode") == "committee" else 0


def _members(name: str) -> list[Path]:
    folder = Path(name).expanduser()
    members = range(committee_size(folder))
    paths = [folder / MEMBERS / str(member) / BEST_MODEL for member in members]
    for path in paths:
        if not path.is_file():
            raise InputError(
                f"The committee in {folder} lacks {path}. Let its run finish an epoch, or name "
                "the models one by one."
            )
    return paths
