"""SOAP's settings, and the updates at which it renews its covariances and its axes."""

from typing import NamedTuple

FIRST_UPDATES = 16  # in which every gradient counts, and a search takes the latest one too


class SoapSettings(NamedTuple):
    momentum: float = 0.9  # Nesterov's
    # Of a matrix's mean spread. Along axes that no gradient has, Adam would magnify rounding.
    damping: float = 1e-3
    covariance_interval: int = 4  # updates; one small batch's gradient in four is as good as all
    search_interval: int = 32  # updates, at most; a power of 2, and a multiple of the former
    pull: float = 0.0  # times the learning rate: the part of the way to the start, per update

    def covariance_interval_at(self, update: int) -> int:
        return self.covariance_interval if update > FIRST_UPDATES else 1

    def takes_covariances(self, update: int) -> bool:
        return update % self.covariance_interval_at(update) == 0

    def searches(self, update: int) -> bool:
        """At 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on, until the interval is the longest."""
        interval = 1 << max(update.bit_length() - 2, 0)
        return update % min(interval, self.search_interval) == 0


# A pretrained model forgets by full steps along axes of which the data says little.
IN_WHITENED_COORDINATES = SoapSettings(momentum=0.95, damping=2.0)
