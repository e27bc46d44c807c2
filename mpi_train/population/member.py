"""A population as a whole: the ledger on every rank, and each member's tensors with its team."""

import contextlib
from collections.abc import Iterator
from typing import Any

from mpi_train.errors import InputError
from mpi_train.population.birth import config_of
from mpi_train.population.pbt import Replacement
from mpi_train.population.progress import PopulationProgress
from mpi_train.population.teams import Team
from mpi_train.step.state import TrainingState
from mpi_train.training.report_refresh import Best, epoch_name

FORMAT = 1  # of a checkpoint's "population"


class Members:
    """Except in a member's turn, `state.progress` is the best member's, on every rank."""

    def __init__(self, ledger: PopulationProgress, team: Team) -> None:
        self.ledger, self.team = ledger, team
        self.world, self.state, self.config = team.world, team.state, team.state.config
        for member in range(len(ledger.members)):
            with self.viewing(member) as state:
                state.plan_for(self.config.epochs)

    @classmethod
    def restored(cls, saved: dict[str, Any], team: Team) -> "Members":
        if saved["format"] > FORMAT:
            raise InputError(
                f"The checkpoint's population has format {saved['format']}, and this version "
                f"reads up to format {FORMAT}. Upgrade mpi_train."
            )
        for member in team.members:
            team.put(member, saved["members"][member])
        return cls(PopulationProgress.from_json(saved["ledger"]), team)

    def snapshot(self) -> dict[str, Any]:
        """Collective. Its list of members is empty except on rank 0."""
        packed = self.team.gather()
        self.show_best()
        return {"format": FORMAT, "ledger": self.ledger.to_json(), "members": packed}

    def show_best(self) -> None:
        self.state.progress = self.ledger.members[self.ledger.best]

    @contextlib.contextmanager
    def viewing(self, member: int) -> Iterator[TrainingState]:
        """The state with the member's progress and seed, whoever's tensors it has."""
        self.state.progress = self.ledger.members[member]
        self.state.config = config_of(member, self.config)
        try:
            yield self.state
        finally:
            self.state.config = self.config
            self.show_best()

    @property
    def is_finished(self) -> bool:
        return self.ledger.is_between_epochs and self.is_out_of_epochs

    @property
    def is_out_of_epochs(self) -> bool:
        """A committee stops early once all have run out of patience, and pbt once the best has."""
        is_pbt, verdicts = self.config.population_mode == "pbt", []
        for member in [self.ledger.best] if is_pbt else range(len(self.ledger.members)):
            with self.viewing(member) as state:
                verdicts.append(state.is_finished)
        return all(verdicts)

    def replace(self, replacement: Replacement, keeps_best_model: bool) -> None:
        """Collective."""
        self.team.copy(replacement.parent, replacement.child, keeps_best_model)
        self.ledger.replace(replacement, keeps_best_model)
        self.show_best()

    def best(self) -> Best:
        progress = self.ledger.members[self.ledger.best]
        name = f"member {self.ledger.best}, {epoch_name(progress.best_epoch)}"
        return Best(name, progress, self._best_in_place)

    @contextlib.contextmanager
    def _best_in_place(self) -> Iterator[None]:
        state, team, member = self.state, self.team, self.ledger.best
        if member in team.members:
            team.bring(member)
            self.show_best()
        source, references = team.layout.ranks_of(member)[0], state.model.reference_energies
        weights, own_references = state.best_weights.to("cpu", copy=True), references.copy()
        try:
            self.world.broadcast_array(weights.numpy(), source)
            self.world.broadcast_array(references, source)
            with state.flat.replaced_by(weights):
                yield
        finally:
            references[:] = own_references
