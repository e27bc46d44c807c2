"""Keeping the run folder in step with the training state.

The checkpoint is the record. Models and history follow from it, and are rewritten on a restart.
"""

import contextlib
import importlib
import io
import platform
from collections.abc import Iterator
from typing import Any

from loguru import logger

from mpi_train import __version__
from mpi_train.config.toml_file import to_toml
from mpi_train.errors import RunError, StoppedEarly
from mpi_train.files import explaining_write_errors, load_torch_file, torch_bytes, write_whole
from mpi_train.parallel.world import World, library_name
from mpi_train.run.checkpoints import Checkpoint, encode, make_room_for, write_checkpoint
from mpi_train.run.folder import BEST_MODEL, CONFIG, LAST_MODEL, LOG, RunFolder
from mpi_train.run.log import RunLog
from mpi_train.run.mirror import Mirror
from mpi_train.run.time_budget import TimeBudget
from mpi_train.run.tracker import Tracker
from mpi_train.startup.splits import Splits
from mpi_train.step.state import TrainingState
from mpi_train.training.model_files import write_model
from mpi_train.training.verdict import verdict

# Where epochs are short, some end without a checkpoint, so that saving takes at most this part.
LARGEST_SAVING_PART = 0.01
LIBRARIES = ("torch", "numpy", "ase", "mpi4py")  # whose versions the summary gives


