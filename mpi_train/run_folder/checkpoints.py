"""What a checkpoint holds, and the reading and writing of its file.

The keys below and the fields of Recipe, Progress, PopulationProgress and LossScale are stored by
name, so they change only with startup/upgrade.py.
"""

import dataclasses
import io
import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from torch import Tensor

from mpi_train import __version__
from mpi_train.config.resolved import Recipe
from mpi_train.console import logger
from mpi_train.errors import InputError
from mpi_train.files import load_torch_file, torch_bytes, write_whole
from mpi_train.run_folder.folder import CHECKPOINT, PREVIOUS_CHECKPOINT, RunFolder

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
    def given_epochs(self) -> int | None:
        """--epochs as last changed, or None if the run chooses its length."""
        return None if self._progress()[0].get("chooses_length") else self.planned_epochs

    def has_reached(self, epochs: int | None) -> bool:
        """Those epochs, or else the ones that it plans."""
        return self.finished_epochs >= (epochs or self.planned_epochs)

    @property
    def finished_epochs(self) -> int:
        """In a population, of the member that is furthest."""
        return max(len(progress["history"]) for progress in self._progress())

    def _progress(self) -> list[dict[str, Any]]:
        if self.state is None:
            return [{"planned_epochs": self.identity.recipe.most_epochs, "history": []}]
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


class Damaged(Exception):
    pass


def encode(checkpoint: Checkpoint) -> bytes:
    identity = json.dumps(checkpoint.identity._asdict(), default=dataclasses.asdict)
    content = checkpoint._asdict() | {"identity": identity}
    return torch_bytes({"written_by": __version__} | content)


def decode(content: bytes, name: str) -> Checkpoint:
    try:
        # torch reads past a wrong checksum.
        if zipfile.ZipFile(io.BytesIO(content)).testzip() is not None:
            raise Damaged
        stored = load_torch_file(io.BytesIO(content), name)
        is_known = stored["format"] <= FORMAT
        if is_known:
            stored["identity"] = json.loads(stored["identity"])
    except Exception as error:
        raise Damaged from error
    if not is_known:
        raise InputError(
            f"{name} has format {stored['format']}, from mpi_train {stored.get('written_by')}, "
            f"and this version, {__version__}, reads up to format {FORMAT}. Upgrade mpi_train."
        )
    population = (stored["state"] or {}).get("population")
    if population and population["format"] > POPULATION_FORMAT:
        raise InputError(
            f"The checkpoint's population has format {population['format']}, and this version "
            f"reads up to format {POPULATION_FORMAT}. Upgrade mpi_train."
        )
    identity = stored["identity"]
    identity["recipe"] = identity.get("recipe") and Recipe(**identity["recipe"])
    stored["identity"] = RunIdentity(*map(identity.get, RunIdentity._fields))
    return Checkpoint(*(stored.get(field, {}) for field in Checkpoint._fields))


def write_checkpoint(folder: Path, content: bytes) -> None:
    write_whole(folder / CHECKPOINT, content, keep_old_as=folder / PREVIOUS_CHECKPOINT)


def read_checkpoint(folder: Path) -> Checkpoint | None:
    """The newest that is whole. A damaged one is renamed, lest it replace the good one."""
    damaged = []
    for path in (folder / CHECKPOINT, folder / PREVIOUS_CHECKPOINT):
        if not path.exists():
            continue
        try:
            checkpoint = decode(path.read_bytes(), str(path))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except Damaged:
            logger.warning(f"{path} is damaged.")
            damaged.append(path)
            continue
        for newer in damaged:
            newer.replace(newer.with_suffix(".damaged.pt"))
            logger.warning(f"Going back to {path}.")
        return checkpoint
    return None


def make_room_for(run_id: str, folder: RunFolder) -> None:
    """Before a run is written to a folder that it did not start in: moves any other one aside."""
    kept = read_checkpoint(folder.path)
    if kept is None or kept.identity.run_id != run_id:
        folder.move_aside()
    folder.remove_partial_files()
