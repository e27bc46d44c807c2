"""A job that trains several members, by pbt or as a committee."""

import io
from typing import Any

import torch
from loguru import logger

from mpi_train.errors import RunError
from mpi_train.files import load_torch_file
from mpi_train.model.stock_files import model_from_checkpoint
from mpi_train.parallel.world import is_fault_tolerant
from mpi_train.population import birth
from mpi_train.population.member import Members
from mpi_train.population.output import PopulationWriter
from mpi_train.population.rounds import Rounds
from mpi_train.population.tables import layout_table, schedule_table
from mpi_train.population.teams import Packed, Team, pack
from mpi_train.run.checkpoints import Checkpoint
from mpi_train.startup.starting_model import Calibration
from mpi_train.training.job import Job
from mpi_train.training.report_refresh import Best


class PopulationJob(Job):
    writer: PopulationWriter
    keeper_class = PopulationWriter

    def _put_on_device(self, origin: Checkpoint) -> None:
        super()._put_on_device(origin)
        self._start = origin.start
        self._saved: dict[str, Any] | None = origin.state.get("population")

    def _train(self) -> None:
        if self.writer.members is None:
            self._assemble()
        members, ledger = self._members, self._members.ledger
        has_begun = bool(ledger.epoch) or not ledger.is_between_epochs
        self._announce_progress(members.is_finished, has_begun)
        Rounds(members, self._loop(members.team.ranks), self.writer).run(self.report)
        if self.config.population_mode == "pbt":
            logger.info(f"The winning schedule:\n{schedule_table(ledger)}")

    def _assemble(self) -> None:
        """From the saved population, or else a new one, on the ranks that there are now."""
        world, config, saved = self.world, self.config, self._saved
        assert config.population is not None
        team = Team(world, config.population, self.state)
        logger.info(f"Members ({config.population_mode}):\n{layout_table(team.layout, world)}")
        if saved is None:
            self.watchdog.activity = "the making of the members"
            for member in range(config.population):
                if packed := self._newborn(member, is_needed=member in team.members):
                    team.put(member, packed)
            self._members = Members(birth.new_ledger(config, self.state.progress.start), team)
        else:
            self._members = Members.restored(saved, team)
            self._saved = saved if is_fault_tolerant() else None  # it is large
        self.writer.follow(self._members)

    def _newborn(self, member: int, is_needed: bool) -> Packed | None:
        model = model_from_checkpoint(self._start, "the checkpoint")
        if birth.has_own_weights(member, self.config):
            config = birth.config_of(member, self.config)
            calibration = Calibration(self.world, self.device, config)
            model = calibration.other_new_model(self.splits, model.shape)
        if not is_needed:
            return None
        return pack(self._new_state(model.to(getattr(torch, self.config.dtype))), hosts=[])

    def _recover(self) -> None:
        """A lost rank may have taken a member with it, so all go back to the last checkpoint."""
        world, (serial, content) = self.world, self.writer.spare
        if not is_fault_tolerant():
            raise RunError("Ranks were lost. The same command continues from the last checkpoint.")
        serials = world.all_gather(serial)
        content = world.broadcast_bytes(content, serials.index(max(serials)))
        if content:
            self._saved = load_torch_file(io.BytesIO(content), "the last checkpoint")
        self.writer.open()
        self._assemble()

    def _position(self) -> str:
        return self._members.ledger.position

    def _best(self) -> Best:
        return self._members.best()
