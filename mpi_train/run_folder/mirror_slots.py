"""Which run folder each checkpoint in a mirror belongs to.

A mirror has a slot, which is a subfolder, for each run in each run folder. A folder keeps its
identity when it is renamed, and a copy of it has another. Only a folder that is lost is looked up
by its path.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mpi_train.files import write_json, write_whole

FOLDER_ID, SLOT_FILE = ".folder_id", "slot.json"


@dataclass(frozen=True)
class Slot:
    run_id: str
    folder_id: str
    folder: str  # the run folder's absolute path, when the slot was last written
    folder_here: str  # where the mirror's own host would have it, as rank 0
    written: float  # seconds since 1970
    # Slots that this one went on from or overwrote, by name, with their `written` at that time.
    supersedes: dict[str, float]

    @property
    def name(self) -> str:
        return slot_name(self.run_id, self.folder_id)

    def path_in(self, mirror: Path) -> Path:
        return mirror / self.name

    def write(self, mirror: Path) -> None:
        write_json(self.path_in(mirror) / SLOT_FILE, dataclasses.asdict(self))


class Place(NamedTuple):
    """A job's run folder, as rank 0 finds it."""

    path: str  # absolute
    folder_id: str | None  # None until a run in it has been mirrored
    neighbours: frozenset[str]  # the identities of the folders beside it

    @classmethod
    def of(cls, folder: Path) -> "Place":
        folder, beside = folder.resolve(), list[Path]()
        with contextlib.suppress(OSError):
            beside = [path for path in folder.parent.iterdir() if not path.is_symlink()]
        neighbours = (read_folder_id(path) for path in beside if path != folder)
        return cls(str(folder), read_folder_id(folder), frozenset(filter(None, neighbours)))


def slot_name(run_id: str, folder_id: str) -> str:
    return f"run-{run_id[:12]}-{folder_id}"


def read_folder_id(folder: Path) -> str | None:
    """A file's time of change outlasts a rename of its folder, and no copy can keep it."""
    with contextlib.suppress(OSError), (folder / FOLDER_ID).open("rb") as stream:
        changed = os.fstat(stream.fileno()).st_ctime_ns
        return hashlib.sha256(b"%s %d" % (stream.read(), changed)).hexdigest()[:12]
    return None


def assign_folder_id(folder: Path) -> str:
    """The one that it has, or else a new one."""
    if read_folder_id(folder) is None:
        write_whole(folder / FOLDER_ID, uuid.uuid4().hex.encode())
    return read_folder_id(folder) or uuid.uuid4().hex[:12]


def read_slots(mirror: Path) -> list[Slot]:
    slots = []
    with contextlib.suppress(OSError):
        for path in mirror.glob(f"run-*/{SLOT_FILE}"):
            with contextlib.suppress(OSError, ValueError, TypeError):
                slots.append(Slot(**json.loads(path.read_bytes())))
    return slots


def latest_of(slots: Iterable[Slot]) -> list[Slot]:
    """Each slot as last written on any host, oldest first."""
    by_name = {slot.name: slot for slot in sorted(slots, key=lambda slot: slot.written)}
    return sorted(by_name.values(), key=lambda slot: slot.written)


def slots_at(place: Place, slots: list[Slot]) -> list[Slot]:
    """Those of this folder, and those of earlier folders at its path that have not moved away."""
    return [
        slot
        for slot in slots
        if slot.folder_id == place.folder_id
        or (slot.folder == place.path and slot.folder_id not in place.neighbours)
    ]


def slots_to_continue(place: Place, run_id: str | None, slots: list[Slot]) -> list[Slot]:
    """Those that may be ahead of the folder. `run_id` is its checkpoint's, if it has one."""
    here = [slot for slot in slots_at(place, slots) if not _is_superseded(slot, slots)]
    if run_id is None:
        return here[-1:]
    # Its own, and any in which the run went on while this host was away.
    own = slot_name(run_id, place.folder_id or "none")
    return [slot for slot in here if slot.run_id == run_id and own in (slot.name, *slot.supersedes)]


def _is_superseded(slot: Slot, slots: list[Slot]) -> bool:
    return any(other.supersedes.get(slot.name, -1) >= slot.written for other in slots)
