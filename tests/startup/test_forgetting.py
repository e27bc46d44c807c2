"""Keeping what the start knew: generated structures, replay data and frozen blocks."""

import re
from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch
from ase.build import bulk

from mpi_train import Calculator
from mpi_train.config.resolved import resolve
from mpi_train.config.train import TrainConfig
from mpi_train.model.record import TrainingRecord
from mpi_train.startup.recipe import choice
from mpi_train.step.progress import Progress
from tests import jobs
from tests.devices.stand_in import stand_in_device
from tests.startup.test_recipe import frames_of
from tests.structures import rattled
from tests.training.test_length import stopping_after


def force_change(folder, start, structures):
    """eV/Å"""
    before, after = (
        Calculator(start),
        Calculator(f"{folder}/last_model.pth", accept="unseen_elements"),
    )
    return np.mean([np.abs(after.get_forces(a) - before.get_forces(a)).mean() for a in structures])


def test_by_default_the_release_learns_copper_and_keeps_other_crystals(
    cli, workspace, released_model
):
    flags = ["--epochs", 4, "--lr", 3e-3]  # one rate, so that only the protection differs
    cli(*flags)
    cli(*flags, "--no-keep_general", "--save_path", "free")
    kinds = [("NaCl", "rocksalt", 5.6), ("MgO", "rocksalt", 4.2), ("GaAs", "zincblende", 5.7)]
    kinds += [("Si", "diamond", 5.4), ("Fe", "bcc", 2.85), ("ZnS", "zincblende", 5.4)]
    others = [rattled(bulk(*kind).repeat((2, 1, 1))) for kind in kinds]
    kept, free = (force_change(name, released_model, others) for name in ("results", "free"))
    assert kept < free / 2
    summary = jobs.summary("results")
    assert summary["final"]["valid_mae_f"] < 0.7 * summary["start"]["valid_mae_f"]
    assert 0 < summary["final"]["drift"] < jobs.summary("free")["final"]["drift"] / 2


def test_a_drift_past_its_target_is_undone_on_any_ranks_and_across_a_stop(
    cli, workspace, pretrained, monkeypatch
):
    """On the start's own frames, whose error the run cannot halve."""
    flags = [*pretrained[0][:6], "--train_data_path", pretrained[1] / "train.xyz"]
    flags += ["--epochs", 6, "--lr", 3e-3, "--batch_size", 8]
    monkeypatch.setattr(choice, "SAFE_DRIFT", 10.0)
    assert "pulled" not in cli(*flags, "--save_path", "free") + Path("free/methods.md").read_text()
    free = [row["drift"] for row in jobs.history("free")]
    monkeypatch.setattr(choice, "SAFE_DRIFT", target := free[-1] / 4)
    assert cli(*flags, "--save_path", "whole").count("pulled towards the start") == 1
    held = [row["drift"] for row in jobs.history("whole")]
    assert held[0] == free[0] and target / 2 < held[-1] < free[-1] / 2
    assert "pulled towards the start" in Path("whole/methods.md").read_text()

    with stopping_after(14):
        cli(*flags, status=75)
    jobs.run(workspace, flags, ranks=2)  # which has the target from the checkpoint
    jobs.assert_same_run("results", "whole", tolerance=1e-6)


@pytest.mark.parametrize(
    ("options", "error", "excess"),
    [
        ({}, 0.06, 0.5),
        ({}, 0.04, 0.0),  # the user's data comes first
        ({"keep_general": False}, 0.06, 0.0),
        ({"population_mode": "committee"}, 0.06, 0.0),
    ],
)
def test_when_drift_is_undone(options, error, excess):
    config = TrainConfig(**options)
    settings = resolve(config, choice.choose_recipe(config, frames_of(40, 800)), 40)
    progress = Progress(3, start={"valid_loss": 1.0, "valid_mae_f": 0.1})
    progress.close_epoch({"valid_mae_f": error, "drift": 0.02})
    # Once the validation frames are trained on, a low error says nothing.
    progress.close_epoch({"train_mae_f": 0.01, "drift": 0.06})
    assert [progress.excess_drift(settings, epoch) for epoch in range(3)] == [0, 0, excess]


