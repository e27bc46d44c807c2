"""A whole training step, traced on the CPU, holds only what an NPU runs without the host."""

import json

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mpi_train.devices.device import Device
from mpi_train.devices.precision import AMP_DTYPES, Precision
from mpi_train.diagnostics.bench.counting import OperationCounter
from mpi_train.model.m3gnet.backends.choice import make_predictor
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.parallel.world import LoneWorld
from mpi_train.step.synchronous import Requests
from tests import jobs
from tests.devices.npu_registry import (
    CAPTURABLE,
    RefusingLostDerivatives,
    Trace,
    without_aclnn_kernel,
)
from tests.devices.real_step import step_on
from tests.devices.recording import recording_card
from tests.structures import amplified_model, assorted, batch_of, labelled_frames

STOCK_OPERATIONS = 6100  # in a step of the 1M shape


class NpuInName(Device):
    """Gets an accelerator's path, with its tensors on the CPU."""

    kind = "npu"


def test_on_two_ranks_the_default_step_has_only_capturable_operators_and_five_waits(tmp_path):
    jobs.run(tmp_path, [], ranks=2, module="tests.devices.two_rank_audit")
    for rank in range(2):
        found = json.loads((tmp_path / f"audit.{rank}.json").read_text())
        assert found["rule"] == "Soap" and found["is_launching"] and found["graphs"] == 5
        assert set(found["names"]) - CAPTURABLE == {"_local_scalar_dense"}  # the checksum's
        assert found["dtypes"] == ["torch.float16", "torch.float32", "torch.int32", "torch.int64"]
        operations, waits = np.array(found["steps"]).T
        # For the error sums, the checksum, the gradient that MPI sums, its norm, and the step.
        captured = [2, 4, 5, 6, 8, 9, 10]
        assert set(waits[captured]) == {5} and operations[captured].max() <= 40
        # The covariances go to the host four steps before the new axes are needed.
        assert waits[3] > waits[7]


@pytest.mark.parametrize(
    ("fusion", "precision", "rule"),
    [(fusion, name, "adam") for fusion in (False, None) for name in ("fp32", *AMP_DTYPES)]
    + [(None, "fp32", rule) for rule in ("adamw", "muon", "soap")],
)
def test_every_path_has_only_capturable_operators_and_few(fusion, precision, rule):
    # The 1M shape's operations, on narrower tensors.
    shape, frames = ModelShape(units=8), labelled_frames(assorted())
    flags = {"enable_op_fusion": fusion, "optimizer": rule, "force_error": "vector"}
    flags["kernels"] = "auto" if fusion is False else "portable"
    mixed = Precision(AMP_DTYPES.get(precision))
    with recording_card():
        stepper, _ = step_on(LoneWorld(), NpuInName(), shape, frames, mixed, **flags)
        stepper.state.optimizer.updates, stepper.state.loss_scale.value = 1027, 2.0**-10
        with RefusingLostDerivatives(), Trace() as trace, OperationCounter() as counter:
            list(stepper.take([np.arange(len(frames))], Requests))
    assert {"mm", "smooth_l1_loss_backward", "lerp_.Tensor"} <= trace.names
    assert trace.names - CAPTURABLE == set()
    assert trace.dtypes == {torch.int64, torch.float32, AMP_DTYPES.get(precision, torch.float32)}
    assert counter.synchronisations == 0
    assert counter.operations <= STOCK_OPERATIONS / (2 if fusion is False else 3.5)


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
    assert {"huber_loss", "_linalg_det"} <= trace.names - CAPTURABLE


def test_the_table_of_kernels_is_read_by_kind():
    entries = {"mm": "acl_op, op_api", "index_add.out": "op_api", "sin": "acl_op"}
    lines = [f"- func: {name}(Tensor self)\n  impl_ns: {kinds}" for name, kinds in entries.items()]
    table = "\n".join(["custom:", "supported:", *lines])
    assert without_aclnn_kernel(["mm", "index_add_", "sin", "cos"], table) == {"sin", "cos"}
