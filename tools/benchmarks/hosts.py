"""Two ranks on this host, or on hosts with one core each. Both need two idle cores."""

import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from mpi_train.kernels.native.compiler import cache_folder, load_library
from mpi_train.workflows.lammps.installation import PREFIX_VARIABLE
from tests.cluster.rig import HOME, Rig
from tools.benchmarks.runs import Launch, here

T = TypeVar("T")
TIME_LIMIT = 3600  # seconds

two_ranks: Launch = partial(
    here,
    python=["timeout", "-k", 5, TIME_LIMIT, "mpirun", "-np", 2, sys.executable],
    OMPI_MCA_mpi_yield_when_idle="0",
)


@contextlib.contextmanager
def two_hosts() -> Iterator[Rig]:
    """They are network namespaces, so it needs root."""
    load_library()  # or compiling would count against the first run alone
    with Rig() as rig:
        for core, host in enumerate(rig.hosts):
            rig.pin(host, core)
            shutil.copytree(cache_folder(), rig.path(host, HOME) / ".cache/mpi_train")
        yield rig


def on(rig: Rig, hosts: list[str]) -> Launch:
    """With one rank on each of these hosts."""
    prefix = os.environ.get(PREFIX_VARIABLE)
    lammps = {PREFIX_VARIABLE: str(Path(prefix).resolve())} if prefix else {}
    exported = [
        word for name in (*lammps, "PYTHONPATH", "OMP_NUM_THREADS") for word in ("-x", name)
    ]
    python = ["mpirun", "--host", ",".join(hosts), *exported, sys.executable]
    return lambda words: rig.run(
        hosts[0], [*python, *words], environment=lammps, seconds=TIME_LIMIT
    )


def unconnected(rig: Rig, job: Callable[[Launch], T]) -> list[T]:
    """Each host runs the whole job alone, at the same time: the most that two can give."""
    with ThreadPoolExecutor() as both:
        return list(both.map(job, [on(rig, [host]) for host in rig.hosts]))
