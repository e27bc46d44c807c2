"""Model files, made from snapshots and never from the model that is being trained."""

import contextlib
import dataclasses
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ase.data import atomic_numbers, chemical_symbols
from torch import Tensor

from mpi_train.console import logger
from mpi_train.data.dataset import Subset
from mpi_train.data.summary import symbols
from mpi_train.errors import InputError
from mpi_train.files import BEST_MODEL, NEP_MODEL, load_torch_file, torch_bytes, write_whole
from mpi_train.inference.distributed import broadcast_model
from mpi_train.model.files import kind_of_model, nep_txt_of, read_model
from mpi_train.model.potential import Potential, parameters_of
from mpi_train.model.record import TrainingRecord
from mpi_train.run_folder.checkpoints import Snapshot
from mpi_train.run_folder.folder import SMALL_REFERENCES_MODEL
from mpi_train.startup.references.isolated_atoms import (
    TOLERANCE,
    atom_errors,
    atomic_numbers_of,
    reproduce_atoms,
)
from mpi_train.startup.splits import Splits
from mpi_train.step.progress import Progress
from mpi_train.training.epochs import scoring_loss
from mpi_train.training.setup import Setup
from mpi_train.training.trainee import IS_FITTED, Best

# The keys of MatterSim's validation_metrics, by ours.
STOCK_METRICS = {"loss": "loss", "mae_e": "MAE_energy", "mae_f": "MAE_force", "mae_s": "MAE_stress"}
LARGE_REFERENCE = 50.0  # eV. With this, float32 resolves the total of 256 atoms to 1 meV.
FileContent = dict[str, Any]


def content_of(model: Potential, epoch: int, errors: dict[str, float]) -> FileContent:
    """With the keys of MatterSim's trainer, which counts epochs from 0."""
    metrics = {theirs: errors.get(ours, 0.0) for ours, theirs in STOCK_METRICS.items()}
    return model.as_checkpoint() | {"last_epoch": epoch - 1, "validation_metrics": metrics}


def record_after(
    start: TrainingRecord, splits: Splits, progress: Progress, epoch: int
) -> TrainingRecord:
    """Of that epoch's model. Replay frames keep the elements of earlier rounds."""
    replayed = splits.replay.elements().tolist() if splits.replay else []
    elements = {*splits.train.elements().tolist(), *set(replayed) & set(start.trained_elements)}
    return start.with_drift(progress.row_of(epoch).get("drift", 0.0), elements)


class ModelFiles:
    """Of one run. `spare` is a copy of its start, in the run's dtype."""

    def __init__(self, spare: Potential, splits: Splits) -> None:
        self._spare, self._record, self._splits = spare, spare.record, splits

    def content(self, snapshot: Snapshot, *, best: bool) -> FileContent:
        """Of the best epoch, or with the latest averaged weights."""
        progress, spare = Progress.from_json(snapshot["progress"]), self._spare
        weights = snapshot["tensors"]["best_weights" if best else "averaged_weights"]
        for name, parameter in spare.named_parameters():
            if name in weights:
                parameter.detach().copy_(weights[name])
        if "reference_energies" in snapshot:
            spare.reference_energies = snapshot["reference_energies"].numpy()
        epoch = progress.best_epoch if best else progress.epoch
        spare.record = record_after(self._record, self._splits, progress, epoch)
        return content_of(spare, epoch, progress.metrics_of(epoch))

    def with_atoms_fitted(self, content: FileContent) -> FileContent:
        if not len(self._splits.isolated_atoms.rows):
            return content
        model = self._spare.from_checkpoint(content, "the model")
        reproduce_atoms(model, self._splits.isolated_atoms, self._splits.train)
        return _with_model(content, model)

    def write(self, path: Path, content: FileContent) -> None:
        write_whole(path, torch_bytes(content))
        if path.name == BEST_MODEL:
            self._write_beside(path, content, unless_there=False)

    def holds(self, path: Path, content: FileContent, but_for_the_readout: bool) -> bool:
        """Whether the file is whole and has those weights, whichever version wrote it."""
        try:
            with zipfile.ZipFile(path) as archive:  # torch reads past a wrong checksum
                if archive.testzip() is not None:
                    return False
            stored = load_torch_file(path, path.name)
            found = self._spare.from_checkpoint(stored, path.name)
        except (OSError, zipfile.BadZipFile, InputError):
            return False
        wanted = self._spare.from_checkpoint(content, path.name)
        ignored, roles = "readout" if but_for_the_readout else None, wanted.roles().values()
        pairs = zip(roles, parameters_of(found), parameters_of(wanted), strict=False)
        return (
            (stored.get("last_epoch"), found.shape) == (content["last_epoch"], wanted.shape)
            and np.array_equal(found.reference_energies, wanted.reference_energies)
            and all(torch.equal(own, other) for role, own, other in pairs if role.part != ignored)
        )

    def restore_beside(self, path: Path) -> None:
        """The files that follow from a best_model.pth that is kept."""
        self._write_beside(path, load_torch_file(path, path.name), unless_there=True)

    def _write_beside(self, path: Path, content: FileContent, unless_there: bool) -> None:
        """The model without its large references, for GPUMD or MatterSim, which sum in float32.

        There, 256 atoms of -5,000 eV each have a total that is good to 0.1 eV only.
        """
        model = self._spare.from_checkpoint(content, "the model")
        large = _large_references(model, self._splits.train)
        model.reference_energies[[atomic_numbers[symbol] for symbol in large]] = 0
        if text := nep_txt_of(model):
            beside = path.with_name(NEP_MODEL)
            if not (unless_there and beside.is_file() and beside.read_bytes() == text):
                write_whole(beside, text)
        elif large:
            model.record = dataclasses.replace(model.record, fitted_compositions=())
            if all(torch.equal(own, own.float().double()) for own in parameters_of(model)):
                model.to(torch.float32)  # half the size
            small = _with_model(content, model) | {"subtracted_energies": large}
            beside = path.with_name(SMALL_REFERENCES_MODEL)
            if not (unless_there and self.holds(beside, small, but_for_the_readout=False)):
                write_whole(beside, torch_bytes(small))