@pytest.mark.parametrize(
    ("halving_epoch", "is_sharp", "excess"), [(2, False, 0.0), (3, False, 0.5), (3, True, 0.0)]
)
def test_a_training_error_that_halves_late_ends_the_pull_only_if_a_trial_foretold_it(
    halving_epoch, is_sharp, excess
):
    config, measured = TrainConfig(epochs=9), choice.Measured(is_sharp=is_sharp)
    settings = resolve(config, choice.choose_recipe(config, frames_of(40, 800), measured), 40)
    progress = Progress(9, start={"train_loss": 1.0, "train_mae_f": 0.15})
    for epoch in (1, 2, 3):
        progress.close_epoch({"train_mae_f": 0.1 if epoch < halving_epoch else 0.07, "drift": 0.06})
    assert progress.excess_drift(settings, 3) == excess


def test_a_later_round_leaves_room_below_the_limit():
    record = TrainingRecord()
    for _ in range(2):
        measured = choice.Measured(earlier_drift=record.drift)
        target = choice.choose_recipe(TrainConfig(), frames_of(40, 800), measured).drift_target
        record = record.with_drift(1.15 * target, [29])  # a run settles a little above it
    assert record.drift > 0.035 and not record.has_forgotten


@pytest.mark.parametrize("optimizer", ["adam", "soap"])
def test_replay_holds_the_model_to_what_it_knew(
    cli, workspace, pretrained, released_model, optimizer
):
    """With the release, since a tiny model has no weights to spare for the new data."""
    general, drifts = pretrained[1], []
    for weight in (0, 10):
        replay = ["--replay_data_path", general / "bare.xyz", "--replay_loss_ratio", weight]
        replay += ["--optimizer", optimizer, "--no-keep_general"]
        replay += ["--lr", 3e-3] * (optimizer == "soap")
        output = cli(*replay, "--batch_size", 4, "--epochs", 2, "--save_path", weight)
        drifts.append(jobs.history(str(weight))[-1]["replay_mae_f"])
    assert drifts[1] < drifts[0] / 2
    assert re.search(r"starting model's errors:.*replay +forces, meV/Å +0\.000", output, re.DOTALL)
    assert output.count("replay: Loss") == 2


def test_replay_without_weight_leaves_the_learning_rate_as_it_is(cli, workspace, pretrained):
    general = pretrained[1]
    flags = ["--load_model_path", general / "results", "--no-keep_general", "--epochs", 1]
    replay = ["--replay_data_path", general / "bare.xyz", "--replay_loss_ratio", 0]
    outputs = cli(*flags, "--save_path", "none"), cli(*flags, *replay)
    rates = [float(re.search(r"soap at lr (\S+)", output)[1]) for output in outputs]
    assert rates[0] == rates[1]


def test_the_replay_datas_energies_may_be_another_codes(cli, workspace, pretrained):
    flags, general = pretrained
    cli(*flags, "--replay_data_path", general / "train.xyz", "--save_path", "same_code")
    cli(*flags, "--replay_data_path", general / "other_code.xyz")
    jobs.assert_same_run("results", "same_code", tolerance=0)


def test_replay_keeps_its_own_forces_and_the_users_keys_do_not_apply(cli, workspace, pretrained):
    flags, general = pretrained
    frames = ase.io.read(general / "train.xyz", ":", parallel=False)
    for atoms in frames:
        del atoms.calc.results["energy"]
    ase.io.write("forces_only.xyz", frames, parallel=False)
    for path in (workspace / "train.xyz", workspace / "test.xyz"):
        path.write_text(path.read_text().replace("forces:", "dft_forces:"))
    replay = ["--replay_data_path", "forces_only.xyz", "--replay_ratio", 0.02]
    output = cli(*flags, "--forces_key", "dft_forces", *replay)
    assert 4 <= int(re.search(r"for (\d+) of the 30 replay frames", output)[1]) < 20
    assert re.search(r"replay +energy, meV/atom +0\.000", output)
    assert float(re.search(r"replay +forces, meV/Å +([\d.]+)", output)[1]) > 1


