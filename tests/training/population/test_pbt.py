import itertools
import math
from pathlib import Path

import pytest
import torch

from mpi_train.training.population.pbt import choose_replacements
from tests import jobs
from tests.training.population import runs


def pairs(scores, is_due=True, spared=()):
    return [(own.child, own.parent) for own in choose_replacements(scores, is_due, spared, [0])]


def test_the_worst_takes_from_the_best_unless_it_holds_the_best_model():
    assert pairs([2, 4, 1, 3]) == [(1, 2)]
    assert pairs([2, 4, 1, 3], spared=[1]) == [(3, 2)]
    assert pairs([2, 4, 1, 3], is_due=False) == []


def test_the_diverged_go_at_once():
    assert pairs([math.inf, 2, math.inf, 1], is_due=False) == [(0, 3), (2, 3)]


def test_the_lineage_and_the_schedule_describe_the_histories(unbroken):
    folder = unbroken / "pbt"
    lineage = runs.lines(folder / "lineage.jsonl")
    by_epoch = [lineage[start : start + 4] for start in range(0, 12, 4)]
    assert [[row["epoch"] for row in rows] for rows in by_epoch] == [[1] * 4, [2] * 4, [3] * 4]
    for rows, later in itertools.pairwise(by_epoch):
        (child,) = [row for row in rows if row["parent"] is not None]
        parent, changed = rows[child["parent"]], later[child["member"]]
        assert parent["score"] == min(row["score"] for row in rows) < child["score"]
        assert changed["lr"] / parent["lr"] in (0.5, 2)
        assert changed["force_loss_ratio"] != parent["force_loss_ratio"]

    scores = [row["score"] for row in runs.lines(folder / "schedule.jsonl")]
    assert scores == [row["valid_loss"] for row in jobs.history(folder)]
    best = jobs.summary(folder)["population"]["best_member"]
    jobs.assert_same_run(folder, folder / "members" / str(best), tolerance=0)
    assert jobs.summary(folder)["best"]["valid_loss"] == min(row["score"] for row in lineage)


def test_a_child_has_its_parents_weights_and_optimizer_and_is_scored_alike(
    cli, workspace, monkeypatch
):
    """With the same frames in one batch and the same settings, it can only stay a twin."""
    monkeypatch.setattr("mpi_train.training.population.pbt.LR_STEP", 1.0)
    arguments = [*runs.PBT, "--population", 2, "--batch_size", 99, "--epochs", 2]
    arguments += ["--optimizer", "adam"]
    cli(*arguments, "--save_path", "perturbed")
    monkeypatch.setattr("mpi_train.training.population.pbt.LOSS_STEP", 1.0)
    cli(*arguments)
    jobs.assert_same_run("results/members/0", "results/members/1")
    with pytest.raises(AssertionError):
        torch.testing.assert_close(*(jobs.weights(f"perturbed/members/{k}") for k in (0, 1)))

    # Weights that cannot move must get one score, whatever loss they are trained on.
    monkeypatch.setattr("mpi_train.training.population.pbt.LOSS_STEP", 9.0)
    cli(*arguments, "--lr", 1e-30, "--save_path", "still")
    *_, one, other = runs.lines("still/lineage.jsonl")
    assert one["force_loss_ratio"] != other["force_loss_ratio"] and one["score"] == other["score"]


def test_a_member_that_diverges_is_replaced(cli, workspace):
    arguments = [*jobs.TINY, "--population_mode", "pbt", "--population", 2, "--epochs", 3]
    arguments += ["--optimizer", "adam", "--pbt_interval", 9]
    output = cli(*arguments, "--lr", 1e12, "--pbt_lr_range", 1e15)
    assert "Member 1 has diverged and goes on from member 0" in output
    diverged = runs.lines("results/lineage.jsonl")[1]
    assert (diverged["epoch"], diverged["score"], diverged["parent"]) == (1, None, 0)
    assert len(jobs.history("results/members/1")) == 3
    assert "Every member has diverged" in cli(*arguments, "--lr", 1e30, "--overwrite", status=1)
    assert Path("results.old-1/members/1/best_model.pth").exists()


def test_the_best_model_outlives_the_member_that_made_it(cli, workspace, monkeypatch):
    """Member 0's rate is too low to catch up."""
    arguments = [*runs.PBT, "--population", 2, "--pbt_interval", 9, "--scheduler", "step"]
    arguments += ["--lr", 2e-5, "--pbt_lr_range", 100]
    cli(*arguments, "--epochs", 2, "--save_path", "before")
    assert jobs.summary("before")["population"]["best_member"] == 1
    runs.make_diverge(monkeypatch, member=1, after_epochs=2)
    assert "Member 1 has diverged" in cli(*arguments, "--epochs", 4)
    assert jobs.summary("results")["best"]["epoch"] == 2
    torch.testing.assert_close(
        *(jobs.weights(own, "best_model.pth") for own in ("results", "before"))
    )


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--population 4", "--population needs a purpose"),
        ("--population 1 --population_mode pbt", "at least 2"),
        ("--optimizer snes --population_mode committee", "exclude each other"),
        ("--optimizer snes --sync_every 4", "exclude each other"),
        ("--optimizer snes --weight_decay 0.1", "exclude each other"),
        ("--pbt_interval 2", "no effect without --population_mode pbt"),
        ("--population_mode pbt --train_data_path train.xyz --epochs 2", "--valid_fraction"),
    ],
)
def test_settings_that_cannot_work_are_refused(cli, workspace, flags, advice):
    assert advice in cli(*jobs.TINY, *flags.split(), status=2)
    assert not Path("results").exists()
