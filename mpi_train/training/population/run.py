"""A population's run. Teams take their members through some epochs apart, and then synchronize."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mpi_train.console import logger
from mpi_train.errors import Diverged, RunError, StoppedEarly
from mpi_train.parallel.wake_up import WakeUp
from mpi_train.parallel.world import is_fault_tolerant
from mpi_train.run_folder.checkpoints import POPULATION_FORMAT, SavedPopulation, Snapshot
from mpi_train.run_folder.folder import LINEAGE, SCHEDULE
from mpi_train.step.progress import Progress
from mpi_train.step.state import TrainingState
from mpi_train.training.length import reconsider_length
from mpi_train.training.population import pbt
from mpi_train.training.population.progress import PopulationProgress, interval_of, next_meeting
from mpi_train.training.population.starts import MemberStarts, frames_of, initial_model, seed_of
from mpi_train.training.population.tables import (
    layout_table,
    member_table,
    replacement_line,
    schedule_table,
)
from mpi_train.training.population.teams import Team, member_snapshot
from mpi_train.training.setup import Setup
from mpi_train.training.trainee import Best, Pause, Position, Records, epoch_name

NEAR_MISS = 1.1  # times the start's loss


class MemberStatus(NamedTuple):
    """What a rank tells the others after a round. A team's first rank speaks for its members."""

    progress: dict[int, Progress]  # by member
    diverged: list[int]
    failure: RunError | None
    stop_reason: str | None
    wants_save: bool


