"""What a card may refuse or get wrong must never reach a result unnoticed."""

from pathlib import Path

import pytest
import torch
from ase import Atoms
from ase.build import bulk
from numpy.testing import assert_allclose

from mpi_train import Calculator, RunError, TrainConfig
from mpi_train.devices import failures
from mpi_train.devices.precision import Precision
from mpi_train.kernels.pointwise import Silu
from mpi_train.model.m3gnet.backends import choice
from mpi_train.model.m3gnet.model import M3GNet
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.startup.device_checks import StepCheck, require_working_rule
from mpi_train.step.gradient import LocalGradient
from tests import jobs
from tests.devices.stand_in import StandIn, stand_in_device
from tests.model.pair_potential import PairPotential
from tests.structures import amplified_model, rattled

SHAPE = ModelShape(units=8, num_blocks=1)
COPPER = rattled(bulk("Cu", cubic=True))


@pytest.fixture(autouse=True)
def sound_cards(monkeypatch):
    monkeypatch.setattr(failures, "_lost_cards", {})


@pytest.fixture
def model(tmp_path):
    torch.save(amplified_model(SHAPE).as_checkpoint(), tmp_path / "model.pth")
    return tmp_path / "model.pth"


@pytest.mark.parametrize("fusion", [None, False], ids=["fused", "plain"])
def test_structures_without_edges(model, fusion):
    structures = [Atoms("Si"), Atoms("Si2", [[0, 0, 0], [0, 0, 6]])]
    expected = [Calculator(model).get_potential_energy(atoms) for atoms in structures]
    with stand_in_device():
        calculator = Calculator(model, enable_op_fusion=fusion)
        found = [calculator.get_potential_energy(atoms) for atoms in structures]
    assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("fusion", ["--enable_op_fusion", "--no-enable_op_fusion"])
def test_training_on_a_pass_without_edges(cli, workspace, fusion):
    with Path("train.xyz").open("a") as stream:
        stream.write('1\nProperties=species:S:1:pos:R:3 energy=-1.0 pbc="F F F"\nCu 0 0 0\n')
    flags = ["--keep_isolated_atoms", "--micro_batch_edges", 1, "--epochs", 1, "--no-use_amp"]
    with stand_in_device():
        assert "Training data: 15 frames" in cli(*jobs.TINY, *flags, fusion)


def test_a_card_that_rounds_fp32_products_gives_no_prediction(cli, workspace, model):
    with stand_in_device() as card:
        card.rounds_products = True
        with pytest.raises(RunError, match=r'does not agree.*Pass device="cpu"'):
            Calculator(model)
        files = ["--load_model_path", model, "--data_path", "test.xyz", "--output", "out.xyz"]
        assert "does not agree" in cli("predict", *files, status=1)
        assert "does not agree" in cli(*jobs.TINY, "--epochs", 1, "--use_amp", status=1)
    assert not Path("out.xyz").exists()


def test_a_wrong_fused_prediction_is_passed_over(model, monkeypatch):
    monkeypatch.setattr(Silu, "_times_slope", lambda self, factor: factor * 0.5)
    with stand_in_device():
        assert Calculator(model).kernels == "plain"
        with pytest.raises(RunError, match=r'results differ.*Use kernels="auto"'):
            Calculator(model, kernels="portable")


def test_a_run_in_mixed_precision_tests_the_gradient_in_fp32_too(monkeypatch):
    curvature = Silu._curvature
    monkeypatch.setattr(Silu, "_curvature", lambda *given: 1.05 * curvature(*given))
    monkeypatch.setattr(choice, "fault_of", lambda *_, **__: None)  # which would find it first
    with stand_in_device():
        test, mixed = StepCheck(M3GNet(SHAPE), StandIn()), Precision(torch.bfloat16, emulated=True)
        assert test.judge(mixed, kernels="auto").passed
        with pytest.raises(RunError, match="Pass --no-enable_op_fusion"):
            test.require(mixed, kernels="auto")


def test_the_check_of_a_step_serves_another_potential():
    with stand_in_device() as card:
        check = StepCheck(PairPotential.blank(TrainConfig()), StandIn())
        check.require(Precision(), kernels="auto")
        card.rounds_products = True
        with pytest.raises(RunError, match="Pass --device cpu"):
            check.require(Precision(), kernels="auto")


def test_training_does_not_go_on_after_the_queue_ran_out_of_memory(cli, workspace, monkeypatch):
    compute = LocalGradient.compute

    def failing(self, share, *rest):
        card.queue_fails = len(share.structures) == 4  # the self-test has three
        return compute(self, share, *rest)

    monkeypatch.setattr(LocalGradient, "compute", failing)
    with stand_in_device() as card:
        output = cli(*jobs.TINY, "--epochs", 1, status=1)
    assert "cannot use that card again" in output and "Going on with" not in output


def test_no_calculator_uses_a_card_whose_queue_has_failed(model):
    with stand_in_device() as card:
        first, second = Calculator(model), Calculator(model)
        first.get_forces(bulk("Cu"))
        card.queue_fails = True
        for calculator in (first, first, second):
            with pytest.raises(RunError, match="cannot use that card again"):
                calculator.get_forces(COPPER)


@pytest.mark.parametrize("subject", ["step", "rule"])
def test_a_failed_queue_is_not_blamed_on_the_path_under_test(subject):
    with stand_in_device() as card, pytest.raises(failures.DeviceLost):
        card.queue_fails = True
        if subject == "step":
            StepCheck(M3GNet(SHAPE), StandIn()).judge(Precision(), kernels="auto")
        else:
            require_working_rule("soap", StandIn())
