"""Memory is linear in the atoms, also where the input makes them after the model is named."""

import re

from tests.workflows.lammps import inputs
from tests.workflows.lammps.inputs import PAIR, Report, assert_as_stock, box_of, report, salt

NOTE_MEMORY = "shell 'grep VmPeak /proc/$PPID/status >> memory'\n"


def test_the_pair_style_asks_for_no_table_of_atoms_by_pairs(folder, oracle):
    """For these 10,368 atoms ML-IAP's would take 14 GB, which a large host grants untouched."""
    text = box_of(salt()) + PAIR + report("small") + NOTE_MEMORY
    text += "replicate 6 9 12\n" + report("large") + NOTE_MEMORY
    assert "as a fix" not in inputs.run(folder, text, "conda", None)

    before, after = map(int, re.findall(r"\d+", (folder / "memory").read_text()))  # kB
    assert after - before < 2e6
    small, large = Report(folder, "small", salt()), Report(folder, "large", salt() * (6, 9, 12))
    assert_as_stock(small, oracle)
    assert abs(large.forces.reshape(-1, 16, 3) - small.forces).max() < 1e-4 * small.forces.max()
    assert abs(large.stress - small.stress).max() < 1e-4 * abs(small.stress).max()
