"""Slips in a training's command line."""

import json
from pathlib import Path

import pytest

from mpi_train.model.m3gnet.basis import Basis
from mpi_train.run_folder.checkpoints import encode, read_checkpoint
from tests import jobs

ONE_EPOCH = [*jobs.TINY, "--epochs", 1]


def test_a_repeated_data_flag_trains_on_both_files(cli, workspace):
    data = ["--train_data_path", "train.xyz", "--train_data_path", "test.xyz"]
    assert "Training data: 19 frames" in cli(*ONE_EPOCH, *data)


@pytest.mark.parametrize("command", ["train", "check"])
@pytest.mark.parametrize(
    "name", ["outer_lr", "outer_momentum", "replay_ratio", "replay_loss_ratio"]
)
def test_an_option_without_effect_is_refused(cli, workspace, command, name):
    assert f"--{name} has no effect without" in cli(command, *ONE_EPOCH, f"--{name}", 0.5, status=2)


def test_a_run_that_stored_such_an_option_or_a_whole_number_continues(cli, workspace):
    """As release 0.1 stored TrainConfig(force_loss_ratio=1, outer_lr=0.5)."""
    cli(*ONE_EPOCH)
    checkpoint = read_checkpoint(Path("results"))
    checkpoint.identity.settings.update(force_loss_ratio=1, include_energy=1, outer_lr=0.5)
    Path("results/checkpoint.pt").write_bytes(encode(checkpoint))
    assert "Continuing" in cli("--epochs", 2, "--outer_lr", 0.5)
    assert json.loads(Path("results/summary.json").read_text())["epochs"] == 2


def test_a_nep_in_is_explained_and_its_prediction_refused(cli, workspace):
    Path("nep.in").write_text("type 2 Cu Au\r\nzbl 2\ngeneration 1000\nprediction 1 # now\n")
    for data in ([], ["--train_data_path", "train.xyz"]):
        output = cli(*ONE_EPOCH, *data, status=2)
        assert "nep.in has `prediction 1`" in output and "mpi_train predict" in output
    assert not Path("results").exists()
    output = cli(*ONE_EPOCH, "--accept", "nep_prediction")
    for text in (output, Path("results/train.log").read_text()):
        assert all(part in text for part in ("is not read", "zbl: none", "generation: --epochs"))
    Path("nep.in").write_text("#prediction 1\nprediction 0\n")
    assert "nep.in is not read" in cli(*ONE_EPOCH)


def test_a_frame_too_large_for_measuring_new_weights_is_named(cli, workspace, monkeypatch):
    def too_large(*arguments):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    monkeypatch.setattr(Basis, "forward", too_large)
    output = cli(*ONE_EPOCH, status=1)
    assert "train.xyz, line 1, frame 0: with 2 atoms" in output and "Traceback" not in output


def test_a_model_too_large_for_the_host_is_refused(cli, workspace, monkeypatch):
    monkeypatch.setattr("mpi_train.model.m3gnet.model.BYTES_PER_WEIGHT", 1e15)
    assert "--units 8 and --num_blocks 1 make about" in cli(*ONE_EPOCH, status=2)
