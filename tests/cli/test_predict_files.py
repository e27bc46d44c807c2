"""What `predict` takes from the working directory, and what it does to the files there."""

import hashlib
import shutil
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.calculators.singlepoint import SinglePointCalculator

from mpi_train.config.predict import PredictOptions
from mpi_train.data.readers import ReadNotes, read_frames
from mpi_train.devices.device import Device
from mpi_train.files import torch_bytes
from mpi_train.inference import prediction
from mpi_train.inference.selection import select
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.parallel.world import join_world
from tests.structures import amplified_model

IN_GPA = """1
Lattice="3 0 0 0 3 0 0 0 3" e_dft=-3.5 stress="16.021766208 0 0 0 0 0 0 0 0"
Cu 0 0 0
"""


def read(path="predictions.xyz"):
    return ase.io.read(path, ":", parallel=False)


@pytest.fixture
def predict(cli, reference, workspace):
    def run(data="test.xyz", *flags, status=0):
        model = ["--load_model_path", reference / "results"]
        return cli("predict", *model, "--data_path", data, *flags, status=status)

    return run


@pytest.fixture
def second_model(workspace):
    other = amplified_model(ModelShape(units=8, num_blocks=1))
    Path("other.pth").write_bytes(torch_bytes(other.as_checkpoint()))
    return ["--load_model_path", "other.pth"]


@pytest.mark.parametrize("name", ["mpi_train.toml", "other.toml"])
def test_keys_and_units_come_from_the_trainings_settings(predict, name):
    Path("in.xyz").write_text(IN_GPA)
    Path(name).write_text("stress_unit = 'GPa'\nenergy_key = 'e_dft'\nload_model_path = 'start'")
    config = [] if name == "mpi_train.toml" else ["--config", name]
    assert f"{name}: stress_unit = 'GPa'" in predict("in.xyz", *config)
    assert read()[0].info["REF_energy"] == -3.5
    assert read()[0].info["REF_stress"][0] == pytest.approx(0.1)
    predict("in.xyz", *config, "--stress_unit", "kbar")
    assert read()[0].info["REF_stress"][0] == pytest.approx(0.01)

    Path("bare.xyz").write_text("1\n\nCu 0 0 0\n")
    predict("bare.xyz", *config)
    assert "no frame has the key" in predict("bare.xyz", "--energy_key", "e_dft", status=2)


def test_a_settings_file_of_its_own(cli, reference, workspace):
    Path("p.toml").write_text(f"data_path = 'test.xyz'\nload_model_path = '{reference}/results'")
    assert "Wrote 5 frames" in cli("predict", "--config", "p.toml")


@pytest.mark.parametrize("own", ["results/best_model.pth", "runs/a/best_model.pth", "tuned.pth"])
def test_the_release_is_not_used_unasked_beside_a_model_of_ones_own(cli, workspace, own):
    Path(own).parent.mkdir(parents=True, exist_ok=True)
    Path(own).touch()
    assert f"--load_model_path {own} for" in cli("predict", "--data_path", "test.xyz", status=2)


def test_the_release_is_the_default_elsewhere(cli, workspace, released_model):
    Path("in.xyz").write_text("1\n\nCu 0 0 0\n")
    assert f"Model: {released_model}" in cli("predict", "--data_path", "in.xyz")
    Path("mpi_train.toml").write_text("save_path = '../run'")
    assert "--load_model_path ../run for" in cli("predict", "--data_path", "in.xyz", status=2)


def test_the_log_and_the_file_name_each_model(predict, reference, second_model):
    output = predict("test.xyz", *second_model)
    for path in (reference / "results/best_model.pth", Path("other.pth")):
        name = f"{path} (sha256 {hashlib.sha256(path.read_bytes()).hexdigest()[:12]})"
        assert name in output and all(name in atoms.info["predicted_with"] for atoms in read())
    predict("test.xyz", *second_model, "--select", 1)
    assert name in read()[0].info["selected_with"]


