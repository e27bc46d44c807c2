"""The Fisher matrix, its whitening, the frames' agreement and the generated structures."""

import dataclasses

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.data import covalent_radii
from ase.neighborlist import neighbor_list
from mpi4py import MPI

from mpi_train.config.hardware import HardwareOptions
from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.data.limits import MAX_NEIGHBOURS
from mpi_train.devices.device import Device
from mpi_train.inference.evaluator import evaluator_on
from mpi_train.model.m3gnet.model import M3GNet
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.model.record import TrainingRecord
from mpi_train.optim import whitening
from mpi_train.optim.flat import FlatParameters
from mpi_train.parallel.group import Group
from mpi_train.parallel.world import LoneWorld
from mpi_train.startup.device_checks import LooseParameters
from mpi_train.startup.general_structures import CHECKED, TABLE, general_structures, generated
from mpi_train.startup.recipe import fisher
from tests.structures import amplified_model


@pytest.fixture
def probe():
    model = amplified_model()
    evaluator = evaluator_on(Device(), model, HardwareOptions(dtype="float64"))
    return fisher.GradientProbe(
        Group(MPI.COMM_SELF), evaluator, FlatParameters(model), lambda: None
    )


def crystals(count, known=TABLE):
    frames = general_structures(known, known, np.arange(count), stream=0)
    return Subset.whole(dataset_from_frames(frames, 5.0))


def test_the_sensitivity_is_how_far_random_steps_move_the_predictions(probe, monkeypatch):
    """Against finite differences, on copies of one molecule, which has no stress."""
    monkeypatch.setattr(fisher, "EDGES_PER_GRADIENT", 1)
    (frame,) = general_structures(TABLE, TABLE, np.array([0]), stream=0)
    frames = Subset.whole(
        dataset_from_frames([dataclasses.replace(frame, pbc=np.zeros(3, bool))] * 40, 5.0)
    )
    found = whitening.sensitivity(fisher.measure_fisher(probe, frames))

    one, flat, squares = Subset(frames.dataset, frames.rows[:1]), probe.flat, []
    before = probe.evaluator.predict(one)
    torch.manual_seed(0)
    for _ in range(40):
        step = torch.randn_like(flat.weights)
        for name, part in flat.by_name(step).items():
            part.mul_(1e-6 * flat.is_matrix(name))
        with flat.replaced_by(flat.weights + step):
            after = probe.evaluator.predict(one)
        energy = (after.energy - before.energy)[0] / len(frame.numbers)
        squares.append(np.square(after.forces - before.forces).mean() + energy**2)
    expected = 1e6 * np.sqrt(np.mean(squares)) / (1 + np.sqrt(np.square(before.forces).mean()))
    assert found == pytest.approx(expected, rel=0.3)


def test_one_structure_with_a_huge_gradient_does_not_decide_the_fisher_matrix(probe, monkeypatch):
    monkeypatch.setattr(fisher, "EDGES_PER_GRADIENT", 1)
    frames, labelled = crystals(12), fisher._with_random_labels
    plain = fisher.measure_fisher(probe, frames)

    def magnified(evaluator, part, seed):
        data = labelled(evaluator, part, seed)
        return dataclasses.replace(data, weights=data.weights * (1e3 if seed == 5 else 1))

    monkeypatch.setattr(fisher, "_with_random_labels", magnified)
    found = fisher.measure_fisher(probe, frames)
    assert whitening.sensitivity(found) < 2 * whitening.sensitivity(plain)
    name = "readout.first_weight"
    shapes = (own["left"][name] / own["level"][name] for own in (found, plain))
    torch.testing.assert_close(*shapes)


def test_whitening_makes_a_kronecker_product_a_multiple_of_the_identity(monkeypatch):
    monkeypatch.setattr(whitening, "FACTOR_DAMPING", 0.0)
    torch.manual_seed(0)
    left, right = (root @ root.mT for root in (torch.randn(1, n, n).double() for n in (3, 4)))
    left, right = (7 * part / fisher.mean_diagonal(part) for part in (left, right))
    level = torch.full((1, 1, 1), 7.0).double()
    measured = {"level": {"weight": level}, "left": {"weight": left}, "right": {"weight": right}}
    flat = FlatParameters(LooseParameters({"weight": torch.zeros(3, 4).double()}))
    mapping, columns = whitening.Whitening(flat, whitening.whitening_for(measured)), []
    for unit in torch.eye(12):
        flat.gradient.copy_(unit)
        columns.append(mapping.apply().clone())
    matrix, whole = torch.stack(columns), torch.kron(left[0], right[0]) / 7
    torch.testing.assert_close(matrix @ whole @ matrix, 7 * torch.eye(12).double())


def test_generated_structures_cover_the_table_with_plausible_bonds():
    frames = general_structures(TABLE, np.array([42]), np.arange(2 * len(TABLE)), stream=0)
    assert set(np.concatenate([frame.numbers for frame in frames])) == set(TABLE)
    assert all(42 in frame.numbers for frame in frames[1::2])
    shortest = []
    for frame in frames[:40]:
        atoms = Atoms(frame.numbers, frame.positions, cell=frame.cell, pbc=True)
        first, second, distance = neighbor_list("ijd", atoms, 5.0)
        radii = covalent_radii[frame.numbers]
        shortest.append((distance / (radii[first] + radii[second])).min())
    assert 0.85 < np.median(shortest) < 1.1 and min(shortest) > 0.5


def test_generated_structures_have_only_known_elements_however_they_are_shared_out():
    known = np.array([1, 8])
    whole = general_structures(known, known, np.arange(6), stream=0)
    assert set(np.concatenate([frame.numbers for frame in whole])) == {1, 8}
    (alone,) = general_structures(known, known, np.array([4]), stream=0)
    np.testing.assert_array_equal(alone.positions, whole[4].positions)


@pytest.mark.parametrize(("elements", "cutoff"), [((1, 8), 5.0), ((1, 2), 5.0), ((6,), 12.0)])
def test_light_elements_and_long_cutoffs_give_structures_that_can_be_predicted(elements, cutoff):
    model = M3GNet(ModelShape(units=4, num_blocks=1, cutoff=cutoff))
    model.record = TrainingRecord(known_elements=elements)
    data, rows = generated(LoneWorld(), model, 12, CHECKED)
    assert len(rows) == 12 and 500 < data.degree.max() <= MAX_NEIGHBOURS
