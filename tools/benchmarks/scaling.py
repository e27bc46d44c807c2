"""Fine-tuning with the defaults on two cores, with large batches, and a projection."""

import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from mpi_train.config.train import TrainConfig
from mpi_train.data.cuts import EXCHANGE_EDGES
from mpi_train.data.shards import CPU_PASS_EDGES
from mpi_train.devices.device import Device
from mpi_train.parallel.link import Link, LinkSettings, step_seconds
from mpi_train.startup.recipe.hosts import advised_batch_size
from tests import jobs
from tests.cluster.rig import Rig
from tools.benchmarks.hosts import on, two_hosts, two_ranks, unconnected
from tools.benchmarks.runs import Benchmark, Launch, Row, Rows, Run, read_set

WEIGHTS, BLOCKS = 890_034, 3
EXCHANGE_OVER_COMPUTE = 5  # on the slow link
HOSTS_AND_EPOCHS = ((1, 10), (4, 13), (8, 20), (8, 24))
# For the projection. Measured on silicon, on one Zen 5 core.
BATCH_EDGES, EDGE_SECONDS, UPDATE_SECONDS = 7000, 21e-6, 0.015
EPOCHS = {1: 10, 4: 13, 8: 24}  # to one error, by the batch over the default; measured
LATENCY_SECONDS = {1: 100e-6, 10: 30e-6}  # by Gbit/s; assumed
PAYLOAD_PART = 0.9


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
        recipe = jobs.summary(run.folder)["recipe"]
        link = {key: recipe[key] for key in ("exchange_dtype", "sync_every")}
        return (
            times | {"efficiency": f"{self.perfect_step / step_of(run):.0%}"} | run.errors() | link
        )

    def compare(self, launch: Launch, *flags: object) -> Rows:
        yield self.row("one", self.alone)
        yield self.row("two", self.run(launch, *flags))
        words = map(str, [*self.flags, *flags, *self.bench.flags])
        printed = launch(["-m", "mpi_train", "check", *words])
        yield {"check's forecast for two, ms": re.findall(r"Expected at .*?: (\S+) ms", printed)[0]}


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


def gigabit(bench: Benchmark) -> Rows:
    """Two hosts at 1 Gbit/s."""
    with two_hosts() as rig:
        job = Job(bench, rig, bench.file("silicon"), "--epochs", 30)
        rig.throttle("1gbit")
        yield from job.compare(on(rig, rig.hosts), "--slow_link")


def link(bench: Benchmark) -> Rows:
    """Two hosts on a link that is much slower than their steps."""
    with two_hosts() as rig:
        job = Job(bench, rig, bench.file("silicon"), "--epochs", 5)
        # Between two hosts, an exchange sends one gradient's worth each way.
        kilobits = 32e-3 * WEIGHTS / (EXCHANGE_OVER_COMPUTE * step_of(job.alone) / 2)
        rig.throttle(f"{kilobits:.0f}kbit")
        yield {"Mbit/s": kilobits / 1e3}
        yield from job.compare(on(rig, rig.hosts), "--slow_link")


def large_batches(bench: Benchmark) -> Rows:
    """The epochs that several hosts need for one host's error. One process takes their batch."""
    silicon = ["--train_data_path", bench.file("silicon")]
    silicon += ["--valid_data_path", bench.file("silicon_test")]
    for name, data in {"acac": bench.acac(), "silicon": silicon}.items():
        for hosts, epochs in HOSTS_AND_EPOCHS:
            group = SimpleNamespace(size=hosts, all_gather=lambda own, hosts=hosts: [own] * hosts)
            size = advised_batch_size(
                group, Device(), read_set(data[1]), TrainConfig(epochs=epochs)
            )
            run = bench.tune(epochs, *data, "--batch_size", size)
            general = bench.score(run.folder, bench.part("mptrj", np.s_[:100]))["force MAE"]
            row = {"data": name, "hosts": hosts, "batch": size, "epochs": epochs}
            yield row | run.errors() | {"MPtrj": general}


def race(bench: Benchmark) -> Rows:
    """Both whole commands on acac, with no flag but the epochs."""
    stock = bench.tune(30, *bench.acac(), "--device", "cpu", module="tools.benchmarks.stock")
    errors = map(float, re.findall(r"val: .*MAE\(f\): ([\d.]+)", stock.output))
    yield {"MatterSim, meV/Å": 1e3 * min(errors), "seconds": stock.seconds}
    for epochs in (1, 2, 3):
        run = bench.tune(epochs, *bench.acac())
        yield {"epochs": epochs} | run.errors() | {"seconds": run.seconds}


def projection(_: Benchmark) -> Rows:
    """How many times sooner, and at what growth of the batch, by the cost model of `check`."""

    def seconds(gigabits: int, hosts: int, growth: int) -> float:
        """Per default batch in the data. No credit is taken for dividing the optimizer's work."""
        link = Link(LATENCY_SECONDS[gigabits], PAYLOAD_PART * gigabits * 1e9 / 8)
        edges = BATCH_EDGES * growth / hosts + CPU_PASS_EDGES + EXCHANGE_EDGES * (hosts > 1)
        gradient = EDGE_SECONDS * edges
        exchange = link.exchange_seconds(LinkSettings("bf16").size(WEIGHTS), hosts)
        step = step_seconds(gradient + UPDATE_SECONDS, exchange, 1, BLOCKS, gradient)
        return EPOCHS[growth] * step / growth

    for gigabits in LATENCY_SECONDS:
        row: Row = {"Gbit/s": gigabits}
        for hosts in (4, 8, 16, 32, 64):
            least, growth = min((seconds(gigabits, hosts, own), own) for own in EPOCHS)
            row[f"{hosts} hosts"] = f"{seconds(gigabits, 1, 1) / least:.1f} ({growth}×)"
        yield row


CASES = (ranks, balance, gigabit, link, large_batches, race, projection)