def relabel(atoms):
    atoms.calc = SinglePointCalculator(atoms, energy=-1.0, forces=atoms.positions)


EDITS = {
    "relabelled": relabel,
    "forces alone": lambda atoms: atoms.calc.results["forces"].fill(0.5),
    "another key": lambda atoms: atoms.info.update(dft_energy=-1.0),
    "another column": lambda atoms: atoms.new_array("dft_forces", atoms.positions),
    "a corrected label": lambda atoms: atoms.info.update(REF_energy=-1.0),
}


def assert_kept_aside(predict, *arguments):
    before = Path("predictions.xyz").read_bytes()
    assert "Warning: Moved predictions.xyz to predictions.old-1.xyz" in predict(*arguments)
    assert Path("predictions.old-1.xyz").read_bytes() == before
    assert Path("predictions.xyz").read_bytes() != before


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_output_that_was_labelled_in_place_is_moved_aside(predict, edit):
    predict()
    frames = read()
    edit(frames[-1])
    ase.io.write("predictions.xyz", frames, parallel=False)
    assert_kept_aside(predict)


def test_other_files_are_moved_aside_and_never_over_each_other(predict):
    shutil.copy("train.xyz", "predictions.xyz")
    assert_kept_aside(predict)
    assert "predictions.old-2.xyz" in predict("train.xyz")  # which lacks test.xyz's labels
    with Path("predictions.xyz").open("a") as stream:
        stream.write("\n" + IN_GPA)
    assert "predictions.old-3.xyz" in predict("train.xyz")
    assert Path("predictions.old-1.xyz").read_bytes() == Path("train.xyz").read_bytes()


def test_a_selection_is_kept_once_it_has_labels(predict, second_model):
    arguments = ["test.xyz", *second_model, "--select", 2]
    assert "Moved" not in predict(*arguments) + predict(*arguments)
    frames = read()
    relabel(frames[1])
    ase.io.write("predictions.xyz", frames, parallel=False)
    assert_kept_aside(predict, *arguments)


def test_an_output_with_nothing_to_lose_is_replaced(predict, second_model):
    Path("predictions.xyz").touch()
    Path("bare.xyz").write_text("1\n\nCu 0 0 0\n")
    for arguments in (["bare.xyz"], ["test.xyz"], ["train.xyz", "test.xyz", *second_model]):
        assert "Moved" not in predict(*arguments)
    assert len(read()) == 19


@pytest.mark.parametrize("summary", ["", "[]", "{}", None])
def test_a_committee_without_its_summary_is_not_taken_for_one_model(cli, workspace, summary):
    for folder in ("run", "run/members/0", "run/members/1"):
        Path(folder).mkdir(parents=True)
        Path(folder, "best_model.pth").touch()
    if summary is not None:
        Path("run/summary.json").write_text(summary)
    output = cli("predict", "--load_model_path", "run", "--data_path", "test.xyz", status=2)
    assert "run/summary.json is missing or damaged" in output


def test_python_can_select_and_then_predict_with_the_same_models(predict, reference, second_model):
    predict("test.xyz", *second_model, "--dtype", "float64")
    world, device, found = join_world(), Device(), []
    models = prediction.load_models(world, [str(reference / "results"), "other.pth"])
    frames = list(read_frames([Path("test.xyz")], PredictOptions(), ReadNotes()))
    [chosen], _ = select(world, device, models, frames, PredictOptions(), count=1)
    options = PredictOptions(dtype="float64")
    totals = prediction.predict(world, device, models, frames, options, found.extend)

    assert chosen.info["source_frame"] == np.argmax([a.info["max_force_spread"] for a in read()])
    energies = [atoms.get_potential_energy() for atoms in found]
    assert energies == [atoms.get_potential_energy() for atoms in read()]
    errors = [(e - f.energy) / len(f.numbers) for e, f in zip(energies, frames, strict=True)]
    assert totals.errors()["mae_e"] == pytest.approx(np.abs(errors).mean())
