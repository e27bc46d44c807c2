"""A whole training step, traced on the CPU, holds only what an NPU runs without the host."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mpi_train.benchmark.counting import OperationCounter, unit_whitening
from mpi_train.data.batching import Batcher
from mpi_train.data.dataset import dataset_from_frames
from mpi_train.devices.device import Device
from mpi_train.devices.precision import AMP_DTYPES, Precision
from mpi_train.loss import Loss
from mpi_train.model.backends.choice import make_predictor
from mpi_train.model.shape import ModelShape
from mpi_train.optim.flat import FlatParameters
from mpi_train.optim.optimizer import Optimizer
from tests.devices.npu_registry import RefusingLostDerivatives, Trace, host_fallbacks
from tests.structures import amplified_model, assorted, batch_of, labelled_frames

STOCK_OPERATIONS = 6100  # in a step of the 1M shape
each_precision = pytest.mark.parametrize("precision", ["fp32", *AMP_DTYPES])
each_path = pytest.mark.parametrize("kernels", ["plain", "portable"])


class NpuInName(Device):
    """Gets an accelerator's path, with its tensors on the CPU."""

    kind = "npu"


def whole_step(kernels, precision, rule="adam", is_whitened=False):
    # The 1M shape's operations, on narrower tensors.
    model = amplified_model(ModelShape(units=8), torch.float32).requires_grad_()
    device, frames = NpuInName(), labelled_frames(assorted())
    dataset = dataset_from_frames(frames, model.shape.cutoff)
    batcher = Batcher(dataset, 4.0, model.reference_energies, device, torch.float32)
    host_batch = batcher(np.arange(len(frames)), np.ones(3))
    predictor = make_predictor(model, device, Precision(AMP_DTYPES.get(precision)), kernels)
    flat = FlatParameters(model)
    whitening = unit_whitening(flat) if is_whitened else None
    optimizer = Optimizer(flat, 1.0, ema_decay=0.99, rule=rule, whitening=whitening)

    def step():
        flat.gradient.zero_()
        graphs, targets = host_batch.to(device)
        loss, _ = Loss(has_force_vectors=True)(predictor(graphs, train=True), targets)
        (loss * 2.0).backward()
        optimizer.update(1e-3)

    return step


@each_path
@each_precision
def test_every_operation_has_an_npu_kernel(kernels, precision):
    step = whole_step(kernels, precision)
    with Trace() as trace:
        step()
    assert {"mm", "smooth_l1_loss_backward", "lerp_.Scalar"} <= trace.names
    assert not host_fallbacks(trace.names)


@each_path
@each_precision
def test_no_float64_no_waiting_and_few_operations(kernels, precision):
    step = whole_step(kernels, precision)
    with RefusingLostDerivatives(), Trace() as trace, OperationCounter() as counter:
        step()
    assert trace.dtypes == {torch.int64, torch.float32, AMP_DTYPES.get(precision, torch.float32)}
    assert counter.synchronisations == 0
    assert counter.operations <= STOCK_OPERATIONS / (2 if kernels == "plain" else 3.8)


@pytest.mark.parametrize(
    ("rule", "is_whitened"), [("muon", False), ("soap", False), ("soap", True)]
)
def test_between_searches_for_axes_the_matrix_rules_stay_on_the_npu(rule, is_whitened):
    step = whole_step("portable", "fp32", rule, is_whitened)
    for _ in range(4):
        step()
    with Trace() as trace, OperationCounter() as counter:
        step()
    assert not host_fallbacks(trace.names) and torch.float64 not in trace.dtypes
    assert counter.synchronisations == 0
    assert counter.operations <= STOCK_OPERATIONS / (3.5 if is_whitened else 3.8)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_fused_step_gives_ascend_nothing_wide_to_copy(precision):
    """CANN copies an operand that is strided, and out of place, `index_add`'s base twice."""
    model = amplified_model(ModelShape(units=11, num_blocks=1), torch.float32).requires_grad_()
    graphs = batch_of(model, labelled_frames(assorted())).graphs
    predictor = make_predictor(model, NpuInName(), Precision(AMP_DTYPES.get(precision)))
    wide, copied = len(graphs.near) * model.shape.units, []

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            for leaf in (
                () if func.is_view or "new_" in func.name() else tree_leaves((args, kwargs))
            ):
                if isinstance(leaf, torch.Tensor) and 11 in leaf.shape and leaf.numel() >= wide:
                    is_dense = leaf.is_contiguous() or leaf.mT.is_contiguous()
                    if not is_dense or (func.name() == "aten::index_add" and leaf is args[0]):
                        copied.append(func.name())
            return func(*args, **(kwargs or {}))

    with Copies():
        predictor(graphs, train=True).forces.square().sum().backward()
    assert not copied


def test_the_checks_see_what_stock_does_wrong():
    values = torch.eye(3, requires_grad=True)
    with Trace() as trace:
        functional.huber_loss(values, values.detach()) + torch.linalg.det(values)
        values.detach().clone().index_add_(0, torch.tensor([0]), torch.ones(1, 3))
    with pytest.raises(AssertionError, match="second derivative"), RefusingLostDerivatives():
        values.repeat_interleave(torch.tensor([1, 2, 3]), dim=0)
    assert host_fallbacks(trace.names) == {"huber_loss", "_linalg_det"}
