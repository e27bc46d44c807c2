"""Calibrating a committee's spread on its validation data, so that it reads as an error."""

import json
from pathlib import Path

import numpy as np

from mpi_train.console import logger
from mpi_train.data.dataset import Subset
from mpi_train.files import BEST_MODEL, MEMBERS, SPREAD, write_whole
from mpi_train.inference.committee import force_spreads, model_digests
from mpi_train.records import Floats
from mpi_train.startup.sample import sample_within
from mpi_train.training.setup import Setup

SAMPLE_EDGES, FEWEST_FRAMES = 500_000, 20
LEAST_SPREAD = 1e-5  # eV/Å; less is rounding, as where symmetry cancels the forces


def calibrate_spread(setup: Setup, folder: Path) -> None:
    """Measures the factor on the members' files, which are what `predict` reads. Collective."""
    world, valid = setup.session.world, setup.splits.valid
    if valid is None or not len(valid.having("forces")):
        logger.info("Without validation forces, the committee's spread is not calibrated.")
        return
    setup.session.watchdog.activity = "the calibration of the spread"
    frames = sample_within(
        Subset(valid.dataset, valid.having("forces")), SAMPLE_EDGES, FEWEST_FRAMES
    )
    paths = [folder / MEMBERS / str(own) / BEST_MODEL for own in range(setup.settings.population)]
    members = (setup.evaluator_of(setup.shared_model(path)) for path in paths)
    forces = np.stack([member.predict_together(world, frames).forces for member in members])
    world.on_root(lambda: _write(folder, paths, frames, forces))


def _write(folder: Path, paths: list[Path], frames: Subset, forces: Floats) -> None:
    data, rows = frames
    counted = data.has_force_label(rows)
    owners = data.owners(rows)[counted]

    def by_frame(squares: Floats) -> Floats:
        return np.sqrt(np.bincount(owners, squares[counted]) / np.bincount(owners))

    errors = by_frame(
        np.square(forces.mean(axis=0) - data.forces[data.atoms_of(rows)]).mean(axis=1)
    )
    spreads = by_frame(np.square(force_spreads(forces)))
    ratios = errors[spreads > LEAST_SPREAD] / spreads[spreads > LEAST_SPREAD]
    if not len(ratios):
        logger.warning("The members agree on every validation force, so their spread says nothing.")
        return
    factor = float(np.median(ratios))
    within = float(np.mean((ratios > factor / 2) & (ratios < 2 * factor)))
    logger.info(
        f"The force RMSE is {factor:.3g} times the committee's spread, within a factor of two for "
        f"{within:.0%} of {len(ratios):,} validation frames"
    )
    content = {"factor": factor, "frames": len(ratios), "within_a_factor_of_two": within}
    content |= {"sha256": model_digests(paths)}  # type: ignore[dict-item]
    write_whole(folder / SPREAD, json.dumps(content, indent=1).encode() + b"\n")
