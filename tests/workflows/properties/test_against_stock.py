"""The command's numbers for the released model, against MatterSim's own calculator."""

import json

import pytest
from ase import Atoms
from ase.build import bulk

from tests.workflows.properties import oracle

CRYSTALS = {
    "cubic": bulk("Mo", a=3.1),
    "hexagonal": bulk("Ti", a=2.9, c=4.7),  # its ions move under shear
    "tetragonal": Atoms(
        "TiAl", scaled_positions=[[0, 0, 0], [0.5] * 3], cell=[2.85, 2.85, 4.0], pbc=True
    ),
}


@pytest.mark.parametrize("symmetry", CRYSTALS)
def test_properties_agree_within_two_percent(cli, stock, released_model, tmp_path, symmetry):
    atoms, file = CRYSTALS[symmetry], tmp_path / "POSCAR"
    atoms.write(file, parallel=False)
    files = ["--load_model_path", released_model, "--structure_path", file, "--output", tmp_path]
    cli("properties", *files, "--supercell_width", 4.3, "--skip", "hot_run")
    (result,) = json.loads((tmp_path / "properties.json").read_text())["models"]

    calculator = stock.calculate(released_model, atoms).calc
    differences = oracle.differences(result, atoms, calculator, tmp_path / "phonons")
    assert max(differences.values()) < 0.02, differences
