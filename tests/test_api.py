"""train(), as a notebook and a script under mpirun call it."""

import dataclasses
import json
import logging
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import loguru
import pytest
import torch

from mpi_train import InputError, StoppedEarly, TrainConfig, train
from mpi_train.cli.settings import read_settings
from mpi_train.console import logger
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

REPEATED = """
import ctypes, json, logging, os, signal, threading, warnings
import torch
from loguru import logger
from mattersim.utils.logger_utils import get_logger
from mpi4py import MPI

get_logger()  # which puts MatterSim's sink on stdout
logger.add(f"rank{{MPI.COMM_WORLD.rank}}.log", format="{{extra}} {{name}} {{message}}")
logger.configure(extra={{"own": 1}}, patcher=lambda record: record["extra"].update(patched=2))
logger.disable("mpi_train.training.epochs")
logging.basicConfig(level=logging.INFO)
sinks = repr(logger)

from mpi_train import InputError, TrainConfig, train
from mpi_train.training.output import RunWriter

class Mallinfo(ctypes.Structure):
    _fields_ = [(str(number), ctypes.c_int) for number in range(10)]

libc = ctypes.CDLL(None)
libc.mallinfo.restype = Mallinfo

def maps_large_blocks():
    before = getattr(libc.mallinfo(), "3")  # hblks
    block = bytearray(200 << 20)
    return getattr(libc.mallinfo(), "3") > before

def process():
    # Open MPI gives a new communicator the lowest free handle.
    probes = [MPI.COMM_WORLD.Dup() for _ in range(30)]
    handles = [probe.py2f() for probe in probes]
    for probe in probes:
        probe.Free()
    return {{
        "communicators": handles,
        "threads": sorted(own.name for own in threading.enumerate()),
        "environment": dict(os.environ),
        "signals": [repr(signal.getsignal(number)) for number in (2, 10, 15)],
        "torch": [torch.get_num_threads(), torch.is_grad_enabled(), str(torch.get_default_dtype())],
        "warnings": repr(warnings.filters),
        "has_its_sinks": repr(logger) == sinks,
        "logging": repr([logging.root, logging.root.handlers, logging.root.manager.disable]),
        "maps_large_blocks": maps_large_blocks(),
    }}

during, write_summary = [], RunWriter.write_summary
def probing(*arguments, **details):
    during.append(during[-1] if during else maps_large_blocks())
    write_summary(*arguments, **details)
RunWriter.write_summary = probing

kinds = [dict(), dict(population=2, population_mode="pbt"), dict(optimizer="snes", population=4)]
import mpi_train.cli.commands.train, mpi_train.training.report_refresh as report
report.write_report = lambda *_: None  # the drawing would take most of the time
before = process()
for call in range(19):
    train(TrainConfig(**{settings!r} | kinds[call % 3] | dict(epochs=1, save_path=str(call))))
try:
    train(TrainConfig(**{settings!r} | dict(cutoff=0.1, threebody_cutoff=0.1)))
except InputError:
    after = process()
logger.success("The caller goes on")
if MPI.COMM_WORLD.rank == 0:
    open("process.json", "w").write(json.dumps([before, after, during[0]]))
"""


@pytest.fixture
def config(workspace):
    """That of the reference run, with the data left to the default."""
    settings = read_settings("train", [*jobs.EXACT, "--epochs", "3"])
    return dataclasses.replace(settings, train_data_path=(), valid_data_path=())


def test_it_trains_as_the_command_does_and_puts_everything_back(
    config, reference, capsys, caplog, loguru_records, monkeypatch
):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("mpi_train.devices.select.allowed_cores", lambda: frozenset({0}))
    torch.set_num_threads(3)
    handlers = [signal.getsignal(number) for number in STOP_SIGNALS]
    caplog.set_level(logging.DEBUG)
    with torch.no_grad():
        result = train(config)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)

    assert "Finished" not in caplog.text + "".join(capsys.readouterr())
    assert sum("Finished." in record["message"] for record in loguru_records) == 1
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


def test_the_runs_log_is_whole_and_its_own_whatever_a_caller_does_with_loguru(
    config, loguru_records, monkeypatch
):
    def meddle():
        loguru.logger.warning("The caller's own")
        loguru.logger.remove()
        loguru.logger.disable("")

    def record_epoch(writer, usual=RunWriter.record_epoch):
        with ThreadPoolExecutor() as thread:
            thread.submit(meddle).result()
        logger.warning("Odd {text}")
        usual(writer)

    monkeypatch.setattr(RunWriter, "record_epoch", record_epoch)
    loguru.logger.disable("mpi_train")
    warnings = train(dataclasses.replace(config, epochs=1)).summary["warnings"]
    log = Path("results/train.log").read_text()
    assert "train: Loss" in log and "Warning: Odd {text}" in log and "Finished." in log
    assert "Odd {text}" in warnings and "Odd {text}" in Path("results/report.html").read_text()
    assert "The caller's own" not in log + "".join(warnings)
    assert [record["message"] for record in loguru_records] == ["The caller's own"]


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


def test_twenty_calls_leave_no_communicator_thread_or_setting(stock, config, workspace):
    settings = {name: value for name, value in vars(config).items() if name != "_fallbacks"}
    Path("repeated.py").write_text(REPEATED.format(settings=settings))
    output = jobs.run(workspace, [], ranks=2, module="repeated")
    before, after, maps_large_blocks_in_a_run = json.loads(Path("process.json").read_text())
    assert after == before and after["has_its_sinks"]
    first, second = (Path(f"rank{rank}.log").read_text() for rank in (0, 1))
    assert output.count("Finished.") == first.count("Finished.") == 19
    assert "train: Loss" not in first and "train: Loss" in Path("18/train.log").read_text()
    assert second == "{'own': 1, 'patched': 2} __main__ The caller goes on\n"
    assert first.endswith(second)
    assert before["maps_large_blocks"] and not maps_large_blocks_in_a_run
