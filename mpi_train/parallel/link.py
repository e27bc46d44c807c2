"""The link between hosts: its speed, what it costs a step, and which options would cost less."""

import math
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from mpi_train.parallel.codecs import BLOCK, codec_for
from mpi_train.parallel.group import Group
from mpi_train.parallel.world import World

# Of the time in which a rank computes its last pass, the part that the exchange can use. About
# a fifth is left when the first gradients are final, and on a CPU the two share the cores.
OVERLAP_WINDOW = 0.12
# Of the shortest step that any settings give. Once steps are local, longer rounds lose little.
TOLERABLE_LINK_PART, TOLERABLE_WITH_LOCAL_STEPS = 0.1, 0.03
# Below what would seem to matter, as each exchange also makes hosts wait for the slowest.
BURDENSOME_LINK_PART = 0.15

FIRST_BYTES, MOST_BYTES = 1 << 18, 1 << 25
MEETINGS = 10
LONG_ENOUGH_SECONDS = 0.25  # so that a switch's or a shaper's burst allowance does not flatter it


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


def measure_link(world: World) -> Link | None:
    """The slowest link of a ring of the hosts, or None where there is one host. Collective."""
    if world.host_count == 1:
        return None
    link = _measure(world.leaders) if world.host.is_root else None
    return world.broadcast(link)


def shortest_meeting(group: Group) -> float:
    """Seconds of a small exchange: the least of several, as a core may be busy. Collective."""
    seconds = []
    for _ in range(MEETINGS):
        start = time.perf_counter()
        group.any(False)
        group.any(False)  # the rank that came last would not have waited in the first
        seconds.append((time.perf_counter() - start) / 2)
    return float(group.stack(np.array(min(seconds))).min())


def _measure(leaders: Group) -> Link:
    latency, size = _pass_around(leaders, 8, repeats=21), FIRST_BYTES
    while (seconds := _pass_around(leaders, size, repeats=3)) < LONG_ENOUGH_SECONDS:
        if size >= MOST_BYTES:
            break
        size *= 2
    return Link(latency, size / seconds)


def _pass_around(leaders: Group, size: int, repeats: int) -> float:
    """The median seconds in which every host sends `size` bytes on and receives as many."""
    sent, received = np.zeros(size, np.uint8), np.empty(size, np.uint8)
    following, preceding = (leaders.rank + 1) % leaders.size, (leaders.rank - 1) % leaders.size
    seconds = []
    with leaders.communicating() as comm:
        for _ in range(repeats):
            comm.Barrier()
            start = time.perf_counter()
            comm.Sendrecv(sent, following, recvbuf=received, source=preceding)
            seconds.append(time.perf_counter() - start)
    return float(np.median(leaders.stack(np.array(seconds)).max(axis=0)))
