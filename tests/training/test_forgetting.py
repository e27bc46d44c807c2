"""Fine-tuning with replayed structures and frozen blocks."""

import re
from types import SimpleNamespace
from unittest import mock

import ase.io
import numpy as np
import pytest
import torch
from ase.build import bulk
from ase.calculators.emt import EMT

from mpi_train.training import forecast
from mpi_train.training.replay import replayed_at
from mpi_train.training.speeds import Speeds
from mpi_train.training.step import Stepper
from tests import jobs, sabotage


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """Flags that fine-tune a two-block model of nickel, platinum and silver, and its data."""
    folder, random, frames = tmp_path_factory.mktemp("general"), np.random.RandomState(0), []
    for _ in range(30):
        atoms = bulk("Ni", a=3.8).repeat((1, 1, 3))
        atoms.symbols = random.choice(["Ni", "Pt", "Ag"], 3)
        atoms.rattle(0.1, rng=random)
        atoms.calc = EMT()
        atoms.get_stress()
        atoms.calc.results = {key: atoms.calc.results[key] for key in ("energy", "forces")}
        frames.append(atoms)
    ase.io.write(folder / "train.xyz", frames, parallel=False)
    ase.io.write(folder / "bare.xyz", [atoms.copy() for atoms in frames], parallel=False)
    for atoms in frames:
        atoms.calc.results["energy"] += -1000.0 * (atoms.numbers == 28).sum() + 7.0 * len(atoms)
    ase.io.write(folder / "other_code.xyz", frames, parallel=False)
    jobs.run(folder, [*jobs.TINY, "--num_blocks", 2, "--epochs", 12, "--lr", 0.02])
    flags = ["--load_model_path", folder / "results", "--dtype", "float64", "--balance", "edges"]
    return [*flags, "--optimizer", "adam", "--batch_size", 4, "--epochs", 3, "--lr", 3e-3], folder


def test_replay_holds_the_model_to_what_it_knew(cli, workspace, pretrained):
    flags, general = pretrained
    drifts = []
    for weight in (0, 10):
        replay = ["--replay_data_path", general / "bare.xyz", "--replay_loss_ratio", weight]
        output = cli(*flags, *replay, "--epochs", 6, "--save_path", weight)
        drifts.append(jobs.history(str(weight))[-1]["replay_mae_f"])
    assert drifts[1] < drifts[0] / 2
    assert re.search(r"starting model's errors:.*replay +forces, meV/Å +0\.000", output, re.DOTALL)
    assert output.count("replay: Loss") == 6


def test_replayed_frames_count_in_no_training_error(cli, workspace, pretrained):
    flags, general = pretrained
    cli(*flags, "--save_path", "alone")
    cli(*flags, "--replay_data_path", general / "train.xyz", "--replay_loss_ratio", 0)
    for row, expected in zip(jobs.history("results"), jobs.history("alone"), strict=True):
        for name in ("train_loss", "train_mae_e", "train_rmse_f", "valid_loss"):
            assert row[name] == pytest.approx(expected[name], rel=1e-8)


def test_replay_has_reference_energies_of_its_own(cli, workspace, pretrained):
    flags, general = pretrained
    cli(*flags, "--replay_data_path", general / "train.xyz", "--save_path", "same_code")
    cli(*flags, "--replay_data_path", general / "other_code.xyz")
    jobs.assert_same_run("results", "same_code", tolerance=1e-3)


def test_the_model_fills_in_single_labels_and_the_users_keys_do_not_apply(
    cli, workspace, pretrained
):
    flags, general = pretrained
    frames = ase.io.read(general / "train.xyz", ":", parallel=False)
    for atoms in frames:
        del atoms.calc.results["energy"]
    ase.io.write("forces_only.xyz", frames, parallel=False)
    for path in (workspace / "train.xyz", workspace / "test.xyz"):
        path.write_text(path.read_text().replace("forces:", "dft_forces:"))
    output = cli(*flags, "--forces_key", "dft_forces", "--replay_data_path", "forces_only.xyz")
    assert "The starting model labels 30 of 30 replay frames" in output
    assert re.search(r"replay +energy, meV/atom +0\.000", output)
    assert float(re.search(r"replay +forces, meV/Å +([\d.]+)", output)[1]) > 1


def test_a_host_that_steps_alone_gets_replay_only_with_data_of_its_own():
    dataset = SimpleNamespace(
        edge_count=np.array([10, 500, 500]), atom_count=np.ones(3, int), is_replayed=lambda r: r > 0
    )
    parts = {"batcher": SimpleNamespace(dataset=dataset), "speeds": Speeds(2, is_measured=False)}
    for members, expected in (([0], [0, 0, 0]), ([0, 1], [0, 0, 1])):
        stepper = SimpleNamespace(members=members, **parts)
        assert Stepper._ranks_for(stepper, np.arange(3)).tolist() == expected


def test_check_counts_the_replayed_structures(cli, workspace, pretrained):
    flags, general = pretrained
    sizes, share_batch = [], forecast.share_batch
    with mock.patch.object(
        forecast, "share_batch", lambda c, s: (sizes.append(len(c)), share_batch(c, s))[1]
    ):
        cli("check", *flags, "--replay_data_path", general / "bare.xyz", "--replay_ratio", 2)
    assert set(sizes) == {12}


def test_ranks_and_a_stop_change_nothing(cli, workspace, pretrained):
    flags, general = pretrained
    arguments = [*flags, "--replay_data_path", general / "bare.xyz", general / "train.xyz"]
    arguments += ["--replay_ratio", 0.6, "--freeze_blocks", 1]
    cli(*arguments, "--save_path", "whole")
    stop = sabotage.options(rank=1, step=5, action="SIGUSR1")
    jobs.run(workspace, arguments, ranks=2, status=75, **stop)
    refusal = cli(*arguments, "--replay_data_path", general / "bare.xyz", status=2)
    assert "the data of --replay_data_path has changed" in refusal
    cli(*arguments)
    jobs.assert_same_run("results", "whole", tolerance=1e-8)


def test_every_general_frame_is_replayed_once_before_any_is_twice():
    rows = np.arange(10, 17)
    drawn = np.concatenate([replayed_at(step, rows, 0.7, seed=1) for step in range(20)])
    assert sorted(drawn[:7]) == sorted(drawn[7:]) == list(rows)
    assert list(drawn[:7]) != list(drawn[7:])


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
    assert "absent.xyz" in cli(*flags, "--replay_data_path", "absent.xyz", status=2)