def _large_references(model: Potential, train: Subset) -> dict[str, float]:
    """In eV, by element."""
    (data, rows), references = train, model.reference_energies
    if kind_of_model(model) == "nep":  # few compositions can make ordinary ones large, but opposite
        per_atom = data.sum_by_element(rows, references) / data.atom_count[rows]
        references = references * (np.abs(per_atom).max() > LARGE_REFERENCE)
    numbers = np.flatnonzero(np.abs(references) > LARGE_REFERENCE)
    return {chemical_symbols[number]: float(references[number]) for number in numbers}


def _with_model(content: FileContent, model: Potential) -> FileContent:
    return model.as_checkpoint() | {
        key: content[key] for key in ("last_epoch", "validation_metrics")
    }


def describe_best_model(folder: Path, splits: Splits) -> dict[str, Any]:
    """Logs what its users should know, and returns that for the summary."""
    details, model = dict[str, Any](), read_model(folder / BEST_MODEL)
    if len(splits.isolated_atoms.rows):
        errors = atom_errors(model, splits.isolated_atoms)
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
    if kind_of_model(model) == "nep":
        details["model_for_gpumd"] = NEP_MODEL
        logger.info(f"For GPUMD, the model is {folder / NEP_MODEL}")
        if large := _large_references(model, splits.train):
            details["subtracted_energies"] = large
            listed = ", ".join(f"{symbol} {value:.6f}" for symbol, value in large.items())
            logger.warning(
                f"The reference energies are too large for GPUMD, which computes in float32. So "
                f"{NEP_MODEL} leaves them out: its forces and stress are the same, and each atom's "
                f"energy lacks, in eV: {listed}. {BEST_MODEL} gives the whole energies."
            )
    elif (folder / SMALL_REFERENCES_MODEL).exists():
        details["model_for_mattersim"] = SMALL_REFERENCES_MODEL
        logger.warning(
            "The reference energies are too large for MatterSim, which sums in float32. There, and "
            f"in its LAMMPS interface, use {folder / SMALL_REFERENCES_MODEL}. Its energies lack a "
            "constant per element, and its forces are the same."
        )
    return details


def fit_best_model(setup: Setup, best: Best, path: Path) -> Best:
    """Fits the file at `path`, which holds `best`, and returns what it then holds. Collective.

    The fit to the isolated atoms takes seconds, so it is made as a job ends, and not for each
    epoch. The start stays as it is, and so does a model that the fit would make worse than that.
    """
    world, splits, in_use = setup.session.world, setup.splits, setup.evaluator.model
    if not len(splits.isolated_atoms.rows) or not world.broadcast(bool(best.row)):
        return best
    setup.session.watchdog.activity = "the fit to the isolated atoms"

    def is_fitted(model: Potential) -> bool:
        with best.in_place():
            return world.from_root(lambda: not _have_one_readout(model, in_use))

    saved = setup.shared_model(path)
    is_new = not is_fitted(saved)
    if is_new and world.broadcast(best.progress.best_epoch):
        world.on_root(lambda: reproduce_atoms(saved, splits.isolated_atoms, splits.train))
        saved = broadcast_model(world, lambda: saved)
    if not is_fitted(saved):
        return best

    @contextlib.contextmanager
    def in_place() -> Iterator[None]:
        with best.in_place(), _readout_replaced(in_use, saved):
            yield

    errors = best.progress.metrics_of(best.progress.best_epoch)
    changes: dict[str, float] = {IS_FITTED: True}
    if splits.valid is not None:
        with in_place():
            errors = setup.evaluator.score(world, splits.valid, scoring_loss(setup.settings))
        if not best.progress.held_out_until:  # or they are no longer validation errors
            changes |= {f"valid_{key}": value for key, value in errors.items()}
    if is_new:
        if world.broadcast(not errors["loss"] <= best.progress.start.get("valid_loss", math.inf)):
            logger.info(f"Fitted to the isolated atoms, {path.name} would lose to the start.")
            return best
        epoch = best.progress.best_epoch
        world.on_root(
            lambda: ModelFiles(saved, splits).write(path, content_of(saved, epoch, errors))
        )
    return Best(f"{best.name}, fitted to the isolated atoms", best.progress, in_place, changes)


def _readout(model: Potential) -> list[Tensor]:
    return [part.detach() for part in parameters_of(model, "readout")]


def _have_one_readout(saved: Potential, in_use: Potential) -> bool:
    pairs = zip(_readout(saved), _readout(in_use), strict=True)
    return all(torch.equal(part.to(own.dtype), own.cpu()) for part, own in pairs)


@contextlib.contextmanager
def _readout_replaced(model: Potential, source: Potential) -> Iterator[None]:
    def put(values: list[Tensor]) -> None:
        for part, value in zip(_readout(model), values, strict=True):
            part.copy_(value.to(part.dtype))

    own = [part.clone() for part in _readout(model)]
    put(_readout(source))
    try:
        yield
    finally:
        put(own)
