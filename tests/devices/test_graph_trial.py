"""On a card that adds in any order, a graph's trial tells rounding from a fault, at any fit."""

import ase.io
import numpy as np
import pytest
import torch
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator

from mpi_train.devices.capture import GraphCapture, Work
from mpi_train.devices.precision import FULL_PRECISION, Precision
from mpi_train.inference.evaluator import on_host
from mpi_train.model.m3gnet.backends.portable import PortablePredictor
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.parallel.world import LoneWorld
from tests import jobs
from tests.devices.real_step import step_on
from tests.devices.recording import RecordingCard, recording_card
from tests.structures import amplified_model, batch_of, frame_of, rattled

SHAPE = ModelShape(units=16, num_blocks=1)
FP16 = Precision(torch.float16, emulated=True)
PRECISIONS = pytest.mark.parametrize("precision", [FULL_PRECISION, FP16], ids=["fp32", "fp16"])
CARD = RecordingCard()  # one for all, so that its kernels are checked only once


@pytest.fixture(autouse=True)
def capture_is_on():
    CARD.can_capture = True


def fitted(count, precision):
    """Structures with their labels. Training fits the predictions of its own precision."""
    model, random = amplified_model(SHAPE, torch.float32), np.random.default_rng(0)
    for seed in range(count):
        atoms = rattled(bulk("Cu", cubic=True).repeat((1, 1, 1 + seed % 2)), seed)
        graphs = batch_of(model, [frame_of(atoms)]).graphs
        found = PortablePredictor(model, precision)(graphs, train=False)
        (energy,), forces, (stress,) = map(on_host, found)
        energy += model.reference_energies[atoms.numbers].sum()
        forces += 1e-6 * random.normal(size=forces.shape)
        yield atoms, {"energy": energy, "forces": forces, "stress": stress}


def fitted_step(precision, **flags):
    frames = [frame_of(atoms, **labels) for atoms, labels in fitted(4, precision)]
    return step_on(LoneWorld(), CARD, SHAPE, frames, precision, **flags)


def gradient_after_trial(stepper, loss_scale):
    for plan in stepper.planner.plans([np.array([0, 1]), np.array([2, 3])]):
        assert stepper.local.compute(plan.shard, loss_scale).is_finite
    return stepper.state.flat.gradient / loss_scale


def test_a_continued_and_well_fitted_run_in_fp16_keeps_its_graphs_for_200_steps(cli, workspace):
    torch.save(amplified_model(SHAPE, torch.float32).as_checkpoint(), "start.pth")
    frames = []
    for atoms, labels in fitted(22, FP16):
        atoms.calc = SinglePointCalculator(atoms, **labels)
        frames.append(atoms)
    ase.io.write("train.xyz", frames[:20], parallel=False)
    ase.io.write("test.xyz", frames[20:], parallel=False)
    flags = ["--load_model_path", "start.pth", "--no-keep_general", "--optimizer", "adam"]
    flags += ["--lr", 1e-9, "--batch_size", 1, "--use_amp", "--amp_dtype", "fp16"]
    flags += ["--reference_energies", "keep"]
    cli(*flags, "--epochs", 1, "--kernels", "portable")
    with recording_card() as runtime:
        output = cli(*flags, "--epochs", 11)
    assert "; float16 products" in output and "Graph capture is off" not in output
    history = jobs.history("results")
    assert len(history) == 11 and history[-1]["valid_mae_f"] < 1e-3
    assert runtime.launches >= 2 * 200 - len(runtime.graphs)  # a pass and an update in each step


def wrong_kernel(name, occurrence, after=0):
    """A fault by which one result in a graph is 20% too large."""

    def fault(calls):
        places = [n for n, call in enumerate(calls) if call[0].overloadpacket.__name__ == name]
        place = places[occurrence] + after
        result = calls[place][-1]
        calls.insert(place + 1, (torch.ops.aten.mul_.Scalar, (result, 1.2), {}, result))

    return fault


WRONG_KERNELS = {
    "first product": wrong_kernel("mm", 0),
    "product of the reverse sweep": wrong_kernel("bmm", -1),
    "sum over edges": wrong_kernel("index_add_", 1),
    "stress": wrong_kernel("index_add", -2),
    "units of the predictions": wrong_kernel("smooth_l1_loss", 0, after=-1),
    "slope of the loss": wrong_kernel("smooth_l1_loss_backward", 0),
    "one parameter's gradient": wrong_kernel("add_", -1),
}


@PRECISIONS
@pytest.mark.parametrize("fault", WRONG_KERNELS.values(), ids=WRONG_KERNELS)
def test_one_wrong_kernel_is_caught_at_a_good_fit(precision, fault, logged_warnings):
    with recording_card(fault):
        gradient_after_trial(fitted_step(precision)[0], 2.0**10)
    (warning,) = logged_warnings
    assert "Graph capture is off: a launch differs" in warning


@PRECISIONS
def test_the_trial_leaves_the_gradient_of_the_real_labels(precision):
    with recording_card(shuffles=False) as runtime:
        tried, eager = (fitted_step(precision)[0] for _ in range(2))
        eager.local.micro_batches.capture._is_full = True
        assert torch.equal(*(gradient_after_trial(own, 2.0**10) for own in (tried, eager)))
    assert runtime.launches == 1


@pytest.mark.parametrize("fault", [None, wrong_kernel("bmm", -1)], ids=["sound", "wrong"])
def test_a_loss_scale_that_only_small_errors_allow_does_not_hold_up_the_trial(fault):
    with recording_card(fault) as runtime:
        stepper, _ = fitted_step(FP16, huber_delta=100.0)
        gradient_after_trial(stepper, 2.0**18)
    assert runtime.launches == 1 and stepper.device.can_capture == (fault is None)


@pytest.mark.parametrize("error", [0, 1])
def test_a_result_that_is_only_rounding_is_judged_by_that_of_eager_runs(error):
    terms = 1e3 * torch.randn(50, 100, generator=torch.Generator().manual_seed(0))
    terms, index = torch.cat([terms, -terms]), torch.zeros(100, dtype=torch.int64)
    capture = GraphCapture(RecordingCard())
    with recording_card():
        for shift in (error, 0):  # the graph keeps the first
            work = Work(0, lambda x, n=shift: [x.new_zeros(1, 100).index_add(0, index, x) + n])
            capture.run(work, [terms])
    assert capture.is_on == (not error)
