"""Every step taken by all ranks together, which is what makes their number irrelevant."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from mpi_train.optim.outer import REVISION_INTERVAL
from mpi_train.step.synchronous import Plan, Requests, Stepper


class SharedSteps(NamedTuple):
    stepper: Stepper
    length: int = 1  # steps between the moments at which all ranks agree

    def take(self, plans: Iterable[Plan], requests: Callable[[], Requests]) -> Requests:
        """Collective."""
        (plan,) = plans
        reports = self.stepper.step(plan, requests)
        self.stepper.speeds.note_step(reports.cost, reports.seconds)
        state = self.stepper.state
        if state.config.outer_steps and state.steps_taken % REVISION_INTERVAL == 0:
            assert state.outer is not None
            with self.stepper.timer("optimizer"):
                state.outer.outer_step()
                self.stepper.local.passes.device.mark_step()
        return Requests(bool(reports.stop.any()), bool(reports.save.any()))