class RunWriter:
    """Exists on every rank, since any may become rank 0. Only rank 0 writes."""

    def __init__(
        self,
        world: World,
        state: TrainingState,
        origin: Checkpoint,
        folder: RunFolder,
        log: RunLog,
        splits: Splits,
        mirror: Mirror | None,
    ) -> None:
        self.world, self.state, self.folder, self.log = world, state, folder, log
        self.splits, self.mirror = splits, mirror
        self._latest = origin
        self._began_as_root = world.is_root
        self._tracker: Tracker | None = None
        self._saving = TimeBudget(LARGEST_SAVING_PART)
        self._saved_best_epoch: int | None = None
        self._earlier_summary: dict[str, Any] = {}

    def open(self) -> None:
        """Collective. Also after the ranks have changed."""
        self.world.on_root(self._open)
        self.log.relay_warnings()

    def _open(self) -> None:
        config, path = self.state.config, self.folder.path
        if self._tracker is None:
            if not self._began_as_root:
                self.folder.claim()
                make_room_for(self._latest.identity.run_id, self.folder)
            self._earlier_summary = self.folder.read_summary()
            with explaining_write_errors(path / LOG):
                self.log.open(path / LOG)
            write_whole(path / CONFIG, to_toml(config).encode(errors="replace"))
            self._tracker = Tracker(config, self._latest.identity.run_id, self.state.progress.epoch)
        self.folder.write_history(self.state.progress.history)
        self.write_summary("running")

    @property
    def is_due(self) -> bool:
        return self.world.is_root and self._saving.waited >= self.state.config.checkpoint_every

    def record_epoch(self) -> None:
        """Collective."""
        self.log.relay_warnings()
        self.world.on_root(self.folder.require_in_place)
        is_affordable = self.world.from_root(self._record_epoch)
        if (
            is_affordable
            and not self.state.is_finished
            and not self.state.progress.skipped_in_a_row
        ):
            self.save()

    def _record_epoch(self) -> bool:
        config, progress = self.state.config, self.state.progress
        assert self._tracker is not None
        self.folder.append_history(progress.history[-1])
        self._tracker.log_epoch(progress.history[-1])
        if config.save_checkpoint and (progress.epoch - 1) % config.ckpt_interval == 0:
            self._write_model(f"ckpt_{progress.epoch - 1}.pth", best=False)
        return self._saving.is_affordable

    def save(self) -> None:
        """Collective."""
        with self._saving.spending():
            self._latest = self._latest._replace(serial=self._latest.serial + 1)
            snapshot = self._snapshot()
            self.world.on_root(self.folder.require_in_place)
            content = self.world.on_root(lambda: self._write_files(snapshot or {}))
            if self.mirror is not None:
                self.mirror.update(self._latest.identity.run_id, content or b"")
        if not self.state.progress.epoch:
            self._saving.seconds = 0.0  # this save must not keep the first epoch from being saved

    def _snapshot(self) -> dict[str, Any] | None:
        """Collective. The checkpoint's state, on rank 0."""
        own = self.world.each(lambda: self.world.host.is_root and self.state.host_snapshot())
        parts = self.world.gather(torch_bytes(own) if own else b"")

        def joined() -> dict[str, Any]:
            hosts = [load_torch_file(io.BytesIO(part), "a host's state") for part in parts if part]
            return self.state.snapshot() | {"hosts": hosts}

        return self.world.on_root(joined)

    def _write_files(self, snapshot: dict[str, Any]) -> bytes:
        content = encode(self._latest._replace(state=snapshot))
        write_checkpoint(self.folder.path, content)
        if self.state.optimizer.updates:
            self._write_model(LAST_MODEL, best=False)
        self._write_best_model()
        self.write_summary("running")
        return content

    def _write_best_model(self) -> None:
        progress = self.state.progress
        if progress.best_row and progress.best_epoch != self._saved_best_epoch:
            self._write_model(BEST_MODEL, best=True)
            self._saved_best_epoch = progress.best_epoch

    def _write_model(self, name: str, best: bool) -> None:
        write_model(self.folder.path / name, self.state.stock_checkpoint(best=best), self.splits)

    def write_summary(self, status: str, **details: Any) -> None:
        progress = self.state.progress
        summary = {
            "status": status,
            "ranks": self.world.size,
            "hosts": list(dict.fromkeys(self.world.host_names)),
            "epochs": progress.epoch,
            "steps": self.state.steps_taken,
            "skipped_steps": progress.skipped_steps,
            "start": progress.start or None,
            "final": progress.history[-1] if progress.history else None,
            "best": progress.best_row or None,
            "accepted": self.splits.review.accepted,
            "warnings": [*verdict(progress, self.state.config), *self.splits.review.warnings],
        }
        earlier = self._earlier_summary
        if earlier.get("best") == summary["best"]:  # so the last scores still describe that model
            summary |= {key: earlier[key] for key in ("start", "test", "drift") if key in earlier}
        self.folder.write_summary(summary | details | {"versions": _versions()})

    def report_end(self, error: BaseException) -> None:
        """On this rank alone, and as far as the disk allows: the others may be gone."""
        if self._tracker is not None:
            status = "stopped" if isinstance(error, StoppedEarly) else "failed"
            message = str(error) or type(error).__name__
            self.log.append(f"{status.capitalize()}: {message}")
            with contextlib.suppress(RunError):
                self.write_summary(status, message=message)

    def report_stall(self, message: str) -> None:
        logger.error(message)
        if self._tracker is not None:
            self.write_summary("failed", message=message)

    @contextlib.contextmanager
    def recording_the_end(self) -> Iterator[None]:
        try:
            yield
        except BaseException as raised:
            error = self._cause_of(raised)
            if self._tracker is not None and isinstance(error, RunError):
                with contextlib.suppress(Exception):  # the device may be what has failed
                    self._write_best_model()
            self.report_end(error)
            if error is raised:
                raise
            raise error from None
        finally:
            if self._tracker is not None:
                self._tracker.close()

    def _cause_of(self, error: BaseException) -> BaseException:
        """A write also fails if the folder has just been moved."""
        try:
            self.folder.require_in_place()
        except RunError as loss:
            return loss if isinstance(error, RunError) else error
        return error


def _versions() -> dict[str, str]:
    libraries = {name: str(importlib.import_module(name).__version__) for name in LIBRARIES}
    ours = {"mpi_train": __version__, "python": platform.python_version(), "mpi": library_name()}
    return ours | libraries
