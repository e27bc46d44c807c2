"""Training a NEP: against GPUMD's own fit and against torchnep, and on two hosts."""

import shutil
import subprocess
import sys
import timeit
from functools import partial
from pathlib import Path

import numpy as np

from mpi_train.files import BEST_MODEL
from mpi_train.model.files import read_model
from mpi_train.model.potential import parameters_of
from tests import jobs
from tools.benchmarks.hosts import on, two_hosts
from tools.benchmarks.runs import Benchmark, Rows, errors_in, read_set, train_seconds

PEER_SECONDS, MOST_EPOCHS, TIMED_ROWS = 1200, 64, 4096
SHAPE = "cutoff 6 5\nn_max 6 6\nbasis_size 8 8\nl_max 4 2 0\nneuron 30\n"
TYPES = {"silicon": "type 1 Si\n", "monbtaw": "type 4 Nb Mo Ta W\n"}
PEER = "import sys, torchnep; torchnep.train_nep(*sys.argv[1:], device='cpu', run_seed=0)"


def _data(bench: Benchmark, name: str, train: Path | None = None) -> list[object]:
    files = train or bench.file(name), bench.file(f"{name}_test")
    return ["--model", "nep", "--train_data_path", files[0], "--test_data_path", files[1]]


def pbte(bench: Benchmark) -> Rows:
    """Training RMSEs in GPUMD's example folder, with its nep.in."""
    data = bench.file("pbte")
    run = bench.run("--model", "nep", "--train_data_path", data)
    for name, model in {"GPUMD": data.with_name("nep.txt"), "ours": run.folder / "nep.txt"}.items():
        yield {"": name} | bench.score(model, data)
    yield {"epochs": jobs.summary(run.folder)["epochs"], "seconds": run.seconds}


def defaults(bench: Benchmark) -> Rows:
    """Test MAEs without any further flag."""
    for name in bench.sets or ("silicon", "molybdenum", "monbtaw"):
        run = bench.run(*_data(bench, name))
        summary = jobs.summary(run.folder)
        yield {"": name, "epochs": summary["epochs"], "s": run.seconds} | errors_in(summary["test"])


def torchnep(bench: Benchmark) -> Rows:
    """Its test MAEs after 20 minutes, and our first run of 2, 4, 8... epochs that is as good."""
    for name, types in TYPES.items():
        (folder := bench.output / f"torchnep_{name}").mkdir(exist_ok=True)
        (folder / "nep.in").write_text(types + SHAPE)
        data = shutil.copyfile(bench.file(name), folder / "train.xyz")
        theirs = bench.score(_peers_model(folder), bench.file(f"{name}_test"))
        wanted = {"meV/Å": theirs["force MAE"], "meV/atom": theirs["energy MAE"]}
        yield {"": f"{name}, torchnep", "s": PEER_SECONDS} | wanted
        for epochs in (2 << power for power in range(MOST_EPOCHS.bit_length() - 1)):
            run = bench.run(*_data(bench, name, data), "--epochs", epochs)
            found = errors_in(jobs.summary(run.folder)["test"])
            if all(found[key] <= wanted[key] for key in wanted):
                break
        yield {"": f"{name}, {epochs} epochs", "s": run.seconds} | found


def _peers_model(folder: Path) -> Path:
    if not (model := folder / "out/nep_best.txt").exists():
        program = [sys.executable, "-c", PEER, "nep.in", "train.xyz", "out"]
        words = ["timeout", "-k", "5", str(PEER_SECONDS), *program]
        subprocess.run(words, cwd=folder, env=jobs.job_environment(), capture_output=True)
    return model


def gauss_newton(bench: Benchmark) -> Rows:
    """The least that one Gauss-Newton step would cost: the product of the Jacobian with itself."""
    for name in TYPES:
        run = bench.run(*_data(bench, name), "--epochs", 2)
        weights = sum(part.numel() for part in parameters_of(read_model(run.folder / BEST_MODEL)))
        rows = 3 * read_set(bench.file(name)).dataset.atom_count.sum()
        block = np.random.default_rng(0).standard_normal((TIMED_ROWS, weights), np.float32)
        seconds = min(timeit.repeat(partial(np.matmul, block.T, block), number=1, repeat=3))
        times = {
            "a step, s": seconds * rows / TIMED_ROWS,
            "an epoch, s": train_seconds(run.folder) / 2,
        }
        yield {"": name, "weights": weights} | times


def hosts(bench: Benchmark) -> Rows:
    """Ten epochs of monbtaw on one host, and on two at 100 Mbit/s."""
    with two_hosts() as rig:
        rig.throttle("100mbit")
        for count, *flags in ((1,), (2,), (2, "--sync_every", 16)):
            launch = on(rig, rig.hosts[:count])
            run = bench.run(*_data(bench, "monbtaw"), "--epochs", 10, *flags, launch=launch)
            summary = jobs.summary(run.folder)
            plan = "{batch_size} {exchange_dtype} {sync_every}".format(**summary["recipe"])
            times = {"steps, s": train_seconds(run.folder), "command, s": run.seconds}
            yield {"hosts": summary["ranks"], "plan": plan} | times | errors_in(summary["test"])


CASES = (pbte, defaults, torchnep, gauss_newton, hosts)
