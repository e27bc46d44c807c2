"""Which learning rates a fine-tuning tries, and which it takes. It sees only the trials' results.

The rates are the first one times powers of three. The choice follows from those that a walk from
the first one reaches, so it is the same however many others were tried beside them.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from mpi_train.model.record import outweighs_drift
from mpi_train.startup.recipe.learning_rate import Rate

POWERS = (0, 1, -1, 2, -2, -3)  # in the order in which spare ranks try them
# A short trial pays in full for a high rate's noise, and gets little of its speed. So the highest
# rate wins whose error is this close to the best.
TOLERANCE = 0.02


class Outcome(NamedTuple):
    error: float  # on held-out frames; infinite if the trial diverged
    drift: float  # eV/Å


Outcomes = Mapping[int, Outcome]  # by power


class RateSearch(NamedTuple):
    first_rate: float
    start_error: float
    highest_drift: float  # eV/Å, after a trial; infinite where drift does not matter
    metric: str = "mae_f"  # of the errors
    highest_power: float = max(POWERS)  # that may be chosen

    def rate_of(self, power: float) -> float:
        return self.first_rate * 3.0**power

    def walk(self, outcomes: Outcomes) -> tuple[Outcomes, int | None]:
        """The outcomes that count, and the power that is needed next, if any."""
        walked: dict[int, Outcome] = {}
        power: int | None = 0
        while power is not None and power in outcomes:
            walked[power] = outcomes[power]
            power = self._next_power(walked)
        return walked, power

    def choice(self, walked: Outcomes) -> Rate:
        """Rounded to a third of a power, so that rounding errors in a trial do not change it."""
        if min(walked.values()).error == math.inf:
            return self.rate_of(min(walked)), "the lowest that was tried, since all trials diverged"
        highest = max(own for own in walked if _is_close(own, walked))
        power, reason = float(highest), "from the held-out errors of the trials"
        if above := walked.get(highest + 1):
            error = walked[highest].error
            power += (_bound(walked) - error) / (above.error - error)
        if (limit := max(self._drift_limit(walked), min(POWERS))) < power:
            power, reason = limit, "the highest at which the trials promise a safe drift"
        return self.rate_of(min(round(3 * power) / 3, self.highest_power)), reason

    def _next_power(self, walked: Outcomes) -> int | None:
        lowest, highest = min(walked), max(walked)
        is_good = _is_close(highest, walked) and walked[highest].error < self.start_error
        if lowest == 0 and is_good and highest < min(self._drift_limit(walked), self.highest_power):
            return highest + 1
        # Where the next higher rate is as good, a lower one will not be better.
        is_unsure = _is_close(lowest, walked) and not _is_close(lowest + 1, walked)
        is_lost = min(walked.values()).error == math.inf
        return lowest - 1 if (is_unsure or is_lost) and lowest > min(POWERS) else None

    def _drift_limit(self, walked: Outcomes) -> float:
        """The power at which a trial would end with `highest_drift`."""
        power = min(walked, key=walked.__getitem__)
        ratio = walked[power].drift / self.highest_drift
        if outweighs_drift(self.start_error, walked[power].error, self.metric) or not ratio > 0:
            return math.inf
        return power - math.log(ratio, 3)


def _is_close(power: int, walked: Outcomes) -> bool:
    return power in walked and walked[power].error <= _bound(walked)


def _bound(walked: Outcomes) -> float:
    return (1 + TOLERANCE) * min(walked.values()).error
