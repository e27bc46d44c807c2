"""What the plan gains on several hosts, and what it expects of cards."""

import contextlib
import math
import random
import re
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from mpi_train.config.train import TrainConfig
from mpi_train.data.shards import cost_of
from mpi_train.devices.device import Device
from mpi_train.inference.evaluator import evaluator_on
from mpi_train.loss import SUMS_SHAPE
from mpi_train.model.files import read_model
from mpi_train.optim import soap
from mpi_train.parallel.link import Link
from mpi_train.startup.recipe.defaults import BATCH_COST_FACTOR
from mpi_train.startup.recipe.plan import (
    Given,
    HostCosts,
    Measurements,
    choose_plan,
    forecast,
    forecast_alone,
)
from mpi_train.startup.recipe.trial_step import SETTLED_UPDATES, trial_step
from mpi_train.step.build import StepOptions
from mpi_train.step.capture import StepCapture
from mpi_train.step.gradient import LocalGradient, LocalResult
from mpi_train.step.synchronous import Requests
from tests import jobs, sabotage
from tests.cluster.rig import Rig
from tools.benchmarks.fine_tuning import solid_solutions
from tools.benchmarks.hosts import TIME_LIMIT, on, two_hosts
from tools.benchmarks.runs import (
    WALL,
    Benchmark,
    Launch,
    Row,
    Rows,
    errors_in,
    here,
    read_set,
    seconds_in,
    timed_command,
    train_seconds,
)

WEIGHTS = 890_034
PAYLOAD_PART = 0.956  # of the bytes on Ethernet, with TCP
PARTS = {
    "training": "mpi_train.training.job:train_to_the_end",
    "planning": "mpi_train.startup.open_run:plan_for_the_job",
    "command": "mpi_train.cli.commands.train:run",
}
LOCAL_STEPS = ("--no-slow_link", "--exchange_dtype", "int8", "--sync_every", 14)
KILLS = 20
CARD_STEP_SECONDS, CARD_EDGES, SPARE_CORES = 8e-3, 20_000, 3
# For the projection. All are assumed, but for the end of a round, which a Zen 5 takes.
CARDS = {
    "3 ms, 0.25 µs": HostCosts(3e-3, 0.25e-6, round_end=5e-3),
    "6 ms, 1.5 µs": HostCosts(6e-3, 1.5e-6, round_end=5e-3),
}
LINKS = {1: Link(100e-6, 0.9e9 / 8), 10: Link(30e-6, 9e9 / 8)}  # by Gbit/s
FRAME_EDGES, EPOCHS = 1000, 20


class Timed(NamedTuple):
    folder: Path
    seconds: dict[str, float]  # by PARTS

    @classmethod
    def of(cls, bench: Benchmark, flags: list[object], launch: Launch) -> "Timed":
        folder = bench.output / uuid.uuid4().hex
        words = [*flags, "--load_model_path", bench.model, "--save_path", folder, *bench.flags]
        found = timed_command(words, PARTS, launch)[0]
        return cls(folder, {name: seconds_in(found[name])[WALL] for name in PARTS})

    def beside(self, alone: "Timed", name: str) -> Row:
        summary, log = jobs.summary(self.folder), (self.folder / "train.log").read_text()
        recipe, expected = summary["recipe"], re.search(r"an epoch is (\S+) times", log)
        return {
            "": name,
            "plan": "{} x {batch_size} {exchange_dtype} {sync_every}".format(
                summary["ranks"], **recipe
            ),
            **{f"{part}, s": seconds for part, seconds in self.seconds.items()},
            "gain": alone.seconds["training"] / self.seconds["training"],
            "expected": expected[1] if expected else 1,
            **errors_in(summary["final"], "valid_"),
        }


def throttle(rig: Rig, alone: Timed, ratio: float) -> None:
    """Between two hosts, a plain exchange sends one gradient's worth each way."""
    step = train_seconds(alone.folder) / jobs.summary(alone.folder)["steps"]
    rig.throttle(f"{32e-3 * WEIGHTS / PAYLOAD_PART / (ratio * step):.0f}kbit" if ratio else None)


