"""The default step on all ranks, beside one rank and beside the same ranks as unconnected jobs."""

from dataclasses import dataclass

import numpy as np

from mpi_train.config.bench import BenchConfig
from mpi_train.devices.device import Device
from mpi_train.devices.select import choose_precision
from mpi_train.diagnostics.bench.runners import OwnSteps, flags_of, scenario_of
from mpi_train.diagnostics.models import random_model
from mpi_train.diagnostics.scenarios import Scenario
from mpi_train.parallel.world import World
from mpi_train.step.timer import PHASES


@dataclass(frozen=True)
class Scaling:
    """An entry of the JSON file. Rates are in edges per second, over all ranks."""

    scenario: str
    shape: str
    ranks: int
    hosts: int
    batch_size: int
    precision: str  # of rank 0
    one_rank: float
    unconnected: float  # what these cores and cards can give
    together: float
    step_seconds: float
    phase_seconds: dict[str, float]  # of a step, as a mean over the ranks


def measure_scaling(
    world: World, device: Device, config: BenchConfig, scenario: Scenario, shape: str
) -> Scaling:
    """Times the three ways on one scenario. Collective."""
    scenario = scenario_of("default", scenario, config)
    flags, epoch = flags_of("default", scenario, config), range(len(scenario.batches))
    use_amp = None if "amp" in config.precisions else False
    precision = world.each(lambda: choose_precision(device, use_amp, config.amp_dtype))

    def steps_on(ranks: World | None) -> OwnSteps:
        return OwnSteps(scenario, random_model(shape), device, flags, precision, ranks)

    def timed(steps: OwnSteps) -> float:
        return device.seconds_of(lambda: steps(epoch))

    alone = world.on_root(lambda: steps_on(None))
    apart, together = world.each(lambda: steps_on(None)), steps_on(world)
    rounds = []  # the three take turns, so that a change in the machines' load falls on all
    for turn in range(1 + config.repeats):
        if turn == 1:  # the first loads and compiles
            together.step.timer.restart()
        first = world.each(lambda: timed(alone) if alone else 0.0)
        rounds.append((first, world.each(lambda: timed(apart)), timed(together)))

    def medians() -> list[float]:
        columns = zip((alone, apart, together), zip(*rounds[1:], strict=True), strict=True)
        return [
            float(np.median(steps.with_even_searches(seconds))) if steps else 0.0
            for steps, seconds in columns
        ]

    of_one, of_each, of_all = world.stack(np.array(world.each(medians))).T
    phases = world.stack(together.step.timer.totals()).mean(axis=0) / (config.repeats * len(epoch))
    edges = int(scenario.dataset.edge_count.sum())
    return Scaling(
        scenario.name,
        shape,
        world.size,
        world.host_count,
        len(scenario.batches[0]),
        precision.name,
        one_rank=edges / of_one[0],
        unconnected=(edges / of_each).sum(),
        together=edges / of_all.max(),
        step_seconds=of_all.max() / len(epoch),
        phase_seconds=dict(zip(PHASES, phases.tolist(), strict=True)),
    )
