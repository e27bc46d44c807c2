"""Timing several paths on one scenario."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from mpi_train.benchmark.counting import OperationCounter
from mpi_train.benchmark.dynamics import dynamics
from mpi_train.benchmark.floor import matrix_rate, operations_per_edge
from mpi_train.benchmark.memory import peak_since_restart, restart_peak
from mpi_train.benchmark.runners import OwnRunner, Runner
from mpi_train.benchmark.scenarios import SHAPES, Scenario, random_model
from mpi_train.benchmark.stock import StockRunner
from mpi_train.config.bench import BenchConfig
from mpi_train.console import logger
from mpi_train.devices.device import Device, is_out_of_memory
from mpi_train.devices.precision import Precision
from mpi_train.evaluation.micro_batches import default_pass_size
from mpi_train.model.backends.autograd import PlainPredictor
from mpi_train.model.backends.choice import make_predictor
from mpi_train.model.backends.portable import PortablePredictor


@dataclass(frozen=True)
class Result:
    """A row of the table, and an entry of the JSON file."""

    scenario: str
    shape: str
    path: str
    precision: str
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
    run: Callable[[Sequence[int]], None]
    peak_bytes: int | None
    counter: OperationCounter = field(default_factory=OperationCounter)
    epoch_seconds: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Comparison:
    config: BenchConfig
    device: Device
    scenario: Scenario
    shape: str

    def measure(self, variants: list[tuple[str, Precision]]) -> list[Result]:
        trials = [trial for variant in variants if (trial := self._start(*variant))]
        epoch = range(len(self.scenario.batches))
        for trial in trials:
            # This also faults in the pages that were given back to measure the next path's memory.
            with trial.counter:
                trial.run([self.scenario.largest_batch])
            if self.device.is_accelerator:
                trial.run(epoch)  # a card may prepare kernels for each shape
        # The paths take turns, so that a change in the machine's load falls on all of them.
        for _ in range(self.config.repeats):
            for trial in trials:
                self.device.synchronize()
                start = time.perf_counter()
                trial.run(epoch)
                self.device.synchronize()
                trial.epoch_seconds.append(time.perf_counter() - start)
        return self._results(trials)

    def _start(self, path: str, precision: Precision) -> Trial | None:
        before = restart_peak(self.device)
        try:
            run = self._task(path, precision)
            run([self.scenario.largest_batch])
            self.device.synchronize()
        except Exception as error:
            if is_out_of_memory(error):
                logger.warning(
                    f"{path} is out of memory on {self.scenario.name}; lower --batch_size."
                )
            elif path == "stock":  # it fails on lone atoms, for one
                logger.warning(f"Stock MatterSim fails on {self.scenario.name}: {error!r}.")
            else:
                raise
            return None
        peak = None if before is None else peak_since_restart(self.device) - before
        return Trial(path, precision, run, peak)

    def _task(self, path: str, precision: Precision) -> Callable[[Sequence[int]], None]:
        if self.config.task == "dynamics":
            model = random_model(SHAPES[self.shape])
            return dynamics(self.scenario.frames[0], model, path, self.device, self.config.kernels)
        return getattr(self._runner(path, precision), self.config.task)

    def _runner(self, path: str, precision: Precision) -> Runner:
        device, model = self.device, random_model(SHAPES[self.shape])
        if path == "stock":
            return StockRunner(self.scenario, model, device)
        model.to(device.torch_device)
        if path == "fused":
            predictor = make_predictor(model, device, precision, self.config.kernels)
        else:
            predictor = (PlainPredictor if path == "plain" else PortablePredictor)(model, precision)
        limit = self.config.micro_batch_edges or default_pass_size(device, model.shape, 4)
        return OwnRunner(self.scenario, model, predictor, device, limit)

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
                step_seconds=seconds / len(self.scenario.batches),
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
