"""What a checkpoint holds, and how an older one is brought to the present format.

The keys below and the fields of Progress, PopulationProgress and LossScale are stored by name, so
they change only with an upgrade. What an upgrade needs the data for is in
startup/earlier_releases.py.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

from torch import Tensor

from mpi_train.config.resolved import RECIPE_OPTIONS, Recipe
from mpi_train.errors import InputError

FORMAT = 3
POPULATION_FORMAT = 1


class RunIdentity(NamedTuple):
    """What a run was started with. Only another release changes it, when it first opens the run."""

    run_id: str
    settings: dict[str, Any]
    digests: dict[str, str | None]  # of the data and the starting model, by option
    review: dict[str, Any]  # what was decided about the frames: the fields of startup's Review
    recipe: Recipe | None = None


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
    # By option, the columns of startup's FrameList, as int64 [5, frames]. Empty before format 3.
    frames: dict[str, Tensor]
    state: Snapshot | None  # None until a new run is first saved
    serial: int  # grows with each checkpoint of a run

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


Stored = dict[str, Any]  # a checkpoint's content, with "identity" parsed

# A run of format 1 may still be given these, since today's readers ask for them.
READING_SINCE_FORMAT_1: dict[str, Any] = {
    "energy_unit": None,
    "length_unit": None,
    "forces_unit": None,
    "stress_order": "voigt",
    "type_map": [],
    "head": None,
}
# The options that are newer than format 1, with the values that describe what its runs did.
OPTIONS_SINCE_FORMAT_1: dict[str, Any] = {
    "accept": [],
    "max_force": None,
    "keep_general": False,
    "energy_loss_growth": 1.0,
    "offset_per_file": False,
    "slow_link": False,
    "member_noise": None,  # it acts only before a run's first checkpoint
    **READING_SINCE_FORMAT_1,
}
# Likewise for the fields of Progress.
PROGRESS_SINCE_FORMAT_1: dict[str, Any] = {"start": {}}


def upgrade(stored: Stored) -> None:
    """In place."""
    for number in range(stored["format"], FORMAT):
        UPGRADES[number](stored)
    identity = stored["identity"]
    if not identity.get("recipe"):
        identity["recipe"] = _recipe_of(identity["settings"], bool(stored["whitening"]))
    population = (stored["state"] or {}).get("population")
    if population and population["format"] > POPULATION_FORMAT:
        raise InputError(
            f"The checkpoint's population has format {population['format']}, and this version "
            f"reads up to format {POPULATION_FORMAT}. Upgrade mpi_train."
        )


def _from_format_1(stored: Stored) -> None:
    settings = stored["identity"]["settings"]
    settings |= OPTIONS_SINCE_FORMAT_1 | {"reference_energies": [settings["reference_energies"]]}
    stored["identity"]["review"] = {"is_from_format_1": True}  # it used every label as it was
    settings["by_recipe"] += ["keep_general", "energy_loss_growth"]
    stored["whitening"] = {}
    _change_progress(stored["state"], _progress_from_format_1)


def _progress_from_format_1(progress: dict[str, Any]) -> dict[str, Any]:
    """With no start to compete, a best_epoch of 0 still means that there is no best model yet."""
    return progress | PROGRESS_SINCE_FORMAT_1


# The Tuning of all runs until format 3.
TUNING_OF_FORMAT_2 = {
    "warm_up_part": 0.1,
    "longest_warm_up": 500,
    "outer_interval": 8,
    "outer_lr": 0.35,
    "outer_momentum": 0.75,
}


def _from_format_2(stored: Stored) -> None:
    """Its frames and SOAP's settings follow from the data: see startup/earlier_releases.py."""
    stored["identity"]["settings"]["tuning"] = dict(TUNING_OF_FORMAT_2)
    stored["frames"] = {}


def _recipe_of(settings: dict[str, Any], is_whitened: bool) -> dict[str, Any]:
    given = [name for name in RECIPE_OPTIONS if name not in settings["by_recipe"]]
    soap = settings.get("soap") or dict.fromkeys(
        ("momentum", "damping", "covariance_interval", "search_interval", "pull"), 0
    )
    return {
        **{name: settings[name] for name in RECIPE_OPTIONS},
        **{name.replace("outer_", "outer_steps_"): own for name, own in settings["tuning"].items()},
        **{f"soap_{name}": value for name, value in soap.items()},
        "layer_rates": settings["optimizer"] in ("muon", "soap") and not is_whitened,
        "given": given,
        "reasons": {
            name: "given" if name in given else "chosen by an earlier release"
            for name in ("optimizer", "batch_size", "lr", "scheduler")
        },
    }


UPGRADES = {1: _from_format_1, 2: _from_format_2}  # each leads to the next format


def follow_corrected_labels(state: Any, shift: Tensor) -> None:
    """In place. `shift` [max_z + 1] is the change of the start's reference energies, in eV."""
    _change_progress(state, lambda own: own | {"first_comparable_epoch": len(own["history"]) + 1})
    for owner in (state, *state.get("population", {}).get("members", ())):
        if "reference_energies" in owner:
            owner["reference_energies"] = owner["reference_energies"] + shift


def _change_progress(state: Any, changed: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """The run's own record, and in a population, both of each member's."""
    population = state.get("population")
    for owner in (state, *(population["members"] if population else ())):
        owner["progress"] = json.dumps(changed(json.loads(owner["progress"])))
    if population:
        ledger = json.loads(population["ledger"])
        ledger["members"] = [changed(progress) for progress in ledger["members"]]
        population["ledger"] = json.dumps(ledger)
