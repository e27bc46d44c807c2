"""Where a step's time goes, and a trace of a few steps by the device's own profiler."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mpi_train.console import logger
from mpi_train.devices.device import Device
from mpi_train.files import explaining_write_errors
from mpi_train.parallel.world import World
from mpi_train.records import Floats
from mpi_train.tables import format_table

PHASES = ("data", "compute", "waiting", "exchange", "optimizer")
STEPS_BEFORE_TRACE = 2
TRACED_STEPS = 3


class StepTimer:
    def __init__(self, device: Device, trace_folder: Path | None = None) -> None:
        self.device = device
        self.restart(trace_folder)

    def restart(self, trace_folder: Path | None = None) -> None:
        """After ranks were lost: the count of steps decides when collectives are called."""
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.steps = 0
        self._trace_folder = trace_folder
        self._profiler: Any = None

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        if self._profiler is None:
            yield
        else:
            with torch.profiler.record_function(phase):
                yield
                self.device.synchronize()  # otherwise queued work is charged to the next phase
        self.seconds[phase] += time.perf_counter() - start

    def move(self, seconds: float, source: str, target: str) -> None:
        self.seconds[source] -= seconds
        self.seconds[target] += seconds

    def totals(self) -> Floats:
        return np.array(list(self.seconds.values()))

    def before_step(self, world: World, steps_left: int) -> None:
        """Starts or ends the trace, where that is due. Collective."""
        is_due = self.steps >= STEPS_BEFORE_TRACE or steps_left <= TRACED_STEPS
        if self._profiler is not None and self.steps - self._first_traced >= TRACED_STEPS:
            self.finish_trace(world)
        elif (folder := self._trace_folder) and self._profiler is None and is_due:
            world.each(lambda: self._start_trace(folder, world.rank_in_job))
        self.steps += 1

    def finish_trace(self, world: World) -> None:
        """Writes the trace, if one is being taken. Collective."""
        if self._profiler is None:
            return
        profiler, self._profiler = self._profiler, None
        world.each(profiler.stop)
        steps = self.steps - self._first_traced
        per_step = world.stack(1e3 * (self.totals() - self._before_trace) / steps)
        rows = [[rank, *(f"{ms:.1f}" for ms in row)] for rank, row in enumerate(per_step)]
        logger.info(
            f"Traces of {steps} steps are in {self._trace_folder} on each host. "
            f"Milliseconds a step:\n{format_table(['rank', *PHASES], rows)}"
        )
        self._trace_folder = None

    def _start_trace(self, folder: Path, rank: int) -> None:
        with explaining_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
        self._first_traced, self._before_trace = self.steps, self.totals()
        self._profiler = self.device.profiler(folder, f"rank{rank}")
        self._profiler.start()
