"""train(), as a notebook and a script under mpirun call it."""

import dataclasses
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from loguru import logger

from mpi_train import InputError, StoppedEarly, TrainConfig, train
from mpi_train.cli.settings import read_settings
from mpi_train.stop_signals import STOP_SIGNALS
from mpi_train.training.output import RunWriter
from tests import jobs

SCRIPT = """
import sys
from mpi_train import InputError, TrainConfig, train

try:
    train(TrainConfig(train_data_path="absent.xyz"))
except InputError:
    print("refused")
result = train(TrainConfig(**{settings!r}))
print("got", result.summary["status"], result.best_model.name)

from mpi4py import MPI
from mpi_train.training.output import RunWriter

if MPI.COMM_WORLD.rank == 1:
    RunWriter.record_epoch = lambda self: 1 / 0
train(TrainConfig(**{settings!r} | dict(save_path="fails")))
"""


@pytest.fixture
def config(workspace):
    """That of the reference run, with the data left to the default."""
    settings = read_settings("train", [*jobs.EXACT, "--epochs", "3"])
    return dataclasses.replace(settings, train_data_path=(), valid_data_path=())


def test_it_trains_as_the_command_does_and_puts_everything_back(
    config, reference, capsys, monkeypatch
):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("mpi_train.devices.select.allowed_cores", lambda: frozenset({0}))
    torch.set_num_threads(3)
    said, handlers = [], [signal.getsignal(number) for number in STOP_SIGNALS]
    sink = logger.add(said.append, format="{message}")
    with torch.no_grad():
        result = train(config)
    logger.info("mine")
    logger.remove(sink)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)

    assert said == ["mine\n"] and capsys.readouterr().out.count("Finished.") == 1
    assert [signal.getsignal(number) for number in STOP_SIGNALS] == handlers
    assert threads == 3
    assert result == (Path("results/best_model.pth").resolve(), jobs.summary("results"))
    jobs.assert_same_run("results", reference / "results")


def test_an_interrupt_saves_and_raises_and_a_thread_can_continue(config, reference, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(RunWriter, "record_epoch", lambda self: os.kill(os.getpid(), signal.SIGINT))
        with pytest.raises(StoppedEarly, match=r"SIGINT\. A checkpoint was saved after 1 epochs"):
            train(config)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with ThreadPoolExecutor() as thread:
        assert thread.submit(train, config).result().summary["status"] == "finished"
    jobs.assert_same_run("results", reference / "results")


def test_bad_settings_raise():
    with pytest.raises(InputError, match="batch_size must be at least 1"):
        TrainConfig(batch_size=0)
    with pytest.raises(InputError, match="needs a TrainConfig"):
        train({"epochs": 1})


def test_a_script_under_mpirun(config, reference, workspace):
    Path("script.py").write_text(SCRIPT.format(settings=vars(config)))
    output = jobs.run(workspace, [], ranks=2, module="script", status=1)
    assert output.count("refused") == output.count("got finished best_model.pth") == 2
    assert output.count("Finished.") == 1 and "On rank 1" in output and "ZeroDivision" in output
    jobs.assert_same_run("results", reference / "results")
