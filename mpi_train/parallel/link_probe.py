"""Measuring the link between hosts."""

import time

import numpy as np

from mpi_train.parallel.group import Group
from mpi_train.parallel.link_model import Link
from mpi_train.parallel.world import World

FIRST_BYTES, MOST_BYTES = 1 << 18, 1 << 25
MEETINGS = 10
LONG_ENOUGH_SECONDS = 0.25  # so that a switch's or a shaper's burst allowance does not flatter it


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
