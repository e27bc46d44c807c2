"""What the trainer does between and during passes cannot disturb the fused paths."""

import copy
import gc
import mmap
import weakref

import pytest
import torch

from mpi_train.devices.device import is_out_of_memory
from mpi_train.kernels.native.calls import Pass, Workspace
from mpi_train.loss import Loss
from mpi_train.model.m3gnet.backends.portable import PortablePredictor
from mpi_train.optim.flat import FlatParameters
from tests.kernels.comparing import exact_results, native, results, worst_error
from tests.structures import amplified_model, assorted, batch_of, labelled_frames

FRAMES = labelled_frames(assorted())
each_path = pytest.mark.parametrize("make", [PortablePredictor, native])


@pytest.fixture
def model():
    return amplified_model(dtype=torch.float32)


@pytest.fixture
def no_collector():
    """Memory must come back by reference counts alone, or it piles up between collections."""
    gc.disable()
    yield
    gc.enable()


def loss_of(predictor, frames):
    graphs, targets = batch_of(predictor.model, frames)
    return Loss()(predictor(graphs, train=True), targets)[0]


@each_path
def test_overlapping_passes_add_into_the_flat_gradient(make, model):
    predictor, flat = make(model), FlatParameters(model)
    parts = (FRAMES[:2], FRAMES[2:])
    for frames in parts:
        loss_of(predictor, frames).backward()
    one_by_one = flat.gradient.clone()
    flat.gradient.zero_()
    losses = [loss_of(predictor, frames) for frames in parts]
    predictor(batch_of(model, FRAMES).graphs, train=False)
    for loss in losses:
        loss.backward()
    assert one_by_one.abs().max() > 0
    assert torch.equal(flat.gradient, one_by_one)


@each_path
def test_weights_may_change_in_place(make, model):
    predictor = make(model)
    results(predictor, FRAMES)
    model.load_state_dict(amplified_model(seed=1).state_dict())
    assert worst_error(results(predictor, FRAMES), exact_results(model, FRAMES)) < 1e-4


@each_path
def test_a_nan_weight_reaches_the_results(make, model):
    model.blocks[0].edge_update.second_bias.data[1, 0] = torch.nan  # only a sigmoid reads it
    assert results(make(model), FRAMES)["energy"][1].isnan()


@each_path
def test_a_second_backward_is_refused(make, model):
    loss = loss_of(make(model), FRAMES)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="only once"):
        loss.backward()


@each_path
def test_a_dropped_prediction_frees_its_tape(make, model, no_collector):
    graphs = batch_of(model, FRAMES).graphs
    vector = weakref.ref(graphs.vector)
    prediction = make(model)(graphs, train=True)
    del graphs
    assert vector() is not None
    del prediction
    assert vector() is None


@pytest.mark.parametrize("kernel", ["edge_mlp_forward", "edge_mlp_tangent", "edge_mlp_reverse"])
def test_an_abandoned_pass_leaves_no_trace(model, monkeypatch, kernel):
    expected = results(native(copy.deepcopy(model)), FRAMES[:3])
    predictor, run = native(model), Pass.run

    def run_until_out_of_memory(pass_, name, *arguments):
        run(pass_, name, *arguments)
        if name == kernel:
            raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(Pass, "run", run_until_out_of_memory)
        with pytest.raises(MemoryError):
            results(predictor, FRAMES)
    assert not predictor.idle_workspaces
    assert worst_error(results(predictor, FRAMES[:3]), expected) == 0


def test_the_old_content_of_a_buffer_is_never_read(model, monkeypatch):
    predictor, take = native(model), Workspace.take
    expected = results(predictor, FRAMES)
    monkeypatch.setattr(Workspace, "take", lambda *given: take(*given).fill_(torch.nan))
    assert worst_error(results(predictor, FRAMES), expected) == 0


def test_a_second_pass_asks_the_system_for_no_buffer(model, monkeypatch):
    predictor = native(model)
    results(predictor, FRAMES)
    monkeypatch.setattr(mmap, "mmap", lambda *_, **__: pytest.fail("new pages were mapped"))
    results(predictor, FRAMES)


def test_a_buffer_that_cannot_be_had_counts_as_out_of_memory():
    with pytest.raises(MemoryError) as raised:
        Workspace().take(2**58)
    assert is_out_of_memory(raised.value)
