"""Whatever goes wrong, all ranks end, with one message."""

import importlib.util
import re
import sys

import pytest

from tests import jobs, sabotage

UNLABELLED = '2\nLattice="9 0 0 0 9 0 0 0 9"\nH 0 0 0\nH 0 0 0.8\n'
OVERLAPPING = (
    "2\nenergy=1 Properties=species:S:1:pos:R:3:forces:R:3\nO 0 0 0 0 0 0\nO 0 0 0 0 0 0\n"
)
BAD_INPUT = {
    "missing file": (["--train_data_path", "absent.xyz"], "absent.xyz"),
    "unreadable checkpoint": (["--load_model_path", "train.xyz"], "Cannot read train.xyz"),
    "unknown flag": (["--epocs", 3], "nearest known one is --epochs"),
    "absent device": (["--device", "hpu"], "Cannot use the hpu"),
    "no labels": (
        [*jobs.TINY, "--train_data_path", "bare.xyz"],
        "bare.xyz, line 1, frame 0: no la",
    ),
    "found by rank 1": ([*jobs.TINY, "--train_data_path", "train.xyz", "o2.xyz"], "o2.xyz, line 1"),
    "device buffers": ([*jobs.TINY, "--device", "cpu", "--mpi_buffers", "device"], "cannot work"),
}


@pytest.mark.parametrize("case", BAD_INPUT)
def test_bad_input_gives_status_2_on_every_rank(workspace, case):
    if case == "absent device" and importlib.util.find_spec("habana_frameworks"):
        pytest.skip("this machine may have that device")
    (workspace / "bare.xyz").write_text(UNLABELLED)
    (workspace / "o2.xyz").write_text(OVERLAPPING)
    arguments, expected = BAD_INPUT[case]
    output = jobs.run(workspace, arguments, ranks=2, status=2)
    assert output.count("Error:") == 1 and expected in output
    assert "Traceback" not in output
    assert not (workspace / "results").exists()


def test_a_bug_on_one_rank_is_reported_once_and_recorded(workspace):
    plan = sabotage.options(rank=1, step=2, action="raise", ranks_per_host=1)
    output = jobs.run(workspace, [*jobs.EXACT, "--num_blocks", 2], ranks=2, status=1, **plan)
    assert output.count("ZeroDivisionError: sabotage") == 1
    assert re.search(r"Error: On rank 1 \(.*\): An unexpected error", output)
    assert jobs.summary("results")["status"] == "failed"
    assert "ZeroDivisionError" in (workspace / "results" / "train.log").read_text()


@pytest.mark.parametrize("variable", ["PMI_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_a_launcher_of_another_mpi_is_refused(cli, workspace, monkeypatch, variable):
    cli("--epocs", status=2)  # MPI itself must start without the variable
    monkeypatch.setenv(variable, "4")
    assert f"started 4 ranks ({variable}), but MPI reports 1" in cli(*jobs.TINY, status=2)


@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "1"},
        {"RANK": "2", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "1"},
        {"SLURM_STEP_NUM_TASKS": "1", "TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "4"},
        {"PMIX_RANK": "3"},
    ],
)
def test_each_host_of_a_launcher_without_mpi_is_refused(cli, workspace, monkeypatch, variables):
    cli("--epocs", status=2)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    output = cli(*jobs.TINY, status=2)
    assert "4 ranks" in output and "each would work alone" in output
    assert not (workspace / "results").exists()


def test_a_batch_script_without_srun_is_a_one_rank_job(cli, workspace, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    cli(*jobs.TINY, "--epochs", 1)
    assert jobs.summary("results")["ranks"] == 1


def test_different_versions_are_refused(workspace):
    output = jobs.run(
        workspace, jobs.TINY, ranks=2, status=2, **sabotage.options(rank=1, version="9")
    )
    assert output.count("different versions of mpi_train") == 1


def test_different_commands_are_refused(workspace):
    second = [":", "-np", 1, sys.executable, "-m", "mpi_train", "check"]
    output = jobs.run(workspace, [*jobs.TINY, *second], ranks=1, status=2)
    assert re.search(
        r"different commands: train on \S+ \(rank 0\); check on \S+ \(rank 1\)", output
    )


def test_a_rank_of_the_first_release_is_told_too(workspace):
    """Its first collective, as that release has it."""
    first_release = (
        "from mpi4py import MPI; found = MPI.COMM_WORLD.allgather(('0.1.0', 'old-host')); "
        "print('old rank refuses:', len({version for version, _ in found}) > 1, flush=True)"
    )
    second = [":", "-np", 1, sys.executable, "-c", first_release]
    output = jobs.run(workspace, [*jobs.TINY, *second], ranks=1, status=2)
    assert "0.1.0 on old-host (rank 1)" in output and "old rank refuses: True" in output


def test_a_relative_cache_works_for_ranks_in_different_folders(workspace):
    (workspace / "elsewhere").mkdir()
    plan = sabotage.options(rank=1, folder="elsewhere")
    jobs.run(workspace, [*jobs.TINY, "--epochs", 1, "--cache_path", "cache"], ranks=2, **plan)
    assert list((workspace / "cache").iterdir())
