"""Keeping the run folder in step with the training state.

The checkpoint is the record. Models and history follow from it. A model file that is up to date is
left alone, since other runs and predictions hold its digest.
"""

import contextlib
import functools
import importlib
import json
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from mpi_train import __version__
from mpi_train.config.toml_file import to_toml
from mpi_train.errors import RunError
from mpi_train.files import explaining_write_errors, write_whole
from mpi_train.parallel.world import library_name
from mpi_train.run_folder.checkpoints import Snapshot, encode, make_room_for, write_checkpoint
from mpi_train.run_folder.folder import (
    BEST_MODEL,
    CONFIG,
    LAST_MODEL,
    LOG,
    MEMBERS,
    METHODS,
    RunFolder,
)
from mpi_train.run_folder.mirror import Mirroring
from mpi_train.run_folder.time_budget import TimeBudget
from mpi_train.run_folder.tracker import Tracker
from mpi_train.tables import Row
from mpi_train.training.baseline import warning_of_no_gain
from mpi_train.training.model_files import ModelFiles, fit_best_model
from mpi_train.training.setup import Setup
from mpi_train.training.trainee import Best, Trainee

# Where epochs are short, some end without a checkpoint, so that saving takes at most this part.
LARGEST_SAVING_PART = 0.01
OF_BEST_MODEL = ("best", "start", "test", "drift")  # what a summary keeps while that stays
LIBRARIES = ("torch", "numpy", "ase", "mpi4py")  # whose versions the summary gives


