"""The Triton kernels, under Triton's interpreter. `.ci/triton_kernels` compiles them."""

import gc
import weakref

import pytest
import torch
from ase import Atoms
from torch.utils._python_dispatch import TorchDispatchMode

from mpi_train.config.train import TrainConfig
from mpi_train.devices.precision import Precision
from mpi_train.diagnostics.bench.counting import OperationCounter
from mpi_train.kernels.triton import launch
from mpi_train.model.m3gnet.backends.check import random_problem
from mpi_train.model.m3gnet.backends.triton import TritonPredictor
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.step.state import choose_trained
from tests.kernels.comparing import exact_results, require_triton, results, worst_error
from tests.kernels.test_gradients import BF16_ERROR, FP16_ERROR, FRAMES, FixedShapes
from tests.structures import amplified_model, batch_of, labelled_frames

TINY = ModelShape(units=8, num_blocks=1)
SHAPES = {
    "1M": ModelShape(),
    "5M": ModelShape(units=256, num_blocks=4),
    "3x2": ModelShape(units=70, num_blocks=1, max_n=3, max_l=2, cutoff=4.5, threebody_cutoff=3.6),
    "2x4": ModelShape(units=1, num_blocks=1, max_n=2, max_l=4, threebody_cutoff=5.0),
}


@pytest.fixture(autouse=True)
def triton():
    require_triton()


def error_of(model, frames=FRAMES, *precision):
    found = results(TritonPredictor(model, *precision), frames)
    return worst_error(found, exact_results(model, frames))


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_any_shape(shape):
    assert error_of(amplified_model(shape, torch.float32).requires_grad_()) < 1e-4


def test_programs_that_walk_over_several_tiles(monkeypatch):
    monkeypatch.setattr(launch, "INTERPRETED", launch.Tiling(elements=128 * 32, programs=2))
    model = amplified_model(ModelShape(units=32, num_blocks=2), torch.float32)
    assert 2 * 128 < len(batch_of(model, FRAMES).graphs.centre) < 3 * 128
    assert error_of(model.requires_grad_()) < 1e-4


@pytest.mark.parametrize("distance", [4.5, 9.0], ids=["no triples", "no edges"])
def test_sparse_batches(distance):
    frames = labelled_frames([Atoms("CO", positions=[[0, 0, 0], [0, 0, distance]])])
    assert error_of(amplified_model(TINY, torch.float32), frames) < 1e-3


def test_padding_changes_no_gradient():
    model = amplified_model(TINY, torch.float32)
    padded = results(TritonPredictor(model), FRAMES, FixedShapes())
    expected = exact_results(model, FRAMES)
    assert len(padded["forces"]) > len(expected["forces"])
    padded = {name: values[: len(expected[name])] for name, values in padded.items()}
    assert worst_error(padded, expected) < 1e-4


def test_frozen_blocks():
    model = amplified_model(dtype=torch.float32)
    choose_trained(model, TrainConfig(freeze_blocks=1))
    assert error_of(model) < 1e-4


@pytest.mark.parametrize(
    ("dtype", "bounds"), [(torch.bfloat16, BF16_ERROR), (torch.float16, FP16_ERROR)]
)
def test_16_bit_storage(dtype, bounds):
    model = amplified_model(TINY, torch.float32)
    model.scale.data /= 30  # keeps this loss's gradient within fp16's range
    assert bounds[0] < error_of(model, FRAMES, Precision(dtype, emulated=True)) < bounds[1]


def test_fp16_overflow_shows_in_the_gradient():
    """Loss scaling depends on it."""
    model = amplified_model(TINY, torch.float32)
    model.scale.data *= 1e4
    found = results(TritonPredictor(model, Precision(torch.float16, emulated=True)), FRAMES)
    assert not found["edge_encoder"].isfinite().all()


def test_prediction_without_training_is_the_same_and_a_dropped_one_frees_its_tape():
    model, graphs = random_problem(32)
    predictor, vector = TritonPredictor(model), weakref.ref(graphs.vector)
    untracked = predictor(graphs, train=False)
    gc.disable()
    try:
        assert all(map(torch.equal, predictor(graphs, train=True), untracked))
        del graphs
        assert vector() is None
    finally:
        gc.enable()


class Recording(TorchDispatchMode):
    """Stands in for a captured graph."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            self.calls.append((operation, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, kept in self.calls:
            result = operation(*args, **kwargs)
            if kept is not None:
                kept.copy_(result)


def test_a_recorded_pass_launches_on_other_structures_and_weights():
    model, graphs = random_problem(32)
    predictor = TritonPredictor(model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def one_pass():
        prediction = predictor(graphs, train=True)
        loss = prediction.energy.sum() + (prediction.forces * prediction.forces).sum()
        return [*prediction, *torch.autograd.grad(loss, trained)]

    with Recording() as recording, OperationCounter() as counter:
        kept = one_pass()
    assert counter.synchronisations == 0
    before = [values.clone() for values in kept]
    graphs.vector.mul_(0.9)
    graphs.neighbour.copy_(graphs.neighbour.flip(0))
    for parameter in trained:
        parameter.data.mul_(1.1)
    recording.replay()
    assert not any(map(torch.equal, kept, before))
    assert all(map(torch.equal, kept, one_pass()))


def test_a_pass_beyond_32_bit_offsets_counts_as_out_of_memory():
    values = torch.empty(2**31, device="meta")
    with pytest.raises(MemoryError):
        launch.launch("readout.activation_forward", len(values), 1, {"x": values})


@pytest.mark.parametrize(("fitting", "tried"), [(512, [2048, 1024, 512, 512]), (0, None)])
def test_on_ascend_a_tile_is_halved_until_it_compiles(monkeypatch, fitting, tried):
    import triton

    sizes = []

    def run(kernel, parts, arguments, tiling):
        sizes.append(tiling.elements)
        if tiling.elements > fitting:
            raise triton.TritonError("ub overflow")

    monkeypatch.setattr(launch, "_run_tiled", run)
    monkeypatch.setattr(launch, "fitted_tiles", {})
    arguments = "variant", "kernel", 1, {}, launch.Tiling(2048, programs=48)
    if tried:
        for _ in range(2):
            launch._run_largest_that_fits(*arguments)
        assert sizes == tried
    else:
        with pytest.raises(triton.TritonError):
            launch._run_largest_that_fits(*arguments)
