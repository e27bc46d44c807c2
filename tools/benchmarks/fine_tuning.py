"""Fine-tuning MatterSim's released models with the default settings."""

import dataclasses

import numpy as np

from tests import jobs
from tools.benchmarks.runs import Benchmark, Row, Rows, Run, errors_in

EPOCHS = {"acac": 10, "molybdenum": 20, "water30": 20, "silicon": 30}
SECOND_SEED = ("--seed", 1)


def data_flags(bench: Benchmark, name: str) -> list[object]:
    if name == "acac":
        return bench.acac()
    if name == "alkali":
        return bench.split(name, np.s_[:100], np.s_[104:400:5])
    return ["--train_data_path", bench.file(name), "--test_data_path", bench.file(f"{name}_test")]


def before_and_after(run: Run) -> Row:
    """The best model on the test data, or else the last one on the validation data."""
    summary = jobs.summary(run.folder)
    before = errors_in(summary["start"], "test_" if "test" in summary else "valid_")
    after = errors_in(summary["test"]) if "test" in summary else run.errors()
    changes = {unit: f"{before[unit]:.4g} to {after[unit]:.4g}" for unit in before}
    return changes | {"lr": run.settings["lr"], "seconds": run.seconds}


def accuracy(bench: Benchmark) -> Rows:
    """MAEs on held-out frames."""
    for name, epochs in EPOCHS.items():
        for seed in [(), SECOND_SEED] if name in ("molybdenum", "acac") else [()]:
            run = bench.tune(epochs, *data_flags(bench, name), *seed)
            yield {"data": name, "seed": run.settings["seed"]} | before_and_after(run)


def alkali(bench: Benchmark) -> Rows:
    """MAEs on a set of many compounds."""
    large = dataclasses.replace(bench, model_name="mattersim-v1.0.0-5m")
    for own, seed in ((bench, ()), (bench, SECOND_SEED), (large, ())):
        for epochs in (5, 30):
            run = own.tune(epochs, *data_flags(bench, "alkali"), *seed)
            row = {"model": own.model.stem, "seed": run.settings["seed"], "epochs": epochs}
            yield row | before_and_after(run)


def forgetting(bench: Benchmark) -> Rows:
    """Force MAEs in meV/Å on two general sets."""
    replay = ("--replay_data_path", bench.part("mptrj", np.s_[100:400]))
    ways = {"defaults": (), "a second seed": SECOND_SEED, "replay": replay}
    ways["unprotected"] = ("--no-keep_general",)
    models = {"the start": bench.model}
    for name, epochs in (("molybdenum", 20), ("silicon", 10)):
        for way, flags in ways.items():
            models[f"{name}, {way}"] = bench.tune(epochs, *data_flags(bench, name), *flags).folder
    general = {name: bench.part(name, np.s_[:100]) for name in ("mptrj", "alkali")}
    for label, model in models.items():
        errors = {name: bench.score(model, file)["force MAE"] for name, file in general.items()}
        yield {"model": label} | errors


def amp(bench: Benchmark) -> Rows:
    """MAEs by the precision of training."""
    for name in ("molybdenum", "acac"):
        flags = (EPOCHS[name], *data_flags(bench, name))
        runs = {flag: bench.tune(*flags, flag) for flag in ("--no-use_amp", "--use_amp")}
        runs["as on a card"] = bench.tune(*flags, module="tools.cards.emulated")
        yield from ({"data": name, "": way} | before_and_after(run) for way, run in runs.items())


CASES = (accuracy, alkali, forgetting, amp)
