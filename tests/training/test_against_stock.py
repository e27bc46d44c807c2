import re
from importlib.resources import files

import ase.io
import numpy as np
import pytest
import torch

from mpi_train.config.flags import split_flags, values_from_flags
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.startup.references.renormalization import statistic_by_element
from tests import jobs
from tests.structures import assorted, frame_of, labelled_frames, relative_error

STOCK_SETTINGS = "--optimizer adam --scheduler step --reference_energies keep --no-use_amp"


def periodic_training_data():
    structures = [
        atoms for atoms in ase.io.read("train.xyz", ":", parallel=False) if atoms.pbc.all()
    ][:6]
    ase.io.write("train.xyz", structures, parallel=False)
    frames = [
        frame_of(
            a,
            energy=a.get_potential_energy(),
            forces=a.get_forces(),
            stress=a.get_stress(voigt=False),
        )
        for a in structures
    ]
    return structures, frames


@pytest.mark.parametrize("force_ratio", [1.0, 3000.0], ids=["unclipped", "clipped"])
def test_ten_updates_match_stocks(stock, cli, workspace, force_ratio):
    """One batch an epoch, so that the order of the data plays no part."""
    cli(*jobs.TINY, "--num_blocks", 2, "--epochs", 2, "--save_path", "pretrained")
    stock.load("pretrained/best_model.pth").save(str(workspace / "start.pth"))
    structures, frames = periodic_training_data()
    theirs = stock.load("start.pth", lr=2e-4, step_size=3)
    theirs.train_model(
        stock.loader(theirs, structures, frames, batch_size=16),
        None,
        loss=torch.nn.HuberLoss(delta=0.01),
        include_forces=True,
        include_stresses=True,
        force_loss_ratio=force_ratio,
        epochs=10,
    )
    norm = torch.nn.utils.get_total_norm([part.grad for part in theirs.model.parameters()])
    assert (norm.item() == pytest.approx(1)) == (force_ratio > 1)

    cli("--load_model_path", "start.pth", "--train_data_path", "train.xyz", "--epochs", 10,
        "--step_size", 3, "--force_loss_ratio", force_ratio, *STOCK_SETTINGS.split())  # fmt: skip
    start, ours = torch.load("start.pth")["model"], jobs.weights("results")
    with theirs.ema.average_parameters():
        for name, expected in theirs.model.named_parameters():
            change, expected_change = ours[name] - start[name], expected.detach() - start[name]
            assert (change - expected_change).norm() < 3e-3 * expected_change.norm(), name
    last, metrics = jobs.history("results")[-1], theirs.validation_metrics
    assert last["lr"] == pytest.approx(2e-4 * 0.95**3)
    for key, stock_key in {"loss": "loss", "mae_f": "MAE_force", "mae_s": "MAE_stress"}.items():
        assert last[f"train_{key}"] == pytest.approx(metrics[stock_key], rel=1e-4)


def test_stocks_calculator_on_best_model_predicts_what_we_do(stock, cli, workspace):
    cli(*jobs.TINY, "--epochs", 2, "--trainable_shift", "--trainable_scale")
    periodic_training_data()
    cli("predict", "--load_model_path", "results/best_model.pth", "--data_path", "train.xyz")
    for ours in ase.io.read("predictions.xyz", ":", parallel=False):
        theirs = stock.calculate("results/best_model.pth", ours)
        assert theirs.get_potential_energy() == pytest.approx(ours.get_potential_energy(), abs=1e-4)
        assert relative_error(theirs.get_forces(), ours.get_forces()) < 1e-4
        assert relative_error(theirs.get_stress(), ours.get_stress()) < 1e-4


@pytest.mark.parametrize(
    ("scale_key", "shift_key"),
    [
        ("per_species_forces_rms", "per_species_energy_mean_linear_reg"),
        ("forces_rms", "per_atom_energy_mean"),
        ("per_atom_energy_std", "total_energy_mean"),
        ("total_energy_std", "total_energy_mean"),
        ("per_species_energy_std", "per_species_energy_mean"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_re_normalize_has_stocks_statistics_and_spares_absent_elements(stock, scale_key, shift_key):
    structures = [atoms for atoms in assorted() if len(atoms) > 1] * 2
    frames = labelled_frames(structures)
    if scale_key == "per_species_energy_std":  # stock's needs every element to occur
        for index, frame in enumerate(frames):
            frame.numbers[:] = np.arange(len(frame.numbers)) % (1 + index % 3)
    theirs = stock.AtomScaling(
        atoms=structures,
        total_energy=[frame.energy for frame in frames],
        forces=[frame.forces for frame in frames],
        scale_key=scale_key,
        shift_key=shift_key,
        max_z=2 if scale_key == "per_species_energy_std" else 94,
        device="cpu",
    )
    train = Subset.whole(dataset_from_frames(frames, 5.0))
    present = train.elements()
    for key, expected in ((scale_key, theirs.scale), (shift_key, theirs.shift)):
        ours = statistic_by_element(key, train, np.full(95, 7.0))
        np.testing.assert_allclose(ours[present], expected.numpy()[present], rtol=1e-3, atol=1e-5)
        assert (np.delete(ours, present) == 7).all()


def test_every_flag_of_stocks_script_is_accepted(stock):
    script = (files("mattersim") / "training" / "finetune_mattersim.py").read_text()
    flags = re.findall(r'add_argument\(\s*"--(\w+)"', script)
    assert len(flags) == 30
    assert set(flags) <= set(TrainConfig.__dataclass_fields__)
    words = ["--no-include_stresses", "--init_shift", "-1e-3", "--wandb", "--device", "cuda"]
    assert values_from_flags(TrainConfig, split_flags(words))["init_shift"] == -1e-3
