"""Runs that plan themselves, with each rank standing for a host."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from mpi_train.run_folder.checkpoints import read_checkpoint
from tests import in_turn, jobs, sabotage

PLANNED = ["--from_scratch", "--units", 8, "--num_blocks", 1, "--dtype", "float64", "--epochs", 6]
FINE_TUNING = ["--load_model_path", jobs.REPOSITORY / "tests/stored/0.2.0/start.pth", "--lr", 1e-3]
SLOW = {"step_seconds": 1.0, "ranks_per_host": 1, "bytes_per_second": 3e4}
USELESS, FAST = SLOW | {"bytes_per_second": 1e-3}, SLOW | {"bytes_per_second": 1e15}
STOP = {"status": 75, "rank": 0, "action": "SIGUSR1"}


@pytest.fixture
def data(workspace):
    """Enough small steps for three hosts."""
    Path("train.xyz").write_text(4 * Path("train.xyz").read_text())
    return workspace


def plan_of(folder):
    recipe = jobs.summary(folder)["recipe"]
    return recipe["batch_size"], recipe["exchange_dtype"], recipe["sync_every"]


def test_a_slow_link_is_planned_for_and_nothing_else_changes_the_result(data):
    def job(ranks, name, *flags, **plan):
        return in_turn.job(
            ranks, [*PLANNED, "--optimizer", "adamw", "--save_path", name, *flags], **plan
        )

    _, slow, fast, off, checked = in_turn.run(
        data,
        job(1, "one"),
        job(2, "slow", **SLOW),
        job(2, "fast", **FAST),
        job(2, "off", "--no-slow_link", **SLOW),
        in_turn.job(2, ["check", *PLANNED, "--optimizer", "adamw"], **SLOW),
    )
    batch, dtype, sync_every = plan_of("slow")
    assert (batch, dtype) == (2 * plan_of("one")[0], "int8") and sync_every > 1
    (line,) = re.findall("Plan: 2 of 2 hosts.*", slow)
    assert "times as fast" in line and line in checked
    assert "Plan" not in off and "the result is that of one host" in fast
    for name in ("fast", "off"):
        jobs.assert_same_run(name, "one", tolerance=1e-6)
    rows = jobs.history("slow")
    assert rows[-1]["train_mae_f"] < rows[0]["train_mae_f"] / 2
    assert read_checkpoint(Path("slow")).state["hosts"] == []  # which would cross the link


def test_a_plan_is_kept_on_the_same_hosts_and_made_again_on_others(data):
    logs = in_turn.run(
        data,
        in_turn.job(2, PLANNED, step=1, **SLOW, **STOP),
        in_turn.job(2, PLANNED, step=20, **FAST, **STOP),
        in_turn.job(1, PLANNED, step=95, **STOP),
        in_turn.job(3, PLANNED, **SLOW),
    )
    assert ["Plan:" in log for log in logs] == [True, False, False, True]
    batches = [int(re.search(r"an epoch at batch (\d+)", log)[1]) for log in logs]
    assert batches == [2 * batches[2], 2 * batches[2], batches[2], 3 * batches[2]]
    for number in (1, 2, 3):
        saved = re.search(r"saved after (\d+) epochs and (\d+)", logs[number - 1]).groups()
        found = re.search(r"Continuing after (\d+) epochs and (\d+)", logs[number]).groups()
        repeated = int(saved[1]) * batches[number - 1] - int(found[1]) * batches[number]
        assert found[0] == saved[0] and 0 <= repeated < batches[number]
    assert [row["epoch"] for row in jobs.history("results")] == [1, 2, 3, 4, 5, 6]


def test_a_spare_host_waits_keeps_the_mirror_and_ends_with_the_others(cli, data):
    flags, plan = [*PLANNED, "--mirror_path", "mirror"], USELESS.copy()
    stop = sabotage.options(spoil_spare_host="SIGTERM", seconds_a_step={"0": 0.05}, **plan)
    output = jobs.run(data, flags, ranks=2, status=75, **stop)
    assert "would not shorten the training" in output and "Stopped by SIGTERM" in output
    assert re.search("On rank 1.*The mirror is not up to date", output)
    jobs.run(data, flags, ranks=2, **sabotage.options(**plan))
    assert jobs.summary("results")["ranks"] == 1
    (mirrored,) = Path("mirror").glob("*/checkpoint.pt")
    assert mirrored.read_bytes() == Path("results/checkpoint.pt").read_bytes()
    cli(*PLANNED, "--save_path", "one")
    jobs.assert_same_run("results", "one", tolerance=1e-6)


def test_a_slower_host_takes_fewer_whole_batches_and_every_frame_is_used_once(data):
    plan = SLOW | {"step_seconds": [1.0, 3.0], "record_batches": True}
    plan |= {"seconds_a_step": {"0": 0.02, "1": 0.1}}
    Path("train.xyz").write_text(4 * Path("train.xyz").read_text())
    flags = [*FINE_TUNING, "--no-keep_general", "--epochs", 1, "--sync_every", 4]
    jobs.run(data, flags, ranks=2, **sabotage.options(**plan))
    fast, slow = (json.loads(Path(f"batches.{rank}").read_text()) for rank in (0, 1))
    assert sorted(np.concatenate(fast + slow)) == list(range(224))
    assert len(fast[0]) > 1 and len(fast) > len(slow) > 0
    size = plan_of("results")[0] / 2
    sizes = [len(batch) for batch in fast + slow]
    assert abs(np.median(sizes) - size) <= 1 and max(sizes) <= 1.5 * size


@pytest.mark.parametrize(
    "flags", [PLANNED, [*FINE_TUNING, "--no-slow_link", "--epochs", 2]], ids=["plan", "trials"]
)
def test_an_error_on_one_rank_of_a_team_ends_the_job(data, flags):
    """Its team waits for it in a step."""
    failing = {"rank": 1, "fail_in": "mpi_train.optim.optimizer:Optimizer.apply"}
    plan = sabotage.options(ranks_per_host=2, **failing)
    assert "sabotage" in jobs.run(data, flags, ranks=3, status=1, **plan)


def test_a_population_keeps_its_batch_with_local_steps(cli, data):
    flags = [*PLANNED, "--epochs", 1, "--population_mode", "committee", "--population", 2]
    jobs.run(data, [*flags, "--sync_every", 4], ranks=2, **sabotage.options(**SLOW))
    cli(*PLANNED, "--epochs", 1, "--save_path", "one")
    assert plan_of("results")[0] == plan_of("one")[0]
    cli("--config", "one/config.toml", *flags, "--save_path", "from_the_file")
    assert "already finished" in cli("--save_path", "one", "--slow_link")
    assert "--slow_link was on" in cli("--save_path", "one", "--no-slow_link", status=2)


def test_an_error_on_one_rank_in_a_local_update_ends_the_job(data):
    """The other rank of its host waits for it there."""
    flags = [*PLANNED, "--no-slow_link", "--sync_every", 4]
    failing = {"rank": 1, "fail_in": "mpi_train.optim.optimizer:Optimizer.apply"}
    plan = sabotage.options(ranks_per_host=2, **failing)
    assert "sabotage" in jobs.run(data, flags, ranks=3, status=1, **plan)
