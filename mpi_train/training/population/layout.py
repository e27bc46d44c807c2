"""Which ranks train which members. A team is the ranks that take a member's steps together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Layout(NamedTuple):
    teams: list[list[int]]  # each one's ranks, ascending
    size: int  # members

    def ranks_of(self, member: int) -> list[int]:
        return self.teams[member % len(self.teams)]

    def members_of(self, rank: int) -> list[int]:
        """Several only where the rank is a team of its own, and takes them in turn."""
        return [member for member in range(self.size) if rank in self.ranks_of(member)]


def lay_out(host_of_rank: Sequence[int], members: int) -> Layout:
    ranks = len(host_of_rank)
    if ranks <= members:
        return Layout([[rank] for rank in range(ranks)], members)
    hosts = [
        [rank for rank in range(ranks) if host_of_rank[rank] == host]
        for host in sorted(set(host_of_rank))
    ]
    teams = (
        _parts_of_hosts(hosts, members) if len(hosts) <= members else _whole_hosts(hosts, members)
    )
    # All wait for the smallest team, so very unequal hosts are better cut across.
    if 2 * min(map(len, teams)) < ranks // members:
        teams = _cut([rank for host in hosts for rank in host], members)
    return Layout(sorted(map(sorted, teams)), members)


def _parts_of_hosts(hosts: list[list[int]], members: int) -> list[list[int]]:
    sizes, counts = np.array([len(host) for host in hosts]), np.ones(len(hosts), int)
    for _ in range(members - len(hosts)):
        counts[np.argmax(sizes / (counts + 1))] += 1
    return [team for host, count in zip(hosts, counts, strict=True) for team in _cut(host, count)]


def _whole_hosts(hosts: list[list[int]], members: int) -> list[list[int]]:
    teams: list[list[int]] = [[] for _ in range(members)]
    for host in sorted(hosts, key=len, reverse=True):
        min(teams, key=len).extend(host)
    return teams


def _cut(ranks: list[int], count: int) -> list[list[int]]:
    return [part.tolist() for part in np.array_split(ranks, count)]
