"""Every step taken by all ranks together, which is what makes their number irrelevant."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from mpi_train.training.step import Plan, Stepper, Wishes

OUTER_INTERVAL = 8  # steps


class SharedSteps(NamedTuple):
    stepper: Stepper
    length: int = 1  # steps between the moments at which all ranks agree

    def take(self, plans: Iterable[Plan], wishes: Callable[[], Wishes]) -> Wishes:
        """Collective."""
        (plan,) = plans
        reports = self.stepper.step(plan, wishes)
        self.stepper.speeds.note_step(reports.cost, reports.seconds)
        state = self.stepper.state
        if state.outer and not state.outer.is_neutral and state.steps_taken % OUTER_INTERVAL == 0:
            with self.stepper.phases("optimizer"):
                state.outer.revise()
                self.stepper.local.passes.device.mark_step()
        return Wishes(bool(reports.stop.any()), bool(reports.save.any()))
