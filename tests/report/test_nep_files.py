"""NEP's files, against MatterSim's predictions and against what `nep` itself wrote."""

import json
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import units
from ase.build import molecule
from numpy.testing import assert_allclose

from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.inference.evaluator import Predicted
from mpi_train.report.error_statistics import ErrorStatistics
from mpi_train.run_folder.folder import NEP_FILES
from mpi_train.run_folder.nep_files import prediction_lines
from tests import jobs
from tests.structures import frame_of, rattled, shared_file

QUANTITIES = ("energy", "force", "virial", "stress")


def columns(folder, quantity, name):
    """Predictions and labels."""
    return np.hsplit(np.loadtxt(Path(folder) / f"{quantity}_{name}.out", ndmin=2), 2)


def as_nep_writes(frames):
    """By quantity, from each frame's calculator. A molecule has no virial."""
    rows = {quantity: [] for quantity in QUANTITIES}
    for atoms in frames:
        rows["energy"].append([atoms.get_potential_energy() / len(atoms)])
        rows["force"] += list(atoms.get_forces())
        if atoms.pbc.all():
            xx, yy, zz, yz, xz, xy = -atoms.get_stress()
            pressure = np.array([xx, yy, zz, xy, yz, xz])
            rows["virial"].append(pressure * atoms.get_volume() / len(atoms))
            rows["stress"].append(pressure / units.GPa)
    return rows


@pytest.mark.parametrize("name", ["train", "test"])
def test_they_hold_stocks_predictions_and_the_labels(stock, reference, name):
    frames = ase.io.read(reference / f"{name}.xyz", ":", parallel=False)
    model, is_periodic = reference / "results/best_model.pth", [a.pbc.all() for a in frames]
    labels = as_nep_writes(frames)
    predictions = as_nep_writes(stock.calculate(model, atoms) for atoms in frames)
    for quantity in QUANTITIES:
        found = columns(reference / "results", quantity, name)
        if quantity in ("virial", "stress"):
            assert (found[1][np.logical_not(is_periodic)] == -1e6).all()
            found = [half[is_periodic] for half in found]
        assert_allclose(found[0], predictions[quantity], rtol=1e-4, atol=1e-4)
        assert_allclose(found[1], labels[quantity], rtol=1e-5, atol=1e-7)


def test_loss_out_and_the_error_statistics_agree_with_them(reference):
    folder = reference / "results"
    losses, history = np.loadtxt(folder / "loss.out"), jobs.history(folder)
    assert losses.shape == (3, 10) and losses[:, 0].tolist() == [1, 2, 3]
    assert_allclose(losses[:, 5], [row["train_rmse_f"] for row in history], rtol=1e-5)
    errors = []
    for quantity in QUANTITIES[:3]:
        predictions, labels = columns(folder, quantity, "test")
        errors.append((predictions - labels)[labels[:, 0] > -1e6])
    best = jobs.summary(folder)["best"]
    rmse = [np.sqrt(np.mean(error**2)) for error in errors]
    assert_allclose(losses[best["epoch"] - 1, 7:], rmse, rtol=1e-4)

    found = json.loads((folder / "report.json").read_text())["sets"]["valid"]
    for metric, value in found["errors"].items():
        assert value == pytest.approx(best[f"valid_{metric}"])
    assert found["force_rms"] == pytest.approx(
        np.sqrt(np.mean(columns(folder, "force", "test")[1] ** 2)), 1e-4
    )
    symbols = np.concatenate(
        [a.symbols for a in ase.io.read(reference / "test.xyz", ":", parallel=False)]
    )
    gold = errors[1][symbols == "Au"]
    assert found["by_element"]["Au"]["count"] == len(gold)
    assert found["by_element"]["Au"]["mae_f"] == pytest.approx(np.abs(gold).mean(), rel=1e-4)


def test_ranks_and_rounds_do_not_change_them(cli, reference, workspace, monkeypatch):
    jobs.run(workspace, [*jobs.EXACT, "--epochs", 3], ranks=2)
    monkeypatch.setattr("mpi_train.report.error_statistics.ATOMS_PER_RANK", 7)
    cli(*jobs.EXACT, "--epochs", 3, "--save_path", "rounds")
    for folder in ("results", "rounds"):
        for name in NEP_FILES:
            expected = np.loadtxt(reference / "results" / name)
            assert_allclose(np.loadtxt(Path(folder) / name), expected, rtol=2e-5, atol=1e-9)


def test_the_labels_are_those_that_nep_wrote(cli, workspace):
    theirs = shared_file("gpumd/PbTe")
    data = ["--train_data_path", theirs / "train.xyz", "--cutoff", 3.5, "--threebody_cutoff", 3]
    cli(*jobs.TINY, *data, "--epochs", 1)
    for quantity in QUANTITIES:
        found, expected = (columns(folder, quantity, "train") for folder in ("results", theirs))
        assert found[0].shape == expected[0].shape
        assert_allclose(found[1], expected[1], rtol=1.1e-5)  # the last of six digits
    assert (np.loadtxt("results/loss.out")[6:] == 0).all()


def test_neps_own_files_are_moved_aside(cli, workspace):
    Path("loss.out").write_text("by nep")
    cli(*jobs.EXACT, "--epochs", 1, "--save_path", ".")
    assert Path("old-1/loss.out").read_text() == "by nep"


def test_masked_forces_are_no_labels_in_the_report_or_the_files():
    atoms = rattled(molecule("H2O"))
    frame = frame_of(atoms, forces=np.zeros((3, 3)), masked=np.array([False, True, False]))
    frames = Subset.whole(dataset_from_frames([frame], 5.0))
    forces = np.array([[1.0] * 3, [50.0] * 3, [1.0] * 3])
    predicted, statistics = (
        Predicted(np.zeros(1), forces, np.zeros((1, 3, 3))),
        ErrorStatistics(frames.dataset, np.zeros(95)),
    )
    statistics.add(frames, predicted)
    assert statistics.as_plain_values()["errors"]["mae_f"] == 1
    rows = np.loadtxt(prediction_lines(frames, predicted)[1].splitlines())
    assert rows[:, 3].tolist() == [0, -1e6, 0]
