"""Reference energies, outliers and the model's record, in whole runs."""

import hashlib
import json
from pathlib import Path
from unittest import mock

import ase.io
import numpy as np
import pytest
import torch
from ase.build import bulk

from mpi_train import Calculator, InputError, TrainConfig
from mpi_train.config.toml_file import values_from_toml
from mpi_train.model.files import read_model
from mpi_train.startup.recipe.rate_trials import RateTrials
from tests import jobs
from tests.startup.cells import NEW, cells, isolated, labelled, record, references, write
from tests.structures import shared_file

CU, AU = 29, 79
DFT = {"Cu": -3.7, "Au": -3.2}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tuned(released_model):
    return ["--load_model_path", released_model, "--no-use_amp", "--epochs", 1, "--lr", 1e-4]


def stored_review(folder="results"):
    return json.loads(torch.load(f"{folder}/checkpoint.pt")["identity"])["review"]


def with_two_failed_jobs():
    train, valid = cells("Cu4", 12, offsets=DFT), cells("Cu4", 4, seed=1, offsets=DFT)
    train[3].calc.results["energy"] = 0.0
    valid[2].calc.results["energy"] = 900.0
    write("train.xyz", train), write("test.xyz", valid)
    return train, valid


def test_outliers_are_named_and_count_as_frames_without_an_energy(cli):
    train, valid = with_two_failed_jobs()
    output = cli(*NEW)
    assert "train.xyz, line 19, frame 3; test.xyz, line 13, frame 2. Check" in output
    del train[3].calc.results["energy"], valid[2].calc.results["energy"]
    write("train.xyz", train), write("test.xyz", valid)
    assert "far from" not in cli(*NEW, "--save_path", "without")
    jobs.assert_same_run("results", "without", tolerance=0)


def test_a_run_continues_with_the_same_outliers_on_other_ranks(cli):
    with_two_failed_jobs()
    settings = [*jobs.EXACT, "--scheduler", "step"]
    cli(*settings, "--epochs", 2, "--save_path", "unbroken")
    jobs.run(".", [*settings, "--epochs", 1], ranks=2)
    assert "frame 3" in cli(*settings, "--epochs", 2, "--accept", "energy_outliers")
    jobs.assert_same_run("results", "unbroken")


def test_accepted_outliers_are_used(cli):
    with_two_failed_jobs()
    cli(*NEW, "--accept", "energy-outliers", "large_forces")
    assert jobs.history("results")[0]["valid_mae_e"] > 50
    assert stored_review()["accepted"] == ["energy_outliers"]


def test_new_weights_keep_the_labels_of_unusual_structures(cli):
    squeezed = [labelled(bulk("Cu", a=a), DFT) for a in np.arange(2.0, 7.0, 0.2)]
    write("train.xyz", cells("Cu4", 30, offsets=DFT) + squeezed)
    cli(*NEW)
    assert stored_review()["warnings"] == []


def test_the_alkali_set_keeps_the_releases_references_and_names_a_zero(cli, released_model):
    frames = ase.io.read(shared_file("mattersim/mpf-alkali-TP.xyz"), ":100", parallel=False)
    frames[77].calc.results["energy"] = 0.0  # its true energy is near 0 too
    write("train.xyz", frames)
    output = cli("--load_model_path", released_model, "--epochs", 1, "--optimizer", "adam")
    assert "frame 77" in output and stored_review()["energy_outliers"] == {"train_data_path": [77]}
    before = read_model(released_model).reference_energies
    np.testing.assert_array_equal(references("results"), before)


