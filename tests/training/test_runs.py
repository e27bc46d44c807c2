"""Whole runs in this process."""

import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from mpi_train.model.autograd import PlainPredictor
from mpi_train.optim.schedule import count_plateaus
from mpi_train.step.progress import LossScale
from mpi_train.step.state import TrainingState
from tests import jobs

ONE_EPOCH = [*jobs.EXACT, "--epochs", 1]


def test_the_run_folder(reference):
    folder = reference / "results"
    names = ["epoch", "train_seconds", "lr"]
    names += [
        f"{part}_{name}"
        for part in ("train", "valid")
        for name in ("loss", "mae_e", "mae_f", "mae_s")
    ]
    rows, summary = jobs.history(folder), jobs.summary(folder)
    assert [row["epoch"] for row in rows] == [1, 2, 3] and set(names) <= set(rows[0])
    assert (summary["status"], summary["ranks"], summary["final"]) == ("finished", 1, rows[-1])
    assert summary["best"] == min(rows, key=lambda row: row["valid_loss"])
    assert summary["versions"]["torch"] == torch.__version__
    log = (folder / "train.log").read_text()
    number = r"\d+\.\d{4}"
    errors = ", ".join(rf"MAE\({key}\): {number}" for key in "efs")
    line = rf"train: Loss: \d+\.\d{{8}}, {errors}, Time: \d+\.\d\ds, lr: 0\.\d{{8}}"
    assert len(re.findall(line, log)) == 3
    assert "test.xyz is the validation set" in log


def test_the_best_model_scores_what_the_history_says(cli, workspace, monkeypatch):
    monkeypatch.setattr(
        TrainingState, "learning_rate", lambda _, step: 0.01 if step < 16 else -0.01
    )
    data = ["--valid_data_path", "test.xyz", "--test_data_path", "test.xyz"]
    cli(*jobs.EXACT, "--epochs", 6, *data)
    summary = jobs.summary("results")
    assert summary["best"]["epoch"] < 6, "best and last must differ for this to be a test"
    assert summary["test"]["mae_f"] == pytest.approx(summary["best"]["valid_mae_f"])
    for name, row in (("best", summary["best"]), ("last", summary["final"])):
        output = cli(
            "predict", "--load_model_path", f"results/{name}_model.pth", "--data_path", "test.xyz"
        )
        printed = float(re.search(r"forces, meV/Å +([\d.]+)", output)[1])
        assert printed == pytest.approx(1e3 * row["valid_mae_f"], rel=1e-4)


def test_without_validation_the_log_warns_and_a_fraction_holds_some_out(cli, workspace):
    assert "No validation data" in cli(*ONE_EPOCH, "--train_data_path", "train.xyz")
    assert "valid_loss" not in jobs.history("results")[0]
    output = cli(*ONE_EPOCH, "--valid_fraction", 0.3, "--overwrite")
    assert "Training data: 10 frames" in output and "Validation data: 4 frames" in output
    assert "in the training data too" not in output


@pytest.mark.parametrize("cutoff", [0.5, 1.0])
def test_a_cutoff_that_leaves_no_neighbours_is_refused(cli, workspace, cutoff):
    output = cli(*ONE_EPOCH, "--cutoff", cutoff, status=2)
    assert "Raise --cutoff" in output and not Path("results").exists()


def test_plateaus_are_not_counted_again_at_every_step(cli, workspace):
    with mock.patch("mpi_train.step.state.count_plateaus", wraps=count_plateaus) as counting:
        cli(*jobs.EXACT, "--epochs", 4, "--scheduler", "plateau")
    assert 0 < counting.call_count <= 4


def test_stocks_numbered_checkpoints(cli, workspace):
    cli(*jobs.EXACT, "--epochs", 3, "--save_checkpoint", "--ckpt_interval", 2)
    assert sorted(path.name for path in Path("results").glob("ckpt_*")) == [
        "ckpt_0.pth",
        "ckpt_2.pth",
    ]
    torch.testing.assert_close(jobs.weights("results", "ckpt_2.pth"), jobs.weights("results"))


