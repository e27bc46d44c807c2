"""With fewer ranks than members, as many, and more."""

import re

import pytest

from mpi_train.training.population.teams import lay_out
from tests import jobs
from tests.training.population import in_turn, runs

RANK_COUNTS = {"pbt": (3, 4, 6), "committee": (3, 4, 6), "snes": (3, 8)}


def test_the_rank_count_does_not_change_the_result(unbroken, workspace):
    cases = [(name, count) for name, counts in RANK_COUNTS.items() for count in counts]
    commands = [(n, [*runs.COMMANDS[name], "--save_path", f"{name}{n}"]) for name, n in cases]
    output = in_turn.run(workspace, commands)
    for name, count in cases:
        assert jobs.summary(f"{name}{count}")["ranks"] == count
        runs.assert_same_population(f"{name}{count}", unbroken / name)
    assert re.search(r"\n +1 +2, 3 ", output), "of six ranks, member 1 should have two"


@pytest.mark.parametrize(
    ("host_of_rank", "members", "teams"),
    [
        ([0, 0, 0], 4, [[0], [1], [2]]),
        ([0, 0, 0, 1, 1, 1], 4, [[0, 1], [2], [3, 4], [5]]),
        ([0, 1, 0, 1], 2, [[0, 2], [1, 3]]),  # as `mpirun --map-by node` numbers them
        ([0, 0, 0, 0, 1, 1], 3, [[0, 1], [2, 3], [4, 5]]),
        ([0, 0, 1, 2], 2, [[0, 1], [2, 3]]),
        ([0] * 7 + [1], 2, [[0, 1, 2, 3], [4, 5, 6, 7]]),
    ],
)
def test_teams_keep_within_hosts_unless_one_would_hold_up_the_rest(host_of_rank, members, teams):
    assert lay_out(host_of_rank, members).teams == teams


@pytest.mark.parametrize("sizes", [(1,), (5,), (1, 1, 1), (3, 1), (2, 5, 1), (8, 8, 8, 1)])
def test_every_rank_and_member_has_its_place(sizes):
    host_of_rank = [host for host, size in enumerate(sizes) for _ in range(size)]
    for members in range(2, 12):
        layout = lay_out(host_of_rank, members)
        assert sorted(rank for team in layout.teams for rank in team) == list(range(sum(sizes)))
        assert len(layout.teams) == min(members, sum(sizes)) and all(layout.teams)
        turns = [len(layout.members_of(rank)) for rank in range(sum(sizes))]
        assert min(turns) >= 1 and max(turns) - min(turns) <= 1
