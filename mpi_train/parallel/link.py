"""The link between hosts: its speed, and what an exchange costs on it."""

import math
import time
from typing import NamedTuple

import numpy as np

from mpi_train.parallel.codecs import codec_for
from mpi_train.parallel.group import Group
from mpi_train.parallel.world import World
from mpi_train.records import Floats

FIRST_BYTES, MOST_BYTES = 1 << 16, 1 << 24
MEETINGS = 10
LONG_ENOUGH_SECONDS = 0.04  # of a pass. Passes in a row use up a shaper's burst allowance.


class Link(NamedTuple):
    latency: float  # seconds, one way
    bandwidth: float  # bytes a second that a host sends while it receives as many

    def exchange_seconds(self, size: float, hosts: int) -> float:
        """For a sum of `size` bytes: each host sends all but its own piece, and then the sums."""
        if hosts == 1:
            return 0.0
        messages = 2 + math.ceil(math.log2(hosts))  # the two transfers and the ranks' reports
        return 2 * size * (hosts - 1) / hosts / self.bandwidth + messages * self.latency


def exchange_bytes(exchange_dtype: str, weights: int, itemsize: int = 4) -> int:
    return codec_for(exchange_dtype, np.dtype(f"f{itemsize}")).size(weights)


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
    """A busy core only ever adds time, so the quickest pass tells what the link can do."""
    latency, size = _pass_around(leaders, 8, repeats=21).min(), FIRST_BYTES
    while size < MOST_BYTES and _pass_around(leaders, size, repeats=2).min() < LONG_ENOUGH_SECONDS:
        size *= 4
    return Link(float(latency), size / float(_pass_around(leaders, size, repeats=3).min()))


def _pass_around(leaders: Group, size: int, repeats: int) -> Floats:
    """[repeats]: the seconds in which every host sends `size` bytes on and receives as many."""
    sent, received = np.zeros(size, np.uint8), np.empty(size, np.uint8)
    following, preceding = (leaders.rank + 1) % leaders.size, (leaders.rank - 1) % leaders.size
    seconds = []
    with leaders.communicating() as comm:
        for _ in range(repeats):
            comm.Barrier()
            start = time.perf_counter()
            comm.Sendrecv(sent, following, recvbuf=received, source=preceding)
            seconds.append(time.perf_counter() - start)
    return leaders.stack(np.array(seconds)).max(axis=0)
