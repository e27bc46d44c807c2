"""A training's units hold for its own files, and never silently change another."""

from pathlib import Path

import ase.io
import pytest
from ase.units import Bohr, Hartree

from mpi_train.cli.settings import read_settings
from mpi_train.errors import InputError

DIMER = "2\nenergy=-1\nCu 0 0 0\nCu 0 0 4\n"
DUMP = """ITEM: TIMESTEP
0
ITEM: NUMBER OF ATOMS
1
ITEM: BOX BOUNDS pp pp pp
0 3
0 3
0 3
ITEM: ATOMS id type x y z
1 1 0 0 0
"""


@pytest.fixture(autouse=True)
def files(workspace):
    for name in ("own.xyz", "md.xyz"):
        Path(name).write_text(DIMER)
    Path("md.dump").write_text(DUMP)


def train_with(line):
    Path("mpi_train.toml").write_text(f"train_data_path = 'own.xyz'\n{line}")


def predict_settings(words):
    return read_settings("predict", f"--load_model_path run --data_path {words}".split())


@pytest.mark.parametrize(
    ("line", "data", "flag"),
    [
        ("length_unit = 'Bohr'\nstress_unit = 'GPa'", "md.xyz", "--length_unit Bohr"),
        ("energy_unit = 'Ry'", "md.xyz", "--energy_unit Ry"),
        ("type_map = ['Cu']", "md.dump", "--type_map Cu"),
    ],
)
def test_another_file_is_refused_until_a_flag_decides(line, data, flag):
    train_with(line)
    with pytest.raises(InputError, match=rf"{data} is none of .* pass {flag}\."):
        predict_settings(f"own.xyz {data}")
    with pytest.raises(InputError, match=flag):
        read_settings("distill", ["--load_model_path", "run", "--train_data_path", data])
    predict_settings(f"{data} {flag}")


def test_each_file_is_predicted_in_its_own_units(cli, reference):
    def predicted(*words):
        cli("predict", "--load_model_path", reference / "results", "--data_path", *words)
        atoms = ase.io.read("predictions.xyz", parallel=False)
        return atoms.get_distance(0, 1), atoms.info["REF_energy"]

    train_with("length_unit = 'Bohr'\nenergy_unit = 'Hartree'")
    assert predicted("own.xyz") == pytest.approx((4 * Bohr, -Hartree))
    assert predicted("md.xyz", "--length_unit", "A", "--energy_unit", "eV") == (4, -1)
    Path("md.xyz").write_text(DIMER.replace("energy", "length_unit=A energy_unit=eV energy"))
    assert predicted("md.xyz") == (4, -1)


def test_units_that_change_nothing_refuse_nothing():
    train_with("stress_unit = 'GPa'\ntype_map = ['Au']")
    predict_settings("md.xyz")


def test_the_files_that_a_run_was_given_by_flags_are_its_own():
    Path("mpi_train.toml").write_text("length_unit = 'Bohr'")
    Path("run").mkdir()
    Path("run/config.toml").write_text("train_data_path = ['md.xyz']\nlength_unit = 'Bohr'")
    assert predict_settings("md.xyz").length_unit == "Bohr"
    Path("run/config.toml").write_text("train_data_path = ['md.xyz']")
    with pytest.raises(InputError, match="--length_unit Bohr"):
        predict_settings("md.xyz")
