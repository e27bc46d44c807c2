"""The choices of scripts/demo.sh, in a copy whose programs only say how they were called."""

import shutil
import subprocess

import pytest

from tests import jobs

PROGRAMS = {
    "pip": '[ "$1" = show ] || exit "$OFFLINE"',
    "python": 'mkdir -p demo; [ "$3" != download ] || exit "$OFFLINE"',
    "mpirun": 'echo mpirun "$@"',
}


@pytest.mark.parametrize("is_offline", [False, True])
def test_the_demo_fine_tunes_or_says_what_it_did_instead(tmp_path, is_offline):
    shutil.copytree(jobs.REPOSITORY / "scripts", tmp_path / "scripts")
    programs = tmp_path / ".venv/bin"
    programs.mkdir(parents=True)
    (tmp_path / ".venv/.ready").touch()
    for name, body in PROGRAMS.items():
        (programs / name).write_text(f"#!/bin/sh\n{body}\n")
        (programs / name).chmod(0o755)
    environment = jobs.job_environment(OFFLINE=str(int(is_offline)))
    command = ["bash", tmp_path / "scripts/demo.sh", "--epochs", "1"]
    output = subprocess.check_output(command, env=environment, text=True)

    assert "mpirun -np 2" in output and "--epochs 1\n" in output
    assert ("--config fine_tune.toml" in output) != is_offline
    assert ("a small new model from scratch" in output) == is_offline
