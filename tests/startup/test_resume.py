import errno
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from mpi_train.errors import StoppedEarly
from mpi_train.run_folder.checkpoints import FORMAT
from mpi_train.step.gradient import LocalGradient, LocalResult
from tests import jobs

THREE_EPOCHS = [*jobs.EXACT, "--epochs", 3]
ONE_STEP = ["--max_time", "0.001s"]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*")}


@pytest.mark.parametrize(
    "settings",
    [
        ["--no-use_amp"],
        ["--use_amp", "--amp_dtype", "fp16", "--trainable_scale", "--trainable_shift"],
    ],
    ids=["fp32", "fp16"],
)
def test_a_run_stopped_at_every_step_equals_the_unbroken_one(cli, workspace, settings):
    arguments = [*jobs.TINY, "--balance", "edges", "--epochs", 2, *settings]
    cli(*arguments, "--save_path", "whole")
    for _ in range(8):
        assert "Stopped by --max_time" in cli(*arguments, *ONE_STEP, status=75)
    cli(*arguments)
    jobs.assert_same_run("results", "whole", tolerance=0)


def test_a_finished_run_says_so_and_goes_on_with_more_epochs(cli, workspace):
    cli(*THREE_EPOCHS)
    before = jobs.history("results")
    assert "has already finished" in cli(*THREE_EPOCHS)
    assert jobs.history("results") == before
    cli(*jobs.EXACT, "--epochs", 14)
    rows = jobs.history("results")
    assert rows[:3] == before and len(rows) == 14
    assert rows[3]["lr"] > 4 * rows[2]["lr"] and rows[-1]["lr"] < rows[3]["lr"] / 10


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (["--lr", 0.1], "--lr was 0.002 and is now 0.1"),
        (["--units", 16], "--units was 8 and is now 16"),
        (["--epochs", 2], "--epochs was 3 and is now 2, which the run has already reached"),
        (["--train_data_path", "test.xyz"], "the data of --train_data_path has changed"),
    ],
)
def test_a_change_is_named_and_refused_and_nothing_is_touched(
    cli, reference, workspace, change, expected
):
    shutil.copytree(reference / "results", "results")
    output = cli(*THREE_EPOCHS, *change, status=2)
    assert expected in output and "--overwrite" in output
    assert contents("results") == contents(reference / "results")


def test_data_and_starting_model_may_move(cli, reference, workspace):
    shutil.copy(reference / "results" / "best_model.pth", "start.pth")
    cli("--load_model_path", "start.pth", "--epochs", 1)
    for name in ("start.pth", "train.xyz", "test.xyz"):
        Path(name).rename(f"moved_{name}")
    moved = ["--train_data_path", "moved_train.xyz", "--valid_data_path", "moved_test.xyz"]
    assert "Continuing" in cli("--load_model_path", "moved_start.pth", "--epochs", 2, *moved)
    assert "Continuing" in cli("--load_model_path", "start.pth", "--epochs", 3, *moved)
    other = ["--load_model_path", "results/last_model.pth", "--epochs", 4, *moved]
    assert "--load_model_path was" in cli(*other, status=2)


def test_config_toml_repeats_the_run(cli, reference, workspace):
    cli("--config", reference / "results" / "config.toml")
    jobs.assert_same_run("results", reference / "results", tolerance=0)


def test_overwrite_moves_the_old_run_aside_except_on_a_restart(
    cli, reference, workspace, monkeypatch
):
    shutil.copytree(reference / "results", "results")
    Path("results/notes.txt").write_text("mine")
    cli("--overwrite", "--train_data_path", "train.xyz", "--load_model_path", "nowhere", status=2)
    assert not Path("results.old-1").exists()

    arguments = ["--overwrite", "--load_model_path", "results/best_model.pth", "--epochs", 1]
    cli(*arguments)
    assert contents("results.old-1") == contents(reference / "results")
    assert len(jobs.history("results")) == 1 and Path("results/notes.txt").exists()
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "has already finished" in cli(*arguments)


def test_a_restart_does_overwrite_if_the_first_start_never_got_to_it(
    cli, reference, workspace, monkeypatch
):
    shutil.copytree(reference / "results", "results")
    arguments = [*jobs.EXACT, "--epochs", 1, "--overwrite"]
    with monkeypatch.context() as patch:
        patch.setattr("mpi_train.startup.open_run.review_data", mock.Mock(side_effect=StoppedEarly))
        cli(*arguments, status=75)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "without --overwrite" in cli(*arguments, *ONE_STEP, status=75)
    assert "Continuing after 0 epochs and 1 steps" in cli(*arguments)
    assert len(jobs.history("results.old-1")) == 3


def test_a_starting_model_that_was_replaced_is_noticed(cli, reference, workspace):
    shutil.copytree(reference / "results", "base")
    cli("--load_model_path", "base", "--epochs", 1)
    assert "Continuing" in cli("--load_model_path", "./base/", "--epochs", 2)
    shutil.copy("results/best_model.pth", "base")
    assert "is not the model" in cli("--load_model_path", "base", "--epochs", 3, status=2)


