"""What the trainer makes of the labels that it is given."""

from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch
from ase.calculators.singlepoint import SinglePointCalculator

from mpi_train.data.dataset import dataset_from_frames
from mpi_train.loss import Loss, label_counts
from mpi_train.model.autograd import PlainPredictor
from tests import jobs
from tests.structures import amplified_model, assorted, batch_of, labelled_frames, predict

ONE_EPOCH = [*jobs.EXACT, "--epochs", 1]


def rewrite(change, source="train.xyz"):
    frames = ase.io.read(source, ":", parallel=False)
    for atoms in frames:
        results = change(atoms.calc.results)
        atoms.calc.results = results
        atoms.info, atoms.arrays = {}, {key: atoms.arrays[key] for key in ("numbers", "positions")}
    ase.io.write("train.xyz", frames, parallel=False)


def huber(errors, weight, delta):
    losses = torch.nn.functional.huber_loss(errors, 0 * errors, "none", delta=delta)
    return (weight * losses).tolist()


@pytest.mark.parametrize("delta", [0.01, 1.0, 100.0])
@pytest.mark.parametrize("has_vectors", [False, True])
def test_each_frame_counts_for_the_labels_that_it_has_by_its_weights(has_vectors, delta):
    model, structures = amplified_model(), assorted()
    frames = labelled_frames(structures)
    frames[1].energy = frames[2].forces = None
    frames[4].weights = (2.0, 3.0, 5.0)
    terms = [[], [], [], []]  # the last is of the forces as vectors
    for atoms, frame in zip(structures, frames, strict=True):
        energy, forces, stress = predict(model, atoms)
        energy = energy + model.reference_energies[atoms.numbers].sum()
        pairs = [
            (energy, frame.energy, 1 / len(atoms)),
            (forces, frame.forces, 1),
            (stress, frame.stress, 160.21766208),
        ]
        for kind, (predicted, label, unit) in enumerate(pairs):
            if label is not None:
                error = torch.tensor(unit * (predicted - label)).flatten()
                terms[kind] += huber(error, frame.weights[kind], delta if kind else delta / 4)
                if kind == 1:
                    terms[3] += huber(
                        error.view(-1, 3).norm(dim=1) / 3**0.5, frame.weights[1], delta
                    )
    energy, components, stress, vectors = map(np.mean, terms)
    reported = energy + components + 0.1 * stress
    trained = reported + has_vectors * (vectors - components)

    counts = label_counts(dataset_from_frames(frames, 5.0), np.arange(len(frames)))
    batch = batch_of(model, frames, Loss().coefficient(counts))
    loss = Loss(huber_delta=delta, has_force_vectors=has_vectors, energy_delta=delta / 4)
    value, sums = loss(PlainPredictor(model)(batch.graphs, train=False), batch.targets)
    assert value.item() == pytest.approx(trained, rel=1e-10)
    assert loss.metrics(sums.numpy(), counts)["loss"] == pytest.approx(reported, rel=1e-10)


def test_force_vectors_make_a_run_blind_to_the_frames_orientation(cli, workspace):
    def error_after(name, kind):
        cli(*ONE_EPOCH, "--no-include_stresses", "--force_error", kind, "--save_path", name)
        return jobs.history(name)[-1]["valid_rmse_f"]

    before = {kind: error_after(f"before_{kind}", kind) for kind in ("vector", "component")}
    turn = np.linalg.qr(np.random.RandomState(0).normal(size=(3, 3)))[0]
    frames = ase.io.read("train.xyz", ":", parallel=False)
    for atoms in frames:
        results = atoms.calc.results
        atoms.cell, atoms.positions = atoms.cell @ turn, atoms.positions @ turn
        atoms.calc = SinglePointCalculator(
            atoms, energy=results["energy"], forces=results["forces"] @ turn
        )
    ase.io.write("train.xyz", frames, parallel=False)
    assert error_after("vector", "vector") == pytest.approx(before["vector"], rel=1e-6)
    assert error_after("component", "component") != pytest.approx(before["component"], rel=1e-5)


@pytest.mark.parametrize(
    ("label", "flags", "way_out"),
    [
        ("energy", [], "--no-include_energy"),
        ("forces", [], "--no-include_forces"),
        ("stress", ["--include_stresses"], "--no-include_stresses"),
    ],
)
def test_a_label_that_is_wanted_and_nowhere_is_refused(cli, workspace, label, flags, way_out):
    rewrite(lambda results: {key: value for key, value in results.items() if key != label})
    output = cli(*ONE_EPOCH, *flags, status=2)
    assert f"no training frame has {label}" in output and way_out in output
    cli(*ONE_EPOCH, way_out)
    assert f"train_mae_{label[0]}" not in jobs.history("results")[0]


