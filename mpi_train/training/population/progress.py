"""What every rank knows of every member: all but the tensors."""

import copy
import dataclasses
import json
import math
from dataclasses import dataclass, field

import numpy as np

from mpi_train.config.resolved import Settings
from mpi_train.optim.schedule import epochs_before_decay
from mpi_train.step.progress import Progress
from mpi_train.tables import Row
from mpi_train.training.population.pbt import Replacement, first_lr_factors
from mpi_train.training.trainee import Position

STEPS_PER_INTERVAL = 500  # makes that wait and the copy of a member small costs, on any link
FEWEST_INTERVALS = 10


@dataclass
class PopulationProgress:
    """Plain values only: a checkpoint holds them as JSON."""

    members: list[Progress]
    epoch: int = 0  # of the last meeting. Members may be some epochs further.
    best: int = 0  # the member with the best model
    diverged: list[int] = field(default_factory=list)  # since the last meeting
    lineage: list[Row] = field(default_factory=list)  # a row a member and interval

    @classmethod
    def at_the_start(cls, settings: Settings, start: Row) -> "PopulationProgress":
        lr_range = settings.pbt_lr_range if settings.population_mode == "pbt" else 1.0
        factors = first_lr_factors(settings.population, lr_range)
        return cls([Progress.at_the_start(settings, start=start, lr_factor=own) for own in factors])

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "PopulationProgress":
        values = json.loads(text)
        return cls(**values | {"members": [Progress(**member) for member in values["members"]]})

    def position(self, settings: Settings) -> Position:
        is_ahead = any(own.step or own.epoch > self.epoch for own in self.members)
        is_in_a_round = bool(self.diverged) or is_ahead
        finished = max(self.epoch, min(own.epoch for own in self.members))
        is_whole = all((own.epoch, own.step) == (finished, 0) for own in self.members)
        alive = (own for member, own in enumerate(self.members) if member not in self.diverged)
        return Position(
            self.epoch,
            f"{finished} epochs" if is_whole else f"{finished} epochs and a part of the next",
            has_begun=bool(self.epoch) or is_in_a_round,
            is_finished=not is_in_a_round and self.is_out_of_epochs(settings),
            is_skipping=any(own.skipped_in_a_row for own in alive),
        )

    def is_out_of_epochs(self, settings: Settings) -> bool:
        """A committee stops early once all have run out of patience, and pbt once the best has."""
        deciding = [self.members[self.best]] if settings.population_mode == "pbt" else self.members
        return all(own.is_finished(settings) for own in deciding)

    @property
    def planned_epochs(self) -> int:
        return self.members[self.best].planned_epochs

    @property
    def earliest_meeting(self) -> int:
        """The first epoch after the last meeting that no member has gone beyond."""
        return max(self.epoch + 1, *(own.epoch + bool(own.step) for own in self.members))

    def has_work(self, member: int, until: int) -> bool:
        return self.members[member].epoch < until and member not in self.diverged

    def news_of(self, member: int) -> Progress:
        """Without the history that all know already, which grows too long to send."""
        progress = self.members[member]
        return dataclasses.replace(progress, history=progress.history[self.epoch :])

    def take_news(self, member: int, news: Progress) -> None:
        known = self.members[member].history[: self.epoch]
        self.members[member] = dataclasses.replace(news, history=known + news.history)

    def score(self, member: int, *, of_best_model: bool = False) -> float:
        """The validation loss with the user's weights, whichever ones the member trains with."""
        progress = self.members[member]
        if member in self.diverged:
            return math.inf
        return progress.metrics_of(progress.best_epoch if of_best_model else progress.epoch)["loss"]

    def holders_of_the_best_model(self) -> list[int]:
        """A child shares it with its parent. The one that is better now comes first."""
        members = sorted(range(len(self.members)), key=self.score)
        records = [self.score(member, of_best_model=True) for member in members]
        return [member for member, own in zip(members, records, strict=True) if own == min(records)]

    def diverged_holder_of_the_best_model(self) -> int | None:
        """One whose earlier model is better than any that the surviving members have."""
        records = {
            member: own.metrics_of(own.best_epoch)["loss"]
            for member, own in enumerate(self.members)
            if own.best_row
        }
        holder = min(records, key=lambda member: (records[member], member in self.diverged))
        return holder if holder in self.diverged else None

    def record_interval(self, settings: Settings, replacements: list[Replacement]) -> None:
        parents = {replacement.child: replacement.parent for replacement in replacements}
        for member, progress in enumerate(self.members):
            _, forces, stress = np.multiply(settings.loss_ratios, progress.loss_factors).tolist()
            self.lineage.append(
                {
                    "epoch": self.epoch,
                    "member": member,
                    "parent": parents.get(member),
                    "score": None if member in self.diverged else self.score(member),
                    "lr": settings.lr * progress.lr_factor,
                    "force_loss_ratio": forces,
                    "stress_loss_ratio": stress,
                }
            )

    def replace(self, replacement: Replacement, keeps_best_model: bool) -> None:
        """The child's history becomes its parent's, since that is how its weights came about."""
        own = self.members[replacement.child]
        progress = self.members[replacement.child] = copy.deepcopy(self.members[replacement.parent])
        if keeps_best_model:
            progress.best_epoch = own.best_epoch
            progress.history[: own.best_epoch] = own.history[: own.best_epoch]
        progress.lr_factor *= replacement.lr_change
        progress.loss_factors = np.multiply(
            progress.loss_factors, replacement.loss_changes
        ).tolist()

    def winning_schedule(self) -> list[Row]:
        """For each interval, the row of the member that then trained the best member's weights."""
        intervals = np.reshape(np.array(self.lineage, object), (-1, len(self.members)))
        member, schedule = self.best, []
        for rows in intervals[::-1]:
            member = member if rows[member]["parent"] is None else rows[member]["parent"]
            schedule.append({key: value for key, value in rows[member].items() if key != "parent"})
        return schedule[::-1]


def interval_of(settings: Settings) -> int:
    """Epochs between pbt's replacements, and between the lineage's lines."""
    return settings.pbt_interval or _usual_interval(settings)


def next_meeting(settings: Settings, earliest: int, planned: int) -> int:
    """The epoch, from `earliest` on, after which all members wait for the slowest."""
    if settings.early_stop_patience or settings.save_checkpoint:  # these act on single epochs
        return earliest
    intervals = interval_of(settings), _usual_interval(settings)
    multiples = (earliest + -earliest % interval for interval in intervals)
    decision = epochs_before_decay(planned)
    last = decision if settings.chooses_length and decision >= earliest else planned
    return max(earliest, min(last, *multiples))


def _usual_interval(settings: Settings) -> int:
    longest = max(1, Progress.at_the_start(settings).planned_epochs // FEWEST_INTERVALS)
    return min(-(-STEPS_PER_INTERVAL // settings.steps_per_epoch), longest)
