"""`distill` as a user runs it, with a tiny teacher."""

import json
import shutil
import signal
import subprocess
from functools import partial
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.build import bulk, fcc111
from ase.calculators.singlepoint import SinglePointCalculator

from mpi_train import Calculator
from mpi_train.cli.commands import distill
from mpi_train.cli.settings import read_settings
from mpi_train.workflows.distill.folder import UNFINISHED
from mpi_train.workflows.distill.given_data import Sources
from tests import jobs

pytestmark = pytest.mark.xdist_group("distillation")
DISTILL = ["distill", "--load_model_path", "results", "--save_path", "student"]
QUICK = [*DISTILL, "--units", 4, "--cutoff", 3.5, "--batch_size", 24, "--epochs", 2]
EXACT = [*QUICK, "--dtype", "float64", "--balance", "edges", "--test_data_path", "test.xyz"]
EXACT += ["--structures", 60]
LABELLED = Path("student/model_labelled.xyz")


def copy_inputs(source, folder):
    (folder / "results").mkdir()
    for name in ("train.xyz", "test.xyz", "results/best_model.pth"):
        shutil.copy(source / name, folder / name)
    return folder


@pytest.fixture(scope="module")
def unbroken(reference, tmp_path_factory):
    folder = copy_inputs(reference, tmp_path_factory.mktemp("unbroken"))
    jobs.run(folder, EXACT)
    return folder


@pytest.fixture
def inputs(reference, tmp_path, monkeypatch):
    monkeypatch.chdir(copy_inputs(reference, tmp_path))
    return tmp_path


@pytest.fixture
def finished(inputs, unbroken):
    shutil.copytree(unbroken / "student", inputs / "student")
    return inputs


def assert_as_unbroken(folder, unbroken, tolerance):
    assert (folder / LABELLED).read_bytes() == (unbroken / LABELLED).read_bytes()
    jobs.assert_same_run(folder / "student", unbroken / "student", tolerance)
    summary = jobs.summary(folder / "student")
    assert summary["status"] == "finished" and "phase" not in summary
    assert summary["test"] == pytest.approx(jobs.summary(unbroken / "student")["test"])
    assert not list(folder.glob("student.old*"))


def signalled(work, session, *arguments):
    session.stop.signal_name = "SIGUSR1"
    return work(session, *arguments)


def batches_done():
    path = Path("student/distillation.json")
    return json.loads(path.read_text())["batches"] if path.exists() else 0


def test_stock_agrees_with_the_labels_and_with_both_models_scores(stock, unbroken):
    frames = ase.io.read(unbroken / LABELLED, ":", parallel=False)
    assert 45 < len(frames) <= 60  # so weak a teacher lets some atoms collapse
    periodic = next(atoms for atoms in frames if atoms.pbc.all())
    expected = stock.calculate(unbroken / "results/best_model.pth", periodic)
    np.testing.assert_allclose(periodic.get_forces(), expected.get_forces(), atol=1e-4)
    np.testing.assert_allclose(periodic.get_stress(), expected.get_stress(), atol=1e-5)
    assert periodic.get_potential_energy() == pytest.approx(expected.get_total_energy(), abs=1e-3)

    test = ase.io.read(unbroken / "test.xyz", ":", parallel=False)
    scored = jobs.summary(unbroken / "student")["distillation"]["models"]
    for role, folder in (("teacher", "results"), ("student", "student")):
        calculator = stock.calculate(unbroken / folder / "best_model.pth", periodic).calc
        errors = np.vstack([calculator.get_forces(a.copy()) - a.get_forces() for a in test])
        found = scored[role]["errors"]["test"]["mae_f"]
        assert found == pytest.approx(np.abs(errors).mean(), rel=1e-3)
    assert scored["student"]["parameters"] < scored["teacher"]["parameters"]


def test_the_report_sets_speed_against_error(unbroken):
    text = (unbroken / "student/report.html").read_text("utf-8")
    assert "atoms per second" in text
    comparison = jobs.summary(unbroken / "student")["distillation"]
    assert f"{comparison['speed_up']:.1f} times as fast" in text and "model-labelled" in text
    for model in comparison["models"].values():
        assert f"{1e3 * model['errors']['test']['mae_f']:.3f}" in text


def test_the_labels_are_not_taken_for_dft(cli, finished):
    output = cli(*jobs.TINY, "--train_data_path", LABELLED, "--save_path", "other", status=2)
    assert "prediction of mpi_train" in output


