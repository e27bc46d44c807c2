"""Stored runs whose data is now read differently."""

import json
import shutil
from pathlib import Path

import ase.io
import numpy as np
import pytest

from mpi_train.data import loading
from mpi_train.run_folder.checkpoints import read_checkpoint
from mpi_train.training.job import Job
from tests import jobs
from tests.startup.test_stored_runs import STORED

BAND_RUN = (-0.75, -1.25)  # eV/atom


def test_a_run_of_the_first_release_continues_with_its_own_validation_frames(
    cli, tmp_path, monkeypatch
):
    """The folder has a band run, a zero stress, a free energy, two charges, a frame that was
    skipped for its NaN stress, and a JSON file that was passed over. `expected` is 0.1.0's own run.
    """
    monkeypatch.chdir(shutil.copytree(STORED / "format_1_other_reading", tmp_path / "copy"))
    assert "Continuing after 0 epochs and 1 steps" in cli()
    then, now = (np.loadtxt(f"{name}/energy_test.out")[:, 1] for name in ("expected", "results"))
    np.testing.assert_allclose(now, then[~np.isin(then, BAND_RUN)], atol=0.003)
    warnings = jobs.summary("results")["warnings"]
    changes = " ".join(warning for warning in warnings if "read differently" in warning)
    for part in ("ICHARG = 11", "stress, which is exactly zero", "'free_energy'"):
        assert part in changes
    assert any("more.json, which only a new run would read" in warning for warning in warnings)
    # It skipped bad frames, and its log is gone, so nothing confirms the draw.
    assert any("cannot be recovered exactly" in warning for warning in warnings)
    assert any("a new one would be refused" in warning for warning in warnings)

    # An option that the release lacked can be given once, and is then kept.
    cli("--epochs", 3, "--stress_order", "vasp")
    assert "--stress_order was vasp" in cli("--epochs", 4, "--stress_order", "lammps", status=2)
    assert "--accept charge_or_spin" in cli("--overwrite", status=2)


@pytest.mark.parametrize("has_split", [True, False])
def test_a_run_of_the_second_release_goes_on_with_the_corrected_labels(
    cli, tmp_path, monkeypatch, has_split
):
    """It had read CASTEP without dispersion and without an appended run, ABACUS's forces with the
    wrong sign, and unconverged steps of pw.x as labels. It had skipped a file of CP2K's forces.
    """
    stored = STORED / "format_2_other_reading"
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    split = json.loads(Path("results/split.json").read_text())
    if not has_split:  # as when the run comes back from a mirror
        Path("results/split.json").unlink()
    # The job fails after it has written split.json in today's numbers, and before its first step.
    with monkeypatch.context() as patch:
        patch.setattr(Job, "_announce_progress", lambda job: 1 / 0)
        cli(status=1)
    output = cli()
    assert "Continuing after 1 epochs" in output and "Reference energies refitted" not in output

    for files in split.values():
        files.pop("data/unconverged.out", None)
    split["train"]["data/castep_2.castep"] = [1]  # the later of its two runs
    assert json.loads(Path("results/split.json").read_text()) == split
    summary = jobs.summary("results")
    changes = " ".join(own for own in summary["warnings"] if "read differently" in own)
    for part in ("left-handed", "dispersion", "did not converge", "would read more frames"):
        assert part in changes
    assert summary["best"]["epoch"] > 1 and "cannot be recovered" not in str(summary["warnings"])
    assert read_checkpoint(Path("results")).identity.review["energy_outliers"]

    predicted, labels = np.loadtxt("results/energy_train.out").T
    assert labels[0] == pytest.approx((-214.1 + 0.002 - 0.65) / 2, abs=1e-3)
    assert np.median(abs(predicted - labels)) < 0.1  # against an offset of 0.325 eV/atom


def test_a_later_change_of_a_reader_needs_no_knowledge_of_the_earlier_one(
    cli, workspace, monkeypatch
):
    """The new reader gives a further frame first, corrects one, and takes all validation labels."""
    frames = ase.io.read("train.xyz", ":", parallel=False)
    ase.io.write("all.xyz", [ase.io.read("test.xyz", 0, parallel=False), *frames], parallel=False)
    Path("test.xyz").unlink()
    command = [*jobs.EXACT, "--train_data_path", "all.xyz", "--valid_fraction", 0.2, "--epochs", 2]
    read_frames = loading.read_frames

    def earlier(*arguments, **options):
        return (own for own in read_frames(*arguments, **options) if own.origin.frame)

    def later(*arguments, **options):
        for frame in read_frames(*arguments, **options):
            if frame.origin.frame == train[0]:
                frame.positions, frame.energy = frame.positions + 0.01, 0.25 * len(frame.numbers)
            elif frame.origin.frame in valid:
                frame.energy = frame.forces = frame.stress = None
                frame.is_left_out = True
            yield frame

    monkeypatch.setattr(loading, "read_frames", earlier)
    cli(*command, "--cache_path", "first", "--max_time", "0.001s", status=75)
    train, valid = (
        own["all.xyz"] for own in json.loads(Path("results/split.json").read_text()).values()
    )
    monkeypatch.setattr(loading, "read_frames", later)
    output = cli(*command, "--cache_path", "second")
    assert "other values, in 4 of the frames" in output and "would read more frames" in output
    assert json.loads(Path("results/split.json").read_text()) == {"train": {"all.xyz": train}}
    assert np.loadtxt("results/energy_train.out")[0, 1] == 0.25

    monkeypatch.setattr(loading, "read_frames", earlier)
    assert "model learned the old labels" in cli(*command, "--cache_path", "first")


def test_a_finished_run_keeps_the_list_of_its_models_frames(cli, workspace, monkeypatch):
    Path("test.xyz").unlink()
    command = [*jobs.EXACT, "--valid_fraction", 0.2, "--epochs", 1]
    cli(*command)
    before, read_frames = Path("results/split.json").read_text(), loading.read_frames

    def without_the_first(*arguments, **options):
        return (own for own in read_frames(*arguments, **options) if own.origin.frame)

    monkeypatch.setattr(loading, "read_frames", without_the_first)
    cli(*command, "--cache_path", "other")
    assert Path("results/split.json").read_text() == before
    (warning,) = (own for own in jobs.summary("results")["warnings"] if "old labels" in own)
    assert "no longer found" in warning
