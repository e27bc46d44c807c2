"""Every step taken by all ranks together, which is what makes their number irrelevant."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from mpi_train.training.step import Plan, Stepper, Wishes


class SharedSteps(NamedTuple):
    stepper: Stepper
    length: int = 1  # steps between the moments at which all ranks agree

    def take(self, plans: Iterable[Plan], wishes: Callable[[], Wishes]) -> Wishes:
        """Collective."""
        (plan,) = plans
        reports = self.stepper.step(plan, wishes)
        self.stepper.speeds.note_step(reports.cost, reports.seconds)
        return Wishes(bool(reports.stop.any()), bool(reports.save.any()))
