"""Stores tiny stopped runs, which tests/startup/test_stored_runs.py opens with every later version.

    PYTHONPATH=$PWD python tools/store_samples.py tests/stored/VERSION

Run it once in a checkout of each release, and never write its samples again with later code.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import ase.io
import numpy as np
from ase.build import bulk
from ase.calculators.emt import EMT

import mpi_train

NEW = {"from_scratch": True, "units": 3, "num_blocks": 1, "batch_size": 2, "epochs": 3}
TUNED = {"load_model_path": "start.pth", "epochs": 3}
LABELS = ("energy", "forces", "stress")
KEPT = ("checkpoint.pt", "config.toml", "best_model.pth", "last_model.pth")


class Sample(NamedTuple):
    settings: dict[str, Any]
    stops: int  # each after one step, or with sync_every, after one synchronization
    hosts: int = 1


SAMPLES = {
    "soap": Sample(NEW | {"epochs": 5, "dtype": "float64", "valid_fraction": 0.3, "seed": 3}, 9),
    "soap_defaults": Sample(TUNED, 9),
    "large_batch": Sample(TUNED | {"batch_size": 2, "epochs": 40}, 100),
    "muon_replay": Sample(
        TUNED | {"optimizer": "muon", "batch_size": 2, "replay_data_path": "general.xyz"}, 4
    ),
    "slow_link": Sample(TUNED | {"slow_link": True, "batch_size": 2}, 1, hosts=2),
    "committee": Sample(
        TUNED | {"batch_size": 2, "population_mode": "committee", "population": 2}, 10
    ),
    "nep": Sample(NEW | {"model": "nep", "num_blocks": None, "n_max": (1, 1)}, 4),
    "pbt": Sample(NEW | {"population_mode": "pbt", "population": 2, "optimizer": "adamw"}, 10),
    "snes": Sample(TUNED | {"optimizer": "snes", "population": 4, "batch_size": 2}, 4),
}
LABELLER = """\
import ase.io
from ase.calculators.emt import EMT

