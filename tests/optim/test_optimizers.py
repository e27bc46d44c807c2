"""Each optimizer and schedule in whole runs."""

import pytest

from mpi_train.model.m3gnet.model import M3GNet
from mpi_train.step.state import TrainingState
from tests import jobs, sabotage


@pytest.mark.parametrize(
    ("rule", "scheduler"), [("adamw", "cosine"), ("muon", "plateau"), ("soap", "linear")]
)
def test_a_run_stopped_after_every_step_equals_the_unbroken_one(cli, workspace, rule, scheduler):
    arguments = [*jobs.TINY, "--optimizer", rule, "--scheduler", scheduler]
    arguments += ["--step_size", 1] * (scheduler == "plateau")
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


def test_outer_steps_act_and_resume_from_within_their_interval(cli, workspace):
    arguments = [*jobs.TINY, "--optimizer", "soap", "--epochs", 5]  # of 4 steps
    cli(*arguments, "--save_path", "whole")
    cli(*arguments, "--no-outer_steps", "--save_path", "without")
    losses = [[row["train_loss"] for row in jobs.history(run)] for run in ("whole", "without")]
    assert losses[0][:2] == losses[1][:2] and losses[0][2] != losses[1][2]
    stop = sabotage.options(rank=0, step=10, action="SIGUSR1")
    jobs.run(workspace, arguments, status=75, **stop)
    assert "Continuing after 2 epochs" in cli(*arguments)
    jobs.assert_same_run("results", "whole", tolerance=0)


def test_a_loss_that_leaps_but_stays_finite_is_pointed_out(cli, workspace, monkeypatch):
    assert "loss rose" not in cli(*jobs.TINY, "--epochs", 3)
    monkeypatch.setattr(TrainingState, "learning_rate", lambda self, step: 3.0 * (step == 4))
    assert "times in epoch 2. The best model" in cli(*jobs.TINY, "--epochs", 2, "--overwrite")
    assert jobs.summary("results")["best"]["epoch"] == 1


@pytest.mark.parametrize("scored_on", [[], ["--valid_fraction", 0.25]])
def test_a_model_whose_gate_has_shut_is_pointed_out(cli, workspace, monkeypatch, scored_on):
    arguments = [*jobs.TINY, "--config", "bare.toml", "--epochs", 1, "--overwrite", *scored_on]
    (workspace / "bare.toml").write_text('train_data_path = "train.xyz"')
    monkeypatch.setattr("mpi_train.training.instability.STRUCTURES_AT_ONCE", 3)
    assert "predicts no forces" not in cli(*arguments)

    with_new_weights = M3GNet.with_new_weights

    def shut(*given):
        model = with_new_weights(*given)
        model.readout.last_bias.data[1] = -1e3
        return model

    monkeypatch.setattr(M3GNet, "with_new_weights", shut)
    assert "predicts no forces after epoch 1" in cli(*arguments, status=1)


def test_a_plateau_halves_the_rate(cli, workspace, monkeypatch):
    monkeypatch.setattr("mpi_train.optim.schedule.PLATEAU_WARM_UP", 1)
    cli(
        *jobs.TINY,
        "--scheduler",
        "plateau",
        "--step_size",
        1,
        "--lr",
        0.04,
        "--epochs",
        6,
        "--no-use_amp",
    )
    rows = jobs.history("results")
    best, expected = float("inf"), 0.04
    for row in rows:
        assert row["lr"] == pytest.approx(expected)
        expected /= 1 + (row["valid_loss"] >= best)
        best = min(best, row["valid_loss"])
    assert rows[-1]["lr"] < 0.04
