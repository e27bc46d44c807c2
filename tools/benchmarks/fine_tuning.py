"""Fine-tuning MatterSim's released models with the default settings."""

import re
from datetime import datetime
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms

from tests import jobs
from tools.benchmarks.runs import Benchmark, Row, Rows, Run, errors_in, train_seconds

EPOCHS = {"lithium": 15, "molybdenum": 20, "water30": 20, "acac": 10, "solid solutions": 4}
RATES = (1e-4, 3e-4, 1e-3, 3e-3, 9e-3)
SECOND_SEED = ("--seed", 1)


def data_flags(bench: Benchmark, name: str) -> list[object]:
    if name == "acac":
        files = bench.part(name, np.s_[:450]), bench.part(name, np.s_[450:])
    elif name == "alkali":
        files = bench.part(name, np.delete(range(460), np.s_[::10])), bench.part(name, np.s_[::10])
    elif name == "solid solutions":
        files = solid_solutions(bench, every=4)
    else:
        files = bench.file(name), bench.file(f"{name}_test")
    return ["--train_data_path", files[0], "--test_data_path", files[1]]


def solid_solutions(bench: Benchmark, every: int = 1) -> tuple[Path, Path]:
    """Those of monbtaw, and small cells of its test set."""
    train, test = (frames_of(bench, own) for own in ("monbtaw", "monbtaw_test"))
    solid = [n for n, atoms in enumerate(train) if atoms.info["config_type"].endswith("_SS")]
    small = [n for n, atoms in enumerate(test) if len(atoms) == 8]
    return bench.part("monbtaw", solid[::every]), bench.part("monbtaw_test", small[::2])


def frames_of(bench: Benchmark, name: str) -> list[Atoms]:
    return ase.io.read(bench.file(name), ":", parallel=False)


def without_flags(bench: Benchmark, name: str, *seed: object) -> Run:
    return bench.run("--load_model_path", bench.model, *data_flags(bench, name), *seed)


def before_and_after(run: Run) -> Row:
    """The best model on the test data."""
    summary = jobs.summary(run.folder)
    before, after = errors_in(summary["start"], "test_"), errors_in(summary["test"])
    changes = {unit: f"{before[unit]:.4g} to {after[unit]:.4g}" for unit in before}
    return changes | {"lr": run.settings["lr"], "seconds": run.seconds}


def added_by_trials(run: Run) -> float:
    """In % of the rest of the command, by the log's whole seconds."""
    log = (run.folder / "train.log").read_text()
    first, *_, last = re.findall(r"^(.{19}) (?:Trying |The trials' errors)", log, re.MULTILINE)
    seconds = (datetime.fromisoformat(last) - datetime.fromisoformat(first)).total_seconds()
    return 100 * seconds / (run.seconds - seconds)


def accuracy(bench: Benchmark) -> Rows:
    """Test MAEs with no flag but the data, and the force MAE on MPtrj in meV/Å."""
    general = bench.part("mptrj", np.s_[:100])
    yield {"data": "the start", "MPtrj": bench.score(bench.model, general)["force MAE"]}
    for name in ("lithium", "molybdenum", "silicon", "alkali", "water30", "acac"):
        for seed in [(), SECOND_SEED] if name in ("lithium", "molybdenum") else [()]:
            run = without_flags(bench, name, *seed)
            summary = jobs.summary(run.folder)
            yield (
                {"data": name, "seed": run.settings["seed"]}
                | before_and_after(run)
                | {
                    "epochs": summary["epochs"],
                    "time in epochs": run.seconds * summary["epochs"] / train_seconds(run.folder),
                    "drift": 1e3 * summary["drift"]["forces"],
                    "MPtrj": bench.score(run.folder, general)["force MAE"],
                }
            )


def rates(bench: Benchmark) -> Rows:
    """Test MAEs with --epochs, at the trials' rate and at fixed ones."""
    for name, epochs in EPOCHS.items():
        flags = data_flags(bench, name)
        tried = bench.tune(epochs, *flags)
        cost = {"trials, %": added_by_trials(tried)}
        yield {"data": name, "rate": "tried"} | before_and_after(tried) | cost
        for lr in sorted(set(RATES) - {tried.settings["lr"]}):  # which would repeat that run
            try:
                row = before_and_after(bench.tune(epochs, *flags, "--lr", lr))
            except SystemExit as failure:  # as a rate that is far too high may
                row = {"lr": lr, "error": str(failure).splitlines()[-1]}
            yield {"data": name, "rate": "fixed"} | row


def surfaces(bench: Benchmark) -> Rows:
    """The mean error of lithium's surface energies, in %, against its lowest bulk cell."""
    tuned = without_flags(bench, "lithium").folder
    for label, model in {"the start": bench.model, "fine-tuned": tuned}.items():
        files = map(bench.file, ("lithium_whole", "lithium_test"))
        frames = [atoms for file in files for atoms in bench.predict(model, file)]
        energies = np.array([[a.get_potential_energy(), a.info["REF_energy"]] for a in frames])
        atoms = np.array([[len(own)] for own in frames])
        excess = energies - atoms * (energies / atoms)[np.argmin(energies[:, 1] / atoms[:, 0])]
        ours, labels = excess[[own.info["config_type"] == "Surface" for own in frames]].T
        yield {"model": label, "slabs": len(ours), "error": 100 * np.abs(ours / labels - 1).mean()}


def stopping(bench: Benchmark) -> Rows:
    """Test MAEs of a run without --epochs that is stopped, and of one planned for that length."""
    for name in ("lithium", "molybdenum"):
        flags = data_flags(bench, name)
        saving = ("--save_checkpoint", "--ckpt_interval", 1)
        unplanned = bench.run("--load_model_path", bench.model, *flags, *saving).folder
        for epochs in (10, 15, 20):
            planned = bench.tune(epochs, *flags).folder
            models = {"stopped": unplanned / f"ckpt_{epochs - 1}.pth", "planned": planned}
            for way, model in models.items():
                errors = bench.score(model, bench.file(f"{name}_test"))
                yield {"data": name, "epochs": epochs, "run": way} | errors


def amp(bench: Benchmark) -> Rows:
    """MAEs by the precision of training."""
    for name in ("molybdenum", "acac"):
        flags = (EPOCHS[name], *data_flags(bench, name))
        runs = {flag: bench.tune(*flags, flag) for flag in ("--no-use_amp", "--use_amp")}
        runs["as on a card"] = bench.tune(*flags, module="tools.cards.emulated")
        yield from ({"data": name, "": way} | before_and_after(run) for way, run in runs.items())


CASES = (accuracy, rates, surfaces, stopping, amp)
