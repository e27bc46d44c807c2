"""Runs that share a mirror. A job on one host keeps the copy itself, so most need no launcher."""

import itertools
import random
import shutil
from pathlib import Path

import pytest

from tests import jobs, sabotage
from tests.startup.test_resume import contents
from tests.training.population import in_turn

# With this scheduler, a run does not depend on how its epochs are spread over jobs.
RUN = [*jobs.EXACT, "--scheduler", "step", "--batch_size", 14]
MIRRORED = [*RUN, "--mirror_path", "mirror"]


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr(in_turn.DRAWING, lambda *_: None)


@pytest.fixture
def train(cli, workspace):
    def run(folder, epochs, *flags, status=0):
        return cli(*MIRRORED, "--save_path", folder, "--epochs", epochs, *flags, status=status)

    return run


def test_a_copy_and_its_original_go_their_own_ways(train):
    train("results", 2)
    shutil.copytree("results", "fork")
    train("fork", 5)
    assert "Continuing after 2 epochs" in train("results", 3)
    assert (len(jobs.history("results")), len(jobs.history("fork"))) == (3, 5)


def test_another_host_keeps_the_copy_and_can_go_on_as_rank_0(cli, workspace, monkeypatch):
    """Each host has a working directory of its own."""
    other = Path(shutil.copytree(workspace, workspace.with_name(f"{workspace.name}-other")))
    plan = sabotage.options(ranks_per_host=1, rank=1, folder=str(other))
    jobs.run(workspace, [*MIRRORED, "--epochs", 2], ranks=2, **plan)
    assert not Path("mirror").exists()
    monkeypatch.chdir(other)
    assert "Continuing after 2 epochs" in cli(*MIRRORED, "--epochs", 3)


def test_a_copy_that_takes_the_originals_place_stays_itself(train):
    train("results", 2)
    shutil.copytree("results", "backup")
    train("results", 5)
    shutil.rmtree("results")
    Path("backup").rename("results")
    assert "Continuing after 2 epochs" in train("results", 3)


def test_a_run_is_followed_through_a_rename_and_any_spelling(train, workspace):
    train("results", 1)
    Path("results").rename("run2")
    train("run2", 2)
    Path("link").symlink_to(workspace)
    for epochs, spelling in enumerate(["run2", workspace / "run2", "link/./run2/"], 2):
        shutil.rmtree("run2")
        assert f"Continuing after {epochs} epochs" in train(spelling, epochs + 1)


def test_the_path_of_a_renamed_or_overwritten_run_is_free(train):
    train("results", 2)
    train("results", 2, "--overwrite", "--seed", 2)
    Path("results").rename("kept")
    assert "newest checkpoint" not in train("results", 1, "--seed", 3)
    shutil.rmtree("results")
    assert "Continuing after 1 epochs" in train("results", 2, "--seed", 3)


def test_a_host_that_returns_takes_up_what_was_done_without_it(train, workspace):
    """While the host is away, its folder is nowhere to be seen."""
    train("results", 1)
    Path("away").mkdir()
    Path("results").rename("away/results")
    train("results", 3)
    shutil.rmtree("results")
    Path("away/results").rename("results")
    assert "Continuing after 3 epochs" in train("results", 4)
    shutil.rmtree("results")
    assert "Continuing after 4 epochs" in train("results", 5)


def test_a_finished_runs_folder_as_the_mirror_loses_nothing(train, reference):
    shutil.copytree(reference / "results", "mirror")
    train("other", 1)
    assert all(
        Path("mirror", name).read_bytes() == content
        for name, content in contents(reference / "results").items()
    )
    assert not list(Path().glob("mirror.old*"))


def test_a_run_from_the_mirror_moves_anothers_model_aside(train):
    train("results", 1)
    shutil.rmtree("results")
    Path("results").mkdir()
    Path("results/best_model.pth").write_text("another's")
    train("results", 1, "--seed", 2, status=2)
    assert Path("results/best_model.pth").read_text() == "another's"
    assert "already finished" in train("results", 1)
    assert Path("results.old-1/best_model.pth").read_text() == "another's"


def test_a_mirror_of_the_first_release_continues(cli, tmp_path, monkeypatch):
    stored = jobs.REPOSITORY / "tests/stored/format_1_outer_steps"
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    Path("results").rename("mirror")  # its one file is what that release's mirrors held
    assert "Continuing after 1 epochs and 1 steps" in cli("--mirror_path", "mirror")
    shutil.rmtree("results")
    assert "already finished" in cli("--mirror_path", "mirror")
    assert (
        Path("mirror/checkpoint.pt").read_bytes() == (stored / "results/checkpoint.pt").read_bytes()
    )


def test_each_run_ends_with_its_own_model_after_copies_renames_and_losses(cli, train):
    """Names are used again. A folder is only lost under a name that some job has seen."""
    chance, new_names = random.Random(15), (f"run{number}" for number in itertools.count())
    runs, free_names, seen, done = {}, [], set(), set()  # a run is [seed, epochs]

    def another_name():
        return free_names.pop() if free_names and chance.random() < 0.5 else next(new_names)

    def go_on(name):
        seed, epochs = runs[name]
        output = train(name, epochs + 1, "--seed", seed)
        assert not epochs or f"Continuing after {epochs} epochs" in output
        runs[name][1] += 1
        seen.add(name)

    for seed in range(3):
        runs[name := next(new_names)] = [seed, 0]
        go_on(name)
    for _ in range(50):
        name = chance.choice(sorted(runs))
        actions = ["continue"]
        if Path(name).exists():
            actions += ["rename", *["lose"] * (name in seen), *["copy"] * (len(runs) < 7)]
        done.add(action := chance.choice(actions))
        if action == "continue":
            go_on(name)
        elif action == "lose":
            shutil.rmtree(name)
        elif action == "copy":
            runs[shutil.copytree(name, another_name())] = runs[name].copy()
        else:
            runs[str(Path(name).rename(another_name()))] = runs.pop(name)
            free_names.append(name)
            seen.discard(name)

    assert done == {"continue", "rename", "lose", "copy"}
    for name in runs:
        go_on(name)
        seed, epochs = runs[name]
        cli(*RUN, "--seed", seed, "--epochs", epochs, "--save_path", f"unbroken/{name}")
        jobs.assert_same_run(name, f"unbroken/{name}", tolerance=0)
