"""Captured graphs, recorded and run again on the CPU."""

import copy
import dataclasses
import os

import numpy as np
import pytest
import torch
from ase.build import bulk

from mpi_train.calculator import Calculator
from mpi_train.data.dataset import Subset
from mpi_train.devices import capture as graph_capture
from mpi_train.devices import graphs
from mpi_train.devices.accelerators import Ascend
from mpi_train.devices.capture import GraphCapture, Work
from mpi_train.devices.device import Device
from mpi_train.devices.precision import FULL_PRECISION, Precision
from mpi_train.files import torch_bytes
from mpi_train.loss import Loss
from mpi_train.model.m3gnet.backends.triton import TritonPredictor
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.optim.flat import FlatParameters
from mpi_train.parallel.world import LoneWorld
from mpi_train.step.synchronous import Requests
from tests import jobs, sabotage
from tests.devices.npu_registry import CAPTURABLE
from tests.devices.real_step import FRAMES, TINY, step_on
from tests.devices.recording import (
    CapturingStandIn,
    HostCounter,
    RecordingCard,
    install_capturing_npu,
    recording_card,
)
from tests.devices.stand_in import stand_in_device
from tests.kernels.comparing import require_triton
from tests.structures import amplified_model, rattled

FP16 = Precision(torch.float16, emulated=True)


@pytest.fixture
def world():
    return LoneWorld()


def batches(count):
    random = np.random.RandomState(0)
    return [random.choice(len(FRAMES), 2, replace=False) for _ in range(count)]


def trained(world, steps, launches, precision=FULL_PRECISION, frames=FRAMES, **flags):
    """Without `launches`, the same padded passes run eagerly."""
    stepper, evaluator = step_on(world, RecordingCard(), TINY, frames, precision, **flags)
    if not launches:
        evaluator.micro_batches.capture._is_full = True
    stepper.state.loss_scale.value = 2.0**10
    for number, _ in enumerate(stepper.take(batches(steps), Requests)):
        if number == 12:
            stepper.state.loss_scale.value = 2.0**26  # which overflows, and backs off
    return stepper.state, evaluator.micro_batches.capture.launches


def assert_same_bits(state, expected):
    torch.testing.assert_close(
        state.optimizer.tensors(), expected.optimizer.tensors(), rtol=0, atol=0
    )
    assert state.progress == expected.progress and state.loss_scale == expected.loss_scale


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"from_scratch": True, "micro_batch_edges": 100},
        {"optimizer": "adamw", "enable_op_fusion": False},
        {"optimizer": "muon", "keep_general": False},
    ],
    ids=str,
)
def test_launch_gives_the_eager_bits_across_batches_and_rates(world, flags):
    with recording_card(shuffles=False):
        (state, launches), (expected, none) = (trained(world, 22, own, **flags) for own in (1, 0))
    assert launches >= 28 and none == 0
    assert len({state.learning_rate(step) for step in range(22)}) > 15
    assert_same_bits(state, expected)


def test_launch_gives_the_eager_bits_across_overflows_and_a_skipped_fp16_step(world):
    frames = [*FRAMES]
    frames[5] = dataclasses.replace(frames[5], energy=1e39)  # beyond float32
    with recording_card(shuffles=False), np.errstate(over="ignore"):
        (state, launches), (expected, _) = (trained(world, 18, own, FP16, frames) for own in (1, 0))
    assert launches >= 25 and state.progress.skipped_steps >= 2
    assert 1 < state.loss_scale.value < 2.0**26
    assert_same_bits(state, expected)


def test_a_gradient_that_no_loss_scale_mends_leaves_the_scale_as_it_was(world):
    stepper, _ = step_on(world, Device(), TINY, FRAMES, FP16, kernels="portable")
    state, steps = stepper.state, stepper.take(batches(2), Requests)
    next(steps)
    before = copy.copy(state.loss_scale)
    stepper.device.mark_step = lambda: state.flat.gradient.fill_(np.nan)
    next(steps)
    assert state.progress.skipped_steps == 1 and state.loss_scale == before and before.value > 1


