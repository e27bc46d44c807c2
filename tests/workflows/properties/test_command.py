"""`properties` as a user runs it, with small models of copper."""

import json
import shutil
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT

from mpi_train.workflows.properties import calculation
from mpi_train.workflows.properties.models import models_to_compare
from tests import jobs
from tests.report.browser import chromium, open_report

QUICK = ["properties", "--supercell_width", 4, "--md_steps", 20, "--temperature", 300]
COPPER = [*QUICK, "--structure_path", "Cu.cif"]
TUNING = ["--epochs", 1, "--optimizer", "adam", "--lr", 1e-4]


@pytest.fixture
def folder(trained_example, tmp_path, monkeypatch):
    """The working directory, with a run in `first`, a few of its frames and Cu.cif."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained_example / "results", "first")
    frames = ase.io.read(trained_example / "train.xyz", ":6", parallel=False)
    ase.io.write("train.xyz", frames, parallel=False)
    bulk("Cu", a=3.6, cubic=True).write("Cu.cif", parallel=False)
    return tmp_path


def results(folder="properties"):
    return json.loads(Path(folder, "properties.json").read_text())["models"]


def test_the_page_sets_a_committee_beside_its_start_and_keeps_text_as_text(cli, folder):
    committee = ["--population_mode", "committee", "--population", 2]
    cli("--load_model_path", "first", *TUNING, *committee, "--save_path", "<b>钼")
    Path("Cu.cif").rename("<i>.cif")
    files = ["--load_model_path", "<b>钼", "--structure_path", "<i>.cif"]
    cli(*QUICK, *files, "--reference", "c44＝75.4")

    tuned, start = results()
    assert (tuned["start"], start["is_start"], start["name"]) == (1, True, "first/best_model.pth")
    assert tuned["missing"] == start["missing"] == {}
    by_member = [member["elastic_tensor"][3][3] for member in tuned["members"]]
    mean, spread = tuned["elastic_tensor"][3][3], tuned["spread"]["elastic_tensor"][3][3]
    assert (mean, spread) == pytest.approx((np.mean(by_member), np.std(by_member)))
    with chromium() as browser:
        text = open_report(browser, folder / "properties", "properties.html")
        assert not browser.execute_script("return document.querySelector('body b, body i')")
        legend = "return document.querySelector('.legendtext').textContent"
        assert browser.execute_script(legend) == "<b>钼"
    assert f"C44\tGPa\t{mean:.1f} ± {spread:.1f}\t{start['elastic_tensor'][3][3]:.1f}\t75.4" in text
    assert "from <i>.cif" in text and "first (start)" in text and "C55" not in text


def test_three_ranks_give_the_numbers_of_one(cli, folder):
    arguments = [*COPPER, "--load_model_path", "first", "first/last_model.pth"]
    cli(*arguments)
    jobs.run(folder, [*arguments, "--output", "three"], ranks=3)
    assert results("three") == results() and results()[1]["energy_drift"] is not None


def test_a_start_is_known_by_its_content(cli, folder):
    cli("--load_model_path", "first", *TUNING, "--save_path", "second")
    assert [model.start for model in models_to_compare(["first", "second"])] == [None, 0]
    assert len(models_to_compare(["second"], with_starts=False)) == 1
    shutil.copy("second/last_model.pth", "first/best_model.pth")
    (alone,) = models_to_compare(["second"])
    assert alone.start is None and "was not found" in alone.notes[0]


@pytest.mark.parametrize("crystal", ["Cu.cif", None])
def test_a_slabs_atom_goes_to_the_crystal(cli, folder, monkeypatch, crystal):
    monkeypatch.setattr(calculation.Calculator, "for_models", lambda *_: EMT())
    fcc111("Cu", (1, 1, 3), vacuum=8, periodic=True).write("slab.vasp", parallel=False)
    skip = ["--skip", "hot_run", "equation_of_state", "elastic_tensor", "phonons"]
    files = ["--structure_path", "slab.vasp", *filter(None, [crystal])]
    output = cli(*QUICK, *skip, *files, "--load_model_path", "first")
    slab, in_crystal = results()[0], EMT().get_potential_energy(bulk("Cu", a=3.59))
    expected = slab["vacancies"]["Cu"]["removal_energy"] + in_crystal
    assert slab["vacancy_energy"]["Cu"] == pytest.approx(expected, abs=1e-3)
    assert f"atom goes to: {crystal or 'Cu in Fm-3m'}" in output


def test_what_has_no_value_is_said(cli, folder):
    dimer = molecule("H2", cell=[12] * 3, pbc=True)
    dimer.symbols[:], dimer.positions = "Cu", 3.2 * dimer.positions
    dimer.write("dimer.vasp", parallel=False)
    bulk("Si").write("Si.xyz", parallel=False)
    output = cli(*COPPER, "dimer.vasp", "Si.xyz", "--load_model_path", "first", "--relax_steps", 1)
    copper, dimer, silicon = results()
    assert "did not converge in 1 steps" in copper["missing"]["relaxation"]
    assert dimer["missing"]["elastic_tensor"] == "A molecule has no elastic tensor."
    assert "Si.xyz has Si, but the model is trained only on" in silicon["missing"]["relaxation"]
    for key in ("cell_lengths", "elastic_tensor", "lowest_phonon", "vacancy_energy"):
        assert copper[key] is dimer[key] is silicon[key] is None
    for said in (output, Path("properties/properties.html").read_text()):
        assert "did not converge" in said and "A molecule has no" in said and "has Si" in said
        assert "needs the relaxed" not in said  # of each property, which would drown the cause


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["Cu.cif", "--reference", "C44=109GPa"], "without a unit"),
        (["Cu.cif", "--reference", "vacancy_Mo=1"], "nearest one is vacancy_Cu"),
        (["Cu.cif", "--reference", "surface_110=1"], "The known ones are a, b"),
        (["Cu.cif", "Si.xyz", "--reference", "a=1"], "fits 2 of the structures"),
        (["Cu.cif", "--skip", "phonon"], "nearest known one is phonons"),
        (["Cu.cif", "--output", "Si.xyz"], "it is a file"),
        (["Si.xyz"], "--accept unseen_elements"),
        (["many.xyz"], "more than 32 structures"),
    ],
)
def test_bad_input_is_refused_before_any_work(cli, folder, words, message):
    bulk("Si").write("Si.xyz", parallel=False)
    ase.io.write("many.xyz", [bulk("Cu")] * 33, parallel=False)
    output = cli(*QUICK, "--load_model_path", "first", "--structure_path", *words, status=2)
    assert message in output and not Path("properties").exists()


def test_a_missing_extra_is_named(cli, folder, monkeypatch):
    monkeypatch.setattr(calculation, "EXTRA", ("spglib", "no_such_package"))
    assert "`pip install no_such_package`" in cli(*COPPER, "--load_model_path", "first", status=2)
