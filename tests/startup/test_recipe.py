"""Defaults that follow from the data, and the advice on the batch size."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

from mpi_train.config.toml_file import values_from_toml
from mpi_train.config.train import TrainConfig
from mpi_train.config.tuning import Tuning
from mpi_train.data.dataset import Subset
from mpi_train.optim.soap_settings import SoapSettings
from mpi_train.startup.recipe import defaults as recipe
from mpi_train.startup.recipe.batch_advice import advised_batch_size
from mpi_train.startup.recipe.rate_trial import RateTrial
from tests import jobs

NEW = ["--from_scratch", "--units", 8, "--num_blocks", 1, "--epochs", 2]


class Sizes(SimpleNamespace):
    def __len__(self):
        return len(self.edge_count)


def frames_of(count, edges, elements=1):
    sizes = Sizes(edge_count=np.full(count, edges - 1), atom_count=np.ones(count, int))
    sizes.numbers = np.arange(count) % elements
    return Subset(sizes, np.arange(count))


def test_the_batch_grows_with_the_set_and_shrinks_with_the_cells():
    sizes = [(450, 200), (45_000, 200), (450, 9000), (2, 1)]
    assert [recipe.natural_batch_size(frames_of(*size)) for size in sizes] == [4, 45, 1, 2]


def test_the_rate_follows_the_batch_unless_it_is_given():
    def rate(elements=1, epochs=4, **given):
        config = TrainConfig(from_scratch=True, epochs=epochs, **given)
        return recipe.with_recipe(config, frames_of(450, 200, elements)).lr

    assert rate(elements=4) == rate() == 4 * rate(elements=64) == rate(units=32) / 2
    assert rate(batch_size=1) == rate(batch_size=1, sync_every=4) == rate() / 2
    assert rate() < rate(batch_size=6) < rate(batch_size=8) == rate(batch_size=400) < 1.5 * rate()
    assert rate(batch_size=16, sync_every=4) == rate()
    assert rate(batch_size=16, lr=0.123) == 0.123
    assert rate(epochs=17) == rate() == 2 * rate(epochs=142) == 4 * rate(epochs=10**6)


def test_the_rate_does_not_grow_where_one_cell_is_already_a_large_batch():
    configs = (TrainConfig(from_scratch=True, epochs=30, batch_size=size) for size in (1, 4))
    assert len({recipe.with_recipe(config, frames_of(10, 8000)).lr for config in configs}) == 1


@pytest.mark.parametrize(
    ("ranks", "has_cards", "frames", "advised"),
    [
        (1, False, 450, 4),
        (2, False, 450, 6),
        (16, False, 45000, 192),
        (4, True, 450, 56),
        (4, True, 45000, 400),
        (3, True, 20, 3),
        (8, False, 5, 5),
    ],
)
def test_advice_fills_the_ranks_and_leaves_enough_steps(ranks, has_cards, frames, advised):
    group = SimpleNamespace(size=ranks, all_gather=lambda value: [value] * ranks)
    device = SimpleNamespace(is_accelerator=has_cards)
    config = TrainConfig(from_scratch=True)
    assert advised_batch_size(group, device, frames_of(frames, 200), config) == advised


@pytest.mark.parametrize(
    ("ranks", "frames", "epochs", "advised"),
    [(1, 450, 10, 4), (4, 450, 13, 16), (8, 214, 20, 32), (16, 450, 20, 32), (4, 40, 30, 8)],
)
def test_a_fine_tuning_is_advised_a_default_batch_per_rank(ranks, frames, epochs, advised):
    group = SimpleNamespace(size=ranks, all_gather=lambda value: [value] * ranks)
    device, config = SimpleNamespace(is_accelerator=False), TrainConfig(epochs=epochs)
    assert advised_batch_size(group, device, frames_of(frames, 200), config) == advised


def test_check_and_the_log_recommend_the_same_batch(workspace):
    checked = jobs.run(workspace, ["check", *NEW], ranks=3)
    advised = re.search(r"Recommended for these hosts: (--batch_size 3)", checked)[1]
    assert f"ranks idle. For these ranks, give a new run {advised}." in jobs.run(
        workspace, NEW, ranks=3
    )


def test_a_run_keeps_the_defaults_that_it_began_with(cli, workspace, monkeypatch):
    cli(*NEW, "--save_path", "whole")
    assert values_from_toml(TrainConfig, workspace / "whole/config.toml")["optimizer"] == "soap"
    cli(*NEW, "--max_time", "0.001s", status=75)
    monkeypatch.setattr(recipe, "DEFAULT_OPTIMIZER", "muon")
    monkeypatch.setattr(recipe, "BATCH_COST_FACTOR", 100)
    monkeypatch.setattr(recipe, "SoapSettings", lambda: SoapSettings(momentum=0.5))
    monkeypatch.setattr("mpi_train.startup.open_run.TODAYS_TUNING", Tuning(0.5, outer_interval=1))
    assert "--optimizer was soap and is now muon" in cli(*NEW, "--optimizer", "muon", status=2)
    cli(*NEW)
    jobs.assert_same_run("results", "whole", tolerance=0)


def test_a_rate_is_handed_from_round_to_round_without_shrinking(cli, workspace, monkeypatch):
    monkeypatch.setattr(recipe, "SHORT_RUN_STEPS", 1)
    monkeypatch.setattr(RateTrial, "rate_that_mends", lambda *_: 1e-9)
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


def test_a_run_that_outgrows_its_default_rate_is_told(cli, workspace, monkeypatch):
    monkeypatch.setattr(recipe, "SHORT_RUN_STEPS", 1)
    short = [*NEW, "--batch_size", 14, "--epochs", 1]
    cli(*short)
    assert "rate was chosen" not in cli(*short, "--epochs", 2)
    assert "chosen for 1 epochs, and may be too high for 4" in cli(*short, "--epochs", 4)


def test_a_fine_tunings_batch_is_four_for_ordinary_cells_and_sets():
    sizes = [(214, 1700), (30, 9400), (10, 1700), (45_000, 200)]
    assert [recipe.default_batch_size(frames_of(*size), False) for size in sizes] == [4, 2, 2, 45]


def test_a_fine_tunings_rate_follows_the_error_that_a_batch_shares():
    def rate(error=0.1, agreement=0.01, **given):
        trial = RateTrial(error, agreement, sensitivity=10.0)
        return recipe.with_recipe(TrainConfig(epochs=4, **given), frames_of(450, 200), trial).lr

    assert rate(error=0.05) == pytest.approx(rate() / 2, rel=0.05)
    assert rate(error=4) == pytest.approx(2 * rate(error=1), rel=0.05)
    assert rate(batch_size=1) == pytest.approx(rate() / 2, rel=0.05)
    assert rate(agreement=1, batch_size=1) == rate(agreement=1) > 2 * rate()
    assert rate(agreement=0.3, batch_size=16) == pytest.approx(2 * rate(agreement=0.3), rel=0.05)
    assert rate(agreement=1, batch_size=64, sync_every=4) == rate(agreement=1)
    assert 0 < rate(agreement=0) < rate() / 4
    assert rate(error=1e6) == recipe.MEASURED.lr and rate(lr=0.5) == 0.5