def test_tritons_step_has_only_capturable_operators_and_launches_to_the_same_bits(
    world, monkeypatch
):
    require_triton()
    monkeypatch.setattr(
        "mpi_train.model.m3gnet.model.M3GNet.predictor",
        lambda model, *_, **__: TritonPredictor(model),
    )
    found = []
    for is_captured in (False, True):
        with recording_card(shuffles=False) as runtime:
            stepper, evaluator = step_on(world, RecordingCard(), TINY, FRAMES)
            evaluator.micro_batches.capture._is_full = not is_captured
            list(stepper.take([np.array([first]) for first in (0, 2, 4)], Requests))
        found.append(stepper.state)
    assert runtime.graphs[0].names - CAPTURABLE == {"mpi_train::launch"}
    assert evaluator.micro_batches.capture.launches == 2
    assert_same_bits(*found)


def test_a_captured_step_of_the_1m_shape_takes_few_operations_and_one_wait(world):
    device = CapturingStandIn()
    with stand_in_device() as memory:
        stepper, _ = step_on(world, device, ModelShape(), FRAMES, FP16, batch_size=1)
        stepper.state.optimizer.updates, stepper.state.loss_scale.value = 1024, 2.0
        steps = stepper.take([np.array([0])] * 3, Requests)
        next(steps), next(steps)
        reads, launches = memory.reads_by_host, device.runtime.launches
        with HostCounter(device.runtime) as counter:
            next(steps)
    assert device.runtime.launches - launches == 2 and stepper.state.optimizer.updates == 1027
    assert counter.operations + 2 <= 40
    assert counter.synchronisations == memory.reads_by_host - reads == 1


@pytest.fixture(scope="module")
def eager_state():
    with recording_card():
        return trained(LoneWorld(), 6, launches=False, graph_capture=False)[0]


@pytest.mark.parametrize("sound_graphs", [0, 1], ids=["pass", "update"])
@pytest.mark.parametrize("fault", ["begin", "operator", "end", "launch", "incomplete"])
def test_a_failed_trial_costs_one_line_and_no_result(
    world, eager_state, logged_warnings, fault, sound_graphs
):
    with recording_card(fault, sound_graphs) as runtime:
        state, _ = trained(world, 6, launches=True)
        assert bool(graphs.unfinished_graphs) == (fault in ("begin", "end"))
    assert len(logged_warnings) == 1 and "Graph capture is off" in logged_warnings[0]
    assert runtime.current is runtime.default and len(runtime.graphs) == sound_graphs + 1
    np.testing.assert_allclose(state.progress.sums, eager_state.progress.sums, rtol=1e-3)


def test_the_trial_finds_a_frozen_number_and_a_wait(logged_warnings):
    for make in (lambda n: lambda x: [x * n], lambda n: lambda x: [x * (x[0].item() * n)]):
        capture = GraphCapture(RecordingCard())
        with recording_card():
            found = [capture.run(Work(0, make(n)), [torch.ones(1)])[0].item() for n in (1, 2, 3)]
        assert found == [1, 2, 3] and not capture.is_on
    assert "differs from the eager" in logged_warnings[0] and "during capture" in logged_warnings[1]


def test_graphs_are_bounded_in_number_and_in_memory(monkeypatch):
    monkeypatch.setattr(graph_capture, "MOST_GRAPHS", 3)
    for loss_per_graph, expected in ((0, 3), (30, 2)):
        device = RecordingCard()
        device.free_memory = lambda own=device, n=loss_per_graph: 100 - n * len(own.runtime.graphs)
        capture = GraphCapture(device)
        for size in [*range(10, 30), *np.repeat(range(1, 7), 3)]:
            assert capture.run(Work(0, lambda x: [x + x]), [torch.ones(size)])[0].sum() == 2 * size
        assert len(device.runtime.graphs) == capture.launches == expected


def test_graphs_give_up_their_memory_before_passes_are_halved(world, logged_warnings):
    with recording_card() as runtime:
        stepper, evaluator = step_on(world, RecordingCard(), TINY, FRAMES)
        steps, limit = stepper.take([np.array([0, 1])] * 4, Requests), evaluator.micro_batches.limit
        next(steps), next(steps)

        def out_of_memory(*_):
            raise torch.OutOfMemoryError("out of memory")

        runtime.graphs[0].calls.insert(5, (out_of_memory, (), {}, None))
        assert len(list(steps)) == 2
    assert logged_warnings == [
        "Graph capture is off: the memory ran out. Small steps will be slower."
    ]
    assert (
        evaluator.micro_batches.limit == limit and not evaluator.micro_batches.capture.holds_memory
    )


