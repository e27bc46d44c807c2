"""The `selftest` command: its measurements in this process, and its care for failing children."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch

from mpi_train.diagnostics.selftest import child, measuring, processes
from mpi_train.diagnostics.selftest.processes import REFERENCE, SETTINGS, Outcome, findings_file
from mpi_train.diagnostics.selftest.report import fault_of
from tests.devices.recording import recording_card

FAILING_CHILD = """
import faulthandler, json, os, signal, subprocess, sys, time
faulthandler.register(signal.SIGUSR1)
folder, name = sys.argv[1:]
def note(**findings):
    with open(f"{folder}/{name}.jsonl", "a") as stream:
        stream.write(json.dumps(findings) + "\\n")
def waiting_for_the_card():
    time.sleep(200)
note(kind="npu", device="a card", forces=1e-6, pid=os.getpid())
if name == "plain":
    print("last words")
    os.kill(os.getpid(), signal.SIGKILL)
if name == "fused":
    waiting_for_the_card()
note(cells=0.1 if name == "stock" else 0.01, launches=5, has_ended=True)
"""


def test_a_crash_or_a_hang_does_not_end_it_and_no_report_is_lost(cli, workspace, monkeypatch):
    monkeypatch.setattr(processes, "COMMAND", (sys.executable, "-S", "-c", FAILING_CHILD))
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


def test_it_runs_on_a_cpu(cli, workspace):
    output = cli("selftest", "--units", 4, "--num_blocks", 1, "--paths", "plain")
    row = next(line for line in output.splitlines() if line.startswith("  plain ")).split()
    assert row[-1] == "ok" and all(float(cell.replace(",", "")) > 0 for cell in row[5:8])
    assert (
        f"torch {torch.__version__.partition('+')[0]}" in Path("mpi_train_selftest.txt").read_text()
    )


def test_bad_settings_are_refused(cli, workspace):
    assert "--paths has the unknown name" in cli("selftest", "--paths", "fast", status=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With the CPU's results."""
    folder = tmp_path_factory.mktemp("selftest")
    (folder / SETTINGS).write_text(json.dumps({"units": 4, "num_blocks": 1, "water_atoms": 24}))
    child.measure(folder, REFERENCE)
    return folder


@pytest.fixture
def verdict(folder, monkeypatch):
    monkeypatch.setattr(measuring.Measurement, "times", lambda self: ())

    def of(name):
        findings_file(folder, name).write_text("")
        child.measure(folder, name)
        lines = findings_file(folder, name).read_text().splitlines()
        findings = {key: value for line in lines for key, value in json.loads(line).items()}
        return fault_of(name, Outcome(findings, "", 0.0, ""))

    return of


def test_it_passes_a_sound_card_and_names_what_is_wrong_with_another(verdict, monkeypatch):
    with recording_card():
        assert verdict("fused+graphs") == ""
    with recording_card("operator"):
        assert verdict("fused+graphs") == "graphs were not captured"
    monkeypatch.setattr("mpi_train.optim.soap.EPSILON", 1e6)
    with recording_card():
        assert verdict("fused") == "differs from the CPU in learned"


def test_the_pass_that_is_traced_for_the_compiler_is_right(verdict, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda traced, dynamic: traced)  # which takes minutes
    assert verdict("torch.compile") == ""
