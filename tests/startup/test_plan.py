"""The plan as a function of measurements."""

import math

import pytest

from mpi_train.parallel.link import Link
from mpi_train.startup.recipe.hosts import plan_in_words
from mpi_train.startup.recipe.plan import (
    Given,
    HostCosts,
    Measurements,
    Plan,
    choose_plan,
    forecast,
    forecast_alone,
)
from tools.benchmarks.plan import CARDS, LINKS, on_cards

WEIGHTS = 890_034
CORE = HostCosts(fixed=3e-3, per_edge=30e-6, update=15e-3, round_end=5e-3)
THIRD = HostCosts(*(3 * seconds for seconds in CORE))


def on_cpus(ratio, hosts=(CORE, CORE), frames=450):
    """A plain exchange between two hosts takes `ratio` steps of 5 frames."""
    link = Link(0.0, 4 * WEIGHTS / (ratio * CORE.step(1000)))
    return Measurements(hosts, link, False, frames, 200, 5, 10, WEIGHTS)


def gain_of(measured):
    expected = forecast(measured, choose_plan(measured, Given()))
    return forecast_alone(measured, Given()).seconds / expected.seconds


@pytest.mark.parametrize("frames", [1000, 10_000, 100_000])
@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("card", CARDS)
def test_every_added_card_helps_or_stays_spare(card, link, frames):
    gains = [gain_of(on_cards(CARDS[card], LINKS[link], hosts, frames)) for hosts in range(1, 17)]
    assert gains[0] == 1 and gains[1] > 1.25 and gains[3] > 1.6
    assert all(1 <= gain <= hosts for hosts, gain in enumerate(gains, 1))
    assert gains == sorted(gains)


@pytest.mark.parametrize("card", CARDS)
def test_each_card_on_gigabit_takes_whole_batches_and_seldom_uses_the_link(card):
    measured = on_cards(CARDS[card], LINKS[1], 4, 10_000)
    plan = choose_plan(measured, Given())
    assert len(plan.hosts) == 4 and plan.is_local and plan.update_batch >= measured.default_batch
    free = forecast(measured._replace(link=Link(0, math.inf)), plan)
    assert forecast(measured, plan).epoch < 1.1 * free.epoch


def test_one_card_is_filled_as_far_as_its_fixed_cost_and_the_runs_steps_justify():
    def batch(card, **changes):
        measured = on_cards(card, None, 1, 10_000)._replace(edges=200, default_batch=8, **changes)
        return choose_plan(measured, Given()).batch_size

    assert batch(HostCosts(3e-3, 0.25e-6)) > batch(HostCosts(1e-5, 1.5e-6)) == 8
    assert batch(HostCosts(3e-3, 1.5e-6), from_scratch=True) < batch(HostCosts(3e-3, 1.5e-6))
    assert batch(HostCosts(3e-3, 0.25e-6), frames=100, epochs=5) == 8
    assert batch(HostCosts(3e-3, 0.25e-6), has_cards=False) == 8


def test_a_forecast_adds_the_steps_and_the_exchanges():
    measured = on_cpus(10)  # a step takes 48 ms
    assert forecast(measured, Plan((0,), 5)).epoch == pytest.approx(90 * 0.048)
    # The later host has 3 of the 5 frames, and each has half of the update.
    step = 0.003 + 0.018 + 0.0075 + 0.48 + 0.005
    assert forecast(measured, Plan((0, 1), 5)).epoch == pytest.approx(90 * step)
    rounds = 3 * (0.24 + 0.005)
    assert forecast(measured, Plan((0, 1), 10, "bf16", 16)).epoch == pytest.approx(
        45 * 0.048 + rounds
    )


def test_cpus_on_a_fast_link_keep_the_result_of_one_host():
    busy = on_cpus(0.1)._replace(link=on_cpus(0.1).link._replace(latency=6e-3), hosts=[CORE] * 4)
    assert choose_plan(busy, Given()) == Plan((0, 1, 2, 3), 5, "fp32", 1)
    assert choose_plan(on_cpus(0.1, (CORE, THIRD)), Given()).is_local
    assert choose_plan(on_cpus(0.03), Given()) == Plan((0, 1), 5, "fp32", 1)
    assert choose_plan(on_cpus(0.03)._replace(has_cards=True), Given()).batch_size > 5


@pytest.mark.parametrize("ratio", [0.03, 0.1, 1, 10, 100, 1e4])
@pytest.mark.parametrize("second", [CORE, THIRD])
def test_two_hosts_are_never_expected_to_be_slower(ratio, second):
    assert gain_of(on_cpus(ratio, (CORE, second))) >= 0.95


def test_the_slowest_hosts_are_left_out_and_the_log_says_why():
    measured = on_cpus(10, (CORE, HostCosts(*(100 * own for own in CORE)), CORE))
    plan = choose_plan(measured, Given())
    assert plan.hosts == (0, 2)
    words = plan_in_words(plan, measured, Given(), ["a", "b", "c"])
    assert "2 of 3 hosts" in words and "b would not shorten" in words and "\n" not in words
    assert choose_plan(measured, Given(all_hosts=True)).hosts == (0, 1, 2)


def test_a_slow_first_host_that_must_train_alone_is_named():
    measured = on_cpus(1e4, (THIRD, CORE))
    plan = choose_plan(measured, Given())
    assert "list the fastest one first" in plan_in_words(plan, measured, Given(), ["a", "b"])


@pytest.mark.parametrize(
    "given", [{"batch_size": 7}, {"exchange_dtype": "fp32"}, {"sync_every": 1}, {"sync_every": 5}]
)
@pytest.mark.parametrize("hosts", [1, 2, 16])
def test_what_is_given_stays(given, hosts):
    plan = choose_plan(on_cards(CARDS["3 ms, 0.25 µs"], LINKS[1], hosts, 1000), Given(**given))
    assert given.items() <= plan._asdict().items()


@pytest.mark.parametrize("hosts", [1, 3, 8])
def test_a_stored_run_keeps_the_frames_of_an_update(hosts):
    measured = on_cards(CARDS["3 ms, 0.25 µs"], LINKS[1], hosts, 10_000)
    assert choose_plan(measured, Given(update_batch=13)).update_batch == 13


@pytest.mark.parametrize("all_hosts", [False, True])
@pytest.mark.parametrize("frames", [1, 3, 20])
def test_a_handful_of_frames_has_a_plan(frames, all_hosts):
    measured = on_cpus(10, [CORE] * 8, frames)._replace(default_batch=min(4, frames))
    plan = choose_plan(measured, Given(all_hosts=all_hosts))
    assert plan.batch_size <= frames and len(plan.hosts) == (8 if all_hosts else 1)
