"""Hosts that the plan leaves out of the training. They wait, and keep the mirror."""

import contextlib
import signal
from collections.abc import Iterator

from mpi_train.errors import RunError
from mpi_train.parallel.wake_up import WakeUp
from mpi_train.parallel.world import World
from mpi_train.run_folder.mirror import Mirror
from mpi_train.session import Session


class SpareHosts:
    """Made by all ranks. Those of a spare host then `wait`, and the others work `apart`."""

    def __init__(self, session: Session, numbers: list[int], mirror: Mirror | None) -> None:
        self._session, self._world, self._mirror = session, session.world, mirror
        self.has_this_rank = self._world.host_of_rank[self._world.rank] in numbers
        self._team = self._world.team(self.has_this_rank)
        self._meeting = WakeUp(self._world, [0])

    def wait(self) -> None:
        """Until the others are done. It raises what they raise."""
        while not self._meet(has_ended=False):
            with contextlib.suppress(RunError):  # it ends the training, and then comes back
                self._update_together("", b"")

    def update(self, run_id: str, content: bytes) -> None:
        """The mirror, for the ranks that train."""
        self._meet(has_ended=False)
        self._update_together(run_id, content)

    def _update_together(self, run_id: str, content: bytes) -> None:
        assert self._mirror is not None
        self._mirror.update(run_id, content)
        self._session.log.relay_warnings(self._world)

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Within it, the session's world is the ranks that train."""
        stop = self._session.stop
        stop.relayed = self._meeting.heard
        self._use(self._team)
        try:
            yield
        except RunError as error:  # any other ends the whole job by itself
            self._meet(has_ended=True, failure=error)
        finally:
            self._use(self._world)
            stop.relayed = int
        self._meet(has_ended=True)

    def _use(self, world: World) -> None:
        self._session.world = self._session.log.world = world

    def _signal(self) -> int:
        name = self._session.stop.signal_name
        return signal.Signals[name] if name and self.has_this_rank else 0

    def _meet(self, has_ended: bool, failure: RunError | None = None) -> bool:
        """Rank 0's word on whether the training has ended. Waiting ranks leave their cores idle."""
        self._meeting.meet(self._signal)
        has_ended, failure = self._world.broadcast((has_ended, failure))
        if failure is not None:
            raise failure
        return has_ended
