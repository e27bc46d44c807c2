"""What `python -m mpi_train bench` does not measure by itself."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.benchmarks.hosts import two_ranks
from tools.benchmarks.runs import WALL, Benchmark, Rows, here, seconds_in, timed_command

UPKEEP = {
    "training": "mpi_train.training.job:train_to_the_end",
    "checkpoints": "mpi_train.training.output:RunWriter.save",
    "report": "mpi_train.training.report_refresh:ReportRefresh.after_epoch",
}


def threads(bench: Benchmark) -> Rows:
    """Two threads, over one and over two jobs side by side."""

    def edges_per_second(threads: int) -> float:
        with tempfile.NamedTemporaryFile("r") as file:
            words = "-m mpi_train bench --shapes 1M --paths default --precisions amp --steps 6"
            flags = ["--batch_size", 16, "--data_path", bench.file("mptrj"), "--output", file.name]
            here([*words.split(), *map(str, flags), *bench.flags], OMP_NUM_THREADS=str(threads))
            return json.loads(Path(file.name).read_text())["results"][0]["edges_per_second"]

    one, two = edges_per_second(1), edges_per_second(2)
    with ThreadPoolExecutor() as both:
        control = sum(both.map(edges_per_second, (1, 1)))
    yield {"over one thread": two / one, "over two jobs": two / control}


def upkeep(bench: Benchmark) -> Rows:
    """The parts of a run on two ranks that go into saving and reporting."""
    with tempfile.TemporaryDirectory() as folder:
        words = ["--load_model_path", bench.model, *bench.acac(), "--epochs", 10]
        words += ["--save_path", folder, *bench.flags]
        found = timed_command(words, UPKEEP, two_ranks)[0]
    training, saving, report = (seconds_in(found[key])[WALL] for key in UPKEEP)
    shares = {"checkpoints": f"{saving / training:.2%}", "report": f"{report / training:.2%}"}
    yield {"training, s": training} | shares


CASES = (threads, upkeep)
