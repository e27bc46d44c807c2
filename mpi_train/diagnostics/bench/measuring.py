"""Timing several paths on one scenario."""

import gc
import statistics
from dataclasses import dataclass, field

import torch

from mpi_train.calculator import Calculator
from mpi_train.config.bench import BenchConfig
from mpi_train.console import logger
from mpi_train.devices.device import Device, is_out_of_memory
from mpi_train.devices.precision import Precision
from mpi_train.diagnostics.bench import runners
from mpi_train.diagnostics.bench.counting import OperationCounter
from mpi_train.diagnostics.bench.floor import matrix_rate, operations_per_edge
from mpi_train.diagnostics.models import SHAPES, random_model
from mpi_train.diagnostics.scenarios import Scenario
from mpi_train.diagnostics.stock import StockRunner, stock_calculator
from mpi_train.errors import TooLarge
from mpi_train.inference.evaluator import evaluator_on

WARM_UP_EPOCHS = 2  # in which a card prepares kernels and graphs for each shape


@dataclass(frozen=True)
class Result:
    """A row of the table, and an entry of the JSON file."""

    scenario: str
    shape: str
    path: str
    precision: str
    batch_size: int
    step_seconds: float
    structures_per_second: float
    edges_per_second: float
    speedup_over_stock: float | None
    matrix_flops: float  # measured, a second
    times_floor: float | None
    peak_bytes: int | None  # added by this path: model, optimizer and the largest step
    operations: int  # dispatched by torch in the largest step, views aside
    synchronisations: int
    epoch_seconds: list[float]


@dataclass
class Trial:
    path: str
    precision: Precision
    scenario: Scenario  # in this path's batches
    run: runners.Run
    peak_bytes: int | None
    counter: OperationCounter = field(default_factory=OperationCounter)
    epoch_seconds: list[float] = field(default_factory=list)

    def run_epoch(self) -> None:
        self.run(range(len(self.scenario.batches)))


@dataclass(frozen=True)
class Comparison:
    config: BenchConfig
    device: Device
    scenario: Scenario
    shape: str

    def measure(self, variants: list[tuple[str, Precision]]) -> list[Result]:
        trials = [trial for variant in variants if (trial := self._start(*variant))]
        for trial in trials:
            for _ in range(WARM_UP_EPOCHS if self.device.is_accelerator else 0):
                trial.run_epoch()
            # This also faults in the pages that were given back to measure the next path's memory.
            with trial.counter:
                trial.run([trial.scenario.largest_batch])
        # The paths take turns, so that a change in the machine's load falls on all of them.
        for _ in range(self.config.repeats):
            for trial in trials:
                trial.epoch_seconds.append(self.device.seconds_of(trial.run_epoch))
        for trial in trials:
            if isinstance(trial.run, runners.OwnSteps):
                trial.epoch_seconds = trial.run.with_even_searches(trial.epoch_seconds).tolist()
        return self._results(trials)

    def _start(self, path: str, precision: Precision) -> Trial | None:
        scenario = runners.scenario_of(path, self.scenario, self.config)
        gc.collect()
        before = self.device.peak_memory() if self.device.restart_peak() else None
        try:
            run = self._task(path, precision, scenario)
            run([scenario.largest_batch])
            self.device.synchronize()
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, TooLarge):
                advice = "; lower --batch_size" if path == "stock" else ""  # ours splits a batch
                logger.warning(f"{path} is out of memory on {self.scenario.name}{advice}.")
            elif path == "stock":  # it fails on lone atoms, for one
                logger.warning(f"Stock MatterSim fails on {self.scenario.name}: {error!r}.")
            else:
                raise
            return None
        peak = None if before is None else self.device.peak_memory() - before
        return Trial(path, precision, scenario, run, peak)

    def _task(self, path: str, precision: Precision, scenario: Scenario) -> runners.Run:
        task, device, model = self.config.task, self.device, random_model(self.shape)
        if path == "stock" and task == "dynamics":
            return runners.dynamics(scenario.frames[0], stock_calculator(model, device))
        if path == "stock":
            return getattr(StockRunner(scenario, model, device), task)
        flags = runners.flags_of(path, scenario, self.config)
        if task == "dynamics":
            return runners.dynamics(
                scenario.frames[0], Calculator.for_models([model], device, flags)
            )
        if task == "predict":
            return runners.own_predictions(scenario, evaluator_on(device, model, flags))
        return runners.OwnSteps(scenario, model, device, flags, precision)

    def _results(self, trials: list[Trial]) -> list[Result]:
        shape, dataset = SHAPES[self.shape], self.scenario.dataset
        edges = int(dataset.edge_count.sum())
        operations = edges * operations_per_edge(shape, self.config.task)
        dtypes = {_multiplied_dtype(trial.precision) for trial in trials}
        rates = {dtype: matrix_rate(self.device, dtype, shape.units) for dtype in dtypes}
        medians = [statistics.median(trial.epoch_seconds) for trial in trials]
        stock = next((m for t, m in zip(trials, medians, strict=True) if t.path == "stock"), None)
        results = []
        for trial, seconds in zip(trials, medians, strict=True):
            rate = rates[_multiplied_dtype(trial.precision)]
            result = Result(
                scenario=self.scenario.name,
                shape=self.shape,
                path=trial.path,
                precision=_name_of(trial.precision),
                batch_size=len(trial.scenario.batches[0]),
                step_seconds=seconds / len(trial.scenario.batches),
                structures_per_second=len(dataset) / seconds,
                edges_per_second=edges / seconds,
                speedup_over_stock=None if stock is None else stock / seconds,
                matrix_flops=rate,
                times_floor=seconds * rate / operations if operations else None,
                peak_bytes=trial.peak_bytes,
                operations=trial.counter.operations,
                synchronisations=trial.counter.synchronisations,
                epoch_seconds=trial.epoch_seconds,
            )
            results.append(result)
        return results


def _multiplied_dtype(precision: Precision) -> torch.dtype:
    return torch.float32 if precision.emulated else precision.operand_dtype or torch.float32


def _name_of(precision: Precision) -> str:
    return f"{precision.name} emulated" if precision.emulated else precision.name
