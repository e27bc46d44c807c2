"""What a card's step launches and moves. The count is the same on any machine."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from mpi_train.config.bench import BenchConfig
from mpi_train.devices.device import Device
from mpi_train.devices.precision import Precision
from mpi_train.diagnostics.bench.counting import is_launched
from mpi_train.diagnostics.models import SHAPES
from mpi_train.diagnostics.scenarios import Scenario, scenarios_for
from mpi_train.inference.evaluator import batcher_for
from mpi_train.loss import Loss, label_counts
from mpi_train.model.m3gnet.backends.choice import BACKENDS
from mpi_train.model.m3gnet.model import M3GNet
from mpi_train.optim.flat import FlatParameters
from mpi_train.optim.optimizer import Optimizer
from mpi_train.optim.whitening import unit_whitening
from tools.benchmarks.runs import Benchmark, Rows

# The costliest kind of update that a card does alone: it adds to SOAP's covariances, but does not
# search for new axes.
COUNTED_UPDATE = 20
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# They take a first argument for its shape or type, or only to overwrite it.
FIRST_IS_UNREAD = {"new_zeros", "new_ones", "zeros_like", "ones_like", "zero_", "fill_", "copy_"}


class TrafficCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.kernels = 0  # views and allocations aside
        self.bytes = 0  # of each kernel's inputs and outputs, as if there were no caches

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if is_launched(func) and name not in ALLOCATIONS:
            self.kernels += 1
            self.bytes += _bytes_moved(name, args, kwargs or {}, result)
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


class CardStep(NamedTuple):
    kernels: int
    bytes_per_edge: float


class Shapes(Device):
    """Its tensors have shapes and types but no values, so nothing is computed."""

    def __init__(self) -> None:
        self.torch_device = torch.device("meta")


def count_card_step(scenario: Scenario, shape: str, backend: str = "triton") -> CardStep:
    """The largest step of fine-tuning as a card takes it: one pass in fp16, and whitened SOAP."""
    device, loss = Shapes(), Loss(has_force_vectors=True)
    dataset, structures = scenario.dataset, scenario.batches[scenario.largest_batch]
    model = M3GNet(SHAPES[shape]).float().to(device.torch_device)
    flat, predictor = FlatParameters(model), BACKENDS[backend].make(model, Precision(torch.float16))
    optimizer = Optimizer(flat, 1.0, ema_decay=0.99, rule="soap", whitening=unit_whitening(flat))
    optimizer.updates = COUNTED_UPDATE - 1
    batcher = batcher_for(model, dataset, device)
    batch = batcher(structures, loss.coefficient(label_counts(dataset, structures)))
    with TrafficCounter() as counter:
        flat.gradient.zero_()
        graphs, targets = batch.to(device)
        (loss(predictor(graphs, train=True), targets)[0] * 2.0).backward()
        optimizer.update(1e-3, loss_scale=2.0)
    edges = int(dataset.edge_count[structures].sum())
    return CardStep(counter.kernels, counter.bytes / edges)


def traffic(benchmark: Benchmark) -> Rows:
    """Kernels and memory traffic of the portable and the Triton path."""
    for shape, name in (("1M", "water"), ("1M", "cells"), ("1M", "molecules"), ("5M", "water")):
        (scenario,) = scenarios_for(BenchConfig(scenarios=(name,)))
        edges = scenario.dataset.edge_count[scenario.batches[scenario.largest_batch]].sum()
        row = {"model": shape, "scenario": name, "edges": edges}
        for backend in ("portable", "triton"):
            kernels, per_edge = count_card_step(scenario, shape, backend)
            row |= {f"{backend}: kernels": kernels, f"{backend}: kB per edge": per_edge / 1e3}
        yield row


CASES = (traffic,)
