"""CPU time and memory from files to the first step, at two sizes of data set.

    python -m tools.benchmark_data small_cells.xyz

The file is repeated to 10,000 and to 100,000 frames. Each is started twice, in new processes.
Without a file, it reads generated data of each format at two sizes instead.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
from itertools import islice
from pathlib import Path

import ase.io

from mpi_train.config.reading import ReadOptions
from mpi_train.data.readers import ReadNotes, find_sources, read_frames
from mpi_train.tables import format_table


def private_megabytes() -> float:
    """Mapped files are left out: the ranks of a host share them, and the kernel can drop them."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1e3


def start_once(folder: Path) -> None:
    """Runs in a process of its own, and stops after one step of the 1M shape."""
    from mpi_train.cli.main import main
    from mpi_train.step.synchronous import Stepper

    peak, reached, step = [0.0], [], Stepper.step

    def watch_memory() -> None:
        while True:
            peak[0] = max(peak[0], private_megabytes())
            time.sleep(0.01)

    Stepper.step = lambda *arguments: (reached.append(time.thread_time()), step(*arguments))[1]
    threading.Thread(target=watch_memory, daemon=True).start()
    import mpi_train.cli.commands.train  # noqa: F401

    start = time.thread_time()  # CPU time, without that of the thread that watches
    paths = [f"--{name}_path={folder / name}" for name in ("train_data", "cache", "save")]
    main(["--from_scratch", "--max_time", "0.001s", *paths])
    print(json.dumps([reached[0] - start, peak[0]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--start_once", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.start_once:
        return start_once(given.data)
    if given.data is None:
        return compare_formats()

    text, frames, rows = given.data.read_text(), len(ase.io.read(given.data, ":")), []
    for size in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as folder:
            path, repeats = Path(folder) / "train_data", -(-size // frames)
            path.write_text(text * repeats)
            row = [f"{frames * repeats:,}"]
            for _ in range(2):
                child = [sys.executable, "-m", __spec__.name, folder, "--start_once"]
                output = subprocess.check_output(child, text=True, stderr=subprocess.DEVNULL)
                seconds, megabytes = json.loads(output.splitlines()[-1])
                row += [f"{seconds:.1f}", f"{megabytes:.0f}"]
            rows.append(row)
            if size == 10_000:
                compare_parsers(path)
    print(format_table(["frames", "first start, s", "MB", "second start, s", "MB"], rows))


def compare_formats() -> None:
    from tests.data.format_samples import FORMATS, random_crystals

    def read(path: Path) -> None:
        options = ReadOptions(type_map=("Cu", "Au"))
        for _ in read_frames(find_sources([str(path)]), options, ReadNotes()):
            pass

    rows = []
    for name, write in FORMATS.items():
        rows.append([name])
        for count in (200, 2000):
            with tempfile.TemporaryDirectory() as folder:
                path = write(random_crystals(0, count), Path(folder))
                if count == 200:
                    read(path)  # for the imports
                start = time.process_time()
                read(path)
                seconds = time.process_time() - start
                tracemalloc.start()
                read(path)
                rows[-1] += [f"{seconds:.2f}", f"{tracemalloc.get_traced_memory()[1] / 1e6:.1f}"]
                tracemalloc.stop()
    print(format_table(["format", "200 frames, s", "MB", "2,000 frames, s", "MB"], rows))


def compare_parsers(path: Path) -> None:
    list(islice(read_frames([path], ReadOptions(), ReadNotes()), 500))  # for the imports
    start = time.process_time()
    count = sum(1 for _ in read_frames([path], ReadOptions(), ReadNotes()))
    middle = time.process_time()
    ase.io.read(path, ":", format="extxyz")
    ours, theirs = middle - start, time.process_time() - middle
    print(f"Parsing {count:,} frames: {ours:.1f} s, ASE {theirs:.1f} s ({theirs / ours:.1f}x)")


if __name__ == "__main__":
    main()
