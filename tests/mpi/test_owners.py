"""Ranks divide the optimizer's work, and still arrive where one rank does."""

import pytest
import torch

from mpi_train.model.m3gnet import M3GNet
from mpi_train.model.shape import ModelShape
from mpi_train.optim.flat import FlatParameters
from mpi_train.optim.optimizer import Optimizer
from mpi_train.optim.whitening import unit_whitening
from mpi_train.parallel.allreduce import length_of
from mpi_train.step.owners import divide
from tests import jobs, sabotage

SOAP = [*jobs.EXACT, "--optimizer", "soap", "--num_blocks", 2, "--epochs", 2]


def test_a_fine_tuning_is_the_same_on_ranks_that_change_as_on_one(cli, reference, workspace):
    """With whitened SOAP and its clipping: on uneven hosts, on one host, and then on one rank."""
    arguments = ["--load_model_path", reference / "results", "--dtype", "float64", "--epochs", 5]
    arguments += ["--batch_size", 3]
    cli(*arguments, "--save_path", "one")
    for step, ranks, ranks_per_host in ((6, 3, 2), (18, 2, 2)):
        stop = sabotage.options(rank=0, step=step, action="SIGUSR1", ranks_per_host=ranks_per_host)
        jobs.run(workspace, arguments, ranks=ranks, status=75, **stop)
    assert "Continuing after 3 epochs" in cli(*arguments)
    jobs.assert_same_run("results", "one", tolerance=1e-7)


def test_owners_within_hosts_that_take_local_steps_resume_bit_for_bit(workspace):
    arguments, hosts = [*SOAP, "--sync_every", 2], {"ranks_per_host": 2}
    jobs.run(workspace, [*arguments, "--save_path", "whole"], ranks=3, **sabotage.options(**hosts))
    stop = sabotage.options(rank=1, step=4, action="SIGUSR1", **hosts)
    jobs.run(workspace, arguments, ranks=3, status=75, **stop)
    jobs.run(workspace, arguments, ranks=3, **sabotage.options(**hosts))
    jobs.assert_same_run("results", "whole", tolerance=0)


def test_members_with_owners_are_replaced_and_saved_whole(cli, workspace):
    """Of three ranks, one member has two."""
    arguments = [*SOAP, "--population", 2, "--population_mode", "pbt", "--pbt_interval", 1]
    cli(*arguments, "--save_path", "one")
    jobs.run(workspace, arguments, ranks=3)
    for run in ("one", "results"):
        cli(*arguments, "--save_path", run, "--epochs", 3)
    for member in "01":
        jobs.assert_same_run(f"results/members/{member}", f"one/members/{member}", tolerance=1e-6)


def test_devices_that_round_differently_keep_the_same_weights_unaided(workspace):
    plan = {"rank": 1, "round_steps_differently": True, "record_weights": True}
    output = jobs.run(workspace, SOAP, ranks=2, **sabotage.options(**plan, ranks_per_host=1))
    assert "round the update differently" not in output
    assert (workspace / "weights.0").read_bytes() == (workspace / "weights.1").read_bytes()


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_the_released_shape_is_divided_whole_and_evenly(ranks):
    flat = FlatParameters(M3GNet(ModelShape()))
    pieces = divide(flat, ranks)
    spans = sorted((span for piece in pieces for span in piece), key=lambda span: span.start)
    assert spans == list(flat.spans().values())
    assert max(map(length_of, pieces)) < (1 + 0.03 * ranks) * len(flat.weights) / ranks


@pytest.mark.parametrize("rule", ["soap", "muon"])
def test_a_rank_that_owns_nothing_can_still_follow_the_updates(rule):
    flat = FlatParameters(torch.nn.Linear(3, 3))
    optimizer = Optimizer(flat, 1.0, 0.9, rule, whitening=unit_whitening(flat))
    optimizer.restrict_to([])
    for _ in range(20):
        assert optimizer.load(optimizer.prepare_load()) == 0
        optimizer.update(lr=0.1, norm=1.0)
    assert not any(optimizer.rule.tensors().values())