@pytest.mark.parametrize("trained", [None, "scale", "shift"])
def test_scale_and_shift_train_only_on_request(cli, reference, workspace, trained):
    start = jobs.weights(reference / "results", "best_model.pth")
    flags = [f"--trainable_{trained}"] if trained else []
    cli("--load_model_path", reference / "results", "--reference_energies", "keep", "--epochs", 1,
        "--dtype", "float64", *flags)  # fmt: skip
    for name in ("scale", "shift"):
        moved = jobs.weights("results")[f"normalizer.{name}"] != start[f"normalizer.{name}"]
        assert moved[[29, 79]].tolist() == [name == trained] * 2
        assert set(moved.nonzero().flatten().tolist()) <= {1, 8, 29, 79}


@pytest.mark.parametrize("flag", ["--cutoff", "--threebody_cutoff", "--units"])
def test_a_shape_that_differs_from_the_checkpoints_is_refused(cli, reference, workspace, flag):
    output = cli("--load_model_path", reference / "results", flag, 3, status=2)
    assert f"{flag} 3" in output and "differs" in output


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_mixed_precision_stays_close_to_fp32(cli, workspace, dtype):
    arguments = [*jobs.TINY, "--epochs", 2]
    cli(*arguments, "--no-use_amp", "--save_path", "fp32")
    cli(*arguments, "--use_amp", "--amp_dtype", dtype)
    mixed, full = (jobs.history(folder)[-1]["valid_loss"] for folder in ("results", "fp32"))
    assert mixed != full and mixed == pytest.approx(full, rel=0.05)


def test_an_fp16_overflow_lowers_the_scale_and_repeats_the_step(cli, workspace, monkeypatch):
    too_high = LossScale(2.0**40)
    monkeypatch.setattr("mpi_train.step.state.LossScale", lambda: too_high)
    cli(*jobs.TINY, "--epochs", 1, "--use_amp", "--amp_dtype", "fp16")
    assert 2 < too_high.value < 2.0**35
    assert jobs.summary("results")["skipped_steps"] == 0
    assert torch.load("results/checkpoint.pt")["state"]["updates"] == 4


def limit_memory(monkeypatch, most_edges):
    call = PlainPredictor.__call__

    def limited(predictor, graphs, *, train):
        if len(graphs.centre) > most_edges[train]:
            raise torch.OutOfMemoryError("out of memory")
        return call(predictor, graphs, train=train)

    monkeypatch.setattr(PlainPredictor, "__call__", limited)


def test_running_out_of_memory_halves_the_passes_and_changes_nothing(
    cli, reference, workspace, monkeypatch
):
    limit_memory(monkeypatch, {True: 330, False: 400})
    output = cli(*jobs.EXACT, "--epochs", 3, "--no-enable_op_fusion")
    assert "Out of memory. Going on with --micro_batch_edges" in output
    jobs.assert_same_run("results", reference / "results")


def test_a_structure_that_cannot_fit_is_named(cli, workspace, monkeypatch):
    limit_memory(monkeypatch, {True: 200, False: 10_000})
    output = cli(*ONE_EPOCH, "--no-enable_op_fusion", status=1)
    assert re.search(r"train.xyz, line \d+, frame \d+: with 6 atoms and \d+ edges", output)


def test_the_example_halves_its_force_error(cli, tmp_path, monkeypatch):
    cli("example", tmp_path / "demo")
    monkeypatch.chdir(tmp_path / "demo")
    cli()
    errors = np.array([row["valid_mae_f"] for row in jobs.history("results")])
    assert errors[-1] < errors[0] / 2
    Path("train.xyz").write_text("my own data")
    assert "would be lost" in cli("example", ".", status=2)
