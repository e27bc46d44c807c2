"""What `learn` makes of labels: mixed ones are refused, and none that is paid for is lost."""

import json
import os
import shutil
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import units
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator

from mpi_train import Calculator
from mpi_train.data.readers.labels import Labeller as KeyReader
from mpi_train.startup.earlier_frames import CORRECTED_SINCE_0_2
from mpi_train.workflows.learn import exploration
from mpi_train.workflows.learn.labeller import Labeller
from mpi_train.workflows.learn.supervisor import OUTCOME
from mpi_train.workflows.learn.surprises import Surprise, absurd_offset
from tests import jobs
from tests.workflows.learn import loops

pytestmark = pytest.mark.xdist_group("labels")
SAMPLES = jobs.REPOSITORY / "tests/stored/0.2.0"
QUICK = ["--epochs", 1, "--final_epochs", 0, "--md_steps", 6, "--dtype", "float32"]


def labelled_by_emt(atoms, shift=0.0, stress_factor=1.0, **info):
    """`shift` is in eV/atom."""
    atoms, emt = atoms.copy(), EMT()
    atoms.info = info
    atoms.calc = SinglePointCalculator(
        atoms,
        energy=emt.get_potential_energy(atoms) + shift * len(atoms),
        forces=emt.get_forces(atoms),
        stress=emt.get_stress(atoms) * stress_factor,
    )
    return atoms


class Code:
    """Takes the labeller's place in this process, which saves a second a label."""

    def __init__(self):
        self.paid, self.settings, self.times_out = [], {}, lambda folder: False

    def compute(self, folder, name="label.xyz", **settings):
        folder = Path(folder)
        asked = ase.io.read(folder.parents[1] / "selected.xyz", int(folder.name), parallel=False)
        labelled_by_emt(asked, **self.settings | settings).write(folder / name, parallel=False)

    def start(self, labeller, index):
        folder = labeller.folders[index]
        folder.mkdir(parents=True)
        self.paid.append(folder)
        if not (is_late := self.times_out(folder)):
            self.compute(folder)
        outcome = {"status": -15 * is_late, "timed_out": is_late, "seconds": 0}
        (folder / OUTCOME).write_text(json.dumps(outcome))
        os.utime(folder / OUTCOME, (0, 0))
        labeller._keep(index, labeller._result_of(index))


@pytest.fixture
def code(monkeypatch):
    code = Code()
    monkeypatch.setattr(Labeller, "_start", lambda *arguments: code.start(*arguments))
    return code


@pytest.fixture
def learn(tmp_path, monkeypatch, cli, code):
    monkeypatch.chdir(tmp_path)
    words = [*loops.prepare(tmp_path), *QUICK]
    return lambda *flags, status=0: cli(*words, *flags, status=status)


def write_given(name, seeds, **settings):
    frames = [ase.io.read("cell.xyz", parallel=False) for _ in seeds]
    for atoms, seed in zip(frames, seeds, strict=True):
        atoms.rattle(0.03, seed=seed)
    ase.io.write(name, [labelled_by_emt(atoms, **settings) for atoms in frames], parallel=False)


def trained_on(run):
    """The labellers' folders that a training has seen."""
    paths = Path(run).parent.glob("[tv]*.xyz")
    frames = [atoms for path in paths for atoms in ase.io.read(path, ":", parallel=False)]
    return sorted(atoms.info["label_folder"].removeprefix("rounds/") for atoms in frames)


def warnings():
    return "\n".join(jobs.summary("results")["warnings"])


@pytest.mark.parametrize(
    ("first", "second", "doubt"),
    [
        ({}, {"shift": 0.3}, "energy_offsets"),
        ({"functional": "PBE"}, {"functional": "SCAN"}, "mixed_settings"),
        ({"charge": 0}, {"charge": 1}, "charge_or_spin"),
    ],
)
def test_given_labels_are_refused_as_by_train_before_any_work(learn, code, first, second, doubt):
    write_given("a.xyz", range(6), **first)
    write_given("b.xyz", range(6, 12), **second)
    output = learn("--train_data_path", "a.xyz", "b.xyz", status=2)
    assert f"--accept {doubt}" in output and "a.xyz" in output and "b.xyz" in output
    assert not code.paid and not list(Path("results").glob("rounds/*"))


