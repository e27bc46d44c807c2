"""Labellers that fail, hang, are killed or return nonsense, and what is made of their results."""

import os
import shutil
import signal
import time
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.build import bulk, molecule
from ase.calculators.emt import EMT

from mpi_train.config.learn import LearnConfig
from mpi_train.errors import RunError
from mpi_train.records import Frame
from mpi_train.simulation.structures import frame_of
from mpi_train.workflows.learn.frames import for_the_labeller
from mpi_train.workflows.learn.labeller import Labeller
from mpi_train.workflows.learn.results import NoLabel, difference, read_label
from mpi_train.workflows.learn.surprises import absurdities, surprise_of
from tests import jobs
from tests.conftest import require
from tests.structures import SHARED_DATA


def config(command="true", **settings):
    return LearnConfig(structure_path="x", temperature="300", label_command=command, **settings)


def cell(seed=0, rattle=0.1):
    atoms = bulk("Cu", a=3.7, cubic=True) * (2, 1, 1)
    atoms.symbols[:2] = "Au"
    atoms.rattle(rattle, seed=seed)
    return atoms


def with_emt(atoms):
    atoms = atoms.copy()
    atoms.calc = EMT()
    atoms.get_forces()
    return atoms


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with_emt(cell()).write("good.xyz", parallel=False)
    return tmp_path


def test_each_bad_result_is_named_and_kept_and_costs_no_other(home):
    with_emt(cell(seed=1)).write("other.xyz", parallel=False)
    cases = {
        'cp "$LEARN_DIR/good.xyz" .; echo no memory; exit 3': "3. label.log ends with 'no memory'",
        "true": "left no file",
        'cp "$LEARN_DIR/other.xyz" .': "wrong structure",
        'head -c -150 "$LEARN_DIR/good.xyz" > cut.xyz': "cut.xyz",
        """sed 's/ energy=[^ ]*/ energy=nan/' "$LEARN_DIR/good.xyz" > nan.xyz""": "nan.xyz",
        'cp "$LEARN_DIR/good.xyz" structure.xyz; echo junk > junk.xyz': None,
    }
    for index, command in enumerate(cases):
        Path(f"{index}.sh").write_text(command)
    # Each waits until all have begun, which they do only if they run at once.
    gate = 'until [ -e ../5/.started ]; do sleep 0.05; done; sh "$LEARN_DIR/${PWD##*/}.sh"'
    labeller = Labeller(home / "$(exit) 标签", [cell()] * 6, config(gate, label_jobs=6))
    wait_until(labeller.poll)
    for index, reason in enumerate(cases.values()):
        result = labeller.results[index]
        assert reason in str(result) if reason else isinstance(result, Frame)
        assert isinstance(result, NoLabel) == bool(reason)
    assert (labeller.folders[0] / "good.xyz").exists()


@pytest.mark.parametrize("is_continued", [False, True])
def test_a_labeller_that_hangs_is_ended_with_its_children(home, is_continued):
    command = "(sleep 1000 & echo $! > child; wait)"
    if is_continued:  # after a loop that had no time limit
        Labeller(home / "labels", [cell()], config(command)).poll()
        wait_until(Path("labels/0/child").exists)
    labeller = Labeller(home / "labels", [cell()], config(command, label_timeout=2))
    wait_until(labeller.poll)
    assert "longer than --label_timeout" in str(labeller.results[0])
    state = Path("/proc", Path("labels/0/child").read_text().strip(), "stat")
    assert not state.exists() or state.read_text().split()[2] == "Z"


def test_a_job_that_outlives_its_time_limit_is_awaited_and_not_asked_for_again(home):
    settings = config("sleep 1000", label_timeout=0.1)

    def repeated():
        labeller = Labeller(home / "labels", [cell()], settings)
        wait_until(labeller.poll)
        labeller.allow_retry()
        return labeller.results[0]

    assert "longer than --label_timeout" in str(repeated())
    assert "longer than --label_timeout" in str(repeated())
    early = shutil.copy("good.xyz", "labels/0")
    os.utime(early, (0, 0))
    assert "early stage" in str(repeated())
    Path(early).touch()
    assert isinstance(repeated(), Frame)
    assert sorted(path.name for path in Path("labels").iterdir()) == [".retry", "0"]


