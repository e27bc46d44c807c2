"""A population's run. Teams take their members through some epochs apart, and then all meet."""

import dataclasses
from typing import NamedTuple

from loguru import logger

from mpi_train.errors import Diverged, RunError, StoppedEarly
from mpi_train.parallel.wake_up import WakeUp
from mpi_train.population import pbt
from mpi_train.population.birth import frames_of
from mpi_train.population.member import Members
from mpi_train.population.output import PopulationWriter
from mpi_train.population.sync_schedule import interval_of, next_meeting
from mpi_train.population.tables import member_table, replacement_line
from mpi_train.step.progress import Progress
from mpi_train.training.loop import Loop
from mpi_train.training.report_refresh import ReportRefresh


class MemberStatus(NamedTuple):
    """What a rank brings to a meeting. The first rank of a team speaks for its members."""

    progress: dict[int, Progress]  # by member
    diverged: list[int]
    failure: RunError | None
    stop_reason: str | None
    wants_save: bool


class Rounds:
    """All methods are collective."""

    def __init__(self, members: Members, loop: Loop, writer: PopulationWriter) -> None:
        """`loop` is that of this rank's team."""
        self.members, self.loop, self.writer = members, loop, writer
        self.world, self.ledger, self.config = members.world, members.ledger, members.config
        self._steps_per_epoch = members.state.steps_per_epoch
        self._wake_up = WakeUp(self.world, [ranks[0] for ranks in members.team.layout.teams])

    def run(self, report: ReportRefresh) -> None:
        members, ledger, writer, timer = self.members, self.ledger, self.writer, self.loop.timer
        try:
            while not members.is_finished:
                until = next_meeting(self.config, self._steps_per_epoch, ledger.earliest_meeting)
                news = self._meet(self._take_turns(until), until)
                if not any(ledger.has_work(member, until) for member in range(len(ledger.members))):
                    self._close_round(until)
                    writer.record_epoch()
                    report.after_epoch(members.best(), timer)
                reason = next(filter(None, (own.stop_reason for own in news)), None)
                if reason and not members.is_finished:
                    raise StoppedEarly(f"Stopped by {reason}.")
                if any(own.wants_save for own in news) and not ledger.is_skipping:
                    writer.save()
        except StoppedEarly:
            writer.save()
            report.before_stopping(members.best(), timer)
            raise
        writer.save()
        timer.finish_trace(self.loop.world)

    def _take_turns(self, until: int) -> RunError | None:
        """Takes the team's members to the end of that epoch, unless a meeting cannot wait."""
        for member in self.members.team.members:
            try:
                while self.ledger.has_work(member, until):
                    if not self._take_turn(member):
                        return None
            except StoppedEarly:
                break
            except RunError as error:  # raised on all of the team's ranks
                if not isinstance(error, Diverged) or self.config.population_mode != "pbt":
                    return type(error)(f"Member {member}: {error}")
                self.ledger.diverged.append(member)
        return None

    def _take_turn(self, member: int) -> bool:
        splits = self.loop.splits._replace(
            train=frames_of(member, self.config, self.loop.splits.train)
        )
        self.members.team.bring(member)
        with self.members.viewing(member):
            loop = dataclasses.replace(self.loop, splits=splits, member=member)
            return loop.finish_epoch(lambda: self.writer.is_due or self._wake_up.is_heard())

    def _meet(self, failure: RunError | None, until: int) -> list[MemberStatus]:
        ledger, team, stop = self.ledger, self.members.team, self.loop.stop
        self.loop.watchdog.activity = f"the members' meeting after epoch {until}"
        with self.loop.timer("waiting"):
            self._wake_up.meet(lambda: bool(failure or stop.reason or self.writer.is_due))
        progress = {member: ledger.news_of(member) for member in team.members if team.ranks.is_root}
        news = self.world.all_gather(
            MemberStatus(progress, ledger.diverged, failure, stop.reason, self.writer.is_due)
        )
        for own in news:
            for member, member_news in own.progress.items():
                ledger.take_news(member, member_news)
        ledger.diverged = sorted({member for own in news for member in own.diverged})
        self.members.show_best()
        for own in news:
            if own.failure is not None:
                raise own.failure
        return news

    def _close_round(self, epoch: int) -> None:
        config, ledger, members = self.config, self.ledger, self.members
        size, diverged = len(ledger.members), ledger.diverged
        if len(diverged) == size:
            raise Diverged(
                f"Every member has diverged by epoch {epoch}. The last checkpoint is intact. "
                "Check any frames named above, or start again with a lower --lr."
            )
        ledger.epoch = epoch
        holders = ledger.holders_of_the_best_model()
        ledger.best = holders[0]
        logger.info(f"Epoch: {ledger.epoch} / {config.epochs}\n{member_table(ledger)}")
        is_last = members.is_out_of_epochs
        is_due = epoch % interval_of(config, self._steps_per_epoch) == 0
        replacements = []
        if config.population_mode == "pbt":
            scores = [ledger.score(member) for member in range(size)]
            seed = [config.seed, ledger.epoch, 5]
            replacements = pbt.choose_replacements(
                scores, is_due and not is_last, spared=holders[:1], seed=seed
            )
        if is_due or is_last or diverged:
            ledger.record_interval(config, replacements)
        fallen = ledger.diverged_holder_of_the_best_model()
        for replacement in replacements:
            logger.info(replacement_line(replacement, replacement.child in diverged))
            members.replace(replacement, keeps_best_model=replacement.child == fallen)
        ledger.best, ledger.diverged = ledger.best if fallen is None else fallen, []
        members.show_best()