def test_offset_per_file_shifts_each_given_file_and_each_round(learn, code, cli):
    write_given("a.xyz", range(8))
    write_given("b.xyz", range(8, 14), shift=0.5)
    code.settings = {"shift": -3.0}
    learn("--train_data_path", "a.xyz", "b.xyz", "--offset_per_file", "--rounds", 1)
    model = Calculator("results/best_model.pth")
    for atoms in loops.labelled("results"):
        error = model.get_potential_energy(atoms) - EMT().get_potential_energy(atoms.copy())
        assert abs(error) / len(atoms) < 0.05

    learn("--train_data_path", "a.xyz", "b.xyz", "--rounds", 1)  # repeated without the flag
    again = ["--train_data_path", "results/labelled.xyz", "--save_path", "again", "--epochs", 1]
    again += ["--load_model_path", "results/best_model.pth"]
    assert "an energy offset of its own" in cli(*again, status=2)
    cli(*again, "--offset_per_file")
    assert jobs.summary("again")["best"]["train_mae_e"] < 0.05


def test_a_length_unit_for_the_labels_does_not_shrink_the_structure(learn, code):
    assert "cell.xyz states no unit" in learn("--length_unit", "Bohr", status=2)
    assert not code.paid
    cell = ase.io.read("cell.xyz", parallel=False)
    code.settings = {"length_unit": "A", "forces_unit": "eV/A", "stress_unit": "eV/A^3"}
    cell.info["length_unit"] = "A"
    cell.write("cell.xyz", parallel=False)
    learn("--length_unit", "Bohr", "--rounds", 1)
    assert loops.labelled("results")[0].get_volume() == pytest.approx(cell.get_volume())


def test_a_changed_labeller_is_refused_and_loses_no_label(learn, code):
    usual = code.settings = {"xc": "PBE", "charge": 0}
    flags = ["--load_model_path", SAMPLES / "start.pth"]  # which, unlike the usual one, has skill
    learn(*flags, "--rounds", 1, "--labels_per_round", 3)
    changes = [
        ({"shift": 0.3}, "energy_offsets"),
        ({"shift": -3.0}, "energy_offsets"),
        ({"charge": 1}, "charge_or_spin"),
        ({"xc": "SCAN"}, "mixed_settings"),
    ]
    for attempt, (change, doubt) in enumerate(changes):
        if attempt:  # as the message advises
            shutil.move("results/rounds/2/labels", f"refused-{attempt}")
        code.settings, code.paid = usual | change, []
        output = learn(*flags, status=2)
        assert f"--accept {doubt}" in output and "No label is lost" in output
        assert jobs.summary("results")["status"] == "failed" and len(loops.labelled("results")) == 3
    learn(*flags, "--accept", doubt)
    assert len(loops.labelled("results")) == 5 and len(code.paid) == 2
    assert jobs.summary("results")["accepted"] == [doubt] and f"Accepted as {doubt}" in warnings()


def test_a_small_round_is_refused_if_the_stress_unit_is_not_its_own(learn, code):
    flags = ["--load_model_path", SAMPLES / "start.pth", "--labels_per_round", 3]
    code.settings = {"stress_factor": 1 / units.GPa}
    learn(*flags, "--rounds", 1, "--stress_unit", "GPa")
    code.settings = {}
    assert "GPa does not hold" in learn(*flags, "--stress_unit", "GPa", status=2)
    learn(*flags)
    assert len(code.paid) == 6
    for atoms in loops.labelled("results"):
        np.testing.assert_allclose(atoms.get_stress(), EMT().get_stress(atoms.copy()), atol=1e-7)


