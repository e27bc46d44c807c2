"""A potential that the package has never seen goes through all of it, on two ranks."""

import json

import ase.io
import numpy as np
import pytest
import torch
from ase.build import bulk
from ase.calculators.fd import calculate_numerical_forces
from ase.neighborlist import neighbor_list

from mpi_train import Calculator
from mpi_train.config.hardware import HardwareOptions
from mpi_train.devices.device import Device
from tests import jobs
from tests.model import pair_potential
from tests.model.pair_potential import PairPotential

DATA = {"train_data_path": ["train.xyz"], "valid_data_path": ["test.xyz"], "dtype": "float64"}
NEW = DATA | {"from_scratch": True, "scheduler": "step", "batch_size": 2, "lr": 0.02}


def read_model(path):
    return PairPotential.from_checkpoint(torch.load(path), path.name)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = jobs.write_data(tmp_path_factory.mktemp("pairs"))
    large = bulk("Cu", cubic=True).repeat(4)  # which the ranks divide
    large.rattle(0.05, seed=0)
    frames = [*ase.io.read(folder / "test.xyz", ":", parallel=False), large]
    ase.io.write(folder / "new.xyz", frames, parallel=False)

    def run(ranks, *plan):
        jobs.run(folder, [json.dumps(plan)], ranks=ranks, module=pair_potential.__name__)

    run(
        2,
        ("train", NEW | {"epochs": 2, "save_path": "resumed"}),
        ("train", NEW | {"epochs": 6, "save_path": "resumed"}),
        ("train", DATA | {"epochs": 3, "load_model_path": "resumed", "save_path": "tuned"}),
        ("predict", {"model": "tuned", "source": "new.xyz", "target": "predicted.xyz"}),
    )
    run(None, ("train", NEW | {"epochs": 6, "save_path": "unbroken"}))
    return folder


def energy_by_hand(path, atoms):
    stored = torch.load(path, weights_only=True)
    curves, mix = (stored["weights"][name].numpy() for name in ("curves", "mix"))
    energy = stored["references"].numpy()[atoms.numbers].sum()
    for i, j, length in zip(*neighbor_list("ijd", atoms, 4.0), strict=True):
        hidden = np.tanh(curves @ np.exp(-2 * (length - np.linspace(0.5, 4.0, 8)) ** 2))
        energy += (1 - length / 4) ** 2 * (mix[atoms.numbers[i]] + mix[atoms.numbers[j]]) @ hidden
    return energy


def test_it_learns_and_two_ranks_that_resume_arrive_where_one_does(folder):
    history = jobs.history(folder / "resumed")
    assert len(history) == 6 and history[-1]["train_mae_f"] < 0.7 * history[0]["train_mae_f"]
    resumed, unbroken = (
        read_model(folder / run / "last_model.pth").state_dict() for run in ("resumed", "unbroken")
    )
    torch.testing.assert_close(resumed, unbroken, rtol=1e-7, atol=1e-7)


def test_it_is_fine_tuned_by_the_default_recipe(folder):
    summary = jobs.summary(folder / "tuned")
    assert summary["status"] == "finished" and summary["ranks"] == 2
    assert summary["final"]["valid_mae_f"] < summary["start"]["valid_mae_f"]


def test_its_predictions_are_its_formula_s(folder):
    path, frames = folder / "tuned/best_model.pth", ase.io.read(folder / "predicted.xyz", ":")
    model, options = read_model(path), HardwareOptions(dtype="float64")
    calculator = Calculator.for_models([model], Device(), options)
    assert len(frames) == 6 and len(frames[-1]) == 256
    for atoms in frames:
        assert atoms.get_potential_energy() == pytest.approx(energy_by_hand(path, atoms), abs=1e-6)
        np.testing.assert_allclose(atoms.get_forces(), calculator.get_forces(atoms), atol=1e-6)
    forces, frames[1].calc = frames[1].get_forces(), calculator
    np.testing.assert_allclose(forces, calculate_numerical_forces(frames[1], 1e-5), atol=1e-5)
