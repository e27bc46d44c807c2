"""Fine-tuning with the defaults on two cores against one, beside two unconnected jobs.

    python -m tools.benchmark_scaling ranks silicon.xyz --every 3 --epochs 20
    python -m tools.benchmark_scaling gigabit silicon.xyz --epochs 30
    python -m tools.benchmark_scaling link silicon.xyz --every 3 --epochs 10
    python -m tools.benchmark_scaling balance mixed_cells.xyz --frames 192 --epochs 3
    python -m tools.benchmark_scaling threads mixed_cells.xyz

A tenth of the frames validate. The hosts are network namespaces with a core each, so it needs
root, and two idle cores.
"""

import argparse
import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import ase.io
import numpy as np

from mpi_train.config.train import DEFAULT_MODEL
from mpi_train.kernels.native.compiler import cache_folder, load_library
from mpi_train.model.pretrained import find_model
from mpi_train.tables import format_table
from tests import jobs
from tests.cluster.rig import HOME, Rig

GRADIENT_BITS = 32 * 890_034
EXCHANGE_OVER_COMPUTE = 5  # on the slow link
HOURS = 3600


class Outcome(NamedTuple):
    command: float  # seconds
    step: float  # seconds, after the first epoch
    forces: float  # the last validation MAE, meV/Å
    energy: float  # meV/atom
    chosen: str = ""  # by --slow_link


class Trials:
    def __init__(self, rig: Rig, folder: Path, settings: list[object]) -> None:
        self.rig, self.folder, self.settings = rig, folder, settings
        weights, _ = find_model(DEFAULT_MODEL), load_library()
        for core, host in enumerate(rig.hosts):
            rig.pin(host, core)
            # The hosts cannot download, and compiling would count against the first run alone.
            home = rig.path(host, HOME)
            shutil.copytree(cache_folder(), home / ".cache/mpi_train")
            (models := home / ".local/mattersim/pretrained_models").mkdir(parents=True)
            shutil.copy(weights, models)

    def launch(self, hosts: int, *words: object, first: int = 0) -> str:
        names = self.rig.hosts[first : first + hosts]
        mpirun = ["mpirun", "--host", ",".join(names), "-x", "PYTHONPATH"]
        program = [sys.executable, "-m", "mpi_train", words[0], *self.settings, *words[1:]]
        return self.rig.run(names[0], [*mpirun, *program], cwd=self.folder, seconds=HOURS)

    def train(self, hosts: int, *flags: object, first: int = 0) -> Outcome:
        run, start = self.folder / f"results{first}", time.perf_counter()
        output = self.launch(hosts, "train", "--save_path", run, *flags, first=first)
        return outcome_of(run, time.perf_counter() - start, output)

    def unconnected(self) -> Outcome:
        """Each host runs the whole job alone. The times are halved, as for a perfect pair."""
        with ThreadPoolExecutor(2) as both:
            one, other = both.map(lambda host: self.train(1, first=host), range(2))
        command, step = (1 / (1 / a + 1 / b) for a, b in zip(one[:2], other[:2], strict=True))
        return one._replace(command=command, step=step)

    def predicted(self, *flags: object) -> str:
        """`check`'s milliseconds per step on two hosts."""
        return re.findall(r"([\d,]+) ms a step", self.launch(2, "check", *flags))[0]


def outcome_of(run: Path, seconds: float, output: str) -> Outcome:
    rows = jobs.history(run)
    epoch = np.mean([row["train_seconds"] for row in rows[1:]])
    errors = (1e3 * rows[-1][f"valid_mae_{label}"] for label in "fe")
    chosen = "".join(re.findall(r"This run keeps (.*)", output))
    return Outcome(seconds, epoch * len(rows) / jobs.summary(run)["steps"], *errors, chosen)


def report(alone: Outcome, control: Outcome, pairs: dict[str, tuple[Outcome, str]]) -> None:
    """`pairs` has each outcome with its forecast."""
    rows = [
        [
            f"{name} {own.chosen}",
            f"{own.command:.0f}",
            f"{alone.command / own.command:.2f}",
            f"{1e3 * own.step:.0f}",
            forecast,
            f"{alone.step / own.step:.2f}",
            f"{control.step / own.step:.0%}",
            f"{own.forces:.1f}",
            f"{own.energy:.2f}",
        ]
        for name, (own, forecast) in (
            {"one": (alone, ""), "two unconnected, halved": (control, "")} | pairs
        ).items()
    ]
    header = ["", "command, s", "gain", "step, ms", "forecast", "gain", "of unconnected"]
    print(format_table([*header, "meV/Å", "meV/atom"], rows))