@contextlib.contextmanager
def at_a_third(core: int) -> Iterator[None]:
    spin = ["taskset", "-c", str(core), "sh", "-c", "while :; do :; done"]
    with contextlib.ExitStack() as rivals:
        for _ in range(2):
            rival = subprocess.Popen(spin, start_new_session=True)  # Linux shares by session
            rivals.callback(rivals.enter_context(rival).kill)
        yield


def two(bench: Benchmark) -> Rows:
    """Two hosts, on a link where a plain exchange takes ten steps."""
    silicon = ["--train_data_path", bench.file("silicon")]
    silicon += ["--valid_data_path", bench.file("silicon_test")]
    sets = {
        "acac": [*bench.acac(), "--epochs", 20],
        "silicon": [*silicon, "--epochs", 10],
        "solid solutions": [*_solid_solutions(bench), "--epochs", 4],
    }
    for name in bench.sets or sets:
        with two_hosts() as rig:
            alone = Timed.of(bench, sets[name], on(rig, rig.hosts[:1]))
            yield alone.beside(alone, name)
            throttle(rig, alone, 10)
            yield Timed.of(bench, sets[name], on(rig, rig.hosts)).beside(alone, "two hosts")


def never_slower(bench: Benchmark) -> Rows:
    """Other links, and a host at a third of the other's speed."""
    flags = [*bench.acac(), "--epochs", 5]
    with two_hosts() as rig:
        alone = Timed.of(bench, flags, on(rig, rig.hosts[:1]))
        yield alone.beside(alone, "one host")
        cases = [(0.1, None), (1, None), (100, None), (0.1, 1), (10, 1), (10, 0), (0, None)]
        for ratio, slow in [cases[int(number)] for number in bench.sets] or cases:
            throttle(rig, alone, ratio)
            with contextlib.nullcontext() if slow is None else at_a_third(slow):
                both = Timed.of(bench, flags, on(rig, rig.hosts))
            yield both.beside(alone, f"ratio {ratio}" + f", host {slow} slow" * (slow is not None))


def as_hosts(count: int, **plan: object) -> Launch:
    """Ranks that stand for hosts, on however few cores. They run `tests.sabotage`."""
    python = ["timeout", "-k", 5, TIME_LIMIT, "mpirun", "-np", count, sys.executable]
    variables = sabotage.options(ranks_per_host=1, **plan)["environment"]
    return lambda words: here(words, python, **variables)


def many(bench: Benchmark) -> Rows:
    """The epochs that more hosts need. They send a fifty-third of the plain exchanges' bytes."""
    for hosts, epochs in ((1, 8), (4, 10), (8, 13)):
        flags = [*_solid_solutions(bench), *(LOCAL_STEPS if hosts > 1 else ())]
        run = bench.tune(epochs, *flags, module="tests.sabotage", launch=as_hosts(hosts))
        general = bench.score(run.folder, bench.part("mptrj", np.s_[:100]))["force MAE"]
        yield {"hosts": hosts, "epochs": epochs} | run.errors() | {"MPtrj": general}


def kills(bench: Benchmark) -> Rows:
    """A planned run that is killed again and again, beside unbroken ones with three seeds."""
    link, flags = {"bytes_per_second": 7e6}, [*bench.acac(), "--lr", 1e-3, "--epochs", 11]
    for seed in (42, 1, 2):
        run = bench.run(*flags, "--seed", seed, module="tests.sabotage", launch=as_hosts(2, **link))
        yield {"seed": seed, "kills": 0} | run.errors()
    folder, draws = bench.output / uuid.uuid4().hex, random.Random(0)
    words = [*flags, "--save_path", folder, "--checkpoint_every", "0.1s"]
    steps = jobs.summary(run.folder)["steps"]
    for kill in range(1, KILLS + 1):
        step = kill * steps // (KILLS + 1) + draws.randrange(4)
        victim = {"rank": kill % 2, "step": step, "action": signal.SIGKILL.name}
        how = sabotage.options(ranks_per_host=1, **link, **victim)
        output = jobs.run(bench.output, words, ranks=2, status=None, **how)
        assert "Finished" not in output, output
    as_hosts(2, **link)(["-m", "tests.sabotage", *map(str, words)])
    yield {"seed": 42, "kills": KILLS} | errors_in(jobs.summary(folder)["final"], "valid_")


