"""Hosts that the plan leaves out of the training. They wait, and keep the mirror."""

import contextlib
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
        self._meeting = WakeUp(self._world, ())

    def wait(self) -> None:
        """Until the others are done. It raises what they raise."""
        while not self._meet(has_ended=False):
            assert self._mirror is not None
            with contextlib.suppress(RunError):  # it ends the training, and then comes back
                self._mirror.update("", b"")

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Within it, the session's world is the ranks that train."""
        if self._mirror is not None:
            self._mirror.before_update = lambda: self._meet(has_ended=False)
        self._use(self._team)
        try:
            yield
        except RunError as error:  # any other ends the whole job by itself
            self._meet(has_ended=True, failure=error)
        finally:
            self._use(self._world)
        self._meet(has_ended=True)

    def _use(self, world: World) -> None:
        self._session.world = self._session.log.world = world

    def _meet(self, has_ended: bool, failure: RunError | None = None) -> bool:
        """Rank 0's word on whether the training has ended. Waiting ranks leave their cores idle."""
        self._meeting.meet(lambda: False)
        has_ended, failure = self._world.broadcast((has_ended, failure))
        if failure is not None:
            raise failure
        return has_ended
