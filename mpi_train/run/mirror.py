"""Copies of the checkpoint on the other hosts, so that a run outlives rank 0's disk."""

from collections.abc import Callable
from pathlib import Path

from loguru import logger

from mpi_train.errors import RunError
from mpi_train.files import explaining_write_errors
from mpi_train.parallel.world import World
from mpi_train.run.checkpoints import (
    Checkpoint,
    decode,
    encode,
    make_room_for,
    read_checkpoint,
    write_checkpoint,
)
from mpi_train.run.folder import RunFolder


class Mirror:
    """All methods are collective."""

    def __init__(self, world: World, path: str) -> None:
        self.world, self.path = world, Path(path).expanduser()

    def newest(self, own: Checkpoint | None, save_path: str) -> Checkpoint | None:
        """The furthest checkpoint of `own`'s run, or without one, of a run with this save path."""
        world = self.world
        kept = world.each(lambda: read_checkpoint(self.path) if world.host.is_root else None)
        if kept and not own and Path(kept.identity.settings["save_path"]) != Path(save_path):
            kept = None
        offers = world.all_gather(kept and (kept.identity.run_id, kept.serial))
        run_id, serial = (own.identity.run_id, own.serial) if own else (None, -1)
        newer = [
            (offer[1], -rank)
            for rank, offer in enumerate(offers)
            if offer and run_id in (None, offer[0]) and offer[1] > serial
        ]
        if not newer:
            return own
        source = -max(newer)[1]
        logger.info(f"The newest checkpoint is in {self.path} on {world.host_names[source]}")
        content = encode(kept) if kept and world.rank == source else b""
        return decode(world.broadcast_bytes(content, source), str(self.path))

    def clear_for(self, run_id: str) -> None:
        if not self.world.is_root:
            self._on_each_host(lambda: make_room_for(run_id, RunFolder(self.path)))

    def update(self, content: bytes) -> None:
        """`content` matters on rank 0 only."""
        world = self.world
        if world.host.is_root:
            content = world.leaders.broadcast_bytes(content)

        def write() -> None:
            with explaining_write_errors(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
            write_checkpoint(self.path, content)

        if not world.is_root:
            self._on_each_host(write)

    def _on_each_host(self, work: Callable[[], None]) -> None:
        if self.world.host.is_root:
            try:
                work()
            except RunError as error:  # a spare copy is not worth the run
                logger.warning(f"The mirror is not up to date. {error}")
