"""Repeats the figures of a page in docs/benchmarks/.

    python -m tools.benchmarks PAGE [CASE ...] [options] [-- flags for every mpi_train command]

Finished runs in the output folder are used again, so take a new folder after changing the code.
"""

import argparse
import importlib
import itertools
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from mpi_train.config.train import DEFAULT_MODEL
from mpi_train.devices.environment import keeping_freed_memory
from mpi_train.tables import format_table
from tests.structures import SHARED_DATA
from tools.benchmarks.runs import Benchmark, Rows

PAGES = ("fine_tuning", "from_scratch", "speed", "dynamics", "precision", "graph_capture", "cards")
PAGES += ("scaling", "plan", "populations", "distillation", "active_learning", "offsets", "readers")
PAGES += ("nep",)


def parse(words: list[str]) -> tuple[Benchmark, list[Callable[[Benchmark], Rows]]]:
    end = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(
        "tools.benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("page", choices=PAGES, metavar="PAGE", help="\n".join(PAGES))
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all of the page")
    parser.add_argument("--data", type=Path, default=SHARED_DATA, help="the public sets' folder")
    parser.add_argument("--output", type=Path, default=Path("results_benchmarks"))
    parser.add_argument("--model", default=DEFAULT_MODEL, help="in place of the released 1M")
    parser.add_argument(
        "--sets", nargs="+", default=(), help="for precision, padding, offsets, plan and nep"
    )
    given = parser.parse_args(words[:end])
    page = importlib.import_module(f"tools.benchmarks.{given.page}")
    cases = {case.__name__: case for case in page.CASES}
    if not set(given.cases) <= set(cases):
        parser.error(f"the cases of {given.page} are {', '.join(cases)}")
    folders = given.data.resolve(), given.output.resolve()
    benchmark = Benchmark(*folders, given.model, given.sets, words[end + 1 :])
    return benchmark, [cases[name] for name in given.cases or cases]


@keeping_freed_memory()
def main(words: list[str]) -> None:
    benchmark, cases = parse(words)
    benchmark.output.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for case in cases:
        print(f"{case.__name__}: {case.__doc__}", flush=True)
        for header, rows in itertools.groupby(case(benchmark), key=list):
            print(format_table(header, [list(map(_text, row.values())) for row in rows]), "\n")


def _text(cell: object) -> object:
    return f"{cell:.4g}" if isinstance(cell, float) else cell


if __name__ == "__main__":
    main(sys.argv[1:])
