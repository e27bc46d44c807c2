"""Peak memory and CPU time of one prediction of silicon, by size.

    OMP_NUM_THREADS=1 python -m tools.large_structures 1000 30000 100000

Each size runs in a process of its own. The time includes the search for neighbours. The first
size is the yardstick, and is timed after a prediction that warms the process up.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

from ase import Atoms
from ase.build import bulk

from mpi_train.tables import format_table


def silicon(atoms: int) -> Atoms:
    """A rattled, nearly cubic crystal with at least this many atoms."""
    repeats = [1, 1, 1]
    while 8 * repeats[0] * repeats[1] * repeats[2] < atoms:
        repeats[repeats.index(min(repeats))] += 1
    crystal = bulk("Si", cubic=True).repeat(repeats)
    crystal.rattle(0.05, seed=0)
    return crystal


def measure(model: str, atoms: int, repeats: int) -> tuple[int, float, float]:
    """Atoms, the least CPU seconds of a prediction, and the process's peak in GB."""
    from mpi_train import Calculator

    crystal, calculator, seconds = silicon(atoms), Calculator(model, "cpu"), []
    for _ in range(repeats):
        crystal.translate([3, 0, 0])  # so far that the neighbours are searched again
        start = time.process_time()
        calculator.get_forces(crystal)
        seconds.append(time.process_time() - start)
    return len(crystal), min(seconds), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024e-9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="+")
    parser.add_argument("--model", default="mattersim-v1.0.0-1m")
    options = parser.parse_args()
    rows, yardstick = [], 0.0
    for size in options.sizes:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            atoms, seconds, peak = pool.submit(
                measure, options.model, size, 1 if rows else 4
            ).result()
        yardstick = yardstick or seconds / atoms
        ratio = seconds / atoms / yardstick
        rows.append([atoms, f"{peak:.2f}", f"{1e3 * seconds / atoms:.3f}", f"{ratio:.2f}"])
    print(format_table(["atoms", "peak GB", "CPU ms per atom", "relative"], rows))


if __name__ == "__main__":
    main()
