"""Each optimizer and schedule in whole runs."""

import pytest

from tests import jobs, sabotage


@pytest.mark.parametrize(
    ("rule", "scheduler"), [("adamw", "cosine"), ("muon", "plateau"), ("soap", "linear")]
)
def test_a_run_stopped_after_every_step_equals_the_unbroken_one(cli, workspace, rule, scheduler):
    arguments = [*jobs.TINY, "--optimizer", rule, "--scheduler", scheduler, "--step_size", 1]
    arguments += ["--epochs", 2, "--use_amp", "--amp_dtype", "fp16"]
    cli(*arguments, "--save_path", "whole")
    for _ in range(6):
        cli(*arguments, "--max_time", "0.001s", status=75)
    assert "Continuing after 1 epochs" in cli(*arguments)
    jobs.assert_same_run("results", "whole", tolerance=0)


@pytest.mark.parametrize(("rule", "sync_every"), [("soap", 1), ("soap", 3), ("muon", 3)])
def test_hosts_stay_identical_and_resume_over_a_slow_link(workspace, rule, sync_every):
    arguments = [*jobs.TINY, "--optimizer", rule, "--epochs", 3, "--lr", 0.01, "--balance", "edges"]
    arguments += ["--exchange_dtype", "bf16", "--sync_every", sync_every]
    hosts = sabotage.options(ranks_per_host=1, record_weights=True)
    output = jobs.run(workspace, [*arguments, "--save_path", "whole"], ranks=2, **hosts)
    assert "round the update differently" not in output
    assert (workspace / "weights.0").read_bytes() == (workspace / "weights.1").read_bytes()
    rows = jobs.history("whole")
    assert rows[-1]["train_loss"] < 0.9 * rows[0]["train_loss"]
    if (rule, sync_every) == ("soap", 3):  # where each host has axes of its own
        stop = sabotage.options(rank=1, step=5, action="SIGUSR1", ranks_per_host=1)
        jobs.run(workspace, arguments, ranks=2, status=75, **stop)
        jobs.run(workspace, arguments, ranks=2, **hosts)
        jobs.assert_same_run("results", "whole", tolerance=0)


def test_a_plateau_halves_the_rate(cli, workspace, monkeypatch):
    monkeypatch.setattr("mpi_train.training.schedule.PLATEAU_WARM_UP", 1)
    cli(*jobs.TINY, "--scheduler", "plateau", "--step_size", 1, "--lr", 0.3, "--epochs", 6)
    rows = jobs.history("results")
    best, expected = float("inf"), 0.3
    for row in rows:
        assert row["lr"] == pytest.approx(expected)
        expected /= 1 + (row["valid_loss"] >= best)
        best = min(best, row["valid_loss"])
    assert rows[-1]["lr"] < 0.3