class RunWriter:
    """Exists on every rank, since any may become rank 0. Only rank 0 writes."""

    def __init__(
        self, setup: Setup, trainee: Trainee, folder: RunFolder, mirror: Mirroring | None
    ) -> None:
        self.setup, self.trainee, self.folder, self.mirror = setup, trainee, folder, mirror
        self.world, self.log, self.config = setup.session.world, setup.session.log, setup.config
        self._latest = setup.origin
        self._began_as_root = self.world.is_root
        self.is_open = False  # on this rank
        self._closing = contextlib.ExitStack()
        self._saving = TimeBudget(LARGEST_SAVING_PART)
        self._saved_best: object = None
        self._of_best_model: dict[str, Any] = {}  # the summary's entries that its checks gave
        self._known_models: set[Path] = set()  # the files that this job has written or checked
        self._written: dict[Path, list[Row]] = {}  # each history's or table's rows

    def open(self) -> None:
        """Takes up the folder, also after the ranks have changed. Collective."""
        self.world.on_root(self._open)
        self.log.relay_warnings()

    def _open(self) -> None:
        path, run_id = self.folder.path, self._latest.identity.run_id
        if not self.is_open:
            if not self._began_as_root:
                self.folder.claim()
                make_room_for(run_id, self.folder)
            earlier = self.folder.read_summary()
            self._of_best_model = {key: earlier[key] for key in OF_BEST_MODEL if earlier.get(key)}
            self.log.warnings.take_over(earlier, "model", "run")
            self.log.open(path / LOG)
            write_whole(path / CONFIG, to_toml(self.config).encode(errors="replace"))
            self._tracked_epochs = self.trainee.position.epoch
            self._tracker = Tracker(self.config, run_id, self._tracked_epochs)
            self._closing.callback(self._tracker.close)
            self.is_open = True
        self._write_records()
        self.write_summary("running")

    @property
    def is_due(self) -> bool:
        return self.world.is_root and self._saving.waited >= self.config.checkpoint_every

    def record_epoch(self) -> None:
        """Writes an epoch's history, and a checkpoint if that is affordable. Collective."""
        world, position = self.world, self.trainee.position
        self.log.relay_warnings()
        world.on_root(self.folder.require_in_place)
        is_affordable = world.from_root(self._record_epoch)
        if self.config.save_checkpoint and (position.epoch - 1) % self.config.ckpt_interval == 0:
            snapshot, path = (
                self.trainee.snapshot(),
                self.folder.path / f"ckpt_{position.epoch - 1}.pth",
            )
            world.each(lambda: self._write_model(path, snapshot, best=False) if snapshot else None)
        if is_affordable and not position.is_finished and not position.is_skipping:
            self.save()

    def _record_epoch(self) -> bool:
        self._write_records()
        history = self.trainee.best().progress.history
        for row in history[self._tracked_epochs :]:
            self._tracker.log_epoch(row)
        self._tracked_epochs = len(history)
        return self._saving.is_affordable

    def _write_records(self) -> None:
        records = self.trainee.records()
        self._write_history(self.folder, self.trainee.best().progress.history)
        for member, history in enumerate(records.histories):
            self._write_history(self._folder_of(member), history)
        for name, rows in records.tables:
            if rows != self._written.get(path := self.folder.path / name):
                write_whole(path, "".join(json.dumps(row) + "\n" for row in rows).encode())
                self._written[path] = rows.copy()

    def _write_history(self, folder: RunFolder, rows: list[Row]) -> None:
        written = self._written.get(folder.path)
        if written is not None and rows[: len(written)] == written:
            for row in rows[len(written) :]:
                folder.append_history(row)
        else:
            folder.write_history(rows)
        self._written[folder.path] = rows.copy()

    def _folder_of(self, member: int) -> RunFolder:
        path = self.folder.path / MEMBERS / str(member)
        with explaining_write_errors(path):
            path.parent.mkdir(exist_ok=True)  # but never a run folder that has just been moved
            path.mkdir(exist_ok=True)
        return RunFolder(path)

    def save(self) -> None:
        """Writes a checkpoint, and all that follows from it. Collective."""
        with self._saving.spending():
            self._latest = self._latest._replace(serial=self._latest.serial + 1)
            snapshot = self.trainee.snapshot()
            self.world.on_root(self.folder.require_in_place)
            content = self.world.each(lambda: self._write_files(snapshot) if snapshot else b"")
            if self.mirror is not None:
                self.mirror.update(self._latest.identity.run_id, content)
        if not self.trainee.position.epoch:
            self._saving.seconds = 0.0  # this save must not keep the first epoch from being saved

    def _write_files(self, snapshot: Snapshot) -> bytes:
        content = encode(self._latest._replace(state=snapshot))
        write_checkpoint(self.folder.path, content)
        if snapshot["updates"]:
            self._write_model(self.folder.path / LAST_MODEL, snapshot, best=False)
        self._write_best_model(snapshot)
        for member, own, offers_best in self.trainee.member_models(snapshot):
            self._write_model(self._folder_of(member).path / LAST_MODEL, own, best=False)
            self._write_model(self._folder_of(member).path / BEST_MODEL, own, best=offers_best)
        self._write_records()
        self.write_summary("running")
        return content

    def _write_best_model(self, snapshot: Snapshot | None) -> None:
        best = self.trainee.best()
        if snapshot and best.row and (best.name, best.row) != self._saved_best:
            self._write_model(self.folder.path / BEST_MODEL, snapshot, best=True)
            self._saved_best = best.name, best.row

    @functools.cached_property
    def _models(self) -> ModelFiles:
        spare = self.setup.starting_model().to(getattr(torch, self.config.dtype))
        return ModelFiles(spare, self.setup.splits)

    def _write_model(self, path: Path, snapshot: Snapshot, best: bool) -> None:
        models, checkpoint = self._models, self._models.content(snapshot, best=best)
        splits, is_the_result = self.setup.splits, path == self.folder.path / BEST_MODEL
        # An earlier job may have fitted these to the isolated atoms, which changes the readout.
        is_settled = is_the_result or self.trainee.position.is_finished
        may_be_fitted = is_settled and bool(len(splits.isolated_atoms.rows))
        is_kept = path not in self._known_models and models.holds(path, checkpoint, may_be_fitted)
        self._known_models.add(path)
        if is_kept:
            if path.name == BEST_MODEL:
                models.restore_beside(path)
        elif is_the_result:  # as it was validated, until `finish_best_model`
            self._forget_the_last_checks()
            models.write(path, checkpoint)
        elif best and not self.trainee.best().progress.best_epoch:  # members fall back on the start
            models.write(path, checkpoint)
        else:
            models.write(path, models.with_atoms_fitted(checkpoint))

    def _forget_the_last_checks(self) -> None:
        self._of_best_model = {}
        self.log.warnings.forget("model")
        with contextlib.suppress(OSError):  # it describes the model that is being replaced
            (self.folder.path / METHODS).unlink()

    def finish_best_model(self) -> Best:
        """Completes best_model.pth after the job's last save, and returns its model. Collective."""
        best = fit_best_model(self.setup, self.trainee.best(), self.folder.path / BEST_MODEL)
        if best.row:
            self._of_best_model["best"] = best.row
        return best

    def write_summary(self, status: str, **details: Any) -> None:
        progress, settings = self.trainee.best().progress, self.setup.settings
        checked = self._of_best_model.get("best")
        if checked and not _is_same_epoch(checked, progress.best_row):
            self._forget_the_last_checks()
        summary: dict[str, Any] = {
            "status": status,
            "model": self.config.model or "m3gnet",
            "ranks": self.world.size,
            "hosts": list(dict.fromkeys(self.world.host_names)),
            "epochs": progress.epoch,
            "steps": progress.steps_taken(settings),
            "train_seconds": progress.seconds
            + sum(row["train_seconds"] for row in progress.history),
            "skipped_steps": progress.skipped_steps,
            "start": progress.start or None,
            "final": progress.history[-1] if progress.history else None,
            "best": progress.best_row or None,
            "planned_epochs": progress.planned_epochs,
            "held_out_until": progress.held_out_until or None,
            "accepted": self.setup.splits.review.accepted,
            "recipe": vars(self.setup.recipe),
        } | dict(self.trainee.records().summary)
        summary |= self._of_best_model
        summary |= self.log.warnings.for_summary(warning_of_no_gain(summary["best"], progress))
        self.folder.write_summary(summary | details | {"versions": _versions()})

    @contextlib.contextmanager
    def keeping_the_best_model(self) -> Iterator[None]:
        """If the work within fails."""
        try:
            yield
        except RunError:
            loss = self._loss_of_the_folder()
            if self.is_open:
                with contextlib.suppress(Exception):  # the device may be what has failed
                    self._write_best_model(self.trainee.snapshot_alone())
            if loss is not None:
                raise loss from None
            raise

    def close(self) -> None:
        self._closing.close()

    def _loss_of_the_folder(self) -> RunError | None:
        """A write also fails if the folder has just been moved."""
        try:
            self.folder.require_in_place()
        except RunError as loss:
            return loss
        return None


def _is_same_epoch(one: Row, other: Row) -> bool:
    """By what the fit to the isolated atoms leaves as it is."""
    return all(one.get(key) == other.get(key) for key in ("epoch", "train_loss"))


def _versions() -> dict[str, str]:
    libraries = {name: str(importlib.import_module(name).__version__) for name in LIBRARIES}
    ours = {"mpi_train": __version__, "python": platform.python_version(), "mpi": library_name()}
    return ours | libraries
