"""Real LAMMPS on several ranks, against MatterSim."""

import pytest
from numpy.testing import assert_allclose

from mpi_train import Calculator
from tests.workflows.lammps import inputs
from tests.workflows.lammps.inputs import (
    PAIR,
    STRUCTURES,
    Report,
    assert_as_stock,
    box_of,
    report,
    salt,
)


@pytest.mark.parametrize(
    ("build", "ranks", "flags"),
    [
        ("conda", 1, []),
        ("conda", 2, ["--micro_batch_edges", 100]),
        ("conda", 3, []),
        ("conda", None, ["--coupling", "fix"]),
        ("debian", 1, []),
        ("debian", 2, []),
    ],
    ids=str,
)
def test_single_points_are_stocks(folder, model, oracle, build, ranks, flags):
    output = inputs.run(folder, inputs.SINGLE_POINTS, build, ranks, flags)

    is_pair_style = build == "conda" and "fix" not in flags
    assert ("takes the model as a fix" not in output) == is_pair_style
    assert "Segmentation" not in output and "Traceback" not in output
    assert f"on {ranks if is_pair_style else 1} procs" in output
    calculator = Calculator(model)
    for name, atoms in STRUCTURES.items():
        found = Report(folder, name, atoms)
        assert len(found.atoms) == len(atoms)
        assert_as_stock(found, oracle)
        energies = calculator.get_potential_energies(found.atoms)  # in fp32, and up to 100 eV
        assert_allclose(found.energies, energies, rtol=1e-5, atol=1e-4)
        stresses = calculator.get_stresses(found.atoms)
        errors = abs(found.stresses - stresses) / abs(stresses).max()
        # ML-IAP takes xy where the others take the mean of xy and yx.
        assert errors[:, :3].max() < 1e-4 and errors.max() < (1e-2 if is_pair_style else 1e-4)


def test_each_partition_has_a_simulation_of_its_own(folder, oracle):
    text = "variable shift world 0.1 0.3\n" + box_of(salt()) + PAIR
    text += "group one id 1\ndisplace_atoms one move ${shift} 0 0 units box\n"
    text += "partition yes 2 pair_coeff * * model.pth Na Na\n" + report("${shift}")
    inputs.run(folder, text, "conda", 2, ["-partition", "2x1", "--accept", "masses"])

    first, second = (Report(folder, shift, salt()) for shift in ("0.1", "0.3"))
    assert_as_stock(first, oracle)
    second.atoms.symbols[:] = "Na"
    assert_as_stock(second, oracle)


@pytest.mark.parametrize("build", ["conda", "debian"])
def test_an_exception_on_one_rank_ends_all(folder, build):
    text = box_of(salt()) + PAIR + 'fix 1 all nve\nrun 5\nprint "went on" file after\n'
    output = inputs.run(folder, text, build, 2, module="tests.workflows.lammps.failing", status=1)

    assert output.count("ZeroDivisionError: sabotage") == 1 and "On rank 1" in output
    assert output.count("Traceback") == 1  # and none of LAMMPS's own process
    assert not (folder / "after").exists()


def test_an_error_of_lammps_on_one_rank_ends_all(folder):
    text = box_of(salt()) + PAIR + "dump 1 all atom 1 no/such/folder\nrun 5\n"
    assert "Cannot open dump file" in inputs.run(folder, text, "conda", 2, status=1)
