"""The peak memory of `lammps`, with no option, for a few steps of dynamics of a large crystal.

    MPI_TRAIN_LAMMPS=.venv/lammps python -m tools.lammps_memory Cu 30

It adds up the peak resident memory of each of the command's processes, so it needs Linux.
"""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ase.data import atomic_masses, atomic_numbers, reference_states

INPUT = """
units metal
lattice {symmetry} {a}
region box block 0 {cells} 0 {cells} 0 {cells}
create_box 1 box
create_atoms 1 box
mass 1 {mass}
displace_atoms all random 0.1 0.1 0.1 1 units box
pair_style mpi_train
pair_coeff * * mattersim-v1.0.0-1m {element}
velocity all create 300 1
fix 1 all nve
run {steps}
"""


def peaks_of_tree(process: int) -> dict[int, int]:
    """In bytes, by process ID."""
    peaks = {}
    with contextlib.suppress(OSError):  # it has just ended
        for size in re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text()):
            peaks[process] = 1024 * int(size)
        for children in Path(f"/proc/{process}/task").glob("*/children"):
            for child in children.read_text().split():
                peaks |= peaks_of_tree(int(child))
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("element", help="a cubic one")
    parser.add_argument("cells", type=int, help="along each side")
    parser.add_argument("--steps", type=int, default=1)
    given = parser.parse_args()
    number = atomic_numbers[given.element]
    text = INPUT.format(**vars(given), **reference_states[number], mass=atomic_masses[number])
    peaks: dict[int, int] = {}
    with tempfile.NamedTemporaryFile("w") as file:
        print(text, file=file, flush=True)
        words = ["-m", "mpi_train", "lammps", "-in", file.name, "-log", "none"]
        job = subprocess.Popen([sys.executable, *words])
        while job.poll() is None:
            peaks |= peaks_of_tree(job.pid)
            time.sleep(0.2)
    print(f"Status {job.returncode}. {sum(peaks.values()) / 1e9:.2f} GB in {len(peaks)} processes.")


if __name__ == "__main__":
    main()
