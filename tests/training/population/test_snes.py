from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch
from ase.calculators.singlepoint import SinglePointCalculator

from mpi_train import Calculator
from mpi_train.files import torch_bytes
from mpi_train.model.files import read_model
from mpi_train.optim.flat import FlatParameters
from mpi_train.optim.snes import Snes
from mpi_train.startup.device_checks import LooseParameters
from tests import jobs
from tests.training.population import runs


def sphere(x):
    return (x**2).sum(axis=-1)


def ellipsoid(x):
    return sphere(x * np.logspace(0, 3, x.shape[-1]))


def ackley(x):
    ripples = np.exp(np.cos(2 * np.pi * x).mean(axis=-1))
    return -20 * np.exp(-0.2 * np.sqrt((x**2).mean(axis=-1))) - ripples


def rosenbrock(x):
    return (100 * (x[..., 1:] - x[..., :-1] ** 2) ** 2 + (1 - x[..., :-1]) ** 2).sum(axis=-1)


def evolved(function, dimension, generations, sigma, individuals=50):
    """From NEP's start, a mean within ±1."""
    start = torch.from_numpy(np.random.RandomState(0).uniform(-1, 1, dimension))
    flat = FlatParameters(LooseParameters({"mean": start}))
    rule = Snes(flat, torch.full_like(start, sigma), individuals, seed=0)
    for generation in range(generations):
        rule.rank(function(rule.sample(generation)))
        rule.prepare(1.0, generation + 1)
        flat.weights.sub_(rule.step())
    return flat.weights.numpy()


@pytest.mark.parametrize(
    ("function", "dimension", "generations", "sigma", "minimum"),
    [
        (sphere, 30, 600, 0.1, 0),
        (ellipsoid, 30, 900, 0.1, 0),
        (ackley, 10, 600, 1.0, 0),  # the first sigma must span the ripples
        (rosenbrock, 2, 6000, 0.1, 1),
    ],
)
def test_it_reaches_the_minimum(function, dimension, generations, sigma, minimum):
    found = evolved(function, dimension, generations, sigma)
    np.testing.assert_allclose(found, minimum, atol=1e-3)


def test_it_approaches_the_output_layer_that_made_the_labels(cli, reference, workspace):
    start = reference / "results/last_model.pth"
    teacher = read_model(start)
    teacher.readout.last_weight.data[0, 0, ::2] *= 0.5
    teacher.scale.data[29] *= 1.3
    Path("teacher.pth").write_bytes(torch_bytes(teacher.as_checkpoint()))
    frames = ase.io.read("train.xyz", ":", parallel=False)
    calculator = Calculator("teacher.pth", device="cpu")
    for atoms in frames:
        calculator.calculate(atoms)
        labels = {key: calculator.results[key] for key in atoms.calc.results}
        atoms.calc = SinglePointCalculator(atoms, **labels)
    ase.io.write("taught.xyz", frames, parallel=False)

    arguments = ["--load_model_path", start, "--train_data_path", "taught.xyz"]
    output = cli(
        *arguments, "--optimizer", "snes", "--epochs", 100, "--population", 20, "--dtype", "float64"
    )
    assert "17 trained parameters" in output and "features of 14 of the 14 frames" in output
    rows = jobs.history("results")
    assert rows[-1]["train_mae_f"] < 0.6 * rows[0]["train_mae_f"]
    assert rows[-1]["train_loss"] < 0.75 * rows[0]["train_loss"]
    before, after = jobs.weights(reference / "results"), jobs.weights("results")
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert len(changed) == 4
    assert (before["normalizer.scale"] != after["normalizer.scale"]).nonzero().ravel().tolist() == [
        1,
        8,
        29,
        79,
    ]


def test_kept_features_give_what_a_pass_for_each_individual_gives(cli, workspace, monkeypatch):
    arguments = [*runs.SNES, "--population", 12]
    assert "features of 14 of" in cli(*arguments, "--save_path", "kept")
    monkeypatch.setattr("mpi_train.step.generations.MOST_FEATURE_BYTES", 0)
    assert "features of 0 of" in cli(*arguments)
    jobs.assert_same_run("results", "kept")


def test_shifts_stay_where_the_loss_cannot_see_them(cli, reference, workspace):
    start = reference / "results"
    arguments = ["--load_model_path", start, "--reference_energies", "keep", "--epochs", 2]
    cli(*arguments, "--optimizer", "snes", "--population", 6, "--no-include_energy")
    before, after = jobs.weights(start, "best_model.pth"), jobs.weights("results")
    torch.testing.assert_close(after["normalizer.shift"], before["normalizer.shift"])
    assert not torch.allclose(
        after["normalizer.scale"].double(), before["normalizer.scale"].double()
    )
