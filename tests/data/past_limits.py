"""Input past each limit, tried under a memory cap. Prints the message and CPU seconds of each.

python -m tests.data.past_limits
"""

import gc
import gzip
import json
import resource
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import scipy.spatial  # noqa: F401 (its libraries are mapped before the cap is set)

from mpi_train.data.limits import MIB
from mpi_train.data.neighbours import find_edges
from mpi_train.errors import InputError
from mpi_train.records import Frame, Origin
from tests.data.format_samples import MLAB_START
from tests.data.reading import frame_text, read, saved

HEADROOM = 700 * MIB


def long_line(folder, name="data.xyz", start=""):
    return saved(folder, start + "1" * 5 * MIB, name)


def long_frame(folder):
    rows = b"".join(
        b"H 0 0 0 " + np.random.default_rng(i).bytes(400).hex().encode() + b"0" * 64_000 + b"\n"
        for i in range(16)
    )
    read(saved(folder, gzip.compress(b"900000\n\n") + gzip.compress(rows) * 2000, "data.xyz.gz"))


def expanding(folder, content, name):
    read(saved(folder, gzip.compress(content * (8 * MIB // len(content))) * 1000, name))


def sparse(folder, name, start):
    with saved(folder, start, name).open("ab") as file:
        file.truncate(4096 * MIB)
    return folder / name


def large_abacus_run(folder):
    saved(folder, "calculation md", "INPUT")
    sparse(folder, "OUT.ABACUS/MD_dump", "")
    read(saved(folder, "ABACUS v3.8", "OUT.ABACUS/running_md.log"))


def long_raw_line(folder):
    saved(folder, "0", "type.raw"), saved(folder, "", "nopbc"), long_line(folder, "coord.raw")
    read(folder)


def hollow_hdf5(folder):
    with h5py.File(folder / "data.hdf5", "w") as file:
        file["type.raw"] = [0]
        file.create_dataset("set.000/coord.npy", (10**10, 3), "f8", chunks=True)
    read(folder / "data.hdf5")


def search(positions, cell, pbc):
    numbers = np.ones(len(positions), dtype=int)
    find_edges(Frame(numbers, positions, np.diag(cell), np.array(pbc), Origin("data", 0)), 5.0)


def grid(*shape):
    return np.indices(shape, dtype=float).reshape(3, -1).T


CASES = {
    "atoms": lambda folder: read(saved(folder, "2000000000" + frame_text()[1:])),
    "columns": lambda folder: read(saved(folder, frame_text(columns="Properties=a:R:999999999"))),
    "line": lambda folder: read(long_line(folder)),
    "zero bytes": lambda folder: read(sparse(folder, "data.xyz", "")),
    "frame": long_frame,
    "expanding frames": lambda folder: expanding(folder, b"1\n\nH 0 0 0\n", "data.xyz.gz"),
    "expanding blanks": lambda folder: expanding(folder, b"\n", "data.xyz.gz"),
    "expanding pickle": lambda folder: expanding(folder, b"\0", "data.pkl.gz"),
    "JSON entry": lambda folder: read(saved(folder, '[{"structure": "' + "1" * 65 * MIB, "a.json")),
    "MTP atoms": lambda folder: read(
        saved(folder, "BEGIN_CFG\nSize\n2000000000\nAtomData: id\n", "a.cfg")
    ),
    "ML_AB line": lambda folder: read(long_line(folder, "ML_AB", MLAB_START)),
    "CP2K atoms": lambda folder: read(saved(folder, "2000000000\ni = 0, E = 1\n", "a-pos-1.xyz")),
    "CP2K line": lambda folder: read(long_line(folder, "a.out", " CP2K| version string: 9\n")),
    "ABACUS run": large_abacus_run,
    "raw line": long_raw_line,
    "expanding HDF5": hollow_hdf5,
    "dense crystal": lambda _: search(grid(60, 60, 60) * 0.2, [12.0] * 3, [True] * 3),
    "dense cluster": lambda _: search(grid(60, 60, 60) * 0.2, [0.0] * 3, [False] * 3),
    "one spot": lambda _: search(np.zeros((200_000, 3)), [50.0] * 3, [True] * 3),
    "images": lambda _: search(grid(1, 1, 200_000), [0.5, 0.5, 0], [True, True, False]),
    "edges": lambda _: search(grid(45, 45, 45) * 0.68, [0.0] * 3, [False] * 3),
}


def main():
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + HEADROOM, mapped + HEADROOM))
    results = {}
    for name, case in CASES.items():
        start, message = time.process_time(), "accepted"
        with tempfile.TemporaryDirectory() as folder:
            try:
                case(Path(folder))
            except InputError as error:
                message = str(error)
        results[name] = [message, round(time.process_time() - start, 2)]
        gc.collect()  # an error's traceback holds the buffers of its case
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
