from pathlib import Path

import ase.io
import numpy as np
import pytest

from mpi_train.files import torch_bytes
from mpi_train.model.m3gnet.shape import ModelShape
from tests import jobs
from tests.structures import amplified_model

GPUMD_FRAME = """2
Lattice="4 0 0 0 4 0 0 0 5" Energy=-7.5 Virial="8 0 0 0 16 0 0 0 24" note="a b" Properties=species:S:1:pos:R:3:force:R:3:tag:I:1
Cu 0 0 0 0.5 0 0 7
Cu 9.0 2 2 -0.5 0 0 8
1
Properties=species:S:1:pos:R:3
H 0 0 0
"""  # noqa: E501


@pytest.fixture
def predict(cli, reference, workspace):
    def run(data, *models, output="out.xyz"):
        models = models or [reference / "results"]
        cli("predict", "--load_model_path", *models, "--data_path", data, "--output", output)
        return ase.io.read(output, ":", parallel=False)

    return run


def test_labels_as_understood_and_other_keys_are_kept(predict):
    Path("in.xyz").write_text(GPUMD_FRAME)
    cell, atom = predict("in.xyz")
    assert (cell.info["REF_energy"], cell.info["note"]) == (-7.5, "a b")
    np.testing.assert_allclose(cell.info["REF_stress"], [-0.1, -0.2, -0.3, 0, 0, 0])
    assert cell.arrays["REF_forces"][:, 0].tolist() == [0.5, -0.5]
    assert cell.arrays["tag"].tolist() == [7, 8] and cell.positions[1, 0] == 9
    assert set(cell.calc.results) == {"energy", "forces", "stress"}
    assert set(atom.calc.results) == {"energy", "forces"} and "REF_energy" not in atom.info


def test_predictions_are_not_taken_for_labels(cli, predict):
    Path("in.xyz").write_text("2\n\nH 0 0 0\nH 0 0 0.8\n")
    predict("in.xyz")
    arguments = [*jobs.TINY, "--epochs", 1, "--train_data_path", "out.xyz"]
    assert "no labels" in cli(*arguments, status=2)
    cli(*arguments, "--energy_key", "energy")


def test_new_labels_on_a_predicted_frame_are_not_taken_for_predictions(cli, predict):
    frames = predict("test.xyz")
    for atoms in frames:
        atoms.calc.results["energy"] = -100.0 * len(atoms)
    ase.io.write("relabelled.xyz", frames, parallel=False)
    arguments = [*jobs.TINY, "--epochs", 1, "--train_data_path", "relabelled.xyz"]
    output = cli(*arguments, status=2)
    assert "REF_energy" in output and "--energy_key" in output

    for atoms in frames:
        del atoms.info["REF_energy"], atoms.arrays["REF_forces"]
        atoms.info.pop("REF_stress", None)
    ase.io.write("relabelled.xyz", frames, parallel=False)
    assert "-100 to -100 eV/atom" in cli(*arguments)


def test_predicting_again_keeps_the_labels(predict):
    first, second = predict("test.xyz"), predict("out.xyz", output="again.xyz")
    for one, other in zip(first, second, strict=True):
        assert set(one.info) == set(other.info) and set(one.arrays) == set(other.arrays)
        assert one.info["REF_energy"] == other.info["REF_energy"]


def test_several_models_give_their_mean_and_spread(predict, reference):
    other = amplified_model(ModelShape(units=8, num_blocks=1, cutoff=4.2))
    Path("other.pth").write_bytes(torch_bytes(other.as_checkpoint()))
    models = [reference / "results", "other.pth"]
    alone = [predict("test.xyz", model) for model in models]
    for both, one, two in zip(predict("test.xyz", *models), *alone, strict=True):
        half = (one.get_forces() - two.get_forces()) / 2
        np.testing.assert_allclose(both.get_forces(), two.get_forces() + half, atol=1e-6)
        by_atom = np.linalg.norm(half, axis=1)
        assert both.info["max_force_spread"] == pytest.approx(by_atom.max(), abs=1e-6)
        assert both.info["force_spread"] == pytest.approx(np.mean(by_atom**2) ** 0.5, abs=1e-6)


def test_neither_the_input_nor_an_earlier_output_is_lost(cli, predict, reference):
    arguments = ["predict", "--load_model_path", reference / "results", "--data_path"]
    assert "would replace it" in cli(*arguments, "test.xyz", "--output", "./test.xyz", status=2)
    assert "End its name" in cli(*arguments, "test.xyz", "--output", "out.traj", status=2)
    Path("out.xyz").write_text("earlier")
    Path("bad.xyz").write_text("1\n\nAm 0 0 0\n")
    output = cli(*arguments, "test.xyz", "bad.xyz", "--output", "out.xyz", status=2)
    assert "Am (Z = 95) is beyond the model's max_z" in output
    assert Path("out.xyz").read_text() == "earlier"
    output = cli(*arguments, "test.xyz", "bad.xyz", "--skip_bad_frames")
    assert "Left out (1): bad.xyz" in output and "Wrote 5 frames" in output


def test_a_doubtful_label_is_dropped_and_a_doubtful_structure_refused(cli, predict, reference):
    Path("in.xyz").write_text(GPUMD_FRAME.replace("Virial=", "stress="))
    cell, _ = predict("in.xyz")
    assert "REF_stress" not in cell.info and cell.info["REF_energy"] == -7.5
    crystal = '1\nLattice="2.5 0 0 0 2.5 0 0 0 2.5" pbc="F F F"\nCu 0 0 0\n'
    Path("in.xyz").write_text(crystal)
    arguments = ["predict", "--load_model_path", reference / "results", "--data_path", "in.xyz"]
    assert "--accept periodicity" in cli(*arguments, status=2)
    cli(*arguments, "--accept", "periodicity")