@pytest.mark.parametrize(
    ("command", "options", "calls"),
    [
        ("exit 1", {}, 2),
        ("echo junk > junk.xyz", {}, 2),
        ('cp "$LEARN_DIR/good.xyz" .; exit 1', {}, 1),
        ('cp "$LEARN_DIR/good.xyz" .', {"label_file": "god.xyz"}, 1),
        ("""sed 's/ energy=/ dft_energy=/; s/ free_energy=/ f=/' ../../good.xyz > a.xyz""", {}, 1),
    ],
)
def test_a_round_without_a_label_asks_again_only_for_what_is_not_there(
    home, command, options, calls
):
    settings = config(f'echo >> "$LEARN_DIR/calls"; {command}', **options)
    for _ in range(2):
        labeller = Labeller(home / "labels", [cell()], settings)
        wait_until(labeller.poll)
        assert isinstance(labeller.results[0], NoLabel)
        labeller.allow_retry()
    assert Path("calls").read_text().count("\n") == calls


def continued_after_killing(home, victims, ending="", **options):
    copy = 'cp "$LEARN_DIR/good.xyz" .'
    wait = 'echo $$ $PPID >> "$LEARN_DIR/calls"; until [ -e "$LEARN_DIR/go" ]; do sleep 0.05; done'
    stages = f"{copy}; {wait}" if "late" in victims else f"{wait}; {copy}"
    settings = config(stages + ending, **options)
    first = Labeller(home / "labels", [cell()], settings)
    first.poll()
    wait_until(lambda: Path("calls").exists() and Path("calls").read_text())
    command, supervisor = map(int, Path("calls").read_text().split())
    os.kill(supervisor, signal.SIGKILL)
    if "both" in victims:
        os.killpg(command, signal.SIGKILL)
    second = Labeller(home / "labels", [cell()], settings)
    second.poll()
    Path("go").touch()
    wait_until(second.poll)
    return second.results[0]


@pytest.mark.parametrize(
    ("victims", "label_file", "calls"),
    [("supervisor", None, 1), ("both", None, 2), ("both late", "good.xyz", 1)],
)
def test_only_a_label_that_was_not_finished_is_asked_for_again(home, victims, label_file, calls):
    assert isinstance(continued_after_killing(home, victims, label_file=label_file), Frame)
    assert len(Path("calls").read_text().splitlines()) == calls
    assert Path("labels/0.interrupted-1").exists() == (calls == 2)


def test_what_a_killed_labeller_left_is_not_taken_for_its_final_result(home):
    with pytest.raises(RunError, match=r"early stage.*--label_file good\.xyz"):
        continued_after_killing(home, "both late")
    assert Path("labels/0/good.xyz").exists()


def test_a_failure_is_seen_even_if_the_supervisor_was_killed(home):
    assert "status 3" in str(continued_after_killing(home, "supervisor late", "; (exit 3)"))


def test_the_template_for_vasp_takes_no_mpirun_from_the_path(home):
    for name in ("INCAR", "KPOINTS", "POTCAR.Au", "POTCAR.Cu"):
        Path(name).write_text(name)
    script = f"bash {jobs.REPOSITORY}/scripts/labellers/vasp.sh"
    for prefix, ending in (("", "VASP was built with"), ("VASP_MPIRUN=echo", "-np 16 vasp_std")):
        labeller = Labeller(home / f"labels{len(prefix)}", [cell()], config(f"{prefix} {script}"))
        wait_until(labeller.poll)
        assert (labeller.folders[0] / "label.log").read_text().strip().endswith(ending)
    assert (labeller.folders[0] / "POTCAR").read_text() == "POTCAR.AuPOTCAR.Cu"


