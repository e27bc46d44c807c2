"""mpi_train's training step and prediction on one rank, as things to time."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch

from mpi_train.benchmark.scenarios import Scenario
from mpi_train.data.batching import Batcher
from mpi_train.data.shards import cost_of, split_into_passes
from mpi_train.devices.device import Device
from mpi_train.loss import Loss, label_counts
from mpi_train.model.m3gnet import M3GNet
from mpi_train.optim.flat import FlatParameters
from mpi_train.optim.optimizer import Optimizer
from mpi_train.records import Integers
from mpi_train.tensors import Batch, Predictor

LEARNING_RATE = 2e-4


class Runner(Protocol):
    def train(self, batch_numbers: Sequence[int]) -> None: ...

    def predict(self, batch_numbers: Sequence[int]) -> None: ...


class OwnRunner:
    """Starts from neighbour lists, so joining them into batches is part of what is timed."""

    def __init__(
        self,
        scenario: Scenario,
        model: M3GNet,
        predictor: Predictor,
        device: Device,
        micro_batch_edges: int,
    ) -> None:
        self.scenario, self.predictor, self.device = scenario, predictor, device
        self.micro_batch_edges = micro_batch_edges
        self.loss = Loss()
        self.flat = FlatParameters(model)
        self.optimizer = Optimizer(self.flat, max_gradient_norm=1.0, ema_decay=0.99)
        self.batcher = Batcher(
            scenario.dataset,
            model.shape.threebody_cutoff,
            model.reference_energies,
            device,
            torch.float32,
        )

    def train(self, batch_numbers: Sequence[int]) -> None:
        for number in batch_numbers:
            self.flat.gradient.zero_()
            for graphs, targets in self._passes(self.scenario.batches[number]):
                self.loss(self.predictor(graphs, train=True), targets)[0].backward()
                self.device.mark_step()
            self.optimizer.update(LEARNING_RATE)
            self.device.mark_step()

    def predict(self, batch_numbers: Sequence[int]) -> None:
        for number in batch_numbers:
            for graphs, _ in self._passes(self.scenario.batches[number]):
                prediction = self.predictor(graphs, train=False)
                torch.cat([values.flatten() for values in prediction]).cpu()

    def _passes(self, structures: Integers) -> Iterator[Batch]:
        dataset = self.scenario.dataset
        coefficient = self.loss.coefficient(label_counts(dataset, structures))
        costs = cost_of(dataset, structures)
        for part in split_into_passes(structures, costs, self.micro_batch_edges):
            yield self.batcher(part, coefficient).to(self.device)