def test_two_ranks_give_the_same_student_and_only_one_has_the_files(inputs, unbroken):
    (inputs / "empty").mkdir()
    others = ["-np", "1", "--wdir", str(inputs / "empty"), *jobs.command(EXACT)[4:]]
    job = subprocess.run(
        [*jobs.command(EXACT, ranks=1), ":", *others],
        env=jobs.job_environment(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert job.returncode == 0, job.stdout + job.stderr
    assert jobs.summary("student")["ranks"] == 2 and not list((inputs / "empty").iterdir())
    assert_as_unbroken(inputs, unbroken, tolerance=1e-7)


def test_a_run_goes_on_after_a_signal_in_each_phase(cli, inputs, unbroken, monkeypatch):
    job = jobs.start(inputs, EXACT)
    jobs.wait_for(batches_done, job)
    job.send_signal(signal.SIGTERM)
    assert "generated structures are saved" in jobs.finish(job, status=75)
    assert jobs.summary("student")["status"] == "stopped"
    with Path("student", UNFINISHED).open("ab") as stream:
        stream.write(b"27\nLattice=")  # as a kill in the middle of a write leaves it

    for module, name in ((distill.train, "run"), (distill, "compare")):
        with monkeypatch.context() as patch:
            patch.setattr(module, name, partial(signalled, getattr(module, name)))
            assert "Stopped by SIGUSR1" in cli(*EXACT, status=75)
        assert jobs.summary("student")["status"] == "stopped"
    assert "already finished" in cli(*EXACT)
    assert_as_unbroken(inputs, unbroken, tolerance=0)


def test_every_job_advances_under_max_time_and_lost_frames_are_made_again(cli, inputs, unbroken):
    for done in (1, 2):
        assert "Stopped by --max_time" in cli(*EXACT, "--max_time", 0.001, status=75)
        assert batches_done() == done
    Path("student", UNFINISHED).write_bytes(b"27\n")
    shutil.move("results", "moved")
    cli(*("moved" if word == "results" else word for word in EXACT))
    assert_as_unbroken(inputs, unbroken, tolerance=0)


def test_more_epochs_continue_with_the_stored_settings(cli, finished):
    output = cli(*DISTILL, "--epochs", 3)
    assert "Generating" not in output and len(jobs.history("student")) == 3
    summary = jobs.summary("student")
    assert "test" not in summary and summary["distillation"]["models"]["student"]["errors"]["train"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--structures", 90], "--structures was 60 and is now 90"),
        (["--train_data_path", "test.xyz"], "structures of --train_data_path have changed"),
        (["--load_model_path", "results"], "is not its teacher"),
        (["--units", 6], "--units was 4 and is now 6"),
        (["--save_path", "results", "--overwrite"], "would be replaced by the student's run"),
        (["--train_data_path", LABELLED, "--overwrite"], "would be replaced by the student's run"),
        (["--threebody_cutoff", 9, "--overwrite"], "must not exceed the cutoff"),
        (["--test_data_path", "cell.xyz", "--overwrite"], "has no labels to score"),
        (["--train_data_path", "iron.xyz", "--overwrite"], "unseen_elements"),
    ],
)
def test_a_refusal_changes_nothing(cli, finished, flags, words):
    def contents():
        return {path: path.read_bytes() for path in finished.glob("*/[!.]*")}

    ase.io.write("cell.xyz", bulk("Cu"), parallel=False)
    ase.io.write("iron.xyz", bulk("Fe"), parallel=False)
    before = contents()
    assert words in cli(*QUICK, *flags, status=2)
    assert contents() == before


def test_a_refusal_to_continue_sets_the_status_of_a_stopped_run(cli, inputs):
    cli(*EXACT, "--max_time", 0.001, status=75)
    cli(*EXACT, "--seed", 1, status=2)
    summary = jobs.summary("student")
    assert summary["status"] == "failed" and "--seed was" in summary["message"]


@pytest.mark.parametrize("option", ["--train_data_path", "--valid_data_path"])
def test_labels_that_train_refuses_are_refused_before_any_structure_is_made(cli, inputs, option):
    frames = ase.io.read("train.xyz", ":", parallel=False)
    ase.io.write("bare.xyz", [atoms.copy() for atoms in frames], parallel=False)
    for atoms in frames:
        atoms.calc.results["energy"] += 2.0 * len(atoms)
    ase.io.write("other_code.xyz", frames, parallel=False)
    bare = ["--train_data_path", "bare.xyz"]  # beside the labelled files, or alone
    output = cli(*QUICK, *bare, option, "train.xyz", "other_code.xyz", status=2)
    assert "--accept energy_offsets" in output and not Path("student").exists()
    assert "Left out" not in output  # structures without labels are varied too


def test_a_student_is_judged_on_frames_that_were_not_varied(cli, inputs, monkeypatch):
    teacher, frames = Calculator("results"), []
    for seed in range(11):  # the teacher is exact on these, and the last is of a rare kind
        frames.append(atoms := bulk("Cu", a=3.6 + seed / 100, cubic=True))
        atoms.rattle(0.05, seed)
        atoms.info["config_type"] = "rare" if seed == 10 else "usual"
        atoms.calc = SinglePointCalculator(atoms, forces=teacher.get_forces(atoms.copy()))
    ase.io.write("train.xyz", frames, parallel=False)
    varied = []
    monkeypatch.setattr(
        distill, "Sources", lambda own, seed: varied.append(own) or Sources(own, seed)
    )
    for _ in range(2):
        cli(*QUICK, "--structures", 24)
        summary = jobs.summary("student")
        assert sum("the student's force MAE" in warning for warning in summary["warnings"]) == 1
    (held,) = set(range(11)) - set(varied[0].rows)
    error = np.abs(
        Calculator("student").get_forces(frames[held].copy()) - frames[held].get_forces()
    )
    found = summary["distillation"]["models"]["student"]["errors"]["valid"]["mae_f"]
    assert held != 10 and found == pytest.approx(error.mean(), rel=1e-3)
    page = Path("student/report.html").read_text("utf-8")
    assert "finished with" in page and "labels.The" not in page


@pytest.mark.parametrize("name", ["distill_labelling", "distill_training"])
def test_what_release_0_2_left_half_done_keeps_its_frames(cli, tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(jobs.REPOSITORY / "tests/stored/0.2.0", tmp_path / "stored"))
    before = next(Path(name).glob("*model_labelled.xyz*")).read_bytes()
    cli(*json.loads(Path(name, "command.json").read_text()), "--save_path", name)
    assert Path(name, LABELLED.name).read_bytes().startswith(before)
    summary = jobs.summary(name)
    assert summary["status"] == "finished" and summary["distillation"]["against_teacher"]


def test_another_run_is_not_taken_over(cli, inputs):
    shutil.copytree("results", "student")
    assert "no distillation to continue" in cli(*QUICK, status=2)


def test_unlabelled_cells_and_a_committee_overwrite_a_run(cli, finished, unbroken):
    slab = fcc111("Cu", (2, 2, 2), vacuum=2.0)
    slab.info.clear()
    ase.io.write("cells.xyz", [bulk("Cu"), slab], parallel=False)
    second = unbroken / "student"
    flags = ["--train_data_path", "cells.xyz", "--load_model_path", second, "--structures", 24]
    cli(*QUICK, "--mirror_path", "mirror")  # which must not bring the old run back
    cli(*QUICK, *flags, "--overwrite", "--mirror_path", "mirror")
    assert not Path("student/.overwrite_pending").exists()
    aside = Path("student.old-1", LABELLED.name)
    assert aside.read_bytes() == (unbroken / LABELLED).read_bytes()
    assert "Your structures have no labels" in Path("student/report.html").read_text()
    assert any("off the teacher's" in warning for warning in jobs.summary("student")["warnings"])
    atoms = ase.io.read(LABELLED, parallel=False)
    expected = Calculator(["results", second]).get_forces(atoms.copy())
    np.testing.assert_allclose(atoms.get_forces(), expected, atol=1e-5)


def test_the_teachers_settings_file_gives_only_the_data_and_how_to_read_it(inputs):
    settings = "train_data_path = 'dft.xyz'\nenergy_key = 'total'\nlr = 1e-5\nepochs = 500\n"
    Path("mpi_train.toml").write_text(settings)
    config = read_settings("distill", DISTILL[1:])
    assert (config.train_data_path, config.energy_key) == (("dft.xyz",), "total")
    training = config.for_training(LABELLED, 5.0, 4.0)
    assert training.energy_key == "energy" and training.lr is None and training.epochs < 500
