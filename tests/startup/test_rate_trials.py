"""The trials that find a fine-tuning's learning rate."""

import math
import re

import pytest

from mpi_train.run_folder.checkpoints import read_checkpoint
from mpi_train.startup.recipe.rate_search import POWERS, Outcome, RateSearch
from tests import jobs


def outcomes_around(best, error=0.04, drift=0.0):
    """Errors that rise by a tenth with the square of the power's distance from `best`."""
    return {n: Outcome(error * (1 + 0.1 * (n - best) ** 2), drift * 3.0**n) for n in POWERS}


def chosen(search, outcomes):
    """As one rank does it. Returns the power, and how many trials it took."""
    known = {}
    while (needed := search.walk(known)[1]) is not None:
        known[needed] = outcomes[needed]
    assert search.walk(outcomes)[0] == known  # as where ranks have tried all at once
    return math.log(search.choice(known)[0] / search.first_rate, 3), len(known)


@pytest.mark.parametrize("best", [-3, -2.2, -1, -0.4, 0, 0.5, 1.3, 2])
def test_the_search_ends_at_or_just_above_the_best_rate(best):
    power, trials = chosen(RateSearch(1e-3, 0.1, math.inf), outcomes_around(best))
    assert best - 0.2 < power < best + 0.7 and trials <= 3 + max(-math.floor(best), 0)


def test_the_search_stays_below_its_highest_rate():
    search = RateSearch(1e-3, 0.1, math.inf, highest_power=0)
    assert chosen(search, outcomes_around(1)) == (0, 2)
    assert chosen(search._replace(highest_power=0.6), outcomes_around(1)) == pytest.approx((0.6, 2))


def test_drift_limits_the_rate_unless_a_trials_gain_is_large():
    outcomes = outcomes_around(1, drift=0.03)  # at the first rate
    assert chosen(RateSearch(1e-3, 0.06, 0.01), outcomes)[0] == pytest.approx(-1)
    assert chosen(RateSearch(1e-3, 0.1, 0.01), outcomes)[0] >= 1
    small = outcomes_around(1, error=0.004, drift=0.03)  # halved, but by little
    assert chosen(RateSearch(1e-3, 0.03, 0.01), small)[0] == pytest.approx(-1)
    assert chosen(RateSearch(1e-3, 0.06, math.inf), outcomes)[0] >= 1


@pytest.mark.parametrize("highest_sound", [0, -2, -9])
def test_a_rate_that_diverges_is_left_for_a_lower_one(highest_sound):
    outcomes = outcomes_around(2) | {
        n: Outcome(math.inf, math.inf) for n in POWERS if n > highest_sound
    }
    power, _ = chosen(RateSearch(1e-3, 0.3, 0.01), outcomes)
    assert power == pytest.approx(max(highest_sound, min(POWERS)))


def test_any_ranks_find_the_same_rate_and_the_trials_leave_no_trace(cli, workspace, pretrained):
    flags = [*pretrained[0][:6], "--epochs", 3, "--batch_size", 4]
    flags += ["--train_data_path", pretrained[1] / "train.xyz"]
    alone = cli(*flags, "--save_path", "alone")
    shared = jobs.run(workspace, flags, ranks=2)
    tables = [re.search(r"trials' errors.*\n((?:  .*\n){4,})", own)[1] for own in (alone, shared)]
    recipes = [read_checkpoint(workspace / name).identity.recipe for name in ("alone", "results")]
    assert tables[0] == tables[1] and recipes[0] == recipes[1]
    assert "Trying learning rates" not in cli(*flags, "--save_path", "given", "--lr", recipes[0].lr)
    jobs.assert_same_run("alone", "given", tolerance=0)