def test_ranks_and_a_stop_change_nothing(cli, workspace, pretrained):
    """With a measured rate, which the ranks share the work for."""
    _, general = pretrained
    arguments = ["--load_model_path", general / "results", "--dtype", "float64", "--epochs", 3]
    arguments += ["--replay_data_path", general / "bare.xyz", general / "train.xyz"]
    arguments += ["--freeze_blocks", 1, "--optimizer", "adamw", "--balance", "edges"]
    cli(*arguments, "--save_path", "whole")
    jobs.run(workspace, [*arguments, "--max_time", "0.001s"], ranks=3, status=75)
    refusal = cli(*arguments, "--replay_data_path", general / "other_code.xyz", status=2)
    assert "the data of --replay_data_path has changed" in refusal
    cli(*arguments)
    jobs.assert_same_run("results", "whole", tolerance=1e-8)


def test_the_default_fine_tuning_resumes_bit_for_bit(cli, workspace, pretrained):
    arguments = ["--load_model_path", pretrained[1] / "results", "--epochs", 2]
    cli(*arguments, "--save_path", "whole")
    for _ in range(3):
        cli(*arguments, "--max_time", "0.001s", status=75)
    assert "generated structures\n" not in cli(*arguments)  # nothing is measured again
    jobs.assert_same_run("results", "whole", tolerance=0)


def test_the_default_fine_tuning_runs_on_a_card(cli, workspace, pretrained):
    arguments = ["--load_model_path", pretrained[1] / "results", "--epochs", 1, "--no-use_amp"]
    cli(*arguments, "--save_path", "cpu")
    with stand_in_device():
        cli(*arguments)
    found, expected = (jobs.history(folder)[-1] for folder in ("results", "cpu"))
    assert found["valid_loss"] == pytest.approx(expected["valid_loss"], rel=0.02)
    assert found["lr"] == pytest.approx(expected["lr"], rel=0.1)


@pytest.mark.parametrize(
    ("flags", "is_on"),
    [
        ([], True),
        (["--optimizer", "muon"], True),
        (["--optimizer", "adam"], False),
        (["--optimizer", "adam", "--keep_general"], True),
        (["--no-keep_general"], False),
    ],
)
def test_where_it_is_on_and_that_the_drift_is_always_told(cli, workspace, pretrained, flags, is_on):
    output = cli("--load_model_path", pretrained[1] / "results", "--epochs", 1, *flags)
    assert ("Keeping the start's predictions" in output) == is_on
    assert f"keep_general = {str(is_on).lower()}" in (workspace / "results/config.toml").read_text()
    assert jobs.summary("results")["drift"]["message"] in output


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("blocks", [1, 2])
def test_frozen_blocks_stay_as_they_were_and_are_not_sent(
    cli, workspace, pretrained, blocks, dtype
):
    flags, general = pretrained
    cli(*flags, "--freeze_blocks", blocks, "--dtype", dtype, "--optimizer", "soap")
    start, end = jobs.weights(general / "results", "best_model.pth"), jobs.weights("results")
    moved = {name for name in start if not torch.allclose(start[name].double(), end[name].double())}
    parts = {".".join(name.split(".")[: 1 + name.startswith("graph_conv")]) for name in moved}
    assert parts == {"final", "normalizer", *["graph_conv.1"] * (blocks == 1)}
    trained = torch.load("results/checkpoint.pt")["state"]["tensors"]["weights"]
    assert not any(name.startswith(("blocks.0", "embedding")) for name in trained)


def test_what_cannot_work_is_refused(cli, workspace, pretrained):
    flags, _ = pretrained
    assert "has 2 blocks" in cli(*flags, "--freeze_blocks", 3, status=2)
    assert "exclude each other" in cli(*jobs.TINY, "--replay_data_path", "test.xyz", status=2)
    assert "exclude each other" in cli(*jobs.TINY, "--keep_general", status=2)
    assert "absent.xyz" in cli(*flags, "--replay_data_path", "absent.xyz", status=2)
