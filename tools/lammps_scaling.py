"""Dynamics of 10,000 atoms of silicon in LAMMPS, on one and on two one-core hosts at 1 Gbit/s.

    MPI_TRAIN_LAMMPS=.venv/lammps python -m tools.lammps_scaling

The hosts are network namespaces, so it needs root. Wall times need two idle cores. "Work" is the
busiest rank's CPU time outside MPI calls, which other jobs hardly change. "Added" is the work
outside the model, over the model's; with the model as a fix, it leaves out LAMMPS's own process.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

INPUT = """
units metal
lattice diamond 5.43
region box block 0 {cells[0]} 0 {cells[1]} 0 {cells[2]}
create_box 1 box
create_atoms 1 box
mass 1 28.085
pair_style mpi_train
pair_coeff * * {model} Si
velocity all create 600 1
fix 1 all nve
run {steps}
"""


def run_timed() -> int:
    """One rank of `lammps`. It writes RANK.json, with its clocks at the end of each prediction."""
    from mpi_train.launcher import launched_as, start_mpi
    from mpi_train.workflows.lammps.installation import load_for_pair_style

    start_mpi()
    load_for_pair_style()

    from mpi_train.cli.main import main
    from mpi_train.inference.pieces import DomainPredictor
    from mpi_train.parallel.group import Group

    predict, communicating = DomainPredictor.__call__, Group.communicating
    clocks, rows = {"waiting": 0.0, "model": 0.0}, []

    def work() -> float:
        return time.thread_time() - clocks["waiting"]

    @contextlib.contextmanager
    def timed_wait(group: Group) -> Iterator[Any]:
        start = time.thread_time()
        with communicating(group) as comm:
            yield comm
        clocks["waiting"] += time.thread_time() - start

    def timed_prediction(*arguments: Any) -> Any:
        start, result = work(), predict(*arguments)
        clocks["model"] += work() - start
        rows.append([time.perf_counter(), work(), clocks["model"]])
        return result

    DomainPredictor.__call__, Group.communicating = timed_prediction, timed_wait
    status = main(sys.argv[1:])
    Path(f"{launched_as()[0]}.json").write_text(json.dumps(rows))
    return status


def main() -> None:
    import numpy as np

    from mpi_train.model.pretrained import find_model
    from mpi_train.tables import format_table
    from mpi_train.workflows.lammps.installation import PREFIX_VARIABLE
    from tests.cluster.rig import Rig

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="mattersim-v1.0.0-1m")
    parser.add_argument("--cells", type=int, nargs=3, default=[10, 10, 13], help="of 8 atoms each")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--coupling", choices=["pair", "fix"], default="pair")
    given = parser.parse_args()
    given.model = find_model(given.model).resolve()
    shared = {"XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))}
    if PREFIX_VARIABLE in os.environ:
        shared[PREFIX_VARIABLE] = str(Path(os.environ[PREFIX_VARIABLE]).resolve())
    exported = [
        word for name in (*shared, "PYTHONPATH", "OMP_NUM_THREADS") for word in ("-x", name)
    ]
    program = [sys.executable, "-m", "tools.lammps_scaling", "lammps", "-in", "in.silicon"]
    rows, alone = [], None
    with tempfile.TemporaryDirectory() as folder, Rig() as rig:
        Path(folder, "in.silicon").write_text(INPUT.format(**vars(given)))
        rig.throttle("1gbit")
        for core, host in enumerate(rig.hosts):
            rig.pin(host, core)
        for hosts in (1, 2):
            mpirun = ["mpirun", "--host", ",".join(rig.hosts[:hosts]), *exported]
            command = [*mpirun, *program, "--coupling", given.coupling]
            before = rig.tx_bytes("n2")
            rig.run("n1", command, cwd=folder, environment=shared, seconds=3600)
            sent = (rig.tx_bytes("n2") - before) / (given.steps + 1)
            clocks = np.array(
                [json.loads(Path(folder, f"{n}.json").read_text()) for n in range(hosts)]
            )
            wall, work, model = ((clocks[:, -1] - clocks[:, 0]) / given.steps).max(axis=0)
            alone = alone or (wall, work)
            times = [f"{wall:.3f}", f"{alone[0] / hosts / wall:.0%}"]
            times += [f"{work:.3f}", f"{alone[1] / hosts / work:.0%}"]
            rows.append([hosts, *times, f"{work / model - 1:.1%}", f"{sent / 1e6:.1f}"])
    heading = ["hosts", "wall s", "efficiency", "work s", "efficiency", "added", "MB sent"]
    print(f"{8 * np.prod(given.cells):,} atoms, per step:\n{format_table(heading, rows)}")


if __name__ == "__main__":
    sys.exit(run_timed() if sys.argv[1:2] == ["lammps"] else main())