atoms = ase.io.read("structure.xyz", parallel=False)
atoms.calc = EMT()
atoms.get_stress()
ase.io.write("label.xyz", atoms, parallel=False)
"""
DISTILL = ["distill", "--load_model_path", "start.pth", "--structures", "48", "--units", "3"]
DISTILL += ["--epochs", "2", "--batch_size", "2", "--temperature", "300"]
LEARN = ["learn", "--load_model_path", "start.pth", "--structure_path", "test.xyz"]
LEARN += ["--train_data_path", "train.xyz", "--label_command", 'python "$LEARN_DIR/label.py"']
LEARN += ["--temperature", "600", "--md_steps", "12", "--md_runs", "2", "--target_error", "0"]
LEARN += ["--rounds", "2", "--labels_per_round", "2", "--population", "2"]
LEARN += ["--epochs", "2", "--final_epochs", "2"]
# Each command is stopped as soon as its folder has this file.
WORKFLOWS = {
    "distill_labelling": (DISTILL, ".model_labelled.xyz.unfinished"),
    "distill_training": (DISTILL, "history.jsonl"),
    "learn": (LEARN, "rounds/1/training/history.jsonl"),
}


def write_frames(
    name: str, count: int, elements: tuple[str, str], seed: int, factor: float = 1.0
) -> None:
    random, frames = np.random.RandomState(seed), []
    for index in range(count):
        atoms = bulk(elements[0], "fcc", a=3.7).repeat((2 + index % 2, 1, 1))
        atoms.symbols[0] = elements[index % 3 == 0]
        atoms.rattle(0.1, rng=random)
        atoms.calc = EMT()
        atoms.get_stress()
        atoms.calc.results = {key: factor * atoms.calc.results[key] for key in LABELS}
        frames.append(atoms)
    ase.io.write(name, frames, parallel=False)


def train_and_stop(name: str) -> None:
    config = mpi_train.TrainConfig(**SAMPLES[name].settings, save_path=name, max_time=0.001)
    for _ in range(SAMPLES[name].stops):
        with contextlib.suppress(mpi_train.StoppedEarly):
            mpi_train.train(config)


def train_as_a_host(name: str) -> None:
    from mpi_train.launcher import start_mpi

    start_mpi()
    from mpi_train.parallel.link import Link
    from mpi_train.parallel.world import World
    from mpi_train.startup.recipe import host_timing

    host_timing.measure_link = lambda world: Link(latency=1e-3, bandwidth=1e4)
    World._ranks_of_this_host = lambda world: world.comm.Split(world.rank)
    train_and_stop(name)


def predictions_of(model: Path) -> dict[str, Any]:
    atoms = ase.io.read("test.xyz", 0, parallel=False)
    atoms.calc = mpi_train.Calculator(model, device="cpu", dtype="float64")
    return {key: np.asarray(atoms.calc.get_property(key, atoms)).tolist() for key in LABELS}


def store(name: str) -> None:
    sample, folder = SAMPLES[name], Path(name)
    if sample.hosts == 1:
        train_and_stop(name)
    else:
        launcher = ["timeout", "-k", "5", "240", "mpirun", "-np", str(sample.hosts)]
        command = [*launcher, sys.executable, __file__, "--host", name]
        # Without the variables that MPI has set in this process, which would mislead mpirun.
        subprocess.run(command, check=True, env=dict(os.environ))
    ending = None
    if sample.hosts == 1:
        shutil.copytree(folder, "whole")
        whole = mpi_train.train(mpi_train.TrainConfig(**sample.settings, save_path="whole"))
        ending = json.loads(Path("whole/history.jsonl").read_text().splitlines()[-1])["train_loss"]
        shutil.rmtree(whole.best_model.parent)
    # The other files follow from the checkpoint, and some of them name this machine.
    for path in list(folder.rglob("*")):
        if path.is_file() and path.name not in KEPT:
            path.unlink()
    predictions = {
        str(path.relative_to(folder)): predictions_of(path)
        for path in sorted(folder.rglob("*.pth"))
    }
    record = {"settings": sample.settings, "hosts": sample.hosts, "predictions": predictions}
    record["last_train_loss"] = ending  # as the release itself goes on
    (folder / "sample.json").write_text(json.dumps(record) + "\n")


def store_workflow(name: str) -> None:
    from mpi_train.cli.main import main as run_command
    from mpi_train.stop_signals import StopRequest

    (words, mark), folder = WORKFLOWS[name], Path(name)

    def reason(request: StopRequest) -> str | None:
        return "SIGTERM" if (folder / mark).exists() and (folder / mark).stat().st_size else None

    with mock.patch.object(StopRequest, "reason", property(reason)):
        if run_command([*words, "--save_path", name]) != 75:
            sys.exit(f"{name} did not stop half-way.")
    for pattern in ("*.log", "*.html", "*.out", ".lock", "checkpoint.*.pt"):
        for path in folder.rglob(pattern):
            path.unlink()
    (folder / "command.json").write_text(json.dumps(words) + "\n")


def main(folder: Path) -> None:
    folder.mkdir(parents=True)
    os.chdir(folder)
    write_frames("train.xyz", 6, ("Cu", "Au"), seed=0)
    write_frames("test.xyz", 2, ("Cu", "Au"), seed=1)
    write_frames("general.xyz", 6, ("Ni", "Al"), seed=2)
    write_frames("first.xyz", 24, ("Cu", "Au"), seed=3, factor=0.7)  # as from another functional
    settings = NEW | {"epochs": 30, "train_data_path": "first.xyz"}
    start = mpi_train.train(mpi_train.TrainConfig(**settings, save_path="start"))
    Path("first.xyz").unlink()
    shutil.copy(start.best_model, "start.pth")
    shutil.rmtree("start")
    for name in SAMPLES:
        store(name)
    Path("label.py").write_text(LABELLER)
    for name in WORKFLOWS:
        store_workflow(name)


if __name__ == "__main__":
    if sys.argv[1] == "--host":
        train_as_a_host(sys.argv[2])
    else:
        main(Path(sys.argv[1]))