def host_work(bench: Benchmark) -> Rows:
    """What a card's step must wait for, from the parts' times. A fast card is stood in for."""
    train, device = read_set(bench.acac()[1]), Device()
    size = round(CARD_EDGES / cost_of(*train).mean())
    config = TrainConfig(batch_size=size, epochs=20)
    step = trial_step(
        evaluator_on(device, read_model(bench.model), config), train, config, StepOptions()
    )
    optimizer, batches = step.state.optimizer, [train.rows[:size]] * 4
    list(step.take(batches, Requests))
    covariances = [part for name, kind in optimizer.tensors().items() if "covariance" in name
                   for part in kind.values()]  # fmt: skip

    def least(work: object) -> float:
        return min(device.seconds_of(work) for _ in range(5))  # type: ignore[arg-type]

    search = least(lambda: [soap._axes_of(part.clone()) for part in covariances])
    copies = 2 * least(lambda: [part.clone() for part in covariances])
    shard = next(step.planner.plans(batches)).shard
    building = least(lambda: shard.batcher(shard.structures, shard.coefficient))
    ready: Future[list[object]] = Future()
    ready.set_result([])
    with (
        mock.patch.object(LocalGradient, "compute", lambda *_: LocalResult(np.ones(SUMS_SHAPE), 1)),
        mock.patch.object(StepCapture, "update"),
        mock.patch.object(step.planner.micro_batches, "prepare", lambda *_, **__: ready),
        mock.patch.object(soap.Soap, "searches", lambda *_: False),
    ):
        optimizer.updates, start = SETTLED_UPDATES, time.perf_counter()
        list(step.take(batches * 25, Requests))
        python = (time.perf_counter() - start) / 100
    interval, lead = optimizer.soap.search_interval, soap.SEARCH_LEAD
    late = max(search / SPARE_CORES - lead * CARD_STEP_SECONDS, 0)
    parts = {"search": search, "its copies": copies, "a batch": building, "Python": python}
    waited = python + (late + copies) / interval + max(building - CARD_STEP_SECONDS, 0)
    yield {f"{name}, ms": 1e3 * own for name, own in (parts | {"a step waits": waited}).items()}


def on_cards(card: HostCosts, link: Link, hosts: int, frames: int) -> Measurements:
    default = round(BATCH_COST_FACTOR * math.sqrt(frames / FRAME_EDGES))
    sizes = frames, FRAME_EDGES, max(default, 4), EPOCHS, WEIGHTS
    return Measurements([card] * hosts, link if hosts > 1 else None, True, *sizes)


def projection(_: Benchmark) -> Rows:
    """How many times as soon as one card the same error comes, on 1 and on 10 Gbit/s."""

    def gain(measured: Measurements) -> str:
        expected = forecast(measured, choose_plan(measured, Given()))
        return f"{forecast_alone(measured, Given()).seconds / expected.seconds:.1f}"

    for name, card in CARDS.items():
        for frames in (1000, 10_000, 100_000):
            yield {"card": name, "frames": f"{frames:,}"} | {
                f"{hosts} hosts": " / ".join(
                    gain(on_cards(card, link, hosts, frames)) for link in LINKS.values()
                )
                for hosts in (2, 4, 8, 16)
            }


def _solid_solutions(bench: Benchmark) -> list[object]:
    train, valid = solid_solutions(bench)
    return ["--train_data_path", train, "--valid_data_path", valid]


CASES = (two, never_slower, many, kills, host_work, projection)