class Population:
    """The Trainee of several members. Every rank has all their progress, and its team's tensors."""

    def __init__(self, setup: Setup, saved: Snapshot | None) -> None:
        """Goes on from `saved`, if there is one. Collective."""
        self.setup, self.settings, self.world = setup, setup.settings, setup.session.world
        self._start = (
            Progress.from_json(saved["progress"]) if saved else setup.state.progress
        ).start
        population = saved.get("population") if saved else None
        # Where ranks may be lost, all keep the last population that was saved, and count them.
        self._saves, self._spare = 0, population if is_fault_tolerant() else None
        self._assemble(population)

    def _assemble(self, saved: SavedPopulation | None) -> None:
        """On the ranks that there are now."""
        setup, settings = self.setup, self.settings
        self.team = team = Team(self.world, settings.population, setup.state)
        self.ranks, layout = team.ranks, team.layout
        logger.info(f"Members ({settings.population_mode}):\n{layout_table(layout, self.world)}")
        if saved is None:
            self.progress = PopulationProgress.at_the_start(settings, self._start)
            self._make_members()
        else:
            self.progress = PopulationProgress.from_json(saved["ledger"])
            for member in team.members:
                team.put(member, saved["members"][member])
        for progress in self.progress.members:
            progress.plan_for(settings)
        self._epochs = setup.epochs_on(team.ranks)
        self._wake_up = WakeUp(self.world, [ranks[0] for ranks in layout.teams])

    def _make_members(self) -> None:
        setup = self.setup
        setup.session.watchdog.activity = "the making of the members"
        starts = MemberStarts(setup)
        for member, progress in enumerate(self.progress.members):
            model = initial_model(member, setup)
            if errors := starts.take_own_weights(member, model):
                progress.start = progress.start | errors
            noise = starts.noise_for(member, model)
            if member in self.team.members:
                state = TrainingState(
                    model, self.settings, setup.splits.train, setup.origin.whitening
                )
                # The weights to fall back on stay without it, as their errors are the start's.
                for weights in (state.flat.weights, state.optimizer.averaged_weights):
                    clean = state.flat.by_name(state.start_weights)
                    for name, values in noise.items():
                        state.flat.by_name(weights)[name].copy_(clean[name] + values)
                self.team.put(member, member_snapshot(state, hosts=[]))

    @property
    def position(self) -> Position:
        return self.progress.position(self.settings)

    def best(self) -> Best:
        member = self.progress.best
        progress = self.progress.members[member]
        name = f"member {member}, {epoch_name(progress.best_epoch)}"
        return Best(name, progress, lambda: self.team.predicting_with_best_of(member))

    def records(self) -> Records:
        progress, mode = self.progress, self.settings.population_mode
        tables = [(LINEAGE, progress.lineage)]
        if mode == "pbt":
            tables.append((SCHEDULE, progress.winning_schedule()))
        summary = {"mode": mode, "members": len(progress.members), "best_member": progress.best}
        return Records([own.history for own in progress.members], tables, [("population", summary)])

    def advance(self, wants_save: Callable[[], bool]) -> Pause:
        progress = self.progress
        until = next_meeting(self.settings, progress.earliest_meeting, progress.planned_epochs)
        statuses = self._synchronize(self._take_turns(until, wants_save), until, wants_save)
        is_over = not any(progress.has_work(own, until) for own in range(len(progress.members)))
        if is_over:
            self._close_round(until)
        reason = next(filter(None, (own.stop_reason for own in statuses)), None)
        return Pause(is_over, any(own.wants_save for own in statuses), reason)

    def _take_turns(self, until: int, wants_save: Callable[[], bool]) -> RunError | None:
        """Takes the team's members to the end of that epoch, unless the others cannot wait."""
        settings, splits = self.settings, self.setup.splits
        for number in self.team.members:
            own = dataclasses.replace(settings, seed=seed_of(number, settings.seed))
            frames = splits._replace(train=frames_of(number, settings, splits.train))
            epochs = dataclasses.replace(self._epochs, splits=frames, member=number)
            try:
                while self.progress.has_work(number, until):
                    self.team.load(number, own, self.progress.members[number])
                    if not epochs.finish_epoch(lambda: wants_save() or self._wake_up.heard() > 0):
                        return None
            except StoppedEarly:
                break
            except RunError as error:  # raised on all of the team's ranks
                if not isinstance(error, Diverged) or settings.population_mode != "pbt":
                    return type(error)(f"Member {number}: {error}")
                self.progress.diverged.append(number)
        return None

    def _synchronize(
        self, failure: RunError | None, until: int, wants_save: Callable[[], bool]
    ) -> list[MemberStatus]:
        progress, team, stop = self.progress, self.team, self.setup.session.stop
        self.setup.session.watchdog.activity = f"the members' meeting after epoch {until}"
        with self.setup.timer("waiting"):
            self._wake_up.meet(lambda: bool(failure or stop.reason or wants_save()))
        news = {member: progress.news_of(member) for member in team.members if team.ranks.is_root}
        statuses = self.world.all_gather(
            MemberStatus(news, progress.diverged, failure, stop.reason, wants_save())
        )
        for own in statuses:
            for member, member_news in own.progress.items():
                progress.take_news(member, member_news)
        progress.diverged = sorted({member for own in statuses for member in own.diverged})
        for own in statuses:
            if own.failure is not None:
                raise own.failure
        return statuses

    def _close_round(self, epoch: int) -> None:
        settings, progress = self.settings, self.progress
        size, diverged = len(progress.members), progress.diverged
        if len(diverged) == size:
            raise Diverged(
                f"Every member has diverged by epoch {epoch}. The last checkpoint is intact. "
                "Check any frames named above, or start again with a lower --lr."
            )
        holders = progress.holders_of_the_best_model()
        progress.epoch, progress.best = epoch, holders[0]
        logger.info(f"Epoch: {epoch} / {progress.planned_epochs}\n{member_table(progress)}")
        planned = reconsider_length(progress.members[progress.best], settings)
        for own in progress.members:
            own.planned_epochs = planned
        is_last, is_due = progress.is_out_of_epochs(settings), epoch % interval_of(settings) == 0
        replacements = []
        if settings.population_mode == "pbt":
            scores = [progress.score(member) for member in range(size)]
            replacements = pbt.choose_replacements(
                scores, is_due and not is_last, spared=holders[:1], seed=[settings.seed, epoch, 5]
            )
        if is_due or is_last or diverged:
            progress.record_interval(settings, replacements)
        fallen = progress.diverged_holder_of_the_best_model()
        for replacement in replacements:
            logger.info(replacement_line(replacement, replacement.child in diverged))
            self.team.copy(replacement.parent, replacement.child, replacement.child == fallen)
            progress.replace(replacement, keeps_best_model=replacement.child == fallen)
        progress.best, progress.diverged = progress.best if fallen is None else fallen, []
        if settings.population_mode == "pbt" and self.position.is_finished:
            logger.info(f"The winning schedule:\n{schedule_table(progress)}")

    def snapshot(self) -> Snapshot | None:
        """That of the best member, with the whole population in it."""
        members = list[Snapshot]()
        for number, progress in enumerate(self.progress.members):
            if received := self.team.send(number, target=0):
                members.append({**received, "progress": progress.to_json()})
        ledger = self.progress.to_json()
        population = SavedPopulation(format=POPULATION_FORMAT, ledger=ledger, members=members)
        if is_fault_tolerant():
            self._saves, self._spare = self._saves + 1, self.world.broadcast_tensors(population)
        return {**members[self.progress.best], "population": population} if members else None

    def snapshot_alone(self) -> None:
        return None

    def member_models(self, snapshot: Snapshot) -> Iterator[tuple[int, Snapshot, bool]]:
        """Members that all fell back on the start would show no spread, so a near miss is kept."""
        for member, own in enumerate(self.progress.members):
            if own.best_row and member not in self.progress.diverged:
                last, best = (own.metrics_of(at)["loss"] for at in (own.epoch, own.best_epoch))
                offers_best = bool(own.best_epoch) or last > NEAR_MISS * best
                yield member, snapshot["population"]["members"][member], offers_best

    def recover(self) -> None:
        """A lost rank may have taken a member with it, so all go back to the last checkpoint."""
        if not is_fault_tolerant():
            raise RunError("Ranks were lost. The same command continues from the last checkpoint.")
        saves = self.world.all_gather(self._saves)
        self._spare = self.world.broadcast_tensors(self._spare, saves.index(max(saves)))
        self._saves = max(saves)
        self._assemble(self._spare)
