"""The trainer's own step and prediction, and ASE's dynamics, as things to time."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence

import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import Calculator
from ase.md.verlet import VelocityVerlet

from mpi_train.config.bench import BenchConfig
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.devices.device import Device
from mpi_train.devices.precision import Precision
from mpi_train.diagnostics.scenarios import Scenario, batches_of
from mpi_train.diagnostics.stock import LEARNING_RATE
from mpi_train.inference.evaluator import Evaluator, evaluator_on
from mpi_train.model.potential import Potential
from mpi_train.parallel.exchange import uses_device_buffers
from mpi_train.parallel.world import World
from mpi_train.records import Floats, Frame
from mpi_train.simulation.dynamics import thermal_momenta
from mpi_train.startup.recipe.choice import choose_recipe
from mpi_train.startup.recipe.trial_step import SETTLED_UPDATES, search_seconds, trial_step
from mpi_train.step.build import StepOptions
from mpi_train.step.synchronous import Requests

KELVIN, TIME_STEP = 300, 0.5 * units.fs
Run = Callable[[Sequence[int]], None]  # takes the steps with these numbers in an epoch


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


def own_predictions(scenario: Scenario, evaluator: Evaluator) -> Run:
    """They start from neighbour lists, so joining those into batches is part of what is timed."""

    def run(numbers: Sequence[int]) -> None:
        for number in numbers:
            evaluator.predict(Subset(scenario.dataset, scenario.batches[number]))

    return run


def dynamics(frame: Frame, calculator: Calculator) -> Run:
    """Whole steps, neighbour search included. All calculators start alike."""
    atoms = Atoms(frame.numbers, frame.positions, cell=frame.cell, pbc=frame.pbc)
    atoms.set_momenta(thermal_momenta(atoms, KELVIN, np.random.default_rng(0)))
    atoms.calc = calculator
    # Without the guards of `simulation`, which would be timed too, and would stop a random model.
    integrator = VelocityVerlet(atoms, TIME_STEP)

    def run(numbers: Sequence[int]) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the box that MatterSim puts around a molecule
            integrator.run(len(numbers))

    return run


class OwnSteps:
    """Steps, with their batching, and on several ranks their exchange. Collective."""

    def __init__(
        self,
        scenario: Scenario,
        model: Potential,
        device: Device,
        flags: TrainConfig,
        precision: Precision,
        world: World | None = None,
    ) -> None:
        self.scenario, data = scenario, Subset.whole(scenario.dataset)
        on_device = world is not None and uses_device_buffers(world, device, "auto", None)
        options = StepOptions(precision, flags.backend, on_device)
        self.step = trial_step(evaluator_on(device, model, flags), data, flags, options, world)
        if self.step.state.settings.optimizer == "soap":
            self.step.state.optimizer.updates = SETTLED_UPDATES
        self._missed_searches: list[float] = []  # by call

    def __call__(self, batch_numbers: Sequence[int]) -> None:
        optimizer, batches = self.step.state.optimizer, self.scenario.batches
        interval = optimizer.soap.search_interval
        phase = optimizer.updates % interval
        for _ in self.step.take([batches[number] for number in batch_numbers], Requests):
            pass
        self._missed_searches.append((optimizer.updates % interval - phase) / interval)

    def with_even_searches(self, seconds: Sequence[float]) -> Floats:
        """The last calls' times, had each step its part of SOAP's rare search for axes."""
        search = search_seconds(self.step.state.optimizer, self.step.timer.device)
        return np.array(seconds) + search * np.array(self._missed_searches[-len(seconds) :])