def test_a_mistyped_number_of_epochs_does_not_bind_the_run(cli, workspace):
    cli(*jobs.EXACT, "--epochs", 2)
    cli(*jobs.EXACT, "--epochs", 4000, *ONE_STEP, status=75)
    assert "--epochs is lowered from 4000 to 8" in cli(*jobs.EXACT, "--epochs", 8)
    rates = [row["lr"] for row in jobs.history("results")[2:]]
    assert len(rates) == 6 and rates == sorted(rates, reverse=True) and rates[-1] < rates[0] / 10


@pytest.mark.parametrize("scheduler", ["step", "plateau"])
def test_lowering_the_epochs_does_not_undo_an_early_stop(cli, workspace, scheduler):
    arguments = [*jobs.EXACT, "--scheduler", scheduler, "--early_stop_patience", 1, "--lr", 1e-30]
    cli(*arguments, "--epochs", 1000)
    before = jobs.history("results")
    assert "already finished" in cli(*arguments, "--epochs", 500)
    assert jobs.history("results") == before
    cli(*arguments, "--epochs", 600)
    assert len(jobs.history("results")) > len(before)


def test_a_run_that_overwrote_its_start_and_diverged_can_be_repeated(cli, reference, workspace):
    shutil.copytree(reference / "results", "results")
    arguments = ["--load_model_path", "results", "--optimizer", "adam", "--epochs", 1]
    for _ in range(2):
        assert "diverged" in cli(*arguments, "--overwrite", "--lr", 1e30, status=1)
    elsewhere = cli(*arguments, "--save_path", "other", status=2)
    assert "results.old-1/best_model.pth" in elsewhere
    assert "results.old-1/best_model.pth" in cli(*arguments, "--overwrite", "--lr", 1e-4)
    start = jobs.summary("results")["start"]["valid_mae_f"]
    assert start == pytest.approx(jobs.summary("results.old-1")["best"]["valid_mae_f"], rel=1e-3)


def test_the_users_own_files_and_earlier_test_errors_are_kept(cli, workspace):
    Path("config.toml").write_text("epochs = 1  # mine")
    arguments = [*jobs.EXACT, "--config", "config.toml", "--save_path", "."]
    cli(*arguments, "--test_data_path", "train.xyz")
    assert Path("old-1/config.toml").read_text().endswith("mine")
    cli(*arguments)
    assert jobs.summary(".")["test"]["mae_f"] > 0


def test_another_programs_models_are_not_overwritten(cli, workspace):
    Path("results").mkdir()
    Path("results/best_model.pth").write_text("MatterSim's")
    assert "no whole checkpoint" in cli(*THREE_EPOCHS, status=2)
    assert Path("results/best_model.pth").read_text() == "MatterSim's"


@pytest.mark.parametrize("damage", ["truncated", "bit flip", "missing"])
def test_the_previous_checkpoint_stands_in_for_a_damaged_one(cli, reference, workspace, damage):
    for _ in range(2):
        cli(*THREE_EPOCHS, *ONE_STEP, status=75)
    path = Path("results/checkpoint.pt")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content[: 1000 if damage == "truncated" else None])
    if damage == "missing":
        path.unlink()
    assert "Continuing after 0 epochs and 1 steps" in cli(*THREE_EPOCHS)
    jobs.assert_same_run("results", reference / "results", tolerance=0)


def test_a_newer_format_is_refused(cli, workspace):
    Path("results").mkdir()
    torch.save({"format": FORMAT + 1, "written_by": "9.0"}, "results/checkpoint.pt")
    assert "Upgrade mpi_train" in cli(*THREE_EPOCHS, status=2)


def test_a_full_disk_damages_nothing(cli, reference, workspace, monkeypatch):
    cli(*THREE_EPOCHS, *ONE_STEP, status=75)
    before, flush = contents("results"), os.fsync

    def full(descriptor):
        if os.fstat(descriptor).st_size > 20_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        flush(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        output = cli(*THREE_EPOCHS, status=1)
    assert (
        "Cannot write results/checkpoint.pt: No space left" in output and "Traceback" not in output
    )
    assert all(contents("results")[name] == before[name] for name in before if ".pt" in name)
    assert not list(Path("results").glob(".*.partial"))
    cli(*THREE_EPOCHS)
    jobs.assert_same_run("results", reference / "results", tolerance=0)


def test_repeated_nans_stop_the_run_and_spare_its_checkpoint(cli, workspace, monkeypatch):
    cli(*THREE_EPOCHS, *ONE_STEP, status=75)
    before, compute = contents("results"), LocalGradient.compute

    def broken(*arguments):
        return LocalResult(compute(*arguments).sums, float("nan"))

    monkeypatch.setattr(LocalGradient, "compute", broken)
    output = cli(*THREE_EPOCHS, "--checkpoint_every", 0, status=1)
    assert "It comes from train.xyz, line" in output and "has diverged" in output
    assert contents("results")["checkpoint.pt"] == before["checkpoint.pt"]
    assert jobs.summary("results")["status"] == "failed"
