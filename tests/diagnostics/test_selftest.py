"""The `selftest` command: its measurements in this process, and its care for failing children."""

import json
import os
import select
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mpi_train.cli.commands import selftest
from mpi_train.devices.child_process import Outcome
from mpi_train.diagnostics.selftest import measuring
from mpi_train.diagnostics.selftest.report import fault_of
from tests import jobs
from tests.devices.recording import recording_card

TINY = {"units": 4, "num_blocks": 1, "water_atoms": 24}
FAILING_CHILDREN = """
import os, signal, time
def reference(settings, file):
    yield from {"kind": "npu", "device": "a card"}.items()
def waiting_for_the_card():
    time.sleep(200)
def one_path(settings, file, path):
    yield from {"forces": 1e-6, "pid": os.getpid()}.items()
    if path == "plain":
        print("last words")
        os.kill(os.getpid(), signal.SIGKILL)
    if path == "fused":
        waiting_for_the_card()
    yield from {"cells": 0.1 if path == "stock" else 0.01, "launches": 5}.items()
    yield "can_capture", True
"""


def test_a_crash_or_a_hang_does_not_end_it_and_no_report_is_lost(cli, workspace, monkeypatch):
    Path("failing.py").write_text(FAILING_CHILDREN)
    monkeypatch.setattr(selftest, "MEASURING", "failing")
    Path("mpi_train_selftest.txt").write_text("earlier")
    paths = ["plain", "fused", "fused+graphs", "stock"]
    output = cli("selftest", "--max_time", "12s", "--paths", *paths, status=1)
    assert "did not pass: plain, fused." in output
    text = Path("mpi_train_selftest.txt").read_text()
    rows = {line.split()[0]: line for line in text.splitlines() if line.startswith("  ")}
    assert "crashed with status -9" in rows["plain"] and "last words" in text
    assert "1e-06" in rows["fused"] and "stopped after" in rows["fused"]
    assert "in waiting_for_the_card" in text
    assert "10.0 (10.0x)" in rows["fused+graphs"] and rows["fused+graphs"].endswith("ok")
    assert Path("mpi_train_selftest.old-1.txt").read_text() == "earlier"
    for line in text.splitlines():
        if '"pid"' in line:
            with pytest.raises(ProcessLookupError):
                os.kill(json.loads(line)["pid"], 0)


def test_a_child_ends_when_its_parent_is_killed(tmp_path):
    os.mkfifo(tmp_path / "held")
    (tmp_path / "hanging.py").write_text(
        "import time\ndef run():\n    with open('held', 'w'):\n        yield time.sleep(200)\n"
    )
    program = "from mpi_train.devices.child_process import *; run_child('hanging:run', [], 200)"
    parent = subprocess.Popen(
        [sys.executable, "-c", program], cwd=tmp_path, env=jobs.job_environment()
    )
    with parent, (tmp_path / "held").open() as held:  # which waits for the child
        parent.kill()
        assert select.select([held], [], [], 60)[0]


def test_it_runs_on_a_cpu(cli, workspace):
    output = cli("selftest", "--units", 4, "--num_blocks", 1, "--paths", "plain")
    row = next(line for line in output.splitlines() if line.startswith("  plain ")).split()
    assert row[-1] == "ok" and all(float(cell.replace(",", "")) > 0 for cell in row[5:8])
    assert (
        f"torch {torch.__version__.partition('+')[0]}" in Path("mpi_train_selftest.txt").read_text()
    )


def test_bad_settings_are_refused(cli, workspace):
    assert "--paths has the unknown name" in cli("selftest", "--paths", "fast", status=2)
    assert "No device was opened: Cannot use the hpu" in cli(
        "selftest", "--device", "hpu", status=2
    )


@pytest.fixture(scope="module")
def cpu_results(tmp_path_factory):
    file = str(tmp_path_factory.mktemp("selftest") / "reference.npz")
    list(measuring.reference(TINY, file))
    return file


@pytest.fixture
def verdict(cpu_results, monkeypatch):
    monkeypatch.setattr(measuring.Measurement, "times", lambda self: ())
    return lambda path: fault_of(path, Outcome(dict(measuring.one_path(TINY, cpu_results, path))))


def test_it_passes_a_sound_card_and_names_what_is_wrong_with_another(verdict, monkeypatch):
    with recording_card() as runtime:
        assert verdict("fused+graphs") == ""
    for sound_graphs in (0, len(runtime.graphs) - 1):  # the last is the calculator's
        with recording_card("operator", sound_graphs):
            assert verdict("fused+graphs") == "graphs were not captured"
    monkeypatch.setattr("mpi_train.optim.soap.EPSILON", 1e6)
    with recording_card():
        assert verdict("fused") == "differs from the CPU in learned"


def test_the_pass_that_is_traced_for_the_compiler_is_right(verdict, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda traced, dynamic: traced)  # which takes minutes
    assert verdict("torch.compile") == ""