def test_rounds_keep_earlier_energies_unless_they_are_contradicted(cli, tuned, released_model):
    cli(*tuned, "--train_data_path", write("cu.xyz", cells("Cu4")), "--save_path", "one")
    alloy = ["--train_data_path", write("alloy.xyz", cells("Cu3Au", 12)), "--save_path", "two"]
    cli(*tuned, *alloy, "--load_model_path", "one")
    assert references("two")[CU] == references("one")[CU]
    assert references("two")[AU] > references("one")[AU] + 2
    assert stored_review("two")["warnings"] == []
    digest = hashlib.sha256(Path("one/best_model.pth").read_bytes()).hexdigest()
    first, second = record("two")["started_from"]
    assert first["name"] == Path(released_model).name
    assert second == {"name": "one/best_model.pth", "sha256": digest}
    assert record("two")["known_elements"] is None
    assert record("two")["trained_elements"] == ["Cu", "Au"]

    write("train.xyz", cells("Cu4", offsets={"Cu": -5000}))
    assert "contradict" in cli(*tuned, "--load_model_path", "two")
    assert jobs.history("results")[0]["train_mae_e"] < 0.1
    assert record("results")["compositions"] == ["Cu", "Cu3Au"]
    assert record("results")["fitted_compositions"] == ["Cu"]


def test_a_second_round_keeps_the_rate_as_far_as_it_keeps_the_frames(cli):
    def rate(name, frames, *flags):
        data = ["--train_data_path", write(f"{name}.xyz", frames), "--save_path", name]
        cli(*data, "--epochs", 1, "--no-keep_general", *flags)
        return values_from_toml(TrainConfig, Path(name, "config.toml"))["lr"]

    old, new = cells("Cu4", 8), cells("Cu4", 2, seed=5)
    rate("one", old, "--from_scratch", "--units", 8, "--num_blocks", 1, "--lr", 0.007)
    onward = ["--load_model_path", "one"]
    with mock.patch.object(RateTrials, "best_rate", return_value=(1e-6, "tried")):
        assert rate("all", new + old[::-1], *onward) == 0.007
        assert rate("half", old[:4] + new, *onward) == 0.0035
        assert rate("none", new, *onward) == 1e-6
        assert rate("muon", old, *onward, "--optimizer", "muon") == 1e-6
        assert rate("third", old + new, "--load_model_path", "half") == 0.0035


def test_huge_forces_are_named_and_do_little_harm(cli, tuned):
    crowded = cells("Cu4", 2, seed=2)
    for atoms in crowded:
        atoms.positions[1] = atoms.positions[0] + [0.9, 0, 0]
    write("test.xyz", cells("Cu4", 4, seed=1))
    data = ["--valid_data_path", "test.xyz", "--train_data_path", write("cu.xyz", cells("Cu4"))]
    cli(*tuned, *data, "--save_path", "clean")
    data.append(write("crowded.xyz", map(labelled, crowded)))
    cli(*tuned, *data)
    (warning,) = stored_review()["warnings"]
    assert "crowded.xyz, line 7, frame 1" in warning and "--max_force" in warning
    assert references("results")[CU] == pytest.approx(references("clean")[CU], abs=1e-5)
    errors = [jobs.history(name)[0]["valid_mae_f"] for name in ("results", "clean")]
    assert errors[0] < 1.3 * errors[1]
    output = cli(*tuned, *data, "--max_force", 50, "--save_path", "limited")
    assert "leaves out 2 training frames" in output and "Training data: 8 frames" in output
    assert "leaves no training frame" in cli(
        *NEW, *data, "--max_force", 1e-6, "--overwrite", status=2
    )


def test_given_values_hold_and_the_others_make_up_for_them(cli):
    write("train.xyz", cells("Cu3Au", offsets=DFT))
    assert "Cu Au undetermined" in cli(*NEW, "--save_path", "free")
    assert "undetermined" not in cli(*NEW, "--reference_energies", "refit", "Cu=-2.5")
    assert references("results")[CU] == -2.5
    sums = [references(name)[[CU, AU]] @ [3, 1] for name in ("results", "free")]
    assert sums[0] == pytest.approx(sums[1])
    cli("--config", "results/config.toml", "--epochs", 2)


def test_a_given_value_that_spoils_the_start_is_refused(cli, tuned):
    write("train.xyz", cells("Cu4"))
    output = cli(*tuned, "--reference_energies", "Cu=-3.7", status=2)
    assert output.index("IsolatedAtom") < output.index("--accept reference_energies")


@pytest.mark.parametrize("words", ["kep", "Cu", "Cu=x", "Qq=1", "Cu=nan", "keep refit", "H=1,H=2"])
def test_bad_reference_energies_are_refused(words):
    with pytest.raises(InputError, match="--reference_energies"):
        TrainConfig(reference_energies=words)


