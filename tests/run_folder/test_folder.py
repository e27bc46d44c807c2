"""A run folder that is shared, moved, deleted or full, and a run that collapses."""

import errno
import fcntl
import os
import shutil
import threading
import time
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator

from mpi_train import Calculator
from mpi_train.run_folder import lock
from mpi_train.run_folder.folder import RunFolder
from tests import jobs

ONE_EPOCH, THREE_EPOCHS = ([*jobs.EXACT, "--epochs", count] for count in (1, 3))
COMMITTEE = ["--population_mode", "committee", "--population", 2]


@pytest.fixture(autouse=True)
def quick_lock(monkeypatch):
    monkeypatch.setattr(lock, "TOUCH_SECONDS", 0.05)
    monkeypatch.setattr(lock, "RACE_SECONDS", 0.05)


def after_first_epoch(monkeypatch, action):
    """Once, when the history gets its first line."""
    append, actions = RunFolder.append_history, [action]

    def appending(folder, row):
        append(folder, row)
        if actions:
            actions.pop()()

    monkeypatch.setattr(RunFolder, "append_history", appending)


def test_a_second_job_is_refused_where_flock_does_not_work(cli, workspace, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    first = RunFolder(Path("results"))
    first.claim()
    try:
        assert "Another job (process" in cli(*ONE_EPOCH, status=2)
    finally:
        first.release()
    cli(*ONE_EPOCH)


def test_a_job_on_another_host_keeps_the_folder_while_it_lives(cli, workspace, monkeypatch):
    """Its flock holds on its own host only."""
    path, has_died = Path("results/.lock"), threading.Event()
    path.parent.mkdir()
    path.write_text("process 1 on elsewhere")

    def live():
        while not has_died.wait(0.05):
            path.touch()

    holder = threading.Thread(target=live)
    holder.start()
    try:
        assert "Another job (process 1 on elsewhere)" in cli(*ONE_EPOCH, status=2)
    finally:
        has_died.set()
        holder.join()
    time.sleep(0.05)
    monkeypatch.setattr(lock, "SILENCE_OF_A_DEAD_JOB", 0.2)
    cli(*ONE_EPOCH)


def test_a_job_that_was_taken_for_dead_writes_nothing_more(cli, workspace, monkeypatch):
    after_first_epoch(monkeypatch, lambda: Path("results/.lock").write_text("process 1 on n2"))
    assert "(process 1 on n2) has taken over" in cli(*THREE_EPOCHS, status=1)
    assert jobs.summary("results")["status"] == "running" and len(jobs.history("results")) == 1


@pytest.mark.parametrize("kind", [[], COMMITTEE], ids=["single", "committee"])
def test_a_folder_that_is_renamed_in_the_middle_of_a_run(cli, workspace, monkeypatch, kind):
    def rename_and_reuse():
        Path("results").rename("renamed")
        if not kind:
            Path("results").mkdir()

    after_first_epoch(monkeypatch, rename_and_reuse)
    output = cli(*THREE_EPOCHS, *kind, status=1)
    assert f"was renamed to {workspace / 'renamed'}" in output and "Free some" not in output
    assert jobs.summary("renamed")["status"] == "failed" and not list(Path("results").glob("*.pt*"))
    cli(*THREE_EPOCHS, *kind, "--save_path", "renamed")
    assert len(jobs.history("renamed")) == 3


def test_a_folder_that_is_deleted_in_the_middle_of_a_run(cli, workspace, monkeypatch):
    after_first_epoch(monkeypatch, lambda: shutil.rmtree("results"))
    output = cli(*THREE_EPOCHS, status=1)
    assert "results was deleted" in output and "Free some" not in output
    assert "Traceback" not in output and not Path("results").exists()


def refuse_files(monkeypatch, is_refused):
    flush = os.fsync

    def full(descriptor):
        if is_refused(os.fstat(descriptor).st_size):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        flush(descriptor)

    monkeypatch.setattr(os, "fsync", full)


def test_a_disk_with_no_room_at_all_still_gets_the_true_status(cli, workspace, monkeypatch):
    after_first_epoch(monkeypatch, lambda: refuse_files(monkeypatch, lambda size: True))
    cli(*THREE_EPOCHS, status=1)
    summary = jobs.summary("results")
    assert summary["status"] == "failed" and "No space left" in summary["message"]


def test_the_last_message_names_no_report_that_is_not_there(cli, workspace, monkeypatch):
    refuse_files(monkeypatch, lambda size: size > 2e6)
    (last,) = [line for line in cli(*ONE_EPOCH).splitlines() if "Finished." in line]
    assert "The report is missing" in last and "report.html" not in last


def test_other_programs_files_stay_unless_they_would_be_replaced(cli, workspace):
    replaced = ["config.toml", "loss.out", "summary.json"]
    staying = ["members/list.txt", "split.json", "tensorboard/events", "energy_test.out"]
    for name in (*replaced, *staying):
        Path("nep", name).parent.mkdir(parents=True, exist_ok=True)
        Path("nep", name).write_text("mine")
    output = cli(*ONE_EPOCH, "--save_path", "nep", "--train_data_path", "train.xyz")
    (warning,) = [line for line in output.splitlines() if "nep.old-1" in line]
    assert "Warning" in warning and warning.endswith(", ".join(replaced))
    assert all(Path("nep.old-1", name).read_text() == "mine" for name in replaced)
    assert all(Path("nep", name).read_text() == "mine" for name in staying)


@pytest.mark.parametrize("data", [[], ["--train_data_path", "train.xyz"]], ids=["valid", "none"])
def test_a_collapse_fails_and_is_never_the_best_model(cli, workspace, data):
    output = cli(*jobs.EXACT, "--epochs", 6, "--lr", 0.1, "--scheduler", "step", *data, status=1)
    assert "predicts no forces" in output and "Traceback" not in output
    assert jobs.summary("results")["status"] == "failed"
    assert f"after epoch {len(jobs.history('results')) + 1}." in output
    frames = ase.io.read("test.xyz" if not data else "train.xyz", ":", parallel=False)
    best = Calculator("results", device="cpu")
    assert max(np.abs(best.get_forces(atoms)).max() for atoms in frames) > 1e-4


def test_crystals_without_forces_are_no_collapse(cli, workspace):
    frames = [bulk("Cu", a=length, cubic=True) for length in np.linspace(3.4, 3.8, 8)]
    noise = np.random.RandomState(0).normal(scale=1e-4, size=(4, 3))
    for atoms in frames:
        energy = (atoms.cell[0, 0] - 3.6) ** 2
        atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=noise)
    ase.io.write("crystals.xyz", frames, parallel=False)
    cli(*jobs.TINY, "--epochs", 1, "--train_data_path", "crystals.xyz")


def test_a_restart_continues_where_overwrite_found_only_a_log(cli, workspace, monkeypatch):
    Path("results").mkdir()
    Path("results/train.log").touch()
    arguments = [*jobs.EXACT, "--epochs", 1, "--overwrite"]
    cli(*arguments, "--max_time", "0.001s", status=75)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "Continuing after 0 epochs and 1 steps" in cli(*arguments)
