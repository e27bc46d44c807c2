"""Ranks divide the optimizer's work, and still arrive where one rank does."""

import numpy as np
import pytest
import torch

from mpi_train.model.m3gnet.model import M3GNet
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.optim.flat import FlatParameters
from mpi_train.optim.optimizer import Optimizer
from mpi_train.optim.whitening import unit_whitening
from mpi_train.parallel.allreduce import length_of
from mpi_train.run_folder.checkpoints import read_checkpoint
from mpi_train.startup.device_checks import LooseParameters
from mpi_train.step.owners import divide
from tests import in_turn, jobs
from tests.in_turn import job

SOAP = [*jobs.EXACT, "--optimizer", "soap", "--num_blocks", 2, "--epochs", 2]
PBT = [*SOAP, "--population", 2, "--population_mode", "pbt", "--pbt_interval", 1]
TUNING = ["--load_model_path", "start", "--dtype", "float64", "--epochs", 4, "--batch_size", 3]
STOP = {"status": 75, "rank": 0, "action": "SIGUSR1"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folder of all runs, since starting the ranks takes longer than they do."""
    folder = jobs.write_data(tmp_path_factory.mktemp("owners"))
    local = [*SOAP, "--sync_every", 2, "--save_path"]
    unlike = {"rank": 1, "round_steps_differently": True, "record_weights": True}
    outputs = in_turn.run(
        folder,
        job(2, [*SOAP, "--save_path", "start"], ranks_per_host=1, **unlike),
        job(1, [*TUNING, "--save_path", "tuned_alone"]),
        job(3, [*TUNING, "--save_path", "tuned"], ranks_per_host=2, step=6, **STOP),
        job(2, [*TUNING, "--save_path", "tuned"], step=17, **STOP),
        job(1, [*TUNING, "--save_path", "tuned"]),
        job(3, [*local, "local_unbroken"], ranks_per_host=2),
        job(3, [*local, "local"], ranks_per_host=2, step=4, **STOP),
        job(3, [*local, "local"], ranks_per_host=2),
        job(1, [*PBT, "--save_path", "pbt_alone"]),
        job(3, [*PBT, "--save_path", "pbt"]),
    )
    assert not any("round the update differently" in output for output in outputs)
    return folder


def test_devices_that_round_differently_keep_the_same_weights_unaided(runs):
    assert (runs / "weights.0").read_bytes() == (runs / "weights.1").read_bytes()


def test_a_fine_tuning_is_the_same_on_ranks_that_change_as_on_one(runs):
    """With whitened SOAP and its clipping: on uneven hosts, on one host, and then on one rank."""
    jobs.assert_same_run(runs / "tuned", runs / "tuned_alone", tolerance=1e-7)


def test_owners_within_hosts_that_take_local_steps_resume_bit_for_bit(runs):
    jobs.assert_same_run(runs / "local", runs / "local_unbroken", tolerance=0)


def test_members_with_owners_are_replaced_and_saved_whole(runs):
    """Of three ranks, one member has two."""
    saved = (read_checkpoint(runs / name).state["population"] for name in ("pbt", "pbt_alone"))
    for members in zip(*(population["members"] for population in saved), strict=True):
        for kind in ("weights", "left_covariance"):
            found, expected = (member["tensors"][kind] for member in members)
            torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_the_released_shape_is_divided_whole_and_evenly(ranks):
    flat = FlatParameters(M3GNet(ModelShape()))
    pieces = divide(flat, np.ones(ranks))
    spans = sorted((span for piece in pieces for span in piece), key=lambda span: span.start)
    assert spans == list(flat.spans().values())
    assert max(map(length_of, pieces)) < (1 + 0.03 * ranks) * len(flat.weights) / ranks


def test_a_slower_rank_owns_less():
    fast, slow = map(length_of, divide(FlatParameters(M3GNet(ModelShape())), np.array([3, 1])))
    assert fast / slow == pytest.approx(3, rel=0.2)


@pytest.mark.parametrize("rule", ["soap", "muon"])
def test_a_rank_that_owns_nothing_can_still_follow_the_updates(rule):
    flat = FlatParameters(LooseParameters({"weight": torch.eye(3), "bias": torch.ones(3)}))
    optimizer = Optimizer(flat, 1.0, 0.9, rule, whitening=unit_whitening(flat))
    optimizer.restrict_to([])
    for _ in range(20):
        assert optimizer.load(for_covariances=True) == 0
        optimizer.update(lr=0.1, norm=1.0)
    assert not any(optimizer.rule.tensors().values())
