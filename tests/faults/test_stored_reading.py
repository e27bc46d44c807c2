"""A run of release 0.1.0 whose data is now read differently.

Its folder has a band run, a zero stress, a free energy, two charges, a frame that was skipped for
its NaN stress, and a JSON file that was passed over. `expected` is from the release's own run.
"""

import shutil

import numpy as np

from tests import jobs
from tests.faults.test_stored_runs import STORED

BAND_RUN = (-0.75, -1.25)  # eV/atom


def test_it_continues_with_its_own_validation_frames(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "format_1_other_reading", tmp_path / "copy"))
    assert "Continuing after 0 epochs and 1 steps" in cli()
    then, now = (np.loadtxt(f"{name}/energy_test.out")[:, 1] for name in ("expected", "results"))
    np.testing.assert_allclose(now, then[~np.isin(then, BAND_RUN)], atol=0.003)
    warnings = jobs.summary("results")["warnings"]
    changes = " ".join(warning for warning in warnings if "read differently" in warning)
    for part in ("ICHARG = 11", "stress of zeros", "'free_energy'", "more.json"):
        assert part in changes
    assert any("a new one would be refused" in warning for warning in warnings)

    # An option that the release lacked can be given once, and is then kept.
    cli("--epochs", 3, "--stress_order", "vasp")
    assert "--stress_order was vasp" in cli("--epochs", 4, "--stress_order", "lammps", status=2)
    assert "--accept charge_or_spin" in cli("--overwrite", status=2)
