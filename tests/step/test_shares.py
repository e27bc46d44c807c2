import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpi_train.data.shards import PassCosts, shard_batch, share_in_order, split_into_micro_batches
from mpi_train.optim.schedule import Schedule
from mpi_train.step.planning import Speeds

COSTS = st.lists(st.integers(1, 5000), max_size=40).map(lambda costs: np.array(costs, np.int64))
SPEEDS = st.lists(st.floats(0.01, 1), min_size=1, max_size=6).map(np.array)
repeatable = settings(derandomize=True, deadline=None, database=None)


@repeatable
@given(COSTS, SPEEDS)
def test_no_rank_finishes_much_later_than_in_an_even_split_or_than_the_fastest_alone(costs, speeds):
    loads = np.bincount(shard_batch(costs, speeds), costs, minlength=len(speeds))
    # The bound of list scheduling: the last to finish had no earlier place for its last structure.
    slack = (len(speeds) - 1) * costs.max(initial=0)
    assert (loads / speeds).max() <= (costs.sum() + slack) / speeds.sum() * (1 + 1e-9)
    assert (loads / speeds).max() <= costs.sum() / speeds.max() * (1 + 1e-9)


def test_shares_follow_edges_and_speeds_and_not_counts():
    costs = np.array([100] * 9 + [900])
    assert np.bincount(shard_batch(costs, np.ones(2)), costs).tolist() == [900, 900]
    assert np.bincount(shard_batch(costs, np.array([1, 0.5])), costs).tolist() == [1200, 600]


def test_a_swap_evens_out_what_taking_the_largest_first_leaves():
    costs = np.array([300, 300, 200, 200, 200])
    assert np.bincount(shard_batch(costs, np.ones(2)), costs).tolist() == [600, 600]


def test_a_rank_gets_no_work_that_would_take_less_than_its_passes_fixed_cost():
    costs, limits = np.array([100] * 4), np.full(2, 1000)
    ranks = shard_batch(costs, np.ones(2), PassCosts(limits, fixed=np.array([10, 500])))
    assert ranks.tolist() == [0] * 4
    # Nor a second pass, where another rank has room in its first.
    ranks = shard_batch(costs, np.ones(2), PassCosts(np.array([100, 1000]), np.full(2, 500)))
    assert np.bincount(ranks).tolist() == [1, 3]


@repeatable
@given(COSTS, SPEEDS, st.integers(1, 8000))
def test_runs_and_passes_hold_each_structure_once_in_order(costs, speeds, limit):
    rows = np.arange(len(costs))
    micro_batches = split_into_micro_batches(rows, costs, limit)
    assert all(len(part) == 1 or costs[part].sum() <= limit for part in micro_batches)
    for parts in (micro_batches, [rows[run] for run in share_in_order(costs, speeds)]):
        assert [row for part in parts for row in part] == rows.tolist()


def test_speeds_ignore_the_first_step_and_give_an_idle_rank_another_chance():
    speeds, work = Speeds(2, is_measured=True), np.array([100.0, 100.0])
    speeds.note_step(work, np.array([1.0, 500.0]))
    speeds.note_step(work, np.array([1.0, 4.0]))
    assert speeds.relative.tolist() == [1, 0.25]
    for _ in range(100):
        speeds.note_step(np.array([100.0, 0.0]), np.array([1.0, 0.0]))
    assert 0.9 < speeds.relative[1] <= 1


@pytest.mark.parametrize("kind", ["linear", "cosine"])
def test_a_decaying_rate_warms_up_to_its_peak_and_ends_near_zero(kind):
    schedule = Schedule(kind, 10, epochs=10, step_size=1, warm_up_part=0.1, longest_warm_up=500)
    rates = np.array([2 * schedule.factor(step) for step in range(100)])
    assert rates.argmax() == 10 and rates[10] == 2
    assert (np.diff(rates[:11]) > 0).all() and (np.diff(rates[10:]) < 0).all()
    assert rates[55] == pytest.approx(1) and 0 < rates[-1] < 0.03
