"""The recipe: its record and reasons, that a run keeps it, and the advice on the batch size."""

import math
import re
from types import SimpleNamespace

import numpy as np
import pytest

from mpi_train.config.toml_file import values_from_toml
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.run_folder.checkpoints import read_checkpoint
from mpi_train.startup.recipe import defaults
from mpi_train.startup.recipe.choice import Measured, choose_recipe
from mpi_train.startup.recipe.plan import Plan, Planned
from mpi_train.startup.recipe.rate_trials import RateTrials
from tests import jobs

NEW = ["--from_scratch", "--units", 8, "--num_blocks", 1, "--epochs", 2]


class Sizes(SimpleNamespace):
    def __len__(self):
        return len(self.edge_count)


def frames_of(count, edges, elements=1):
    sizes = Sizes(edge_count=np.full(count, edges - 1), atom_count=np.ones(count, int))
    sizes.numbers = np.arange(count) % elements
    return Subset(sizes, np.arange(count))


def recipe_for(frames=(450, 200), **given):
    return choose_recipe(TrainConfig(**{"epochs": 4} | given), frames_of(*frames))


def test_the_batch_grows_with_the_set_and_shrinks_with_the_cells():
    for from_scratch in (False, True):
        large_cells, usual, many = (
            recipe_for(frames=frames, from_scratch=from_scratch).batch_size
            for frames in ((450, 9000), (450, 200), (45_000, 200))
        )
        assert large_cells < usual < many


@pytest.mark.parametrize(
    ("given", "causes"),
    [
        ({"from_scratch": True, "units": 32, "batch_size": 1}, ["batch size", "width"]),
        ({"from_scratch": True, "frames": (450, 200, 9), "epochs": 99}, ["9 elem", "steps"]),
    ],
)
def test_the_reason_for_a_rate_has_every_factor(given, causes):
    recipe = recipe_for(**given)
    reason = recipe.reasons["lr"]
    factors = re.findall(r"(?:^|times )([\d.e-]+)", reason)
    assert math.prod(map(float, factors)) == pytest.approx(recipe.lr, rel=0.1)
    assert all(cause in reason for cause in causes)


@pytest.mark.parametrize(
    ("flags", "name", "reason"),
    [
        ({"step_size": 3}, "scheduler", "for --step_size"),
        ({"batch_size": 999}, "batch_size", "given, but the data has only"),
        ({"include_energy": False}, "energy_loss_growth", "none"),
        ({"population_mode": "committee", "population": 2}, "resample", "the default"),
    ],
)
def test_a_reason_names_what_has_decided(flags, name, reason):
    reasons = recipe_for(**flags).reasons
    assert reasons.get(name, "none").startswith(reason)


def test_a_flag_is_left_as_it_is():
    flags = {"lr": 0.5, "batch_size": 9, "max_gradient_norm": 0.0, "keep_general": False}
    recipe = recipe_for(**flags)
    assert {name: recipe.options[name] for name in recipe.given} == flags
    assert {recipe.reasons[name] for name in flags} == {"given"}


@pytest.mark.parametrize(
    ("given", "delta"),
    [
        ({}, 0.003),
        ({"huber_delta": 10.0}, 3.0),
        ({"energy_huber_delta": 0.02}, 0.02),
        ({"energy_loss_growth": 1.0}, 0.01),
        ({"include_forces": False}, 0.01),
        ({"optimizer": "adam"}, 0.01),
        ({"from_scratch": True}, 0.01),
    ],
)
def test_energies_count_linearly_sooner_only_where_their_weight_grows(given, delta):
    assert recipe_for(**given).energy_huber_delta == pytest.approx(delta)


@pytest.mark.parametrize("from_scratch", [False, True])
def test_hosts_with_local_steps_have_the_rules_of_one_host_and_its_batch(from_scratch):
    config, train = TrainConfig(from_scratch=from_scratch), frames_of(4500, 200)
    alone = choose_recipe(config, train)
    plan = Plan((0, 1, 2, 3), 4 * alone.batch_size, "int8", 16)
    local = choose_recipe(config, train, Measured(planned=Planned(plan)))
    differing = {name for name in vars(alone) if vars(alone)[name] != vars(local)[name]}
    assert differing - {"update_batch", "reasons"} == {
        *plan._fields[1:],
        "steady_steps",
        "longest_warm_up",
    }
    assert local.steady_steps * 4 == pytest.approx(alone.steady_steps, abs=4)


def test_idle_ranks_are_warned_of(workspace):
    assert "leaves some of the 3 ranks idle" in jobs.run(workspace, NEW, ranks=3)


def test_a_run_shows_and_stores_its_recipe_and_keeps_it_when_the_rules_change(
    cli, workspace, monkeypatch
):
    output = cli(*NEW, "--save_path", "whole")
    recipe = read_checkpoint(workspace / "whole").identity.recipe
    row = rf"lr +{recipe.lr:g} +{re.escape(recipe.reasons['lr'])}\n"
    assert re.search(row, output) and jobs.summary("whole")["recipe"] == vars(recipe)
    assert values_from_toml(TrainConfig, workspace / "whole/config.toml")["lr"] == recipe.lr
    cli(*NEW, "--max_time", "0.001s", status=75)
    changes = {"DEFAULT_OPTIMIZER": "muon", "BATCH_COST_FACTOR": 100, "WARM_UP_PART": 0.5}
    for name, value in (changes | {"OUTER_INTERVAL": 1}).items():
        monkeypatch.setattr(defaults, name, value)
    assert "--optimizer was soap and is now muon" in cli(*NEW, "--optimizer", "muon", status=2)
    assert re.search(row, cli(*NEW))
    assert read_checkpoint(workspace / "results").identity.recipe == recipe
    jobs.assert_same_run("results", "whole", tolerance=0)


def test_a_rate_is_handed_from_round_to_round_without_shrinking(cli, workspace, monkeypatch):
    monkeypatch.setattr(defaults, "SHORT_RUN_STEPS", 1)
    monkeypatch.setattr(RateTrials, "best_rate", lambda *_: (1e-9, "tried"))
    start = jobs.REPOSITORY / "tests/stored/0.2.0/start.pth"
    for name, flags in {"first": ["--lr", 1e-4], "second": [], "third": []}.items():
        cli("--load_model_path", start, "--save_path", name, "--epochs", 1, *flags)
        start = name
        assert values_from_toml(TrainConfig, workspace / name / "config.toml")["lr"] == 1e-4


def test_stocks_step_size_brings_stocks_schedule(cli, workspace):
    assert "an early stop loses" in cli(*NEW, "--early_stop_patience", 5)
    output = cli(*NEW, "--step_size", 1, "--early_stop_patience", 5, "--overwrite")
    first, second = (row["lr"] for row in jobs.history("results"))
    assert second == pytest.approx(0.95 * first) and "an early stop loses" not in output


@pytest.mark.parametrize(
    ("given", "intervals"),
    [
        ({"batch_size": 4}, (4, 32)),
        ({"batch_size": 16}, (1, 8)),
        ({"batch_size": 400}, (1, 8)),
    ],
)
def test_soap_looks_at_the_curvature_after_as_many_frames_with_any_batch(given, intervals):
    recipe = recipe_for(**given)  # whose default batch is 4
    assert (recipe.soap_covariance_interval, recipe.soap_search_interval) == intervals
