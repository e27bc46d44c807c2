import itertools
import shutil
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.build import bulk

from mpi_train.config.predict import PredictConfig
from mpi_train.data.dataset import dataset_from_frames
from mpi_train.inference.selection import SelectedSet, signature_of
from mpi_train.records import Frame, Origin
from mpi_train.step.progress import Progress
from mpi_train.training.population.progress import PopulationProgress
from mpi_train.training.population.tables import member_table
from tests import jobs
from tests.training.population import runs


def read(path):
    return ase.io.read(path, ":", parallel=False)


@pytest.fixture
def predict(cli, unbroken, workspace):
    def run(data, *flags, models=(unbroken / "committee",), status=0):
        arguments = ["--load_model_path", *models, "--data_path", data, "--output", "out.xyz"]
        return cli("predict", *arguments, *flags, status=status)

    return run


def test_members_are_independent_runs(unbroken, reference):
    members = unbroken / "committee" / "members"
    jobs.assert_same_run(members / "0", reference / "results", tolerance=0)
    embeddings = [
        jobs.weights(path)["atom_embedding.mlp.0.linear.weight"] for path in members.iterdir()
    ]
    assert len(embeddings) == 4
    assert all(
        (one - other).abs().mean() > 0.5 for one, other in itertools.combinations(embeddings, 2)
    )


def test_members_that_take_turns_leave_no_trace_in_each_others_optimizer(cli, workspace):
    arguments = [*jobs.TINY, "--epochs", 4, "--optimizer", "soap"]
    cli(*arguments, "--save_path", "alone")
    cli(*arguments, "--population_mode", "committee", "--population", 2)
    jobs.assert_same_run("results/members/0", "alone", tolerance=0)


def test_each_members_file_gives_the_errors_of_its_history(predict, unbroken):
    for member in (unbroken / "committee" / "members").iterdir():
        predict("test.xyz", "--dtype", "float64", models=[member / "last_model.pth"])
        errors = [
            (a.get_potential_energy() - a.info["REF_energy"]) / len(a) for a in read("out.xyz")
        ]
        assert np.abs(errors).mean() == pytest.approx(jobs.history(member)[-1]["valid_mae_e"])


def test_members_from_one_model_differ_by_their_frames(cli, reference, workspace):
    """With all frames in one batch, their order makes no difference."""
    arguments = ["--load_model_path", reference / "results", "--dtype", "float64", "--epochs", 1]
    arguments += ["--population_mode", "committee", "--population", 2, "--batch_size", 99]
    cli(
        *arguments,
        "--optimizer",
        "adam",
        "--no-resample",
        "--member_noise",
        0,
        "--save_path",
        "same",
    )
    jobs.assert_same_run("same/members/0", "same/members/1")
    cli(*arguments, "--optimizer", "adam", "--member_noise", 0)
    one, other = (jobs.history(f"results/members/{member}")[0] for member in (0, 1))
    assert one["train_loss"] != pytest.approx(other["train_loss"], rel=1e-3)


def test_a_committee_goes_on_until_all_have_run_out_of_patience(cli, workspace):
    arguments = [*runs.COMMITTEE, "--epochs", 99, "--population", 2, "--optimizer", "adam"]
    arguments += ["--lr", 0.05, "--scheduler", "step", "--save_checkpoint", "--ckpt_interval", 2]
    assert "Early stopping" in cli(*arguments, "--early_stop_patience", 1)
    epochs = jobs.summary("results")["epochs"]
    for member in (0, 1):
        losses = [row["valid_loss"] for row in jobs.history(f"results/members/{member}")]
        assert len(losses) == epochs < 99 and losses[-1] > min(losses)
    assert len(list(Path("results").glob("ckpt_*.pth"))) == (epochs + 1) // 2


def test_the_run_folder_stands_for_its_members(predict, unbroken):
    predict("test.xyz", models=sorted(unbroken.glob("committee/members/*/best_model.pth")))
    by_name = Path("out.xyz").read_text()
    predict("test.xyz")
    assert Path("out.xyz").read_text() == by_name and "force_spread" in by_name
    assert "several models" in predict(
        "test.xyz", "--select", 1, models=[unbroken / "pbt"], status=2
    )

    shutil.copytree(unbroken / "committee", "partial")
    Path("partial/members/2/best_model.pth").unlink()
    assert "lacks partial/members/2" in predict("test.xyz", models=["partial"], status=2)