def test_re_normalize_may_not_throw_a_good_start_away(cli, tuned):
    write("train.xyz", cells("Cu4"))
    output = cli(*tuned, "--re_normalize", status=2)
    assert output.index("Leave it out") < output.index("--accept re_normalize")
    assert not Path("results/checkpoint.pt").exists()
    cli(*tuned, "--re_normalize", "--accept", "re_normalize")
    cli(*NEW, "--re_normalize", "--save_path", "new")


@pytest.mark.parametrize(
    "atoms",
    [{"Cu": [-45000.0]}, {"Cu": [-45000.0], "Au": [0.0]}, {"Cu": [-0.2, -0.9]}, {"Cu": [900.0]}],
)
def test_an_atom_from_another_code_is_refused_by_name(cli, atoms):
    frames = [isolated(symbol, energy) for symbol in atoms for energy in atoms[symbol]]
    write(
        "cells.xyz", cells("Cu3Au", offsets=DFT) + cells("Cu4", offsets=DFT) * (900 in atoms["Cu"])
    )
    data = ["--train_data_path", "cells.xyz", write("atoms.xyz", frames)]
    output = cli(*NEW, *data, status=2)
    assert "isolated Cu atom" in output and "atoms.xyz, line 1, frame 0" in output
    cli(*NEW, *data, "--accept", "isolated_atoms")
    assert np.abs(references("results")).max() < 10


def test_elements_that_a_model_never_saw_are_refused(cli):
    write("train.xyz", cells("Cu4")), write("gold.xyz", cells("Cu4", 1) + cells("Cu3Au", 2))
    for flag in ("--valid_data_path", "--test_data_path"):
        assert "gold.xyz, line 7, frame 1 has Au" in cli(*NEW, flag, "gold.xyz", status=2)
    cli(*NEW)
    assert "has Au" in cli(*NEW, "--test_data_path", "gold.xyz", status=2)

    predict = ["predict", "--load_model_path", "results", "--data_path", "gold.xyz"]
    output = cli(*predict, status=2)
    assert "frame 1 has Au" in output and "--accept unseen_elements" in output
    assert not Path("predictions.xyz").exists()
    assert cli(*predict, "--accept", "unseen_elements").count("has Au") == 1
    assert "nearest known one is unseen_elements" in cli(*predict, "--accept", "unseen", status=2)

    with pytest.raises(InputError, match=r'has Au.*accept="unseen_elements"'):
        Calculator("results").get_forces(bulk("Au"))
    Calculator("results", accept="unseen_elements").get_forces(bulk("Au"))
    more = ["--train_data_path", write("silver.xyz", cells("Ag4")), "--save_path", "more"]
    cli("--load_model_path", "results", "--epochs", 1, *more)
    assert record("more")["known_elements"] == ["Cu", "Ag"]


def test_isolated_atoms_settle_what_one_composition_leaves_open(cli):
    offsets = {"Cu": -45_000.0, "Au": -518_000.0}
    atoms = [isolated(symbol, energy + 3.6) for symbol, energy in offsets.items()]
    write("train.xyz", cells("Cu3Au", offsets=offsets) + atoms)
    assert "undetermined" not in cli(*NEW)
    np.testing.assert_allclose(references("results")[[CU, AU]], [*offsets.values()], atol=5)


@pytest.mark.parametrize("members", [[], ["--population", 2, "--population_mode", "committee"]])
def test_saved_models_have_their_last_touches(cli, members):
    write("train.xyz", [*cells("Cu4", offsets={"Cu": -5000}), isolated("Cu", -4996.5)])
    output = cli(*NEW, "--units", 32, *members)
    assert "isolated atoms' errors" in output and "best_model_small_references.pth" in output
    assert abs(jobs.summary("results")["isolated_atom_errors"]["Cu"]) < 0.05
    for model in ("results", "results/last_model.pth"):
        energy = Calculator(model).get_potential_energy(isolated("Cu", 0))
        assert energy == pytest.approx(-4996.5, abs=0.05)
