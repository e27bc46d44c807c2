"""The real Weights & Biases, offline, and the real TensorBoard."""

import importlib.util
import sys
from pathlib import Path
from unittest import mock

import pytest

from mpi_train import TrainConfig
from mpi_train.run_folder import tracker
from tests import jobs
from tests.conftest import require

KEY = "5ec2e7" * 6 + "abcd"


@pytest.fixture(autouse=True)
def installed():
    for name in tracker.SERVICES:
        require(importlib.util.find_spec(name), f"{name} is not installed")


def test_tensorboard_has_each_epoch_once_after_a_continued_run(cli, workspace):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for epochs in (2, 3):
        cli(*jobs.EXACT, "--epochs", epochs, "--tensorboard")
    logged = EventAccumulator("results/tensorboard").Reload()
    assert {"val/mae_tot", "train/mae_tot", "val/lr", "train/lr"} < set(logged.Tags()["scalars"])
    events = logged.Scalars("val/mae_f")
    expected = [row["valid_mae_f"] for row in jobs.history("results")]
    assert [event.step for event in events] == [0, 1, 2]
    assert [event.value for event in events] == pytest.approx(expected)


def test_the_key_reaches_no_file(workspace, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    environment = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(home)}
    flags = ["--epochs", 1, "--save_path", ".", "--wandb", "--wandb_api_key", KEY]
    output = jobs.run(workspace, [*jobs.EXACT, *flags], environment=environment)
    assert b"val/mae_f" in next(workspace.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    files = [path for folder in (workspace, home) for path in folder.rglob("*") if path.is_file()]
    assert [path for path in files if KEY.encode() in path.read_bytes()] == []
    assert KEY not in output + repr(TrainConfig(wandb_api_key=KEY))


def test_a_callers_own_wandb_run_goes_on(workspace):
    Path("caller.py").write_text(
        "import wandb\n"
        "from mpi_train import TrainConfig, train\n"
        "own = wandb.init()\n"
        "train(TrainConfig(train_data_path='train.xyz', from_scratch=True, units=8, epochs=1, "
        "enable_op_fusion=False, wandb=True))\n"
        "own.log({'after': 1})\n"
    )
    environment = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    jobs.run(workspace, [], module="caller", environment=environment | {"HOME": str(workspace)})
    assert len(list(workspace.glob("wandb/offline-run-*"))) == 2


@pytest.mark.parametrize("fails_in", ["init", "log"])
def test_one_that_fails_leaves_the_run_and_the_other_alone(cli, workspace, monkeypatch, fails_in):
    wandb = mock.MagicMock(__spec__=importlib.util.find_spec("wandb"))
    failing = wandb.init if fails_in == "init" else wandb.init.return_value.log
    failing.side_effect = ConnectionError(f"bad key {KEY}")
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setenv("WANDB_API_KEY", KEY if fails_in == "init" else "")
    flags = [] if fails_in == "init" else ["--wandb_api_key", KEY]
    output = cli(*jobs.EXACT, "--epochs", 2, "--wandb", "--tensorboard", *flags)
    assert "without --wandb, which failed: bad key ***" in output and failing.call_count == 1
    assert KEY not in Path("results/train.log").read_text()
    assert b"val/mae_f" in next(Path("results/tensorboard").iterdir()).read_bytes()
