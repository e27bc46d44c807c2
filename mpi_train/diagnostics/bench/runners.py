"""The trainer's own step and prediction, as things to time."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from mpi_train.config.bench import BenchConfig
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.devices.device import Device
from mpi_train.devices.precision import Precision
from mpi_train.diagnostics.bench.scenarios import Scenario, batches_of
from mpi_train.inference.evaluator import Evaluator
from mpi_train.inference.placement import evaluator_on
from mpi_train.model.m3gnet.model import M3GNet
from mpi_train.parallel.buffers import uses_device_buffers
from mpi_train.parallel.world import LoneWorld, World
from mpi_train.records import Floats
from mpi_train.startup.recipe.choice import choose_recipe
from mpi_train.startup.recipe.forecast import SETTLED_UPDATES, search_seconds, settled_state
from mpi_train.step.build import StepOptions, build_step
from mpi_train.step.status import Requests
from mpi_train.step.timer import StepTimer

LEARNING_RATE = 2e-4


def scenario_of(path: str, scenario: Scenario, config: BenchConfig) -> Scenario:
    """The path `default` takes the batch size that `train` would."""
    if path != "default" or config.batch_size:
        return scenario
    size = choose_recipe(TrainConfig(), Subset.whole(scenario.dataset)).batch_size
    return dataclasses.replace(scenario, batches=batches_of(len(scenario.frames), size))


def flags_of(path: str, scenario: Scenario, config: BenchConfig) -> TrainConfig:
    """Those that make `train` take this path. All but `default` follow MatterSim's recipe."""
    return TrainConfig(
        optimizer=None if path == "default" else "adam",
        batch_size=len(scenario.batches[0]),
        lr=LEARNING_RATE,
        micro_batch_edges=config.micro_batch_edges,
        enable_op_fusion=path != "plain",
        kernels={"plain": "auto", "portable": "portable"}.get(path, config.kernels),
    )


class OwnPredictions:
    """Starts from neighbour lists, so joining them into batches is part of what is timed."""

    def __init__(self, scenario: Scenario, evaluator: Evaluator) -> None:
        self.scenario, self.evaluator = scenario, evaluator

    def __call__(self, batch_numbers: Sequence[int]) -> None:
        for number in batch_numbers:
            self.evaluator.predict(Subset(self.scenario.dataset, self.scenario.batches[number]))


class OwnSteps:
    """With the preparation of the batches, and on several ranks the exchange. Collective."""

    def __init__(
        self,
        scenario: Scenario,
        model: M3GNet,
        device: Device,
        flags: TrainConfig,
        precision: Precision,
        world: World | None = None,
    ) -> None:
        self.scenario, self.timer = scenario, StepTimer(device)
        data = Subset.whole(scenario.dataset)
        evaluator = evaluator_on(device, model, flags)
        self.state = settled_state(model, flags, data)
        if self.state.settings.optimizer == "soap":
            self.state.optimizer.updates = SETTLED_UPDATES
        on_device = world is not None and uses_device_buffers(world, device, "auto", None)
        options = StepOptions(precision, flags.backend, on_device)
        ranks = world or LoneWorld()
        self._steps = build_step(ranks, self.state, data, evaluator, self.timer, options)
        self._missed_searches: list[float] = []  # by call

    def __call__(self, batch_numbers: Sequence[int]) -> None:
        optimizer, batches = self.state.optimizer, self.scenario.batches
        interval = optimizer.soap.search_interval
        phase = optimizer.updates % interval
        for _ in self._steps.take([batches[number] for number in batch_numbers], Requests):
            pass
        self._missed_searches.append((optimizer.updates % interval - phase) / interval)

    def with_even_searches(self, seconds: Sequence[float]) -> Floats:
        """The last calls' times, had each step its part of SOAP's rare search for axes."""
        search = search_seconds(self.state.optimizer, self.timer.device)
        return np.array(seconds) + search * np.array(self._missed_searches[-len(seconds) :])
