"""Copies of the checkpoint on the other hosts, so that a run outlives rank 0's disk."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from pathlib import Path

from mpi_train.console import logger
from mpi_train.errors import RunError
from mpi_train.files import explaining_write_errors
from mpi_train.parallel.world import World
from mpi_train.run_folder.checkpoints import (
    Checkpoint,
    decode,
    encode,
    read_checkpoint,
    write_checkpoint,
)
from mpi_train.run_folder.folder import RunFolder
from mpi_train.run_folder.mirror_slots import (
    Place,
    Slot,
    assign_folder_id,
    latest_of,
    read_slots,
    slot_name,
    slots_at,
    slots_to_continue,
)

MOST_RUNS_NAMED = 3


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
        """`content` matters on rank 0 only."""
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
