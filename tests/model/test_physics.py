"""In float64, on rattled and skewed cells."""

import numpy as np
import pytest
import torch
from ase import Atoms
from numpy.testing import assert_allclose

from mpi_train.devices.device import Device
from mpi_train.loss import Loss
from mpi_train.model.autograd import PlainPredictor
from tests.structures import (
    SMALL,
    amplified_model,
    assorted,
    batch_of,
    labelled_frames,
    predict,
    skewed_crystal,
)


@pytest.fixture(scope="module")
def model():
    return amplified_model()


def assert_same(actual, expected):
    for values, reference in zip(actual, expected, strict=True):
        assert_allclose(values, reference, rtol=1e-9, atol=1e-11)


def test_the_forces_are_large_enough_to_test(model):
    assert np.abs(predict(model, skewed_crystal())[1]).max() > 0.01


@pytest.mark.parametrize("handedness", [1, -1])
def test_rotation_and_reflection(model, handedness):
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    rotation *= handedness * np.sign(np.linalg.det(rotation))
    atoms = skewed_crystal()
    turned = Atoms(atoms.numbers, atoms.positions @ rotation, cell=atoms.cell @ rotation, pbc=True)
    energy, forces, stress = predict(model, atoms)
    assert_same(predict(model, turned), (energy, forces @ rotation, rotation.T @ stress @ rotation))


def test_translation(model):
    moved = skewed_crystal()
    moved.translate([1.3, -7.1, 0.4])
    assert_same(predict(model, moved), predict(model, skewed_crystal()))


def test_permutation(model):
    order = [2, 0, 3, 1]
    energy, forces, stress = predict(model, skewed_crystal())
    assert_same(predict(model, skewed_crystal()[order]), (energy, forces[order], stress))


def test_supercell(model):
    energy, forces, stress = predict(model, skewed_crystal())
    larger = predict(model, skewed_crystal().repeat((1, 3, 2)))
    assert_same(larger, (6 * energy, np.tile(forces, (6, 1)), stress))


def test_left_handed_cell(model):
    swapped = skewed_crystal()
    swapped.set_cell(swapped.cell[[1, 0, 2]])
    assert swapped.cell.handedness == -1
    assert_same(predict(model, swapped), predict(model, skewed_crystal()))


def test_unwrapped_positions(model):
    unwrapped = skewed_crystal()
    unwrapped.positions += np.random.default_rng(0).integers(-40, 40, (4, 3)) @ unwrapped.cell
    assert_same(predict(model, unwrapped), predict(model, skewed_crystal()))


@pytest.mark.parametrize("atoms", assorted()[1:4], ids=["crystal", "molecule", "slab"])
def test_forces_against_finite_differences(model, atoms):
    forces, step = predict(model, atoms)[1], 1e-5
    for index in np.ndindex(forces.shape):
        ahead, behind = atoms.copy(), atoms.copy()
        ahead.positions[index] += step
        behind.positions[index] -= step
        slope = np.diff(predict(model, behind, ahead)[0])[0] / (2 * step)
        assert forces[index] == pytest.approx(-slope, rel=1e-5, abs=1e-8)


def test_stress_against_finite_differences(model):
    atoms, step = skewed_crystal(), 1e-6
    stress = predict(model, atoms)[2][0]
    for index in np.ndindex(3, 3):
        strain = np.zeros((3, 3))
        strain[index] = step
        ahead, behind = atoms.copy(), atoms.copy()
        ahead.set_cell(atoms.cell @ (np.eye(3) + strain), scale_atoms=True)
        behind.set_cell(atoms.cell @ (np.eye(3) - strain), scale_atoms=True)
        slope = np.diff(predict(model, behind, ahead)[0])[0] / (2 * step)
        assert stress[index] == pytest.approx(slope / atoms.get_volume(), rel=1e-5, abs=1e-9)


@pytest.mark.parametrize("cutoff", [SMALL.threebody_cutoff, SMALL.cutoff])
def test_smooth_across_a_cutoff(model, cutoff):
    inside, outside = (
        Atoms("OHCN", [[0, 0, 0], [-0.4, 0.9, 0], [distance, 0, 0], [distance + 0.5, 0, 1.1]])
        for distance in (cutoff - 1e-7, cutoff + 1e-7)
    )
    graphs = [batch_of(model, labelled_frames([atoms])).graphs for atoms in (inside, outside)]
    sizes = [len(graph.centre) + len(graph.near) for graph in graphs]
    assert sizes[0] == sizes[1] + 2, "the pair must cross this cutoff alone"
    for before, after in zip(predict(model, inside), predict(model, outside), strict=True):
        assert_allclose(before, after, rtol=0, atol=1e-6)


def test_a_batch_equals_its_structures_alone(model):
    alone = [predict(model, atoms) for atoms in assorted()]
    expected = [np.concatenate(values) for values in zip(*alone, strict=True)]
    assert_same(predict(model, *assorted()), expected)


def loss_and_gradient(model, frames, device=None):
    batch = batch_of(model, frames, device=device)
    loss, sums = Loss(huber_delta=1.0, has_force_vectors=True)(
        PlainPredictor(model)(batch.graphs, train=True), batch.targets
    )
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return loss.item(), sums, torch.autograd.grad(loss, trained)


def test_loss_gradient_against_finite_differences():
    model, frames, step = amplified_model(), labelled_frames(assorted()), 1e-6
    gradients = loss_and_gradient(model, frames)[2]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    torch.manual_seed(0)
    for parameter, gradient in zip(trained, gradients, strict=True):
        direction, original = torch.randn_like(parameter), parameter.data
        losses = []
        for sign in (1, -1):
            parameter.data = original + sign * step * direction
            losses.append(loss_and_gradient(model, frames)[0])
        parameter.data = original
        slope = (losses[0] - losses[1]) / (2 * step)
        assert (gradient * direction).sum().item() == pytest.approx(slope, rel=1e-4, abs=1e-7)


def test_padding_to_fixed_shapes_changes_nothing(model):
    padding = Device()
    padding.wants_fixed_shapes = True
    frames = labelled_frames(assorted())
    torch.testing.assert_close(
        loss_and_gradient(model, frames, padding), loss_and_gradient(model, frames)
    )
    shapes = {
        tuple(values.shape for values in batch_of(model, frames[:count], device=padding).graphs)
        for count in range(1, len(frames))
    }
    assert len(shapes) == 1
