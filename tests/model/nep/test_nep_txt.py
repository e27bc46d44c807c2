"""nep.txt as GPUMD writes it and as users keep it, and the files that must be refused."""

import pytest
from ase import Atoms
from numpy.testing import assert_allclose

from mpi_train import Calculator
from mpi_train.errors import InputError
from mpi_train.model.files import nep_txt_of, read_model
from tests.model.nep.samples import HEADER, SINES, oracle, random_nep

WATER = Atoms("OHH", [[0, 0, 0], [0.9, 0.1, 0.2], [-0.3, 0.8, 0.5]], cell=[20, 20, 20], pbc=True)


def model_in(folder, content):
    (folder / "model").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_model(folder / "model")


def test_what_is_read_is_written_again(tmp_path):
    text = nep_txt_of(random_nep(["O", "H"], zbl=1.5, zbl_inner=0.75)).decode()
    assert text.startswith("nep4_zbl 2 O H\nzbl 0.75 1.5\ncutoff 5 4 200 100\nn_max 4 8\n")
    again = nep_txt_of(model_in(tmp_path, text)).decode()
    assert again.splitlines()[:7] == text.splitlines()[:7] and "ANN 6 0" in again
    numbers = ([float(line) for line in own.splitlines()[7:]] for own in (again, text))
    assert_allclose(*numbers, rtol=1e-13)


@pytest.mark.parametrize(
    "saved",
    [
        SINES.replace("\n", " \r\n").encode("utf-8-sig"),
        SINES.encode("utf-16"),
        "\n" + SINES.replace(" ", "\t") + "\n\n",
        SINES.replace("l_max 4 2 1", "l_max 4 1 1 0 0"),
        SINES.removesuffix("2\n") + "2.0000000e+00",
    ],
)
def test_a_file_as_editors_save_it_is_the_same_model(tmp_path, saved):
    assert nep_txt_of(model_in(tmp_path, saved)) == nep_txt_of(model_in(tmp_path, SINES))


def test_nep5_has_a_bias_for_each_type(tmp_path):
    numbers = SINES.removeprefix(HEADER).splitlines(keepends=True)
    numbers[96:96], numbers[48:48] = ["0.7\n"], ["-0.2\n"]
    (path := tmp_path / "nep.txt").write_text(HEADER.replace("nep4", "nep5") + "".join(numbers))
    ours, theirs = Calculator(path, dtype="float64"), oracle(path)
    assert ours.get_potential_energy(WATER) == pytest.approx(theirs.get_potential_energy(WATER))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("nep4_zbl", "nep4_zbl_charge2", "line 1: this is nep4_zbl_charge2, a model with charges"),
        ("nep4_zbl", "nep4_dipole", "line 1: .* dipoles"),
        ("nep4_zbl", "nep3_zbl", "line 1: .* another version"),
        ("2 H O", "3 H O", "line 1: the number of types"),
        ("2 H O", "2 H H", "line 1: the number of types"),
        ("2 H O", "2 H Am", "line 1: the number of types"),
        ("0.7 1.4", "0.7 1.4 0.7", "line 2: this is ZBL with typewise cutoffs"),
        ("0.7 1.4", "0 0", "line 2: this is ZBL with its own parameters"),
        ("zbl 0.7 1.4\n", "", "line 2: `zbl` is expected, but there is 'cutoff'"),
        ("cutoff 5 4", "cutoff 5 4 6 4", "line 3: this is a model with typewise cutoffs"),
        ("cutoff 5 4", "cutoff 4 5", "line 3: the cutoffs"),
        ("n_max 1 1", "n_max 1 -1", "line 4: `n_max` needs 2 numbers"),
        ("n_max 1 1", "n_max 99999999999 1", "line 166: the file ends after 159 of"),
        ("l_max 4 2 1", "l_max 4 2 1 1", "line 6: this is a model with the four-body terms"),
        ("l_max 4 2 1", "l_max 9 2 1", "line 6: `l_max` is expected"),
        ("ANN 3 0", "ANN 3 3", "line 7: this is a model with two hidden layers"),
        ("ANN 3 0", "ANN 2 0", "line 135: the header calls for 127 numbers"),
        ("0.42073549240394825", "nan", "line 8: 'nan' is not one finite number"),
        ("0.42073549240394825", "0,42", "line 8: '0,42' is not one finite number"),
    ],
)
def test_a_variant_or_damage_is_refused_with_its_line(tmp_path, old, new, message):
    assert old in SINES
    with pytest.raises(InputError, match=f"model, {message}"):
        model_in(tmp_path, SINES.replace(old, new, 1))


def test_a_file_that_is_cut_off_anywhere_is_refused(tmp_path):
    text = nep_txt_of(model_in(tmp_path, SINES))
    for end in [*range(140), *range(len(text) - 50, len(text) - 1)]:
        with pytest.raises(InputError):
            model_in(tmp_path, text[:end])
