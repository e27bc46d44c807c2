"""What is done to a model as it is saved."""

import numpy as np
import pytest
import torch
from ase.build import bulk

from mpi_train import Calculator
from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.files import BEST_MODEL
from mpi_train.model.files import read_model
from mpi_train.run_folder.folder import SMALL_REFERENCES_MODEL
from mpi_train.startup.splits import Splits
from mpi_train.training.model_files import ModelFiles, describe_best_model
from tests.startup.cells import cells, isolated
from tests.structures import amplified_model, frame_of


def splits_with(atoms):
    """`atoms` has energies by symbol."""
    frames = [frame_of(cell) for cell in cells("Cu3Au", 24)]
    frames += [frame_of(isolated(symbol, 0), energy=energy) for symbol, energy in atoms.items()]
    data = dataset_from_frames(frames, 5.0)
    return Splits(
        Subset(data, np.arange(24)), Subset(data, np.arange(24, len(data))), None, None, {}
    )


def write_fitted(model, splits, folder):
    files = ModelFiles(model, splits)
    files.write(folder / BEST_MODEL, files.with_atoms_fitted(model.as_checkpoint()))


def test_isolated_atoms_are_reproduced_and_bonded_ones_stay(released_model, tmp_path):
    wanted = {"Cu": -2.0, "Au": 1.0}
    splits = splits_with(wanted)
    write_fitted(read_model(released_model), splits, tmp_path)
    before, after = Calculator(released_model), Calculator(tmp_path)
    for symbol, energy in wanted.items():
        assert abs(before.get_potential_energy(isolated(symbol, 0)) - energy) > 0.5
        assert after.get_potential_energy(isolated(symbol, 0)) == pytest.approx(energy, abs=0.005)
    for cell in cells("Cu3Au", 3, seed=1):
        assert np.abs(after.get_forces(cell) - before.get_forces(cell)).mean() < 0.005
        assert abs(after.get_potential_energy(cell) - before.get_potential_energy(cell)) < 0.002
    details = describe_best_model(tmp_path, splits)
    assert details == {"isolated_atom_errors": pytest.approx({"Cu": 0, "Au": 0}, abs=0.005)}


def test_an_atom_that_is_far_off_is_reported_and_not_absorbed(tmp_path):
    model, splits = amplified_model(), splits_with({"Cu": -500.0})
    write_fitted(model, splits, tmp_path)
    assert describe_best_model(tmp_path, splits)["isolated_atom_errors"]["Cu"] > 400
    assert torch.equal(
        read_model(tmp_path / BEST_MODEL).readout.last_weight, model.readout.last_weight
    )


def test_stock_gets_a_vacancy_right_with_the_small_references(stock, tmp_path):
    model, splits = amplified_model(), splits_with({})
    model.reference_energies[29] = -50_000.123
    write_fitted(model, splits, tmp_path)
    assert describe_best_model(tmp_path, splits) == {"model_for_mattersim": SMALL_REFERENCES_MODEL}
    whole = bulk("Cu", cubic=True).repeat(2)

    def vacancy(energy_of):
        return energy_of(whole[1:]) - energy_of(whole.copy()) * 31 / 32

    def in_stock(name):
        return vacancy(
            lambda atoms: float(stock.calculate(tmp_path / name, atoms).get_potential_energy())
        )

    ours = vacancy(Calculator(tmp_path, dtype="float64").get_potential_energy)
    assert in_stock(SMALL_REFERENCES_MODEL) == pytest.approx(ours, abs=1e-3)
    assert in_stock(BEST_MODEL) != pytest.approx(ours, abs=1e-2)
    small = torch.load(tmp_path / SMALL_REFERENCES_MODEL, weights_only=True)
    assert small["subtracted_energies"] == pytest.approx({"Cu": -50_000.123}, abs=1)
