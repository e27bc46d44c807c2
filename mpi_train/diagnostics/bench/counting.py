"""Counting what torch dispatches. On a card each operation is a launch, whatever its size."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from mpi_train.devices.device import Device
from mpi_train.devices.precision import Precision
from mpi_train.diagnostics.models import without_values
from mpi_train.diagnostics.scenarios import Scenario
from mpi_train.inference.evaluator import batcher_for
from mpi_train.loss import Loss, label_counts
from mpi_train.optim.flat import FlatParameters
from mpi_train.optim.optimizer import Optimizer
from mpi_train.optim.whitening import unit_whitening

# The costliest kind of update that a card does alone: it adds to SOAP's covariances, but does not
# search for new axes.
COUNTED_UPDATE = 20

UNMARKED_VIEWS = {"_unsafe_view", "lift_fresh"}
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# They take a first argument for its shape or type, or only to overwrite it.
FIRST_IS_UNREAD = {"new_zeros", "new_ones", "zeros_like", "ones_like", "zero_", "fill_", "copy_"}
# Their result, or its size, is needed on the host.
WAIT_FOR_DEVICE = {
    "_local_scalar_dense",
    "equal",
    "nonzero",
    "masked_select",
    "bincount",
    "_unique2",
}


class OperationCounter(TorchDispatchMode):
    """On a CPU, it counts the waits that the same code would cause on a card, copies aside."""

    def __init__(self) -> None:
        super().__init__()
        self.operations = 0  # views aside
        self.synchronisations = 0
        self.kernels = 0  # allocations aside too
        self.bytes = 0  # of each kernel's inputs and outputs, as if there were no caches

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if (
            func.namespace in ("aten", "mpi_train")
            and not func.is_view
            and name not in UNMARKED_VIEWS
        ):
            self.operations += 1
            self.synchronisations += _waits_for_device(name, args, kwargs, result)
            if name not in ALLOCATIONS:
                self.kernels += 1
                self.bytes += _bytes_moved(name, args, kwargs, result)
        return result


def _bytes_moved(name: str, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    if name == "launch":  # a Triton kernel
        reads, changes = args[3:5]
        return _size([reads, changes, changes, kwargs["out"]])
    inputs = [value for key, value in kwargs.items() if key != "out"]
    return _size([args[1:] if name in FIRST_IS_UNREAD else args, inputs, result])


def _size(values: Any) -> int:
    if isinstance(values, list | tuple):
        return sum(map(_size, values))
    return values.nbytes if isinstance(values, Tensor) else 0


def _waits_for_device(name: str, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name in ("index", "index_put", "index_put_"):
        return any(isinstance(index, Tensor) and index.dtype == torch.bool for index in args[1])
    if name in ("_to_copy", "copy_"):
        source = args[name == "copy_"]
        return bool(result.is_cpu and isinstance(source, Tensor) and not source.is_cpu)
    return name in WAIT_FOR_DEVICE


class CardStep(NamedTuple):
    kernels: int
    bytes_per_edge: float | None


class Shapes(Device):
    """Its tensors have shapes and types but no values, so nothing is computed."""

    def __init__(self) -> None:
        self.torch_device = torch.device("meta")


def count_card_step(scenario: Scenario, shape: str, backend: str = "triton") -> CardStep:
    """The largest step of fine-tuning as a card takes it: one pass in fp16, and whitened SOAP.

    The count is the same on any machine, with or without a card or Triton.
    """
    device, loss = Shapes(), Loss(has_force_vectors=True)
    dataset, structures = scenario.dataset, scenario.batches[scenario.largest_batch]
    model, predictor = without_values(shape, backend, Precision(torch.float16))
    flat = FlatParameters(model)
    optimizer = Optimizer(flat, 1.0, ema_decay=0.99, rule="soap", whitening=unit_whitening(flat))
    optimizer.updates = COUNTED_UPDATE - 1
    batcher = batcher_for(model, dataset, device)
    batch = batcher(structures, loss.coefficient(label_counts(dataset, structures)))
    with OperationCounter() as counter:
        flat.gradient.zero_()
        graphs, targets = batch.to(device)
        (loss(predictor(graphs, train=True), targets)[0] * 2.0).backward()
        optimizer.update(1e-3, loss_scale=2.0)
    edges = int(dataset.edge_count[structures].sum())
    return CardStep(counter.kernels, counter.bytes / edges if edges else None)
