"""Signals, closed streams and poor locales, which need a process of their own."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests import jobs

SIGNALLED = """
import os, signal, sys
import {module}
from mpi_train.cli.main import run_program

signal.signal(signal.SIGINT, signal.default_int_handler)
{module}.{function} = lambda *_, **__: os.kill(os.getpid(), {number})
sys.exit(run_program())
"""
PREDICTING, WRITING = "mpi_train.inference.prediction.annotate", "shutil.copyfileobj"


def python(*arguments, environment=None, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    environment = jobs.job_environment(**environment or {})
    return subprocess.run([sys.executable, *map(str, arguments)], env=environment, **options)


def signalled_in(place, number, *arguments):
    module, _, function = place.rpartition(".")
    script = SIGNALLED.format(module=module, function=function, number=int(number))
    return python("-c", script, *arguments, text=True)


@pytest.mark.parametrize(
    ("place", "number"), [(WRITING, signal.SIGTERM), (PREDICTING, signal.SIGKILL)]
)
def test_a_signal_to_predict_leaves_no_file(workspace, reference, place, number):
    before = set(workspace.iterdir())
    files = ["--load_model_path", reference / "results", "--data_path", "test.xyz"]
    done = signalled_in(place, number, "predict", *files)
    assert set(workspace.iterdir()) == before
    if number == signal.SIGKILL:
        assert done.returncode == -number
    else:
        assert done.returncode == 1 and done.stderr.endswith("Error: Interrupted.\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_a_signal_to_a_command_without_ranks_is_one_line(workspace, number):
    done = signalled_in("os.fsync", number, "templates", "out")
    assert (done.returncode, done.stderr) == (1, "Error: Interrupted.\n")
    assert not [path for path in Path("out").rglob("*") if path.is_file()]


def test_a_closed_or_broken_output_stops_no_work(workspace):
    command = ["-m", "mpi_train", "templates"]
    closed = python(*command, "closed", preexec_fn=lambda: os.close(1))
    reader, writer = os.pipe()
    os.close(reader)
    broken = python(*command, "broken", stdout=writer)
    os.close(writer)
    for done, folder in ((closed, "closed"), (broken, "broken")):
        assert (done.returncode, done.stderr) == (0, b"")
        assert Path(folder, "launch/tcp.sh").exists()


ROUND_TRIP = """
import sys
from pathlib import Path
from mpi_train.config.toml_file import to_toml, values_from_toml
from mpi_train.config.train import TrainConfig

Path("config.toml").write_bytes(to_toml(TrainConfig(train_data_path=sys.argv[1:])).encode())
for name in values_from_toml(TrainConfig, Path("config.toml"))["train_data_path"]:
    print(Path(name).read_text())
"""


def test_chinese_paths_survive_in_config_toml_under_an_ascii_locale(workspace):
    names = {encoding: os.fsdecode("数据.xyz".encode(encoding)) for encoding in ("utf-8", "gbk")}
    for encoding, name in names.items():
        Path(name).write_text(encoding)
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = python("-c", ROUND_TRIP, *names.values(), environment=ascii_only)
    assert done.stdout.split() == [b"utf-8", b"gbk"], done.stderr
    assert "数据.xyz" in Path("config.toml").read_text("utf-8")
    assert python("-m", "mpi_train", "--help", environment=ascii_only).returncode == 0
