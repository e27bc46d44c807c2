"""Fine-tuning with the defaults on two cores, and with large batches."""

import re
import subprocess
from pathlib import Path

import numpy as np

from mpi_train.startup.recipe.defaults import default_batch_size
from tests import jobs
from tests.cluster.rig import Rig
from tools.benchmarks.hosts import on, two_hosts, two_ranks, unconnected
from tools.benchmarks.runs import Benchmark, Launch, Row, Rows, Run, read_set

GROWTHS_AND_EPOCHS = ((1, 10), (4, 13), (8, 20), (8, 24))


class Job:
    """One fine-tuning, which is first timed on one host, and on two that are unconnected."""

    def __init__(self, bench: Benchmark, rig: Rig, data: Path, *flags: object) -> None:
        self.bench = bench
        self.flags = ["--load_model_path", bench.model, "--train_data_path", data]
        self.flags += ["--valid_fraction", 0.1, *flags]
        self.alone = self.run(on(rig, rig.hosts[:1]))
        self.perfect_step = 1 / sum(1 / step_of(run) for run in unconnected(rig, self.run))

    def run(self, launch: Launch, *flags: object) -> Run:
        return self.bench.run(*self.flags, *flags, launch=launch)

    def row(self, name: str, run: Run) -> Row:
        times = {"": name, "command, s": run.seconds, "step, ms": 1e3 * step_of(run)}
        return times | {"efficiency": f"{self.perfect_step / step_of(run):.0%}"} | run.errors()

    def compare(self, launch: Launch, *flags: object) -> Rows:
        yield self.row("one", self.alone)
        yield self.row("two", self.run(launch, *flags))


def step_of(run: Run) -> float:
    """Seconds, after the first epoch."""
    epochs = [row["train_seconds"] for row in jobs.history(run.folder)]
    return np.mean(epochs[1:]) * len(epochs) / jobs.summary(run.folder)["steps"]


def ranks(bench: Benchmark) -> Rows:
    """Two ranks of one host."""
    with two_hosts() as rig:
        job = Job(bench, rig, bench.part("silicon", np.s_[::3]), "--epochs", 20)
    yield from job.compare(two_ranks)


def balance(bench: Benchmark) -> Rows:
    """Cells of mixed size on two hosts, of which one then shares its core."""
    with two_hosts() as rig:
        job = Job(bench, rig, bench.part("mptrj", np.s_[:192]), "--epochs", 3, "--batch_size", 16)
        yield from job.compare(on(rig, rig.hosts))
        with subprocess.Popen(["taskset", "-c", "1", "sh", "-c", "while :; do :; done"]) as rival:
            try:
                yield job.row("one at half speed", job.run(on(rig, rig.hosts)))
            finally:
                rival.kill()


def large_batches(bench: Benchmark) -> Rows:
    """The epochs that a larger batch needs for the error of the default one."""
    silicon = ["--train_data_path", bench.file("silicon")]
    silicon += ["--valid_data_path", bench.file("silicon_test")]
    for name, data in {"acac": bench.acac(), "silicon": silicon}.items():
        for growth, epochs in GROWTHS_AND_EPOCHS:
            size = growth * default_batch_size(read_set(data[1]), from_scratch=False)
            run = bench.tune(epochs, *data, "--batch_size", size)
            general = bench.score(run.folder, bench.part("mptrj", np.s_[:100]))["force MAE"]
            row = {"data": name, "batch": size, "epochs": epochs}
            yield row | run.errors() | {"MPtrj": general}


def race(bench: Benchmark) -> Rows:
    """Both whole commands on acac, with no flag but the epochs."""
    stock = bench.tune(30, *bench.acac(), "--device", "cpu", module="tools.benchmarks.stock")
    errors = map(float, re.findall(r"val: .*MAE\(f\): ([\d.]+)", stock.output))
    yield {"MatterSim, meV/Å": 1e3 * min(errors), "seconds": stock.seconds}
    for epochs in (1, 2, 3):
        run = bench.tune(epochs, *bench.acac())
        yield {"epochs": epochs} | run.errors() | {"seconds": run.seconds}


CASES = (ranks, balance, large_batches, race)
