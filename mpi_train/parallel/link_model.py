"""What a link costs a step, and which options would make it cost less."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from mpi_train.parallel.codecs import BLOCK, codec_for

# Of the time in which a rank computes its last pass, the part that the exchange can use. About
# a fifth is left when the first gradients are final, and on a CPU the two share the cores.
OVERLAP_WINDOW = 0.12
# Of the shortest step that any settings give. Once steps are local, longer rounds lose little.
TOLERABLE_LINK_PART, TOLERABLE_WITH_LOCAL_STEPS = 0.1, 0.03
# Below what would seem to matter, as each exchange also makes hosts wait for the slowest.
BURDENSOME_LINK_PART = 0.15


class Link(NamedTuple):
    latency: float  # seconds, one way
    bandwidth: float  # bytes a second that a host sends while it receives as many

    def exchange_seconds(self, size: float, hosts: int) -> float:
        """For a sum of `size` bytes: each host sends all but its own piece, and then the sums."""
        if hosts == 1:
            return 0.0
        messages = 2 + math.ceil(math.log2(hosts))  # the two transfers and the ranks' reports
        return 2 * size * (hosts - 1) / hosts / self.bandwidth + messages * self.latency


class LinkSettings(NamedTuple):
    """Named as the options of `train` are."""

    exchange_dtype: str = "fp32"
    sync_every: int = 1

    def size(self, weights: int, itemsize: int = 4) -> int:
        """Bytes of one exchange."""
        return codec_for(self.exchange_dtype, np.dtype(f"f{itemsize}")).size(weights)

    @property
    def traffic(self) -> float:
        """Over that without these options."""
        return self.size(BLOCK) / LinkSettings().size(BLOCK) / self.sync_every

    def flags_beyond(self, present: "LinkSettings") -> list[str]:
        pairs = zip(self._fields, self, present, strict=True)
        return [f"--{name} {value}" for name, value, before in pairs if value != before]


# From the most traffic to the least. Synchronizing more often than every 4 steps gains no accuracy,
# and the hosts' changes lose less by rounding than by longer intervals.
CANDIDATES = (
    LinkSettings("bf16", 1),
    *(LinkSettings("int8", steps) for steps in (1, 4)),
    *(LinkSettings("int4", steps) for steps in (4, 8, 16, 32)),
)


def step_seconds(
    compute: float, exchange: float, sync_every: float, buckets: int, last_pass: float
) -> float:
    """`compute` is the slowest rank's, with its `last_pass`. The last bucket is never hidden."""
    if sync_every > 1:
        return compute + exchange / sync_every
    return compute + exchange - min(OVERLAP_WINDOW * last_pass, exchange * (1 - 1 / buckets))


def settings_for_link(
    step_with: Callable[[LinkSettings], float], present: LinkSettings, fixed: Collection[str] = ()
) -> LinkSettings:
    """The mildest whose step takes hardly longer than any other's. `fixed` options stay."""
    kept = {name: getattr(present, name) for name in fixed}
    candidates = [present, *(own._replace(**kept) for own in CANDIDATES)]
    seconds = {own: step_with(own) for own in candidates if own.traffic <= present.traffic}
    shortest = min(seconds.values())
    if seconds[present] <= (1 + BURDENSOME_LINK_PART) * shortest:
        return present

    def tolerance(own: LinkSettings) -> float:
        return TOLERABLE_LINK_PART if own.sync_every == 1 else TOLERABLE_WITH_LOCAL_STEPS

    return next(own for own in seconds if seconds[own] <= (1 + tolerance(own)) * shortest)


def slow_link_advice(compute: float, exchange: float, present: LinkSettings) -> str | None:
    """What to try, if the link is a burden, from the seconds that steps have taken."""
    if exchange <= BURDENSOME_LINK_PART * compute:
        return None
    advised = settings_for_link(
        lambda settings: compute + exchange * settings.traffic / present.traffic, present
    )
    flags = advised.flags_beyond(present)
    return " ".join(flags) + ", or a larger --batch_size" if flags else "a larger --batch_size"
