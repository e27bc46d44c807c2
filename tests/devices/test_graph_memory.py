"""Graphs hold memory and a stream for as long as their owner lives, and no longer."""

import gc
import weakref

import numpy as np
import pytest
import torch
from ase.build import bulk

from mpi_train.calculator import Calculator
from mpi_train.data.dataset import Subset
from mpi_train.devices import graphs
from mpi_train.devices.accelerators import Ascend
from mpi_train.devices.capture import GraphCapture, Work
from mpi_train.inference.micro_batches import default_micro_batch_edges
from mpi_train.loss import Loss
from mpi_train.model.m3gnet.model import M3GNet
from mpi_train.parallel.world import LoneWorld
from mpi_train.step.synchronous import Requests
from tests.devices.real_step import FRAMES, TINY, step_on
from tests.devices.recording import RecordingCard, install_capturing_npu, recording_card
from tests.structures import amplified_model, rattled


@pytest.fixture(autouse=True)
def without_garbage_collection():
    gc.disable()
    yield
    gc.enable()


def with_graph(device):
    capture = GraphCapture(device)
    for _ in range(2):
        capture.run(Work(0, lambda x: [x * x]), [torch.ones(1)])
    return capture


def forget(runtime):
    """Returns weak references to its graphs."""
    references = list(map(weakref.ref, runtime.graphs))
    runtime.graphs.clear()
    return references


def test_a_dropped_calculator_frees_its_graphs_at_once(tmp_path):
    torch.save(amplified_model(TINY).as_checkpoint(), tmp_path / "model.pth")
    with recording_card() as runtime:
        calculator = Calculator(tmp_path / "model.pth")
        for seed in range(2):
            calculator.get_forces(rattled(bulk("Cu"), seed))
        (graph,) = forget(runtime)
    assert graph() is not None
    del calculator
    assert graph() is None


def test_a_dropped_training_frees_its_graphs_at_once():
    with recording_card() as runtime:
        stepper, evaluator = step_on(LoneWorld(), RecordingCard(), TINY, FRAMES, optimizer="adam")
        for _ in stepper.take([np.array([0])] * 2, Requests):
            evaluator.score(LoneWorld(), Subset.whole(stepper.planner.dataset), Loss())
        references = forget(runtime)
    assert len(references) == 3 and all(graph() for graph in references)
    del stepper, evaluator
    assert not any(graph() for graph in references)


def test_no_graph_is_captured_on_the_stream_of_another_owners_graph():
    with recording_card() as runtime:
        kept = with_graph(RecordingCard())
        for _ in range(70):
            capture = with_graph(RecordingCard())
            assert capture.is_on
            capture.cycle = capture  # as a caller may make one
    first, *others = (graph.stream for graph in runtime.graphs)
    assert kept.is_on and len(others) == 70 and first not in others


def test_an_owner_that_finds_no_stream_goes_without_graphs(logged_warnings):
    with recording_card():
        captures = [with_graph(RecordingCard()) for _ in range(graphs.STREAMS + 1)]
    assert [own.is_on for own in captures] == [True] * graphs.STREAMS + [False]
    assert "streams of the card hold other models' graphs" in logged_warnings[0]


def test_cached_memory_is_free_unless_a_graph_holds_it(monkeypatch):
    npu = install_capturing_npu(monkeypatch)
    gc.collect()
    card = Ascend(0)
    edges = default_micro_batch_edges(card, M3GNet(TINY))
    npu.reserved = 900 << 20  # of 1024 MiB
    assert default_micro_batch_edges(card, M3GNet(TINY)) == edges
    npu.allocated = 24 << 20
    assert card.free_memory() == 1000 << 20

    def reserve():
        npu.reserved += 100 << 20

    pool = card.new_graph_pool()
    pool.capture(reserve)
    assert card.free_memory() == 900 << 20
    del pool
    assert card.free_memory() == 1000 << 20
