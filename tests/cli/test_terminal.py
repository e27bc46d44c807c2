import contextlib
import os
import pty
import subprocess

from tests import jobs, sabotage


def test_under_mpirun_the_bar_is_drawn_while_the_epoch_runs(workspace):
    """One step is held up, so that the epoch outlasts the bar's delay on any machine."""
    plan = sabotage.options(rank=0, step=1, action="busy")
    screen, terminal = pty.openpty()
    job = subprocess.Popen(
        jobs.command([*jobs.EXACT, "--epochs", 1], ranks=1, module=plan["module"]),
        env=jobs.job_environment(**plan["environment"]),
        stdin=subprocess.DEVNULL,
        stdout=terminal,
        stderr=terminal,
    )
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):  # which is how a terminal says that it has closed
        while piece := os.read(screen, 4096):
            shown += piece
    os.close(screen)
    assert job.wait() == 0
    assert shown.index(b"Epoch 1/1: ") < shown.index(b"train: Loss")
