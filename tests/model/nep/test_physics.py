"""NEP's energies, forces and gradients, against GPUMD's, nep-adapters' and finite differences."""

import dataclasses

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from numpy.testing import assert_allclose

from mpi_train import Calculator
from mpi_train.config.hardware import HardwareOptions
from mpi_train.data.batching import Batcher
from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.data.ladder import Ladder
from mpi_train.devices.device import Device
from mpi_train.errors import InputError
from mpi_train.inference.evaluator import evaluator_on
from mpi_train.loss import Loss
from mpi_train.model.files import nep_txt_of
from mpi_train.model.nep.predictor import NepPredictor
from tests.model.nep.samples import SINES, alloy, oracle, random_nep
from tests.structures import frame_of, labelled_frames, shared_file

EXACT = HardwareOptions(dtype="float64")
ZBL = {"zbl": 2.4, "zbl_inner": 1.2}
TYPES = [["Si"], ["Te", "Pb"], ["W", "Nb", "Ta", "Mo"]]


def test_a_case_that_was_worked_out_from_the_equations(tmp_path):
    (tmp_path / "nep.txt").write_text(SINES)
    atoms = Atoms("OHH", [[0, 0, 0], [0.9, 0.1, 0.2], [-0.3, 0.8, 0.5]], cell=[1, 1, 1])
    atoms.calc = Calculator(tmp_path, dtype="float64")
    assert atoms.get_potential_energy() == pytest.approx(7.1636605, abs=1e-7)
    assert_allclose(atoms.get_forces()[0], [-20.042365, -19.812270, -16.411891], atol=1e-6)
    assert_allclose(-atoms.get_stress()[:3], [25.867017, 13.877527, 6.462241], atol=1e-6)


@pytest.mark.parametrize(
    ("types", "shape"),
    [(types, shape) for types in TYPES for shape in ({}, ZBL)]
    + [(TYPES[1], {"l_max": (8, 2, 1), "n_max": (12, 3), "basis_size": (16, 2)})]
    + [(TYPES[1], {"l_max": (2, 0, 0), "n_max": (0, 0), "basis_size": (0, 0), "units": 1})],
)
def test_nep_adapters_reads_our_file_and_agrees(tmp_path, types, shape):
    model, atoms = random_nep(types, **shape), alloy(types, seed=7)
    (path := tmp_path / "nep.txt").write_bytes(nep_txt_of(model))
    atoms.calc, volume = oracle(path), atoms.get_volume()
    energy, forces, virial = atoms.get_potential_energy(), atoms.get_forces(), atoms.get_stress()
    assert np.abs(forces).max() > 1e-3
    in_pieces = dataclasses.replace(EXACT, micro_batch_edges=150)
    for calculator in (
        Calculator.for_models([model], Device(), EXACT),
        Calculator.for_models([model], Device(), in_pieces),
        Calculator(path, dtype="float64"),
    ):
        assert calculator.get_potential_energy(atoms) == pytest.approx(energy, abs=1e-6)
        assert_allclose(calculator.get_forces(atoms), forces, atol=1e-6, rtol=0)
        assert_allclose(volume * calculator.get_stress(atoms), volume * virial, atol=1e-6, rtol=0)
    data = Subset.whole(dataset_from_frames([frame_of(atoms)] * 2, model.shape.cutoff))
    batched = evaluator_on(Device(), model, EXACT).predict(data)
    assert_allclose(batched.energy, energy, atol=1e-6, rtol=0)
    assert_allclose(batched.forces[len(atoms) :], forces, atol=1e-6, rtol=0)
    assert_allclose(batched.stress[1], atoms.get_stress(voigt=False), atol=1e-6 / volume, rtol=0)


def test_the_forces_that_gpumd_stored_are_reproduced():
    folder = shared_file("gpumd/PbTe")
    calculator, frames = Calculator(folder / "nep.txt"), ase.io.read(folder / "train.xyz", ":")
    forces = np.concatenate([calculator.get_forces(atoms) for atoms in frames])
    energies = [calculator.get_potential_energy(atoms) / len(atoms) for atoms in frames]
    assert_allclose(forces, np.loadtxt(folder / "force_train.out")[:, :3], atol=1e-4, rtol=0)
    assert_allclose(energies, np.loadtxt(folder / "energy_train.out")[:, 0], atol=2e-5, rtol=0)


def gradient_of(model, frames, is_on_host=True, device=None, ladder=None):
    device, data = device or Device(), dataset_from_frames(labelled_frames(frames), 5.0)
    batcher = Batcher(data, 4.0, np.zeros(95), device, torch.float64, ladder)
    batch = batcher(np.arange(len(frames)), np.array([1.0, 1.0, 0.1])).to(device)
    prediction = NepPredictor(model, is_on_host)(batch.graphs, train=True)
    loss = Loss(huber_delta=100.0)(prediction, batch.targets)[0]
    return loss.item(), torch.autograd.grad(loss, list(model.parameters()))


def mixed_frames():
    """Of unlike density, with a lone atom first and last, and without one of the types."""
    dimer = Atoms("WNb", [[0, 0, 0], [1.5, 0, 0]])
    return [Atoms("W"), alloy(["W", "Nb", "Mo"]), dimer, Atoms("Mo")]


def test_the_training_gradient_is_that_of_the_loss():
    model, random = random_nep(TYPES[2], l_max=(4, 2, 1), **ZBL), np.random.RandomState(0)
    gradients = gradient_of(model, mixed_frames())[1]
    for values, gradient in zip(model.parameters(), gradients, strict=True):
        step, losses = 1e-6 * torch.from_numpy(random.normal(size=values.shape)), []
        for factor in (1, -2, 1):
            values.data += factor * step
            losses.append(gradient_of(model, mixed_frames())[0])
        assert (losses[0] - losses[1]) / 2 == pytest.approx((gradient * step).sum().item(), 1e-5)


class WithFixedShapes(Device):
    wants_fixed_shapes = True


@pytest.mark.parametrize("frames", [mixed_frames(), [Atoms("W")]], ids=["mixed", "no edges"])
@pytest.mark.parametrize("padding", [{}, {"ladder": Ladder(5, 4)}, {"device": WithFixedShapes()}])
def test_a_cards_layout_and_padding_change_nothing(frames, padding):
    model = random_nep(TYPES[2], **ZBL)
    found = gradient_of(model, frames, is_on_host=False, **padding)
    torch.testing.assert_close(found, gradient_of(model, frames), rtol=1e-10, atol=1e-10)


def test_an_element_without_weights_cannot_be_accepted(tmp_path):
    (tmp_path / "nep.txt").write_text(SINES)
    calculator = Calculator(tmp_path / "nep.txt", accept="unseen_elements")
    with pytest.raises(InputError, match="has C, but the model has weights only for H O"):
        calculator.get_forces(Atoms("CO", [[0, 0, 0], [0, 0, 1.1]]))