def test_an_offset_is_seen_in_a_composition_next_to_the_earlier_ones():
    def label(formula, error=0.0, density=0.085):
        return Surprise(formula, formula, density, error, 0.01, 0.01, 1.0, False)

    earlier = [label("Cu7Ni"), label("CuNi")]
    assert "+0.2 eV/atom" in absurd_offset([label("Cu", 0.2)], earlier)
    for true_difference in (label("Cu", 0.1), label("Ni", 0.2), label("Cu", 0.2, density=0.04)):
        assert not absurd_offset([true_difference], earlier)
    assert not absurd_offset([label("Cu", 0.2)], earlier[:1])  # which fixes no energy of Cu


def test_given_forces_imply_no_energies(learn, code):
    write_given("a.xyz", range(6), shift=-3.0)
    frames = ase.io.read("a.xyz", ":", parallel=False)
    for atoms in frames[:3]:
        del atoms.calc.results["energy"]
    for atoms in frames[3:]:
        atoms.symbols = "Cu4"
    frames[3:] = [labelled_by_emt(atoms) for atoms in frames[3:]]
    ase.io.write("a.xyz", frames, parallel=False)
    code.settings = {"shift": -3.0}
    learn("--train_data_path", "a.xyz", "--rounds", 1)


def test_hotter_and_denser_rounds_are_not_taken_for_another_labeller(learn, code):
    code.settings = {"shift": -4.0}
    output = learn("--rounds", 1, "--labels_per_round", 3, "--temperature", 100)
    learn("--rounds", 2, "--temperature", 3000, "--md_steps", 40)
    learn("--rounds", 3, "--temperature", 2000, "--pressure", 20, "--md_steps", 20)
    first = loops.rounds("results")[0]
    assert first["new_mae_e"] < 0.05 and first.get("new_rmse_v") != 0
    assert f"{1e3 * first['valid_rmse_e']:.1f}" in output.partition("meV/atom:")[2]


def test_a_finished_loop_takes_in_what_it_left_out_once_the_cause_is_mended(learn, code):
    compute = code.compute

    def with_an_early_stage(folder):
        compute(folder)
        if folder.name != "0":
            compute(folder, "early.xyz", shift=0.1)

    code.compute = with_an_early_stage
    flags = ["--rounds", 1, "--labels_per_round", 3, "--final_epochs", 1]
    learn(*flags)
    assert len(loops.labelled("results")) == 1 and warnings().count("is left out") == 2
    before = Path("results/best_model.pth").read_bytes()
    learn(*flags, "--label_file", "label.xyz")
    assert trained_on("results/rounds/1/final") == [f"1/labels/{index}" for index in range(3)]
    assert len(code.paid) == 3 and "is left out" not in warnings()
    assert Path("results/rounds/1/superseded-1/final/best_model.pth").read_bytes() == before
    assert Path("results/best_model.pth").read_bytes() != before
    assert Path("results/rounds/1/labels/1/early.xyz").exists()
    learn(*flags)
    assert not Path("results/rounds/1/superseded-2").exists()


def test_a_late_result_joins_the_next_training_in_the_units_of_its_own_round(learn, code):
    late = Path("results/rounds/1/labels/1")
    code.times_out = lambda folder: folder == late
    learn("--rounds", 1, "--labels_per_round", 3)
    code.compute(late, shift=0.01)  # the first stage of its job
    code.settings = {"stress_factor": 1 / units.GPa}
    flags = ["--rounds", 2, "--labels_per_round", 1, "--stress_unit", "GPa"]
    learn(*flags)
    assert "1/labels/1" in trained_on("results/rounds/2/training") and len(code.paid) == 4
    code.compute(late, stress_factor=1)
    learn(*flags)
    for atoms in loops.labelled("results"):
        right = labelled_by_emt(atoms)
        assert atoms.get_potential_energy() == pytest.approx(right.get_potential_energy())
        np.testing.assert_allclose(atoms.get_stress(), right.get_stress(), atol=1e-7)

    learn(*flags)
    assert not list(Path("results").glob("rounds/*/superseded-2"))

    shutil.move("results", "first")
    learn(*flags, "--train_data_path", "first/labelled.xyz", "--target_error", 1e3)
    for ours, theirs in zip(*map(loops.labelled, ("results", "first")), strict=True):
        np.testing.assert_allclose(ours.get_stress(), theirs.get_stress(), atol=1e-7)