@contextlib.contextmanager
def sharing_core(core: int) -> Iterator[None]:
    with subprocess.Popen(["taskset", "-c", str(core), "sh", "-c", "while :; do :; done"]) as rival:
        try:
            yield
        finally:
            rival.kill()


def ranks(trials: Trials) -> None:
    """Two ranks of one host."""
    alone, control, start = trials.train(1), trials.unconnected(), time.perf_counter()
    program = ["mpirun", "-np", "2", sys.executable, "-m", "mpi_train", *map(str, trials.settings)]
    subprocess.run(
        ["timeout", "-k", "5", str(HOURS), *program],
        cwd=trials.folder,
        env=jobs.job_environment(OMPI_MCA_mpi_yield_when_idle="0"),
        stdout=subprocess.DEVNULL,
        check=True,
    )
    pair = outcome_of(trials.folder / "results", time.perf_counter() - start, "")
    report(alone, control, {"two ranks": (pair, "")})


def gigabit(trials: Trials) -> None:
    alone, control = trials.train(1), trials.unconnected()
    trials.rig.throttle("1gbit")
    pair = trials.train(2, "--slow_link"), trials.predicted("--slow_link")
    report(alone, control, {"two hosts": pair})


def link(trials: Trials) -> None:
    """One host's errors are those of the synchronous run."""
    alone, control = trials.train(1), trials.unconnected()
    # Between two hosts, an exchange sends one gradient's worth each way.
    megabits = GRADIENT_BITS / (EXCHANGE_OVER_COMPUTE * alone.step / 2) / 1e6
    trials.rig.throttle(f"{1e3 * megabits:.0f}kbit")
    print(f"Link: {megabits:.1f} Mbit/s")
    pair = trials.train(2, "--slow_link"), trials.predicted("--slow_link")
    report(alone, control, {"two hosts": pair})


def balance(trials: Trials) -> None:
    trials.settings += ["--batch_size", 16]
    alone, control = trials.train(1), trials.unconnected()
    pairs = {"two hosts": (trials.train(2), trials.predicted())}
    with sharing_core(1):
        pairs["two, one at half speed (at best 75%)"] = trials.train(2), ""
    report(alone, control, pairs)


def threads(data: Path, folder: Path) -> None:
    def edges_per_second(threads: int, name: int = 0) -> float:
        output = folder / f"bench{name}.json"
        words = ["bench", "--data_path", data, "--shapes", "1M", "--paths", "default"]
        words += ["--batch_size", 16, "--steps", 6, "--precisions", "amp", "--threads", threads]
        limit = {"OMP_NUM_THREADS": str(threads)}
        jobs.run(folder, [*words, "--output", output], environment=limit)
        return float(json.loads(output.read_text())["results"][0]["edges_per_second"])

    one, two = edges_per_second(1), edges_per_second(2)
    with ThreadPoolExecutor(2) as both:
        control = sum(both.map(lambda name: edges_per_second(1, name), range(2)))
    print(f"Two threads: {two / one:.2f} times one, {two / control:.0%} of two unconnected jobs")


def main() -> None:
    on_hosts = {kind.__name__: kind for kind in (ranks, gigabit, link, balance)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=[*on_hosts, "threads"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--frames", type=int, help="take only the first so many")
    parser.add_argument("--every", type=int, default=1, help="of those, take every n-th")
    parser.add_argument("--epochs", type=int, default=10, help="at least 2")
    given, flags = parser.parse_known_args()  # the others go to `train`
    with tempfile.TemporaryDirectory() as name:
        if given.kind == "threads":
            return threads(given.data.resolve(), Path(name))
        frames = ase.io.read(given.data, slice(0, given.frames, given.every))
        ase.io.write(Path(name) / "train.xyz", frames)
        settings = ["--valid_fraction", 0.1, "--epochs", given.epochs, "--overwrite", *flags]
        with Rig() as rig:
            return on_hosts[given.kind](Trials(rig, Path(name), settings))


if __name__ == "__main__":
    main()
