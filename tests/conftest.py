import importlib.util
import os
import signal

import ase.io
import loguru
import numpy as np
import pytest
import torch
from ase.build import bulk
from ase.calculators.emt import EMT

torch.set_num_threads(1)
# Before anything imports Triton, which reads it then.
os.environ["TRITON_INTERPRET"] = "1"

# These set short time-outs or start many processes, so one worker runs them one after another.
ONE_AT_A_TIME = ("tests/cluster/", "test_processes.py", "test_disk.py", "test_sixteen_ranks")
ONE_AT_A_TIME += ("tests/training/population/", "test_a_slow_download", "test_a_crash_or_a_hang")
# The tests of each of these files share long runs, which a second worker would repeat.
SHARING_RUNS = ("lammps/test_simulations", "step/test_owners", "model/test_potential")
SHARING_RUNS += ("distill/test_command", "learn/test_loop", "training/test_nep")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if any(name in item.nodeid for name in ONE_AT_A_TIME):
            item.add_marker(pytest.mark.xdist_group("one_at_a_time"))
        elif shared := [name for name in SHARING_RUNS if name in item.nodeid]:
            item.add_marker(pytest.mark.xdist_group(shared[0].replace("/", "_")))
        elif "trained_example" in item.fixturenames:  # so that only one worker trains it
            item.add_marker(pytest.mark.xdist_group("trained_example"))


def require(is_available, reason):
    """Skips on a user's machine, but fails in CI, which must run every test."""
    if not is_available:
        (pytest.fail if os.environ.get("MPI_TRAIN_NO_SKIPS") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def stock():
    """MatterSim 1.2.3, the oracle."""
    require(importlib.util.find_spec("mattersim"), "mattersim is not installed")
    from tests.model import oracle

    require(oracle.VERSION == "1.2.3", "mattersim 1.2.4 and 1.2.5 miscompute batches")
    return oracle


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps stores and compiled kernels out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        # Open MPI removes a folder there as it ends, which another worker's job may be entering.
        patch.setenv("TMPDIR", str(tmp_path_factory.mktemp("tmp")))
        # No test goes to GitHub. The released models come through pip, or not at all.
        patch.setenv("MPI_TRAIN_MODEL_URL", tmp_path_factory.mktemp("no_models").as_uri())
        yield


def require_release(name):
    """Fetched once into MatterSim's own cache, where jobs that the tests start also find it."""
    from mpi_train.errors import RunError
    from mpi_train.model.pretrained import find_model

    try:
        return find_model(name)
    except RunError as error:
        reason = str(error)
    require(False, reason)


@pytest.fixture(scope="session")
def released_model(private_cache):
    """The path of MatterSim's released 1M model."""
    return require_release("mattersim-v1.0.0-1m")


@pytest.fixture(scope="session")
def released_5m_model(private_cache):
    return require_release("mattersim-v1.0.0-5m")


@pytest.fixture(scope="session", autouse=True)
def as_in_the_foreground():
    """A shell's background job inherits SIGINT as ignored, and would pass that on."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def logged_warnings():
    from mpi_train.console import logger

    said = []
    with logger.listening(lambda line: line.level == "WARNING" and said.append(line.text)):
        yield said


@pytest.fixture
def loguru_records():
    """What a caller's only sink gets, at loguru's default level."""
    records = []
    loguru.logger.remove()
    loguru.logger.add(lambda message: records.append(message.record))
    yield records
    loguru.logger.configure(handlers=[], activation=[("", True)])


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The working directory, with a small train.xyz and test.xyz."""
    from tests.jobs import write_data

    monkeypatch.chdir(write_data(tmp_path))
    return tmp_path


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command in this process, which is much quicker than a new one. Returns its output."""
    from mpi_train.cli.main import main
    from mpi_train.stop_signals import StopRequest

    monkeypatch.setattr(StopRequest, "listen", lambda self: None)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def run(*arguments, status=0):
        capsys.readouterr()
        returned = main([str(argument) for argument in arguments])
        output = "".join(capsys.readouterr())
        assert returned == status, output
        assert status == 1 or "Traceback" not in output
        return output

    return run


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """A folder with data, and in `results`, three unbroken epochs of `EXACT` without a launcher."""
    from tests import jobs

    folder = jobs.write_data(tmp_path_factory.mktemp("reference"))
    jobs.run(folder, [*jobs.EXACT, "--epochs", 3])
    return folder


@pytest.fixture(scope="session")
def trained_example(tmp_path_factory):
    """The example's folder, after enough epochs for a potential that holds copper together."""
    from tests import jobs

    folder = tmp_path_factory.mktemp("example")
    jobs.run(folder, ["example", "."])
    jobs.run(folder, ["--epochs", 8])
    return folder


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """Flags that fine-tune a two-block model of nickel, platinum and silver, and its data."""
    from tests import jobs

    folder, random, frames = tmp_path_factory.mktemp("general"), np.random.RandomState(0), []
    for _ in range(30):
        atoms = bulk("Ni", a=3.8).repeat((1, 1, 3))
        atoms.symbols = random.choice(["Ni", "Pt", "Ag"], 3)
        atoms.rattle(0.1, rng=random)
        atoms.calc = EMT()
        atoms.get_stress()
        atoms.calc.results = {key: atoms.calc.results[key] for key in ("energy", "forces")}
        frames.append(atoms)
    ase.io.write(folder / "train.xyz", frames, parallel=False)
    ase.io.write(folder / "bare.xyz", [atoms.copy() for atoms in frames], parallel=False)
    for atoms in frames:
        atoms.calc.results["energy"] += -1000.0 * (atoms.numbers == 28).sum() + 7.0 * len(atoms)
    ase.io.write(folder / "other_code.xyz", frames, parallel=False)
    jobs.run(folder, [*jobs.TINY, "--num_blocks", 2, "--epochs", 12, "--lr", 0.02])
    flags = ["--load_model_path", folder / "results", "--dtype", "float64", "--balance", "edges"]
    return [*flags, "--optimizer", "adam", "--batch_size", 4, "--epochs", 3, "--lr", 3e-3], folder
