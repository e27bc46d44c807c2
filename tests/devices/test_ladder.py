import dataclasses

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk

from mpi_train.data.batching import Batcher
from mpi_train.data.dataset import dataset_from_frames
from mpi_train.data.ladder import Ladder, Sizes
from mpi_train.devices.device import Device
from mpi_train.loss import Loss
from mpi_train.model.m3gnet.backends.portable import PortablePredictor
from mpi_train.optim.flat import FlatParameters
from mpi_train.startup.recipe.defaults import default_batch_size
from tests.structures import amplified_model, assorted, labelled_frames, rattled, shared_file
from tools.benchmarks.graph_capture import padding_of
from tools.benchmarks.runs import read_set


@pytest.mark.parametrize(
    "structures", [assorted(), [Atoms("H")], [rattled(bulk("Cu").repeat(2))]], ids=len
)
def test_padding_changes_no_error_and_no_gradient(structures):
    model = amplified_model().requires_grad_()
    shape, flat = model.shape, FlatParameters(model)
    dataset = dataset_from_frames(labelled_frames(structures), shape.cutoff)
    plain = Batcher(
        dataset, shape.threebody_cutoff, model.reference_energies, Device(), torch.float64
    )
    padded = dataclasses.replace(plain, ladder=Ladder(shape.cutoff, shape.threebody_cutoff))
    results = []
    for batcher in (plain, padded):
        graphs, targets = batcher(np.arange(len(dataset)), np.ones(3)).to(Device())
        flat.gradient.zero_()
        loss, sums = Loss()(PortablePredictor(model)(graphs, train=True), targets)
        loss.backward()
        results.append((sums, flat.gradient.clone()))
    assert len(graphs.centre) > dataset.edge_count.sum()
    assert (graphs.centre.diff() >= 0).all() and (graphs.near.diff() >= 0).all()
    assert torch.equal(graphs.near_centre, graphs.centre[graphs.near])
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-12)


def test_every_size_has_room_to_spare_and_large_passes_have_none():
    random = np.random.RandomState(0)
    for proportions in ([], [Sizes(1000, 500, 30, 2)], [Sizes(10, 0, 50, 9)]):
        ladder = Ladder(5.0, 4.0).fitted_to(proportions)
        for edges in random.randint(0, 50_000, 100) // random.choice([1, 100], 100):
            used = Sizes(edges, random.randint(edges + 1), *random.randint(1, 300, 2))
            assert (np.subtract(ladder.slots_for(used), used) > 0).all()
        assert ladder.slots_for(Sizes(100_000, 50_000, 2000, 1)) is None


@pytest.mark.parametrize(
    "name", ["mattersim/mpf-alkali-TP.xyz", "silicon/train.xyz", "water30/train.xyz"]
)
def test_public_sets_need_little_padding_and_few_sizes(name):
    train = read_set(shared_file(name))
    padding = padding_of(train, default_batch_size(train, from_scratch=False), epochs=3)
    assert 0 < padding.added_cost <= 0.15 and padding.sizes <= 25
