"""Training a NEP as users do: a GPUMD folder, ranks and kills, and every command that takes one."""

import json
import shutil
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from numpy.testing import assert_allclose

from mpi_train import Calculator
from mpi_train.errors import InputError
from mpi_train.model.files import nep_txt_of
from tests import in_turn, jobs, sabotage
from tests.model.nep.samples import oracle, random_nep
from tests.structures import shared_file
from tests.workflows.lammps import inputs
from tests.workflows.learn import loops

NEP = ["--model", "nep", "--units", 8, "--n_max", 3, 2, "--batch_size", 4]
EXACT = [*NEP, "--dtype", "float64", "--balance", "edges", "--epochs", 3]


def header(folder="results"):
    lines = Path(folder, "nep.txt").read_text().splitlines()
    return [line for line in lines if line[0].isalpha()]


def crystals(name="test.xyz"):
    return [atoms for atoms in ase.io.read(name, ":") if atoms.pbc.all()]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Copper and nickel with EMT's labels, and in `results`, a NEP of them."""
    folder = tmp_path_factory.mktemp("nep")
    jobs.run(folder, ["example", "."])
    (folder / "mpi_train.toml").unlink()
    jobs.run(folder, ["--model", "nep", "--epochs", 12])
    return folder


def test_the_file_is_the_best_model_and_has_learned(trained):
    assert jobs.summary(trained / "results")["model_for_gpumd"] == "nep.txt"
    ours, theirs = Calculator(trained / "results"), oracle(trained / "results/nep.txt")
    for atoms in crystals(trained / "test.xyz")[:4]:
        labels = atoms.get_forces()
        assert_allclose(theirs.get_forces(atoms), ours.get_forces(atoms), atol=1e-4)
        assert np.linalg.norm(theirs.get_forces(atoms) - labels) < 0.15 * np.linalg.norm(labels)
        error = theirs.get_potential_energy(atoms) - atoms.get_potential_energy()
        assert abs(error) < 0.02 * len(atoms)


