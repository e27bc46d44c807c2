"""What a card's step costs, by the count of its kernels and their bytes."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mpi_train.config.bench import BenchConfig
from mpi_train.diagnostics.models import SHAPES
from mpi_train.diagnostics.scenarios import scenarios_for
from mpi_train.kernels.triton.launch import launch
from tools.benchmarks.cards import TrafficCounter, count_card_step


@pytest.fixture(scope="module")
def water():
    (scenario,) = scenarios_for(BenchConfig(scenarios=("water",), steps=1))
    return scenario


def test_the_triton_step_has_few_kernels_and_moves_few_bytes(water):
    counted = count_card_step(water, "1M")
    assert counted.kernels <= 600
    assert counted.bytes_per_edge <= 300_000


def test_the_count_of_known_operations():
    a, b, c = torch.empty(3, 10, 10, device="meta")  # 400 bytes each
    with TrafficCounter() as counter:
        torch.empty_like(a).view(-1)
        a.half()  # 600
        a.new_zeros(5)  # 20
        a.add_(b)  # 1,200
        torch.mm(a, b, out=c)  # 1,200
        launch("any.kernel", 10, 10, {"a": a}, changes={"b": b}, writes={"c": c})  # 1,600
    assert (counter.kernels, counter.bytes) == (5, 4620)


class StridedRows(TorchDispatchMode):
    """Operands that Ascend would copy first. Its products take a transposed matrix as it is."""

    def __init__(self, units):
        super().__init__()
        self.units, self.found, self.operands = units, [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "aten" and not operation.is_view and "new_" not in str(operation):
            for part in args:
                if (
                    isinstance(part, torch.Tensor)
                    and part.dim() > 1
                    and part.shape[-1] >= self.units
                ):
                    self.operands += 1
                    if not (part.is_contiguous() or part.mT.is_contiguous()):
                        self.found.append((operation, part.shape))
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("backend", ["portable", "triton"])
def test_no_rows_of_features_are_strided(water, backend):
    with StridedRows(SHAPES["1M"].units) as strided:
        count_card_step(water, "1M", backend)
    assert strided.operands > 300 and not strided.found