def test_a_code_may_turn_shift_and_reorder_a_structure_but_not_change_it():
    for asked in (cell(), for_the_labeller(molecule("CH3CH2OH"))):
        same = asked[::-1]
        same.translate((0.3, 5, -9))
        same.rotate(40, (1, 2, 3), rotate_cell=True)
        same.pbc = True  # as after a POSCAR
        same.wrap()
        assert difference(asked, frame_of(same, "")) == ""
        moved, swapped = same.copy(), same.copy()
        moved.positions[3, 0] += 0.01
        swapped.numbers[[0, -1]] = swapped.numbers[[-1, 0]]
        for other in (moved, swapped, same[1:]):
            assert difference(asked, frame_of(other, ""))
    strained = cell()
    strained.set_cell(1.001 * strained.cell, scale_atoms=True)
    assert difference(cell(), frame_of(strained, "")) == "it has another cell"


def test_two_results_that_differ_need_label_file(home):
    other = with_emt(cell())
    other.calc.results["energy"] = other.calc.results["free_energy"] = 9.0
    other.write("with_d3.xyz", parallel=False)
    failure = read_label(home, cell(), config())
    assert isinstance(failure, NoLabel) and "--label_file" in str(failure)
    label = read_label(home, cell(), config(label_file="with_*.xyz"))
    assert label.energy == pytest.approx(other.get_potential_energy())


def test_vasps_unconverged_step_is_no_label():
    require(SHARED_DATA.is_dir(), f"no public data in {SHARED_DATA}")
    outcar = SHARED_DATA / "vasp" / "OUTCAR.ch4.unconverged"
    steps, settings = ase.io.read(outcar, ":", "vasp-out"), config(label_file=outcar.name)
    failure = read_label(outcar.parent, steps[0], settings)
    assert isinstance(failure, NoLabel) and "did not converge" in str(failure)
    label = read_label(outcar.parent, steps[-1], settings)
    np.testing.assert_allclose(label.forces, steps[-1].get_forces())


def test_a_copy_of_an_unconverged_result_is_no_label(tmp_path):
    require(SHARED_DATA.is_dir(), f"no public data in {SHARED_DATA}")
    outcar = shutil.copy(SHARED_DATA / "vasp" / "OUTCAR.ch4.unconverged", tmp_path / "OUTCAR")
    first, *_, last = ase.io.read(outcar, ":", "vasp-out")
    first.write(tmp_path / "label.xyz", parallel=False)
    failure = read_label(tmp_path, first, config())
    assert isinstance(failure, NoLabel) and "did not converge" in str(failure)
    assert read_label(tmp_path, first, config(label_file="label.xyz")).has_labels
    last.write(tmp_path / "label.xyz", parallel=False)
    assert read_label(tmp_path, last, config()).has_labels


def test_a_wrong_sign_or_unit_is_nonsense_and_a_collision_is_not():
    def surprise(atoms, force_factor=1.1, energy_shift=-5.0):
        predicted, label = with_emt(atoms), frame_of(atoms, "")
        label.forces = force_factor * predicted.get_forces()
        label.energy = predicted.get_potential_energy() + energy_shift * len(atoms)
        return surprise_of(label, predicted)

    colliding = cell()
    colliding.positions[3] = colliding.positions[2] + (1.5, 0, 0)
    new = [surprise(cell(seed)) for seed in range(5)] + [surprise(colliding, 3, -3)]
    new += [surprise(cell(), -1), surprise(cell(), 1 / 51.4), surprise(cell(), energy_shift=0)]
    assert list(map(bool, absurdities(new, [], ()))) == [False] * 6 + [True] * 3
    assert not any(absurdities(new, [], ("large_forces", "energy_outliers")))
    other_code = [surprise(cell(seed), energy_shift=-2) for seed in range(2)]
    assert not any(absurdities(other_code, new[:5], ()))  # which is for the review to refuse
    unskilled = [surprise(cell(seed), factor) for seed, factor in enumerate((3, 3, 5, 1000))]
    assert list(map(bool, absurdities(unskilled, [], ()))) == [False, False, False, True]