def test_select_takes_the_least_certain_and_passes_over_their_copies(predict):
    cells = [bulk("Cu", a=3.6, cubic=True) for _ in range(6)]
    for seed, atoms in enumerate(cells):
        atoms.rattle(0.15, seed=seed)
        atoms.info["cell_number"] = seed
    ase.io.write("distinct.xyz", cells, parallel=False)
    predict("distinct.xyz")
    by_spread = np.argsort([-atoms.info["max_force_spread"] for atoms in read("out.xyz")]).tolist()

    turned = [atoms[::-1] for atoms in cells]
    for atoms in turned:
        atoms.rotate(40, (1, 2, 3), rotate_cell=True)
        atoms.rattle(1e-4)
    ase.io.write(
        "pool.xyz", cells + turned + [atoms * (2, 1, 1) for atoms in cells], parallel=False
    )
    predict("pool.xyz", "--select", 3)
    chosen, pool = read("out.xyz"), read("pool.xyz")
    assert [atoms.info["cell_number"] for atoms in chosen] == by_spread[:3]
    for atoms in chosen:
        assert atoms.calc is None and "predicted_by" not in atoms.info
        assert atoms == pool[atoms.info["source_frame"]]
    assert "only 6 frames are distinct" in predict("pool.xyz", "--select", 10)
    assert "Wrote 10 frames" in predict("pool.xyz", "--select", 10, "--select_distance", 0)


def test_selected_frames_carry_no_results_of_the_model_that_made_them(predict, reference):
    predict("test.xyz", "--select", 2)
    for atoms in read("out.xyz"):
        assert not [key for key in (*atoms.info, *atoms.arrays) if key.startswith(("REF", "input"))]
    model = reference / "results" / "best_model.pth"
    twins = [model, shutil.copy(model, "copy.pth")]
    assert "agree on every force" in predict("test.xyz", "--select", 2, models=twins, status=2)


def test_a_member_may_draw_no_frame_with_a_label_that_others_have(cli, reference, workspace):
    frames = read("train.xyz")[:4]
    for atoms in frames[1:]:
        del atoms.calc.results["stress"]
    ase.io.write("one_stress.xyz", frames, parallel=False)
    arguments = ["--load_model_path", reference / "results", "--train_data_path", "one_stress.xyz"]
    cli(*arguments, "--population_mode", "committee", "--population", 8, "--epochs", 1)
    members = [Progress(1, jobs.history(path), 1) for path in Path("results/members").iterdir()]
    has_stress = ["train_mae_s" in own.history[0] for own in members]
    table = member_table(PopulationProgress(members, epoch=1, best=has_stress.index(True)))
    assert table.count(" - ") == has_stress.count(False) > 0


def distance_between(*structures):
    """With the atoms near the origin as the least certain."""
    frames = [
        Frame(own.numbers, own.positions, own.cell.array, own.pbc, Origin("", 0))
        for own in structures
    ]
    data, known = dataset_from_frames(frames, 5.0), SelectedSet()
    first, second = (
        signature_of(data, row, 5.0, -np.linalg.norm(own.positions, axis=1))
        for row, own in enumerate(structures)
    )
    known.add(first)
    return known.distance_to(second)


@pytest.mark.parametrize("repeats", [2, 4])
def test_the_distance_between_structures_is_in_angstroms_at_any_size(repeats):
    atoms = bulk("NaCl", "rocksalt", a=5.6, cubic=True) * repeats
    atoms.rattle(0.2, seed=0)
    moved, swapped = atoms.copy(), atoms.copy()
    moved.rattle(0.01 / 2**0.5, seed=1)  # which changes a distance by 0.01 Å
    swapped.numbers = np.where(atoms.numbers == 11, 17, 11)
    assert 0.005 < distance_between(atoms, moved) < 0.02 < 0.06 < distance_between(atoms, swapped)


@pytest.mark.parametrize("repeats", [2, 4])
def test_a_vacancy_is_new_and_a_slight_strain_is_not_at_any_size(repeats):
    crystal = bulk("Si", cubic=True) * repeats
    strained = crystal.copy()
    strained.set_cell(1.0004 * crystal.cell, scale_atoms=True)
    default = PredictConfig.select_distance
    assert distance_between(crystal, strained) < default < distance_between(crystal, crystal[1:])
