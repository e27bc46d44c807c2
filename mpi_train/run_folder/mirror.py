"""Copies of the checkpoint on the other hosts, so that a run outlives rank 0's disk.

A mirror has a slot, which is a subfolder, for each run in each run folder. A folder keeps its
identity when it is renamed, and a copy of it has another. Only a folder that is lost is looked up
by its path.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from mpi_train.console import logger
from mpi_train.errors import RunError
from mpi_train.files import explaining_write_errors, write_json, write_whole
from mpi_train.parallel.world import World
from mpi_train.run_folder.checkpoints import (
    Checkpoint,
    decode,
    encode,
    read_checkpoint,
    write_checkpoint,
)
from mpi_train.run_folder.folder import RunFolder

FOLDER_ID, SLOT_FILE = ".folder_id", "slot.json"
MOST_RUNS_NAMED = 3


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


class Mirroring(Protocol):
    def update(self, run_id: str, content: bytes) -> None: ...


class Mirror:
    """All methods are collective. A job writes its own slot, and leaves all else alone."""

    def __init__(self, world: World, path: str, folder: RunFolder) -> None:
        self.world, self.path, self.folder = world, Path(path).expanduser(), folder
        self._place = world.from_root(lambda: Place.of(folder.path))
        own = world.each(lambda: self._read_slots() if world.host.is_root else [])
        self._slots = latest_of(slot for slots in world.all_gather(own) for slot in slots)
        self._supersedes: dict[str, float] = {}
        self._written = max((slot.written for slot in self._slots), default=0.0)

    def newest(self, own: Checkpoint | None) -> Checkpoint | None:
        """The furthest checkpoint of the folder's run. `own` is the one that the folder has."""
        slots = slots_to_continue(self._place, own.identity.run_id if own else None, self._slots)
        found = self.further_of(own, lambda: self._furthest(slots))
        if found is None:
            self._name_the_others()
        return found

    def further_of(
        self, own: Checkpoint | None, read: Callable[[], Checkpoint | None]
    ) -> Checkpoint | None:
        """The furthest of `own` and of what `read` finds on each host."""
        world = self.world
        kept = world.each(lambda: read() if world.host.is_root else None)
        serials = world.all_gather(kept.serial if kept else -1)
        if max(serials) <= (own.serial if own else -1):
            return own
        source = serials.index(max(serials))
        logger.info(f"The newest checkpoint is in {self.path} on {world.host_names[source]}")
        if own is None:
            logger.warning(
                f"{self.folder.path} had no checkpoint, so its run was brought back from the "
                "mirror. If you moved or deleted the folder to start anew, pass --overwrite.",
                scope="job",
            )
        content = encode(kept) if kept and world.rank == source else b""
        return decode(world.broadcast_bytes(content, source), str(self.path))

    def begin(self, origin: Checkpoint) -> None:
        """A continued run is mirrored at once, since its folder may be a copy, or renamed."""
        run_id, is_new = origin.identity.run_id, origin.state is None
        for slot in slots_at(self._place, self._slots):
            if is_new or slot.run_id == run_id:
                self._supersedes |= slot.supersedes | {slot.name: slot.written}
        if not is_new:
            self.update(run_id, encode(origin) if self.world.is_root else b"")

    def update(self, run_id: str, content: bytes) -> None:
        """The arguments matter on rank 0 only."""
        world = self.world
        slot = world.from_root(lambda: self._next_slot(run_id))
        self._written = slot.written
        self._supersedes[slot.name] = slot.written  # for a rank that takes over in another folder
        if not world.host.is_root:
            return
        content = world.leaders.broadcast_bytes(content)
        if not world.is_root or world.host_count == 1:
            try:
                self._write(slot, content)
            except RunError as error:  # a spare copy is not worth the run
                logger.warning(f"The mirror is not up to date. {error}", scope="job")

    def _next_slot(self, run_id: str) -> Slot:
        folder_id, path = assign_folder_id(self.folder.path), str(self.folder.path.resolve())
        own = slot_name(run_id, folder_id)
        supersedes = {name: written for name, written in self._supersedes.items() if name != own}
        written = max(time.time(), self._written + 1e-3)  # an earlier rank 0 had another clock
        return Slot(run_id, folder_id, path, path, written, supersedes)

    def _write(self, slot: Slot, content: bytes) -> None:
        path = slot.path_in(self.path)
        with explaining_write_errors(path):
            path.mkdir(parents=True, exist_ok=True)
        write_checkpoint(path, content)
        dataclasses.replace(slot, folder_here=str(self.folder.path.resolve())).write(self.path)

    def _read_slots(self) -> list[Slot]:
        return [
            # Rank 0's working directory may differ from the last rank 0's.
            dataclasses.replace(slot, folder=slot.folder_here, written=slot.written + 1e-4)
            if self.world.is_root and slot.folder_here == self._place.path != slot.folder
            else slot
            for slot in read_slots(self.path)
        ]

    def _furthest(self, slots: list[Slot]) -> Checkpoint | None:
        kept = filter(None, (self._read(slot.path_in(self.path)) for slot in slots))
        return max(kept, key=lambda checkpoint: checkpoint.serial, default=None)

    def _read(self, path: Path) -> Checkpoint | None:
        with contextlib.suppress(OSError):
            return read_checkpoint(path)
        return None

    def _name_the_others(self) -> None:
        """A folder that was renamed and lost, with no job in between, is under its old path."""
        if others := self._slots[::-1][:MOST_RUNS_NAMED]:
            listed = "".join(f"\n  {slot.path_in(self.path)}: {slot.folder}" for slot in others)
            logger.info(
                f"The mirror has nothing to continue for {self._place.path}. To continue another "
                f"of its runs, copy that checkpoint.pt to an empty run folder. The latest:{listed}"
            )
