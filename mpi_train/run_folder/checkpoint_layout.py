"""What a checkpoint holds.

The keys below and the fields of Recipe, Progress, PopulationProgress and LossScale are stored by
name, so they change only with startup/upgrade.py.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

from torch import Tensor

from mpi_train.config.resolved import Recipe

FORMAT = 3
POPULATION_FORMAT = 1


class RunIdentity(NamedTuple):
    """What a run was started with. It changes only where the data is read differently."""

    run_id: str
    settings: dict[str, Any]
    digests: dict[str, str | None]  # of the data and the starting model, by option
    review: dict[str, Any]  # what was decided about the frames: the fields of startup's Review
    recipe: Recipe


class SavedTensors(TypedDict):
    loss_scale: dict[str, Any]
    updates: int
    tensors: dict[str, dict[str, Tensor]]  # by kind and parameter name, not by place in a buffer


class SavedModel(SavedTensors):
    progress: str  # JSON
    hosts: list[SavedTensors]  # what the slow-link options let differ from host to host


class Snapshot(SavedModel, total=False):
    reference_energies: Tensor  # of a population's member
    population: "SavedPopulation"  # the other keys are then its best member's


class SavedPopulation(TypedDict):
    format: int
    ledger: str  # PopulationProgress, as JSON
    members: list[Snapshot]


class Checkpoint(NamedTuple):
    identity: RunIdentity
    start: dict[str, Any]  # the model before the first step, as a MatterSim checkpoint
    whitening: dict[str, Any]  # the coordinates in which a fine-tuning steps; or empty
    # By option, the columns of startup's FrameList, as int64 [5, frames].
    frames: dict[str, Tensor]
    state: Snapshot | None  # None until a new run is first saved
    serial: int  # grows with each checkpoint of a run
    format: int = FORMAT  # in an older one, the fields that it lacks are empty or None

    @property
    def has_stepped(self) -> bool:
        if self.state is None:
            return False
        population = self.state.get("population")
        return any(
            own["updates"] for own in (population["members"] if population else [self.state])
        )

    @property
    def planned_epochs(self) -> int:
        """As last changed."""
        return self._progress()[0]["planned_epochs"]

    @property
    def finished_epochs(self) -> int:
        """In a population, of the member that is furthest."""
        return max(len(progress["history"]) for progress in self._progress())

    def _progress(self) -> list[dict[str, Any]]:
        if self.state is None:
            return [{"planned_epochs": self.identity.settings["epochs"], "history": []}]
        if population := self.state.get("population"):
            return json.loads(population["ledger"])["members"]
        return [json.loads(self.state["progress"])]


def follow_corrected_labels(state: Any, shift: Tensor) -> None:
    """In place. `shift` [max_z + 1] is the change of the start's reference energies, in eV."""
    change_progress(state, lambda own: own | {"first_comparable_epoch": len(own["history"]) + 1})
    for owner in (state, *state.get("population", {}).get("members", ())):
        if "reference_energies" in owner:
            owner["reference_energies"] = owner["reference_energies"] + shift


def change_progress(state: Any, changed: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """The run's own record, and in a population, both of each member's."""
    population = state.get("population")
    for owner in (state, *(population["members"] if population else ())):
        owner["progress"] = json.dumps(changed(json.loads(owner["progress"])))
    if population:
        ledger = json.loads(population["ledger"])
        ledger["members"] = [changed(progress) for progress in ledger["members"]]
        population["ledger"] = json.dumps(ledger)
