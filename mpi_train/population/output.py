"""The run folder of a population. At the top it looks like a single run of the best member."""

import json
from typing import Any

from mpi_train.files import explaining_write_errors, torch_bytes, write_whole
from mpi_train.parallel.world import is_fault_tolerant
from mpi_train.population.member import Members
from mpi_train.population.teams import unpack
from mpi_train.run.folder import BEST_MODEL, LAST_MODEL, LINEAGE, MEMBERS, SCHEDULE, RunFolder
from mpi_train.step.progress import Progress
from mpi_train.tables import Row
from mpi_train.training.model_files import write_model
from mpi_train.training.output import RunWriter

NEAR_MISS = 1.1  # times the start's loss


class PopulationWriter(RunWriter):
    """Rank 0 has the members' tensors only while it saves, so only then does it write models."""

    members: Members | None = None  # until they are born, the checkpoint is a single run's
    spare = (0, b"")  # the last checkpoint's number and population, where ranks may be lost

    def follow(self, members: Members) -> None:
        """Collective."""
        self.members = members
        self._histories: dict[str, list[Row]] = {}  # as written, by folder
        self._lineage_length, self._tracked_epochs = -1, members.ledger.epoch
        self.world.on_root(self._write_records)

    def record_epoch(self) -> None:
        members = self.members
        assert members is not None
        self.log.relay_warnings()
        self.world.on_root(self.folder.require_in_place)
        is_wanted = self.world.from_root(self._record_epoch)
        if is_wanted and not members.is_finished and not members.ledger.is_skipping:
            self.save()

    def _record_epoch(self) -> bool:
        assert self._tracker is not None
        self._write_records()
        history = self.state.progress.history
        for row in history[self._tracked_epochs :]:
            self._tracker.log_epoch(row)
        self._tracked_epochs = len(history)
        return self._saving.is_affordable or self._numbered_model() is not None

    def _write_records(self) -> None:
        assert self.members is not None
        ledger = self.members.ledger
        self._write_history(self.folder, ledger.members[ledger.best].history)
        for member, progress in enumerate(ledger.members):
            self._write_history(self._folder_of(member), progress.history)
        if len(ledger.lineage) != self._lineage_length:
            self._lineage_length = len(ledger.lineage)
            files = {LINEAGE: ledger.lineage}
            if self.state.config.population_mode == "pbt":
                files[SCHEDULE] = ledger.winning_schedule()
            for name, rows in files.items():
                text = "".join(json.dumps(row) + "\n" for row in rows)
                write_whole(self.folder.path / name, text.encode())

    def _write_history(self, folder: RunFolder, rows: list[Row]) -> None:
        written = self._histories.get(str(folder.path))
        if written is not None and rows[: len(written)] == written:
            for row in rows[len(written) :]:
                folder.append_history(row)
        else:
            folder.write_history(rows)
        self._histories[str(folder.path)] = rows.copy()

    def _folder_of(self, member: int) -> RunFolder:
        path = self.folder.path / MEMBERS / str(member)
        with explaining_write_errors(path):
            path.parent.mkdir(exist_ok=True)  # but never a run folder that has just been moved
            path.mkdir(exist_ok=True)
        return RunFolder(path)

    def _snapshot(self) -> dict[str, Any] | None:
        if self.members is None:
            return super()._snapshot()
        population = self.members.snapshot()
        if is_fault_tolerant():
            content = self.world.broadcast_bytes(torch_bytes(population))
            self.spare = (self._latest.serial, content)
        if not self.world.is_root:
            return None
        return population["members"][self.members.ledger.best] | {"population": population}

    def _write_files(self, snapshot: dict[str, Any]) -> bytes:
        members = self.members
        if members is None:
            return super()._write_files(snapshot)
        members.team.vacate()
        unpack(self.state, snapshot)
        members.show_best()
        content = super()._write_files(snapshot)
        if self.state.progress.best_row:
            self._write_model(BEST_MODEL, best=True)
        if name := self._numbered_model():
            self._write_model(name, best=False)
        for member, packed in enumerate(snapshot["population"]["members"]):
            unpack(self.state, packed)
            with members.viewing(member) as state:
                if state.progress.best_row and member not in members.ledger.diverged:
                    for name, best in (
                        (LAST_MODEL, False),
                        (BEST_MODEL, _offers_best(state.progress)),
                    ):
                        model = state.stock_checkpoint(best=best)
                        write_model(self._folder_of(member).path / name, model, self.splits)
        self._write_records()
        return content

    def _numbered_model(self) -> str | None:
        assert self.members is not None
        config, ledger = self.state.config, self.members.ledger
        is_due = ledger.epoch and (ledger.epoch - 1) % config.ckpt_interval == 0
        if config.save_checkpoint and is_due and ledger.is_between_epochs:
            return f"ckpt_{ledger.epoch - 1}.pth"
        return None

    def _write_best_model(self) -> None:
        """Not on its own: the state may have another member's tensors."""

    def write_summary(self, status: str, **details: Any) -> None:
        config = self.state.config
        population = {"mode": config.population_mode, "members": config.population}
        population["best_member"] = self.members.ledger.best if self.members else None
        super().write_summary(status, population=population, **details)


def _offers_best(progress: Progress) -> bool:
    """Members that all fell back on the start would show no spread, so a near miss is kept."""
    last, best = (
        progress.metrics_of(epoch)["loss"] for epoch in (progress.epoch, progress.best_epoch)
    )
    return bool(progress.best_epoch) or last > NEAR_MISS * best