def test_validation_follows_weights_that_change_or_move(world):
    with recording_card():
        stepper, evaluator = step_on(world, RecordingCard(), TINY, FRAMES)
        data, flat = Subset.whole(stepper.planner.dataset), stepper.state.flat
        micro_batches = type(evaluator.micro_batches)(evaluator.micro_batches.device, 10**6)
        eager = dataclasses.replace(evaluator, micro_batches=micro_batches)
        for number in range(7):
            flat = FlatParameters(evaluator.model) if number == 4 else flat
            flat.weights.mul_(0.9)
            found, expected = (own.score(world, data, Loss()) for own in (evaluator, eager))
            assert found == pytest.approx(expected, rel=1e-5)
    assert evaluator.micro_batches.capture.launches == 2 + 1


def test_dynamics_is_captured_and_follows_the_cpus(tmp_path):
    file = tmp_path / "model.pth"
    file.write_bytes(torch_bytes(amplified_model(TINY, torch.float32).as_checkpoint()))
    atoms, cpu = bulk("Cu", cubic=True), Calculator(file, enable_op_fusion=False)
    with recording_card() as runtime:
        card, eager = Calculator(file), Calculator(file, graph_capture=False)
        eager.get_forces(atoms), eager.get_forces(rattled(atoms))
        assert not runtime.graphs
        for number in range(10):
            atoms.rattle(0.02, seed=number)
            atoms.set_cell(atoms.cell * (0.9 if number == 5 else 1.001), scale_atoms=True)
            for name in ("energy", "forces", "stress"):
                found, expected = (own.get_property(name, atoms) for own in (card, cpu))
                np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
        assert len(runtime.graphs) >= 2 and runtime.launches >= 6
        np.testing.assert_allclose(
            copy.deepcopy(card).get_forces(atoms), cpu.get_forces(atoms), atol=1e-4
        )


def test_ascend_captures_under_its_own_names_but_not_with_task_queue_2(
    monkeypatch, logged_warnings
):
    install_capturing_npu(monkeypatch)
    for queue, launches in (("1", 1), ("2", 0)):
        os.environ["TASK_QUEUE_ENABLE"] = queue
        capture = GraphCapture(Ascend(0))
        capture.device.torch_device = torch.device("cpu")
        for value in (1.0, 2.0, 3.0):
            assert capture.run(Work(0, lambda x: [x * x]), [torch.tensor(value)])[0] == value**2
        assert capture.launches == launches
    assert len(logged_warnings) == 1 and "TASK_QUEUE_ENABLE=2" in logged_warnings[0]


RUN = [*jobs.TINY, "--no-use_amp", "--balance", "edges"]


def test_a_run_that_launches_and_resumes_is_the_cpus(cli, workspace):
    cli(*RUN, "--epochs", 4, "--save_path", "cpu")
    with recording_card() as runtime:
        cli(*RUN, "--epochs", 4, "--max_time", "0.001s", "--no-graph_capture", status=75)
        assert not runtime.graphs
        assert "capture" not in cli(*RUN, "--epochs", 4)
    assert runtime.launches > 16
    jobs.assert_same_run("results", "cpu", tolerance=2e-5)


def test_hosts_choose_together_even_if_one_cannot_capture(cli, workspace):
    arguments = [*RUN, "--num_blocks", 2, "--epochs", 10, "--batch_size", 2, "--lr", 1e-4]
    cli(*arguments, "--save_path", "cpu")
    plan = sabotage.options(ranks_per_host=1, recording_card={"1": "operator"}, record_weights=True)
    output = jobs.run(workspace, arguments, ranks=2, **plan)
    assert output.count("Graph capture is off") == output.count("an overlapped exchange") == 1
    assert (workspace / "weights.0").read_bytes() == (workspace / "weights.1").read_bytes()
    jobs.assert_same_run("results", "cpu", tolerance=2e-5)


def test_a_card_that_is_lost_in_capturing_an_update_ends_all_ranks(workspace):
    plan = sabotage.options(recording_card={"1": "queue in update"})
    output = jobs.run(workspace, [*RUN, "--epochs", 2], ranks=2, status=1, **plan)
    assert "On rank 1" in output and "Pass --no-graph_capture" in output