def test_labels_under_other_keys_are_pointed_out(cli, workspace):
    text = Path("train.xyz").read_text()
    for key in ("energy=", "forces:", "stress="):
        text = text.replace(key, f"dft_{key}")
    Path("train.xyz").write_text(text)
    output = cli(*ONE_EPOCH, status=2)
    assert "no labels" in output and "dft_energy" in output


@pytest.mark.parametrize(
    ("label", "factor", "expected"),
    [
        ("stress", 1.1, None),
        ("stress", 1 / 183.6, "suggests the unit Hartree/Bohr^3"),
        ("stress", -1, "suggests the wrong sign."),
        ("forces", -1, "suggests the wrong sign."),
        ("forces", 1 / 51.42, "Hartree/Bohr"),
        ("energy", 23.06, "kcal/mol"),
    ],
)
def test_a_wrong_sign_or_unit_shows_against_the_starting_model(
    cli, reference, workspace, label, factor, expected
):
    model = ["--load_model_path", reference / "results"]
    cli("predict", *model, "--data_path", "train.xyz")
    rewrite(
        lambda found: {
            key: value * (factor if key == label else 1) for key, value in found.items()
        },
        "predictions.xyz",
    )
    output = cli(*model, "--epochs", 1, "--train_data_path", "train.xyz", status=2 * bool(expected))
    assert output.count("times the starting model's") == (expected is not None)
    assert expected is None or (f"train.xyz: the {label} labels" in output and expected in output)


def test_a_constant_pressure_on_single_point_files_is_no_wrong_sign(cli, reference, workspace):
    model = ["--load_model_path", reference / "results"]
    cli("predict", *model, "--data_path", "train.xyz")
    Path("points").mkdir()
    frames = [
        atoms for atoms in ase.io.read("predictions.xyz", ":", parallel=False) if atoms.pbc.all()
    ]
    offset = -3 * np.mean([atoms.get_stress() for atoms in frames], axis=0)
    for index, atoms in enumerate(frames):
        atoms.calc.results["stress"] += offset
        atoms.info = {}
        del atoms.arrays["REF_forces"]
        ase.io.write(f"points/{index}.xyz", atoms, parallel=False)
    assert "times the starting" not in cli(*model, "--epochs", 1, "--train_data_path", "points")


def test_an_offset_between_codes_changes_only_the_reference_energies(cli, reference, workspace):
    arguments = [
        "--load_model_path",
        reference / "results",
        "--epochs",
        1,
        "--train_data_path",
        "train.xyz",
    ]
    # Both are shifted, since references that nearly fit are kept and not refitted.
    for folder, scale in (("plain", 1.0), ("results", 13.0)):
        frames = ase.io.read("train.xyz", ":", parallel=False)
        for atoms in frames:
            atoms.calc.results["energy"] -= (scale * atoms.numbers**2.4).sum()
        ase.io.write("train.xyz", frames, parallel=False)
        cli(*arguments, "--no-use_amp", "--save_path", folder)
    offset, plain = (jobs.history(folder)[0]["train_mae_e"] for folder in ("results", "plain"))
    assert offset == pytest.approx(plain, abs=1e-3)


def test_the_summary(cli, workspace):
    lone = "1\nenergy=-1.0 config_type=IsolatedAtom\nH 0 0 0\n"
    first = "".join(Path("train.xyz").read_text().splitlines(keepends=True)[:4])
    overlapping = "2\nenergy=1\nO 0 0 0\nO 0 0 0\n"
    Path("extra.xyz").write_text(Path("test.xyz").read_text() * 2 + first + lone + overlapping)
    data = ["--train_data_path", "train.xyz", "extra.xyz", "--valid_data_path", "test.xyz"]
    output = cli(*ONE_EPOCH, *data, "--skip_bad_frames")
    for expected in (
        "Training data: 15 frames (13 periodic)",
        "elements: H O Cu Au",
        "stress: 13 frames",
        "read from forces\n",
        "duplicates: 1 frames repeat another",
        "10 frames of the training files are validation or test frames too",
        "Isolated atoms: H",
        "Left out (1): extra.xyz",
    ):
        assert expected in output
    assert cli(*ONE_EPOCH, *data, "--skip_bad_frames").count("Left out (1)") == 1  # from the store