def test_a_gpumd_folder_trains_in_place_and_keeps_gpumds_files(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = shared_file("gpumd/PbTe")
    for name in ("nep.in", "nep.txt", "train.xyz", "loss.out"):
        shutil.copyfile(source / name, name)
    words = [
        "--model",
        "nep",
        "--load_model_path",
        "nep.txt",
        "--save_path",
        ".",
        "--valid_fraction",
        0.1,
    ]
    output = cli(*words, "--epochs", 8)
    assert "Unused in nep.in, since they steer GPUMD's own training: generation" in output
    assert Path("old-1/nep.txt").read_bytes() == (source / "nep.txt").read_bytes()
    assert header(".")[2:] == header("old-1")[2:] and header(".")[0] == "nep4 2 Te Pb"
    summary = jobs.summary(".")
    assert summary["start"]["valid_rmse_f"] == pytest.approx(0.0399, rel=0.25)  # GPUMD's own
    assert summary["best"]["valid_mae_f"] < summary["start"]["valid_mae_f"]
    assert "Continuing after 8 epochs" in cli(*words, "--epochs", 9)


def test_nep_in_gives_the_shape_and_the_weights_and_a_flag_beats_it(cli, workspace):
    text = "type 5 O Cu H Au Pt # all\r\nzbl 1.5\r\nCutoff 5 3.5\r\nl_max 3 1\r\nneuron 9\r\n"
    Path("nep.in").write_text(f"{text}lambda_e 2\nlambda_v 0.4\nbatch 9\nforce_delta 1\n", "utf-16")
    output = cli("--model", "nep", "--epochs", 1, "--basis_size", 3, 2, "--units", 7)
    first, zbl, cutoff, *rest = header()
    assert (first, zbl, cutoff[:12]) == ("nep4_zbl 4 O Cu H Au", "zbl 0.75 1.5", "cutoff 5 3.5")
    assert rest == ["n_max 6 6", "basis_size 3 2", "l_max 3 2 0", "ANN 7 0"]
    config = Path("results/config.toml").read_text()
    assert "force_loss_ratio = 0.5\n" in config and "stress_loss_ratio = 0.04\n" in config
    warnings = "".join(jobs.summary("results")["warnings"])
    assert "force_delta" in warnings and "lacks Pt" in warnings and "override nep.in" in output
    Path("nep.in").write_text(text.replace("1.5", "2"))
    assert "--zbl was 1.5 and is now 2.0" in cli("--model", "nep", "--units", 7, status=2)
    assert "--model was nep and is now m3gnet" in cli("--model", "m3gnet", status=2)
    Path("nep.in").unlink()
    Path("results/nep.txt").write_text("lost")
    cli()
    assert header()[0] == first


@pytest.mark.parametrize(
    ("line", "flags", "message"),
    [
        ("model_type 1", [], "line 2: `model_type` asks for a model of dipoles"),
        ("charge_mode 2", [], "line 2: `charge_mode` asks for a model with charges"),
        ("version 3", [], "line 2: `version` asks for another version"),
        ("use_typewise_cutoff_zbl", [], "asks for ZBL with typewise cutoffs"),
        ("cutoff 6 4 5 4", [], "line 2: `cutoff` asks for typewise cutoffs"),
        ("l_max 4 1 0 1", [], "line 2: `l_max` asks for the four-body terms"),
        ("nueron 30", [], "line 2: `nueron` is no key of nep.in. The nearest known one is neuron"),
        ("n_max 4 9", [], "line 2: `n_max` needs a number from 0 to 12 and one from 0 to 8"),
        ("neuron 3.5", [], "line 2: `neuron` needs 1 whole number"),
        ("cutoff 4 5", [], "line 2: `cutoff` gives 4 Å, which is below the angular cutoff"),
        ("type 2 Cu", [], "line 2: `type` needs the number of elements"),
        ("type 2 Cu Au", [], "The training data has H O, but `type` in nep.in"),
        ("zbl 2\nzbl 1", [], "line 3: `zbl` has other values in line 2"),
        ("", ["--units", 121], "--units needs a number from 1 to 120"),
        ("", ["--use_amp"], "A NEP and --use_amp exclude each other"),
        ("", ["--load_model_path", loops.START], "is of the kind m3gnet"),
    ],
)
def test_what_we_cannot_train_is_refused_by_name(cli, workspace, line, flags, message):
    Path("nep.in").write_text(f"generation 5\n{line}\n")
    assert message in cli("--model", "nep", *flags, status=2)
    assert not Path("results").exists()


def test_all_electron_energies_stay_out_of_the_file(cli, workspace):
    frames = ase.io.read("train.xyz", ":")
    for atoms in frames:
        atoms.calc.results["energy"] -= 5000.0 * (atoms.numbers == 29).sum()
    lone = Atoms("H", info={"config_type": "IsolatedAtom"}, calculator=EMT())
    lone.get_potential_energy()
    lone.calc.results = {"energy": lone.get_potential_energy()}
    ase.io.write("other_code.xyz", [*frames, lone], parallel=False)
    output = cli(*NEP, "--epochs", 2, "--train_data_path", "other_code.xyz")
    assert "too large for GPUMD" in output and "Training data: 15 frames" in output
    subtracted = jobs.summary("results")["subtracted_energies"]
    assert subtracted == {"Cu": pytest.approx(-5000, abs=5)}
    assert np.abs(np.loadtxt("results/nep.txt", skiprows=7)).max() < 4000
    atoms, whole, small = frames[1], Calculator("results"), oracle("results/nep.txt")
    missing = subtracted["Cu"] * (atoms.numbers == 29).sum()
    assert small.get_potential_energy(atoms) + missing == pytest.approx(
        whole.get_potential_energy(atoms), abs=1e-4
    )


def test_ordinary_energies_stay_in_the_file_even_if_single_references_are_large(cli, workspace):
    frames = [atoms for atoms in crystals("train.xyz") if atoms.symbols.formula == "AuCu3"]
    ase.io.write("one_compound.xyz", frames, parallel=False)
    words = ["--train_data_path", "one_compound.xyz", "--reference_energies", "Au=-90"]
    assert "too large for GPUMD" not in cli(*NEP, "--epochs", 1, *words)
    found = oracle("results/nep.txt").get_potential_energy(frames[0])
    assert found == pytest.approx(frames[0].get_potential_energy(), abs=2)


@pytest.mark.parametrize("is_tuned", [False, True])
def test_perfect_crystals_leave_bounded_forces_beside_them(cli, trained, workspace, is_tuned):
    frames = [bulk("Cu", a=a, cubic=True) for a in np.linspace(3.5, 3.7, 9)]
    for atoms in frames:
        atoms.calc = EMT()
        atoms.get_stress()
    ase.io.write("eos.xyz", frames, parallel=False)
    start = ["--load_model_path", trained / "results/nep.txt"] if is_tuned else ["--model", "nep"]
    cli(*start, "--train_data_path", "eos.xyz", "--epochs", 3)
    calculator = Calculator("results")
    for size in (1e-4, 1e-3, 1e-2):  # Å; the larger ones would saturate every neuron
        (atoms := frames[4].copy()).rattle(size, seed=0)
        assert np.abs(calculator.get_forces(atoms)).max() < 200 * size


def test_an_m3gnet_run_leaves_gpumds_model_alone(cli, workspace):
    Path("nep.txt").write_text("GPUMD's")
    for flags in ([], ["--overwrite"]):
        cli(*jobs.TINY, "--epochs", 1, "--save_path", ".", *flags)
    assert Path("nep.txt").read_text() == "GPUMD's"


def test_one_two_and_three_ranks_agree_also_through_a_kill(cli, workspace):
    cli(*EXACT, "--save_path", "alone")
    killed = [*EXACT, "--save_path", "killed", "--checkpoint_every", 0]
    plan = sabotage.options(rank=1, step=6, action="SIGKILL")
    jobs.run(workspace, killed, ranks=2, status=None, **plan)
    assert header("killed") == header("alone")
    listed = [in_turn.job(ranks, [*EXACT, "--save_path", ranks]) for ranks in (2, 3)]
    assert "Continuing after" in in_turn.run(workspace, *listed, in_turn.job(3, killed))[2]
    for folder in ("2", "3", "killed"):
        jobs.assert_same_run(folder, "alone", tolerance=1e-7)


def test_a_committees_members_have_their_own_files(cli, workspace):
    cli(*NEP, "--epochs", 2, "--population", 2, "--population_mode", "committee")
    atoms, committee = crystals()[1], Calculator("results")
    forces = [oracle(f"results/members/{k}/nep.txt").get_forces(atoms) for k in range(2)]
    assert_allclose(committee.get_forces(atoms), np.mean(forces, axis=0), atol=1e-4)
    assert committee.results["force_spread"] > 1e-3


def test_a_fine_tuning_keeps_the_named_types_and_their_predictions(cli, workspace):
    start = random_nep(["Pt", "O", "Cu", "H", "Au"])
    Path("start.txt").write_bytes(nep_txt_of(start))
    flags = ["--load_model_path", "start.txt", "--epochs", 1, "--lr", 1e-12, "--accept"]
    flags += ["label_scale", "energy_outliers", "--reference_energies", "keep"]
    assert "which start.txt lacks" in cli(*flags, "--types", *["H", "O", "Cu", "Au", "C"], status=2)
    Path("nep.in").write_text("type 4 H O Cu Au\nneuron 5\n")  # less the references' neuron
    cli(*flags, "--dtype", "float64")
    assert "nep.in is not read" not in cli()
    assert header()[0] == "nep4 4 H O Cu Au"
    atoms, before, after = crystals()[1], oracle("start.txt"), oracle("results/nep.txt")
    assert_allclose(after.get_forces(atoms), before.get_forces(atoms), atol=1e-7)
    assert after.get_potential_energy(atoms) == pytest.approx(before.get_potential_energy(atoms))


def test_a_fine_tuning_gives_up_the_elements_that_its_data_lacks(cli, trained, workspace):
    copper = [atoms for atoms in crystals("train.xyz") if set(atoms.symbols) == {"Cu"}]
    ase.io.write("copper.xyz", copper, parallel=False)
    start = ["--load_model_path", trained / "results/nep.txt"]
    cli(*start, "--train_data_path", "copper.xyz", "--epochs", 2)
    assert header()[0] == "nep4_zbl 1 Cu"
    ours, theirs = Calculator("results"), oracle("results/nep.txt")
    energy = theirs.get_potential_energy(copper[0])
    assert ours.get_potential_energy(copper[0]) == pytest.approx(energy, abs=1e-4)
    with pytest.raises(InputError, match="has Ni, but the model is trained only on Cu"):
        ours.get_forces(bulk("Ni"))


def test_predict_properties_and_distill_take_the_file(cli, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(trained / "results/nep.txt", ".")
    data, model, theirs = trained / "test.xyz", ("--load_model_path", "nep.txt"), oracle("nep.txt")
    cli("predict", *model, "--data_path", data, "--output", "out.xyz")
    atoms = crystals("out.xyz")[0]
    assert_allclose(atoms.get_forces(), theirs.get_forces(atoms), atol=1e-4)

    bulk("Cu", a=3.6, cubic=True).write("cell.xyz", parallel=False)
    skipped = ["--skip", "phonons", "vacancies", "hot_run"]
    cli("properties", *model, "--structure_path", "cell.xyz", "--output", "out", *skipped)
    found = json.loads(Path("out/properties.json").read_text())["models"][0]
    relaxed = bulk("Cu", a=found["cell_lengths"][0], cubic=True)
    assert np.abs(theirs.get_stress(relaxed)).max() < 1e-3

    flags = ["--model", "nep", "--train_data_path", data, "--structures", 48, "--epochs", 4]
    assert "The student passed a hot run" in cli("distill", *model, *flags)
    error = oracle("results/nep.txt").get_forces(atoms) - atoms.get_forces()
    assert np.linalg.norm(error) < 0.6 * np.linalg.norm(atoms.get_forces())


def test_learn_goes_on_from_the_file(cli, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = loops.prepare(tmp_path)
    bulk("Ni", a=3.55, cubic=True).write("cell.xyz", parallel=False)
    words[words.index(loops.START)] = trained / "results/nep.txt"
    cli(*words)
    loops.assert_each_label_is_paid_and_used_once(tmp_path, 4)
    atoms = loops.labelled("results")[0]
    ours = Calculator("results/best_model.pth").get_forces(atoms)
    assert_allclose(oracle("results/nep.txt").get_forces(atoms), ours, atol=1e-4)


@pytest.mark.parametrize(("build", "ranks"), [("conda", 2), ("debian", 1)])
def test_lammps_runs_the_file(tmp_path, build, ranks):
    (tmp_path / "nep.txt").write_bytes(nep_txt_of(random_nep(["Cl", "Na"], zbl=3, zbl_inner=1.5)))
    inputs.run(tmp_path, inputs.SINGLE_POINTS.replace("model.pth", "nep.txt"), build, ranks)
    for name, atoms in inputs.STRUCTURES.items():
        inputs.assert_as_stock(inputs.Report(tmp_path, name, atoms), oracle(tmp_path / "nep.txt"))
