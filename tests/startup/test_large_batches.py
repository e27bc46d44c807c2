"""A fine-tuning at a batch above its default."""

import ase.io
import numpy as np
import pytest
from ase.build import molecule
from ase.calculators.singlepoint import SinglePointCalculator

from mpi_train import Calculator
from mpi_train.config.train import TrainConfig
from mpi_train.run_folder.checkpoints import read_checkpoint
from mpi_train.startup.recipe import large_batches
from mpi_train.startup.recipe.large_batches import IN_WHITENED_COORDINATES, large_batch
from tests import jobs
from tests.startup.test_recipe import frames_of


def adapted(odds=4.0, **given):
    config = TrainConfig(**{"epochs": 13, "batch_size": 16} | given)
    return large_batch(config, frames_of(450, 200), odds)  # whose default batch is 4


@pytest.mark.parametrize(
    "given",
    [{"batch_size": 4}, {"batch_size": 1}, {"sync_every": 4}, {"keep_general": False}],
    ids=str,
)
def test_the_usual_settings_stay_where_they_were_chosen(given):
    assert adapted(**given).soap_settings(1e-3) == IN_WHITENED_COORDINATES


@pytest.mark.parametrize(
    "given",
    [
        {"odds": 1.0},
        {"epochs": 3},
        {"epochs": 70},
        {"scheduler": "plateau"},
        {"replay_data_path": ("a.xyz",)},
        {"population": 3, "population_mode": "committee"},
    ],
    ids=str,
)
def test_no_pull_acts_unless_steps_are_scarce_and_the_frames_agree(given):
    assert adapted(**given).soap_settings(1e-3).pull == 0 < adapted().soap_settings(1e-3).pull


def test_replay_data_does_not_raise_the_rate_of_frames_that_agree():
    assert adapted(replay_data_path=("a.xyz",)).rate_factor == 1 < adapted(odds=1.0).rate_factor


def test_a_lower_damping_always_comes_with_a_pull():
    settings = [adapted(batch_size=size).soap_settings(1e-3) for size in (6, 8, 16, 28)]
    assert all(own.pull > 0 and own.damping < 1 for own in settings)
    assert all(own.search_interval % own.covariance_interval == 0 for own in settings)
    assert settings[0].damping > settings[1].damping > settings[2].damping == settings[3].damping


@pytest.fixture
def stiffer_water(released_model, workspace):
    """Labels of the release, plus a force that all frames share: as from another functional."""
    random, calculator, frames = np.random.RandomState(0), Calculator(released_model), []
    for _ in range(16):
        atoms = molecule("H2O")
        atoms.rattle(0.01, rng=random)
        bonds = atoms.positions[1:] - atoms.positions[0]
        forces = calculator.get_forces(atoms) + np.vstack([bonds.sum(axis=0), -bonds])
        energy = calculator.get_potential_energy(atoms) + (bonds**2).sum() / 2
        atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=forces)
        frames.append(atoms)
    ase.io.write("water.xyz", frames, parallel=False)
    return ["--train_data_path", "water.xyz", "--epochs", 2, "--batch_size", 14, "--no-use_amp"]


def test_a_stopped_run_and_its_config_file_keep_the_adapted_settings(
    cli, stiffer_water, workspace, monkeypatch
):
    monkeypatch.setattr(large_batches, "FEWEST_STEPS", 1)
    cli(*stiffer_water, "--save_path", "whole")
    recipe = read_checkpoint(workspace / "whole").identity.recipe
    assert recipe.soap_pull > 0 and "soap_pull" in recipe.reasons
    cli(
        "--config", "whole/config.toml", "--save_path", "results", "--max_time", "0.001s", status=75
    )
    monkeypatch.setattr(large_batches, "PULL_IN_A_RUN", 0.1)
    monkeypatch.setattr("mpi_train.startup.recipe.defaults.BATCH_COST_FACTOR", 100)
    cli("--config", "whole/config.toml", "--save_path", "results")
    jobs.assert_same_run("results", "whole", tolerance=0)
    cli(*stiffer_water[:2], "--epochs", 5000, "--max_time", "0.001s", status=75)
    assert read_checkpoint(workspace / "results").identity.recipe.soap_pull == recipe.soap_pull