def test_a_late_result_of_other_settings_stays_out_and_stops_nothing(learn, code):
    code.settings, code.times_out = {"xc": "PBE"}, lambda folder: folder.name == "2"
    flags = ["--rounds", 1, "--labels_per_round", 3]
    learn(*flags)
    code.compute("results/rounds/1/labels/2", xc="LDA")
    learn(*flags)
    assert len(loops.labelled("results")) == 2 and "--accept mixed_settings" in warnings()
    assert not list(Path("results").glob("rounds/1/superseded-*"))


def test_the_trainings_warnings_reach_the_log_the_summary_and_the_top_of_the_report(learn):
    learn("--rounds", 1, "--final_epochs", 1, "--lr", 0.3)
    own = jobs.summary("results/rounds/1/final")["warnings"]
    assert any("No epoch has beaten" in text for text in own)
    log, page = (Path("results", name).read_text() for name in ("learn.log", "report.html"))
    assert all(text in warnings() and text in log for text in own)
    assert "rounds/1/final, which goes on from the model before it: " in warnings()
    assert page.index("No epoch has beaten") < page.index("Rounds: 1")


def test_an_unexpected_error_ends_the_loop_as_failed_where_its_folder_is(learn, monkeypatch):
    monkeypatch.setattr(exploration, "simulate", lambda *_: Path("results").rename("new") and 1 / 0)
    learn(status=1)
    summary = jobs.summary("new")
    assert summary["status"] == "failed" and "ZeroDivisionError" in summary["message"]


@pytest.fixture
def stored(tmp_path, monkeypatch, cli, code):
    """Repeats the command of a loop that release 0.2.0 stopped in round 1's training."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SAMPLES / "learn", "results", symlinks=True)
    for path in filter(Path.is_file, SAMPLES.iterdir()):
        shutil.copy(path, ".")
    words = json.loads(Path("results/command.json").read_text())
    return lambda: cli(*words, "--rounds", 1, "--final_epochs", 0)


def test_labels_that_an_earlier_release_misread_are_corrected(stored, code, monkeypatch):
    before, label = loops.labelled("results"), KeyReader.label

    def corrected_reader(self, frame, *arguments):
        label(self, frame, *arguments)
        path, number, _ = frame.origin
        if path.endswith("labels/0/label.xyz") or (path, number) == ("train.xyz", 2):
            frame.forces = 1.01 * frame.forces
        elif path.endswith("labels/1/label.xyz") or (path, number) == ("train.xyz", 0):
            self.report.discard(frame, "it is biased")

    monkeypatch.setattr(KeyReader, "label", corrected_reader)
    monkeypatch.setitem(CORRECTED_SINCE_0_2, "extxyz", "the forces")
    stored()
    after = loops.labelled("results")
    factors = [1, 1.01, *[1] * (len(after) - 3), 1.01]
    for old, new, factor in zip(before[1:-1], after, factors, strict=True):
        np.testing.assert_allclose(new.get_forces(), factor * old.get_forces(), atol=1e-7)
        assert new.info["split"] == old.info["split"] and new.info["energy_unit"] == "eV"
    assert all(Path(f"results/rounds/{number}/superseded-1").exists() for number in (0, 1))
    stored()
    assert warnings().count("misread 2 of the labels") == 2 and not code.paid


def test_a_stored_loop_with_mixed_settings_goes_on_with_a_warning(stored):
    for index, functional in enumerate(("PBE", "LDA")):
        path = Path(f"results/rounds/1/labels/{index}/label.xyz")
        path.write_text(path.read_text().replace(" energy=", f" xc={functional} energy="))
    shutil.rmtree("results/rounds/1/training")
    stored()
    assert "mixes levels of theory" in warnings() and "A new loop would refuse" in warnings()
