"""Results as text for people."""

from mpi_train.diagnostics.bench.measuring import Result
from mpi_train.diagnostics.bench.scaling import Scaling
from mpi_train.diagnostics.scenarios import Scenario
from mpi_train.tables import format_table

HEADER = ["path", "precision", "batch", "ms/step", "struct/s", "edges/s", "µs/edge"]
HEADER += ["× stock", "× floor", "peak MB", "ops", "syncs"]
LEGEND = """\
default: a step of fine-tuning with no flags, so with whitened SOAP. Other paths train with Adam.
× stock: how many times as fast as stock MatterSim. × floor: time over that of the edges' matrix
products alone. peak MB: what a path adds to the memory in use. ops, syncs: torch operations (views
aside) and waits of the host for the device, in the largest step."""


def table_for(scenario: Scenario, shape: str, results: list[Result]) -> str:
    steps, dataset = len(scenario.batches), scenario.dataset
    title = (
        f"{scenario.name}, {shape} shape: {steps} step{'s' * (steps > 1)} of "
        f"{len(scenario.batches[0])} structure{'s' * (len(scenario.batches[0]) > 1)}, "
        f"{dataset.atom_count.sum() / steps:,.0f} atoms and "
        f"{dataset.edge_count.sum() / steps:,.0f} edges a step"
    )
    rates = {result.precision: result.matrix_flops for result in results}
    floor = ", ".join(f"{rate / 1e9:,.0f} in {name}" for name, rate in rates.items())
    table = format_table(HEADER, list(map(_cells, results)))
    return f"{title}\n{table}\nMatrix rate, GFLOP/s: {floor or '-'}\n"


def scaling_lines(found: Scaling) -> str:
    rates = {"1 rank": found.one_rank, "unconnected": found.unconnected, "together": found.together}
    phases = ", ".join(f"{name} {1e3 * time:,.1f}" for name, time in found.phase_seconds.items())
    gains = ""
    if found.together:
        gains = f": {found.together / found.one_rank:.2f} times one rank, "
        gains += f"{found.together / found.unconnected:.0%} of unconnected jobs"
    return (
        f"default on {found.ranks} ranks, at batch {found.batch_size} in {found.precision}{gains}\n"
        f"  edges/s: {', '.join(f'{name} {rate:,.0f}' for name, rate in rates.items())}\n"
        f"  ms/step: {1e3 * found.step_seconds:,.1f} ({phases})\n"
    )


def _cells(result: Result) -> list[str]:
    numbers = (
        (result.batch_size, 0),
        (1e3 * result.step_seconds, 1),
        (result.structures_per_second, 2),
        (result.edges_per_second, 0),
        (1e6 / result.edges_per_second if result.edges_per_second else None, 2),
        (result.speedup_over_stock, 2),
        (result.times_floor, 2),
        (None if result.peak_bytes is None else result.peak_bytes / 1e6, 0),
        (result.operations, 0),
        (result.synchronisations, 0),
    )
    texts = ["-" if value is None else f"{value:,.{decimals}f}" for value, decimals in numbers]
    return [result.path, result.precision, *texts]
