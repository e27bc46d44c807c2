"""A `distill` or `learn` that a release stopped half-way keeps what it has, and finishes."""

import json
from pathlib import Path

import ase.io
import pytest

from tests import jobs
from tests.startup.test_stored_runs import STORED, run  # noqa: F401 (a fixture)


def samples(command):
    folders = [path.parent for path in sorted(STORED.glob(f"*/{command}*/command.json"))]
    assert folders
    return pytest.mark.parametrize("stored", folders, ids=lambda p: f"{p.parent.name}/{p.name}")


@pytest.fixture
def repeat(cli, run, monkeypatch):  # noqa: F811
    """Repeats the command that began the sample, and returns its folder."""
    monkeypatch.setenv("PATH", jobs.job_environment()["PATH"])

    def repeat():
        cli(*json.loads((run / "command.json").read_text()), "--save_path", run)
        assert jobs.summary(run)["status"] == "finished"
        return run

    return repeat


def frames_of(path):
    frames = ase.io.read(path, ":", "extxyz", parallel=False)
    return [
        (atoms.positions.tolist(), atoms.get_potential_energy(), atoms.info.get("split"))
        for atoms in frames
    ]


def assert_a_repeat_changes_no_model(repeat, folder):
    before = (folder / "best_model.pth").read_bytes()
    assert (repeat() / "best_model.pth").read_bytes() == before


@samples("distill")
def test_a_distillation_keeps_its_frames_and_its_epochs(stored, repeat):
    folder = repeat()
    then = frames_of(next(stored.glob("*model_labelled.xyz*")))
    now = frames_of(folder / "model_labelled.xyz")
    assert now[: len(then)] == then and len(now) > 40
    if (stored / "checkpoint.pt").exists():
        assert jobs.history(folder)[:1] == jobs.history(stored)[:1]
        assert (folder / "split.json").read_text() == (stored / "split.json").read_text()
    assert len(jobs.history(folder)) == 2
    assert_a_repeat_changes_no_model(repeat, folder)


@samples("learn")
def test_a_loop_keeps_its_labels_and_its_epochs(stored, repeat):
    Path("label.py").write_text(Path("label.py").read_text() + "open('asked', 'w')\n")
    folder = repeat()
    then, now = frames_of(stored / "labelled.xyz"), frames_of(folder / "labelled.xyz")
    assert now[: len(then)] == then and len(now) == len(then) + 2
    assert [path.parts[-4] for path in folder.rglob("asked")] == ["2", "2"]
    member = "rounds/1/training/members/0"
    assert jobs.history(folder / member)[:1] == jobs.history(stored / member)[:1]
    assert_a_repeat_changes_no_model(repeat, folder)
