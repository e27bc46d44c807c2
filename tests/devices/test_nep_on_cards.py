"""A NEP's step and predictions on the paths of a card, as far as a CPU can show them."""

import numpy as np
import torch
from numpy.testing import assert_allclose

from mpi_train import Calculator
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.devices.device import Device
from mpi_train.diagnostics.bench.counting import OperationCounter
from mpi_train.inference.evaluator import evaluator_on
from mpi_train.startup.recipe.trial_step import trial_step
from mpi_train.step.build import StepOptions
from mpi_train.step.synchronous import Requests
from tests import jobs
from tests.devices.npu_registry import CAPTURABLE, RefusingLostDerivatives, Trace
from tests.devices.recording import RecordingCard, recording_card
from tests.devices.stand_in import stand_in_device
from tests.devices.test_npu_operations import NpuInName
from tests.model.nep.samples import alloy, random_nep
from tests.structures import labelled_frames

TYPES, SHAPE = ["W", "Nb"], {"zbl": 2.4, "zbl_inner": 1.2, "l_max": (4, 2, 1)}
CONFIG = TrainConfig(model="nep", from_scratch=True, batch_size=2, epochs=40, balance="edges")


def stepper_on(device):
    frames = labelled_frames([alloy(TYPES, seed) for seed in range(4)])
    evaluator = evaluator_on(device, random_nep(TYPES, **SHAPE), CONFIG)
    train = Subset.whole(dataset_from_frames(frames, 5.0))
    return trial_step(evaluator, train, CONFIG, StepOptions()), evaluator.micro_batches.capture


def test_the_step_has_only_capturable_operators_and_never_waits():
    with recording_card():
        stepper, _ = stepper_on(NpuInName())
        stepper.state.optimizer.updates = 1027
        with RefusingLostDerivatives(), Trace() as trace, OperationCounter() as counter:
            list(stepper.take([np.arange(2)], Requests))
    assert {"tanh_backward", "acos"} <= trace.names and trace.names - CAPTURABLE == set()
    assert trace.dtypes == {torch.int64, torch.float32, torch.bool}
    assert counter.synchronisations == 0


def test_captured_steps_and_predictions_are_the_cpus():
    batches, weights = [np.array([step % 4, (step + 1) % 4]) for step in range(8)], []
    with recording_card():
        for device in (Device(), RecordingCard()):
            stepper, capture = stepper_on(device)
            list(stepper.take(batches, Requests))
            weights.append(stepper.state.progress.sums)
        assert capture.launches
        model = random_nep(TYPES, **SHAPE)
        on_cpu, on_card = (
            Calculator.for_models([model], own, CONFIG) for own in (Device(), device)
        )
        for atoms in (alloy(TYPES, seed) for seed in range(6)):
            assert_allclose(on_card.get_forces(atoms), on_cpu.get_forces(atoms), atol=1e-4)
        assert on_card._predictors[0].captured.capture.launches
    assert_allclose(*weights, rtol=1e-3)


def test_a_run_on_a_device_that_is_not_the_cpu(cli, workspace):
    words = ["--model", "nep", "--epochs", 2, "--batch_size", 4, "--lr", 1e-3]
    cli(*words, "--save_path", "cpu")
    with stand_in_device():
        assert "A training step against the CPU's" in cli("check", "--model", "nep")
        cli(*words)
    errors = (jobs.summary(folder)["final"]["valid_mae_f"] for folder in ("results", "cpu"))
    assert_allclose(*errors, rtol=0.02)
