"""Model files, made from snapshots and never from the model that is being trained."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mpi_train.console import logger
from mpi_train.data.summary import symbols
from mpi_train.errors import InputError
from mpi_train.files import BEST_MODEL, load_torch_file, torch_bytes, write_whole
from mpi_train.model.m3gnet.model import M3GNet
from mpi_train.model.m3gnet.small_references import with_small_references
from mpi_train.model.m3gnet.stock_files import (
    checkpoint_from_model,
    model_from_checkpoint,
    read_model,
)
from mpi_train.run_folder.checkpoint_layout import Snapshot
from mpi_train.run_folder.folder import SMALL_REFERENCES_MODEL
from mpi_train.startup.references.atom_energies import atom_errors, reproduce_atoms
from mpi_train.startup.references.isolated_atoms import TOLERANCE, atomic_numbers_of
from mpi_train.startup.splits import Splits
from mpi_train.step.progress import Progress

# The keys of MatterSim's validation_metrics, by ours.
STOCK_METRICS = {"loss": "loss", "mae_e": "MAE_energy", "mae_f": "MAE_force", "mae_s": "MAE_stress"}


def stock_checkpoint(spare: M3GNet, snapshot: Snapshot, *, best: bool) -> dict[str, Any]:
    """Of the best epoch, or with the latest averaged weights. `spare` is a copy of the start."""
    progress, parameters = Progress.from_json(snapshot["progress"]), dict(spare.named_parameters())
    with torch.no_grad():
        for name, part in snapshot["tensors"][
            "best_weights" if best else "averaged_weights"
        ].items():
            parameters[name].copy_(part)
    if "reference_energies" in snapshot:
        spare.reference_energies = snapshot["reference_energies"].numpy()
    epoch = progress.best_epoch if best else progress.epoch
    return checkpoint_from_model(spare, epoch - 1, stock_metrics(progress.metrics_of(epoch)))


def stock_metrics(errors: dict[str, float]) -> dict[str, float]:
    return {theirs: errors.get(ours, 0.0) for ours, theirs in STOCK_METRICS.items()}


def with_atoms_fitted(checkpoint: dict[str, Any], splits: Splits) -> dict[str, Any]:
    if not len(splits.isolated_atoms.rows):
        return checkpoint
    model = model_from_checkpoint(checkpoint, "the model")
    reproduce_atoms(model, splits.isolated_atoms, splits.train)
    return checkpoint | {"model": checkpoint_from_model(model)["model"]}


def write_model(path: Path, checkpoint: dict[str, Any]) -> None:
    write_whole(path, torch_bytes(checkpoint))
    if path.name == BEST_MODEL and (small := with_small_references(checkpoint)):
        write_whole(path.with_name(SMALL_REFERENCES_MODEL), torch_bytes(small))


def holds_model(path: Path, checkpoint: dict[str, Any], but_for_the_readout: bool) -> bool:
    """Whether the file is whole and has those weights, whichever version wrote it."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch reads past a wrong checksum
            if archive.testzip() is not None:
                return False
        stored = load_torch_file(path, path.name)
        found, wanted = (model_from_checkpoint(own, path.name) for own in (stored, checkpoint))
    except (OSError, zipfile.BadZipFile, InputError):
        return False
    if but_for_the_readout:
        found.readout = wanted.readout
    return (
        (stored.get("last_epoch"), found.shape) == (checkpoint["last_epoch"], wanted.shape)
        and np.array_equal(found.reference_energies, wanted.reference_energies)
        and all(map(torch.equal, found.parameters(), wanted.parameters()))
    )


def restore_small_references(path: Path) -> None:
    """Beside a best_model.pth that is kept."""
    small, beside = (
        with_small_references(load_torch_file(path, path.name)),
        path.with_name(SMALL_REFERENCES_MODEL),
    )
    if small and not holds_model(beside, small, but_for_the_readout=False):
        write_whole(beside, torch_bytes(small))


def describe_best_model(folder: Path, splits: Splits) -> dict[str, Any]:
    """Logs what its users should know, and returns that for the summary."""
    details: dict[str, Any] = {}
    if len(splits.isolated_atoms.rows):
        errors = atom_errors(read_model(folder / BEST_MODEL), splits.isolated_atoms)
        names = symbols(atomic_numbers_of(splits.isolated_atoms)).split()
        details["isolated_atom_errors"] = dict(zip(names, errors.tolist(), strict=True))  # eV
        listed = ", ".join(
            f"{name} {error:+.3f}" for name, error in zip(names, errors, strict=True)
        )
        logger.info(f"The isolated atoms' errors, in eV: {listed}")
        if np.abs(errors).max() > TOLERANCE:
            logger.warning(
                "The model does not reproduce the isolated atoms, so its atomization energies are "
                "off. It is adjusted to them only if their energies are plausible, and if it then "
                "still beats the start. Check them, or train on them with --keep_isolated_atoms."
            )
    if (folder / SMALL_REFERENCES_MODEL).exists():
        details["model_for_mattersim"] = SMALL_REFERENCES_MODEL
        logger.warning(
            "The reference energies are too large for MatterSim, which sums in float32. There, and "
            f"in its LAMMPS interface, use {folder / SMALL_REFERENCES_MODEL}. Its energies lack a "
            "constant per element, and its forces are the same."
        )
    return details
